"""Reads and writes checkpoint files. `docs/graphs.md` describes their format, which every later version must read."""

import json
import os
import uuid
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from fusedflow._base.locations import located
from fusedflow._ir.spec import Array
from fusedflow.errors import DataLossError, InvalidArgumentError, NotFoundError

FORMAT_VERSION = 1
SUFFIX = ".safetensors"
_INDEX = "checkpoint.json"
_METADATA = "fusedflow"


@contextmanager
def _atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which then atomically replaces `path`. If the process is killed, the old file stays."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _checksum(array: Array) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


def save_arrays(prefix: str, arrays: Mapping[str, Array]) -> None:
    """Writes the checkpoint, and then records it as the latest in its folder."""
    path = Path(prefix + SUFFIX)
    if not path.parent.is_dir():
        raise InvalidArgumentError(located(f"cannot save {prefix!r}: the folder {str(path.parent)!r} does not exist"))
    stored = {key: np.stack([a.real, a.imag], axis=-1) if a.dtype.kind == "c" else a for key, a in arrays.items()}
    entries = {key: {"dtype": arrays[key].dtype.name, "crc32": _checksum(array)} for key, array in stored.items()}
    metadata = {"format_version": str(FORMAT_VERSION), _METADATA: json.dumps(entries)}
    with _atomic_write(path) as temporary:
        temporary.write_bytes(safetensors.numpy.save(stored, metadata))
    with _atomic_write(path.with_name(_INDEX)) as temporary:
        index = {"format_version": FORMAT_VERSION, "latest": path.name.removesuffix(SUFFIX)}
        temporary.write_text(json.dumps(index) + "\n", encoding="utf-8")


def load_arrays(prefix: str, keys: Collection[str], key_prefixes: Collection[str]) -> dict[str, Array]:
    """Returns the arrays with these keys, and every array whose key is a path under one of `key_prefixes`."""
    path = Path(prefix + SUFFIX)
    if not path.is_file() and prefix.endswith(SUFFIX):
        path = Path(prefix)
    if not path.is_file():
        hint = ". For a folder, pass ff.latest_checkpoint(folder)" if Path(prefix).is_dir() else ""
        raise InvalidArgumentError(located(f"there is no checkpoint {prefix!r}: {str(path)!r} does not exist{hint}"))
    try:
        with safetensors.safe_open(path, "numpy") as file:
            entries = _entries(file.metadata() or {}, path)
            if missing := [key for key in keys if key not in entries]:
                held = ", ".join(list(entries)[:20])
                raise NotFoundError(
                    located(f"the checkpoint {prefix!r} lacks {', '.join(missing[:20])}. It holds: {held}")
                )
            below = (key for key in entries if key.startswith(tuple(f"{start}/" for start in key_prefixes)))
            return {key: _decoded(file.get_tensor(key), entries[key], key) for key in (*keys, *below)}
    except (NotFoundError, InvalidArgumentError):
        raise
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise DataLossError(located(f"the checkpoint {str(path)!r} is damaged or cut short: {error}")) from None


def _entries(metadata: Mapping[str, str], path: Path) -> dict[str, Any]:
    if _METADATA not in metadata:
        raise InvalidArgumentError(located(f"{str(path)!r} was not written by fusedflow's Saver"))
    if (version := metadata["format_version"]) != str(FORMAT_VERSION):
        raise InvalidArgumentError(located(f"{str(path)!r} has format version {version}. Upgrade fusedflow to read it"))
    return dict(json.loads(metadata[_METADATA]))


def _decoded(array: Array, entry: Mapping[str, Any], key: str) -> Array:
    if _checksum(array) != entry["crc32"]:
        raise ValueError(f"{key!r} fails its checksum")
    dtype = np.dtype(entry["dtype"])
    # Copy, so that nothing depends on the file once it is closed.
    return np.array(array.view(dtype)[..., 0] if dtype.kind == "c" else array)


def latest_checkpoint(checkpoint_dir: str | os.PathLike[str]) -> str | None:
    """Returns the path of the checkpoint that was saved last in a folder, or None if there is none."""
    index = Path(checkpoint_dir) / _INDEX
    try:
        prefix = os.path.join(checkpoint_dir, json.loads(index.read_bytes())["latest"])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (KeyError, TypeError, ValueError):
        raise DataLossError(located(f"{str(index)!r} is damaged. Restore a checkpoint by its own path")) from None
    return prefix if os.path.isfile(prefix + SUFFIX) else None

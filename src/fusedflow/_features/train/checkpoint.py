"""The files of a checkpoint. `docs/graphs.md` describes their format, which every later version must read."""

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
def _replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which then takes the place of `path` in one step. A kill leaves the old one whole."""
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _checksum(array: Array) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


def write(prefix: str, arrays: Mapping[str, Array]) -> None:
    """Writes the checkpoint, and then marks it as its folder's latest."""
    path = Path(prefix + SUFFIX)
    if not path.parent.is_dir():
        raise InvalidArgumentError(located(f"cannot save {prefix!r}: the folder {str(path.parent)!r} does not exist"))
    stored = {key: np.stack([a.real, a.imag], axis=-1) if a.dtype.kind == "c" else a for key, a in arrays.items()}
    entries = {key: {"dtype": arrays[key].dtype.name, "crc32": _checksum(array)} for key, array in stored.items()}
    metadata = {"format_version": str(FORMAT_VERSION), _METADATA: json.dumps(entries)}
    with _replacing(path) as draft:
        draft.write_bytes(safetensors.numpy.save(stored, metadata))
    with _replacing(path.with_name(_INDEX)) as draft:
        index = {"format_version": FORMAT_VERSION, "latest": path.name.removesuffix(SUFFIX)}
        draft.write_text(json.dumps(index) + "\n", encoding="utf-8")


def read(prefix: str, keys: Collection[str], folders: Collection[str]) -> dict[str, Array]:
    """The arrays with these keys, and all whose keys are paths below one of `folders`."""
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
            below = (key for key in entries if key.startswith(tuple(f"{folder}/" for folder in folders)))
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
    # A copy, so that nothing depends on the file once it is closed.
    return np.array(array.view(dtype)[..., 0] if dtype.kind == "c" else array)


def latest_checkpoint(checkpoint_dir: str | os.PathLike[str]) -> str | None:
    """The path of the checkpoint that was saved last in a folder, or None if there is none."""
    index = Path(checkpoint_dir) / _INDEX
    try:
        prefix = os.path.join(checkpoint_dir, json.loads(index.read_bytes())["latest"])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (KeyError, TypeError, ValueError):
        raise DataLossError(located(f"{str(index)!r} is damaged. Restore a checkpoint by its own path")) from None
    return prefix if os.path.isfile(prefix + SUFFIX) else None

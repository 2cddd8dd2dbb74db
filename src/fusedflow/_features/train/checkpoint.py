"""Reads and writes checkpoint files. `docs/graphs.md` describes their format, which every later version must read."""

import glob
import json
import os
import re
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fusedflow._base.locations import located
from fusedflow._features.train import tensor_file
from fusedflow._features.train.atomic_files import remove_abandoned, replacing
from fusedflow._ir.spec import Array
from fusedflow.errors import DataLossError, InvalidArgumentError, NotFoundError

FORMAT_VERSION = 1
SUFFIX = ".safetensors"
_INDEX = "checkpoint.json"
_METADATA, _ROTATION = "fusedflow", "fusedflow_rotation"


def _checksum(array: Array) -> int:
    return zlib.crc32(tensor_file.bytes_of(array))


def _as_real(array: Array) -> Array:
    return array[..., None].view(array.real.dtype) if array.dtype.kind == "c" else array


def save_arrays(prefix: str, arrays: Mapping[str, Array], serial: int | None) -> None:
    """Writes the checkpoint, and then records it as the latest in its folder.

    If it has a `serial` number, a later run may remove it, as `rotated_files` describes.
    """
    path = Path(prefix + SUFFIX)
    if not path.parent.is_dir():
        raise InvalidArgumentError(located(f"cannot save {prefix!r}: the folder {str(path.parent)!r} does not exist"))
    stored = {key: _as_real(array) for key, array in arrays.items()}
    entries = {key: {"dtype": arrays[key].dtype.name, "crc32": _checksum(array)} for key, array in stored.items()}
    metadata = {"format_version": str(FORMAT_VERSION), _METADATA: json.dumps(entries)}
    metadata |= {} if serial is None else {_ROTATION: json.dumps([path.name, serial])}
    remove_abandoned(path.parent)
    with replacing(path) as file:
        tensor_file.write(file, stored, metadata)
    latest = path.name.removesuffix(SUFFIX)
    with replacing(path.with_name(_INDEX)) as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION, "latest": latest}).encode() + b"\n")


def rotated_files(base: Path) -> dict[Path, int]:
    """The checkpoints `base` and `base-STEP` that have a serial number, and still the name that they were given."""
    found: dict[Path, int] = {}
    for path in base.parent.glob(f"{glob.escape(base.name)}*{SUFFIX}"):
        if re.fullmatch(r"(--?\d+)?", path.stem.removeprefix(base.name)):
            with suppress(OSError, KeyError, TypeError, ValueError), path.open("rb") as file:
                name, serial = json.loads(tensor_file.Reader(file).metadata[_ROTATION])
                found |= {path.resolve(): int(serial)} if name == path.name else {}
    return found


def load_arrays(prefix: str, keys: Collection[str] | None, key_prefixes: Collection[str] = ()) -> dict[str, Array]:
    """Returns the arrays with these keys, or all if that is None, and those under the paths in `key_prefixes`."""
    path = Path(prefix + SUFFIX)
    if not path.is_file() and prefix.endswith(SUFFIX):
        path = Path(prefix)
    if not path.is_file():
        hint = ". For a folder, pass ff.latest_checkpoint(folder)" if Path(prefix).is_dir() else ""
        raise InvalidArgumentError(located(f"there is no checkpoint {prefix!r}: {str(path)!r} does not exist{hint}"))
    try:
        with path.open("rb") as file:
            reader = tensor_file.Reader(file)
            entries = _entries(reader.metadata, path)
            keys = entries if keys is None else keys
            if missing := [key for key in keys if key not in entries]:
                held = ", ".join(list(entries)[:20])
                raise NotFoundError(
                    located(f"the checkpoint {prefix!r} lacks {', '.join(missing[:20])}. It holds: {held}")
                )
            below = (key for key in entries if key.startswith(tuple(f"{start}/" for start in key_prefixes)))
            return {key: _decoded(reader.read(key), entries[key], key) for key in (*keys, *below)}
    except (NotFoundError, InvalidArgumentError):
        raise
    except (LookupError, TypeError, ValueError) as error:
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
    return array.view(dtype)[..., 0] if dtype.kind == "c" else array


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

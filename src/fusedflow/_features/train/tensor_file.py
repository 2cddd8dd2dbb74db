"""The safetensors container: a length, a JSON header, and each array's bytes. Arrays go straight to and from a file."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from fusedflow._ir.spec import DTYPES, Array

METADATA = "__metadata__"
_WORD, _LONGEST_HEADER = 8, 100_000_000
_NAMES = {
    dtype: "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}"
    for dtype in DTYPES
    if dtype.kind != "c"
}
_DTYPES = {name: dtype for dtype, name in _NAMES.items()}


def bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def write(file: BinaryIO, arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
    """The widest elements come first, so that every array is aligned."""
    header: dict[str, Any] = {METADATA: metadata}
    keys, start = sorted(arrays, key=lambda key: -arrays[key].itemsize), 0
    for key in keys:
        array, span = arrays[key], (start, start := start + arrays[key].nbytes)
        header[key] = {"dtype": _NAMES[array.dtype], "shape": array.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _WORD)
    file.write(len(text).to_bytes(_WORD, "little") + text)
    for key in keys:
        file.write(bytes_of(arrays[key]))


class Reader:
    """A damaged file raises `KeyError`, `TypeError` or `ValueError`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, length = file, int.from_bytes(file.read(_WORD), "little")
        self._start, self._size = _WORD + length, os.fstat(file.fileno()).st_size
        if self._start > self._size or length > _LONGEST_HEADER:
            raise ValueError("its header is incomplete")
        self._header = dict(json.loads(file.read(length)))
        self.metadata = dict(self._header.pop(METADATA, None) or {})
        if self._start + max((entry["data_offsets"][1] for entry in self._header.values()), default=0) != self._size:
            raise ValueError("its length is not what its header says")

    def read(self, key: str) -> Array:
        entry = self._header[key]
        dtype, (start, stop) = _DTYPES[entry["dtype"]], entry["data_offsets"]
        if start < 0 or stop - start != math.prod(entry["shape"]) * dtype.itemsize:
            raise ValueError(f"the shape of {key!r} does not fit its bytes")
        array = np.empty(entry["shape"], dtype)
        self._file.seek(self._start + start)
        self._file.readinto(bytes_of(array))  # type: ignore[attr-defined]
        return array

"""The disk cache of machine code. It is disposable: whatever is missing or damaged is compiled again."""

import contextlib
import hashlib
import os
import tempfile
import warnings
from pathlib import Path

from fusedflow.config import current_options

_SUFFIX = ".ffkernel"
_DIGEST_BYTES = hashlib.sha256().digest_size
_unwritable: set[Path] = set()


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def load(key: str) -> bytes | None:
    try:
        data = (current_options().cache_dir / (key + _SUFFIX)).read_bytes()
    except OSError:
        return None
    digest, content = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    return content if digest == _digest(key, content) else None


def save(key: str, content: bytes) -> None:
    folder = current_options().cache_dir
    try:
        # Whoever can write here can run code as this user.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, suffix=_SUFFIX, delete=False) as file:
            file.write(_digest(key, content) + content)
        os.replace(file.name, folder / (key + _SUFFIX))
    except OSError as error:
        if folder not in _unwritable:
            _unwritable.add(folder)
            warnings.warn(f"fusedflow cannot cache kernels in {folder}: {error.strerror}", RuntimeWarning, stacklevel=1)


def entries() -> list[Path]:
    return list(current_options().cache_dir.glob("*" + _SUFFIX))


def clear() -> int:
    """Removes the cached kernels, and nothing else in their folder. Returns how many there were."""
    found = entries()
    for path in found:
        with contextlib.suppress(FileNotFoundError):
            path.unlink()
    return len(found)

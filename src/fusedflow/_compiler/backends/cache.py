"""The disk cache of machine code. It is disposable: a missing or damaged entry is compiled again."""

import contextlib
import errno
import hashlib
import itertools
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

from fusedflow._base.config import current_options
from fusedflow._compiler.backends import bundle

_SUFFIX = ".ffkernel"
_DIGEST_BYTES = hashlib.sha256().digest_size
# The limit holds about 20,000 kernels. It is enforced on a process's first save, and periodically after that.
_MAX_BYTES, _SAVES_BETWEEN_TRIMS = 256 << 20, 256
_saves = itertools.count()
_warned: set[str] = set()
_records: list[dict[str, bytes]] = []


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _is_trusted(status: os.stat_result) -> bool:
    """Rejects a file that another user could have written, since loading it would run their code as this user."""
    return not hasattr(os, "geteuid") or (status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022)


def _warn(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=1)


@contextlib.contextmanager
def recording() -> Iterator[dict[str, bytes]]:
    """Collects each entry that any thread loads or saves within the block."""
    _records.append({})
    try:
        yield _records[-1]
    finally:
        _records.pop()


def _note(key: str, content: bytes) -> None:
    for record in _records:
        record[key] = content


def load(key: str) -> bytes | None:
    if shipped := bundle.shipped():
        return shipped.load(key)
    path = current_options().cache_dir / (key + _SUFFIX)
    try:
        with path.open("rb") as file:
            if not _is_trusted(os.fstat(file.fileno())):
                raise PermissionError(errno.EPERM, "Another user owns them or may write to them")
            data = file.read()
    except OSError as error:
        if isinstance(error, PermissionError):
            advice = "To ship kernels, use `python -m fusedflow precompile`"
            _warn(f"fusedflow ignores kernels in {path.parent}: {error.strerror}. {advice}")
        return None
    digest, content = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    if digest != _digest(key, content):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Eviction goes by modification time, so mark the entry as recently used.
    _note(key, content)
    return content


def save(key: str, content: bytes) -> None:
    _note(key, content)
    folder = current_options().cache_dir
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if next(_saves) % _SAVES_BETWEEN_TRIMS == 0:
            _trim()
        descriptor, temporary = tempfile.mkstemp(_SUFFIX, dir=folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(_digest(key, content) + content)
            os.replace(temporary, folder / (key + _SUFFIX))
        finally:
            Path(temporary).unlink(missing_ok=True)
    except OSError as error:
        _warn(f"fusedflow cannot cache kernels in {folder}: {error.strerror}")


def _trim() -> None:
    """Evicts the least recently used entries until the cache fits its size limit."""
    found = []
    for path in entries():
        with contextlib.suppress(FileNotFoundError):  # Another process may have evicted it.
            found.append(((status := path.stat()).st_mtime, status.st_size, path))
    total = 0
    for _, size, path in sorted(found, reverse=True):
        if (total := total + size) > _MAX_BYTES:
            path.unlink(missing_ok=True)


def entries() -> list[Path]:
    return list(current_options().cache_dir.glob("*" + _SUFFIX))


def clear() -> int:
    """Removes the cached kernels, and nothing else in their folder. Returns how many there were."""
    found = entries()
    for path in found:
        with contextlib.suppress(FileNotFoundError):
            path.unlink()
    return len(found)

"""Replaces a file so that a kill or a power cut leaves either the old contents or the new."""

import contextlib
import os
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_PARTIAL = f".{'[0-9a-f]' * 32}.partial"
# A writer locks its file before it writes anything, and that never takes this many seconds.
_TIME_TO_LOCK = 60


def _flush(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There, `fsync` leaves the data in the drive's cache.
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary.open("wb") as file:
            if sys.platform != "win32":
                with contextlib.suppress(OSError):  # Some file systems have no locks.
                    fcntl.flock(file, fcntl.LOCK_EX)
            yield file
            file.flush()
            _flush(file.fileno())
            if sys.platform == "win32":  # An open file cannot be renamed.
                file.close()
            temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:  # Windows cannot open a folder.
        stack.callback(os.close, folder := os.open(path.parent, os.O_RDONLY))
        _flush(folder)


def remove_abandoned(folder: Path) -> None:
    """Removes what killed writers have left. A live one holds a lock, or on Windows just has its file open."""
    for path in folder.glob(_PARTIAL):
        with contextlib.suppress(OSError):
            if sys.platform != "win32":
                with path.open("rb+") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if (
                        not (status := os.fstat(file.fileno())).st_size
                        and time.time() < status.st_mtime + _TIME_TO_LOCK
                    ):
                        continue
            path.unlink()

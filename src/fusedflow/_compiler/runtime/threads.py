"""The pool of worker threads. They run native code, and `backends.cpu.launcher` hands them work."""

import ctypes
import os
import threading

import numpy as np

from fusedflow._compiler.backends.cpu import abi
from fusedflow._compiler.backends.cpu.loader import launcher_address

_MOST_WORKERS = 255

_mailboxes = np.zeros((_MOST_WORKERS, abi.MAILBOX_WORDS), np.int64)
MAILBOXES_ADDRESS = _mailboxes.ctypes.data
_started = 0
_starting = threading.Lock()

_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))


def ensure_workers(workers: int) -> int:
    """Starts threads until there are `workers` of them, or the pool is full. Returns how many can be used."""
    global _started  # noqa: PLW0603
    if workers <= _started:
        return workers
    serve = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)(launcher_address("serve"))
    with _starting:
        while _started < min(workers, _MOST_WORKERS):
            mailbox = _mailboxes[_started]
            mailbox[abi.STATE], mailbox[abi.LOCK] = abi.IDLE, _new_lock()
            _acquire(int(mailbox[abi.LOCK]), 0)
            _started += 1  # Count it first, so that an interrupt cannot put two workers on one mailbox.
            # The thread holds the mailbox, which keeps its memory alive through interpreter shutdown.
            threading.Thread(
                target=lambda box, thread: serve(box.ctypes.data, thread),
                args=(mailbox, _started),
                name=f"fusedflow-{_started}",
                daemon=True,
            ).start()
    return min(workers, _started)


def _forget_workers() -> None:
    global _started, _starting
    _started, _starting = 0, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)

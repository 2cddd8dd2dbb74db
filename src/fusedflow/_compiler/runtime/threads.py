"""The pool of worker threads. They run native code, and `backends.cpu.jobs` hands them work."""

import ctypes
import os
import threading

import numpy as np

from fusedflow._compiler.backends.cpu import abi
from fusedflow._compiler.backends.cpu.builtins import runtime_addresses

MOST_WORKERS = 255

_mailboxes = np.zeros((MOST_WORKERS, abi.MAILBOX_WORDS), np.int64)
MAILBOXES_ADDRESS = _mailboxes.ctypes.data
_starting = threading.Lock()

_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))


def start_workers(workers: int) -> None:
    """Starts threads until there are `workers` of them. A mailbox has a worker if it has a lock."""
    serve = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)(runtime_addresses()["serve"])
    with _starting:
        for number, mailbox in enumerate(_mailboxes[:workers], 1):
            if not mailbox[abi.LOCK]:
                _acquire(lock := _new_lock(), 0)
                mailbox[abi.LOCK] = lock  # Set it first, so that an interrupt cannot put two workers on one mailbox.
                # The thread holds the mailbox, which keeps its memory alive through interpreter shutdown.
                threading.Thread(
                    target=lambda box, thread: serve(box.ctypes.data, thread),
                    args=(mailbox, number),
                    name=f"fusedflow-{number}",
                    daemon=True,
                ).start()


def _forget_workers() -> None:
    global _starting
    _mailboxes[:], _starting = 0, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)

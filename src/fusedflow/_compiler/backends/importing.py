"""Imports Numba lazily. Ctrl-C is deferred meanwhile, because it would leave Numba permanently half imported."""

import importlib
import signal
import sys
import threading


def import_numba() -> None:
    if "numba" in sys.modules or threading.current_thread() is not threading.main_thread():
        return
    if (handler := signal.getsignal(signal.SIGINT)) is None:  # It was not set from Python, so it could not be restored.
        return
    caught: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        importlib.import_module("numba")
    finally:
        signal.signal(signal.SIGINT, handler)
    if caught:
        signal.raise_signal(signal.SIGINT)

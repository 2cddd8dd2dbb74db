"""Counts of the work that this process has done."""

from dataclasses import dataclass

COUNTS = {"traces": 0, "kernels_compiled": 0, "kernels_loaded": 0}


@dataclass(frozen=True, slots=True)
class Stats:
    traces: int
    kernels_compiled: int
    kernels_loaded: int


def stats() -> Stats:
    """How many traces this process has made, and how many kernels it has compiled or loaded from disk."""
    return Stats(**COUNTS)

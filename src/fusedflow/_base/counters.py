"""Process-wide counters of tracing and compilation."""

from dataclasses import dataclass

COUNTS = {"traces": 0, "kernels_compiled": 0, "kernels_loaded": 0}


@dataclass(frozen=True, slots=True)
class Stats:
    """A snapshot of the counters that `ff.stats` reports.

    Attributes:
        traces: the number of traces made.
        kernels_compiled: the number of kernels compiled.
        kernels_loaded: the number of kernels loaded from the disk cache.
    """

    traces: int
    kernels_compiled: int
    kernels_loaded: int


def stats() -> Stats:
    """Returns how many traces this process has made, and how many kernels it has compiled or loaded from disk.

    The result is a snapshot, with the attributes `traces`, `kernels_compiled` and `kernels_loaded`. Compare two
    snapshots to find out whether the code between them compiled anything.
    """
    return Stats(**COUNTS)

"""How many threads this process can keep busy."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path


def _quotas(root: Path) -> Iterator[float]:
    """The limits of this process's control group and of those round it, in cores."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if "cpu" in controllers.split(",") else ["cpu.max"]
        for group in (Path(path), *Path(path).parents):
            folder = root / "sys/fs/cgroup" / controllers / group.relative_to("/")
            with contextlib.suppress(OSError, ValueError):  # With no limit, the first word is "max" or -1.
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                yield quota / period if quota > 0 else math.inf


def usable_cores(root: Path = Path("/")) -> int:
    """Threads beyond a container's quota would get the whole process throttled.

    Efficiency cores count, since a thread that has finished its share of a kernel helps the slower ones.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        return max(math.floor(min([cores, *_quotas(root)])), 1)
    except OSError:
        return cores

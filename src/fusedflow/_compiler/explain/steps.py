"""What a report records about each step of a plan, and about the values that connect the steps."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fusedflow._base.devices import LOCAL_CPU_NAME, gpu_index, short_name
from fusedflow._base.locations import Location, located
from fusedflow._compiler.backends.cpu.schedule import schedule_kernel
from fusedflow._compiler.fusion.kernels import Kernel
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.listing import list_statements
from fusedflow.errors import InvalidArgumentError


class Wiring(NamedTuple):
    """The values at the boundary of a plan, which a drawing needs besides the steps."""

    #: Each input and each output comes with its label.
    inputs: Sequence[tuple[str, Value]]
    constants: Sequence[Value]
    outputs: Sequence[tuple[str, Value]]
    #: The value that each parameter of a partition receives.
    origins: Mapping[Node, Value]


@dataclass(frozen=True)
class StepReport:
    """A kernel, a step that a library runs, or a transfer between devices."""

    name: str
    #: The names of the ops that it computes.
    ops: tuple[str, ...]
    #: Traffic to and from arrays. What stays in registers or in a tile is not counted.
    bytes_read: int
    bytes_written: int
    #: Why it was not fused with what follows it.
    reason: str
    _reads: tuple[str, ...] = field(repr=False)
    _writes: tuple[str, ...] = field(repr=False)
    _nodes: tuple[Node, ...] = field(repr=False)
    _kernel: Kernel | None = field(default=None, repr=False)
    #: The device that it runs on or, for a transfer, the destination.
    device: str = LOCAL_CPU_NAME
    _fastmath: bool = field(default=False, repr=False)
    _loops: Sequence[tuple[Location, str]] = field(default=(), repr=False)

    @property
    def source(self) -> str:
        """A kernel's code, for reading: its loops, or for a GPU its `numba.cuda` source. The notation may change."""
        if self._kernel is None or gpu_index(self.device) is None:
            return list_statements(schedule_kernel(self._kernel).statements).text if self._kernel else ""
        from fusedflow._compiler.backends.cuda import drivers, schedule, source

        return source.generate_source(
            schedule.schedule_kernel(self._kernel, drivers.Driver.geometry), self._fastmath
        ).text

    def ptx(self, cc: tuple[int, int] = (9, 0)) -> str:
        """A GPU kernel's PTX for that compute capability. It needs the extra `cuda`, but no GPU."""
        if self._kernel is None or gpu_index(self.device) is None:
            raise InvalidArgumentError(located(f"{self.name} runs no GPU kernel, so it has no PTX"))
        from fusedflow._compiler.backends.cuda.toolchain import to_ptx

        return to_ptx(self.source, cc)

    @property
    def _heading(self) -> str:
        return (
            self.name
            if self.device == LOCAL_CPU_NAME or not self._nodes
            else f"{self.name} on {short_name(self.device)}"
        )

    def _facts(self) -> dict[str, str]:
        counts = Counter(self.ops or ["copy"])
        return {
            "ops": ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts.items()),
            "reads": f"{', '.join(self._reads) or 'nothing'} ({format_bytes(self.bytes_read)})",
            "writes": f"{', '.join(self._writes) or 'nothing'} ({format_bytes(self.bytes_written)})",
            "ends": self.reason,
        }


def format_bytes(count: int) -> str:
    power = min(int(math.log10(max(count, 1))) // 3, 4)
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"

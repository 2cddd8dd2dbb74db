"""What `explain` returns: the steps of a plan, as text, DOT and HTML."""

import html
import itertools
import math
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fusedflow.backends.cpu.schedule import Schedule
from fusedflow.compiler.drawing import as_dot, as_svg, boxes_of
from fusedflow.fusion.cuts import is_view
from fusedflow.fusion.kernels import Kernel
from fusedflow.fusion.listing import Listing
from fusedflow.fusion.nests import Buffer
from fusedflow.fusion.program import Program, Subprogram
from fusedflow.ir.graph import Node

_MOST_DRAWN = 400


class Names(NamedTuple):
    """What the user calls a program, its inputs and its outputs."""

    title: str
    inputs: Sequence[str]
    outputs: Sequence[str]


@dataclass(frozen=True)
class StepReport:
    """A kernel, or a step that NumPy runs."""

    name: str
    #: The names of the ops that it computes.
    ops: tuple[str, ...]
    #: Traffic to and from arrays. What stays in registers or in a tile is not counted.
    bytes_read: int
    bytes_written: int
    #: Why it ends where it does.
    reason: str
    _reads: tuple[str, ...] = field(repr=False)
    _writes: tuple[str, ...] = field(repr=False)
    _nodes: tuple[Node, ...] = field(repr=False)
    _kernel: Kernel | None = field(repr=False)

    @property
    def source(self) -> str:
        """A kernel's loops, for reading. The notation may change."""
        return Listing(Schedule(self._kernel).statements).text if self._kernel else ""

    def _facts(self) -> dict[str, str]:
        counts = Counter(self.ops or ["copy"])
        return {
            "ops": ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts.items()),
            "reads": f"{', '.join(self._reads) or 'nothing'} ({_size(self.bytes_read)})",
            "writes": f"{', '.join(self._writes) or 'nothing'} ({_size(self.bytes_written)})",
            "ends": self.reason,
        }


class Report:
    def __init__(self, names: Names, steps: Sequence[StepReport], removed: Mapping[str, int], program: Program) -> None:
        self.steps = tuple(steps)
        self.kernels = tuple(step for step in steps if step._kernel)
        #: How many nodes the optimizer removed, by cause.
        self.removed = dict(removed)
        self._names, self._program = names, program

    def _summary(self) -> str:
        others = Counter(step.name for step in self.steps if not step._kernel)
        counts = [(len(self.kernels), "kernel"), (others.pop("NumPy step", 0), "NumPy step")]
        counts += [(count, noun) for noun, count in others.items()]
        steps = ", ".join(f"{count} {noun}{'s' * (count != 1)}" for count, noun in counts)
        moved = sum(step.bytes_read + step.bytes_written for step in self.steps)
        removed = ", ".join(f"{count} {cause}" for cause, count in self.removed.items() if count) or "none"
        return f"{self._names.title}: {steps}, {_size(moved)} moved; nodes removed: {removed}"

    def __str__(self) -> str:
        lines = [self._summary()]
        for step in self.steps:
            lines.append(step.name)
            for label, text in step._facts().items():
                lines.append(textwrap.fill(text, 100, initial_indent=f"  {label:<8}", subsequent_indent=" " * 10))
        return "\n".join(lines)

    __repr__ = __str__

    def to_html(self) -> str:
        """A table of the steps, and a drawing with a box round each kernel. Notebooks show this."""

        def row(tag: str, cells: Iterable[str]) -> str:
            return f"<tr>{''.join(f'<{tag} style=text-align:left>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        rows = [row("td", (step.name, *step._facts().values())) for step in self.steps]
        table = f"<table cellpadding=5>{row('th', ('step', 'ops', 'reads', 'writes', 'ends'))}{''.join(rows)}</table>"
        boxes = boxes_of(self)
        picture = as_svg(boxes) if len(boxes) <= _MOST_DRAWN else "<p>The plan is too large to draw. See to_dot().</p>"
        return f'<p>{html.escape(self._summary())}</p>{table}<div style="overflow:auto">{picture}</div>'

    _repr_html_ = to_html

    def to_dot(self) -> str:
        """The graph in Graphviz's language, with a box round each kernel."""
        return as_dot(self._names.title, boxes_of(self))


def _size(count: int) -> str:
    power = min(int(math.log10(max(count, 1))) // 3, 4)
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _bytes_touched(kernel: Kernel, buffers: Sequence[Buffer]) -> int:
    touched: Counter[Buffer] = Counter()
    for nest in kernel.nests:
        for buffer, address, is_indirect in nest.accesses:
            steps = zip(nest.extents, address.strides, strict=True)
            touched[buffer] += (
                buffer.value.spec.size if kernel.loop else math.prod(n for n, s in steps if s or is_indirect)
            )
    return sum(min(touched[buffer], buffer.value.spec.size) * buffer.value.spec.dtype.itemsize for buffer in buffers)


def _why_numpy(node: Node) -> str:
    dtypes = sorted({str(spec.dtype) for spec in (*node.specs, *(value.spec for value in node.inputs))})
    return f"{node.op.name} has no fused form" + (f" for {' and '.join(dtypes)}" if node.op.kind else "")


def make_report(names: Names, program: Program, removed: Mapping[str, int]) -> Report:
    steps, kernel_numbers = [], itertools.count(1)
    for step in program.steps:
        if isinstance(step, Kernel):
            name, nodes, kernel = f"kernel {next(kernel_numbers)}", step.nodes, step
            read, written = (_bytes_touched(step, buffers) for buffers in (step.inputs, step.outputs))
            reason = "; ".join(step.reasons) or "its results are the final ones"
        elif not is_view(step.node):
            name, nodes, kernel, reason = "NumPy step", (step.node,), None, _why_numpy(step.node)
            if isinstance(step, Subprogram):
                name, reason = "Python loop", f"it runs a plan of {len(step.body.steps)} steps, since {step.reason}"
            read, written = (sum(buffer.value.spec.nbytes for buffer in side) for side in (step.inputs, step.outputs))
        else:
            continue
        reads, writes = (tuple(str(buffer.value.spec) for buffer in side) for side in (step.inputs, step.outputs))
        ops = tuple(node.op.name for node in nodes)
        steps.append(StepReport(name, ops, read, written, reason, reads, writes, nodes, kernel))
    return Report(names, steps, removed, program)

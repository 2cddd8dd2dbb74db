"""What `explain` returns: the steps of a plan, as text, DOT and HTML."""

import html
import itertools
import linecache
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import CodeType
from typing import NamedTuple

from fusedflow._base.locations import Location
from fusedflow._compiler.explain.drawing import as_dot, as_svg, boxes_of
from fusedflow._compiler.explain.steps import StepReport, Wiring, format_bytes
from fusedflow._ir.rewrites import Rewrite, Tally

_MOST_DRAWN = 400


class ReportLabels(NamedTuple):
    """The user's names for a program, its inputs and its outputs."""

    title: str
    inputs: Sequence[str]
    outputs: Sequence[str]


class SourceLine(NamedTuple):
    """A line of the user's function."""

    file: str
    number: int
    text: str
    #: "compiled", "Python", or "" for a line that does nothing.
    runs_as: str
    #: Why it runs as Python.
    reason: str = ""
    #: What each loop on it has become, or which dependence keeps that serial.
    loops: tuple[str, ...] = ()

    def __str__(self) -> str:
        notes = "".join(f"\n{'':>14} |   ^ {note}" for note in (self.reason, *self.loops) if note)
        return f"{self.number:>5} {self.runs_as:<8} | {self.text}{notes}"


def source_lines(code: CodeType, reasons: Mapping[int, str]) -> list[SourceLine]:
    """Annotates a function's lines. `reasons` maps a line's number to why it runs as Python, or to "" if compiled."""
    lines = []
    for number in range(code.co_firstlineno, max(reasons, default=0) + 1):
        text, reason = linecache.getline(code.co_filename, number).rstrip(), reasons.get(number)
        is_idle = (
            reason is None or (text and text.lstrip()[:1] == "#") or (not text and linecache.getlines(code.co_filename))
        )
        runs_as = "" if is_idle else "Python" if reason else "compiled"
        is_repeated = is_idle or reason == reasons.get(number - 1)
        lines.append(SourceLine(code.co_filename, number, text, runs_as, "" if is_repeated else reason or ""))
    return lines


class Report:
    steps: tuple[StepReport, ...]
    kernels: tuple[StepReport, ...]
    #: How many nodes the optimizer removed, by cause.
    removed: dict[str, int]
    #: How often each rewrite has fired, by name.
    rewrites: dict[str, int]
    #: The function's source, and that of each helper that has been split.
    lines: tuple[SourceLine, ...] = ()
    #: The line of each loop, and what it has become.
    loops: tuple[tuple[Location, str], ...]

    def __init__(self, title: str, steps: Sequence[StepReport], removed: Tally, wiring: Wiring) -> None:
        self.steps = tuple(steps)
        self.kernels = tuple(step for step in steps if step._kernel)
        self.removed = {cause: count for cause, count in removed.items() if isinstance(cause, str)}
        self.rewrites = {each.name: count for each, count in removed.items() if isinstance(each, Rewrite)}
        self.loops = tuple(dict.fromkeys(note for step in steps for note in step._loops))
        self._title, self._wiring = title, wiring

    def _summary(self) -> str:
        others = Counter(step.name for step in self.steps if not step._kernel)
        counts = [(len(self.kernels), "kernel"), (others.pop("NumPy step", 0), "NumPy step")]
        counts += [(count, noun) for noun, count in others.items()]
        steps = ", ".join(f"{count} {noun}{'' if count == 1 else 's'}" for count, noun in counts)
        moved = sum(step.bytes_read + step.bytes_written for step in self.steps)
        removed = ", ".join(f"{count} {cause}" for cause, count in self.removed.items() if count) or "none"
        fired = ", ".join(f"{name} ({count})" for name, count in self.rewrites.items())
        whole = f"{self._title}: {steps}, {format_bytes(moved)} moved; nodes removed: {removed}"
        return f"{whole}; rewrites: {fired}" if fired else whole

    def __str__(self) -> str:
        lines = [self._summary()]
        for step in self.steps:
            lines.append(step._heading)
            for label, text in step._facts().items():
                lines.append(textwrap.fill(text, 100, initial_indent=f"  {label:<8}", subsequent_indent=" " * 10))
        shown = {(line.file, line.number) for line in self.lines}
        elsewhere = [f"the loop at {location}: {text}" for location, text in self.loops if location not in shown]
        return "\n".join([*lines, *map(str, self.lines), *elsewhere])

    __repr__ = __str__

    def to_html(self) -> str:
        """A table of the steps, and a drawing with a box round each kernel. Notebooks show this."""

        def row(tag: str, cells: Iterable[str]) -> str:
            return f"<tr>{''.join(f'<{tag} style=text-align:left>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        rows = [row("td", (step._heading, *step._facts().values())) for step in self.steps]
        table = f"<table cellpadding=5>{row('th', ('step', 'ops', 'reads', 'writes', 'ends'))}{''.join(rows)}</table>"
        boxes = boxes_of(self)
        picture = as_svg(boxes) if len(boxes) <= _MOST_DRAWN else "<p>The plan is too large to draw. See to_dot().</p>"
        source = html.escape("\n".join(map(str, self.lines)))
        return (
            f'<p>{html.escape(self._summary())}</p><pre>{source}</pre>{table}<div style="overflow:auto">{picture}</div>'
        )

    _repr_html_ = to_html

    def to_dot(self) -> str:
        """The graph in Graphviz's language, with a box round each kernel."""
        return as_dot(self._title, boxes_of(self))


def combined_report(title: str, reports: Sequence[Report], lines: Sequence[SourceLine]) -> Report:
    """Merges the reports of a function's compiled regions into one."""
    numbers = itertools.count(1)
    steps = [replace(s, name=f"kernel {next(numbers)}") if s._kernel else s for report in reports for s in report.steps]
    wiring = Wiring(
        [pair for report in reports for pair in report._wiring.inputs],
        [value for report in reports for value in report._wiring.constants],
        [pair for report in reports for pair in report._wiring.outputs],
        {node: value for report in reports for node, value in report._wiring.origins.items()},
    )
    removed = {cause: sum(other.removed[cause] for other in reports) for report in reports for cause in report.removed}
    whole = Report(title, steps, dict(removed.items()), wiring)
    whole.rewrites = dict(sum((Counter(report.rewrites) for report in reports), Counter()))
    whole.loops = tuple(dict.fromkeys(note for report in reports for note in report.loops))
    whole.lines = tuple(
        line._replace(loops=tuple(text for location, text in whole.loops if location == line[:2])) for line in lines
    )
    return whole

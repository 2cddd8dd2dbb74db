"""Draws a report's plan, as DOT for Graphviz or as self-contained SVG."""

from __future__ import annotations

import html
import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from fusedflow._compiler.explain.steps import StepReport, Wiring
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.spec import Spec
from fusedflow._ir.structural import view_base


class Drawable(Protocol):
    """What a drawing needs from a report."""

    steps: tuple[StepReport, ...]
    _wiring: Wiring


@dataclass(frozen=True, eq=False)
class Box:
    label: str
    #: "input", "constant", "output", or an op's name.
    role: str
    specs: Sequence[Spec]
    sources: Sequence[Box] = ()
    #: The name of the kernel that it is in.
    kernel: str = ""

    @property
    def lines(self) -> list[str]:
        return [self.label, ", ".join(map(str, self.specs))] if self.specs else [self.label]


def boxes_of(report: Drawable) -> list[Box]:
    """Returns the boxes in topological order. A cheap node that several kernels compute has a box in each."""
    wiring = report._wiring
    latest = {value.node: Box(name, "input", [value.spec]) for name, value in wiring.inputs}
    latest |= {
        value.node: Box("constant", "constant", [value.spec]) for value in wiring.constants if value.spec.size != 1
    }
    boxes = list(latest.values())

    def origin(value: Value) -> Node:
        while (node := view_base(value).node) in wiring.origins:
            value = wiring.origins[node]
        return node

    def sources(values: Sequence[Value]) -> list[Box]:
        return [latest[node] for node in dict.fromkeys(map(origin, values)) if node in latest]

    for step in report.steps:
        for node in step._nodes:
            latest[node] = Box(
                node.op.name, node.op.name, node.specs, sources(node.inputs), step._heading if step._kernel else ""
            )
            boxes.append(latest[node])
    return boxes + [Box(name, "output", [value.spec], sources([value])) for name, value in wiring.outputs]


def _quoted(*lines: str) -> str:
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join(escaped) + '"'


def as_dot(title: str, boxes: Sequence[Box]) -> str:
    numbers = {box: number for number, box in enumerate(boxes)}
    lines = [f"digraph {{ label={_quoted(title)}", "  node [shape=box, style=rounded]"]
    for kernel, members in itertools.groupby(boxes, lambda box: box.kernel):
        nodes = [f"  n{numbers[box]} [label={_quoted(*box.lines)}]" for box in members]
        lines += (
            [f"  subgraph cluster{len(lines)} {{ labeljust=l label={_quoted(kernel)}", *nodes, "  }"]
            if kernel
            else nodes
        )
    lines += [f"  n{numbers[source]} -> n{numbers[box]}" for box in boxes for source in box.sources]
    return "\n".join([*lines, "}"])


# In pixels, for a 12-pixel monospaced font.
_CHARACTER, _HEIGHT, _GAP, _MARGIN = 7.3, 36, 22, 12


def _rows(boxes: Sequence[Box]) -> Iterator[tuple[str, list[list[Box]]]]:
    """Lays out each kernel, and each run of boxes outside any kernel, in rows such that every edge points down."""
    for (kernel, _), members in itertools.groupby(boxes, lambda box: (box.kernel, box.role == "output")):
        depth: dict[Box, int] = {}
        rows: dict[int, list[Box]] = defaultdict(list)
        for box in members:
            depth[box] = max((depth[source] + 1 for source in box.sources if source in depth), default=0)
            rows[depth[box]].append(box)
        yield kernel, list(rows.values())


def as_svg(boxes: Sequence[Box]) -> str:
    width = {box: _CHARACTER * max(map(len, box.lines)) + _MARGIN for box in boxes}
    pending_uses = Counter(source for box in boxes for source in box.sources)
    # The point at which each live value left the previous row. Its edge crosses a row through a gap of its own.
    live: dict[Box, tuple[float, float]] = {}
    frames, edges, shapes, y, half_width = [], [], [], float(_MARGIN), 0.0
    for kernel, rows in _rows(boxes):
        top, span = y, 0.0
        y += _GAP if kernel else 0
        for row in rows:
            pending_uses.subtract(source for box in row for source in box.sources)
            sources = {box: [box] for box in live if pending_uses[box]} | {box: [*box.sources] for box in row}
            room = {box: width[box] + _GAP if box in row else _MARGIN for box in sources}
            above, live, x = live, {}, -sum(room.values()) / 2
            span = max(span, 10 * _MARGIN - 2 * x)
            for box in sorted(sources, key=lambda box: statistics.fmean([above[s][0] for s in sources[box]] or [0])):
                middle, x = x + room[box] / 2, x + room[box]
                edges += [_edge(*above[source], middle, y) for source in sources[box]]
                live[box] = (middle, y + _HEIGHT)
                if box in row:
                    shapes.append(_rectangle(middle, y, width[box], _HEIGHT, "#fff" if kernel else "#f4f1e6"))
                    shapes += [_text(middle, y + 15 + 14 * place, line) for place, line in enumerate(box.lines)]
            y += _HEIGHT + _GAP
        if kernel:
            frames.append(_rectangle(0, top, span, y - top - _MARGIN, "#e8f0fb"))
            frames.append(_text(6 - span / 2, top + 15, kernel, "start"))
            y += _MARGIN
        half_width = max(half_width, span / 2 + _MARGIN)
    size = f'width="{2 * half_width:.0f}" height="{y:.0f}" viewBox="{-half_width:.0f} 0 {2 * half_width:.0f} {y:.0f}"'
    return f'<svg {size} style="font:12px monospace;background:#fff">{"".join([*frames, *edges, *shapes])}</svg>'


def _edge(x0: float, y0: float, x1: float, y1: float) -> str:
    """Draws an edge down to a row and on through it. A box that is drawn later hides the part behind it."""
    bends = " ".join(f"{x:.0f} {(y0 + y1) / 2:.0f}" for x in (x0, x1))
    return f'<path d="M{x0:.0f} {y0:.0f}C{bends} {x1:.0f} {y1:.0f}v{_HEIGHT}" fill="none" stroke="#667"/>'


def _rectangle(middle: float, top: float, width: float, height: float, fill: str) -> str:
    place = f'x="{middle - width / 2:.0f}" y="{top:.0f}" width="{width:.0f}" height="{height:.0f}"'
    return f'<rect {place} rx="6" fill="{fill}" stroke="#667"/>'


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="#111">{html.escape(text)}</text>'

"""What `profile` returns: where a call's time went, and how near each part came to the machine's limits."""

import html
import linecache
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusedflow._base.locations import Location
from fusedflow._compiler.explain.steps import format_bytes

_HEADINGS = ("ms", "share", "runs", "moved", "operations", "bandwidth", "arithmetic")
# A row with less of the time than this is left out of the text and the HTML.
_LEAST_SHOWN = 0.005


class ProfileRow(NamedTuple):
    """The totals of one step, or of one line."""

    #: "kernel 1" or "NumPy step 2" for a step, and "compiled" or "Python" for a line.
    name: str
    #: For a step, the line that accounts for the most of it.
    file: str
    number: int
    seconds: float
    runs: int
    #: These are None where they are not known.
    bytes_moved: float | None = None
    operations: float | None = None
    #: The shares of the machine's peaks that it reached. It is limited by whichever is greater.
    bandwidth: float | None = None
    arithmetic: float | None = None

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()


@dataclass(frozen=True, repr=False)
class Profile:
    title: str
    #: What the function returned.
    result: Any
    #: The time of the call, which leaves out that spent capturing and compiling.
    seconds: float
    compile_seconds: float
    #: The kernels and NumPy steps in the order in which they first ran, and the lines in their files' order.
    steps: Sequence[ProfileRow]
    lines: Sequence[ProfileRow]

    def _summary(self) -> str:
        in_steps = sum(step.seconds for step in self.steps) / self.seconds
        times = f"{1e3 * self.seconds:.3g} ms, {min(in_steps, 1):.0%} of it in compiled steps"
        return f"{self.title}: {times}; {1e3 * self.compile_seconds:.3g} ms more to capture and compile"

    def _tables(self) -> Iterable[list[Sequence[str]]]:
        for heading, rows in (("step", self.steps), ("runs as", self.lines)):
            shown = [row for row in rows if row.seconds >= _LEAST_SHOWN * self.seconds]
            if shown:
                yield [(heading, *_HEADINGS, "line"), *map(self._cells, shown)]

    def _cells(self, row: ProfileRow) -> Sequence[str]:
        moved = "" if row.bytes_moved is None else format_bytes(round(row.bytes_moved))
        operations = "" if row.operations is None else f"{row.operations:.3g}"
        peaks = ("" if share is None else f"{share:.0%}" for share in (row.bandwidth, row.arithmetic))
        place = Location(row.file.replace("\\", "/").rpartition("/")[2], row.number)
        times = f"{1e3 * row.seconds:.3g}", f"{row.seconds / self.seconds:.0%}", str(row.runs)
        return row.name, *times, moved, operations, *peaks, f"{place}  {row.text}"

    def __str__(self) -> str:
        parts = [self._summary()]
        for table in self._tables():
            first, *widths, _ = (max(map(len, column)) for column in zip(*table, strict=True))
            rows = ([name.ljust(first), *map(str.rjust, cells, widths), line] for name, *cells, line in table)
            parts.append("\n".join(map("  ".join, rows)))
        return "\n\n".join(parts)

    __repr__ = __str__

    def to_html(self) -> str:
        """The same tables, with a bar behind each share. Notebooks show this."""

        def cell(tag: str, text: str) -> str:
            is_share = text[:-1].isdigit() and text.endswith("%")
            bar = f";background:linear-gradient(to right,#8ab4f880 {text},transparent 0)" if is_share else ""
            return f'<{tag} style="text-align:left{bar}">{html.escape(text)}</{tag}>'

        def rows(table: list[Sequence[str]]) -> Iterable[str]:
            for at, cells in enumerate(table):
                yield f"<tr>{''.join(cell('td' if at else 'th', text) for text in cells)}</tr>"

        tables = (f"<table cellpadding=5>{''.join(rows(table))}</table>" for table in self._tables())
        return f"<p>{html.escape(self._summary())}</p>{''.join(tables)}"

    _repr_html_ = to_html

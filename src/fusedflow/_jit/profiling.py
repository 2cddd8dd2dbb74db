"""Times one call. Each step of a plan is wrapped in a clock, and a trace function follows Python's lines."""

import contextlib
import sys
import sysconfig
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from fusedflow._base.contexts import setting
from fusedflow._base.locations import PACKAGE_FOLDER, Location, user_location
from fusedflow._compiler.explain.profile import Profile, ProfileRow
from fusedflow._compiler.explain.work import work_of_step
from fusedflow._compiler.fusion.kernels import Kernel
from fusedflow._compiler.fusion.nests import NumpyStep
from fusedflow._compiler.pipeline import compile_graph
from fusedflow._compiler.runtime.plan import STEP_WRAPPER
from fusedflow._jit.attempt import attempt
from fusedflow._jit.context import PROFILER
from fusedflow._jit.executable import Executable
from fusedflow._jit.region import compile_region
from fusedflow._jit.roofline import arithmetic_seconds, memory_seconds

_NOT_THE_USERS = (
    PACKAGE_FOLDER,
    "<fusedflow ",
    "<frozen ",
    "<string>",
    *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
)
_COMPILER = {function.__code__ for function in (attempt, compile_region, compile_graph, Executable.compile)}


@dataclass
class _Total:
    seconds: float = 0
    runs: int = 0


class _Profiler:
    def __init__(self, own_file: str) -> None:
        self.steps: dict[Kernel | NumpyStep, _Total] = {}
        self.python: dict[Location, _Total] = defaultdict(_Total)
        self.compiling = _Total()
        self._own_file = own_file
        #: What the time since `_since` is due to, innermost last.
        self._accounts, self._since = [self.python[user_location()]], time.perf_counter()

    def add(self, step: Kernel | NumpyStep, seconds: float) -> None:
        total = self.steps.setdefault(step, _Total())
        total.seconds, total.runs, self._since = total.seconds + seconds, total.runs + 1, self._since + seconds

    def settle(self) -> None:
        now = time.perf_counter()
        self._accounts[-1].seconds += max(now - self._since, 0)
        self._since = now

    def __call__(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        """The trace function, which is called as each frame starts."""
        file, is_compiler = frame.f_code.co_filename, frame.f_code in _COMPILER
        is_users = file == self._own_file or not file.startswith(_NOT_THE_USERS)
        if self._accounts[-1] is self.compiling or not (is_compiler or is_users):
            return None
        self.settle()
        self._accounts.append(self.compiling if is_compiler else self._accounts[-1])
        frame.f_trace_lines = not is_compiler
        return self._in_frame

    def _in_frame(self, frame: FrameType, event: str, _argument: Any) -> Any:
        self.settle()
        if event == "line":
            self._accounts[-1] = total = self.python[Location(frame.f_code.co_filename, frame.f_lineno)]
            total.runs += 1
        elif event == "return":
            self._accounts.pop()
        return self._in_frame

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        before = sys.gettrace()
        with setting(PROFILER, self), setting(STEP_WRAPPER, _timed):
            sys.settrace(self)
            try:
                yield
            finally:
                sys.settrace(before)
                self.settle()


def _timed(step: Kernel | NumpyStep, run: Callable[..., Any]) -> Callable[..., Any]:
    def timed(*operands: Any) -> Any:
        start = time.perf_counter()
        result = run(*operands)
        PROFILER.get().add(step, time.perf_counter() - start)
        return result

    return timed


def profile(title: str, own_file: str, call: Callable[[], Any]) -> Profile:
    """`own_file` has the function. Its lines are followed even if it is installed among the libraries."""
    profiler = _Profiler(own_file)
    with profiler.installed():
        result = call()
    steps, lines = _rows_of_steps(profiler.steps)
    lines += [ProfileRow("Python", *place, total.seconds, total.runs or 1) for place, total in profiler.python.items()]
    lines.sort(key=lambda row: (row.file, row.number))
    return Profile(title, result, sum(row.seconds for row in lines), profiler.compiling.seconds, steps, lines)


def _rows_of_steps(totals: dict[Kernel | NumpyStep, _Total]) -> tuple[list[ProfileRow], list[ProfileRow]]:
    """Gives a row for each step, and one for each line, among which the steps' totals are shared."""
    steps, parts, numbers = [], defaultdict[Location, list[tuple[float, ProfileRow]]](list), Counter[str]()
    for step, total in totals.items():
        work, noun = work_of_step(step), "kernel" if isinstance(step, Kernel) else "NumPy step"
        numbers[noun] += 1
        shares, each = work.lines or {user_location(): 1}, total.seconds / total.runs
        moved = work.bytes_read + work.bytes_written
        in_use = sum(buffer.value.spec.nbytes for buffer in {*step.inputs, *step.outputs})
        row = ProfileRow(f"{noun} {numbers[noun]}", *max(shares, key=shares.__getitem__), total.seconds, total.runs)
        row = row._replace(bytes_moved=moved * total.runs, bandwidth=memory_seconds(work, min(in_use, moved)) / each)
        if (arithmetic := work.arithmetic) is not None:
            row = row._replace(operations=arithmetic.operations * total.runs)
            row = row._replace(arithmetic=arithmetic_seconds(arithmetic, each) / each)
        steps.append(row)
        for place, share in shares.items():
            parts[place].append((share, row))
    return steps, [_row_of_line(place, found) for place, found in parts.items()]


def _row_of_line(place: Location, parts: Sequence[tuple[float, ProfileRow]]) -> ProfileRow:
    seconds = sum(share * row.seconds for share, row in parts)

    def total(field: str, is_rate: bool = False) -> float | None:
        terms = [(getattr(row, field), share * (row.seconds / seconds if is_rate else 1)) for share, row in parts]
        return None if any(value is None for value, _ in terms) else sum(value * weight for value, weight in terms)

    counts, peaks = (total("bytes_moved"), total("operations")), (total("bandwidth", True), total("arithmetic", True))
    return ProfileRow("compiled", *place, seconds, max(row.runs for _, row in parts), *counts, *peaks)

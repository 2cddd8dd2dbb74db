"""A captured piece of code as one generated function: the prologue, the plan and the epilogue."""

from __future__ import annotations

import enum
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from fusedflow._base.locations import located
from fusedflow._compiler.explain.report import Report
from fusedflow._frontend.capture.epilogue import eager
from fusedflow._frontend.capture.generators import Drawing
from fusedflow._frontend.capture.lists import ListFullError
from fusedflow._frontend.capture.overlaps import SourceOverwrittenError
from fusedflow._frontend.capture.policy import Mode
from fusedflow._frontend.capture.ragged import trimmed
from fusedflow._frontend.capture.sources import History
from fusedflow._frontend.capture.values import MISSING, UnprofitableError
from fusedflow._frontend.tracing.tape import tapes_of
from fusedflow._frontend.tracing.tensor import Tensor, assign
from fusedflow._ir.debug import VerificationError
from fusedflow._ir.graph import DataflowGraph
from fusedflow._ir.scalar.arithmetic import WideIntError
from fusedflow._ir.spec import Array, Layout
from fusedflow._jit.attempt import Attempt
from fusedflow._jit.checks import checks_in, lasting_effects, with_checks_first, with_checks_kept
from fusedflow._jit.costs import Backoff
from fusedflow._jit.executable import Executable, graph_of
from fusedflow._jit.native_guards import NativeGuards, Shortcut
from fusedflow._jit.taped import TapedCall
from fusedflow.errors import (
    FailedPreconditionError,
    NaNError,
    NoGradientError,
    OutOfRangeError,
    ResourceExhaustedError,
    UnavailableError,
)

# Regions that one piece of code keeps, in all and for one set of shapes. Beyond that the oldest go; kernels stay.
_MOST_KEYS, _MOST_PER_KEY = 512, 32
_MOST_LINES_TO_DECLINE = 40
# The plain code would not raise these, so running it would hide them.
_NOT_FROM_CHECKS = (
    ListFullError,
    VerificationError,
    NaNError,
    ResourceExhaustedError,
    FailedPreconditionError,
    UnavailableError,
)


class _Python(enum.Enum):
    PYTHON = enum.auto()


KEEPS_CHANGING = "the shapes or values that it depends on keep changing"

#: What a region gives when the plain code is to run instead. It gives `MISSING` when one of its guards fails.
PYTHON: Any = _Python.PYTHON
#: `entry(threads, first, second)`. With no threads, the call goes the general way, by devices and options.
Entry = Callable[[int, Any, Any], Any]
_Errors = tuple[type[Exception], ...]
#: Compiles one of our own functions.
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]

# There is one for each process, since at a fork another thread may hold it.
_LOCKS: dict[int, threading.RLock] = {}

_TEMPLATE = """
def region(threads, first, second):
    try:
        {prologue}
    except Exception:
        return MISSING
    {rest}
"""
_RUN = """try:
        {context}[{outputs}] = (plan if threads else launch)(threads, {operands})
    except Exception as error:
        if not may_rerun(error):
            raise
        return PYTHON"""


@dataclass(eq=False, slots=True, weakref_slot=True)
class Region:
    """One specialization of a piece of code. If capture has failed, it only tells when it would fail again."""

    enter: Entry
    executable: Executable | None
    #: Why the code runs as Python, if it does. The error itself would keep the arguments alive.
    reason: str
    #: An estimate of the microseconds that each run saves.
    gain: float
    #: If false, it serves only the call that it was captured in.
    is_reusable: bool
    #: The objects that its guards refer to weakly.
    referents: list[Any]
    shortcut: Shortcut | None = None
    #: The region for other step numbers, until a cache takes it.
    standby: Region | None = None
    #: For code that runs as Python: whether splitting it has lately been of use.
    splitting: Backoff = field(default_factory=lambda: Backoff(4))


class Template(NamedTuple):
    """What a region is made of. Only the first four fields depend on sizes."""

    executable: Executable
    #: The names in its code, and the layouts that arrays must have, as pairs.
    constants: tuple[tuple[str, Any], ...]
    layouts: tuple[tuple[str, Layout], ...]
    gain: float
    code: CodeType
    guards: NativeGuards
    #: The errors after which the plain code is to run, and whether only one thread at a time may run it.
    reruns_after: _Errors
    is_exclusive: bool
    is_reusable: bool

    def region(self, referents: Sequence[Any] = (), launch: Callable[..., Any] | None = None) -> Region:
        executable, namespace = self.executable, dict(self.constants)
        namespace["launch"] = launch or _launcher(executable)
        namespace["may_rerun"] = functools.partial(_may_rerun, executable, self.reruns_after)
        entry = FunctionType(self.code, namespace)
        enter = functools.partial(_exclusively, entry) if self.is_exclusive else entry
        region = Region(enter, executable, "", self.gain, self.is_reusable, list(referents))
        install = functools.partial(self.guards.install, dict(self.layouts), _compiled)
        namespace["plan"] = functools.partial(
            _first_launch, executable, install, weakref.ref(entry), weakref.ref(region)
        )
        return region


def compile_region(
    attempt: Attempt, fastmath: bool, reason: str = "", compile_pullback: Compiler | None = None
) -> Region:
    """Generates a region's function. Its kernels are compiled when it first runs.

    Args:
        reason: why the code is left to Python although it was captured.
        compile_pullback: given for a call under a tape.
    """
    referents = attempt.capture.prologue.referents
    if reason := reason or str(attempt.error or ""):
        is_reusable, prologue, namespace = _prologue_of(attempt)
        is_unprofitable = isinstance(attempt.error, UnprofitableError | None)
        # Checking all of such code could take longer than running it.
        prologue = prologue[:_MOST_LINES_TO_DECLINE] if is_unprofitable else prologue
        return Region(generate_entry(prologue, ["return PYTHON"], namespace), None, reason, 0, is_reusable, referents)
    template = template_of(attempt, fastmath, may_write=not compile_pullback)
    region = template.region(
        referents, compile_pullback and _taped_launcher(attempt, template.executable, compile_pullback)
    )
    if standby := attempt.standby:
        region.standby = compile_region(standby, fastmath, compile_pullback=compile_pullback)
        assert region.standby.executable is not None
        region.standby.executable.prepare([standby.capture.prologue[input.operand] for input in standby.inputs])
    return region


def _prologue_of(attempt: Attempt) -> tuple[bool, list[str], dict[str, Any]]:
    """Whether a capture can serve other calls, the lines that test if it does, and their namespace."""
    prologue = attempt.capture.prologue
    if attempt.is_reusable:
        return True, prologue.lines, prologue.constants | {"PYTHON": PYTHON}
    return False, [], prologue.snapshot() | {"PYTHON": PYTHON}


def template_of(attempt: Attempt, fastmath: bool, may_write: bool = True) -> Template:
    capture, (is_reusable, prologue, namespace) = attempt.capture, _prologue_of(attempt)
    executable, reruns_after = make_executable(attempt, fastmath, may_write)
    namespace |= {"write_back": _write_back, "Drawing": Drawing, "trimmed": trimmed}
    stores = [line for _, line in attempt.stores]
    rest = [*_run_lines(attempt, executable), *attempt.lines, *stores, f"return {attempt.result}"]
    code = generate_entry(prologue, rest, namespace).__code__
    # Two threads in it could lose each other's writes. But one with effects may wait for another thread.
    has_race = capture.heap.reads_and_writes or len(executable.in_place) < len(attempt.new_contents)
    is_exclusive = has_race and not lasting_effects(executable.graph)
    is_plain_call = (attempt.lines, attempt.result, stores) == (["a0 = o0"], "a0", []) and not attempt.new_contents
    is_plain_call &= [input.operand for input in attempt.inputs] == capture.prologue.arguments
    is_plain_call &= not checks_in(executable.graph.nodes)
    guards = NativeGuards(capture.prologue, None if is_exclusive else rest, is_plain_call)
    sized = executable, tuple(namespace.items()), tuple(capture.prologue.layouts.items()), max(attempt.saving, 0)
    return Template(*sized, code, guards, reruns_after, is_exclusive, is_reusable)


def generate_entry(prologue: Sequence[str], rest: Sequence[str], namespace: dict[str, Any]) -> Entry:
    source = _TEMPLATE.format(prologue="\n        ".join(prologue or ["pass"]), rest="\n    ".join(rest))
    exec(_compiled(source), namespace)
    entry: Entry = namespace.pop("region")
    for name in namespace.keys() - {*entry.__code__.co_names, "__builtins__"}:
        del namespace[name]  # Capture names many objects that no guard needs, and must not keep them alive.
    return entry


def _run_lines(attempt: Attempt, executable: Executable) -> list[str]:
    if not executable.graph.outputs and not executable.graph.effects:
        return []
    count, written = len(attempt.outputs), attempt.inputs[: len(attempt.new_contents)]
    outputs = "".join(f"o{place}, " for place in range(count + len(written)))
    generators, restores = list(attempt.capture.generators_used), bool(checks_in(executable.graph.nodes))
    if len(generators) == 1 and not restores:
        context = f"with {generators[0]}.lock: "
    else:
        context = f"with Drawing({restores}, {', '.join(generators)}): " if generators else ""
    lines = [
        _RUN.format(context=context, outputs=outputs, operands=", ".join(input.operand for input in attempt.inputs))
    ]
    for place, input in enumerate(written, count):
        lines.append(f"if not (o{place} is {input.operand} is {input.symbol}): write_back({input.symbol}, o{place})")
    return lines


def _exclusively(entry: Entry, threads: int, first: Any, second: Any) -> Any:
    with _LOCKS.get(process := os.getpid()) or _LOCKS.setdefault(process, threading.RLock()):
        return entry(threads, first, second)


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> Any:
    """Regions for other shapes differ only in their constants."""
    return compile(source, "<fusedflow region>", "exec")


def make_executable(attempt: Attempt, fastmath: bool, may_write: bool = True) -> tuple[Executable, _Errors]:
    """Makes the executable of a capture, and gives the errors after which the plain code is to run."""
    capture, count = attempt.capture, len(attempt.outputs)
    prologue, trace, written = capture.prologue, capture.trace, attempt.inputs[: len(attempt.new_contents)]
    graph = graph_of(trace, [input.parameter for input in attempt.inputs], [*attempt.outputs, *attempt.new_contents])
    in_place = {
        at: count + at
        for at, input in enumerate(written)
        if may_write and isinstance(prologue[input.symbol], np.ndarray)
    }
    checks = checks_in(graph.nodes)
    can_rerun = bool(checks) and capture.policy.mode is not Mode.WHOLE
    if can_rerun:
        graph = with_checks_kept(graph, checks)
    effects = lasting_effects(graph) if can_rerun else set()
    ordered: DataflowGraph | None = with_checks_first(graph, checks, effects, in_place.values())
    backed_up = []
    if ordered is None:
        ordered, backed_up = with_checks_first(graph, checks, effects), list(in_place)
    can_rerun &= ordered is not None

    fetched = set(range(count)) - attempt.tensor_outputs
    fetched |= {count + at for at, input in enumerate(written) if isinstance(prologue[input.symbol], np.ndarray)}
    names = [*(f"result {place}" for place in range(count)), *(f"new {input.label}" for input in written)]
    inputs = [(input.label, input.strides) for input in attempt.inputs]
    executable = Executable(
        trace,
        ordered or graph,
        inputs,
        names,
        fastmath=fastmath,
        in_place=in_place,
        fetched=fetched,
        backed_up=backed_up,
    )
    if capture.policy.mode is Mode.WHOLE and capture.is_reusable and not lasting_effects(graph):
        # A transform is then traced by value. A window of fixed length fails where NumPy would clip it.
        return executable, (WideIntError, SourceOverwrittenError, *[OutOfRangeError] * capture.has_visible_windows)
    return executable, (Exception,) if can_rerun else ()


def _may_rerun(executable: Executable, reruns_after: _Errors, error: Exception) -> bool:
    executable.failure = f"a check in its kernels failed, because {error}"
    return isinstance(error, reruns_after) and not isinstance(error, _NOT_FROM_CHECKS)


def explain(attempt: Attempt, title: str, fastmath: bool = False) -> Report:
    operands = [attempt.capture.prologue[input.operand] for input in attempt.inputs]
    report = make_executable(attempt, fastmath)[0].explain(title, operands)
    report.loops += tuple((location, "unrolled") for location in sorted(attempt.capture.unrolled))
    return report


def _write_back(target: Any, new: Array) -> None:
    if isinstance(target, Tensor):
        assign(target, eager(new))
    elif isinstance(target, np.ndarray):
        np.copyto(target, new)
    else:
        target.overwrite(new)  # Another library's array on a GPU.


def _launcher(executable: Executable) -> Callable[..., Sequence[Array]]:
    return lambda _threads, *operands: executable.run(operands)


def _first_launch(
    executable: Executable,
    install_guards: Callable[[dict[str, Any]], Shortcut | None],
    entry: Callable[[], Entry | None],
    region: Callable[[], Region | None],
    _threads: int,
    *operands: Any,
) -> Any:
    """Compiles the plan, and lets later calls go straight to it."""
    outputs = executable.run(operands)
    if (function := entry()) and (owner := region()):
        namespace = function.__globals__
        plan = executable.plan if executable.is_on_this_cpu(operands) else None  # It takes only NumPy's arrays.
        namespace["plan"] = plan if plan and executable.is_direct else namespace["launch"]
        owner.shortcut = install_guards(namespace) if plan else None
    return outputs


def _taped_launcher(attempt: Attempt, executable: Executable, compiled: Compiler) -> Callable[..., Any]:
    """Runs the region as one step of the eager tapes."""
    count, prologue = len(attempt.outputs), attempt.capture.prologue
    call = TapedCall(executable.graph, count + len(attempt.new_contents), compiled)
    variables = list(map(weakref.ref, attempt.capture.trace.variables_used))
    is_plain = [not isinstance(prologue[input.symbol], Tensor) for input in attempt.inputs]
    labels = [input.label for input in attempt.inputs]
    seen = [at for at, input in enumerate(attempt.inputs) if input.parameter.node in attempt.capture.trace.pinned]

    def launch(_threads: int, *operands: Any) -> Sequence[Array]:
        tapes = tapes_of(None)
        for tape, variable in itertools.product(tapes, variables):
            tape.notice(variable())
        for at in seen:
            if any(tape.tracks(operands[at]) for tape in tapes):
                raise NoGradientError(located(f"Python uses the value of {labels[at]!r}, so it has no derivative"))
        # The caller, or this very call, may change a plain array before the gradient is taken.
        kept = [x.copy("K") if plain else x for x, plain in zip(operands, is_plain, strict=True)]
        outputs, values = executable.run_reading(operands)
        call.record(tapes, [*kept, *values], outputs)
        for label, plain, new in zip(labels, is_plain, outputs[count:], strict=False):
            if plain and any(tape.tracks(new) for tape in tapes):
                message = f"the function writes to {label!r}, a plain array, which a tape cannot follow"
                raise NoGradientError(located(f"{message}. Make it an ff.constant or a Variable"))
        return outputs

    return launch


class RegionCache:
    """The regions of one piece of code, and what their captures have learnt."""

    def __init__(self, patience: int) -> None:
        self.history = History()
        #: Counts the calls that found no region.
        self.misses = Backoff(patience)
        self.latest: Region | None = None
        self._regions: dict[Hashable, list[Region]] = {}
        _CACHES.add(self)

    def run(self, key: Hashable, threads: int, first: Any, second: Any) -> tuple[Any, Region | None]:
        """The result of the first region whose guards hold, and that region."""
        for region in self._regions.get(key, ()):
            if (result := region.enter(threads, first, second)) is not MISSING:
                return result, region
        return MISSING, None

    def newest(self, key: Hashable) -> Region | None:
        """The newest region under a key."""
        return next(iter(self._regions.get(key, ())), None)

    def add(self, key: Hashable, region: Region) -> None:
        if standby := region.standby:
            region.standby = None
            self.add(key, standby)
        forget = functools.partial(_forget, weakref.ref(self), key, weakref.ref(region))
        region.referents = [weakref.ref(referent, forget) for referent in region.referents]
        self._regions[key] = [region, *self._regions.get(key, ())][:_MOST_PER_KEY]
        if len(self._regions) > _MOST_KEYS:
            self._regions.pop(next(iter(self._regions.copy())), None)

    def remove(self, key: Hashable, region: Region) -> None:
        self._regions[key] = [other for other in self._regions.get(key, ()) if other is not region]
        if self.latest is region:
            self.latest = None


_CACHES = weakref.WeakSet[RegionCache]()


def forget_all_regions() -> None:
    """Makes every function capture again, as it must once a function has a new implementation."""
    for cache in list(_CACHES):
        cache.latest, cache._regions = None, {}


def _forget(
    cache: Callable[[], RegionCache | None], key: Hashable, region: Callable[[], Region | None], _: Any
) -> None:
    """A region holds its variables' values, so it goes when they do."""
    if (owner := cache()) and (dead := region()):
        owner.remove(key, dead)

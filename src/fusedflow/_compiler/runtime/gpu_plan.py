"""Runs a program on a GPU. The host waits only if a kernel can fail, or if a loop needs its condition."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fusedflow._base.locations import numpy_errors
from fusedflow._compiler.backends.cuda.arrays import GpuArray
from fusedflow._compiler.backends.cuda.commands import KernelLaunch
from fusedflow._compiler.backends.cuda.drivers import Driver
from fusedflow._compiler.backends.cuda.schedule import schedule_kernel
from fusedflow._compiler.backends.cuda.source import generate_source
from fusedflow._compiler.fusion.kernels import Kernel, LoopKernel
from fusedflow._compiler.fusion.nests import Buffer, NumpyStep
from fusedflow._compiler.fusion.program import Program, ProgramStep, PythonLoop
from fusedflow._compiler.runtime.gpu_series import (
    ERROR,
    Arrays,
    LoadedKernel,
    buffers_of,
    gemm_of,
    make_series,
    steps_of,
)
from fusedflow._ir.debug import check_statements
from fusedflow._ir.graph import Node
from fusedflow._ir.induction import fixed_trips, trip_count
from fusedflow._ir.interpreter import evaluate
from fusedflow._ir.scalar.expr import Failure
from fusedflow._ir.spec import byte_span
from fusedflow._ir.structural import uniform_constant

# A series holds all of its memory at once. Writing this much hides the host's time, so such a step goes alone.
_LARGE_BYTES = 1 << 25
# A loop joins a series if all of its trips have at most this many steps.
_MOST_UNROLLED_STEPS = 2048

#: Runs some steps on a run's arrays.
_Action = Callable[[Arrays], None]


def make_gpu_plan(program: Program, driver: Driver, fastmath: bool) -> Callable[..., list[GpuArray]]:
    """Schedules and compiles the program's kernels. Returns `plan(threads, *inputs)`, which ignores `threads`."""
    builder = _PlanBuilder(driver, fastmath)
    run, clear_words = driver.call(builder.program, program), list[Any]()

    def checked(inputs: Sequence[GpuArray]) -> list[GpuArray]:
        try:
            error = clear_words.pop()
        except IndexError:
            error = driver.xp.zeros(1, np.int64)
        outputs = run([value.array for value in inputs], error)
        builder.raise_if_failed(error)
        clear_words.append(error)
        return [GpuArray(driver, array) for array in outputs]

    return lambda _threads, *inputs: driver.call(checked, inputs)


def _constants_within(step: ProgramStep) -> Iterator[tuple[Buffer, Any]]:
    """Yields the constants that a loop's body uses, and those of the loops in it."""
    if isinstance(step, PythonLoop):
        yield from _constants_of(step.body).items()


def _constants_of(program: Program) -> dict[Buffer, Any]:
    used = {*buffers_of(program.steps), *program.outputs}
    own = {buffer: array for buffer, array in program.constants.items() if buffer in used}
    return own | dict(itertools.chain(*map(_constants_within, program.steps)))


class _PlanBuilder:
    def __init__(self, driver: Driver, fastmath: bool) -> None:
        self._driver, self._fastmath = driver, fastmath
        #: The failures of all the kernels, which share one error word.
        self._failures: list[Failure] = []
        self._constants: dict[Buffer, Any] = {}
        self._load = functools.cache(functools.partial(_load, driver, fastmath, self._failures))

    def raise_if_failed(self, error: Any) -> None:
        if self._failures and (code := self._driver.download(error)[0]):
            raise self._failures[code - 1].exception()

    def program(self, program: Program) -> Callable[[Sequence[Any], Any], list[Any]]:
        needed = _constants_of(program)
        self._constants |= {b: self._driver.upload(array) for b, array in needed.items() if b not in self._constants}
        constants, inputs = {buffer: self._constants[buffer] for buffer in needed}, [*program.inputs, ERROR]
        outputs = list(map(self._operand, program.outputs))
        runs = itertools.groupby(steps_of(program), lambda step: self._length(step) > _MOST_UNROLLED_STEPS and step)
        groups = [list(group) for _, group in runs]
        last_use = {buffer: place for place, group in enumerate(groups) for buffer in buffers_of(group)}
        last_use |= {buffer.base or buffer: len(groups) for buffer in program.outputs}
        known, actions = {*program.inputs, *constants}, list[tuple[_Action, list[Buffer]]]()
        for place, group in enumerate(groups):
            nested = (buffer for step in group for buffer, _ in _constants_within(step))
            given = [buffer for buffer in (*buffers_of(group), *nested) if buffer in known]
            written = dict.fromkeys(buffer for step in group for buffer in step.outputs)
            results = [buffer for buffer in written if last_use[buffer] > place]
            dead = [buffer for buffer in buffers_of(group) if last_use[buffer] == place]
            actions.append((self._action(group, given, results), dead))
            known.update(written)

        def run(given: Sequence[Any], error: Any) -> list[Any]:
            arrays = constants.copy()
            arrays.update(zip(inputs, [*given, error], strict=True))
            for action, dead in actions:
                action(arrays)
                for buffer in dead:
                    arrays.pop(buffer, None)
            return [output(arrays) for output in outputs]

        return run

    def _length(self, step: ProgramStep) -> float:
        """How many steps it adds to a series. That is infinite if it cannot share one."""
        if isinstance(step, Kernel):
            length = math.inf if self._must_wait(step) else 1
        elif isinstance(step, NumpyStep):
            length = 1 if gemm_of(step) else math.inf
        elif uniform_constant(step.node.inputs[0]) and (trips := fixed_trips(step.node)):
            has_views = any(buffer.base for buffer in step.body.outputs)
            length = math.inf if has_views else trips * max(1, sum(map(self._length, steps_of(step.body))))
        else:
            length = math.inf
        return length if sum(buffer.value.spec.nbytes for buffer in step.outputs) < _LARGE_BYTES else math.inf

    def _must_wait(self, kernel: Kernel) -> bool:
        """A thread of a grid that has failed has left its results unset."""
        return self._load(kernel, True).can_fail and isinstance(kernel, LoopKernel)

    def _action(self, steps: Sequence[ProgramStep], given: Sequence[Buffer], results: Sequence[Buffer]) -> _Action:
        step = steps[0]
        if isinstance(step, NumpyStep) and not gemm_of(step):
            return self._library(step)
        if isinstance(step, PythonLoop) and self._length(step) > _MOST_UNROLLED_STEPS:
            return self._loop(step)
        series = make_series(self._driver, self._load, steps, given, results)

        def run_and_check(arrays: Arrays) -> None:
            series(arrays)
            self.raise_if_failed(arrays[ERROR])

        return run_and_check if isinstance(step, Kernel) and self._must_wait(step) else series

    def _operand(self, buffer: Buffer) -> Callable[[Arrays], Any]:
        """Returns what finds a buffer's array, or makes it if it is a view."""
        base, views, xp = buffer.base or buffer, buffer.views, self._driver.xp

        def find(arrays: Arrays) -> Any:
            array = arrays[base]
            for view in views:
                array = xp.asarray(self._evaluate(view, [array]))  # In the simulator, an element is a scalar.
            return array

        return find

    def _evaluate(self, node: Node, operands: Sequence[Any]) -> Any:
        driver = self._driver
        if node.op.library:
            return node.op.library(driver.xp, *operands, **node.attrs)
        (found,) = evaluate(node.op, list(map(driver.download, operands)), node.attrs, node.location)
        return driver.upload(found)

    def _library(self, step: NumpyStep) -> _Action:
        driver, node, operands = self._driver, step.node, list(map(self._operand, step.inputs))
        raising = driver.raising_linalg_errors if node.op.may_fail else contextlib.nullcontext

        def action(arrays: Arrays) -> None:
            with np.errstate(all="ignore"), raising(), numpy_errors(node.location):
                result = self._evaluate(node, [operand(arrays) for operand in operands])
            results = result if type(result) is tuple else [result]
            for buffer, spec, y in zip(step.outputs, node.specs, results, strict=True):
                arrays[buffer] = driver.xp.asarray(y, spec.dtype, "C")

        return action

    def _loop(self, step: PythonLoop) -> _Action:
        body = self.program(step.body)
        allocators = [(buffer, self._driver.allocator(buffer.value.spec, buffer.strides)) for buffer in step.outputs]
        fixed, count = fixed_trips(step.node), trip_count(step.node.attrs["body"])
        is_entered = bool(uniform_constant(step.node.inputs[0]))

        def fetch(array: Any, error: Any) -> int:
            self.raise_if_failed(error)
            return int(self._driver.download(array))

        def action(arrays: Arrays) -> None:
            carries = [arrays[buffer] if buffer in arrays else allocate() for buffer, allocate in allocators]
            invariants, error = [arrays[buffer] for buffer in step.inputs], arrays[ERROR]
            operands, trips = [*carries, *invariants], fixed if is_entered or fetch(carries[0], error) else 0
            if trips is None and count:  # Then the host need not wait after each trip.
                trips = max(1, count.of(lambda place: fetch(operands[place], error)))
            for _ in itertools.count() if trips is None else range(trips):
                carries = body([*carries, *invariants], error)
                if trips is None and not fetch(carries[0], error):
                    break
            arrays.update(zip(step.outputs, carries, strict=True))

        return action


def _load(driver: Driver, fastmath: bool, failures: list[Failure], kernel: Kernel, is_aligned: bool) -> LoadedKernel:
    """Schedules and compiles a kernel, and adds its failures to those of the plan."""
    schedule = schedule_kernel(kernel, driver.geometry, is_aligned)
    check_statements("GPU scheduling", schedule.statements)
    source, buffers = generate_source(schedule, fastmath), (*kernel.inputs, *kernel.outputs)
    spans = [range(8), range(schedule.scratch_bytes)]
    for spec, strides in ((buffer.value.spec, buffer.strides) for buffer in buffers):
        spans.append(byte_span(spec, [stride * spec.dtype.itemsize for stride in strides]))
    function, parameters = driver.load(source.text), schedule.args.values()
    launches = [KernelLaunch(function, launch, len(failures), parameters, spans) for launch in schedule.launches]
    failures += source.failures
    return LoadedKernel(launches, schedule.scratch_bytes, schedule.needs_alignment, bool(source.failures))

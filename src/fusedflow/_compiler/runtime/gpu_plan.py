"""Runs a program on a GPU. The host waits only if a kernel can fail, or if a loop needs its condition."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedflow._base.locations import numpy_errors
from fusedflow._compiler.backends.cuda.arrays import GpuArray
from fusedflow._compiler.backends.cuda.drivers import Driver
from fusedflow._compiler.backends.cuda.layouts import VECTOR_BYTES
from fusedflow._compiler.backends.cuda.schedule import schedule_kernel
from fusedflow._compiler.backends.cuda.source import LEADING_ARGUMENTS, generate_source
from fusedflow._compiler.fusion.kernels import Kernel, LoopKernel
from fusedflow._compiler.fusion.nests import Buffer, NumpyStep
from fusedflow._compiler.fusion.program import Program, ProgramStep, PythonLoop
from fusedflow._ir.debug import check_statements
from fusedflow._ir.induction import fixed_trips, trip_count
from fusedflow._ir.interpreter import evaluate
from fusedflow._ir.properties import is_view
from fusedflow._ir.scalar.expr import Failure
from fusedflow._ir.spec import Spec
from fusedflow._ir.structural import uniform_constant

_BYTE = np.dtype(np.uint8)

#: Runs one step, given the run's arrays and its error word.
_Action = Callable[[dict[Buffer, Any], Any], None]


def make_gpu_plan(program: Program, driver: Driver, fastmath: bool) -> Callable[..., list[GpuArray]]:
    """Schedules and compiles the program's kernels. Returns `plan(threads, *inputs)`, which ignores `threads`."""
    builder = _PlanBuilder(driver, fastmath)
    run = driver.call(builder.program, program)

    def checked(inputs: Sequence[Any]) -> list[Any]:
        error = driver.xp.zeros(1, np.int64) if builder.failures else None
        outputs = run(inputs, error)
        builder.raise_if_failed(error)
        return outputs

    def plan(_threads: int, *inputs: GpuArray) -> list[GpuArray]:
        return [GpuArray(driver, array) for array in driver.call(checked, [value.array for value in inputs])]

    return plan


class _PlanBuilder:
    def __init__(self, driver: Driver, fastmath: bool) -> None:
        self._driver, self._fastmath = driver, fastmath
        #: The failures of all the kernels, which share one error word.
        self.failures: list[Failure] = []

    def raise_if_failed(self, error: Any) -> None:
        if error is not None and (code := self._driver.download(error)[0]):
            raise self.failures[code - 1].exception()

    def program(self, program: Program) -> Callable[[Sequence[Any], Any], list[Any]]:
        last_use = {buffer: step for step in program.steps for buffer in (*step.inputs, *step.outputs)}
        constants = {b: self._driver.upload(array) for b, array in program.constants.items() if b in last_use}
        inputs, outputs, actions = program.inputs, program.outputs, []
        for step in program.steps:
            dead = {b for b in (*step.inputs, *step.outputs) if last_use[b] is step and b not in outputs}
            actions.append((self._action(step), dead))

        def run(given: Sequence[Any], error: Any) -> list[Any]:
            arrays = constants | dict(zip(inputs, given, strict=True))
            for action, dead in actions:
                action(arrays, error)
                for buffer in dead:
                    del arrays[buffer]
            return [arrays[buffer] for buffer in outputs]

        return run

    def _action(self, step: ProgramStep) -> _Action:
        if isinstance(step, Kernel):
            return self._kernel(step)
        if isinstance(step, PythonLoop):
            return self._loop(step)
        return self._view(step) if is_view(step.node) and step.node.op.library else self._library(step)

    def _view(self, step: NumpyStep) -> _Action:
        assert step.node.op.library is not None
        view = functools.partial(step.node.op.library, self._driver.xp, **step.node.attrs)
        (source,), (result,), asarray = step.inputs, step.outputs, self._driver.xp.asarray

        def action(arrays: dict[Buffer, Any], _error: Any) -> None:
            arrays[result] = asarray(view(arrays[source]))  # In the simulator, an element is a scalar.

        return action

    def _allocating(self, buffers: Sequence[Buffer]) -> Callable[[dict[Buffer, Any]], None]:
        allocators = [(buffer, self._driver.allocator(buffer.value.spec, buffer.strides)) for buffer in buffers]

        def allocate(arrays: dict[Buffer, Any]) -> None:
            for buffer, allocator in allocators:
                if buffer not in arrays:  # Several steps may write to one.
                    arrays[buffer] = allocator()

        return allocate

    def _kernel(self, kernel: Kernel, is_aligned: bool = True) -> _Action:
        driver, schedule = self._driver, schedule_kernel(kernel, self._driver.geometry, is_aligned)
        check_statements("GPU scheduling", schedule.statements)
        source, buffers = generate_source(schedule, self._fastmath), (*kernel.inputs, *kernel.outputs)
        first_code, address = len(self.failures), driver.address
        self.failures += source.failures
        launch = driver.launcher(source.text, len(LEADING_ARGUMENTS) + len(buffers), schedule.args.values())
        allocate = self._allocating(kernel.outputs)
        new_scratch = schedule.scratch_bytes and driver.allocator(Spec((schedule.scratch_bytes,), _BYTE), (1,))
        misalignment = VECTOR_BYTES - 1 if schedule.needs_alignment else 0
        unaligned = functools.cache(lambda: self._kernel(kernel, is_aligned=False))
        # A thread of a grid that has failed has left its results unset.
        must_wait = bool(source.failures) and isinstance(kernel, LoopKernel)

        def action(arrays: dict[Buffer, Any], error: Any) -> None:
            allocate(arrays)
            touched = [error, new_scratch() if new_scratch else None, *[arrays[buffer] for buffer in buffers]]
            addresses = [0 if array is None else address(array) for array in touched]
            if functools.reduce(operator.or_, addresses[2:], 0) & misalignment:
                return unaligned()(arrays, error)
            for first, last, blocks, shared_bytes in schedule.launches:
                launch(
                    blocks, shared_bytes and shared_bytes + VECTOR_BYTES, (first, last, first_code, *addresses), touched
                )
            return self.raise_if_failed(error) if must_wait else None

        return action

    def _library(self, step: NumpyStep) -> _Action:
        driver, node = self._driver, step.node

        def action(arrays: dict[Buffer, Any], _error: Any) -> None:
            operands, xp = [arrays[buffer] for buffer in step.inputs], driver.xp
            if node.op.library is None:  # Only NumPy implements this view.
                (found,) = evaluate(node.op, list(map(driver.download, operands)), node.attrs, node.location)
                result = driver.upload(found)
            else:
                with np.errstate(all="ignore"), driver.raising_linalg_errors(), numpy_errors(node.location):
                    result = node.op.library(xp, *operands, **node.attrs)
            for buffer, spec, y in zip(
                step.outputs, node.specs, result if type(result) is tuple else [result], strict=True
            ):
                arrays[buffer] = xp.asarray(y, spec.dtype, None if is_view(node) else "C")

        return action

    def _loop(self, step: PythonLoop) -> _Action:
        body, allocate = self.program(step.body), self._allocating(step.outputs)
        fixed, count = fixed_trips(step.node), trip_count(step.node.attrs["body"])
        is_entered = bool(uniform_constant(step.node.inputs[0]))

        def fetch(array: Any, error: Any) -> int:
            self.raise_if_failed(error)
            return int(self._driver.download(array))

        def action(arrays: dict[Buffer, Any], error: Any) -> None:
            allocate(arrays)
            carries, invariants = ([arrays[buffer] for buffer in side] for side in (step.outputs, step.inputs))
            operands, trips = [*carries, *invariants], fixed if is_entered or fetch(carries[0], error) else 0
            if trips is None and count:  # Then the host need not wait after each trip.
                trips = max(1, count.of(lambda place: fetch(operands[place], error)))
            for _ in itertools.count() if trips is None else range(trips):
                carries = body([*carries, *invariants], error)
                if trips is None and not fetch(carries[0], error):
                    break
            arrays.update(zip(step.outputs, carries, strict=True))

        return action

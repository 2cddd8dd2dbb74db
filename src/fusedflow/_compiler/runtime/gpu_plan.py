"""Runs a program on a GPU. The host waits only if a kernel can fail, or if a loop needs its condition."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedflow._base.locations import numpy_errors
from fusedflow._compiler.backends.cuda.arrays import GpuArray
from fusedflow._compiler.backends.cuda.drivers import Driver
from fusedflow._compiler.backends.cuda.schedule import VECTOR_BYTES, schedule_kernel
from fusedflow._compiler.backends.cuda.source import generate_source
from fusedflow._compiler.fusion.kernels import Kernel, LoopKernel
from fusedflow._compiler.fusion.nests import Buffer, NumpyStep
from fusedflow._compiler.fusion.program import Program, ProgramStep, PythonLoop
from fusedflow._ir.debug import check_statements
from fusedflow._ir.interpreter import evaluate
from fusedflow._ir.properties import is_view
from fusedflow._ir.scalar.expr import Failure

#: Runs one step, given the run's arrays and its error word.
_Action = Callable[[dict[Buffer, Any], Any], None]


def make_gpu_plan(program: Program, driver: Driver, fastmath: bool) -> Callable[..., list[GpuArray]]:
    """Schedules and compiles the program's kernels. Returns `plan(threads, *inputs)`, which ignores `threads`."""
    builder = _PlanBuilder(driver, fastmath)
    with driver.working():
        run = builder.program(program)

    def plan(_threads: int, *inputs: GpuArray) -> list[GpuArray]:
        with driver.working():
            error = driver.xp.zeros(1, np.int64) if builder.failures else None
            outputs = run([value.array for value in inputs], error)
            builder.raise_if_failed(error)
        return [GpuArray(driver, array) for array in outputs]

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
        return self._loop(step) if isinstance(step, PythonLoop) else self._library(step)

    def _allocate(self, buffers: Sequence[Buffer], arrays: dict[Buffer, Any]) -> None:
        for buffer in buffers:
            if buffer not in arrays:  # Several steps may write to one.
                arrays[buffer] = self._driver.empty(buffer.value.spec, buffer.strides)

    def _kernel(self, kernel: Kernel) -> _Action:
        driver, schedule = self._driver, schedule_kernel(kernel, self._driver.threads)
        check_statements("GPU scheduling", schedule.statements)
        source, first_code = generate_source(schedule, self._fastmath), np.int64(len(self.failures))
        self.failures += source.failures
        launch, parameters = driver.kernel(source.text), schedule.args.values()
        launches = [(np.int64(first), np.int64(last), blocks) for first, last, blocks in schedule.launches]
        buffers, outputs = (*kernel.inputs, *kernel.outputs), kernel.outputs
        scratch_bytes, shared_bytes = schedule.scratch_bytes, schedule.shared_bytes

        def action(arrays: dict[Buffer, Any], error: Any) -> None:
            self._allocate(outputs, arrays)
            scratch = driver.xp.empty(scratch_bytes, np.uint8) if scratch_bytes else None
            touched = [error, scratch, *(arrays[buffer] for buffer in buffers)]
            error_word, *addresses = (np.int64(0 if array is None else driver.address(array)) for array in touched)
            is_aligned = np.int64(not any(address % VECTOR_BYTES for address in addresses))
            for first, last, blocks in launches:
                arguments = (first, last, is_aligned, error_word, first_code, *addresses, *parameters)
                launch(blocks, shared_bytes, arguments, [array for array in touched if array is not None])
            if source.failures and isinstance(kernel, LoopKernel):
                self.raise_if_failed(error)  # A thread that has failed has left its results unset.

        return action

    def _library(self, step: NumpyStep) -> _Action:
        driver, node = self._driver, step.node

        def action(arrays: dict[Buffer, Any], _error: Any) -> None:
            operands, xp = [arrays[buffer] for buffer in step.inputs], driver.xp
            if node.op.library is None:  # Only NumPy implements this view.
                (found,) = evaluate(node.op, list(map(driver.download, operands)), node.attrs, node.location)
                result = driver.upload(found)
            else:
                with np.errstate(all="ignore"), numpy_errors(node.location):
                    result = node.op.library(xp, *operands, **node.attrs)
            for buffer, spec, y in zip(
                step.outputs, node.specs, result if type(result) is tuple else [result], strict=True
            ):
                arrays[buffer] = xp.asarray(y, spec.dtype, None if is_view(node) else "C")

        return action

    def _loop(self, step: PythonLoop) -> _Action:
        body, known_steps = self.program(step.body), step.node.attrs["steps"]

        def continues(flag: Any, error: Any, done: int) -> bool:
            if known_steps is not None:
                return bool(done < known_steps)
            self.raise_if_failed(error)
            return bool(self._driver.download(flag))

        def action(arrays: dict[Buffer, Any], error: Any) -> None:
            self._allocate(step.outputs, arrays)
            carries, invariants = ([arrays[buffer] for buffer in side] for side in (step.outputs, step.inputs))
            done = 0
            while continues(carries[0], error, done):
                carries, done = body([*carries, *invariants], error), done + 1
            arrays.update(zip(step.outputs, carries, strict=True))

        return action

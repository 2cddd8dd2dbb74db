"""A fused program as launches on a GPU. They are not waited for, unless one can fail or a loop needs its condition."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedflow._base.locations import numpy_errors
from fusedflow._compiler.backends.cuda.arrays import GpuArray
from fusedflow._compiler.backends.cuda.drivers import Driver
from fusedflow._compiler.backends.cuda.schedule import VECTOR_BYTES, Schedule
from fusedflow._compiler.backends.cuda.source import Source
from fusedflow._compiler.fusion.kernels import Kernel
from fusedflow._compiler.fusion.nests import Buffer, NumpyStep
from fusedflow._compiler.fusion.program import Program, Subprogram
from fusedflow._ir.interpreter import evaluate
from fusedflow._ir.properties import is_view
from fusedflow._ir.scalar.expr import Failure

#: It takes the run's arrays, and its error word.
_Action = Callable[[dict[Buffer, Any], Any], None]


class GpuPlan:
    def __init__(self, program: Program, driver: Driver, fastmath: bool) -> None:
        self._driver, self._fastmath = driver, fastmath
        #: Those of all its kernels, which share one error word.
        self._failures: list[Failure] = []
        with driver.working():
            self._run = self._program(program)

    def __call__(self, _threads: int, *inputs: GpuArray) -> list[GpuArray]:
        driver = self._driver
        with driver.working():
            error = driver.xp.zeros(1, np.int64) if self._failures else None
            outputs = self._run([value.array for value in inputs], error)
            self._check(error)
        return [GpuArray(driver, array) for array in outputs]

    def _check(self, error: Any) -> None:
        if error is not None and (code := self._driver.download(error)[0]):
            raise self._failures[code - 1].exception()

    def _program(self, program: Program) -> Callable[[Sequence[Any], Any], list[Any]]:
        last_use = {buffer: step for step in program.steps for buffer in (*step.inputs, *step.outputs)}
        constants = {b: self._driver.upload(array) for b, array in program.constants.items() if b in last_use}
        inputs, outputs, actions = program.inputs, program.outputs, []
        for step in program.steps:
            prepare: Any = {Kernel: self._kernel, NumpyStep: self._library, Subprogram: self._loop}[type(step)]
            dead = {b for b in (*step.inputs, *step.outputs) if last_use[b] is step and b not in outputs}
            actions.append((prepare(step), dead))

        def run(given: Sequence[Any], error: Any) -> list[Any]:
            arrays = constants | dict(zip(inputs, given, strict=True))
            for action, dead in actions:
                action(arrays, error)
                for buffer in dead:
                    del arrays[buffer]
            return [arrays[buffer] for buffer in outputs]

        return run

    def _allocate(self, buffers: Sequence[Buffer], arrays: dict[Buffer, Any]) -> None:
        for buffer in buffers:
            if buffer not in arrays:  # Several steps may write to one.
                arrays[buffer] = self._driver.empty(buffer.value.spec, buffer.strides)

    def _kernel(self, kernel: Kernel) -> _Action:
        driver, schedule = self._driver, Schedule(kernel, self._driver.threads)
        source, first_code = Source(schedule, self._fastmath), np.int64(len(self._failures))
        self._failures += source.failures
        launch, parameters = driver.kernel(source.text), schedule.frame.values()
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

        return action

    def _library(self, step: NumpyStep) -> _Action:
        driver, node = self._driver, step.node

        def action(arrays: dict[Buffer, Any], _error: Any) -> None:
            operands, xp = [arrays[buffer] for buffer in step.inputs], driver.xp
            if node.op.library is None:  # A view that only NumPy can take.
                (found,) = evaluate(node.op, list(map(driver.download, operands)), node.attrs, node.location)
                result = driver.upload(found)
            else:
                with np.errstate(all="ignore"), numpy_errors(node.location):
                    result = node.op.library(xp, *operands, **node.attrs)
            arrays[step.outputs[0]] = xp.asarray(result, node.specs[0].dtype, None if is_view(node) else "C")

        return action

    def _loop(self, step: Subprogram) -> _Action:
        body, known_steps = self._program(step.body), step.node.attrs["steps"]

        def goes_on(flag: Any, error: Any, done: int) -> bool:
            if known_steps is not None:
                return bool(done < known_steps)
            self._check(error)
            return bool(self._driver.download(flag))

        def action(arrays: dict[Buffer, Any], error: Any) -> None:
            self._allocate(step.outputs, arrays)
            carries, invariants = ([arrays[buffer] for buffer in side] for side in (step.outputs, step.inputs))
            done = 0
            while goes_on(carries[0], error, done):
                carries, done = body([*carries, *invariants], error), done + 1
            arrays.update(zip(step.outputs, carries, strict=True))

        return action

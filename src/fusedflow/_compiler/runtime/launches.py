"""Describes a series of kernels to the launcher, which allocates, runs and frees for all of them in one call."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from fusedflow._base.sizes import later
from fusedflow._compiler.backends.cpu import abi
from fusedflow._compiler.backends.cpu.abi import Launch, Operand, Step, record
from fusedflow._compiler.backends.cpu.builtins import builtin, runtime_addresses
from fusedflow._compiler.backends.cpu.host import CACHE_LINE
from fusedflow._compiler.backends.cpu.loader import kernel_addresses
from fusedflow._compiler.backends.cpu.schedule import CpuSchedule
from fusedflow._compiler.fusion.kernels import Kernel, LoopKernel
from fusedflow._compiler.fusion.nests import Buffer
from fusedflow._compiler.runtime import memory, threads
from fusedflow._compiler.runtime.scheduler import Plan
from fusedflow._ir.scalar.expr import Failure
from fusedflow._ir.spec import Array, Spec, dense_strides

# No machine has this much memory, and sums of such sizes still fit a word.
_MOST_BYTES = 1 << 53
# These take less than a page, and so cannot skip the stack's guard page.
_MOST_TINY = 32


def _fail(failures: Sequence[Callable[[], Exception]], code: int) -> NoReturn:
    raise failures[code - 1]()


def _workers(schedule: CpuSchedule) -> int:
    most = threads.MOST_WORKERS
    return most if schedule.forks else min(schedule.tiling.chunks - 1, most) if schedule.tiling.is_parallel else 0


def _scratch_bytes(schedule: CpuSchedule) -> int:
    """The most scratch that a kernel may need."""
    return schedule.args.shared_bytes + schedule.args.thread_bytes * (1 + _workers(schedule))


class Launches:
    """Makes the launches of one plan."""

    def __init__(self, constants: Mapping[Buffer, Array], fastmath: bool) -> None:
        self._constants, self._fastmath, self._goes_backwards = constants, fastmath, False
        self._referents: list[object] = []
        self._failures: list[Callable[[], Exception]] = []

    def make(self, kernels: Mapping[Kernel, CpuSchedule], given: Sequence[Buffer], results: Sequence[Buffer]) -> Plan:
        """Gives `launch(threads, *given)`, which returns `results` as new arrays. Other buffers are temporary.

        A result may be a reshape of a buffer in C order, which is then made in that shape.
        """
        self._referents, self._failures = [], []
        last_use = {buffer: kernel for kernel in kernels for buffer in (*kernel.inputs, *kernel.outputs)}
        sizes = {b: b.value.spec.nbytes for b in last_use} | {k: _scratch_bytes(s) for k, s in kernels.items()}
        returned = {buffer.base or buffer: (place, buffer) for place, buffer in enumerate(results)}
        lasting = {*given, *returned, *self._constants}
        tiny = [key for key, size in sizes.items() if 0 < size <= CACHE_LINE and key not in lasting][:_MOST_TINY]
        slots: dict[object, int] = {key: place for place, key in enumerate((*given, *tiny))}
        unmanaged = len(slots)
        steps, constants = [], {}
        for kernel, schedule in kernels.items():
            slot = slots.setdefault(kernel, len(slots))
            operands = record(Operand, slot=slot) if slot < unmanaged else self._scratch(schedule, slot)
            buffers = (*kernel.inputs, *kernel.outputs)
            for place, buffer in enumerate(buffers):
                is_new, slot = buffer not in slots, slots.setdefault(buffer, len(slots))
                if buffer in self._constants:
                    constants[slot] = self._constants[buffer]
                if slot < unmanaged or slot in constants:
                    operands += record(Operand, slot=slot)
                else:
                    is_last = last_use[buffer] is kernel and buffer not in buffers[place + 1 :]
                    operands += self._operand(buffer, slot, is_new, is_last, returned.get(buffer))
            steps += record(
                Step,
                parameters=self._parameters(kernel, schedule),
                workers=_workers(schedule),
                operands=tuple(operands),
                operand_count=1 + len(buffers),
                failures_before=len(self._failures),
            )
            self._failures += [later(functools.partial, Failure.exception, each) for each in schedule.listing.failures]
        table = record(
            Launch,
            pool=memory.pool().ctypes.data,
            start=id(threads.start_workers),
            mailboxes=threads.MAILBOXES_ADDRESS,
            workers=max(map(_workers, kernels.values())),
            constants=tuple(constants.get(slot, 0) for slot in range(len(slots))),
            slot_count=len(slots),
            tiny_count=len(tiny),
            result_count=len(results),
            steps=tuple(steps),
            step_count=len(kernels),
            most_operands=max(1 + len(kernel.inputs) + len(kernel.outputs) for kernel in kernels),
        )
        return later(_linked, tuple(table), tuple(self._failures), tuple(self._referents))

    def _shortage(self, spec: Spec) -> int:
        self._failures.append(later(functools.partial, memory.shortage, spec))
        return len(self._failures)

    def _scratch(self, schedule: CpuSchedule, slot: int) -> list[int]:
        size = schedule.args.shared_bytes + schedule.args.thread_bytes
        return record(
            Operand,
            slot=slot,
            is_first_use=size > 0,
            is_last_use=size > 0,
            bytes=min(size, _MOST_BYTES),
            bytes_per_worker=min(schedule.args.thread_bytes, _MOST_BYTES),
            failure=self._shortage(Spec((size,), np.dtype(np.uint8))),
        )

    def _operand(
        self, buffer: Buffer, slot: int, is_first: bool, is_last: bool, result: tuple[int, Buffer] | None
    ) -> list[int]:
        spec = buffer.value.spec
        fields: dict[str, Any] = {
            "slot": slot,
            "bytes": min(spec.nbytes, _MOST_BYTES),
            "is_last_use": is_last and result is None,
        }
        if is_first:
            fields |= {"is_first_use": True, "failure": self._shortage(spec)}
        if is_first and result is not None and spec.nbytes < _MOST_BYTES:
            self._referents.append(spec.dtype)
            place, shape = result[0], result[1].value.spec.shape
            strides = dense_strides(shape) if result[1].base else buffer.strides
            fields |= {
                "result": place,
                "dtype": id(spec.dtype),
                "ndim": len(shape),
                "shape": (*shape, *(stride * spec.dtype.itemsize for stride in strides)),
            }
        return record(Operand, **fields)

    def _parameters(self, kernel: Kernel, schedule: CpuSchedule) -> Array:
        (entry,) = kernel_addresses([schedule], self._fastmath)
        tiling, header = schedule.tiling, [0] * abi.BLOCK_HEADER
        header[abi.ENTRY] = entry
        header[abi.CHUNKS] = 0 if isinstance(kernel, LoopKernel) else tiling.chunks
        header[abi.MAILBOXES] = threads.MAILBOXES_ADDRESS
        # A brief kernel keeps the GIL, since getting it back from a busy thread would take far longer than the kernel.
        header[abi.RELEASES_GIL] = not tiling.is_brief
        header[abi.CHUNKS_PER_CHECK] = tiling.chunks_per_check
        header[abi.FORK], header[abi.POLL] = runtime_addresses()["fork"], runtime_addresses()["poll"]
        if tiling.is_parallel or schedule.forks:
            # Alternate directions, so that a kernel starts on the data that the previous one left in cache.
            header[abi.BACKWARDS], self._goes_backwards = self._goes_backwards, not self._goes_backwards
        return later(_block, tuple(header), tuple(schedule.args.values()[abi.BLOCK_HEADER :]))


def _block(header: Sequence[int], values: Sequence[np.generic]) -> Array:
    words = b"".join([value.tobytes().ljust(8, b"\0") for value in values])
    return np.concatenate([np.array(header, np.int64), np.frombuffer(words, np.int64)])


def _linked(table: Sequence[Any], failures: Sequence[Callable[[], Exception]], kept: Sequence[object]) -> Plan:
    """Makes the launch for a table, in which a tuple of words or an array stands for its address."""
    referents = [fail := functools.partial(_fail, failures), *kept]
    words = _with_addresses(table, referents)
    words[Launch.FAIL] = id(fail)
    return builtin("launch", words, referents)


def _with_addresses(table: Sequence[Any], referents: list[Any]) -> list[int]:
    words = list(table)
    for place, item in enumerate(table):
        if isinstance(item, tuple | np.ndarray):
            referents.append(np.array(_with_addresses(item, referents), np.int64) if type(item) is tuple else item)
            words[place] = referents[-1].ctypes.data
    return words

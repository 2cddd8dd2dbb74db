"""A series is a run of steps that the host only has to queue on a GPU, with nothing to decide between them.

It is recorded once, as commands over blocks of memory. A call allocates its results and one workspace. CuPy's pool soon
hands out the same addresses again, and the commands for those then go as CUDA graphs.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusedflow._compiler.backends.cuda.commands import Command, Gemm, KernelLaunch, transposed_product
from fusedflow._compiler.backends.cuda.drivers import Call, Driver
from fusedflow._compiler.backends.cuda.layouts import VECTOR_BYTES
from fusedflow._compiler.fusion.affine import Affine, Straddle, restride
from fusedflow._compiler.fusion.kernels import Kernel
from fusedflow._compiler.fusion.nests import Buffer, NumpyStep
from fusedflow._compiler.fusion.program import Program, ProgramStep, PythonLoop
from fusedflow._ir.induction import fixed_trips
from fusedflow._ir.op import View
from fusedflow._ir.properties import is_view
from fusedflow._ir.spec import Shape, Spec, dense_strides

#: The key of a run's error word among its arrays.
ERROR: Any = "error"
# cuBLAS picks its fastest code for arrays that are aligned to this many bytes.
_ALIGNMENT = 256
# Building a graph takes as long as a few runs without one, so it waits until its addresses have come this often.
_RUNS_BEFORE_A_GRAPH = 4
# A series remembers this many sets of addresses.
_MOST_BINDINGS = 16


class LoadedKernel(NamedTuple):
    launches: Sequence[KernelLaunch]
    scratch_bytes: int
    needs_alignment: bool
    can_fail: bool


#: Compiles a kernel, for arrays that are aligned or for any.
Loader = Callable[[Kernel, bool], LoadedKernel]
Arrays = MutableMapping[Buffer, Any]


def steps_of(program: Program) -> list[ProgramStep]:
    """Leaves out the views, which the steps that read them make for themselves."""
    return [step for step in program.steps if not (isinstance(step, NumpyStep) and is_view(step.node))]


def buffers_of(steps: Iterable[ProgramStep]) -> list[Buffer]:
    return list(dict.fromkeys(buffer.base or buffer for step in steps for buffer in (*step.inputs, *step.outputs)))


def _layout(buffer: Buffer) -> Affine | None:
    """Where a buffer's elements lie in the array that holds them, unless that takes a copy."""
    base, extents = buffer.base or buffer, buffer.value.spec.shape
    maps = [(base.value.spec.shape, 0, base.strides)]
    for view in buffer.views:
        assert isinstance(view.op.kind, View)
        maps.append((view.specs[0].shape, *view.op.kind.index_map(view.inputs[0].spec.shape, **view.attrs)))
    position = Affine(0, dense_strides(extents))
    for index_map in reversed(maps):
        if isinstance(moved := restride(position, extents, *index_map), Straddle):
            return None
        position = moved
    return position


def gemm_of(step: NumpyStep) -> Gemm | None:
    """Returns the command for a step, if it is a matrix product whose factors cuBLAS can read."""
    shapes = [buffer.value.spec.shape for buffer in step.inputs]
    if step.node.op.evaluate is not np.matmul or any(0 in shape for shape in shapes):
        return None
    left, right = map(_layout, step.inputs)
    return transposed_product(step.node.specs[0].dtype, shapes, [left, right]) if left and right else None


@dataclass(frozen=True, eq=False)
class _Block:
    """The memory of one array. In a loop, a buffer has another on each trip."""

    spec: Spec
    strides: Shape = ()
    is_aligned: bool = True


def _bytes(count: int) -> _Block:
    return _Block(Spec((count,), np.dtype(np.uint8)), (1,))


class _Recorder:
    """Follows steps as a run would, and notes the commands with the blocks that they use."""

    def __init__(self, load: Loader, given: Mapping[Buffer, _Block]) -> None:
        self._load, self._given = load, given
        self.commands: list[tuple[Command, list[_Block]]] = []

    def follow(self, steps: Iterable[ProgramStep], blocks: dict[Buffer, _Block]) -> None:
        for step in steps:
            for buffer in step.outputs:
                if buffer not in blocks:  # Several steps may write to one.
                    blocks[buffer] = _Block(buffer.value.spec, buffer.strides)
            inputs, outputs = ([blocks[b.base or b] for b in side] for side in (step.inputs, step.outputs))
            if isinstance(step, Kernel):
                self._kernel(step, [*inputs, *outputs])
            elif isinstance(step, PythonLoop):
                blocks.update(zip(step.outputs, self._loop(step, outputs, inputs), strict=True))
            elif gemm := gemm_of(step):
                self.commands.append((gemm, [*inputs[::-1], *outputs]))

    def _kernel(self, kernel: Kernel, blocks: Sequence[_Block]) -> None:
        loaded = self._load(kernel, True)
        if loaded.needs_alignment and not all(block.is_aligned for block in blocks):
            loaded = self._load(kernel, False)
        operands = [self._given[ERROR], _bytes(loaded.scratch_bytes), *blocks]
        self.commands += [(launch, operands) for launch in loaded.launches]

    def _loop(self, loop: PythonLoop, carries: list[_Block], invariants: list[_Block]) -> list[_Block]:
        body, trips = loop.body, fixed_trips(loop.node)
        assert trips is not None
        steps, constants = steps_of(body), {b: self._given[b] for b in body.constants if b in self._given}
        for _ in range(trips):
            blocks = constants | dict(zip(body.inputs, [*carries, *invariants], strict=True))
            self.follow(steps, blocks)
            carries = [blocks[buffer] for buffer in body.outputs]
        return carries


def _share_a_workspace(uses: Sequence[Sequence[_Block]], kept: Container[_Block]) -> tuple[dict[_Block, int], int]:
    """Returns an offset for each block that is not kept, and the total. A block takes the place of a dead equal."""
    last_use = {block: place for place, blocks in enumerate(uses) for block in blocks}
    offsets, free, total = dict[_Block, int](), defaultdict[int, list[int]](list), 0
    for place, blocks in enumerate(uses):
        sizes = {block: -(-block.spec.nbytes // _ALIGNMENT) * _ALIGNMENT for block in blocks if block not in kept}
        for block, size in sizes.items():
            if block not in offsets:
                offsets[block], total = (free[size].pop(), total) if free[size] else (total, total + size)
        for block, size in sizes.items():
            if last_use[block] == place:
                free[size].append(offsets[block])
    return offsets, total


class _Binding:
    """A recording's commands for one set of addresses."""

    def __init__(self, driver: Driver, commands: Sequence[tuple[Command, Sequence[int]]]) -> None:
        self._driver, self._commands, self._runs = driver, commands, 0
        self._calls = list(itertools.starmap(driver.bind, commands))

    def run(self) -> None:
        self._runs += 1
        if self._runs == _RUNS_BEFORE_A_GRAPH:
            self._calls = self._with_graphs()
        for call in self._calls:
            call()

    def _with_graphs(self) -> list[Call]:
        calls = list[Call]()
        for kind, group in itertools.groupby(self._commands, lambda command: type(command[0])):
            commands: list[Any] = list(group)
            is_chain = kind is KernelLaunch and len(commands) > 1
            calls += [self._driver.chain(commands)] if is_chain else itertools.starmap(self._driver.bind, commands)
        return calls


class _Recording:
    """A call's arrays are numbered: first come the given ones, then the new results, and then the workspace."""

    def __init__(
        self,
        driver: Driver,
        commands: Sequence[tuple[Command, Sequence[_Block]]],
        given: Iterable[_Block],
        results: Mapping[Buffer, _Block],
    ) -> None:
        given = list(given)
        slots = {block: slot for slot, block in enumerate(dict.fromkeys([*given, *results.values()]))}
        offsets, total = _share_a_workspace([blocks for _, blocks in commands], slots)
        new = [*itertools.islice(slots, len(given), None), *([_bytes(total)] if total else ())]
        self.allocators = [driver.allocator(block.spec, block.strides) for block in new]
        self.results = [(buffer, slots[block]) for buffer, block in results.items()]
        # With no workspace, the blocks in it are empty, and any address serves.
        places = {block: (-1, offset) for block, offset in offsets.items()} | {b: (at, 0) for b, at in slots.items()}
        self._driver, self._commands = driver, [(each, [places[b] for b in blocks]) for each, blocks in commands]
        self.bound = functools.lru_cache(_MOST_BINDINGS)(self._bound)

    def _bound(self, *addresses: int) -> _Binding:
        commands = [(each, [addresses[at] + offset for at, offset in places]) for each, places in self._commands]
        return _Binding(self._driver, commands)


def make_series(
    driver: Driver, load: Loader, steps: Sequence[ProgramStep], given: Sequence[Buffer], results: Sequence[Buffer]
) -> Callable[[Arrays], None]:
    """Returns a function that runs the steps on a run's arrays, and adds the `results` to those.

    The `given` buffers have arrays already. They include the constants of the loops' bodies.
    """
    keys, address = [ERROR, *given], driver.address

    @functools.cache
    def recorded(*are_aligned: bool) -> _Recording:
        specs = [_bytes(8).spec, *(buffer.value.spec for buffer in given)]
        first = {key: _Block(spec, is_aligned=flag) for key, spec, flag in zip(keys, specs, are_aligned, strict=True)}
        recorder, blocks = _Recorder(load, first), dict(first)
        recorder.follow(steps, blocks)
        return _Recording(driver, recorder.commands, first.values(), {buffer: blocks[buffer] for buffer in results})

    def run(arrays: Arrays) -> None:
        slots = [arrays[key] for key in keys]
        addresses = list(map(address, slots))
        recording = recorded(*[not each % VECTOR_BYTES for each in addresses])
        slots += (new := [allocate() for allocate in recording.allocators])
        recording.bound(*addresses, *map(address, new)).run()
        for buffer, slot in recording.results:
            arrays[buffer] = slots[slot]

    return run

"""From a kernel to the statement tree that one CPU thread runs for one chunk."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusedflow.backends.cpu.abi import AFTER, BEFORE
from fusedflow.backends.cpu.frame import Frame
from fusedflow.backends.cpu.tiling import NO_VECTORS, Vectors, accumulates, choose_tiling, choose_vectors, loop_order
from fusedflow.fusion.affine import Affine
from fusedflow.fusion.kernels import Kernel, Repeat
from fusedflow.fusion.loops import Assign, For, If, Let, Memory, Statement, Store, Variable, While, argument, new_index
from fusedflow.fusion.nests import SHORT, Access, Buffer, Nest, Sink
from fusedflow.ir.op import Reduction, State
from fusedflow.ir.spec import dense_strides
from fusedflow.scalar.arithmetic import at_most, isfinite, two_sum
from fusedflow.scalar.expr import INT64, Expr, Rewriter, literal, select

# A lane adds this many terms plainly, as NumPy's pairwise sum does, before its sum moves on without loss.
_PLAIN_TERMS = 16

_ZERO = literal(0, INT64)


class _Fold:
    """The registers of one reduction. A float sum has a second, which takes over the first's total now and then."""

    def __init__(self, sink: Sink, lanes: int) -> None:
        assert sink.reduction is not None
        self.sink, self.reduction = sink, sink.reduction
        self.start = sink.reduction.start(sink.terms[0].dtype)
        self.is_compensated = sink.reduction.additive and sink.terms[0].is_float
        self._running = [Variable(member.dtype, lanes) for member in self.start]
        self._banked = [Variable(self.start[0].dtype, lanes)] if self.is_compensated else []

    def begin(self) -> list[Statement]:
        return [*map(Assign, self._running, self.start), *map(Assign, self._banked, self.start)]

    def add(self, terms: State, in_order: bool = False) -> list[Statement]:
        combine = (in_order and self.reduction.advance) or self.reduction.combine
        new = combine(tuple(variable.value for variable in self._running), terms)
        return [*map(Let, new), *map(Assign, self._running, new)]

    def bank(self) -> list[Statement]:
        if not self.is_compensated:
            return []
        total, lost = _exact_sum(self._banked[0].value, self._running[0].value)
        return [Let(lost), Assign(self._banked[0], total), Assign(self._running[0], lost)]

    def result(self, across_lanes: bool) -> State:
        state = tuple(variable.value for variable in self._running)
        if self.is_compensated:
            state = (self._banked[0].value + state[0],)
        return _across_lanes(self.reduction, state, self._running[0].lanes) if across_lanes else state


def _exact_sum(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    total, lost = two_sum(a, b)
    return total, select(isfinite(lost), lost, 0.0)


def _across_lanes(reduction: Reduction, state: State, lanes: int) -> State:
    for _ in range(lanes.bit_length() - 1):
        low, high = (tuple(Expr("half", (member,), member.dtype, side) for member in state) for side in (0, 1))
        state = reduction.combine(low, high)
    return state


@dataclass
class _Partials:
    """A fold's result so far, for each chunk. A float sum keeps what rounding lost as a second member."""

    fold: _Fold
    members: list[Memory]

    def begin(self, index: Expr) -> list[Statement]:
        starts = self.fold.start * (2 if self.fold.is_compensated else 1)
        return [Store(member, index, start) for member, start in zip(self.members, starts, strict=True)]

    def add(self, index: Expr, state: State) -> list[Statement]:
        held = tuple(member[index] for member in self.members)
        if self.fold.is_compensated:
            total, lost = _exact_sum(held[0], state[0])
            new: State = (total, held[1] + lost)
        else:
            new = self.fold.reduction.combine(held, state)
        return [*map(Let, new), *(Store(member, index, value) for member, value in zip(self.members, new, strict=True))]

    def state(self, index: Expr) -> State:
        held = tuple(member[index] for member in self.members)
        return (held[0] + held[1],) if self.fold.is_compensated else held


class _Loops:
    """The indices of one nest, and addresses in terms of them."""

    def __init__(self, schedule: "Schedule", nest: Nest, corner: Sequence[tuple[Expr, Expr]] = ()) -> None:
        self.frame, self.nest = schedule.frame, nest
        self._tile_scratch = schedule.kernel.tile_scratch
        self.indices = [new_index() for _ in nest.extents]
        tiled = dict(zip(nest.rows, corner, strict=False))
        self.bounds = [tiled.get(axis) or (_ZERO, self.frame.integer(n)) for axis, n in enumerate(nest.extents)]
        self._bases: dict[tuple[Buffer | None, Affine], Expr] = {}

    def loop(self, axis: int, body: Sequence[Statement], vectors: Vectors) -> For:
        return _for(self.indices[axis], *self.bounds[axis], body, vectors if axis == vectors.axis else NO_VECTORS)

    def address(self, access: Access) -> tuple[Memory, Expr]:
        in_tile = access.buffer in self._tile_scratch
        affine = self.frame.within_tile(access) if in_tile else access.address
        return self.frame.memory(access.buffer), self.position(affine, access.buffer, in_tile)

    def position(self, affine: Affine, buffer: Buffer | None = None, in_tile: bool = False) -> Expr:
        # Neighbours share a base, and so a register.
        for (other_buffer, other), base in self._bases.items():
            if (
                other_buffer is buffer
                and other.strides == affine.strides
                and abs(affine.offset - other.offset) <= SHORT
            ):
                return base + (affine.offset - other.offset) if affine != other else base
        is_local = buffer is not None and self.frame.memory(buffer).length
        total = (
            None
            if not affine.offset
            else literal(affine.offset, INT64)
            if is_local
            else self.frame.integer(affine.offset)
        )
        for axis, stride in enumerate(affine.strides):
            if stride:
                index = (
                    self.indices[axis] - self.bounds[axis][0]
                    if in_tile and axis in self.nest.rows
                    else self.indices[axis]
                )
                step = stride if abs(stride) <= SHORT else self.frame.integer(stride, (self, buffer, axis))
                term = index if stride == 1 else index * step
                total = term if total is None else total + term
        self._bases[buffer, affine] = _ZERO if total is None else total
        return self._bases[buffer, affine]


class Schedule:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._vectors = {nest: choose_vectors(nest) for nest in kernel.nests}
        self.tiling = choose_tiling(kernel, self._vectors)
        self.frame = Frame(kernel, self.tiling)
        self._chunk = argument("chunk")
        self._open_partials: list[Statement] = []
        self._close_partials: list[Statement] = []

        before = [statement for nest in kernel.before for statement in self._nest(nest)]
        if kernel.loop:
            self.statements = [If(self._chunk.eq(BEFORE), self._with_local_carries(self._repeat(kernel.loop)))]
            return
        tiles = self._tiles()
        after = [statement for nest in kernel.after for statement in self._nest(nest)]
        phases = (
            (self._chunk.eq(BEFORE), before),
            (self._chunk >= 0, [*self._open_partials, tiles]),
            (self._chunk.eq(AFTER), [*self._close_partials, *after]),
        )
        self.statements = [If(condition, body) for condition, body in phases if body]

    def _repeat(self, loop: Repeat) -> While:
        body = [
            s for part in loop.parts for s in (self._nest(part) if isinstance(part, Nest) else [self._repeat(part)])
        ]
        return While(self.frame.memory(loop.flag)[_ZERO], body, self.frame.integer(loop.work + 1))

    def _with_local_carries(self, loop: While) -> list[Statement]:
        pairs = [(self.frame.memory(buffer), self.frame.array(buffer)) for buffer in self.kernel.outputs]
        places = [(local, array, literal(at, INT64)) for local, array in pairs for at in range(local.length)]
        return [
            *(Store(local, index, array[index]) for local, array, index in places),
            loop,
            *(Store(array, index, local[index]) for local, array, index in places),
        ]

    def _tiles(self) -> For:
        tiling, integer = self.tiling, self.frame.integer
        rest = tile = new_index()
        corner: list[tuple[Expr, Expr]] = []
        for row in reversed(range(len(tiling.tile))):
            place = rest
            if row:
                count = integer(tiling.counts[row])
                rest = place / count
                place = place - rest * count
            length = integer(tiling.tile[row])
            start = place * length
            corner.insert(0, (start, at_most(start + length, integer(self.kernel.rows[row]))))
        body: list[Statement] = [Let(bound) for bounds in corner for bound in bounds]
        for nest in self.kernel.body:
            body += self._nest(nest, corner)
        per_chunk = integer(tiling.tiles_per_chunk)
        first = self._chunk * per_chunk
        return For(tile, first, at_most(first + per_chunk, integer(math.prod(tiling.counts))), body)

    def _nest(self, nest: Nest, corner: Sequence[tuple[Expr, Expr]] = ()) -> list[Statement]:
        loops, vectors = _Loops(self, nest, corner), self._vectors[nest]
        order = loop_order(nest, vectors.axis)
        # Each load stands just inside the last loop that moves it.
        loads: dict[int, list[Statement]] = defaultdict(list)

        def leaf(expr: Expr) -> Expr:
            if expr.op == "read":
                memory, index = loops.address(expr.payload)
                load, moving = memory[index], [axis for axis in order if expr.payload.address.strides[axis]]
                if not expr.payload.is_indirect:
                    loads[moving[-1] if moving else -1].append(Let(load))
                return load
            if expr.op == "position":
                return loops.position(expr.payload)
            if expr.op == "address":
                return self.frame.integer(expr.payload, "address")
            return self.frame.constant(expr.payload) if expr.op == "constant" else expr

        def store(sink: Sink) -> Store:
            memory, index = loops.address(sink.target)
            return Store(memory, index + new[sink.terms[1]] if sink.target.is_indirect else index, new[sink.terms[0]])

        new = Rewriter()(nest.terms, leaf, _gathered)
        folds = [_Fold(sink, vectors.lanes) for sink in nest.sinks if sink.reduction]
        body: list[Statement] = [store(sink) for sink in nest.sinks if not sink.reduction]
        for fold in folds:
            in_order = len(nest.reduced) == 1 and fold.sink.terms[-1].op == "position"
            body += fold.add(tuple(new[term] for term in fold.sink.terms), in_order)
        for axis in reversed(order):
            loop = loops.loop(axis, [*loads[axis], *body], vectors)
            body = [_banking(loop, folds, len(nest.reduced) > 1) if axis == order[-1] else loop]
            if folds and axis == order[-len(nest.reduced)]:
                results = [fold.result(across_lanes=vectors.axis in nest.reduced) for fold in folds]
                body = [*(s for fold in folds for s in fold.begin()), *body, *self._deliver(loops, folds, results)]
        return [*loads[-1], *body]

    def _deliver(self, loops: _Loops, folds: list[_Fold], results: list[State]) -> list[Statement]:
        nest = loops.nest
        if not accumulates(nest):
            return [Store(*loops.address(f.sink.target), state[-1]) for f, state in zip(folds, results, strict=True)]
        kept = [axis for axis in range(len(nest.extents)) if axis not in nest.reduced]
        strides = dict(zip(kept, dense_strides([nest.extents[axis] for axis in kept]), strict=True))
        within = Affine(0, tuple(strides.get(axis, 0) for axis in range(len(nest.extents))))
        size = math.prod(nest.extents[axis] for axis in kept)
        partials = [
            _Partials(fold, [self.frame.shared_scratch(m.dtype, self.tiling.chunks * size) for m in members])
            for fold in folds
            for members in [fold.start * (2 if fold.is_compensated else 1)]
        ]
        per_chunk = self.frame.integer(size)
        vectors = replace(self._vectors[nest], axis=kept[-1]) if kept else NO_VECTORS

        element = new_index()
        opening = [s for partial in partials for s in partial.begin(self._chunk * per_chunk + element)]
        self._open_partials.append(_for(element, _ZERO, per_chunk, opening, vectors))
        self._close_partials += self._total(nest, partials, kept, within, per_chunk, vectors)
        index = self._chunk * per_chunk + loops.position(within)
        return [s for partial, state in zip(partials, results, strict=True) for s in partial.add(index, state)]

    def _total(
        self, nest: Nest, partials: list[_Partials], kept: list[int], within: Affine, per_chunk: Expr, vectors: Vectors
    ) -> list[Statement]:
        """Combines the chunks' partial results, in order."""
        loops, chunk = _Loops(self, nest), new_index()
        folds = [_Fold(partial.fold.sink, vectors.lanes) for partial in partials]
        index = chunk * per_chunk + loops.position(within)
        adding = [s for fold, partial in zip(folds, partials, strict=True) for s in fold.add(partial.state(index))]
        body: list[Statement] = [
            *(s for fold in folds for s in fold.begin()),
            _banking(For(chunk, _ZERO, self.frame.integer(self.tiling.chunks), adding), folds),
            *(Store(*loops.address(fold.sink.target), fold.result(across_lanes=False)[-1]) for fold in folds),
        ]
        for axis in reversed(kept):
            body = [loops.loop(axis, body, vectors)]
        return body


def _gathered(expr: Expr) -> Expr:
    if expr.op != "gather":
        return expr
    base, distance = expr.args
    memory: Memory = base.payload
    return memory[base.args[0] + distance]


def _for(index: Expr, start: Expr, stop: Expr, body: Sequence[Statement], vectors: Vectors) -> For:
    return For(index, start, stop, body, lanes=vectors.lanes, tail_lanes=vectors.tail_lanes)


def _banking(loop: For, folds: list[_Fold], is_repeated: bool = False) -> For:
    """`loop` in blocks, with the float sums banked between them. A repeated loop may start with a sum to bank."""
    banks = [statement for fold in folds for statement in fold.bank()]
    if not banks:
        return loop
    block, length = new_index(), _PLAIN_TERMS * loop.lanes
    inner = replace(loop, start=block, stop=at_most(block + length, loop.stop))
    return For(
        block, loop.start, loop.stop, [*(banks if is_repeated else [If(block > loop.start, banks)]), inner], length
    )

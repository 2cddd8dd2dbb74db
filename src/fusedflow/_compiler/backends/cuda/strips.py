"""Generates one thread's steps in a strip of a nest: first the loads of all of them, and then their work.

What one nest stores and a later one reads in the same step stays in a register. Anything else goes through memory.
"""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import NamedTuple

from fusedflow._compiler.backends.addresses import ZERO, Addresses, Shift
from fusedflow._compiler.backends.cuda.layouts import Layout, inner_axes, is_vector, member_axis, member_stride
from fusedflow._compiler.backends.cuda.scatters import write
from fusedflow._compiler.backends.cuda.thread_groups import is_first
from fusedflow._compiler.backends.kernel_args import KernelArgs
from fusedflow._compiler.backends.reductions import Accumulator, reduce_lanes
from fusedflow._compiler.fusion.nests import Buffer, BufferAccess, Nest, Sink
from fusedflow._ir.scalar.expr import INT64, Expr, Rewriter, literal, rarely
from fusedflow._ir.spec import DType
from fusedflow._ir.statements import LANE, Assign, Block, If, Let, Local, Memory, Store, lower_gather

#: The accumulators of a nest's reductions, for each step. If members reduce, all steps have the same ones.
Accumulators = Sequence[Sequence[Accumulator]]
#: Some statements, each with the condition under which they run.
_Parts = list[tuple[Expr, Block]]


class Point(NamedTuple):
    """A row, or a strip of a nest in it."""

    #: Whether it is in range, and its index along each axis but that of the members.
    is_valid: Expr
    indices: Mapping[int, Expr]
    #: Where it starts along the members' axis.
    start: Expr = ZERO


class Step(NamedTuple):
    number: int
    is_valid: Expr
    shift: Shift = None


def guarded(parts: _Parts) -> Block:
    """Puts each part under its condition. Neighbours with the same one share a branch, so that they can overlap."""
    runs = itertools.groupby((part for part in parts if part[1]), key=lambda part: part[0])
    return [If(condition, [statement for _, block in run for statement in block]) for condition, run in runs]


def _is_for_one_member(nest: Nest) -> bool:
    """Whether members that all ran the nest could read what another has just overwritten."""
    return member_axis(nest) is None and any(_owner(sink.target).is_mutable for sink in nest.sinks)


def _owner(access: BufferAccess) -> Buffer:
    return access.buffer.base or access.buffer


def _declared(dtype: DType, lanes: int, scope: Block) -> Local:
    scope.append(Assign(local := Local(dtype, lanes), Expr("undefined", (), dtype)))
    return local


class RowStorage:
    """Decides which values of a row pass through registers, and which through memory."""

    def __init__(self, layout: Layout, private: Container[Buffer]) -> None:
        """No other phase uses the `private` buffers."""
        self.layout, nests = layout, layout.nests
        self._registers: dict[tuple[Hashable, int], Local] = {}
        #: Declares the registers that last for a row.
        self.declarations: Block = []
        held = {self._key(nest, sink.target) for nest in nests for sink in nest.sinks} - {None}
        self._forwarded = held & {self._key(nest, access) for nest in nests for access in nest.bounded_reads}
        self._loaded = {n: {_owner(a) for a in n.bounded_reads if self._key(n, a) not in held} for n in nests}
        loaded = set[Buffer]().union(*self._loaded.values())
        targets = {nest: {_owner(sink.target) for sink in nest.sinks} for nest in nests}
        self._stored = {nest: {b for b in own if b in loaded or b not in private} for nest, own in targets.items()}
        #: The buffers that are stored in memory.
        self.stored = set[Buffer]().union(*self._stored.values())

    def _key(self, nest: Nest, access: BufferAccess) -> Hashable:
        """Names the elements that a thread accesses in a row, or returns None if registers cannot hold them."""
        offset, strides = access.address
        moving = [axis for axis in inner_axes(nest) if strides[axis]]
        is_looped = moving and (moving != [member_axis(nest)] or self.layout.has_strip_loop(nest))
        if is_looped or access.is_indirect or _owner(access).is_mutable or _is_for_one_member(nest):
            return None
        along = ((strides[axis], nest.extents[axis]) for axis in moving)
        return access.buffer, offset, *(strides[row] for row in nest.rows), *along

    def register(self, nest: Nest, access: BufferAccess, step: Step, scope: Block) -> tuple[Local, bool]:
        """Returns the variable for an element, and whether it is new. One for this nest only is declared in `scope`."""
        key, is_own = self._key(nest, access), member_stride(nest, access) != 0
        name = (nest, access) if key is None else key, step.number * is_own
        if is_new := name not in self._registers:
            lanes, scope = self.layout.lanes if is_own else 1, scope if key is None else self.declarations
            self._registers[name] = _declared(access.buffer.value.spec.dtype, lanes, scope)
        return self._registers[name], is_new

    def hold(self, nest: Nest, sink: Sink, value: Expr, step: Step) -> Block:
        """Keeps a result for the nests that read it from a register."""
        is_read = self._key(nest, sink.target) in self._forwarded
        return [Assign(self.register(nest, sink.target, step, [])[0], value)] if is_read else []

    def needs_barrier(self, nest: Nest) -> bool:
        loaded, stored = self._loaded[nest], self._stored[nest]
        others = (other for other in self.layout.nests if other is not nest and self.layout.members.extent > 1)
        return any(stored & self._loaded[other] or (loaded | stored) & self._stored[other] for other in others)


class Strip:
    def __init__(self, args: KernelArgs, storage: RowStorage, nest: Nest, point: Point) -> None:
        self._args, self._storage, self._nest, self._point = args, storage, nest, point
        self._layout = layout = storage.layout
        #: What precedes the steps, and their loads in stages. A stage may need the results of those before it.
        self._prologue: Block = []
        self._loads = defaultdict[int, _Parts](list)
        indices = [point.indices.get(axis, ZERO) for axis in range(len(nest.extents))]
        if (axis := member_axis(nest)) is None:
            self.steps = [Step(0, point.is_valid & is_first(layout.members.mask * _is_for_one_member(nest)))]
        else:
            first = point.start + layout.members.value * layout.lanes
            indices[axis] = first + LANE if layout.lanes > 1 else first
            self.steps = self._steps(axis, args.int_param(nest.extents[axis]) - first)
        has_scratch = any(args.is_tile_local(access.buffer) for access in nest.accesses)
        self.addresses = Addresses(args, nest, [(indices[row],) * 2 for row in nest.rows if has_scratch], indices)

    def _steps(self, axis: int, left: Expr) -> list[Step]:
        layout, is_valid, steps = self._layout, self._point.is_valid, []
        count, strips = layout.steps_and_strips(self._nest)
        for number in range(count):
            shift = literal(number * layout.members.extent * layout.lanes, INT64)
            is_whole = layout.steps_back or (strips == 1 and number < count - 1)
            steps.append(Step(number, is_valid if is_whole else is_valid & (shift < left), (axis, shift)))
        return steps

    def statements(self, accs: Accumulators) -> Block:
        nest, work = self._nest, _Parts()
        folded_lanes = self._layout.lanes if member_axis(nest) in nest.reduced else 1
        for step in self.steps:
            new = dict(zip(nest.terms, self._terms(step), strict=True))
            body: Block = [*map(Let, new.values())]  # Every gather precedes every store.
            for sink in (sink for sink in nest.sinks if not sink.reduction):
                body += self.store(sink, [new[term] for term in sink.terms], step)
                body += self._storage.hold(nest, sink, new[sink.terms[0]], step)
            for acc in accs[step.number]:
                body += acc.add(reduce_lanes(acc.reduction, tuple(new[t] for t in acc.sink.terms), folded_lanes))
            work.append((step.is_valid, body))
        loads = (part for _, stage in sorted(self._loads.items()) for part in stage)
        return [*self._prologue, *guarded([*loads, *work])]

    def store(self, sink: Sink, terms: Sequence[Expr], step: Step) -> Block:
        if _owner(sink.target) not in self._storage.stored:
            return []
        memory, index = self._locate(sink.target, step)
        store: Block = [Store(memory, index, terms[0])]
        if sink.target.is_indirect:
            store = write(self._nest, memory, index, terms)
        return store if member_axis(self._nest) is not None else [If(is_first(self._layout.members.mask), store)]

    def _locate(self, access: BufferAccess, step: Step) -> tuple[Memory, Expr]:
        args, axis, lanes = self._args, member_axis(self._nest), self._layout.lanes
        if not step.number:  # The other steps then only add a constant to it.
            self._prologue.append(Let(self.addresses.locate(access)[1]))
        memory, index = self.addresses.locate(access, step.shift)
        address = args.tile_local_address(access) if args.is_tile_local(access.buffer) else access.address
        if lanes == 1 or axis is None or is_vector(address, axis, memory.dtype.itemsize, lanes):
            return memory, index
        return memory, index * 1  # Only a sum counts as contiguous.

    def _terms(self, step: Step) -> list[Expr]:
        """Lowers the nest's terms for one step."""
        nest, registers = self._nest, dict[BufferAccess, Local]()
        for access in (access for access in nest.bounded_reads if not access.is_indirect):
            registers[access], is_new = self._storage.register(nest, access, step, self._prologue)
            if is_new:
                # A member with no step in range may later need what all members share.
                is_valid = step.is_valid if member_stride(nest, access) else self._point.is_valid
                self._load(0, is_valid, registers[access], operator.getitem(*self._locate(access, step)))
        lowered = functools.partial(self._lowered, registers, step)
        if self._interior is None:
            return lowered(_with_paths(nest.terms, 3), self._staging(step) if len(self.steps) > 1 else lower_gather)
        is_inside, is_loaded = self._interior
        is_loaded = is_loaded if step.is_valid is self._point.is_valid else step.is_valid & is_inside
        # This comes first, because a gather along an axis of one element has the same access as an interior read.
        anywhere = lowered(_with_paths(nest.terms, 3))
        for access in (access for access in nest.interior_reads if access not in registers):
            registers[access] = _declared(access.buffer.value.spec.dtype, 1, self._prologue)
            self._load(0, is_loaded, registers[access], operator.getitem(*self._locate(access, step)))
        inside = lowered(_with_paths(nest.terms, 2))
        return [rarely(~is_inside, *pair) for pair in zip(anywhere, inside, strict=True)]

    @functools.cached_property
    def _interior(self) -> tuple[Expr, Expr] | None:
        """Whether all steps are in the interior of each roll and padding, and whether the row is in range too.

        It is None if there is nothing to gain there.
        """
        exprs = self._nest.interior_exprs
        tests = [expr.args[0].bits < expr.args[1].bits for expr in exprs if expr.op == "within"]
        if not tests or self._layout.lanes > 1 or any(expr.op in ("gather", "require") for expr in exprs):
            return None
        ends = (test for step in (self.steps[0], self.steps[-1]) for test in self._lowered({}, step, tests))
        self._prologue.append(Let(is_inside := functools.reduce(operator.and_, ends)))
        return is_inside, self._point.is_valid & is_inside

    def _load(self, stage: int, condition: Expr, register: Local, value: Expr) -> None:
        self._loads[stage].append((condition, [Assign(register, value)]))

    def _staging(self, step: Step) -> Callable[[Expr], Expr]:
        """Returns a rewrite that gives each gather a stage, so that those of all steps are in flight together."""
        stages = itertools.count(1)

        def staged(expr: Expr) -> Expr:
            if expr.op != "gather":
                return expr
            register = _declared(expr.dtype, self._layout.lanes, self._prologue)
            self._load(next(stages), step.is_valid, register, lower_gather(expr))
            return register.value

        return staged

    def _lowered(
        self,
        registers: Mapping[BufferAccess, Local],
        step: Step,
        terms: Sequence[Expr],
        inner: Callable[[Expr], Expr] = lower_gather,
    ) -> list[Expr]:
        def leaf(expr: Expr) -> Expr:
            if expr.op == "position":
                return self.addresses.linear_index(expr.payload, step.shift)
            if expr.op != "read":
                return self._args.lower_invariant(expr)
            if expr.payload in registers:
                return registers[expr.payload].value
            memory, index = self._locate(expr.payload, step)
            return memory[index]

        new = Rewriter()(terms, leaf, inner)
        return [new[term] for term in terms]


def _with_paths(terms: Sequence[Expr], path: int) -> list[Expr]:
    """Replaces each `within` by its operand at that place."""
    new = Rewriter()(terms, lambda leaf: leaf, lambda expr: expr.args[path] if expr.op == "within" else expr)
    return [new[term] for term in terms]

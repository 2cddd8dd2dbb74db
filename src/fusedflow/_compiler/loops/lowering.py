"""Lowers a loop node, with all that is nested in it, to statements over scalars.

Nodes are taken in order. Scalars and tiny arrays are evaluated at once, and other elementwise values where they are
used, which fuses them. An update overwrites its operand's storage, after saving whatever still needs that.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from fusedflow._compiler.fusion.margins import as_padded_concat
from fusedflow._compiler.fusion.materialization import choose_materialized
from fusedflow._compiler.loops.arrays import (
    Array,
    Deferred,
    Position,
    Registers,
    Storage,
    Stored,
    deferred,
    flattened,
    position_map,
    positions,
    unravelled,
    viewed,
)
from fusedflow._compiler.loops.builder import TINY, Builder
from fusedflow._compiler.loops.carries import Carry, accumulated, is_indexed
from fusedflow._compiler.loops.dependence import conflicts
from fusedflow._compiler.loops.segments import in_segments, stencil_corner, with_middle
from fusedflow._compiler.loops.trees import ZERO, assign_together, counter, integer, known, linear_combination, nested
from fusedflow._ir.graph import DataflowGraph, Node, Value
from fusedflow._ir.induction import TripCount, inductions, trip_count
from fusedflow._ir.op import Address, Call, Concatenation, Elementwise, Gather, Loop, Overwrite, Reduction, View, Word
from fusedflow._ir.properties import alias_chain, reused_nodes
from fusedflow._ir.scalar.arithmetic import at_least
from fusedflow._ir.scalar.expr import INT64, Expr, is_fusible_product, literal, multiply_add, select
from fusedflow._ir.spec import Spec, is_dense
from fusedflow._ir.statements import Block, For, If, Invoke, Memory, While, map_passed
from fusedflow._ir.structural import CONSTANT, IOTA, PARAMETER, UNSET, uniform_constant

# Elements of deferred arrays are built by recursion, so longer chains are cut.
_DEEPEST = 40
# A branch that only computes, and costs no more than this, becomes a select.
_SPECULATED = 12
# A double buffer costs a copy before its loop and one after it, and saves a stencil one in each trip.
_FEWEST_SWEEPS = 4


def lower_loop(
    node: Node, carries: Sequence[Stored], invariants: Sequence[Stored], constants: Mapping[Node, Stored]
) -> Block:
    """The statements that run a loop, and leave its results in the storage of its `carries`."""
    builder = Builder()
    graph = DataflowGraph((node,), (), node.results)
    lowering = _Lowering(builder, graph, constants, [carry.storage for carry in carries], {})
    operands: list[Array] = [*carries, *invariants]
    for place, value in enumerate(node.inputs):
        if not value.spec.shape and (constant := uniform_constant(value)) is not None:
            operands[place] = Registers(value.spec, [builder.shared(literal(constant, value.spec.dtype))])
    for carry, result in zip(carries, lowering.loop(node, operands), strict=True):
        if not isinstance(result, Stored) or result.storage is not carry.storage:
            builder.in_storage(result, carry.storage)
    return builder.block


def _undefined(spec: Spec) -> Deferred:
    return Deferred(spec, lambda _: Expr("undefined", (), spec.dtype), frozenset(), depth=0)


def _is_undefined(array: Array) -> bool:
    return isinstance(array, Deferred) and array.depth == 0


def _trips_over(distance: Expr, terms: Sequence[tuple[Expr, int]], form: TripCount) -> Expr:
    """The trips of a `while` loop. Up to a limit such as `sys.maxsize`, the distance may have wrapped round."""
    estimate = sum((term.astype(float) * weight for term, weight in terms), literal(form.offset, float))
    distance = select(abs(estimate) < 2.0**62, distance, select(estimate > 0, integer(2**62), ZERO))
    return at_least(distance, form.stride) / form.stride


def _used_nodes(graph: DataflowGraph) -> set[Node]:
    return {value.node for values in (graph.outputs, *(node.inputs for node in graph.nodes)) for value in values}


class _Lowering:
    """The lowering of one graph.

    Args:
        owned: the storage from outside that it may overwrite.
        destinations: for some values, storage in which they are wanted.
    """

    def __init__(
        self,
        builder: Builder,
        graph: DataflowGraph,
        constants: Mapping[Node, Stored],
        owned: Sequence[Storage],
        destinations: Mapping[Value, Storage],
    ) -> None:
        self._builder, self._graph, self._constants = builder, graph, constants
        self._owned, self._destinations = set(owned), destinations
        self._arrays: dict[Value, Array] = {}
        self._readers: dict[Storage, list[Value]] = defaultdict(list)
        self._last_use = {value: place for place, node in enumerate(graph.nodes) for value in node.inputs}
        self._last_use |= dict.fromkeys(graph.outputs, len(graph.nodes))
        self._now, self._accumulated, self._reused = 0, accumulated(graph), reused_nodes(graph)

    def run(self, operands: Sequence[Array]) -> list[Array]:
        graph = self._graph
        for node, operand in zip(graph.inputs, operands, strict=True):
            self._bind(Value(node), operand)
        materialized = choose_materialized(graph, ())[0]
        for self._now, node in enumerate(graph.nodes):
            if node.op is not PARAMETER:
                self._builder.location = node.location
                results = self._node(node, [self._arrays[value] for value in node.inputs], node in materialized)
                for value, result in zip(node.results, results, strict=True):
                    self._bind(value, result)
                    if isinstance(result, Stored) and isinstance(node.op.kind, Loop):
                        self._owned.add(result.storage)
        return [self._arrays[value] for value in graph.outputs]

    def _bind(self, value: Value, array: Array) -> None:
        self._arrays[value] = array
        for storage in array.sources:
            self._readers[storage].append(value)

    def _node(self, node: Node, operands: Sequence[Array], is_materialized: bool) -> Sequence[Array]:
        builder, kind = self._builder, node.op.kind
        if isinstance(kind, Loop):
            return self.loop(node, operands)
        if isinstance(kind, Call):
            return self._call(node, operands)
        spec = node.specs[0]
        if node.op is UNSET:
            return [_undefined(spec)]
        if node.op is CONSTANT and spec.size > 1:
            return [self._constants[node]]
        if node.op is CONSTANT:
            return [Registers(spec, [builder.shared(literal(uniform_constant(Value(node)), spec.dtype))])]
        if node.op is IOTA:
            return [deferred(spec, lambda position: position[0], [])]
        if isinstance(kind, View):
            view = viewed(node, operands[0], builder.element, builder.load)
            return [self._computed(node, view) if not spec.shape or view.depth > _DEEPEST else view]
        if isinstance(kind, Overwrite):
            return [self._overwrite(node, kind, *operands)]
        if isinstance(kind, Concatenation):
            padded = None if is_materialized or spec.size <= TINY else as_padded_concat(node, kind)
            array = in_segments(builder, spec, padded, self._arrays) if padded else None
            if array and array.depth <= _DEEPEST and (array.only_moves or node not in self._reused):
                return [array]
            return [self._concatenate(node, kind, operands)]
        if (place := self._accumulated.get(Value(node))) is not None:
            storage = self._writable(operands[place], Value(node))
            operands = [Stored(spec, storage) if at == place else x for at, x in enumerate(operands)]
            return [builder.in_storage(deferred(spec, self._element_function(node, operands), operands), storage)]
        array = deferred(spec, self._element_function(node, operands), operands)
        is_row = isinstance(kind, Gather) and not operands[1].spec.shape and spec.size > TINY
        is_needed = (is_materialized and not is_row) or spec.size <= TINY or isinstance(kind, Reduction)
        return [self._computed(node, array) if is_needed or array.depth > _DEEPEST else array]

    def _new_storage(self, value: Value) -> Storage:
        self._owned.add(storage := self._destinations.get(value) or self._builder.allocate(value.spec))
        return storage

    def _computed(self, node: Node, array: Array) -> Array:
        if array.spec.size <= TINY:
            return self._builder.in_registers(array)
        return self._builder.in_storage(array, self._new_storage(Value(node)))

    def _element_function(self, node: Node, operands: Sequence[Array]) -> Callable[[Position], Expr]:
        kind, element = node.op.kind, self._builder.element

        def elementwise(position: Position) -> Expr:
            assert isinstance(kind, Elementwise)
            expr = kind.body(*(element(operand, position) for operand in operands), **node.attrs)
            if expr.op != "require":
                return expr
            return Expr(expr.op, expr.args, expr.dtype, expr.payload.at(node.location))

        if isinstance(kind, Reduction):
            return functools.partial(self._reduce, node, kind, operands[0])
        if isinstance(kind, Gather):
            return lambda position: element(operands[0], self._indexed(operands[1:], position))
        return elementwise

    def _indexed(self, indices: Sequence[Array], position: Position) -> Position:
        """The position in a table of an element that `indices` select from it."""
        count = len(indices[0].spec.shape) if indices else 0
        return *(self._builder.element(index, position[:count]) for index in indices), *position[count:]

    def _reduce(self, node: Node, kind: Reduction, source: Array, kept: Position) -> Expr:
        builder, axes, shape = self._builder, node.attrs["axes"], source.spec.shape
        extents = tuple(shape[axis] for axis in axes)

        def advanced(state: tuple[Expr, ...], inner: Position) -> tuple[Expr, ...]:
            rest = iter(kept)
            position = tuple(inner[axes.index(axis)] if axis in axes else next(rest) for axis in range(len(shape)))
            terms = kind.lift(builder.element(source, position), flattened(inner, extents))
            if kind.additive and is_fusible_product(terms[0]):
                return (builder.shared(multiply_add(terms[0].args[0], terms[0].args[1], state[0])),)
            return tuple(map(builder.shared, (kind.advance or kind.combine)(state, terms)))

        start = kind.start(source.spec.dtype)
        if source.spec.size <= TINY * node.specs[0].size:
            return functools.reduce(advanced, positions(extents), start)[-1]
        variables = builder.declare(start)

        def accumulate(inner: Position) -> None:
            state = advanced(tuple(map(builder.read, variables)), inner)
            builder.block += assign_together(variables, state)

        builder.for_each(extents, accumulate)
        return builder.read(variables[-1])

    def _concatenate(self, node: Node, kind: Concatenation, pieces: Sequence[Array]) -> Array:
        builder, spec = self._builder, node.specs[0]
        items: dict[int | None, Expr] = {}
        storage = self._new_storage(Value(node)) if spec.size > TINY else None

        def place(piece: Array, offset: int, strides: tuple[int, ...], position: Position) -> None:
            flat, item = flattened(position, piece.spec.shape, offset, strides), builder.element(piece, position)
            if storage is None:
                items[known(flat)] = item
            else:
                move = position_map(piece.spec.shape, offset, strides, spec.shape)
                builder.store(
                    storage.memory, storage.subscript(move(position) if move else unravelled(flat, spec.shape)), item
                )

        for piece, placement in zip(pieces, kind.index_maps(**node.attrs), strict=True):
            builder.for_each(piece.spec.shape, functools.partial(place, piece, *placement))
        return Stored(spec, storage) if storage else Registers(spec, [items[at] for at in range(spec.size)])

    # Writing in place

    def _writable(self, array: Array, result: Value, is_shared: bool = False) -> Storage:
        """Storage that holds `array`, and may be overwritten. If it `is_shared`, the current node also reads it."""
        if isinstance(array, Stored) and array.storage in self._owned and not is_shared:
            needed = [value for value in self._readers[array.storage] if self._last_use.get(value, 0) > self._now]
            needed = [value for value in needed if array.storage in self._arrays[value].sources]
            if sum(value.spec.size for value in needed) < array.spec.size:
                for value in needed:
                    self._arrays[value] = self._builder.saved(self._arrays[value])
                self._readers[array.storage].clear()
                return array.storage
        storage = self._destinations.get(result)
        if storage is None or storage in self._owned:
            storage = self._builder.allocate(array.spec)
        self._owned.add(storage)
        return storage if _is_undefined(array) else self._builder.in_storage(array, storage).storage

    def _through_path(self, node: Node, array: Array) -> Array:
        view = Value(node)
        for op, attrs in node.attrs["path"]:
            view = node.derive(op, view, **dict(attrs))
            array = viewed(view.node, array, self._builder.element, self._builder.load)
        return array

    def _overwrite(self, node: Node, kind: Overwrite, old: Array, new: Array, *indices: Array) -> Array:
        builder = self._builder
        if (
            old.spec.size <= TINY
            and not isinstance(old, Stored)
            and (updated := self._in_registers(node, kind, old, new, indices))
        ):
            return updated
        if Value(node) in self._destinations and (corner := stencil_corner(node)):
            return builder.in_storage(with_middle(builder, old, new, corner), self._new_storage(Value(node)))
        storage = self._writable(old, Value(node))
        operands = [builder.saved(x) if storage in x.sources and x.spec.size <= TINY else x for x in (new, *indices)]

        def write(position: Position) -> None:
            # Each element may have been written by an earlier one, so no load is shared with that.
            view, place = self._through_path(node, Stored(old.spec, storage)), self._indexed(operands[1:], position)
            item = builder.element(operands[0], position)
            item = builder.shared(kind.combine(builder.element(view, place), item)) if kind.combine else item
            builder.store(storage.memory, builder.address(view, place).args[0], item)

        if any(storage in operand.sources for operand in operands):
            # A short last axis may be unrolled, and the test for conflicts does not look within an iteration.
            with builder.scope() as trial:
                builder.for_each(new.spec.shape, write, splits=False)
            if new.spec.shape[-1] <= TINY or any(conflicts(s) for s in nested(trial) if isinstance(s, For)):
                operands = [builder.saved(x) if storage in x.sources else x for x in operands]
        builder.for_each(new.spec.shape, write)
        return Stored(old.spec, storage)

    def _in_registers(
        self, node: Node, kind: Overwrite, old: Array, new: Array, indices: Sequence[Array]
    ) -> Registers | None:
        """Updates a tiny array without memory. It gives None if the places are not known yet."""
        builder, shape = self._builder, old.spec.shape
        if new.spec.size > TINY:
            return None
        numbered = self._through_path(node, deferred(old.spec, lambda position: flattened(position, shape), []))
        items = list(builder.in_registers(old).items)
        for position in positions(new.spec.shape):
            if (place := known(builder.element(numbered, self._indexed(indices, position)))) is None:
                return None
            item, place = builder.element(new, position), place % len(items)
            items[place] = builder.shared(kind.combine(items[place], item)) if kind.combine else item
        return Registers(old.spec, items)

    def _call(self, node: Node, operands: Sequence[Array]) -> list[Array]:
        builder, updates = self._builder, node.attrs["updates"]
        arrays = [*operands, *map(_undefined, node.attrs["outputs"])]
        results = dict(zip((*range(updates), *range(len(operands), len(arrays))), node.results, strict=True))

        def passed(argument: int | Address | Word) -> Expr | Memory:
            if isinstance(argument, int):
                return Expr("address", (), INT64, argument)
            if isinstance(argument, Word):
                return builder.element(operands[argument.place], ())
            array, result = arrays[argument.place], results.get(argument.place)
            is_shared = sum(bool(array.sources & other.sources) for other in operands) > 1
            storage = self._writable(array, result, is_shared) if result else None
            if storage is None or storage.half is not None or not is_dense(storage.shape, storage.strides):
                self._owned.add(storage := builder.in_storage(array).storage)
            arrays[argument.place] = Stored(array.spec, storage)
            return storage.memory

        function, arguments = map_passed(passed, (node.attrs["function"], node.attrs["arguments"]))
        if failure := node.attrs["failure"]:
            failure = failure.at(node.location)
        builder.block.append(
            Invoke(function, arguments, failure, node.attrs["is_ordered"], node.attrs["work"], node.location)
        )
        return [builder.in_registers(arrays[at]) if not arrays[at].spec.shape else arrays[at] for at in results]

    # Loops and branches

    def loop(self, node: Node, operands: Sequence[Array]) -> list[Array]:
        builder, body, count = self._builder, node.attrs["body"], len(node.specs)
        # A branch that moved a stored array to registers would have to store all of it again.
        kept = [] if node.attrs["repeats"] else [x for x in operands[:count] if isinstance(x, Stored) and x.spec.shape]
        pairs = zip(operands, body.inputs, strict=True)
        given = [x if any(x is each for each in kept) else self._for_body(x, body, parameter) for x, parameter in pairs]
        carries = [self._carry(node, place, given) for place in range(count)]
        enters = builder.element(given[0], ())
        if not node.attrs["repeats"]:
            return self._branch(node, enters, carries, given[count:])
        steps, trips = inductions(body), None
        if form := trip_count(body):
            terms = [(builder.element(given[place], ()), weight) for place, weight in form.weights.items()]
            trips = linear_combination(form.offset, terms)
            trips = trips if node.attrs["is_counted"] else _trips_over(trips, terms, form)
        for place, carry in enumerate(carries):
            if trips is None or (place and place not in steps):
                carry.declare(builder)
        if trips is None:
            with builder.scope() as block:
                self._iteration(node, carries, given[count:], {})
            builder.block.append(While(carries[0].variables[0].value, block, node.location))
            return [carry.current(builder) for carry in carries]

        def after(done: Expr) -> dict[int, Array]:
            """The carries that only count, after that many trips."""
            values = {
                at: linear_combination(0, [(builder.element(given[at], ()), 1), (done, by)]) for at, by in steps.items()
            }
            values[0] = literal(done is not total, enters.dtype)
            return {at: Registers(node.specs[at], [builder.shared(value)]) for at, value in values.items()}

        index = counter(trips := builder.shared(trips))
        total = trips if known(enters) else builder.shared(select(enters, trips, 0))
        with builder.scope() as block:
            self._iteration(node, carries, given[count:], after(index))
        loop = For(index, ZERO, trips, block, most_trips=node.attrs["most_steps"], location=node.location)
        builder.block.append(loop if known(enters) else If(enters, [loop]))
        counted = after(total)
        return [counted.get(place) or carry.current(builder) for place, carry in enumerate(carries)]

    def _for_body(self, array: Array, body: DataflowGraph, parameter: Node) -> Array:
        """Puts a tiny array in registers, unless the body picks its elements at run time."""
        if array.spec.size > TINY:
            return array
        if not array.spec.shape or not is_indexed(body, parameter):
            return self._builder.in_registers(array)
        return array if isinstance(array, Stored) else Stored(array.spec, self._writable(array, Value(parameter)))

    def _carry(self, node: Node, place: int, operands: list[Array]) -> Carry:
        start, body = operands[place], node.attrs["body"]
        *updates, origin = alias_chain(body.outputs[place])
        location = body.outputs[place].node.location
        if isinstance(start, Registers):
            return Carry(start, location)
        is_replaced = origin.node is not body.inputs[place] and body.inputs[place] in _used_nodes(body)
        if (node.attrs["most_steps"] or _FEWEST_SWEEPS) >= _FEWEST_SWEEPS:
            is_replaced |= any(stencil_corner(update.node) for update in updates)
        if is_replaced and node.attrs["repeats"] and body.outputs[place] not in accumulated(body):
            whole = self._builder.allocate(start.spec, 2)
            if not _is_undefined(start):
                self._builder.in_storage(start, replace(whole, half=ZERO))
            return Carry(start, location, whole, is_double=True)
        sharers = [at for at, other in enumerate(operands) if at != place and start.sources & other.sources]
        is_shared = sum(operands[at].spec.size for at in sharers) >= start.spec.size
        for at in sharers if isinstance(start, Stored) and not is_shared else ():
            operands[at] = self._for_body(self._builder.saved(operands[at]), body, body.inputs[at])
        return Carry(start, location, self._writable(start, Value(node, place), is_shared))

    def _run_body(self, node: Node, carries: Sequence[Carry], operands: Sequence[Array]) -> list[Array]:
        """Lowers the body. Carries that are in memory get their new contents."""
        builder, body = self._builder, node.attrs["body"]
        owned = [x.storage for x in operands[: len(carries)] if isinstance(x, Stored)]
        targets = [carry.target(x) for carry, x in zip(carries, operands, strict=False)]
        used = _used_nodes(body)
        destinations: dict[Value, Storage] = {}
        for output, parameter, target in zip(body.outputs, body.inputs, targets, strict=False):
            if target and (target not in owned or parameter not in used):
                chain = [value for value in alias_chain(output) if value.node.inputs]
                stencils = [value for value in chain if target not in owned and stencil_corner(value.node)]
                destinations |= dict.fromkeys(stencils[:1] or chain[-1:], target)
        owned = [storage for storage in owned if storage not in destinations.values()]
        results = _Lowering(builder, body, self._constants, owned, destinations).run(operands)
        builder.location = node.location

        def is_in_place(result: Array, target: Storage | None) -> bool:
            return isinstance(result, Stored) and result.storage is target

        # The carries change all at once, so whatever is read from one that will be overwritten is saved first.
        pending = {target for result, target in zip(results, targets, strict=True) if not is_in_place(result, target)}
        for place, (result, target) in enumerate(zip(results, targets, strict=True)):
            if target is None:
                results[place] = builder.in_registers(result)
            elif target in pending and result.sources & pending:
                results[place] = builder.saved(result)
        for result, target in zip(results, targets, strict=True):
            if target and target in pending:
                builder.in_storage(result, target)
        return results

    def _iteration(
        self, node: Node, carries: Sequence[Carry], invariants: Sequence[Array], counted: Mapping[int, Array]
    ) -> None:
        now = [counted.get(place) or carry.current(self._builder) for place, carry in enumerate(carries)]
        for place, result in enumerate(self._run_body(node, carries, [*now, *invariants])):
            if place not in counted:
                self._builder.block += carries[place].advance(now[place], result)

    def _branch(
        self, node: Node, condition: Expr, carries: Sequence[Carry], invariants: Sequence[Array]
    ) -> list[Array]:
        builder = self._builder
        before = [Stored(carry.start.spec, carry.storage) if carry.storage else carry.start for carry in carries]
        with builder.scope() as block:
            results = self._run_body(node, carries, [*before, *invariants])
        changed = [(old, new) for old, new in zip(before[1:], results[1:], strict=True) if isinstance(old, Registers)]
        items = [item for _, new in changed if isinstance(new, Registers) for item in new.items]
        if not block and builder.new_cost(items) <= _SPECULATED:
            return [
                results[0],
                *(self._selected(condition, *pair) for pair in zip(results[1:], before[1:], strict=True)),
            ]
        for carry, old, new in zip(carries[1:], before[1:], results[1:], strict=True):
            carry.declare(builder)
            block += carry.advance(old, new)
        builder.block += block if known(condition) else [If(condition, block)]
        return [results[0], *(carry.current(builder) for carry in carries[1:])]

    def _selected(self, condition: Expr, new: Array, old: Array) -> Array:
        if not isinstance(new, Registers) or not isinstance(old, Registers):
            return old
        pairs = zip(new.items, old.items, strict=True)
        items = [a if a is b or b.op == "undefined" else select(condition, a, b) for a, b in pairs]
        return Registers(new.spec, list(map(self._builder.shared, items)))

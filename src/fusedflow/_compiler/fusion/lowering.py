"""Lowers a graph to units, which are loop nests, NumPy steps and loops, in an order in which they can run."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace

from fusedflow._base.spans import span
from fusedflow._compiler.fusion.affine import Affine, restride
from fusedflow._compiler.fusion.elements import ElementBuilder, Elements
from fusedflow._compiler.fusion.liveness import Liveness
from fusedflow._compiler.fusion.margins import as_padded_concat, margins_round
from fusedflow._compiler.fusion.nests import (
    SHORT,
    Buffer,
    BufferAccess,
    LoopStep,
    Nest,
    NumpyStep,
    Sink,
    read_expr,
    store_if_no_reduced_axes,
)
from fusedflow._ir.graph import DataflowGraph, Node, Value
from fusedflow._ir.op import Concatenation, Loop, Overwrite, Reduction, RunningTotal
from fusedflow._ir.properties import alias_chain, is_fused, is_view, reused_nodes
from fusedflow._ir.scalar.expr import INT64, Expr, is_fusible_product, walk
from fusedflow._ir.spec import Array, Shape, dense_strides, is_dense
from fusedflow._ir.structural import BARRIER, BROADCAST, CONSTANT, COPY, PARAMETER, ROW_MAJOR, UNSET, uniform_constant

Unit = Nest | NumpyStep | LoopStep
#: Says why a loop whose operands have these strides cannot be a kernel, or "" if it can.
WhyNotAKernel = Callable[[Node, Sequence[Shape]], str]

# With fewer new elements than this, a second pass over them costs less than the loops over an array's margins do.
_LEAST_BULK = 1 << 14
# The most that the middle of a roll or a padding may cost for its users to compute it: if they are several, and if one.
_MOST_RECOMPUTED, _MOST_INLINED = 6, 40
# The rows of a product with no more columns than this would not fill a vector.
_FEW_COLUMNS = 16


@dataclass(frozen=True)
class LoweredGraph:
    inputs: Sequence[Buffer]
    constants: Mapping[Buffer, Array]
    #: The units, in an order in which they can run.
    units: Sequence[Unit]
    outputs: Sequence[Buffer]
    #: The units that overwrite a buffer's earlier contents.
    overwriting: Container[Unit]
    #: The units that each unit must wait for because of control inputs.
    awaited: Mapping[Unit, frozenset[Unit]]
    #: The units that the graph's effects need, in order. They run whether or not an output needs them.
    effects: list[Unit]


def lower(
    graph: DataflowGraph,
    inputs: Sequence[Buffer],
    materialized: Container[Node],
    in_place: Mapping[int, int],
    rebinds: bool,
    why_not_a_kernel: WhyNotAKernel,
) -> LoweredGraph:
    """Lowers each node in order, and then puts each output where the caller wants it.

    `in_place` maps the position of each input that may be overwritten to that of the output which must end up in it.
    If `rebinds` is true, such an output may instead be left in another array with the same strides.
    """
    builder = _UnitBuilder(graph, inputs, in_place, rebinds, why_not_a_kernel)
    units_of: dict[Node, list[Unit]] = {}
    for node in graph.nodes:
        first = len(builder.units)
        builder.add_node(node, node in materialized)
        if len(builder.units) > first:
            units_of[node] = builder.units[first:]
    awaited, needed = _control_dependencies(graph, units_of)
    effects = [unit for unit in builder.units if unit in needed]
    targets = {output: inputs[place] for place, output in in_place.items()}
    barriers = frozenset(unit for node, units in units_of.items() if node.op is BARRIER for unit in units)
    outputs = []
    for place, value in enumerate(graph.outputs):
        first = len(builder.units)
        outputs.append(builder.add_output(value, targets.get(place)))
        if barriers and place in targets:  # A copy into an input belongs to no node, so nothing else makes it wait.
            awaited |= dict.fromkeys(builder.units[first:], barriers)
    return LoweredGraph(inputs, builder.constants, builder.units, outputs, builder.overwriting, awaited, effects)


def _control_dependencies(
    graph: DataflowGraph, units_of: Mapping[Node, list[Unit]]
) -> tuple[dict[Unit, frozenset[Unit]], frozenset[Unit]]:
    """Returns the units that each unit must wait for, and the units that the graph's effects need."""
    awaited: dict[Unit, frozenset[Unit]] = {}
    if not graph.effects and not any(node.control for node in graph.nodes):
        return awaited, frozenset()
    done_after: dict[Node, frozenset[Unit]] = {}
    waits_for: dict[Node, frozenset[Unit]] = {}
    for node in graph.nodes:
        waits = frozenset[Unit]().union(
            *(waits_for[value.node] for value in node.inputs), *(done_after[other] for other in node.control)
        )
        if node in units_of:
            awaited.update(dict.fromkeys(units_of[node], waits))
            done_after[node], waits_for[node] = frozenset(units_of[node]), frozenset()
        else:  # The node is inlined into its users, which inherit what it waits for.
            viewed = done_after[node.inputs[0].node] if is_view(node) else ()
            done_after[node], waits_for[node] = waits.union(viewed), waits
    return awaited, frozenset[Unit]().union(*(done_after[node] for node in graph.effects))


def _before_barrier(graph: DataflowGraph) -> set[Node]:
    """The nodes that may run before a check fails. Passes may have made them updates of an input, which must wait."""
    later = {node for node in graph.nodes if node.op is BARRIER}
    for node in graph.nodes if later else ():
        if not later.isdisjoint(node.dependencies()):
            later.add(node)
    return {node for node in graph.nodes if later and node.inputs and node not in later}


class _UnitBuilder:
    def __init__(
        self,
        graph: DataflowGraph,
        inputs: Sequence[Buffer],
        in_place: Mapping[int, int],
        rebinds: bool,
        why_not_a_kernel: WhyNotAKernel,
    ) -> None:
        self.units: list[Unit] = []
        self.overwriting: set[Unit] = set()
        self.constants: dict[Buffer, Array] = {}
        self._graph, self._rebinds, self._why_not_a_kernel = graph, rebinds, why_not_a_kernel
        self._stored = {Value(node): buffer for node, buffer in zip(graph.inputs, inputs, strict=True)}
        self._viewed: dict[Value, Buffer] = {}
        self._elements = ElementBuilder(self._stored, self._store_copy)
        #: For each input, the values that may be stored in it.
        self._allowed_aliases: dict[Buffer, set[Value]] = {buffer: set() for buffer in inputs}
        early = _before_barrier(graph) if in_place else set()
        for place, output in in_place.items():
            chain = alias_chain(graph.outputs[output])
            self._allowed_aliases[inputs[place]] = {value for value in chain if value.node not in early}

    @functools.cached_property
    def _liveness(self) -> Liveness:
        return Liveness(self._graph)

    @functools.cached_property
    def _reused(self) -> set[Node]:
        return reused_nodes(self._graph)

    @functools.cached_property
    def _read_unset(self) -> set[Node]:
        """The nodes that are used other than as the start of a carry. Unset values among them need an array."""
        graph = self._graph
        uses = (
            node.inputs[len(node.specs) if isinstance(node.op.kind, Loop | Overwrite) else 0 :] for node in graph.nodes
        )
        return {value.node for values in (graph.outputs, *uses) for value in values}

    def add_node(self, node: Node, is_materialized: bool) -> None:
        kind, value = node.op.kind, Value(node)
        if node.op is CONSTANT:
            array = node.attrs["value"]
            buffer = self._stored[value] = Buffer(value, tuple(s // array.itemsize for s in array.strides))
            self.constants[buffer] = array
        elif is_view(node) or value in self._stored:
            pass
        elif node.op is UNSET:
            if node in self._read_unset:
                self._stored[value] = self._on_numpy(node)[0]
        elif isinstance(kind, Loop):
            self._loop(node)
        elif not is_fused(node):
            self._stored.update(zip(node.results, self._on_numpy(node), strict=True))
        elif isinstance(kind, Concatenation):
            padded = None if is_materialized else as_padded_concat(node, kind)
            most_cost = _MOST_RECOMPUTED if node in self._reused else _MOST_INLINED
            if not (padded and self._elements.try_inline_concat(value, padded, most_cost)):
                self._concatenate(node, kind)
        elif isinstance(kind, Overwrite):
            self._overwrite(node, kind)
        elif isinstance(kind, Reduction):
            self._stored[value] = self._nest(value, node.inputs[0], node.attrs["axes"], kind)
        elif isinstance(kind, RunningTotal):
            self._running_total(node, kind)
        elif is_materialized:
            self._stored[value] = self._nest(value, value, c_order=node.op is ROW_MAJOR)

    def _on_numpy(self, node: Node) -> tuple[Buffer, ...]:
        outputs = tuple(map(_new_buffer, node.results))
        self.units.append(NumpyStep(node, tuple(map(self._array, node.inputs)), outputs))
        return outputs

    def _array(self, value: Value) -> Buffer:
        """Returns a buffer for NumPy to use. A view of a stored value becomes a NumPy view, not a copy."""
        chain = []
        while value not in self._stored and value not in self._viewed:
            chain.append(value)
            value = value.node.inputs[0]
        buffer = self._stored.get(value) or self._viewed[value]
        for view in reversed(chain):
            self._viewed[view] = Buffer(view, (), base=buffer.base or buffer, views=(*buffer.views, view.node))
            self.units.append(NumpyStep(view.node, (buffer,), (self._viewed[view],)))
            buffer = self._viewed[view]
        return buffer

    def _copy(self, value: Value) -> Buffer:
        """Copies `value` into a new buffer, in C order."""
        if value.node.op is UNSET:
            return _new_buffer(value)
        if value.spec.size:
            return self._nest(value, value, c_order=True)
        return self._on_numpy(value.node.derive(COPY, value).node)[0]

    def _store_copy(self, value: Value) -> None:
        self._stored[value] = self._copy(value)

    def _concatenate(self, node: Node, kind: Concatenation) -> None:
        buffer = _new_buffer(Value(node))
        for piece, placement in zip(node.inputs, kind.index_maps(**node.attrs), strict=True):
            if piece.spec.size:
                extents, position, terms, nodes = self._elements.elements(node, piece)
                address = _address(position, extents, piece.spec.shape, *placement)
                self.units.append(Nest(extents, (Sink(BufferAccess(buffer, address), terms),), (*nodes, node)))
        self._stored[Value(node)] = buffer

    def _running_total(self, node: Node, kind: RunningTotal) -> None:
        """Adds a nest that copies the first slice, and one that combines each later slice with the one before it."""
        (operand,), buffer = node.inputs, _new_buffer(Value(node))
        shape = operand.spec.shape
        if len(self._elements.elements(node, operand).extents) > sum(size > 1 for size in shape):
            self._store_copy(operand)
        extents, position, terms, nodes = self._elements.elements(node, operand)
        axis = sum(size > 1 for size in shape[: node.attrs["axis"]])
        whole = Nest(extents, (Sink(BufferAccess(buffer, position), terms),), (*nodes, node))
        first, rest = (
            whole.restricted([part if at == axis else span(0, extent) for at, extent in enumerate(extents)])
            for part in (range(1), span(1, extents[axis]))
        )
        (sink,) = rest.sinks
        previous = BufferAccess(buffer, position._replace(strides=sink.target.address.strides))
        total = kind.combine(read_expr(previous), *sink.terms)
        carried = axis if extents[axis] > 2 else None
        self.units += [first, replace(rest, sinks=(sink._replace(terms=(total,)),), carried=carried)]
        self._stored[Value(node)] = buffer

    def _nest(
        self, value: Value, source: Value, axes: Shape = (), reduction: Reduction | None = None, c_order: bool = False
    ) -> Buffer:
        """Adds the nest that computes `value`, by storing `source` or by reducing it over `axes`."""
        shape = source.spec.shape
        extents, position, (term,), nodes = self._elements.elements(value.node, source)
        long = [dimension for dimension, size in enumerate(shape) if size > 1]
        if reduction and len(extents) > len(long) and (scattered := self._scattered_factors(source)):
            for factor in scattered:
                self._store_copy(factor)
            return self._nest(value, source, axes, reduction, c_order)
        loops, order = list(range(len(extents))), list(range(len(shape)))
        # The loop order and the result's layout follow the operands' memory order. A plain copy is in C order.
        if len(extents) == len(long) > 1 and not c_order and (reduction or any(n.op is not COPY for n in nodes)):
            addresses = [access.address for access in _reads([term])]
            loops = _memory_order(len(long), addresses)
            if is_fusible_product(term) and extents[-1] > _FEW_COLUMNS:
                loops = _with_batch_outermost(loops, addresses)
            order = [*(dimension for dimension in order if dimension not in long), *(long[loop] for loop in loops)]

        def strides_over(dimensions: Sequence[int]) -> Shape:
            strides = dict(zip(dimensions, dense_strides([shape[d] for d in dimensions]), strict=True))
            return tuple(strides.get(dimension, 0) for dimension in range(len(shape)))

        strides = strides_over([dimension for dimension in order if dimension not in axes])
        buffer = Buffer(value, tuple(stride for dimension, stride in enumerate(strides) if dimension not in axes))
        target = BufferAccess(buffer, _address(position, extents, shape, 0, strides))
        if reduction:
            place = Expr("position", (), INT64, _address(position, extents, shape, 0, strides_over(axes)))
            nest = Nest(
                extents,
                (store_if_no_reduced_axes(Sink(target, reduction.lift(term, place), reduction)),),
                (*nodes, value.node),
            )
        else:
            nest = Nest(extents, (Sink(target, (term,)),), nodes)
        self.units.append(_in_order(nest, loops))
        return buffer

    def _scattered_factors(self, terms: Value) -> list[Value]:
        """The operands of a matrix product that would split its loops. Each is read many times, so a copy is cheap."""
        factors = [view.node.inputs[0] for view in terms.node.inputs if view.node.op is BROADCAST]
        return [x for x in factors if SHORT * x.spec.size <= terms.spec.size and self._is_scattered(x)]

    def _is_scattered(self, value: Value) -> bool:
        """Whether it takes more loops than it has axes, even once those that run on are joined again."""
        extents, position, terms, _ = self._elements.elements(value.node, value)
        nest = Nest(extents, (Sink(BufferAccess(_new_buffer(value), position), terms),))
        ends = set(itertools.accumulate(value.spec.shape, operator.mul))
        return any(math.prod(extents[: at + 1]) not in ends and not nest.can_coalesce(at) for at in range(len(extents)))

    # Writing in place

    def _reuse_buffer(self, old: Value, new: Value) -> Buffer | None:
        """Returns the buffer of `old` if `new` may overwrite it, after saving the values that still need it."""
        buffer = self._stored.get(old)
        if buffer is None or buffer in self.constants or new not in self._allowed_aliases.get(buffer, [new]):
            return None
        needed = self._liveness.needed_after(old, new.node, self._stored)
        # Saving that much costs as much as a copy. It still pays for an input, where the result must end up anyway.
        if buffer not in self._allowed_aliases and sum(value.spec.size for value in needed) >= old.spec.size:
            return None
        for value in needed:
            self._store_copy(value)
        return buffer

    def _written_view(self, node: Node, buffer: Buffer) -> Value:
        """Returns the view of `buffer` that `node` writes to."""
        view = node.derive(PARAMETER, spec=node.specs[0])
        self._stored[view] = buffer
        for op, attrs in node.attrs["path"]:
            view = node.derive(op, view, **dict(attrs))
        return view

    def _can_write_in_place(self, node: Node, buffer: Buffer | None) -> bool:
        return buffer is not None and self._elements.placement(self._written_view(node, buffer)) is not None

    def _is_stencil(self, node: Node) -> bool:
        """Whether an update reads other elements of its array, so that a new array would save a temporary one."""
        old, new = node.inputs
        buffer = self._stored[old]
        is_final = buffer in self._allowed_aliases and Value(node) in self._graph.outputs and not self._rebinds
        if is_final or not is_dense(old.spec.shape, buffer.strides):
            return False
        return _has_loop_carried_dependence(
            self._elements.elements(node, new, self._written_view(node, buffer)), buffer
        )

    def _assemble(self, node: Node) -> bool:
        """Builds the result of an update from the new elements and the margins round them. Returns whether it could."""
        (old, new), buffer = node.inputs, _new_buffer(Value(node))
        slot = self._written_view(node, buffer)
        place = self._elements.placement(slot)
        if not place or (margins := margins_round(old.spec.shape, slot.spec.shape, place.address)) is None:
            return False
        nests = []
        if margins and old.node.op is not UNSET:
            extents, position, terms, nodes = self._elements.elements(node, old)
            if len(extents) != len(margins[0]):
                return False
            nests = list(map(Nest(extents, (Sink(BufferAccess(buffer, position), terms),), nodes).restricted, margins))
        extents, _, (term, target), nodes = self._elements.elements(node, new, slot)
        middle = Nest(extents, (Sink(target.payload, (term,)),), (*nodes, node))
        self.units += [_in_order(middle, _memory_order(len(extents), [a.address for a in middle.accesses])), *nests]
        self._stored[Value(node)] = buffer
        return True

    def _overwrite(self, node: Node, kind: Overwrite) -> None:
        old, new, *indices = node.inputs
        is_bulk = not indices and not kind.combine and max(_LEAST_BULK, old.spec.size // 2) < new.spec.size
        in_place = self._can_write_in_place(node, self._stored.get(old)) and not (is_bulk and self._is_stencil(node))
        buffer = self._reuse_buffer(old, Value(node)) if in_place else None
        is_replaced = not indices and not kind.combine and new.spec.size == old.spec.size
        if not buffer and is_bulk and self._assemble(node):
            return
        buffer = buffer or (_new_buffer(Value(node)) if is_replaced else self._copy(old))
        slot = self._written_view(node, buffer)
        held = node.derive(kind.read, slot, *indices) if indices else slot
        found = self._elements.elements(node, new, held)
        if _has_loop_carried_dependence(found, buffer):
            for operand in dict.fromkeys([new, *indices]):
                if any(access.buffer is buffer for access in _reads(self._elements.elements(node, operand).terms)):
                    self._store_copy(operand)
            found = self._elements.elements(node, new, held)
        term, target = found.terms
        term = kind.combine(target, term) if kind.combine else term
        sink = Sink(target.args[0].payload, (term, target.args[1])) if indices else Sink(target.payload, (term,))
        self._write(Nest(found.extents, (sink,), (*(other for other in found.nodes if other is not held.node), node)))
        self._stored[Value(node)] = buffer

    def _write(self, nest: Nest) -> None:
        if not nest.is_ordered:
            nest = _in_order(nest, _memory_order(len(nest.extents), [access.address for access in nest.accesses]))
        nest.sinks[0].target.buffer.is_mutable = True
        self.units.append(nest)
        self.overwriting.add(nest)

    def _loop(self, node: Node) -> None:
        for value in node.inputs[len(node.specs) :]:
            if value not in self._stored:
                self._store_copy(value)
        invariants = tuple(self._stored[value] for value in node.inputs[len(node.specs) :])
        carries: list[Buffer] = []
        strides = [(self._stored.get(value) or _new_buffer(value)).strides for value in node.inputs]
        reason = self._why_not_a_kernel(node, strides)
        for old, new in zip(node.inputs, node.results, strict=False):
            held = self._stored.get(old)
            # A kernel has a constant first value in its code.
            if old.node.op is UNSET or (not reason and not old.spec.shape and uniform_constant(old) is not None):
                carries.append(Buffer(new, dense_strides(new.spec.shape), is_mutable=True))
                continue
            is_free = held and held not in (*invariants, *carries) and is_dense(old.spec.shape, held.strides)
            carries.append((self._reuse_buffer(old, new) if is_free else None) or self._copy(old))
            carries[-1].is_mutable = True
        self.units.append(LoopStep(node, invariants, tuple(carries), reason))
        self.overwriting.add(self.units[-1])
        self._stored.update(zip(node.results, carries, strict=True))

    def add_output(self, value: Value, target_buffer: Buffer | None) -> Buffer:
        buffer = self._stored.get(value)
        is_acceptable = (
            target_buffer is None
            or buffer is target_buffer
            or (self._rebinds and buffer and buffer.strides == target_buffer.strides)
        )
        if target_buffer is None or is_acceptable or not value.spec.size:
            return self._array(value)
        whole = value.node.derive(PARAMETER, spec=value.spec)
        self._stored[whole] = target_buffer
        extents, _, (term, target), _ = self._elements.elements(value.node, value, whole)
        self._write(Nest(extents, (Sink(target.payload, (term,)),)))
        return target_buffer


def _address(position: Affine, extents: Shape, shape: Shape, offset: int, strides: Shape) -> Affine:
    """Calls `restride` for loops that were made by splitting the axes of `shape`, and so cannot straddle them."""
    address = restride(position, extents, shape, offset, strides)
    assert isinstance(address, Affine)
    return address


def _new_buffer(value: Value) -> Buffer:
    return Buffer(value, dense_strides(value.spec.shape))


def _reads(terms: Sequence[Expr]) -> list[BufferAccess]:
    return [expr.payload for expr in walk(terms) if expr.op == "read"]


def _has_loop_carried_dependence(found: Elements, buffer: Buffer) -> bool:
    """Whether one iteration of an update could read what another has written."""
    term, target = found.terms
    harmless = None if target.args else target.payload
    reads = _reads([term, *target.args[1:]])
    return bool(found.extents) and any(access.buffer is buffer and access != harmless for access in reads)


def _in_order(nest: Nest, loops: list[int]) -> Nest:
    return nest if loops == sorted(loops) else nest.reordered(loops, tuple(nest.extents[axis] for axis in loops))


def _with_batch_outermost(loops: list[int], factors: Sequence[Affine]) -> list[int]:
    """Keeps each matrix of a stack together, even if the factors interleave theirs, as attention heads do."""
    steps = {axis: [abs(factor.strides[axis]) for factor in factors] for axis in loops}
    return sorted(loops, key=lambda axis: min(steps[axis], default=0) <= 1)


def _memory_order(count: int, addresses: Sequence[Affine]) -> list[int]:
    """Orders the loops from outermost to innermost, by a majority vote of the addresses' strides."""
    order: list[int] = []
    for axis in range(count):
        place = len(order)
        for other_place, other in reversed(list(enumerate(order))):
            pairs = [(abs(address.strides[axis]), abs(address.strides[other])) for address in addresses]
            votes = sum((mine > theirs) - (mine < theirs) for mine, theirs in pairs if mine and theirs)
            if votes < 0:
                break
            if votes > 0:
                place = other_place
        order.insert(place, axis)
    return order

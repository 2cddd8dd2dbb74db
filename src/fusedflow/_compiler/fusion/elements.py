"""Builds the scalar expression for one element of a value. Stored values are read, and all others are inlined."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fusedflow._base.sizes import computed as computed_from
from fusedflow._base.walks import postorder
from fusedflow._compiler.fusion.affine import Affine, Straddle, restride
from fusedflow._compiler.fusion.margins import PaddedConcat, Segment, box_corner
from fusedflow._compiler.fusion.nests import SHORT, Buffer, BufferAccess, Constant, read_expr
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.op import Elementwise, Gather, View
from fusedflow._ir.properties import is_total, node_cost
from fusedflow._ir.scalar.arithmetic import at_least, at_most
from fusedflow._ir.scalar.expr import INT64, Expr, literal, select
from fusedflow._ir.spec import Shape, dense_strides
from fusedflow._ir.structural import IOTA, uniform_constant, view_base

# The cost of the code for a concatenation's margins, in the units of `node_cost`.
_MARGINS = 8

#: A value at a position in C order, or an expression that needs no more work.
_Item = tuple[Value, Affine] | Expr


class Elements(NamedTuple):
    """A loop nest over some values of one shape, with the expression for the current element of each."""

    extents: Shape
    #: The C-order position of the current element.
    position: Affine
    terms: tuple[Expr, ...]
    #: The nodes that were inlined.
    nodes: tuple[Node, ...]


class _NotAffineError(Exception):
    """Abandons a half-built expression, from any depth of the walk, because `value` has no affine address."""

    def __init__(self, value: Value, split: tuple[int, int] | None = None) -> None:
        self.value, self.split = value, split


def _affine(value: Value, address: Affine | Straddle) -> Affine:
    if isinstance(address, Straddle):
        raise _NotAffineError(value, address.split)
    return address


def _follow(value: Value, position: Affine, extents: Shape, offset: int, strides: Shape) -> Affine:
    return _affine(value, restride(position, extents, value.spec.shape, offset, strides))


def _reach(shape: Shape, strides: Shape, axes: Iterable[int]) -> tuple[int, int]:
    """The least and the greatest distance that computed indices on these axes can add to an address."""
    travel = [(shape[axis] - 1) * strides[axis] for axis in axes]
    return sum(d for d in travel if d < 0), sum(d for d in travel if d > 0)


class ElementBuilder:
    def __init__(self, stored: Mapping[Value, Buffer], store: Callable[[Value], None]) -> None:
        """`store(value)` adds a copy in C order to `stored`."""
        self._stored, self._store = stored, store
        self._inlined_concats: dict[Value, PaddedConcat] = {}
        self._middle_costs: dict[Value, float] = {}
        self._scalars: dict[tuple[Node, object], Expr] = {}

    def elements(self, user: Node, *sources: Value) -> Elements:
        """Builds one element of each of `sources`, after copying any value that has no affine address."""
        # This is a stack in which each entry needs a copy of the next, so that making the copies does not recurse.
        blocked = [sources]
        while True:
            found = self._build_with_splits(user, blocked[-1])
            if isinstance(found, Value):
                blocked.append((found,))
            elif len(blocked) == 1:
                return found
            else:
                self._store(*blocked.pop())

    def try_inline_concat(self, value: Value, padded: PaddedConcat, most_cost: int) -> bool:
        """Arranges for users to read a concatenation's segments directly, if it can. Returns whether it did.

        They also compute its middle, if that costs at most `most_cost` for each element.
        """
        middle, numbers = padded.middle.value, list[Value]()
        cost = 0 if self._middle_costs.get(middle) == 0 else self._cost_in_place(middle, most_cost, numbers)
        if cost > most_cost:
            return False
        for part in (*numbers, *(segment.value for segment in padded.segments if segment is not padded.middle)):
            if not self._is_addressable(part):
                self._store(part)
        self._inlined_concats[value], self._middle_costs[value] = padded, cost
        return True

    def _cost_in_place(self, value: Value, limit: float, numbers: list[Value]) -> float:
        """What `_element_at` spends on a value, counted no further than `limit`. It notes the `numbers` to store."""
        node = value.node
        if value not in self._stored and value in self._middle_costs:
            return 2 * self._middle_costs[value] + _MARGINS
        if self._is_addressable(value):
            return 0
        if view_base(value).spec.size == 1:
            numbers.append(view_base(value))
            return 0
        is_elementwise = isinstance(node.op.kind, Elementwise) and bool(node.inputs) and is_total(node)
        if not is_elementwise and box_corner(node) is None:
            return math.inf
        cost: float = 1 + node_cost(node) if is_elementwise else 0.25
        for source in node.inputs:
            cost += self._cost_in_place(source, limit - cost, numbers) if cost <= limit else 0
        return cost

    def _is_addressable(self, segment: Value) -> bool:
        return (
            segment in self._inlined_concats
            or uniform_constant(segment) is not None
            or self.placement(segment) is not None
        )

    def placement(self, view: Value) -> BufferAccess | None:
        """Returns the buffer, offset and strides of a view, or None unless it is an affine view of a stored value."""
        shape = view.spec.shape
        start = Affine(
            0, tuple(step if size > 1 else 0 for step, size in zip(dense_strides(shape), shape, strict=True))
        )
        value, position = self._through_views(view, start, shape)
        if isinstance(position, Straddle) or (buffer := self._stored.get(value)) is None:
            return None
        address = restride(position, shape, value.spec.shape, 0, buffer.strides)
        return None if isinstance(address, Straddle) else BufferAccess(buffer, address, is_indirect=True)

    def _required_placement(self, view: Value) -> BufferAccess:
        if (access := self.placement(view)) is None:
            raise _NotAffineError(view)
        return access

    def _build_with_splits(self, user: Node, sources: Sequence[Value]) -> Elements | Value:
        """Splits loops until every address is affine. If that fails, returns the value that must be copied first."""
        extents = tuple(size for size in sources[0].spec.shape if size > 1)
        while True:
            try:
                return self._build(user, sources, extents)
            except _NotAffineError as obstacle:
                if obstacle.split is None:
                    return obstacle.value
                axis, run = obstacle.split
                extents = (*extents[:axis], extents[axis] // run, run, *extents[axis + 1 :])

    def _through_views(self, value: Value, position: Affine, extents: Shape) -> tuple[Value, Affine | Straddle]:
        """Follows a position through views that are not stored. It stops at a view that the loops straddle."""
        while value not in self._stored and isinstance(kind := value.node.op.kind, View):
            viewed = value.node.inputs[0]
            index_map = kind.index_map(viewed.spec.shape, **value.node.attrs)
            if isinstance(moved := restride(position, extents, value.spec.shape, *index_map), Straddle):
                return value, moved
            value, position = viewed, moved
        return value, position

    def _scalar(self, user: Node, role: object, value: np.ndarray) -> Expr:
        # Each use gets its own parameter. If equal values shared one, the kernel's code would depend on the values.
        return self._scalars.setdefault((user, role), Expr("constant", (), value.dtype, Constant(value)))

    def _build(self, user: Node, sources: Sequence[Value], extents: Shape) -> Elements:
        operands: dict[_Item, list[_Item]] = {}

        def operand(user: Node, value: Value, position: Affine) -> _Item:
            if (constant := uniform_constant(value)) is not None:
                return self._scalar(user, value, constant)
            source, address = self._through_views(value, position, extents)
            return source, _affine(source, address)

        def children(item: _Item) -> list[_Item]:
            if isinstance(item, Expr) or item[0] in self._stored:
                return []
            (value, position), inputs = item, () if item[0] in self._inlined_concats else item[0].node.inputs
            if isinstance(value.node.op.kind, Gather):
                inputs, shape = inputs[1:], inputs[1].spec.shape
                trailing = (0,) * (len(value.spec.shape) - len(shape))
                position = _follow(value, position, extents, 0, dense_strides(shape) + trailing)
            operands[item] = [operand(value.node, source, position) for source in inputs]
            return operands[item]

        start = Affine(0, dense_strides(extents))
        roots = [operand(user, source, start) for source in sources]
        exprs: dict[_Item, Expr] = {}
        nodes: dict[Node, None] = {}
        for item in postorder(roots, children):
            if isinstance(item, Expr):
                exprs[item] = item
            elif buffer := self._stored.get(item[0]):
                exprs[item] = read_expr(BufferAccess(buffer, _follow(*item, extents, 0, buffer.strides)))
            else:
                nodes[item[0].node] = None
                exprs[item] = self._computed(*item, extents, [exprs[child] for child in operands[item]])
        return Elements(extents, start, tuple(exprs[root] for root in roots), tuple(nodes))

    def _computed(self, value: Value, position: Affine, extents: Shape, operands: list[Expr]) -> Expr:
        node, kind = value.node, value.node.op.kind
        if node.op is IOTA:
            return Expr("position", (), INT64, position)
        if value in self._inlined_concats:
            units = np.eye(len(value.spec.shape), dtype=int).tolist()
            return self._element_at(
                node, value, [_follow(value, position, extents, 0, tuple(unit)) for unit in units], {}
            )
        if isinstance(kind, Gather):
            return self._gathered(value, position, extents, operands)
        assert isinstance(kind, Elementwise)
        expr = kind.body(*operands, **node.attrs)
        assert expr.dtype == node.specs[0].dtype, f"the body of {node} gives {expr.dtype}"
        if expr.op == "require" and expr not in operands:
            failure = expr.payload.at(node.location)
            return Expr(expr.op, expr.args, expr.dtype, failure)
        return expr

    def _gathered(self, value: Value, position: Affine, extents: Shape, indices: list[Expr]) -> Expr:
        table, first_index, *_ = value.node.inputs
        access = self._required_placement(table)
        offset, strides = access.address
        along = (0,) * len(first_index.spec.shape) + strides[len(indices) :]
        distance = literal(0, INT64)
        for index, stride in zip(indices, strides, strict=False):
            distance += self._times(value.node, index, stride)
        reach = _reach(table.spec.shape, strides, range(len(indices)))
        base = read_expr(access._replace(address=_follow(value, position, extents, offset, along), reach=reach))
        return Expr("gather", (base, distance), base.dtype)

    def _times(self, user: Node, index: Expr, stride: int) -> Expr:
        step = stride if abs(stride) <= SHORT else self._scalar(user, stride, computed_from(np.array, stride, INT64))
        return index if stride == 1 else index * step

    def _element_at(self, user: Node, value: Value, indices: list[Affine], computed: dict[int, Expr]) -> Expr:
        """Builds the element of a segment at `indices`. `computed` overrides the index on some axes."""
        if (constant := uniform_constant(value)) is not None:
            return self._scalar(user, value, constant)
        if not self._is_addressable(value):
            node, corner = value.node, box_corner(value.node)
            if corner is None:
                operands = [self._element_at(node, source, indices, computed) for source in node.inputs]
                return self._computed(value, indices[0], (), operands)
            moved = [Affine(index.offset + start, index.strides) for index, start in zip(indices, corner, strict=True)]
            starts = {axis: self._scalar(node, axis, computed_from(np.array, corner[axis], INT64)) for axis in computed}
            return self._element_at(
                user, node.inputs[0], moved, {axis: computed[axis] + starts[axis] for axis in starts}
            )
        if value in self._stored or value not in self._inlined_concats:
            return self._stored_at(user, value, indices, computed)
        axis, middle, segments = self._inlined_concats[value]

        def number(segment: Segment, field: str) -> Expr:
            return self._scalar(value.node, (segment, field), computed_from(np.array, getattr(segment, field), INT64))

        anywhere, along = None, computed.get(axis, Expr("position", (), INT64, indices[axis]))
        for segment in segments:
            start = number(segment, "start")
            nearest = at_least(at_most(along - start, number(segment, "length") - 1), 0)
            element = self._element_at(value.node, segment.value, indices, computed | {axis: nearest})
            anywhere = element if anywhere is None else select(along < start, anywhere, element)
        assert anywhere is not None
        if axis in computed:
            return anywhere
        inner = Affine(indices[axis].offset - middle.start, indices[axis].strides)
        inside = self._element_at(value.node, middle.value, [*indices[:axis], inner, *indices[axis + 1 :]], computed)
        bounds = Expr("position", (), INT64, inner), number(middle, "length")
        return Expr("within", (*bounds, inside, anywhere), inside.dtype)

    def _stored_at(self, user: Node, value: Value, indices: list[Affine], computed: dict[int, Expr]) -> Expr:
        access = self._required_placement(value)
        offset, strides = access.address
        terms = [
            (index, stride)
            for axis, (index, stride) in enumerate(zip(indices, strides, strict=True))
            if axis not in computed
        ]
        steps = (sum(index.strides[loop] * by for index, by in terms) for loop in range(len(indices[0].strides)))
        address = Affine(offset + sum(index.offset * by for index, by in terms), tuple(steps))
        element = read_expr(access._replace(address=address, reach=_reach(value.spec.shape, strides, computed)))
        distances = [self._times(user, index, strides[axis]) for axis, index in computed.items()]
        return Expr("gather", (element, sum(distances[1:], distances[0])), element.dtype) if distances else element

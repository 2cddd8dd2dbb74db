"""A value's element as a scalar expression over stored values. What is not stored is computed on the spot."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fusedflow._base.locations import located
from fusedflow._base.walks import postorder
from fusedflow._compiler.fusion.affine import Affine, StraddleError, restride
from fusedflow._compiler.fusion.margins import Margined, Piece
from fusedflow._compiler.fusion.nests import SHORT, Access, Buffer, Constant, read
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.op import Elementwise, Gather, View
from fusedflow._ir.scalar.arithmetic import at_least, at_most
from fusedflow._ir.scalar.expr import INT64, Expr, literal, select
from fusedflow._ir.spec import Shape, dense_strides
from fusedflow._ir.structural import IOTA, uniform_constant

#: A value at a position in C order, or an expression that needs no more work.
_Item = tuple[Value, Affine] | Expr


class Elements(NamedTuple):
    """Loops over some values of one shape, the position in them that they stand at, and their elements there."""

    extents: Shape
    position: Affine
    terms: tuple[Expr, ...]
    #: The nodes that are computed.
    nodes: tuple[Node, ...]


class NeedsCopyError(Exception):
    """The loops can follow this value only once it is stored in C order."""

    def __init__(self, value: Value) -> None:
        self.value = value


def _follow(value: Value, position: Affine, extents: Shape, offset: int, strides: Shape) -> Affine:
    try:
        return restride(position, extents, value.spec.shape, offset, strides)
    except StraddleError as straddle:
        if straddle.split is None:
            raise NeedsCopyError(value) from None
        raise


class Reader:
    def __init__(self, stored: Mapping[Value, Buffer], store: Callable[[Value], None]) -> None:
        """`store(value)` adds a copy in C order to `stored`."""
        self._stored, self._store = stored, store
        self._margined: dict[Value, Margined] = {}
        self._scalars: dict[tuple[Node, object], Expr] = {}

    def elements(self, user: Node, *sources: Value) -> Elements:
        # Each entry here waits for a copy of the next. They are made last first, so none needs another in turn.
        blocked = [sources]
        while True:
            try:
                found = self._splitting(user, blocked[-1])
            except NeedsCopyError as need:
                blocked.append((need.value,))
                continue
            if len(blocked) == 1:
                return found
            self._store(*blocked.pop())

    def takes_in_pieces(self, value: Value, margined: Margined) -> bool:
        """Whether it can read a concatenation that is not stored. If so, it will."""
        if not self._is_placed(margined.middle.value):
            return False
        for piece in margined.pieces:
            if not self._is_placed(piece.value):
                self._store(piece.value)
        self._margined[value] = margined
        return True

    def _is_placed(self, piece: Value) -> bool:
        try:
            return piece in self._margined or uniform_constant(piece) is not None or bool(self.placement(piece))
        except NeedsCopyError:
            return False

    def placement(self, view: Value) -> Access:
        """Where a view of a stored value lies, with a stride for each of its axes."""
        shape = view.spec.shape
        start = Affine(0, tuple(stride * (size > 1) for stride, size in zip(dense_strides(shape), shape, strict=True)))
        try:
            value, position = self._under_views(view, start, shape)
            buffer = self._stored[value]
            return Access(buffer, _follow(value, position, shape, 0, buffer.strides), is_indirect=True)
        except (StraddleError, NeedsCopyError, KeyError):
            raise NeedsCopyError(view) from None

    def _splitting(self, user: Node, sources: Sequence[Value]) -> Elements:
        extents = tuple(size for size in sources[0].spec.shape if size > 1)
        while True:
            try:
                return self._within(user, sources, extents)
            except StraddleError as straddle:
                assert straddle.split is not None
                axis, run = straddle.split
                extents = (*extents[:axis], extents[axis] // run, run, *extents[axis + 1 :])

    def _under_views(self, value: Value, position: Affine, extents: Shape) -> tuple[Value, Affine]:
        while value not in self._stored and isinstance(kind := value.node.op.kind, View):
            viewed = value.node.inputs[0]
            position = _follow(value, position, extents, *kind.index_map(viewed.spec.shape, **value.node.attrs))
            value = viewed
        return value, position

    def _scalar(self, user: Node, role: object, value: np.ndarray) -> Expr:
        # One parameter per use: were they shared by value, the kernel would depend on which are equal.
        return self._scalars.setdefault((user, role), Expr("constant", (), value.dtype, Constant(value)))

    def _within(self, user: Node, sources: Sequence[Value], extents: Shape) -> Elements:
        operands: dict[_Item, list[_Item]] = {}

        def operand(user: Node, value: Value, position: Affine) -> _Item:
            constant = uniform_constant(value)
            return (
                self._under_views(value, position, extents) if constant is None else self._scalar(user, value, constant)
            )

        def children(item: _Item) -> list[_Item]:
            if isinstance(item, Expr) or item[0] in self._stored:
                return []
            (value, position), inputs = item, () if item[0] in self._margined else item[0].node.inputs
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
                exprs[item] = read(Access(buffer, _follow(*item, extents, 0, buffer.strides)))
            else:
                nodes[item[0].node] = None
                exprs[item] = self._computed(*item, extents, [exprs[child] for child in operands[item]])
        return Elements(extents, start, tuple(exprs[root] for root in roots), tuple(nodes))

    def _computed(self, value: Value, position: Affine, extents: Shape, operands: list[Expr]) -> Expr:
        node, kind = value.node, value.node.op.kind
        if node.op is IOTA:
            return Expr("position", (), INT64, position)
        if value in self._margined:
            units = np.eye(len(value.spec.shape), dtype=int).tolist()
            return self._at(node, value, [_follow(value, position, extents, 0, tuple(unit)) for unit in units], {})
        if isinstance(kind, Gather):
            return self._gathered(value, position, extents, operands)
        assert isinstance(kind, Elementwise)
        expr = kind.body(*operands, **node.attrs)
        assert expr.dtype == node.specs[0].dtype, f"the body of {node} gives {expr.dtype}"
        if expr.op == "require" and expr not in operands:
            failure = replace(expr.payload, message=located(expr.payload.message, node.location))
            return Expr(expr.op, expr.args, expr.dtype, failure)
        return expr

    def _gathered(self, value: Value, position: Affine, extents: Shape, indices: list[Expr]) -> Expr:
        table, first_index, *_ = value.node.inputs
        access = self.placement(table)
        offset, strides = access.address
        along = (0,) * len(first_index.spec.shape) + strides[len(indices) :]
        distance = literal(0, INT64)
        for index, stride in zip(indices, strides, strict=False):
            distance += self._times(value.node, index, stride)
        base = read(access._replace(address=_follow(value, position, extents, offset, along)))
        return Expr("gather", (base, distance), base.dtype)

    def _times(self, user: Node, index: Expr, stride: int) -> Expr:
        step = stride if abs(stride) <= SHORT else self._scalar(user, stride, np.array(stride, INT64))
        return index if stride == 1 else index * step

    def _at(self, user: Node, value: Value, indices: list[Affine], computed: dict[int, Expr]) -> Expr:
        """The element of a piece at `indices`, of which `computed` replaces some."""
        if (constant := uniform_constant(value)) is not None:
            return self._scalar(user, value, constant)
        if value in self._stored or value not in self._margined:
            return self._stored_at(user, self.placement(value), indices, computed)
        axis, middle, pieces = self._margined[value]

        def number(piece: Piece, field: str) -> Expr:
            return self._scalar(value.node, (piece, field), np.array(getattr(piece, field), INT64))

        anywhere, along = None, computed.get(axis, Expr("position", (), INT64, indices[axis]))
        for piece in pieces:
            start = number(piece, "start")
            nearest = at_least(at_most(along - start, number(piece, "length") - 1), 0)
            element = self._at(value.node, piece.value, indices, computed | {axis: nearest})
            anywhere = element if anywhere is None else select(along < start, anywhere, element)
        assert anywhere is not None
        if axis in computed:
            return anywhere
        inner = Affine(indices[axis].offset - middle.start, indices[axis].strides)
        inside = self._at(value.node, middle.value, [*indices[:axis], inner, *indices[axis + 1 :]], computed)
        bounds = Expr("position", (), INT64, inner), number(middle, "length")
        return Expr("within", (*bounds, inside, anywhere), inside.dtype)

    def _stored_at(self, user: Node, access: Access, indices: list[Affine], computed: dict[int, Expr]) -> Expr:
        offset, strides = access.address
        terms = [
            (index, stride)
            for axis, (index, stride) in enumerate(zip(indices, strides, strict=True))
            if axis not in computed
        ]
        steps = (sum(index.strides[loop] * by for index, by in terms) for loop in range(len(indices[0].strides)))
        element = read(access._replace(address=Affine(offset + sum(i.offset * by for i, by in terms), tuple(steps))))
        distances = [self._times(user, index, strides[axis]) for axis, index in computed.items()]
        return Expr("gather", (element, sum(distances[1:], distances[0])), element.dtype) if distances else element

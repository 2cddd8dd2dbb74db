"""From a graph to loop nests and NumPy steps, in an order in which they can run."""

from collections.abc import Sequence
from dataclasses import replace

from fusedflow.fusion.affine import Affine, StraddleError, restride
from fusedflow.fusion.cuts import is_fused, is_view
from fusedflow.fusion.nests import Access, Buffer, Constant, Nest, NumpyStep, Sink, read, settled
from fusedflow.ir.graph import Graph, Node, Value
from fusedflow.ir.op import Concatenation, Elementwise, Reduction, View
from fusedflow.ir.spec import Array, Shape, dense_strides
from fusedflow.ir.structural import CONSTANT, COPY, uniform_constant
from fusedflow.locations import located
from fusedflow.scalar.expr import INT64, Expr, walk
from fusedflow.walks import postorder

Unit = Nest | NumpyStep


class _NeedsCopyError(Exception):
    """The loops can follow this value only once it is stored in C order."""

    def __init__(self, value: Value) -> None:
        self.value = value


class Lowering:
    def __init__(self, graph: Graph, input_strides: Sequence[Shape], cuts: set[Node]) -> None:
        self.units: list[Unit] = []
        #: What each unit must wait for because of control inputs.
        self.awaited: dict[Unit, frozenset[Unit]] = {}
        self.constants: dict[Buffer, Array] = {}
        self.inputs = [Buffer(Value(node), strides) for node, strides in zip(graph.inputs, input_strides, strict=True)]
        self._stored = {buffer.value: buffer for buffer in self.inputs}
        self._viewed: dict[Value, Buffer] = {}
        self._scalars: dict[tuple[Node, Value], Expr] = {}

        done_after: dict[Node, frozenset[Unit]] = {}
        waits_for: dict[Node, frozenset[Unit]] = {}
        for node in graph.nodes:
            first = len(self.units)
            self._lower(node, node in cuts)
            waits = frozenset[Unit]().union(
                *(waits_for[value.node] for value in node.inputs), *(done_after[other] for other in node.control)
            )
            self.awaited.update(dict.fromkeys(self.units[first:], waits))
            if len(self.units) > first:
                done_after[node], waits_for[node] = frozenset(self.units[first:]), frozenset()
            else:  # It happens inside its users, which inherit its waits.
                viewed = done_after[node.inputs[0].node] if is_view(node) else ()
                done_after[node], waits_for[node] = waits.union(viewed), waits
        #: The units that the graph's effects ask for, in order, whether or not an output needs them.
        asked = frozenset[Unit]().union(*(done_after[node] for node in graph.effects))
        self.effects = [unit for unit in self.units if unit in asked]
        self.outputs = [self._array(value) for value in graph.outputs]

    def _lower(self, node: Node, is_cut: bool) -> None:
        kind = node.op.kind
        if node.op is CONSTANT:
            array = node.attrs["value"]
            buffer = self._stored[Value(node)] = Buffer(Value(node), tuple(s // array.itemsize for s in array.strides))
            self.constants[buffer] = array
        elif is_view(node) or Value(node) in self._stored:
            pass
        elif not is_fused(node):
            outputs = tuple(Buffer(value, dense_strides(value.spec.shape)) for value in node.results)
            self.units.append(NumpyStep(node, tuple(map(self._array, node.inputs)), outputs))
            self._stored.update(zip(node.results, outputs, strict=True))
        elif isinstance(kind, Concatenation):
            self._concatenate(node, kind)
        elif isinstance(kind, Reduction):
            self._store(Value(node), node.inputs[0], node.attrs["axes"], kind)
        elif is_cut:
            self._store(Value(node), Value(node))

    def _array(self, value: Value) -> Buffer:
        """`value` for NumPy's use: a view of a stored value costs nothing."""
        chain = []
        while value not in self._stored and value not in self._viewed:
            chain.append(value)
            value = value.node.inputs[0]
        buffer = self._stored.get(value) or self._viewed[value]
        for view in reversed(chain):
            self._viewed[view] = Buffer(view, ())
            self.units.append(NumpyStep(view.node, (buffer,), (self._viewed[view],)))
            buffer = self._viewed[view]
        return buffer

    def _concatenate(self, node: Node, kind: Concatenation) -> None:
        buffer = Buffer(Value(node), dense_strides(node.specs[0].shape))
        for piece, placement in zip(node.inputs, kind.index_maps(**node.attrs), strict=True):
            if piece.spec.size:
                extents, position, term, nodes = self._elements(piece, node)
                address = restride(position, extents, piece.spec.shape, *placement)
                self.units.append(Nest(extents, (Sink(Access(buffer, address), (term,)),), (*nodes, node)))
        self._stored[Value(node)] = buffer

    def _store(
        self, value: Value, source: Value, axes: Shape = (), reduction: Reduction | None = None, c_order: bool = False
    ) -> None:
        """Adds the nest that stores `source`, or folds it over `axes`, as `value`."""
        shape = source.spec.shape
        extents, position, term, nodes = self._elements(source, value.node)
        long = [dimension for dimension, size in enumerate(shape) if size > 1]
        loops, order = list(range(len(extents))), list(range(len(shape)))
        # Loops follow the operands through memory, and the result is laid out to match. A plain copy is in C order.
        if len(extents) == len(long) > 1 and not c_order and (reduction or any(n.op is not COPY for n in nodes)):
            reads = [expr.payload.address for expr in walk([term]) if expr.op == "read"]
            loops = _memory_order(len(long), reads)
            order = [*(dimension for dimension in order if dimension not in long), *(long[loop] for loop in loops)]

        def strides_over(dimensions: Sequence[int]) -> Shape:
            strides = dict(zip(dimensions, dense_strides([shape[d] for d in dimensions]), strict=True))
            return tuple(strides.get(dimension, 0) for dimension in range(len(shape)))

        strides = strides_over([dimension for dimension in order if dimension not in axes])
        buffer = Buffer(value, tuple(stride for dimension, stride in enumerate(strides) if dimension not in axes))
        target = Access(buffer, restride(position, extents, shape, 0, strides))
        if reduction:
            place = Expr("position", (), INT64, restride(position, extents, shape, 0, strides_over(axes)))
            nest = Nest(extents, (settled(Sink(target, reduction.lift(term, place), reduction)),), (*nodes, value.node))
        else:
            nest = Nest(extents, (Sink(target, (term,)),), nodes)
        self.units.append(nest if loops == sorted(loops) else nest.reordered(loops, tuple(extents[a] for a in loops)))
        self._stored[value] = buffer

    def _elements(self, source: Value, user: Node) -> tuple[Shape, Affine, Expr, tuple[Node, ...]]:
        """Loops over `source`, the position in it that they stand at, its element there, and the nodes computed."""
        # Each value here waits for a copy of the next. They are made last first, so none needs another in turn.
        blocked = [source]
        while True:
            extents = tuple(size for size in blocked[-1].spec.shape if size > 1)
            try:
                found = self._elements_splitting(blocked[-1], user, extents)
            except _NeedsCopyError as need:
                blocked.append(need.value)
                continue
            if len(blocked) == 1:
                return found
            self._store(blocked[-1], blocked.pop(), c_order=True)

    def _elements_splitting(
        self, source: Value, user: Node, extents: Shape
    ) -> tuple[Shape, Affine, Expr, tuple[Node, ...]]:
        while True:
            position = Affine(0, dense_strides(extents))
            try:
                return extents, position, *self._element(source, user, position, extents)
            except StraddleError as straddle:
                assert straddle.split is not None
                axis, run = straddle.split
                extents = (*extents[:axis], extents[axis] // run, run, *extents[axis + 1 :])

    def _element(self, source: Value, user: Node, start: Affine, extents: Shape) -> tuple[Expr, tuple[Node, ...]]:
        def follow(value: Value, position: Affine, offset: int, strides: Shape) -> Affine:
            try:
                return restride(position, extents, value.spec.shape, offset, strides)
            except StraddleError as straddle:
                if straddle.split is None:
                    raise _NeedsCopyError(value) from None
                raise

        operands: dict[tuple[Value, Affine], list[tuple[Value, Affine] | Expr]] = {}

        def operand(user: Node, value: Value, position: Affine) -> tuple[Value, Affine] | Expr:
            if (constant := uniform_constant(value)) is not None:
                # One parameter per use: were they shared by value, the kernel would depend on which are equal.
                return self._scalars.setdefault((user, value), Expr("constant", (), constant.dtype, Constant(constant)))
            while value not in self._stored and isinstance(kind := value.node.op.kind, View):
                viewed = value.node.inputs[0]
                position = follow(value, position, *kind.index_map(viewed.spec.shape, **value.node.attrs))
                value = viewed
            return value, position

        def children(item: tuple[Value, Affine] | Expr) -> list[tuple[Value, Affine] | Expr]:
            if isinstance(item, Expr) or item[0] in self._stored:
                return []
            node, position = item[0].node, item[1]
            operands[item] = [operand(node, value, position) for value in node.inputs]
            return operands[item]

        exprs: dict[tuple[Value, Affine] | Expr, Expr] = {}
        nodes: dict[Node, None] = {}
        root = operand(user, source, start)
        for item in postorder([root], children):
            if isinstance(item, Expr):
                exprs[item] = item
            elif buffer := self._stored.get(item[0]):
                exprs[item] = read(Access(buffer, follow(*item, 0, buffer.strides)))
            else:
                nodes[item[0].node] = None
                exprs[item] = _scalar_body(item[0].node, [exprs[child] for child in operands[item]])
        return exprs[root], tuple(nodes)


def _scalar_body(node: Node, operands: list[Expr]) -> Expr:
    assert isinstance(node.op.kind, Elementwise)
    expr = node.op.kind.body(*operands, **node.attrs)
    assert expr.dtype == node.specs[0].dtype, f"the body of {node} gives {expr.dtype}"
    if expr.op == "require" and expr not in operands:
        failure = replace(expr.payload, message=located(expr.payload.message, node.location))
        return Expr(expr.op, expr.args, expr.dtype, failure)
    return expr


def _memory_order(count: int, addresses: Sequence[Affine]) -> list[int]:
    """The loops from outermost to innermost, as most of the addresses would have them."""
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

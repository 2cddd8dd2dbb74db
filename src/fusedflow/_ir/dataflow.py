"""Which values of a graph depend on which others. A loop is followed carry by carry, to a fixed point."""

import enum
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import compress
from weakref import WeakKeyDictionary

from fusedflow._ir.graph import DataflowGraph, Node, Value, rewrite
from fusedflow._ir.op import Loop
from fusedflow._ir.structural import UNSET, extract

#: One answer for each of a body's inputs or outputs.
Flags = tuple[bool, ...]


class Flow(enum.Enum):
    """What counts as a dependence."""

    #: Every operand, and whatever a graph's effects need.
    EFFECTS = enum.auto()
    VALUES = enum.auto()
    #: Only the operands that a derivative passes through.
    DERIVATIVES = enum.auto()


def is_loop(node: Node) -> bool:
    return isinstance(node.op.kind, Loop)


def _passes(node: Node, flow: Flow) -> list[bool]:
    pairs = enumerate(node.inputs)
    return [
        flow is not Flow.DERIVATIVES or (x.spec.dtype.kind in "fc" and at not in node.op.blocked) for at, x in pairs
    ]


_KNOWN: WeakKeyDictionary[DataflowGraph, dict[tuple[object, ...], Flags]] = WeakKeyDictionary()


def _remembered(analysis: Callable[..., Flags], body: DataflowGraph, flags: Iterable[bool], flow: Flow) -> Flags:
    """Without this, nested loops would take time that is exponential in their depth."""
    known, key = _KNOWN.setdefault(body, {}), (analysis, tuple(flags), flow)
    if key not in known:
        known[key] = analysis(body, *key[1:])
    return known[key]


def upstream(graph: DataflowGraph, roots: Iterable[Value], flow: Flow) -> set[Value]:
    """The roots, and the values that they need."""
    needed, running = set(roots), set(graph.effects if flow is Flow.EFFECTS else ())
    for node in reversed(graph.nodes):
        is_used = [value in needed for value in node.results]
        if node in running or any(is_used):
            running.update(node.control if flow is Flow.EFFECTS else ())
            is_read = _remembered(needed_inputs, node.attrs["body"], is_used, flow) if is_loop(node) else None
            needed.update(compress(node.inputs, is_read or _passes(node, flow)))
    return needed


def needed_inputs(body: DataflowGraph, is_used: Sequence[bool], flow: Flow, roots: Iterable[Value] = ()) -> Flags:
    """Which inputs of a loop's body are needed, on any trip, for the results that are used and for `roots`."""
    needed, before, roots = (flow is not Flow.DERIVATIVES, *is_used[1:]), None, list(roots)
    while needed != before:
        live = upstream(body, [*roots, *compress(body.outputs, before := needed)], flow)
        inputs = [Value(node) in live for node in body.inputs]
        needed = tuple(map(operator.or_, before, inputs))
    return *needed, *inputs[len(needed) :]


def downstream(graph: DataflowGraph, is_source: Iterable[bool], flow: Flow) -> set[Value]:
    """The inputs that are sources, and the values that depend on them."""
    reached = set(map(Value, compress(graph.inputs, is_source)))
    for node in graph.nodes:
        if not reached.isdisjoint(node.inputs):
            marked = [passes and x in reached for x, passes in zip(node.inputs, _passes(node, flow), strict=True)]
            if is_loop(node):
                reached.update(compress(node.results, _remembered(reached_inputs, node.attrs["body"], marked, flow)))
            elif any(marked):
                reached.update(y for y in node.results if flow is not Flow.DERIVATIVES or y.spec.dtype.kind in "fc")
    return reached


def reached_inputs(body: DataflowGraph, is_source: Sequence[bool], flow: Flow) -> Flags:
    """Which inputs of a loop's body depend on the sources, on any trip. If the first does, so does every carry."""
    marked, before = tuple(is_source), None
    while marked != before:
        reached = downstream(body, before := marked, flow)
        carries = (old or before[0] or new in reached for old, new in zip(before, body.outputs, strict=False))
        marked = (*carries, *before[len(body.outputs) :])
    return marked


def with_live_carries(body: DataflowGraph, is_used: Sequence[bool], flow: Flow) -> DataflowGraph:
    """Returns a loop's body with each carry that is not needed passed through unchanged."""
    triples = zip(body.outputs, body.inputs, _remembered(needed_inputs, body, is_used, flow), strict=False)
    return replace(body, outputs=tuple(output if is_live else Value(start) for output, start, is_live in triples))


def pure_slice(graph: DataflowGraph) -> DataflowGraph:
    """Returns the part of a graph that computes its outputs, with no effects and no dead carries at any depth."""
    live = upstream(graph, graph.outputs, Flow.VALUES)
    nodes = [node for node in graph.nodes if not live.isdisjoint(node.results)]
    uses = iter([value in live for value in node.results] for node in nodes if is_loop(node))

    def sliced(node: Node) -> Sequence[Value] | None:
        attrs = node.attrs
        if is_loop(node):
            attrs = {**attrs, "body": pure_slice(with_live_carries(attrs["body"], next(uses), Flow.VALUES))}
            attrs.pop("supersedes", None)
        op = replace(node.op, effectful=False) if node.op.effectful else node.op
        return None if op is node.op and attrs is node.attrs else replace(node, op=op, attrs=attrs).results

    # A dead carry still needs a first value.
    part, _ = extract(nodes, graph.outputs, inputs=graph.inputs)
    unset = {node: node.derive(UNSET, spec=node.specs[0]) for node in part.inputs[len(graph.inputs) :]}
    return rewrite(replace(part, inputs=graph.inputs), lambda node: [unset[node]] if node in unset else sliced(node))

"""Turns nodes that were recorded under predicates into the bodies of branches.

Each run of nodes under one predicate becomes a loop that runs at most once. What it defines for later nodes is a carry,
which starts as the `old` operand of a move, and otherwise has no value.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fusedflow._base.walks import postorder
from fusedflow._frontend.control.loop_ops import AT_MOST_ONCE
from fusedflow._frontend.tracing.predicates import MOVE, Predicate, lineage, simplest_union
from fusedflow._ir.graph import DataflowGraph, Node, Value, make_node
from fusedflow._ir.properties import has_side_effects, may_fail
from fusedflow._ir.spec import Spec
from fusedflow._ir.structural import CONSTANT, IDENTITY, PARAMETER, UNSET, extract

_MOST_SIDES = 16


@dataclass
class _Run:
    predicate: Predicate | None
    nodes: list[Node] = field(default_factory=list)
    #: The original values that it defines.
    values: list[Value] = field(default_factory=list)


def without_predicates(graph: DataflowGraph, predicates: Mapping[Node, Predicate]) -> DataflowGraph:
    """Keeps every check, and otherwise only what the outputs and the effects need."""

    def conditions(node: Node) -> list[Value]:
        return [predicate.condition for predicate in lineage(predicates.get(node))]

    own = set(graph.nodes)
    roots = [
        *graph.effects,
        *(value.node for value in graph.outputs),
        *(n for n in graph.nodes if n.inputs and may_fail(n)),
    ]
    used = set(postorder(roots, lambda n: [*n.dependencies(), *(c.node for c in conditions(n))] if n in own else ()))
    leaves = [node for node in graph.nodes if node.op is PARAMETER or (node.op is CONSTANT and node in used)]
    nodes = [node for node in graph.nodes if node in used and node.op not in (PARAMETER, CONSTANT)]
    last_use = {value: place for place, node in enumerate(nodes) for value in (*node.inputs, *conditions(node))}
    nester = _Nester(leaves, last_use | dict.fromkeys(graph.outputs, len(nodes)), _Uses(graph, nodes, predicates))
    for place, node in enumerate(nodes):
        nester.enter(lineage(predicates.get(node)), place)
        nester.add(node)
    nester.enter([], len(nodes))
    effects = dict.fromkeys(nester.holders[node] for node in graph.effects)
    return DataflowGraph(
        tuple(nester.runs[0].nodes), graph.inputs, tuple(map(nester.now, graph.outputs)), tuple(effects)
    )


class _Uses:
    def __init__(self, graph: DataflowGraph, nodes: Sequence[Node], predicates: Mapping[Node, Predicate]) -> None:
        self._outputs, self._predicates, self._users = (
            set(graph.outputs),
            predicates,
            defaultdict[Value, list[Node]](list),
        )
        for node in nodes:
            for value in node.inputs:
                self._users[value].append(node)

    def stay_within(self, predicate: Predicate, value: Value) -> bool:
        """Whether a value is read only where its predicate holds, since other sides move their own over it."""
        above, pending = {None, *lineage(predicate.parent)}, [(value, list[Predicate | None]([predicate]))]
        while pending:
            value, covered = pending.pop()
            if not above.isdisjoint(simplest_union(covered)):
                continue
            if value in self._outputs or len(covered) > _MOST_SIDES:
                return False
            for user in self._users[value]:
                if {*covered}.isdisjoint(lineage(where := self._predicates.get(user))):
                    if user.op is not MOVE or user.inputs[0] == value:
                        return False
                    pending.append((Value(user), [*covered, where]))
        return True


class _Nester:
    def __init__(self, leaves: list[Node], last_use: Mapping[Value, int], uses: _Uses) -> None:
        #: The runs that are open, from the outermost in.
        self.runs = [_Run(None, leaves)]
        #: For each original node, itself as rewired, or the outermost branch that holds it so far.
        self.holders: dict[Node, Node] = {}
        self._last_use, self._uses = last_use, uses
        self._values: dict[Value, Value] = {}
        #: The value that each result of a move, or of a branch, has if its predicate does not hold.
        self._fallbacks: dict[Value, Value] = {}

    def now(self, value: Value) -> Value:
        return self._values.get(value, value)

    def enter(self, path: Sequence[Predicate], place: int) -> None:
        while [run.predicate for run in self.runs[1:]] != path[: len(self.runs) - 1]:
            self._close(self.runs.pop(), place)
        self.runs += map(_Run, path[len(self.runs) - 1 :])

    def add(self, node: Node) -> None:
        inputs = tuple(map(self.now, node.inputs))
        if node.op is MOVE:
            new = node.derive(IDENTITY, inputs[0]).node
            self._fallbacks[Value(new)] = inputs[1]
        else:
            new = node.rewired(inputs, tuple(self.holders.get(first, first) for first in node.control))
        self.holders[node] = new
        self._values.update(zip(node.results, new.results, strict=True))
        self.runs[-1].nodes.append(new)
        self.runs[-1].values += node.results

    def _close(self, run: _Run, place: int) -> None:
        predicate = run.predicate
        assert predicate is not None
        outer, inside, model = self.runs[-1], set(run.nodes), run.nodes[0]
        exports = [value for value in run.values if self._last_use.get(value, -1) >= place]

        def start_of(value: Value) -> Value:
            spec, old = value.spec, self._fallbacks.get(self.now(value))
            while old is not None and old.node in inside:
                old = self._fallbacks.get(old)
            if old is None:
                # A needless zero would hide that `if c: t += a` and `else: t += b` make one sum.
                is_unset = spec.shape or (spec.dtype != bool and self._uses.stay_within(predicate, value))
                attrs = {"spec": spec} if is_unset else {"value": np.zeros(*spec)}
                outer.nodes.append(make_node(UNSET if is_unset else CONSTANT, (), attrs, model.location))
            return old or Value(outer.nodes[-1])

        def parameter(spec: Spec) -> Node:
            return make_node(PARAMETER, (), {"spec": spec}, model.location)

        starts = [self.now(predicate.condition), *map(start_of, exports)]
        stop = make_node(CONSTANT, (), {"value": np.array(False)}, model.location)
        checks = [node for node in run.nodes if node.op.effectful or (node.inputs and may_fail(node))]
        body, captured = extract([stop, *run.nodes], [Value(stop), *map(self.now, exports)], checks)
        # An array that the body updates is read through its carry, so that the update can be in place.
        free = dict(zip(captured, body.inputs, strict=True))
        carries = [free.pop(start, None) if start.spec.shape else None for start in starts]
        inputs = (*(carry or parameter(x.spec) for carry, x in zip(carries, starts, strict=True)), *free.values())
        body = DataflowGraph((*inputs, *body.nodes[len(captured) :]), inputs, body.outputs, body.effects)
        attrs = {"body": body, "repeats": False}
        control = tuple(dict.fromkeys(first for node in run.nodes for first in node.control if first not in inside))
        op = replace(AT_MOST_ONCE, effectful=True) if has_side_effects(body) else AT_MOST_ONCE
        branch = make_node(op, [*starts, *free], attrs, model.location, control, model.device)
        outer.nodes.append(branch)
        self._values.update(zip(exports, branch.results[1:], strict=True))
        self._fallbacks.update(zip(branch.results, starts, strict=True))
        self.holders |= {old: branch for old, new in self.holders.items() if new in inside}
        outer.values += exports

"""Decides how the backward sweep of a loop gets each value that its gradient rules need.

What follows from the counters and the invariants is computed again, so independent trips log nothing and stay
independent. An array of which a trip writes only a small part is *sparse*: either what is read from it is logged, or
what is overwritten, and then the sweep *restores* it as it goes. Any other state is logged whole.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import compress

from fusedflow._frontend.ops.indexing import CHECKED_INT, EXTENT, REQUIRE
from fusedflow._frontend.ops.rules import Cotangent
from fusedflow._frontend.tracing.tape import TapeEntry, is_inexact
from fusedflow._frontend.tracing.tensor import Tensor, traced_value
from fusedflow._frontend.transforms.accumulation import FEW_ELEMENTS
from fusedflow._frontend.transforms.bodies import trace_body
from fusedflow._frontend.transforms.reverse import apply_vjp_rule
from fusedflow._ir.dataflow import Flags, Flow, downstream, is_loop, needed_inputs, reached_inputs, upstream
from fusedflow._ir.graph import DataflowGraph, Node, Value
from fusedflow._ir.induction import fixed_trips, inductions, trip_count
from fusedflow._ir.op import Call, Concatenation, Elementwise, Gather, Overwrite, View
from fusedflow._ir.properties import alias_chain
from fusedflow._ir.scalar.expr import INT64
from fusedflow._ir.spec import Spec
from fusedflow._ir.structural import BROADCAST, PARAMETER, uniform_constant

# A reduction or a library call on more elements than this costs more to repeat than to log.
_COSTLY_ELEMENTS = 256
# What could be computed again is logged only if it is at most this many times the size of the state.
_MOST_GROWTH = 4


def _elements_written(body: DataflowGraph, place: int) -> int:
    """How much of a carry one trip overwrites. An inner loop whose trips vary counts as one trip."""
    *versions, origin = alias_chain(body.outputs[place])
    if origin.node is not body.inputs[place]:
        return origin.spec.size
    total = 0
    for node, position in versions:
        if is_loop(node):
            total += (fixed_trips(node) or 1) * _elements_written(node.attrs["body"], position)
        elif not node.op.marker:
            total += node.inputs[1].spec.size
    return total


def _unmarked(value: Value) -> Value:
    while value.node.op.marker:
        value = value.node.inputs[value.position]
    return value


def _read_from(value: Value) -> Value:
    """The array that a value is a part of, or else the value."""
    while isinstance((value := _unmarked(value)).node.op.kind, View | Gather) and value.node.op is not BROADCAST:
        value = value.node.inputs[0]
    return value


def extent_of(value: Value) -> Sequence[Value]:
    """The lengths of the part of an array that is in use, if it holds a ragged one."""
    for node, position in alias_chain(value):
        if node.op is EXTENT:
            return () if all(uniform_constant(n) is not None for n in node.inputs[1:]) else node.inputs[1:]
        if is_loop(node) and _elements_written(node.attrs["body"], position) >= value.spec.size:
            break
    return ()


def _used_by_rule(step: TapeEntry) -> list[Value]:
    """The operands and results whose values an op's gradient rule uses, found by tracing it."""
    values: list[Value] = [*step.operands, *step.results]  # type: ignore[list-item]

    def rule(*parameters: Tensor) -> list[Tensor]:
        given, count = list(map(traced_value, parameters)), len(step.operands)
        seeds = [Cotangent(g) if is_inexact(g) else None for g in parameters[len(values) :]]
        found = apply_vjp_rule(step._replace(operands=given[:count], results=given[count : len(values)]), seeds)
        parts = [
            (*g[:2], *(g.place.indices if g.place else ()), *(g.hole[0].indices if g.hole else ())) for g in found if g
        ]
        return [tensor for part in parts for tensor in part if tensor is not None]

    graph = trace_body(rule, [value.spec for value in (*values, *values[len(step.operands) :])], "a gradient").graph
    used = {value.node for inputs in (graph.outputs, *(node.inputs for node in graph.nodes)) for value in inputs}
    return [value for value, parameter in zip(values, graph.inputs, strict=False) if parameter in used]


class Plan:
    """The plan for one loop, and within it those for its inner loops.

    Args:
        is_varied: for each operand, whether it depends on what is differentiated.
        is_useful: for each result, whether it has a cotangent.
        shared: the carries that are sparse in the loop round this one. If there are any, this loop is *nested*: it
            cannot be run again, so it writes its logs during that loop's forward sweep.
        restored: those of them which that loop restores.
    """

    def __init__(
        self,
        loop: Node,
        is_varied: Flags,
        is_useful: Flags,
        shared: Collection[int] = (),
        restored: Collection[int] = (),
    ) -> None:
        self.loop, self.is_nested = loop, bool(shared)
        self.body: DataflowGraph = loop.attrs["body"]
        self.repeats: bool = loop.attrs["repeats"]
        self.count = len(loop.specs)
        self.trip_count = trip_count(self.body) if self.repeats else None
        self._varied = downstream(self.body, reached_inputs(self.body, is_varied, Flow.DERIVATIVES), Flow.DERIVATIVES)
        outputs = compress(self.body.outputs, is_useful := needed_inputs(self.body, is_useful, Flow.DERIVATIVES))
        self._useful = upstream(self.body, outputs, Flow.DERIVATIVES)
        #: The values of the body that have cotangents, and the places of the inputs among them.
        self.active = self._varied & (self._useful | set(map(Value, compress(self.body.inputs, is_useful))))
        self.active_places = [place for place, node in enumerate(self.body.inputs) if Value(node) in self.active]
        self._classify_carries(shared)
        self._rule_needs: dict[Node, list[Value]] = {}
        self._inner_plans: dict[tuple[Node, frozenset[int]], Plan] = {}
        self.restored = frozenset(restored)
        while costly := self._walk_backwards() - self.restored:
            self.restored |= costly

    def _classify_carries(self, shared: Collection[int]) -> None:
        body = self.body
        #: For each input whose value on any trip follows from its first: what a trip adds to it.
        self.steps = {at: 0 for at, node in enumerate(body.inputs) if at >= self.count or not self.repeats}
        self.steps |= {at: 0 for at, new in enumerate(body.outputs) if new.node is body.inputs[at]}
        self.steps |= inductions(body) if self.repeats else {}
        self._written = {place: _elements_written(body, place) for place in range(self.count)}
        sizes = {at: body.outputs[at].spec.size for at in range(self.count) if at not in self.steps}
        sparse = {*shared, *(at for at, size in sizes.items() if size > max(FEW_ELEMENTS, 2 * self._written[at]))}
        self.steps = {place: step for place, step in self.steps.items() if place not in sparse}
        self._state_size = sum(self._written[place] for place in range(self.count))

        #: The carry that each version of a sparse array belongs to, and the positions at which that is the latest.
        self.versions: dict[Value, int] = {}
        self._lifetimes: dict[Value, range] = {}
        positions = {node: position for position, node in enumerate(body.nodes)}
        for place in sparse:
            end = len(body.nodes)
            for version in (value for value in alias_chain(body.outputs[place]) if not value.node.op.marker):
                self.versions[version], self._lifetimes[version] = place, range(positions[version.node], end)
                end = positions[version.node]
        self.stateful = {node for place, node in enumerate(body.inputs) if place not in self.steps}
        for node in body.nodes:
            if any(value.node in self.stateful for value in node.inputs):
                self.stateful.add(node)

    def _walk_backwards(self) -> set[int]:
        """Plans the sweep. Gives the sparse arrays that cost more to log the reads of than to restore."""
        #: What is logged on each trip: values, what an update overwrites, and the trips of a nested loop.
        self.logged: dict[Value | Node, Spec] = {}
        #: The values that are computed again, and what from.
        self.recomputed: dict[Value, Sequence[Value]] = {}
        #: The places of the operands that the sweep needs, and what it needs in order to go back over each node.
        self.wanted: set[int] = {0, *(self.trip_count.weights if self.trip_count else ())}
        self.needs: dict[Node, list[Value]] = {}
        self.inner: dict[Node, Plan] = {}
        self._logged_reads = Counter[int]()
        for position, node in reversed(list(enumerate(self.body.nodes))):
            self.needs[node] = list(self._needs_of_loop(node) if is_loop(node) else self._needs_of(node))
            if not self.active.isdisjoint(node.results):
                self.needs[node] += [n for x in node.inputs if x in self.active for n in extent_of(x)]
            for value in self.needs[node]:
                self._provide(value, position)
        return {place for place, size in self._logged_reads.items() if size > self._written[place]}

    def entry(self, node: Node) -> TapeEntry:
        entry = TapeEntry.of(node)
        return entry._replace(active=[on and x in self.active for on, x in zip(entry.active, node.inputs, strict=True)])

    def _needs_of(self, node: Node) -> Iterator[Value]:
        if node.inputs and not self.active.isdisjoint(node.results):
            if node not in self._rule_needs:
                self._rule_needs[node] = _used_by_rule(self.entry(node))
            yield from self._rule_needs[node]
        if isinstance(node.op.kind, Overwrite) and self.versions.get(Value(node)) in self.restored:
            self.logged[node] = node.inputs[1].spec
            yield from node.inputs[2:]

    def _needs_of_loop(self, node: Node) -> Iterator[Value]:
        shared = [value.position for value in node.results if value in self.versions]
        restored = frozenset(place for place in shared if self.versions[node.results[place]] in self.restored)
        if (node, restored) not in self._inner_plans:
            flags = tuple(x in self._varied for x in node.inputs), tuple(y in self.active for y in node.results)
            self._inner_plans[node, restored] = Plan(node, *flags, shared, restored)
        inner = self.inner[node] = self._inner_plans[node, restored]
        if inner.is_idle:
            return
        yield from (node.inputs[place] for place in sorted(inner.wanted))
        if inner.is_nested:
            yield from (node.results[place] for place in sorted(inner.restored))
            self.logged |= {} if inner.knows_trips else {node: Spec((), INT64)}
        elif inner.runs_forward:
            yield from compress(node.inputs, inner.inputs_of_logs())

    def _provide(self, root: Value, position: int) -> None:
        pending = [root]
        while pending:
            value = pending.pop()
            node, array = value.node, _read_from(value)
            place = self.versions.get(array)
            if value in self.logged or value in self.recomputed:
                continue
            if place is not None and not (place in self.restored and position in self._lifetimes[array]):
                self.logged[value] = value.spec
                self._logged_reads[place] += value.spec.size
            elif value in self.versions:
                continue
            elif node in self.stateful and self._is_better_logged(value, position):
                self.logged[value] = value.spec
            elif node.op is PARAMETER:
                self.wanted.add(self.body.inputs.index(node))
            else:
                self.recomputed[value] = _sources(value)
                pending += self.recomputed[value]

    def _is_better_logged(self, value: Value, position: int) -> bool:
        node, kind = value.node, value.node.op.kind
        is_large = value.spec.size > max(_MOST_GROWTH * self._state_size, FEW_ELEMENTS)
        if is_loop(node):
            arrays = [array for array in map(_read_from, _sources(value)) if array in self.versions]
            return not is_large or any(position not in self._lifetimes[array] for array in arrays)
        if node.op is PARAMETER or isinstance(kind, Call):
            return True
        if hands_on(node) or is_large:
            return False
        if not is_inexact(value):  # The outcome of a comparison is smaller than what it compares.
            return any(map(is_inexact, node.inputs))
        is_costly = max(x.spec.size for x in node.inputs) > _COSTLY_ELEMENTS
        return is_costly and not isinstance(kind, Elementwise | View | Gather | Concatenation)

    @property
    def is_idle(self) -> bool:
        return not (self.active_places or self.restored)

    @property
    def knows_trips(self) -> bool:
        """Whether the number of trips follows from the operands."""
        return bool(self.trip_count) or not self.repeats

    @property
    def nested(self) -> list[Plan]:
        return [inner for inner in self.inner.values() if inner.is_nested and not inner.is_idle]

    def levels(self) -> Iterator[Plan]:
        """This plan, and those that write their logs during its forward sweep."""
        yield self
        for inner in self.nested:
            yield from inner.levels()

    @property
    def runs_forward(self) -> bool:
        """Whether the backward sweep needs a forward one."""
        return bool(self.restored) or not self.knows_trips or any(level.logged for level in self.levels())

    @property
    def most_trips(self) -> float:
        return fixed_trips(self.loop) or self.loop.attrs.get("most_steps") or math.inf

    def inputs_of_logs(self) -> Flags:
        """Which operands the forward sweep needs, if only its logs and the arrays to restore are wanted."""
        roots = [key for key in self.logged if isinstance(key, Value)]
        for node in self.body.nodes:
            if node in self.inner and self.inner[node] in self.nested:
                roots += compress(node.inputs, self.inner[node].inputs_of_logs())
            elif node in self.logged:
                roots += node.inputs
        return needed_inputs(self.body, [place in self.restored for place in range(self.count)], Flow.VALUES, roots)


def hands_on(node: Node) -> bool:
    """Whether a node's results are its first operands. A check is, since the original loop has made it."""
    return node.op.marker or node.op in (REQUIRE, CHECKED_INT)


def _sources(value: Value) -> Sequence[Value]:
    """The operands from which a value is computed."""
    node = value.node
    if hands_on(node):
        return [node.inputs[value.position]]
    if not is_loop(node):
        return node.inputs
    return list(
        compress(node.inputs, needed_inputs(node.attrs["body"], [y == value for y in node.results], Flow.VALUES))
    )

"""Families of regions. A family is captured and compiled once, with symbolic sizes, and makes a region for a shape."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from fusedflow._base.contexts import setting
from fusedflow._base.sizes import FORMULAS, Formulas, NeedsFixedSizes, Size
from fusedflow._ir.graph import DataflowGraph, Node, Value
from fusedflow._ir.op import Call
from fusedflow._ir.properties import bodies
from fusedflow._ir.resident import Resident
from fusedflow._ir.spec import Layout, Shape
from fusedflow._jit.attempt import Attempt
from fusedflow._jit.costs import Backoff
from fusedflow._jit.region import Region, RegionCache, Template, generate_entry, template_of

# After this many families in a row that have served only one shape, a function tries less and less often.
_PATIENCE = 8
# Symbolic sizes make a compilation take half as long again. Up to this many nodes, that is worth risking on a guess.
_MOST_NODES_TO_GUESS = 256


class Families:
    """The families of one function. Each is a `Region` whose entry runs nothing, but gives the region for a call."""

    def __init__(self, misses: Backoff, fastmath: bool) -> None:
        """`misses` counts the function's calls that found no region."""
        self._cache, self._misses, self._fastmath = RegionCache(_PATIENCE), misses, fastmath
        self._tries, self._is_promising, self._is_first = Backoff(_PATIENCE), False, True

    def find(self, key: Hashable, capture: Callable[[], Attempt], args: Any, kwargs: Any) -> Region | Attempt:
        """Gives a family's region for this call, if one can be had, and otherwise a capture with fixed sizes."""
        if region := self._member(key, args, kwargs):
            self._tries.failures = 0
            self._misses.forgive_most()
            return region
        found = self._with_symbolic_sizes(capture) if self._is_promising and self._tries.is_due() else None
        if region := self._first_member(found, key, args, kwargs):
            return region
        plain = found if isinstance(found, Attempt) else capture()
        is_first, self._is_first, self._is_promising = self._is_first, False, _is_resizable(plain)
        if is_first and self._is_promising and _is_worth_a_guess(plain):
            return self._first_member(self._with_symbolic_sizes(capture, is_guess=True), key, args, kwargs) or plain
        return plain

    def _first_member(self, found: Region | Attempt | None, key: Hashable, args: Any, kwargs: Any) -> Region | None:
        """If a family has been found, keeps it and gives its region for this call."""
        if not isinstance(found, Region):
            return None
        self._cache.add(key, found)
        return self._member(key, args, kwargs)

    def _member(self, key: Hashable, args: Any, kwargs: Any) -> Region | None:
        """The region for this call, from the first family whose guards hold."""
        found: tuple[Region, Region | None] = self._cache.run(key, 1, args, kwargs)
        region, family = found
        if family:
            region.referents = [referent() for referent in family.referents]
        return family and region

    def _with_symbolic_sizes(self, capture: Callable[[], Attempt], is_guess: bool = False) -> Region | Attempt | None:
        """Gives a family, or a plain capture if no size has changed, or None if the sizes must be fixed."""
        with setting(FORMULAS, formulas := Formulas(is_guess)):
            try:
                found = capture()
                self._tries.failures -= not (formulas or is_guess)
                return _family(found, formulas, self._fastmath) if formulas else found
            except (NeedsFixedSizes, Exception):  # If the error is the user's, a plain capture meets it again.
                if not formulas:
                    raise
                self._tries.failures += 0 if is_guess else _PATIENCE // 2
                return None


def _is_resizable(found: Attempt) -> bool:
    """Users' ops and callbacks could keep a size where it cannot be filled in. A family's plan is for this CPU."""
    capture = found.capture
    if any(isinstance(capture.prologue[x.operand], Resident) for x in found.inputs):
        return False
    ops = (node.op for node in capture.trace.all_nodes)
    is_opaque = any(op.remake or (op.needs_caller and not isinstance(op.kind, Call)) for op in ops)
    return not (found.error or is_opaque or not capture.policy.varies_sizes) and capture.is_reusable


def _is_worth_a_guess(plain: Attempt) -> bool:
    """Whether to repeat a first capture with every long axis symbolic, so that a second shape needs no capture."""
    capture, nodes = plain.capture, plain.capture.trace.all_nodes
    inner = (inner for node in nodes for body in bodies(node).values() for inner in body.nodes)
    # Nested loops take long to analyze, however few nodes they have.
    is_small = len(nodes) <= _MOST_NODES_TO_GUESS and not any(map(bodies, inner))
    return is_small and capture.heap.history.shapes.has_long_axes and not plain.standby


def _family(found: Attempt, formulas: Formulas, fastmath: bool) -> Region:
    template, prologue = template_of(found, fastmath), found.capture.prologue
    if not _is_resizable(found) or not template.is_reusable or template.executable.is_tied:
        raise NeedsFixedSizes
    # A capture that started again may have given a name to another array the first time.
    varying = [x.operand for x in found.capture.inputs.all if Size in map(type, x.parameter.spec.shape)]
    if varying != list(formulas.parameters):
        raise NeedsFixedSizes
    executable = template.executable
    sized = executable.compile(), executable.strides, template.constants, template.layouts, template.gain
    resize = formulas.function(sized)
    resize_nodes = functools.cache(lambda: formulas.function(_sized_parts(executable.graph)))

    def make(*layouts: Layout) -> Region | None:
        if (parts := resize(*layouts)) is None:
            return None
        return _region(template, lambda: _resized(executable.graph, resize_nodes()(*layouts)), *parts)

    # The other guards come first. The formulas then check the layouts that may vary.
    replaced = {prologue.layout_lines[symbol] for symbol in varying}
    lines = [line for line in prologue.lines if line not in replaced]
    layouts = ", ".join(f"({symbol}.shape, {symbol}.strides, {symbol}.dtype)" for symbol in varying)
    entry = generate_entry([*lines, f"return make({layouts}) or MISSING"], [], prologue.constants | {"make": make})
    return Region(entry, None, "", 0, True, prologue.referents)


def _region(
    template: Template, graph: Callable[[], DataflowGraph], plan: Any, strides: Sequence[Shape], *rest: Any
) -> Region:
    constants, layouts, gain = rest
    executable = template.executable.resized(graph, strides, plan)
    return template._replace(executable=executable, constants=constants, layouts=layouts, gain=gain).region()


def _sized_parts(graph: DataflowGraph) -> tuple[Any, ...]:
    """Each node's attributes and specs, with those of a loop's body in the place of that."""

    def attributes(node: Node) -> dict[str, Any]:
        return {**node.attrs, **{name: _sized_parts(body) for name, body in bodies(node).items()}}

    return tuple((tuple(attributes(node).items()), node.specs) for node in graph.nodes)


def _resized(graph: DataflowGraph, parts: Sequence[Any]) -> DataflowGraph:
    new: dict[Node, Node] = {}

    def moved(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(Value(new[value.node], value.position) for value in values)

    def copies(nodes: Sequence[Node]) -> tuple[Node, ...]:
        return tuple(new[node] for node in nodes)

    for node, (items, specs) in zip(graph.nodes, parts, strict=True):
        attrs = dict(items)
        attrs |= {name: _resized(body, attrs[name]) for name, body in bodies(node).items()}
        new[node] = replace(node.rewired(moved(node.inputs), copies(node.control)), attrs=attrs, specs=specs)
    return DataflowGraph(copies(graph.nodes), copies(graph.inputs), moved(graph.outputs), copies(graph.effects))

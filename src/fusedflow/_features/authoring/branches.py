"""Symbolic execution of a scalar body: both sides of each branch are run, and merged into one graph with selects."""

import dis
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusedflow._base.locations import Location
from fusedflow._base.walks import postorder
from fusedflow._features.authoring.discovery import implementer_of
from fusedflow._features.authoring.rebinding import Rebinder
from fusedflow._features.authoring.scalars import (
    BUILTINS,
    NUMBERS,
    REPLACEMENTS,
    Interruption,
    Scalar,
    ScalarBuilder,
    c_function,
)
from fusedflow._frontend.ops.elementwise import WHERE
from fusedflow._ir.graph import DataflowGraph, Node, Value
from fusedflow._ir.op import Elementwise
from fusedflow._ir.properties import node_cost
from fusedflow._ir.scalar.expr import BOOL, Expr, Failure, literal, rarely
from fusedflow._ir.spec import DType
from fusedflow._ir.structural import CONSTANT

# Beyond these limits, the branches are assumed to come from a data-dependent loop.
_MAX_PATH_DEPTH, _MAX_RUNS = 64, 5000
# In the units of `Nest.cost`: the largest body to inline, and the cheapest side of a branch that is worth skipping.
_MAX_BODY_COST, _MIN_SKIPPED_COST = 2000, 40


class _Outcome(NamedTuple):
    """The merged result of all the paths through a call."""

    #: The return value, or `_NO_RESULT` if every path raises.
    result: Any
    #: The condition under which each error is raised: a bool or a Scalar.
    failures: dict[Failure, Any]


_NO_RESULT = object()


def _ancestors(*values: Value) -> list[Node]:
    """Returns the nodes that compute these values, in topological order."""
    return list(postorder([value.node for value in values], Node.dependencies))


def _cost(nodes: Iterable[Node]) -> int:
    return sum(node_cost(node) for node in nodes if node.inputs)


def _is_immutable(item: Any) -> bool:
    return all(map(_is_immutable, item)) if type(item) is tuple else isinstance(item, (Scalar, *NUMBERS))


def _is_raised_on_purpose(error: Exception) -> bool:
    """Whether the error comes from a `raise` in the body, rather than from something unsupported on a Scalar."""
    if isinstance(error.__cause__, _ForwardedError):
        return True
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    assert last is not None
    is_in_body = last.tb_frame.f_builtins is BUILTINS
    return is_in_body and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


class _PathExplorer:
    """Explores every path through a scalar body."""

    def __init__(self, builder: ScalarBuilder) -> None:
        self._builder, self._runs = builder, 0
        self._calls: dict[Hashable, _Outcome] = {}

    def explore(self, call: Callable[[], Any], assumed: dict[Value, bool]) -> _Outcome:
        """Runs `call` under the `assumed` conditions. At a new branch, runs it again from the start for each side."""
        builder = self._builder
        self._runs += 1
        if self._runs > _MAX_RUNS or len(assumed) > _MAX_PATH_DEPTH:
            builder.give_up()
        outer, builder.assumed = builder.assumed, assumed
        try:
            found = _Outcome(call(), {})
        except Interruption:
            pass
        except Exception as error:
            builder.has_given_up |= not _is_raised_on_purpose(error) and builder.undecided is None
            found = _Outcome(_NO_RESULT, {Failure(type(error), str(error)): True})
        finally:
            builder.assumed = outer
        # Check these flags however the call ended, since a bare `except` in the body can swallow the interruption.
        if builder.has_given_up:
            builder.give_up()
        condition, builder.undecided = builder.undecided, None
        if condition is None:
            return found
        yes, no = (self.explore(call, assumed | {condition: side}) for side in (True, False))
        choice = Scalar(builder, condition)
        failures = {
            failure: builder.choose(choice, yes.failures.get(failure, False), no.failures.get(failure, False))
            for failure in yes.failures | no.failures
        }
        return _Outcome(self._merge(choice, yes.result, no.result), failures)

    def wrap_helper(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a helper function so that its paths are merged when it returns, and do not multiply its caller's."""

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            items = (*args, *kwargs.values())
            if not all(isinstance(item, (Scalar, *NUMBERS)) for item in items):  # It might mutate these arguments.
                return function(*args, **kwargs)
            if self._builder.undecided or self._builder.has_given_up:
                raise Interruption
            key = (function, *kwargs, *(item.value if isinstance(item, Scalar) else repr(item) for item in items))
            found = self._calls.get(key) or self.explore(functools.partial(function, *args, **kwargs), {})
            result, failures = found
            if result is _NO_RESULT or _is_immutable(result):
                self._calls[key] = found
            for failure, is_raised in failures.items():
                if is_raised:
                    raise failure.exception() from _ForwardedError()
            return result

        return call

    def _merge(self, choice: Scalar, yes: Any, no: Any) -> Any:
        """Selects between the results of the two sides of a branch."""
        if yes is _NO_RESULT or no is _NO_RESULT or yes is no:
            return no if yes is _NO_RESULT else yes
        if type(yes) is tuple and type(no) is tuple and len(yes) == len(no):
            return tuple(self._merge(choice, *pair) for pair in zip(yes, no, strict=True))
        plain = self._builder.choose(choice, yes, no).value
        return Scalar(
            self._builder, min(plain, self._sink_select(*plain.node.inputs), key=lambda v: _cost(_ancestors(v)))
        )

    def _sink_select(self, condition: Value, yes: Value, no: Value) -> Value:
        """Rewrites `f(a) if c else f(b)` as `f(a if c else b)`, so that the code after an `if` appears only once."""
        shared = set(_ancestors(yes)) & set(_ancestors(no))

        @functools.cache
        def merged(a: Value, b: Value) -> Value:
            if a == b:
                return a
            first, second = a.node, b.node
            is_alike = first.inputs and (first.op, first.attrs) == (second.op, second.attrs)
            if (
                not is_alike
                or shared & {first, second}
                or [x.spec for x in first.inputs] != [x.spec for x in second.inputs]
            ):
                return self._builder.node(WHERE, condition, a, b)
            return self._builder.node(first.op, *map(merged, first.inputs, second.inputs), **first.attrs)

        return merged(yes, no)


class _ForwardedError(Exception):
    """Set as the cause of an error that is raised on the body's behalf, to mark it as deliberate."""


class ScalarTrace(NamedTuple):
    """A scalar body as a graph, with the errors that it can raise."""

    #: Its outputs are the body's result, and then the condition of each failure.
    graph: DataflowGraph
    failures: list[Failure]

    @property
    def divides_integers(self) -> bool:
        divisions = (node for node in self.graph.nodes if node.op.implements in (np.remainder, np.floor_divide))
        return any(node.specs[0].dtype.kind == "i" for node in divisions)


def trace_scalar_body(
    body: Any, dtypes: Sequence[DType], attrs: Mapping[str, Any], floats: DType, result: DType, location: Location
) -> ScalarTrace | None:
    """Executes a scalar body symbolically. Returns None if it does something unsupported, or is too large."""
    builder = ScalarBuilder(floats, location, is_for_integers=result.kind in "iu")
    explorer, parameters = _PathExplorer(builder), list(map(builder.parameter, dtypes))
    rebind = Rebinder(explorer.wrap_helper, REPLACEMENTS, BUILTINS)
    rebind.c_function = c_function
    builder.implementation = lambda ufunc: rebind(implementer_of(ufunc))
    function, given = rebind(body).__wrapped__, {name: rebind(value) for name, value in attrs.items()}

    def call() -> Any:
        returned = function(*(Scalar(builder, parameter) for parameter in parameters), **given)
        if not isinstance(returned, (Scalar, *NUMBERS)):
            raise TypeError(f"it returned {type(returned).__name__}, not a number") from _ForwardedError()
        return returned

    try:
        with np.errstate(all="ignore"):
            value, failures = explorer.explore(call, {})
            outputs = [builder.value(0 if value is _NO_RESULT else value, result)]
            outputs += [builder.value(is_raised, BOOL) for is_raised in failures.values()]
    except (Interruption, RecursionError, OverflowError, ValueError):
        return None
    nodes = _ancestors(*parameters, *outputs)
    if _cost(nodes) > _MAX_BODY_COST:
        return None
    return ScalarTrace(
        DataflowGraph(tuple(nodes), tuple(value.node for value in parameters), tuple(outputs)), list(failures)
    )


def scalar_function(graph: DataflowGraph) -> Callable[..., list[Expr]]:
    """Returns a function that builds the graph's outputs as scalar expressions.

    A costly side of a branch is computed only if some vector lane takes it.
    """
    # For each select with a costly side: 0 if that is the true side, and 1 if it is the false side.
    skipped: dict[Node, int] = {}
    for node in graph.nodes:
        if node.op is WHERE:
            condition, *sides = (set(_ancestors(value)) for value in node.inputs)
            costs = [_cost(sides[0] - sides[1] - condition), _cost(sides[1] - sides[0] - condition)]
            if max(costs) >= _MIN_SKIPPED_COST:
                skipped[node] = costs.index(max(costs))

    def function(*operands: Expr) -> list[Expr]:
        known = dict(zip(graph.inputs, operands, strict=True))
        for node in graph.nodes:
            args = [known[value.node] for value in node.inputs]
            if node.op is CONSTANT:
                known[node] = literal(node.attrs["value"], node.specs[0].dtype)
            elif node in skipped:
                known[node] = rarely(~args[0], args[2], args[1]) if skipped[node] else rarely(*args)
            elif isinstance(node.op.kind, Elementwise):
                known[node] = node.op.kind.body(*args, **node.attrs)
        return [known[value.node] for value in graph.outputs]

    return function

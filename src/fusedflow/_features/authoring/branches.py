"""Following a scalar body down both sides of each branch, and joining what the paths give into one graph."""

import dis
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusedflow._base.locations import Location
from fusedflow._base.walks import postorder
from fusedflow._features.authoring.discovery import implementer_of
from fusedflow._features.authoring.rebinding import Rebinder
from fusedflow._features.authoring.scalars import BUILTINS, NUMBERS, REPLACEMENTS, Interruption, Scalar, Scalars
from fusedflow._frontend.ops.elementwise import WHERE
from fusedflow._ir.graph import DataflowGraph, Node, Value
from fusedflow._ir.op import Elementwise
from fusedflow._ir.properties import node_cost
from fusedflow._ir.scalar.expr import BOOL, Expr, Failure, literal, rarely
from fusedflow._ir.spec import DType
from fusedflow._ir.structural import CONSTANT

# Beyond these, the branches are taken to be a loop that depends on the data.
_DEEPEST_PATH, _MOST_RUNS = 64, 5000
# In the units of `Nest.cost`: the largest body, and the cheapest side of a branch that is worth jumping over.
_LARGEST_BODY, _WORTH_SKIPPING = 2000, 40


class _Outcome(NamedTuple):
    #: `_NOTHING` if every path fails.
    result: Any
    #: When each error is raised: a bool or a Scalar.
    failures: dict[Failure, Any]


_NOTHING = object()


def _behind(*values: Value) -> list[Node]:
    return list(postorder([value.node for value in values], Node.dependencies))


def _cost(nodes: Iterable[Node]) -> int:
    return sum(node_cost(node) for node in nodes if node.inputs)


def _is_immutable(item: Any) -> bool:
    return all(map(_is_immutable, item)) if type(item) is tuple else isinstance(item, (Scalar, *NUMBERS))


def _is_raised_on_purpose(error: Exception) -> bool:
    if isinstance(error.__cause__, _PassedOnError):
        return True
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    assert last is not None
    is_the_bodys = last.tb_frame.f_builtins is BUILTINS
    return is_the_bodys and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


class _Explorer:
    def __init__(self, maker: Scalars) -> None:
        self._maker, self._runs = maker, 0
        self._calls: dict[Hashable, _Outcome] = {}

    def outcome(self, call: Callable[[], Any], assumed: dict[Value, bool]) -> _Outcome:
        """Runs `call` from its start once for each path, and once for each fork."""
        maker = self._maker
        self._runs += 1
        if self._runs > _MOST_RUNS or len(assumed) > _DEEPEST_PATH:
            maker.give_up()
        outer, maker.assumed = maker.assumed, assumed
        try:
            found = _Outcome(call(), {})
        except Interruption:
            pass
        except Exception as error:
            maker.is_defeated |= not _is_raised_on_purpose(error) and maker.undecided is None
            found = _Outcome(_NOTHING, {Failure(type(error), str(error)): True})
        finally:
            maker.assumed = outer
        # These are looked at whatever happened, since a bare `except` can swallow the interruption.
        if maker.is_defeated:
            maker.give_up()
        condition, maker.undecided = maker.undecided, None
        if condition is None:
            return found
        yes, no = (self.outcome(call, assumed | {condition: side}) for side in (True, False))
        choice = Scalar(maker, condition)
        failures = {
            failure: maker.choose(choice, yes.failures.get(failure, False), no.failures.get(failure, False))
            for failure in yes.failures | no.failures
        }
        return _Outcome(self._joined(choice, yes.result, no.result), failures)

    def helper(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A helper's paths are joined as it returns, so that they do not multiply its caller's."""

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            items = (*args, *kwargs.values())
            if not all(isinstance(item, (Scalar, *NUMBERS)) for item in items):  # It might change them.
                return function(*args, **kwargs)
            if self._maker.undecided or self._maker.is_defeated:
                raise Interruption
            key = (function, *kwargs, *(item.value if isinstance(item, Scalar) else repr(item) for item in items))
            found = self._calls.get(key) or self.outcome(functools.partial(function, *args, **kwargs), {})
            result, failures = found
            if result is _NOTHING or _is_immutable(result):
                self._calls[key] = found
            for failure, happens in failures.items():
                if happens:
                    raise failure.exception() from _PassedOnError()
            return result

        return call

    def _joined(self, choice: Scalar, yes: Any, no: Any) -> Any:
        if yes is _NOTHING or no is _NOTHING or yes is no:
            return no if yes is _NOTHING else yes
        if type(yes) is tuple and type(no) is tuple and len(yes) == len(no):
            return tuple(self._joined(choice, *pair) for pair in zip(yes, no, strict=True))
        plain = self._maker.choose(choice, yes, no).value
        return Scalar(self._maker, min(plain, self._factored(*plain.node.inputs), key=lambda v: _cost(_behind(v))))

    def _factored(self, condition: Value, yes: Value, no: Value) -> Value:
        """`f(a) if c else f(b)` as `f(a if c else b)`: what follows an `if` ran on both paths, but is needed once."""
        shared = set(_behind(yes)) & set(_behind(no))

        @functools.cache
        def joined(a: Value, b: Value) -> Value:
            if a == b:
                return a
            first, second = a.node, b.node
            is_alike = first.inputs and (first.op, first.attrs) == (second.op, second.attrs)
            if (
                not is_alike
                or shared & {first, second}
                or [x.spec for x in first.inputs] != [x.spec for x in second.inputs]
            ):
                return self._maker.node(WHERE, condition, a, b)
            return self._maker.node(first.op, *map(joined, first.inputs, second.inputs), **first.attrs)

        return joined(yes, no)


class _PassedOnError(Exception):
    """The cause of an error that is raised on the body's behalf."""


class Followed(NamedTuple):
    #: It gives the body's result, and then the condition of each failure.
    graph: DataflowGraph
    failures: list[Failure]

    @property
    def divides_integers(self) -> bool:
        divisions = (node for node in self.graph.nodes if node.op.implements in (np.remainder, np.floor_divide))
        return any(node.specs[0].dtype.kind == "i" for node in divisions)


def follow(
    body: Any, dtypes: Sequence[DType], attrs: Mapping[str, Any], floats: DType, result: DType, location: Location
) -> Followed | None:
    """None if the body defies that."""
    maker = Scalars(floats, location, is_for_integers=result.kind in "iu")
    explorer, parameters = _Explorer(maker), list(map(maker.parameter, dtypes))
    rebind = Rebinder(explorer.helper, REPLACEMENTS, BUILTINS)
    maker.implementation = lambda ufunc: rebind(implementer_of(ufunc))
    function, given = rebind(body).__wrapped__, {name: rebind(value) for name, value in attrs.items()}

    def call() -> Any:
        returned = function(*(Scalar(maker, parameter) for parameter in parameters), **given)
        if not isinstance(returned, (Scalar, *NUMBERS)):
            raise TypeError(f"it returned {type(returned).__name__}, not a number") from _PassedOnError()
        return returned

    try:
        with np.errstate(all="ignore"):
            value, failures = explorer.outcome(call, {})
            outputs = [maker.value(0 if value is _NOTHING else value, result)]
            outputs += [maker.value(happens, BOOL) for happens in failures.values()]
    except (Interruption, RecursionError, OverflowError, ValueError):
        return None
    nodes = _behind(*parameters, *outputs)
    if _cost(nodes) > _LARGEST_BODY:
        return None
    return Followed(
        DataflowGraph(tuple(nodes), tuple(value.node for value in parameters), tuple(outputs)), list(failures)
    )


def scalar_function(graph: DataflowGraph) -> Callable[..., list[Expr]]:
    """The graph's outputs as scalar expressions. A costly side of a branch runs only if some lane takes it."""
    skipped: dict[Node, int] = {}
    for node in graph.nodes:
        if node.op is WHERE:
            condition, *sides = (set(_behind(value)) for value in node.inputs)
            costs = [_cost(sides[0] - sides[1] - condition), _cost(sides[1] - sides[0] - condition)]
            if max(costs) >= _WORTH_SKIPPING:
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

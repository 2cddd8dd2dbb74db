"""`cond`, `scan`, `fori_loop` and `while_loop` over nested values. Their bodies may assign to variables."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedflow._base.locations import located, numpy_errors
from fusedflow._base.structure import as_container, leaves_like, leaves_of, map_leaves
from fusedflow._frontend.control.bodies import Carries, record, repeat, split, unset
from fusedflow._frontend.control.imperative import counted
from fusedflow._frontend.control.loop_ops import SCAN, WHILE, record_branches
from fusedflow._frontend.numpy.common import as_operand, converted, result_dtype, weak_type, with_check
from fusedflow._frontend.ops.indexing import GATHER, UPDATE
from fusedflow._frontend.ops.rules import filled
from fusedflow._frontend.tracing.tensor import (
    Tensor,
    apply,
    as_tensor,
    exact_snapshot,
    identity_copy,
    is_numeric,
    known_values,
    traced_value,
)
from fusedflow._frontend.tracing.trace import Trace, current_trace, set_current_trace
from fusedflow._frontend.tracing.variable import Variable
from fusedflow._frontend.tracing.weak import WeakFloat, WeakInt, with_weak_type_of
from fusedflow._frontend.transforms.bodies import ClosedGraph, inline, trace_body
from fusedflow._frontend.transforms.derivatives import flatten_non_none, unflatten_non_none
from fusedflow._frontend.transforms.reverse import tensor_of
from fusedflow._ir.scalar.expr import BOOL, INT64
from fusedflow._ir.spec import DType, Spec
from fusedflow.errors import DTypeError, InvalidArgumentError, ShapeError


def _trace() -> Trace:
    trace = current_trace()
    assert trace is not None
    return trace


class _Assigned(dict[Variable, None]):
    """The variables that a body assigns to, which become extra results. Tracing the body once discovers them."""

    def values_now(self) -> list[Tensor]:
        return [tensor_of(_trace().read(variable, variable._spec)) for variable in self]

    def collect(self) -> list[Tensor]:
        """Takes over the assignments of the body that has just been traced, and returns the variables' final values."""
        self.update(dict.fromkeys(_trace().variables_written))
        _trace().variables_written.clear()
        return self.values_now()

    def assign(self, values: Sequence[Tensor]) -> None:
        for variable, value in zip(self, values, strict=True):
            _trace().write(variable, traced_value(value))


def _arrays(nest: Any, subject: str) -> list[Any]:
    for leaf in (leaves := flatten_non_none(nest)):
        if not is_numeric(leaf):
            raise DTypeError(located(f"{subject} may hold only arrays and numbers, not {type(leaf).__name__}"))
    return leaves


def _matching(nest: Any, model: Any, subject: str, model_name: str) -> list[Any]:
    """Returns the arrays of `nest` in the order of `model`, after checking that both have the same structure."""
    leaves = leaves_like(nest, model, subject, model_name)
    pairs = zip(leaves, leaves_of(model), strict=True)
    if any((ours is None) != (theirs is None) or as_container(ours) for ours, theirs in pairs):
        raise DTypeError(located(f"{subject} do not have the structure of {model_name}"))
    return _arrays(leaves, subject)


def _as_predicate(value: Any, subject: str) -> Tensor:
    if (tensor := as_tensor(value)).shape:
        raise ShapeError(located(f"{subject} must be a scalar, but has shape {tensor.shape}. Use .any() or .all()"))
    return converted(tensor, BOOL)


def _count(value: Any, subject: str) -> int:
    with numpy_errors():
        if (count := operator.index(value)) < 0:
            raise InvalidArgumentError(located(f"{subject} cannot be negative"))
    return count


class _Carry:
    """The loop-carried state. A Python number in it is weakly typed, and takes the dtype that the body gives it."""

    def __init__(self, init: Any, name: str) -> None:
        self._init, self._name, self._assigned = init, name, _Assigned()
        leaves = _arrays(init, f"the initial value of {name}")
        self._given, self._start, self._weak = leaves, list(map(as_tensor, leaves)), list(map(weak_type, leaves))

    def start(self) -> list[Tensor]:
        return [*self._start, *self._assigned.values_now()]

    def _nested(self, tensors: Sequence[Any]) -> Any:
        pairs = zip(tensors, self._weak, strict=True)
        return unflatten_non_none(
            self._init, [with_weak_type_of(0.0, x) if weak is float and type(x) is not int else x for x, weak in pairs]
        )

    def traced(self, step: Callable[..., tuple[Any, Sequence[Any]]], specs: Sequence[Spec]) -> ClosedGraph:
        """Traces `step` repeatedly, until the carries' dtypes and the set of assigned variables stop changing.

        `step(carry, *more)` returns the new carry and further results. The carries come first among both the graph's
        inputs and its outputs.
        """

        def flat(*parameters: Any, with_ints: bool = False) -> list[Any]:
            carry, values, more = split(parameters, len(self._start), len(self._assigned))
            if with_ints:
                samples = [1 if type(given) is WeakInt else given for given in self._given]
                carry = [given if type(given) is int else x for given, x in zip(samples, carry, strict=True)]
            _trace().visible.update(zip(self._assigned, map(traced_value, values), strict=True))
            new, results = step(self._nested(carry), *more)
            leaves = _matching(new, self._init, f"the carries that the body of {self._name} gives", "its initial value")
            return [*map(self._conformed, range(len(leaves)), leaves), *self._assigned.collect(), *results]

        if int in self._weak:
            # Tracers have no weak int, so first try real Python ints. If the body rejects them, they become int64.
            with contextlib.suppress(Exception):
                given = [*(carry._spec for carry in self.start()), *specs]
                trace_body(functools.partial(flat, with_ints=True), given, self._name)
        while True:
            assumed = [carry._spec for carry in self.start()], list(self._weak)
            body = trace_body(flat, [*assumed[0], *specs], self._name)
            if assumed == ([carry._spec for carry in self.start()], self._weak):
                return body

    def _conformed(self, place: int, leaf: Any) -> Tensor:
        """Checks one leaf of the new carry against its initial value, which is promoted if it is weakly typed."""
        start, weak, new = self._start[place], self._weak[place], as_operand(leaf)
        dtype = result_dtype([new, start]) if weak_type(new) else new.dtype
        if weak is int and dtype.kind == "f":
            self._adopt(place, np.dtype(float), float)
        elif weak and not (weak_type(new) and dtype == start.dtype) and (weak is not int or dtype != start.dtype):
            self._adopt(
                place, dtype if np.can_cast(start.dtype, dtype, "same_kind") or weak is int else start.dtype, None
            )
        elif (found := Spec(np.shape(new), dtype)) != start._spec:
            message = f"carry {place} of {self._name} starts as {start._spec}, but the body gives {found}"
            error = DTypeError if found.shape == start.shape else ShapeError
            raise error(located(f"{message}. It must keep its shape and dtype"))
        return converted(new, dtype)

    def _adopt(self, place: int, dtype: DType, weak: type | None) -> None:
        with set_current_trace(_trace().parent):
            self._start[place], self._weak[place] = converted(self._given[place], dtype), weak

    def finished(self, results: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
        """Assigns the variables' final values, and returns the final carry and the remaining results."""
        carry, values, rest = split(results, len(self._start), len(self._assigned))
        self._assigned.assign(values)
        return self._nested(list(map(identity_copy, carry))), rest


def scan(body: Callable[..., Any], init: Any, xs: Any, length: Any, reverse: bool) -> tuple[Any, Any]:
    sequences = list(map(as_tensor, _arrays(xs, "the xs of scan")))
    lengths = {*(x.shape[:1] for x in sequences), *([] if length is None else [(_count(length, "length"),)])}
    if len(lengths) != 1 or () in lengths:
        found = f"it has shapes {[x.shape for x in sequences]} and length={length}"
        raise ShapeError(located(f"scan needs one length, from length= or the first axis of all of xs, but {found}"))
    ((steps,),) = lengths
    carry, elements = _Carry(init, "scan"), None

    def step(state: Any, *x: Tensor) -> tuple[Any, list[Any]]:
        nonlocal elements
        returned = body(state, unflatten_non_none(xs, x))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise DTypeError(located("the body of scan must return a pair: (carry, y). y may be None"))
        elements = returned[1]
        return returned[0], _arrays(elements, "the results of the body of scan")

    traced = carry.traced(step, [Spec(x.shape[1:], x.dtype) for x in sequences])
    last, ys = carry.finished(_record_scan(traced, carry.start(), sequences, steps, reverse))
    return last, unflatten_non_none(elements, ys)


def _record_scan(body: ClosedGraph, start: list[Tensor], xs: list[Tensor], steps: Any, reverse: bool) -> list[Tensor]:
    """A scan is a counted loop that gathers its inputs and updates its results. With none, `steps` may be traced."""
    specs = [Spec((steps, *y.spec.shape), y.spec.dtype) for y in body.graph.outputs[len(start) :]]
    if not isinstance(steps, Tensor) and not steps:
        return [*start, *(filled(shape, 0, dtype) for shape, dtype in specs)]

    def step(state: Carries) -> Carries:
        _, at, *carries = state.values()
        results = inline(body.graph, [*carries[: len(start)], *(apply(GATHER, x, at) for x in xs), *body.captured])
        for place in range(len(start), len(results)):
            results[place] = apply(UPDATE, carries[place], results[place], at, path=())
        at = at - 1 if reverse else at + 1
        return {"more": at >= 0 if reverse else at < steps, "at": at, **dict(enumerate(results))}

    first: Carries = {"more": steps > 0, "at": steps - 1 if reverse else 0}
    first |= enumerate([*start, *map(unset, specs)])
    attrs = counted(steps) if isinstance(steps, Tensor) else {"steps": steps, "is_counted": True}
    return list(repeat(SCAN, step, first, **attrs).values())[2:]


def fori_loop(body: Callable[..., Any], lower: Any, upper: Any, init: Any) -> Any:
    bounds = [as_tensor(bound) for bound in (lower, upper)]
    if any(bound.shape or bound.dtype.kind not in "iu" for bound in bounds):
        raise DTypeError(
            located(f"the bounds of fori_loop must be integers, not {bounds[0]._spec} and {bounds[1]._spec}")
        )
    first, stop = (converted(bound, INT64) for bound in bounds)
    if current_trace() is None:  # A gradient rule has called it, under an eager tape.
        return functools.reduce(lambda carry, index: body(index, carry), range(first, stop), init)

    def step(state: Any) -> Any:
        return state[0] + 1, body(*state)

    known, carry = known_values(count := stop - first), _Carry((first, init), "fori_loop")
    traced = carry.traced(lambda state: (step(state), []), [])
    steps = count if known is None else max(int(known), 0)
    return carry.finished(_record_scan(traced, carry.start(), [], steps, False))[0][1]


def while_loop(cond_fn: Callable[..., Any], body: Callable[..., Any], init: Any, max_steps: Any) -> Any:
    limit = None if max_steps is None else _count(max_steps, "max_steps")

    def should_continue(state: Any, steps: Any) -> Tensor:
        flag = _as_predicate(cond_fn(state), "the condition of while_loop")
        if limit is None:
            return flag
        return with_check(
            flag, ~flag | (steps < limit), InvalidArgumentError, f"while_loop needs more than max_steps={limit}"
        )

    def step(state: Any) -> tuple[Any, list[Any]]:
        _, steps, new = state[0], state[1] + 1, body(state[2])
        return (should_continue(new, steps), steps, new), []

    zero = as_tensor(0)
    carry = _Carry((should_continue(map_leaves(_private_copy, init), zero), zero, init), "while_loop")
    graph, captured = carry.traced(step, [])
    return carry.finished(record(WHILE, [*carry.start(), *captured], graph, most_steps=limit))[0][2]


def _private_copy(leaf: Any) -> Any:
    """Copies an array leaf, so that a body's writes to it are invisible to the caller."""
    is_array = isinstance(leaf, Tensor | np.ndarray) and not isinstance(leaf, Variable | WeakFloat | WeakInt)
    return exact_snapshot(as_tensor(leaf)) if is_array else leaf


def cond(true_fn: Callable[..., Any], false_fn: Callable[..., Any], predicate: Any, operands: Any) -> Any:
    flag = _as_predicate(predicate, "the predicate of cond")
    if not isinstance(predicate, Tensor):
        return (true_fn if predicate else false_fn)(*map_leaves(_private_copy, operands))
    assigned, dtypes = _Assigned(), list[DType]()
    #: Each branch's result, and its arrays in the order of the first branch's.
    seen: list[tuple[Any, list[Any]]] = []

    def traced(function: Callable[..., Any]) -> ClosedGraph:
        def flat() -> list[Any]:
            result = function(*map_leaves(_private_copy, operands))
            leaves = _matching(result, seen[0][0] if seen else result, "the results of false_fn", "those of true_fn")
            seen.append((result, list(map(as_operand, leaves))))
            return [*(map(converted, leaves, dtypes) if dtypes else leaves), *assigned.collect()]

        return trace_body(flat, [], "cond")

    # Retrace until both branches have the promoted dtypes, and return the same assigned variables.
    while True:
        seen.clear()
        bodies = traced(true_fn), traced(false_fn)
        pairs = list(zip(seen[0][1], seen[1][1], strict=True))
        for yes, no in pairs:
            if (shapes := [() if weak_type(x) else x._spec.shape for x in (yes, no)])[0] != shapes[1]:
                raise ShapeError(located(f"the branches of cond give shapes {shapes[0]} and {shapes[1]}"))
        dtypes[:] = map(result_dtype, pairs)
        first, second = ([value.spec for value in body.graph.outputs] for body in bodies)
        if first == second and [spec.dtype for spec in first[: len(dtypes)]] == dtypes:
            break
    results, values, _ = split(record_branches(flag, *bodies), len(pairs), len(assigned))
    assigned.assign(values)
    return unflatten_non_none(seen[0][0], results)

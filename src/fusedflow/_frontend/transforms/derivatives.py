"""`grad`, `jvp`, `jacobian` and `hessian` over nested arguments. Each records a tape within the current trace."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusedflow._base.locations import located
from fusedflow._base.structure import leaves_like, leaves_of, map_leaves
from fusedflow._frontend.numpy.common import converted
from fusedflow._frontend.ops.rules import Cotangent, filled
from fusedflow._frontend.tracing.bounds import open_trace
from fusedflow._frontend.tracing.branching import under
from fusedflow._frontend.tracing.cells import Cell, Contents
from fusedflow._frontend.tracing.tape import Tape, is_inexact
from fusedflow._frontend.tracing.tensor import (
    Tensor,
    Traced,
    as_tensor,
    assign,
    contents_of,
    identity_copy,
    is_numeric,
    traced_value,
)
from fusedflow._frontend.tracing.variable import Variable
from fusedflow._frontend.tracing.weak import with_weak_type_of
from fusedflow._frontend.transforms.batching import BatchedTensor, vmap_flat
from fusedflow._frontend.transforms.bodies import trace_body, with_own_views
from fusedflow._frontend.transforms.forward import forward_pass
from fusedflow._frontend.transforms.reverse import backward_pass, instantiate_zeros, tensor_of, zeros_like
from fusedflow.errors import DTypeError, InvalidArgumentError, ShapeError, TraceError

Argnums = int | tuple[int, ...]


def check_differentiable(leaf: Any, subject: str) -> None:
    dtype = (leaf if isinstance(leaf, Tensor) else np.asarray(leaf)).dtype if is_numeric(leaf) else None
    if dtype is None or dtype.kind not in "fc":
        found = type(leaf).__name__ if dtype is None or type(leaf) in (int, bool) else dtype
        advice = "Convert it to float, or pass it in an argument that is not differentiated"
        raise DTypeError(located(f"cannot differentiate with respect to {subject}, which holds {found}. {advice}"))


def conform_to_primal(value: Any, model: Tensor, subject: str) -> Tensor:
    """Checks a user's tangent or cotangent against its primal, `model`, and converts it to that dtype."""
    tensor = as_tensor(value)
    if tensor.shape != model.shape:
        raise ShapeError(located(f"{subject} has shape {tensor.shape}, but belongs to a value of shape {model.shape}"))
    if tensor.dtype.kind == "c" and model.dtype.kind != "c":
        raise DTypeError(located(f"{subject} is complex, but belongs to a value of {model.dtype}"))
    return converted(tensor, model.dtype)


def split_aux(result: Any, has_aux: bool) -> tuple[Any, tuple[Any, ...]]:
    if not has_aux:
        return result, ()
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise DTypeError(located("with has_aux=True, the function must return a pair: (result, aux)"))
    return result[0], (result[1],)


def flatten_non_none(nest: Any) -> list[Any]:
    return [leaf for leaf in leaves_of(nest) if leaf is not None]


def unflatten_non_none(nest: Any, leaves: Sequence[Any]) -> Any:
    rest = iter(leaves)
    return map_leaves(lambda leaf: None if leaf is None else next(rest), nest)


class Model:
    """One of the user's objects among the differentiated arguments. The function gets the object itself."""

    def __init__(self, value: Any, arrays: list[Tensor], rebuild: Callable[[Sequence[Any]], Any]) -> None:
        self.value, self.arrays = value, arrays
        #: Makes an object like it from a value for each of the arrays.
        self.rebuild = rebuild


class _Source(NamedTuple):
    """A differentiated array, as the tape knows it."""

    tensor: Tensor
    #: If it is a model's array: the views that lead from `tensor` to it.
    views: Sequence[Callable[[Tensor], Tensor]] | None = None

    def finished(self, g: Cotangent | None) -> Tensor | None:
        """A model's array that the result does not depend on, such as a cache, has no gradient."""
        if g is None and self.views is not None:
            return None
        return identity_copy(
            functools.reduce(lambda x, view: view(x), self.views or (), instantiate_zeros(g, self.tensor))
        )


class _Recording(NamedTuple):
    """One call of a function, recorded on a tape that watches some of its arguments."""

    tape: Tape
    #: The differentiated arguments as the caller passed them, and their leaves as the tape knows them.
    primals: Any
    inputs: list[_Source]
    #: What the function returned, and its leaves as the tape knows them.
    result: Any
    outputs: list[Tensor]
    #: The auxiliary result, if there is one.
    aux: tuple[Any, ...]

    def gradients(self, y: Tensor, mask: Tensor | None = None) -> list[Any]:
        """The gradients of the sum of `y`, or of just the elements that `mask` selects."""
        seed = Cotangent(filled(y.shape, 1, y.dtype), mask)
        found = backward_pass(self.tape.steps, [(contents_of(y), seed)], [contents_of(x.tensor) for x in self.inputs])
        return list(map(_Source.finished, self.inputs, found))

    def shaped(self, gradients: Sequence[Any]) -> Any:
        """Puts a value for each input into the structure of the differentiated arguments."""
        rest = iter(gradients)

        def part(leaf: Any) -> Any:
            if type(leaf) is Model:
                return leaf.rebuild([next(rest) for _ in leaf.arrays])
            return None if leaf is None else next(rest)

        return map_leaves(part, self.primals)


def _watch_in_place(array: Tensor, tape: Tape, before: dict[Cell, tuple[Contents, Contents]]) -> _Source:
    """Gives an array a value of its own for the tape, and leaves it the same array. `before` gets both values."""
    if isinstance(array, Variable):
        tape.watch_variable(array)
        return _Source(tensor_of(array._anchor), ())
    views: list[Any] = []
    cell = array._cell
    while array._link:
        views, array = [array._link.read, *views], array._link.parent
    if cell not in before:
        old = contents_of(array)
        with under(cell.predicate if cell.trace is open_trace() else None):
            before[cell] = old, contents_of(identity_copy(array))
        cell.replace(before[cell][1])
        tape.track(cell.contents)
    return _Source(tensor_of(before[cell][1]), views)


def _record_call(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], argnums: Argnums, has_aux: bool
) -> _Recording:
    numbers = argnums if isinstance(argnums, tuple) else (argnums,)
    if any(not -len(args) <= number < len(args) for number in numbers):
        raise DTypeError(located(f"argnums is {argnums}, but the call has {len(args)} positional arguments"))
    places = [number % len(args) for number in numbers]
    if len(set(places)) < len(places):
        raise InvalidArgumentError(located(f"argnums {argnums} names an argument twice"))
    primals = tuple(args[place] for place in places) if isinstance(argnums, tuple) else args[argnums]
    tape, inputs, trace = Tape(), list[_Source](), open_trace()
    watched: list[tuple[Any, Tensor]] = []
    before: dict[Cell, tuple[Contents, Contents]] = {}

    def watch(place: int, leaf: Any) -> Any:
        if type(leaf) is Model:
            inputs.extend(_watch_in_place(array, tape, before) for array in leaf.arrays)
        if leaf is None or type(leaf) is Model:
            return leaf
        check_differentiable(leaf, f"argument {place}")
        inputs.append(_Source(x := identity_copy(as_tensor(leaf))))
        tape.track(contents_of(x))
        watched.append((leaf, with_weak_type_of(leaf, x)))
        return watched[-1][1]

    given = list(args)
    for place in places:
        given[place] = map_leaves(functools.partial(watch, place), args[place])
    originals = [contents_of(leaf) if type(leaf) is Traced else None for leaf, _ in watched]
    first = len(trace.all_nodes)
    with tape:
        result, aux = split_aux(fn(*given, **kwargs), has_aux)
        for leaf in flatten_non_none(result):
            if not is_numeric(leaf):
                raise DTypeError(located(f"cannot differentiate a result that holds a {type(leaf).__name__}"))
        outputs = [identity_copy(as_tensor(leaf)) for leaf in flatten_non_none(result)]
    for cell, (unwatched, new) in before.items():
        if cell.contents == new:
            cell.replace(unwatched)
    used = {value for node in trace.all_nodes[first:] for value in node.inputs}
    for (leaf, stand_in), old in zip(watched, originals, strict=True):
        if old and (
            contents_of(leaf) != old or (stand_in._cell.is_written and (old in used or originals.count(old) > 1))
        ):
            raise TraceError(
                located("it writes to a differentiated array that it also reaches by another name. Pass a copy")
            )
    for leaf, stand_in in watched:  # The function's writes to its arguments must reach the caller's tensors.
        if stand_in._cell.is_written and isinstance(leaf, Tensor) and not isinstance(leaf, Variable):
            assign(leaf, stand_in)
    return _Recording(tape, primals, inputs, result, outputs, aux)


def value_and_grad(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], *, argnums: Argnums, has_aux: bool
) -> Any:
    run = _record_call(fn, args, kwargs, argnums, has_aux)
    if not is_numeric(run.result) or run.outputs[0].shape or run.outputs[0].dtype.kind != "f":
        found = run.outputs[0]._spec if is_numeric(run.result) else f"a {type(run.result).__name__}"
        advice = "Use has_aux=True for more results" if isinstance(run.result, tuple) else "Sum it, or use ff.jacobian"
        raise TraceError(located(f"a gradient needs a real scalar result, but the function gives {found}. {advice}"))
    (value,) = run.outputs
    gradients = run.shaped(run.gradients(value))
    return (value, *run.aux) if has_aux else value, gradients


def grad(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], *, argnums: Argnums, has_aux: bool
) -> Any:
    value, gradients = value_and_grad(fn, args, kwargs, argnums=argnums, has_aux=has_aux)
    return (gradients, value[1]) if has_aux else gradients


def jvp(fn: Callable[..., Any], args: Sequence[Any], _kwargs: Mapping[str, Any], *, has_aux: bool) -> Any:
    primals, tangents = args
    run = _record_call(fn, primals, {}, tuple(range(len(primals))), has_aux)
    given = flatten_non_none(leaves_like(tangents, primals, "the tangents", "the primals"))
    seeds = [
        (contents_of(x), conform_to_primal(t, x, "a tangent")) for (x, _), t in zip(run.inputs, given, strict=True)
    ]
    found = forward_pass(run.tape.steps, seeds, [traced_value(y) for y in run.outputs])
    results = [identity_copy(zeros_like(y) if t is None else t) for t, y in zip(found, run.outputs, strict=True)]
    return run.result, unflatten_non_none(run.result, results), *run.aux


def vjp(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], *, argnums: Argnums, has_aux: bool
) -> Any:
    """Gives the result, the graph of the backward pass, its residuals, and any aux result.

    The graph takes a cotangent for each inexact leaf of the result, and then the residuals.
    """
    run = _record_call(fn, args, kwargs, argnums, has_aux)
    outputs, sources = list(filter(is_inexact, run.outputs)), [contents_of(x.tensor) for x in run.inputs]

    def backward(*cotangents: Tensor) -> list[Any]:
        seeds = [(contents_of(y), Cotangent(g)) for y, g in zip(outputs, cotangents, strict=True)]
        return list(map(_Source.finished, run.inputs, backward_pass(run.tape.steps, seeds, sources)))

    graph, residuals = with_own_views(trace_body(backward, [y._spec for y in outputs], "a gradient"), "a gradient")
    return run.result, graph, list(map(identity_copy, residuals)), *run.aux


def jacobian(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], *, argnums: Argnums, has_aux: bool
) -> Any:
    run = _record_call(fn, args, kwargs, argnums, has_aux)

    def rows_of(y: Tensor) -> Any:
        if y.dtype.kind != "f":
            raise DTypeError(located(f"a Jacobian needs real floating-point results, not {y.dtype}"))
        if not y.ndim:
            return run.shaped(run.gradients(y))
        places = as_tensor(np.arange(y.size))

        def row(place: Tensor) -> list[Tensor]:
            # Seed with a mask rather than a one-hot vector, so an infinite slope in one row puts no NaN in the others.
            return run.gradients(y, (places == place).reshape(y.shape))

        rows = vmap_flat(row, [BatchedTensor(places, 0)], "a gradient")
        return run.shaped([x.with_batch_axis(y.size).reshape(y.shape + x.spec.shape).copy() for x in rows])

    result = unflatten_non_none(run.result, list(map(rows_of, run.outputs)))
    return (result, *run.aux) if has_aux else result


def hessian(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], *, argnums: Argnums, has_aux: bool
) -> Any:
    def first(*args: Any, **kwargs: Any) -> Any:
        return jacobian(fn, args, kwargs, argnums=argnums, has_aux=has_aux)

    # Use reverse mode twice, since a custom gradient has no forward mode.
    return jacobian(first, args, kwargs, argnums=argnums, has_aux=has_aux)

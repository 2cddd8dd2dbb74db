"""The public derivatives and `vmap`. Called directly they are compiled; within a trace they are inlined."""

import contextlib
import functools
import inspect
import itertools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from fusedflow._base.locations import located, numpy_errors
from fusedflow._base.structure import leaves_like, map_leaves
from fusedflow._frontend.capture.core import constant_object, follow, followed, opened
from fusedflow._frontend.capture.library import Native, transparent
from fusedflow._frontend.capture.models import is_model, passing_on_stores, watching_models
from fusedflow._frontend.capture.values import Held
from fusedflow._frontend.control import mapping
from fusedflow._frontend.ops.rules import filled
from fusedflow._frontend.tracing.recording import recording_graph
from fusedflow._frontend.tracing.tensor import Tensor, as_tensor
from fusedflow._frontend.tracing.trace import current_trace
from fusedflow._frontend.transforms import custom, derivatives
from fusedflow._frontend.transforms.bodies import inline
from fusedflow._frontend.transforms.derivatives import (
    Argnums,
    Model,
    check_differentiable,
    conform_to_primal,
    flatten_non_none,
    split_aux,
    unflatten_non_none,
)
from fusedflow._ir.graph import DataflowGraph
from fusedflow._jit.function import Function, is_found_by_name, own_function, settings_of, shared_function, title_of
from fusedflow._jit.tape import new_recorder
from fusedflow.errors import DTypeError

AnyFunction = Callable[..., Any]
P = ParamSpec("P")
R = TypeVar("R")


class _Transformed:
    """Calls `transform(fn, args, kwargs, **options)` with its own arguments. Unlike a closure, it pickles."""

    def __init__(self, transform: AnyFunction, fn: AnyFunction, **options: Any) -> None:
        if not callable(fn):
            raise DTypeError(located(f"{transform.__name__} needs a function, not {type(fn).__name__}"))
        functools.update_wrapper(self, fn, updated=())
        self.__name__ = f"{transform.__name__}({title_of(fn)})"
        self._transform, self._options = transform, options
        self.__wrapped__ = fn

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # The transform copies the containers that it looks into. The function gets the others as they are.
        given = [opened(arg) if self._transforms(place, len(args)) else Held(arg) for place, arg in enumerate(args)]
        named = {name: opened(arg) if self._transforms(None, 0) else Held(arg) for name, arg in kwargs.items()}

        def call(*copies: Any, **kwargs: Any) -> Any:
            copies = tuple(map(_released, copies))
            with passing_on_stores(args, copies) if "argnums" in self._options else contextlib.nullcontext():
                result = follow(self.__wrapped__, *copies, **{k: _released(v) for k, v in kwargs.items()})
            return opened(result)

        call.__name__ = title_of(self.__wrapped__)
        if self._transform not in (derivatives.grad, derivatives.value_and_grad):
            return self._transform(call, tuple(given), named, **self._options)
        with watching_models() as as_model:
            given = map_leaves(lambda leaf: as_model(leaf) if is_model(leaf) else leaf, given)
            return self._transform(call, tuple(given), named, **self._options)

    def _transforms(self, place: int | None, count: int) -> bool:
        """Whether the argument at this place, or with None one that is passed by name, is differentiated or mapped."""
        if (argnums := self._options.get("argnums")) is not None:
            return place is not None and any(number in (place, place - count) for number in np.ravel(argnums))
        axes = self._options.get("in_axes", 0)
        is_listed = isinstance(axes, tuple | list) and len(axes) == count
        return place is None or (axes[place] if is_listed else axes) is not None


def _released(value: Any) -> Any:
    if type(value) is Held:
        return value.value
    return map_leaves(lambda leaf: leaf.value if type(leaf) is Model else leaf, value)


transparent(_Transformed.__call__)


def _compiled(transformed: _Transformed) -> Function[Any, Any]:
    return Function(transformed, settings_of(transformed.__wrapped__))


def _derivative(
    transform: AnyFunction, fn: AnyFunction, argnums: int | Sequence[int], has_aux: bool
) -> Function[Any, Any]:
    with numpy_errors():
        numbers: Argnums = (
            tuple(map(operator.index, argnums)) if isinstance(argnums, Sequence) else operator.index(argnums)
        )
    transformed = _Transformed(transform, fn, argnums=numbers, has_aux=has_aux)
    # With the function's own parameters a call needs no binding, and an argument can be passed by name. Counting from
    # the end, though, needs the arguments as they were passed.
    if np.min(numbers, initial=0) == 0:
        with contextlib.suppress(ValueError):
            transformed.__signature__ = inspect.signature(fn)  # type: ignore[attr-defined]
    return _compiled(transformed)


def grad(fn: Callable[P, Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function[P, Any]:
    """Makes a function that gives the gradient of `fn`, whose result is a real scalar, nested as the argument is.

    Args:
        argnums: the positional argument to differentiate, or several, for a tuple of gradients.
        has_aux: `fn` returns `(scalar, aux)`, and the new function `(gradient, aux)`.

    Example:
        >>> ff.grad(lambda x: np.sum(x**2))(np.array([1.0, 2.0]))
        array([2., 4.])
    """
    return _derivative(derivatives.grad, fn, argnums, has_aux)


def value_and_grad(fn: Callable[P, Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function[P, Any]:
    """Like `grad`, but the new function returns `(what fn returns, gradient)`."""
    return _derivative(derivatives.value_and_grad, fn, argnums, has_aux)


def jacobian(fn: Callable[P, Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function[P, Any]:
    """Makes a function that gives the derivatives of each result by each differentiated array, result axes first."""
    return _derivative(derivatives.jacobian, fn, argnums, has_aux)


def hessian(fn: Callable[P, Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function[P, Any]:
    """Makes a function that gives all second derivatives: the Jacobian of the Jacobian."""
    return _derivative(derivatives.hessian, fn, argnums, has_aux)


def vmap(fn: Callable[P, Any], in_axes: Any = 0, out_axes: Any = 0) -> Function[P, Any]:
    """Makes a function that applies `fn` to each slice of its arguments and stacks the results, as one program.

    Args:
        in_axes: the axis to map, or None for an argument that every slice shares. It may be a tuple with one entry
            for each positional argument, and may follow their nesting. Keyword arguments are mapped along axis 0.
        out_axes: where the new axis goes in the results, in the same form.

    Example:
        >>> ff.vmap(np.dot, in_axes=(0, None))(np.eye(2), np.array([3.0, 4.0]))
        array([3., 4.])
    """
    return _compiled(_Transformed(mapping.vmap, fn, in_axes=in_axes, out_axes=out_axes))


def jvp(fn: AnyFunction, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> Any:
    """Differentiates in forward mode. Returns `(fn(*primals), its derivative along tangents)`, then any aux result."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise DTypeError(located("jvp takes its primals and tangents as tuples, with an entry for each argument"))
    return shared_function(_jvp, fn)(fn, tuple(primals), tuple(tangents), bool(has_aux))


def _jvp(fn: AnyFunction, primals: Any, tangents: Any, has_aux: bool) -> Any:
    return _Transformed(derivatives.jvp, fn, has_aux=opened(has_aux))(primals, tangents)


class _Backward:
    """The compiled backward pass of one capture of `vjp`. It takes the cotangents and the residuals."""

    __slots__ = ("function",)

    def __init__(self, graph: DataflowGraph, fn: AnyFunction) -> None:
        def run(cotangents: Sequence[Any], residuals: Sequence[Any]) -> list[Tensor]:
            models = [filled(node.specs[0].shape, 0, node.specs[0].dtype) for node in graph.inputs[: len(cotangents)]]
            seeds = [conform_to_primal(g, y, "a cotangent") for g, y in zip(cotangents, models, strict=True)]
            return inline(graph, [*seeds, *map(as_tensor, residuals)])

        self.function = own_function(run, settings_of(fn))


def _vjp(fn: AnyFunction, primals: Any, has_aux: bool) -> Any:
    transformed = _Transformed(derivatives.vjp, fn, argnums=tuple(range(len(primals))), has_aux=opened(has_aux))
    result, graph, *rest = transformed(*primals)
    return result, constant_object(_Backward(graph, fn)), *rest


transparent(_jvp, _vjp)


def vjp(fn: AnyFunction, *primals: Any, has_aux: bool = False) -> Any:
    """Differentiates in reverse mode. Returns `(fn(*primals), pullback)`, then any aux result.

    `pullback(cotangent)` takes the structure of the result, and gives a tuple with a cotangent for each primal.
    """
    for place, primal in enumerate(primals):
        for leaf in flatten_non_none(primal):
            check_differentiable(leaf, f"argument {place}")
    if current_trace() is None and recording_graph(primals):
        return _vjp_in_graph(fn, primals, has_aux)
    nesting = map_leaves(lambda leaf: None if leaf is None else 0, primals)
    result, backward, residuals, *aux = shared_function(_vjp, fn)(fn, primals, bool(has_aux))
    is_inexact = [np.result_type(getattr(y, "dtype", y)).kind in "fc" for y in flatten_non_none(result)]

    def pullback(cotangent: Any) -> Any:
        seeds = flatten_non_none(leaves_like(cotangent, result, "the cotangents", "the function's result"))
        return unflatten_non_none(nesting, backward.function(list(itertools.compress(seeds, is_inexact)), residuals))

    return result, Native(pullback), *aux


def _vjp_in_graph(fn: AnyFunction, primals: Any, has_aux: bool) -> Any:
    """A graph's sizes may not be known yet, so its backward pass is left to the graph's own tape."""
    recorder = new_recorder(primals, watches_variables=False)
    sources = [recorder.stand_in(leaf) for leaf in flatten_non_none(primals)]
    with recorder:
        compiled = fn if isinstance(fn, Function) else Function(fn, settings_of(fn))
        result, aux = split_aux(compiled(*unflatten_non_none(primals, sources)), has_aux)
        targets = flatten_non_none(result)

    def pullback(cotangent: Any) -> Any:
        seeds = flatten_non_none(leaves_like(cotangent, result, "the cotangents", "the function's result"))
        pairs = [(y, g) for y, g in zip(targets, seeds, strict=True) if isinstance(y, Tensor)]
        return unflatten_non_none(primals, recorder.gradients(pairs, sources, zeros=True))

    return result, Native(pullback), *aux


def custom_gradient(f: Callable[P, tuple[R, *tuple[AnyFunction, ...]]]) -> Callable[P, R]:
    """Gives a function its own gradient. `f` returns `(result, gradient function)`.

    The gradient function takes a cotangent for each array in the result, and gives one for each array among the
    positional arguments. If it takes `variables=`, it is handed the trainable variables that `f` reads, if any, and
    must then return `(cotangents of the arguments, cotangents of the variables)`.

    Forward mode transposes that function, unless `f` returns a third item: a function from the positional arguments'
    tangents to the result's.

    Example:
        >>> rounded = ff.custom_gradient(lambda x: (np.round(x), lambda g: g))
        >>> float(ff.grad(rounded)(1.4))
        1.0
    """
    return _CustomGradient(f)


class _CustomGradient:
    def __init__(self, f: AnyFunction) -> None:
        self._transformed = _Transformed(_with_followed_rule, f)
        functools.update_wrapper(self, f, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        in_graph = current_trace() is None and recording_graph((args, kwargs))
        return (_compiled(self._transformed) if in_graph else self._transformed)(*args, **kwargs)

    def __get__(self, instance: Any, _owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        return self.__qualname__ if is_found_by_name(self) else (custom_gradient, (self._transformed.__wrapped__,))  # type: ignore[attr-defined]


def _with_followed_rule(fn: AnyFunction, args: Any, kwargs: dict[str, Any]) -> Any:
    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        returned = fn(*args, **kwargs)
        has_rule = isinstance(returned, tuple) and len(returned) > 1 and all(map(callable, returned[1:]))
        return (returned[0], *map(followed, returned[1:])) if has_rule else returned

    return custom.custom_gradient(call, args, kwargs)


_with_followed_rule.__name__ = "custom_gradient"
transparent(_CustomGradient.__call__)

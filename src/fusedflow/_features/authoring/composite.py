"""`composite_op`: an op made from array code, which is captured like any function and fuses with what is round it."""

import functools
from collections.abc import Callable
from typing import Any, overload

from fusedflow._base.structure import leaves_of, map_leaves, with_leaves
from fusedflow._features.authoring.capturing import captured_alone
from fusedflow._features.authoring.user_op import UserOp
from fusedflow._frontend.capture.core import Capture, current_capture, followed
from fusedflow._frontend.capture.policy import Mode
from fusedflow._frontend.capture.values import RaisedError
from fusedflow._frontend.tracing.recording import recordable
from fusedflow._frontend.tracing.tensor import Tensor, as_tensor, exact_snapshot, is_numeric
from fusedflow._frontend.tracing.trace import current_trace
from fusedflow._frontend.transforms.bodies import inline
from fusedflow._frontend.transforms.custom import with_rules
from fusedflow._ir.op import Rule
from fusedflow._jit.attempt import call_within_trace


class CompositeOp(UserOp):
    """The op that `composite_op` returns."""

    def __init__(self, fn: Any, implements: Any, name: str | None, **rules: Rule | None) -> None:
        super().__init__(fn, name, implements, compiles_body=False, **rules)

    def _bind_and_apply(self, args: Any, kwargs: Any) -> Any:
        if any(self._rules.values()):
            return super()._bind_and_apply(args, kwargs)
        return map_leaves(lambda leaf: as_tensor(leaf) if is_numeric(leaf) else leaf, self._run(*args, **kwargs))

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            if current_trace() and not current_capture():
                return self._in_graph(args, kwargs)
            result = followed(self._fn)(*args, **kwargs)
            return map_leaves(lambda y: exact_snapshot(y) if isinstance(y, Tensor) and y._link else y, result)
        except Exception as error:
            (error.error if isinstance(error, RaisedError) else error).add_note(f"  in the op {self._name}")
            raise

    def _in_graph(self, args: Any, kwargs: Any) -> Any:
        """A user's graph has no capture in progress. One of the body alone gives it native loops."""
        operands, results = [leaf for leaf in leaves_of((args, kwargs)) if isinstance(leaf, Tensor)], []

        def body(capture: Capture, parameters: list[Tensor]) -> list[Tensor]:
            rest = iter(parameters)
            given, named = map_leaves(lambda leaf: next(rest) if isinstance(leaf, Tensor) else leaf, (args, kwargs))
            results.append(followed(self._fn)(*given, **named))
            return list(map(as_tensor, leaves_of(results[-1])))

        graph = captured_alone(body, [x._spec for x in operands], Mode.WHOLE)
        if graph is None:  # It may use variables. If it has a fault, this raises the error.
            return call_within_trace(self._fn, args, kwargs)
        return with_leaves(results[-1], inline(graph, list(map(as_tensor, operands))))

    def _apply(self, inputs: tuple[Any, ...], attrs: dict[str, Any]) -> Any:
        operands: list[Tensor] = list(map(as_tensor, inputs))
        result = self._run(*operands, **attrs)
        rules = self._bound_rules(attrs)
        return with_leaves(result, with_rules(self._name, list(map(as_tensor, leaves_of(result))), operands, **rules))

    def _dispatcher(self, original: Any) -> Callable[..., Any]:
        """Without rules it has no attributes, and so takes whatever the function that it implements does."""
        if any(self._rules.values()):
            return super()._dispatcher(original)
        return recordable(self._name)(self._run)


@overload
def composite_op(fn: Callable[..., Any], **rules: Any) -> CompositeOp: ...
@overload
def composite_op(fn: None = None, **rules: Any) -> Callable[[Callable[..., Any]], CompositeOp]: ...
def composite_op(  # type: ignore[misc]
    fn: Callable[..., Any] | None = None,
    *,
    gradient: Rule | None = None,
    jvp: Rule | None = None,
    implements: Callable[..., Any] | None = None,
    name: str | None = None,
) -> Any:
    """Makes an op from array code or an `ff.function`. Without rules, its derivatives are those of its body.

    Args:
        gradient: `gradient(g, y, *inputs, **attrs)` is array code that returns a cotangent, or None, for each input.
        jvp: `jvp(tangents, y, *inputs, **attrs)` returns the tangent, if that cannot be derived from the gradient.
        implements: a function, or a method of one object, that should dispatch to this op.
        name: the op's name. The default is the function's.

    Example:
        >>> @ff.composite_op(gradient=lambda g, y, x: g * x / np.maximum(y, 1e-300))
        ... def length(x):
        ...     return np.sqrt(np.sum(x * x))
        >>> ff.grad(length)(np.zeros(2))
        array([0., 0.])
    """
    make = functools.partial(CompositeOp, gradient=gradient, jvp=jvp, implements=implements, name=name)
    return make if fn is None else make(fn)

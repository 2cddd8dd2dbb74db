"""`custom_gradient`. An identity op on the function's results carries the user's rule, and hides the ops behind it."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

from fusedflow._base.contexts import setting
from fusedflow._base.locations import located
from fusedflow._base.structure import leaves_of, map_leaves, with_leaves
from fusedflow._base.walks import postorder
from fusedflow._frontend.ops.rules import Axes, Cotangent, all_batched
from fusedflow._frontend.tracing.tape import FullTape, active_tapes, is_inexact, key_of
from fusedflow._frontend.tracing.tensor import Tensor, apply_multiple, as_tensor, contents_of, identity_copy, is_numeric
from fusedflow._frontend.tracing.trace import current_trace
from fusedflow._frontend.tracing.weak import with_weak_type_of
from fusedflow._frontend.transforms.batching import BatchedTensor, vmap_flat
from fusedflow._frontend.transforms.bodies import inline, trace_body
from fusedflow._frontend.transforms.reverse import conform_cotangents, instantiate_zeros, tensor_of
from fusedflow._ir.op import Op
from fusedflow.errors import DTypeError, InvalidArgumentError, NoGradientError

# A rule that calls its own function would be traced forever. Each level allows one more order of derivative.
_DEEPEST_RULE = 4
_RULE_DEPTH = ContextVar("fusedflow_rule_depth", default=0)

#: Takes the results' cotangents, followed by the rule's captured values, and returns a cotangent for each source.
Backward = Callable[..., Sequence[Tensor]]


def custom_gradient(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = getattr(fn, "__name__", "the function")

    def is_array(leaf: Any) -> bool:
        return is_numeric(leaf) and not isinstance(leaf, int)

    leaves = leaves_of(args)
    sources = [identity_copy(as_tensor(leaf)) for leaf in leaves if is_array(leaf)]
    rest = iter(sources)

    given = map_leaves(lambda leaf: with_weak_type_of(leaf, next(rest)) if is_array(leaf) else leaf, args)
    with FullTape(watches_variables=True) as tape:
        returned = fn(*given, **kwargs)
        if not isinstance(returned, tuple) or len(returned) != 2 or not callable(returned[1]):
            raise DTypeError(located(f"{name} has a custom gradient, so it must return (result, gradient function)"))
        result, rule = returned
        outputs = [identity_copy(as_tensor(leaf)) for leaf in leaves_of(result)]
    if current_trace() is None and not active_tapes():
        return with_leaves(result, outputs)

    takes_variables = any(
        p.name == "variables" or p.kind is p.VAR_KEYWORD for p in inspect.signature(rule).parameters.values()
    )
    variables = list(tape.variables) if takes_variables else []
    arrays = len(sources)
    sources += [tensor_of(variable._anchor) for variable in variables]

    def backward(*cotangents: Tensor) -> list[Tensor]:
        if variables:
            of_arguments, of_variables = rule(*cotangents, variables=list(variables))
        else:
            of_arguments, of_variables = rule(*cotangents), []
        parts = leaves_of(of_arguments) if arrays else []
        if len(parts) == len(leaves):
            parts = [part for part, leaf in zip(parts, leaves, strict=True) if is_array(leaf)]
        if len(parts) != arrays:
            message = f"the gradient of {name} must give one result for each of its {arrays} array arguments"
            raise InvalidArgumentError(located(f"{message}, but gave {len(parts)}"))
        found = conform_cotangents(name, [*parts, *of_variables], sources)
        return [instantiate_zeros(g, x) for g, x in zip(found, sources, strict=True)]

    others = _uncovered_inputs(tape, outputs, sources)
    backward_now, captured = _traced(backward, outputs) if current_trace() else (backward, [])
    op = _marker(name, backward_now, len(outputs), len(sources), len(others), len(captured))
    return with_leaves(result, apply_multiple(op, *outputs, *sources, *others, *captured))


def _uncovered_inputs(tape: FullTape, outputs: Sequence[Tensor], sources: Sequence[Tensor]) -> list[Tensor]:
    """The values other than `sources` that the outputs depend on. The user's rule gives no cotangents for these."""
    known = {key_of(contents_of(source)) for source in sources}
    made_from = {
        key_of(result): [operand for operand, active in zip(step.operands, step.active, strict=True) if active]
        for step in tape.steps
        for result in step.results
    }
    contents = {key_of(operand): operand for operands in made_from.values() for operand in operands}
    roots = [key_of(contents_of(output)) for output in outputs if is_inexact(output)]
    reached = postorder(roots, lambda key: map(key_of, made_from.get(key, ())), known)
    return [tensor_of(contents[key]) for key in reached if key not in made_from and key in contents]


def _traced(backward: Backward, outputs: Sequence[Tensor]) -> tuple[Backward, list[Tensor]]:
    """Traces the rule into a graph, so that the values it closes over become operands that `vmap` can batch."""
    try:
        if _RULE_DEPTH.get() == _DEEPEST_RULE:
            message = f"a custom gradient that calls its own function has only {_DEEPEST_RULE} orders of derivative"
            raise NoGradientError(located(message))
        with setting(_RULE_DEPTH, _RULE_DEPTH.get() + 1):
            graph, captured = trace_body(backward, [output._spec for output in outputs], "a custom gradient")
    except Exception as error:  # Defer the error until the gradient is requested.
        return functools.partial(_fail, error), []
    return lambda *operands: inline(graph, operands), captured


def _fail(error: Exception, *_: Any) -> NoReturn:
    raise error


def _marker(name: str, backward: Backward, results: int, sources: int, others: int, captured: int) -> Op:
    """Makes the identity op that carries the rule. The four counts are the lengths of its groups of operands."""
    first_other, first_captured = results + sources, results + sources + others

    def pullback(
        incoming: Sequence[Cotangent | None],
        outputs: Sequence[Tensor],
        operands: Sequence[Tensor],
        active: Sequence[bool],
    ) -> list[Any]:
        if any(active[first_other:first_captured]):
            advice = "Pass it as a positional argument; for a Variable, let the gradient function take variables="
            raise NoGradientError(
                located(f"the custom gradient of {name} does not cover a value that it uses. {advice}")
            )
        seeds = [instantiate_zeros(g, y) for g, y in zip(incoming, outputs, strict=True)]
        return [*[None] * results, *backward(*seeds, *operands[first_captured:]), *[None] * (others + captured)]

    def batch(inputs: Sequence[Tensor], axes: Axes) -> tuple[list[Tensor], int]:
        def in_every_lane(*operands: Tensor) -> list[Tensor]:
            found = vmap_flat(backward, [BatchedTensor(operand, 0) for operand in operands], "a custom gradient")
            return [lanes.with_batch_axis(len(operands[0])) for lanes in found]

        return apply_multiple(
            _marker(name, in_every_lane, results, sources, others, captured), *all_batched(inputs, axes)
        ), 0

    def jvp(*_: Any) -> NoReturn:
        raise NoGradientError(located(f"{name} has a custom gradient, which is for reverse mode only. Use ff.vjp"))

    def first(*operands: Any) -> tuple[Any, ...]:
        return operands[:results]

    blocked = {*range(results), *range(first_captured, first_captured + captured)}
    return Op(name, first, first, marker=True, pullback=pullback, blocked=blocked, jvp=jvp, batch=batch)

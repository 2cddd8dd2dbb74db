"""`ff.rewrite`: a rewrite whose pattern and replacement are array code.

The pattern is traced once on its example, which gives a template that finds likely operands. It is then traced again on
those, and matches only if that gives exactly the nodes that are there.
"""

import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fusedflow._base.locations import located, user_location
from fusedflow._base.sizes import need_fixed_sizes
from fusedflow._compiler.passes.common_subexpressions import attribute_key
from fusedflow._compiler.passes.identity import changes_nothing
from fusedflow._frontend.ops.rules import lower_to_function
from fusedflow._ir.graph import Node, Value, make_node
from fusedflow._ir.op import Op
from fusedflow._ir.rewrites import Rewrite
from fusedflow._ir.spec import Spec
from fusedflow._ir.structural import BROADCAST, PARAMETER, uniform_constant
from fusedflow.errors import DTypeError, InvalidArgumentError

_COMMUTATIVE = (np.add, np.multiply, np.bitwise_and, np.bitwise_or, np.equal, np.not_equal)
# It stands for a call on some values, for `lower_to_function`.
_CALL = Op("rewrite", NotImplemented, lambda *_: ())

_Bindings = dict[Node, Value]


def _traced(function: Callable[..., Any], operands: Sequence[Value], model: Node) -> Value:
    call = make_node(_CALL, operands, {}, model.location, model.control, model.device)
    return contextvars.Context().run(lower_to_function, call, lambda *tensors: [function(*tensors)])[0]


def _bare(value: Value, stop: object = None) -> Value:
    while changes_nothing(value.node) or value.node.op is stop:
        value = value.node.inputs[value.position]
    return value


def _orders(node: Node) -> list[Sequence[Value]]:
    return [node.inputs, node.inputs[::-1]] if node.op.implements in _COMMUTATIVE else [node.inputs]


def _bindings(pairs: Sequence[tuple[Value, Value]], bound: _Bindings) -> Iterator[_Bindings]:
    """Matches each template with its value, by the names of ops alone, and yields the template's parameters."""
    if not pairs:
        yield bound
        return
    template, value, rest = _bare(pairs[0][0], BROADCAST), _bare(pairs[0][1], BROADCAST), pairs[1:]
    if template.node.op is PARAMETER:
        yield from _bindings(rest, {template.node: value} | bound)
    elif not template.node.inputs:
        yield from _bindings(rest, bound)
    elif (template.node.op.name, len(template.node.inputs)) == (value.node.op.name, len(value.node.inputs)):
        for inputs in _orders(value.node):
            yield from _bindings([*zip(template.node.inputs, inputs, strict=True), *rest], bound)


def _is_same(new: Value, old: Value) -> bool:
    new, old = _bare(new), _bare(old)
    if new == old or new.spec != old.spec:
        return new == old
    if (constant := uniform_constant(new)) is not None:
        return attribute_key(constant) == attribute_key(uniform_constant(old))
    a, b = new.node, old.node
    forms = [(x.node.op, x.position, attribute_key(tuple(x.node.attrs.items()))) for x in (new, old)]
    is_alike = a.op is not PARAMETER and forms[0] == forms[1] and len(a.inputs) == len(b.inputs)
    return is_alike and any(all(map(_is_same, a.inputs, inputs)) for inputs in _orders(b))


class PatternRewrite:
    """What `ff.rewrite` returns."""

    def __init__(self, pattern: Any, replacement: Any, name: str, example: Sequence[Any] | None) -> None:
        if not (callable(pattern) and callable(replacement) and isinstance(name, str)):
            raise DTypeError(located("rewrite takes a pattern and a replacement, which are functions, and a name"))
        parameters = inspect.signature(pattern).parameters.values()
        usual = [np.array([0.25, 0.5, 0.875]) + place for place, p in enumerate(parameters) if p.default is p.empty]
        self.pattern, self.replacement, self.name = pattern, replacement, name
        self.example = list(map(np.array, usual if example is None else example))
        self._place = make_node(_CALL, (), {}, user_location())

    @functools.cached_property
    def _rewrite(self) -> Rewrite:
        specs = (Spec(x.shape, x.dtype) for x in self.example)
        parameters = [self._place.derive(PARAMETER, spec=spec) for spec in specs]
        template = _bare(_traced(self.pattern, parameters, self._place))
        if not template.node.inputs or len(next(_bindings([(template, template)], {}))) < len(parameters):
            message = f"the pattern of {self.name!r} must compute something from all of its arguments"
            raise InvalidArgumentError(located(message, self._place.location))

        def rule(node: Node) -> Value | None:
            for bound in _bindings([(template, Value(node))], {}) if len(node.specs) == 1 else ():
                need_fixed_sizes()  # The user's functions are about to see them.
                operands = [bound[parameter.node] for parameter in parameters]
                if self._matches(operands, node):
                    return self._replaced(operands, node)
            return None

        return Rewrite(self.name, (template.node.op.name,), rule, is_early=True)

    def _matches(self, operands: Sequence[Value], node: Node) -> bool:
        try:
            return _is_same(_traced(self.pattern, operands, node), Value(node))
        except (TypeError, ValueError, IndexError):  # The pattern does not take operands of these shapes or dtypes.
            return False

    def _replaced(self, operands: Sequence[Value], node: Node) -> Value | None:
        try:
            new = _traced(self._or_decline, operands, node)
        except _DeclinedError:
            return None
        except Exception as error:
            error.add_note(
                located(f"  in the rewrite {self.name!r}, applied", node.location).replace("\n  at", " at", 1)
            )
            raise
        return new if new.spec == node.specs[0] else None

    def _or_decline(self, *operands: Any) -> Any:
        if (new := self.replacement(*operands)) is None:
            raise _DeclinedError
        return new

    def __repr__(self) -> str:
        return f"<rewrite {self.name}>"


class _DeclinedError(Exception):
    pass


def rewrite(
    pattern: Callable[..., Any], replacement: Callable[..., Any], name: str, *, example: Sequence[Any] | None = None
) -> PatternRewrite:
    """Makes a rewrite, for a plugin's hook `fusedflow_register_rewrites`. It must keep values, but for rounding.

    Args:
        pattern: array code. Wherever a graph computes the same from any arrays, the rewrite is tried.
        replacement: array code that takes the same arguments. It may return None to decline them.
        name: what `explain` calls it.
        example: arguments that the pattern takes. The default is a float64 vector for each.

    Example:
        >>> ff.rewrite(lambda x: np.sum(x * 2), lambda x: np.sum(x) * 2, "double after summing")
        <rewrite double after summing>
    """
    return PatternRewrite(pattern, replacement, name, example)

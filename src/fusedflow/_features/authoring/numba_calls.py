"""Calls of Numba's functions from kernels: an op's body, or an `njit` helper that a captured function calls."""

import inspect
import math
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fusedflow._compiler.backends.importing import import_numba
from fusedflow._features.authoring.capturing import captured_alone
from fusedflow._features.authoring.fingerprints import compiling_with_identity, names_reached
from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.numbers import as_computed, is_scalar, typed_scalar
from fusedflow._frontend.capture.policy import Mode
from fusedflow._frontend.capture.predicates import always_check
from fusedflow._frontend.capture.values import Number, is_constant
from fusedflow._frontend.ops.calls import call
from fusedflow._frontend.tracing.cells import Contiguity
from fusedflow._frontend.tracing.tape import is_tracked
from fusedflow._frontend.tracing.tensor import Tensor, Traced, as_tensor, contents_of, snapshot
from fusedflow._ir.op import Address
from fusedflow._ir.scalar.expr import INT64
from fusedflow._ir.spec import MACHINE_DTYPES, Spec
from fusedflow.errors import InvalidArgumentError

if TYPE_CHECKING:
    from fusedflow._compiler.backends.cpu.foreign_code import Native

# What a call is taken to cost, in instructions: for itself, and for each element that it is passed.
_CALL_WORK, _ELEMENT_WORK = 100, 4
# A helper gets its arrays in C order. With these it could tell, or a copy that it makes could turn out to be a view.
_LAYOUT_NAMES = frozenset(
    "as_strided ascontiguousarray asfortranarray ctypes flags nditer ravel reshape strides view".split()
)
_PYTHON_TYPES = {"b": bool, "i": int, "u": int, "f": float}
# A helper keeps the globals that it first saw, as it does when Python calls it.
_of_helpers = weakref.WeakKeyDictionary[Any, dict[Any, Any]]()


def backend() -> Any:
    import_numba()
    from fusedflow._compiler.backends.cpu import foreign_code

    return foreign_code


def slot_of(spec: Spec, is_array: bool) -> Any:
    return backend().Slot(spec.dtype.name, len(spec.shape) if is_array else None)


def compiled(dispatcher: Any, arguments: Sequence[Any], is_op: bool) -> "Native":
    constants = [argument for argument in arguments if not isinstance(argument, backend().Slot)]
    with compiling_with_identity([dispatcher, *constants]) as identity:
        return backend().native(dispatcher, arguments, identity, is_op)  # type: ignore[no-any-return]


def call_attributes(native: "Native", specs: Sequence[Spec], results: Sequence[Spec], order: Sequence[int]) -> Any:
    """The attributes of the call op, whose last output is the status. It takes the arguments in `order`."""
    sizes = tuple(size for spec in (*specs, *results) for size in spec.shape)
    count, places = len(specs) + len(results), [order.index(at) for at in range(len(specs))]
    arguments = (sizes or 0, Address(count), *map(Address, (*places, *range(len(specs), count))))
    work = _CALL_WORK + _ELEMENT_WORK * sum(math.prod(spec.shape) for spec in (*specs, *results))
    return {"function": native.function, "arguments": arguments, "outputs": (*results, Spec((), INT64)), "work": work}


def call_natively(native: "Native", operands: Sequence[Tensor], results: Sequence[Spec]) -> tuple[list[Any], Any]:
    """Records a call that writes to no argument. Gives its results, and whether it has succeeded."""
    attrs = call_attributes(native, [x._spec for x in operands], results, range(len(operands)))
    *found, status = call(attrs.pop("function"), attrs.pop("arguments"), *operands, **attrs)
    return found, status == 0


def call_helper(capture: Capture, helper: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Captures a call of an `njit` function. Gives NotImplemented if Python must make it."""
    try:
        bound = inspect.signature(helper.py_func).bind(*args, **kwargs)
    except TypeError:
        return NotImplemented
    bound.apply_defaults()
    tensors = [_as_operand(capture, value) for value in bound.args]
    operands = [x for x in tensors if x is not None]
    if bound.kwargs or not capture.policy.has_native_loops or any(is_tracked(contents_of(x)) for x in operands):
        return NotImplemented
    if not all(_is_passable(x, value) for x, value in zip(tensors, bound.args, strict=True)):
        return NotImplemented
    if not all(map(_is_in_c_order, operands)) and not _LAYOUT_NAMES.isdisjoint(names_reached([helper, *bound.args])):
        return NotImplemented
    capture.prologue.guard_identity(capture.heap.symbol(helper))
    arguments = tuple(
        v if x is None else slot_of(x._spec, not x._is_scalar) for x, v in zip(tensors, bound.args, strict=True)
    )
    if arguments not in (known := _of_helpers.setdefault(helper, {})):
        try:
            known[arguments] = compiled(helper, arguments, is_op=False)
        except backend().COMPILE_ERRORS:
            known[arguments] = None
    if (native := known[arguments]) is None or not native.is_pure or native.results is None:
        return NotImplemented
    written = [at for at, writes in enumerate(native.writes) if writes]
    is_aliased = any(
        operands[at]._cell.family() & x._cell.family() for at in written for x in operands if x is not operands[at]
    )
    specs = None if is_aliased else _result_specs(capture, helper, native, bound.args, tensors)
    if specs is None or any(sum(x is operands[at] for x in operands) > 1 for at in written):
        return NotImplemented

    order = [*written, *(at for at in range(len(operands)) if at not in written)]
    attrs = call_attributes(native, [x._spec for x in operands], specs, order)
    ordered = [operands[at] for at in order]
    *found, status = call(attrs.pop("function"), attrs.pop("arguments"), *ordered, updates=len(written), **attrs)
    always_check(status == 0, InvalidArgumentError, f"{helper.__name__} raised an error, or gave an unexpected array")
    for target, new in zip(ordered, found[: len(written)], strict=False):
        target[...] = new
    results = [
        snapshot(y) if slot.ndim else typed_scalar(y, [_PYTHON_TYPES[y.dtype.kind]])
        for y, slot in zip(found[len(written) :], native.results, strict=True)
    ]
    return tuple(results) if native.is_tuple else next(iter(results), None)


def _as_operand(capture: Capture, value: Any) -> Any:
    if type(value) is Traced and id(value) not in capture.tensor_typed:
        return value
    if not is_scalar(value) or len((number := as_computed(capture, value)).types) > 1:
        return None
    return as_tensor(number.tensor).astype(number.types[0])[()]


def _is_in_c_order(array: Tensor) -> bool:
    return array.size <= 1 or array._layout is Contiguity.DENSE


def _is_passable(operand: Any, value: Any) -> bool:
    if operand is None:
        return is_constant(value) or type(value).__name__ == "CPUDispatcher"
    return operand.dtype in MACHINE_DTYPES or operand.dtype.kind == "c"


def _result_specs(
    capture: Capture, helper: Any, native: "Native", args: Sequence[Any], tensors: Sequence[Any]
) -> list[Spec] | None:
    """Numba does not know shapes, so those of arrays come from capturing the helper's Python. Each call checks them."""
    slots = native.results or []
    if any(
        slot.ndim == 0 or ((slot.ndim is None and slot.dtype[0] in "c") or slot == ("uint64", None)) for slot in slots
    ):
        return None
    if not any(slot.ndim for slot in slots):
        return [Spec((), np.dtype(slot.dtype)) for slot in slots]
    fixed = [capture.plain(x) if type(x) is Number and type(x.value) is not float else x for x in args]
    is_fixed = [x is None or is_constant(value) for x, value in zip(tensors, fixed, strict=True)]

    def body(inner: Capture, parameters: list[Tensor]) -> list[Tensor]:
        rest = iter(parameters)
        given = [
            inner.heap.fixed(x, "an argument") if known else next(rest)
            for x, known in zip(fixed, is_fixed, strict=True)
        ]
        returned = inner.call(inner.heap.fixed(helper.py_func, helper.__name__), *given)
        parts = returned if native.is_tuple else [returned]
        return [y if type(y) is Traced else as_tensor(0) for y in parts]

    specs = [x._spec for x, known in zip(tensors, is_fixed, strict=True) if not known]
    graph = captured_alone(body, specs, Mode.STRICT)
    if graph is None or [len(y.spec.shape) for y in graph.outputs] != [slot.ndim or 0 for slot in slots]:
        return None
    return [Spec(y.spec.shape, np.dtype(slot.dtype)) for y, slot in zip(graph.outputs, slots, strict=True)]

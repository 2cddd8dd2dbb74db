"""Calls of NumPy. On traced values they become nodes, and on constants they are made at once."""

import functools
import operator
import types
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusedflow._base.locations import located
from fusedflow._base.sizes import Size, pinned
from fusedflow._base.structure import as_container, leaves_of, map_leaves, next_depth
from fusedflow._frontend.capture.containers import shallow_copy
from fusedflow._frontend.capture.core import Callback, Capture, Recipe, opened
from fusedflow._frontend.capture.handlers import handles, handles_instances
from fusedflow._frontend.capture.iterators import Counted, over_shape
from fusedflow._frontend.capture.numbers import as_computed, is_computed, is_scalar, promoted
from fusedflow._frontend.capture.objects import can_instantiate, is_mutable_class, lookup
from fusedflow._frontend.capture.policy import Mode
from fusedflow._frontend.capture.ragged import Ragged, as_ragged
from fusedflow._frontend.capture.shadows import gives_scalar
from fusedflow._frontend.capture.sources import base_of
from fusedflow._frontend.capture.step_numbers import fixed_length
from fusedflow._frontend.capture.values import (
    MISSING,
    Choice,
    Complex,
    Computed,
    Deferred,
    Flat,
    Held,
    Number,
    Range,
    describe,
    is_constant,
    is_tensor,
    map_operands,
    natively,
    unsupported,
)
from fusedflow._frontend.capture.weak_numbers import (
    checking_ints_fit,
    is_changing_int,
    storable,
    weak_int,
    with_typed_complexes,
    with_typed_ints,
)
from fusedflow._frontend.numpy.common import converted
from fusedflow._frontend.numpy.creation import CREATORS
from fusedflow._frontend.numpy.fallback import NeedsValuesError
from fusedflow._frontend.numpy.selections import Selection
from fusedflow._frontend.numpy.table import entry, scipy_function
from fusedflow._frontend.ops.elementwise import CAST, COMPLEX
from fusedflow._frontend.tracing.dispatch import LATE, NUMPY_FUNCTIONS
from fusedflow._frontend.tracing.tape import active_tapes, is_tracked
from fusedflow._frontend.tracing.tensor import (
    Tensor,
    Traced,
    apply,
    as_tensor,
    contents_of,
    exact_snapshot,
    wrap,
)
from fusedflow._frontend.tracing.weak import WeakFloat
from fusedflow._ir.graph import Node
from fusedflow._ir.spec import is_supported
from fusedflow.errors import TraceError

# NumPy's pure functions that do not hand arrays over, beside the creators.
_PURE = """dtype finfo iinfo issubdtype isdtype promote_types broadcast_shapes indices hanning hamming blackman bartlett
kaiser triu_indices tril_indices diag_indices"""
# These hand arrays over, but use files, print options or addresses.
_IMPURE = """save savez savez_compressed savetxt array2string array_str array_repr shares_memory may_share_memory"""
_PURE_PACKAGES = ("scipy.special", "scipy.linalg", "numpy.fft")
#: The methods of an array that work on one whose values are known, though no op stands for them.
METHODS_OF_KNOWN = ("compress", "choose", "tolist")
_DEFERRED_TO = sorted(
    set(dir(np.ndarray))
    - {*dir(object), *"__array__ __len__ __getitem__ __iter__ __module__ shape dtype ndim size".split()}
)
_NOT_UNIFORM = (np.power, np.float_power, np.ldexp, operator.pow, operator.ipow, operator.matmul, np.matmul)


@dataclass(frozen=True)
class Method:
    """A method by its name, so that one call serves a stand-in and the real array."""

    name: str

    @property
    def __name__(self) -> str:
        return f".{self.name}"

    def __call__(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, self.name)(*args, **kwargs)


@handles(opened)
def _opened(capture: Capture, _: Any, value: Any) -> Any:
    found = open_value(capture, value)
    if Ragged in map(type, leaves_of(found)):
        raise TraceError(located("a transform cannot take or give an array whose length depends on the data"))
    return found


def open_value(capture: Capture, value: Any, depth: int = 0, has_weak_ints: bool = False) -> Any:
    kind: Any = type(value)
    if is_constant(value) or is_tensor(value) or kind in (Held, Callback, Size):
        return value
    if has_weak_ints and is_changing_int(capture, value):
        return weak_int(capture, value)
    if kind is Number:
        return capture.inputs.number(value) if type(value.value) is float else capture.pin(value)
    if kind is Computed:
        if value.types == (float,):
            return wrap(contents_of(own := exact_snapshot(value.tensor)), own._cell.trace, own._layout, True, WeakFloat)
        return promoted(capture, value, [])
    if kind is Deferred:
        capture.deferral.refuse()
    if kind is Flat:
        return value.array.flatten()
    if kind is Range:
        return capture.plain(value)
    if kind is Complex:
        return apply(COMPLEX, *(as_computed(capture, part).tensor for part in (value.real, value.imag)))
    if kind is Choice and not capture.is_in_plain_code and all(is_scalar(x) for x in value.options):
        # A transform's result has one dtype, be it a number on one side of a branch and a Tensor on the other.
        first, *others = (open_value(capture, option) for option in value.options)
        return functools.reduce(
            lambda old, at: np.where(value.which == at + 1, others[at], old)[()], range(len(others)), first
        )
    if kind is Choice:
        unsupported("it gives NumPy a value, within a container, whose kind depends on a branch")
    if kind is slice:
        return slice(*open_value(capture, (value.start, value.stop, value.step)))
    if base_of(kind) not in (None, set, frozenset) or hasattr(kind, "__dataclass_fields__"):
        container = as_container(shallow_copy(capture, value)) if can_instantiate(kind) else None
        if container is None:
            unsupported(f"{describe(value)} cannot be taken apart")
        children = [open_value(capture, x, next_depth(depth), has_weak_ints) for x in container.children]
        return capture.make(container.rebuild(children))
    return _from_array_like(capture, value) if capture.heap.is_external(value) or id(value) in capture.made else value


def _from_array_like(capture: Capture, value: Any) -> Any:
    """The array that NumPy would make of an object that has no arithmetic of its own. Any other stays as it is."""
    kind, heap = type(value), capture.heap
    is_buffer = kind.__name__ in ("array", "bytearray", "memoryview") and kind.__module__ in ("array", "builtins")
    if not is_buffer and (issubclass(kind, type) or (method := lookup(capture, kind, "__array__")) is MISSING):
        return value
    # NumPy defers to an object's own operators, and to methods such as `sum`. A transform converts what it can.
    names = ["__array_ufunc__"] if capture.policy.mode is Mode.WHOLE or is_buffer else _DEFERRED_TO
    if any(name in vars(cls) for cls in kind.__mro__ for name in names):
        unsupported(
            f"{describe(value)} has behaviour of its own, which is not compiled. Convert it with np.asarray first"
        )
    if not is_buffer and type(method) is types.FunctionType and capture.policy.mode is not Mode.WHOLE:
        return capture.call(method, value)
    if not heap.is_external(value):
        return capture.call(method, value)
    return heap.adopt(capture.prologue.call(np.asarray, heap.symbol(value)), heap.label(value))


def converts_to_array(capture: Capture, value: Any) -> bool:
    return is_tensor(open_value(capture, value))


def _as_traced(capture: Capture, leaf: Any) -> Any:
    """An array that NumPy has made at once becomes a constant of the trace, so that it can be written to."""
    if type(leaf) is np.ndarray and is_supported(leaf.dtype):
        return exact_snapshot(as_tensor(leaf))
    if isinstance(leaf, np.ndarray) and not is_tensor(leaf):
        unsupported(f"it makes {describe(leaf)}, which is not compiled")
    return exact_snapshot(leaf) if type(leaf) is Tensor else leaf


def is_tensor_typed(capture: Capture, leaf: Any) -> bool:
    return is_tensor(leaf) and (id(leaf) in capture.tensor_typed or not issubclass(type(leaf), Traced | WeakFloat))


def traced_results(capture: Capture, result: Any, operands: list[Any], gives_tensors: bool = False) -> Any:
    """The stand-ins for what a function of NumPy's, or one of ours, has returned."""
    result = map_leaves(functools.partial(_as_traced, capture), result)
    if gives_tensors or any(is_tensor_typed(capture, leaf) for leaf in operands):
        for leaf in leaves_of(result):
            if is_tensor(leaf) and not any(leaf is operand for operand in operands):
                capture.tensor_typed[id(leaf)] = leaf
    return result


def call_numpy(capture: Capture, function: Any, ours: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls `ours`, the form of `function` for tensors. With no tensors and no `ours`, NumPy's own is called."""
    args, kwargs = with_typed_ints(capture, function, with_typed_complexes(capture, function, args, kwargs), kwargs)
    given, named = _without_deques(open_value(capture, (args, kwargs)))
    operands = leaves_of((given, named))
    if not all(is_tensor(x) or is_constant(x) or type(x) in (slice, type, Size) for x in operands):
        return capture.unknown(function, *args, **kwargs)
    if ours is None and any(map(is_tensor, operands)):
        ours = NUMPY_FUNCTIONS.get(function) or scipy_function(function) or functools.partial(_without_op, function)
    would_warn = _has_too_few_values(function, given, named)
    if capture.policy.mode is Mode.SPLIT and would_warn:
        unsupported("NumPy warns that there are too few values")
    first_node = len(capture.trace.nodes)
    try:
        with checking_ints_fit(args, kwargs):
            result = ours(*given, **named) if ours else natively(function, *map_leaves(pinned, given), **named)
        result = traced_results(capture, result, operands)
    except NeedsValuesError:
        if not capture.deferral or type(function) is Method:
            raise
        return capture.unknown(function, *args, **kwargs)
    if capture.policy.mode is Mode.SPLIT and any(map(_drops_imaginary_part, capture.trace.nodes[first_node:])):
        unsupported("NumPy warns that it discards an imaginary part")
    is_compacted = capture.hints.compacts and capture.may_branch and Selection in map(type, leaves_of(result))
    if is_compacted and not any(is_tensor_typed(capture, leaf) for leaf in operands):
        return map_leaves(lambda x: capture.call(compacted, x) if type(x) is Selection else x, result)
    sources = [x for x in operands if issubclass(type(x), Traced)]
    for place, leaf in enumerate(result) if isinstance(result, tuple | list) else [(None, result)]:
        if issubclass(type(leaf), Traced) and not any(leaf is x for x in sources):
            _note_recipe(capture, leaf, Recipe(function, given, named, place, False), sources)
    if _may_differ_in_type(capture, function, result, sources):
        # Those that would warn give scalars. They are not asked, since this may be a branch that is never taken.
        result._is_scalar = result._is_scalar if result._link else would_warn or gives_scalar(function, given, named)
    return result


def compacted(selection: Selection) -> Any:
    """Names the step from a selection to a ragged array. `compaction` has its handler."""
    raise NotImplementedError


def _without_deques(arguments: Any) -> Any:
    """NumPy takes a deque as it takes a list."""
    return map_leaves(lambda leaf: _without_deques(list(leaf)) if type(leaf) is deque else leaf, arguments, deque)


def _has_too_few_values(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    name = str(getattr(function, "name", None) or getattr(function, "__name__", ""))
    if name.removeprefix("nan") not in ("mean", "var", "std", "median") or not args or type(args[0]) is not Traced:
        return False
    return type(ddof := kwargs.get("ddof", 0)) is int and args[0].size <= ddof


def _drops_imaginary_part(node: Node) -> bool:
    return node.op is CAST and node.inputs[0].spec.dtype.kind == "c" and node.specs[0].dtype.kind in "iuf"


def _note_recipe(capture: Capture, array: Tensor, recipe: Recipe, sources: list[Tensor]) -> None:
    cells = {array._cell, *(array._cell.may_alias or ())}
    if any(source._cell in cells for source in sources):
        # An index may be written to before the view is made again.
        args, kwargs = map_operands(lambda x: x if x._cell in cells or x._is_scalar else exact_snapshot(x), recipe[1:3])
        recipe = recipe._replace(args=args, kwargs=kwargs, is_view=True)
    capture.recipes[id(array)] = array, recipe


def _may_differ_in_type(capture: Capture, function: Any, result: Any, sources: list[Tensor]) -> bool:
    """On 0-d and empty arrays, NumPy's functions follow no rule in giving scalars or 0-d arrays, so they are asked."""
    is_regular = isinstance(function, np.ufunc) or getattr(function, "__module__", "") == "_operator"
    if is_regular or type(result) is not Traced or result.ndim or is_tensor_typed(capture, result):
        return False
    is_new = not any(result is source for source in sources)
    return is_new and bool(sources) and all(type(x) is Traced and (not x.ndim or not x.size) for x in sources)


def _without_op(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    module = getattr(function, "__module__", None)
    return LATE.call_unlisted(function, f"{module}.{function.__name__}" if module else function.__name__, args, kwargs)


def is_numpy_function(function: Any) -> bool:
    """Whether a function written in Python is pure array code, or has an op from a plugin."""
    return function in NUMPY_FUNCTIONS or str(function.__module__).startswith(_PURE_PACKAGES)


@handles_instances(type(np.sum))
@handles(*(getattr(np, name) for name in _PURE.split()))
def numpy_function(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function is np.where or function is np.clip:
        args = _promote(capture, args[: function is np.where]) + _promote(capture, args[function is np.where :])
    return call_numpy(capture, function, None, args, kwargs)


@handles(np.allclose, np.array_equal, np.array_equiv)
def _test_of_arrays(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = call_numpy(capture, function, None, args, kwargs)
    return result if is_tensor_typed(capture, result) else capture.call(bool, result)


@handles(np.real, np.imag)
def _part(capture: Capture, function: Any, val: Any) -> Any:
    if type(val) in (Number, Computed, Complex):
        return capture.call(getattr, val, function.__name__)
    return call_numpy(capture, function, None, (val,), {})


handles(*(getattr(np, name) for name in _IMPURE.split()))(Capture.unknown)


@handles_instances(np.ufunc)
def _ufunc(capture: Capture, ufunc: np.ufunc, /, *args: Any, **kwargs: Any) -> Any:
    if all("O" in loop for loop in ufunc.types):  # It calls a Python function.
        return capture.unknown(ufunc, *args, **kwargs)
    if ufunc not in _NOT_UNIFORM and "dtype" not in kwargs:
        args = _promote(capture, args[: ufunc.nin]) + args[ufunc.nin :]
    return call_numpy(capture, ufunc, None, args, kwargs)


def _promote(capture: Capture, operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """Gives a dtype to the numbers that have no weak form as tensors, so that they need not be pinned."""

    def needs_dtype(x: Any) -> bool:
        return (type(x) is Computed and x.types != (float,)) or (type(x) is Number and type(x.value) is not float)

    if not any(map(needs_dtype, operands)) or not all(is_tensor(x) or is_scalar(x) or needs_dtype(x) for x in operands):
        return operands
    others = [0.0 if type(x) in (Number, Computed) else x for x in operands if not needs_dtype(x)]
    if len(operands) > 1 and not any(is_tensor(x) or isinstance(x, np.generic) for x in others):
        return operands
    return tuple(promoted(capture, x, others) if needs_dtype(x) else x for x in operands)


def array_operation(capture: Capture, function: Any, *operands: Any) -> Any:
    """An operator, of which some operand is NumPy's."""
    if function not in _NOT_UNIFORM:
        operands = _promote(capture, operands)
    return call_numpy(capture, function, lambda *xs: function(*(_strong(x) for x in xs)), operands, {})


def _strong(operand: Any) -> Any:
    return as_tensor(operand) if isinstance(operand, np.generic) and not is_tensor(operand) else operand


_FILLERS = (np.zeros, np.empty, np.ones, np.full, np.arange)


def of_computed_shape(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Makes an array whose size or start is computed, and otherwise gives None."""
    if function is np.arange and len(args) == 2 and not kwargs and (length := fixed_length(capture, *args)):
        return capture.call(operator.add, capture.call(np.arange, length), args[0])
    sizes = args if function is np.arange else args[0] if type(args[0]) is tuple else args[:1]
    if not capture.may_branch or not any(map(is_computed, sizes)):
        return None
    return capture.call(ragged_creator, function, *args, **kwargs)


def ragged_creator(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Names a creator's call with a computed size. `ragged_functions` has its handler."""
    raise NotImplementedError


def _register_creator(name: str, creator: Callable[..., Any]) -> None:
    ours = entry(name, creator)

    @handles(getattr(np, name))
    def create(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (
            function in _FILLERS
            and args
            and (ragged := of_computed_shape(capture, function, *args, **kwargs)) is not None
        ):
            return ragged
        is_convertible = (
            args
            and not is_tensor(args[0])
            and is_mutable_class(type(args[0]))
            and hasattr(args[0].__class__, "__array__")
        )
        if is_convertible and (args[1:] or kwargs):  # Its own `__array__` would be given the dtype.
            return capture.unknown(function, *args, **kwargs)
        dtype = kwargs.get("dtype", args[1] if args[1:] else None)
        if function in (np.array, np.asarray) and dtype is not None and args and type(args[0]) in (list, tuple):
            args = (_storable_items(capture, args[0], np.dtype(capture.plain(dtype))), *args[1:])
        made = call_numpy(capture, function, ours, args, kwargs)
        if is_tensor_typed(capture, made) and capture.is_in_plain_code and not active_tapes():
            return exact_snapshot(made)  # Given a Tensor, NumPy's creators give an array of its own.
        return made


for _name, _creator in CREATORS.items():
    _register_creator(_name, _creator)


@handles(*(kind for kind in set(np.sctypeDict.values()) if is_supported(np.dtype(kind))))
def _scalar_type(capture: Capture, kind: Any, value: Any = 0) -> Any:
    def cast(x: Any) -> Any:
        return converted(x, np.dtype(kind))[()] if leaves_of(x) != [x] or is_tensor(x) else natively(kind, x)

    return call_numpy(capture, kind, None if is_constant(value) else cast, (value,), {})


@handles(np.isscalar, np.iterable)
def _kind_test(capture: Capture, function: Any, value: Any) -> Any:
    if type(value) in (Number, Computed) or (is_tensor(value) and value._is_scalar):
        return function is np.isscalar
    if is_tensor(value):
        return function is np.iterable and value.ndim > 0
    return (
        function(value)
        if is_constant(value) or type(value) in (list, tuple, dict)
        else capture.unknown(function, value)
    )


@handles(np.ndindex)
def _ndindex(capture: Capture, _: Any, *shape: Any) -> Iterator[Any]:
    return over_shape(capture, *(tuple(capture.iterate(x)) if type(x) is list else x for x in shape))


@handles_instances(Method)
def _method(capture: Capture, method: Method, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    if method.name in ("nonzero", "repeat") and is_tensor(owner):
        return capture.call(getattr(np, method.name), owner, *args, **kwargs)
    if type(owner) is np.ufunc and method.name == "at" and capture.hints.compacts and _has_ragged_places(*args):
        return capture.call(method, owner, as_ragged(args[0]), *args[1:], **kwargs)
    if type(owner) is np.ufunc:
        return call_numpy(
            capture, getattr(owner, method.name), functools.partial(_ufunc_method, method, owner), args, kwargs
        )
    if (
        method.name == "item"
        and not args
        and owner.size == 1
        and owner.dtype.kind != "c"
        and not is_tensor_typed(capture, owner)
    ):
        return capture.call({"b": bool, "f": float}.get(owner.dtype.kind, int), owner.reshape(())[()])
    if (
        method.name == "tolist"
        and is_tensor(owner)
        and owner.dtype.kind == "f"
        and is_tracked(contents_of(owner._read()))
    ):
        return _as_floats(capture, owner)
    if method.name == "clip":
        owner, *bounds = _promote(capture, (owner, *args[:2]))
        args = (*bounds, *args[2:])
    return call_numpy(capture, method, method, (owner, *args), kwargs)


def _has_ragged_places(target: Any = None, index: Any = None, *_: Any) -> bool:
    parts = index if type(index) is tuple else [index]
    return is_tensor(target) and any(type(x) is Ragged or (is_tensor(x) and x.dtype == bool) for x in parts)


def _ufunc_method(method: Method, ufunc: np.ufunc, /, *args: Any, **kwargs: Any) -> Any:
    if all("O" in loop for loop in ufunc.types):
        unsupported(f"it calls {ufunc.__name__}.{method.name}, which is not compiled")
    return method(ufunc, *args, **kwargs)


def _storable_items(capture: Capture, items: Any, dtype: Any) -> Any:
    if type(items) in (list, tuple):
        return [_storable_items(capture, item, dtype) for item in capture.heap.contents(items)]
    is_computed = is_scalar(items) and (type(items) is Computed or type(items) is Traced)
    return storable(as_computed(capture, items).tensor, dtype) if is_computed else items


def iterate_flat(capture: Capture, flat: Flat) -> Iterator[Any]:
    array, item = flat.array, lambda *at: capture.call(operator.getitem, flat.array, at)
    flat.items = flat.items or Counted(capture, array.shape, item, is_costly=True)
    return flat.items


@handles(np.ndarray)
def _uninitialized(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_plain = len(args) <= 2 and kwargs.keys() <= {"shape", "dtype"}
    return capture.call(np.empty, *args, **kwargs) if is_plain else capture.unknown(function, *args, **kwargs)


def _as_floats(capture: Capture, array: Any) -> Any:
    """`array.tolist()`, with floats that keep their derivatives."""
    if not array.ndim:
        return capture.call(float, array[()])
    return capture.make([_as_floats(capture, array[place]) for place in range(len(array))])

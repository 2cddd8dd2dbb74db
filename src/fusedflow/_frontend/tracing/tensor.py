"""Tensor, the array type of eager and traced code, and `apply`, through which every op reaches one."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from fusedflow._base import gpus
from fusedflow._base.config import current_options
from fusedflow._base.devices import ANYWHERE, Placer, as_device_spec, gpu_index, on_device, requested_device
from fusedflow._base.locations import located, numpy_errors
from fusedflow._base.structure import deeper
from fusedflow._frontend.tracing.cells import Cell, Contents, Layout, Link, Patch
from fusedflow._frontend.tracing.dispatch import LATE, NUMPY_FUNCTIONS
from fusedflow._frontend.tracing.methods import ArrayMethods
from fusedflow._frontend.tracing.recording import GraphMember
from fusedflow._frontend.tracing.tape import active_tapes, check_untracked, tapes_of
from fusedflow._frontend.tracing.trace import Trace, current_trace, running
from fusedflow._ir.graph import Value
from fusedflow._ir.interpreter import evaluate
from fusedflow._ir.op import Op
from fusedflow._ir.resident import Resident, home_of, on_host
from fusedflow._ir.spec import Array, DType, Shape, Spec, supported_dtype
from fusedflow._ir.structural import IDENTITY
from fusedflow.errors import DTypeError, InvalidArgumentError, TraceError

_NEEDS_VALUE = "needs the value of a traced array, which is unknown until the function runs"
_KEEP_AS_ARRAY = "Keep it as an array and use NumPy's functions on it, or return it"


class Tensor(ArrayMethods, GraphMember):
    """An array that works with NumPy's functions, operators and methods. Make one with `ff.constant`.

    Outside `ff.function` it holds values and each op runs at once. Inside, it stands for values to come.
    """

    __slots__ = ("__weakref__", "_cell", "_is_scalar", "_layout", "_link", "_spec")
    __array_priority__ = 1000
    __pandas_priority__ = 5000

    _cell: Cell
    _link: Link | None
    _layout: Layout
    _spec: Spec
    #: Like a NumPy scalar, it cannot be written to, and `+=` makes a new one.
    _is_scalar: bool

    def __init__(self, *_: Any, **__: Any) -> None:
        raise DTypeError(located("make a Tensor with ff.constant(value)"))

    @property
    def shape(self) -> Shape:
        return self._spec.shape

    @property
    def dtype(self) -> DType:
        return self._spec.dtype

    @property
    def ndim(self) -> int:
        return len(self._spec.shape)

    @property
    def size(self) -> int:
        return math.prod(self._spec.shape)

    @property
    def itemsize(self) -> int:
        return self._spec.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self._spec.nbytes

    @property
    def device(self) -> str:
        """Where its values are. A traced tensor has none yet, and names the CPU."""
        return home_of(contents_of(self))

    def to_device(self, device: Any, /, *, stream: Any = None) -> Tensor:
        """A tensor with the same values on `device`, which must be present."""
        request = as_device_spec("/job:localhost/CPU:0" if device == "cpu" else device)
        with on_device(Placer(is_soft=False).place(request, "the tensor")):
            return distinct(self._read())

    def eval(self, feed_dict: Any = None, session: Any = None) -> Any:
        """The value. An eager tensor needs no session for that."""
        return self.numpy()

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError(located("a 0-d array has no length"))
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, item: Any) -> bool:
        return bool((self == item).any())

    def numpy(self) -> Any:
        """A copy of the values: an array, or a NumPy scalar for a 0-d tensor."""
        return self._values(".numpy()").copy()[()]

    def item(self, *index: Any) -> Any:
        return self._values(".item()").item(*index)

    def tolist(self) -> Any:
        return self._values(".tolist()").tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        way_out = (
            "To assign into np.zeros and the like, use `import fusedflow.numpy as np`. Index a plain array as "
            "ff.constant(array)[index], join arrays with np.stack, and call other libraries outside the function"
        )
        values = self._values("making a plain NumPy array", way_out)
        check_no_derivative(self, "making a plain NumPy array")
        # Read-only if it is no copy. In a function it stands for the array itself, so a write must not be lost.
        is_copy = copy or (copy is None and self._read()._cell.trace is None)
        return np.array(np.broadcast_to(values, values.shape), dtype, copy=True if is_copy else copy)

    def __dlpack__(self, *, copy: bool | None = None, **kwargs: Any) -> Any:
        if (shared := self._on_gpu()) is None:
            return self.__array__(copy=copy).__dlpack__(**kwargs)
        check_no_derivative(self, "DLPack")
        # A variable's value is never written to, and the receiver might.
        is_copy = self._read() is not self if copy is None else copy
        return (shared.copy("K") if is_copy else shared).__dlpack__(**kwargs)

    def __dlpack_device__(self) -> Any:
        return (self._on_gpu() or np.empty(0)).__dlpack_device__()

    def _on_gpu(self) -> Any:
        contents = contents_of(self._read())
        return None if gpu_index(home_of(contents)) is None else contents

    def __bool__(self) -> bool:
        way_out = "Use np.where(condition, a, b), with & | ~ for `and`, `or`, `not`"
        return bool(self._convert(bool, "`if`, `while` or bool()", way_out))

    def __int__(self) -> int:
        return int(self._convert(int, "int()", "Use .astype(int), or return it"))

    def __index__(self) -> int:
        return int(self._convert(operator.index, "an index, size or range", "Pass that number as a Python int"))

    def __float__(self) -> float:
        way_out = "Use np.* rather than math.*; to assign into np.zeros(...), use `import fusedflow.numpy as np`"
        value = float(self._convert(float, "float()", way_out))
        check_no_derivative(self, "float(), or a math.* function,")
        return value

    def __complex__(self) -> complex:
        check_no_derivative(self, "complex()")
        return complex(self._convert(complex, "complex()"))

    def __round__(self, ndigits: int | None = None) -> Any:
        return self._convert(lambda values: round(values[()]), "round()") if ndigits is None else self.round(ndigits)

    def __format__(self, spec: str) -> str:
        return format(self._values("formatting a number"), spec) if spec else str(self)

    def __repr__(self) -> str:
        if self._cell.trace is not None:
            return f"Tensor(<traced>, shape={self.shape}, dtype={self.dtype})"
        return (
            f"Tensor({np.array2string(self._values('repr()'), separator=', ', prefix='Tensor(')}, dtype={self.dtype})"
        )

    def __copy__(self) -> Tensor:
        return distinct(self)

    def __deepcopy__(self, _memo: Any) -> Tensor:
        return self.__copy__()

    def __reduce__(self) -> Any:
        return as_tensor, (self.numpy(),)

    def _method_of_numpy(self, name: str) -> Any:
        """Gives an ndarray method that has no op, and so works only on known values."""
        if name.startswith("_") or not callable(getattr(np.ndarray, name, None)):
            hint = ". It has no memory layout of its own" * (name in ("strides", "flags", "base", "data", "ctypes"))
            raise AttributeError(f"'Tensor' object has no attribute {name!r}{hint}")

        def method(array: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(array, name)(*args, **kwargs)

        return functools.partial(_without_op, method, f".{name}()", self)

    if TYPE_CHECKING:  # A graph's tensors have these.

        @property
        def name(self) -> str: ...
        @property
        def op(self) -> Any: ...
        @property
        def graph(self) -> Any: ...

    else:  # A type checker that saw this would accept any misspelt attribute.
        __getattr__ = _method_of_numpy

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if (function := ufunc if method == "__call__" else getattr(ufunc, method)) in NUMPY_FUNCTIONS:
            return NUMPY_FUNCTIONS[function](*inputs, **kwargs)
        if method == "__call__":
            return self.__array_function__(ufunc, (), inputs, kwargs)
        return _without_op(getattr(ufunc, method), f"{ufunc.__name__}.{method}", *inputs, **kwargs)

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        ours = NUMPY_FUNCTIONS.get(function)
        if ours is not None:
            return ours(*args, **kwargs)
        module = getattr(function, "__module__", None)
        return _without_op(function, f"{module}.{function.__name__}" if module else function.__name__, *args, **kwargs)

    def _operate(self, ufunc: np.ufunc, *operands: Any) -> Any:
        # `array ** 2` is np.square, which differs from np.power in what it makes of bools.
        if ufunc is np.power and self.dtype == bool and self.ndim and type(operands[1]) is int and operands[1] == 2:
            return super()._operate(np.square, self)
        return super()._operate(ufunc, *operands)

    def _read(self) -> Tensor:
        """The plain tensor that an op sees. A variable, or a tensor of a graph, gives another each time."""
        return self

    def _write(self, new: Tensor) -> None:
        assign(self, new)

    def _values(self, use: str, way_out: str = _KEEP_AS_ARRAY) -> Array:
        values = known_values(self)
        if values is None:
            raise TraceError(located(f"{use} {_NEEDS_VALUE}. {way_out}"))
        return values

    def _convert(self, convert: Callable[[Any], Any], use: str, way_out: str = _KEEP_AS_ARRAY) -> Any:
        values = self._values(use, way_out)
        with numpy_errors():
            return convert(values)


def check_no_derivative(tensor: Tensor, use: str) -> None:
    if active_tapes():
        way_out = (
            "Use NumPy's functions on the tensor itself, not on a list of them, or ff.stop_gradient if you mean it"
        )
        check_untracked(contents_of(tensor._read()), use, way_out)


def _without_op(function: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
    return LATE.call_unlisted(function, name, args, kwargs)


class Traced(Tensor):
    """Passes for the NumPy array or scalar that it stands for, so that `isinstance` sends code down the same branch."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.dtype.type if self._is_scalar else np.ndarray

    def __hash__(self) -> int:
        return hash(self._values("a set member or dict key")[()]) if self._is_scalar else super().__hash__()

    def __str__(self) -> str:
        values = known_values(self) if self._cell.trace and self._cell.trace.is_open else None
        return repr(self) if values is None else str(values)


def wrap(
    contents: Contents, trace: Trace | None, layout: Layout, is_scalar: bool = False, cls: type[Tensor] | None = None
) -> Tensor:
    """A tensor with a cell of its own. Nobody may write to `contents` afterwards."""
    tensor = object.__new__(cls or (Traced if trace else Tensor))
    tensor._cell, tensor._link, tensor._is_scalar = Cell(contents, trace), None, is_scalar
    tensor._spec = contents.spec if isinstance(contents, Value) else Spec(contents.shape, contents.dtype)
    tensor._layout = layout
    return tensor


def view_of(
    parent: Tensor, read: Callable[[Tensor], Tensor], write: Callable[[Tensor, Patch], Patch] | None, layout: Layout
) -> Tensor:
    """`read(parent)`, which sees later writes to `parent` and passes its own on through `write`."""
    contents_of(parent)
    if current_trace() not in (None, parent._cell.trace):
        parent, write = own_cell(parent), _refuse_closed_over
    view = read(parent)
    view._layout, view._is_scalar = layout, parent._is_scalar and not view.ndim
    if not parent._is_scalar:
        view._link = Link(parent, read, write, contents_of(view), parent._cell.version)
        view._cell = parent._cell
    return view


def perhaps_view_of(parent: Tensor, result: Tensor) -> Tensor:
    """`result`, where NumPy might have given a view of `parent`. After a write to one, the other cannot be used."""
    if not parent._is_scalar:
        result = snapshot(result, result._layout)
        parent._cell.entangle(result._cell)
    return result


def _refuse_closed_over(*_: Any) -> NoReturn:
    what = "an array that it closes over, that vmap does not map, or that a loop does not carry"
    raise TraceError(located(f"a function cannot write to {what}. Write to a copy"))


def contents_of(tensor: Tensor) -> Contents:
    cell = tensor._cell
    cell.check_readable()
    stale = []
    while tensor._link is not None and tensor._link.version != cell.version:
        stale.append(tensor._link)
        tensor = tensor._link.parent
    contents = cell.contents if tensor._link is None else tensor._link.contents
    for link in reversed(stale):
        with running(cell.trace):
            link.contents = contents = contents_of(link.read(wrap(contents, cell.trace, Layout.UNKNOWN)))
        link.version = cell.version
    return contents


def assign(target: Tensor, new: Tensor) -> None:
    """Gives `target` the contents of `new`, which has its shape and dtype."""
    write(target, Patch(new))


def patched(x: Tensor, patch: Patch) -> Tensor:
    return patch.new if patch.op is None else apply(patch.op, x, patch.new, *patch.indices, path=patch.path)


def write(target: Tensor, patch: Patch) -> None:
    """However many views lie between, the array under them all gets one update, of just these elements."""
    cell = target._cell
    cell.check_readable()
    if target._is_scalar:
        raise DTypeError(located("a scalar cannot be written to"))
    if (current_trace() or patch.new._cell.trace) not in (None, cell.trace):
        _refuse_closed_over()
    while (link := target._link) is not None:
        if link.write is None:
            raise InvalidArgumentError(located("assignment destination is read-only"))
        target, patch = link.parent, link.write(link.parent, patch)
    cell.rebind(contents_of(snapshot(patched(target, patch))))


def apply_multiple(op: Op, /, *operands: Tensor, **attrs: Any) -> list[Tensor]:
    """Records `op` if a function is being traced, and otherwise runs it."""
    contents: list[Any] = [contents_of(operand) for operand in operands]
    trace = current_trace() or next((operand._cell.trace for operand in operands if operand._cell.trace), None)
    results: Any
    if trace is None and (requested_device() is not ANYWHERE or any(isinstance(x, Resident) for x in contents)):
        results = LATE.run_on_device(op, contents, attrs)
    elif trace is None:
        # A tape knows an array by its identity, so no result may be an operand itself.
        results = [result.view() for result in evaluate(op, contents, attrs, check_nans=current_options().check_nans)]
    else:
        contents = [item if isinstance(item, Value) else trace.constant(item) for item in contents]
        results = trace.record(op, contents, attrs).results
    if active_tapes():
        for tape in tapes_of(trace):
            tape.record(op, contents, attrs, results)
    # NumPy lays a result out in its operands' order.
    layout = Layout.DENSE if all(operand._layout for operand in operands) else Layout.UNKNOWN
    tensors = [wrap(result, trace, layout) for result in results]
    for tensor in tensors:
        tensor._is_scalar = not tensor.shape
        if tensor.ndim <= 1:
            tensor._layout = Layout.DENSE
    return tensors


def apply(op: Op, /, *operands: Tensor, **attrs: Any) -> Tensor:
    return apply_multiple(op, *operands, **attrs)[0]


def snapshot(tensor: Tensor, layout: Layout | None = None) -> Tensor:
    """A writable tensor with the present contents of `tensor`. Contents are immutable, so nothing is copied."""
    contents, trace = contents_of(tensor), current_trace() or tensor._cell.trace
    if trace is not None and not isinstance(contents, Value):
        contents = trace.constant(contents)
    if layout is None:
        layout = Layout.DENSE if tensor._layout else Layout.UNKNOWN
    return wrap(contents, trace, layout)


def own_cell(tensor: Tensor) -> Tensor:
    """A snapshot that is in all else the same, a scalar too."""
    copy = snapshot(tensor, tensor._layout)
    copy._is_scalar = tensor._is_scalar
    return copy


def distinct(tensor: Tensor) -> Tensor:
    """`own_cell`, but also a value of its own, so that derivatives can tell the two apart."""
    copy = apply(IDENTITY, tensor)
    copy._layout, copy._is_scalar = tensor._layout, tensor._is_scalar
    return copy


def traced_value(tensor: Any) -> Value:
    """The node of the current trace that stands for a tensor or an array."""
    value = contents_of(snapshot(as_tensor(tensor)))
    assert isinstance(value, Value)
    return value


def is_numeric(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray | np.number | np.bool_ | int | float | complex)


def known_values(tensor: Tensor) -> Array | None:
    """The tensor's values, unless they depend on an array argument. They must not be written to."""
    tensor = tensor._read()
    contents, trace = contents_of(tensor), tensor._cell.trace
    return trace.known_value(contents) if trace and isinstance(contents, Value) else on_host(contents)


def as_plain_array(value: Any, dtype: Any = None) -> Array:
    if isinstance(value, np.matrix) or (hasattr(value, "_mask") and isinstance(value, np.ndarray)):
        raise DTypeError(
            located(f"{type(value).__name__} would lose its meaning as a plain array. Convert it with np.asarray first")
        )
    if not isinstance(value, Tensor) and gpus.holds(value):
        value = LATE.borrow_gpu_array(value)
    with np.errstate(all="ignore"), numpy_errors():
        return np.asarray(value, dtype)


def as_tensor(value: Any, dtype: Any = None) -> Tensor:
    """`value` if it is a tensor, and otherwise a snapshot of it, converted as `np.asarray(value, dtype)` would."""
    if isinstance(value, Tensor):
        return value._read()
    if value is None and dtype is None:
        raise DTypeError(located("None is not an array. For a size that is None in a graph, use ff.shape(x)[axis]"))
    if holds_tensor(value):
        stacked: Tensor = NUMPY_FUNCTIONS[np.stack]([as_tensor(item, dtype) for item in value])
        return stacked
    if gpus.holds(value):
        copied = wrap(LATE.borrow_gpu_array(value).copy(), None, Layout.DENSE)
        return copied if dtype is None else copied.astype(dtype, copy=False)
    array = as_plain_array(value, dtype)
    private = np.array(array, supported_dtype(array.dtype))
    return wrap(private, None, Layout.of(array), is_scalar=not array.ndim and array is not value)


def holds_tensor(value: Any, depth: int = 0) -> bool:
    """Whether `value` is a list or tuple with a tensor somewhere in it."""
    return isinstance(value, list | tuple) and any(
        isinstance(item, Tensor) or holds_tensor(item, deeper(depth)) for item in value
    )

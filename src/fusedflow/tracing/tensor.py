"""Tensor, the array type of eager and traced code, and `apply`, through which every op reaches one."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from fusedflow.config import current_options
from fusedflow.errors import DTypeError, InvalidArgumentError, TraceError
from fusedflow.ir.graph import Value
from fusedflow.ir.interpreter import evaluate
from fusedflow.ir.op import Op
from fusedflow.ir.spec import Array, DType, Shape, TensorSpec, supported_dtype
from fusedflow.locations import located, numpy_errors
from fusedflow.tracing.cells import RESHAPE_HAZARD, Cell, Contents, Layout, Link, require_open
from fusedflow.tracing.dispatch import NUMPY_FUNCTIONS
from fusedflow.tracing.methods import ArrayMethods
from fusedflow.tracing.trace import Trace, current_trace, running

_NEEDS_VALUE = "needs the value of a traced array, which is unknown until the function runs"
_KEEP_AS_ARRAY = "Keep it as an array and use NumPy's functions on it, or return it"


class Tensor(ArrayMethods):
    """An array that works with NumPy's functions, operators and methods. Make one with `ff.constant`.

    Outside `ff.function` it holds values and each op runs at once. Inside, it stands for values to come.
    """

    __slots__ = ("__weakref__", "_cell", "_is_scalar", "_layout", "_link", "_spec")
    __array_priority__ = 1000
    __pandas_priority__ = 5000

    _cell: Cell
    _link: Link | None
    _layout: Layout
    _spec: TensorSpec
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
            "To build arrays from traced values or assign into them, use `import fusedflow.numpy as np`; "
            "call other libraries outside the function"
        )
        values = self._values("making a plain NumPy array", way_out)
        return np.array(read_only(values), dtype, copy=copy is not False)

    def __dlpack__(self, *, copy: bool | None = None, **kwargs: Any) -> Any:
        return self.__array__(copy=copy).__dlpack__(**kwargs)

    def __dlpack_device__(self) -> Any:
        return self._values("DLPack").__dlpack_device__()

    def __bool__(self) -> bool:
        way_out = "Use np.where(condition, a, b), with & | ~ for `and`, `or`, `not`"
        return bool(self._convert(bool, "`if`, `while` or bool()", way_out))

    def __int__(self) -> int:
        return int(self._convert(int, "int()", "Use .astype(int), or return it"))

    def __index__(self) -> int:
        return int(self._convert(operator.index, "an index, size or range", "Pass that number as a Python int"))

    def __float__(self) -> float:
        way_out = "Use np.* rather than math.*; to assign into np.zeros(...), use `import fusedflow.numpy as np`"
        return float(self._convert(float, "float()", way_out))

    def __complex__(self) -> complex:
        return complex(self._convert(complex, "complex()"))

    def __round__(self, ndigits: int | None = None) -> Any:
        return self._convert(lambda values: round(values[()]), "round()") if ndigits is None else self.round(ndigits)

    def __format__(self, spec: str) -> str:
        return format(self._values("formatting a number"), spec) if spec else str(self)

    def __repr__(self) -> str:
        if self._cell.trace is not None:
            return f"Tensor(<traced>, shape={self.shape}, dtype={self.dtype})"
        return f"Tensor({np.array2string(np.asarray(self), separator=', ', prefix='Tensor(')}, dtype={self.dtype})"

    def __copy__(self) -> Tensor:
        return snapshot(self)

    def __deepcopy__(self, _memo: Any) -> Tensor:
        return snapshot(self)

    def __reduce__(self) -> Any:
        return as_tensor, (self.numpy(),)

    def __getattr__(self, name: str) -> Any:
        method = None if name.startswith("_") else getattr(np.ndarray, name, None)
        if not callable(method):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        return lambda *args, **kwargs: on_numpy(
            lambda array, *rest, **named: getattr(array, name)(*rest, **named),
            (self, *args),
            kwargs,
            unsupported(f".{name}()"),
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method == "__call__":
            return self.__array_function__(ufunc, (), inputs, kwargs)
        return on_numpy(getattr(ufunc, method), inputs, kwargs, unsupported(f"{ufunc.__name__}.{method}"))

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        ours = NUMPY_FUNCTIONS.get(function)
        if ours is not None:
            return ours(*args, **kwargs)
        module = getattr(function, "__module__", None)
        name = f"{module}.{function.__name__}" if module else function.__name__
        return on_numpy(function, args, kwargs, unsupported(name))

    def _operate(self, ufunc: np.ufunc, *operands: Any) -> Any:
        # `array ** 2` is np.square, which differs from np.power in what it makes of bools.
        if ufunc is np.power and self.dtype == bool and self.ndim and type(operands[1]) is int and operands[1] == 2:
            return super()._operate(np.square, self)
        return super()._operate(ufunc, *operands)

    def _values(self, use: str, way_out: str = _KEEP_AS_ARRAY) -> Array:
        values = known_values(self)
        if values is None:
            raise TraceError(located(f"{use} {_NEEDS_VALUE}. {way_out}"))
        return values

    def _convert(self, convert: Callable[[Any], Any], use: str, way_out: str = _KEEP_AS_ARRAY) -> Any:
        values = self._values(use, way_out)
        with numpy_errors():
            return convert(values)


def wrap(
    contents: Contents, trace: Trace | None, layout: Layout, is_scalar: bool = False, cls: type[Tensor] = Tensor
) -> Tensor:
    """A tensor with a cell of its own. Nobody may write to `contents` afterwards."""
    tensor = object.__new__(cls)
    tensor._cell, tensor._link, tensor._is_scalar = Cell(contents, trace), None, is_scalar
    tensor._spec = contents.spec if isinstance(contents, Value) else TensorSpec(contents.shape, contents.dtype)
    tensor._layout = layout
    return tensor


def view_of(
    parent: Tensor,
    read: Callable[[Tensor], Tensor],
    write: Callable[[Tensor, Tensor], Tensor] | None,
    layout: Layout,
    doubtful: bool = False,
) -> Tensor:
    """`read(parent)`, which sees later writes to `parent` and passes its own on through `write`."""
    if parent._cell.trace is None and current_trace() is not None:
        parent, write = snapshot(parent), _refuse_closed_over
    view = read(parent)
    view._layout, view._is_scalar = layout, False
    if not parent._is_scalar:
        view._link = Link(parent, read, write, contents_of(view), parent._cell.version, doubtful)
        view._cell = parent._cell
    return view


def _refuse_closed_over(*_: Tensor) -> NoReturn:
    raise TraceError(located("a function cannot write to a tensor that it closes over. Pass it as an argument"))


def contents_of(tensor: Tensor) -> Contents:
    cell = tensor._cell
    require_open(cell.trace, current_trace())
    stale = []
    while tensor._link is not None and tensor._link.version != cell.version:
        stale.append(tensor._link)
        tensor = tensor._link.parent
    contents = cell.contents if tensor._link is None else tensor._link.contents
    for link in reversed(stale):
        if link.doubtful:
            raise TraceError(located(RESHAPE_HAZARD))
        with running(cell.trace):
            link.contents = contents = contents_of(link.read(wrap(contents, cell.trace, Layout.UNKNOWN)))
        link.version = cell.version
    return contents


def assign(target: Tensor, new: Tensor) -> None:
    """Gives `target` the contents of `new`, which has its shape and dtype."""
    cell = target._cell
    if target._is_scalar:
        raise DTypeError(located("a scalar cannot be written to"))
    if cell.trace is None and (current_trace() or new._cell.trace):
        _refuse_closed_over()
    while (link := target._link) is not None:
        if link.doubtful:
            raise TraceError(located(RESHAPE_HAZARD))
        if link.write is None:
            raise InvalidArgumentError(located("assignment destination is read-only"))
        target, new = link.parent, link.write(link.parent, new)
    cell.contents = contents_of(snapshot(new))
    cell.version += 1


def apply_multiple(op: Op, /, *operands: Tensor, **attrs: Any) -> list[Tensor]:
    """Records `op` if a function is being traced, and otherwise runs it."""
    contents: list[Any] = [contents_of(operand) for operand in operands]
    trace = current_trace() or next((operand._cell.trace for operand in operands if operand._cell.trace), None)
    results: Any
    if trace is None:
        results = evaluate(op, contents, attrs, check_nans=current_options().check_nans)
    else:
        values = [item if isinstance(item, Value) else trace.constant(item) for item in contents]
        results = trace.record(op, values, attrs).results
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
    contents, trace = contents_of(tensor), tensor._cell.trace or current_trace()
    if trace is not None and not isinstance(contents, Value):
        contents = trace.constant(contents)
    if layout is None:
        layout = Layout.DENSE if tensor._layout else Layout.UNKNOWN
    return wrap(contents, trace, layout)


def known_values(tensor: Tensor) -> Array | None:
    """The tensor's values, unless they depend on an array argument. They must not be written to."""
    contents, trace = contents_of(tensor), tensor._cell.trace
    return trace.known_value(contents) if trace and isinstance(contents, Value) else contents  # type: ignore[return-value]


def as_plain_array(value: Any, dtype: Any = None) -> Array:
    if isinstance(value, np.matrix) or (hasattr(value, "_mask") and isinstance(value, np.ndarray)):
        raise DTypeError(
            located(f"{type(value).__name__} would lose its meaning as a plain array. Convert it with np.asarray first")
        )
    with np.errstate(all="ignore"), numpy_errors():
        return np.asarray(value, dtype)


def as_tensor(value: Any, dtype: Any = None) -> Tensor:
    """`value` if it is a tensor, and otherwise a snapshot of it, converted as `np.asarray(value, dtype)` would."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, list | tuple) and _holds_tensor(value):
        stacked: Tensor = NUMPY_FUNCTIONS[np.stack]([as_tensor(item, dtype) for item in value])
        return stacked
    array, trace = as_plain_array(value, dtype), current_trace()
    native = supported_dtype(array.dtype)
    private = trace.snapshot(array, native) if trace and array is value and array.size > 1 else np.array(array, native)
    return wrap(private, None, Layout.of(array), is_scalar=not array.ndim and array is not value)


def _holds_tensor(items: list[Any] | tuple[Any, ...]) -> bool:
    return any(isinstance(item, Tensor) or (isinstance(item, list | tuple) and _holds_tensor(item)) for item in items)


def read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def unsupported(what: str) -> str:
    return f"{what} is not supported on traced arrays. Do that part outside the function"


def on_numpy(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], refusal: str) -> Any:
    """Calls a function that has no op, which is possible only where the values are known."""

    def unwrapped(item: Any) -> Any:
        if type(item) in (list, tuple):
            return type(item)(map(unwrapped, item))
        if not isinstance(item, Tensor):
            return item
        values = known_values(item)
        if values is None:
            raise TraceError(located(refusal))
        if isinstance(item, float):
            return float(values)
        return values[()] if item._is_scalar else read_only(values)

    def wrapped(item: Any) -> Any:
        if type(item) in (list, tuple):
            return type(item)(map(wrapped, item))
        is_array = isinstance(item, np.ndarray | np.generic) and item.dtype.kind in "biufc"
        return as_tensor(item) if is_array and current_trace() is None else item

    args, kwargs = unwrapped(args), {key: unwrapped(item) for key, item in kwargs.items()}
    with numpy_errors():
        result = function(*args, **kwargs)
    return result if "out" in kwargs else wrapped(result)

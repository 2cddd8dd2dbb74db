"""Tensor, the array type of eager and traced code, and `apply`, which runs or records an op on tensors."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from fusedflow._base import gpus
from fusedflow._base.config import current_options
from fusedflow._base.devices import ANYWHERE, Placer, as_device_spec, gpu_index, on_device, requested_device
from fusedflow._base.locations import located, numpy_errors
from fusedflow._base.sizes import Size, computed
from fusedflow._base.structure import next_depth
from fusedflow._frontend.tracing.cells import Cell, Contents, Contiguity, Path
from fusedflow._frontend.tracing.dispatch import LATE, NUMPY_FUNCTIONS
from fusedflow._frontend.tracing.methods import ArrayMethods
from fusedflow._frontend.tracing.predicates import Predicate
from fusedflow._frontend.tracing.recording import GraphMember
from fusedflow._frontend.tracing.tape import active_tapes, check_untracked, tapes_of
from fusedflow._frontend.tracing.trace import Trace, current_trace, set_current_trace
from fusedflow._ir.graph import Value
from fusedflow._ir.interpreter import evaluate
from fusedflow._ir.op import Op
from fusedflow._ir.resident import Resident, home_of, on_host
from fusedflow._ir.spec import Array, DType, Shape, Spec, supported_dtype
from fusedflow._ir.structural import IDENTITY
from fusedflow.errors import DTypeError, InvalidArgumentError, TraceError

_NEEDS_VALUE = "needs the value of a traced array, which is unknown until the function runs"
_KEEP_AS_ARRAY = "Keep it as an array and use NumPy's functions on it, or return it"

# NumPy's `**` hands these to other ufuncs, whose dtypes or special values differ from those of np.power.
_POWERS: dict[Any, np.ufunc] = {("b", int, 2): np.square, ("c", int, 2): np.square}
_POWERS |= {("c", int, -1): np.reciprocal, ("c", float, 0.5): np.sqrt}


class Patch(NamedTuple):
    """A pending write: `op(tensor, new, *indices, path=path)`. If `op` is None, `new` replaces the whole tensor."""

    new: Tensor
    op: Op | None = None
    path: Path = ()
    indices: tuple[Tensor, ...] = ()


@dataclass(eq=False, slots=True)
class ViewLink:
    """Connects a view to its parent tensor."""

    parent: Tensor
    read: Callable[[Tensor], Tensor]
    #: `write(parent, patch)` translates a write to the view into a write to the parent. None for a read-only view.
    write: Callable[[Tensor, Patch], Patch] | None
    #: The view's cached elements, which are valid while the cell has this `version`, and where `predicate` holds.
    contents: Contents
    version: int
    predicate: Predicate | None


class Tensor(ArrayMethods["Tensor"], GraphMember):
    """An array that works with NumPy's functions, operators and methods. Make one with `ff.constant`.

    In eager code it holds values, and each op runs immediately. In a compiled function or a graph it is symbolic: it
    has a shape and a dtype, and its values are computed when the function or the graph runs.
    """

    __slots__ = ("__weakref__", "_cell", "_is_scalar", "_layout", "_link", "_spec")
    __array_priority__ = 1000
    __pandas_priority__ = 5000

    _cell: Cell
    _link: ViewLink | None
    _layout: Contiguity
    _spec: Spec
    #: If true, it behaves as a NumPy scalar: it cannot be written to, and `+=` makes a new tensor.
    _is_scalar: bool

    def __init__(self, *_: Any, **__: Any) -> None:
        raise DTypeError(located("make a Tensor with ff.constant(value)"))

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self._spec.shape

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of the elements."""
        return self._spec.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._spec.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._spec.shape)

    @property
    def itemsize(self) -> int:
        """The size of one element, in bytes."""
        return self._spec.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The total size of the elements, in bytes."""
        return self._spec.nbytes

    @property
    def device(self) -> str:
        """The full name of the device that holds the values. A traced tensor has no values yet, and reports the CPU."""
        return home_of(contents_of(self))

    def to_device(self, device: Any, /, *, stream: Any = None) -> Tensor:
        """Returns a tensor with the same values on `device`, which must be present."""
        request = as_device_spec("/job:localhost/CPU:0" if device == "cpu" else device)
        with on_device(Placer(is_soft=False).place(request, "the tensor")):
            return identity_copy(self._read())

    def eval(self, feed_dict: Any = None, session: Any = None) -> Any:
        """Returns the values, as `numpy` does. Only a tensor of a graph uses `feed_dict` and `session`."""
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
        """Returns a copy of the values: an array, or a NumPy scalar for a 0-d tensor."""
        return self._exported(".numpy()").copy()[()]

    def item(self, *index: Any) -> Any:
        """Returns one element as a Python number. Without an index, the tensor must have exactly one element."""
        return self._exported(".item()").item(*index)

    def tolist(self) -> Any:
        """Returns the values as nested lists of Python numbers."""
        return self._exported(".tolist()").tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        advice = "Use NumPy's functions on it directly, and index a plain array as ff.constant(array)[index]"
        values = self._values("making a plain NumPy array", advice)
        check_no_derivative(self, "making a plain NumPy array")
        # Unless copied, the result is read-only: a write to it could not reach the tensor, and would be lost.
        is_copy = copy or (copy is None and self._read()._cell.trace is None)
        return np.array(np.broadcast_to(values, values.shape), dtype, copy=True if is_copy else copy)

    def __dlpack__(self, *, copy: bool | None = None, **kwargs: Any) -> Any:
        if (shared := self._on_gpu()) is None:
            return self.__array__(copy=copy).__dlpack__(**kwargs)
        check_no_derivative(self, "DLPack")
        # The consumer might write to the memory, so a variable's value, which must never change, is copied.
        is_copy = self._read() is not self if copy is None else copy
        return (shared.copy("K") if is_copy else shared).__dlpack__(**kwargs)

    def __dlpack_device__(self) -> Any:
        return (self._on_gpu() or np.empty(0)).__dlpack_device__()

    def _on_gpu(self) -> Any:
        contents = contents_of(self._read())
        return None if gpu_index(home_of(contents)) is None else contents

    def __bool__(self) -> bool:
        advice = "Use np.where(condition, a, b) or ff.cond, with & | ~ for `and`, `or`, `not`"
        return bool(self._convert(bool, "`if`, `while` or bool()", advice))

    def __int__(self) -> int:
        return int(self._convert(int, "int()", "Use .astype(int), or return it"))

    def __index__(self) -> int:
        return int(self._convert(operator.index, "an index, size or range", "Pass that number as a Python int"))

    def __float__(self) -> float:
        value = float(self._convert(float, "float()"))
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
        return identity_copy(self)

    def __deepcopy__(self, _memo: Any) -> Tensor:
        return self.__copy__()

    def __reduce__(self) -> Any:
        return as_tensor, (self.numpy(),)

    if TYPE_CHECKING:  # The tensors of a user's graph define these.

        @property
        def name(self) -> str: ...
        @property
        def op(self) -> Any: ...
        @property
        def graph(self) -> Any: ...

    else:  # Hidden from type checkers, which would otherwise accept any misspelt attribute.
        __getattr__ = ArrayMethods._fallback_method

    def _operate(self, ufunc: np.ufunc, *operands: Any) -> Any:
        is_power = ufunc is np.power and self.ndim and type(operands[1]) in (int, float)
        if is_power and (shortcut := _POWERS.get((self.dtype.kind, type(operands[1]), operands[1]))):
            return super()._operate(shortcut, self)
        return super()._operate(ufunc, *operands)

    def _read(self) -> Tensor:
        """Returns the plain tensor that ops consume. Variables and graph tensors return a new one for each read."""
        return self

    def _write(self, new: Tensor) -> None:
        assign(self, new)

    def _values(self, use: str, advice: str = _KEEP_AS_ARRAY) -> Array:
        values = known_values(self)
        if values is None:
            raise TraceError(located(f"{use} {_NEEDS_VALUE}. {advice}"))
        return values

    def _exported(self, use: str) -> Array:
        """Only on an eager tensor is this an explicit way to leave a derivative behind."""
        if current_trace():
            check_no_derivative(self, use)
        return self._values(use)

    def _convert(self, convert: Callable[[Any], Any], use: str, advice: str = _KEEP_AS_ARRAY) -> Any:
        values = self._values(use, advice)
        with numpy_errors():
            return convert(values)


def check_no_derivative(tensor: Tensor, use: str) -> None:
    if active_tapes():
        advice = "Use NumPy's functions on the tensor itself, not on a list of them, or ff.stop_gradient if you mean it"
        check_untracked(contents_of(tensor._read()), use, advice)


class Traced(Tensor):
    """A tracer that reports the NumPy type it stands for, so `isinstance` takes the branch it would on real arrays."""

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
    contents: Contents,
    trace: Trace | None,
    layout: Contiguity,
    is_scalar: bool = False,
    cls: type[Tensor] | None = None,
) -> Tensor:
    """Wraps `contents` in a tensor with a new cell. The caller must not modify `contents` afterwards."""
    tensor = object.__new__(cls or (Traced if trace else Tensor))
    tensor._cell, tensor._link, tensor._is_scalar = Cell(contents, trace), None, is_scalar
    tensor._spec = contents.spec if isinstance(contents, Value) else Spec(contents.shape, contents.dtype)
    tensor._layout, tensor._cell.predicate = layout, trace.predicate if trace else None
    return tensor


def view_of(
    parent: Tensor, read: Callable[[Tensor], Tensor], write: Callable[[Tensor, Patch], Patch] | None, layout: Contiguity
) -> Tensor:
    """Returns `read(parent)` as a view: it sees later writes to `parent`, and forwards its own through `write`."""
    contents_of(parent)
    if current_trace() not in (None, parent._cell.trace):
        parent, write = exact_snapshot(parent), refuse_closed_over
    view = read(parent)
    view._layout, view._is_scalar = layout, parent._is_scalar and not view.ndim
    if not parent._is_scalar:
        view._link = ViewLink(parent, read, write, contents_of(view), parent._cell.version, view._cell.predicate)
        view._cell = parent._cell
    return view


def possible_view_of(parent: Tensor, result: Tensor) -> Tensor:
    """Marks `result` as possibly a view of `parent` in NumPy. After a write to one, the other cannot be used."""
    if not parent._is_scalar:
        result = snapshot(result, result._layout)
        parent._cell.mark_may_alias(result._cell)
    return result


def refuse_closed_over(*_: Any) -> NoReturn:
    what = "an array that it closes over, that vmap does not map, or that a loop does not carry"
    raise TraceError(located(f"a function cannot write to {what}. Write to a copy"))


def contents_of(tensor: Tensor) -> Contents:
    """The tensor's current value. A view is recomputed if its base has been written to since it was last read."""
    cell = tensor._cell
    cell.check_readable()
    if cell.trace is not None and not tensor._is_scalar:
        cell.lend_to(current_trace())
    stale, predicate = [], cell.trace.predicate if cell.trace else None
    while (link := tensor._link) is not None and (link.version != cell.version or link.predicate is not predicate):
        stale.append(link)
        tensor = link.parent
    contents = cell.contents if tensor._link is None else tensor._link.contents
    for link in reversed(stale):
        with set_current_trace(cell.trace):
            link.contents = contents = contents_of(link.read(wrap(contents, cell.trace, Contiguity.UNKNOWN)))
        link.version, link.predicate = cell.version, predicate
    return contents


def assign(target: Tensor, new: Tensor) -> None:
    """Overwrites `target` with the contents of `new`, which must have the same shape and dtype."""
    write_patch(target, Patch(new))


def patched(x: Tensor, patch: Patch) -> Tensor:
    return patch.new if patch.op is None else apply(patch.op, x, patch.new, *patch.indices, path=patch.path)


def write_patch(target: Tensor, patch: Patch, is_announced: bool = False) -> None:
    """Writes to `target`. Through any number of views, this is one update of just those elements of the base."""
    cell = target._cell
    cell.check_readable()
    if target._is_scalar:
        raise DTypeError(located("a scalar cannot be written to"))
    cell.lend_to(current_trace())
    if (current_trace() or patch.new._cell.trace) not in (None, cell.trace):
        refuse_closed_over()
    if cell.trace and not is_announced:
        cell.trace.before_write(cell)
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
        # Tapes key arrays by identity, so each result must be a different object from the operands.
        results = [result.view() for result in evaluate(op, contents, attrs, check_nans=current_options().check_nans)]
    else:
        contents = [item if isinstance(item, Value) else trace.constant(item) for item in contents]
        results = trace.record(op, contents, attrs).results
    if active_tapes():
        for tape in tapes_of(trace):
            tape.record(op, contents, attrs, results)
    # NumPy gives a result the memory order of its operands.
    layout = Contiguity.DENSE if all(operand._layout for operand in operands) else Contiguity.UNKNOWN
    tensors = [wrap(result, trace, layout) for result in results]
    for tensor in tensors:
        tensor._is_scalar = not tensor.shape
        if tensor.ndim <= 1:
            tensor._layout = Contiguity.DENSE
    return tensors


def apply(op: Op, /, *operands: Tensor, **attrs: Any) -> Tensor:
    return apply_multiple(op, *operands, **attrs)[0]


def snapshot(tensor: Tensor, layout: Contiguity | None = None) -> Tensor:
    """A writable tensor with the current contents of `tensor`. Contents are immutable, so nothing is copied."""
    contents, trace = contents_of(tensor), current_trace() or tensor._cell.trace
    if trace is not None and not isinstance(contents, Value):
        contents = trace.constant(contents)
    if layout is None:
        layout = Contiguity.DENSE if tensor._layout else Contiguity.UNKNOWN
    return wrap(contents, trace, layout)


def exact_snapshot(tensor: Tensor) -> Tensor:
    """A snapshot that also keeps the tensor's contiguity, and remains a scalar if the tensor is one."""
    copy = snapshot(tensor, tensor._layout)
    copy._is_scalar = tensor._is_scalar
    return copy


def identity_copy(tensor: Tensor) -> Tensor:
    """Copies `tensor` through an identity op, so that differentiation can tell the copy from the original."""
    copy = apply(IDENTITY, tensor)
    copy._layout, copy._is_scalar = tensor._layout, tensor._is_scalar
    return copy


def traced_value(tensor: Any) -> Value:
    """The graph value that represents a tensor or an array in the current trace."""
    value = contents_of(snapshot(as_tensor(tensor)))
    assert isinstance(value, Value)
    return value


def is_numeric(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray | np.number | np.bool_ | int | float | complex)


def known_values(tensor: Tensor) -> Array | None:
    """The tensor's concrete values, or None if they depend on a traced argument. Callers must not modify them."""
    tensor = tensor._read()
    contents, trace = contents_of(tensor), tensor._cell.trace
    return trace.known_value(contents) if trace and isinstance(contents, Value) else on_host(contents)


def as_plain_array(value: Any, dtype: Any = None) -> Array:
    if isinstance(value, np.matrix) or (hasattr(value, "_mask") and isinstance(value, np.ndarray)):
        raise DTypeError(
            located(f"{type(value).__name__} would lose its meaning as a plain array. Convert it with np.asarray first")
        )
    if not isinstance(value, Tensor) and gpus.is_gpu_array(value):
        value = LATE.borrow_gpu_array(value)
    with np.errstate(all="ignore"), numpy_errors():
        return np.asarray(value, dtype)


def as_tensor(value: Any, dtype: Any = None) -> Tensor:
    """Reads `value` if it is a tensor. Anything else is copied, and converted as by `np.asarray(value, dtype)`."""
    if isinstance(value, Tensor):
        return value._read()
    if type(value) is Size:
        return wrap(computed(np.array, value, dtype), None, Contiguity.DENSE, is_scalar=True)
    if value is None and dtype is None:
        raise DTypeError(located("None is not an array. For a size that is None in a graph, use ff.shape(x)[axis]"))
    if holds_tensor(value):
        stacked: Tensor = NUMPY_FUNCTIONS[np.stack]([as_tensor(item, dtype) for item in value])
        return stacked
    if gpus.is_gpu_array(value):
        copied = wrap(LATE.borrow_gpu_array(value).copy(), None, Contiguity.DENSE)
        return copied if dtype is None else copied.astype(dtype, copy=False)
    array = as_plain_array(value, dtype)
    private = np.array(array, supported_dtype(array.dtype))
    return wrap(private, None, Contiguity.of(array), is_scalar=not array.ndim and array is not value)


def holds_tensor(value: Any, depth: int = 0) -> bool:
    """Whether `value` is a list or tuple with a tensor somewhere in it."""
    return isinstance(value, list | tuple) and any(
        isinstance(item, Tensor) or holds_tensor(item, next_depth(depth)) for item in value
    )

"""The graph that is always the default, its tensors, and how a function with TensorFlow's signature becomes an op."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from fusedflow._base.locations import located
from fusedflow._base.structure import leaves_of, map_leaves
from fusedflow._base.walks import postorder
from fusedflow._features.session import graph as plain
from fusedflow._features.session.operation import GraphTensor, UnknownSize
from fusedflow._frontend.capture.library import traceable
from fusedflow._frontend.tracing import tensor as tensors
from fusedflow._frontend.tracing.conversion import convert_losslessly
from fusedflow._frontend.tracing.recording import default_graph, recording_graph, replayed_graph
from fusedflow._frontend.tracing.trace import current_trace
from fusedflow._frontend.tracing.weak import WeakFloat
from fusedflow._jit.signature import TensorSpec
from fusedflow.errors import DTypeError
from fusedflow.v1._blocks import Block
from fusedflow.v1._shapes import UNKNOWN, Dimension, indexable_shape, merged, static_shape

# The operators. In TensorFlow an array beside a tensor takes that tensor's dtype, where NumPy would promote both.
_OPERATORS = frozenset(
    "Add Sub Mul RealDiv Pow MatMul FloorDivide Remainder Less LessEqual Greater GreaterEqual".split()
)
_DEFAULT_DTYPES = {"f": np.float32, "i": np.int32}


class ComparedByIdentity(tensors.Tensor):
    """As in TensorFlow 1, `==` adds no op. Within an op's body it is NumPy's."""

    def __eq__(self, other: object) -> Any:
        return super().__eq__(other) if current_trace() else self is other

    def __ne__(self, other: object) -> Any:
        return super().__ne__(other) if current_trace() else self is not other

    __hash__ = object.__hash__


class Tensor(ComparedByIdentity, GraphTensor):
    """A result of an op."""

    #: If it is a vector of sizes, such as `shape` gives: each as an int, or as a tensor that is an int in a run.
    _sizes: tuple[Any, ...] | None = None

    shape = property(indexable_shape)
    get_shape = static_shape

    def set_shape(self, shape: Any) -> None:
        """Declares sizes that could not be inferred. A run checks them."""
        self._declare(merged(self._spec.shape, shape))

    def _declare(self, shape: Any) -> None:
        self._spec = self._info.spec = TensorSpec(shape, self.dtype)  # type: ignore[assignment]

    def __getitem__(self, index: Any) -> Any:
        if self._sizes is None or not isinstance(index, int | slice):
            return super().__getitem__(index)
        return size_vector(self._sizes[index]) if isinstance(index, slice) else self._sizes[index]


class Graph(plain.Graph):
    """An `ff.Graph` whose ops convert their operands as TensorFlow's do."""

    _tensor_class = Tensor

    def __init__(self) -> None:
        super().__init__()
        self.seed: int | None = None
        #: The variables of `get_variable`, by name, and the variable scopes that have been opened.
        self._shared: dict[str, Any] = {}
        self._opened_scopes: set[str] = set()
        #: The counters of seeded random ops, which start afresh in each session.
        self._seeded: set[Any] = set()
        self._has_summaries = False
        #: The functions of its `py_func` ops. They keep the state of one run, so runs take turns.
        self._python_functions: list[Any] = []
        self._python_lock = threading.RLock()

    def as_graph_def(self, **_options: Any) -> Graph:
        """Returns the graph itself, which is what a `FileWriter` takes."""
        return self

    def get_name_scope(self) -> str:
        return self._scope.prefix.rstrip("/")

    def get_all_collection_keys(self) -> list[Any]:
        return list(self._collections)

    def clear_collection(self, name: Any) -> None:
        self._collections.pop(name, None)

    def _record(self, op_type: str, function: Callable[..., Any], args: Any, kwargs: Any, name: str | None) -> Any:
        args, kwargs = map_leaves(_plain_size, (args, kwargs))
        if op_type in _OPERATORS and (own := [x.dtype for x in args if isinstance(x, tensors.Tensor)]):
            args = [_like(x, own[0]) for x in args]
        return super()._record(op_type, function, args, kwargs, name)


def _plain_size(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, Dimension) or leaf is UNKNOWN else leaf


def _like(value: Any, dtype: np.dtype[Any]) -> Any:
    if not isinstance(value, np.ndarray | np.generic | list | tuple) or tensors.holds_tensor(value):
        return value
    return convert_losslessly(value, dtype, "the other operand")


_global = [Graph()]


def get_default_graph() -> Graph:
    """Returns the graph of the innermost `as_default()`, or else the one that the whole process shares."""
    graph = replayed_graph() or default_graph() or _global[0]
    if not isinstance(graph, Graph):
        raise DTypeError(located("fusedflow.v1 builds in its own graphs. Make this one with fusedflow.v1.Graph()"))
    return graph


def reset_default_graph() -> None:
    """Replaces the graph that the whole process shares with an empty one."""
    _global[0] = Graph()


def building(*operands: Any) -> AbstractContextManager[Any]:
    """Returns a context in which ops join the graph of these operands, or else the default one."""
    return nullcontext() if current_trace() else (recording_graph(operands) or get_default_graph()).as_default()


def as_dtype(type_value: Any) -> Any:
    is_float = type_value is float or (isinstance(type_value, str) and type_value == "float")
    return np.float32 if is_float else type_value


def in_graph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function build in the graph that TensorFlow's would, and read its `dtype` as TensorFlow does."""
    names = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if "dtype" in names[: len(args)]:
            args = tuple(as_dtype(x) if at == names.index("dtype") else x for at, x in enumerate(args))
        if "dtype" in kwargs:
            kwargs["dtype"] = as_dtype(kwargs["dtype"])
        with building(args, kwargs):
            return function(*args, **kwargs)

    traceable(call, gives_tensors=True)
    return call


def op(op_type: str, sizes: str = "") -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes array code one op, which its parameter `name` names. The parameters in `sizes` are given as ints."""

    def decorate(body: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(body)

        @functools.wraps(body)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                given = signature.bind(*args, **kwargs).arguments
            except TypeError as error:
                raise DTypeError(located(f"{op_type}: {error}")) from None
            name = given.pop("name", None)
            given |= {key: as_sizes(given[key]) for key in sizes.split() if key in given}
            return body(**given) if current_trace() else default_graph()._record(op_type, body, (), given, name)

        return in_graph(call)

    return decorate


def as_sizes(value: Any) -> Any:
    """A shape, or any other argument that must be known when a run is planned, as Python's ints."""
    if isinstance(value, list | tuple):
        return tuple(map(as_sizes, value))
    if isinstance(value, GraphTensor):
        if (sizes := getattr(value, "_sizes", None)) is not None:
            return as_sizes(sizes)
        if value._info.is_size:
            return value + 0 if current_trace() else value
        value = _computed_sizes(value) if value._info.constant is None else value._info.constant
        if isinstance(value, GraphTensor | list):
            return as_sizes(value)
    return (
        as_sizes(value.tolist()) if isinstance(value, np.ndarray | np.generic | tensors.Tensor) else _plain_size(value)
    )


def _computed_sizes(value: Any) -> Any:
    """Adds an op that computes a tensor while a run is planned, from sizes and constants alone."""
    ops = set(postorder([value.op], lambda op: [x.op for x in op._inputs if not is_size(x)]))
    sizes = list(dict.fromkeys(x for op in ops for x in op._inputs if is_size(x)))
    block = Block(sizes, value, ops.__contains__)
    refusal = DTypeError(located(f"{value.name!r} decides a shape, so it must be a constant or come from tf.shape"))

    def compute(*given: int) -> Any:
        if (known := tensors.known_values(block(*given))) is None:
            raise refusal
        return map_leaves(UnknownSize, known.tolist()) if given and known.dtype.kind in "iu" else known.tolist()

    if any(op._call is None or op._reads for op in ops):
        raise refusal
    return compute(*as_sizes(sizes)) if current_trace() else value.graph._record("Sizes", compute, sizes, {}, None)


def is_size(value: Any) -> bool:
    return type(value) in (int, Dimension) or (isinstance(value, GraphTensor) and value._info.is_size)


@in_graph
def size_vector(sizes: Any, dtype: Any = np.int32, name: str | None = None) -> Any:
    vector = op("Shape")(lambda sizes, name=None: tensors.as_tensor(list(sizes), dtype))(as_sizes(sizes), name=name)
    if isinstance(vector, Tensor):
        vector._sizes = tuple(sizes)
    return vector


def tensor(value: Any, dtype: Any = None) -> Any:
    """Converts an op's operand. Python's own numbers become float32 and int32."""
    typed = [x for x in leaves_of(value) if hasattr(x, "dtype") and type(x) is not WeakFloat]
    if not typed and not tensors.holds_tensor([value]):
        value = np.asarray(value)
        is_wide = value.dtype.kind == "i" and (value != value.astype(np.int32)).any()
        dtype = np.dtype(dtype or (value.dtype if is_wide else _DEFAULT_DTYPES.get(value.dtype.kind, value.dtype)))
        return tensors.as_tensor(convert_losslessly(value, dtype, "the tensor"))
    return tensors.as_tensor(value).astype(dtype or (typed[0].dtype if typed else np.float32), copy=False)


def alike(*operands: Any) -> list[Any]:
    """Converts operands that must have one dtype. NumPy's float64 arrays give way to narrower tensors."""
    typed = [x.dtype for x in operands if isinstance(x, tensors.Tensor) and type(x) is not WeakFloat]
    dtype = next(
        (d for d in typed if d.kind == "f" and d != np.float64), typed[0] if typed else tensor(operands[0]).dtype
    )
    for other in typed:
        if other.kind != dtype.kind:
            raise DTypeError(located(f"these operands must have one dtype, not {dtype} and {other}. Use tf.cast"))
    return [tensor(x, dtype) for x in operands]


@contextmanager
def name_scope(name: str | None, default_name: str | None = None, values: Any = None) -> Iterator[str]:
    """Prefixes the names of new ops."""
    with building(values), get_default_graph().name_scope(default_name if name is None else name) as prefix:
        yield prefix


def control_dependencies(control_inputs: Any) -> AbstractContextManager[Any]:
    """Returns a context whose new ops run after `control_inputs`."""
    return nullcontext() if current_trace() else get_default_graph().control_dependencies(control_inputs)


def colocate_with(op: Any, ignore_existing: bool = False) -> AbstractContextManager[Any]:
    """Returns a context whose new ops are on the device of `op`."""
    return get_default_graph().device(getattr(op, "op", op).device or None)


traceable(name_scope, control_dependencies)

"""The arrays and numbers that a region takes from outside. Each becomes a parameter of the outermost trace."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusedflow._base import gpus
from fusedflow._base.sizes import FORMULAS
from fusedflow._frontend.capture.prologue import Prologue
from fusedflow._frontend.capture.values import Number, is_tensor
from fusedflow._frontend.capture.varying import ShapeHistory, symbolic_layout
from fusedflow._frontend.numpy.common import path_step, path_view
from fusedflow._frontend.ops.indexing import WINDOW
from fusedflow._frontend.tracing.cells import Contiguity
from fusedflow._frontend.tracing.dispatch import LATE
from fusedflow._frontend.tracing.tensor import Tensor, as_tensor, contents_of, exact_snapshot, wrap
from fusedflow._frontend.tracing.trace import Trace, set_current_trace
from fusedflow._frontend.tracing.weak import WeakFloat
from fusedflow._ir.graph import Value
from fusedflow._ir.scalar.expr import INT64
from fusedflow._ir.spec import Array, DType, Shape, Spec, element_strides, is_supported, supported_dtype

_USUAL_INT = 2**31


@dataclass(eq=False)
class Input:
    label: str
    #: The user's object, and the array that the plan is given for it.
    symbol: str
    operand: str
    parameter: Value
    tensor: Tensor
    strides: Shape


class Window(NamedTuple):
    """Where an array lies within the one that spans all those that it overlaps. All figures are in elements."""

    span: Array
    offset: int


def is_regular(array: Array) -> bool:
    """Whether a kernel can read the array where it lies."""
    return array.dtype.isnative and not any(stride % array.itemsize for stride in array.strides)


def regular_copy(array: Array) -> Array:
    return np.array(array, supported_dtype(array.dtype))


def is_array(value: Any) -> bool:
    """Whether it can be an input. Subclasses of ndarray, and pandas objects, have behaviour of their own."""
    kind = type(value)
    if kind is np.ndarray or kind is np.memmap or issubclass(kind, np.generic):
        return kind.__module__ == "numpy" and is_supported(value.dtype)
    return is_tensor(value) or gpus.is_gpu_array(value)


def _described(array: Array) -> tuple[Spec, Shape]:
    return Spec(array.shape, array.dtype), element_strides(array)


def _tensor_key(tensor: Tensor) -> Hashable:
    contents: Any = contents_of(tensor)
    return contents.shape, contents.strides, contents.dtype, tensor._layout, tensor._is_scalar


def _resident_key(array: Any) -> Hashable:
    return array.shape, array.strides, array.dtype, array.device


class Inputs:
    """The inputs of one capture.

    Args:
        windows: by identity, the arrays that overlap a written one. They are traced as views of one parameter.
        are_constants: if true, arrays are copied into the trace instead.
        shapes: if it is given, sizes may be symbolic.
    """

    def __init__(
        self,
        prologue: Prologue,
        trace: Trace,
        windows: Mapping[int, Window],
        are_constants: bool,
        shapes: ShapeHistory | None,
    ) -> None:
        self.constants: list[Tensor] = []
        #: Whether any is in the other byte order.
        self.has_swapped = False
        self._are_constants, self._shapes = are_constants, shapes
        self.all: list[Input] = []
        #: By the identity of each span: its input, and the symbols of the arrays in it.
        self.spans: dict[int, tuple[Input, list[str]]] = {}
        #: By position: the labels of the numbers that could be opened there. See `step_numbers.py`.
        self.choices: dict[Hashable, frozenset[str]] = {}
        #: The numbers that have been opened, with their positions, and by its condition each one that is a test.
        self.opened: list[tuple[Hashable, Number]] = []
        self.tests: dict[Value, Number] = {}
        self._prologue, self._trace, self._windows = prologue, trace, windows
        self._numbers: dict[tuple[str, DType | None], Tensor] = {}

    def array(self, symbol: str, label: str) -> Tensor:
        prologue = self._prologue
        value, operand = prologue[symbol], symbol
        if self._are_constants:
            with set_current_trace(self._trace):
                self.constants.append(exact_snapshot(as_tensor(value)))
            return self.constants[-1]
        if is_tensor(value):
            with set_current_trace(None):
                prologue.guard(f"{prologue.call(_tensor_key, symbol)} == {prologue.constant(_tensor_key(value))}")
                operand = prologue.call(contents_of, symbol)
            layout, is_scalar = value._layout, value._is_scalar
        elif isinstance(value, np.generic):
            operand, layout, is_scalar = prologue.call(np.asarray, symbol), Contiguity.DENSE, True
        elif isinstance(value, np.ndarray):
            if axes := self._varying_axes(value, label):
                return self._with_symbolic_sizes(symbol, label, axes)
            prologue.guard_layout(symbol)
            if id(value) in self._windows:
                return self._window(symbol, label)
            operand = symbol if type(value) is np.ndarray else prologue.call(np.asarray, symbol)
            layout, is_scalar = Contiguity.of(value), False
        else:
            symbol = operand = prologue.call(LATE.borrow_gpu_array, symbol)
            prologue.guard(
                f"{prologue.call(_resident_key, symbol)} == {prologue.constant(_resident_key(prologue[symbol]))}"
            )
            layout, is_scalar = Contiguity.of(prologue[symbol]), False
        self.has_swapped |= not prologue[operand].dtype.isnative
        if not is_regular(prologue[operand]):
            operand = prologue.call(regular_copy, operand)
        return self._add(label, symbol, operand, *_described(prologue[operand]), layout, is_scalar).tensor

    def _varying_axes(self, array: Array, label: str) -> list[int]:
        axes = self._shapes.note(label, array.shape) if self._shapes else []
        is_plain = type(array) is np.ndarray and is_regular(array)
        return axes if axes and is_plain and FORMULAS.get() is not None else []

    def _with_symbolic_sizes(self, symbol: str, label: str, axes: list[int]) -> Tensor:
        array = self._prologue[symbol]
        layout, strides = symbolic_layout(symbol, array, axes)
        self._prologue.guard_layout(symbol, layout)
        added = self._add(label, symbol, symbol, Spec(layout[0], array.dtype), strides, Contiguity.of(array), False)
        return added.tensor

    def number(self, number: Number, dtype: DType | None = None) -> Tensor:
        """A number as a scalar of `dtype`, or with no dtype as a weak float. Its value stays known."""
        if number.origin and dtype == INT64 and abs(number.origin[0].value) < _USUAL_INT:
            base, (_, scale, offset) = self.number(number.origin[0], dtype), number.origin
            return (base if scale == 1 else base * scale) + offset
        if (number.symbol, dtype) not in self._numbers:
            prologue, label = self._prologue, ", ".join(sorted(number.labels))
            operand = prologue.call(np.asarray, number.symbol, *([] if dtype is None else [prologue.constant(dtype)]))
            kind = WeakFloat if dtype is None else None
            added = self._add(
                label, number.symbol, operand, *_described(prologue[operand]), Contiguity.DENSE, True, kind
            )
            if dtype is None:
                self.reveal(added)
            elif dtype == INT64 and -_USUAL_INT <= number.value < _USUAL_INT:
                # Knowing that it is not huge, and perhaps not negative, saves checks.
                low = -_USUAL_INT if number.value < 0 else 0
                prologue.guard(f"{low} <= {number.symbol} < {_USUAL_INT}")
                self._trace.intervals.declare(added.parameter, low, _USUAL_INT)
            self._numbers[number.symbol, dtype] = added.tensor
        return self._numbers[number.symbol, dtype]

    def reveal(self, input: Input) -> None:
        """Lets Python see the input's value. If it looks, the region holds for that value alone."""
        self._trace.known[input.parameter.node] = self._prologue[input.operand]
        self._trace.unknown.discard(input.parameter.node)

    def _add(
        self,
        label: str,
        symbol: str,
        operand: str,
        spec: Spec,
        strides: Shape,
        layout: Contiguity,
        is_scalar: bool,
        kind: Any = None,
    ) -> Input:
        parameter = self._trace.parameter(Spec(spec.shape, supported_dtype(spec.dtype)))
        tensor = wrap(parameter, self._trace, layout, is_scalar, kind)
        tensor._cell.predicate = None  # It is first met here, but was there all along.
        self.all.append(Input(label, symbol, operand, parameter, tensor, strides))
        if operand and self._trace.results is not None:
            self.reveal(self.all[-1])
        return self.all[-1]

    def _window(self, symbol: str, label: str) -> Tensor:
        array = self._prologue[symbol]
        span, offset = self._windows[id(array)]
        if id(span) not in self.spans:
            # The prologue can make the span only once it has all of the arrays, so its symbol is set then.
            self.spans[id(span)] = self._add(label, "", "", *_described(span), Contiguity.DENSE, False), []
        whole, members = self.spans[id(span)]
        members.append(symbol)
        self._prologue.guard(f"{symbol}.flags.writeable is {array.flags.writeable}")
        path = (path_step(WINDOW, offset=offset, shape=array.shape, strides=element_strides(array)),)
        with set_current_trace(whole.tensor._cell.trace):  # A native loop may have borrowed it.
            return path_view(whole.tensor, path, Contiguity.of(array), array.flags.writeable)

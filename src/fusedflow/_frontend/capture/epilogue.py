"""The straight-line Python that runs after a region's kernels: it makes the real results, and replays the journal."""

import types
from collections import Counter, deque
from typing import Any

import numpy as np

from fusedflow._base.sizes import Size
from fusedflow._base.structure import next_depth
from fusedflow._frontend.capture.arrays import is_tensor_typed, open_value
from fusedflow._frontend.capture.containers import items_of
from fusedflow._frontend.capture.core import Callback, Capture
from fusedflow._frontend.capture.kinds import ALIASED, identity_of_cell
from fusedflow._frontend.capture.objects import can_instantiate, native_base
from fusedflow._frontend.capture.policy import Mode
from fusedflow._frontend.capture.predicates import always_check
from fusedflow._frontend.capture.ragged import Ragged, owning, real_view
from fusedflow._frontend.capture.ragged_layouts import order_of_axes, shared_base
from fusedflow._frontend.capture.shadows import laid_out, memory_order, shadow_of
from fusedflow._frontend.capture.slots import slots_of
from fusedflow._frontend.capture.sources import base_of
from fusedflow._frontend.capture.type_tags import TYPES
from fusedflow._frontend.capture.values import (
    MISSING,
    Choice,
    Complex,
    Computed,
    Deferred,
    Items,
    Number,
    Range,
    RetryError,
    StandIn,
    describe,
    is_constant,
    is_tensor,
    unsupported,
)
from fusedflow._frontend.tracing.cells import Contiguity
from fusedflow._frontend.tracing.tape import tapes_of
from fusedflow._frontend.tracing.tensor import Tensor, Traced, as_tensor, snapshot, traced_value, wrap
from fusedflow._frontend.tracing.variable import Stateful, Variable
from fusedflow._frontend.tracing.weak import WeakFloat
from fusedflow._ir.graph import Value
from fusedflow._ir.spec import Array, DType

_DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType)


def eager(array: Array) -> Tensor:
    return wrap(array, None, Contiguity.of(array), is_scalar=not array.ndim)


def _complex(real: float, imag: float) -> complex:
    """It is NumPy's if its parts are, which the data may decide."""
    return (complex if type(real) is float else np.complex128)(complex(real, imag))


class Epilogue:
    """Values *escape* through `build`, which gives an expression for each. The plan's outputs are `o0` and so on."""

    def __init__(self, capture: Capture) -> None:
        self.outputs: list[Value] = []
        #: The places of the outputs that stay Tensors, and so may stay on their devices.
        self.tensors: set[int] = set()
        self._capture, self._constant = capture, capture.prologue.constant
        self._symbols: dict[int, str] = {}
        #: The arrays that escape, each with its symbol and whether it is to be a Tensor.
        self._arrays: dict[tuple[int, bool], tuple[Tensor, str, bool]] = {}
        self._mentioned: list[tuple[Tensor, str, bool]] = []
        self._lines: list[str] = []
        self._count = 0

    def build(self, value: Any, as_tensors: bool | None = None, depth: int = 0) -> str:
        """Gives a value's expression. Arrays keep their plain types, unless `as_tensors` says which they get."""
        capture, kind = self._capture, type(value)
        if kind is Number:
            return str(value.symbol)
        if kind is Callback:
            return self.build(value.__wrapped__)
        if as_tensors and tapes_of(None) and (tensor := self._for_tape(value)) is not None:
            return self._array(tensor, as_tensors)
        is_converted = is_tensor(value) and as_tensors not in (None, is_tensor_typed(capture, value))
        if capture.heap.is_external(value) and not is_converted:
            return capture.heap.symbol(value)
        if is_constant(value) or issubclass(kind, (type, *_DESCRIPTORS)) or value is MISSING or kind is Size:
            return self._constant(value)
        if is_tensor(value) and kind is not WeakFloat and (is_converted or kind is Tensor or issubclass(kind, Traced)):
            return self._array(value, as_tensors)
        if id(value) in self._symbols:
            return self._symbols[id(value)]
        if (isinstance(value, StandIn) and kind is not Computed) or id(value) in capture.heap.rows:
            return self._define(
                value,
                self._stand_in(
                    capture.heap.rows.get(id(value), value),
                    lambda item: self.build(item, as_tensors, next_depth(depth)),
                ),
            )
        if kind is Computed or kind is WeakFloat:
            return self._define(value, self._number(value if kind is Computed else Computed(value._read(), (float,))))
        if (
            isinstance(value, Variable | Stateful)
            and capture.trace.has_made_variables
            and not getattr(value, "_home", None)
        ):
            return self._constant(value)  # The capture that made it serves one call alone.
        return self._object(value, lambda item: self.build(item, as_tensors, next_depth(depth)))

    def _for_tape(self, value: Any) -> Tensor | None:
        """A result that a tape must follow is a Tensor, even if Python would give a number."""
        if type(value) is Ragged or id(value) in self._capture.heap.rows:
            unsupported("under a tape, it returns something whose length changes")
        is_inexact = type(value) in (WeakFloat, Complex) or (type(value) is Computed and value.tensor.dtype.kind == "f")
        return as_tensor(open_value(self._capture, value)) if is_inexact else None

    def _array(self, array: Tensor, as_tensors: bool | None) -> str:
        as_tensor = is_tensor_typed(self._capture, array) if as_tensors is None else as_tensors
        self._mentioned.append(
            self._arrays.setdefault((id(array), as_tensor), (array, f"a{len(self._arrays)}", as_tensor))
        )
        return self._mentioned[-1][1]

    def _name(self, value: Any) -> str:
        self._count += 1
        self._capture.made[id(value)] = value  # So that its identity is not used again.
        return self._symbols.setdefault(id(value), f"e{self._count}")

    def _define(self, value: Any, expression: str) -> str:
        self._lines.append(f"{self._name(value)} = {expression}")
        return self._symbols[id(value)]

    def _output(self, tensor: Any) -> str:
        self.outputs.append(traced_value(tensor))
        return f"o{len(self.outputs) - 1}"

    def _number(self, number: Computed) -> str:
        kind = (
            self._constant(number.types[0])
            if number.tag is None
            else f"{self._constant(TYPES)}[int({self._output(number.tag)})]"
        )
        return f"{kind}({self._output(number.tensor)}[()])"

    def _stand_in(self, value: Any, build: Any) -> str:
        if isinstance(value, Items):
            return f"{self._constant(value.unpacker())}({', '.join(map(self._output, value.arrays()))})"
        if type(value) is Choice and not any(option is MISSING for option in value.options):
            return f"({', '.join(map(build, value.options))})[{self._output(value.which)}]"
        if type(value) is Deferred:
            return str(self._capture.deferral.escape(value))
        if type(value) is Complex:
            return f"{self._constant(_complex)}({build(value.real)}, {build(value.imag)})"
        if type(value) is Range:
            return f"range({build(value.start)}, {build(value.stop)}, {build(value.step)})"
        if type(value) is not Ragged:
            unsupported(f"{describe(value)} may outlive it")
        if value.base is None and value.prefix_of is not None:
            value = owning(snapshot(value.prefix_of), value.lengths)
        base = shared_base(self._capture, value)
        if not value.is_view:
            return str(build(base))
        starts, lengths = (
            [build(as_tensor(x)) if is_tensor(x) else str(x) for x in xs]
            for xs in ([i.start for i in value.indices], value.lengths)
        )
        steps = self._constant([index[1:] for index in value.indices])
        return f"{self._constant(real_view)}({build(base)}, [{', '.join(starts)}], {steps}, [{', '.join(lengths)}])"

    def _object(self, value: Any, build: Any) -> str:
        cls: Any = type(value)
        base = base_of(cls)
        if cls is slice:
            return self._define(value, f"slice({build(value.start)}, {build(value.stop)}, {build(value.step)})")
        if cls is types.MethodType and type(value.__func__) is types.FunctionType:
            return self._define(value, f"{self._constant(cls)}({build(value.__func__)}, {build(value.__self__)})")
        if not can_instantiate(cls) or issubclass(cls, BaseException) or id(value) in self._capture.natives:
            unsupported(f"{describe(value)} that it makes outlives it")

        def listed() -> str:
            return f"({''.join(f'{build(item)}, ' for item in items_of(value, base))})"

        if cls is tuple:
            return self._define(value, listed())
        new = f"{self._constant(native_base(cls).__new__)}({self._constant(cls)}"
        if base in (tuple, frozenset):
            symbol = self._define(value, f"{new}, {listed()})")
        else:  # A mutable object is made before its parts, which may lead back to it.
            symbol = self._define(value, {list: "[]", dict: "{}"}.get(cls, f"{new})"))
            if base:
                arguments = [symbol, listed(), *([self._constant(value.maxlen)] if base is deque else [])]
                self._lines.append(f"{self._constant(base.__init__)}({', '.join(arguments)})")
        for slot in slots_of(cls):
            try:
                item = slot.__get__(value)
            except AttributeError:
                continue
            self._lines.append(f"{self._constant(slot)}.__set__({symbol}, {build(item)})")
        if cls.__dictoffset__ and (namespace := object.__getattribute__(value, "__dict__")):
            built = build(namespace)
            self._lines.append(
                f"{symbol}.__dict__.update({built})"
                if native_base(cls) is types.SimpleNamespace
                else f"object.__setattr__({symbol}, '__dict__', {built})"
            )
        return symbol

    def finish(self) -> list[str]:
        """The lines that make everything that was built."""
        objects, lines, made = self._lines, list[str](), set[str]()
        sharers = Counter(array._cell for array, _, _ in self._arrays.values() if isinstance(array, Traced))
        self._check_copied_views(sharers)

        def make(array: Tensor, symbol: str, as_tensor: bool) -> None:
            if symbol in made:
                return
            made.add(symbol)
            if as_tensor != is_tensor_typed(self._capture, array) or not self._must_be_view(array, sharers):
                lines.append(f"{symbol} = {self._originals(array, sharers)}{self._fresh(array, as_tensor)}")
                return
            function, args, kwargs, place, _ = self._capture.recipes[id(array)][1]
            arguments, sources = self._lines, self._mentioned = list[str](), list[tuple[Tensor, str, bool]]()
            call = f"{self._constant(function)}(*{self.build(args)}, **{self.build(kwargs)})"
            for source in sources:
                make(*source)
            lines.extend([*arguments, f"{symbol} = {call}" + ("" if place is None else f"[{place}]")])

        for entry in list(self._arrays.values()):
            make(*entry)
        return [*lines, *objects]

    def _check_copied_views(self, sharers: Counter[Any]) -> None:
        seen = {*sharers, *(input.tensor._cell for input in self._capture.inputs.all)}
        families = [cell.family() for cell in seen if not self._capture.copied_views.isdisjoint(cell.family())]
        if any(sum(not family.isdisjoint(cell.family()) for cell in seen) > 1 for family in families):
            unsupported("a slice of changing length outlives it, together with what may be a view of that")

    def _laid_out(self, array: str, axes: tuple[int, ...], dtype: DType) -> str:
        return f"{self._constant(laid_out)}({array}, {self._constant(axes)}, {self._constant(dtype)})"

    def _trimmed(self, array: Ragged) -> str:
        base, axes = array.materialize(), order_of_axes(array)
        # A kernel reorders faster, but must not be given the unset lengths of a branch that was not taken.
        if axes and not array.is_from_branch and base._cell not in self._capture.identities:
            return f"{self._trimmed(array.permuted(axes))}.transpose{tuple(np.argsort(axes).tolist())}"
        start = f"trimmed({', '.join(self._output(as_tensor(x)) for x in (base, *array.lengths))})"
        return self._laid_out(start, axes, array.dtype) if axes else start

    def _originals(self, array: Tensor, sharers: Counter[Any]) -> str:
        """For a copy that stands for one of several arrays: the start of an expression that gives the input it is.

        If it turns out to share memory with anything else that the caller sees, a check fails, and Python takes over.
        """
        capture, text = self._capture, ""
        if type(array) is not Traced or not (cell := array._cell).origins or not capture.can_rerun:
            return text
        inputs = {input.tensor._cell: input for input in capture.inputs.all}
        identity: Any = identity_of_cell(capture, cell)
        for other in dict.fromkeys([*inputs, *sharers]):
            if other is not cell and other.family() & cell.family():
                if capture.has_aliases and capture.has_skippable_loops:  # The check might fail on every call.
                    capture.hints.guards_trips = True
                    raise RetryError
                known: Any = identity_of_cell(capture, other)
                is_same, is_apart = identity == known, abs(identity) != abs(known)
                # The span of several arrays that overlap has no symbol, since it is not an object.
                is_object = (
                    other in inputs and inputs[other].symbol != "" and array._link is None and sharers[cell] == 1
                )
                is_right = (identity != ALIASED) & (is_apart | (is_object & is_same))
                always_check(is_right, RuntimeError, "two results share memory")
                text += f"{inputs[other].symbol} if {self._output(is_same)} else " if is_object else ""
        return text

    def _must_be_view(self, array: Tensor, sharers: Counter[Any]) -> bool:
        """Whether anyone could tell the view from a copy."""
        if (
            id(array) not in self._capture.recipes
            or not self._capture.recipes[id(array)][1].is_view
            or array._is_scalar
        ):
            return False
        array._cell.check_readable()
        root, is_read_only = array, False
        while root._link:
            is_read_only |= root._link.write is None
            root = root._link.parent
        cells = {array._cell, *(array._cell.may_alias or ())}
        is_input = any(input.tensor._cell in cells for input in self._capture.inputs.all)
        has_gaps = (
            root is not array and array._layout is not Contiguity.DENSE and self._capture.policy.mode is not Mode.WHOLE
        )
        is_of_stand_in = any(cell.origins for cell in cells - {array._cell})
        return is_input or is_of_stand_in or is_read_only or has_gaps or sum(sharers[cell] for cell in cells) > 1

    def _fresh(self, array: Tensor, as_tensor: bool) -> str:
        if not as_tensor and 0 in array._spec.shape and array.ndim == 1:
            return f"{self._constant(np.empty)}(0, {self._constant(array.dtype)})"
        if id(array) in self._capture.owners:
            whole = self._trimmed(self._capture.owners[id(array)])
            return f"{self._constant(eager)}({whole})" if as_tensor else whole
        output = self._output(array)
        if as_tensor:
            self.tensors.add(len(self.outputs) - 1)
            return f"{self._constant(eager)}({output})"
        if not array.ndim:
            is_scalar = (
                array._is_scalar or self._capture.policy.mode is Mode.WHOLE or is_tensor_typed(self._capture, array)
            )
            return f"{output}[()]" if is_scalar else output
        is_transform = self._capture.policy.mode is Mode.WHOLE or not isinstance(array, Traced)
        if not is_transform and (shadow := shadow_of(self._capture, array)) is not None:
            return self._laid_out(output, memory_order(shadow), shadow.dtype)
        is_reordered = array.ndim > 1 and array._read()._layout is Contiguity.DENSE
        return f"{self._constant(np.ascontiguousarray)}({output})" if is_reordered else output

"""The kinds of value that a variable may hold where paths meet, and the tensors that such a value is made of.

`join` gives a kind that covers two others. A value of a kind is taken apart by `leaves`, and made again by `rebuild`.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fusedflow._base.locations import located
from fusedflow._frontend.capture.core import Capture, Recipe
from fusedflow._frontend.capture.integers import declare_ordinary, is_ordinary
from fusedflow._frontend.capture.numbers import as_computed, exactly, is_scalar, tag_of, typed_scalar
from fusedflow._frontend.capture.predicates import sides
from fusedflow._frontend.capture.ragged import Ragged, owning
from fusedflow._frontend.capture.ragged_layouts import order_of_axes, shared_base
from fusedflow._frontend.capture.shadows import in_common_order, shadow_of
from fusedflow._frontend.capture.values import (
    MISSING,
    Choice,
    Complex,
    Computed,
    Number,
    is_constant,
    unsupported,
    value_key,
)
from fusedflow._frontend.control.bodies import unset
from fusedflow._frontend.numpy.common import converted
from fusedflow._frontend.numpy.selections import Selection, SelectionError
from fusedflow._frontend.ops.indexing import UPDATE
from fusedflow._frontend.ops.shaping import SLICE
from fusedflow._frontend.tracing.bounds import declare
from fusedflow._frontend.tracing.branching import moved
from fusedflow._frontend.tracing.cells import Cell, Contiguity
from fusedflow._frontend.tracing.tensor import Tensor, Traced, apply, as_tensor, snapshot
from fusedflow._ir.scalar.expr import INT64
from fusedflow._ir.spec import DType, Shape, Spec

_MOST_OPTIONS = 16
_TAG, _FLOAT = Spec((), INT64), Spec((), np.dtype(float))
#: The identity of an array that may share memory with any other. That of a view is its base's, negated.
ALIASED = -(2**62)

#: A value's tensors. None stands for one that is never used.
Leaves = list[Tensor | None]


@dataclass(frozen=True, eq=False)
class Same:
    """Just this value."""

    value: Any

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Same):
            return False
        a, b = self.value, other.value
        return (
            a is b
            or (is_constant(a) and value_key(a) == value_key(b))
            or (type(a) is type(b) is Number and a.symbol == b.symbol)
        )

    def __hash__(self) -> int:
        return 0


@dataclass(frozen=True)
class Scalar:
    types: tuple[type, ...]
    #: The dtypes of the values that are computed, and the constants.
    dtypes: frozenset[DType] = frozenset()
    constants: tuple[Any, ...] = ()
    #: Whether it may be an int that is too large to compute with unchecked.
    is_huge: bool = False

    @functools.cached_property
    def dtype(self) -> DType:
        """What it is stored as. A constant such as the 0 that a sum starts from does not make that wider."""
        if self.dtypes:
            narrow = np.result_type(*self.dtypes)
            if all(_holds(narrow, constant) for constant in self.constants):
                return narrow
        return np.result_type(*self.dtypes, *(np.dtype(type(constant)) for constant in self.constants))


def _holds(dtype: DType, constant: Any) -> bool:
    if dtype.kind in "iub":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return isinstance(constant, int | np.integer | np.bool_) and low <= int(constant) <= high
    return bool(dtype.type(constant).item() == constant or constant != constant)


@dataclass(frozen=True)
class Array:
    #: For an axis whose length changes, the size is its capacity.
    spec: Spec
    ragged: frozenset[int]
    layout: Contiguity
    is_tensor_typed: bool
    #: The arrays whose memory it may share.
    origins: frozenset[Cell] = frozenset()
    #: Whether it is one of NumPy's complex scalars, which `Scalar` does not cover.
    is_scalar: bool = False
    #: Arrays that it covers, which tell its memory order.
    samples: tuple[Tensor, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Record:
    """A tuple, or a complex number."""

    cls: type
    fields: tuple[Kind, ...]


@dataclass(frozen=True)
class OneOf:
    options: tuple[Kind, ...] = field(default_factory=tuple)


Kind = Same | Scalar | Array | Record | OneOf


def _fields(value: Any) -> Sequence[Any] | None:
    if type(value) is Complex:
        return value.real, value.imag
    is_tuple = type(value) is tuple or (
        issubclass(type(value), tuple) and hasattr(type(value), "_fields") and not type(value).__dictoffset__
    )
    return tuple(value) if is_tuple else None


def _as_complex(capture: Capture, value: Any) -> Any:
    if type(value.value if type(value) is Number else value) is complex:
        return Complex(capture.call(getattr, value, "real"), capture.call(getattr, value, "imag"))
    return value


def is_array(value: Any) -> bool:
    return type(value) is Ragged or (type(value) is Traced and not value._is_scalar)


def expanded(capture: Capture, kind: Kind) -> Kind:
    """The kind of the values that are like the one in a `Same`. For an object, that is itself."""
    if not isinstance(kind, Same):
        return kind
    if type(kind.value) is Selection:
        raise SelectionError(located("the length of x[mask] depends on the data, and it outlives a loop or a branch"))
    value = _as_complex(capture, kind.value)
    if is_scalar(value) and id(value) not in capture.tensor_typed:
        if is_constant(value):
            is_huge = type(value) is int and not is_ordinary(value)
            return (
                Scalar((type(value),), constants=(value,), is_huge=is_huge)
                if not is_huge or abs(value) < 2**63
                else kind
            )
        number = as_computed(capture, value)
        is_huge = int in number.types and number.tensor.dtype == INT64 and not is_ordinary(number.tensor)
        return Scalar(tuple(dict.fromkeys(number.types)), frozenset([number.tensor.dtype]), is_huge=is_huge)
    if type(value) is Ragged:
        ragged = frozenset(
            at for at, n in enumerate(value.lengths) if not isinstance(n, int) or n != value.capacity[at]
        )
        base = shared_base(capture, value)
        layout = Contiguity.UNKNOWN if order_of_axes(value) else Contiguity.DENSE
        samples = (base,) if base.ndim == value.ndim else ()
        return Array(Spec(value.capacity, value.dtype), ragged, layout, False, base._cell.family(), samples=samples)
    if type(value) is Traced and value._is_scalar and id(value) not in capture.tensor_typed:
        return Array(value._spec, frozenset(), Contiguity.DENSE, False, is_scalar=True)
    if type(value) is Traced:
        is_tensor_typed, origins = id(value) in capture.tensor_typed, value._cell.family()
        return Array(value._spec, frozenset(), value._layout, is_tensor_typed, origins, samples=(value,))
    if type(value) is Choice:
        return functools.reduce(functools.partial(join, capture), _options(kind))
    fields = _fields(value)
    return kind if fields is None else Record(type(value), tuple(map(Same, fields)))


def generalized(capture: Capture, kind: Kind) -> Kind:
    """A kind that refers to no tensor."""
    if isinstance(kind, Same) and (is_constant(kind.value) or type(kind.value) is Number):
        return kind
    kind = expanded(capture, kind)
    if isinstance(kind, Record):
        return Record(kind.cls, tuple(generalized(capture, part) for part in kind.fields))
    return OneOf(tuple(generalized(capture, part) for part in kind.options)) if isinstance(kind, OneOf) else kind


def _type_of(kind: Array) -> tuple[Any, ...]:
    return kind.spec.dtype, len(kind.spec.shape), kind.is_tensor_typed, kind.is_scalar


def _merged(capture: Capture, a: Kind, b: Kind) -> Kind | None:
    """A kind that covers both and is no choice between them, if there is one."""
    if a == b:
        return a
    match expanded(capture, a), expanded(capture, b):
        case Scalar() as a, Scalar() as b if capture.arithmetic:
            dtype = capture.arithmetic.common([np.dtype(kind) for kind in a.types + b.types])
            return Scalar((dtype.type,), frozenset([dtype]))
        case Scalar() as a, Scalar() as b:
            types, constants = (
                tuple(dict.fromkeys(a.types + b.types)),
                {value_key(x): x for x in a.constants + b.constants},
            )
            return Scalar(types, a.dtypes | b.dtypes, tuple(constants.values()), a.is_huge or b.is_huge)
        case Record() as a, Record() as b if a.cls is b.cls and len(a.fields) == len(b.fields):
            return Record(a.cls, tuple(map(functools.partial(join, capture), a.fields, b.fields)))
        case Array() as a, Array() as b if _type_of(a) == _type_of(b):
            ragged, sizes = a.ragged | b.ragged, list(zip(a.spec.shape, b.spec.shape, strict=True))
            if all(x == y or axis in ragged for axis, (x, y) in enumerate(sizes)):
                spec = Spec(tuple(map(max, sizes)), a.spec.dtype)
                both = replace(a, origins=a.origins | b.origins, samples=a.samples + b.samples)
                return replace(both, spec=spec, ragged=ragged, layout=min(a.layout, b.layout))
    return None


def _options(kind: Kind) -> list[Kind]:
    if isinstance(kind, Same) and type(kind.value) is Choice:
        return list(map(Same, kind.value.options))
    return list(kind.options) if isinstance(kind, OneOf) else [kind]


def join(capture: Capture, a: Kind, b: Kind, keeps: Any = lambda _: False) -> Kind:
    """A kind that covers both. Two arrays that `keeps` is true of stay apart, as the options of a choice."""
    if a == b:
        return a
    options: list[Kind] = []
    for new in (*_options(a), *_options(b)):
        for place, old in enumerate(options):
            is_kept = all(isinstance(x, Same) and is_array(x.value) and keeps(x.value) for x in (old, new))
            if (both := old if old == new else None if is_kept else _merged(capture, old, new)) is not None:
                options[place] = both
                break
        else:
            options.append(new)
    if len(options) > _MOST_OPTIONS:
        unsupported("a variable may hold too many kinds of value")
    return options[0] if len(options) == 1 else OneOf(tuple(options))


def specs(kind: Kind) -> list[Spec]:
    match kind:
        case Scalar():
            return [Spec((), kind.dtype), _TAG][: 1 + (len(kind.types) > 1)]
        case Array():
            return [kind.spec, *[_TAG] * (1 + len(kind.ragged))]
        case Record():
            return [spec for part in kind.fields for spec in specs(part)]
        case OneOf():
            return [_TAG, *(spec for part in kind.options for spec in specs(part))]
    return []


def leaves(capture: Capture, kind: Kind, value: Any) -> Leaves:
    if isinstance(kind, Same):
        return []
    if type(value) is Choice:
        return _choice_leaves(capture, kind, value)
    match kind:
        case Scalar() if capture.arithmetic:
            return [capture.arithmetic.converted(value, kind.dtype)]
        case Scalar():
            number = as_computed(capture, value)
            tensor = as_tensor(value, kind.dtype) if is_constant(value) else exactly(number.tensor, kind.dtype)
            tag = [as_tensor(tag_of(number))] if len(kind.types) > 1 else []
            return [converted(tensor, kind.dtype), *tag]
        case Record():
            pairs = zip(kind.fields, _fields(_as_complex(capture, value)) or (), strict=True)
            return [leaf for part, item in pairs for leaf in leaves(capture, part, item)]
        case Array():
            return _array_leaves(capture, kind, value)
    place = _place(capture, kind, value)
    assert place is not None
    parts = [leaves(capture, x, value) if at == place else [None] * len(specs(x)) for at, x in enumerate(kind.options)]
    if (holder := _holder(kind)) is not None and holder != place:
        parts[holder] = _as_held(capture, kind.options[holder], value)
    return [as_tensor(place), *itertools.chain(*parts)]


def _choice_leaves(capture: Capture, kind: Kind, choice: Choice) -> Leaves:
    """Where the options are the kind's own, taking them apart afresh would hide from a loop what is unchanged."""
    options = kind.options if isinstance(kind, OneOf) else ()
    is_alike = isinstance(kind, OneOf) and all(_place(capture, kind, x) == at for at, x in enumerate(choice.options))
    holds = is_alike and choice.holder is not None and choice.holder == _holder(OneOf(options))
    if holds and len(options) == len(choice.options):
        return [choice.which, *itertools.chain(*map(functools.partial(leaves, capture), options, choice.options))]
    found: Leaves = [None] * len(specs(kind))
    for option in sides(capture, choice):
        found = list(map(moved, leaves(capture, kind, option), found))
    return [choice.which, *found[1:]] if is_alike else found


def _holder(kind: OneOf) -> int | None:
    """Finds a complex option that can also hold the others' values, such as the 0 that a sum starts from."""
    others = [place for place, option in enumerate(kind.options) if not _is_pythons_number(option)]
    match [kind.options[place] for place in others]:
        case [Array(is_scalar=True)]:
            return others[0]
        case [Record(cls, (Scalar(), Scalar())) as pair] if cls is Complex and specs(pair) == [_FLOAT, _FLOAT]:
            return others[0]
    return None


def _is_pythons_number(kind: Kind) -> bool:
    number: Any = kind.value if isinstance(kind, Same) else kind
    if type(number) in (Scalar, Computed):
        return number.types in ((int,), (float,))
    return type(number) in (int, float, complex) and abs(number.real) < 2**63


def _as_held(capture: Capture, holder: Kind, number: Any) -> Leaves:
    if not isinstance(holder, Array):
        return leaves(capture, holder, capture.call(complex, number))
    tensor = as_tensor(number, np.dtype(complex)) if is_constant(number) else as_computed(capture, number).tensor
    return [converted(tensor, holder.spec.dtype), as_tensor(0)]


def _place(capture: Capture, kind: OneOf, value: Any) -> int | None:
    """The index of the option that covers a value."""
    if (own := Same(value)) in kind.options:
        return kind.options.index(own)
    wider = (at for at, x in enumerate(kind.options) if not isinstance(x, Same) and _merged(capture, x, own))
    return next(wider, None)


def _array_leaves(capture: Capture, kind: Array, value: Any) -> Leaves:
    if type(value) is Ragged:
        lengths, identity = (
            value.lengths,
            _aliased(capture) if value.is_view else identity_of(capture, value.materialize()),
        )
        contents = value.padded(kind.spec.shape)
    else:
        lengths, identity, contents = value.shape, identity_of(capture, value), snapshot(value)
    if contents.shape != kind.spec.shape:
        path = ((SLICE, (("region", tuple(map(range, contents.shape))),)),)
        contents = apply(UPDATE, unset(kind.spec), contents, path=path)
    return [contents, identity, *(as_tensor(lengths[axis]) for axis in sorted(kind.ragged))]


def identity_of(capture: Capture, array: Tensor) -> Tensor:
    """A number that tells which array object this is, when the region runs."""
    if array._cell.may_alias:
        return _aliased(capture)
    identity = identity_of_cell(capture, array._cell)
    return identity if array._link is None else -abs(identity)


def _aliased(capture: Capture) -> Tensor:
    capture.has_aliases = True
    return as_tensor(ALIASED)


def identity_of_cell(capture: Capture, cell: Cell) -> Tensor:
    if cell in capture.identities:
        return capture.identities[cell]
    return as_tensor(capture.serials.setdefault(cell, len(capture.serials) + 1))


def rebuild(capture: Capture, kind: Kind, tensors: Iterator[Tensor | None], keeps_order: bool = False) -> Any:
    def take(spec: Spec) -> Tensor:
        tensor = snapshot(unset(spec) if (found := next(tensors)) is None else found)
        tensor._is_scalar = not spec.shape
        return tensor

    match kind:
        case Scalar():
            tensor, *tag = map(take, specs(kind))
            return typed_scalar(tensor, kind.types, *tag)
        case Record():
            fields = [rebuild(capture, part, tensors, keeps_order) for part in kind.fields]
            return Complex(*fields) if kind.cls is Complex else tuple.__new__(kind.cls, fields)
        case OneOf():
            return Choice(take(_TAG), tuple([rebuild(capture, part, tensors) for part in kind.options]), _holder(kind))
        case Array():
            array, identity, *lengths = map(take, specs(kind))
            array._layout, array._is_scalar = kind.layout, kind.is_scalar
            array._cell.stand_for(kind.origins)
            capture.identities[array._cell] = identity
            if kind.is_tensor_typed:
                capture.tensor_typed[id(array)] = array
            shape: Shape = kind.spec.shape
            known = dict(zip(sorted(kind.ragged), lengths, strict=True))
            if kind.layout is Contiguity.UNKNOWN and kind.samples:
                arguments = shape, keeps_order, *kind.samples
                capture.recipes[id(array)] = array, Recipe(in_common_order, arguments, {}, None, is_view=False)
            if not known:
                return array
            ragged = owning(array, [known.get(axis, size) for axis, size in enumerate(shape)])
            ragged.shadow = functools.cache(functools.partial(shadow_of, capture, array))
            return ragged
    return kind.value


def declare_ranges(kind: Kind, tensors: Iterator[Tensor]) -> None:
    """Notes what is known of the integers among a kind's leaves, where those are new: a loop's carries or results."""
    if isinstance(kind, Record | OneOf):
        if isinstance(kind, OneOf):
            declare(next(tensors), 0, len(kind.options))
        for part in kind.fields if isinstance(kind, Record) else kind.options:
            declare_ranges(part, tensors)
        return
    own = [next(tensors) for _ in specs(kind)]
    if isinstance(kind, Scalar) and kind.dtype == INT64 and not kind.is_huge and {int, bool}.issuperset(kind.types):
        declare_ordinary(own[0])
    if isinstance(kind, Array):
        for axis, length in zip(sorted(kind.ragged), own[2:], strict=True):
            declare(length, 0, kind.spec.shape[axis] + 1)


def map_origins(kind: Kind, function: Any) -> Kind:
    match kind:
        case Array():
            return replace(kind, origins=frozenset(function(kind.origins)))
        case Record():
            return Record(kind.cls, tuple(map_origins(part, function) for part in kind.fields))
        case OneOf():
            return OneOf(tuple(map_origins(part, function) for part in kind.options))
    return kind


def origins_of(kind: Kind) -> frozenset[Cell]:
    parts = kind.fields if isinstance(kind, Record) else kind.options if isinstance(kind, OneOf) else ()
    return kind.origins if isinstance(kind, Array) else frozenset[Cell]().union(*map(origins_of, parts))


def is_covered(old: Kind, new: Kind, ignores_origins: bool = False) -> bool:
    """Whether carries of one kind can hold the values of another, which is at least as wide."""
    match old, new:
        case Scalar(), Scalar():
            return (old.types, old.dtype, old.is_huge) == (new.types, new.dtype, new.is_huge)
        case Array(), Array() if ignores_origins:
            return old == replace(new, origins=old.origins)
        case (Record(_, a), Record(_, b)) | (OneOf(a), OneOf(b)):
            return len(a) == len(b) and all(is_covered(*pair, ignores_origins) for pair in zip(a, b, strict=True))
    return old == new


def last_value(capture: Capture, carried: Kind, result: Kind, tensors: Sequence[Tensor]) -> Any:
    """A carry's last value. It is not the first one, so it may be known to be of a narrower kind."""
    narrow = expanded(capture, result)
    if isinstance(result, Same):
        return result.value
    if isinstance(carried, Scalar) and isinstance(narrow, Scalar) and len(narrow.types) == 1:
        return typed_scalar(tensors[0], narrow.types)
    if isinstance(carried, Array) and isinstance(narrow, Array):
        carried = replace(carried, origins=narrow.origins, samples=narrow.samples)
    value = rebuild(capture, carried, iter(tensors))
    if type(value) is Choice and not isinstance(narrow, OneOf) and len(value.options) == 2:
        return next((option for option, other in (value.options, value.options[::-1]) if other is MISSING), value)
    return value

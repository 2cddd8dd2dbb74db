"""Declared shapes and dtypes, for placeholders and for `input_signature`."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusedflow._base.locations import located, numpy_errors
from fusedflow._base.structure import as_container, paired_children
from fusedflow._frontend.tracing.conversion import convert_losslessly
from fusedflow._frontend.tracing.tensor import Tensor, as_plain_array, as_tensor, holds_tensor
from fusedflow._frontend.tracing.weak import WeakFloat
from fusedflow._ir.spec import DType, supported_dtype
from fusedflow.errors import DTypeError, ShapeError

PartialShape = tuple[int | None, ...] | None


@dataclass(frozen=True, init=False)
class TensorSpec:
    """A shape and a dtype. A size of None stands for any size, and a shape of None for any shape."""

    shape: PartialShape
    dtype: DType

    def __init__(self, shape: Iterable[int | None] | int | None, dtype: Any = np.float64) -> None:
        with numpy_errors():
            given = shape if shape is None or isinstance(shape, Iterable) else (shape,)
            sizes = None if given is None else tuple(None if n is None else operator.index(n) for n in given)
            object.__setattr__(self, "dtype", supported_dtype(np.dtype(dtype)))
        if any(size is not None and size < 0 for size in sizes or ()):
            raise ShapeError(located(f"the shape {sizes} has a negative size. Use None for a size that may vary"))
        object.__setattr__(self, "shape", sizes)


def check_shape(declared: PartialShape, shape: PartialShape, subject: str) -> None:
    if declared is None or shape is None:
        return
    if len(shape) != len(declared) or any(a != b and None not in (a, b) for a, b in zip(shape, declared, strict=True)):
        raise ShapeError(located(f"{subject} has shape {declared}, and cannot take shape {shape}"))


def example_of(leaf: Any) -> Any:
    """An array for a TensorSpec. Anything else stays as it is."""
    if not isinstance(leaf, TensorSpec):
        return leaf
    if leaf.shape is None or None in leaf.shape:
        raise ShapeError(located(f"precompile needs whole shapes, not {leaf.shape}. Call it once for each size"))
    return np.zeros(leaf.shape, leaf.dtype)


def conform(declared: Any, value: Any, name: str) -> Any:
    """Checks an argument against its part of an `input_signature`. Python numbers and lists become arrays."""
    subject = f"the argument {name!r}"
    if not isinstance(declared, TensorSpec):
        pairs = paired_children(declared, value)
        if pairs is None or (given := as_container(value)) is None:
            raise DTypeError(located(f"{subject} does not have the structure that input_signature gives it"))
        return given.rebuild([conform(*pair, name) for pair in pairs])
    if holds_tensor(value):
        value = as_tensor(value)
    elif isinstance(value, Tensor):
        value = value.astype(declared.dtype) if type(value) is WeakFloat and declared.dtype.kind in "fc" else value
    else:
        value = (
            as_plain_array(value) if hasattr(value, "__array__") else convert_losslessly(value, declared.dtype, subject)
        )
    if supported_dtype(value.dtype) != declared.dtype:
        raise DTypeError(located(f"{subject} must be {declared.dtype}, not {value.dtype}"))
    check_shape(declared.shape, value.shape, subject)
    return value

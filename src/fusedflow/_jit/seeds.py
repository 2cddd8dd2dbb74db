"""The seeds and results of reverse mode, with TensorFlow's conventions. Tapes and `gradients` share them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusedflow._base.locations import located
from fusedflow._base.structure import leaves_like, leaves_of
from fusedflow._frontend.ops.rules import Cotangent, filled
from fusedflow._frontend.tracing.cells import Contents
from fusedflow._frontend.tracing.tensor import Tensor, contents_of, identity_copy
from fusedflow._frontend.tracing.variable import Variable
from fusedflow._frontend.transforms.derivatives import conform_to_primal
from fusedflow._frontend.transforms.reverse import tensor_of, zeros_like
from fusedflow.errors import DTypeError, InvalidArgumentError


def source_contents(source: Tensor) -> Contents:
    return source._anchor if isinstance(source, Variable) else contents_of(source._read())


def seeded(target: Tensor, weight: Any) -> tuple[Contents, Cotangent]:
    y = tensor_of(contents := source_contents(target))
    return contents, Cotangent(
        filled(y.shape, 1, y.dtype) if weight is None else conform_to_primal(weight, y, "a cotangent")
    )


def finished(cotangent: Cotangent | None, source: Contents, zeros: bool) -> Tensor | None:
    if cotangent is None:
        return identity_copy(zeros_like(tensor_of(source))) if zeros else None
    return identity_copy(cotangent.materialized())


def tensors_in(nest: Any, role: str) -> list[Tensor]:
    leaves = leaves_of(nest)
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            way_out = "Make the inputs Tensors with ff.constant, or use ff.grad, which takes arrays"
            raise DTypeError(located(f"a gradient's {role} must be a Tensor, not {type(leaf).__name__}. {way_out}"))
    return leaves


def weighted(target: Any, weights: Any) -> list[tuple[Tensor, Any]]:
    """Pairs each target with its output gradient, or with None."""
    targets = tensors_in(target, "target")
    if weights is None:
        return [(y, None) for y in targets]
    # TensorFlow takes the weight of a lone target in a list too.
    if isinstance(target, Tensor) and type(weights) is list and len(weights) == 1 and hasattr(weights[0], "shape"):
        weights = weights[0] if len(weights[0].shape or ()) == len(target.shape or ()) else weights
    return list(zip(targets, leaves_like(weights, target, "the output gradients", "the targets"), strict=True))


def wants_zeros(unconnected_gradients: str) -> bool:
    if unconnected_gradients not in ("none", "zero"):
        raise InvalidArgumentError(located(f"unconnected_gradients is 'none' or 'zero', not {unconnected_gradients!r}"))
    return unconnected_gradients == "zero"


def steepest(recorder: Any, targets: Sequence[tuple[Tensor, Any]], sources: Sequence[Tensor], zeros: bool) -> list[Any]:
    """Computes gradients as TensorFlow defines them: they point uphill, so they conjugate complex cotangents."""
    seeds = [(y, w if w is None or y.dtype.kind != "c" else w.conjugate()) for y, w in targets]
    return [g.conj() if g is not None and g.dtype.kind == "c" else g for g in recorder.gradients(seeds, sources, zeros)]

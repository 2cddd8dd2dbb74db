"""`minimize`, which hands nested parameters and their derivatives to `scipy.optimize`."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedflow._base.locations import located
from fusedflow._base.structure import leaves_like, leaves_of, with_leaves
from fusedflow._frontend.capture.core import follow
from fusedflow._frontend.capture.library import transparent
from fusedflow._ir.spec import Array
from fusedflow._jit.transformed import grad, hessian, jvp, value_and_grad
from fusedflow.errors import DTypeError, InvalidArgumentError

_NEEDS_PRODUCTS = ("newton-cg", "trust-ncg", "trust-krylov", "trust-constr")
_NEEDS_HESSIAN = ("dogleg", "trust-exact")
_NEEDS_NO_GRADIENT = ("nelder-mead", "powell", "cobyla", "cobyqa")


def _slope(gradient: Callable[..., Any], args: tuple[Any, ...], parameters: Any) -> Any:
    return follow(gradient, parameters, *args)


transparent(_slope)


def minimize(
    fn: Callable[..., Any],
    start: Any,
    args: Sequence[Any] = (),
    method: str = "L-BFGS-B",
    bounds: Any = None,
    *,
    lower: Any = None,
    upper: Any = None,
    **options: Any,
) -> Any:
    """Minimizes `fn(parameters, *args)` with `scipy.optimize.minimize`, giving it the derivatives that `method` uses.

    Args:
        start: any nest of real arrays and numbers. The result's `x` and `jac` are nested alike, in float64.
        bounds: SciPy's own, for the elements of all the arrays in order.
        lower: a number, or limits that are nested as `start` is. So is `upper`.
        options: SciPy's other keywords. A `callback` or a constraint gets one flat vector.

    Example:
        >>> found = ff.optimizers.minimize(lambda p: np.sum((p["w"] - 2) ** 2), {"w": np.zeros(2)})
        >>> found.x["w"].round(6)
        array([2., 2.])
    """
    import scipy.optimize

    leaves = list(map(np.asarray, leaves_of(start)))
    if not leaves or any(leaf.dtype.kind not in "iuf" for leaf in leaves):
        raise DTypeError(located("minimize starts from a nest of real arrays and numbers"))
    ends = list(itertools.pairwise([0, *itertools.accumulate(math.prod(leaf.shape) for leaf in leaves)]))

    def nested(vector: Array) -> Any:
        parts = (vector[a:b].reshape(leaf.shape)[()] for (a, b), leaf in zip(ends, leaves, strict=True))
        return with_leaves(start, (part.copy() for part in parts))

    def flat(nest: Any) -> Array:
        parts = [nest] * len(leaves) if np.isscalar(nest) else leaves_like(nest, start, "the limits", "the parameters")
        pairs = zip(parts, leaves, strict=True)
        return np.concatenate([np.broadcast_to(np.asarray(part, float), leaf.shape).ravel() for part, leaf in pairs])

    first, kind = value_and_grad(fn), method.lower()

    def objective(vector: Array) -> Any:
        value, slope = first(nested(vector), *args)
        return float(value) if kind in _NEEDS_NO_GRADIENT else (float(value), flat(slope))

    if kind in _NEEDS_PRODUCTS and "hess" not in options:
        slope = functools.partial(_slope, grad(fn), tuple(args))
        options.setdefault("hessp", lambda vector, along: flat(jvp(slope, [nested(vector)], [nested(along * 1.0)])[1]))
    if kind in _NEEDS_HESSIAN:
        second = hessian(fn)

        def matrix(vector: Array) -> Array:
            blocks = iter(leaves_of(second(nested(vector), *args)))
            return np.block([[np.asarray(next(blocks)).reshape(a.size, b.size) for b in leaves] for a in leaves])

        options.setdefault("hess", matrix)
    if lower is not None or upper is not None:
        if bounds is not None:
            raise InvalidArgumentError(located("minimize takes either bounds, or lower and upper"))
        bounds = scipy.optimize.Bounds(
            flat(-np.inf if lower is None else lower), flat(np.inf if upper is None else upper)
        )
    result = scipy.optimize.minimize(
        objective, flat(start), method=method, jac=kind not in _NEEDS_NO_GRADIENT or None, bounds=bounds, **options
    )
    result.update({key: nested(result[key]) for key in ("x", "jac") if np.shape(result.get(key)) == (ends[-1][1],)})
    return result

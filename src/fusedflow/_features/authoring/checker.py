"""The checker that tests an op's rules against its evaluation."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from fusedflow._base.config import options
from fusedflow._frontend.capture.library import Native
from fusedflow._frontend.tracing.tensor import apply_multiple, as_tensor
from fusedflow._ir.op import Op
from fusedflow._ir.spec import Array
from fusedflow._jit.function import own_function
from fusedflow._jit.transformed import jvp, vjp, vmap
from fusedflow.errors import NoGradientError

# How many elements of each input are moved, one at a time.
_MOST_DIFFERENCES = 24

#: From arrays to a list of arrays.
_Flat = Callable[..., list[Any]]


def check_op(op: Any, /, *inputs: Any, **attrs: Any) -> None:
    """Checks each rule of an op at these inputs, and raises `AssertionError` naming the first that is wrong.

    The result must match its spec, and be the same compiled as on NumPy. The gradient must match finite differences,
    to second order if it can be differentiated; forward mode must match the gradient; and `vmap` must match a loop.
    Choose inputs inside the op's domain. Float64 ones make for a much finer check than float32.
    """
    arrays = [np.array(x) for x in inputs]

    def call(*operands: Any) -> list[Any]:
        tensors = map(as_tensor, operands)
        results = apply_multiple(op, *tensors, **attrs) if isinstance(op, Op) else op(*tensors, **attrs)
        return list(results) if isinstance(results, tuple | list) else [results]

    with options(jit=False, check_nans=False), np.errstate(all="ignore"):
        with _blaming(op, "result"):
            expected = [y.numpy() for y in call(*arrays)]
            _compare(own_function(call)(*arrays), expected, "traced, against eager")
            with options(jit=True):
                _compare(own_function(call)(*arrays), expected, "compiled, against eager")
        if any(y.dtype.kind in "fc" for y in expected):
            _check_derivatives(op, call, arrays)
        with _blaming(op, "batch"):
            _check_batches(call, arrays)


@contextmanager
def _blaming(op: Any, rule: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise AssertionError(f"the {rule} rule of {op.name} is wrong: {error}") from error


def _compare(actual: Sequence[Any], expected: Sequence[Any], subject: str) -> None:
    for ours, theirs in zip(actual, expected, strict=True):
        if theirs.dtype.kind in "fc":
            rtol = np.finfo(theirs.dtype).eps ** 0.7
            atol = rtol * np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol, atol, err_msg=subject, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, subject, strict=True)


def _random_like(arrays: Sequence[Any], seed: int) -> list[Array]:
    def one(x: Any) -> Array:
        real, imaginary = rng.uniform(0.5, 1.5, (2, *x.shape)) * rng.choice([-1, 1], (2, *x.shape))
        return np.array(real + 1j * imaginary if x.dtype.kind == "c" else real, x.dtype)

    rng = np.random.default_rng(seed)
    return list(map(one, arrays))


def _check_derivatives(op: Any, call: _Flat, arrays: Sequence[Array]) -> None:
    places = [place for place, x in enumerate(arrays) if x.dtype.kind in "fc"]
    primals = [arrays[place] for place in places]
    if not primals:
        return

    @own_function
    def value(*moved: Any) -> list[Any]:
        given = dict(enumerate(arrays)) | dict(zip(places, moved, strict=True))
        return [y for y in call(*given.values()) if y.dtype.kind in "fc"]

    weights = _random_like(value(*primals), 0)
    first_order = own_function(functools.partial(_pulled_back, value, weights))
    has_gradient = op.gradient is not None or getattr(op, "pullback", None) is not None
    if has_gradient:
        with _blaming(op, "gradient"):
            _check_differences(value, primals, weights, first_order(*primals))
            expected = first_order(*primals)
            with options(jit=True):
                _compare(first_order(*primals), expected, "compiled, against NumPy")
        with _blaming(op, "second derivative through the gradient"), suppress(NoGradientError):
            again = _random_like(primals, 1)
            _check_differences(first_order, primals, again, own_function(_pulled_back)(first_order, again, *primals))

    # Forward mode is checked wherever it exists. Only a rule that was given has to.
    with _blaming(op, "gradient" if op.jvp is None else "jvp"), suppress(*[NoGradientError] * (op.jvp is None)):
        directions = _random_like(primals, 2)
        tangents = jvp(value, primals, directions)[1]
        if not has_gradient:
            _check_along(value, primals, weights, directions, _paired(weights, tangents), "the tangent")
        else:
            forward, reverse = _paired(weights, tangents), _paired(first_order(*primals), directions)
            scale = _paired(map(np.abs, weights), map(np.abs, tangents))
            if not abs(forward - reverse) <= _eps(primals) ** 0.5 * scale:
                raise AssertionError(f"along one direction forward mode gives {forward}, and reverse mode {reverse}")


def _pulled_back(value: _Flat, weights: Sequence[Any], *primals: Any) -> list[Any]:
    return list(vjp(value, *primals)[1](list(weights)))


def _paired(first: Any, second: Any) -> float:
    return sum(float(np.sum(a * np.asarray(b, complex)).real) for a, b in zip(first, second, strict=True))


def _eps(arrays: Sequence[Any]) -> float:
    return max(float(np.finfo(x.dtype).eps) for x in arrays)


def _check_differences(value: _Flat, primals: Sequence[Array], weights: Sequence[Array], found: Sequence[Any]) -> None:
    for place, x in enumerate(primals):
        for element in np.random.default_rng(place).permutation(x.size)[:_MOST_DIFFERENCES]:
            directions = [np.zeros_like(other) for other in primals]
            size = abs(x.flat[element]) or 1
            directions[place].flat[element] = size * (0.6 + 0.8j if x.dtype.kind == "c" else 1)
            claimed = _paired([np.ravel(found[place])[element]], [directions[place].flat[element]])
            subject = f"the derivative for element {element} of floating-point input {place}"
            _check_along(value, primals, weights, directions, claimed, subject, size)


def _check_along(
    value: _Flat, primals: Any, weights: Any, directions: Any, claimed: float, subject: str, unit: float = 1
) -> None:
    """The slope must lie between those on either side, which allows for a kink."""
    eps = _eps([*primals, *weights])
    step, middle = eps**0.4, value(*primals)
    slopes, noise = [], 0.0
    for h in (-step, step):
        moved = value(*(np.asarray(x + h * d, x.dtype) for x, d in zip(primals, directions, strict=True)))
        changes = [np.where(new == old, 0, new - old) for new, old in zip(moved, middle, strict=True)]
        slopes.append(_paired(weights, changes) / h)
        sizes = [
            np.where(np.isfinite(y) & ((d != 0) | ~d.any()), abs(y), 0) for y, d in zip(middle, changes, strict=True)
        ]
        noise = max(noise, 16 * eps * _paired(map(np.abs, weights), sizes) / step)
    slack = noise + eps**0.4 * max(map(abs, slopes))
    if not min(slopes) - slack <= claimed <= max(slopes) + slack:
        found = sum(slopes) / 2 / unit
        raise AssertionError(f"{subject} is {claimed / unit:.8g} by the rule, but {found:.8g} by finite differences")


def _check_batches(call: _Flat, arrays: Sequence[Array]) -> None:
    """Each input alone and all together. A batch as long as another axis hides a mix-up from the check of shapes."""
    count = len(arrays)
    sizes = {1, 3, *(length for x in arrays for length in x.shape if 1 < length <= 8)}
    for mapped in dict.fromkeys([*((place,) for place in range(count)), tuple(range(count))]):
        for size in sorted(sizes) if mapped else ():
            lanes = [[_varied(x, lane) if at in mapped else x for at, x in enumerate(arrays)] for lane in range(size)]
            expected = [np.stack([y.numpy() for y in ys]) for ys in zip(*(call(*lane) for lane in lanes), strict=True)]
            axes = [-(size % 2) if place in mapped else None for place in range(count)]
            columns = zip(zip(*lanes, strict=True), axes, strict=True)
            stacked = [xs[0] if axis is None else np.stack(xs, axis) for xs, axis in columns]
            _compare(
                vmap(Native(call), axes)(*stacked), expected, f"in_axes={axes} and a batch of {size}, against a loop"
            )


def _varied(x: Array, lane: int) -> Array:
    """Another input that is likely to be as valid."""
    return np.asarray(x * (1 - lane / 64), x.dtype) if x.dtype.kind in "fc" else np.roll(x, lane)

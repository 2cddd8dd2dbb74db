"""`check_op`, which tests an op's shape, derivative and batching rules against its evaluation, and `check_rewrite`."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import numpy as np

from fusedflow._base.config import options
from fusedflow._features.authoring.discovery import load_plugin
from fusedflow._features.authoring.patterns import PatternRewrite
from fusedflow._frontend.capture.library import Native
from fusedflow._frontend.registry import hookimpl
from fusedflow._frontend.tracing.tensor import apply_multiple, as_tensor
from fusedflow._ir.op import Op
from fusedflow._ir.spec import Array
from fusedflow._jit.function import own_function
from fusedflow._jit.transformed import jvp, vjp, vmap
from fusedflow.errors import NoGradientError

# How many elements of each input are perturbed for finite differences, one at a time.
_MAX_PERTURBED = 24

#: A function from arrays to a list of arrays.
_FlatFunction = Callable[..., list[Any]]


def check_op(op: Any, /, *inputs: Any, **attrs: Any) -> None:
    """Checks each rule of an op at these inputs, and raises `AssertionError` naming the first that is wrong.

    The result must match its spec, and be the same compiled as on NumPy. The gradient must match finite differences, to
    second order if it can be differentiated. Forward mode must match the gradient, and `vmap` must match a loop. Choose
    inputs inside the op's domain. Float64 inputs give a much finer check than float32.
    """
    arrays = [np.array(x) for x in inputs]

    def call(*operands: Any) -> list[Any]:
        tensors = map(as_tensor, operands)
        results = apply_multiple(op, *tensors, **attrs) if isinstance(op, Op) else op(*tensors, **attrs)
        return list(results) if isinstance(results, tuple | list) else [results]

    with options(jit=False, check_nans=False), np.errstate(all="ignore"):
        with _checking_rule(op, "result"):
            expected = [y.numpy() for y in call(*arrays)]
            _compare(own_function(call)(*arrays), expected, "traced, against eager")
            with options(jit=True):
                _compare(own_function(call)(*arrays), expected, "compiled, against eager")
        if any(y.dtype.kind in "fc" for y in expected):
            _check_derivatives(op, call, arrays)
        with _checking_rule(op, "batch"):
            _check_batches(call, arrays)


def check_rewrite(rewrite: PatternRewrite, /, *inputs: Any) -> None:
    """Checks that a rewrite fires, and keeps values and gradients. Raises `AssertionError` naming what is wrong.

    The inputs default to its example.
    """
    arrays = [np.array(x) for x in inputs or rewrite.example]
    floats = [at for at, x in enumerate(arrays) if x.dtype.kind in "fc"]
    hooks = SimpleNamespace(fusedflow_register_rewrites=hookimpl(lambda register: register(rewrite)))

    def gradients(function: Callable[..., Any], weights: Sequence[Any]) -> list[Any]:
        def value(*perturbed: Any) -> list[Any]:
            return [function(*(dict(enumerate(arrays)) | dict(zip(floats, perturbed, strict=True))).values())]

        return own_function(_vjp)(own_function(value), weights, *(arrays[at] for at in floats))  # type: ignore[no-any-return]

    def check(subject: str, found: Callable[[], Sequence[Any]], expected: Sequence[Any]) -> None:
        try:
            _compare(found(), expected, "the replacement, against the pattern")
        except Exception as error:
            raise AssertionError(f"the rewrite {rewrite.name!r} changes {subject}: {error}") from error

    with options(jit=False, check_nans=False), np.errstate(all="ignore"):
        expected = [own_function(rewrite.pattern)(*arrays)]
        check("values", lambda: [own_function(rewrite.replacement)(*arrays)], expected)
        if floats and expected[0].dtype.kind in "fc":
            weights = _random_like(expected, 0)
            check("gradients", lambda: gradients(rewrite.replacement, weights), gradients(rewrite.pattern, weights))
    with load_plugin(hooks), options(jit=True, check_nans=False):
        if rewrite.name not in (compiled := own_function(rewrite.pattern)).explain(*arrays).rewrites:
            raise AssertionError(f"the rewrite {rewrite.name!r} does not fire on its own pattern")
        check("compiled values", lambda: [compiled(*arrays)], expected)


@contextmanager
def _checking_rule(op: Any, rule: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise AssertionError(f"the {rule} rule of {op.name} is wrong: {error}") from error


def _compare(actual: Sequence[Any], expected: Sequence[Any], subject: str) -> None:
    for got, want in zip(actual, expected, strict=True):
        if want.dtype.kind in "fc":
            rtol = np.finfo(want.dtype).eps ** 0.7
            atol = rtol * np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(got, want, rtol, atol, err_msg=subject, strict=True)
        else:
            np.testing.assert_array_equal(got, want, subject, strict=True)


def _random_like(arrays: Sequence[Any], seed: int) -> list[Array]:
    def one(x: Any) -> Array:
        real, imaginary = rng.uniform(0.5, 1.5, (2, *x.shape)) * rng.choice([-1, 1], (2, *x.shape))
        return np.array(real + 1j * imaginary if x.dtype.kind == "c" else real, x.dtype)

    rng = np.random.default_rng(seed)
    return list(map(one, arrays))


def _check_derivatives(op: Any, call: _FlatFunction, arrays: Sequence[Array]) -> None:
    indices = [index for index, x in enumerate(arrays) if x.dtype.kind in "fc"]
    primals = [arrays[index] for index in indices]
    if not primals:
        return

    @own_function
    def value(*perturbed: Any) -> list[Any]:
        given = dict(enumerate(arrays)) | dict(zip(indices, perturbed, strict=True))
        return [y for y in call(*given.values()) if y.dtype.kind in "fc"]

    weights = _random_like(value(*primals), 0)
    first_order = own_function(functools.partial(_vjp, value, weights))
    has_gradient = op.gradient is not None or getattr(op, "pullback", None) is not None
    if has_gradient:
        with _checking_rule(op, "gradient"):
            _check_finite_differences(value, primals, weights, first_order(*primals))
            expected = first_order(*primals)
            with options(jit=True):
                _compare(first_order(*primals), expected, "compiled, against NumPy")
        with _checking_rule(op, "second derivative through the gradient"), suppress(NoGradientError):
            again = _random_like(primals, 1)
            _check_finite_differences(first_order, primals, again, own_function(_vjp)(first_order, again, *primals))

    # Forward mode is checked wherever it can be derived. It is required only if the op has a jvp rule.
    rule, tolerated = ("gradient", [NoGradientError]) if op.jvp is None else ("jvp", [])
    with _checking_rule(op, rule), suppress(*tolerated):
        directions = _random_like(primals, 2)
        tangents = jvp(value, primals, directions)[1]
        if not has_gradient:
            _check_directional(value, primals, weights, directions, _inner_product(weights, tangents), "the tangent")
        else:
            forward, reverse = _inner_product(weights, tangents), _inner_product(first_order(*primals), directions)
            scale = _inner_product(map(np.abs, weights), map(np.abs, tangents))
            if not abs(forward - reverse) <= _eps(primals) ** 0.5 * scale:
                raise AssertionError(f"along one direction forward mode gives {forward}, and reverse mode {reverse}")


def _vjp(value: _FlatFunction, weights: Sequence[Any], *primals: Any) -> list[Any]:
    return list(vjp(value, *primals)[1](list(weights)))


def _inner_product(first: Iterable[Any], second: Iterable[Any]) -> float:
    """Returns the real part of the sum of the elementwise products of two lists of arrays."""
    return sum(float(np.sum(a * np.asarray(b, complex)).real) for a, b in zip(first, second, strict=True))


def _eps(arrays: Sequence[Any]) -> float:
    return max(float(np.finfo(x.dtype).eps) for x in arrays)


def _check_finite_differences(
    value: _FlatFunction, primals: Sequence[Array], weights: Sequence[Array], found: Sequence[Any]
) -> None:
    for index, x in enumerate(primals):
        for element in np.random.default_rng(index).permutation(x.size)[:_MAX_PERTURBED]:
            directions = [np.zeros_like(other) for other in primals]
            size = abs(x.flat[element]) or 1
            directions[index].flat[element] = size * (0.6 + 0.8j if x.dtype.kind == "c" else 1)
            claimed = _inner_product([np.ravel(found[index])[element]], [directions[index].flat[element]])
            subject = f"the derivative for element {element} of floating-point input {index}"
            _check_directional(value, primals, weights, directions, claimed, subject, size)


def _check_directional(
    value: _FlatFunction,
    primals: Sequence[Array],
    weights: Sequence[Array],
    directions: Sequence[Array],
    claimed: float,
    subject: str,
    unit: float = 1,
) -> None:
    """Checks that a directional derivative lies between the two one-sided differences, which allows for a kink."""
    eps = _eps([*primals, *weights])
    step, middle = eps**0.4, value(*primals)
    slopes, noise = [], 0.0
    for h in (-step, step):
        perturbed = value(*(np.asarray(x + h * d, x.dtype) for x, d in zip(primals, directions, strict=True)))
        changes = [np.where(new == old, 0, new - old) for new, old in zip(perturbed, middle, strict=True)]
        slopes.append(_inner_product(weights, changes) / h)
        sizes = [
            np.where(np.isfinite(y) & ((d != 0) | ~d.any()), abs(y), 0) for y, d in zip(middle, changes, strict=True)
        ]
        noise = max(noise, 16 * eps * _inner_product(map(np.abs, weights), sizes) / step)
    slack = noise + eps**0.4 * max(map(abs, slopes))
    if not min(slopes) - slack <= claimed <= max(slopes) + slack:
        found = sum(slopes) / 2 / unit
        raise AssertionError(f"{subject} is {claimed / unit:.8g} by the rule, but {found:.8g} by finite differences")


def _check_batches(call: _FlatFunction, arrays: Sequence[Array]) -> None:
    """Compares `vmap` with a loop, mapping each input alone and then all of them together.

    The batch sizes include the lengths of other axes, where a mix-up of axes would pass a check of shapes.
    """
    count = len(arrays)
    sizes = {1, 3, *(length for x in arrays for length in x.shape if 1 < length <= 8)}
    for mapped in dict.fromkeys([*((index,) for index in range(count)), tuple(range(count))]):
        for size in sorted(sizes) if mapped else ():
            lanes = [[_varied(x, lane) if at in mapped else x for at, x in enumerate(arrays)] for lane in range(size)]
            expected = [np.stack([y.numpy() for y in ys]) for ys in zip(*(call(*lane) for lane in lanes), strict=True)]
            axes = [-(size % 2) if index in mapped else None for index in range(count)]
            columns = zip(zip(*lanes, strict=True), axes, strict=True)
            stacked = [xs[0] if axis is None else np.stack(xs, axis) for xs, axis in columns]
            _compare(
                vmap(Native(call), axes)(*stacked), expected, f"in_axes={axes} and a batch of {size}, against a loop"
            )


def _varied(x: Array, lane: int) -> Array:
    """Returns a different input for each lane, which is likely to be as valid as `x`."""
    return np.asarray(x * (1 - lane / 64), x.dtype) if x.dtype.kind in "fc" else np.roll(x, lane)

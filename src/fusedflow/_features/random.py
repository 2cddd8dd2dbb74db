"""Counter-based random numbers, made inside kernels. Each is a function of a key, a draw number and its position."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec

import numpy as np

from fusedflow._base.locations import located, numpy_errors
from fusedflow._base.structure import map_leaves
from fusedflow._features import distributions
from fusedflow._frontend.capture.library import Native, traceable
from fusedflow._frontend.numpy.common import (
    as_dtype,
    broadcast_together,
    common_shape,
    converted,
    dummy_array,
    with_check,
)
from fusedflow._frontend.numpy.tensor_functions import stop_gradient
from fusedflow._frontend.ops.indexing import positions
from fusedflow._frontend.ops.random import BELOW, PHILOX
from fusedflow._frontend.tracing.tensor import Tensor, Traced, apply, as_tensor, check_no_derivative
from fusedflow._frontend.tracing.trace import current_trace
from fusedflow._frontend.tracing.variable import Stateful, Variable
from fusedflow._ir.spec import DType, Shape
from fusedflow._ir.structural import IOTA
from fusedflow._jit.function import QuietFunction, settings_of
from fusedflow.errors import DTypeError, InvalidArgumentError, ShapeError, TraceError

_WORD = np.dtype(np.uint64)
# Beyond this, rounding in the logarithm of a count's probability would bias the draws.
_MOST_COUNTED = 1e12


P = ParamSpec("P")


class _CompiledDraw(QuietFunction[P, Any]):
    """A compiled method of Generator. Its size arguments are static, even when they are NumPy integers."""

    def __init__(self, method: Callable[P, Any]) -> None:
        super().__init__(Native(method), settings_of(method))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        def as_static(leaf: Any) -> Any:
            return int(leaf) if type(leaf) is not Traced and isinstance(leaf, np.integer) else leaf

        def normalized(name: str, value: Any) -> Any:
            return map_leaves(as_static, value) if name == "size" else as_static(value) if name in ("a", "x") else value

        args = (*map(normalized, self._positional, args), *args[len(self._positional) :])
        return super().__call__(*args, **{name: normalized(name, value) for name, value in kwargs.items()})


traceable(_CompiledDraw.__call__)


def _philox_block(*key_and_counter: Any) -> list[Any]:
    """Returns the two 64-bit words of the Philox block for a key, a position and a draw number."""
    operands = broadcast_together([converted(part, _WORD) for part in key_and_counter])
    return [apply(PHILOX, *operands, word=word) for word in (0, 1)]


def _flat_indices(shape: Shape) -> Any:
    return apply(IOTA, size=math.prod(shape)).reshape(shape)


def _shape(size: Any, *parameters: Any) -> Shape:
    shapes = [as_tensor(parameter).shape for parameter in parameters]
    if size is None:
        return common_shape(shapes)
    with numpy_errors():
        shape: Shape = dummy_array(size).shape
    if common_shape([shape, *shapes]) != shape:
        raise ShapeError(located(f"parameters of shapes {shapes} do not fit a draw of size {shape}"))
    return shape


def _float_dtype(dtype: Any) -> DType:
    if (found := as_dtype(dtype)) not in (np.float32, np.float64):
        raise DTypeError(located(f"random floats are float32 or float64, not {found}"))
    return found


def _parameter(value: Any, name: str, most: float = math.inf, is_positive: bool = False) -> Any:
    x: Any = converted(value, np.dtype(float))
    limits = f"{'above' if is_positive else 'at least'} 0" + (f", and at most {most:g}" if most < math.inf else "")
    return with_check(
        x, (x > 0 if is_positive else x >= 0) & (x <= most), InvalidArgumentError, f"{name} must be {limits}"
    )


def _unit_float(word: Any, dtype: DType) -> Any:
    """Converts the top bits of a random word to a float in [0, 1)."""
    bits = np.finfo(dtype).nmant + 1
    return (word >> (64 - bits)).astype(np.int32 if bits < 32 else np.int64).astype(dtype) * 2.0**-bits


def _square_root(cov: Any, slack: Any) -> Any:
    """The symmetric root of a matrix that is positive semi-definite.

    Eigenvectors have no derivative where eigenvalues repeat, though the root has. So they are held fixed, and two steps
    of Newton's method, which change no value, carry the first and second derivatives.
    """
    values: Any
    values, vectors = np.linalg.eigh(stop_gradient(cov))
    values = with_check(values, values >= -slack, InvalidArgumentError, "the covariance has a negative eigenvalue")
    roots = np.sqrt(np.maximum(values, 0))
    sums, rotated = roots[:, None] + roots, vectors.T @ cov @ vectors
    root = np.diag(roots)
    for _ in range(2):
        residual = rotated - root @ root
        root = root + (residual - stop_gradient(residual)) / np.where(sums > 0, sums, np.inf)
    return vectors @ root @ vectors.T


class Generator(Stateful):
    """A random generator with the methods of NumPy's, but a different stream. Make one with `default_rng`."""

    def __init__(self, seed: Any = None) -> None:
        # `_home` is the trace in which the generator was made, if any. Pickles hold these attributes by name.
        key, self._home = _key(seed), current_trace()
        make = Variable._within_trace if self._home else lambda value, name: Variable(value, False, name=name)
        self._key, self._draws = make(key, "rng/key"), make(np.uint64(0), "rng/draws")
        self._draws._counts_for_all_lanes = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._draws._counts_for_all_lanes = True

    def _next_draw(self) -> tuple[Tensor, Tensor]:
        """Starts a draw, and returns its key and number. Each `vmap` lane that shares the generator gets a new key."""
        if self._home and not self._home.is_open:
            raise TraceError(
                located("this generator was made inside a function, and lasts for one call. Make it outside")
            )
        key, number, trace = as_tensor(self._key), as_tensor(self._draws), current_trace()
        self._draws.assign(number + 1)
        while trace is not None and trace is not self._home:
            if trace.lane is not None:
                key = _philox_block(key, trace.lane, ~number)[0]
            trace = trace.parent
        return key, number

    def _words(self, shape: Shape) -> list[Any]:
        key, number = self._next_draw()
        return _philox_block(key, _flat_indices(shape), number)

    def _draw_pairs(self, shape: Shape, make: Callable[[Any, Any], tuple[Any, Any]]) -> Any:
        """Draws an array whose elements `2k` and `2k + 1`, in C order, are the pair that `make` gives for block `k`."""
        if shape and not shape[-1] % 2:
            pairs = (*shape[:-1], shape[-1] // 2)
            first, second = make(*self._words(pairs))
            return np.where(positions((*pairs, 2), len(pairs)), second[..., None], first[..., None]).reshape(shape)
        # With an odd row length a pair can span two rows, so each element computes its own block.
        (key, number), index = self._next_draw(), _flat_indices(shape)
        return np.where(index & 1, *make(*_philox_block(key, index >> 1, number))[::-1])[()]

    @_CompiledDraw
    def random(self, size: Any = None, dtype: Any = np.float64) -> Any:
        """Draws floats uniformly from [0, 1)."""
        dtype = _float_dtype(dtype)
        return self._draw_pairs(
            _shape(size), lambda first, second: (_unit_float(first, dtype), _unit_float(second, dtype))
        )

    @_CompiledDraw
    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        """Draws floats uniformly from [low, high). Gradients pass to `low` and `high`."""
        low, high = (converted(bound, np.dtype(float)) for bound in (low, high))
        width = with_check(high - low, ~(high < low), InvalidArgumentError, "uniform needs low <= high")
        return low + width * self.random(_shape(size, low, high))

    @_CompiledDraw
    def standard_normal(self, size: Any = None, dtype: Any = np.float64) -> Any:
        """Draws from the normal distribution with mean 0 and standard deviation 1."""
        dtype = _float_dtype(dtype)

        def box_muller(first: Any, second: Any) -> tuple[Any, Any]:
            # Use 63 bits, since a 24-bit float32 fraction would cut the tails off at 5.8 standard deviations.
            tail = ((first >> 1).astype(np.int64).astype(dtype) + 0.5) * 2.0**-63
            radius, angle = np.sqrt(-2 * np.log(tail)), _unit_float(second, dtype) * (2 * np.pi)
            return radius * np.cos(angle), radius * np.sin(angle)

        return self._draw_pairs(_shape(size), box_muller)

    @_CompiledDraw
    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        """Draws from the normal distribution with mean `loc` and standard deviation `scale`. Gradients pass to both."""
        scale = converted(scale, np.dtype(float))
        scale = with_check(scale, ~(scale < 0), InvalidArgumentError, "the scale of a normal cannot be negative")
        return as_tensor(loc) + scale * self.standard_normal(_shape(size, loc, scale))

    @_CompiledDraw
    def integers(
        self, low: Any, high: Any = None, size: Any = None, dtype: Any = np.int64, endpoint: bool = False
    ) -> Any:
        """Draws integers from [low, high), or from [0, low) if `high` is None. `endpoint` includes the upper bound."""
        dtype, (low, high) = as_dtype(dtype), (0, low) if high is None else (low, high)
        high = high if type(high) is int else as_tensor(high)
        last = high if endpoint else high - 1
        bounds: Any = [as_tensor(x, dtype) if type(x) is int else as_tensor(x) for x in (low, last)]
        if any(kind not in "biu" for kind in (dtype.kind, *(bound.dtype.kind for bound in bounds))):
            raise DTypeError(located("integers takes integer bounds and an integer dtype"))
        is_valid = (bounds[0] <= bounds[1]) & (bounds[1] <= high)
        for bound in bounds:
            is_valid &= bound.astype(dtype) == bound
        first, last = (bound.astype(_WORD) for bound in bounds)
        span = with_check(
            last - first + 1, is_valid, InvalidArgumentError, f"integers needs low < high, within {dtype}"
        )
        words = self._words(_shape(size, *bounds))
        drawn = np.where(span == 0, words[0], apply(BELOW, *broadcast_together([*words, span])))
        return (first + drawn).astype(dtype)

    def _sampled(self, sampler: Callable[..., Any], size: Any, *parameters: Any) -> Any:
        """Draws each element by a loop. Its stream has the draw's own key, and counts its position and its attempts."""
        shape, (key, number) = _shape(size, *parameters), self._next_draw()
        for parameter in parameters:
            check_no_derivative(parameter, f"a draw from a {sampler.__name__.removeprefix('log_')} distribution")
        key = _philox_block(key, np.uint64(2**64 - 1), number)[1]

        def one(index: Any, *own: Any) -> Any:
            def uniforms(attempt: Any) -> Any:
                words = _philox_block(key, index, attempt)
                return tuple(((word >> 12).astype(np.int64) + 0.5)[()] * 2.0**-52 for word in words)

            return sampler(uniforms, *own)

        return distributions.for_each(one, _flat_indices(shape), *(np.broadcast_to(x, shape) for x in parameters))

    @_CompiledDraw
    def standard_exponential(self, size: Any = None, dtype: Any = np.float64) -> Any:
        """Draws from the exponential distribution with mean 1."""
        return (0.0 - np.log1p(-self.random(size))).astype(_float_dtype(dtype))

    @_CompiledDraw
    def exponential(self, scale: Any = 1.0, size: Any = None) -> Any:
        """Draws from the exponential distribution with mean `scale`. Gradients pass to it."""
        return _parameter(scale, "scale") * self.standard_exponential(_shape(size, scale))

    @_CompiledDraw
    def standard_gamma(self, shape: Any, size: Any = None, dtype: Any = np.float64) -> Any:
        """Draws from the gamma distribution with scale 1."""
        logarithms = self._sampled(distributions.log_gamma, size, _parameter(shape, "shape"))
        return np.exp(logarithms).astype(_float_dtype(dtype))

    @_CompiledDraw
    def gamma(self, shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
        """Draws from the gamma distribution. Gradients pass to `scale`."""
        return _parameter(scale, "scale") * self.standard_gamma(shape, _shape(size, shape, scale))

    @_CompiledDraw
    def beta(self, a: Any, b: Any, size: Any = None) -> Any:
        """Draws from the beta distribution."""
        shape, pair = _shape(size, a, b), (_parameter(x, name, is_positive=True) for x, name in ((a, "a"), (b, "b")))
        first, second = (self._sampled(distributions.log_gamma, shape, x) for x in pair)
        return 1 / (1 + np.exp(second - first))

    @_CompiledDraw
    def dirichlet(self, alpha: Any, size: Any = None) -> Any:
        """Draws vectors from the Dirichlet distribution, along a last axis."""
        if (alpha := _parameter(alpha, "alpha")).ndim != 1:
            raise ShapeError(located(f"alpha must be a vector, but has shape {alpha.shape}"))
        logarithms = self._sampled(distributions.log_gamma, (*_shape(size), len(alpha)), alpha)
        weights = np.exp(logarithms - logarithms.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    @_CompiledDraw
    def standard_t(self, df: Any, size: Any = None) -> Any:
        """Draws from Student's t distribution with `df` degrees of freedom."""
        half, shape = _parameter(df, "df", is_positive=True) / 2, _shape(size, df)
        return self.standard_normal(shape) * np.exp(
            (np.log(half) - self._sampled(distributions.log_gamma, shape, half)) / 2
        )

    @_CompiledDraw
    def poisson(self, lam: Any = 1.0, size: Any = None) -> Any:
        """Draws counts from the Poisson distribution with mean `lam`."""
        lam = _parameter(stop_gradient(as_tensor(lam)), "lam", _MOST_COUNTED)
        return self._sampled(distributions.poisson, size, lam).astype(np.int64)

    @_CompiledDraw
    def binomial(self, n: Any, p: Any, size: Any = None) -> Any:
        """Draws the number of successes in `n` trials, each with the chance `p`."""
        if as_tensor(n).dtype.kind not in "iu":
            raise DTypeError(located("the number of trials must be an integer"))
        n, p = _parameter(n, "n", _MOST_COUNTED), _parameter(stop_gradient(as_tensor(p)), "p", 1)
        return self._sampled(distributions.binomial, size, n, p).astype(np.int64)

    @_CompiledDraw
    def multivariate_normal(self, mean: Any, cov: Any, size: Any = None, *, method: str = "eigh") -> Any:
        """Draws vectors from a normal distribution. Gradients pass to any definite `cov`."""
        mean, cov = (converted(x, np.dtype(float)) for x in (mean, cov))
        if mean.ndim != 1 or cov.shape != mean.shape * 2 or method not in ("svd", "eigh", "cholesky"):
            message = "multivariate_normal takes a vector, a square matrix to fit it, and svd, eigh or cholesky"
            raise InvalidArgumentError(located(message))
        slack = 1e-8 * abs(cov).max()
        cov = with_check(cov, abs(cov - cov.T) <= slack, InvalidArgumentError, "the covariance is not symmetric")
        factor = np.linalg.cholesky(cov) if method == "cholesky" else _square_root(cov, slack)
        return mean + self.standard_normal((*_shape(size), len(mean))) @ factor.T

    @_CompiledDraw
    def permutation(self, x: Any, axis: int = 0) -> Any:
        """Returns a shuffled copy of an array, or of `arange(x)`."""
        if type(x) is int:
            return np.argsort(self._words(_shape(x))[0], stable=True)
        x = as_tensor(x)
        return np.take(x, self.permutation(np.size(x, axis)), axis)

    @_CompiledDraw
    def choice(
        self, a: Any, size: Any = None, replace: bool = True, p: Any = None, axis: int = 0, shuffle: bool = True
    ) -> Any:
        """Samples from an array or from `arange(a)`, with probabilities `p`. `shuffle` is ignored: order is random."""
        count, shape = a if type(a) is int else np.size(as_tensor(a), axis), _shape(size)
        wanted = math.prod(shape)
        if wanted > count and (count <= 0 or not replace):
            raise InvalidArgumentError(located(f"{wanted} cannot be chosen from {count}, with replace={replace}"))
        if p is None:
            indices = self.integers(max(count, 1), size=shape) if replace else self.permutation(count)[:wanted]
        else:
            indices = self._weighted_indices(as_tensor(p), count, wanted, replace)
        return indices.reshape(shape)[()] if type(a) is int else np.take(as_tensor(a), indices.reshape(shape), axis)

    def _weighted_indices(self, p: Any, count: int, wanted: int, replace: bool) -> Any:
        if p.shape != (count,):
            raise ShapeError(located(f"p has shape {p.shape}, but there are {count} things to choose from"))
        tolerance, p = np.finfo(np.result_type(p.dtype, np.float32)).eps ** 0.5, p.astype(float)
        is_valid = (p >= 0).all() & (abs(p.sum() - 1) <= tolerance) & ((p > 0).sum() >= (1 if replace else wanted))
        p = with_check(p, is_valid, InvalidArgumentError, "p must sum to 1, with none negative and enough above 0")
        if replace:
            totals = np.cumsum(p)
            return np.searchsorted(totals / totals[-1], self.random(wanted), "right")
        # Sample without replacement by taking the smallest of exponential variates with rates `p`.
        return np.argsort(-np.log1p(-self.random(count)) / p, stable=True)[:wanted]

    @_CompiledDraw
    def _seeds(self, count: int) -> Any:
        return self._words(_shape(count))[0]

    def spawn(self, n_children: int) -> list[Generator]:
        """Returns `n_children` independent generators. This counts as one draw."""
        return list(map(Generator, self._seeds(int(n_children))))

    def _state(self, beside: Mapping[str, Variable]) -> dict[str, Variable]:
        return {"key": self._key, "draws": self._draws}


def _key(seed: Any) -> Any:
    if isinstance(seed, Tensor):
        if seed.shape or seed.dtype.kind not in "iu":
            raise DTypeError(located(f"a seed must be an integer, not {seed._spec}"))
        return converted(seed, _WORD)
    if seed is None and current_trace():
        raise TraceError(
            located("a generator that is made inside a function restarts on each call, so it needs a seed")
        )
    if isinstance(seed, int | np.integer) and 0 <= int(seed) < 2**64:
        return np.uint64(seed)
    with numpy_errors():
        sequence = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
        return sequence.generate_state(1, np.uint64)[0]


def default_rng(seed: Any = None) -> Generator:
    """Returns a generator that draws new numbers on each call of a compiled function, loop step and `vmap` lane.

    Args:
        seed: an integer, which may be traced; anything that `np.random.SeedSequence` takes; or None for fresh entropy.

    Example:
        >>> rng = ff.random.default_rng(0)
        >>> noisy = ff.function(lambda x: x + rng.normal(size=x.shape))
        >>> np.array_equal(noisy(np.zeros(3)), noisy(np.zeros(3)))
        False
    """
    return seed if isinstance(seed, Generator) else Generator(seed)


traceable(Generator)
traceable(default_rng, numbers="seed")

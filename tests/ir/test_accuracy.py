"""Our own float functions against mpmath, over their whole domains."""

import os

import mpmath as mp
import numpy as np
import pytest
from helpers import assert_same

import fusedflow as ff

LIMIT = 4
COUNT = int(os.environ.get("ACCURACY_SAMPLES", "400"))


def real_cbrt(x):
    return mp.sign(x) * mp.cbrt(abs(x))


UNARY = {
    np.exp: mp.exp, np.exp2: lambda x: 2**x, np.expm1: mp.expm1, np.log: mp.log, np.log1p: mp.log1p,
    np.log2: lambda x: mp.log(x, 2), np.log10: mp.log10, np.cbrt: real_cbrt,
    np.sin: mp.sin, np.cos: mp.cos, np.tan: mp.tan, np.arcsin: mp.asin, np.arccos: mp.acos, np.arctan: mp.atan,
    np.sinh: mp.sinh, np.cosh: mp.cosh, np.tanh: mp.tanh, np.arcsinh: mp.asinh, np.arccosh: mp.acosh,
    np.arctanh: mp.atanh, np.degrees: mp.degrees, np.radians: mp.radians,
}  # fmt: skip


def any_magnitude(rng, dtype, count=COUNT):
    """Returns random bit patterns, so that every exponent is equally likely."""
    values = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
    return np.where(np.isfinite(values), values, 1)


def samples(dtype):
    rng, info = np.random.default_rng(1), np.finfo(dtype)
    signs = rng.choice([-1, 1], COUNT)
    tiny = 2.0 ** rng.uniform(-info.nmant, 0, COUNT)
    groups = [
        any_magnitude(rng, dtype),
        *(rng.uniform(-reach, reach, COUNT) for reach in (1, 2, 10, 100, 1100)),
        signs * 2.0 ** rng.uniform(-30, 45, COUNT),
        signs * tiny * float(info.smallest_normal),
        signs * (1 + tiny),
        signs * (1 - tiny),
        # The floats nearest to multiples of pi/2, and the edges of exp's range.
        [float(mp.pi / 2 * int(2**power)) for power in rng.uniform(0, 40, COUNT)],
        np.log(float(info.max)) + rng.uniform(-1, 1, COUNT),
        rng.uniform(np.log(float(info.smallest_subnormal)) - 1, np.log(float(info.smallest_normal)), COUNT),
        [info.max, -info.max, info.smallest_subnormal, info.smallest_normal],
    ]
    return np.concatenate([np.asarray(group, dtype) for group in groups])


def worst_error(function, reference, *arrays):
    """Returns the worst error in ULP. Where the true value is zero or not finite, the result must match NumPy's."""
    actual, dtype = ff.function(function)(*arrays), arrays[0].dtype
    with np.errstate(all="ignore"):
        rounded = function(*(array.astype(np.float64) for array in arrays)).astype(dtype)
    ordinary = np.isfinite(rounded) & (rounded != 0)
    np.testing.assert_array_equal(actual[~np.isfinite(rounded)], rounded[~np.isfinite(rounded)])
    assert (abs(actual[rounded == 0]) <= np.finfo(dtype).smallest_subnormal).all()
    assert ordinary.sum() > len(ordinary) // 10
    assert np.isfinite(actual[ordinary]).all()
    ulps = np.ldexp(1.0, np.maximum(np.frexp(rounded)[1] - 1, np.finfo(dtype).minexp) - np.finfo(dtype).nmant)
    columns = (column[ordinary].tolist() for column in (actual, ulps, *arrays))
    with mp.workprec(120):
        worst = max(
            (abs(got - reference(*map(mp.mpf, args))) / ulp, args) for got, ulp, *args in zip(*columns, strict=True)
        )
    print(f"{function.__name__} {dtype}: {float(worst[0]):.2f} ULP at {worst[1]}")
    return worst[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
class TestWithinFourUlp:
    @pytest.mark.parametrize("ufunc", UNARY, ids=lambda ufunc: ufunc.__name__)
    def test_unary(self, ufunc, dtype):
        assert worst_error(ufunc, UNARY[ufunc], samples(dtype)) <= LIMIT

    @pytest.mark.parametrize(("ufunc", "reference"), [(np.arctan2, mp.atan2), (np.hypot, mp.hypot)])
    def test_binary(self, ufunc, reference, dtype):
        rng, a = np.random.default_rng(2), samples(dtype)
        a = a[a != 0]
        with np.errstate(over="ignore"):
            nearby = np.nan_to_num((a * rng.uniform(-3, 3, a.size)).astype(dtype))
        assert worst_error(ufunc, reference, np.tile(a, 2), np.concatenate([rng.permutation(a), nearby])) <= LIMIT

    def test_power(self, dtype):
        rng, info = np.random.default_rng(3), np.finfo(dtype)
        x = abs(samples(dtype))
        x = x[(x != 0) & (x != 1)]
        # Exponents that take each base anywhere in the range of results, where an error in the logarithm grows most.
        reaching = rng.uniform(info.minexp - info.nmant, info.maxexp, x.size) / np.log2(x.astype(np.float64))
        y = np.concatenate([reaching, rng.uniform(-3, 3, x.size), np.rint(reaching)]).astype(dtype)
        assert worst_error(np.power, mp.power, np.concatenate([x, x, -x]), y) <= LIMIT

    @pytest.mark.parametrize("exponent", [3, 4, 5, 6, 15, 16, -2, -3, -16, 1.5, 2.5, 15.5, -0.5, -1.5, -7.5])
    def test_constant_power(self, exponent, dtype):
        info = np.finfo(dtype)
        # Bases whose powers cover the whole range, and pass both of its ends.
        logs = np.linspace(info.minexp - info.nmant - 2, info.maxexp + 2, 2 * COUNT) / exponent
        bases = np.concatenate([samples(dtype), 2 ** logs.clip(info.minexp, info.maxexp - 1)], dtype=dtype)
        assert worst_error(lambda x: x**exponent, lambda x: x**exponent, bases) <= LIMIT
        special = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 4, -4], dtype)
        with np.errstate(all="ignore"):
            assert_same(ff.function(lambda x: x**exponent)(special), special**exponent)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_results_that_people_expect_to_be_exact(dtype):
    n = np.arange(11, dtype=dtype)
    tens = np.array([10**k for k in range(11)], dtype)
    exact = ff.function(lambda n, tens: (10**n, 2**n, np.log10(tens), np.log2(np.exp2(n)), np.cbrt(n * n * n), n**5))(
        n, tens
    )
    np.testing.assert_array_equal(exact, [tens, 1 << np.arange(11), n, n, n, np.arange(11) ** 5])
    powers = np.arange(-np.finfo(dtype).maxexp * 0.28 // 1, np.finfo(dtype).maxexp * 0.3 // 1)
    tens = np.array([f"1e{power:.0f}" for power in powers]).astype(dtype)
    np.testing.assert_array_equal(ff.function(lambda x: np.log10(x))(tens), powers)
    landmarks = ff.function(lambda z: (np.exp(z), np.cos(z), np.cosh(z), np.sin(z + np.pi / 2), np.tanh(z + 30)))
    np.testing.assert_array_equal(landmarks(np.zeros(3, dtype)), 1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((3_000_001,), 0), ((100_003, 12), 0), ((12, 100_003), 1), ((400_001, 3), 0), ((9, 300, 300), (1, 2))],
)
@pytest.mark.parametrize("order", "CF")
def test_sums_are_as_good_as_pairwise_along_any_axis(dtype, shape, axis, order):
    total = ff.function(lambda x: x.sum(axis))(np.full(shape, 0.1, dtype, order))
    exact = mp.mpf(float(dtype(0.1))) * (np.prod(shape) // np.size(total))
    assert np.max(abs(total.astype(np.float64) / float(exact) - 1)) <= 4 * np.finfo(dtype).eps

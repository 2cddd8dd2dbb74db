import os
import subprocess
import sys

import mpmath as mp
import numpy as np
import pytest
import scipy.special

import fusedflow as ff
from fusedflow.testing import check_op

SAMPLES = int(os.environ.get("ACCURACY_SAMPLES", "150"))
# The bound that the README promises, in units in the last place.
MOST_ULPS = 8


def log_ndtr(x):
    if x < -1e8:  # Beyond mpmath's reach, and the first term is enough.
        return -x * x / 2 - mp.log(-x * mp.sqrt(2 * mp.pi))
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-min(x, 50)))


def clipped(function):
    return lambda x: function(max(-1000, min(x, 1000)))


# name: (true value, the intervals that are sampled evenly, the sign of the magnitudes that are sampled)
REFERENCES = {
    "erf": (clipped(mp.erf), [(-1.5, 1.5), (-6, 6)], (-1, 1)),
    "erfc": (clipped(mp.erfc), [(-1, 2), (-6, 11), (10, 28)], (-1, 1)),
    "ndtr": (clipped(mp.ncdf), [(-2, 2), (-15, 9), (-39, -14)], (-1, 1)),
    "log_ndtr": (log_ndtr, [(-2, 2), (-15, 15), (-40, 40)], (-1, 1)),
    "expit": (clipped(lambda x: 1 / (1 + mp.exp(-x))), [(-3, 3), (-110, 40), (-750, 0)], (-1, 1)),
    "log_expit": (lambda x: x if x < -1000 else -mp.log1p(mp.exp(-min(x, 1000))), [(-3, 3), (-110, 110)], (-1, 1)),
    "logit": (lambda p: mp.log(p / (1 - p)) if p < 1 else mp.nan, [(0, 1), (0.499, 0.501), (0.999, 1)], (1,)),
    "gammaln": (mp.loggamma, [(0, 3), (0.999, 1.001), (1.999, 2.001), (2, 14)], (1,)),
    "digamma": (mp.digamma, [(0, 3), (1.4616, 1.4617), (2, 14)], (1,)),
    "xlogy": (lambda y: 3 * mp.log(y), [(0, 3)], (1,)),
    "xlog1py": (lambda y: 3 * mp.log1p(y), [(-1, 3)], (1,)),
}
EDGES = [0.0, -0.0, 1, -1, 2, -2, 0.5, 1e30, -1e30, np.inf, -np.inf, np.nan]


def of_one_argument(name):
    ufunc = getattr(scipy.special, name)
    return (lambda x: ufunc(x)) if ufunc.nin == 1 else lambda y: ufunc(np.float32(3), y)


def worst_error(function, true, x, least_size=0):
    """In units in the last place of the true value, or of `least_size`."""
    with mp.workdps(50), np.errstate(over="ignore"):
        exact = [true(mp.mpf(item)) for item in x.tolist()]
        rounded, found = np.array(list(map(float, exact))).astype(x.dtype), ff.function(function)(x)
        assert found.dtype == x.dtype
        is_finite = np.isfinite(rounded)
        np.testing.assert_array_equal(found[~is_finite], rounded[~is_finite])
        units = np.spacing(np.maximum(abs(rounded[is_finite]), least_size)).tolist()
        errors = [abs(ours - theirs) for ours, theirs, on in zip(found.tolist(), exact, is_finite, strict=True) if on]
        return np.max([float(error / unit) for error, unit in zip(errors, units, strict=True)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", REFERENCES)
def test_accuracy(name, dtype):
    (true, intervals, signs), limits, rng = REFERENCES[name], np.finfo(dtype), np.random.default_rng(0)
    sizes = 2 ** rng.uniform(limits.minexp - limits.nmant, limits.maxexp, SAMPLES) * rng.choice(signs, SAMPLES)
    x = np.concatenate([sizes, *(rng.uniform(*interval, SAMPLES) for interval in intervals)]).astype(dtype)
    error = worst_error(of_one_argument(name), true, x)
    print(f"{name} {dtype.__name__}: {error:.1f} ULP")
    assert error <= MOST_ULPS


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("name", "true"), [("gammaln", lambda x: mp.loggamma(x).real), ("digamma", mp.digamma)])
def test_accuracy_on_the_negative_axis(name, true, dtype):
    """Reflection subtracts terms of about this size, and the functions have roots between their poles."""
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(-12, 0, 2 * SAMPLES), -(10 ** rng.uniform(-37, 4, SAMPLES))]).astype(dtype)
    error = worst_error(of_one_argument(name), true, x[x != np.rint(x)], least_size=4)
    print(f"{name} {dtype.__name__}, negative: {error:.1f} ULP")
    assert error <= MOST_ULPS


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
@pytest.mark.parametrize("name", REFERENCES)
def test_edges_are_scipys(name, dtype):
    ufunc, edges = getattr(scipy.special, name), np.array(EDGES[:6] if dtype is np.int64 else EDGES, dtype)
    args = (edges, edges[:, None])[: ufunc.nin]
    expected = ufunc(*args)
    for found in (ff.function(lambda *args: ufunc(*args))(*args), ufunc(*map(ff.constant, args)).numpy()):
        np.testing.assert_allclose(found, expected, rtol=MOST_ULPS * np.finfo(expected.dtype).eps, strict=True)


@pytest.mark.parametrize("name", REFERENCES)
def test_rules(name):
    op = getattr(ff.plugins, name)
    x = np.array([0.1, 0.3, 0.6, 0.9] if name == "logit" else [-7.3, -1.6, -0.3, 0.2, 0.8, 1.0, 2.0, 4.5, 12.0])
    check_op(op, *((x, abs(x[::-1]))[: op.implements.nin]))


def test_derivatives_far_out():
    def derivative(name, x, order=1):
        function = of_one_argument(name)
        for _ in range(order):
            function = ff.grad(function)
        return function(x)

    assert derivative("expit", 50.0) == pytest.approx(np.exp(-50), rel=1e-14, abs=0)
    assert derivative("log_ndtr", -1e6) == pytest.approx(1e6 + 1e-6, rel=1e-14)
    for x in (-4.9, -5.1, -1e3):
        with mp.workdps(50):
            assert derivative("log_ndtr", x, 2) == pytest.approx(float(mp.diff(log_ndtr, x, 2)), rel=1e-13)
    for x in (0.01, 3.3, 1e5, -2.7):
        for order in (2, 3, 4):
            assert derivative("gammaln", x, order) == pytest.approx(float(mp.psi(order - 1, x)), rel=1e-13, abs=0)
    assert ff.grad(lambda p: scipy.special.xlogy(0.0, p) + scipy.special.xlog1py(1.0, -p))(0.0) == -1


@pytest.mark.parametrize("name", REFERENCES)
def test_a_value_and_its_gradient_are_one_float32_kernel(name):
    function = of_one_argument(name)
    (kernel,) = ff.value_and_grad(lambda x: function(x / 2).sum()).explain(np.ones(99, np.float32)).steps
    assert "float64" not in kernel.source


def test_unchanged_scipy_code_finds_the_plugin():
    code = "import fusedflow as ff; from scipy.special import ndtr; print(f'{ff.grad(lambda x: ndtr(x))(0.0):.6f}')"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "0.398942\n"

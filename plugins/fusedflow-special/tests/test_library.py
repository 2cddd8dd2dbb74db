"""The ops that call SciPy's C functions, and those that are array code."""

import fusedflow_special
import mpmath as mp
import numpy as np
import pytest
import scipy.special as sc
from test_special import REFERENCES

import fusedflow as ff
from fusedflow.testing import check_op, check_rewrite

UFUNCS = [name for name in fusedflow_special.__all__ if name not in REFERENCES and hasattr(getattr(sc, name), "nin")]
EDGES = np.array([0.0, -0.0, 1, -1, 2, -2.5, 0.5, 1e-300, 30, np.inf, -np.inf, np.nan])
X = np.random.default_rng(0).normal(size=(3, 4)) * 20


@pytest.mark.parametrize("name", UFUNCS)
def test_values_are_scipys_and_rules_are_right(name):
    ufunc = getattr(sc, name)
    edges = (EDGES, EDGES[:, None], EDGES[:, None, None])[: ufunc.nin]
    found = ff.function(lambda *args: ufunc(*args), strict=True)(*edges)
    np.testing.assert_allclose(found, ufunc(*edges), rtol=4e-16, strict=True)
    inside = (np.array([0.7, 3.2]), np.array([2.5, 0.4]), np.array([0.3, 0.8]))[-ufunc.nin :]
    check_op(getattr(fusedflow_special, name), *inside)


@pytest.mark.parametrize(
    ("name", "true", "args"),
    [
        (
            "gammainc",
            lambda a, x: mp.gammainc(a, 0, x, regularized=True),
            [(1e-3, 2.0), (40.0, 1.0), (3.0, 60.0), (900.0, 880.0)],
        ),
        ("betainc", lambda a, b, x: mp.betainc(a, b, 0, x, regularized=True), [(0.1, 3.0, 0.2), (50.0, 2.0, 0.1)]),
        ("kv", mp.besselk, [(1.5, 0.01), (0.3, 7.0)]),
        ("jv", mp.besselj, [(2.0, 3.0)]),
    ],
)
def test_derivatives_by_a_shape_or_an_order(name, true, args):
    derivative = ff.grad(lambda *args: getattr(sc, name)(*args))
    for first, *rest in args:
        with mp.workdps(60):
            expected = float(mp.diff(lambda a, rest=rest: true(a, *rest), first))
        assert derivative(first, *rest) == pytest.approx(expected, rel=1e-9, abs=0)


def test_derivatives_at_zeros_and_poles():
    assert ff.grad(lambda x: sc.j1(x) + sc.i1(x) + sc.i1e(x))(0.0) == 1.5
    assert ff.grad(lambda x: sc.rgamma(x))(-2.0) == pytest.approx(2)


ODD = np.array([[-np.inf, -np.inf], [np.inf, 0], [np.nan, 0], [0, -40], [1000, 1000]])


@pytest.mark.parametrize(
    "call",
    [
        lambda x: sc.logsumexp(x),
        lambda x: sc.logsumexp(x, 1),
        lambda x: sc.logsumexp([x[0], x[1]], axis=0, keepdims=True),
        lambda x: sc.logsumexp(x, axis=-1, return_sign=True),
        lambda x: sc.logsumexp(X, axis=1, b=x[0, 0] * 0 + np.array([1, 0, -2, 0.5]), return_sign=True),
        lambda x: sc.softmax(x, axis=1),
        lambda x: sc.log_softmax(x, axis=1),
        lambda x: sc.polygamma(0, x),
        lambda x: sc.polygamma(3, abs(x)),
    ],
)
def test_array_functions_are_scipys(call):
    for x in (X, X.astype(np.float32), ODD):
        with np.errstate(all="ignore"):
            expected = np.asarray(call(x))
        found = np.asarray(ff.function(call, strict=True)(x))
        limits = np.finfo(x.dtype)
        np.testing.assert_allclose(found, expected, rtol=64 * limits.eps, atol=limits.tiny, strict=True)


def test_array_functions_differentiate():
    soft = sc.softmax(X[0] / 20)
    np.testing.assert_allclose(ff.grad(lambda x: sc.logsumexp(x))(X[0] / 20), soft)
    np.testing.assert_allclose(ff.hessian(lambda x: sc.logsumexp(x))(X[0] / 20), np.diag(soft) - np.outer(soft, soft))
    assert ff.grad(lambda x: sc.logsumexp(x))(np.zeros(2)).tolist() == [0.5, 0.5]
    np.testing.assert_allclose(ff.grad(lambda b: sc.logsumexp(np.arange(2.0), b=b))(np.eye(2)[0]), [1, np.e])
    for op in (ff.plugins.logsumexp, ff.plugins.softmax, ff.plugins.log_softmax):
        check_op(op, X / 20, axis=1)


def test_what_is_not_compiled_is_left_to_scipy():
    for call in (lambda x: sc.logsumexp(x * 1j), lambda x: sc.polygamma(np.arange(4), x), lambda x: sc.jv(1, x + 1j)):
        np.testing.assert_allclose(ff.function(call)(X), call(X), strict=True)


@pytest.mark.parametrize("rewrite", fusedflow_special.REWRITES, ids=repr)
def test_rewrites(rewrite):
    for x in (X, X.astype(np.float32) / 9):
        check_rewrite(rewrite, x)
    assert ff.function(lambda x: np.exp(sc.log_ndtr(x + 1))).explain(X).rewrites == {"exp of log_ndtr": 1}

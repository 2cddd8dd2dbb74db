import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

import fusedflow as ff

POINTS = np.array([-np.inf, -3, -0.5, 0, 0.25, 1, 1.5, 2, 7, 40, np.nan])[:, None, None]
SHAPES = np.array([-1, 0, 0.3, 1, 4.0, np.nan])
NAMES = sorted(name.rpartition("_")[::2] for name in dir(ff.plugins) if name.endswith(("_logpdf", "_logpmf")))
UNIVARIATE = [pair for pair in NAMES if pair[0] not in ("multivariate_normal", "dirichlet")]


def same(function, *args):
    with np.errstate(all="ignore"):
        expected = function(*args)
    found = ff.function(function, strict=True)(*args)
    assert type(found) is type(expected)
    np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-14, strict=True)


def agrees_with_differences(function, at):
    direction = np.random.default_rng(0).random(at.shape) * 1e-6
    expected = (function(at + direction) - function(at - direction)) / 2
    assert np.sum(ff.grad(function)(at) * direction) == pytest.approx(expected, rel=1e-6, abs=1e-14)


@pytest.mark.parametrize(("name", "method"), UNIVARIATE)
def test_log_densities_are_scipys_and_differentiate(name, method):
    distribution, is_discrete = getattr(stats, name), method == "logpmf"
    density, count = getattr(distribution, method), distribution.numargs
    same(lambda x, *shapes: density(x, *shapes), POINTS, *(SHAPES, SHAPES[:, None])[:count])

    def moved(p):
        shapes = (5.0, p[0]) if name == "binom" else (p[1], p[0])[2 - count :]
        return (
            density(np.array([2, 3 - 2 * (name == "bernoulli")]), *shapes, loc=1).sum()
            if is_discrete
            else density(p[2], *shapes, -p[3], scale=p[4])
        )

    at = np.array([0.6, 2.5, 3.0 if name == "pareto" else 0.7, 0.2, 1.4])
    same(moved, at)
    agrees_with_differences(moved, at)


def test_the_normal_distribution():
    for method in (stats.norm.pdf, stats.norm.cdf, stats.norm.sf, stats.norm.logcdf, stats.norm.logsf, stats.norm.ppf):
        same(lambda x, scale, method=method: method(x, 0.5, scale=scale), POINTS, SHAPES)
    same(lambda x: stats.gamma.logpdf(x, a=2, scale=3), np.float32([1, 2]))


def test_distributions_of_vectors():
    x = np.random.default_rng(0).dirichlet(np.ones(3), 4)
    for function in (
        lambda p: stats.multivariate_normal.logpdf(x, p, np.outer(p, p) + np.diag(p)).sum(),
        lambda p: stats.multivariate_normal.logpdf(p, mean=x[0], cov=np.eye(3)),
        lambda p: stats.dirichlet.logpdf(x.T, p).sum(),
    ):
        same(function, np.array([0.5, 2, 3]))
        agrees_with_differences(function, np.array([0.5, 2, 3]))
    with pytest.raises(np.linalg.LinAlgError):
        ff.function(lambda c: stats.multivariate_normal.logpdf(x, x[0], c))(np.diag([1, 1, 1e-12]))
    with pytest.raises(ValueError, match="simplex"):
        ff.function(lambda x: stats.dirichlet.logpdf(x, np.ones(3)))(np.full(3, 0.5))


def test_scipy_stats_is_found_whenever_it_is_imported():
    code = """
import sys, fusedflow as ff
ff.plugins.erf
assert "scipy.stats" not in sys.modules
from scipy.stats import norm
print(ff.grad(lambda x: norm.logpdf(x))(2.0))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "-2.0\n"


def test_the_logistic_density_curves_at_its_mode():
    assert ff.hessian(lambda mean: stats.logistic.logpdf(0.0, mean))(0.0) == pytest.approx(-0.5)


def test_frozen_distributions():
    priors = {"scale": stats.gamma(2, scale=3)}

    def log_density(p):
        data = stats.norm(p[0], scale=p[1])
        joint = stats.multivariate_normal(p * 2, np.diag(p)).logpdf(p) + stats.poisson(p[1]).logpmf(3)
        return sum(data.logpdf(x) for x in (0.5, 2.0)) + data.cdf(1.0) + priors["scale"].logpdf(p[1]) + joint

    at, compiled = np.array([0.3, 1.7]), ff.function(log_density, strict=True)
    agrees_with_differences(log_density, at)
    for prior in (stats.gamma(2, scale=3), stats.gamma(4), stats.expon(0.1)):
        priors["scale"] = prior
        assert compiled(at) == pytest.approx(log_density(at), rel=1e-12)


def rewritten(p):
    frozen = stats.multivariate_normal(p, covariance := np.diag(p))
    covariance *= 2
    return frozen.logpdf(p)


@pytest.mark.parametrize(
    "function",
    [
        rewritten,
        lambda p: stats.norm(p[0], p[1]).var(),
        lambda p: type(stats.norm(p[0])).__name__,
        lambda p: stats.norm(p[0], 2).logpdf(x=p).sum(),
        lambda p: isinstance(stats.norm(p[0]), np.ndarray),
    ],
)
def test_other_uses_of_a_frozen_distribution_are_scipys(function):
    assert ff.function(function)(np.array([0.3, 1.7])) == pytest.approx(function(np.array([0.3, 1.7])))


def test_a_frozen_distribution_that_is_returned_is_scipys():
    assert ff.function(lambda p: stats.norm(p.sum(), 2))(np.ones(3)).std() == 2
    assert ff.function(lambda p: stats.norm(p.sum(), 2).logpdf)(np.ones(3)).__self__.mean() == 3

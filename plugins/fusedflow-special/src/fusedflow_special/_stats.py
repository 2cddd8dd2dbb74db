"""The densities of `scipy.stats`' common distributions. They are named, not imported, since that takes a second."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import fusedflow as ff
import fusedflow.numpy as np
from fusedflow_special._gamma import gammaln
from fusedflow_special._incomplete import betaln, ndtri
from fusedflow_special._logistic import xlog1py, xlogy
from fusedflow_special._normal import log_ndtr, ndtr

OPS: list[Any] = []

# SciPy takes a covariance to be singular if an eigenvalue is less than this share of the largest.
_LEAST_EIGENVALUE = 1e6 * 2.0**-52
_LOG_PI, _LOG_2, _LOG_TAU = math.log(math.pi), math.log(2), math.log(math.tau)


def _implements(distribution: str, method: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(body: Callable[..., Any]) -> Callable[..., Any]:
        body.__doc__ = f"As `scipy.stats.{distribution}.{method}`."
        OPS.append(
            ff.composite_op(body, name=f"{distribution}_{method}", implements=f"scipy.stats:{distribution}.{method}")
        )
        return body

    return register


def _real(x: Any) -> Any:
    """SciPy computes in float64, whatever it is given."""
    if (x := np.asarray(x)).dtype.kind == "c":
        raise ff.errors.NotSupportedError("a distribution's complex arguments are not compiled")
    return x.astype(float)


def _parameters(names: list[str], defaults: dict[str, float], args: Any, kwargs: dict[str, Any]) -> list[Any]:
    given = dict(zip(names, args, strict=False))
    found = defaults | given | kwargs
    if len(args) > len(names) or len(found) != len(names) or any(name in given or name not in names for name in kwargs):
        raise TypeError(f"this distribution takes {', '.join(names)}")
    return [_real(found[name]) for name in names]


def _shapes_of(standard: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(standard).parameters)[1:]


def _continuous(name: str, standard: Callable[..., Any], is_inside: Callable[[Any], Any] = lambda z: True) -> None:
    """`standard(z, *shapes)` is the log density at location 0 and scale 1. Each shape must be positive."""
    names = [*_shapes_of(standard), "loc", "scale"]

    def logpdf(x: Any, *args: Any, **kwargs: Any) -> Any:
        *shapes, loc, scale = _parameters(names, {"loc": 0.0, "scale": 1.0}, args, kwargs)
        z = (_real(x) - loc) / scale
        is_valid = (scale > 0) & ~np.isnan(z)
        for shape in shapes:
            is_valid = is_valid & (shape > 0)
        return np.where(is_valid, np.where(is_inside(z), standard(z, *shapes) - np.log(scale), -np.inf), np.nan)[()]

    _implements(name, "logpdf")(logpdf)
    _implements(name, "pdf")(lambda x, *args, **kwargs: np.exp(logpdf(x, *args, **kwargs)))


def _discrete(name: str, mass: Callable[..., Any], is_valid: Callable[..., Any], is_inside: Callable[..., Any]) -> None:
    names = [*_shapes_of(mass), "loc"]

    def logpmf(k: Any, *args: Any, **kwargs: Any) -> Any:
        *shapes, loc = _parameters(names, {"loc": 0.0}, args, kwargs)
        k = _real(k) - loc
        found = np.where((k == np.floor(k)) & is_inside(k, *shapes), mass(k, *shapes), -np.inf)
        return np.where(is_valid(*shapes) & ~np.isnan(k), found, np.nan)[()]

    _implements(name, "logpmf")(logpmf)
    _implements(name, "pmf")(lambda k, *args, **kwargs: np.exp(logpmf(k, *args, **kwargs)))


def _student(z: Any, df: Any) -> Any:
    finite = -betaln(0.5, df / 2) - 0.5 * np.log(df) - (df + 1) / 2 * np.log1p(z * z / df)
    return np.where(np.isinf(df), -0.5 * (z * z + _LOG_TAU), finite)


def _log1p_square(z: Any) -> Any:
    return np.where(abs(z) < 1e150, np.log1p(z * z), 2 * np.log(abs(z)))


def _is_positive(z: Any) -> Any:
    return (z > 0) & (z < np.inf)


_continuous("norm", lambda z: -0.5 * (z * z + _LOG_TAU))
_continuous("t", _student)
_continuous("cauchy", lambda z: -_LOG_PI - _log1p_square(z))
_continuous("laplace", lambda z: -_LOG_2 - abs(z))
_continuous("logistic", lambda z: -np.logaddexp(0, z) - np.logaddexp(0, -z))
_continuous("gumbel_r", lambda z: -z - np.exp(-z))
_continuous("uniform", lambda z: np.zeros_like(z), lambda z: (z >= 0) & (z <= 1))
_continuous("halfnorm", lambda z: 0.5 * (_LOG_2 - _LOG_PI - z * z), lambda z: z >= 0)
_continuous("halfcauchy", lambda z: _LOG_2 - _LOG_PI - np.log1p(z * z), lambda z: z >= 0)
_continuous("expon", lambda z: -z, lambda z: z >= 0)
_continuous("gamma", lambda z, a: xlogy(a - 1, z) - z - gammaln(a), lambda z: z >= 0)
_continuous("chi2", lambda z, df: xlogy(df / 2 - 1, z) - z / 2 - gammaln(df / 2) - _LOG_2 * df / 2, lambda z: z >= 0)
_continuous("weibull_min", lambda z, c: np.log(c) + xlogy(c - 1, z) - z**c, lambda z: z >= 0)
_continuous("invgamma", lambda z, a: -(a + 1) * np.log(z) - gammaln(a) - 1 / z, _is_positive)
_continuous("lognorm", lambda z, s: -0.5 * ((np.log(z) / s) ** 2 + _LOG_TAU) - np.log(s * z), _is_positive)
_continuous("pareto", lambda z, b: np.log(b) - (b + 1) * np.log(z), lambda z: z >= 1)
_continuous("beta", lambda z, a, b: xlogy(a - 1, z) + xlog1py(b - 1, -z) - betaln(a, b), lambda z: (z >= 0) & (z <= 1))


def _binomial(k: Any, n: Any, p: Any) -> Any:
    return gammaln(n + 1) - (gammaln(k + 1) + gammaln(n - k + 1)) + xlogy(k, p) + xlog1py(n - k, -p)


def _negative_binomial(k: Any, n: Any, p: Any) -> Any:
    return gammaln(n + k) - gammaln(k + 1) - gammaln(n) + n * np.log(p) + xlog1py(k, -p)


_discrete("poisson", lambda k, mu: xlogy(k, mu) - gammaln(k + 1) - mu, lambda mu: mu >= 0, lambda k, mu: k >= 0)
_discrete(
    "bernoulli",
    lambda k, p: xlogy(k, p) + xlog1py(1 - k, -p),
    lambda p: (p >= 0) & (p <= 1),
    lambda k, p: (k >= 0) & (k <= 1),
)
_discrete(
    "binom",
    _binomial,
    lambda n, p: (n >= 0) & (n == np.floor(n)) & (p >= 0) & (p <= 1),
    lambda k, n, p: (k >= 0) & (k <= n),
)
_discrete("nbinom", _negative_binomial, lambda n, p: (n > 0) & (p > 0) & (p <= 1), lambda k, n, p: k >= 0)
_discrete("geom", lambda k, p: xlog1py(k - 1, -p) + np.log(p), lambda p: (p > 0) & (p <= 1), lambda k, p: k >= 1)


def _normal_tail(method: str, function: Any, sign: int) -> None:
    @_implements("norm", method)
    def tail(x: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
        scale = _real(scale)
        return np.where(scale > 0, function(sign * (_real(x) - _real(loc)) / scale), np.nan)[()]


_normal_tail("cdf", ndtr, 1)
_normal_tail("sf", ndtr, -1)
_normal_tail("logcdf", log_ndtr, 1)
_normal_tail("logsf", log_ndtr, -1)


@_implements("norm", "ppf")
def _normal_quantile(q: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    scale = _real(scale)
    return np.where(scale > 0, ndtri(_real(q)) * scale + _real(loc), np.nan)[()]


@_implements("multivariate_normal", "logpdf")
def _multivariate_normal(x: Any, mean: Any, cov: Any) -> Any:
    x, mean, cov = _real(x), _real(mean), _real(cov)
    if mean.ndim != 1 or len(mean) < 2 or cov.shape != mean.shape * 2 or x.shape[-1:] != mean.shape:
        raise ff.errors.NotSupportedError("multivariate_normal.logpdf compiles for vectors, and a full covariance")
    spectrum = np.linalg.eigvalsh(ff.stop_gradient(cov))
    ff.assert_that(spectrum[0] > _LEAST_EIGENVALUE * spectrum[-1], "the covariance must be positive definite")
    factor = np.linalg.cholesky(cov)
    whitened = (x - mean) @ np.linalg.inv(factor).T
    return np.squeeze(-0.5 * (np.sum(whitened * whitened, -1) + np.sum(2 * np.log(np.diagonal(factor)) + _LOG_TAU)))[()]


@_implements("dirichlet", "logpdf")
def _dirichlet(x: Any, alpha: Any) -> Any:
    x, alpha = _real(x), _real(alpha)
    if alpha.ndim != 1 or x.ndim > 2 or x.shape[:1] != alpha.shape:
        raise ff.errors.NotSupportedError("dirichlet.logpdf compiles for an x with one row for each alpha")
    is_inside = (x.T > 0) | ((x.T == 0) & (alpha >= 1))
    is_valid = np.all(alpha > 0) & np.all(is_inside & (x.T <= 1)) & np.all(abs(x.sum(0) - 1) <= 1e-9)
    ff.assert_that(is_valid, "alpha must be positive, and x must lie on the simplex")
    return np.squeeze(np.sum(xlogy(alpha - 1, x.T), -1) - (np.sum(gammaln(alpha)) - gammaln(np.sum(alpha))))[()]

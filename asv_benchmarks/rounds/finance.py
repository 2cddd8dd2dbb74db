"""Finance."""

from ..workloads import Workload, normal


def asian_option(xp, shocks, spot):
    paths = spot * xp.exp(xp.cumsum((0.03 - 0.02) / 250 + 0.2 / 250**0.5 * shocks, axis=1))
    return xp.mean(xp.maximum(xp.mean(paths, axis=1) - 100, 0))


def heston_paths(xp, spot_shocks, variance_shocks):
    log_spot, variance = 0.0, 0.04 + 0 * variance_shocks[0]
    for step in range(spot_shocks.shape[0]):
        spread = xp.sqrt(xp.maximum(variance, 0) * 0.02)
        log_spot = log_spot + (0.03 - variance / 2) * 0.02 + spread * spot_shocks[step]
        mixed = -0.7 * spot_shocks[step] + 0.714 * variance_shocks[step]
        variance = variance + 2 * (0.04 - variance) * 0.02 + 0.3 * spread * mixed
    return xp.exp(log_spot)


def bond_risk(xp, flows, times, yields):
    present = flows * (1 + yields[:, None] / 2) ** (-2 * times)
    price = xp.sum(present, axis=1)
    return price, xp.sum(present * times, axis=1) / price, xp.sum(present * times * (times + 0.5), axis=1) / price


def return_moments(xp, prices):
    returns = xp.log(prices[1:] / prices[:-1])
    z = (returns - xp.mean(returns, axis=0)) / xp.sqrt(xp.mean((returns - xp.mean(returns, axis=0)) ** 2, axis=0))
    return xp.mean(z**3, axis=0), xp.mean(z**4, axis=0) - 3


def correlations(xp, returns):
    centred = returns - xp.mean(returns, axis=0)
    covariance = centred.T @ centred / returns.shape[0]
    spread = xp.sqrt(xp.mean(centred**2, axis=0))
    return covariance / spread / spread[:, None]


def backtest(xp, signal, returns):
    position = xp.tanh(signal - xp.mean(signal, axis=1, keepdims=True))
    position = position / xp.sum(xp.abs(position), axis=1, keepdims=True)
    turnover = xp.sum(xp.abs(position[1:] - position[:-1]), axis=1)
    return xp.sum(position[:-1] * returns[1:], axis=1) - 0.001 * turnover


def credit_losses(xp, factors, loadings, threshold, exposure):
    default = 1 / (1 + xp.exp(-1.7 * (threshold - factors @ loadings)))
    return default @ exposure


def svi_fit(xp, parameters, moneyness, variance):
    a, b, rho, m, sigma = (parameters[:, at : at + 1] for at in range(5))
    model = a + b * (rho * (moneyness - m) + xp.sqrt((moneyness - m) ** 2 + sigma**2))
    return xp.sum((model - variance) ** 2)


def sharpe_ratio(xp, scores, returns):
    weights = xp.exp(scores) / xp.sum(xp.exp(scores))
    profit = returns @ weights
    return xp.mean(profit) / xp.sqrt(xp.mean((profit - xp.mean(profit)) ** 2))


def yield_curves(xp, beta, tau, maturity):
    x = maturity / tau[:, None]
    slope = (1 - xp.exp(-x)) / x
    rate = beta[:, 0:1] + beta[:, 1:2] * slope + beta[:, 2:3] * (slope - xp.exp(-x))
    discount = xp.exp(-rate * maturity)
    return (discount[:, :-1] / discount[:, 1:] - 1) / (maturity[1:] - maturity[:-1])


WORKLOADS = {
    "asian_option": Workload(asian_option, lambda r: (normal(r, (10_000, 250)), 100 + r.random(1))),
    "heston_paths": Workload(heston_paths, lambda r: (normal(r, (50, 40_000)), normal(r, (50, 40_000)))),
    "bond_risk": Workload(
        bond_risk, lambda r: (r.random((20_000, 60)), r.random(60).cumsum(), 0.08 * r.random(20_000))
    ),
    "return_moments": Workload(return_moments, lambda r: (r.uniform(90, 110, (2500, 800)),)),
    "correlations": Workload(correlations, lambda r: (normal(r, (5000, 200)),)),
    "backtest": Workload(backtest, lambda r: (normal(r, (2500, 1000)), normal(r, (2500, 1000), scale=0.01))),
    "credit_losses": Workload(
        credit_losses, lambda r: (normal(r, (2000, 5)), r.random((5, 1500)), normal(r, 1500) - 2, r.random(1500))
    ),
    "svi_fit": Workload(
        svi_fit, lambda r: (r.random((20_000, 5)), normal(r, (20_000, 41)), r.random((20_000, 41))), wrt=(0,)
    ),
    "sharpe_ratio": Workload(sharpe_ratio, lambda r: (normal(r, 500), normal(r, (5000, 500)) + 0.1), wrt=(0,)),
    "yield_curves": Workload(
        yield_curves,
        lambda r: (0.05 * r.random((10_000, 3)), 1 + r.random(10_000), (0.2 + 0.1 * r.random(120)).cumsum()),
    ),
}

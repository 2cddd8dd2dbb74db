"""Prices call options by Monte Carlo, with their Greeks by `grad`. The random numbers are made inside the kernels."""

import numpy as np
from scipy.stats import norm

import fusedflow as ff

STRIKE, YEARS, DATES, PATHS = 100.0, 1.0, 12, 500_000
rng = ff.random.default_rng(0)


def price(spot, volatility, rate, is_asian):
    dt = YEARS / DATES

    def month(_, state):
        level, total = state
        level = level * np.exp((rate - volatility**2 / 2) * dt + volatility * dt**0.5 * rng.standard_normal(PATHS))
        return level, total + level

    last, total = ff.fori_loop(0, DATES, month, (spot * np.ones(PATHS), np.zeros(PATHS)))
    return np.exp(-rate * YEARS) * np.maximum((total / DATES if is_asian else last) - STRIKE, 0).mean()


def black_scholes(spot, volatility, rate):
    """The European option's price, delta, vega and rho."""
    spread = volatility * YEARS**0.5
    d1 = (np.log(spot / STRIKE) + rate * YEARS) / spread + spread / 2
    cost = STRIKE * np.exp(-rate * YEARS) * norm.cdf(d1 - spread)
    return spot * norm.cdf(d1) - cost, norm.cdf(d1), spot * norm.pdf(d1) * YEARS**0.5, cost * YEARS


if __name__ == "__main__":
    market, with_greeks = (105.0, 0.2, 0.03), ff.value_and_grad(price, argnums=(0, 1, 2))
    european, asian = (np.hstack(with_greeks(*market, is_asian)) for is_asian in (False, True))
    np.testing.assert_allclose(european, black_scholes(*market), rtol=0.015)
    print("           price   delta    vega     rho")
    for name, row in (("European", european), ("exact", black_scholes(*market)), ("Asian", asian)):
        print(f"{name:<8}", *(f"{number:7.3f}" for number in row))

"""Households, markets and insurers."""

from ..workloads import Workload, f32, normal


def bellman_step(xp, value, assets, incomes, transitions):
    consumption = 1.03 * assets[:, None, None] + incomes[:, None] - assets
    utility = xp.where(consumption > 0, -1 / xp.maximum(consumption, 1e-6), -1e9)
    return xp.max(utility + 0.96 * (transitions @ value.T), axis=2)


def market_shares(xp, quality, traits, tastes):
    weights = xp.exp(quality[:, :, None] + traits @ tastes)
    return xp.mean(weights / (1 + xp.sum(weights, axis=1, keepdims=True)), axis=2)


def taxes(xp, incomes, children, thresholds, rates):
    taxable = xp.maximum(incomes - 3000 * children, 0.0)
    owed = xp.sum(xp.maximum(taxable[:, None] - thresholds, 0.0) * rates, axis=1)
    benefit = xp.maximum(4000 * children - 0.2 * xp.maximum(incomes - 25_000, 0.0), 0.0)
    return incomes - owed + benefit, xp.sum(owed - benefit)


def annuity_values(xp, ages, frailty, years, discounts):
    hazard = 5e-4 + 3e-5 * frailty[:, None] * xp.exp(0.09 * (ages[:, None] + years))
    return xp.sum(xp.exp(-xp.cumsum(hazard, axis=1)) * discounts, axis=1)


def trade_flows(xp, wages, productivity, costs, labour):
    weights = productivity[:, None] * (wages[:, None] * costs) ** -4.2
    shares = weights / xp.sum(weights, axis=0)
    return xp.sum(shares * (wages * labour), axis=1) / labour


def fixed_effects(xp, y, x):
    def within(v):
        return v - xp.mean(v, axis=0, keepdims=True) - xp.mean(v, axis=1, keepdims=True) + xp.mean(v)

    y, x = within(y), within(x)
    slope = xp.sum(x * y) / xp.sum(x * x)
    scores = xp.sum(x * (y - slope * x), axis=1)
    return slope, xp.sqrt(xp.sum(scores**2)) / xp.sum(x * x)


def inequality(xp, incomes, weights):
    total = xp.sum(weights, axis=1, keepdims=True)
    relative = incomes / (xp.sum(weights * incomes, axis=1, keepdims=True) / total)
    theil = xp.sum(weights / total * relative * xp.log(relative), axis=1)
    return theil, 1 - xp.sum(weights / total * xp.sqrt(relative), axis=1) ** 2


def savings_paths(xp, wealth, shocks):
    income = 0 * wealth
    for year in range(shocks.shape[0]):
        income = 0.9 * income + 0.2 * shocks[year]
        cash = 1.02 * wealth + xp.exp(income)
        wealth = cash - xp.minimum(cash, 0.7 + 0.08 * cash)
    return wealth


def choice_likelihood(xp, weights, traits, chosen):
    utility = traits @ weights
    return xp.mean(xp.log(xp.sum(xp.exp(utility), axis=1)) - xp.sum(chosen * utility, axis=1))


def mortality_fit(xp, level, response, trend, deaths, exposure):
    rates = level[:, :, None] + response[:, :, None] * trend[:, None]
    return xp.sum(exposure * xp.exp(rates) - deaths * rates)


WORKLOADS = {
    "bellman_step": Workload(
        bellman_step, lambda r: (normal(r, (700, 9)), 20 * r.random(700), 1 + r.random(9), r.dirichlet([1] * 9, 9))
    ),
    "market_shares": Workload(
        market_shares, lambda r: (normal(r, (150, 24)), r.random((150, 24, 4)), normal(r, (4, 500)))
    ),
    "taxes": Workload(
        taxes,
        lambda r: (
            r.lognormal(10.5, 0.7, 1_000_000),
            1.0 * r.poisson(1, 1_000_000),
            1e5 * r.random(6),
            r.random(6) / 9,
        ),
    ),
    "annuity_values": Workload(
        annuity_values, lambda r: (55 + 30 * r.random(25_000), 0.5 + r.random(25_000), 50 * r.random(50), r.random(50))
    ),
    "trade_flows": Workload(
        trade_flows, lambda r: (1 + r.random(1000), r.random(1000), 1 + r.random((1000, 1000)), 1 + r.random(1000))
    ),
    "fixed_effects": Workload(fixed_effects, lambda r: (2 * (x := r.random((40_000, 30))) + r.random(x.shape), x)),
    "inequality": Workload(
        inequality, lambda r: (r.lognormal(0, 1, (60, 40_000)).astype(f32), r.random((60, 40_000), f32))
    ),
    "savings_paths": Workload(savings_paths, lambda r: (r.random(50_000), normal(r, (40, 50_000)))),
    "choice_likelihood": Workload(
        choice_likelihood,
        lambda r: (normal(r, 9, scale=0.3), normal(r, (50_000, 5, 9)), 1.0 * r.multinomial(1, [0.2] * 5, 50_000)),
        wrt=(0,),
    ),
    "mortality_fit": Workload(
        mortality_fit,
        lambda r: (*normal(r, (2, 150, 101), scale=0.3), normal(r, (150, 70)), *r.random((2, 150, 101, 70))),
        wrt=(0, 1, 2),
    ),
}

"""Epidemiology: transmission models, surveillance and causal estimates."""

from ..workloads import Workload, f32, normal


def age_structured_step(xp, susceptible, exposed, infectious, contacts, rates):
    for _ in range(6):
        infected = susceptible * (1 - xp.exp(-rates[:, None] * (infectious @ contacts)))
        susceptible, exposed, infectious = (
            susceptible - infected,
            0.8 * exposed + infected,
            0.86 * infectious + 0.2 * exposed,
        )
    return susceptible, exposed, infectious


def renewal_likelihood(xp, log_r, cases, interval):
    pressure = sum(interval[lag] * cases[:, 13 - lag : -1 - lag] for lag in range(14))
    expected = xp.exp(log_r) * pressure
    return xp.sum(expected - cases[:, 14:] * xp.log(expected)) + 50 * xp.sum((log_r[:, 1:] - log_r[:, :-1]) ** 2)


def farm_transmission(xp, places, herds, is_infected):
    distances = xp.sqrt(xp.sum((places[:, None] - places) ** 2, axis=2))
    kernel = 1 / (1 + (distances / 1.5) ** 2.5)
    return 1 - xp.exp(-1e-4 * herds**0.4 * xp.sum(kernel * is_infected * herds**0.3, axis=1))


def doubly_robust_effect(xp, covariates, treated, outcomes, propensity, untreated_fit, treated_fit):
    p = xp.clip(1 / (1 + xp.exp(-(covariates @ propensity))), 0.02, 0.98)
    m0, m1 = covariates @ untreated_fit, covariates @ treated_fit
    scores = m1 - m0 + treated * (outcomes - m1) / p - (1 - treated) * (outcomes - m0) / (1 - p)
    return xp.mean(scores), xp.mean((scores - xp.mean(scores)) ** 2)


def scan_statistic(xp, cases, expected, neighbours):
    inside, wanted = xp.cumsum(cases[neighbours], axis=1), xp.cumsum(expected[neighbours], axis=1)
    total = xp.sum(cases)
    ratio = inside * xp.log(inside / wanted) + (total - inside) * xp.log1p((wanted - inside) / (total - wanted))
    return xp.max(xp.where(inside > wanted, ratio, 0.0), axis=1)


def standardized_rates(xp, deaths, people, standard):
    deaths, people = xp.sum(deaths, axis=2), xp.sum(people, axis=2)
    weights = standard / xp.sum(standard)
    return 1e5 * xp.sum(weights * deaths / people, axis=2), xp.sqrt(xp.sum(weights**2 * deaths / people**2, axis=2))


def contact_exposure(xp, load, contacts, hours, immunity, draws):
    dose = xp.sum(load[contacts] * hours, axis=1)
    return xp.where(draws < (1 - immunity) * (1 - xp.exp(-0.02 * dose)), 1.0 + 0 * load, 0.9 * load)


def antibody_decay(xp, peaks, waning, days, titres):
    fast = xp.exp(peaks[:, None] - xp.exp(waning)[:, None] * days)
    residuals = xp.log(fast + 0.1 * xp.exp(peaks)[:, None]) - titres
    return xp.sum(xp.log1p(residuals**2 / 4)) + 0.5 * xp.sum((waning + 4) ** 2)


def excess_deaths(xp, weekly):
    history, latest = weekly[:, :-1], weekly[:, -1]
    baseline = xp.mean(history, axis=1)
    spread = xp.sqrt(xp.mean((history - baseline[:, None]) ** 2, axis=1))
    excess = latest - baseline
    return xp.sum(xp.where(excess > 2 * spread, excess, 0.0), axis=1), excess / spread


def commuting_force(xp, commuters, prevalence):
    shares = commuters / xp.sum(commuters, axis=1, keepdims=True)
    by_day = (prevalence @ commuters) / xp.sum(commuters, axis=0)
    return 0.6 * prevalence + 0.4 * (shares @ by_day)


WORKLOADS = {
    "age_structured_step": Workload(
        age_structured_step,
        lambda r: (r.random((20_000, 16)), *(r.random((2, 20_000, 16)) / 100), r.random((16, 16)), r.random(20_000)),
    ),
    "renewal_likelihood": Workload(
        renewal_likelihood,
        lambda r: (normal(r, (3000, 351), scale=0.2), 1.0 + r.poisson(30, (3000, 365)), r.random(14) / 7),
        wrt=(0,),
    ),
    "farm_transmission": Workload(
        farm_transmission, lambda r: (60 * r.random((1500, 2)), 20 + 400 * r.random(1500), r.random(1500).round())
    ),
    "doubly_robust_effect": Workload(
        doubly_robust_effect,
        lambda r: (
            normal(r, (200_000, 25)),
            r.random(200_000).round(),
            normal(r, 200_000) + 1,
            *normal(r, (3, 25), scale=0.2),
        ),
    ),
    "scan_statistic": Workload(
        scan_statistic,
        lambda r: (1.0 + r.poisson(9, 6000), 9 + 2 * r.random(6000), r.integers(0, 6000, (6000, 150))),
    ),
    "standardized_rates": Workload(
        standardized_rates,
        lambda r: (20 * r.random((3100, 20, 2, 19)), 500 + 3000 * r.random((3100, 20, 2, 19)), r.random(19)),
    ),
    "contact_exposure": Workload(
        contact_exposure,
        lambda r: (
            r.random(200_000, f32),
            r.integers(0, 200_000, (200_000, 12)),
            8 * r.random((200_000, 12), f32),
            *r.random((2, 200_000), f32),
        ),
    ),
    "antibody_decay": Workload(
        antibody_decay,
        lambda r: (normal(r, 80_000), normal(r, 80_000) - 4, 400 * r.random((80_000, 6)), normal(r, (80_000, 6))),
        wrt=(0, 1),
    ),
    "excess_deaths": Workload(excess_deaths, lambda r: (r.gamma(80, size=(6000, 11, 52)),)),
    "commuting_force": Workload(commuting_force, lambda r: (r.random((2400, 2400)), r.random(2400) / 50)),
}

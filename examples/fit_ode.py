"""Fits the four rates of a predator-prey model to noisy counts, by differentiating through the solver."""

import numpy as np
from scipy.optimize import minimize

import fusedflow as ff

START, DT, STEPS = np.array([10.0, 5.0]), 0.01, 1000


def growth(counts, rates):
    prey, predators = counts
    return np.stack([prey * (rates[0] - rates[1] * predators), predators * (rates[2] * prey - rates[3])])


def solve(rates):
    def runge_kutta(counts, _):
        k1 = growth(counts, rates)
        k2 = growth(counts + DT / 2 * k1, rates)
        k3 = growth(counts + DT / 2 * k2, rates)
        k4 = growth(counts + DT * k3, rates)
        return counts + DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4), counts

    return ff.scan(runge_kutta, START, length=STEPS)[1][::20]


def misfit(log_rates, observed):
    return np.mean(np.log(solve(np.exp(log_rates)) / observed) ** 2)


if __name__ == "__main__":
    true_rates = np.array([1.1, 0.4, 0.1, 0.4])
    observed = solve(true_rates) * np.random.default_rng(0).lognormal(0, 0.02, (STEPS // 20, 2))
    fit = minimize(ff.value_and_grad(misfit), np.log([1, 0.3, 0.15, 0.5]), (observed,), "L-BFGS-B", jac=True)
    np.testing.assert_allclose(np.exp(fit.x), true_rates, rtol=0.03)
    print(f"After {fit.nfev} solves the rates are {np.exp(fit.x).round(3)}. The true ones are {true_rates}.")

"""The log-density of a regression with an intercept and a slope for each group, its gradient, and its mode."""

import numpy as np
from scipy.optimize import minimize

import fusedflow as ff

GROUPS, ROWS = 50, 20_000


def log_normal(x, mean, log_scale):
    return np.sum(-0.5 * ((x - mean) * np.exp(-log_scale)) ** 2 - log_scale)


def log_density(theta, group, x, y):
    means, log_noise, (intercepts, slopes) = theta[:2], theta[2], theta[3:].reshape(2, GROUPS)
    prior = log_normal(means, 0, 2) + log_normal(intercepts, means[0], 0) + log_normal(slopes, means[1], 0)
    return prior + log_normal(y, intercepts[group] + slopes[group] * x, log_noise)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    effects, group, x = rng.normal([[1], [-2]], 1, (2, GROUPS)), rng.integers(GROUPS, size=ROWS), rng.normal(size=ROWS)
    data = group, x, effects[0, group] + effects[1, group] * x + rng.normal(0, 0.5, ROWS)
    objective = ff.value_and_grad(lambda theta, *data: -log_density(theta, *data))
    fit = minimize(objective, np.zeros(3 + 2 * GROUPS), data, "L-BFGS-B", jac=True)
    np.testing.assert_allclose(-fit.fun, log_density(fit.x, *data))
    np.testing.assert_allclose(fit.x[3:], effects.ravel(), atol=0.12)
    print(objective.explain(fit.x, *data))
    print(f"At the mode the noise is {np.exp(fit.x[2]):.3f}. The true value is 0.5.")

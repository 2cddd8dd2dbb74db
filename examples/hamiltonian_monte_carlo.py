"""Hamiltonian Monte Carlo on a regression with an intercept and a slope for each group.

The whole chain, with its gradients and its random draws, is one native loop.
"""

import numpy as np

import fusedflow as ff

GROUPS, ROWS, DRAWS, LEAPS, STEP = 20, 1000, 1000, 16, 0.07


def log_density(theta, group, x, y):
    """A logistic regression. Each group's effects are standard normal offsets from the population's."""
    means, log_spreads, offsets = theta[:2, None], theta[2:4, None], theta[4:].reshape(2, GROUPS)
    intercepts, slopes = means + np.exp(log_spreads) * offsets
    logits = intercepts[group] + slopes[group] * x
    return np.sum(y * logits - np.logaddexp(0, logits)) - 0.5 * np.sum(theta**2)


@ff.function(strict=True)
def sample(theta, data, rng):
    density_and_force = ff.value_and_grad(log_density)
    draws, accepted = np.empty((DRAWS, len(theta))), 0
    density, force = density_and_force(theta, *data)
    for draw in range(DRAWS):
        momentum = rng.standard_normal(len(theta))
        energy = 0.5 * momentum @ momentum - density
        position, new_density, new_force = theta, density, force
        for _ in range(LEAPS):
            momentum = momentum + STEP / 2 * new_force
            position = position + STEP * momentum
            new_density, new_force = density_and_force(position, *data)
            momentum = momentum + STEP / 2 * new_force
        if np.log(rng.random()) < energy - (0.5 * momentum @ momentum - new_density):
            theta, density, force, accepted = position, new_density, new_force, accepted + 1
        draws[draw] = theta
    return draws, accepted / DRAWS


def simulated(rng):
    effects, group, x = (
        rng.normal([[0.5], [-1]], 0.5, (2, GROUPS)),
        rng.integers(GROUPS, size=ROWS),
        rng.normal(size=ROWS),
    )
    return group, x, (rng.random(ROWS) < 1 / (1 + np.exp(-effects[0, group] - effects[1, group] * x))) * 1.0


def main():
    rng = np.random.default_rng(0)
    draws, rate = sample(np.zeros(4 + 2 * GROUPS), simulated(rng), rng)
    mean, spread = draws[200:, :2].mean(axis=0), draws[200:, :2].std(axis=0)
    print(f"{rate:.0%} accepted. The population's effects are {mean.round(2)} ± {spread.round(2)}; truly [0.5 -1].")
    assert rate > 0.6
    assert (abs(mean - [0.5, -1]) < 3 * spread).all()


if __name__ == "__main__":
    main()

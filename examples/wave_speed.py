"""Recovers a map of wave speeds from the traces that receivers record, by differentiating the simulation as it stands.

Sources on one side of a plate each send a pulse, and receivers on the other three sides record what arrives.
"""

import math

import numpy as np
from scipy.optimize import minimize

import fusedflow as ff

N, STEPS, DT, FREQUENCY = 48, 240, 0.5, 0.06
SOURCES = np.array([[3, 6], [3, 18], [3, 30], [3, 42]])
RECEIVERS = np.array([place for k in range(4, N - 3, 4) for place in ([N - 4, k], [k, 3], [k, N - 4])])


def pulse(time):
    """A Ricker wavelet."""
    phase = (math.pi * (FREQUENCY * time - 1)) ** 2
    return (1 - 2 * phase) * math.exp(-phase)


def record(speed, source):
    now, before, traces = np.zeros((N, N)), np.zeros((N, N)), np.zeros((STEPS, len(RECEIVERS)))
    for step in range(STEPS):
        for i in range(1, N - 1):
            for j in range(1, N - 1):
                curvature = now[i + 1, j] + now[i - 1, j] + now[i, j + 1] + now[i, j - 1] - 4 * now[i, j]
                before[i, j] = 2 * now[i, j] - before[i, j] + (speed[i, j] * DT) ** 2 * curvature
        now, before = before, now
        now[source[0], source[1]] += pulse(step * DT)
        for k, (i, j) in enumerate(RECEIVERS):
            traces[step, k] = now[i, j]
    return traces


def misfit(speeds, observed):
    total = 0.0
    for source, traces in zip(SOURCES, observed, strict=True):
        total += np.sum((record(speeds.reshape(N, N), source) - traces) ** 2)
    return total


if __name__ == "__main__":
    rows, columns = np.indices((N, N))
    true = 1 + 0.1 * np.exp(-((rows - 18) ** 2 + (columns - 16) ** 2) / 30)
    true -= 0.08 * np.exp(-((rows - 30) ** 2 + (columns - 31) ** 2) / 40)
    observed = np.array([ff.function(record)(true, source) for source in SOURCES])
    observed += np.random.default_rng(0).normal(0, 0.01 * observed.std(), observed.shape)

    settings = {"method": "L-BFGS-B", "jac": True, "bounds": [(0.7, 1.3)] * N**2, "options": {"maxiter": 60}}
    fit = minimize(ff.value_and_grad(misfit), np.ones(N**2), (observed,), **settings)
    error = np.linalg.norm(fit.x - true.ravel()) / np.linalg.norm(true - 1)
    assert error < 0.2
    print(f"After {fit.nfev} gradients, the {N**2} speeds are off by {error:.0%} of the anomalies' size.")

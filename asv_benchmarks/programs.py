"""Programs with writes, loops and random numbers, and the hand-written Numba that the loop is held against."""

import numpy as np


def jacobi(u, sweeps=100):
    for _ in range(sweeps):
        u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])


def lorenz(xp, scan, rates, start, steps=100_000):
    """The trajectory, by Euler's method. With these rates it settles, so its gradient is finite."""

    def step(state, _):
        x, y, z = state
        state = state + 1e-3 * xp.stack([rates[0] * (y - x), x * (rates[1] - z) - y, x * y - rates[2] * z])
        return state, state

    return scan(step, start, None, steps)[1]


def lorenz_by_hand(rates, start, steps=100_000):
    trajectory, (a, b, c), (x, y, z) = np.empty((steps, 3)), rates, start
    for i in range(steps):
        x, y, z = x + 1e-3 * (a * (y - x)), y + 1e-3 * (x * (b - z) - y), z + 1e-3 * (x * y - c * z)
        trajectory[i, 0], trajectory[i, 1], trajectory[i, 2] = x, y, z
    return trajectory


LORENZ_INPUTS = np.array([10, 14, 8 / 3]), np.ones(3)


def chain(x, ops):
    for _ in range(ops // 2):
        x = x * 0.999 + 0.001
    return x


def normalisations(x, ops):
    for _ in range(ops // 4):
        x = x / np.sqrt((x * x).sum())
    return x


def sweeps(x, ops):
    x = x.copy()
    for _ in range(ops // 6):
        x[1:-1] = 0.5 * (x[2:] + x[:-2])
    return x


def many_results(x, ops):
    return [x * factor for factor in range(ops)]


OF_ANY_LENGTH = {program.__name__: program for program in (chain, normalisations, sweeps, many_results)}

"""NumPy programs as people write them, with loops, branches, buffers, helpers and objects.

`PROGRAMS` maps a name to a function and a maker of fresh arguments.
"""

import math

import numpy as np

PROGRAMS = {}


def program(arguments):
    def register(function):
        PROGRAMS[function.__name__] = (function, lambda: arguments(np.random.default_rng(0)))
        return function

    return register


# Scalar loops: recurrences, tables, branches on data.


@program(lambda r: (r.random(400_000), 4 + r.random(400_000), r.random(400_000), r.random(400_000)))
def tridiagonal_solve(lower, diagonal, upper, rhs):
    n = len(rhs)
    c, d = np.empty(n), np.empty(n)
    c[0], d[0] = upper[0] / diagonal[0], rhs[0] / diagonal[0]
    for i in range(1, n):
        pivot = diagonal[i] - lower[i] * c[i - 1]
        c[i] = upper[i] / pivot
        d[i] = (rhs[i] - lower[i] * d[i - 1]) / pivot
    for i in range(n - 2, -1, -1):
        d[i] -= c[i] * d[i + 1]
    return d


@program(lambda r: (r.standard_normal(700), r.standard_normal(800)))
def time_warp(a, b):
    cost = np.full((len(a) + 1, len(b) + 1), np.inf)
    cost[0, 0] = 0.0
    for i, x in enumerate(a):
        for j, y in enumerate(b):
            cost[i + 1, j + 1] = abs(x - y) + min(cost[i, j], cost[i, j + 1], cost[i + 1, j])
    return cost[-1, -1]


@program(lambda r: (100 * np.exp(np.cumsum(0.01 * r.standard_normal(500_000))), 0.05))
def trailing_stop(prices, drop):
    exits = []
    peak, holding = prices[0], True
    for t in range(1, len(prices)):
        if not holding:
            holding = prices[t] > prices[t - 1]
            peak = prices[t]
            continue
        peak = max(peak, prices[t])
        if prices[t] < (1 - drop) * peak:
            exits.append(t)
            holding = False
    return np.array(exits)


# Loops whose steps are independent: these should vectorise and use every core.


@program(lambda r: (r.random((600, 3)), r.random(600)))
def coulomb_energy(position, charge):
    energy = np.zeros(len(charge))
    for i in range(len(charge)):
        for j in range(len(charge)):
            if i != j:
                squared = 0.0
                for k in range(3):
                    squared += (position[i, k] - position[j, k]) ** 2
                energy[i] += charge[i] * charge[j] * math.exp(-squared) / math.sqrt(squared)
    return energy


@program(lambda r: (np.linspace(-1.5, 1.5, 300), np.linspace(-1.5, 1.5, 300)))
def newton_basins(xs, ys):
    steps = np.zeros((len(ys), len(xs)), np.int32)
    for row in range(len(ys)):
        for column in range(len(xs)):
            z = complex(xs[column], ys[row])
            while abs(z * z * z - 1) > 1e-6 and steps[row, column] < 40:
                z -= (z * z * z - 1) / (3 * z * z)
                steps[row, column] += 1
    return steps


def sparse_rows(r, n=40_000):
    starts = np.concatenate([[0], np.cumsum(r.integers(1, 40, n))])
    return starts, r.integers(0, n, starts[-1]), r.random(starts[-1]), r.random(n)


@program(sparse_rows)
def neighbour_softmax(starts, neighbours, weights, value):
    result = np.empty(len(starts) - 1)
    for node in range(len(result)):
        first, last = starts[node], starts[node + 1]
        attention = np.exp(weights[first:last])
        result[node] = np.sum(attention * value[neighbours[first:last]]) / attention.sum()
    return result


@program(lambda r: (r.standard_normal(20_000), 200))
def rolling_zscore(x, window):
    z = np.full(len(x), np.nan)
    for t in range(window, len(x)):
        past = x[t - window : t]
        z[t] = (x[t] - past.mean()) / past.std()
    return z


# Loops over slices whose length changes.


@program(lambda r: (r.standard_normal((300, 300)), r.standard_normal(300)))
def pivoted_solve(a, b):
    n = len(b)
    for k in range(n):
        best = k + np.argmax(np.abs(a[k:, k]))
        if a[best, k] == 0:
            raise ValueError("singular")
        if best != k:
            row = a[k].copy()
            a[k], a[best] = a[best], row
            b[k], b[best] = b[best], b[k]
        for i in range(k + 1, n):
            factor = a[i, k] / a[k, k]
            a[i, k:] -= factor * a[k, k:]
            b[i] -= factor * b[k]
    for k in range(n - 1, -1, -1):
        b[k] = (b[k] - a[k, k + 1 :] @ b[k + 1 :]) / a[k, k]
    return b


@program(lambda r: (100.0 * 1.004 ** np.arange(-4000, 4001, 2), 100.0, 0.5004, 0.99999))
def american_put(spot, strike, up, discount):
    value = np.maximum(strike - spot, 0.0)
    for level in range(len(spot) - 1, 0, -1):
        spot = spot[:level] * 1.004
        value = np.maximum(discount * (up * value[1 : level + 1] + (1 - up) * value[:level]), strike - spot)
    return value[0]


# Loops over small arrays, with helpers.


def pendulum(state, damping):
    angle, speed = state
    return np.array([speed, -damping * speed - math.sin(angle)])


@program(lambda r: (np.array([2.0, 0.0]), 0.05, 0.001, 30_000))
def runge_kutta(state, damping, dt, steps):
    path = np.zeros((steps, 2))
    for t in range(steps):
        k1 = pendulum(state, damping)
        k2 = pendulum(state + dt / 2 * k1, damping)
        k3 = pendulum(state + dt / 2 * k2, damping)
        k4 = pendulum(state + dt * k3, damping)
        state = state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        path[t] = state
    return path


@program(lambda r: (r.standard_normal((10_000, 2)), np.eye(4) + 0.1 * np.eye(4, k=2), np.eye(2, 4), 0.01, 0.5))
def kalman_loglik(observed, move, observe, process_noise, sensor_noise):
    mean, cov, total = np.zeros(4), np.eye(4), 0.0
    for y in observed:
        mean, cov = move @ mean, move @ cov @ move.T + process_noise * np.eye(4)
        surprise = y - observe @ mean
        spread = observe @ cov @ observe.T + sensor_noise * np.eye(2)
        gain = cov @ observe.T @ np.linalg.inv(spread)
        mean, cov = mean + gain @ surprise, cov - gain @ observe @ cov
        total -= (np.log(np.linalg.det(spread)) + surprise @ np.linalg.solve(spread, surprise)) / 2
    return total


# Loops over large arrays, ended by the data.


def screened(u):
    result = 4.01 * u
    result[1:] -= u[:-1]
    result[:-1] -= u[1:]
    result[:, 1:] -= u[:, :-1]
    result[:, :-1] -= u[:, 1:]
    return result


@program(lambda r: (r.standard_normal((400, 400)), 1e-8))
def conjugate_gradient(b, tolerance):
    x, residual, direction = np.zeros(b.shape), b.copy(), b.copy()
    size = np.sum(residual**2)
    for _ in range(1000):
        image = screened(direction)
        step = size / np.sum(direction * image)
        x += step * direction
        residual -= step * image
        size, before = np.sum(residual**2), size
        if math.sqrt(size) < tolerance:
            break
        direction = residual + size / before * direction
    return x


@program(lambda r: (r.standard_normal((30_000, 6)) + 3 * r.integers(0, 2, (30_000, 6)), 8))
def k_means(points, k):
    centres = points[:k].copy()
    while True:
        labels = ((points[:, None] - centres) ** 2).sum(-1).argmin(1)
        moved = np.array([points[labels == j].mean(axis=0) for j in range(k)])
        if np.allclose(moved, centres, atol=1e-2):
            return moved, np.unique(labels, return_counts=True)[1]
        centres = moved


@program(lambda r: (np.exp(-(np.linspace(-5, 5, 256)[:, None] ** 2) - np.linspace(-5, 5, 256) ** 2) + 0j, 0.01, 40))
def split_step(psi, dt, steps):
    k = np.fft.fftfreq(len(psi), 1 / len(psi))
    for _ in range(steps):
        psi = psi * np.exp(-1j * dt * np.abs(psi) ** 2)
        psi = np.fft.ifft2(np.fft.fft2(psi) * np.exp(-0.5j * dt * (k[:, None] ** 2 + k**2)))
    return psi


# State: the caller's generator, and an object that changes.


@program(lambda r: (r.choice([-1, 1], (64, 64)), 0.44, 100_000, r))
def metropolis(spins, beta, flips, rng):
    n, accepted = len(spins), 0
    for _ in range(flips):
        i, j = rng.integers(0, n), rng.integers(0, n)
        around = spins[i - 1, j] + spins[(i + 1) % n, j] + spins[i, j - 1] + spins[i, (j + 1) % n]
        if rng.random() < math.exp(-2 * beta * spins[i, j] * around):
            spins[i, j] *= -1
            accepted += 1
    return accepted


class Channel:
    def __init__(self, depth):
        self.depth, self.flow = depth, np.zeros_like(depth)
        self.time, self.energies = 0.0, []

    def smooth(self, field, flux, dt):
        return (np.roll(field, 1) + np.roll(field, -1) - dt * (np.roll(flux, -1) - np.roll(flux, 1))) / 2

    def step(self):
        dt = 0.4 / np.max(np.abs(self.flow / self.depth) + np.sqrt(9.81 * self.depth))
        pressure = self.flow**2 / self.depth + 9.81 / 2 * self.depth**2
        self.depth, self.flow = self.smooth(self.depth, self.flow, dt), self.smooth(self.flow, pressure, dt)
        self.time += dt


@program(lambda r: (Channel(1 + np.exp(-(np.linspace(-20, 20, 200_000) ** 2))), 8.0))
def run_channel(channel, until):
    while channel.time < until:
        channel.step()
        channel.energies.append(float(np.sum(channel.flow**2 / channel.depth)))
    return channel.depth

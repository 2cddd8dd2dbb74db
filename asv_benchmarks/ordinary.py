"""Programs in ordinary Python, with loops, branches, objects and effects. Each comes with a maker of its arguments."""

import logging
import math

import numpy as np

LOG = logging.getLogger(__name__)


def power_iteration(weights, tolerance):
    """A loop over large arrays that the data ends."""
    vector = np.ones(weights.shape)
    for _ in range(200):
        image = weights * vector + 0.25 * (np.roll(vector, 1) + np.roll(vector, -1))
        image /= math.sqrt(np.sum(image**2))
        if np.abs(image - vector).max() < tolerance:
            break
        vector = image
    return vector


class Springs:
    def __init__(self, position):
        self.position, self.velocity = position, np.zeros_like(position)
        self.time, self.energies = 0.0, []

    @property
    def force(self):
        return np.roll(self.position, 1) - 2 * self.position + np.roll(self.position, -1) - self.position**3

    def step(self, dt):
        self.velocity += dt * self.force
        self.position += dt * self.velocity
        self.time += dt


def simulate(springs, steps):
    """An object that changes, with a history and a log."""
    for step in range(steps):
        springs.step(0.01)
        springs.energies.append(float(np.sum(springs.velocity**2)))
        if step % 20 == 0:
            LOG.info("step %d", step)
    return springs.position


def running_peak(prices):
    """A scalar loop, which stays Python."""
    peaks = np.empty(len(prices))
    peak = prices[0]
    for place, price in enumerate(prices):
        peak = price if price > peak else 0.999 * peak
        peaks[place] = peak
    return peaks


PROGRAMS = {
    "power_iteration": (power_iteration, lambda rng: (rng.random(200_000), 1e-9)),
    "simulate": (simulate, lambda rng: (Springs(rng.random(200_000)), 100)),
    "running_peak": (running_peak, lambda rng: (rng.random(200_000),)),
}

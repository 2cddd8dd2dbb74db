"""Loops whose iterations are independent, each with its arguments for a size."""

import numpy as np
from helpers import normal


def escape_times(c):
    counts = np.zeros(c.shape, np.int64)
    for i in range(c.shape[0]):
        for j in range(c.shape[1]):
            z = 0j
            while counts[i, j] < 9 and abs(z) < 2:
                z = z * z + c[i, j]
                counts[i, j] += 1
    return counts


def closest_pair(x):
    best, place, total = np.inf, -1, 0.0
    for i in range(len(x) - 1):
        gap = abs(x[i + 1] - x[i])
        total += gap
        if gap < best:
            best, place = gap, i
    return best, place, total


def segment_sums(values, starts):
    sums = np.empty(len(starts) - 1)
    for i in range(len(sums)):
        sums[i] = np.exp(values[starts[i] : starts[i + 1]]).sum()
    return sums


def histogram(places):
    counts = np.zeros(7)
    for place in places:
        counts[place] += 1
    return counts


def sorted_rows(table):
    medians = np.empty(len(table))
    for i in range(len(table)):
        row = table[i].copy()
        for a in range(len(row)):
            for b in range(len(row) - 1 - a):
                if row[b] > row[b + 1]:
                    row[b], row[b + 1] = row[b + 1], row[b]
        medians[i] = row[len(row) // 2]
    return medians


def relaxed(u, steps):
    for _ in range(steps):
        new = u.copy()
        for i in range(1, len(u) - 1):
            new[i] = max(u[i - 1], u[i + 1]) if u[i] < 0 else u[i] / 2
        u = new
    return u


def paths(spot, shocks):
    peak, history = spot, np.zeros(shocks.shape)
    for step in range(len(shocks)):
        spot = np.where(spot > 0, spot / 2, -spot) + shocks[step] * step
        peak, history[step] = np.maximum(peak, spot), spot
    return peak, history


def oscillators(position, rates, steps):
    time = 0.0
    for _ in range(steps):
        position, time = position + rates[:, None] * np.sign(time - position), time + 0.25
    return position, time


def cases(size):
    return [
        (escape_times, normal(size, 9) + 1j * normal(size, 9)[::-1]),
        (closest_pair, normal(9 * size).round(1)),
        (segment_sums, normal(3 * size), np.arange(size + 1) * 5 // 2),
        (histogram, np.arange(9 * size) ** 2 % 7),
        (sorted_rows, normal(size, 17)),
        (paths, normal(3 * size), normal(20, 3 * size)),
        (oscillators, normal(2 * size, 10), normal(2 * size), 20),
        (relaxed, normal(3 * size), 20),
    ]

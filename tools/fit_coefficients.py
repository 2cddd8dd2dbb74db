"""Fits the polynomials of fusedflow's vector mathematics, and writes `scalar/coefficients.py`.

Each is a weighted minimax fit by the Remez exchange, so that its error is relative to the function that uses it.

    python tools/fit_coefficients.py
"""

import itertools
from pathlib import Path

import mpmath as mp
import numpy as np

mp.mp.dps = 70
TARGET = Path(__file__).parents[1] / "src/fusedflow/_ir/scalar/coefficients.py"
MARGIN = mp.mpf("1.002")  # Range reduction rounds, so arguments stray a little outside their interval.
EXP_REACH = mp.log(2) / 2 * MARGIN
LOG_REACH = (3 - 2 * mp.sqrt(2)) ** 2 * MARGIN
SIN_REACH = (mp.pi / 4 * mp.mpf("1.01")) ** 2


def odd_tail(function):
    """P, where function(x) = x + x**3 P(x**2)."""
    return lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def log_tail(z):
    return 2 * odd_tail(mp.atanh)(z)


# name: (function, weight, interval, number of coefficients for float32 and for float64)
FITS = {
    "exp": (lambda r: (mp.expm1(r) - r) / r**2, lambda r: r**2 / abs(mp.expm1(r)), (-EXP_REACH, EXP_REACH), 5, 10),
    "log": (log_tail, lambda z: z / 2, (0, LOG_REACH), 3, 7),
    "log_extended": (lambda z: (log_tail(z) - mp.mpf(2) / 3) / z, lambda z: z**2 / 2, (0, LOG_REACH), 3, 7),
    "sin": (odd_tail(mp.sin), lambda z: z, (0, SIN_REACH), 3, 6),
    "cos": (lambda z: (mp.cos(mp.sqrt(z)) - 1 + z / 2) / z**2, lambda z: z**2, (0, SIN_REACH), 3, 6),
    "arcsin": (odd_tail(mp.asin), lambda z: z, (0, mp.mpf(1) / 4), 5, 12),
    "arctan": (odd_tail(mp.atan), lambda z: z, (0, 1), 8, 20),
}
CONSTANTS = {"ln2": mp.log(2), "log10_2": mp.log10(2), "half_pi": mp.pi / 2, "two_thirds": mp.mpf(2) / 3}


def alternating_peaks(errors, count):
    """The indices of the largest error in each run of one sign, thinned from the ends to `count`."""
    runs = itertools.groupby(range(len(errors)), key=lambda i: errors[i] > 0)
    peaks = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def weighted_errors(grid, values, weights, coefficients):
    fitted = [mp.fsum(c * x**p for p, c in enumerate(coefficients)) for x in grid]
    return [(v - f) * w for v, f, w in zip(values, fitted, weights, strict=True)]


def remez(grid, values, weights, count):
    """The `count` coefficients, lowest first, with the least weighted error on `grid`."""
    reference = [(2 * k + 1) * len(grid) // (2 * count + 2) for k in range(count + 1)]
    for _ in range(20):
        rows = [[grid[i] ** p for p in range(count)] + [(-1) ** k / weights[i]] for k, i in enumerate(reference)]
        *coefficients, _ = mp.lu_solve(mp.matrix(rows), [values[i] for i in reference])
        peaks = alternating_peaks(weighted_errors(grid, values, weights, coefficients), count + 1)
        if peaks == reference or len(peaks) <= count:
            break
        reference = peaks
    return coefficients


def fit(function, weight, interval, count, dtype):
    low, high = interval
    grid = [(low + high) / 2 - (high - low) / 2 * mp.cospi(mp.mpf(2 * k + 1) / 800) for k in range(400)]
    values, weights = [function(x) for x in grid], [weight(x) for x in grid]
    rounded = [float(dtype(float(coefficient))) for coefficient in remez(grid, values, weights, count)]
    return rounded, max(map(abs, weighted_errors(grid, values, weights, rounded)))


def main():
    lines = ['"""Written by tools/fit_coefficients.py. Coefficients are lowest first."""', "", "CONSTANTS = {"]
    lines += [f'    "{name}": "{mp.nstr(value, 68)}",' for name, value in CONSTANTS.items()]
    lines += ["}", "", "POLYNOMIALS: dict[tuple[str, str], tuple[float, ...]] = {"]
    for name, (function, weight, interval, *counts) in FITS.items():
        for dtype, count in zip((np.float32, np.float64), counts, strict=True):
            coefficients, error = fit(function, weight, interval, count, dtype)
            lines.append(f'    ("{name}", "{dtype.__name__}"): (  # relative error 2**{float(mp.log(error, 2)):.1f}')
            lines += [f"        {coefficient!r}," for coefficient in coefficients] + ["    ),"]
    TARGET.write_text("\n".join([*lines, "}", ""]))


if __name__ == "__main__":
    main()

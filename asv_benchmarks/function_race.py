"""Races single NumPy functions under `ff.function` against NumPy's own, on small and on large arrays.

Run `python -m asv_benchmarks.function_race [NAME ...]`.
"""

import math
import sys
import timeit

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import fusedflow as ff

SIZES = (1_000, 10_000_000)


class Inputs:
    """Makes each argument by its name, with about `size` elements."""

    def __init__(self, size):
        self.size, self.rng = size, np.random.default_rng(0)

    def __getitem__(self, name):
        rng, size, side = self.rng, self.size, min(math.isqrt(self.size), 1500)
        return {
            "x": lambda: rng.standard_normal(size),
            "half": lambda: rng.standard_normal(size).astype(np.float16),
            "z": lambda: rng.standard_normal(2 * size).view(complex),
            "mask": lambda: rng.random(size) < 0.5,
            "row_mask": lambda: rng.permutation(size // 250) % 2 == 0,
            "column_mask": lambda: rng.random(250) < 0.5,
            "grid": lambda: rng.random((size // 100, 100)) < 0.5,
            "labels": lambda: rng.integers(0, 100, size),
            "places": lambda: rng.integers(0, size, size),
            "counts": lambda: rng.integers(0, 4, size),
            "starts": lambda: np.arange(0, size, 50),
            "edges": lambda: np.linspace(-3, 3, 100),
            "taps": lambda: rng.standard_normal(9),
            "wide": lambda: rng.standard_normal(64),
            "rows": lambda: rng.standard_normal((size // 250, 250)),
            "stack": lambda: np.eye(3) * 9 + rng.random((size // 9, 3, 3)),
            "matrix": lambda: np.eye(side) * side + rng.random((side, side)),
            "tall": lambda: rng.random((size // 10, 10)),
            "rng": lambda: rng,
        }[name]()


def scattered(ufunc):
    def scatter(labels, x):
        ufunc.at(totals := np.ones(100), labels, x)
        return totals

    return scatter


def added_far_apart(places, x):
    np.add.at(totals := np.ones(len(x)), places, x)
    return totals


def greatest_of_few(places, x):
    """Half of the values are new maxima, which no branch could predict."""
    np.maximum.at(greatest := np.full(len(x) // 4 + 1, -np.inf), places >> 2, x)
    return greatest


def assigned_far_apart(places, x):
    (last := np.ones(len(x)))[places] = x
    return last


FUNCTIONS = {
    "complex multiply": lambda z: z * z,
    "complex exp": lambda z: np.exp(z),
    "complex abs": lambda z: np.abs(z),
    "float16 add": lambda half: half + half,
    "x[mask]": lambda x, mask: x[mask],
    "rows[mask]": lambda rows, row_mask: rows[row_mask],
    "rows[:, mask]": lambda rows, column_mask: rows[:, column_mask],
    "nonzero": lambda grid: np.nonzero(grid),
    "flatnonzero": lambda mask: np.flatnonzero(mask),
    "argwhere": lambda grid: np.argwhere(grid),
    "unique": lambda labels: np.unique(labels),
    "bincount": lambda labels: np.bincount(labels),
    "repeat": lambda x, counts: np.repeat(x, counts),
    "searchsorted": lambda edges, x: np.searchsorted(edges, x),
    "digitize": lambda x, edges: np.digitize(x, edges),
    "interp": lambda x, edges: np.interp(x, edges, edges),
    "delete": lambda x, mask: np.delete(x, mask),
    "append": lambda x, taps: np.append(x, taps),
    "cumsum": lambda x: np.cumsum(x),
    "accumulate": lambda x: np.maximum.accumulate(x),
    "sort": lambda x: np.sort(x),
    "argsort": lambda x: np.argsort(x),
    "partition": lambda x: np.partition(x, 300),
    "median": lambda x: np.median(x),
    "add.at": scattered(np.add),
    "maximum.at": scattered(np.maximum),
    "multiply.at": scattered(np.multiply),
    "maximum.at, groups of 4": greatest_of_few,
    "add.at, far apart": added_far_apart,
    "assignment, far apart": assigned_far_apart,
    "reduceat": lambda x, starts: np.add.reduceat(x, starts),
    "convolve": lambda x, taps: np.convolve(x, taps),
    "correlate": lambda x, wide: np.correlate(x, wide),
    "sliding_window_view": lambda x: sliding_window_view(x, 9).sum(1),
    "polyval": lambda taps, x: np.polyval(taps, x),
    "inv, stacked": lambda stack: np.linalg.inv(stack),
    "det, stacked": lambda stack: np.linalg.det(stack),
    "cholesky, stacked": lambda stack: np.linalg.cholesky(stack),
    "product, stacked": lambda stack: stack @ stack,
    "solve": lambda matrix: np.linalg.solve(matrix, matrix[0]),
    "eigvals, stacked": lambda stack: np.linalg.eigvals(stack),
    "lstsq": lambda tall: np.linalg.lstsq(tall[:, 1:], tall[:, 0])[0],
    "block": lambda rows: np.block([[rows, rows]]),
    "fft": lambda z: np.fft.fft(z),
    "rfft of rows": lambda rows: np.fft.rfft(rows),
    "random": lambda rng, x: rng.random(len(x)),
    "normal": lambda rng, x: rng.normal(size=len(x)),
    "integers": lambda rng, x: rng.integers(0, 100, len(x)),
}


def speedup(name, size):
    """NumPy's time over ours. The two take turns, and each is judged by its best."""
    plain, inputs = FUNCTIONS[name], Inputs(size)
    arguments = [inputs[each] for each in plain.__code__.co_varnames[: plain.__code__.co_argcount]]
    timers = [timeit.Timer(lambda f=f: f(*arguments)) for f in (plain, ff.function(plain, strict=True))]
    once, _ = (timer.timeit(1) for timer in timers)
    number, rounds = (100, 15) if size < 100_000 else (1, 2 if once > 0.3 else 5)
    theirs, ours = np.min([[timer.timeit(number) for timer in timers] for _ in range(rounds)], 0)
    return theirs / ours


def main(names):
    print("| function |", " | ".join(f"{size:,} elements" for size in SIZES), "|\n|---|--:|--:|")
    for name in names or FUNCTIONS:
        print(f"| {name} |", " | ".join(f"{speedup(name, size):.2f}x" for size in SIZES), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])

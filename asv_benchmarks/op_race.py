"""Races users' ops against the best hand-written Numba. Run it with `python -m asv_benchmarks.op_race`."""

import math
import statistics
import timeit

import numba
import numpy as np

import fusedflow as ff


def solve(a, b):
    """Gaussian elimination, for a matrix that needs no pivoting."""
    a, x = a.copy(), b.copy()
    for k in range(len(x)):
        for i in range(k + 1, len(x)):
            factor = a[i, k] / a[k, k]
            for j in range(k, len(x)):
                a[i, j] -= factor * a[k, j]
            x[i] -= factor * x[k]
    for i in range(len(x) - 1, -1, -1):
        for j in range(i + 1, len(x)):
            x[i] -= a[i, j] * x[j]
        x[i] /= a[i, i]
    return x


def stepping(solver):
    def steps(a, x):
        for _ in range(20_000):
            x = solver(a, x) + 1.0
        return x

    return steps


def kepler(mean, eccentricity):
    angle = mean
    for _ in range(50):
        step = (angle - eccentricity * math.sin(angle) - mean) / (1 - eccentricity * math.cos(angle))
        angle -= step
        if abs(step) < 1e-12:
            break
    return angle


def cube_root(x):
    root = x
    for _ in range(50):
        step = (root - x / (root * root)) / 3
        root -= step
        if abs(step) < 1e-12:
            break
    return root


def cases():
    """Each is our function, Numba's and their arguments."""
    rng, helper = np.random.default_rng(0), numba.njit(solve, error_model="numpy")
    system, x = (rng.random((6, 6)) + 6 * np.eye(6), np.ones(6)), rng.uniform(0.5, 3, 1_000_000)
    theirs = numba.njit(stepping(helper))
    as_op = ff.array_op(solve, result=lambda a, b: b, jit=True)
    yield "A 6x6 solve in a loop, as an `array_op`", ff.function(stepping(as_op), strict=True), theirs, system
    yield "The same, as an `njit` helper", ff.function(stepping(helper), strict=True), theirs, system
    for label, body, args in (("Kepler's equation", kepler, (x, x / 4)), ("a cube root", cube_root, (x,))):
        theirs = numba.vectorize([f"f8({'f8,' * len(args)})"], target="parallel")(body)
        yield f"Newton with `break`, for {label}", ff.function(ff.elementwise_op(body)), theirs, args


def median_time(function, args):
    return statistics.median(timeit.repeat(lambda: function(*args), repeat=11, number=1))


def main():
    print("| op | fusedflow, ms | Numba, ms | over Numba |\n|---|--:|--:|--:|")
    for label, ours, theirs, args in cases():
        np.testing.assert_allclose(ours(*args), theirs(*args), rtol=1e-11)
        mine, other = median_time(ours, args), median_time(theirs, args)
        print(f"| {label} | {mine * 1e3:.3g} | {other * 1e3:.3g} | {other / mine:.2f}x |")


if __name__ == "__main__":
    main()

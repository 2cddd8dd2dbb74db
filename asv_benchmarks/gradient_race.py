"""Times the gradients of the programs with loops, against their compiled selves and against `jax.grad`.

Run `python -m asv_benchmarks.gradient_race [NAME ...]`. JAX is left out if it is not installed.
"""

import importlib.util
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import fusedflow as ff

from . import loop_programs, textbook

# The programs whose results are smooth functions of some floats.
SUITES = {
    loop_programs: """tridiagonal_solve time_warp coulomb_energy neighbour_softmax rolling_zscore pivoted_solve
        american_put runge_kutta kalman_loglik conjugate_gradient k_means split_step run_channel""",
    textbook: """cholesky doolittle gram_schmidt forward_substitution matrix_product gauss_seidel jacobi wave knapsack
        floyd_warshall sparse_product insertion_sort n_body kepler convolve bilateral""",
}
PROGRAMS = {name: suite.PROGRAMS[name] for suite, names in SUITES.items() for name in names.split()}
ROUNDS = 7
# Long enough for the last engine's threads to stop spinning.
PAUSE = 0.05


def floats_in(value):
    """The float arrays of an argument: itself, or those of an object."""
    items = vars(value).values() if hasattr(value, "__dict__") else [value]
    return [x for x in items if isinstance(x, np.ndarray) and x.dtype.kind in "fc"]


class Objective(NamedTuple):
    """The sum of the squares of a program's result, and its gradient by every float argument."""

    value: Callable
    gradient: Callable
    arguments: Callable
    argnums: tuple

    def error(self):
        """How far the gradient is from a central difference, along a random direction."""

        def moved(step):
            rng, given, directions = np.random.default_rng(1), list(self.arguments()), []
            for at in self.argnums:
                for x in floats_in(given[at]) or [given[at]]:
                    directions.append(rng.standard_normal(np.shape(x)) * np.minimum(np.abs(x), 1))
                    if type(x) is float:
                        given[at] = x + step * float(directions[-1])
                    else:
                        x[...] += step * directions[-1]
            return given, directions

        gradients = [x for g in self.gradient(*self.arguments())[1] for x in floats_in(g) or [g]]
        slope = sum(np.sum(np.real(g * direction)) for g, direction in zip(gradients, moved(0)[1], strict=True))
        differences = ((self.value(*moved(h)[0]) - self.value(*moved(-h)[0])) / (2 * h) for h in (1e-6, 1e-9))
        return min(abs(difference / slope - 1) for difference in differences)


def objective(name):
    function, arguments = PROGRAMS[name]

    def loss(*args):
        result = function(*args)
        result = np.real(result[0] if isinstance(result, tuple) else result)
        return np.sum(np.where(np.isnan(result), 0, result) ** 2)

    argnums = tuple(at for at, x in enumerate(arguments()) if type(x) is float or floats_in(x))
    return Objective(ff.function(loss, strict=True), ff.value_and_grad(loss, argnums), arguments, argnums)


def race(name, rounds=ROUNDS):
    """The median seconds of a warm call, by engine."""
    program = objective(name)
    engines = {"forward": (program.value, program.arguments), "gradient": (program.gradient, program.arguments)}
    if importlib.util.find_spec("jax"):
        from .jax_rewrites import REWRITES, prepared

        engines |= {"jax": prepared(name, program)} if name in REWRITES else {}
    times = {engine: [] for engine in engines}
    for _ in range(rounds):
        for engine, (function, arguments) in engines.items():
            time.sleep(PAUSE)
            function(*arguments())
            given, start = arguments(), time.perf_counter()
            function(*given)
            times[engine].append(time.perf_counter() - start)
    return {engine: statistics.median(found) for engine, found in times.items()}, program.error()


def main(names):
    print("| program | forward, ms | gradient, ms | cost | JAX, ms | over JAX | error |\n|---|--:|--:|--:|--:|--:|--:|")
    for suite in SUITES.values():
        costs, gains = [], []
        for name in (name for name in suite.split() if name in names or not names):
            seconds, error = race(name)
            costs.append(seconds["gradient"] / seconds["forward"])
            gains += [seconds["jax"] / seconds["gradient"]] if "jax" in seconds else []
            ours = [f"{1e3 * seconds[engine]:.3g}" for engine in ("forward", "gradient")]
            theirs = [f"{1e3 * seconds['jax']:.3g}", f"{gains[-1]:.2f}x"] if "jax" in seconds else ["", ""]
            print("|", " | ".join([name, *ours, f"{costs[-1]:.2f}", *theirs, f"{error:.0e}"]), "|", flush=True)
        if costs:
            cost, gain = (
                statistics.geometric_mean(costs),
                f"**{statistics.geometric_mean(gains):.2f}x**" if gains else "",
            )
            print(f"| **geometric mean of these {len(costs)}** | | | **{cost:.2f}** | | {gain} | |")


if __name__ == "__main__":
    main(sys.argv[1:])

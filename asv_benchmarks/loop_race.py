"""Races `ff.function` against the plain function and `numba.njit`, on programs with loops.

Run `python -m asv_benchmarks.loop_race [NAME ...]`. Both compilers start with an empty cache.
"""

import gc
import inspect
import statistics
import sys
import tempfile
import time
import types
import warnings

import numba
import numpy as np

import fusedflow as ff

from . import loop_programs, textbook

SUITES = {"programs": loop_programs.PROGRAMS, "textbook": textbook.PROGRAMS}
PROGRAMS = loop_programs.PROGRAMS | textbook.PROGRAMS
ROUNDS = 21


def with_njit(function):
    """The same text under `numba.njit`, and so are the helpers that it calls."""
    scope = dict(function.__globals__)
    for name in function.__code__.co_names:
        if inspect.isfunction(scope.get(name)):
            scope[name] = with_njit(scope[name])
    return numba.njit(types.FunctionType(function.__code__, scope))


def timed(function, make_arguments):
    arguments = make_arguments()
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def assert_agree(ours, theirs):
    for a, b in zip(*(x if isinstance(x, tuple) else (x,) for x in (ours, theirs)), strict=True):
        assert type(a) is type(b), f"{type(a)} is not {type(b)}"
        np.testing.assert_allclose(a, b, rtol=1e-7, atol=1e-9)


def race(name, rounds=ROUNDS):
    """The seconds of a warm call and of a first call's compiling, by engine. Numba is left out if it refuses."""
    plain, arguments = PROGRAMS[name]
    engines = {"fusedflow": ff.function(plain), "njit": with_njit(plain)}
    seconds, expected = timed(plain, arguments)
    times, first = {"plain": [seconds]}, {}
    with warnings.catch_warnings(action="ignore"):
        gc.collect()  # Otherwise one compiler may be charged for a pass over the other's garbage.
        first["fusedflow"], result = timed(engines["fusedflow"], arguments)
        assert_agree(result, expected)
        gc.collect()
        try:
            first["njit"] = timed(engines["njit"], arguments)[0]
        except numba.NumbaError:
            del engines["njit"]
        for _ in range(rounds):
            for engine, function in engines.items():
                times.setdefault(engine, []).append(timed(function, arguments)[0])
            if min(times["plain"]) < 3 * min(times.get("njit", times["plain"])):
                times["plain"].append(timed(plain, arguments)[0])
    warm = {engine: statistics.median(found) for engine, found in times.items()}
    return warm, {engine: max(first[engine] - warm[engine], 0) for engine in engines}


def speedup(warm):
    return min(seconds for engine, seconds in warm.items() if engine != "fusedflow") / warm["fusedflow"]


def main(names):
    print("| program | fusedflow, ms | njit, ms | plain, ms | over the faster | our compile, s | njit's, s |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as cache, ff.options(cache_dir=cache):
        for compiler in (ff.function, numba.njit):  # Starting a compiler is no one program's cost.
            compiler(lambda x: x + 1)(np.ones(3))
        for suite in SUITES.values():
            ratios = []
            for name in (name for name in suite if name in names or not names):
                warm, first = race(name)
                ratios.append(speedup(warm))
                times = [f"{1e3 * warm[key]:.3g}" if key in warm else "" for key in ("fusedflow", "njit", "plain")]
                compiles = [f"{first[key]:.2f}" if key in first else "" for key in ("fusedflow", "njit")]
                print("|", " | ".join([name, *times, f"{ratios[-1]:.2f}x", *compiles]), "|", flush=True)
            if ratios:
                mean = statistics.geometric_mean(ratios)
                print(f"| **geometric mean of these {len(ratios)}** | | | | **{mean:.2f}x** | | |")


if __name__ == "__main__":
    main(sys.argv[1:])

"""Races fusedflow against JAX, torch.compile, PyTensor, Numba and NumPy. With `wrt`, it times a value and gradient.

Each engine has a process of its own. They take turns, so that a machine's changing load falls on all alike.
Inputs are converted beforehand, the engines' answers must agree, and a figure is the median of all calls.
"""

import argparse
import functools
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

import numpy as np

from . import workloads
from .chart import bar_chart
from .engines import ENGINES
from .kinds import KINDS
from .more_workloads import MORE_WORKLOADS
from .rounds import FIELDS

GROUPS = {"main": workloads.WORKLOADS, "more": MORE_WORKLOADS, "kinds": KINDS, **FIELDS}
WORKLOADS = {name: workload for group in GROUPS.values() for name, workload in group.items()}
# The other programs use their arrays' sizes as Python ints, which PyTensor's are not.
FOR_PYTENSOR = workloads.WORKLOADS | MORE_WORKLOADS
# Of the main workloads, Numba takes these. It lacks gradients and reductions along an axis, and widens float32.
FOR_NJIT = ("triad", "black_scholes", "haversine", "heat_step")
# JAX 0.10.2 gives a wrong answer for the first, and takes half a minute for each call of the second.
NOT_FOR_JAX = ("clear_sky_composite", "bloch_precession")

ROUNDS, SECONDS_PER_ROUND = 5, 0.3
# Long enough for the last engine's threads to stop spinning.
PAUSE = 0.25


def arrays_in(result):
    return (
        [array for part in result for array in arrays_in(part)]
        if isinstance(result, tuple | list)
        else [np.asarray(result.cpu() if hasattr(result, "cpu") else result)]
    )


@functools.lru_cache(maxsize=1)
def prepared(engine, name):
    workload = WORKLOADS[name]
    return ENGINES[engine](workload)(workload.inputs(np.random.default_rng(0)))


def answers(*entry):
    return arrays_in(prepared(*entry)())


def check_agreement(found):
    """Against NumPy's answers or, for gradients, the first peer's."""
    reference = found.get("numpy") or list(found.values())[1]
    for engine, arrays in found.items():
        for actual, expected in zip(arrays, reference, strict=True):
            eps = np.finfo(expected.dtype).eps if expected.dtype.kind in "fc" else 0
            # A peer may add up a gradient's terms one by one, and so lose a few digits.
            tolerance = (1000 * eps if "numpy" in found else eps**0.6) * np.abs(expected).max()
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, strict=True, err_msg=engine)


def one_round(seconds, *entry):
    run, times = prepared(*entry), []
    run()
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return times


def race(names, engines, rounds=ROUNDS, seconds=SECONDS_PER_ROUND):
    """Yields each workload's name, and each engine's median time."""
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        processes = {engine: stack.enter_context(ProcessPoolExecutor(1, context)) for engine in engines}
        for name in names:
            can_run = {"numpy": not WORKLOADS[name].wrt, "pytensor": name in FOR_PYTENSOR, "njit": name in FOR_NJIT}
            can_run["jax"] = name not in NOT_FOR_JAX
            entrants = {engine: process for engine, process in processes.items() if can_run.get(engine, True)}
            found = {engine: process.submit(answers, engine, name) for engine, process in entrants.items()}
            check_agreement({engine: future.result() for engine, future in found.items()})
            times = {engine: [] for engine in entrants}
            for _ in range(rounds):
                for engine, process in entrants.items():
                    time.sleep(PAUSE)
                    times[engine] += process.submit(one_round, seconds, engine, name).result()
            yield name, {engine: statistics.median(found) for engine, found in times.items()}


def share_of_peak(name, seconds):
    """The least time that the machine's bandwidth and arithmetic allow the plan's steps, over `seconds`."""
    run = prepared("fusedflow", name)
    steps = run.func.profile(*run.args).steps
    return sum(step.seconds * max(step.bandwidth, step.arithmetic or 0) for step in steps) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    choices = [*GROUPS, *WORKLOADS]
    parser.add_argument("--only", nargs="+", choices=choices, default=choices, metavar="GROUP_OR_WORKLOAD")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the ratios in")
    arguments = parser.parse_args()
    packages = ("numba" if engine == "njit" else engine for engine in ENGINES)
    print(", ".join(f"{package} {version(package)}" for package in packages), end="\n\n")
    print(f"| workload | {' | '.join(f'{engine}, ms' for engine in ENGINES)} | over best peer | of peak |")
    print("|---" + "|--:" * (len(ENGINES) + 2) + "|")
    ratios = {}
    for title, group in GROUPS.items():
        names = [name for name in group if {title, name} & set(arguments.only)]
        for name, times in race(names, ENGINES, arguments.rounds):
            ours, *peers = times.values()
            ratios[name] = min(peers) / ours
            cells = [f"{times[engine] * 1e3:.3g}" if engine in times else "" for engine in ENGINES]
            time.sleep(PAUSE)
            cells += [f"{ratios[name]:.2f}x", f"{share_of_peak(name, ours):.0%}"]
            print(f"| {name}{' ∇' * bool(group[name].wrt)} | {' | '.join(cells)} |", flush=True)
        if names:
            mean = statistics.geometric_mean(map(ratios.get, names))
            print(f"| **geometric mean of {title}** |{' |' * len(ENGINES)} **{mean:.2f}x** | |")
    if arguments.chart:
        arguments.chart.write_text(bar_chart(ratios))


if __name__ == "__main__":
    main()

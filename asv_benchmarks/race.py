"""Races fusedflow against JAX, torch.compile and NumPy on the workloads that need no gradient.

Each engine has a process of its own. They take turns, so that a machine's changing load falls on all alike.
Inputs are converted beforehand, every answer is checked against NumPy's, and a figure is the median of all calls.
"""

import argparse
import functools
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version

import numpy as np

from .workloads import WORKLOADS

ROUNDS, SECONDS_PER_ROUND = 5, 0.3
# Long enough for the last engine's threads to stop spinning.
PAUSE = 0.25


def with_fusedflow(program, inputs):
    import fusedflow as ff

    return functools.partial(ff.function(functools.partial(program, np)), *inputs)


def with_numpy(program, inputs):
    return functools.partial(program, np, *inputs)


def with_jax(program, inputs):
    import jax

    jax.config.update("jax_enable_x64", True)
    compiled, arrays = jax.jit(functools.partial(program, jax.numpy)), jax.device_put(inputs)
    return lambda: jax.block_until_ready(compiled(*arrays))


def with_torch(program, inputs):
    import torch

    class Namespace:
        max = staticmethod(torch.amax)  # torch.max would return the indices too.

        def __getattr__(self, name):
            return getattr(torch, name)

    torch.compiler.reset()
    namespace = Namespace()
    compiled = torch.compile(lambda *tensors: program(namespace, *tensors), fullgraph=True, dynamic=False)
    return functools.partial(compiled, *map(torch.from_numpy, inputs))


ENGINES = {"fusedflow": with_fusedflow, "jax": with_jax, "torch": with_torch, "numpy": with_numpy}


@functools.lru_cache(maxsize=1)
def prepared(engine, name):
    workload = WORKLOADS[name]
    inputs = workload.inputs(np.random.default_rng(0))
    run = ENGINES[engine](workload.program, inputs)
    results = [result if isinstance(result, tuple) else (result,) for result in (run(), workload.program(np, *inputs))]
    for actual, expected in zip(*results, strict=True):
        tolerance = 1000 * np.finfo(expected.dtype).eps * np.abs(expected).max()
        np.testing.assert_allclose(np.asarray(actual), expected, rtol=0, atol=tolerance, strict=True, err_msg=engine)
    return run


def one_round(engine, name, seconds):
    run, times = prepared(engine, name), []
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
            times = {engine: [] for engine in engines}
            for _ in range(rounds):
                for engine, process in processes.items():
                    times[engine] += process.submit(one_round, engine, name, seconds).result()
                    time.sleep(PAUSE)
            yield name, {engine: statistics.median(found) for engine, found in times.items()}


def main():
    known = [name for name, workload in WORKLOADS.items() if not workload.wrt]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=known, default=known, metavar="WORKLOAD")
    names = parser.parse_args().only
    print(", ".join(f"{engine} {version(engine)}" for engine in ENGINES), end="\n\n")
    print(f"| workload | {' | '.join(f'{engine}, ms' for engine in ENGINES)} | over best peer | over NumPy |")
    print("|---" + "|--:" * (len(ENGINES) + 2) + "|")
    ratios = []
    for name, times in race(names, ENGINES):
        ours, *peers = times.values()
        ratios.append((min(peers) / ours, times["numpy"] / ours))
        cells = [*(f"{seconds * 1e3:.2f}" for seconds in times.values()), *(f"{ratio:.2f}x" for ratio in ratios[-1])]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    means = (f"{statistics.geometric_mean(column):.2f}x" for column in zip(*ratios, strict=True))
    print(f"| geometric mean |{' |' * len(ENGINES)} {' | '.join(means)} |")


if __name__ == "__main__":
    main()

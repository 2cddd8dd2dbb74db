"""Races fusedflow against JAX, torch.compile and NumPy. Workloads with `wrt` are timed as value and gradient.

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

import numpy as np

from .workloads import WORKLOADS

ROUNDS, SECONDS_PER_ROUND = 5, 0.3
# Long enough for the last engine's threads to stop spinning.
PAUSE = 0.25


def with_fusedflow(workload, inputs):
    import fusedflow as ff

    program = functools.partial(workload.program, np)
    return functools.partial(
        ff.value_and_grad(program, workload.wrt) if workload.wrt else ff.function(program), *inputs
    )


def with_numpy(workload, inputs):
    return functools.partial(workload.program, np, *inputs)


def with_jax(workload, inputs):
    import jax

    jax.config.update("jax_enable_x64", True)
    program, arrays = functools.partial(workload.program, jax.numpy), jax.device_put(inputs)
    compiled = jax.jit(jax.value_and_grad(program, workload.wrt) if workload.wrt else program)
    return lambda: jax.block_until_ready(compiled(*arrays))


def with_torch(workload, inputs):
    import torch

    class Namespace:
        max = staticmethod(torch.amax)  # torch.max would return the indices too.

        def __getattr__(self, name):
            return getattr(torch, name)

    def program(*tensors):
        return workload.program(namespace, *tensors)

    def value_and_grad(*tensors):
        # Compiled as one graph, this is faster than a compiled forward pass under autograd.
        return torch.func.grad_and_value(program, workload.wrt)(*tensors)[::-1]

    torch.compiler.reset()
    namespace = Namespace()
    compiled = torch.compile(value_and_grad if workload.wrt else program, fullgraph=True, dynamic=False)
    return functools.partial(compiled, *map(torch.from_numpy, inputs))


ENGINES = {"fusedflow": with_fusedflow, "jax": with_jax, "torch": with_torch, "numpy": with_numpy}


def arrays_in(result):
    return (
        [array for part in result for array in arrays_in(part)] if isinstance(result, tuple) else [np.asarray(result)]
    )


@functools.lru_cache(maxsize=1)
def prepared(engine, name):
    workload = WORKLOADS[name]
    return ENGINES[engine](workload, workload.inputs(np.random.default_rng(0)))


def answers(engine, name):
    return arrays_in(prepared(engine, name)())


def check_agreement(found):
    """Against NumPy's answers or, for gradients, the last engine's."""
    *_, reference = found.values()
    for engine, arrays in found.items():
        for actual, expected in zip(arrays, reference, strict=True):
            # A peer may add up a gradient's terms one by one, and so lose a few digits.
            ulps = 1000 if "numpy" in found else np.finfo(expected.dtype).eps ** -0.4
            tolerance = ulps * np.finfo(expected.dtype).eps * np.abs(expected).max()
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, strict=True, err_msg=engine)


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
            entrants = {e: process for e, process in processes.items() if e != "numpy" or not WORKLOADS[name].wrt}
            check_agreement({e: process.submit(answers, e, name).result() for e, process in entrants.items()})
            times = {engine: [] for engine in entrants}
            for _ in range(rounds):
                for engine, process in entrants.items():
                    time.sleep(PAUSE)
                    times[engine] += process.submit(one_round, engine, name, seconds).result()
            yield name, {engine: statistics.median(found) for engine, found in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), metavar="WORKLOAD")
    names = parser.parse_args().only
    print(", ".join(f"{engine} {version(engine)}" for engine in ENGINES), end="\n\n")
    print(f"| workload | {' | '.join(f'{engine}, ms' for engine in ENGINES)} | over best peer |")
    print("|---" + "|--:" * (len(ENGINES) + 1) + "|")
    ratios = {"values": [], "gradients": []}
    for name, times in race(names, ENGINES):
        ours, *peers = times.values()
        ratios["gradients" if WORKLOADS[name].wrt else "values"].append(min(peers) / ours)
        cells = [f"{times[engine] * 1e3:.3g}" if engine in times else "" for engine in ENGINES]
        print(f"| {name} | {' | '.join(cells)} | {min(peers) / ours:.2f}x |", flush=True)
    for group, found in (ratios | {"all": [*ratios["values"], *ratios["gradients"]]}).items():
        if found:
            print(f"| geometric mean, {group} |{' |' * len(ENGINES)} {statistics.geometric_mean(found):.2f}x |")


if __name__ == "__main__":
    main()

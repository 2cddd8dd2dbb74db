"""What fusedflow and JAX take before a program runs at full speed. Each workload gets new processes."""

import compileall
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from importlib.resources import files

import numpy as np

from .engines import ENGINES
from .transformer import LARGE
from .workloads import WORKLOADS, Workload

COSTS = {
    "compiler": "Starting the compiler with an empty cache, once in a process",
    "compile": "Compiling a workload with an empty cache",
    "second": "The second shape",
    "shape": "Each later shape",
    "start": "From process start to first result, with a warm cache",
}


def first_call_extra(run, keep=lambda _: None):
    """If the first call must pay for fresh memory, `keep` the results so that the others do too."""
    first, *later = timeit.repeat(lambda: keep(run()), "gc.enable()", repeat=3, number=1, globals={"gc": gc})
    return first - min(later)


def shortened(inputs, by):
    longest = max(max(array.shape) for array in inputs)
    return [np.array(array[tuple(slice(n - by * (n == longest)) for n in array.shape)]) for array in inputs]


def start_compiler(engine, kept):
    return first_call_extra(ENGINES[engine](Workload(lambda _, x: x + 1, None))([np.ones(10**6)]), kept.append)


def compile_large(engine, name):
    start_compiler(engine, [])
    return first_call_extra(ENGINES[engine](LARGE[name])(LARGE[name].inputs(np.random.default_rng(0))))


def with_empty_cache(engine, name):
    compiler = start_compiler(engine, kept := [])
    bind, inputs = ENGINES[engine](WORKLOADS[name]), WORKLOADS[name].inputs(np.random.default_rng(0))
    first = first_call_extra(bind(inputs), kept.append)
    kept.clear()  # Page faults vary by more than a new shape costs.
    second = first_call_extra(bind(shortened(inputs, 1)))
    # A long run varies by more than a later shape costs.
    small = shortened(inputs, max(max(array.shape) for array in inputs) * 3 // 4)
    later = statistics.median(first_call_extra(bind(shortened(small, by))) for by in range(9))
    return {"compiler": compiler, "compile": first, "second": second, "shape": later}


def with_warm_cache(engine, name):
    """When the first result came, had the inputs taken no time to make."""
    start = time.time()
    inputs = WORKLOADS[name].inputs(np.random.default_rng(0))
    making = time.time() - start
    ENGINES[engine](WORKLOADS[name])(inputs)()
    return time.time() - making


def in_new_process(function, engine, name, **variables):
    code = f"from {__spec__.name} import *; print(json.dumps({function.__name__}({engine!r}, {name!r})))"
    return json.loads(subprocess.check_output([sys.executable, "-c", code], text=True, env=os.environ | variables))


def measure(engine, name):
    with tempfile.TemporaryDirectory() as folder:
        costs = in_new_process(with_empty_cache, engine, name, FUSEDFLOW_CACHE_DIR=folder)
        caches = {"FUSEDFLOW_CACHE_DIR": folder, "JAX_COMPILATION_CACHE_DIR": folder}
        for _ in range(2):  # The first fills JAX's cache.
            start = time.time()
            end = in_new_process(
                with_warm_cache, engine, name, **caches, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0"
            )
        return costs | {"start": end - start}


def cold_start(engine, name):
    with tempfile.TemporaryDirectory() as folder:
        return in_new_process(compile_large, engine, name, FUSEDFLOW_CACHE_DIR=folder)


def main():
    # pip has done this for JAX, as it would for a wheel of ours, but not for a checkout.
    compileall.compile_dir(files("fusedflow"), quiet=1)
    found = [[measure(engine, name) for engine in ("fusedflow", "jax")] for name in WORKLOADS]
    print("| Geometric mean | fusedflow, ms | JAX, ms | Ratio |\n|---|--:|--:|--:|")
    for cost, label in COSTS.items():
        ours, theirs = (statistics.geometric_mean(costs[cost] for costs in side) for side in zip(*found, strict=True))
        print(f"| {label} | {ours * 1e3:.4g} | {theirs * 1e3:.4g} | {ours / theirs:.3g} |")
    for name in LARGE:
        ours, theirs = (
            statistics.median(cold_start(engine, name) for _ in range(3)) for engine in ("fusedflow", "jax")
        )
        print(f"| Compiling `{name}` | {ours * 1e3:.4g} | {theirs * 1e3:.4g} | {ours / theirs:.3g} |")


if __name__ == "__main__":
    main()

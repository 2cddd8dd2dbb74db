"""The race on GPU:0, against JAX and torch.compile. All three read the same arrays on the card.

Run `python -m asv_benchmarks.gpu_race [GROUP_OR_WORKLOAD ...]`. The CPU race's other programs keep their sizes.
The engines take turns to queue some calls and wait for them, and a figure is the median of those turns.
"""

import argparse
import functools
import os
import statistics
import time

import numpy as np

import fusedflow as ff
from fusedflow._compiler.backends.cuda.drivers import driver_of

from . import engines, race, workloads
from .gpu_kinds import KINDS

#: How many times each input is repeated along its first axis, to give the card hundreds of megabytes or milliseconds.
REPEATS = {
    "triad": (32, 32, 32),
    "gelu": (64,),
    "black_scholes": (64, 64, 64),
    "haversine": (64, 64, 64, 64),
    "adam": (32, 32, 32, 32),
    "softmax": (64,),
    "layer_norm": (64, 1, 1),
    "standardize": (32,),
    "heat_step": (32,),
    "gravity": (12, 12),
    "mixture_loglik": (1, 1, 64),
    "logistic_loss": (1, 32, 32),
    "mlp_loss": (1, 1, 1, 1, 512, 512),
    "small_logp": (1, 1, 1),
}
GROUPS = {"main": {name: (workloads.WORKLOADS[name], counts) for name, counts in REPEATS.items()}, "layouts": KINDS}
GROUPS["small"] = {name: (each, None) for name, each in race.WORKLOADS.items() if name not in REPEATS}
TURNS, CALLS = 5, 40


def with_fusedflow(workload, arrays):
    tensors = [ff.constant(array).to_device("GPU:0") for array in arrays]
    return engines.with_fusedflow(workload)(tensors), lambda _: driver_of(0).finish()


def with_jax(workload, arrays):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The engines share the card.
    import jax

    jax.config.update("jax_default_matmul_precision", "highest")  # As the others have it.
    compiled = engines.compiled_by_jax(workload)
    return functools.partial(compiled, *map(jax.dlpack.from_dlpack, arrays)), jax.block_until_ready


def with_torch(workload, arrays):
    import torch

    compiled = engines.compiled_by_torch(workload)
    return functools.partial(compiled, *map(torch.from_dlpack, arrays)), lambda _: torch.cuda.synchronize()


ENGINES = {"fusedflow": with_fusedflow, "jax": with_jax, "torch": with_torch}


def on_card(workload, repeats):
    driver, inputs = driver_of(0), workload.inputs(np.random.default_rng(0))
    pairs = zip(map(driver.upload, inputs), repeats or [1] * len(inputs), strict=True)
    arrays = [driver.xp.concatenate([array] * count) if count > 1 else array for array, count in pairs]
    driver.finish()
    return arrays


def arrays_in(result):
    if isinstance(result, tuple | list):
        return [array for part in result for array in arrays_in(part)]
    return [driver_of(0).xp.from_dlpack(result)]


def check_agreement(ours, theirs):
    for actual, expected in zip(ours, theirs, strict=True):
        eps = np.finfo(expected.dtype).eps if expected.dtype.kind in "fc" else 0
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert abs(actual - expected).max() <= eps**0.6 * abs(expected).max() if eps else (actual == expected).all()


def seconds_per_call(run, wait):
    start = time.perf_counter()
    for _ in range(CALLS):
        result = run()
    wait(result)
    return (time.perf_counter() - start) / CALLS


def race_once(workload, repeats, names):
    """Returns each engine's seconds, and the bytes of the arguments and the results."""
    arrays = on_card(workload, repeats)
    calls = {name: ENGINES[name](workload, arrays) for name in names}
    ours, *peers = (arrays_in(run()) for run, _ in calls.values())
    for theirs in peers:
        check_agreement(ours, theirs)
    turns = [[seconds_per_call(*call) for call in calls.values()] for _ in range(TURNS)]
    return list(map(statistics.median, zip(*turns, strict=True))), sum(x.nbytes for x in (*arrays, *ours))


def copy_bandwidth(size=1 << 30):
    """Bytes read and written in a second."""
    driver = driver_of(0)
    copy = functools.partial(driver.xp.copyto, *driver.xp.ones((2, size), np.uint8))
    return 2 * size / statistics.median(seconds_per_call(copy, lambda _: driver.finish()) for _ in range(TURNS))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", default=["main", "layouts"], metavar="GROUP_OR_WORKLOAD")
    parser.add_argument("--peers", nargs="+", choices=list(ENGINES)[1:], default=list(ENGINES)[1:])
    arguments, bandwidth = parser.parse_args(), copy_bandwidth()
    names = ["fusedflow", *arguments.peers]
    print(f"The card copies at {bandwidth / 1e9:.0f} GB/s.\n")
    print(f"| workload | {' | '.join(f'{name}, µs' for name in names)} | over best peer | of a copy |")
    print("|---" + "|--:" * (len(names) + 2) + "|")
    for title, group in GROUPS.items():
        ratios = []
        for name in (name for name in group if {title, name} & set(arguments.only)):
            (ours, *peers), moved = race_once(*group[name], names)
            ratios.append(min(peers) / ours)
            cells = [*(f"{1e6 * seconds:.0f}" for seconds in (ours, *peers)), f"{ratios[-1]:.2f}x"]
            print(f"| {name} | {' | '.join(cells)} | {moved / ours / bandwidth:.0%} |", flush=True)
        if ratios:
            mean = statistics.geometric_mean(ratios)
            print(f"| **geometric mean of {title}** |{' |' * len(names)} **{mean:.2f}x** | |")


if __name__ == "__main__":
    main()

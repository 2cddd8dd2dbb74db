"""The race on GPU:0, against JAX and torch.compile. Inputs are on the card already, and each call is waited for."""

import functools
import os
import statistics
import timeit
from dataclasses import replace

import numpy as np

from . import engines, workloads
from .race import race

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
MEMORY_BOUND = ("triad", "gelu", "adam", "softmax", "layer_norm", "standardize", "heat_step")


def scaled(workload, repeats):
    def inputs(rng):
        return tuple(np.concatenate([x] * count) for x, count in zip(workload.inputs(rng), repeats, strict=True))

    return replace(workload, inputs=inputs)


def waiting(run, finish):
    def call():
        result = run()
        finish()
        return result

    return call


def with_fusedflow(workload):
    import fusedflow as ff
    from fusedflow._compiler.backends.cuda.drivers import driver_of

    def bound(inputs):
        run = engines.with_fusedflow(workload)([ff.constant(array).to_device("GPU:0") for array in inputs])
        return waiting(run, driver_of(0).finish)

    return bound


def with_jax(workload):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The engines share the card.
    import jax

    assert jax.default_backend() == "gpu"
    jax.config.update("jax_default_matmul_precision", "highest")  # As the others have it.
    return engines.with_jax(workload)


def with_torch(workload):
    import torch

    return lambda inputs: waiting(engines.with_torch(workload, "cuda")(inputs), torch.cuda.synchronize)


WORKLOADS = {name: scaled(workload, REPEATS[name]) for name, workload in workloads.WORKLOADS.items()}
ENGINES = {"fusedflow": with_fusedflow, "jax": with_jax, "torch": with_torch}


def copy_bandwidth(size=1 << 30):
    """Bytes read and written in a second."""
    from fusedflow._compiler.backends.cuda.drivers import driver_of

    driver = driver_of(0)
    copy = waiting(functools.partial(driver.xp.copyto, *driver.xp.ones((2, size), np.uint8)), driver.finish)
    return 2 * size / statistics.median(timeit.repeat(copy, number=1, repeat=21))


def bytes_moved(name):
    import fusedflow as ff

    workload = WORKLOADS[name]
    compiled = ff.function(functools.partial(workload.program, np), device="GPU:0")
    kernels = compiled.explain(*workload.inputs(np.random.default_rng(0))).kernels
    return sum(kernel.bytes_read + kernel.bytes_written for kernel in kernels)


def main():
    bandwidth, ratios = copy_bandwidth(), []
    print(f"The card copies at {bandwidth / 1e9:.0f} GB/s.\n")
    print("| workload | fusedflow, ms | jax, ms | torch, ms | over best peer | share of copy bandwidth |")
    print("|---" + "|--:" * 5 + "|")
    for name, times in race(WORKLOADS, ENGINES, course=__spec__.name):
        ours, *peers = times.values()
        ratios.append(min(peers) / ours)
        share = f"{bytes_moved(name) / ours / bandwidth:.0%}" if name in MEMORY_BOUND else ""
        cells = [name, *(f"{time * 1e3:.3g}" for time in times.values()), f"{ratios[-1]:.2f}x", share]
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"| **geometric mean** | | | | **{statistics.geometric_mean(ratios):.2f}x** | |")


if __name__ == "__main__":
    main()

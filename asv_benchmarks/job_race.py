"""Races two whole examples against JAX: in a new process with an empty cache, with a full one, and run again."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

JOBS = ("hamiltonian_monte_carlo", "transformer")
IMPORTS = {"fusedflow": "from examples.{0} import main", "jax": "from asv_benchmarks.jax_jobs import {0} as main"}
TIMER = "import time; main(); first = time.time(); main(); print(first, time.time() - first)"
ROUNDS = 3


def times(engine, job):
    """The seconds from the start of a process to the end of its job, cold and warm, and those of a repeat."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {"FUSEDFLOW_CACHE_DIR": folder, "JAX_COMPILATION_CACHE_DIR": folder}
        variables, found = os.environ | caches | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}, []
        for _ in range(2):
            start, command = time.time(), [sys.executable, "-c", f"{IMPORTS[engine].format(job)}; {TIMER}"]
            end, again = map(float, subprocess.check_output(command, text=True, env=variables).split()[-2:])
            found.append(end - start)
    return *found, again


def main():
    print("| job | | fusedflow, s | JAX, s | over JAX |\n|---|---|--:|--:|--:|")
    for job in JOBS:
        rounds = [[times(engine, job) for engine in IMPORTS] for _ in range(ROUNDS)]
        for place, case in enumerate(("empty cache", "full cache", "again")):
            ours, theirs = (statistics.median(each[engine][place] for each in rounds) for engine in range(2))
            print(f"| {job} | {case} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f}x |", flush=True)


if __name__ == "__main__":
    main()

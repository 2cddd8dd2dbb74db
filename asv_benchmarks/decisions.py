"""Checks the compiler's cost models against the clock, on this machine.

Each decision is overruled in turn, for each workload whose plan that changes. The two plans then take turns to run.
*Regret* is the time of the compiler's own choice over that of the faster of the two.
"""

import argparse
import contextlib
import math
import statistics
import time
from unittest import mock

import numpy as np

from fusedflow._compiler import pipeline, reuse
from fusedflow._compiler.backends.cpu import columns, host, nontemporal, prefetching, schedule
from fusedflow._compiler.backends.cpu.host import Caches
from fusedflow._compiler.fusion import kernels, rows
from fusedflow._compiler.fusion.machine import Machine
from fusedflow._compiler.runtime import plan
from fusedflow._frontend.ops import linalg
from fusedflow._jit import families

from .engines import with_fusedflow
from .race import GROUPS, WORKLOADS

FIRST, SECOND, LAST = host.caches()
COST_OF_STORING = Machine.cost_of_storing
#: For each way of overruling a decision, what to replace.
OVERRULED = {
    "rows as columns, always": [(columns, "_LEAST_GAIN", 0)],
    "rows as columns, never": [(columns, "_LEAST_GAIN", math.inf)],
    "no transposed reads": [(schedule, "with_transposed_reads", lambda kernel: kernel)],
    "short axes never unrolled": [(kernels, "_LARGEST_UNROLLED", 0)],
    "no overlapping tiles": [(rows, "_LEAST_TILES", math.inf)],
    "no recomputing": [(pipeline, "worth_recomputing", lambda *_: set())],
    "storing costs four times as much": [(Machine, "cost_of_storing", lambda *given: 4 * COST_OF_STORING(*given))],
    "storing costs a quarter as much": [(Machine, "cost_of_storing", lambda *given: COST_OF_STORING(*given) / 4)],
    "streaming stores, always": [(nontemporal, "_exceeds_cache", lambda _: True)],
    "streaming stores, never": [(nontemporal, "_exceeds_cache", lambda _: False)],
    "no prefetching": [(prefetching.Prefetches, "statements", lambda *_: [])],
    "tiles for caches four times as large": [(host, "caches", lambda: Caches(4 * FIRST, 4 * SECOND, LAST))],
    "tiles for caches a quarter as large": [(host, "caches", lambda: Caches(FIRST // 4, SECOND // 4, LAST))],
    "products in BLAS": [(linalg, "is_faster_fused", lambda *_: False)],
    "products fused": [(linalg, "is_faster_fused", lambda *_: True)],
}
SECONDS, TURNS = 0.01, 5
# Long enough for BLAS's threads to stop spinning.
PAUSE = 0.15


def compiled(workload, inputs, replacements=()):
    """Gives a call that has been made once, and what tells its plan from any other."""
    marks = []

    def recording(*arguments):
        made = schedule.schedule_kernel(*arguments)
        marks.append((made.listing.text, *(each.listing.text for each in made.outlined), *made.args.values()))
        return made

    with contextlib.ExitStack() as stack:
        spies = (plan, "schedule_kernel", recording), (reuse, "_plans", {}), (families, "_MOST_NODES_TO_GUESS", 0)
        for owner, name, value in (*replacements, *spies):
            stack.enter_context(mock.patch.object(owner, name, value))
        (run := with_fusedflow(workload)(inputs))()
    return run, repr(marks)


def ratio(chosen, other, pause):
    times = {chosen: [], other: []}
    for _ in range(TURNS):
        for run, found in times.items():
            time.sleep(pause)
            run()
            end = (now := time.perf_counter()) + SECONDS
            while now < end:
                run()
                found.append(-now + (now := time.perf_counter()))
    return statistics.median(times[chosen]) / statistics.median(times[other])


def ratios(name, decisions=tuple(OVERRULED)):
    """For each decision that bears on a workload, the time of the compiler's choice over that of the other."""
    workload, found = WORKLOADS[name], {}
    chosen, mark = compiled(workload, inputs := workload.inputs(np.random.default_rng(0)))
    for decision in decisions:
        other, other_mark = compiled(workload, inputs, OVERRULED[decision])
        if other_mark != mark:
            found[decision] = ratio(chosen, other, PAUSE * ("products" in decision))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    choices = [*GROUPS, *WORKLOADS]
    parser.add_argument("--only", nargs="+", choices=choices, default=choices, metavar="GROUP_OR_WORKLOAD")
    only = set(parser.parse_args().only)
    found = {name: ratios(name) for title, group in GROUPS.items() for name in group if {title, name} & only}
    print("| Overruled to | Workloads | Its time over ours | Mean regret | Greatest regrets |\n|---|--:|--:|--:|---|")
    for decision in OVERRULED:
        if each := {name: own[decision] for name, own in found.items() if decision in own}:
            regret = statistics.geometric_mean(max(ratio, 1) for ratio in each.values())
            worst = ", ".join(f"`{name}` {each[name]:.2f}" for name in sorted(each, key=each.get)[:-3:-1])
            relative = 1 / statistics.geometric_mean(each.values())
            print(f"| {decision} | {len(each)} | {relative:.2f} | {regret:.2f} | {worst} |")


if __name__ == "__main__":
    main()

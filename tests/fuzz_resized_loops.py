"""The programs of `fuzz_loops` and `fuzz_gradients`, with arrays whose length changes from call to call.

Run `python tests/fuzz_resized_loops.py SEED COUNT`.
"""

import contextlib
import warnings
from collections import Counter
from unittest import mock

import fuzz_gradients
import fuzz_loops
import numpy as np
from fuzz import main

import fusedflow as ff
from fusedflow._base.counters import COUNTS
from fusedflow._frontend.capture import rolling
from fusedflow._jit.executable import Executable

# Most take the same number of vectors, and so may share a capture.
LENGTHS = [12, 17, 18, 20, 22, 23, 24, 33]
#: How many calls with a new length have been captured, and how many have shared a capture.
TALLY = Counter()


def with_own_length(source):
    return source.replace("\n", "\n    N = len(a)\n", 1)


class Writer(fuzz_loops.Writer):
    counts = (7,) * 8

    def __init__(self, seed):
        super().__init__(seed)
        self.lengths = (19, 21, *self.random.sample(LENGTHS, 6))

    def source(self):
        return with_own_length(super().source())


def compiling_resized_graphs():
    """Drops a family's plans, as a profile does, so that its graph must have been resized too."""
    resized = Executable.resized
    return mock.patch.object(Executable, "resized", lambda self, graph, strides, _: resized(self, graph, strides, None))


def tallied(compiled):
    lengths = []

    def call(a, *rest):
        before = COUNTS["traces"]
        with compiling_resized_graphs() if len(lengths) == 3 else contextlib.nullcontext():
            try:
                return compiled(a, *rest)
            finally:
                TALLY["captured" if COUNTS["traces"] > before else "shared"] += len(a) not in lengths
                lengths.append(len(a))

    return call


def check_gradient(seed):
    source, world = with_own_length(fuzz_gradients.program(seed)), {"__name__": "program"}
    exec(fuzz_loops.PRELUDE + source.replace("m * WEIGHTS", "m * b"), world)
    shared = tallied(ff.value_and_grad(world["loss"], (0, 1, 2, 3)))
    for length in Writer(seed).lengths[:6]:
        with mock.patch.object(fuzz_gradients, "N", length):
            calls = [fuzz_gradients.arguments(seed, world) for _ in range(3)]
        for given in calls:
            given[8] = 7
        try:
            world["loss"](*calls[0])
        except Exception:
            continue
        before, actual = TALLY["shared"], shared(*calls[1])
        if TALLY["shared"] > before:
            expected = ff.value_and_grad(world["loss"], (0, 1, 2, 3))(*calls[2])
            for mine, other in zip((actual[0], *actual[1]), (expected[0], *expected[1]), strict=True):
                np.testing.assert_allclose(mine, other, 1e-9, 1e-9, err_msg=f"seed {seed}, {length}\n{source}")


def check_seed(seed):
    # A loop that is unrolled would pin its count.
    with (
        mock.patch.multiple(rolling, SMALL_LOOP=100, _MANY_TRIPS=32),
        ff.options(gradient_memory=(1 << 29, 5000)[seed % 10 == 9]),
        warnings.catch_warnings(action="ignore"),
    ):
        if seed % 5 == 4:
            check_gradient(seed)
        else:
            fuzz_loops.check(seed, lambda function: tallied(ff.function(function)), Writer)
    return True


if __name__ == "__main__":
    main(check_seed)
    print(TALLY)

"""Random time loops over stencils, with boundary conditions, sources and records. The cache is made to look tiny.

Run `python tests/fuzz_time_loops.py SEED COUNT`. The values are small whole numbers, so every result must be exact.
"""

import random
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import numpy as np
from fuzz import main

import fusedflow as ff
from fusedflow._compiler.backends.cpu import host, loop_kernels, loop_schedule
from fusedflow._compiler.loops import time_skewing

SHAPES = [(5000,), (777,), (400, 30), (333, 70), (250, 250), (300, 5), (210, 9, 10), (2, 300, 20)]
STEPS = 40
TALLY = Counter()


class Writer:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.shape = self.rng.choice(SHAPES)

    def stencil(self, margins):
        """Returns a window's index, and a sum of shifted windows of the same shape."""
        rng = self.rng

        def window():
            starts = [rng.randint(0, margin) for margin in margins]
            return ", ".join(f"{at}:{at + n - m}" for at, n, m in zip(starts, self.shape, margins, strict=True))

        terms = [f"{rng.choice([1, -1, 2])} * {rng.choice('abc')}[{window()}]" for _ in range(rng.randint(1, 4))]
        return window(), f"({' + '.join(terms)} + {rng.choice(['1', 't', 's'])}) % 7"

    def rolled(self):
        rng, value = self.rng, self.rng.choice(["a", "b", "c", "(a + b)", "(c * t)"])
        for axis in rng.choices(range(len(self.shape)), k=rng.randint(1, 2)):
            value = f"np.roll({value}, {rng.choice([1, 1, -1, -1, 2, -3])}, {axis})"
        return value

    def total(self, x):
        return self.rng.choice([f"({x} * {x}).sum()", f"{x}[1:].max()", f"({x} == 3).sum()", f"({x} - t).min()"])

    def padded(self, x, y):
        rng = self.rng
        widths = [(rng.randint(0, 2), rng.randint(0, 2)) for _ in self.shape]
        mode = rng.choice(["wrap", "edge", "reflect", "symmetric", "constant"])

        def window():
            starts = (rng.randint(0, sum(width)) for width in widths)
            return ", ".join(f"{at}:{at + size}" for at, size in zip(starts, self.shape, strict=True))

        source = rng.choice([y, y, f"{y} + 1"])
        return f"p = np.pad({source}, {widths}, {mode!r}); {x}[:] = (p[{window()}] + 2 * p[{window()}]) % 7"

    def explicit_sweep(self, x, y):
        rng, (low, high) = self.rng, (self.rng.randint(0, 2) for _ in range(2))
        rest = ", 1" * (len(self.shape) - 1) if rng.random() < 0.3 else ""
        rows = ["i + {}", "i + {}", "(i + {} + 1) % len(a)", "i + {} - 1", "min(i + {} + 1, len(a) - 1)"]
        terms = " + ".join(f"{y}[{rng.choice(rows).format(rng.randint(-low, high))}{rest}]" for _ in range(3))
        bounds = rng.choice([f"{low}, len(a) - {high}", f"{low}, k", f"len(a) - {high + 1}, {low}, -1"])
        guard = rng.choice(["", "", "if (i + t) % 3: "])
        return f"for i in range({bounds}):\n            {guard}{x}[i + {rng.randint(-low, high)}{rest}] = ({terms}) % 7"

    def line(self):
        rng = self.rng
        x, y = rng.choice("abc"), rng.choice("abc")
        target, value = self.stencil([rng.randint(0, 3) * (size > 8) for size in self.shape])
        middle = ", ".join(str(size // 2) for size in self.shape)
        near = [
            *[f"{x}[{target}] = {value}"] * 8,
            *[self.explicit_sweep(x, rng.choice([name for name in "abc" if name != x]))] * 3,
            f"if t % 3: {x}[{target}] = {value}",
            f"new = {y}.copy(); new[{target}] = {value}; {x} = new",
            f"w = np.sqrt({y} * {y}); {x}[1:] = (w[1:] + w[:-1]) % 7",
            f"{x}[0] = {y}[1]; {x}[-1] = {y}[-2]",
            f"{x}[..., 0] = s",
            f"{x}[: {rng.choice([2, 3, 20])}] = ({y}[1] + 1) % 7",
            f"{x}[{middle}] = signal[t]",
            f"{x}[(k + 5 * t) % len(a)] = s",
            f"record[t] = {x}[k - 1]",
            "s = (2 * s + t) % 5",
            "a, b = b, a",
            f"{x}[0] = {y}[-2]; {x}[-1] = {y}[1]",
            *[f"{x}[:] = ({self.rolled()} + 2 * {self.rolled()} + t) % 7"] * 3,
            *[self.padded(x, y)] * 3,
            *[f"totals[t] = {self.total(x)}"] * 2,
            f"if t % 4 == 1: totals[t // 4] += {self.total(x)}",
            f"kept = (3 * kept + {self.total(x)} + {self.total(y)}) % 1000",
            f"if {self.total(x)} % 2: kept += 1.0",
        ]
        far = [
            f"{x}[:] = np.roll({y}, 70, 0)",
            f"{x}[0] = {rng.choice(['kept', 'totals[t - 1]'])} % 7",
            f"if kept > 300: {x}[1:] = {y}[:-1]",
            f"s = (s + int({x}[{middle}])) % 7",
            f"{x}[:] = ({y} + {y}.max()) % 7",
            f"{x}[:] = {y}[::-1]",
            f"record[t % 9] = {x}[(7 * t) % len(a)]",
            f"{x}[1] = record[t - 1]",
            self.explicit_sweep(x, x),
        ]
        return rng.choice(near if rng.random() < 0.9 else far)

    def source(self):
        body = "".join(f"        {self.line()}\n" for _ in range(self.rng.randint(1, 5)))
        if "new" in body:  # Which argument a write then reaches would depend on the step, and capture declines that.
            body = body.replace("a, b = b, a", "pass")
        head = "def program(a, b, c, signal, record, totals, k, steps):\n    s, kept = 1, np.float64(0)\n"
        return f"{head}    for t in range(steps):\n{body}    return s, kept, a, b, c"


def check_seed(seed):
    writer, namespace, numbers = Writer(seed), {"np": np}, np.random.default_rng(seed)
    exec(source := writer.source(), namespace)
    rng, shape = writer.rng, writer.shape
    dtype, order = rng.choice([np.float32, np.float64, np.int64]), rng.choice("CCCF")
    shapes = *[shape] * 3, STEPS, (STEPS, *shape[1:]), STEPS
    arrays = [numbers.integers(0, 7, each).astype(dtype, order) for each in shapes]
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(host, "cache_bytes", lambda: arrays[0].nbytes * 2))
        stack.enter_context(mock.patch.object(time_skewing, "_WAVE_BYTES", rng.choice([1, 700])))
        stack.enter_context(mock.patch.object(loop_kernels, "_CACHE_OVER_MEMORY", 100))
        stack.enter_context(mock.patch.object(loop_schedule, "LEAST_FORKED", 0))
        compiled = ff.function(namespace["program"], strict=True)
        try:
            for steps in (STEPS, rng.randint(17, STEPS), rng.randint(0, 17)):
                ours, theirs = ([x.copy("K") for x in arrays] for _ in range(2))
                k = rng.randint(1, shape[0] - 2) if shape[0] > 2 else 0
                with ff.options(threads=rng.choice([1, 2, 5])):
                    actual, expected = compiled(*ours, k, steps), namespace["program"](*theirs, k, steps)
                for mine, other in zip([*actual, *ours], [*expected, *theirs], strict=True):
                    np.testing.assert_array_equal(mine, other, strict=True)
            if "skewed" in str(compiled.explain(*ours, k, STEPS)):
                TALLY.update(["skewed", *(word for word in ("np.roll", "np.pad", "sum()") if word in source)])
        except Exception as error:
            error.add_note(f"seed {seed}, {arrays[0].dtype}{shape} {order}, k={k}, {steps} steps\n{source}")
            raise
    return True


if __name__ == "__main__":
    main(check_seed)
    print(TALLY)

"""Random programs, dtypes, shapes and layouts, against NumPy.

Values stay whole and small, so that even reordered sums are exact and every comparison can be too.

    python tests/fuzz.py FIRST_SEED COUNT
"""

import math
import random
import sys
import warnings
from unittest import mock

import numpy as np
from helpers import MACHINE_DTYPES, assert_same

import fusedflow as ff
from fusedflow._compiler.backends.cpu import host

SIZES = (0, 1, 1, 2, 3, 3, 4, 5, 8, 9, 12, 17, 24, 33, 40, 64, 100, 130, 300, 700, 2100, 9000)
MOST_ELEMENTS = 400_000
PADDINGS = ("constant", "edge", "wrap", "reflect", "symmetric")
UNARY = [
    "-{}", "abs({})", "np.sign({})", "~{}", "{} ** 2", "{} * 3", "{} + 1.0", "{} > 1", "{} % 5", "{} // 3", "{}.copy()",
    "ff.identity({0}) if isinstance({0}, ff.Tensor) else np.array({0})", "np.clip({}, 1, 4)",
    "np.rint(4 * np.tanh({}.astype(float)))", "np.floor(np.sqrt(abs({}.astype('f4'))))", "np.zeros_like({})",
]  # fmt: skip
BINARY = [
    "{} + {}", "{} + {}", "{} - {}", "{} - {}", "{} * {}", "np.maximum({}, {})",
    "np.minimum({}, {})", "{} < {}", "{} == {}",
    "{} & {}", "{} ^ {}", "{} % (abs({}) + 1)", "np.where({0} > 0, {0}, {1})",
    "{} @ {}", "{} @ {}.T", "{}[..., None] * {}",
]  # fmt: skip


def make_input(rng, shape, dtype, layout):
    """An array of small whole numbers that lies in memory in the given way."""
    order, steps, swapped = layout
    padded = [shape[axis] * abs(steps[axis]) + (steps[axis] != 1) for axis in order]
    base = rng.integers(0 if dtype.kind in "ub" else -4, 2 if dtype.kind == "b" else 5, padded)
    base = np.asarray(base).astype(dtype.newbyteorder() if swapped else dtype).transpose(np.argsort(order))
    return base[(*(slice(None, None, step) for step in steps), ...)][(*map(slice, shape), ...)]


class Writer:
    """Writes a program line by line, keeping the lines that NumPy accepts."""

    def __init__(self, seed, most_elements=MOST_ELEMENTS):
        self.most_elements = most_elements
        self.random = choose = random.Random(seed)
        full = [choose.choice(SIZES) for _ in range(choose.choice((1, 2, 2, 2, 3, 3, 4)))]
        while math.prod(full) > most_elements:
            full[choose.randrange(len(full))] = choose.choice(SIZES[1:12])
        usual = choose.choice((np.dtype("f4"), np.dtype("f8"), choose.choice(MACHINE_DTYPES)))
        self.seed, self.specs = seed, []
        for place in range(choose.randint(1, 3)):
            shape = [n if choose.random() < 0.85 else 1 for n in full[choose.choice((0, 0, 1, 2)) :]] if place else full
            order, steps = list(range(len(shape))), [1] * len(shape)
            if choose.random() < 0.3:
                choose.shuffle(order)
            if choose.random() < 0.3:
                steps = [choose.choice((1, 1, 2, -1, -3)) for _ in shape]
            dtype = usual if choose.random() < 0.7 else choose.choice(MACHINE_DTYPES)
            self.specs.append((shape, dtype, (order, steps, choose.random() < 0.05)))
        self.parameters = [f"v{place}" for place in range(len(self.specs))]
        self.values = dict(zip(self.parameters, self.inputs(), strict=True))
        self.lines = []
        self.writes = choose.random() < 0.25
        for _ in range(choose.choice((4, 8, 16, 30))):
            self.attempt()
        self.results = [*list(self.values)[-1:], *(self.pick() for _ in range(choose.randint(0, 3)))]

    def inputs(self):
        rng = np.random.default_rng(self.seed)
        return [make_input(rng, *spec) for spec in self.specs]

    def source(self):
        body = [*self.lines, f"return {', '.join(self.results)},"]
        return "\n    ".join([f"def program({', '.join(self.parameters)}):", *body])

    def pick(self):
        names = list(self.values)
        return self.random.choice(names[-3:] if self.random.random() < 0.6 else names)

    def index(self, shape):
        choose, parts = self.random, []
        for size in shape:
            start, stop = choose.randint(-size - 1, size), choose.randint(0, size + 1)
            options = [":", ":", ":", "1:", ":-1", "::-1", "::2", f"{start}:{stop}", f"{start}::-2", "None, :"]
            parts.append(choose.choice(options + [str(choose.randrange(-size, size))] * 2 if size else options))
        return ", ".join(parts) or "..."

    def factors(self, shape):
        sizes = list(shape)
        for _ in range(self.random.randint(1, 2)):
            place = self.random.randrange(len(sizes) + 1)
            joined = math.prod(sizes[place : place + 2])
            divisor = self.random.choice([d for d in range(1, 40) if joined % d == 0])
            sizes[place : place + 2] = self.random.choice(
                ([joined], [divisor, joined // divisor], [joined // divisor, divisor])
            )
        return tuple(sizes)

    def expression(self):
        choose, a, b = self.random, self.pick(), self.pick()
        shape = np.shape(self.values[a])
        axis = choose.randrange(len(shape)) if shape else None
        axes = tuple(axis for axis in range(len(shape)) if choose.random() < 0.5)
        fold = choose.choice(("sum", "sum", "sum", "max", "min", "any", "all", "argmax", "argmin"))
        over = choose.choice((axis, axis, -1, None, axis if "arg" in fold else axes))
        return choose.choice([
            *[choose.choice(UNARY).format(a)] * 3,
            *[choose.choice(BINARY).format(a, b)] * 6,
            *[f"{a}.{fold}(axis={over}, keepdims={choose.random() < 0.5})"] * 3,
            *[f"{a} - {a}.{fold}(axis={over}, keepdims=True)"] * 2,
            *[f"{a}[{self.index(shape)}]"] * 2,
            f"np.sign({a}).prod(axis={axes})",
            f"{a}.astype('{choose.choice(MACHINE_DTYPES)}')",
            f"{a}.transpose({choose.sample(range(len(shape)), len(shape))})",
            f"{a}.reshape({self.factors(shape)})",
            f"{a}.reshape({self.factors(shape)})",
            f"{a}[1:] - {a}[:-1]",
            f"{a} - np.roll({a}, {choose.choice((1, -1, 3, -8, 20))}, {choose.choice((axis, axes or None))})",
            f"np.pad({a}, {choose.choice((1, (0, 2), (3, 1)))}, '{choose.choice(PADDINGS)}')",
            f"(({a}[..., None, :] - {b}[..., :{choose.choice(SIZES)}, :]) ** 2).{fold}(-1)",
            f"np.matrix_transpose({a}) @ {b}",
            f"np.broadcast_to({a}, {(choose.choice(SIZES), *shape)})",
            f"np.concatenate([{a}, {b}, {a}[{self.index(shape)}]][:{choose.randint(2, 3)}], axis={axis})",
            f"np.stack([{a}, {b}, {a} * 2], axis={choose.randint(0, len(shape))})",
        ])  # fmt: skip

    def attempt(self):
        choose, name = self.random, f"v{len(self.values)}"
        if self.writes and choose.random() < 0.25:
            a = self.pick()
            target = f"{a}[{self.index(np.shape(self.values[a]))}]"
            new = choose.choice(("1", self.pick(), f"{target}[::-1]", f"-{target}"))
            self.run(  # Not np.negative: in NumPy 2.4 it misreads a strided array that it writes to.
                choose.choice((f"{target} = np.copy({new})", f"{target} += {new}", f"np.subtract(0, {a}, out={a})")),
                self.values,
            )
            return
        line, trial = f"{name} = {self.expression()}", dict(self.values)
        if self.run(line, trial):
            value = trial[name]
            if np.size(value) > self.most_elements or value.dtype == np.float16:
                self.lines.pop()
                return
            self.values[name] = value
            if np.size(value) and np.abs(value.astype(float)).max() > 6:
                self.run(f"{name} = {name} % 7", self.values)

    def run(self, line, values):
        if any(
            np.size(values[a]) * np.size(values[b]) > 50 * MOST_ELEMENTS
            for a in values
            for b in values
            if f"{a}[..., None] * {b}" in line or f"{a}[..., None, :] - {b}" in line
        ):
            return False
        try:
            with warnings.catch_warnings(action="error"):
                exec(line, {"np": np, "ff": ff}, values)
        except (ValueError, TypeError, IndexError, OverflowError, MemoryError, Warning):
            return False
        self.lines.append(line)
        return True


def check_seed(seed, device=None, most_elements=MOST_ELEMENTS):
    """Returns whether the program ran. The one refusal that it may meet is of a write through a reshape."""
    writer = Writer(seed, most_elements)
    namespace = {"np": np, "ff": ff}
    exec(writer.source(), namespace)
    theirs, ours = writer.inputs(), writer.inputs()
    try:
        expected = namespace["program"](*theirs)
        # With no cache to speak of, even small results are streamed.
        with ff.options(threads=1 + seed % 3), mock.patch.object(host, "cache_bytes", lambda: seed % 2 * 2**25):
            assert_same(
                ff.function(namespace["program"], device=device, strict=True)(*ours), expected, zero_signs=False
            )
        for mine, other in zip(ours, theirs, strict=True):
            np.testing.assert_array_equal(mine, other)
    except Exception as error:
        if writer.writes and isinstance(error, ff.errors.TraceError) and "may or may not" in str(error):
            return False
        error.add_note(f"seed {seed}, inputs {writer.specs}\n{writer.source()}")
        raise
    return True


def main(check):
    first, count = map(int, sys.argv[1:])
    print(sum(map(check, range(first, first + count))), "of", count, "programs ran and agreed with NumPy")


if __name__ == "__main__":
    main(check_seed)

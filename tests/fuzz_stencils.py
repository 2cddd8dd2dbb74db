"""Random chains of stencils, rolls, running totals and interior writes, on arrays large enough to have many tiles.

Run `python tests/fuzz_stencils.py SEED COUNT`. The values are small whole numbers, so every result must be exact.
"""

import random
from contextlib import ExitStack
from unittest import mock

import numpy as np
from fuzz import main

import fusedflow as ff
from fusedflow._compiler.backends.cpu import columns, host, tiling
from fusedflow._compiler.fusion import loop_kernels, lowering
from fusedflow._compiler.runtime import plan

SHAPES = [(3000,), (140, 100), (200, 19), (33, 600), (260, 3), (100, 70, 3), (70, 72, 20), (4, 130, 70)]
SHORT_ROWS = [(300, 5), (290, 20), (261, 3, 4), (333, 9), (257, 64), (515, 2), (270, 13), (131, 131), (3, 99, 99)]


class Writer:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        shape, dtype = rng.choice(SHAPES if seed % 3 else SHORT_ROWS), rng.choice([np.float32, np.float64, np.int64])
        numbers = np.random.default_rng(seed)
        self.inputs = [numbers.integers(0, 7, shape).astype(dtype, order=rng.choice("CCCF")) for _ in range(2)]
        self.values = {"y": self.inputs[1].copy(), "x": self.inputs[0].copy()}

    def window(self, name, shape):
        starts = [self.rng.randint(0, whole - size) for whole, size in zip(self.values[name].shape, shape, strict=True)]
        return f"{name}[{', '.join(f'{at}:{at + size}' for at, size in zip(starts, shape, strict=True))}]"

    def stencil(self, x, shape):
        terms = (f"{self.rng.choice([1, -1, 2])} * {self.window(x, shape)}" for _ in range(self.rng.randint(2, 5)))
        return f"({' + '.join(terms)}) % 7"

    def line(self, name):
        rng = self.rng
        x, other = rng.choice(list(self.values)[-2:]), rng.choice(list(self.values))
        shape = self.values[x].shape
        axis, common = rng.randrange(len(shape)), np.minimum(shape, self.values[other].shape)
        inner = [size - rng.randint(0, 2) * (size > 12) for size in shape]
        widths = [(rng.randint(0, 2), rng.randint(0, 2)) if size > 12 else (0, 0) for size in shape]
        rolls = [f"np.roll({x}, {rng.randint(-3, 3)}, {rng.randrange(len(shape))})" for _ in range(2)]
        update = f"{self.window(x, inner)} = {self.stencil(x, inner)}"
        whole, column = self.window(x, shape), f"{x}[..., t % {shape[-1]}]"
        sweeps = [
            f"{x} = ({x} * s + t) % 7", f"{x} += 1; {x} %= 7", f"w = np.sqrt({x} * {x}); {x} = (w + w[::-1]) % 7",
            f"s = (s + {x}.reshape(-1)[5]) % 7", "s = (2 * s + 1) % 5", f"{x} = ({rolls[0]} + {x}) % 7", update,
            f"{column} = ({x}[..., 0] + s) % 7", f"{x}[t % {shape[0]}] = ({x}[0] + {x}[-1]) % 7",
            f"{whole} = ({x} + {x}.max(-1, keepdims=True)) % 7", f"{x} = ({x} + {x}.max()) % 7",
        ]  # fmt: skip
        body = "; ".join(rng.choices(sweeps, [4, 2, 1, 1, 2, 1, 1, 2, 2, 1, 1], k=rng.randint(1, 3)))
        return rng.choice([
            *[f"for t in range(steps): {body}"] * 4,
            *[f"{name} = {self.stencil(x, inner)}"] * 6,
            *[f"{name} = ({self.window(x, common)} * {self.window(other, common)} + 1) % 7"] * 2,
            *[f"{name} = ({rolls[0]} + {rolls[1]} - {x}) % 7"] * 2,
            f"{name} = np.pad({x}, {widths}, {rng.choice(['constant', 'edge', 'wrap'])!r})",
            f"{name} = np.{rng.choice(['cumsum', 'maximum.accumulate'])}({x}, {axis}) % 7",
            f"{name} = ({x} - {x}.sum({axis}, keepdims=True)) % 7",
            f"{name} = np.take({x}, np.arange({shape[axis]}) * 5 % {shape[axis]}, {axis})",
            f"{name} = np.stack([{x}, {x} + 1], -1)[:1, ..., 1] * {x} % 7",
            f"{name} = {x}.copy(); {update.replace(x, name, 1)}",
            update,
            f"{name} = np.roll({x}, {rng.randrange(shape[-1])}, -1) * {x}[..., ::-1] % 7",
            f"{name} = ({x}.mT + {x if shape[-1:] == shape[-2:-1] else 1}).copy()" if shape[1:] else update,
            f"for _ in range(steps): {update}",
        ])  # fmt: skip

    def source(self):
        rng, lines = self.rng, []
        for number in range(rng.randint(2, 6)):
            lines.append(self.line(f"v{number}"))
            exec(lines[-1], {"np": np, "steps": 1, "s": 1}, self.values)
            self.values = {name: value for name, value in self.values.items() if name[0] in "xyv"}
        forms = (rng.choice([x, f"{x}.sum()", f"{x}.max(-1)", f"{x}.sum(0)"]) for x in rng.sample(list(self.values), 2))
        results = [list(self.values)[-1], *list(forms)[: rng.randint(0, 2)]]
        return "\n    ".join(["def program(x, y, steps):", "s = 1", *lines, f"return [s, {', '.join(results)}]"])


def check_seed(seed):
    writer, namespace = Writer(seed), {"np": np}
    exec(source := writer.source(), namespace)
    ours, theirs = ([x.copy("K") for x in writer.inputs] for _ in range(2))
    expected = namespace["program"](*theirs, 17 + seed % 3)
    with ExitStack() as stack:
        if seed % 2:  # Many tiles and chunks, and streaming stores, are what much larger arrays would have.
            stack.enter_context(mock.patch.object(tiling, "_CHUNK_WORK", 2000))
            stack.enter_context(mock.patch.object(host, "caches", lambda: host.Caches(2048, 11_000, 1024)))
        stack.enter_context(mock.patch.object(lowering, "_LEAST_BULK", 64))
        stack.enter_context(mock.patch.object(loop_kernels, "_MOST_WORK", 0 if seed % 4 < 2 else 10**9))
        stack.enter_context(mock.patch.object(columns, "_LEAST_GAIN", 0 if seed % 5 else 1))
        stack.enter_context(mock.patch.object(plan, "_MOST_INLINED_NESTS", 0 if seed % 7 < 2 else 32))
        try:
            actual = ff.function(namespace["program"], strict=True)(*ours, 17 + seed % 3)
            for mine, other in zip([*actual, *ours], [*expected, *theirs], strict=True):
                np.testing.assert_array_equal(mine, other, strict=True)
        except Exception as error:
            error.add_note(f"seed {seed}, {theirs[0].dtype}{theirs[0].shape}\n{source}")
            raise
    return True


if __name__ == "__main__":
    main(check_seed)

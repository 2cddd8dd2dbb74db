"""Random chains of reductions whose results are broadcast back, which exercise every layout of a GPU's threads.

The numbers are small and whole, so no order of adding them rounds. Run `python tests/fuzz_reductions.py SEED COUNT`.
"""

import math
import random

import numpy as np
from fuzz import main
from helpers import assert_same

import fusedflow as ff

SIZES = (2, 3, 4, 5, 8, 10, 12, 16, 20, 33, 40, 64, 100, 257, 1024, 5000, 40_000)
# Each gives a new `x` of the same shape. `{axes}` are some of its axes, and `{axis}` is one.
STEPS = (
    "x = (x + x.sum({axes}, keepdims=True, dtype=x.dtype)) % 7",
    "x = x.max({axes}, keepdims=True) - x",
    "x = (x * y + (x * y).min({axes}, keepdims=True)) % 5",
    "x = np.where(x == x.argmax({axis}, keepdims=True) % 4, y, x)",
    "x = (x * x % 11) // ((x * x % 11).max({axes}, keepdims=True) + 1) + x % 3",
    "x = (x + np.flip(x * y % 3 * x % 5 * y % 7, {axis})) % 7",
    "x = (x + (x[..., :3] * y[..., :3] % 5).sum(-1, keepdims=True, dtype=x.dtype)) % 7",
    "x = x + 0; x[..., 0] += x.min(-1); x %= 7",
    "results.append(x.sum({axes}))",
    "results.append((x * y).sum({axes}) + x.max({axes}))",
    "results.append(x.argmin({axis}))",
    "results.append((x > 5).any({axes}))",
    "results.append((x[..., None] * y.ravel()[:6]).sum({axes}))",
)


def check_seed(seed, device=None, most_elements=300_000):
    choose, rng = random.Random(seed), np.random.default_rng(seed)
    while math.prod(shape := choose.choices(SIZES, k=choose.randint(1, 4))) > most_elements:
        pass
    axes, dtype = range(len(shape)), choose.choice(("f4", "f4", "f8", "i2", "i8"))

    def array(shape):
        order = choose.sample(axes, len(axes)) if choose.random() < 0.25 else list(axes)
        return rng.integers(0, 7, [shape[axis] for axis in order]).astype(dtype).transpose(np.argsort(order))

    def step():
        some = tuple(sorted(choose.sample(axes, choose.randint(1, len(axes)))))
        return choose.choice(STEPS).format(axes=choose.choice((some, common, common)), axis=choose.choice(common))

    common = choose.choice(((len(shape) - 1,), (choose.choice(axes),)))
    lines = [step() for _ in range(choose.randint(1, 5))]
    lines = ["def program(x, y):", "results = []", *lines, "return [x + 1, *results]"]
    exec(source := "\n    ".join(lines), namespace := {"np": np})
    inputs = array(shape), array([choose.choice((1, size)) for size in shape[:-1]] + shape[-1:])
    try:
        actual = ff.function(namespace["program"], device=device, strict=True)(*inputs)
        assert_same(actual, namespace["program"](*inputs), zero_signs=False)
    except Exception as error:
        error.add_note(f"seed {seed}, {dtype}, {[(x.shape, x.strides) for x in inputs]}\n{source}")
        raise
    return True


if __name__ == "__main__":
    main(check_seed)

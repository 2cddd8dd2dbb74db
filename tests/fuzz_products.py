"""Random stacks of matrix products, as in a model's layers and their gradients, on several sizes of batch.

The numbers are small and whole, so no order of adding them rounds. Run `python tests/fuzz_products.py SEED COUNT`.
"""

import random

import numpy as np
from fuzz import main
from helpers import assert_same

import fusedflow as ff

# `x` is a batch of tokens, and each step gives a new one of the same shape.
STEPS = (
    "x = x + (x @ w) % 3",
    "x = (x @ w.T + x @ (w + 1)) % 5",
    "x = (x @ wide % 3) @ wide.T % 5",
    "x = x - x.min(axis=1, keepdims=True)",
    "x = x.max(axis=(1, 2), keepdims=True) - x",
    "x = (x + np.flip(x @ w, 1)) % 5",
    "x = (x.mT @ mix).mT % 5",
    "x = (x @ x.mT % 3) @ x % 5",
    "x = ((heads(x @ w) @ heads(x).mT % 3) @ heads(x)).swapaxes(1, 2).reshape(x.shape) % 5",
    "x = np.einsum('bthd,de->bthe', heads(x).swapaxes(1, 2), part).reshape(x.shape) % 5",
    "results.append((x @ w)[1:] - (x @ w)[:-1])",
    "results.append(np.tensordot(x, x @ wide % 3, ((0, 1), (0, 1))))",
    "results.append((x @ wide).sum(axis=(0, 1)))",
    "results.append((x @ wide).argmax(axis=1))",
)


def check_seed(seed):
    choose, rng = random.Random(seed), np.random.default_rng(seed)
    tokens, count, depth = choose.choice((1, 3, 8, 12, 20, 33)), choose.choice((1, 2, 5)), choose.choice((2, 8, 17, 32))
    batch, width, dtype = choose.choice((2, 5, 40, 70, 300)), count * depth, choose.choice(("f4", "f4", "f8", "i8"))

    def array(*shape):
        return rng.integers(0, 3, shape).astype(dtype, order=choose.choice("CCCF"))

    lines = ["def program(x, w, wide, mix, part):", "results = []", *choose.choices(STEPS, k=choose.randint(2, 7))]
    namespace = {"np": np, "heads": lambda x: x.reshape(len(x), tokens, count, depth).swapaxes(1, 2)}
    exec(source := "\n    ".join([*lines, "return [x + 1, *results]"]), namespace)
    weights = array(width, width), array(width, choose.choice((5, 50, 150))), array(tokens, tokens), array(depth, depth)
    compiled = ff.function(namespace["program"], strict=True)
    for rows in (batch, batch + 1, batch + 3):
        x = array(rows, tokens, width)
        try:
            assert_same(compiled(x, *weights), namespace["program"](x, *weights), zero_signs=False)
        except Exception as error:
            error.add_note(f"seed {seed}, {dtype}, {x.shape}, {x.strides}, {count} heads\n{source}")
            raise
    return True


if __name__ == "__main__":
    main(check_seed)

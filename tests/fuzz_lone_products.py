"""Compares random matrix products and weighted sums, with work before and after them, against NumPy.

Run `python tests/fuzz_lone_products.py SEED COUNT`. The values are small whole numbers, so every result must be exact.
"""

import random
from unittest import mock

import numpy as np
from fuzz import main

import fusedflow as ff
from fusedflow._compiler.backends.cpu import host

PRODUCTS = ["a @ b", "a @ b", "a @ b", "a @ b[:, 0]", "a[0] @ b", "(a * b[:, 0]).sum(1)", "(a - b[:, 0]).max(1)"]
PRODUCTS += ["b.sum(0)", "(a + 1) @ b", "a @ abs(b)", "a[::-1] @ b[:, ::-1]", "np.stack([a, a + 1]) @ b"]
ENDINGS = ["{}", "{}", "np.maximum({}, 1)", "({}).max(-1)", "({})[..., None]", "np.diff({}, axis=0)"]
# The first and the second cache, in kilobytes, and the bytes of a vector, of machines that differ in all three.
MACHINES = [(32, 256, 32), (32, 1024, 64), (128, 2048, 16), (64, 512, 64)]
MOST_PRODUCTS = 20_000_000


def random_lengths(rng):
    while True:
        lengths = [rng.choice([int(2 ** rng.uniform(1, 13)), 2 ** rng.randint(1, 12)]) for _ in range(3)]
        if np.prod(lengths, dtype=float) <= MOST_PRODUCTS:
            return lengths


def check_seed(seed):
    rng, values = random.Random(seed), np.random.default_rng(seed)
    (rows, terms, columns), dtype = random_lengths(rng), rng.choice(["f4", "f4", "f8", "f8", "i8"])
    a, b = (
        values.integers(-3, 4, shape).astype(dtype, rng.choice("CCF")) for shape in ((rows, terms), (terms, columns))
    )
    source = rng.choice(ENDINGS).format(rng.choice(PRODUCTS))
    program, (first, second, vector) = eval(f"lambda a, b: {source}", {"np": np}), rng.choice(MACHINES)
    caches = host.Caches(first << 10, second << 10, 32 << 20)
    with mock.patch.multiple(host, caches=lambda: caches, vector_bytes=lambda: vector):
        actual = ff.function(program, strict=True)(a, b)
    message = f"seed {seed}: {source}, {dtype}, {rows} x {terms} x {columns}"
    np.testing.assert_array_equal(actual, program(a, b), message, strict=True)
    return True


if __name__ == "__main__":
    main(check_seed)

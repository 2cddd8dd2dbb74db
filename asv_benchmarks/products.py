"""Races lone matrix products of random shapes against NumPy's BLAS, and measures the figures in `product_costs.py`."""

import argparse
import functools
import itertools
import math
import statistics
import time
import timeit
from typing import NamedTuple
from unittest import mock

import numpy as np

import fusedflow as ff
from fusedflow._frontend.ops import linalg

from .decisions import PAUSE

FORMS = {
    "a @ b": lambda a, b: a @ b,
    "a @ b.T": lambda a, b: a @ b.T,
    "a.T @ b": lambda a, b: a.T @ b,
    "a @ x": lambda a, b: a @ b[:, 0],
    "x @ b": lambda a, b: a[0] @ b,
}
MOST_ELEMENTS, PRODUCTS = 8_000_000, range(1 << 17, 1 << 33)
# Only a product of this size may go to BLAS, so only those are fitted.
LEAST_FITTED = 1 << 26
TURNS, TOGETHER, SECONDS = 7, 20, 0.004


class Case(NamedTuple):
    form: str
    dtype: str
    rows: int
    inner: int
    columns: int

    @property
    def products(self):
        return self.rows * self.inner * self.columns

    @property
    def sizes(self):
        return self.rows * self.inner, self.inner * self.columns, self.rows * self.columns

    def factors(self, pools):
        left, right = (self.rows, self.inner), (self.inner, self.columns)
        shapes = left[:: -1 if "a.T" in self.form else 1], right[:: -1 if "b.T" in self.form else 1]
        pairs = zip(pools[self.dtype], shapes, strict=True)
        return [pool[: math.prod(shape)].reshape(shape) for pool, shape in pairs]


def random_cases(rng):
    """Lengths are uniform in their logarithms. A third are powers of two, whose rows evict each other from caches."""
    while True:
        exponents, form = rng.uniform(1, 14, 3), str(rng.choice(list(FORMS)))
        rows, inner, columns = map(int, 2 ** (exponents.round() if rng.random() < 1 / 3 else exponents))
        shape = 1 if form == "x @ b" else rows, inner, 1 if form == "a @ x" else columns
        case = Case(form, str(rng.choice(["float32", "float64"])), *shape)
        if case.products in PRODUCTS and max(case.sizes) <= MOST_ELEMENTS:
            yield case


def calls(case, pools):
    """The product as a kernel, whatever the compiler would choose, and in NumPy."""
    plain, factors = FORMS[case.form], case.factors(pools)
    with mock.patch.object(linalg, "is_faster_fused", lambda *_: True):
        np.testing.assert_allclose((fused := ff.function(plain))(*factors), plain(*factors), rtol=1e-4)
    return [functools.partial(function, *factors) for function in (fused, plain)]


def goes_to_blas(case, pools):
    steps = ff.function(FORMS[case.form]).explain(*case.factors(pools)).steps
    return any(step.name == "NumPy step" and step.ops == ("matmul",) for step in steps)


def least_time(run):
    return min(timeit.repeat(run, number=1, repeat=2 + int(SECONDS / timeit.timeit(run, number=1))))


def measured(cases, pools):
    """Yields the two least times of each case. Several cases share each pause for BLAS's threads."""
    for first in range(0, len(cases), TOGETHER):
        sides, turns = list(zip(*(calls(case, pools) for case in cases[first : first + TOGETHER]), strict=True)), []
        for _ in range(TURNS):
            turns.append([time.sleep(PAUSE) or [least_time(run) for run in side] for side in sides])
        yield from np.min(turns, axis=0).T


def fitted(cases, seconds):
    """The time of a multiply-add, and that of an element."""
    terms = [(case.products, sum(case.sizes)) for case in cases]
    terms = np.array(terms) * np.array([[np.dtype(case.dtype).itemsize] for case in cases])
    large = (terms / seconds[:, None])[[case.products >= LEAST_FITTED for case in cases]]
    return np.linalg.lstsq(large, np.ones(len(large)))[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = np.random.default_rng(arguments.seed)
    pools = {dtype: rng.random((2, MOST_ELEMENTS), dtype) for dtype in ("float32", "float64")}
    cases = list(itertools.islice(random_cases(rng), arguments.count))
    fused, blas = np.array(list(measured(cases, pools))).T
    chosen = np.where([goes_to_blas(case, pools) for case in cases], blas, fused)
    print("| Form | Shapes | Over BLAS | Under 0.9x | Least |\n|---|--:|--:|--:|---|")
    for form in FORMS:
        own = sorted((ratio, case) for case, ratio in zip(cases, blas / chosen, strict=True) if case.form == form)
        mean, slow = statistics.geometric_mean(ratio for ratio, _ in own), sum(ratio < 0.9 for ratio, _ in own)
        least = "{:.2f}x ({}, {} x {} x {})".format(own[0][0], *own[0][1][1:])
        print(f"| `{form}` | {len(own)} | {mean:.2f}x | {slow} | {least} |")
    ours, theirs = fitted(cases, fused), fitted(cases, blas)
    print(f"\nOurs {ours[0] / theirs[0]:.2f}, per element {(theirs[1] - ours[1]) / theirs[0]:.0f}.", end=" ")
    print(f"The mean regret is {statistics.geometric_mean(chosen / np.minimum(fused, blas)):.2f}.")


if __name__ == "__main__":
    main()

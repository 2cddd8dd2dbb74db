"""Sums and extremes across a loop's iterations, as people write them. They are threaded, and give Python's results."""

import math

import numpy as np
import pytest

import fusedflow as ff

RNG = np.random.default_rng(0)
# Whole numbers add exactly in any order, and there are many ties.
X, LABELS = RNG.integers(-50, 50, 200_003).astype(float), RNG.integers(0, 5, 200_003)


def on_both_sides(x, labels):
    total = 0
    for value in x:
        if value > 0:
            total += value * 2
        else:
            total -= math.floor(math.sqrt(-value))
    return total


def three_counts(x, labels):
    low = middle = high = 0
    for value in x:
        if value < -9:
            low += 1
        elif value < 9:
            middle += 1
        else:
            high += 1
    return low, middle, high


def of_comparisons(x, labels):
    count = 0
    for value in x:
        count += value > 0
    return count, sum(float(value) if value > 99 else 1 for value in x)


def of_rows(x, labels):
    total = np.zeros(20)
    for row in x[3:].reshape(-1, 20):
        total += row * row
    return total


def bins(x, labels):
    counts = np.zeros(6, int)
    for i in range(len(x)):
        if x[i] > 0:
            counts[labels[i]] += 1
        else:
            counts[5] += 2
    return counts


def nearest_label(x, labels):
    best, label = math.inf, None
    for i in range(len(x)):
        if abs(x[i] - 7) < best and labels[i] != 1:
            best, label = abs(x[i] - 7), labels[i]
    return best, label


def closest_pair(x, labels):
    best, pair = math.inf, None
    for i in range(700):
        for j in range(i):
            if (distance := abs(x[i] + x[j] - 90)) < best:
                best, pair = distance, (i, j)
    return best, pair


def last_of_the_best(x, labels):
    best, place = 0, -1
    for i in range(len(x) - 1, -1, -1):
        if x[i] >= best:
            best, place = x[i], i
    return best, place


def best_so_far_second(x, labels):
    best = 0.0
    for value in x:
        best = max(value, -value - 2, best)
    return best


def skipping_the_worse(x, labels):
    best, place = math.inf, -1
    for i, value in enumerate(x):
        if value >= best:
            continue
        best, place = value, i
    return best, place


def last_match(x, labels):
    place = 7
    for i in range(len(x)):
        if x[i] == 3:
            place = i % 8
    return place


@pytest.mark.parametrize(
    "function",
    [
        *(on_both_sides, three_counts, of_comparisons, of_rows, bins, nearest_label, closest_pair, last_of_the_best),
        *(best_so_far_second, skipping_the_worse, last_match),
    ],
)
def test_a_fold_is_threaded(function):
    compiled, expected = ff.function(function, strict=True), repr(function(X, LABELS))
    assert "threaded" in next(line for line in compiled.explain(X, LABELS).lines if line.loops).loops[0]
    for threads in (1, 3):
        with ff.options(threads=threads):
            assert repr(compiled(X, LABELS)) == expected


@pytest.mark.parametrize("function", [best_so_far_second, skipping_the_worse, last_of_the_best])
@pytest.mark.parametrize("place", [0, 100_000, -3, -1])
def test_a_nan_does_what_it_does_in_python(function, place):
    (x := X.copy())[place] = np.nan
    assert repr(ff.function(function, strict=True)(x, LABELS)) == repr(function(x, LABELS))


def test_a_sum_of_ints_stays_exact_beyond_what_a_float_holds():
    def total(values, halves):
        return sum(0.5 if halves[i] else int(values[i]) for i in range(len(values)))

    values, halves = np.full(200_001, 2**36 + 1), np.zeros(200_001, bool)
    assert repr(ff.function(total)(values, halves)) == repr(200_001 * (2**36 + 1))


def product(x):
    total = 1.0
    for value in x:
        total *= value
    return total


@pytest.mark.parametrize(
    "function",
    [
        product,
        lambda x: x.prod(),
        lambda x: x.reshape(-1, 10, 2).prod((0, 2)),
        lambda x: x[:6].prod(),
        lambda x: x[:-200].reshape(-1, 333).prod(0),
    ],
)
@pytest.mark.parametrize(
    "x", [np.tile([1e200, 1e-200], 100_000), np.tile([2j, -0.5j], 100_000), np.arange(200_000, dtype=np.float32) % 999]
)
def test_a_product_overflows_only_where_numpys_does(function, x):
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(ff.function(function, strict=True)(x), function(x), rtol=1e-12)

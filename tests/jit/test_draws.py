"""Draws from the caller's generators give NumPy's numbers, and leave the generators as NumPy would."""

import math
import pickle
import threading

import numpy as np
import pytest
from helpers import assert_same, kernel_count

import fusedflow as ff

MODERN = [
    lambda r: (r.random(), r.random(3), r.random((2, 9), np.float32), r.uniform(), r.uniform(-1, [1, 2, 3])),
    lambda r: (r.normal(), r.normal(1, 2, 40), r.standard_normal(dtype="f4"), r.normal([0, 9], size=(3, 2))),
    lambda r: (r.exponential(), r.exponential(2.5, 20), r.standard_exponential(3)),
    lambda r: (r.integers(7), r.integers(-5, 5, 9), r.integers(3, 3, endpoint=True), r.integers(-(2**62), 2**62, 3)),
    lambda r: (r.integers(-9, 99, 7, np.int8), r.integers(999, dtype=np.uint16), r.integers(5, dtype=int)),
]
LEGACY = [
    lambda r: (r.random(), r.rand(), r.rand(2, 3), r.random_sample(4), r.uniform(2, 1, 5)),
    lambda r: (r.randn(), r.normal(1, 2, 41), r.randn(2, 1), r.standard_normal()),
    lambda r: (r.exponential(), r.exponential(2.5, 20), r.standard_exponential(3)),
    lambda r: (r.randint(7), r.randint(-5, 5, 9), r.randint(2**40), r.randint(9, size=3, dtype=np.uint8)),
]


def agree(function, make, *args, strict=True):
    """Calls both forms twice, each on a generator of its own, and compares results, errors and states."""
    records = []
    for each in (function, ff.function(function, strict=strict)):
        generator, results = make(), []
        for _ in range(2):
            try:
                results.append(each(generator, *pickle.loads(pickle.dumps(args))))
            except (ValueError, IndexError, OverflowError) as error:
                results.append(type(error).__name__)
        records.append((results, pickle.dumps(generator)))
    assert repr(records[1][0]) == repr(records[0][0])
    assert_same(records[1][0], records[0][0])
    assert records[1][1] == records[0][1]


def modern(bits=np.random.PCG64):
    return np.random.Generator(bits(7))


def legacy():
    return np.random.RandomState(7)


def in_a_loop(draw):
    def loop(generator, count):
        total = 0.0
        for _ in range(count):
            for values in draw(generator):
                total = max(total / 2, float(np.max(values)))
        return total

    return loop


@pytest.mark.parametrize(("draw", "make"), [*((f, modern) for f in MODERN), *((f, legacy) for f in LEGACY)])
def test_every_draw(draw, make):
    agree(draw, make)
    agree(in_a_loop(draw), make, 50)
    assert kernel_count(in_a_loop(draw), make(), 50)


@pytest.mark.parametrize("bits", ["PCG64DXSM", "MT19937", "Philox", "SFC64"])
def test_every_bit_generator(bits):
    agree(in_a_loop(MODERN[3]), lambda: modern(getattr(np.random, bits)), 50)


def walk(generator, visits, steps):
    place = 0
    for _ in range(steps):
        generator.random()
        if generator.random() < math.exp(-abs(place) / 50):
            place += 1 if generator.normal() > -0.5 else -1
        visits[place] += 1
    return place, visits


@pytest.mark.parametrize("make", [modern, legacy])
@pytest.mark.parametrize("room", [999, 20])
def test_unused_and_conditional_draws_and_a_failure_in_between(make, room):
    agree(walk, make, np.zeros(room, int), 501)


def test_a_large_draw():
    agree(lambda r: (r.random(400_000) * 2, r.integers(9, size=400_000)), modern)


def test_the_global_generator():
    def estimate(count):
        return sum(np.random.rand() ** 2 + np.random.uniform() ** 2 < 1 for _ in range(count)), np.random.randn(3)

    records = []
    for each in (estimate, ff.function(estimate, strict=True)):
        np.random.seed(3)
        records.append((each(999), np.random.randn()))
    assert_same(records[1], records[0])


def test_two_names_for_one_stream():
    def both(pair):
        return [pair[0].random() - pair[1].random() for _ in range(30)]

    agree(both, lambda: [np.random.Generator(bits := np.random.PCG64(1)), np.random.Generator(bits)])
    agree(both, lambda: [modern(), modern()])


@pytest.mark.parametrize(
    "draw",
    [
        lambda r, x: (r.random(9), r.normal(0, x)),
        lambda r, x: (r.random(9), r.integers(int(x))),
        lambda r, x: (r.random(9), r.uniform(0, x)),
        lambda r, x: (r.random(9), r.integers(x, 999, dtype=np.uint8)),
        lambda r, x: (r.random(9), r.poisson(3, 4), r.random(0), r.permutation(5), r.normal(size=9) * x),
    ],
)
def test_bad_parameters_and_other_draws(draw):
    agree(draw, modern, np.int64(-2), strict=False)


def test_a_gradient_through_the_parameters_draws_afresh():
    ours, theirs = modern(), modern()
    slope = ff.grad(lambda scale: (ours.normal(0, scale, 5) ** 2).sum())
    for _ in range(3):
        assert_same(slope(np.float64(2)), 4 * (theirs.normal(size=5) ** 2).sum(), rtol=1e-14)


def test_threads_that_share_a_generator_lose_no_draw():
    shared, drawn = modern(), []
    draw = ff.function(lambda r: r.random(200_000), strict=True)
    threads = [threading.Thread(target=lambda: drawn.extend(draw(shared) for _ in range(5))) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same(np.sort(np.concatenate(drawn)), np.sort(modern().random(3_000_000)))

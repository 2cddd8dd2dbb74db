"""`ufunc.at` compiles for every ufunc, and for values of another dtype than the array's."""

import math

import numpy as np
import pytest
from helpers import assert_same, check

import fusedflow as ff

PLACES = np.array([0, 1, 1, 3, 3, 3])
COUNTS = np.array([1, 2, 3, 2, 1, 2])
UFUNCS = "add subtract multiply divide floor_divide remainder power minimum less gcd lcm ldexp left_shift".split()


def scattered(ufunc, x, places, values):
    ufunc.at(x := x.copy(), places, values)
    return x


def takes(ufunc, x, values):
    try:
        return ufunc.resolve_dtypes((x.dtype, np.asarray(values).dtype, None))
    except TypeError:
        return False


@pytest.mark.parametrize(
    ("dtype", "values"),
    [("i8", 1.5), ("i2", COUNTS), ("u1", COUNTS.astype("i1")), ("?", 2), ("f4", COUNTS * 0.7), ("f8", COUNTS)],
)
def test_values_of_another_dtype(dtype, values):
    x = np.array([12, 7, 5, 30]).astype(dtype)
    ufuncs = [getattr(np, name) for name in UFUNCS if takes(getattr(np, name), x, values)]
    check(lambda *args: [scattered(ufunc, *args) for ufunc in ufuncs], x, PLACES, values, rtol=1e-6)


def test_values_are_not_narrowed_first():
    assert check(scattered, np.multiply, np.float32([1e-30]), [0], np.array([1e50])) == np.float32(1e20)
    assert check(scattered, np.floor_divide, np.float32([1]), [0], np.array([0.7 / 7 - 1e-12])) == 10
    assert check(scattered, np.floor_divide, np.int8([100]), [0], 300) == 0
    assert check(scattered, np.add, np.float16([-60_000]), [0], np.array([70_000.0])) == 10_000
    assert check(scattered, np.subtract, np.float32([1]), [0], np.array([1 - 2.0**-40])) == 2.0**-40
    assert check(scattered, np.add, np.array([-3]), [0, 0], 0.5) == -1


def test_a_large_scatter_casts_at_each_step():
    places = np.arange(600_000) % 7
    for ufunc, values in ((np.add, np.cos(places) * 3), (np.maximum, places * 50), (np.gcd, places * 6)):
        check(scattered, ufunc, np.full(7, 48, np.int8), places, values)


def test_in_a_loop_and_with_computed_places():
    def program(x, values):
        x = x.copy()
        for i in range(len(values)):
            np.multiply.at(x, i % 4, values[i])
            np.lcm.at(x, np.flatnonzero(x < 9), i % 3 + 1)
        np.add.at(x, np.flatnonzero(values > 1) % 4, values[values > 1])
        np.subtract.at(x, x > 3, 0.5)
        np.add.at(square := x.reshape(2, 2), np.nonzero(square > 20), 1)
        np.negative.at(square, (slice(None), square[0] > square[1]))
        return x

    check(program, np.array([12, 7, 5, 30]), 1.1 + np.cos(np.arange(40.0)) / 2)


def test_gradients_across_dtypes():
    x, values = np.float32([1, 2, 3, 4]), COUNTS * 0.5
    of_x = ff.grad(lambda x: scattered(np.ldexp, x, PLACES, COUNTS).sum())(x)
    assert_same(of_x, np.float32([2, 32, 1, 32]))
    of_x, of_values = ff.grad(lambda *a: scattered(np.multiply, a[0], PLACES, a[1]).sum(), (0, 1))(x, values)
    assert_same([of_x, of_values], [np.float32([0.5, 1.5, 1, 0.5]), np.array([1.0, 3, 2, 2, 4, 2])])
    for ufunc, sign in ((np.add, 1), (np.subtract, -1)):
        gradient = ff.grad(lambda values, ufunc: scattered(ufunc, x, PLACES, values) @ x)(values, ufunc)
        assert_same(gradient, sign * (PLACES + 1.0))


def test_a_scatter_of_integer_powers_stops_at_a_negative_exponent():
    raise_to = ff.function(lambda x, exponents: np.power.at(x, [0, 0, 2, 3], exponents), strict=True)
    raise_to(x := np.arange(2, 6), np.array([2, 3, 0, 1]))
    assert x.tolist() == [64, 3, 1, 5]
    with pytest.raises(ValueError, match="negative integer powers"):
        raise_to(x := np.arange(2, 6), np.array([2, 3, -1, 2]))
    assert x.tolist() == [64, 3, 4, 25]


@pytest.mark.parametrize("dtype", "i1 u1 i2 u4 i8 u8".split())
def test_divisors_and_multiples(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    drawn = np.random.default_rng(0).integers(low, high, 40, dtype)
    x = np.concatenate([drawn, np.array([0, 1, 64, 96, low, high], dtype)])
    check(lambda x: [np.gcd(x[:, None], x), np.lcm(x[:, None], x), np.gcd.accumulate(x * 4), np.gcd(x[3], x[5])], x)


def test_pythons_gcd_in_a_loop():
    check(lambda x: sum(math.gcd(int(x[i]), i, -12 * i) for i in range(len(x))), np.arange(1000) * 6 - 90)

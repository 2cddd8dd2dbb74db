"""Large scatters are shared among threads, and each element still gets its updates in order."""

import copy
import operator
import re

import numpy as np
import pytest
from helpers import assert_same, normal

import fusedflow as ff

COUNT, SIZE = 600_006, 2_200_000
# Many repeat, so that the order matters, and many are negative.
PLACES = np.random.default_rng(0).integers(-50_000, 50_000, COUNT) * 21
VALUES = normal(COUNT)


def assigned(x, places, values):
    x[places] = values


def added(x, places, values):
    np.add.at(x, places, values)


def subtracted_from_each(x, places, values):
    for place, value in zip(places, values):  # noqa: B905
        x[place] = value - x[place]


def in_two_axes(x, places, values):
    np.multiply.at(x.reshape(2000, -1), (places % 2000, places % 1100), values)


def reversed_target(x, places, values):
    np.maximum.at(x[::-1], places, values)


def in_columns(x, places, values):
    x.reshape(6, -1)[:, places[::6] // 21] = values.reshape(6, -1)


def in_rows(x, places, values):
    np.add.at(x[:7000].reshape(70, 100), places[:6000] % 67, values[:600_000].reshape(-1, 100))


@pytest.mark.parametrize(
    ("scatter", "places"),
    [
        *(
            (scatter, PLACES)
            for scatter in (assigned, added, subtracted_from_each, in_two_axes, reversed_target, in_rows)
        ),
        *((scatter, np.sort(PLACES % SIZE)) for scatter in (assigned, added, subtracted_from_each)),
        (subtracted_from_each, np.sort(PLACES)),  # It wraps round, and so falls once.
        (subtracted_from_each, np.repeat([3, 4, 9], [10, COUNT - 11, 1])),
        (subtracted_from_each, np.where(np.arange(COUNT) == COUNT - 7, 0, np.arange(COUNT))),
        (added, PLACES.reshape(-1, 3)),
        (in_columns, PLACES),
    ],
)
def test_each_element_is_updated_in_order(scatter, places):
    given = [normal(SIZE + 2 * (scatter is in_columns)), places, VALUES.reshape(places.shape)]
    compiled, expected = ff.function(scatter, strict=True), copy.deepcopy(given)
    scatter(*expected)
    for threads in (1, 2, 5):
        with ff.options(threads=threads):
            compiled(*(actual := copy.deepcopy(given)))
        np.testing.assert_array_equal(actual[0], expected[0])


@pytest.mark.parametrize("threads", [2, 4, 7, 33])
@pytest.mark.parametrize("size", [40, 300_000])
def test_a_cached_target_has_owners_too(size, threads):
    given = normal(size), PLACES % size, VALUES
    subtracted_from_each(*(expected := copy.deepcopy(given)))
    with ff.options(threads=threads):
        ff.function(subtracted_from_each, strict=True)(*given)
    np.testing.assert_array_equal(given[0], expected[0])


def test_a_loop_is_shared_by_owner_if_it_is_long():
    compiled = ff.function(subtracted_from_each)
    assert "by owner" in str(compiled.explain(np.zeros(SIZE), PLACES, VALUES))
    assert "by owner" not in str(compiled.explain(np.zeros(SIZE), PLACES[:50_000], VALUES[:50_000]))


def test_a_loop_that_reads_other_elements_has_no_owners():
    def spread(x, places):
        for i in range(1, len(places)):
            x[places[i]] = x[places[i - 1]] + 1

    assert "by owner" not in str(ff.function(spread).explain(np.zeros(SIZE), PLACES))


@pytest.mark.parametrize("scatter", [added, subtracted_from_each])
def test_a_bad_index_leaves_what_it_does_in_python(scatter):
    places, ours, theirs = np.where(np.arange(COUNT) == 1000, SIZE, PLACES), np.zeros(SIZE), np.zeros(SIZE)
    for function, x in ((ff.function(scatter), ours), (scatter, theirs)):
        with pytest.raises(IndexError):
            function(x, places, VALUES)
    assert_same(ours, theirs)


def multiplied(x, places, values):
    np.multiply.at(x, places, values)


@pytest.mark.parametrize("size", [50, SIZE])
@pytest.mark.parametrize("scatter", [assigned, added, multiplied])
@pytest.mark.parametrize("indices", [PLACES, PLACES.astype(np.int32).reshape(-1, 3)], ids=["int64", "int32 rows"])
def test_indices_are_checked_as_they_are_used(scatter, indices, size):
    def into_new(places, values):
        scatter(x := np.ones(size), places, values)
        return x

    places, values = np.fmod(indices, size), 1 + VALUES.reshape(indices.shape) / 100
    compiled = ff.function(into_new, strict=True)
    assert "check_index" not in str(compiled.explain(places, values))
    assert_same(compiled(places, values), into_new(places, values), 1e-12)
    for bad in (size, -size - 1):
        places.flat[-2] = bad
        with pytest.raises(IndexError, match=f"index {bad} is out of bounds"):
            compiled(places, values)
        with pytest.raises(IndexError):
            ff.function(scatter, strict=True)(x := np.ones(size), places, values)
        assert (x == 1).all()


def test_a_target_may_be_its_own_indices():
    def permuted(x):
        x[x] = x[::-1]

    ff.function(permuted, strict=True)(ours := PLACES % COUNT)
    permuted(theirs := PLACES % COUNT)
    assert_same(ours, theirs)


@pytest.mark.parametrize("ufunc", [np.add, np.subtract])
def test_a_sum_in_parts_keeps_the_signs_of_zeros(ufunc):
    def signs(x, places, values):
        ufunc.at(x, places, values)
        return np.signbit(x)

    places = np.arange(COUNT) % 4
    given = np.array([0.0, 0.0, -0.0, -0.0, 0.0, -0.0]), places, np.where(places % 2, 0.0, -0.0)
    assert_same(ff.function(signs, strict=True)(*copy.deepcopy(given)), signs(*given))


@pytest.mark.parametrize(
    ("ufunc", "dtype", "size"),
    [
        (np.subtract, np.uint16, 50),
        (np.subtract, float, 50_000),
        (np.add, int, 50),
        (np.add, complex, 50_000),
        (np.maximum, np.float32, 50),
        (np.fmin, float, 50_000),
        (np.multiply, np.uint8, 50),
        (np.bitwise_and, np.int32, 50_000),
        (np.logical_xor, bool, 50),
        (np.minimum, float, COUNT // 2),
        (None, float, COUNT // 5),
        (None, float, 50),
        (None, np.int16, 50_000),
    ],
)
def test_a_small_target_is_copied_for_each_part(ufunc, dtype, size):
    def scatter(totals, places, values):
        ufunc.at(totals[::-1], places, values) if ufunc else operator.setitem(totals[::-1], places, values)
        return totals

    # No index reaches the last few elements.
    compiled, rng = ff.function(scatter, strict=True), np.random.default_rng(0)
    given = rng.integers(0, size - 3, COUNT), (rng.integers(-4, 60, COUNT) * 2 + 1).astype(dtype)
    assert re.search(r"\^ threaded$", str(compiled.explain(np.arange(size).astype(dtype), *given)), re.MULTILINE)
    assert_same(compiled(np.arange(size).astype(dtype), *given), scatter(np.arange(size).astype(dtype), *given))


@pytest.mark.parametrize("scatter", [added, assigned])
def test_owners_share_the_copies_when_threads_outnumber_them(scatter):
    compiled, places, values, results = ff.function(scatter, strict=True), PLACES % 50_000, abs(VALUES), []
    assert "scatters are threaded by owner" in str(compiled.explain(np.zeros(50_000), places, values))
    for threads in (1, 7, 8, 19):
        with ff.options(threads=threads):
            compiled(totals := np.zeros(50_000), places, values)
        results.append(totals)
    scatter(expected := np.zeros(50_000), places, values)
    assert_same(results[0], expected, 1e-12)
    assert all(np.array_equal(totals, results[0]) for totals in results)


def test_the_last_row_that_is_assigned_stays():
    given = PLACES[:200_002] % 997, VALUES.reshape(-1, 3)
    ff.function(assigned, strict=True)(ours := np.ones((1000, 3)), *given)
    assigned(theirs := np.ones((1000, 3)), *given)
    assert_same(ours, theirs)


def segment_softmax(first, last, x):
    for row in range(len(first)):
        weights = np.exp(x[first[row] : last[row]])
        x[first[row] : last[row]] = weights / weights.sum()


STARTS = np.cumsum(np.random.default_rng(1).integers(0, 40, 20_000))
FIRST, LAST = STARTS[:-1], STARTS[1:]
SEGMENTS = {
    "upwards": (FIRST, LAST),
    "downwards": (FIRST[::-1].copy(), LAST[::-1].copy()),
    "overlapping": (FIRST, LAST + 1),
    "each half like the other": (np.tile(FIRST[:9999], 2), np.tile(LAST[:9999], 2)),
    "with an empty one between": (np.tile([0, 500, 0], 6000), np.tile([30, 0, 30], 6000)),
}


@pytest.mark.parametrize("segments", SEGMENTS.values(), ids=SEGMENTS)
def test_rows_that_the_data_lays_out_are_threaded_only_if_they_are_apart(segments):
    compiled, expected = ff.function(segment_softmax, strict=True), VALUES.copy()
    assert "threaded, if a first pass" in str(compiled.explain(*segments, VALUES))
    segment_softmax(*segments, expected)
    for _ in range(2):  # Successive runs take their chunks in opposite orders.
        compiled(*segments, actual := VALUES.copy())
        np.testing.assert_allclose(actual, expected, rtol=1e-13)


def test_the_gradient_of_sparse_rows_is_threaded():
    def energy(x, starts):
        total = 0.0
        for row in range(len(starts) - 1):
            total += np.sum(x[starts[row] : starts[row + 1]]) ** 2
        return total

    gradient, rows = ff.grad(energy), np.repeat(np.arange(len(FIRST)), LAST - FIRST)
    x, starts = VALUES[: len(rows)], STARTS - STARTS[0]
    assert "threaded, if a first pass" in str(gradient.explain(x, starts))
    np.testing.assert_allclose(gradient(x, starts), 2 * np.bincount(rows, x)[rows], atol=1e-12)


def test_a_costly_scatter_keeps_its_vectors():
    def deposit(x, places, values):
        for at in range(len(places)):
            x[places[at]] += np.exp(np.sin(values[at]))

    assert "vectorized" in str(ff.function(deposit).explain(np.zeros(SIZE // 2), PLACES, VALUES))

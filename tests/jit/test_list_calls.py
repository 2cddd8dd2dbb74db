"""Slices, reversals and joins of a list that a native loop has built, and NumPy's functions of one."""

import itertools

import numpy as np
import pytest
from helpers import assert_same, normal

import fusedflow as ff

# These leave many items, one item and none.
INPUTS = [normal(60), np.r_[-np.ones(59), 2], -np.ones(60)]


def positives(x, item=lambda value: value):
    items = []
    for value in x:
        if value > 0:
            items.append(item(value))
    return items


def reversed_in_place(items):
    items.reverse()
    return items


def copied_then_changed(items):
    copies = items.copy(), items[:]
    items.reverse()
    items.append(items[0] if items else 7)
    return copies, items


def recent_peaks(x):
    peaks = [0.0]
    for value in x:
        peaks.append(float(value) + max(peaks[-3:]) / 4)
    return peaks


@pytest.mark.parametrize("item", [float, lambda value: (int(9 * value), value)])
@pytest.mark.parametrize(
    "use",
    [
        reversed_in_place,
        lambda items: (items[::-1], items[1:], items[-3:], items[99:], items[5:1:-2], items[: len(items) // 2]),
        lambda items: list(reversed(items)),
        lambda items: items + items[:2],
    ],
)
def test_rearranged_lists_compile(use, item):
    def program(x):
        return use(positives(x, item))

    compiled = ff.function(program, strict=True)
    for x in INPUTS:
        assert repr(compiled(x)) == repr(program(x))


@pytest.mark.parametrize(
    "program", [recent_peaks, lambda x: copied_then_changed(positives(x)), lambda x: [0] * 2 + positives(x)]
)
def test_copies_are_lists_of_their_own(program):
    compiled = ff.function(program, strict=True)
    for x in INPUTS:
        assert_same(compiled(x), program(x))


def test_computed_bounds_mean_what_they_do_in_python():
    def program(x, bounds):
        items = positives(x)
        return items[bounds[0] : bounds[1]], items[bounds[0] : bounds[1] : -2]

    compiled = ff.function(program, strict=True)
    for x, bounds in itertools.product(INPUTS, itertools.product([-99, -5, -1, 0, 1, 7, 99], repeat=2)):
        assert compiled(x, np.array(bounds)) == program(x, bounds)


def test_a_slice_holds_the_same_arrays():
    def program(x):
        items = positives(x, lambda value: value * np.ones(2))
        backwards = items[::-1]
        backwards[0][0] = 9
        return items, backwards

    items, backwards = ff.function(program)(INPUTS[0])
    assert_same((items, backwards), program(INPUTS[0]))
    assert items[0] is backwards[-1]


def test_a_slice_can_be_assigned_to():
    def program(x):
        items = positives(x)
        items[1:5] = [0.5]
        return items

    assert ff.function(program)(INPUTS[0]) == program(INPUTS[0])


@pytest.mark.parametrize("item", [float, lambda value: int(3 * value)])
def test_numpys_functions_take_the_list(item):
    def program(x):
        items = positives(x, item)
        return np.median(items), np.diff(items), np.cumsum(items), np.argmax(items), np.unique(items), np.any(items)

    compiled = ff.function(program, strict=True)
    for x in INPUTS[:2]:
        assert_same(compiled(x), program(x))


def test_a_derivative_goes_through_a_reversal():
    def program(x):
        items = reversed_in_place(positives(x))[1:]
        return np.sum(np.array(items) * np.arange(len(items)))

    x, expected = INPUTS[0], np.zeros(60)
    expected[np.flatnonzero(x > 0)[-2::-1]] = np.arange(np.sum(x > 0) - 1)
    np.testing.assert_array_equal(ff.grad(program)(x), expected)

"""Lists of lists that a native loop builds, and lists of numbers of mixed types."""

import numpy as np
import pytest
from helpers import normal

import fusedflow as ff

X = normal(200).round(1)


def row_by_row(x):
    grid = []
    for a in x:
        row = [0]
        for b in x:
            row.append(a if a > b else 1)
        grid.append(row)
    return grid


def after_some_constants(x):
    items = [1.5, 2, True, np.float32(3)]
    for a in x:
        items.append(a)
    return items


@pytest.mark.parametrize(
    "function",
    [
        row_by_row,
        after_some_constants,
        lambda x: np.array(row_by_row(x)).tolist(),
        lambda x: [[a, 1, float(a)] for a in x],
        lambda x: [[(a, b > 0) for b in x] for a in x],
        lambda x: [[[a, b] for b in x] for a in x],
    ],
)
def test_items_keep_their_types(function):
    assert repr(ff.function(function)(X)) == repr(function(X))


@pytest.mark.parametrize(
    "function", [lambda x: np.array(row_by_row(x)), lambda x: np.array([[[a, b] for b in x] for a in x])]
)
def test_an_array_of_nested_lists_compiles(function):
    np.testing.assert_array_equal(ff.function(function, strict=True)(X), function(X), strict=True)


def changed_afterwards(x):
    grid = []
    for a in x:
        grid.append(row := [a, a])
        row[0] = 7.0
    return grid


def changed_through_the_outer(x):
    grid = [[a, a] for a in x]
    grid[3][0] = 7.0
    return grid


def appended_twice(x):
    grid = []
    for a in x:
        grid += [row := [a, a], row]
    return grid, grid[0] is grid[1]


def the_last_one_returned(x):
    grid = []
    for a in x:
        grid.append(row := [a, a])
    return grid, row


def of_different_lengths(x):
    return [[b for b in x if b > a] for a in x]


@pytest.mark.parametrize(
    "function", [changed_afterwards, changed_through_the_outer, appended_twice, of_different_lengths]
)
def test_what_cannot_be_packed_is_still_right(function):
    assert repr(ff.function(function)(X)) == repr(function(X))


def test_a_row_that_is_also_returned_is_the_same_list():
    grid, row = ff.function(the_last_one_returned)(X)
    assert grid[-1] is row and len(grid) == len(X)

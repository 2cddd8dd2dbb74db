"""Lists of lists and of Tensors that a native loop builds, and lists of numbers of mixed types."""

import numpy as np
import pytest
from helpers import assert_same, normal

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


def history(x, steps=150):
    states = [x]
    for _ in range(steps):
        states.append(np.sin(states[-1]) + x / 2)
    return states


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
def test_a_list_of_tensors_is_stacked_natively(shape):
    def stacked(x):
        return np.stack(history(x))

    x, compiled, found = ff.constant(normal(*shape)), ff.function(stacked, strict=True), []
    for function in stacked, compiled:
        with ff.GradientTape() as tape:
            tape.watch(x)
            total = (function(x) ** 2).sum()
        found.append((function(x).numpy(), tape.gradient(total, x).numpy()))
    assert_same(*found, rtol=1e-12)


@pytest.mark.filterwarnings("ignore::fusedflow.errors.PerformanceWarning")
def test_a_list_of_tensors_comes_back_as_one():
    assert list(map(type, ff.function(history)(ff.constant(normal(3))))) == [ff.Tensor] * 151


@pytest.mark.filterwarnings("ignore::fusedflow.errors.PerformanceWarning")
@pytest.mark.parametrize("steps", [12, 150])
@pytest.mark.parametrize("ending", [np.array, np.sum, lambda s: s[-2], lambda s: [s, s], lambda s: np.stack(s, 1)])
def test_any_other_use_of_a_list_of_tensors_is_right(ending, steps):
    def program(x):
        return ending(history(x, steps))

    x = ff.constant(normal(3))
    assert_same(np.asarray(ff.function(program)(x)), np.asarray(program(x)), rtol=1e-12)

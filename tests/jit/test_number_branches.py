"""Branches that Python's numbers decide. A step number must not make a function compile again and again."""

import numpy as np
import pytest
from helpers import assert_same, kernel_count

import fusedflow as ff

X = np.linspace(0, 1, 50_000)


def schedules(x, step):
    for period in (2, 3, 5, 7, 11):
        if step % period == 0:
            x = x * 0.5 + period
    return np.tanh(x)


def separate_branches(x, step):
    rate = 1 / step if step else 2
    if step % 2 and step % 3:
        x = np.sin(x)
    elif step % 5 == 0:
        return x[0] * rate
    if step & 4:
        x = x + step
    return (x * rate).sum()


def in_a_native_loop(x, step):
    total = 0.0
    for item in x[:2000]:
        if step % 2:
            total += item
        if step % 3:
            total *= 0.5
        if step % 5:
            total -= item * item
    return total


def captures(function, steps, x=X):
    compiled, start = ff.function(function), ff.stats().traces
    for step in steps:
        assert_same(compiled(x, step), function(x, step), 1e-12)
    return ff.stats().traces - start


@pytest.mark.parametrize("function", [schedules, separate_branches, in_a_native_loop])
def test_many_ways_share_one_capture(function):
    assert captures(function, range(120)) <= 6


def test_a_side_that_does_not_compile_stays_out(capsys):
    def logged(x, step):
        if step == 1000:
            print("done")
        return schedules(x, step)

    assert captures(logged, range(120)) == 5
    assert capsys.readouterr().out == ""


def test_sides_that_differ_in_shape_and_dtype():
    def varied(x, step):
        x = x[: 100 if step & 1 else 200].astype(np.float32 if step & 2 else np.float64)
        return np.stack([x, x] if step & 4 else [x]) * 2

    assert captures(varied, range(40)) <= 8


def test_a_gradient():
    compiled, start = ff.function(ff.grad(lambda x, step: schedules(x, step).sum())), ff.stats().traces
    for step in range(1, 80):
        halvings = sum(step % period == 0 for period in (2, 3, 5, 7, 11))
        assert_same(compiled(X[:9], step), (1 - schedules(X[:9], step) ** 2) / 2**halvings, 1e-9, 1e-15)
    assert ff.stats().traces - start == 5


def test_a_few_ways_each_fuse_whole():
    compiled = ff.function(schedules)
    for step in (1, 2, 3):
        compiled(X, step)
    assert len(compiled.explain(X, 6).steps) == kernel_count(schedules, X, 6) == 1

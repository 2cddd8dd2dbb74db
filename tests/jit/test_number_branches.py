"""Branches that Python's numbers decide. A step number must not make a function compile again and again."""

import math
import types

import numpy as np
import pytest
from helpers import assert_same, kernel_count

import fusedflow as ff
from fusedflow._jit import costs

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
    if any(step & bit for bit in (4, 16)):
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


def warm_up(x, step):
    rate = step / 50 if step < 50 else 1 / math.sqrt(step - 49)
    if step in (60, 70):
        rate *= 0.5
    return x * rate


def captures(function, steps, x=X):
    compiled, start = ff.function(function), ff.stats().traces
    for step in steps:
        assert_same(compiled(x, step), function(x, step), 1e-12)
    return ff.stats().traces - start


@pytest.mark.parametrize("first", [0, 77])
@pytest.mark.parametrize("function", [schedules, separate_branches, in_a_native_loop, warm_up])
def test_a_new_step_captures_and_compiles_nothing(function, first):
    (compiled := ff.function(function))(X, first)
    before = ff.stats()
    for step in range(120):
        assert_same(compiled(X, step), function(X, step), 1e-12)
    assert ff.stats() == before


def test_a_choice_of_numbers_leaves_no_branch():
    assert kernel_count(warm_up, X, 3) == 1


def test_a_side_raises_only_if_it_is_taken():
    compiled = ff.function(lambda x, step: x * (1 / (step - 3) if step > 1 else 0.5))
    assert_same(compiled(X, 0), X / 2)
    with pytest.raises(ZeroDivisionError):
        compiled(X, 3)
    assert_same(compiled(X, 5), X / 2)


def test_a_step_that_an_object_counts():
    def advance(state, x):
        state.step += 1
        return schedules(x, state.step) * (0.1 if state.step < 9 else 0.01)

    compiled, start = ff.function(advance), ff.stats().traces
    ours, theirs = types.SimpleNamespace(step=0), types.SimpleNamespace(step=0)
    for _ in range(40):
        assert_same(compiled(ours, X), advance(theirs, X), 1e-12)
    assert (ours.step, ff.stats().traces - start) == (40, 1)


def test_a_way_that_is_often_taken_gets_its_own_code(monkeypatch):
    monkeypatch.setattr(costs, "compile_time", lambda _: 0)
    assert captures(schedules, [1, 2, 2, 2, 3, 3, 1, 1, 1, 1]) == 1
    assert captures(schedules, [1, 2, 2, 2, 2, 3, 1, 2, 3, 1, 2]) == 2
    assert captures(schedules, [*range(30)] * 5) == costs.MOST_WAYS


def test_floats_are_settings_until_they_go_many_ways():
    assert captures(schedules, map(float, range(120))) == 5


def test_a_side_that_does_not_compile_stays_out(capsys):
    def logged(x, step):
        if step == 1000:
            print("done")
        return schedules(x, step)

    assert captures(logged, range(120)) == 1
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
    assert ff.stats().traces - start == 1


def test_the_first_way_fuses_whole():
    assert kernel_count(schedules, X, 6) == 1


def halved(x, count):
    return ff.fori_loop(1, count, lambda i, carry: carry * 0.5 + i, x)


def halved_plainly(x, count):
    for i in range(1, count):
        x = x * 0.5 + i
    return x


@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (halved, halved_plainly),
        (ff.function(halved), halved_plainly),
        (ff.grad(lambda x, n: halved(x, n).sum()), lambda x, n: np.full_like(x, 0.5 ** max(n - 1, 0))),
        (ff.function(lambda x, n: ff.grad(lambda x, n: (x * x).sum() * n)(x, n)), lambda x, n: 2 * x * n),
        (ff.function(lambda x, n: ff.vmap(halved, (0, None))(x, n)), halved_plainly),
        (
            ff.function(lambda x, n: ff.cond(n < 5, np.sin, lambda y: y + n, x)),
            lambda x, n: np.sin(x) if n < 5 else x + n,
        ),
        (ff.function(lambda x, n: x * ff.cast(n, np.float32)), lambda x, n: x * n),
    ],
)
def test_our_own_functions_take_a_step_number(ours, plain):
    start = ff.stats().traces
    for step in (3, 0, 1, 9, 4, 20):
        assert_same(np.asarray(ours(X[:99], step)), plain(X[:99], step), 1e-12)
    assert ff.stats().traces - start == 1


def test_printing_a_step_number(capsys):
    compiled, start = ff.function(lambda step: ff.print("step", step), strict=True), ff.stats().traces
    for step in range(3):
        compiled(step)
    assert (capsys.readouterr().out, ff.stats().traces - start) == ("step 0\nstep 1\nstep 2\n", 1)


@pytest.mark.parametrize("members", [range(-3, 20), range(20, -9, -4), range(2, 30, 7), range(5, 5), range(5, 2)])
def test_a_computed_int_in_a_range(members):
    def marks(values):
        return [value in members for value in values]

    values = np.arange(3000, dtype=np.int16) % 60 - 20
    assert ff.function(marks, strict=True)(values) == marks(values)

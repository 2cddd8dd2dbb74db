"""Symbolic sizes: one capture serves other shapes."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fuzz_resized_loops import compiling_resized_graphs
from helpers import assert_same, normal

import fusedflow as ff
from fusedflow._base.counters import COUNTS
from fusedflow._jit import families, region

WEIGHTS = normal(20, 12)


def captures(compiled, plain, shapes, after=1):
    """Checks a call with each shape, and counts the captures after the first few."""
    counts = []
    for shape in shapes:
        actual, expected, before = normal(*shape), normal(*shape), COUNTS["traces"]
        result = compiled(actual)
        counts.append(COUNTS["traces"] - before)
        assert_same(result, plain(expected), rtol=1e-12, atol=1e-12)
        assert_same(actual, expected, rtol=1e-12, atol=1e-12)
    return sum(counts[after:])


def smoothed(x):
    x[1:-1] = x[2:] + x[:-2]
    return x[::2]


@pytest.mark.parametrize(
    "plain",
    [
        lambda x: np.tanh(x) * 2,
        lambda x: (x - x.mean(0)) / x.std(0),
        lambda x: np.maximum(x @ WEIGHTS, 0).sum() / len(x),
        lambda x: np.concatenate([x[:3], np.roll(x, 1, 0)]).T * 2,
        lambda x: (x.reshape(-1, 2).max(1) + np.ones(x.size // 2), x.shape),
        lambda x: np.linalg.qr(x[:3, :3])[1].sum() * x if len(x) < 20 else x + 1,
        smoothed,
        lambda x: x[x > 0].mean() + np.interp(x[:, 1], np.sort(x[:, 0]), x[:, 2]),
        lambda x: np.convolve(np.pad(x[:, 0], 2, "reflect"), x[0, :3]) - np.percentile(x, 30),
        lambda x: np.lib.stride_tricks.sliding_window_view(np.repeat(x, 2, 0), 3, 0).sum(2),
    ],
)
def test_later_shapes_are_not_captured(plain):
    assert captures(ff.function(plain), plain, [(n, 20) for n in (500, 503, 505, 502, 497)]) == 0


def diffused(x):
    for _ in range(50):
        x[1:-1] = (x[2:] + x[:-2]) / 2
        x[:, 0] = x[:, 1]
    return x.sum()


def recurrence(x):
    for i in range(1, len(x)):
        x[i] += x[i - 1] / 2 + x[len(x) - i :, 0].sum()


def running_peaks(x):
    peaks, peak = [], x[0]
    for row in x:
        peaks.append(peak := np.maximum(peak, row))
    return np.array(peaks)


def halved(x):
    count = len(x)
    while abs(x).max() > 0.1:
        x, count = x / 2, count - 1
    return x * count


@pytest.mark.parametrize(
    "plain",
    [
        diffused,
        recurrence,
        running_peaks,
        halved,
        lambda x: np.sort(x[:, 0]) * 2,
        lambda x: ff.vmap(lambda row: row / row.std())(x),
        lambda x: ff.scan(lambda total, row: (total / 2 + row, total.mean() / len(x)), x[0], x),
        lambda x: x[x > 0] * 2,
        lambda x: x[(abs(x[:, 0]) * 9).astype(int) - 5],
    ],
)
def test_loops_sorts_and_indexed_axes_serve_later_shapes(plain):
    compiled = ff.function(plain, strict=True)
    # From Python 3.14, the test of a `while` is a branch inside the loop.
    is_nested = plain is recurrence or (plain is halved and sys.version_info >= (3, 14))
    assert captures(compiled, plain, [(n, 20) for n in (501, 503, 502, 499)]) == is_nested
    with compiling_resized_graphs():
        assert captures(compiled, plain, [(500, 20)], after=0) == 0


def test_an_index_is_checked_against_the_size_of_each_call():
    gradient = ff.grad(lambda x, places: x[places].sum())
    assert gradient(np.ones(103), np.full(20, 102))[-1] == 20
    before = COUNTS["traces"]
    with pytest.raises(IndexError, match="axis of size 102"):
        gradient(np.ones(102), np.full(20, 102))
    assert (gradient(np.ones(101), np.full(20, -1))[-1], COUNTS["traces"]) == (20, before)


def test_the_gradient_of_a_loop_is_not_captured_again():
    def decayed(x):
        total = 0.0
        for item in x:
            total = total / 2 + item * item
        return total

    shapes = [(n,) for n in (1001, 1003, 1005)]
    assert captures(ff.grad(decayed), lambda x: 2 * x * 0.5 ** np.arange(len(x))[::-1], shapes) == 0


def test_a_large_program_waits_for_a_size_to_change(monkeypatch):
    monkeypatch.setattr(families, "_MOST_NODES_TO_GUESS", 3)
    shapes = [(n, 20) for n in (501, 503, 505)]
    assert captures(ff.function(smoothed), smoothed, shapes) == 1
    assert captures(ff.function(smoothed), smoothed, shapes, after=2) == 0


def test_any_axis_may_be_the_first_to_change():
    def centred(x):
        return x - x.mean(1, keepdims=True)

    assert captures(ff.function(centred), centred, [(300, 201), (300, 203), (301, 203)]) == 0


def test_a_length_may_cease_to_be_a_multiple_of_another():
    weights = normal(20)

    def plain(x):
        return np.tanh(x @ weights).sum() + (weights * weights).sum()

    assert captures(ff.function(plain), plain, [(4000, 20), (3999, 20)]) == 0


def test_a_family_outlasts_the_regions_that_it_makes(monkeypatch):
    monkeypatch.setattr(region, "_MOST_KEYS", 3)
    assert captures(ff.function(smoothed), smoothed, [(n, 20) for n in range(501, 521, 2)]) == 0


def test_a_gradient_is_not_captured_again():
    gradient = ff.grad(lambda x: np.mean((x - x.mean()) ** 2))
    assert captures(gradient, lambda x: 2 * (x - x.mean()) / x.size, [(n,) for n in (1001, 1003, 905, 777)]) == 0


@pytest.mark.parametrize(
    "plain",
    [
        lambda x: x[:105] * 2,
        lambda x: x + 1 if len(x) % 2 else x - 1,
        lambda x: x * {104: 2, 107: 3}.get(len(x), 1),
        lambda x: x * len(str(x.shape)) * isinstance(len(x), int),
        lambda x: x * sum(range(len(x))),
        lambda x: x / len(x),
        lambda x: x.astype(np.float32) * (np.float32(2) / len(x)),
    ],
)
def test_what_depends_on_a_size_follows_it(plain):
    assert captures(ff.function(plain), plain, [(n,) for n in (101, 102, 103, 104, 107, 128, 99, 9, 1)]) > 0


def test_sizes_that_were_equal_may_differ_or_not_fit():
    outer, add = ff.function(lambda a, b: a[:, None] * b), ff.function(lambda a, b: a + b[50])
    for n, m in (100, 100), (101, 101), (102, 103), (104, 104):
        assert_same(outer(normal(n), normal(m)), normal(n)[:, None] * normal(m))
        assert_same(add(normal(n), normal(m)), normal(n) + normal(m)[50])
    with pytest.raises(IndexError):
        add(normal(40), normal(40))


def test_other_strides_and_dtypes_get_their_own_regions():
    compiled = ff.function(lambda x: x * 2)
    for x in normal(101), normal(102), normal(206)[::2], normal(104)[::-1], normal(105, dtype=np.float32):
        assert_same(compiled(x), x * 2)


def test_a_region_of_a_family_runs_in_any_circumstances():
    compiled = ff.function(lambda x: x[1:] - x.mean())
    for n in 101, 103, 105:
        expected = compiled(x := normal(n))
    assert compiled.profile(x).steps
    with ff.device("/cpu:0"):
        assert_same(compiled(x), expected)
    with ff.GradientTape() as tape:
        tape.watch(watched := ff.constant(x))
        total = compiled(watched).sum()
    assert_same(tape.gradient(total, watched).numpy(), (np.arange(105) > 0) - 104 / 105, atol=1e-14)


def test_variables_are_updated_and_not_kept_alive():
    step = ff.function(lambda total, x: total.assign_add(x.mean()))
    total = ff.Variable(0.0)
    for n in range(101, 111, 2):
        step(total, np.ones(n))
    assert total.numpy() == 5
    alive = weakref.ref(total)
    del total
    gc.collect()
    assert alive() is None


def test_threads_may_bring_new_shapes_at_once():
    compiled = [ff.function(lambda x: x[1:] / x.mean()) for _ in range(3)]

    def check(n):
        assert_same(compiled[n % 3](x := np.arange(float(n))), x[1:] / x.mean())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(100, 160)))

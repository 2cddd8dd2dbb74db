"""A transform that cannot be one graph for all data is traced for the values of each call."""

import numpy as np
import pytest
from helpers import assert_same

import fusedflow as ff
from fusedflow._frontend.tracing import trace
from fusedflow.errors import NoGradientError, PerformanceWarning, TraceError

pytestmark = pytest.mark.filterwarnings("ignore::fusedflow.errors.PerformanceWarning")


def halved(x):
    return x.sum() if x.max() < 1 else 3 * halved(x / 2)


def test_a_recursion_whose_depth_the_data_decides():
    gradient = ff.grad(halved)
    with pytest.warns(PerformanceWarning, match="(?s)traced again for each call.*test_by_value.py") as seen:
        slopes = [gradient(np.array([top, 0.1]))[0] for top in (0.5, 3.0, 20.0, 3.0)]
    assert slopes == [1, 1.5**2, 1.5**5, 1.5**2]
    assert len(seen) == 1


def test_transforms_nest_round_it():
    def square(x):
        return halved(x * x)

    x = np.array([1.5, 0.5])
    assert_same(ff.hessian(square)(x), 4.5 * np.eye(2))
    assert ff.jvp(square, [x], [np.ones(2)])[1] == 9
    assert_same(ff.vjp(square, x)[1](2.0)[0], 9 * x)


def test_effects_happen_once(capsys):
    def noisy(x, rng, log):
        x *= rng.integers(2, 9)
        print("step")
        log.append(len(log))
        return halved(x)

    ours, theirs = ((np.array([2.0, 1.0]), np.random.default_rng(0), []) for _ in range(2))
    assert ff.value_and_grad(noisy)(*ours)[0] == noisy(*theirs)
    assert capsys.readouterr().out == "step\n" * 2
    assert_same(ours[0], theirs[0])
    assert ours[1].random() == theirs[1].random()
    assert ours[2] == [0]


def test_no_derivative_is_lost_to_a_value_that_is_known():
    for leak in (
        lambda x: float(str(float(x[0]))),
        lambda x: sum({x[0], x[1]}),
    ):
        with pytest.raises((NoGradientError, TraceError)):
            ff.grad(lambda x, leak=leak: halved(x) + leak(x))(np.array([2.0, 1.0]))


def test_too_many_values_are_refused_with_the_first_cause(monkeypatch):
    monkeypatch.setattr(trace, "_MOST_KEPT_BYTES", 10_000)
    with pytest.raises(TraceError, match=r"test_by_value\.py") as raised:
        ff.grad(halved)(np.full(1000, 99.0))
    assert "memory" not in str(raised.value)


@pytest.mark.parametrize("leak", [lambda c: float(f"{c:.17g}"), lambda c: next(iter({c: 0}))])
def test_nor_is_that_of_a_python_float(leak):
    with pytest.raises(NoGradientError):
        ff.grad(leak)(2.5)


def test_an_int_that_outgrows_a_kernel():
    def congruential(x, steps):
        state = 1
        for step in range(steps):
            state *= 1_000_003
            x[step % 2] *= 1 + state % 7 / 8
        return x.sum()

    gradient = ff.grad(congruential)
    for steps in (2, 40, 3):
        slope = gradient(ours := np.ones(2), steps)
        congruential(theirs := np.ones(2), steps)
        assert_same(ours, theirs)
        np.testing.assert_allclose(slope, theirs, rtol=1e-14)


@pytest.mark.parametrize("layout", [np.array, np.asfortranarray, lambda m: m[::-1].copy()[::-1]])
def test_a_line_that_overwrites_its_source_does_so_as_in_numpy(layout):
    def moved(m, places):
        m[places[0]] = m[:, places[1]]
        return np.sum(m * m)

    gradient = ff.value_and_grad(moved)
    for places in np.ndindex(4, 4):
        ours, theirs = (layout(np.arange(16.0).reshape(4, 4)) for _ in range(2))
        value, slope = gradient(ours, np.array(places))
        assert value == moved(theirs, places)
        assert_same(ours, theirs)
        np.testing.assert_array_equal(
            slope.ravel(), 2 * np.arange(16) * np.bincount(theirs.astype(int).ravel(), minlength=16)
        )


def test_a_mistake_in_a_loop_counts_only_if_that_runs():
    def total(x, counts):
        result = x.sum()
        for _ in range(counts[0]):
            result += x[1:] @ x
        return result

    gradient = ff.grad(total)
    assert_same(gradient(np.ones(3), np.array([0])), np.ones(3))
    with pytest.raises(ValueError, match=r"(?s)cannot multiply.*x\[1:\] @ x"):
        gradient(np.ones(3), np.array([50]))


@pytest.mark.filterwarnings("error")
def test_a_window_that_is_assigned_to_itself_is_no_overlap():
    def bumped(x, places):
        y = x * 1
        y[places[0] : places[0] + 2] += 3
        return np.sum(y * y)

    given = np.ones(5), np.array([1])
    assert ff.function(bumped, strict=True)(*given) == 35
    assert ff.grad(bumped)(*given).tolist() == [2, 8, 8, 2, 2]


def test_a_window_that_an_end_clips():
    def energy(x):
        total = 0.0
        for i in range(len(x)):
            total += np.sum(abs(np.fft.fft(x[i : i + 4], norm="ortho")) ** 2)
        return total

    x = np.arange(1.0, 41)
    assert_same(ff.grad(energy)(x), 2 * x * np.minimum(x, 4), 1e-12)
    with pytest.raises(IndexError):
        ff.grad(lambda x, k: energy(x) + x[k[0]])(x, np.array([40]))


def test_unique_keeps_its_derivative_where_values_are_known():
    def weighted(x):
        rows, counts = np.unique(x, return_counts=True, axis=0)
        return (rows.T * counts).sum() + np.unique(x).sum() + np.unique(x[:0]).sum()

    x = np.array([[3.0, 4], [1, 2], [3, 4]])
    with ff.GradientTape() as tape:
        tape.watch(watched := ff.constant(x))
        total = weighted(watched)
    gradient = tape.gradient(total, watched).numpy()
    assert (gradient[1].tolist(), (gradient[0] + gradient[2]).tolist()) == ([2, 2], [3, 3])
    by_value = ff.grad(lambda x: halved(x) * 0 + np.multiply(*np.unique(x, return_counts=True)).sum())(x)
    assert (by_value[1].tolist(), (by_value[0] + by_value[2]).tolist()) == ([1, 1], [2, 2])

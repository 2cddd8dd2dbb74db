"""Derivatives and vmap of Python's own loops and branches."""

import math
import tracemalloc

import numpy as np
import pytest
from helpers import normal

import fusedflow as ff
from asv_benchmarks.gradient_race import PROGRAMS, objective


def copies(args):
    return [x.copy() if isinstance(x, np.ndarray) else x for x in args]


def check(function, *args, argnums=(0,), step=1e-6):
    """Compares both modes with a central difference of the plain function."""
    directions = [normal(*np.shape(args[at]), seed=at + 7) if np.ndim(args[at]) else 0.7 for at in argnums]

    def of_floats(*floats):
        given = dict(zip(argnums, floats, strict=True))
        return function(*copies(given.get(at, x) for at, x in enumerate(args)))

    def shifted(by):
        return of_floats(*(args[at] + by * direction for at, direction in zip(argnums, directions, strict=True)))

    value, gradients = ff.value_and_grad(function, argnums)(*copies(args))
    reverse = sum(np.sum(g * direction) for g, direction in zip(gradients, directions, strict=True))
    np.testing.assert_allclose(value, shifted(0), rtol=1e-10)
    np.testing.assert_allclose(reverse, (shifted(step) - shifted(-step)) / (2 * step), rtol=2e-6)
    np.testing.assert_allclose(ff.jvp(of_floats, [args[at] for at in argnums], directions)[1], reverse, rtol=1e-10)
    return gradients


def newton_root(x):
    guess = x
    while abs(guess * guess - x) > 1e-13 * x:
        guess = (guess + x / guess) / 2
    return guess


def first_passage(x):
    total = 1.0
    for value in x:
        if value < -1.5:
            continue
        total = math.sin(total * value) + 1.5
        if total > 2.49:
            return total**2
    return total


def elimination(a):
    for k in range(len(a)):
        for i in range(k + 1, len(a)):
            a[i, k:] -= a[i, k] / a[k, k] * a[k, k:]
    return np.sum(np.log(np.abs(np.diag(a))))


def sift(x):
    for i in range(1, len(x)):
        j = i
        while j > 0 and x[j - 1] > x[j]:
            x[j - 1], x[j] = x[j] * math.cos(x[j - 1] / 9), x[j - 1]
            j -= 1
    return x @ np.arange(len(x))


def ragged_rows(x):
    total = 0.0
    for i in range(1, len(x)):
        weights = np.exp(x[:i] * x[i] / 9)
        x[i] = math.tanh(np.sum(weights * x[:i]) / weights.sum() + x[i])
        total += x[i] ** 2
    return total


def masked(x):
    for _ in range(20):
        kept = x[x > x.mean()]
        x = np.sin(x * np.sort(kept)[0]) + x / 2
    return x.sum()


def rotations(x):
    z = 1 + 0j
    for value in x:
        z = z * complex(math.cos(value), math.sin(value) / 2) + 0.1
    return abs(z)


def small_solves(x):
    state = np.ones(3)
    for row in x.reshape(-1, 3):
        state = np.linalg.solve(np.outer(row, state) / 9 + 2 * np.eye(3), state + row)
    return state @ state


def nested_rows(a):
    total = 0.0
    for i in range(len(a)):
        row = a[i]
        for j in range(1, len(row)):
            if row[j] > 0:
                total += row[j] * a[j][i] * a.T[1:][j - 1, i]
    return total


def appended(x):
    peaks = []
    for i in range(1, len(x) - 1):
        if x[i - 1] < x[i] > x[i + 1]:
            peaks.append(x[i] * x[i - 1])
    return np.sum(np.array(peaks) ** 2)


CASES = {
    newton_root: 7.3,
    first_passage: normal(60),
    elimination: normal(20, 20) + 9 * np.eye(20),
    sift: normal(40),
    ragged_rows: normal(40),
    masked: normal(30),
    rotations: normal(25),
    small_solves: normal(60),
    nested_rows: normal(20, 20),
    appended: normal(300),
}


@pytest.mark.parametrize("function", CASES)
def test_loops_agree_with_finite_differences(function):
    check(function, CASES[function])


@pytest.mark.parametrize("budget", [1, 900])
@pytest.mark.parametrize("function", [newton_root, first_passage, elimination, sift])
def test_checkpoints_give_the_same_gradient(function, budget):
    expected = ff.grad(function)(*copies([CASES[function]]))
    with ff.options(gradient_memory=budget):
        np.testing.assert_allclose(ff.grad(function)(*copies([CASES[function]])), expected, rtol=1e-11, atol=1e-14)


@pytest.mark.parametrize("budget", [64, 4096], ids=["logged on the way back", "logged at first"])
def test_any_number_of_trips_runs_one_plan_through_all_levels_of_checkpoints(budget):
    def decay(x, steps):
        for _ in range(steps):
            x = math.sin(x)
        return x

    with ff.options(gradient_memory=budget):
        gradient = ff.grad(decay)
        gradient(1.0, 2)
        before = ff.stats().traces
        for steps in (1, 3, 4, 5, 16, 17, 64, 100, 256, 257, 1001, 70_000):
            x, expected = 1.0, 1.0
            for _ in range(steps):
                x, expected = math.sin(x), expected * math.cos(x)
            assert gradient(1.0, steps) == pytest.approx(expected, rel=1e-12)
    assert ff.stats().traces == before


@pytest.mark.parametrize("name", ["tridiagonal_solve", "time_warp", "neighbour_softmax", "runge_kutta", "cholesky"])
def test_raced_programs_agree_with_finite_differences_of_their_compiled_selves(name):
    assert objective(name).error() < 1e-6
    assert name in PROGRAMS


def test_a_number_that_an_untaken_branch_would_use_adds_no_nan():
    def energy(x):
        total = 0.0
        for i in range(len(x)):
            for j in range(len(x)):
                distance = np.sqrt(np.sum((x[i] - x[j]) ** 2))
                if distance > 0:
                    total += 1 / distance
        return total

    check(energy, normal(20, 3))

    def guarded(x):
        root = np.sqrt(x)
        return root * 2 if x > 0 else x * 3

    assert ff.grad(guarded)(np.float64(0)) == 3


def test_branches_outside_loops_write_in_place():
    def clipped(x, y):
        if x.sum() > 0:
            y[1:] *= x[:-1]
            if y[2] > 0:
                return np.sum(y**3)
        else:
            x[0] = y[0] ** 2
        return x @ y

    for x, y in ((1, 1), (1, -1), (-1, 1)):
        check(clipped, x * np.arange(1.0, 5), y * np.arange(2.0, 6), argnums=(0, 1))


def test_derivatives_nest_in_any_order():
    x = 7.3
    second = -0.25 * x**-1.5
    assert ff.grad(ff.grad(newton_root))(x) == pytest.approx(second)
    assert ff.jvp(ff.grad(newton_root), (x,), (1.0,))[1] == pytest.approx(second)
    assert ff.grad(lambda x: ff.jvp(newton_root, (x,), (1.0,))[1])(x) == pytest.approx(second)
    a = normal(5, 5) + 9 * np.eye(5)
    inverse = np.linalg.inv(a)
    np.testing.assert_allclose(
        ff.hessian(elimination)(a.copy()), -np.einsum("jk,li->ijkl", inverse, inverse), atol=1e-12
    )


def test_a_jacobian_through_a_loop():
    def smoothed(x):
        y = np.zeros(len(x))
        for i in range(1, len(x)):
            y[i] = 0.5 * y[i - 1] + x[i] ** 2
        return y

    x, at = normal(20), np.arange(20)
    expected = np.tril(0.5 ** (at[:, None] - at)) * 2 * x * (at > 0)
    np.testing.assert_allclose(ff.jacobian(smoothed)(x), expected)


def test_vmap_runs_a_scalar_program_in_lanes_and_on_threads():
    x = np.geomspace(1e-3, 1e9, 20_000)
    roots = ff.vmap(newton_root)
    np.testing.assert_allclose(roots(x), np.sqrt(x), rtol=1e-13)
    assert "threaded, vectorized" in str(roots.explain(x))
    np.testing.assert_allclose(ff.vmap(ff.grad(newton_root))(x), 0.5 / np.sqrt(x), rtol=1e-9)
    np.testing.assert_allclose(ff.grad(lambda x: roots(x).sum())(x), 0.5 / np.sqrt(x), rtol=1e-9)


def test_vmap_keeps_each_lanes_writes_and_checks():
    x = normal(9, 40)
    plain, ours = x.copy(), x.copy()
    np.testing.assert_allclose(ff.vmap(sift)(ours), [sift(row) for row in plain])
    np.testing.assert_allclose(ours, plain)

    def positive(x):
        for value in x:
            if value < 0:
                raise ValueError(f"{value} is negative")
        return x.sum()

    np.testing.assert_allclose(ff.vmap(positive)(abs(x)), abs(x).sum(1))
    for transformed in (ff.vmap(positive), lambda x: ff.grad(positive)(x[0])):
        with pytest.raises(ValueError, match="test_loop_derivatives"):
            transformed(x)


def test_tapes_and_vjp_follow_loops():
    x = CASES[first_passage]
    (expected,) = check(first_passage, x)
    np.testing.assert_allclose(ff.vjp(first_passage, x)[1](1.0)[0], expected)
    w = ff.Variable(0.3)

    @ff.function(strict=True)
    def powers(steps):
        total = np.float64(1)
        for _ in range(steps):
            total = total * w
        return total

    @ff.function(strict=True)
    def inside(steps):
        with ff.GradientTape() as tape:
            y = powers(steps)
        return tape.gradient(y, w)

    with ff.GradientTape() as tape:
        y = powers(30)
    assert [float(tape.gradient(y, w)), float(inside(30))] == pytest.approx([30 * 0.3**29] * 2, rel=1e-12, abs=0)


def test_a_pullback_called_in_a_loop_still_reaches_its_sources():
    @ff.function
    def rows(x):
        _, pullback = ff.vjp(lambda x: np.cumsum(x**2), x)
        found = np.zeros((20, 20))
        for i in range(20):
            found[i] = pullback(np.eye(20)[i])[0]
        return found

    x = normal(20)
    np.testing.assert_allclose(rows(x), np.tril(np.ones((20, 20))) * 2 * x)


def test_a_gradient_within_a_native_loop():
    def descend(x):
        for _ in range(50):
            x = x - 0.01 * ff.grad(first_passage)(x)
        return x

    x = CASES[first_passage]
    np.testing.assert_allclose(ff.function(descend, strict=True)(x), descend(x), rtol=1e-9)


def test_draws_are_made_once_and_differentiated_along_their_path():
    def price(volatility, rng, paths):
        total = 0.0
        for _ in range(paths):
            spot = 1.0
            for _ in range(20):
                spot *= math.exp(volatility * rng.normal() / 5)
            total += max(spot - 1, 0.0)
        return total / paths

    ours, plain = np.random.default_rng(3), np.random.default_rng(3)
    low, high = (price(0.2 + step, np.random.default_rng(3), 200) for step in (-1e-7, 1e-7))
    with ff.options(gradient_memory=64):
        value, vega = ff.value_and_grad(price)(0.2, ours, 200)
    assert (value, vega) == pytest.approx((price(0.2, plain, 200), (high - low) / 2e-7), rel=1e-6)
    assert ours.random() == plain.random()


@pytest.mark.parametrize("options", [{"jit": False}, {"check_nans": True}])
def test_the_interpreter_differentiates_loops_too(options):
    expected = ff.grad(sift)(CASES[sift].copy())
    with ff.options(**options):
        np.testing.assert_allclose(ff.grad(sift)(CASES[sift].copy()), expected)


def test_row_updates_keep_only_the_rows():
    def updated(a):
        for i in range(1, len(a)):
            a[i] = np.tanh(a[i - 1] * a[i])
        return a[-1].sum()

    a, gradient = normal(300, 300), ff.grad(updated)
    gradient(a.copy())
    tracemalloc.start()
    result = gradient(a)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - result.nbytes < 2.1 * a.nbytes


def test_the_backward_sweep_is_vectorized_and_threaded():
    program = objective("coulomb_energy")
    loops = [text for _, text in program.gradient.explain(*program.arguments()).loops]
    assert sum("threaded" in text for text in loops) == sum("vectorized" in text for text in loops) == 2


def stretched(x, n, m):
    for k in n, m:
        x[:4] *= x[2 : 2 + k]
    return np.sum(x[:n] * np.sin(x[4 : 4 + m])) + np.sum(x)


def test_a_length_that_is_one_only_at_run_time_broadcasts():
    for n, m in np.array([[4, 4], [1, 4], [4, 1], [1, 1]]):
        check(lambda x, lengths: stretched(x, lengths[0], lengths[1]), normal(9), np.array([n, m]))
    gradient = ff.grad(lambda x, k: np.sum(x[: k[0]] * x[: k[1]]) + x[: k[2]] @ x[:3])
    for lengths in ([2, 3, 3], [1, 3, 1]):
        with pytest.raises(ValueError, match="operands"):
            gradient(normal(9), np.array(lengths))


def test_an_array_of_a_list_that_ends_in_an_int():
    def rectified(x):
        return np.sum(np.array([max(value, 0) for value in x]) ** 2)

    x = np.linspace(1, -1, 300)
    np.testing.assert_allclose(ff.grad(rectified)(x), 2 * np.maximum(x, 0))


def decay(rate, steps, is_loud=False):
    value, values = np.ones(20), []
    for step in range(steps):
        value = value * rate
        values.append(value)
        if is_loud and step == 0:
            print("once")
    return np.sum(np.array(values))


def slope_of_decay(rate, steps):
    return 20 * sum(step * rate ** (step - 1) for step in range(1, steps + 1))


def test_a_list_costs_memory_by_its_length():
    gradient = ff.grad(decay)
    gradient(0.9, 50)
    tracemalloc.start()
    found, peak = gradient(0.9, 60), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == pytest.approx(slope_of_decay(0.9, 60))
    assert peak < 1 << 24  # The logs take half of that.


def test_a_list_that_outgrows_its_room_repeats_no_effect(capsys):
    def descend(rate, calls, rng):
        calls += 1
        return ff.grad(decay)(rate, 5000), rng.random()

    calls, rng = np.zeros(1), np.random.default_rng(0)
    found = ff.function(descend, strict=True)(0.999, calls, rng)
    assert (*found, calls[0]) == pytest.approx((slope_of_decay(0.999, 5000), np.random.default_rng(0).random(), 1))
    assert ff.grad(decay)(0.999, 5000, True) == pytest.approx(found[0])
    assert capsys.readouterr().out == "once\n"

"""`cond`, `scan`, `fori_loop` and `while_loop`, against the same loops in Python."""

import io
import signal
import threading
import time

import numpy as np
import pytest
from helpers import assert_same, normal

import fusedflow as ff
import fusedflow.numpy as fnp
from fusedflow.testing import check_op


@pytest.fixture(params=[True, False], ids=["compiled", "on NumPy"])
def jit(request):
    with ff.options(jit=request.param):
        yield


class Python:
    """Reference implementations of the control flow functions, in plain Python."""

    @staticmethod
    def scan(body, carry, xs=None, length=None, reverse=False):
        ys = []
        for x in (xs if xs is not None else [None] * length)[:: -1 if reverse else 1]:
            carry, y = body(carry, x)
            ys.append(np.copy(y))
        return carry, np.stack(ys[:: -1 if reverse else 1])

    @staticmethod
    def fori_loop(lower, upper, body, carry):
        for i in range(lower, upper):
            carry = body(np.int64(i), carry)
        return carry

    @staticmethod
    def while_loop(cond_fn, body, carry, max_steps=None):
        while cond_fn(carry):
            carry = body(carry)
        return carry

    @staticmethod
    def cond(pred, true_fn, false_fn, *operands):
        return (true_fn if pred else false_fn)(*operands)


def lorenz(on, state, rates):
    def step(s, _):
        slope = np.zeros_like(s)
        slope[0], slope[1], slope[2] = rates[0] * (s[1] - s[0]), s[0] * (rates[1] - s[2]) - s[1], s[0] * s[1]
        return s + 0.01 * slope, s[0]

    return on.scan(step, state, length=9)


def recurrent(on, weights, xs):
    def step(hidden, x):
        hidden = np.tanh(hidden @ (weights / 4).T + x)
        return hidden, hidden.sum()

    return on.scan(step, xs[0], xs[:, ::-1], reverse=True)


def filtered(on, noise, data):
    def step(state, y):
        mean, covariance = state
        covariance = noise @ covariance @ noise.T / 9 + np.eye(3)
        gain = covariance[:, 0] / (covariance[0, 0] + 1)
        return (mean + gain * (y - mean[0]), covariance - np.outer(gain, covariance[0])), mean[0]

    (mean, covariance), predictions = on.scan(step, (noise[0], noise @ noise.T), data)
    return mean, covariance, predictions


def swapping(on, a, b):
    return on.fori_loop(0, 5, lambda i, c: (c[1], c[0][::-1] + c[1] * i, c[2]), (a, b, a))


def gauss_seidel(on, u, source):
    def relax(i, j, u):
        u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]) + source[i, j]
        return u

    rows, columns = u.shape
    return u, on.fori_loop(
        1, rows - 1, lambda i, u: on.fori_loop(1, columns - 1, lambda j, u: relax(i, j, u), u), u.copy()
    )


def diffusion(on, u, rate):
    def step(i, u):
        u[1:-1] += rate * np.diff(u, 2)
        u[0] = u[2 * i : 2 * i + 3].mean()
        return u

    return on.fori_loop(0, 4, step, u.copy())


def newton(on, target):
    return on.while_loop(
        lambda x: (abs(x * x - target**2 - 1) > 1e-13).any(), lambda x: (x + (target**2 + 1) / x) / 2, target**2 + 1, 12
    )


def branching(on, x, w):
    def bump(i, x):
        def lift(x):
            x[i] = np.log(x[i]) * w[i]
            return x

        return on.cond(x[i] > 0, lift, lambda x: x, x)

    total = on.cond(x[0] > x[1], lambda: (w @ w, x), lambda: (2.0, w * x))
    return *total, on.fori_loop(0, len(x), bump, x.copy())


def with_lapack(on, a, b):
    return on.scan(lambda x, row: (np.linalg.solve(a + 4 * np.eye(3), x + row), np.sort(x)), b[0], b)


def with_complex(on, z):
    return on.scan(lambda w, x: (w * np.exp(1j * x), abs(w.sum())), z + 0j, z)


PROGRAMS = [
    (lorenz, normal(3), normal(2)),
    (recurrent, normal(4, 4), normal(6, 4)),
    (recurrent, normal(40, 40), normal(3, 40)),
    (filtered, normal(3, 3), normal(5)),
    (swapping, normal(11), normal(11, seed=1)),
    (gauss_seidel, normal(3, 9), normal(3, 9, seed=1)),
    (diffusion, normal(30), np.float64(0.2)),
    (newton, normal(4)),
    (branching, normal(6), normal(6, seed=1)),
    (branching, -normal(6), normal(6, seed=1)),
    (with_lapack, normal(3, 3), normal(4, 3)),
    (with_complex, normal(4)),
]
NAMES = [case[0].__name__ for case in PROGRAMS]


@pytest.mark.parametrize("case", PROGRAMS, ids=NAMES)
def test_values_and_rules(case):
    program, *args = case

    def function(*args):
        return program(ff, *args)

    assert_same(ff.function(function)(*args), program(Python, *args), rtol=1e-12, atol=1e-14)
    function.name, function.gradient, function.jvp = program.__name__, True, True
    check_op(function, *args)


@pytest.mark.parametrize("case", PROGRAMS[:-2], ids=NAMES[:-2])
def test_a_small_loop_and_its_gradient_run_natively(case):
    program, *args = case

    def total(*args):
        results = program(ff, *args)
        return sum(np.sum(y**2) for y in (results if isinstance(results, tuple) else [results]))

    for function in (ff.function(total), ff.grad(total, range(len(args)))):
        report = function.explain(*args)
        assert report.steps == report.kernels, report


def test_a_large_body_runs_as_a_plan_of_its_own():
    u = normal(400_000)
    compiled = ff.function(lambda u: diffusion(ff, u, 0.2))
    assert_same(compiled(u), diffusion(Python, u, 0.2), rtol=1e-12)
    assert "works on large arrays" in str(compiled.explain(u))
    pair = ff.function(lambda a, b: swapping(ff, a, b))
    grid = normal(600, 700)
    assert_same(pair(grid.T, 2 * grid.T), swapping(Python, grid.T, 2 * grid.T))


def test_the_length_is_no_part_of_the_code():
    def totals(xs):
        return ff.scan(lambda c, x: (c + x, c), 0.0, xs)

    totals(np.ones(50))
    before = ff.stats().kernels_compiled
    assert_same(totals(np.ones(777))[1], np.arange(777.0))
    assert ff.stats().kernels_compiled == before
    assert len(ff.function(totals).explain(np.ones(777)).steps) == 1


@pytest.mark.usefixtures("jit")
def test_nests_numbers_and_no_steps():
    single = np.ones(3, np.float32)
    carry, ys = ff.scan(
        lambda c, x: ({"n": c["n"] + 1, "sum": c["sum"] + x[0]}, (x[1], None)), {"sum": 0, "n": 0}, [single, 2 * single]
    )
    assert_same([carry["sum"], carry["n"], ys[0]], [np.float32(3), np.int64(3), 2 * single])
    assert ys[1] is None
    assert_same(
        ff.scan(lambda c, x: (c + x, x > 0), single, np.ones((0, 3), np.float32)), (single, np.ones((0, 3), bool))
    )
    assert ff.while_loop(lambda t: t < 10, lambda t: 2 * t, 0.75) == 12
    assert ff.while_loop(lambda t: t < 0, lambda t: 2 * t, 3) == 3
    assert ff.fori_loop(3, 1, lambda i, c: c + i, 7) == 7
    assert ff.function(lambda n: ff.fori_loop(1, n, lambda i, c: c * i, 1))(np.int32(6)) == 120
    assert_same(ff.function(lambda p: ff.cond(p, lambda: 1, lambda: single[0]))(np.True_), np.float32(1))


@pytest.mark.usefixtures("jit")
def test_variables_in_bodies():
    calls, weight = ff.Variable(0), ff.Variable(2.0)

    def step(total, x):
        ff.cond(x > 0, lambda: calls.assign_add(1), lambda: 0)
        return total + weight * x * calls, None

    xs = np.array([1.0, -1, 3])
    with ff.GradientTape() as tape:
        total, _ = ff.scan(step, 0.0, xs)
    assert (total.numpy(), calls.numpy(), tape.gradient(total, weight).numpy()) == (12, 2, 6)
    ff.while_loop(lambda _: calls < 5, lambda _: calls.assign_add(2), 0)
    assert calls.numpy() == 6
    with pytest.raises(IndexError):
        ff.fori_loop(0, 4, lambda i, c: c + calls.assign_add(1) * ff.constant(xs)[i], 0.0)
    assert calls.numpy() == 6


def test_in_a_graph():
    with ff.Session() as session:
        xs, steps = ff.placeholder(ff.float64, (None,)), ff.Variable(0)
        last, totals = ff.scan(lambda c, x: (c * x + 0 * steps.assign_add(1), c), 1.0, xs)
        session.run(ff.global_variables_initializer())
        assert totals.shape == (None,)
        assert_same(
            session.run([totals, *ff.gradients(last, xs)], {xs: [2, 3, 4]}),
            [np.array([1.0, 2, 6]), np.array([12.0, 8, 6])],
        )
        assert session.run(steps) == 3


@pytest.mark.usefixtures("jit")
def test_effects_happen_once_and_in_order():
    printed = io.StringIO()

    def noisy(x):
        def step(i, x):
            ff.print(i, end="", file=printed)
            ff.cond(x > 2, lambda: ff.print("!", end="", file=printed), lambda: None)
            return 2 * x

        x = ff.fori_loop(0, 3, step, x)
        ff.print(".", end="", file=printed)
        return x

    assert ff.grad(noisy)(1.0) == 8
    assert_same(ff.vmap(noisy)(np.array([1.0, 2.0])), np.array([8.0, 16]))
    assert printed.getvalue() == "012!." + "01!2!!."


@pytest.mark.usefixtures("jit")
def test_a_mapped_branch_runs_only_on_its_own_rows():
    def grow(t):
        return ff.cond(t > 0, lambda: ff.while_loop(lambda t: t < 8, lambda t: 2 * t, t, 9), lambda: 0.0)

    for rows, expected, slopes in (([3.0, -1], [12.0, 0], [4.0, 0]), ([-1.0, 0], [0.0, 0], [0.0, 0])):
        assert ff.vmap(grow)(np.array(rows)).tolist() == expected
        assert ff.grad(lambda t: ff.vmap(grow)(t).sum())(np.array(rows)).tolist() == slopes
    table = ff.constant([5.0, 6])
    assert ff.vmap(lambda i: ff.cond(i < 2, lambda: table[i], lambda: -1))(np.array([9, 1])).tolist() == [-1, 6]
    root = ff.vmap(ff.grad(lambda t: ff.cond(t > 0, np.sqrt, lambda t: t, t)))
    assert root(np.array([4.0, -1])).tolist() == [0.25, 1]


def test_a_step_costs_what_it_touches():
    def running(x):
        def step(i, y):
            y[i] = ff.cond(x[i] > 0, lambda: y[i - 1] + x[i], lambda: 0.0)
            return y

        return ff.fori_loop(1, len(x), step, fnp.zeros(len(x)))

    # With a copy at each step, either would move 10**13 bytes.
    x = np.ones(10**6)
    assert ff.function(running)(x)[-1] == len(x) - 1
    slopes = ff.grad(lambda m: ff.fori_loop(0, 500_000, lambda i, c: c + m[0, i] * m[:, i].sum(), 0.0))
    assert (slopes(x.reshape(2, -1)) == [[3], [1]]).all()


@pytest.mark.timeout(120, method="thread")
def test_an_endless_loop_lets_threads_run_and_can_be_interrupted():
    inner = ff.function(lambda x, end: ff.fori_loop(0, 2, lambda i, x: ff.while_loop(lambda x: x < end, np.sin, x), x))
    assert inner(1.0, 0.0) == 1
    interrupter = threading.Thread(target=lambda: (time.sleep(0.2), signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        interrupter.start()
        inner(1.0, 2.0)
    assert inner(1.0, 0.0) == 1


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: ff.scan(lambda c, x: c + x, 0.0, x), TypeError, "must return a pair"),
        (lambda x: ff.scan(lambda c, _: (c, c), 0.0, x, 4), ValueError, "one length"),
        (lambda x: ff.fori_loop(0, 2, lambda i, c: c[1:], x), ValueError, r"starts as float64\[3\].*float64\[2\]"),
        (lambda x: ff.fori_loop(0, 2, lambda i, c: c + x, 0.0), ValueError, r"starts as float64\[\].*float64\[3\]"),
        (lambda x: ff.fori_loop(0, 2, lambda i, c: c + 0.5, x > 0), TypeError, "keep its shape and dtype"),
        (lambda x: ff.fori_loop(0, 2, lambda i, c: (c, c), x), TypeError, "structure"),
        (lambda x: ff.fori_loop(0, 2, lambda i, c: x.fill(0), None), TypeError, "a loop does not carry"),
        (lambda x: ff.fori_loop(0, 2.5, lambda i, c: c, x), TypeError, "must be integers"),
        (lambda x: ff.cond(x > 0, lambda: 1, lambda: 2), ValueError, "must be a scalar"),
        (lambda x: ff.cond(x[0] > 0, lambda: x, lambda: 2), ValueError, r"shapes \(3,\) and \(\)"),
        (lambda x: ff.while_loop(lambda t: t < 99, lambda t: t + 1, x[0], 5), ValueError, "more than max_steps=5"),
    ],
)
def test_mistakes(mistake, error, message):
    with pytest.raises(error, match=rf"(?s){message}.*test_control.py"):
        ff.function(mistake)(np.ones(3))


def test_a_python_int_promotes_as_in_a_python_loop():
    def hashed(on, xs):
        return on.scan(lambda c, x: ((c * 31) ^ x, x), 0, xs)[0]

    for dtype in (np.uint8, np.uint32, np.uint64):
        xs = np.arange(100, 120, dtype=dtype)
        with np.errstate(over="ignore"):
            assert_same(hashed(ff, xs), hashed(Python, xs))
    with pytest.raises(OverflowError):
        ff.scan(lambda c, x: (x, c), 300, np.arange(3, dtype=np.uint8))


def test_a_swap_copies_nothing():
    def swap(i, a):
        a[i], a[i - 1] = a[i - 1], a[i]
        return a

    x = np.arange(1e6)
    assert_same(ff.fori_loop(1, len(x), swap, x), np.roll(x, -1))


def test_a_branch_that_is_not_taken_raises_nothing():
    x = np.arange(3.0)
    untaken = ff.function(lambda p, k: ff.cond(p, lambda: x.sum() + ff.constant(2) ** k, lambda: x.sum()))
    assert untaken(np.False_, -1) == 3
    with pytest.raises(ValueError, match="negative integer powers"):
        untaken(np.True_, -1)
    never = ff.function(lambda n, a: ff.fori_loop(0, n, lambda _, c: c + a[a > 5].max(), np.float16(0)))
    assert never(np.int64(0), x.astype("f2")) == 0


def test_a_mapped_loop_over_no_lanes():
    def count(i):
        return ff.while_loop(lambda c: c < 2, lambda c: c + ff.constant([1, 1, 1])[c], i)

    assert_same(ff.vmap(count)(np.zeros(0, int)), np.zeros(0, int))


def test_long_bodies_meet_no_recursion_limit():
    def loss(w):
        for _ in range(1100):
            w = w[::-1]
        return ff.scan(lambda c, _: (sum([w] * 1100, c), None), np.ones(20), None, 2)[0].sum()

    with ff.options(jit=False):
        assert_same(ff.grad(loss)(np.ones(20)), np.full(20, 2200.0))
    assert ff.function(loss).explain(np.ones(20)).kernels

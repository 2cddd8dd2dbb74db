"""Python's loops and branches as native code: they compile whole, and behave as they do in Python."""

import copy
import itertools
import math
import traceback
from unittest import mock

import numpy as np
import pytest
from helpers import assert_same, normal

import fusedflow as ff
from fusedflow._jit.fallback import Fallback

X, M = normal(301), normal(40, 40)
K = np.random.default_rng(0).integers(0, 301, 301)


def agrees(function, *args, rtol=1e-12):
    """Compares a function, compiled whole, with the plain one: its result, and what it leaves in its arguments."""
    ours, theirs, compiled = copy.deepcopy(args), copy.deepcopy(args), ff.function(function, strict=True)
    report = compiled.explain(*ours)
    assert all(step in report.kernels for step in report.steps if step.bytes_written), report
    actual, expected = compiled(*ours), function(*theirs)
    assert type(actual) is type(expected)
    assert_same([actual, *ours], [expected, *theirs], rtol=rtol, atol=rtol)
    return compiled


def first_above(x, level):
    for place, value in enumerate(x):
        if value > level:
            return place
    return None


def iterators(x, k):
    total = 0.0
    for a, b in zip(x, reversed(x)):  # noqa: B905
        total += a * b
    for i in reversed(range(3, len(x), 7)):
        total = total / 2 + x[i]
    for i, j in np.ndindex(20, 15):
        total += x[15 * i + j] * j
    for i, j in itertools.product(range(30), range(k[0] % 5 + 20)):
        total -= x[i + j]
    return total


def jumps(x, k):
    found = []
    for i in range(len(x)):
        if x[i] < 0 or not 10 <= k[i] < 290:
            continue
        for j in range(i):
            if k[j] == k[i] and x[j] > 0:
                break
        else:
            found.append(i if x[i] < 1 else -i)
    return found


def collatz(_, k):
    longest = (0, 0)
    for start in k:
        number, steps = int(start) + 1, 0
        while number != 1:
            number = 3 * number + 1 if number & 1 else number >> 1
            steps += 1
        if steps > longest[0]:
            longest = steps, int(start)
    return longest


def comprehensions(x, k):
    squares = [x[i] ** 2 for i in range(len(x)) if k[i] % 3]
    return np.array(squares), sum(v for v in x if v > 0), any(v > 2.5 for v in x), max(abs(v) for v in x)


def helpers(x, _):
    return np.array([first_above(x, level) or -1 for level in np.linspace(0, 4, 200)])


def ragged_slices(x, k):
    starts, result = np.minimum(k, 250), np.zeros(len(x))
    for i in range(1, len(x)):
        part = x[starts[i] : starts[i] + i]
        result[i] = x[:i] @ x[-i:] + np.exp(part).max() + part.std() + x[k[:i]].sum()
        result[i // 2 : i] *= 0.5
    return result


def overlapping_slices(x, _):
    for i in range(2, len(x)):
        x[1:i] = x[: i - 1]
        x[:i] += x[:i][::-1] / 8


def swapped_buffers(x, _):
    new = x.copy()
    for _ in range(101):
        new[1:-1] = (x[:-2] + x[2:]) / 2
        x, new = new, x
    return x


def stack_machine(_, k):
    stack, total = [], 0
    for value in k:
        while stack and stack[-1] < value:
            total += stack.pop()
        stack.append(value)
    return total, stack


def hashes(_, k):
    state, out = 0x9E3779B9, np.empty(len(k), np.uint32)
    for i in range(len(k)):
        state = (state * 0xCC9E2D51 * 0x1B873593 + int(k[i])) & 0xFFFFFFFF
        state ^= (state << 40 ^ -state * state) % 2**32
        out[i] = state
    return out, state


def insertion_sort(x, _):
    for i in range(1, len(x)):
        key, j = x[i], i - 1
        while j >= 0 and x[j] > key:
            x[j + 1] = x[j]
            j -= 1
        x[j + 1] = key


def complex_numbers(x, _):
    z = 0j
    for value in x:
        z = z * z / (4 + abs(z) ** 2) + complex(value, 0.1)
    return z


def changing_types(x, _):
    total = 0
    for value in x:
        if value > 9:
            total += value
    return total, max(0, *(x[i] - 9 for i in range(3)))


@pytest.mark.parametrize(
    "function",
    [
        iterators,
        jumps,
        collatz,
        comprehensions,
        helpers,
        ragged_slices,
        overlapping_slices,
        swapped_buffers,
        stack_machine,
        hashes,
        insertion_sort,
        complex_numbers,
        changing_types,
    ],
)
def test_constructs_compile(function):
    agrees(function, X, K)


@pytest.mark.parametrize("level", [0.0, 2.0, 9.0])
def test_the_type_of_a_result_may_depend_on_the_data(level):
    agrees(first_above, X, level)


class Account:
    def __init__(self):
        self.balance, self.history = 0.0, [("opened", 0.0)]

    def pay(self, amount):
        if amount < -self.balance:
            return False
        self.balance += amount
        return True


def test_methods_change_their_objects_within_a_loop():
    def run(account, amounts):
        for amount in amounts:
            if not account.pay(amount):
                account.history.append(("refused", amount))

    ours, theirs = Account(), Account()
    ff.function(run, strict=True)(ours, X), run(theirs, X)
    assert vars(ours) == vars(theirs)


def test_swapped_arguments_keep_their_identities():
    def relax(a, b, steps):
        for _ in range(steps):
            b[1:] = a[:-1] + 1
            a, b = b, a
        return a

    compiled = ff.function(relax, strict=True)
    for steps in (50, 51, 0):
        ours, theirs = [X.copy(), X * 2], [X.copy(), X * 2]
        assert compiled(*ours, steps) is ours[steps % 2]
        relax(*theirs, steps)
        assert_same(ours, theirs)


def test_new_numbers_capture_and_compile_nothing():
    def iterate(x, first, count, c):
        z = 0j
        for i in range(first, first + count):
            z = z * c + (x[i % len(x)] if i & 1 else i // 3)
        return z

    compiled, before = agrees(iterate, X, 1, 50, 0.5j), ff.stats()
    for args in ((7, 1, 0.1 + 0.2j), (0, 100_000, 0.3j), (10**9, 3, 1j), (5, 0, 1j)):
        assert_same(compiled(X, *args), iterate(X, *args), rtol=1e-14)
    assert ff.stats() == before


def summed(x, count):
    total = 0
    for i in range(count):
        total += x[i]
    return total, x / (1 + total**2)


def damped(x, count):
    for _ in range(count):
        x = (x + np.roll(x, 1)) / 2
    return x


def sought(x, count):
    found = -1
    for i in range(count - 1):
        if x[i] > 1:
            found = i
            break
    else:
        x[0] += 1
    return found


def last_seen(x, count):
    seen = None
    for i in range(count):
        seen = x[i]
    return seen


def narrowed_by_no_trips(x, count):
    total = 1.0
    for i in range(count):
        total += x[i]
    return x.astype(np.float32) * total


@pytest.mark.parametrize("counts", [(3, 0, 200, 1), (0, 3, 200)])
@pytest.mark.parametrize("x", [X, normal(400_000)], ids=["small", "large"])
@pytest.mark.parametrize(
    ("function", "captures"), [(summed, 1), (damped, 1), (sought, 1), (last_seen, 1), (narrowed_by_no_trips, 2)]
)
def test_no_trips_need_a_capture_only_if_a_value_is_then_of_another_kind(function, captures, x, counts):
    compiled, before = ff.function(function, strict=True), ff.stats().traces
    for count in counts:
        ours, theirs = x.copy(), x.copy()
        actual, expected = compiled(ours, count), function(theirs, count)
        assert (type(actual), actual is ours) == (type(expected), expected is theirs)
        assert_same([actual, ours], [expected, theirs], rtol=1e-12, atol=1e-12)
    assert ff.stats().traces - before == captures


@pytest.mark.parametrize(
    ("step", "is_native"),
    [(lambda m: (m + 1).T, True), (lambda m: (m.T + m).reshape(-1).reshape(m.shape), True), (lambda m: m.T, False)],
)
def test_a_loop_that_leaves_a_view_returns_the_memory_that_python_does(step, is_native):
    def repeated(m, count):
        for _ in range(count):
            m = step(m)
        return m

    compiled = ff.function(repeated)
    for count in (3, 0, 2):
        with mock.patch.object(Fallback, "run", autospec=True, side_effect=Fallback.run) as as_python:
            actual, expected = compiled(M, count), repeated(M, count)
        assert (actual is M, np.shares_memory(actual, M)) == (expected is M, np.shares_memory(expected, M))
        assert_same(actual, expected)
        assert not (is_native and as_python.called)


def test_no_trips_have_a_gradient():
    gradient = ff.grad(lambda x, count: np.sum(damped(x, count) ** 2) + summed(x, count)[0])
    gradient(X, 3)
    before = ff.stats()
    assert_same(gradient(X, 0), 2 * X)
    assert ff.stats() == before


def test_a_bool_is_a_run_time_value():
    def tally(x, is_counted):
        total = 0
        for value in x:
            total += is_counted & (value > 0)
        return total + is_counted, x * is_counted, not is_counted

    compiled, before = agrees(tally, X, True), ff.stats()
    assert_same(compiled(X, False), tally(X, False))
    assert ff.stats() == before


def test_other_sizes_compile_nothing():
    def solve(a, b):
        for i in range(len(b)):
            b[i] = (b[i] - a[i, :i] @ b[:i]) / (a[i, i] + 9)

    compiled = agrees(solve, M, X[:40])
    before = ff.stats().kernels_compiled
    compiled(normal(50, 50), normal(50))
    assert ff.stats().kernels_compiled == before


@pytest.mark.parametrize("step", [lambda n: n * 3, lambda n: n + n, lambda n: n << 1, lambda n: n**2 % 10**30 + 2])
def test_ints_never_wrap_round(step):
    def grow(count):
        number = 1
        for _ in range(count):
            number = step(number)
        return number

    compiled = ff.function(grow)
    assert [compiled(count) for count in (4, 5, 300, 30, 64)] == [grow(count) for count in (4, 5, 300, 30, 64)]


@pytest.mark.parametrize(
    ("last", "error"),
    [
        (lambda x, i: x[i + 7], IndexError),
        (lambda x, i: x[-2 * i], IndexError),
        (lambda x, i: x[K[i] + i], IndexError),
        (lambda _, i: 1 // (i - 200), ZeroDivisionError),
        (lambda _, i: 1.0 / (i - 200), ZeroDivisionError),
        (lambda _, i: math.sqrt(200 - i), ValueError),
        (lambda x, i: x[i:200].max(), ValueError),
    ],
)
def test_an_error_is_pythons_own_and_earlier_writes_stay(last, error):
    def fill(x, out):
        for i in range(len(x)):
            out[i] += 1 + last(x, i)

    ours, theirs = np.ones((2, len(X) + 2))
    with pytest.raises(error) as expected:
        fill(X, theirs[1:-1])
    with pytest.raises(error) as raised:
        ff.function(fill, strict=True)(X, ours[1:-1])
    assert str(raised.value) == str(expected.value)
    assert traceback.extract_tb(raised.tb)[-2:] == traceback.extract_tb(expected.tb)[-2:]
    assert_same(ours, theirs)


def test_raise_and_assert():
    def validate(x):
        for i, value in enumerate(x):
            assert not value > 50, "too large"
            if value != value:
                raise KeyError(i)
            x[i] = 0

    compiled = agrees(validate, X)
    with pytest.raises(KeyError, match="200"):
        compiled(x := np.where(np.arange(301) == 200, np.nan, 1))
    assert_same(x[199:202], np.array([0, np.nan, 1]))
    with pytest.raises(AssertionError, match="too large"):
        compiled(X + 50)


def test_a_list_may_outgrow_its_first_guess():
    def digits(number):
        found = []
        while number:
            found.append(number % 2)
            number -= 1
        return found

    compiled = ff.function(digits, strict=True)
    assert [compiled(count) for count in (3, 0, 100_000)] == [digits(count) for count in (3, 0, 100_000)]


def test_an_empty_list_makes_an_array_of_floats():
    def places(x, level):
        return np.array([i for i in range(len(x)) if x[i] > level])

    for level in (1.0, 9.0):
        assert_same(ff.function(places, strict=True)(X, level), places(X, level))


def test_transforms_follow_a_loop():
    def decay(x):
        level = 0.0
        for i in range(40):
            level = level / 2 + x[i] ** 2
        return level

    assert_same(ff.grad(decay)(X[:40]), 2 * X[:40] / 2.0 ** np.arange(39, -1, -1), rtol=1e-14)
    assert_same(ff.vmap(decay)(M), np.array(list(map(decay, M))), rtol=1e-14)


def test_a_long_loop_is_not_interpreted_to_find_a_shape():
    def sized():
        size = 0
        for i in range(3_000_000):
            size += i % 1000 == 0
        return np.ones(size).reshape(-1, 3)

    assert_same(ff.function(sized)(), sized())


def test_a_number_that_may_be_an_int_or_a_float_stays_exact():
    def doubled(x):
        level = 1
        for value in x:
            level = value if value > 5 else level + level + 1
        return level

    assert ff.function(doubled)(np.zeros(70)) == 2**71 - 1


def test_an_overlapping_array_that_is_first_met_in_a_loop():
    def copy_down(m, holder):
        for i in range(len(m)):
            m[2] = i
            m[i] = holder["column"]
        return m

    def run(function):
        m = np.arange(361.0).reshape(19, 19)
        return function(m, {"column": m[:, 9]})

    assert_same(run(ff.function(copy_down)), run(copy_down))


@pytest.mark.parametrize("length", [19, 21, 64])
def test_a_variable_keeps_an_element_that_is_then_overwritten(length):
    def last_old(y, b):
        old = 1.0
        for i, old in enumerate(y):  # noqa: B007
            y[i] = 2.0 - b[i]
        return old

    agrees(last_old, X[:length], normal(length))


def test_additions_to_neighbouring_elements():
    def spread(total, x, keeps):
        for i in range(len(x) - 2):
            total[i] += x[i]
            total[i + 1] -= 2 * x[i]
            total[i + 1] += 1
            total[i + 2] += x[i] if keeps[i] else 0.0

    agrees(spread, np.zeros(301), np.rint(X * 9), X > 0)


def test_the_runner_up_is_not_taken_for_a_part_of_a_maximum():
    def best_two(x):
        best = before = earlier = -1.0
        for value in x:
            if value > best:
                earlier, before, best = before, best, value
        return best, before, earlier

    x = np.random.default_rng(0).random(1000)
    assert ff.function(best_two, strict=True)(x) == best_two(x)


@pytest.mark.filterwarnings("ignore:Bitwise inversion")
def test_inverting_a_computed_python_bool_gives_an_int():
    def program(x):
        return ~bool(x[0] > 0), ~(x[0] > 0), bool(x[0] > 0) & bool(x[1] > 0), bool(x[0] > 0) ^ 2

    for x in np.eye(2):
        assert repr(ff.function(program, strict=True)(x)) == repr(program(x))

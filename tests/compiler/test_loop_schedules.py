"""What the compiler makes of a native loop: its dependences, vectors and threads, and how it is stopped."""

import itertools
import math
import signal
import threading
from unittest import mock

import numpy as np
import pytest
from helpers import assert_same, normal

import fusedflow as ff
from fusedflow._jit.fallback import Fallback

X, M = normal(100_003), normal(403, 401)
K = np.random.default_rng(0).integers(0, 1000, len(X))


def mapped(x):
    out = np.empty(len(x))
    for i in range(len(x)):
        out[i] = math.exp(x[i]) if x[i] < 0 else math.sqrt(x[i])
    return out


def folded(x):
    total, best, place, count = 0.0, -np.inf, -1, 0
    for i in range(len(x)):
        total += math.sin(x[i])
        if round(x[i]) > best:
            best, place = round(x[i]), i
        if x[i] > 1:
            count += 1
    return total, place, count


def escaping(x):
    steps = np.zeros(len(x), np.int32)
    for i in range(len(x)):
        z = x[i]
        while abs(z) < 4 and steps[i] < 9:
            z = z * z + 0.3
            steps[i] += 1
    return steps


def with_scratch(m):
    out, row = np.empty(len(m)), np.empty(m.shape[1])
    for i in range(len(m)):
        row[:] = np.exp(m[i])
        for j in range(1, len(row)):
            row[j] += row[j - 1] / 2
        out[i] = row[-1]
    return out, row


def by_columns(m):
    for j in range(m.shape[1]):
        for i in range(len(m)):
            m[i, j] += i * j
    return m


def table(m):
    for i in range(1, len(m)):
        for j in range(1, m.shape[1] - 2):
            m[i, j] = (min(m[i, j - 1], m[i - 1, j + 2]) + m[i - 1, j - 1]) / 2
    return m


def reaching_table(m):
    for i in range(1, len(m)):
        for j in range(1, m.shape[1] - 9):
            m[i, j] = (m[i, j - 1] + m[i - 1, j + 9]) / 2
    return m


def ensemble(x):
    level = 0.5
    for _ in range(600):
        level = level / 2 + 1
        x = np.sin(x) * level
    return x, level


def coupled_ensemble(x):
    for _ in range(100):
        x = np.sin(x) + x[0] / 2
    return x


def recurrence(x):
    level = 0.0
    for i in range(len(x)):
        x[i] = level = level / 2 + x[i]
    return x


def shifted(x):
    for i in range(len(x) - 3):
        x[i + 3] = x[i] / 2 + 1
    return x


def scattered(x):
    totals = np.zeros(1000)
    for i in range(len(x)):
        totals[K[i]] = totals[K[i]] / 2 + x[i]
    return totals


@pytest.mark.parametrize(
    ("function", "data", "words"),
    [
        (mapped, X, ["threaded", "vectorized"]),
        (folded, X, ["threaded", "vectorized"]),
        (escaping, X, ["threaded", "vectorized"]),
        (with_scratch, M, ["threaded"]),
        (by_columns, M, ["interchanged"]),
        (table, M, ["a wavefront of 4 rows"]),
        (table, M[:, :22], ["a wavefront of 4 rows"]),
        (reaching_table, M, ["serial: an element that line"]),
        (ensemble, X[:5003], ["tiled"]),
        (coupled_ensemble, X[:5000], ["serial"]),
        (recurrence, X, ["serial: each iteration needs what line"]),
        (shifted, X, ["serial: an element that line", "writes may be used by another iteration"]),
        (scattered, X, ["serial: an element that line"]),
    ],
)
def test_loops_are_explained_and_threads_change_nothing(function, data, words):
    compiled, results = ff.function(function, strict=True), []
    report = compiled.explain(data)
    line = next(line for line in report.lines if line.loops)
    assert line.text.lstrip().startswith("for ")
    assert all(word in str(report) for word in words), report
    for threads in (1, 2, 5):
        with ff.options(threads=threads):
            results.append(compiled(data.copy()))
    assert_same(results[0], function(data.copy()), rtol=1e-11)
    assert_same(results[1:], results[:1] * 2)


def test_a_failure_on_another_thread_is_an_index_error():
    def gather(x, places):
        total = 0.0
        for i in range(len(places)):
            total += math.exp(x[places[i]])
        return total

    compiled = ff.function(gather, strict=True)
    for bad in (0, 50_000, len(K) - 1):
        with ff.options(threads=3), pytest.raises(IndexError, match="1000000000000"):
            compiled(X, np.where(np.arange(len(K)) == bad, 10**12, K))
    assert_same(compiled(X, K), gather(X, K), rtol=1e-12)


def endless(x, count):
    while count > x[0]:
        x[0] = x[0] / 2 + 1


def long_sum(x, count):
    total = 0.0
    for i in range(count):
        total += math.sin(i)
    x[0] = total


def endless_lanes(x, count):
    for i in range(len(x)):
        while x[i] * count > 0:
            x[i] = x[i] / 2 + 1


@pytest.mark.parametrize("function", [endless, long_sum, endless_lanes])
def test_ctrl_c_stops_any_loop(function):
    compiled, x = ff.function(function, strict=True), np.ones(100_000)
    compiled(x, 0)
    threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        compiled(np.ones(100_000), 2**50)
    compiled(x, 0)


def test_scan_and_a_python_loop_are_scheduled_alike():
    def scanned(x):
        return ff.scan(lambda total, value: (total + np.sin(value), np.exp(value)), 0.0, x)

    compiled = ff.function(scanned, strict=True)
    (note,) = (note for line in compiled.explain(X).lines for note in line.loops)
    assert "vectorized" in note
    assert_same(compiled(X), (np.sin(X).sum(), np.exp(X)), rtol=1e-11)


def test_proved_indices_are_not_checked():
    def triangle(m):
        for i in range(len(m) - 2):
            for j in range(i):
                m[i, j] = m[j, i] + m[i + 1, j]

    def walk(m):
        for i in range(len(m) - 3):
            j = i
            while j >= 0 and m[i, j] > 0:
                m[i, j + 1] = m[j, i]
                j -= 1

    def jump(m):
        for i in range(len(m)):
            m[K[i], 0] = i

    sources = [ff.function(f, strict=True).explain(M).kernels[-1].source for f in (triangle, walk, jump)]
    assert ["check" in source or "require" in source for source in sources] == [False, False, True]


def test_a_store_is_not_forwarded_past_a_threaded_loop():
    def sweep(a, b, n):
        for _ in range(n):
            for at in range(len(b) // 50_000):
                a[at], a[1] = a[1], a[1]
                a[at:] += b[at:]
        return a

    def by_product(a, b, n):
        for _, at in itertools.product(range(n), range(2)):
            a[at], a[1] = a[1], a[1]
            a[at:] += b[at:]
        return a

    for function in (sweep, by_product):
        assert_same(ff.function(function, strict=True)(X.copy(), X, 9), function(X.copy(), X, 9))


def weighted_rows(starts, x, out):
    for row in range(len(starts) - 1):
        weights = np.exp(x[starts[row] : starts[row + 1]])
        total = np.sum(weights * weights)
        out[row] = total / weights.sum()


def normalized_rows(starts, x, out):
    for row in range(len(starts) - 1):
        weights = np.exp(x[starts[row] : starts[row + 1]])
        out[row] = np.sum(np.sin(weights / weights.sum()))


def doubled_then_mirrored(starts, x, out):
    for row in range(len(starts) - 1):
        length = starts[row + 1] - starts[row]
        for i in range(length):
            x[i] = 2 - x[i]
        for i in range(length):
            out[i] += x[length - 1 - i]


@pytest.mark.parametrize(("function", "loops"), [(weighted_rows, 2), (normalized_rows, 3), (doubled_then_mirrored, 3)])
def test_neighbouring_loops_fuse_unless_one_needs_all_of_the_other(function, loops):
    starts, compiled = np.cumsum(K[:300] % 20 + 1), ff.function(function, strict=True)
    ours, theirs = ([starts, X.copy(), np.zeros(300)] for _ in range(2))
    lines = compiled.explain(*ours).lines
    assert sum("fused with" not in note for line in lines for note in line.loops) == loops
    compiled(*ours)
    function(*theirs)
    assert_same(ours, theirs, rtol=1e-12)


def test_a_count_through_many_branches_compiles_at_once():
    levels = tuple(np.linspace(-2, 2, 26).tolist())

    def passed(x):
        count = 0.0
        for value in x:
            for level in levels:
                if value > level:
                    count += 1
        return count

    compiled = ff.function(passed, strict=True)
    assert "vectorized" in str(compiled.explain(X))
    assert compiled(X) == np.sum(X[:, None] > levels)


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_loop_over_many_plain_numbers_is_native(kind):
    levels = kind([0, *np.linspace(-2, 2, 200).tolist()])

    def passed(x):
        total = 0.0
        for value in x:
            for place, level in enumerate(levels):
                if value > level:
                    total += place * level
        return total

    assert ff.function(passed, strict=True)(X[:500]) == pytest.approx(passed(X[:500]), rel=1e-12)


def test_a_long_list_may_change_while_a_loop_goes_through_it():
    def grown(x):
        values, total = list(range(40)), 0.0
        for value in values:
            total += x[value]
            values[-1] = 7
            if value == 3:
                values.append(5)
        return total, values

    assert_same(ff.function(grown)(X), grown(X))


def test_a_threaded_loop_reads_an_element_that_the_loop_round_it_updates():
    def levelled(x, level):
        for _ in range(20):
            level[0] = level[0] / 2 + abs(x[5])
            for i in range(len(x)):
                if x[i] > 0:
                    x[i] = math.sin(x[i]) + math.exp(-level[0] * x[i])

    ours, theirs = ([X[:70_000].copy(), np.ones(20)] for _ in range(2))
    compiled = ff.function(levelled, strict=True)
    assert "threaded" in str(compiled.explain(*ours))
    with mock.patch.object(Fallback, "run", side_effect=AssertionError):
        compiled(*ours)
    levelled(*theirs)
    assert_same(ours, theirs, rtol=1e-12)


@pytest.mark.parametrize("is_on", [True, False])
def test_a_machine_of_two_states_gives_pythons_result(is_on):
    def thermostat(temperatures, is_on):
        switches = []
        for hour, temperature in enumerate(temperatures):
            if is_on:
                is_on = temperature < 1
                continue
            if temperature < -1:
                switches.append(hour)
                is_on = True
        return switches, is_on

    temperatures = normal(5000)
    assert ff.function(thermostat, strict=True)(temperatures, is_on) == thermostat(temperatures, is_on)


def test_a_window_of_unknown_width_is_taken_to_be_short():
    def smoothed(x, radius):
        out = np.zeros(len(x))
        for i in range(radius, len(x) - radius):
            for offset in range(-radius, radius + 1):
                out[i] += math.exp(-abs(x[i + offset] - x[i])) * x[i + offset]
        return out

    compiled = ff.function(smoothed, strict=True)
    assert "serial, within each lane" in str(compiled.explain(X, 2))
    assert_same(compiled(X[:900], 3), smoothed(X[:900], 3), rtol=1e-12, atol=1e-14)


def test_constant_factors_and_divisors_at_the_ends_of_their_range():
    def folded_ints(items):
        found = []
        for item in items:
            number = int(item)
            found.append((number // 8, number % 8, number // 1, number % 1, 3 * number, number * -5))
        return found

    compiled, edge = ff.function(folded_ints, strict=True), 2**62 // 5
    inside = np.array([*range(-70, 70), edge, -edge])
    with mock.patch.object(Fallback, "run", side_effect=AssertionError):
        assert compiled(inside) == folded_ints(inside)
    for beyond in (edge + 1, 2**64 // 5 + 1, -(2**64 // 3), 2**62 - 1):
        assert compiled(items := np.append(inside[:-1], beyond)) == folded_ints(items)


def test_a_library_call_on_a_window_that_may_be_anywhere():
    def ranks(x, starts):
        total, place = 0, starts[0] % 3
        while place < 18:
            total += np.searchsorted(np.sort(x[place - 2 : place + 1]), 0.0)
            place += 1
        return total

    assert_same(ff.function(ranks, strict=True)(X[:19], K), ranks(X[:19], K))

"""`njit` helpers and compiled array ops, called from kernels."""

import numba
import numpy as np
import pytest
from helpers import assert_same, normal, run_python

import fusedflow as ff


@numba.njit
def length(x, floor=0.5):
    return max(np.sqrt(np.sum(x * x)), floor)


@numba.njit
def split(x, count):
    return x[:count] * 2, np.outer(x, x), x.argmax()


@numba.njit
def smooth_in_place(x, weight):
    for i in range(1, len(x)):
        x[i] += weight * x[i - 1]


@numba.njit
def sorts(x):
    x.sort()


@numba.njit
def wraps(n):
    return n * 2**62 >> 60


def of_rows(m):
    total = 0.0
    for i in range(len(m)):
        total += length(m[i]) + length(m[:, i % 3], floor=2.0) + wraps(i) % 7
    return total, length(m[0].astype(np.float32))


def with_arrays(m):
    for row in m:
        first, square, place = split(row, 2)
        row[:2] += first + square[place, :2] / 99
    return place


def with_writes(m):
    for i in range(len(m)):
        smooth_in_place(m[i], 0.5)
        sorts(m[i, ::-1])


@pytest.mark.parametrize("function", [of_rows, with_arrays, with_writes])
def test_a_helper_runs_inside_a_native_loop(function):
    compiled, ours, theirs = ff.function(function, strict=True), normal(300, 5), normal(300, 5)
    assert_same(compiled(ours), function(theirs), rtol=1e-13)
    assert_same(ours, theirs, rtol=1e-13)
    assert "Python" not in str([line.loops for line in compiled.explain(ours).lines])


@numba.njit
def seeded(seed):
    np.random.seed(seed)


@numba.njit
def draws(x):
    return np.random.random()


@numba.njit
def prints(x):
    print(len(x))
    return 1.0


@numba.njit
def tail(x):
    return x[1:]


@numba.njit
def positives(x):
    return x[x > 0]


@numba.njit
def checked(x):
    x[0] += 1
    if x[0] > 40:
        raise KeyError("too large")
    return 0.0


@numba.njit
def shifted(a, b):
    for i in range(len(a)):
        a[i] += b[i]
    return 0.0


@pytest.mark.parametrize("helper", [draws, prints, tail, positives, checked, lambda x: shifted(x[1:], x[:-1])])
def test_what_a_kernel_cannot_do_for_a_helper_is_left_to_python(helper, capsys):
    def program(x):
        for _ in range(50):
            found = helper(x)
            found *= 1.01
            x += np.sum(found) / 999
        return x

    def outcome(function):
        seeded(1)
        try:
            function(x := normal(4))
        except KeyError as error:
            return x, str(error)
        return x, capsys.readouterr().out

    (ours, our_text), (theirs, their_text) = outcome(ff.function(program)), outcome(program)
    assert_same(ours, theirs, rtol=1e-12)
    assert our_text == their_text


def test_a_second_process_compiles_nothing_and_an_edit_is_seen(tmp_path):
    code = """
        import numba, numpy as np, fusedflow as ff
        SCALE = {}

        @numba.njit
        def inner(x):
            return x * SCALE

        @numba.njit
        def helper(x):
            return inner(x).sum()

        @ff.array_op(result=lambda a, b, *, shift: b, jit=True)
        def solve(a, b, *, shift):
            return np.linalg.solve(a, b) + shift

        @ff.function(strict=True)
        def iterate(a, b):
            for _ in range(2000):
                b = solve(a, b, shift=3.0)
            return helper(np.asarray(b))

        with numba.core.event.install_recorder("numba:compile") as compiles:
            found = iterate(2 * np.eye(2), np.ones(2)), solve(np.eye(2), np.ones(2), shift={}).tolist()
        print(*found, ff.stats().kernels_compiled > 0, len(compiles.buffer) > 0)
    """
    runs = [run_python(code.format(*given), FUSEDFLOW_CACHE_DIR=tmp_path) for given in ((1, 0.0), (1, 1.0), (3, 1.0))]
    assert runs == ["12.0 [1.0, 1.0] True True", "12.0 [2.0, 2.0] False False", "36.0 [2.0, 2.0] True True"]


def test_a_helper_that_only_reads_takes_read_only_and_shared_arrays():
    @numba.njit
    def distance(a, b):
        return length(a - b) + length(a)

    def program(m):
        return np.array([distance(m[i], m[0]) for i in range(len(m))])

    (m := normal(20_000, 40)).flags.writeable = False
    compiled = ff.function(program, strict=True)
    assert_same(compiled(m), program(m), rtol=1e-14)


@numba.njit
def without_first(a):
    own = np.ascontiguousarray(a)
    own.flat[0] = 0
    return own.sum()


@numba.njit
def in_memory_order(a):
    total = 0.0
    for item in np.nditer(a):
        total = total / 2 + item.item()
    return total


@pytest.mark.filterwarnings("ignore::fusedflow.errors.PerformanceWarning")
@pytest.mark.parametrize("helper", [without_first, in_memory_order])
def test_a_helper_sees_the_layout_of_its_argument(helper):
    def program(m):
        return helper(m.T) + helper(m[:, ::2]) + np.exp(m).sum()

    ours, theirs = normal(300, 40), normal(300, 40)
    assert_same(ff.function(program)(ours), program(theirs), rtol=1e-13)
    assert_same(ours, theirs)

"""Loops whose iterations are independent, although that takes some finding."""

import math
import sys

import numpy as np
import pytest
from helpers import assert_same, normal

import fusedflow as ff

M = normal(400, 400)


def counting_up(m, n):
    x, i = m.reshape(-1), 0
    while i < n * n:
        x[i] = math.exp(x[i])
        i += 1
    return i


def counting_down_in_steps(m, n):
    x, i, total = m.reshape(-1), n * n, 0.0
    while 3 <= i:  # noqa: SIM300
        i -= 3
        total += math.exp(x[i])
    return i, total


def breaking_first(m, n):
    x, i = m.reshape(-1), 0
    while True:
        if i >= n * n:
            break
        x[i] = math.exp(x[i])
        i += 1
    return i


def with_a_running_place(m, n):
    out, place = np.zeros(400 * 400), 0
    for i in range(400):
        for j in range(400):
            out[place] = math.exp(m[j, i])
            place += 1
    return out


def by_flat_index(m, n):
    out = np.zeros(m.size)
    for i in range(n):
        for j in range(n):
            out[i * n + j] = math.exp(m[j, i])
    return out


def by_diagonals(m, n):
    for offset in range(400):
        for i in range(400 - offset):
            m[i, i + offset] = math.exp(m[i, i + offset])


def sweeping_through_scratch(m, n):
    forward, backward = np.zeros(400), np.zeros(400)
    for i in range(400):
        forward[0] = m[i, 0]
        for j in range(1, 400):
            forward[j] = m[i, j] + forward[j - 1] / 2
        backward[-1] = 0
        for j in range(398, -1, -1):
            backward[j] = forward[j] - backward[j + 1] / 2
        m[i] = backward
    return forward, backward


def pair_forces(m, n):
    place, force = m[:, :3], np.zeros((400, 3))
    for i in range(400):
        for j in range(i + 1, 400):
            push = np.exp(place[i] - place[j])
            force[i] += push
            force[j] -= push * -1
    return force


def nested_comprehensions(m, n):
    return np.array([[math.exp(a * b) for a in m[0]] for b in m[1]])


def scratch_that_reads_ahead(m, n):
    scratch = np.zeros(400)
    for i in range(400):
        scratch[0] = m[i, 0]
        for j in range(1, 400):
            scratch[j] = m[i, j] + scratch[(j + 1) % 400] / 2
    return scratch


def scratch_that_keeps_its_end(m, n):
    scratch = np.zeros(400)
    for i in range(400):
        scratch[0] = m[i, 0]
        for j in range(1, 399):
            scratch[j] = m[i, j] + scratch[j - 1] / 2
        scratch[-1] = scratch[-1] / 2 + scratch[-2]
    return scratch


def filling_a_part_of_scratch(m, n):
    scratch, out = np.empty(500), np.zeros(400)
    for i in range(n):
        for j in range(i):
            scratch[j] = math.exp(m[i, j])
        for j in range(i):
            out[i] += scratch[j] * scratch[i - 1 - j]
    return out


def appending_to_scratch(m, n):
    scratch, out = np.zeros(400), np.zeros(400)
    for i in range(n):
        if m[i, 0] > 0:
            count = 0
            for value in m[i]:
                if value > 0:
                    scratch[count] = math.log(value)
                    count += 1
            out[i] = scratch[:count] @ m[i, :count]
    return out


def returning_a_part_of_scratch(m, n):
    scratch = np.zeros(400)
    for i in range(n):
        for j in range(int(abs(m[i, 0]) * 90) % 400):
            scratch[j] = math.exp(m[i, j])
        for j in range(int(abs(m[i, 0]) * 90) % 400):
            m[i, j] = scratch[j] / scratch[0]
    return scratch


def counting_past_what_is_written(m, n):
    scratch, out = np.zeros(401), np.zeros(400)
    for i in range(n):
        count = 0
        for value in m[i]:
            count += value > 0
            scratch[count] = math.exp(value)
        for j in range(count):
            out[i] += scratch[j]
    return out


def rows_that_overlap(m, n):
    out = np.zeros(m.size + 1)
    for i in range(n):
        for j in range(n + 1):
            out[i * n + j] = out[i * n + j] / 2 + m[j % 400, i]
    return out


def by_antidiagonals_that_meet(m, n):
    for offset in range(200):
        for i in range(200):
            m[i + offset, i + offset] = math.sin(m[i + offset, i + offset])


@pytest.mark.parametrize(
    ("function", "word"),
    [
        *((function, "threaded") for function in (counting_up, counting_down_in_steps, breaking_first, by_flat_index)),
        *((function, "threaded") for function in (with_a_running_place, by_diagonals, sweeping_through_scratch)),
        *((function, "threaded") for function in (pair_forces, nested_comprehensions)),
        *((function, "serial") for function in (scratch_that_reads_ahead, scratch_that_keeps_its_end)),
        *((function, "threaded") for function in (filling_a_part_of_scratch, appending_to_scratch)),
        *((function, "serial") for function in (returning_a_part_of_scratch, counting_past_what_is_written)),
        *((function, "serial") for function in (rows_that_overlap, by_antidiagonals_that_meet)),
    ],
)
def test_the_outer_loop(function, word):
    compiled = ff.function(function, strict=True)
    assert next(line for line in compiled.explain(M, 400).lines if line.loops).loops[0].startswith(word)
    for n in (400, 399, 1, 0):
        ours, theirs = M.copy(), M.copy()
        assert_same(compiled(ours, n), function(theirs, n), 1e-11)
        assert_same(ours, theirs, 1e-11)


def test_the_gradient_of_a_while_loop_with_a_stride():
    def loss(x, n):
        i, total = 1, 1.0
        while i <= n:
            total = total * np.cos(x[i])
            i += 3
        return total

    x = normal(300) / 9
    for n in (299, 298, 297, 1):
        expected = np.zeros(300)
        expected[1 : n + 1 : 3] = -np.tan(x[1 : n + 1 : 3]) * loss(x, n)
        assert_same(ff.grad(loss)(x, n), expected, 1e-11, zero_signs=False)


@pytest.mark.parametrize("limit", [sys.maxsize, np.int64(sys.maxsize)])
def test_a_while_loop_up_to_the_largest_int_meets_its_error(limit):
    def fill(x, limit):
        i = -3
        while i <= limit:
            x[i] = i
            i += 2

    for function in (fill, lambda x, _: fill(x, sys.maxsize)):
        with pytest.raises(IndexError):
            ff.function(function)(np.zeros(1000), limit)


def test_a_branch_on_a_loops_own_test_keeps_its_trips():
    def all_but_last(x):
        for i in range(len(x)):
            if i + 1 < len(x):
                x[i] += 1
        return x, i

    assert_same(ff.function(all_but_last, strict=True)(np.zeros(99)), all_but_last(np.zeros(99)))


TERMS = {
    "float32": np.float32,
    "Python's complex": lambda x: complex(x, 1),
    "NumPy's complex": lambda x: x * 1j,
    "complex128": lambda x: np.sqrt(x * x + 0j),
    "complex64": lambda x: np.complex64(x),
}


@pytest.mark.parametrize("term", TERMS.values(), ids=TERMS)
@pytest.mark.parametrize("start", [0, 0.1, 0j])
def test_a_sum_whose_type_the_data_decides(term, start):
    def total_above(x, least):
        total = start
        for value in x:
            if value > least:
                total += term(value)
        return total

    compiled, x = ff.function(total_above, strict=True), np.rint(4 * M.ravel())
    if term is not np.float32 or type(start) is not complex:
        assert next(line for line in compiled.explain(x, 0.0).lines if line.loops).loops[0].startswith("threaded")
    for least in (12.0, 99.0):
        ours, theirs = compiled(x, least), total_above(x, least)
        assert type(ours) is type(theirs)
        assert ours == pytest.approx(theirs, rel=1e-6 if least < 99 else 0, abs=0)

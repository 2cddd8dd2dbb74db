"""An array that a branch or a loop has assigned still shares memory, and lies in it, as in NumPy."""

import numpy as np
import pytest
from helpers import assert_same, normal

import fusedflow as ff


def through_reshape(a, b, flag):
    chosen = a.T if flag[0] else b.T
    chosen.reshape(-1)[0] = 9


def through_a_part(a, b, flag):
    chosen = a[1:] if flag[0] else b[1:]
    chosen.imag[0] = 9


def seen_by_a_part(a, b, flag):
    part = (a[1:] if flag[0] else b[1:]).real
    a += 1
    b += 2
    return part + 0


@pytest.mark.parametrize("flag", [True, False])
@pytest.mark.parametrize("program", [through_reshape, through_a_part, seen_by_a_part])
def test_a_write_reaches_the_array_that_was_chosen(program, flag):
    ours, theirs = ([np.zeros((3, 3), complex).T, np.zeros((3, 3), complex), np.array([flag])] for _ in range(2))
    assert_same((ff.function(program)(*ours), ours), (program(*theirs), theirs))


def halved(a):
    while a[0, 0] > -9:
        a = a / 2 - 5
    return a


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("program", "strict"),
    [
        (halved, True),
        (lambda a: a + 1 if a[0, 0] > 0 else a * 2, True),
        (lambda a: a + 1 if a[0, 0] > 0 else a.T * 2, False),
    ],
)
def test_memory_order_is_kept(program, strict, sign):
    a = sign * normal(5, 5).T
    assert ff.function(program, strict=strict)(a).strides == program(a).strides


def test_a_part_is_not_contiguous():
    z = normal(5, dtype=complex)
    assert not np.shares_memory(z, ff.function(lambda z: np.ascontiguousarray(z.imag), strict=True)(z))

"""Kernels that transpose their tiles, at sizes that leave every kind of remainder."""

from unittest import mock

import numpy as np
import pytest

import fusedflow as ff
from fusedflow._compiler.backends.cpu import columns, nest_loops


def check(program, shape, dtype):
    x = np.random.default_rng(0).integers(0, 9, shape).astype(dtype)
    with mock.patch.object(nest_loops, "transposing_loops", wraps=nest_loops.transposing_loops) as spy:
        found = ff.function(program, strict=True)(x)
    assert spy.called
    np.testing.assert_array_equal(found, expected := program(x), strict=True)
    assert found.strides == expected.strides


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("shape", [(256, 17), (2001, 21)])
@pytest.mark.parametrize(
    "program",
    [
        lambda x: (x - x.max(1, keepdims=True)) * x[:, :1],
        lambda x: np.maximum.accumulate(x, 1) + x,
        lambda x: (np.roll(y := x % 5 - x.min(1, keepdims=True), 7, 1) * y)[:, ::-1] + 0,
    ],
)
def test_short_rows_become_columns(program, shape, dtype, monkeypatch):
    monkeypatch.setattr(columns, "_LEAST_GAIN", 0)
    check(program, shape, dtype)


@pytest.mark.parametrize(
    ("program", "shape", "dtype"),
    [
        (lambda x: x - 2 * x.T, (259, 259), np.float32),
        (lambda x: x - 2 * x.T, (128, 128), np.float64),
        (lambda x: (x.transpose(0, 3, 1, 2) + 1).copy(), (3, 9, 21, 35), np.int32),
        (lambda x: np.ascontiguousarray((x * 2).T[1:]), (515, 66), np.float32),
    ],
)
def test_reads_across_rows_are_transposed_first(program, shape, dtype):
    check(program, shape, dtype)

"""An array whose shape the data decides has the memory order that NumPy gives it, which `ravel` can tell."""

import numpy as np
import pytest
from helpers import normal

import fusedflow as ff

CASES = """
a[:k] * 2; np.exp(a.T[:, :k]); a[:k] + a[0]; a[:k] + np.ascontiguousarray(a)[:k]; (a * 2)[:k] - 1; a[k:, 3, ::-1] * k
a[:k].copy(); np.copy(a[:k]); a[:k].astype(np.float32); np.zeros_like(a[:k]); np.where(a[:k] > 0, a[:k], 0)
a[:k].sum(1); a[:k, 0].T @ a[:k, 1]; np.broadcast_to(a[0], a.shape)[:k] + 1; a[:k].T * 2; a[:k]; a[:k].T
a[mask]; a[:, mask]; a[..., mask]; a[0][:, mask] * 2; a[:, np.flatnonzero(mask)]; a[:, a[0] > 0]; np.argwhere(a > 0)
a[0][:, mask].T; a[..., mask][1:]; (a[:k] * 2)[:, 1]; np.delete(a, np.flatnonzero(mask), 1); np.delete(a, mask, 2)
np.concatenate([a[:k], a]); np.c_[a[0, 0, :k], a[0, :k]]; a.repeat(mask + 1, 1); np.compress(mask, a, 2)
np.add.reduceat(a, np.flatnonzero(mask), 1)
""".strip().replace("\n", "; ").split("; ")  # fmt: skip


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 1, 0), (1, 2, 0)], ids=["C", "F", "mixed"])
@pytest.mark.parametrize("expression", CASES)
def test_the_elements_lie_in_numpys_order(expression, axes):
    program = eval(f"lambda a, mask: (k := mask.sum(), {expression})[1]", {"np": np})
    arguments = normal(6, 6, 6).transpose(axes), np.array([1, 0, 1, 1, 0, 1], bool)
    actual, expected = ff.function(program, strict=True)(*arguments), program(*arguments)
    np.testing.assert_allclose(actual, expected, rtol=1e-12)
    assert np.argsort(np.abs(actual.strides)).tolist() == np.argsort(np.abs(expected.strides)).tolist()


def test_views_of_a_reordered_array_still_share_memory():
    def program(a, mask):
        columns = a[:, mask]
        return columns[1:], columns.T

    rest, transposed = ff.function(program, strict=True)(normal(6, 6), normal(6) > 0)
    rest[0, 0] = 7
    assert transposed[0, 1] == 7


@pytest.mark.parametrize(
    "view", [lambda y: y[0], lambda y: y[1, :2], lambda y: y[0].reshape(2, 3), lambda y: y[1:], lambda y: y[:, 0].real]
)
@pytest.mark.parametrize("dtype", [float, complex])
def test_a_view_that_is_returned_with_the_array_shares_its_memory(view, dtype):
    def program(a, mask):
        rows = a[mask]
        return rows, view(rows)

    assert np.shares_memory(*ff.function(program)(normal(6, 6, dtype=dtype), np.arange(6) > 1))


@pytest.mark.parametrize(
    "program",
    [
        lambda a, mask: (a, a[: mask.sum()].real),
        lambda a, mask: (a, a[: mask.sum()].imag[0]),
        lambda a, mask: ((rows := a[mask]).imag[1:], rows[1:]),
        lambda a, mask: ((rows := a[mask]).imag, rows.imag),
        lambda a, mask: ((columns := a[:, mask]), columns[:, 0]),
        lambda a, mask: ((columns := a[:, mask]), columns.T),
        lambda a, mask: ((columns := a[:, mask])[1:], columns[:, 0]),
    ],
)
def test_parts_and_reordered_arrays_share_memory(program):
    assert np.shares_memory(*ff.function(program)(normal(6, 6, dtype=complex), np.arange(6) > 1))


def test_a_slice_can_empty_a_new_axis():
    def program(a, mask):
        carried = rows = a[mask][None]
        for _ in range(mask.sum()):
            carried = carried[1:]
        return rows[1:], rows[1:, 0], carried

    actual = ff.function(program, strict=True)(normal(6, 5), np.arange(6) > 1)
    assert [each.shape for each in actual] == [(0, 4, 5), (0, 5), (0, 4, 5)]

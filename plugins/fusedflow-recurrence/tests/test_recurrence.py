import numpy as np
import pytest
import scipy.signal
from fusedflow_recurrence import linear_recurrence, solve_tridiagonal

import fusedflow as ff
from fusedflow.testing import check_op


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def test_both_are_published():
    assert (ff.plugins.linear_recurrence, ff.plugins.solve_tridiagonal) == (linear_recurrence, solve_tridiagonal)


def test_a_recurrence():
    assert linear_recurrence([np.nan, 2, 3], np.ones(3)).tolist() == [1, 3, 10]
    signal = normal(3, 50).astype(np.float32)
    found = ff.function(linear_recurrence)(np.float32(0.9), signal)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, scipy.signal.lfilter([1], [1, -0.9], signal), atol=1e-5)
    assert linear_recurrence(np.ones(0), np.ones(0)).shape == (0,)


@pytest.mark.parametrize("size", [1, 2, 3, 40])
def test_a_solve_that_needs_pivoting(size):
    lower, diagonal, upper, rhs = normal(4, size)
    diagonal[0] *= size == 1
    lower[0] = upper[-1] = np.nan
    matrix = np.diag(lower[1:], -1) + np.diag(diagonal) + np.diag(upper[:-1], 1)
    found = ff.function(solve_tridiagonal)(lower, diagonal, upper, rhs)
    np.testing.assert_allclose(found, np.linalg.solve(matrix, rhs), rtol=1e-10)


def test_rules():
    with ff.options(jit=False):
        check_op(linear_recurrence, normal(5), normal(2, 5))
        check_op(solve_tridiagonal, *normal(4, 5))


def test_a_batch_is_one_call():
    def objective(decay, signal):
        return (solve_tridiagonal(-1.0, 3.0, -1.0, linear_recurrence(decay, signal)) ** 2).sum()

    decays, signal = np.array([0.1, 0.5, 0.9]), normal(6)
    slopes = ff.vmap(ff.grad(objective), (0, None))(decays, signal)
    values = [ff.vmap(objective, (0, None))(decays + step, signal) for step in (-1e-6, 1e-6)]
    np.testing.assert_allclose(slopes, (values[1] - values[0]) / 2e-6, rtol=1e-6)


def test_bad_input():
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        solve_tridiagonal(*np.ones((4, 2)))
    with pytest.raises(TypeError, match="not int64"):
        linear_recurrence(1, np.ones(3))
    with pytest.raises(ValueError, match="an axis to run along"):
        linear_recurrence(1.0, 1.0)
    with pytest.raises(ValueError, match="broadcast"):
        linear_recurrence(np.ones(2), np.ones(3))

"""Eager tensors, and writes to tensors of both kinds."""

import copy
import pickle

import numpy as np
import pytest
from helpers import assert_same, check, normal

import fusedflow as ff


def test_defaults_and_conversions():
    t = ff.constant([[1, 2], [3, 4]])
    assert (t.dtype, ff.constant(1.0).dtype, ff.constant(1, ff.float32).dtype) == (np.int64, np.float64, np.float32)
    assert (t.shape, t.ndim, t.size, len(t), t.nbytes) == ((2, 2), 2, 4, 2, 32)
    assert (int(t[1, 0]), float(t.sum()), bool(t.all()), f"{t.mean():.2f}", 3 in t) == (3, 10.0, True, "2.50", True)
    assert_same(t.sum().numpy(), np.int64(10))
    assert repr(t[0]) == "Tensor([1, 2], dtype=int64)"
    for clone in (np.asarray(t), np.from_dlpack(t), pickle.loads(pickle.dumps(t)), copy.deepcopy(t)):
        assert clone.tolist() == [[1, 2], [3, 4]]


def test_snapshots():
    source = np.zeros(3)
    t = ff.constant(source)
    before, values, exported = ff.identity(t), t.numpy(), np.asarray(t)
    source += 1
    t += 2
    values += 3
    exported += 4
    assert (t.tolist(), before.tolist(), values.tolist()) == ([2] * 3, [0] * 3, [3] * 3)


def test_functions_without_an_op_work_eagerly():
    t = ff.constant([3.0, 1.0, 2.0])
    assert isinstance(np.sort(t), ff.Tensor)
    assert (np.sort(t).tolist(), t.cumsum().tolist(), t[t > 1].tolist()) == ([1, 2, 3], [3, 4, 6], [3, 2])
    assert np.allclose(t, [3, 1, 2])
    plain = np.ones(3)
    plain += t
    assert plain.tolist() == [4, 2, 3]
    before = ff.identity(t)
    t.sort()
    np.add.at(t, [0, 0], 5)
    assert (t.tolist(), before.tolist()) == ([11, 2, 3], [3, 1, 2])
    rolled = np.rollaxis(t, 0)
    with pytest.raises(ff.errors.TraceError, match="may or may not"):
        rolled[0] = 0


def test_tensor_arguments_give_tensor_results():
    t = ff.constant([1.0, 2.0])
    doubled, total = ff.function(lambda x, y: (x * 2, y.sum()))(t[::-1], np.ones(3))
    assert isinstance(doubled, ff.Tensor)
    assert (doubled.tolist(), total.tolist()) == ([4, 2], 3)


def through_views(x):
    row, corner, flat = x[1], x.T[1:, ::-1], x.reshape(-1)
    element, total = x[1, 1], x.sum()
    same_total = total
    row *= 2
    corner[0] = -1
    flat[::5] += 10
    total += 1
    x[0, 0, ...] = row[3]
    return row + 0, corner + 0, flat + 0, element, total, same_total


def test_writes_reach_views_and_the_callers_array():
    theirs = normal(3, 4)
    ours, eager, passed = theirs.copy(), ff.constant(theirs), ff.constant(theirs)
    expected = through_views(theirs)
    assert_same(ff.function(through_views)(ours), expected, rtol=1e-15)
    assert_same([t.numpy() for t in through_views(eager)], expected, rtol=1e-15)
    ff.function(through_views)(passed)
    assert_same([ours, eager.numpy(), passed.numpy()], [theirs] * 3)


def test_a_write_that_cannot_be_honoured_raises_and_changes_nothing():
    def increment(x):
        x += 1

    def through_reshape(x):
        x.T.reshape(-1)[0] = 1

    def stale_reshape(x):
        flat = x[:, 1:].reshape(-1)
        x += 1
        return flat

    x = np.zeros((2, 3))
    read_only = np.broadcast_to(x, x.shape)
    for function, args, message in (
        (lambda x, other: increment(x) or other.sum(), (x, x.view(np.int64)), "different dtypes"),
        (increment, (read_only,), "read-only"),
        (lambda x: increment(np.broadcast_to(x, (2, 2, 3))), (x,), "read-only"),
        (through_reshape, (x,), "Take a .copy"),
        (stale_reshape, (x,), "Take a .copy"),
        (lambda x: np.add(x, 0.5, out=x), (x.astype(int),), "cannot cast float64 to int64"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            ff.function(function, strict=True)(*args)
    assert not x.any()


def test_a_reshape_may_be_written_once_its_source_is_done_with():
    def program(x):
        heads = np.tanh(x).reshape(4, 2, 2).transpose(1, 0, 2)
        merged, gram, power = heads.reshape(2, 8), x.T @ x, (x * (1 + 1j)).real
        merged += 1
        gram.ravel()[::5] += 1
        power /= power.sum()
        return merged, gram, power

    check(program, normal(4, 4), rtol=1e-14)


def test_scalars_stay_immutable():
    def program(x):
        total = x.sum()
        copies = [total.copy(), copy.copy(total), total.T, total.squeeze(), np.clip(total, None, None), np.round(total)]
        kept = list(copies)
        for place in range(len(copies)):
            copies[place] /= x
        return *kept, *copies

    check(program, np.arange(1, 4))


def test_numpy_may_write_to_constants_in_a_trace():
    def program(np, x, dt):
        counts, matrix, plain = np.zeros(3), np.eye(3) * dt, numpy_ones(3)
        np.add.at(counts, [0, 0], 1)
        np.fill_diagonal(matrix, 5)
        np.asarray(plain)[0] = 2
        labels, result = np.array([2, 2, 1]), np.zeros_like(plain)
        result[:] = x
        return matrix @ x * counts * plain * {2: 3}[labels[0]] * len(set(labels)) * len(f"{labels[0]}") + result

    numpy_ones = np.ones
    assert_same(ff.function(program)(ff.numpy, np.ones(3), 0.5), program(np, np.ones(3), 0.5))

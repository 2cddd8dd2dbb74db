"""Views, joins, reductions and products, compiled and eager, against NumPy."""

import itertools

import numpy as np
import pytest
from helpers import DTYPES, assert_same, check, normal

import fusedflow as ff


def check_every_way(function, *arrays, **tolerance):
    check(function, *arrays, **tolerance)
    with ff.options(jit=False):
        check(function, *arrays, **tolerance)
    with np.errstate(all="ignore"):
        eager, expected = function(*map(ff.constant, arrays)), function(*arrays)
    assert_same([tensor.numpy() for tensor in eager], expected, **tolerance)


def whole(*shape, dtype=float):
    return np.random.default_rng(shape).integers(0, 3, shape).astype(dtype)


def test_basic_indexing():
    def program(x):
        parts = (
            x[1],
            x[-1, 2],
            x[..., 0],
            x[None, :, None, ::-2],
            x[1:100],
            x[2:1],
            x[()],
            x[np.int8(1), :, np.array(2)],
        )
        return *parts, x[1, 2, 3], x[1, 2, 3, ...], x[-100::-1], x[:, 3:0:-2], *x

    check_every_way(program, normal(3, 4, 5))


def test_transposes_reshapes_and_broadcasts():
    def program(x):
        return (
            x.T, x.mT, x.transpose(1, 0, 2), x.transpose((2, 0, 1)), np.moveaxis(x, (0, 1), (-1, 0)), x.swapaxes(0, -1),
            x.reshape(-1, 6), x.T.reshape(10, 6), x.reshape((5, 12), order="F"), x.T.ravel()[3:], x.flatten("F"),
            x[:1].squeeze(), np.squeeze(x[:1, :1], 1),
            np.expand_dims(x, (0, 2)), np.atleast_3d(x[0]), np.atleast_1d(x.sum()),
            np.broadcast_to(x[0], (2, 4, 5)), *np.broadcast_arrays(x[0, 0], x[:, :1, :1]), *np.unstack(x, axis=1),
        )  # fmt: skip

    check_every_way(program, whole(3, 4, 5))


def test_joins():
    def program(x, n):
        return (
            np.concatenate([x, n, x[:0], [[1, 2, 3]]]),
            np.concatenate((x, n), axis=-1), np.concatenate([x, n[0]], axis=None),
            np.concatenate([n, n], dtype="f4"), np.concatenate(x), np.stack([x, n], axis=1), np.stack([x.sum(), 1.5]),
        )  # fmt: skip

    check_every_way(program, whole(20, 3, dtype="f4"), whole(20, 3, dtype="i2"))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_reductions_in_every_dtype(dtype):
    names = "sum prod max min any all argmax argmin mean var std".split()
    rtol = 8 * np.finfo(dtype if dtype.kind in "fc" else float).eps
    check_every_way(lambda x: [getattr(x, name)(axis=1) for name in names], whole(5, 11, dtype=dtype), rtol=rtol)


@pytest.mark.parametrize("axis", [None, (), 0, -1, (0, 2), (2, 1), (0, 1, 2)], ids=str)
def test_reductions_over_any_axes(axis):
    functions = [np.sum, np.max, np.all, np.mean, np.std] + [np.argmax] * (not isinstance(axis, tuple))
    for keepdims in (False, True):
        check_every_way(lambda x, k=keepdims: [f(x, axis, keepdims=k) for f in functions], whole(10, 3, 21), rtol=1e-14)


def test_reduction_arguments():
    def program(x):
        mask = x[0] > 0
        return (
            x.sum(dtype="i1"), x.sum(0, initial=5), x.prod(1, where=mask),
            x.max(1, initial=1.5), x.min(1, where=mask, initial=9),
            x[:0].max(0, initial=-1), x.mean(1, where=mask), x.mean(dtype="f4"),
            x.var(0, ddof=1), np.std(x, correction=2),
            x.std(1, where=mask), x.var(1, mean=x.mean(1, keepdims=True)),
            x.any(1, where=mask), x.sum(0, out=np.zeros_like(x[0])),
            x.sum().sum(0), x.sum().argmax(), x[:0].prod(), x[:0].all(0),
        )  # fmt: skip

    check_every_way(program, whole(6, 12), rtol=1e-7)


@pytest.mark.parametrize("shape", [(7,), (300_000,), (700, 400), (50_000, 3)], ids=str)
def test_extremes_find_the_first_nan_or_tie(shape):
    def program(x):
        return [f(x, axis) for f in (np.argmax, np.argmin, np.max, np.min) for axis in (None, 0, -1)]

    x = whole(*shape) + 1
    check(program, x)
    check(program, np.full(shape, -np.inf))
    x.flat[[x.size // 3, x.size // 2, -1]] = np.nan
    check(program, x)
    check(program, x.T)


@pytest.mark.parametrize("length", [3, 1000, 300_000])
def test_sums_keep_infinities_nans_and_the_sign_of_zero(length):
    for first, last in ((np.inf, 1.0), (np.inf, -np.inf), (np.nan, 1.0), (-0.0, -0.0), (1e308, 1e308)):
        x = np.full((length, 2), -0.0)
        x[0], x[-1] = first, last
        check(lambda x: (x[:, 0].sum(), x.sum(0), x.sum(1)), x)


@pytest.mark.parametrize("dtype", ["f4", "i1", "?", "c16"])
def test_matmul_of_every_rank(dtype):
    lefts, rights = [(6,), (7, 6), (2, 1, 7, 6), (2, 6)], [(6,), (6, 9), (3, 6, 9), (6, 1)]
    for left, right in itertools.product(lefts, rights):
        check_every_way(lambda a, b: (a @ b, np.dot(a, b)), whole(*left, dtype=dtype), whole(*right, dtype=dtype))


def test_other_products():
    def program(a, v):
        return (
            np.vecdot(a, v),
            np.vecdot(a, a, axis=1),
            np.matvec(a, v),
            np.vecmat(v, a.mT),
            np.dot(a, 2),
            np.eye(4) @ a,
            v.dot(v),
        )

    check_every_way(program, whole(2, 4, 5, dtype="f4"), whole(5, dtype="i4"))


def test_creators_give_arrays_to_assign_into():
    def program(np, x):
        table, unit = np.zeros((3, 4)), np.eye(3)
        table[1] = x
        table[:, 0] += x[:3]
        unit[0, 1] = x.sum()
        filled = np.full_like(x, 2, dtype=int)
        filled[::2] = x[:2] * 1.5
        assert np.array(["a", "b"])[1] == "b"
        assert int(np.ones(3).sum()) == 3
        return (
            table,
            unit,
            filled,
            np.array([[x[0], 1], [2, x[1]]]),
            np.asarray(x, "f4"),
            np.full(2, x[0]),
            np.arange(4) * x,
        )

    assert_same(ff.function(program)(ff.numpy, whole(4) + 1), program(np, whole(4) + 1))
    assert type(ff.numpy.zeros(3)) is np.ndarray
    assert ff.numpy.linalg is np.linalg


def test_the_ff_namespace_gives_tensors_and_takes_names():
    x = [[1.0, 2.0], [3.0, 5.0]]
    results = {
        ff.reduce_sum(x, [0], name="total"): [4, 7],
        ff.reduce_mean(x, axis=1, keepdims=True): [[1.5], [4]],
        ff.reduce_max(x): 5,
        ff.reduce_min(x): 1,
        ff.cast(x, ff.int8): x,
        ff.matmul(x, [1, 0], name="product"): [1, 3],
        ff.abs(-2): 2,
        ff.zeros(2, name="nothing"): [0, 0],
    }
    for tensor, expected in results.items():
        assert tensor.tolist() == expected
    assert all(hasattr(ff, name) for name in ff.__all__)


def test_keywords_that_numpy_accepts():
    def program(x):
        return (
            x.astype(dtype=np.float32), x.astype("i4", order="C"), np.clip(x, 0, 1, dtype="f4"),
            np.zeros_like(x, subok=False), np.broadcast_to(x, (2, 3), subok=True), np.matmul(x, x, casting="safe"),
            np.round(x * (1 + 1j) / 3, 2),
        )  # fmt: skip

    check_every_way(program, whole(3))


@pytest.mark.parametrize("lengths", [(9, 4), (4, 9), (5, 5), (50, 35), (34, 40), (3, 1)], ids=str)
def test_convolutions(lengths):
    def program(a, v):
        return [f(a, v, mode) for f in (np.convolve, np.correlate) for mode in ("full", "same", "valid")]

    a, v = normal(lengths[0]), normal(lengths[1], seed=1)
    check_every_way(program, a, v, rtol=1e-10)
    check(program, -abs(a), 0 * abs(v))
    v[0] = np.inf
    check(program, a, v, rtol=1e-10)
    with ff.options(jit=False):
        check(program, a + 1j * a[::-1], whole(lengths[1]) * 1j + 1, rtol=1e-10)
        check(program, whole(lengths[0], dtype="i1") * 50, whole(lengths[1], dtype="i1"))


def test_gradient_and_sinc():
    def program(x, n):
        slopes = *np.gradient(x, 0.5, 3), np.gradient(x, 0.1, axis=-1, edge_order=2), np.gradient(n[:2, 0])
        return *slopes, np.sinc(x), np.sinc(n - 1)

    check_every_way(program, normal(3, 12, dtype="f4"), whole(4, 2, dtype="i2"), rtol=1e-6)


def test_a_padded_scalar_can_be_written_to():
    def program(x):
        padded = np.pad(x.sum(), 1)
        padded[...] = 7
        return padded

    check(program, normal(3))


def test_complex_parts_that_are_not_finite_stay_apart():
    x = np.array([complex(1, np.inf), complex(2, -np.inf), complex(3, np.nan), complex(np.inf, 4)])
    for function in (lambda x: np.round(x, 1), lambda x: np.nan_to_num(x, posinf=np.inf)):
        assert_same(ff.function(function)(x).view(float), function(x).view(float))


def test_casts_are_checked_as_numpy_checks_them():
    target = ff.constant(np.zeros(2, np.int8))
    np.copyto(target, np.array([1, 2], np.uint64))
    assert target.tolist() == [1, 2]
    for refused in (lambda x: np.matmul(x, x, dtype=int), lambda x: np.repeat(x, np.array([1.7]))):
        with pytest.raises(TypeError):
            ff.function(refused)(normal(2))

"""The everyday functions: compiled and eager against NumPy, and their derivatives and batches by the checker."""

import re
import traceback

import numpy as np
import pytest
from helpers import assert_same, check, kernel_count, normal

import fusedflow as ff
import fusedflow.numpy as fnp
from fusedflow._features.authoring import checker
from fusedflow._frontend.tracing.dispatch import NUMPY_FUNCTIONS
from fusedflow.testing import check_op

V, M, T, S = normal(7), normal(4, 5), normal(2, 3, 4), normal(4, 4) + 4 * np.eye(4)
WITH_NANS = np.where(M > 0.8, np.nan, M)
NAMES = {"v": V, "m": M, "t": T, "s": S, "n": WITH_NANS, "i": np.array([3, 0, 3, -1]), "z": M + 1j * M[::-1]}
NAMES |= {"b": M > 0, "k": np.arange(12, dtype=np.int8).reshape(3, 4) % 5, "f": M.astype(np.float32), "e": M[:0]}

CALLS = """
m[i] | m[:, i] | m[i, i] | m[i[:, None], i] | t[1, :, i] | t[:, 1, i] | t[[0, 1], :, [1, 2]] | t[..., i, None] | m[i[0]]
m[i[0], i[1]] | m[None, i[0], 1:] | m[i[0], i] | v[i[0] - 1 : i[0] + 2] | m[:, 2 * i[1] : 2 * (i[1] + 1)] | m[[]]
m[M > 0] | t[:, [True, False, True]] | np.take(m, i) | m.take(i, 1) | np.take(v, 3 * i, mode="wrap") | m.T[i][::-1]
np.take(v, 3 * i, mode="clip") | np.take_along_axis(m, np.argsort(m), 1) | np.take_along_axis(m, i[None, :1], 0)
np.take_along_axis(m, i, None) | np.bincount(abs(i), minlength=6) | np.bincount(abs(i), v[:4], 5) | np.histogram(m, 4)
np.histogram(f, 3, (-1, 1)) | np.histogram(k, 4) | np.histogram(m, [-1, 0, 2], weights=m)
np.histogram(v, 3, (-2, 2), density=True) | np.searchsorted(np.sort(n, None), n) | np.digitize(m, [1, 0, -1])
np.searchsorted(np.sort(n, None), n, "right") | np.searchsorted(v, m, sorter=v.argsort()) | np.digitize(k, [1, 3], True)
np.interp(m, np.sort(v), v * v) | np.interp(m, [-1, 0.5], v[:2], 7, 8) | np.interp(n, [0.0], [2.0])
np.interp(v, v, v, period=2) | np.cumsum(m) | b.cumsum(0) | k.cumprod(1) | np.cumprod(t, -2)
np.cumulative_sum(m, axis=0, include_initial=True) | np.cumulative_prod(v) | np.cumsum(e, 0) | np.maximum.accumulate(m)
np.add.accumulate(k, 1) | np.logical_or.accumulate(b) | np.diff(m) | np.diff(t, 2, 1) | np.diff(b)
np.diff(v, prepend=0, append=v[:2]) | np.roll(m, 7) | np.roll(m, (1, -2), (0, 1)) | np.roll(m, i[0], 1)
np.roll(e, 1, 0) | np.flip(t) | np.flip(t, (0, -1)) | np.flipud(m) | np.fliplr(m) | np.pad(m, 1)
np.pad(m, ((1, 0), (2, 3)), constant_values=((1, 2), (3, 4))) | np.pad(m, (2, 6), "reflect") | np.pad(v, 9, "wrap")
np.pad(m, 2, "edge") | np.pad(k, 1, "symmetric") | np.tile(m, 2) | np.tile(v, (2, 1, 3)) | np.repeat(m, 2)
m.repeat(3, 0) | np.repeat(m, [1, 0, 2, 1], 0) | np.split(m, 2) | np.split(v, [2, 2, 30]) | np.array_split(m, 3, 1)
np.hsplit(m, [1]) | np.vsplit(m, 2) | np.hstack([v, 1, v]) | np.hstack([m, f]) | np.vstack([v, v]) | np.dstack([m, m])
np.column_stack([v[:4], m]) | np.append(m, 1) | np.meshgrid(v, m[0]) | np.meshgrid(v, i, m, indexing="ij", sparse=True)
np.linspace(v[0], v[1], 5) | np.linspace(f[0], 2, 4, False, axis=1) | np.linspace(0, i[0], 1)
np.linspace(i[0], 9, 4, dtype=int) | np.triu(m) | np.tril(t, -1) | np.triu(v, 1) | np.diag(v) | np.diag(v, 2)
np.diag(v, -1) | np.diag(m, 1) | np.trace(m, -1) | np.diagonal(t, 1, 2, 1) | k.trace() | np.linalg.trace(t)
np.linalg.diagonal(t, offset=9) | np.outer(m, v) | np.linalg.outer(v, i) | np.tensordot(t, t, ((0, 2), (0, 2)))
np.tensordot(t, m, 1) | np.tensordot(v, v, 0) | np.inner(m, m) | np.vdot(z, z) | np.kron(m, v)
np.cross(t[..., :3], v[:3]) | np.linalg.cross(t, t[::-1], axis=1) | np.einsum("ij,kj", m, m) | np.einsum("ii", s)
np.einsum("ii->i", s) | np.einsum("bij,jk,bik->b", t, s, t) | np.einsum("...j,jk->...k", t, m)
np.einsum("i,j->ji", v, i) | np.einsum(m, [0, 1], [1]) | np.einsum("ij,ij->i", m, m[:1]) | np.einsum("ij,j", k, k[0])
np.einsum("i...,...->...i", m, m[0]) | np.einsum("i,,i", v, v[0], v) | np.sort(n) | np.sort(t, 0)
np.argsort(k, None, stable=True) | np.median(v) | np.median(n, 0) | np.median(t, (0, 2), keepdims=True) | np.median(k)
np.quantile(m, 0.3, 1) | np.quantile(f, 0.25) | np.percentile(t, [0, 35, 100], 1, keepdims=True) | np.ptp(m, 0)
np.nansum(n, 0) | np.nanmean(n) | np.nanprod(n, 1) | np.nanvar(n, ddof=1) | np.nanstd(n, 1) | np.nanmax(n, 0)
np.nanmin(k) | np.count_nonzero(k, 0) | np.average(m, 1, abs(v[:5])) | np.average(k, returned=True)
np.trapezoid(m, v[:4], axis=0) | np.trapezoid(v) | np.cov(m) | np.cov(v) | np.cov(v, v**2, bias=True)
np.cov(f, rowvar=False) | np.cov(z) | np.corrcoef(m) | np.cov(m, fweights=[1, 2, 1, 3, 1], aweights=abs(v[:5]))
np.add.reduce(k) | np.multiply.reduce(m, (0, 1)) | np.maximum.reduce(m, 1)
np.logaddexp.reduce(t, (0, 2), keepdims=True) | np.subtract.reduce(m) | np.bitwise_and.reduce(k)
np.logical_and.reduce(m) | np.subtract.outer(v, m) | np.less.outer(i, i) | np.nan_to_num(n)
np.isclose(n, f, equal_nan=True) | np.angle(z) | np.polyval(v, m) | np.linalg.norm(t) | np.linalg.norm(m, 1)
np.linalg.norm(m, 2) | np.linalg.norm(m, "nuc") | np.linalg.norm(t, 3, 1, True) | np.linalg.norm(z, axis=0)
np.linalg.norm(k, -np.inf) | np.linalg.vector_norm(t, ord=np.inf) | np.linalg.matrix_norm(t, keepdims=True)
np.linalg.solve(s, m) | np.linalg.solve(s, v[:4]) | np.linalg.solve(s, t.mT) | np.linalg.inv(s) | np.linalg.det(s)
np.linalg.slogdet(s) | np.linalg.cholesky(s) | np.linalg.cholesky(s @ s.T, upper=True) | np.linalg.eigh(s)
np.linalg.eigvalsh(s, "U") | np.linalg.qr(m) | np.linalg.svd(m, False) | np.linalg.svd(m).S | np.linalg.svdvals(t)
np.linalg.qr(m.T, "r") | np.linalg.pinv(m) | np.linalg.pinv(z) | np.linalg.matrix_rank(k) | np.linalg.matrix_power(s, 5)
np.linalg.matrix_power(s, -2) | np.linalg.matrix_power(k[:, :3], 0) | abs(np.linalg.eigh(z @ z.conj().T)[1])
np.fft.fft(m) | np.fft.ifft(z, 3, 0, "ortho") | np.fft.rfft(f, 8) | np.fft.irfft(z) | np.fft.hfft(z) | np.fft.ihfft(v)
np.fft.fft2(m) | np.fft.ifftn(t, (3, 3), (0, 2)) | np.fft.irfftn(np.fft.rfftn(t)) | np.fft.fftshift(m)
np.fft.ifftshift(m, 1) | m[m > 0].sum() | m[b].mean() | m[b].max() | m[m[:, 0] > 0].std(0) | (m[b] * np.exp(m[b])).min()
m[b] @ m[b] | m[:, b[0]].sum(1) | m[b[:, 0]].sum(1).var() | m[b[:, 0], 1].prod() | m[b[:, 0]][:, 1:].sum()
m[b][m[b] > 1].sum() | v[i[i >= 0]].sum() | np.count_nonzero(k[k > 1] - 2) | (2 ** i[i >= 0]).sum()
t[0, :, v[:4] > 0].sum(0) | m.sum() / m[b].size
"""
CALLS = [call for line in CALLS.strip().splitlines() for call in line.split(" | ")]


def program(call):
    names = sorted(NAMES.keys() & set(compile(call, "", "eval").co_names))
    return eval(f"lambda {', '.join(names)}: {call}", {"np": np, "M": M.copy()}), [NAMES[name] for name in names], names


def as_arrays(result):
    return list(map(as_arrays, result)) if isinstance(result, tuple | list) else np.asarray(result)[()]


@pytest.mark.parametrize("call", CALLS)
def test_values(call):
    function, args, names = program(call)
    tolerance = dict.fromkeys(("rtol", "atol"), 1e-5 if "f" in names else 1e-12) | {"zero_signs": False}
    expected = check(function, *args, **tolerance)
    assert_same(as_arrays(function(*map(ff.constant, args))), expected, **tolerance)


# Finite differences cannot take NaNs, or values on an edge. The checker's other indices would leave a slice's range.
SMOOTH = [
    call for call in CALLS if not {"n", "f"} & set(program(call)[2]) and not re.search(r"period|\] : |1 : i", call)
]


@pytest.mark.parametrize("call", SMOOTH)
def test_rules(call, monkeypatch):
    function, args, _ = program(call)
    function.name, function.gradient, function.jvp = call, True, None
    monkeypatch.setattr(checker, "options", lambda **_: ff.options(jit=False))  # The values were compiled above.
    check_op(function, *args)


def test_gathers_and_masks_fuse():
    x, places = normal(1000), np.arange(1000)[::-1]

    def shrink(x, y):
        x[x > 0] = np.sqrt(x[x > 0]) * y[x > 0]

    for function, args in (
        (lambda x, i: (np.exp(x[i + 1 - 1]) * x).sum(), (x, places)),
        (lambda x: np.log(x[x > 0]).mean(), (x,)),
        (lambda x, grid: 2 * np.interp(x, grid, grid[::-1]), (x, np.arange(50.0))),
        (shrink, (x, x.copy())),
    ):
        assert kernel_count(function, *args) == 1


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize(
    "statement",
    "x[i] | x[i[0]] | x[:0][i] | x[i] = 0 | np.add.at(x, i, 1) | np.take(x, i) | np.take_along_axis(x, i, 0)".split(
        " | "
    ),
)
@pytest.mark.parametrize("index", [5, -6, 2**63 - 1, -(2**63)])
def test_an_index_out_of_range(statement, index, jit):
    namespace = {"np": np}
    exec(f"def program(x, i):\n    {'return ' * (' = ' not in statement)}{statement}", namespace)
    whole = np.ones(7)
    with ff.options(jit=jit), pytest.raises(IndexError, match="out of bounds") as caught:
        ff.function(namespace["program"])(whole[1:-1], np.array([index, 1]))
    assert ("<string>", 2) in [(frame.filename, frame.lineno) for frame in traceback.extract_tb(caught.tb)]
    assert whole[0] == whole[-1] == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("m[b]", TypeError, "length depends on the data"),
        ("m[m > 9].max()", ValueError, "selects none"),
        ("m[b[0]]", IndexError, "does not fit"),
        ("m[v]", IndexError, "must hold integers"),
        ("m[i, i[:3]]", IndexError, "do not broadcast"),
        ("v[: i[0]]", TypeError, "length depends on the data"),
        ("v[i[0] : i[0] + 5]", IndexError, "does not fit"),
        ("np.bincount(abs(i))", TypeError, "length depends on the data"),
        ("np.bincount(abs(i), minlength=3)", ValueError, "from 0 to 2"),
        ("np.repeat(v[:4], i)", TypeError, "length depends on the data"),
        ("np.linalg.inv(s * 0)", np.linalg.LinAlgError, "Singular"),
        ("np.linalg.cholesky(m)", np.linalg.LinAlgError, "square"),
        ("np.einsum('ij,jk', m, m)", ValueError, "do not fit"),
    ],
)
def test_refusals_where_one_graph_is_needed(call, error, message):
    function, args, _ = program(call)
    with pytest.raises(error, match=message) as caught:
        ff.vmap(function)(*(arg[None] for arg in args))
    assert isinstance(caught.value, ff.errors.FusedFlowError)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda x: len(x[x > 0]) * x.sum(), [2, 2, 2, 2]),
        (lambda x: (x[x > 0] * x[x < 0]).sum(), [-2, 1, -4, 3]),
        (lambda x: np.bincount((x > 0).astype(int), x).prod(), [-6, 4, -6, 4]),
    ],
)
def test_gradients_through_lengths_that_the_data_decides(loss, expected):
    assert ff.grad(loss)(np.array([1.0, -2.0, 3.0, -4.0])).tolist() == expected


def test_each_lane_may_have_a_length_of_its_own():
    def spread(x):
        return len(x[x > 0]) + np.diff(np.sort(x[x > -1])).sum()

    rows = np.array([[1.0, -2, 3, 9], [4, 5, 6, 0], [-3, -4, -5, -6]])
    assert_same(ff.vmap(spread)(rows), np.array(list(map(spread, rows))))


def test_gradients_where_a_naive_rule_fails():
    x = np.array([4.0, -1.0, 0.0])
    assert_same(ff.grad(lambda x: np.sqrt(x[x > 0]).sum())(x), np.array([0.25, 0, 0]))
    assert_same(ff.grad(lambda x: np.nansum(x**2))(np.array([np.nan, 1])), np.array([0.0, 2]))
    assert_same(ff.grad(lambda a: np.linalg.eigh(a)[0].sum())(np.eye(3)), np.eye(3))
    with pytest.raises(ff.errors.NoGradientError, match="full_matrices=False"):
        ff.grad(lambda a: np.linalg.svd(a).Vh.sum())(M)


def test_a_plugin_never_sees_what_a_mask_leaves_out():
    @ff.elementwise_op
    def doubled_to_eight(t):
        while t < 8:
            t *= 2
        return t

    total = ff.function(lambda x: doubled_to_eight(x[x > 0]).sum())
    assert [total(np.array(x)) for x in ([3.0, -1, 5], [-1.0, 0, -2])] == [22, 0]


STANDARD = """abs acos acosh add all any argmax argmin argsort asin asinh astype atan atan2 atanh bitwise_and
bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor broadcast_arrays broadcast_to can_cast ceil
clip concat conj copysign cos cosh count_nonzero cumulative_prod cumulative_sum diff divide equal exp expand_dims expm1
flip floor floor_divide greater greater_equal hypot imag isfinite isinf isnan less less_equal log log10 log1p log2
logaddexp logical_and logical_not logical_or logical_xor matmul matrix_transpose max maximum mean meshgrid min minimum
moveaxis multiply negative nextafter not_equal permute_dims positive pow prod real reciprocal remainder repeat reshape
result_type roll round searchsorted sign signbit sin sinh sort sqrt square squeeze stack std subtract sum take
take_along_axis tan tanh tensordot tile tril triu trunc unstack var vecdot where arange asarray empty empty_like eye
full full_like linspace ones ones_like zeros zeros_like""".split()
EXTENSIONS = {
    "linalg": """cholesky cross det diagonal eigh eigvalsh inv matmul matrix_norm matrix_power matrix_rank
    matrix_transpose outer pinv qr slogdet solve svd svdvals tensordot trace vecdot vector_norm""",
    "fft": "fft ifft fftn ifftn rfft irfft rfftn irfftn hfft ihfft fftshift ifftshift",
}


def test_the_array_api_standard():
    assert set(STANDARD) <= set(ff.__all__)
    for module, names in EXTENSIONS.items():
        assert all(getattr(getattr(fnp, module), name) in NUMPY_FUNCTIONS for name in names.split())

    def portable(x):
        xp = x.__array_namespace__(api_version="2024.12")
        scale = xp.arange(7, dtype=x.dtype, device=x.device) * xp.fft.fftfreq(7)
        scale[0] = x[0] + xp.finfo(x.dtype).eps
        return xp.take(V, xp.argsort(x.to_device(x.device))) * scale, xp.isdtype(x.dtype, "real floating")

    found, is_real = ff.function(portable)(V)
    assert_same(found, portable(V)[0])
    assert is_real
    ties = ff.constant([1, 2, 1, 2])
    assert (fnp.argsort(ties, descending=True).tolist(), fnp.sort(ties, descending=True)[0]) == ([1, 3, 0, 2], 2)
    assert [fnp.nonzero(ties - 1)[0].tolist(), fnp.unique_counts(ties).counts.tolist()] == [[1, 3], [2, 2]]
    assert fnp.from_dlpack(ties).tolist() == [1, 2, 1, 2]

"""Running totals, sorting, masks, linear algebra and FFTs: on every dtype and layout, in loops and transforms."""

import itertools
import os
import warnings

import numpy as np
import pytest
import scipy.linalg
from helpers import DTYPES, assert_same, check, kernel_count, normal
from numpy.lib.stride_tricks import sliding_window_view

import fusedflow as ff
import fusedflow.numpy as fnp

L = np.linalg
METHODS = """linear lower higher nearest midpoint inverted_cdf averaged_inverted_cdf closest_observation hazen weibull
interpolated_inverted_cdf median_unbiased normal_unbiased""".split()


def scattered(ufunc, x, *values):
    ufunc.at(x := x.copy(), np.arange(len(x)) // 3, *values)
    return x


def masked_update(x):
    y = x.copy()
    y[np.flatnonzero(x.real > 2)] = x[x.real > 2][::-1]
    np.add.at(y, np.flatnonzero(x.real > 3) // 2, x[x.real > 3])
    return y


def whole(x):
    return abs(x).astype(int)


def square(x, size):
    """A matrix that is far from singular, with the dtype of `x`."""
    return (np.tile(x, size * size)[: size * size].reshape(size, size) + 7 * size * np.eye(size)).astype(x.dtype)


def positive(x, size):
    return (a := square(x, size) / 7) @ a.conj().T


def triangular_solves(a, b):
    options = itertools.product(("N", "T", "C"), (False, True))
    unit = scipy.linalg.solve_triangular(a / 99, b[0], unit_diagonal=True)
    return unit, *(scipy.linalg.solve_triangular(a, b, trans, lower) for trans, lower in options)


def cholesky_solves(a, b):
    factors = [scipy.linalg.cho_factor(a, lower) for lower in (False, True)]
    return scipy.linalg.cholesky(a), factors[1][0], *(scipy.linalg.cho_solve(factor, b[0]) for factor in factors)


# Each takes a vector. The shapes of these results are fixed.
FIXED = {
    "running": lambda x: (x.cumsum(), (x / 3).cumprod(), np.maximum.accumulate(x), np.subtract.accumulate(x)),
    "running_axes": lambda x: [np.stack([x, x[::-1]]).cumsum(axis) for axis in (0, 1)],
    "index_tricks": lambda x: (
        np.r_[1, x, x[0]],
        np.r_[x, 0.5],
        np.r_[x, 2:5, [x[1]]],
        np.c_[x, np.c_[x, x]],
        np.c_[x[0], 1],
    ),
    "reduce_in_order": lambda x: np.subtract.reduce(x),
    "reduceat": lambda x: [ufunc.reduceat(x, [1, 4, 4, 9]) for ufunc in (np.add, np.maximum)],
    "sort": lambda x: (np.sort(x), np.sort(x[:9]), np.sort(x, stable=True), x.argsort(), x.argsort(stable=True)),
    "partition": lambda x: (np.partition(x, 3), x.argpartition([1, -2])),
    "median": lambda x: (np.median(x), np.median(x[:6].reshape(2, 3), 1)),
    "quantile": lambda x: [np.quantile(x[:20], [0, 0.25, 0.33, 0.5, 1], method=method) for method in METHODS],
    "weighted_quantile": lambda x: np.quantile(x, [0, 0.4], weights=np.arange(len(x)) % 3, method="inverted_cdf"),
    "at": lambda x: [scattered(ufunc, x, x) for ufunc in (np.add, np.multiply, np.minimum, np.fmax)],
    "at_with_casts": lambda x: [
        scattered(np.square, x // 4),
        scattered(np.logical_xor, x, x),
        scattered(np.less, x, x),
    ],
    "at_across_dtypes": lambda x: [
        *(scattered(ufunc, x, np.linspace(1, 2, len(x))) for ufunc in (np.add, np.multiply)),
        scattered(np.ldexp, x.real, np.arange(len(x)) % 2),
        *(scattered(ufunc, whole(x), np.arange(len(x), dtype=np.int8) % 5) for ufunc in (np.gcd, np.lcm)),
    ],
    "convolve": lambda x: [f(x, x[:n], m) for f in (np.convolve, np.correlate) for n in (3, 34) for m in MODES],
    "windows": lambda x: (sliding_window_view(x, 3).max(1), sliding_window_view(x[:12].reshape(3, 4), (2, 3)).copy()),
    "polyval": lambda x: np.polyval(x[:3], x),
    "delete": lambda x: (np.delete(x, [1, -1]), np.delete(x, np.s_[::2]), np.delete(x, x.argmax()), np.append(x, x[0])),
    "block": lambda x: (np.block([[x[:2], x[2]], [x[3:6]]]), np.block([x[0], x])),
    "pad": lambda x: [np.pad(x[:6].reshape(2, 3), (2, 5), mode, **options) for mode, options in PADDINGS],
    "gradient": lambda x: [np.gradient(x, np.arange(len(x)) ** 1.5, edge_order=order) for order in (1, 2)],
    "corrcoef": lambda x: np.corrcoef(x, x[::-1]),
    "fft": lambda x: (np.fft.fft(x), np.fft.ifft(x, norm="ortho"), np.fft.irfft(np.fft.rfft(x.real, 13), 13)),
    "fft2": lambda x: np.fft.fft2(x[:12].reshape(3, 4), norm="forward") * np.fft.fftfreq(4, abs(x).max() + 1.0),
    **{
        f"solve_{size}": lambda x, n=size: (
            L.inv(a := square(x, n)),
            L.det(a / (7 * n)),
            *L.slogdet(a[::-1] if a.dtype.kind == "u" else -a),  # Wrapped round, it would be nearly singular.
            L.solve(a, x[:n]),
        )
        for size in (1, 3, 9)
    },
    **{f"cholesky_{size}": lambda x, n=size: L.cholesky(positive(x, n)) for size in (3, 9)},
    **{f"triangular_{size}": lambda x, n=size: triangular_solves(square(x, n), square(x, n)) for size in (2, 9)},
    "cho_solve": lambda x: cholesky_solves(positive(x, 3), square(x, 3)),
    "spectra": lambda x: (L.eigvalsh(positive(x, 3)), L.svdvals(square(x, 3)), abs(L.eigvals(square(x, 3))).max()),
    "factors": lambda x: (*L.qr(square(x, 4)[:, :3]), *L.svd(square(x, 3)), abs(L.eigh(positive(x, 3))[1])),
    "lstsq": lambda x: L.lstsq(square(x, 5)[:, :2], x[:5])[::3],
}
MODES = ("full", "same", "valid")
PADDINGS = [
    *((mode, {}) for mode in ("maximum", "mean", "median", "linear_ramp")),
    ("minimum", {"stat_length": (1, 2)}),
    ("linear_ramp", {"end_values": (1, 4)}),
    *((mode, {"reflect_type": "odd"}) for mode in ("reflect", "symmetric")),
]
# The data decides the lengths of these. Transforms take only the first group.
SELECTING = {
    "nonzero": lambda x: (x[np.nonzero(x.real > 2)], x[np.flatnonzero(x.real > 3)], x[np.where(x.real < 2)]),
    "unique": lambda x: np.unique(x),
    "delete_many": lambda x: (np.delete(x, x.real > 2), np.delete(x, whole(x[:3])), np.extract(x.real > 2, x)),
}
VARIABLE = SELECTING | {
    "mask": lambda x: (x[x.real > 2], x[x.real > 99], (m := x[:12].reshape(3, 4))[m.real > 2], m[:, m[0].real > 1]),
    "indices": lambda x: (*(m := x[:12].reshape(3, 4)).nonzero(), np.argwhere(m), m[np.nonzero(m)], len(x[x != 0])),
    "unique_all": lambda x: np.unique(x[:12].reshape(3, 4), True, True, True),
    "bincount": lambda x: (np.bincount(whole(x)), np.bincount(whole(x), x.real), np.bincount(whole(x)[x != 1])),
    "repeat": lambda x: (x.repeat(whole(x)), np.repeat(x[:6].reshape(2, 3), whole(x[:3]), 1), np.tile(x, whole(x[1]))),
    "joins": lambda x: (
        np.append(y := x[x.real > 2], x[0]),
        np.concatenate([x, y]),
        np.column_stack([y, y]),
        np.diff(y),
    ),
    "joins_by_index": lambda x: (np.r_[0, y := x[x.real > 2], x[0]], np.c_[y, y], np.diff(y, prepend=0, append=x[:2])),
    "runs": lambda x: [
        ufunc.reduceat(x, np.r_[0, np.flatnonzero(np.diff(x)) + 1]) for ufunc in (np.add, np.maximum, np.multiply)
    ],
    "segments": lambda x: (
        np.add.reduceat(y := x[x != 2], [1, 4, 4, 2]),
        np.minimum.reduceat(np.c_[y, y[::-1]], np.flatnonzero(y == 1)[::-1]),
        np.add.reduceat(np.stack([x, x]), np.flatnonzero(x == 1), axis=-1),
        np.add.reduceat(x, np.flatnonzero(x == 99)),
        np.maximum.reduce(y),
    ),
    "ordered": lambda x: (np.sort(y := x[x != 2]), y.argsort(), y.cumsum(), np.median(y), np.minimum.accumulate(y)),
    "quantiles": lambda x: (np.percentile(x[x != 2], 30), np.quantile(x[x != 2], [0.1, 1], method="higher")),
    "search": lambda x: (np.searchsorted(np.unique(x.real), x.real, "right"), np.digitize(x.real[x != 2], [1, 3])),
    "interp": lambda x: np.interp(np.flatnonzero(x == 1), np.flatnonzero(x != 1), x[x != 1]),
    "update": masked_update,
    "split": lambda x: np.split(x, [x.argmax() % 5, 9]),
    "histogram": lambda x: [
        np.histogram(whole(x) * 1.7, "auto"),
        np.histogram(whole(x), "scott"),
        np.histogram(whole(x), "rice", (1, 4)),
        np.histogram(whole(x)[x != 1], 3),
    ],
    "lstsq_residuals": lambda x: (*L.lstsq(square(x, 5)[:, :2], x[:5])[1:3], L.lstsq(np.outer(x, [1, 1]), x)[1]),
}
CASES = FIXED | VARIABLE
# SciPy computes these in a dtype of its own, so they stay Python.
PLAIN = {
    (name, dtype)
    for name in ("triangular_2", "triangular_9", "cho_solve")
    for dtype in ("bool", "int8", "uint8", "int16", "uint16", "float16")
}


def sample(dtype, length=40):
    rng = np.random.default_rng(length)
    values = rng.integers(0, 6, length) + (1j * rng.integers(0, 2, length) if np.dtype(dtype).kind == "c" else 0)
    return values.astype(dtype)


def agree(actual, expected, dtype):
    rtol = 1e-11 if np.dtype(dtype).char in "dDlLiI" else 2e-2 if np.dtype(dtype).char in "e?bB" else 2e-4
    assert_same(actual, expected, rtol=rtol, atol=rtol, zero_signs=False)


def outcome(function, x):
    """The result, or the class of the error."""
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return function(x)
    except (TypeError, ValueError, IndexError, L.LinAlgError) as error:
        return next(kind for kind in type(error).__mro__ if not kind.__module__.startswith("fusedflow"))


def compare(function, x, **options):
    expected = outcome(function, x)
    if isinstance(expected, type):
        assert outcome(ff.function(function), x) is expected
    else:
        agree(ff.function(function, **options)(x), expected, x.dtype)


@pytest.mark.parametrize("name", CASES)
def test_every_dtype(name):
    """A quarter of the dtypes are compiled, or all with EVERY_DTYPE=1. Others are interpreted, where they can be."""
    for number, dtype in enumerate(DTYPES):
        is_compiled = dtype == "f8" or number % 4 == len(name) % 4 or "EVERY_DTYPE" in os.environ
        if not is_compiled and (name in VARIABLE or name == "spectra"):
            continue
        with ff.options(jit=is_compiled), warnings.catch_warnings(action="ignore"):
            try:
                compare(CASES[name], sample(dtype), strict=(name, dtype.name) not in PLAIN)
            except Exception as error:
                error.add_note(f"on {dtype}")
                raise


@pytest.mark.parametrize("name", CASES)
def test_strided_empty_and_special_inputs(name):
    special = sample(float)
    special[[2, 7, 8]] = np.nan, np.inf, np.nan
    compare(CASES[name], sample(float, 120)[::-3], strict=True)
    with warnings.catch_warnings(action="ignore"):
        compare(CASES[name], sample(float, 0))
        if name in ("running", "sort", "partition", "median", "at", "unique", "unique_all", "ordered", "search"):
            compare(CASES[name], special, strict=True)


def total(results):
    leaves = results if isinstance(results, tuple | list) else [results]
    return sum(total(x) if isinstance(x, tuple | list) else np.sum(np.sin(x.real) + x.imag) for x in leaves)


@pytest.mark.parametrize("name", CASES)
def test_in_a_native_loop(name):
    def rows(table):
        found = np.zeros(len(table))
        for i in range(len(table)):
            results = CASES[name](table[i])
            while isinstance(results, tuple | list):
                results = results[0]
            found[i] = np.sum(abs(results))
        return found

    table = sample(float, 20 * 40).reshape(20, 40)
    report = ff.function(rows, strict=True).explain(table)
    assert [step.name.split()[0] for step in report.steps] == ["kernel"] * len(report.steps), report
    check(rows, table, rtol=1e-10)


@pytest.mark.parametrize("name", sorted((FIXED | SELECTING).keys() - {"at_with_casts"}))
def test_gradients_and_batches(name):
    def loss(x):
        return total(CASES[name](x))

    x, direction = np.random.default_rng(0).permutation(40) / 9 + 0.07, normal(40)
    with ff.options(jit=False):
        slope = (loss(x + 1e-7 * direction) - loss(x - 1e-7 * direction)) / 2e-7
        np.testing.assert_allclose(ff.grad(loss)(x) @ direction, slope, rtol=1e-4, atol=1e-5)
        batch = np.stack([x, x[::-1], x * 0.9])
        assert_same(ff.vmap(loss)(batch), np.array(list(map(loss, batch))), rtol=1e-9)


def test_a_new_length_captures_nothing():
    compiled = ff.function(lambda x: (x[x > 0], np.unique(whole(x)), np.bincount(whole(x))), strict=True)
    compiled(normal(100))
    before = ff.stats()
    assert len({len(compiled(normal(100, seed=seed) * seed)[0]) for seed in range(9)}) > 3
    assert ff.stats() == before


def test_a_result_beyond_its_room_is_still_right():
    check(np.bincount, np.array([3, 5_000_000]))
    check(np.repeat, np.array([1, 2], np.int8), np.array([1, 5_000_000]))
    check(lambda x: np.bincount(x, minlength=3), np.array([1, 7]))


@pytest.mark.parametrize("length", range(1, 17))
def test_sorting_networks(length):
    """By the zero-one principle, a network that sorts every row of zeros and ones sorts everything."""
    check(np.sort, (np.arange(1 << length)[:, None] >> np.arange(length) & 1).astype(np.int8))


SINGULAR = [[[1, 2], [2, 4]], np.arange(1, 10).reshape(3, 3), np.zeros((2, 2)), np.ones((9, 9)), [[np.nan, 1], [1, 1]]]


@pytest.mark.parametrize("matrix", [*SINGULAR, np.diag([1e200, 1e200, 1e-200, 1e-200]), -np.eye(2)])
@pytest.mark.parametrize("function", [L.inv, L.det, L.cholesky], ids=lambda function: function.__name__)
def test_awkward_matrices_are_left_to_lapack(function, matrix):
    stack = np.stack([np.eye(len(matrix))] * 20 + [matrix])
    for x in (stack, stack[-1]):
        expected, actual = outcome(function, x), outcome(ff.function(function, strict=True), x)
        assert actual is expected if isinstance(expected, type) else np.allclose(actual, expected, 1e-12, 0, True)


def test_a_singular_matrix_is_an_error_under_a_transform():
    for size in (2, 9):
        with pytest.raises(L.LinAlgError, match=r"Singular matrix\n.*test_library_functions"):
            ff.grad(lambda a: L.inv(a).sum())(np.ones((size, size)))


def test_small_matrices_are_vectorized_across_a_stack():
    (kernel,) = ff.function(L.inv).explain(stack := normal(5000, 3, 3)).kernels
    assert " lanes" in kernel.source
    check(L.inv, stack, rtol=1e-8)


def test_the_data_decides_whether_eigenvalues_are_real():
    compiled = ff.function(lambda a: (*L.eig(a), L.eigvals(a) * 2), strict=True)
    for a in (np.array([[1.0, 2], [2, 1]]), np.array([[0.0, 1], [-1, 0]])):
        assert_same(compiled(a), (*L.eig(a), L.eigvals(a) * 2))


@pytest.mark.parametrize(
    "function", [np.fft.fft2, np.sort, np.argsort, L.inv, np.median, lambda x: x.cumsum(0), lambda x: x.ravel()[::7]]
)
def test_stacks_give_one_result_on_any_number_of_threads(function):
    x, compiled, results = normal(300, 12, 12), ff.function(function, strict=True), []
    for threads in (1, 3):
        with ff.options(threads=threads):
            results.append(compiled(x))
    assert_same(results[0], results[1])
    assert_same(results[0], function(x), rtol=1e-9, atol=1e-12)


def test_a_lone_library_call_is_one_kernel():
    assert [kernel_count(f, normal(20, 20)) for f in (L.inv, np.sort, np.fft.rfft, lambda x: x.cumsum(0))] == [1] * 4


def test_numpy_makes_the_calls_that_have_no_ops_on_eager_tensors():
    with pytest.warns(np.exceptions.ComplexWarning):
        np.multiply.at(counts := ff.constant([2.0, 3]), [0, 0], 1 + 2j)
    assert counts.tolist() == [2, 3]


def test_a_selection_that_shrinks_in_a_loop():
    def clipped(x):
        kept = x[np.isfinite(x)]
        while (abs(kept - kept.mean()) > 2.5 * kept.std()).any():
            kept = kept[abs(kept - kept.mean()) <= 2.5 * kept.std()]
        return kept

    check(clipped, normal(999))


def test_frequencies_take_a_dtype():
    def spectrum(x, step):
        return np.fft.rfft(x) * fnp.fft.rfftfreq(len(x), step, dtype=x.dtype), fnp.fft.fftfreq(5, dtype=np.float32)

    assert check(spectrum, normal(9, dtype="f4"), 0.5, rtol=1e-6)[0].dtype == np.complex64


def test_empty_pieces_and_selections():
    def pieces(x):
        none = x[x > 99]
        return (
            np.concatenate([np.zeros(0), x[x > 0], none]),
            np.unique(none),
            np.bincount(whole(none), none),
            none.cumsum(),
        )

    check(pieces, normal(30))


@pytest.mark.parametrize("shift", [-40, 40])
@pytest.mark.parametrize("columns", [0, 2])
def test_reduceat_checks_indices_that_the_data_selects(shift, columns):
    def program(x):
        np.add.reduceat(np.ones((40, 2))[:, np.arange(2) < x[0]], np.flatnonzero(x == 1) + shift)

    with pytest.raises(IndexError):
        ff.function(program)(np.r_[columns, sample(float, 39)])

"""Complex numbers and float16 in kernels: special values, branch cuts, accuracy, and every kind of access."""

import mpmath
import numpy as np
import pytest
from helpers import IS_WINDOWS, LENGTHS, assert_same, check, kernel_count, normal

import fusedflow as ff

UFUNCS = sorted({u for u in vars(np).values() if isinstance(u, np.ufunc) and not u.signature}, key=str)
ON_COMPLEX = [u for u in UFUNCS if any(loop.startswith("D" * u.nin + "->") for loop in u.types)]
# The real part of these is a difference of two terms, in NumPy as here, so its error is relative to the whole number.
CANCELLING = {np.expm1, np.log1p, np.power, np.float_power, np.multiply, np.square}
COMPLEX = ["c8", "c16"]


def complexes(*shape, dtype="c16", seed=0):
    return (normal(*shape, seed=seed) + 1j * normal(*shape, seed=seed + 1)).astype(dtype)


def from_parts(real, imag, dtype):
    z = np.empty(np.broadcast_shapes(np.shape(real), np.shape(imag)), dtype)
    z.real, z.imag = real, imag
    return z


def awkward(dtype, is_short=False):
    info = np.finfo(dtype)
    sizes = [0, 0.5, 1, 2, 3, np.inf]
    if not is_short:
        sizes += [info.smallest_subnormal, info.smallest_normal, 1e-20, 1e-3, 0.8, 25, np.log(info.max) + 0.2, 1e15]
        sizes += [info.max]
    parts = np.array([*sizes, *(-float(size) for size in sizes), np.nan], info.dtype)
    return from_parts(parts[:, None], parts, dtype).ravel()


def differences(ufunc, actual, expected):
    """Where two results differ in a special value, in the sign of a zero, or by more than a few roundings."""
    if expected.dtype.kind == "b":
        return actual != expected
    info, wrong = np.finfo(expected.dtype), np.zeros(expected.shape, bool)
    has_nan = np.isnan(expected)  # Beside a NaN, C leaves the sign of the other part open.
    for ours, theirs in ((actual.real, expected.real), (actual.imag, expected.imag)):
        scale = np.where(np.isfinite(expected), abs(expected), 0) if ufunc in CANCELLING else abs(theirs)
        scale += ufunc is np.log1p  # NumPy rounds `1 + z`, so its error is absolute.
        limit = (40 if "power" in ufunc.__name__ else 8) * info.eps * scale + 4 * info.smallest_subnormal
        is_close = np.isfinite(theirs) & (abs(ours - theirs) <= limit) | (ours == theirs)
        is_flipped = (ours == 0) & (theirs == 0) & (np.signbit(ours) != np.signbit(theirs)) & (ufunc not in CANCELLING)
        is_open = has_nan & ((abs(ours) == abs(theirs)) | np.isnan(ours) & np.isnan(theirs))
        wrong |= ~(is_close & ~is_flipped | is_open)
    return wrong


@pytest.mark.parametrize("dtype", COMPLEX)
@pytest.mark.parametrize("ufunc", ON_COMPLEX, ids=lambda ufunc: ufunc.__name__)
def test_special_values_and_branch_cuts(ufunc, dtype):
    values = awkward(dtype, is_short=ufunc.nin == 2)
    if IS_WINDOWS:  # There NumPy's own functions overflow early, and depart from C's rules for infinities and NaN.
        values = values[np.isfinite(values) & (abs(values) < 50) & ((abs(values) > 1e-30) | (values == 0))]
    operands = [axis.ravel() for axis in np.meshgrid(*[values] * ufunc.nin)]
    assert kernel_count(ufunc, *operands) == 1
    actual = ff.function(ufunc, strict=True)(*operands)
    with np.errstate(all="ignore"):
        expected = ufunc(*operands)
        assert actual.dtype == expected.dtype
        wrong = np.flatnonzero(differences(ufunc, actual, expected))
    assert not wrong.size, "\n".join(f"{[x[at] for x in operands]}: {actual[at]}, {expected[at]}" for at in wrong[:9])


@pytest.mark.parametrize("dtype", COMPLEX)
@pytest.mark.parametrize("name", "sqrt exp log sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh".split())
def test_each_part_is_accurate(name, dtype):
    rng = np.random.default_rng(0)
    scattered = from_parts(*(rng.standard_normal((2, 150)) * 10.0 ** rng.uniform(-6, 1.3, (2, 150))), dtype)
    z = np.concatenate([scattered, np.exp(1j * rng.uniform(-4, 4, 50)).astype(dtype)])
    actual = ff.function(getattr(np, name), strict=True)(z)
    with mpmath.workprec(200):
        exact = np.array([complex(getattr(mpmath, name)(mpmath.mpc(complex(item)))) for item in z])
    for ours, true in ((actual.real, exact.real), (actual.imag, exact.imag)):
        # Next to the unit circle, the error of a logarithm is absolute.
        least = np.finfo(dtype).eps if name == "log" else 0
        assert np.max(abs(ours - true) / np.spacing(np.maximum(abs(true), least).astype(ours.dtype))) <= 8


@pytest.mark.parametrize("dtype", COMPLEX)
def test_whole_powers(dtype):
    z = np.concatenate([awkward(dtype, is_short=True), complexes(99, dtype=dtype)])
    for actual, exponent in zip(ff.function(lambda z: [z**p for p in POWERS], strict=True)(z), POWERS, strict=True):
        with np.errstate(all="ignore"):
            assert not differences(np.power, actual, z**exponent).any(), exponent


POWERS = (0, 1, 2, 3, 4, 7, -1, -2, 0.5, 2.0)

ACCESSES = {
    "sums": lambda z: (z.sum(), z.sum(0), z.sum(1), z.mean(), z.var(), z[:5].prod(0), np.vdot(z, z)),
    "extremes": lambda z: (z.max(), z.min(0), z.argmax(), z.argmin(1), np.where(z.real > 0, z, 2)),
    "views": lambda z: (z.T * 2, z[::-1, ::2] + 1, z[:, 1] - z[:, 0], np.roll(z, 1, 0) + np.pad(z, 1)[2:, 2:]),
    "joins": lambda z: (np.stack([z, -z], -1), np.concatenate([z, z.conj()]), z.real.astype(z.dtype)),
    "gathers": lambda z: (z[np.arange(len(z)) % 2 * (len(z) - 1)], z[z.real > 0].sum()),
    "products": lambda z: (z @ z[0], z[:4].T @ z[:4], z[:, :3] @ z[0, :3], np.linalg.norm(z)),
}


@pytest.mark.parametrize("dtype", [*COMPLEX, "f2"])
@pytest.mark.parametrize("name", ACCESSES)
@pytest.mark.parametrize("rows", [1, 33, 4001])
def test_every_kind_of_kernel(name, rows, dtype):
    # Small whole numbers are exact in any order, even in float16.
    z = np.rint(complexes(rows, 19) * 0.6)
    z = z.real.astype(dtype) * (np.arange(rows) < 40)[:, None] if dtype == "f2" else z.astype(dtype)
    assert kernel_count(ACCESSES[name], z)
    check(ACCESSES[name], z, rtol=4 * np.finfo(dtype).eps, zero_signs=False)


@pytest.mark.parametrize("dtype", [*COMPLEX, "f2"])
@pytest.mark.parametrize("length", LENGTHS)
def test_writes(length, dtype):
    def update(z, places):
        z[::2] *= 2
        np.add.at(z, places, z[:1] + 1)
        z[places[0]] = 3
        return z

    z = np.rint(complexes(length))
    z, places = (z.real if dtype == "f2" else z).astype(dtype), np.arange(length)[::-3] // 2
    assert_same(ff.function(update, strict=True)(z.copy(), places), update(z.copy(), places))


def test_a_long_complex_sum_is_compensated():
    z = np.full(3_000_001, 0.1 + 0.7j, np.complex64)
    # Each lane adds 16 terms plainly.
    assert_same(ff.function(np.sum, strict=True)(z), np.complex64(complex(z[0]) * len(z)), rtol=16 * 2.0**-24)


def test_float16_conversions_are_exact():
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    check(lambda x: (x.astype("f4"), x.astype("f8"), x * x[::-1], np.spacing(x), np.nextafter(x, x[::-1])), every)
    finite = np.sort(every[np.isfinite(every)]).astype("f8")
    for dtype in ("f4", "f8"):
        ties = np.append((finite[1:] + finite[:-1]) / 2, [65520, -65520, 1e9]).astype(dtype)
        check(lambda x: x.astype("f2"), np.stack([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)]))


def propagate(steps, state):
    for step in steps:
        state = step @ state
    return state


def escape(points):
    counts = np.zeros(len(points), int)
    for i in range(len(points)):
        z = 0j
        while abs(z) < 2 and counts[i] < 20:
            z = z * z + points[i]
            counts[i] += 1
    return counts


def fourier(x):
    out = np.zeros(len(x), complex)
    for k in range(len(x)):
        for n in range(len(x)):
            out[k] += x[n] * np.exp(-2j * np.pi * k * n / len(x))
    return out


def running(x):
    total = 0
    for i in range(len(x)):
        total += x[i]
        x[i] = total / 2 if x[i].real > 0 else x[i] * 2
    part = x[: len(x) - int(abs(total)) % 5]
    return total, x, part.sum(), part.mean(), part.std(), np.linalg.norm(part), np.vdot(part, part), part @ part


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (propagate, (complexes(300, 2, 2) * 0.6, complexes(2, 2))),
        (propagate, (complexes(300, 6, 6, dtype="c8") * 0.3, complexes(6, dtype="c8"))),
        (escape, (complexes(2001),)),
        (fourier, (complexes(203),)),
        (running, (complexes(203),)),
        (running, (normal(203, dtype="f2"),)),
    ],
)
def test_loops_are_native(function, args):
    assert kernel_count(function, *args)
    actual, expected = (each(*map(np.copy, args)) for each in (ff.function(function, strict=True), function))
    assert_same(actual, expected, rtol=1e-3 if args[0].itemsize < 16 else 1e-9)

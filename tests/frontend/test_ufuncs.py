"""Every real-valued ufunc, in every dtype, on the values where implementations differ."""

import itertools

import numpy as np
import pytest
from helpers import DTYPES, MACHINE_DTYPES, assert_same, check, kernel_count

import fusedflow as ff
from fusedflow._compiler.backends.cpu import host

ALL = sorted({u for u in vars(np).values() if isinstance(u, np.ufunc) and not u.signature} - {np.isnat}, key=str)
ROUNDED = {
    getattr(np, name)
    for name in """exp exp2 expm1 log log2 log10 log1p logaddexp logaddexp2 power float_power cbrt hypot
    sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh""".split()
}
# Whether these return +0 or -0 in a tie depends on how NumPy was built.
ANY_ZERO = {np.maximum, np.minimum, np.fmax, np.fmin}


def awkward(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        small = [0, 1, 2, 3, 7, 8, 31, 32, 63, 64, 65, 100]
        return np.array(
            [*small, *(-n for n in small if info.min), info.min, info.min + 1, info.max - 1, info.max], dtype
        )
    info = np.finfo(dtype)
    sizes = [
        0,
        info.smallest_subnormal,
        info.smallest_normal,
        0.1,
        0.5,
        1,
        1.5,
        2,
        2.5,
        3,
        7,
        100.25,
        1e4,
        info.max,
        np.inf,
    ]
    return np.array([*sizes, *(-dtype.type(size) for size in sizes), np.nan], dtype)


def grid(*dtypes):
    return [axis.ravel() for axis in np.meshgrid(*map(awkward, dtypes))]


def compare(cases):
    """Runs `(ufunc, operands)` pairs as one function, which takes far less compiling than one for each."""
    results = ff.function(
        lambda operands: [ufunc(*args) for (ufunc, _), args in zip(cases, operands, strict=True)], strict=True
    )([operands for _, operands in cases])
    for (ufunc, operands), actual in zip(cases, results, strict=True):
        with np.errstate(all="ignore"):
            expected = ufunc(*operands)
        info = np.finfo(expected.dtype) if ufunc in ROUNDED and expected.dtype.kind == "f" else None
        tolerance = {"rtol": 5 * info.eps, "atol": info.smallest_subnormal} if info else {}
        if info and ufunc in (np.logaddexp, np.logaddexp2):
            tolerance["atol"] = info.eps  # Near zero the two terms cancel, in NumPy's formula as in ours.
        try:
            assert_same(actual, expected, zero_signs=ufunc not in ANY_ZERO, **tolerance)
        except AssertionError as error:
            error.add_note(f"in {ufunc.__name__}{tuple(str(operand.dtype) for operand in operands)}")
            raise


def cases_for(*dtypes):
    cases = []
    for ufunc in ALL:
        operands = grid(*dtypes[: ufunc.nin])
        if ufunc is np.ldexp:
            operands = np.meshgrid(operands[0], np.array([0, 1, -1, 130, -140, 1030, -1060, 2100, 10**12, -(10**12)]))
        if ufunc is np.power and np.result_type(*operands).kind != "f":
            operands[1] = np.maximum(operands[1], False)
        if ufunc is np.reciprocal and dtypes[0] == np.int32 and not host.is_x86():
            operands[0] = operands[0][operands[0] != 0]  # There NumPy's answer depends on the place in the array.
        try:
            ufunc.resolve_dtypes((*(operand.dtype for operand in operands), *[None] * ufunc.nout))
        except TypeError:
            with pytest.raises(ff.errors.DTypeError, match=f"{ufunc.__name__} is not defined for"):
                ff.function(ufunc, strict=True)(*operands)
        else:
            cases.append((ufunc, list(operands)))
    return cases


@pytest.mark.parametrize("dtype", [*MACHINE_DTYPES, np.dtype("f2")], ids=str)
def test_every_ufunc(dtype):
    # Cases that convert to float64 first are covered there, and by the test of casts.
    cases = cases_for(dtype, dtype)
    compare(
        [case for case in cases if dtype.kind == "f" or dtype in ("i2", "i8") or case[0] not in ROUNDED - {np.power}]
    )


@pytest.mark.parametrize("dtypes", [("i8", "u8"), ("u8", "i1"), ("u1", "i1"), ("?", "f4"), ("i4", "f4")], ids="-".join)
def test_mixed_dtypes(dtypes):
    compare([case for case in cases_for(*map(np.dtype, dtypes)) if case[0].nin == 2 and case[0] not in ROUNDED])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_float_remainders_and_quotients_are_exact(dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(50_000) * 10.0 ** rng.uniform(-9, 9, 50_000) for _ in range(2))
    a = np.concatenate([a, b.astype(dtype) * rng.integers(-99, 99, b.size)])
    check(lambda a, b: (np.fmod(a, b), a % b, a // b), a.astype(dtype), np.tile(b, 2).astype(dtype))


@pytest.mark.parametrize("source", [*MACHINE_DTYPES, np.dtype("f2")], ids=str)
def test_casts_of_values_in_range(source):
    values = awkward(source)
    for target in DTYPES:
        fitting = values
        if source.kind == "f" and target.kind in "iu":
            limits = np.iinfo(target)
            with np.errstate(over="ignore"):
                fitting = np.append(values, np.array([limits.max * 0.9, limits.min * 0.9], source))
                fitting = fitting[(fitting > limits.min - 1.0) & (fitting < limits.max)]
        check(lambda x, target=target: x.astype(target), fitting)


@pytest.mark.parametrize("dtype", DTYPES[:-1], ids=str)
def test_python_scalars_are_weak(dtype):
    x = np.arange(1, 4).astype(dtype)
    scalars = (True, 2, 0.5, 1j, np.float64(0.5), np.int8(2))
    for scalar, operation in itertools.product(scalars, (np.add, np.divide, np.equal, np.maximum)):
        with ff.options(jit=False):
            check(lambda x, s, f=operation: (f(x, s), f(s, x), x**s, np.where(x == 1, x, s)), x, scalar)


def test_python_integers_out_of_range():
    x = np.array([0, 200], np.uint8)
    check(lambda x: (x < 300, x == -1, x > -1, x >= 2**70, np.clip(x, -5, 300), x / 300), x)
    with pytest.raises(OverflowError, match=r"300 out of bounds for uint8\n.*test_ufuncs"):
        ff.function(lambda x: x + 300, strict=True)(x)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("exponent", [2, 2.0, 0.5, -1, -1.0, 1, 0])
def test_special_powers_are_bit_for_bit_even_as_arguments(dtype, exponent):
    x = np.concatenate([awkward(np.dtype(dtype)), np.random.default_rng(0).random(1000).astype(dtype)])
    check(lambda x: x**exponent, x)
    check(lambda x, p: x**p, x, exponent)


def test_negative_integer_power_raises_with_the_line():
    power = ff.function(lambda x, n: x**n)
    with pytest.raises(ValueError, match="negative integer powers are not allowed") as caught:
        power(np.full(100_000, 2), np.arange(99_998, -2, -1))
    assert "x**n" in str(caught.traceback[-1].statement)
    assert_same(power(np.full(5, 2), np.arange(5)), [1, 2, 4, 8, 16])


def test_clip_and_where():
    x, low, high = grid(*[np.dtype("f8")] * 3)
    check(lambda *v: (np.clip(*v), np.where(*v)), x, low, high, zero_signs=False)
    check(lambda x: (x.clip(0.0, 1), x.clip(-1, 0.0), x.clip(None, 1), x.clip(min=1), np.clip(x, None, None)), x)
    check(lambda x: (np.where(x, 1, 2.5), np.where(True, x, 0), np.clip(x, 0.5, 2)), np.arange(5, dtype="i1"))


def test_round():
    x = np.random.default_rng(0).standard_normal(100) * 100
    check(lambda x: (np.round(x), x.round(2), np.round(x, -1), x.astype(int).round(-1), x.astype("f4").round(1)), x)


def test_dtype_where_and_out_arguments():
    def program(x):
        out = np.zeros_like(x, dtype="f4")
        returned = np.divide(1, x, out=out, where=x != 0)
        return out, returned, np.add(x, x, dtype="f4"), np.modf(x, out=(None, np.ones_like(x)))

    check(program, np.arange(-3.0, 3))


def test_complex_and_half_precision_run_on_numpy():
    def program(x, half):
        wave = np.exp(1j * x)
        return (
            abs(wave.sum()) + x,
            (wave * wave.conj()).real,
            wave.imag.T,
            wave.var(),
            wave @ wave,
            (half * 2).mean(),
            wave[::2],
        )

    check(program, np.arange(6.0), np.arange(5, dtype="f2"), rtol=1e-14)


def test_real_ufuncs_fuse_with_their_neighbours():
    x = np.ones(100)
    for ufunc in ALL:
        if "d" * ufunc.nin + "->" in "".join(ufunc.types) and ufunc is not np.ldexp:
            assert kernel_count(lambda x, ufunc=ufunc: ufunc(*[x + 1] * ufunc.nin), x) == 1, ufunc

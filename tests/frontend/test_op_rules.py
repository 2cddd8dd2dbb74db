"""Walks the registry, so that no op escapes the checker."""

import io

import numpy as np
import pytest
from helpers import normal

import fusedflow as ff
from fusedflow._frontend import ops
from fusedflow._frontend.capture.library import Native
from fusedflow._frontend.ops.shaping import SLICE, TRANSPOSE
from fusedflow._frontend.tracing.tensor import apply_multiple
from fusedflow._ir.op import Elementwise
from fusedflow._ir.scalar.expr import Failure
from fusedflow.testing import check_op

BUILT_IN = {}
ops.fusedflow_register_ops(lambda op: BUILT_IN.update({op.name: op}))

A, B, CUBE = normal(2, 3), normal(2, 3, seed=1), normal(2, 3, 4)
UNIT, ABOVE_ONE = np.tanh(A), 1.1 + A * A
WHOLE, COMPLEX = np.array([[6, 1, 4], [3, 0, 9]]), A + 1j * B
SQUARES = [normal(2, 3, 3) + 4 * np.eye(3), normal(3, 3) + 1j * normal(3, 3, seed=1) + 4 * np.eye(3)]
ROWS, ROW = (range(2), range(3, 0, -2)), (1, range(3))

# Operands for the ufuncs whose domain is not all the reals.
INPUTS = {
    **dict.fromkeys("sqrt log log2 log10 log1p arccosh".split(), (ABOVE_ONE,)),
    **dict.fromkeys("arcsin arccos arctanh".split(), (UNIT,)),
    **dict.fromkeys(["power", "float_power"], (ABOVE_ONE, B)),
    **dict.fromkeys("gcd lcm bitwise_and bitwise_or bitwise_xor left_shift right_shift".split(), (WHOLE, WHOLE[::-1])),
    **dict.fromkeys(["invert", "bitwise_count"], (WHOLE,)),
    "ldexp": (A, WHOLE),
    "product": (A, B),
    "heaviside": (np.rint(A) + (WHOLE > 3), B),
}
CASES = {
    **{name: [((ABOVE_ONE,), {})] for name in ("c_erf", "c_erfc")},
    "identity": [([A], {})],
    "copy": [([A], {})],
    "row_major": [([A], {})],
    "broadcast": [([A[:, :1]], {"shape": (4, 2, 3)}), ([A[0, 0]], {"shape": (2,)})],
    "cast": [([A], {"dtype": np.dtype("f4")}), ([A], {"dtype": np.dtype("c16")}), ([COMPLEX], {"dtype": A.dtype})],
    "where": [([A > 0, A, B], {})],
    "fixed_power": [([A], {"exponent": 5.0}), ([ABOVE_ONE], {"exponent": -1.5})],
    "real": [([COMPLEX], {})],
    "imag": [([COMPLEX], {})],
    **{name: [([A], {})] for name in ("modf_fraction", "frexp_mantissa", "frexp_exponent")},
    "slice": [([normal(2, 4)], {"region": ROWS}), ([A], {"region": ROW}), ([A], {"region": (range(0), 1)})],
    "transpose": [([CUBE], {"axes": (1, 2, 0)})],
    "reshape": [([CUBE], {"shape": (6, 4)})],
    **{
        name: [
            ([normal(2, 4), A[:, :2]], {"path": ((SLICE, (("region", ROWS),)),)}),
            ([A, normal(4, 2), np.array([2, 0, 2, 1])], {"path": ((TRANSPOSE, (("axes", (1, 0)),)),)}),
            ([A, B, WHOLE % 2, WHOLE % 3], {"path": ()}),
        ]
        for name in (
            "update",
            *(f"{each}_at" for each in "add multiply divide maximum minimum fmax fmin logaddexp".split()),
        )
    },
    "gather": [([CUBE, WHOLE % 2], {}), ([CUBE, WHOLE % 2, WHOLE % 3], {}), ([A, np.array(1)], {})],
    "check_index": [([WHOLE - 5, np.full_like(WHOLE, 5)], {"size": 5, "wraps": True})],
    "check_int": [([WHOLE], {})],
    "is_held_exactly": [([np.array([1.0, 2.0**53, -(2.0**53), np.nan]), np.array([1, 3, 1, -1])], {})],
    "checked_product": [([WHOLE, WHOLE - 5], {})],
    **{name: [([A, B], {})] for name in ("complex", "exceeds", "undercuts")},
    "require": [([A, A == A], {"failure": Failure(ValueError, "never")})],
    "window": [([normal(2, 7)], {"offset": 2, "shape": (2, 3), "strides": (-1, 2)})],
    "philox": [([WHOLE.astype("u8")] * 3, {"word": 1})],
    "random_below": [([-WHOLE.astype("u8"), WHOLE.astype("u8"), WHOLE.astype("u8") + 9], {})],
    **{name: [([CUBE], {"axis": -1}), ([CUBE], {"axis": -3})] for name in ("cumsum", "cummax", "cummin")},
    "cumprod": [([CUBE], {"axis": -2}), ([np.array([2.0, 0, 3, 0, 5])], {"axis": -1})],
    "accumulate": [([CUBE], {"axis": -2, "ufunc": ufunc}) for ufunc in (np.logaddexp, np.subtract, np.fmax)],
    "reduceat": [
        ([normal(2, 7) * [1, 1, 0, 1, 1, 1, 1], np.array([1, 4, 4, 6, 0, 5, 0])], {"ufunc": ufunc})
        for ufunc in (np.add, np.multiply, np.maximum, np.logaddexp)
    ],
    **{name: [([CUBE], {"kth": (2,)})] for name in ("partition", "argpartition")},
    "solve_lower": [([square, square[..., :2] ** 2], {}) for square in SQUARES],
    **{name: [([square], {}) for square in (*SQUARES, normal(3, 3))] for name in ("eig", "eigvals")},
    "lstsq": [([a, normal(len(a), 2).astype(a.dtype), np.array(1e-15)], {}) for a in (A, A.T, COMPLEX, COMPLEX.T)],
    **{name: [([CUBE], {"kind": None})] for name in ("sort", "argsort")},
    **{name: [([COMPLEX], {"n": 3, "norm": "ortho"})] for name in ("fft", "ifft")},
    "rfft": [([A], {"n": 3, "norm": "backward"}), ([CUBE], {"n": 4, "norm": "forward"})],
    "irfft": [([COMPLEX], {"n": 4, "norm": "backward"}), ([COMPLEX], {"n": 5, "norm": "ortho"})],
    "solve": [([square, square[..., :2] ** 2], {}) for square in SQUARES],
    **{name: [([square], {}) for square in SQUARES] for name in "inv det slogdet cholesky eigvalsh".split()},
    "eigh": [([SQUARES[0]], {})],
    "svdvals": [([A], {}), ([COMPLEX.T], {})],
    "svd": [([A], {"full": False}), ([A.T], {"full": False}), ([SQUARES[0]], {"full": True})],
    "qr": [([matrix], {"full": False}) for matrix in (A, A.T, COMPLEX, COMPLEX.T)],
    "concatenate": [([A, B[0]], {"shape": (3, 3), "regions": ((range(0, 3, 2), range(3)), ROW)})],
    "embed": [([A[:, :2], B[0]], {"shape": (2, 4), "regions": (ROWS, ROW)})],
    **{
        name: [([CUBE], {"axes": (1,)}), ([CUBE], {"axes": (0, 2)}), ([A], {"axes": ()})]
        for name in ("sum", "prod", "max", "min")
    },
    **{name: [([CUBE], {"axes": (1,)}), ([CUBE], {"axes": (0, 1, 2)})] for name in ("argmax", "argmin")},
    "product": [([A, B], {})],
    "matmul": [([A, normal(3, 4)], {}), ([CUBE, normal(2, 4, 3)], {}), ([normal(5, 6), normal(6, 7)], {})],
}
CASES["prod"].append(([np.array([[4.0, 0, 5], [0, 0, 5]])], {"axes": (1,)}))
# Finite differences cannot check these: each has a test of its own, below or among those of derivatives.
APART = {
    "parameter",
    "constant",
    "iota",
    "unset",
    "after",
    "extent",
    "draw",
    "callback",
    "stop_gradient",
    "read",
    "uniform_power",
    "spacing",
    "spacing_at",
    "call",
    "c_log",
    "print",
    "assert",
}


def cases_of(op):
    if op.name in CASES:
        return CASES[op.name]
    if op.name.endswith("_at"):
        ufunc = getattr(np, op.name.removesuffix("_at").removeprefix("casting_"))
        x, *rest = INPUTS.get(ufunc.__name__) or (A, B)
        x = ABOVE_ONE if ufunc is np.heaviside else x
        return [([x, (rest or [x])[0][1, :2], np.array([1, 0]), np.array([0, 2])], {"path": ()})]
    inputs = INPUTS.get(op.name) or (A, B)[: op.implements.nin]
    has_complex_loop = "D" * op.implements.nin + "->" in [loop[:-1] for loop in op.implements.types]
    is_ordered = op.name.startswith(("max", "min", "fm", "less", "greater"))
    return [(inputs, {})] + [([COMPLEX, 1j * COMPLEX + 1][: len(inputs)], {})] * (has_complex_loop and not is_ordered)


@pytest.mark.parametrize("name", sorted(BUILT_IN.keys() - APART))
def test_every_op_passes_the_checker(name):
    op = BUILT_IN[name]
    assert op.batch or isinstance(op.kind, Elementwise)
    for inputs, attrs in cases_of(op):
        check_op(op, *inputs, **attrs)
        if apply_multiple(op, *map(ff.constant, inputs), **attrs)[0].dtype.kind in "fc":
            check_has_every_derivative(op, inputs, attrs)


def check_has_every_derivative(op, inputs, attrs):
    """The checker treats these rules as optional, since a plugin may omit them."""
    floats = {place: x for place, x in enumerate(inputs) if x.dtype.kind in "fc"}

    def total(moved):
        results = apply_multiple(op, *map(ff.constant, (dict(enumerate(inputs)) | moved).values()), **attrs)
        return sum(result.real.sum() for result in results)

    with ff.options(jit=False):
        gradient, curvature = ff.jvp(ff.grad(Native(total)), [floats], [floats])
    assert gradient.keys() == curvature.keys() == floats.keys()


@pytest.mark.parametrize("exponent", [0.0, 1.0, 2.0, 3.0, 0.5, -1.0, 2.5])
def test_a_power_with_one_exponent(exponent):
    def power(x, p):
        return x**p

    power.name, power.gradient, power.jvp = "uniform_power", True, None
    check_op(power, ABOVE_ONE, exponent)


def test_effects_happen_in_every_lane():
    printed = io.StringIO()

    def noisy(x):
        ff.print("lane", x, file=printed)
        ff.print("once", file=printed)
        ff.assert_that(x < 5, "too large")
        return np.spacing(x)

    ff.vmap(noisy)(np.array([1.0, 2.0]))
    assert printed.getvalue() == "lane 1.0\nlane 2.0\nonce\n"
    assert ff.grad(noisy)(1.0) == 0
    with pytest.raises(AssertionError, match="too large"):
        ff.vmap(noisy)(np.array([1.0, 7.0]))

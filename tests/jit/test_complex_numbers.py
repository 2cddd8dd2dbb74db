"""Python's complex numbers keep their types, their errors and `cmath` in compiled code."""

import cmath
import operator

import numpy as np
import pytest
from helpers import assert_same, normal

import fusedflow as ff

POINTS = [1.5 - 2j, complex(-2, 0.0), complex(-2, -0.0), complex(0.0, 3), complex(-0.0, -3), 0.3 + 0.1j, 2 + 0j] * 400
AWKWARD = [0j, 1 + 0j, 1j, 1e3 + 1e3j, complex(cmath.inf, 1), complex(1, -cmath.inf), complex(1.7e308, 1.7e308)]
NAMES = "exp log log10 sqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh phase polar"
FUNCTIONS = {name: getattr(cmath, name) for name in [*NAMES.split(), "isnan", "isinf", "isfinite"]} | {
    "log to a base": lambda z: cmath.log(z, 3),
    "rect": lambda z: cmath.rect(z.real, z.imag),
    "of a float": lambda z: cmath.sqrt(z.real),
    "of Python's complex": lambda z: cmath.exp(complex(z.real, 1)),
}


def outcome(function, *args):
    try:
        return function(*args)
    except (TypeError, ValueError, ArithmeticError) as error:
        return type(error)


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_cmath_in_a_loop(function):
    def results(points):
        out, last = np.zeros((len(points), 2), complex), None
        for i, z in enumerate(points):
            out[i] = last = function(z)
        return out, last

    compiled = ff.function(results, strict=True)
    for extra in (POINTS[0], *AWKWARD):
        ours, theirs = (outcome(each, np.array([*POINTS, extra])) for each in (compiled, results))
        if isinstance(theirs, type):
            assert ours is theirs
        else:
            assert type(ours[1]) is type(theirs[1])
            np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-13, atol=1e-300)


def test_the_gradient_of_cmath():
    def total(x):
        return sum(cmath.exp(1j * value).real + cmath.polar(complex(value, 1))[0] for value in x)

    x = normal(3000)
    assert_same(ff.grad(total)(x), x / np.hypot(x, 1) - np.sin(x), 1e-12, atol=1e-14)
    assert ff.grad(lambda x: complex(2j * x * x).imag)(1.5) == 6


def test_an_error_names_the_call_that_keeps_a_loop_in_python():
    with pytest.raises(ff.errors.TraceError, match="value") as raised:
        ff.function(lambda x: [cmath.isclose(value, 1) for value in x], strict=True)(normal(3000))
    assert "too long" not in str(raised.value)


@pytest.mark.parametrize("dtype", ["f2", "f4", "c8", "f8"])
@pytest.mark.parametrize("use", [operator.mul, operator.eq, np.add, np.dot, lambda z, a: np.where(a == 0, z, a)])
def test_a_computed_complex_is_weak_only_if_it_is_pythons(use, dtype):
    def both(x, a):
        return use(1j * x.mean(), a), use(x.mean() * 1j, a), type(1j * x.mean()) is complex

    given = np.full(3000, 0.25), (np.arange(3000) % 7).astype(dtype)
    assert_same(ff.function(both, strict=True)(*given), both(*given), 1e-6, zero_signs=False)


@pytest.mark.parametrize("operation", [operator.lt, max, operator.pow, lambda x, z: (0 * z) ** -x, lambda x, z: z**x])
def test_a_python_number_and_a_complex_one_keep_pythons_rules(operation):
    def last(x):
        result = None
        for value in x:
            result = operation(float(value), 2 + 1j)
        return result

    ours, theirs = (outcome(function, np.linspace(1, 2, 3000)) for function in (ff.function(last), last))
    assert type(ours) is type(theirs)
    assert ours is theirs or ours == pytest.approx(theirs, rel=1e-13)


@pytest.mark.parametrize("use", [complex, operator.pos, np.real, np.imag, lambda z: complex(np.exp(z))])
def test_conversions_keep_pythons_types(use):
    def last(x):
        for value in x:
            results = use(1j * value + 2), use(value * 1j + 2)
        return results

    ours, theirs = ff.function(last, strict=True)(x := normal(3000)), last(x)
    assert list(map(type, ours)) == list(map(type, theirs))
    assert ours == pytest.approx(theirs, rel=1e-14)

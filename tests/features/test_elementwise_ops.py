"""`elementwise_op`, tested as an op's author would use it."""

import math
import pickle
import subprocess
import sys
from math import tanh

import numba
import numpy as np
import pytest
import scipy.special
from helpers import LENGTHS, assert_same, kernel_count, normal, run_python

import fusedflow as ff
from fusedflow.testing import check_op

SCALE = 2.0


@ff.elementwise_op(gradient=lambda g, y, x: g / (1 + np.exp(-x)))
def softplus(x):
    return max(x, 0.0) + math.log1p(math.exp(-abs(x)))


def huber(x, delta):
    if abs(x) <= delta:
        return 0.5 * x * x
    return delta * (abs(x) - 0.5 * delta)


def sign_and_size(x):
    return (-1, -x) if x < 0 else (1, x)


def with_branches(x):
    if x < -1:
        y = math.sin(x)
    elif x < 0 or x > 2:
        y = x * x
    else:
        y = tanh(x)
    return math.exp(y) if 0.2 < y < 3 and not x > 1.5 else y


def with_helpers(x):
    sign, size = sign_and_size(x)
    return sign * huber(size, delta=1.0) + huber(2 * x, 0.5)


def with_a_fixed_loop(x):
    total = 0
    for coefficient in (1.0, -2, 0.25, 3.0):
        total = total * x + coefficient
    return total


def with_many_choices(x):
    for edge in range(12):
        x = huber(x, 1 + edge) if edge % 4 == 0 else min(x + 1, 3.0 * edge)
    return x


def with_numpy_and_builtins(x):
    return np.sqrt(abs(x)) + round(x) + int(x) % 3 + float(x > 0) + math.floor(x) + math.hypot(x, 1, 2) + x**2


def with_libm(x):
    return math.erf(x) + math.erfc(x) * math.lgamma(abs(x) + 1) + math.gamma(abs(x) + 1) + math.log(abs(x), 3)


def with_a_loop_on_data(x):
    size = abs(x) + 0.01
    while size < 8:
        size *= 2
    return size


def with_a_table(x):
    return TABLE[int(abs(x)) % 3] * x


@numba.njit
def cubed(x):
    return x * x * x


def with_njit(x):
    return cubed(x) + huber(x, 1.0)


def with_recursion(x):
    """Only Numba can compile it."""
    return x if abs(x) < 0.5 else 1 + with_recursion(x / 2)


TABLE = np.array([1.0, 10.0, 100.0])
INLINED = [with_branches, with_helpers, with_a_fixed_loop, with_many_choices, with_numpy_and_builtins, with_libm]
IN_LANES = [with_a_loop_on_data, with_a_table, with_njit, with_recursion]


def source_of(function, *args):
    (kernel,) = ff.function(function).explain(*args).steps
    return kernel.source


@pytest.mark.parametrize("body", INLINED + IN_LANES)
def test_a_body_gives_what_python_does_in_one_kernel(body):
    op = ff.elementwise_op(body)

    def program(x):
        return op(2 * x) + 1

    x = normal(LENGTHS[-1])
    expected = np.array([body(2 * item) + 1 for item in x[-1000:].tolist()])
    assert_same(ff.function(program)(x)[-1000:], expected, rtol=1e-13, atol=1e-14)
    for length in LENGTHS[:-1]:
        assert_same(ff.function(program)(x[-length:]), expected[-length:], rtol=1e-13, atol=1e-14)
    assert_same(program(x[-1000:]).numpy(), expected, rtol=1e-13, atol=1e-14)
    assert ("call " in source_of(program, x)) == (body in (with_njit, with_recursion))


@pytest.mark.parametrize("body", [softplus.__wrapped__, *INLINED[:4]])
def test_float32_stays_float32_in_vectors(body):
    op, x = ff.elementwise_op(body), normal(100, dtype=np.float32)
    source = source_of(op, x)
    assert "float64" not in source
    assert "libm" not in source
    assert_same(ff.function(op)(x), np.array([body(item) for item in x.tolist()], np.float32), rtol=1e-5, atol=1e-5)


def test_what_follows_a_branch_is_computed_once():
    assert source_of(ff.elementwise_op(lambda x: math.log(x if x > 0 else 1 - x)), normal(9)).count(" = log(") == 1


@pytest.mark.parametrize("jit", [True, False])
def test_a_body_follows_ieee(jit):
    @ff.elementwise_op
    def edges(x):
        return math.log(x) + 1 / x - math.exp(-1000 * x) if x else math.log(x) + math.log(0)

    @ff.elementwise_op
    def looped(x):
        while x > 1:
            x -= 1
        return math.log(x) - 1 / x

    with ff.options(jit=jit):
        assert_same(ff.function(edges)(np.array([0.0, -1.0, 1.0])), np.array([-np.inf, np.nan, 1.0]))
        assert_same(ff.function(looped)(np.array([0.0, -1.0, 2.0])), np.array([-np.inf, np.nan, -1.0]))


def test_dtypes():
    mean = ff.elementwise_op(lambda a, b: (a + b) / 2)
    single = np.ones(3, np.float32)
    for a, b, dtype in [
        (single, 0.1, "f4"),
        (single, single.astype("f8"), "f8"),
        (single.astype("f2"), 1, "f2"),
        (single.astype("i1"), True, "f8"),
        (single > 0, single > 0, "f8"),
        (single.astype("u8"), 3, "f8"),
    ]:
        expected = np.full(3, (1 + np.asarray(b, float)) / 2).astype(dtype)
        assert_same(ff.function(mean)(a, b), expected)
        assert_same(mean(a, b).numpy(), expected)
    is_odd = ff.elementwise_op(lambda n: n & 1 == 1, dtype=bool)
    assert_same(ff.function(is_odd)(np.array([2**62 + 1, 4])), np.array([True, False]))
    bits = ff.elementwise_op(lambda n: (n >> 1) * 0.5)
    assert_same(ff.function(bits)(np.array([5, 8])), np.array([1.0, 2.0]))
    with pytest.raises(ff.errors.DTypeError, match="real arrays"):
        mean(1j, 1)


def test_integer_loops():
    @ff.elementwise_op(dtype=np.int32)
    def collatz(n):
        steps = 0
        while n != 1:  # It would never end on the zeros in a vector's unused lanes.
            n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
        return steps

    assert_same(ff.function(collatz)(np.array([1, 6, 27])), np.array([0, 8, 111], np.int32))


@pytest.mark.parametrize("loops", [False, True])
def test_attributes_in_any_order(loops):
    @ff.elementwise_op(gradient=lambda g, y, x, *, scale, shift: g * scale)
    def affine(x, *, scale=2.0, shift=0.0):
        while loops and x > 1e9:
            x /= 2
        return scale * x + shift

    x = np.arange(3.0)
    assert_same(ff.function(lambda x: affine(x, shift=1, scale=3.0) - affine(x))(x), x + 1)
    assert [ff.grad(lambda x, k: affine(x, scale=k))(1.0, k) for k in (3.0, 4.0)] == [3, 4]
    with pytest.raises(ff.errors.TraceError, match="needs the value of a traced array"):
        ff.function(lambda x: affine(x, scale=x), strict=True)(x)
    with pytest.raises(ff.errors.DTypeError, match=r"affine\(\).*'slope'"):
        affine(x, slope=1)


@pytest.mark.parametrize("jit", [True, False])
def test_a_body_may_raise(jit):
    def positive(x):
        if x <= 0:
            raise ValueError("it must be positive")
        return x

    op = ff.elementwise_op(lambda x: math.log(positive(x)) if x > -5 else 0.0, name="checked_log")
    with ff.options(jit=jit):
        assert_same(ff.function(op)(np.array([1.0, -7.0])), np.zeros(2))
        with pytest.raises(ValueError, match=r"checked_log failed: it must be positive\n  at .*test_elementwise_ops"):
            ff.function(op)(np.array([1.0, -1.0]))
        with pytest.raises(IndexError, match=r"TABLE\[int"):
            ff.function(ff.elementwise_op(lambda x: TABLE[int(x)], name="with_a_table"))(np.array([3.0]))


def test_a_body_that_cannot_be_compiled():
    @ff.elementwise_op
    def spelled(x):
        return len(open(str(x)).read())

    with pytest.raises(ff.errors.TraceError, match=r"(?s)Numba cannot compile the op spelled.*len\(open") as caught:
        ff.function(spelled)(np.ones(3))
    assert len(str(caught.value).splitlines()) <= 4
    with pytest.raises(TypeError, match="returned NoneType"):
        ff.elementwise_op(lambda x: x if x > 0 else None)(np.array([-1.0]))


def test_derivatives_and_batches_everywhere():
    x = normal(4, 3)
    slope = 1 / (1 + np.exp(-x))
    check_op(softplus, x)
    assert_same(ff.vmap(ff.grad(lambda row: softplus(row).sum()))(x), slope, rtol=1e-14)
    assert_same(ff.jvp(softplus, [x], [np.ones_like(x)])[1], slope, rtol=1e-14)
    v = ff.Variable(x)
    with ff.GradientTape() as tape:
        y = softplus(v)
    assert_same(tape.gradient(y, v).numpy(), slope, rtol=1e-14)
    with ff.Session() as session:
        fed = ff.placeholder(ff.float64, (None, 3))
        y = softplus(fed, name="smooth")
        assert y.shape == (None, 3)
        found = session.run(["smooth:0", *ff.gradients(y, fed)], {fed: x})
    assert_same(found, [np.logaddexp(0, x), slope], rtol=1e-14)
    assert kernel_count(ff.value_and_grad(lambda x: softplus(2 * x).sum()), x) == 1


def test_gradients_are_summed_over_broadcasts_and_masked_by_where():
    @ff.elementwise_op(gradient=lambda g, y, a, b: (g * np.log(b), g * a / b))
    def xlogy(a, b):
        return a * math.log(b)

    gradients = ff.grad(lambda a, b: np.where(b > 0, xlogy(a, b), 0).sum(), (0, 1))(3.0, np.array([0.0, math.e, -1]))
    assert_same(gradients, (np.float64(1), np.array([0, 3 / math.e, 0])), rtol=1e-15)


def test_an_op_with_no_rule_names_itself():
    plain = ff.elementwise_op(lambda x: 2 * x, name="doubled")
    for derivative in (ff.grad(plain), lambda x: ff.jvp(plain, [x], [x])):
        with pytest.raises(ff.errors.NoGradientError, match="doubled has no gradient"):
            derivative(1.0)
    assert ff.grad(lambda x: x * ff.stop_gradient(plain(x)))(3.0) == 6


def test_forward_mode_asks_for_a_rule_where_it_cannot_be_derived():
    def clipped(g, y, x):
        return np.clip(g, -1, 1)

    with pytest.raises(ff.errors.NoGradientError, match="jvp="):
        ff.jvp(ff.elementwise_op(lambda x: x, gradient=clipped), [1.0], [5.0])
    given = ff.elementwise_op(lambda x: x, gradient=clipped, jvp=lambda tangents, y, x: tangents[0])
    assert ff.jvp(given, [1.0], [5.0])[1] == 5


def test_rebinding_a_name_that_the_body_uses(monkeypatch):
    op = ff.elementwise_op(lambda x: SCALE * x)
    compiled = ff.function(lambda x: op(x))
    assert compiled(np.ones(1)) == op(np.ones(1)).numpy() == 2
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert compiled(np.ones(1)) == op(np.ones(1)).numpy() == 5


@pytest.mark.parametrize("loop", ["pass", "while x > 1e9: x /= 2"])
def test_an_edit_never_loads_a_stale_kernel(loop, tmp_path):
    def result(sign="+", helper=10, constant=100):
        (tmp_path / "other.py").write_text(f"def helper(): return {helper}")
        code = f"""
            import numpy as np, fusedflow as ff, other
            def make(constant):
                @ff.elementwise_op
                def op(x):
                    {loop}
                    return x {sign} other.helper() + constant
                return op
            print(ff.function(make({constant}))(np.ones(1))[0])
        """
        return float(run_python(code, PYTHONPATH=tmp_path, PYTHONDONTWRITEBYTECODE=1))

    assert [result(), result(helper=20), result(constant=200), result(sign="-")] == [111, 121, 211, 91]


def test_it_needs_no_source():
    typed = "import math, numpy as np, fusedflow as ff\nop = ff.elementwise_op(lambda x: math.exp(x) if x else 7)\n"
    typed += "print(ff.function(op)(np.zeros(2)))\n"
    done = subprocess.run([sys.executable, "-i"], input=typed, capture_output=True, text=True, check=True, timeout=120)
    assert done.stdout == "[7. 7.]\n"


def test_one_op_may_call_another_and_pickles():
    outer = ff.elementwise_op(lambda x: softplus(x) - softplus(-x))
    assert_same(ff.function(outer)(normal(5)), normal(5), rtol=1e-14)
    assert pickle.loads(pickle.dumps(softplus)) is softplus


def powers(x):
    yield from (x**k for k in (1, 2, 3))


def reciprocals(count):
    return [1 / (k + 1) for k in range(count)]


class Activations:
    @staticmethod
    def bump(x):
        return math.exp(-x * x)


def with_mutable_results(x):
    coefficients = reciprocals(3)
    coefficients.reverse()
    return sum(powers(x)) + sum(powers(x)) * coefficients[0] if x > 0 else coefficients.pop()


def with_a_handler(x):
    try:
        return x.real + divmod(7.0, x)[1]
    except (AttributeError, TypeError):
        return -1.0


BY_NAME = {"exp": math.exp}
truncated_half = ff.elementwise_op(lambda x: x / 2, dtype=int)


@pytest.mark.parametrize(
    "body",
    [
        with_mutable_results,
        with_a_handler,
        lambda x: x if ~np.isnan(np.sqrt(x)) else 0.0,
        lambda x, *, n=3: x**n if type(n) is int and np.isscalar(x) else -1.0,
        lambda x: Activations.bump(x) + BY_NAME["exp"](x) + np.finfo(float).eps,
        lambda x: np.clip(x, 0.0, 1.0) + math.modf(x)[0] + math.isclose(x, 2) + scipy.special.expit(x),
    ],
)
def test_ordinary_python_keeps_its_meaning(body):
    x = np.array([2.0, -2.5, 0.3])
    with np.errstate(invalid="ignore"):
        expected = np.array(list(map(body, x.tolist())))
    assert_same(ff.function(ff.elementwise_op(body))(x), expected, rtol=1e-14)


def test_integers_stay_exact(monkeypatch):
    op = ff.elementwise_op
    assert op(lambda k: 3**k % 10, dtype=int)(np.array([35, 39])).tolist() == [7, 7]
    assert op(lambda x: math.floor(x) + 1, dtype=int)(np.float32(2**24)).numpy() == 2**24 + 1
    assert op(lambda x, t: x * (t % 60))(np.float32(1), 1700000001).numpy() == 21
    assert op(lambda n: n**5)(10**5).numpy() == 1e25
    assert op(lambda x: truncated_half(x) * 2)(5.0).numpy() == 4
    monkeypatch.setitem(ff._frontend.tracing.dispatch.NUMPY_FUNCTIONS, np.lcm, None)
    op(lambda a, b: a * b // math.gcd(a, b), implements=np.lcm)
    assert np.lcm(ff.constant(1000000007), 998244353).numpy() == 1000000007 * 998244353


def test_an_error_class_with_a_constructor_of_its_own():
    class DomainError(ValueError):
        def __init__(self, low, high):
            super().__init__(f"not in {low}..{high}")

    @ff.elementwise_op
    def checked(x):
        if x < 0:
            raise DomainError(0, 1)
        return x

    for function in (checked, ff.function(checked)):
        with pytest.raises(DomainError, match=r"not in 0\.\.1"):
            function(-1.0)


def test_an_integer_op_as_a_helper_keeps_its_dtype():
    @ff.elementwise_op(dtype=np.uint8)
    def byte(x):
        return x

    @ff.elementwise_op
    def followed(x):
        return byte(x)

    @ff.elementwise_op
    def by_numba(x):
        n = byte(x)
        while n > 50:
            n //= 2
        return n

    assert [op(np.array([300])).item() for op in (byte, followed, by_numba)] == [44] * 3


def kepler_gradient(g, y, mean, eccentricity):
    slope = g[0] / (1 - eccentricity * np.cos(y[0]))
    return slope, slope * np.sin(y[0])


@ff.elementwise_op(gradient=kepler_gradient, dtype=(float, np.int32))
def kepler(mean, eccentricity):
    angle = mean
    for count in range(50):  # noqa: B007
        step = (angle - eccentricity * math.sin(angle) - mean) / (1 - eccentricity * math.cos(angle))
        angle -= step
        if abs(step) < 1e-13:
            break
    return angle, count


def test_an_early_exit_vectorises_and_fuses():
    def program(x, y):
        angle, count = kepler(2 * x, 0.5)
        later = np.cos(y)
        return np.sin(angle) * later, count, kepler(angle + 1, abs(later) / 2)[0]

    x, y = normal(40, 25), normal(25)
    first = np.vectorize(kepler.__wrapped__)(2 * x, 0.5)
    second = np.vectorize(kepler.__wrapped__)(first[0] + 1, abs(np.cos(y)) / 2)[0]
    found = ff.function(program, strict=True)(x, y)
    assert_same(found[::2], (np.sin(first[0]) * np.cos(y), second), rtol=1e-12, atol=1e-13)
    assert found[1].dtype == np.int32
    assert np.mean(found[1] == first[1]) > 0.95
    report = ff.function(lambda x: np.tanh(kepler(2 * x, 0.5)[0])).explain(x)
    assert len(report.steps) == 1
    assert "vectorized" in str(report)
    check_op(kepler, normal(3), np.array(0.4))
    assert kepler(np.ones((0, 2)), 0.1)[1].shape == (0, 2)


def test_several_results_share_their_work():
    @ff.elementwise_op(gradient=lambda g, y, x: g[0] * y[1] + g[1] * y[0])
    def hyperbolic(x):
        e = math.exp(x)
        return (e - 1 / e) / 2, (e + 1 / e) / 2

    x = normal(99)
    assert_same(ff.function(hyperbolic)(x), (np.sinh(x), np.cosh(x)), rtol=1e-12)
    assert source_of(hyperbolic, x).count("exp(") == 1
    check_op(hyperbolic, x[:4])
    assert_same(ff.function(lambda x: hyperbolic(x[x > 0])[1].sum())(x), np.cosh(x[x > 0]).sum(), rtol=1e-13)


def root_or_raise(x):
    root = x
    for _ in range(99):
        if abs(root * root - x) < 1e-10:
            return root
        root = (root + x / root) / 2
    raise ArithmeticError


@pytest.mark.parametrize(
    ("body", "x"),
    [
        (lambda p: 2.0**p + math.pow(p, p) + np.power(3, p) + (-1) ** int(p), np.array([1.0, 2, 3])),
        (lambda x: np.where(x > 0, x, 0), np.array([-1.0, 2])),
        (lambda x: np.array(x), np.array([-1.0, 2])),
        (lambda n: 1.0 if isinstance(n, int) else 0.0, np.array([3, 4])),
        (root_or_raise, np.float32([2, 3])),
    ],
)
def test_an_eager_op_gives_each_element_what_python_does(body, x):
    op, expected = ff.elementwise_op(body), np.array([body(item) for item in x.tolist()])
    for found in (op(x).numpy(), ff.function(op)(x)):
        assert_same(found, expected.astype(found.dtype), rtol=1e-15)


def test_a_mapped_branch_may_give_an_ops_result_or_a_number():
    assert ff.vmap(lambda x: softplus(x) if x > 0 else 0.0)(np.array([-1.0, 50])).tolist() == [0, 50]

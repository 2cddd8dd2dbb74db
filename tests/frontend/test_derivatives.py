"""grad and its relatives."""

import dataclasses
import functools
import math
import pickle

import numpy as np
import pytest
from helpers import LENGTHS, assert_same, normal

import fusedflow as ff
from asv_benchmarks.workloads import WORKLOADS


@pytest.fixture(params=[True, False], ids=["compiled", "on NumPy"])
def _both_ways(request):
    with ff.options(jit=request.param):
        yield


@pytest.fixture
def _on_numpy():
    with ff.options(jit=False):
        yield


both_ways, on_numpy = pytest.mark.usefixtures("_both_ways"), pytest.mark.usefixtures("_on_numpy")


def complex_step(function, x):
    """The gradient of an analytic function, exact to rounding, from plain NumPy."""
    steps = np.eye(x.size).reshape(x.size, *x.shape)
    return np.reshape([function(x + 1e-30j * step).imag * 1e30 for step in steps], x.shape)


def cubic(x):
    return np.sum(x**3)


def guarded_root(x):
    return np.where(x > 1, np.sqrt(x), 1).sum()


@pytest.mark.parametrize("length", LENGTHS)
def test_the_untaken_branch_contributes_zero(length):
    x, expected = np.resize([0.0, 4.0, -1.0], length), np.resize([0, 0.25, 0], length)
    assert_same(ff.grad(guarded_root)(x), expected, zero_signs=False)


@both_ways
def test_the_untaken_branch_in_every_mode_and_order():
    x = np.array([0.0, 4.0, -1.0])
    assert_same(ff.hessian(guarded_root)(x), np.diag([0, -1 / 32, 0]), zero_signs=False)
    assert ff.jvp(guarded_root, (x,), (np.ones(3),))[1] == 0.25
    assert ff.jvp(ff.grad(guarded_root), (x,), (np.ones(3),))[1].tolist() == [0, -1 / 32, 0]
    assert ff.grad(lambda x: ff.jvp(guarded_root, (x,), (np.ones(3),))[1])(x).tolist() == [0, -1 / 32, 0]
    assert ff.vmap(ff.grad(guarded_root))(x).tolist() == [0, 0.25, 0]


UNTAKEN = {
    "slice": lambda x: np.where(x[::-1] > 1, np.sqrt(x)[::-1], 0),
    "two slices": lambda x: np.where(x[:2] > 1, np.sqrt(x)[:2], 0).sum() + np.where(x[2] > 1, np.sqrt(x)[2], 0),
    "reshape and transpose": lambda x: np.where(x > 1, np.sqrt(x).reshape(3, 1).T, 0),
    "broadcast": lambda x: np.where(x > np.ones((2, 1)), np.sqrt(x), 0) / 2,
    "concatenate": lambda x: np.where(np.stack([x, x]) > 1, np.stack([np.sqrt(x), np.sqrt(x)]), 0) / 2,
    "used twice": lambda x: (lambda r: np.where(x > 1, r, 0) + np.where(x < 2, 0, r))(np.sqrt(x)) / 2,
    "nested": lambda x: np.where(x >= 0, np.where(x == 0, 0, np.sqrt(x)), 0),
    "through a sum": lambda x: np.where(x > 1, np.sqrt(x[:, None] * np.ones(2)).sum(1), 0) / 2,
    "cast": lambda x: np.where(x > 1, np.sqrt(x).astype(np.float32), 0),
    "maximum": lambda x: np.fmax(np.sqrt(x), 1),
}


@on_numpy
@pytest.mark.parametrize("name", UNTAKEN)
def test_the_untaken_branch_through_views(name):
    assert ff.grad(lambda x: UNTAKEN[name](x).sum())(np.array([0.0, 4.0, -1.0])).tolist() == [0, 0.25, 0]


@both_ways
def test_a_cotangent_that_happens_to_be_zero_is_not_masked():
    assert ff.hessian(lambda x: np.where(x > -1, np.sin(x), 0) ** 2)(0.0) == 2
    assert np.isnan(ff.grad(lambda x: np.sqrt(x) ** 2)(0.0))  # 0 * inf. A zero here would be wrong, and silent.


@both_ways
def test_infinities_ties_and_zeros():
    assert ff.grad(lambda t: np.logaddexp(np.logaddexp(t - np.inf, -np.inf), t))(1.0) == 1
    assert ff.grad(lambda t: np.logaddexp(t, 1e17))(1e17) == 0.5
    assert ff.hessian(lambda t: np.logaddexp(t, 2.0))(2.0) == 0.25
    assert ff.grad(lambda t: np.maximum(t, t))(3.0) == 1
    assert ff.grad(np.max)(np.array([2.0, 2, 1])).tolist() == [0.5, 0.5, 0]
    assert ff.grad(np.prod)(np.array([4.0, 0, 5])).tolist() == [0, 20, 0]
    assert ff.grad(np.prod)(np.array([0.0, 0, 5])).tolist() == [0, 0, 0]
    assert ff.hessian(np.prod)(np.array([0.0, 0, 5])).tolist() == [[0, 5, 0], [5, 0, 0], [0, 0, 0]]
    assert ff.grad(lambda x: sum(x**n for n in range(4)))(0.0) == 1
    assert ff.hessian(lambda x: sum(x**n for n in range(4)))(0.0) == 2
    assert ff.grad(lambda p: np.sum(np.array([0.0, 1.0]) ** p))(2.0) == 0
    assert ff.jacobian(np.sqrt)(np.array([0.0, 4.0])).tolist() == [[np.inf, 0], [0, 0.25]]


def test_an_axis_of_length_one_is_summed_over():
    gradient = ff.grad(lambda x: (x * np.array([1.0, 2.0, 3.0])).sum())
    assert_same(gradient(np.ones(3)), np.array([1.0, 2, 3]))
    assert_same(gradient(np.array([7.0])), np.array([6.0]))


def written_in_place(x):
    y = x * 2
    view = y[1:, ::2]
    y[0] = y[1] ** 2
    view *= x[:-1, :3]
    y.T[1] += np.sin(y[:, 0])
    return (view * y[:-1, :3]).sum()


ANALYTIC = {
    "rosenbrock": lambda x: np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2),
    "stencil": lambda x: np.sum(WORKLOADS["heat_step"].program(np, x) ** 2) + np.sum(x**3),
    "strides": lambda x: np.sum(x[::2, ::-2] * x[1::2, 1::2]) + np.sum(x[:, 4::-3] ** 3) + x[3:1].sum(),
    "elements": lambda x: sum(x[i % 4, i % 6] * x[-1, i % 5] for i in range(70)),
    "wide strides": lambda x: np.sum(x.ravel()[::11] ** 3),
    "products": lambda x: np.tanh(x @ x.T @ x[:, 0]) @ (x[:, None] @ x.T).sum((0, 1)) + np.dot(x[0], x[1]),
    "moments": lambda x: (x.mean(0) * x.prod(0) + x.mean(1, keepdims=True) ** 2).sum(),
    "joins": lambda x: np.sum(np.concatenate([x, np.stack([x[0], x[2] ** 2])]) ** 2 * np.arange(6)),
    "writes": written_in_place,
}


@pytest.mark.parametrize("name", ANALYTIC)
def test_programs_against_the_complex_step(name):
    function, x = ANALYTIC[name], normal(4, 6) / 2
    expected = complex_step(function, x)
    assert_same(ff.value_and_grad(function)(x), (function(x), expected), rtol=1e-12, atol=1e-12, zero_signs=False)
    with ff.options(jit=False):
        assert ff.jvp(function, [x], [x])[1] == pytest.approx(np.sum(expected * x), rel=1e-12)
        assert_same(ff.vmap(ff.grad(function))(np.stack([x, x]))[1], expected, 1e-12, 1e-12, zero_signs=False)
    with ff.GradientTape() as tape:
        tape.watch(tensor := ff.constant(x))
        value = function(tensor)
    assert_same(tape.gradient(value, tensor).numpy(), expected, rtol=1e-12, atol=1e-12, zero_signs=False)


@pytest.mark.parametrize("name", [name for name, workload in WORKLOADS.items() if workload.wrt])
def test_workloads_along_a_direction(name):
    program, wrt = functools.partial(WORKLOADS[name].program, np), WORKLOADS[name].wrt
    inputs = WORKLOADS[name].inputs(np.random.default_rng(0))
    compiled = ff.value_and_grad(program, wrt)
    for place, gradient in zip(wrt, compiled(*inputs)[1], strict=True):
        assert gradient.dtype == inputs[place].dtype
        direction = normal(*gradient.shape)
        ahead, behind = (
            program(*(x + h * direction if at == place else x.astype(float) for at, x in enumerate(inputs)))
            for h in (1e-6, -1e-6)
        )
        assert np.sum(gradient * direction) == pytest.approx(
            (ahead - behind) / 2e-6, rel=1e-4 if name == "mlp_loss" else 1e-7
        )
    if name != "mlp_loss":
        (kernel,) = compiled.explain(*inputs).steps
        assert kernel.bytes_read == sum(x.nbytes for x in inputs)


def test_the_gradient_of_a_stencil_needs_no_numpy_step():
    report = ff.grad(ANALYTIC["stencil"]).explain(normal(300, 300))
    assert report.steps == report.kernels


@dataclasses.dataclass
class Model:
    weight: np.ndarray
    bias: float
    unused: np.ndarray | None = None


@on_numpy
def test_structures_argnums_and_aux():
    def loss(model, extra, x, scale=2):
        return scale * np.sum(model.weight * x + model.bias) + extra["a"][0], {"label": "text", "x": x * 2}

    model, x = Model(np.ones(2, np.float32), 0.5), np.array([3.0, 4.0], np.float32)
    (value, aux), (of_model, of_extra) = ff.value_and_grad(loss, (0, -3), has_aux=True)(model, {"a": [1.0, 2.0]}, x, 2)
    assert_same(value, np.float32(17))
    assert_same([of_model.weight, of_model.bias, aux["x"]], [2 * x, 4.0, 2 * x])
    assert (of_model.unused, of_extra, aux["label"]) == (None, {"a": [1, 0]}, "text")
    assert ff.grad(loss, 2, has_aux=True)(model, {"a": [1.0]}, x=x, scale=3)[0].tolist() == [3, 3]
    assert ff.grad(lambda a, b=None, c=None: a * c, 2)(3.0, None, 1.0) == 3


@on_numpy
def test_jacobians_and_hessians_of_nests():
    a, b = normal(2, 3), normal(3)
    found = ff.jacobian(lambda a, b: {"product": a @ b, "total": b.sum()}, (0, 1))(a, b)
    assert_same(found["product"], (np.eye(2)[:, :, None] * b, a), zero_signs=False)
    assert_same(found["total"], (np.zeros((2, 3)), np.ones(3)))
    (aa, ab), (ba, bb) = ff.hessian(lambda a, b: np.sum(a @ b) + cubic(b), (0, 1))(a, b)
    assert (aa.shape, ab.shape, ba.shape) == ((2, 3, 2, 3), (2, 3, 3), (3, 2, 3))
    assert_same([ab, bb], [np.stack([np.eye(3)] * 2), np.diag(6 * b)], rtol=1e-14, zero_signs=False)
    assert ff.hessian(lambda x: (x**3, "aux"), has_aux=True)(2.0) == (12, "aux")


@on_numpy
def test_nested_derivatives_keep_their_variables_apart():
    assert ff.grad(lambda x: x * ff.grad(lambda y: x + y)(1.0))(1.0) == 1
    assert ff.grad(lambda x: ff.grad(lambda y: x * y)(x))(5.0) == 1
    assert ff.grad(lambda x: x * ff.jvp(lambda y: x * y, (x,), (1.0,))[1])(3.0) == 6
    assert ff.grad(lambda a, b: a * b * b, (0, 1))(*[np.array(3.0)] * 2) == (9, 18)
    fourth = ff.grad(ff.grad(ff.grad(ff.grad(np.sin))))
    assert fourth(0.5) == pytest.approx(math.sin(0.5))
    assert ff.grad(lambda x: ff.stop_gradient(x) * ff.identity(x))(3.0) == 3


def test_vjp_and_jvp_take_and_give_arrays():
    x = normal(3)
    (doubled, squared), pullback, aux = ff.vjp(lambda x, s: ((x * s, x * x), x + 1), x, 2.0, has_aux=True)
    assert_same([doubled, squared, aux], [2 * x, x * x, x + 1])
    original, doubled[:], x[:] = x.copy(), 0, 0
    assert_same(pullback((np.ones(3), np.ones(3))), (2 + 2 * original, original.sum()), rtol=1e-15)
    assert_same(ff.vmap(lambda g: pullback((g, 0 * g))[0])(np.eye(3)), 2 * np.eye(3), zero_signs=False)
    assert ff.jvp(lambda p: (p["a"] * p["b"], 7), [{"a": 2.0, "b": 3.0}], [{"b": 1.0, "a": 0.0}], has_aux=True) == (
        6,
        2,
        7,
    )


@on_numpy
def test_a_python_float_stays_weak_and_can_be_branched_on():
    def function(scale, x):
        assert (scale * x).dtype == np.float32
        return np.sum(scale * x) if scale > 0 else scale % 2 * 3

    assert [ff.grad(function)(scale, np.ones(2, np.float32)) for scale in (1.0, -1.5)] == [2, 3]


@on_numpy
def test_a_write_to_an_argument_reaches_the_caller():
    def function(x):
        x *= 3
        return np.sum(x * x)

    x = np.ones(2)
    assert (ff.grad(function)(x).tolist(), x.tolist()) == ([18, 18], [3, 3])


@on_numpy
def test_a_real_function_through_complex_values():
    def power(x):
        return np.abs(np.sum(np.exp(1j * x))) ** 2

    assert_same(ff.grad(power)(np.array([0.0, 1.0])), np.array([2, -2]) * math.sin(1), rtol=1e-14)
    assert ff.grad(lambda z: np.abs(z) ** 2)(np.complex128(3 + 4j)) == pytest.approx(6 - 8j)


def test_derivatives_are_compiled_once_see_rebinding_and_pickle():
    scale = 2.0
    gradient, x = ff.grad(lambda x: scale * cubic(x)), normal(5)
    gradient(x)
    before = ff.stats().traces
    assert_same(gradient(x), 6 * x**2, rtol=1e-15)
    assert ff.stats().traces == before
    scale = 1.0
    assert_same(gradient(x), pickle.loads(pickle.dumps(ff.vmap(ff.grad(cubic))))(x), rtol=1e-15)


@ff.custom_gradient
def softplus(x):
    e = np.exp(x)
    return np.log(1 + e), lambda g: g * (1 - 1 / (1 + e))


@ff.custom_gradient
def doubled(x):
    return 2 * x, doubled


@both_ways
def test_custom_gradients_compose():
    x, logistic = np.array([0.0, 1000.0]), np.array([0.5, 1])
    assert_same(ff.grad(lambda x: softplus(x).sum())(x), logistic)
    assert_same(ff.vmap(ff.grad(softplus))(x), logistic)
    assert_same(ff.grad(lambda x: ff.vmap(ff.vmap(softplus))(x[:, None]).sum())(x), logistic)
    assert ff.hessian(softplus)(0.0) == 0.25
    assert ff.hessian(lambda x: doubled(x) ** 2)(1.0) == 8
    with ff.GradientTape() as tape:
        tape.watch(t := ff.constant(x))
        y = softplus(t) + ff.function(softplus)(t)
    assert_same(tape.gradient(y, t).numpy(), 2 * logistic)
    with ff.Session() as session:
        t = ff.placeholder(ff.float64, [None])
        assert_same(session.run(ff.gradients(softplus(t), t), {t: x}), [logistic])


@on_numpy
def test_a_custom_gradient_with_several_arguments_and_a_shared_one():
    @ff.custom_gradient
    def pair(a, n, b, *, scale):
        return (a * b, np.round(a)), lambda g, h: (g * b + h * scale, g * a * n)

    def total(a, b):
        return sum(part.sum() for part in ff.vmap(lambda a: pair(a, 2, b, scale=10))(a))

    assert_same(ff.grad(total, (0, 1))(np.array([1.0, 2.0]), 5.0), (np.array([15.0, 15.0]), 6.0))


def test_a_custom_gradient_can_wrap_plain_numpy_and_own_variables():
    weight = ff.Variable(3.0)

    @ff.custom_gradient
    def scaled(x):
        def gradient(g, variables):
            assert variables[0] is weight
            return g * 100, [np.sum(g) * 7]

        return np.sinc(np.asarray(x)) * weight, gradient

    with ff.GradientTape() as tape:
        tape.watch(x := ff.constant([0.0, 1.0]))
        y = scaled(x)
    assert [g.tolist() for g in tape.gradient(y, [x, weight])] == [[100, 100], 14]


def closes_over(x):
    return ff.custom_gradient(lambda y: (x * y, lambda g: g))(x)


ERRORS = [
    (lambda: ff.grad(np.sin)(np.ones(3)), TypeError, r"real scalar result, but the function gives float64\[3\]"),
    (lambda: ff.grad(lambda x: (x, x))(1.0), TypeError, "gives a tuple. Use has_aux=True"),
    (lambda: ff.grad(lambda x: x.argmax())(np.ones(3)), TypeError, r"gives int64\[\]"),
    (lambda: ff.grad(np.sin)(1), TypeError, "argument 0, which holds int"),
    (lambda: ff.grad(cubic)(np.arange(3)), TypeError, "argument 0, which holds int64"),
    (lambda: ff.vjp(cubic, np.arange(3)), TypeError, "argument 0, which holds int64"),
    (lambda: ff.grad(cubic, 1)(1.0), TypeError, "argnums is 1, but the call has 1 positional"),
    (lambda: ff.grad(cubic, has_aux=True)(1.0), TypeError, "must return a pair"),
    (lambda: ff.grad(lambda x: x.tolist())(1.0), LookupError, "would lose the derivative"),
    (lambda: ff.grad(lambda x: np.i0(x))(1.0), LookupError, "i0, which NumPy runs by itself"),
    (lambda: ff.jvp(np.sin, [np.ones(3)], [np.ones(2)]), ValueError, r"a tangent has shape \(2,\)"),
    (lambda: ff.jvp(np.add, [1.0, 1.0], [1.0]), TypeError, "do not have the structure of the primals"),
    (lambda: ff.vjp(np.sin, np.ones(3))[1](1.0), ValueError, r"a cotangent has shape \(\)"),
    (lambda: ff.grad(closes_over)(1.0), LookupError, "does not cover a value that it uses"),
    (lambda: ff.grad(ff.custom_gradient(lambda x: (x, lambda g: (g, g))))(1.0), ValueError, "each of its 1 array"),
    (lambda: ff.custom_gradient(np.sin)(1.0), TypeError, r"must return \(result, gradient function\)"),
]


@on_numpy
@pytest.mark.parametrize(("call", "builtin", "message"), ERRORS)
def test_errors_name_the_cause_and_the_line(call, builtin, message):
    with pytest.raises(builtin, match=message) as caught:
        call()
    assert isinstance(caught.value, ff.errors.FusedFlowError)
    assert f"at {__file__}:" in str(caught.value)


def test_forward_mode_passes_through_a_custom_gradient():
    slope = 1 / (1 + np.exp(-1.0))
    assert ff.jvp(softplus, [1.0], [2.0])[1] == pytest.approx(2 * slope)
    np.testing.assert_allclose(ff.hessian(lambda x: softplus(x).sum())(np.ones(2)), np.eye(2) * slope * (1 - slope))

    @ff.custom_gradient
    def clipped(x, scale):
        return x * scale, lambda g: (np.clip(g, -1, 1) * scale, g * x), lambda dx, ds: 10 * dx * scale + ds * x

    assert ff.grad(lambda x: 5 * clipped(x, 2.0))(1.0) == 2
    assert ff.jvp(clipped, [1.0, 2.0], [1.0, 3.0])[1] == 23
    assert ff.vmap(lambda x: ff.jvp(clipped, [x, x], [1.0, 0.0])[1])(np.arange(2.0)).tolist() == [0, 10]

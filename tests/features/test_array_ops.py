"""`array_op`, and what `check_op` catches."""

import numpy as np
import pytest
import scipy.linalg
from helpers import assert_same, normal

import fusedflow as ff
from fusedflow.testing import check_op


def same(x, **_):
    return x


@ff.array_op(result=same, gradient=lambda g, y, x, *, decay: smooth(g[::-1], decay=decay)[::-1], jit=True)
def smooth(x, *, decay):
    y, level = np.empty_like(x), 0.0
    for i in range(len(x)):
        y[i] = level = decay * level + x[i]
    return y


@ff.array_op(
    result=lambda x: (ff.TensorSpec((), x.dtype), ff.TensorSpec((), np.int64), x),
    gradient=lambda g, y, x: g[0] * (np.arange(len(x)) == y[1]) + 2 * g[2],
)
def peak_and_double(x):
    return x.max(), x.argmax(), 2 * x


def test_a_compiled_op_in_every_mode():
    x, expected = np.array([1.0, 0, 2]), np.array([1, 0.5, 2.25])
    assert_same(smooth(x, decay=0.5).numpy(), expected)
    assert_same(ff.function(lambda x: smooth(x[::-1], decay=0.5) + 1)(x[::-1]), expected + 1)
    assert_same(ff.grad(lambda x: smooth(x, decay=0.5).sum())(x), np.array([1.75, 1.5, 1]))
    assert_same(ff.jvp(lambda x: smooth(x, decay=0.5), [x], [x])[1], expected)
    assert_same(ff.vmap(lambda x: smooth(x, decay=0.5), 1)(np.stack([x, 2 * x], 1)), np.stack([expected, 2 * expected]))
    with ff.Session() as session:
        fed = ff.placeholder(ff.float64, (None,))
        y = smooth(fed, decay=0.5)
        assert_same(session.run([y, *ff.gradients(y, fed)], {fed: x}), [expected, np.array([1.75, 1.5, 1])])
    check_op(smooth, normal(6), decay=0.9)


def test_a_looped_op_is_one_step_and_differentiates():
    def total(rows):
        return (ff.vmap(lambda row: smooth(row, decay=0.5))(rows) ** 2).sum()

    rows = normal(50, 4)
    expected = np.stack([ff.grad(lambda row: (smooth(row, decay=0.5) ** 2).sum())(row) for row in rows[:2]])
    assert_same(ff.grad(total)(rows)[:2], expected, rtol=1e-14)
    assert len(ff.function(total).explain(rows).steps) == 2


def test_several_results():
    x = np.array([1.0, 5, 2])
    assert_same(ff.function(peak_and_double)(x), (np.float64(5), np.int64(1), 2 * x))
    v = ff.Variable(x)
    with ff.GradientTape() as tape:
        peak = peak_and_double(v)[0]
    assert tape.gradient(peak, v).tolist() == [0, 1, 0]
    check_op(peak_and_double, x)


def test_any_python_may_implement_a_numpy_function(monkeypatch):
    monkeypatch.setitem(ff._frontend.tracing.dispatch.NUMPY_FUNCTIONS, np.unwrap, None)

    @ff.array_op(result=same, gradient=lambda g, *_, **__: g, implements=np.unwrap)
    def unwrap(p, *, discont=None):
        return np.unwrap(p, discont)

    angles = np.array([0, 3, 6, 1.0])
    assert_same(ff.function(lambda x: np.unwrap(2 * x, 4))(angles), np.unwrap(2 * angles, 4))
    assert_same(ff.grad(lambda x: np.unwrap(x).sum())(angles), np.ones(4))


@pytest.mark.parametrize("jit", [True, False])
def test_an_op_cannot_write_to_its_inputs(jit):
    @ff.array_op(result=same, jit=jit)
    def vandal(x):
        x[0] = 7
        return x

    x = np.zeros(3)
    with pytest.raises((TypeError, ValueError), match=r"(?s)read-only"):
        ff.function(vandal)(x)
    assert not x.any()


def test_a_library_that_ignores_the_read_only_flag_cannot_write_to_inputs():
    @ff.array_op(result=same)
    def factor(a):
        return scipy.linalg.lu_factor(a, overwrite_a=True)[0]

    a = np.asfortranarray(normal(4, 4))
    assert_same(ff.function(lambda a: (factor(a), a + 0))(a)[1], normal(4, 4))
    assert_same(a, normal(4, 4))


@pytest.mark.parametrize("jit", [True, False])
def test_a_result_is_never_an_input_or_kept_memory(jit):
    kept = np.zeros(3)
    for body in (lambda x: x, lambda x: kept):
        x = np.ones(3)
        result = ff.function(ff.array_op(body, result=same, jit=jit))(x)
        result += 5
        assert (x.sum(), kept.sum()) == (3, 0)


@pytest.mark.parametrize(
    ("body", "error", "found"),
    [
        (lambda x: x[1:], ff.errors.ShapeError, r"float64\[2\]"),
        (lambda x: x > 0, ff.errors.DTypeError, r"bool\[3\]"),
        (lambda x: (x, x), ff.errors.ShapeError, r"float64\[3\], float64\[3\]"),
    ],
)
@pytest.mark.parametrize("jit", [True, False])
def test_a_result_must_match_its_spec(body, error, found, jit):
    op = ff.array_op(body, result=same, name="liar", jit=jit)
    with pytest.raises(error, match=rf"liar gave {found}, but .* float64\[3\]\n  at .*test_array_ops.py"):
        ff.function(op)(np.ones(3))
    with pytest.raises(AssertionError, match="the result rule of liar is wrong"):
        check_op(op, np.ones(3))


def test_errors_name_the_op_and_its_line():
    @ff.array_op(result=same, jit=True)
    def factored(x):
        return scipy.linalg.expm(x)

    with pytest.raises(ff.errors.TraceError, match=r"(?s)cannot compile the op factored.*linalg.expm") as caught:
        factored(np.eye(2))
    assert len(str(caught.value).splitlines()) <= 4
    with pytest.raises(ZeroDivisionError, match=r"(?s)division.*in the op broken, defined at"):
        ff.function(ff.array_op(lambda x: 1 // 0, result=same, name="broken"))(np.ones(1))
    with pytest.raises(IndexError, match="in the op beyond"):
        ff.array_op(lambda x: x * x[9], result=same, name="beyond", jit=True)(np.ones(2))
    with pytest.raises(ff.errors.DTypeError, match="must give a TensorSpec"):
        ff.array_op(same, result=lambda x: x.shape)(np.ones(2))


def running_sum(**rules):
    right = {
        "gradient": lambda g, y, x: g @ np.tri(len(x)),
        "batch": lambda inputs, axes: (inputs[0] @ np.tri(inputs[0].shape[1]).T, 0),
    }
    return ff.array_op(lambda x: np.cumsum(x), result=same, name="running_sum", **(right | rules))


@pytest.mark.parametrize(
    ("blamed", "rules"),
    [
        ("gradient", {"gradient": lambda g, y, x: g @ np.tri(len(x)).T}),
        ("gradient", {"gradient": lambda g, y, x: 1.001 * g @ np.tri(len(x))}),
        ("gradient", {"gradient": lambda g, y, x: None}),
        ("jvp", {"jvp": lambda tangents, y, x: tangents[0]}),
        ("batch", {"batch": lambda inputs, axes: (np.tri(len(inputs[0])) @ inputs[0], 0)}),
        ("batch", {"batch": lambda inputs, axes: (inputs[0] @ np.tri(inputs[0].shape[1]).T, 1)}),
    ],
)
def test_the_checker_names_the_wrong_rule(blamed, rules):
    check_op(running_sum(), normal(4))
    with pytest.raises(AssertionError, match=f"the {blamed} rule of running_sum is wrong"):
        check_op(running_sum(**rules), normal(4))

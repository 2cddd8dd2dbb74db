"""GradientTape and ff.gradients. Most cases run eagerly, in a function and in a graph."""

import contextvars
import math
import threading

import numpy as np
import pytest
from helpers import assert_same, normal

import fusedflow as ff
from fusedflow._base.structure import map_leaves


def eagerly(body):
    return body(ff.Variable(3.0), ff.constant(3.0))


def in_a_function(body):
    with ff.options(jit=False):
        return ff.function(body)(ff.Variable(3.0), ff.constant(3.0))


def in_a_graph(body):
    with ff.options(jit=False), ff.Session() as session:
        x = ff.placeholder(ff.float64, ())
        result = body(ff.Variable(3.0), x)
        session.run(ff.global_variables_initializer())
        return map_leaves(lambda leaf: session.run(leaf, {x: 3.0}) if isinstance(leaf, ff.Tensor) else leaf, result)


@pytest.fixture(params=[eagerly, in_a_function, in_a_graph])
def run(request):
    """Runs `body(variable, tensor)`, both of which hold 3."""
    return lambda body: map_leaves(lambda leaf: leaf.tolist() if hasattr(leaf, "tolist") else leaf, request.param(body))


def test_variables_are_watched_and_tensors_are_not(run):
    def body(v, x):
        with ff.GradientTape() as tape:
            middle = v * x
            y = middle * middle
        return tape.gradient(y, {"v": v, "others": [x, middle]}), tape.watched_variables()[0] is v

    assert run(body) == ({"v": 54, "others": [None, 18]}, True)


def test_only_what_is_done_while_watching_and_recording_counts(run):
    def body(v, x):
        early = x * x
        with ff.GradientTape(watch_accessed_variables=False) as tape:
            unwatched = x * 10
            tape.watch([x])
            with tape.stop_recording():
                paused = x * 100
            y = early + unwatched + paused + v * x
        between = x * 1000
        with tape:
            y = y + between + x
        return tape.gradient(y, [x, v], unconnected_gradients="zero")

    assert run(body) == [4, 0]


def test_copies_are_sources_of_their_own(run):
    def body(v, x):
        before = np.copy(x)
        with ff.GradientTape() as tape:
            tape.watch(x)
            copy, same = ff.identity(x), ff.function(lambda x: x.copy())(x)
            y = x + 10 * copy + 100 * same + 1000 * before + ff.stop_gradient(x) * 5
        return tape.gradient(y, [x, copy, same])

    assert run(body) == [111, 10, 100]


def test_targets_are_summed_with_weights(run):
    def body(v, x):
        with ff.GradientTape(persistent=True) as tape:
            ys = [v * np.array([1.0, 2.0]), v * v]
        return tape.gradient(ys, v), tape.gradient(ys, v, [np.array([10, 100]), None]), tape.gradient(x, x)

    assert run(body) == (9, 216, 1)


def test_nested_tapes_see_through_functions(run):
    def body(v, x):
        cube = ff.function(lambda x: x * x * v)
        with ff.GradientTape() as outer:
            outer.watch(x)
            with ff.GradientTape() as inner:
                y = cube(v) + cube(x)
            slope = inner.gradient(y, v)
        return slope, outer.gradient(slope, [v, x])

    assert run(body) == (36, [18, 6])


def test_no_gradient_passes_through_an_assign_or_an_integer(run):
    def body(v, x):
        with ff.GradientTape() as tape:
            tape.watch(x)
            before = v * v
            with ff.control_dependencies([before]):
                y = before + v.assign(x * 2) * 10 + ff.cast(ff.cast(x, ff.int32), ff.float64)
        return tape.gradient(y, [v, x])

    assert run(body) == [16, None]


def test_vjp_anywhere(run):
    assert run(lambda v, x: ff.vjp(lambda a, b: a * b * v, x, 2.0)[1](10.0)) == (60, 90)


def test_a_compiled_call_is_one_step_that_runs_its_effects_once(capsys):
    weight, calls, closed_over = ff.Variable([1.0, 2.0]), ff.Variable(0), ff.constant(5.0)

    @ff.function
    def model(x):
        ff.print("ran")
        calls.assign_add(1)
        return np.sum(weight**2 * x) * closed_over, x.argmax()

    x = np.array([3.0, 4.0])
    assert isinstance(model(x)[0], np.float64)
    for _ in range(2):
        traces, x[:] = ff.stats().traces, [3, 4]
        with ff.GradientTape() as tape:
            tape.watch(closed_over)
            loss, _ = model(x)
        x[:] = 0
        assert [g.tolist() for g in tape.gradient(loss, [weight, closed_over])] == [[30, 80], 19]
    assert (ff.stats().traces, calls.numpy(), capsys.readouterr().out) == (traces, 3, "ran\n" * 3)


def test_the_untaken_branch_across_a_compiled_call():
    x = ff.Variable([0.0, 4.0])
    with ff.GradientTape() as tape:
        y = np.where(x > 1, ff.function(np.sqrt)(np.sqrt(x) ** 2), 0)
    assert tape.gradient(y, x).tolist() == [0, 0.25]


def test_later_writes_do_not_change_the_gradient():
    v, x = ff.Variable(3.0), ff.constant([2.0])
    with ff.GradientTape() as tape:
        tape.watch(x)
        y = v * v * x
        x += 1
    v.assign(100.0)
    assert [g.tolist() for g in tape.gradient(y, [v, x])] == [12, [9]]


def test_other_threads_and_untrainable_variables_are_not_recorded():
    v, fixed, results = ff.Variable(3.0), ff.Variable(3.0, trainable=False), []
    with ff.GradientTape() as tape:
        thread = threading.Thread(target=contextvars.Context().run, args=[lambda: results.append(v * 2)])
        thread.start()
        thread.join()
        y = results[0] * fixed
    assert tape.gradient(y, [v, fixed]) == [None, None]


def test_a_complex_gradient_points_uphill():
    z = ff.Variable(3 + 4j)
    with ff.GradientTape() as tape:
        y = np.abs(z) ** 2
    assert tape.gradient(y, z).numpy() == pytest.approx(6 + 8j)


@pytest.mark.parametrize(
    "convert", [np.asarray, float, math.sin, np.i0, lambda y: np.zeros(2).__setitem__(0, y), lambda y: np.array([y, y])]
)
def test_a_recorded_tensor_is_not_converted_implicitly(convert):
    v = ff.Variable(0.5)
    with ff.GradientTape():
        y = v * 2
        with pytest.raises((ff.errors.NoGradientError, ValueError)) as caught:
            convert(y)
        assert "would lose the derivative" in str(caught.value.__cause__ or caught.value)
        assert (y.numpy(), y.item(), f"{y:.1f}", repr(y)[:9], bool(y > 0)) == (1, 1, "1.0", "Tensor(1.", True)
        convert(ff.stop_gradient(y))
    convert(y)


def test_misuse():
    v, tape = ff.Variable(1.0), ff.GradientTape()
    with tape:
        with pytest.raises(ValueError, match="already recording"):
            tape.__enter__()
        with pytest.raises(ValueError, match="cannot watch a ndarray"):
            tape.watch(np.ones(2))
        with pytest.warns(RuntimeWarning, match="holds int64"):
            tape.watch(whole := ff.constant(2))
        with pytest.raises(LookupError, match="writes to 'out', a plain array"):
            ff.function(lambda out: np.add(v, 1, out=out))(np.zeros(1))
        y = v * whole
    with pytest.raises(TypeError, match="target must be a Tensor, not NoneType"):
        tape.gradient(None, v)
    with pytest.raises(TypeError, match="source must be a Tensor, not ndarray"):
        tape.gradient(y, np.ones(2))
    assert tape.gradient(y, [whole, v])[0] is None
    with pytest.raises(RuntimeError, match="persistent=True"):
        tape.gradient(y, v)
    with pytest.raises(RuntimeError, match="needs a graph or a function"):
        ff.gradients(y, v)


def test_gradients_in_a_graph():
    with ff.Session() as session:
        x, count = ff.placeholder(ff.float64, (None, 2)), ff.placeholder(ff.int64, ())
        w, idle = ff.Variable([1.0, 2.0]), ff.Variable(1.0)
        hidden = x * w
        loss = np.sum(hidden**2) * count + ff.stop_gradient(idle)
        of_x, of_w, *unconnected = ff.gradients(loss, [x, w, idle, count])
        assert (of_x.shape, of_w.shape, unconnected) == ((None, 2), (2,), [None, None])
        assert ff.gradients(loss, w, stop_gradients=[hidden]) == [None]
        fetches = [
            of_w,
            ff.gradients(of_x, w),
            ff.gradients(hidden, w, grad_ys=[x]),
            ff.gradients(loss + np.sum(w), [w, hidden], stop_gradients=hidden),
            ff.gradients(loss, idle, unconnected_gradients="zero"),
        ]
        session.run(ff.global_variables_initializer())
        for rows in (1, 3):
            data = normal(rows, 2)
            squares, weights = (data**2).sum(0), np.array([1, 2])
            expected = [
                4 * squares * weights,
                [8 * data.sum(0) * weights],
                [squares],
                [np.ones(2), 4 * data * weights],
                [0.0],
            ]
            assert_same(session.run(fetches, {x: data, count: 2}), expected, rtol=1e-14)
        assert session.run(ff.gradients(loss, hidden), {hidden: [[1, 2]], count: 1})[0].tolist() == [[2, 4]]


def test_gradients_in_a_function():
    v = ff.Variable(2.0)

    @ff.function
    def slopes(x):
        square = x * x
        return ff.gradients(square * v + x, [x, v], stop_gradients=square)

    assert slopes(np.float64(3)) == [1, 9]


def test_a_tape_follows_writes_into_a_new_array():
    w = ff.Variable(3.0)
    with ff.GradientTape() as tape:
        squares = ff.numpy.zeros(3)
        squares[0] = w * w
    assert tape.gradient(squares, w).numpy() == 6

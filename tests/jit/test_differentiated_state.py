"""What a differentiated function does to objects, and the Python that runs within it."""

import array
import dataclasses
import heapq
import io
import logging
import time
import types

import numpy as np
import pytest
import scipy.special
from helpers import normal
from tqdm import tqdm, trange

import fusedflow as ff


class Dense:
    def __init__(self, inputs, outputs, seed):
        self.weights, self.bias, self.name = normal(inputs, outputs, seed=seed) / 3, np.zeros(outputs), "dense"

    def __call__(self, x):
        self.last_input = x
        return x @ self.weights + self.bias


class Network:
    def __init__(self):
        self.layers, self.losses, self.calls, self.rate = [Dense(3, 8, 1), Dense(8, 1, 2)], [], 0, 0.5

    def loss(self, x, y):
        self.calls += 1
        loss = np.mean((self.layers[1](np.tanh(self.layers[0](x)))[:, 0] - y) ** 2)
        self.losses.append(float(loss))
        return loss


X = normal(50, 3)
Y = np.sin(X[:, 0]) - X[:, 1]


def test_the_gradient_of_a_model_is_an_object_like_it():
    def as_function(weights):
        return np.mean(((np.tanh(X @ weights) @ model.layers[1].weights)[:, 0] - Y) ** 2)

    model, gradient = Network(), ff.grad(Network.loss)
    weights = model.layers[0].weights
    for _ in range(4):
        g = gradient(model, X, Y)
    assert type(g) is Network and type(g.layers[0]) is Dense
    np.testing.assert_allclose(g.layers[0].weights, ff.grad(as_function)(weights))
    assert g.rate is g.losses is g.layers[0].name is g.layers[0].last_input is None
    assert model.layers[0].weights is weights and model.layers[0].last_input is X
    assert (model.calls, model.losses) == (4, [pytest.approx(as_function(weights))] * 4)
    before = ff.stats().traces
    gradient(model, X, Y)
    assert ff.stats().traces == before


def test_tied_arrays_views_slots_and_cycles():
    class Tied:
        __slots__ = ("first", "parent", "second")

    def loss(model):
        return np.sum(model.first * model.second)

    model = Tied()
    model.first = model.second = np.arange(3.0)
    model.parent = model
    assert ff.grad(loss)(model).second.tolist() == [0, 2, 4]

    @ff.function(strict=True)
    def of_views(flat):
        model = Tied()
        model.first, model.second = flat[:2], flat[2:]
        return ff.grad(loss)(model).first

    assert of_views(np.arange(4.0)).tolist() == [2, 3]


def test_a_model_that_steps_itself_is_left_as_by_a_plain_call():
    class Rod:
        def __init__(self):
            self.heat, self.speed, self.time, self.peaks = normal(30), np.full(28, 0.2), 0.0, []

        def run(self, until):
            while self.time < until:
                self.heat[1:-1] += self.speed * np.diff(self.heat, 2)
                self.heat, self.time = np.tanh(self.heat), self.time + 0.1
                self.peaks.append(float(self.heat.max()))
            return np.sum(self.heat**2)

    ours, plain, moved = Rod(), Rod(), Rod()
    first, moved.speed[3] = (ours.heat, plain.heat), 0.2 + 1e-7
    value, g = ff.value_and_grad(Rod.run)(ours, 3.0)
    assert value == pytest.approx(plain.run(3.0)) and g.speed[3] == pytest.approx((moved.run(3.0) - value) / 1e-7, 1e-4)
    np.testing.assert_allclose([*ours.heat, *first[0], *ours.peaks], [*plain.heat, *first[1], *plain.peaks])
    assert ours.time == plain.time


@pytest.mark.parametrize("style", ["minimize", "pairs", "compiled", "arrays"])
def test_optimizers_train_a_model_in_place_as_they_do_variables(style):
    model, optimizer, gradient = Network(), ff.optimizers.Adam(0.05), ff.grad(Network.loss)
    arrays = [array for layer in model.layers for array in (layer.weights, layer.bias)]
    variables, reference = list(map(ff.Variable, arrays)), ff.optimizers.Adam(0.05)
    steps = {
        "minimize": lambda: optimizer.minimize(lambda: model.loss(X, Y), model),
        "pairs": lambda: optimizer.apply_gradients([(gradient(model, X, Y), model)]),
        "compiled": ff.function(lambda: optimizer.minimize(lambda: model.loss(X, Y), model), strict=True),
        "arrays": lambda: optimizer.minimize(lambda: model.loss(X, Y), arrays),
    }
    a, b, c, d = variables
    for _ in range(10):
        steps[style]()
        reference.minimize(lambda: np.mean(((np.tanh(X @ a + b) @ c + d)[:, 0] - Y) ** 2))
    assert model.layers[0].weights is arrays[0] and len(model.losses) == int(optimizer.iterations) == 10
    for x, variable in zip(arrays, variables, strict=True):
        np.testing.assert_allclose(x, variable.numpy(), rtol=1e-7)
    with pytest.raises(ValueError, match="other arrays"):
        optimizer.apply_gradients([(np.ones(2), np.ones(2))])


def test_stores_to_differentiated_containers_reach_the_caller():
    @dataclasses.dataclass
    class State:
        x: np.ndarray
        extra: dict

    def loss(state):
        state.x = state.x * 2
        state.extra["total"] = state.x.sum()
        state.extra["rows"].append(state.extra.pop("old"))
        return np.sum(state.x**2)

    state = State(np.ones(2), {"old": np.zeros(1), "rows": []})
    assert ff.grad(loss)(state).x.tolist() == [8, 8]
    assert state.x.tolist() == [2, 2] and list(state.extra) == ["rows", "total"]
    assert (state.extra["total"], len(state.extra["rows"])) == (4, 1)


def test_a_write_to_a_differentiated_array_that_has_another_name_is_refused():
    def loss(x, y):
        x[0] = 5
        return x @ y

    with pytest.raises(TypeError, match="another name"):
        ff.grad(loss)(x := np.ones(2), x)


def settle(x, steps, report):
    for step in report(steps):
        x = np.sin(x)
        if step % 100 == 0:
            print(f"step {step}: {x.max():.3f}", "%.1f" % x[0], x[:1])  # noqa: UP031
    return x.sum()


@pytest.mark.parametrize("report", [range, lambda n: tqdm(range(n), ascii=True), lambda n: trange(n, ascii=True)])
def test_prints_and_progress_bars_in_a_loop(report, capsys):
    x, gradient = np.array([1.0, 0.5]), ff.grad(settle)
    settle(x, 300, range)
    expected = capsys.readouterr().out
    first = gradient(x, 300, report)
    shown, before = capsys.readouterr(), ff.stats().traces
    assert shown.out == expected and (report is range or shown.err.count("300/300") >= 1)
    assert first[0] == pytest.approx((settle(x + np.array([1e-7, 0]), 300, range) - settle(x, 300, range)) / 1e-7, 1e-4)
    gradient(x, 20_000, report)
    assert ff.stats().traces == before


def test_logging_clocks_files_and_a_bar_that_is_updated(caplog, tmp_path):
    logger, stream, timings = logging.getLogger("fit"), io.StringIO(), []

    def loss(x, path):
        start = time.perf_counter()
        with tqdm(total=40, file=stream) as bar:
            for step in range(40):
                x = np.cos(x)
                bar.update()
                bar.set_postfix(loss=float(x.sum()))
                if step == 39:
                    logger.warning("done at %d: %.2f", step, x.sum())
        np.save(path, x)
        timings.append(time.perf_counter() - start)
        return x.sum()

    ff.grad(loss)(np.ones(2), str(tmp_path / "x.npy"))
    assert caplog.messages == ["done at 39: 1.48"] and "40/40" in stream.getvalue() and "loss=1.48" in stream.getvalue()
    np.testing.assert_allclose(np.load(tmp_path / "x.npy"), 0.739085, rtol=1e-5)
    assert type(timings[0]) is float and timings[0] > 0


def test_a_call_whose_result_is_needed_is_made_once():
    stream, sent = io.StringIO("2 3"), iter(range(9))

    def loss(x, data):
        scale = float(stream.read(1)) + scipy.special.dawsn(data).sum() + next(sent)
        while x.sum() < 1000:
            x = x * scale
        return x.sum()

    assert ff.grad(loss)(np.ones(1), np.zeros(8)).tolist() == [1024]
    assert (stream.read(), next(sent)) == (" 3", 1)


@pytest.mark.parametrize("steps", [0, 50])
def test_python_that_would_lose_a_derivative_names_its_line_and_the_remedy(steps):
    def loss(x):
        for _ in range(steps):
            x = scipy.special.dawsn(x) + x
        return scipy.special.dawsn(x).sum()

    line = loss.__code__.co_firstlineno + (2 if steps else 3)
    with pytest.raises(TypeError, match=rf"(?s)ff\.array_op.*gradient=.*test_differentiated_state\.py:{line}"):
        ff.grad(loss)(np.ones(3))


def test_direct_calls_reuse_their_trace():
    def calls(scale, x):
        return [
            ff.jvp(lambda x: x * scale, (x,), (x,))[1],
            ff.vjp(lambda x: x * scale, x)[1](x)[0],
            ff.scan(lambda carry, item: (carry, item * scale), 0.0, x)[1],
            ff.fori_loop(0, 1, lambda _, y: y * scale, x),
            ff.cond(x[0] > 0, lambda: x * scale, lambda: x),
        ]

    x = np.arange(1.0, 4)
    calls(2.0, x), calls(3.0, x)
    before = ff.stats().traces
    np.testing.assert_array_equal(calls(5.0, x + 1), [5 * (x + 1)] * 5)
    assert ff.stats().traces == before


def test_errstate_has_no_effect_in_a_transform():
    def loss(x):
        with np.errstate(all="raise"):
            return np.log(x).sum()

    assert ff.grad(loss)(np.array([2.0, 0.0])).tolist() == [0.5, np.inf]


def test_vjp_sees_and_leaves_what_a_plain_call_does():
    class Cell:
        def __init__(self):
            self.state, self.total, self.log, self.rng = np.ones(2), np.zeros(2), [], np.random.default_rng(0)

        def run(self, x, scale):
            assert isinstance(x, np.ndarray) and isinstance(scale, float)
            x *= 2
            while len(self.log) < 30 + x[0]:
                self.state = np.tanh(self.state * x + self.rng.normal(scale, 1.0))
                self.total[0] += self.state[1] if self.state[0] > 0 else np.exp(x[0])
                self.log.append(float(self.state[0]))
            return self.total * (np.sin(x) if x[1] > 0 else x)

    ours, plain, x, y = Cell(), Cell(), np.array([0.2, 0.3]), np.array([0.2, 0.3])
    expected = ff.jacobian(Cell().run, (0, 1))(x.copy(), 0.1)
    result, pullback = ff.vjp(ours.run, x, 0.1)
    np.testing.assert_allclose(result, plain.run(y, 0.1))
    assert type(ours.state) is type(result) is np.ndarray
    np.testing.assert_allclose([*x, *ours.state, *ours.total, *ours.log], [*y, *plain.state, *plain.total, *plain.log])
    x[:] = result[:] = ours.total[:] = 0
    for row, seed in enumerate(np.eye(2)):
        np.testing.assert_allclose(np.hstack(pullback(seed)), [*expected[0][row], expected[1][row]])
    assert ours.rng.random() == plain.rng.random()


def test_arrays_that_are_views_of_one_another_take_one_step():
    model = types.SimpleNamespace(encoder=np.ones((2, 2)))
    model.decoder = model.encoder.T
    ff.optimizers.SGD(0.1).minimize(lambda: model.encoder.sum() + 2 * model.decoder.sum(), model)
    np.testing.assert_allclose(model.encoder, 0.7)


@pytest.mark.parametrize("x", [0.5, np.array(0.5)])
def test_python_numbers_taken_from_an_array_keep_their_derivative(x):
    assert ff.grad(lambda x: sum(map(sum, (x * np.ones((2, 2))).tolist())))(x) == 4
    with pytest.raises(ff.errors.NoGradientError):
        ff.grad(lambda x: (x * np.ones(2)).item(1))(x)


def test_a_call_that_changes_what_the_function_goes_on_to_use_is_refused():
    shared, numbers = [], array.array("d")

    def pushes(x, heap):
        heapq.heappush(heap, x[0] ** 2)
        return x[0] + sum(heap)

    def heapifies(x):
        heapq.heapify(heap := [3.0, 1.0, 2.0])
        return x[0] * heap[0]

    def appends(x):
        numbers.append(x[0])
        return x[0] * sum(numbers)

    for loss in (lambda x: pushes(x, []), lambda x: pushes(x, shared), heapifies, appends):
        with pytest.raises(ff.errors.TraceError, match="test_differentiated_state"):
            ff.grad(loss)(np.array([3.0]))


def test_an_outer_tape_does_not_lose_a_derivative_in_a_transform():
    scale = ff.constant(2.0)
    with ff.GradientTape() as tape, pytest.raises(ff.errors.NoGradientError):
        tape.watch(scale)
        ff.vmap(lambda x, s: x * scipy.special.dawsn(s), (0, None))(np.ones(2), scale)


def test_the_states_that_a_while_loop_has_kept_can_be_indexed():
    def loss(rate):
        states, time = [np.array([1.0, 2.0])], 0.0
        while time < 2:
            states.append(states[-1] * rate[0])
            time += rate[0]
        return np.array(states)[:, 0].sum()

    assert ff.grad(loss)(np.array([0.5])).tolist() == [1 + 2 * 0.5 + 3 * 0.5**2 + 4 * 0.5**3]

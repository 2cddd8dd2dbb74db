import numpy as np
import pytest
from helpers import assert_same

import fusedflow as ff
from fusedflow.optimizers import SGD, Adam


def adam_by_hand(steps, rate=0.1):
    w, mean, square = 1.0, 0.0, 0.0
    for t in range(1, steps + 1):
        mean, square = 0.9 * mean + 0.1 * 2 * w, 0.999 * square + 0.001 * 4 * w * w
        w -= rate * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * mean / (np.sqrt(square) + 1e-7)
        yield w


PATHS = {
    "plain": (lambda: SGD(0.1), [0.8, 0.64, 0.512]),
    "momentum": (lambda: SGD(0.1, momentum=0.9), [0.8, 0.46, 0.062]),
    "nesterov": (lambda: SGD(0.1, 0.9, nesterov=True), [0.62, 0.2224, -0.108352]),
    "adam": (lambda: Adam(0.1), list(adam_by_hand(3))),
}


@pytest.fixture(params=["eager", "function", "graph"])
def trainer(request):
    """Makes `(step, read, session, var_list)` for an optimizer on w ** 2."""

    def make(optimizer, dtype=np.float64):
        if request.param == "graph":
            with ff.Graph().as_default() as graph:
                w = ff.Variable(1.0, dtype=dtype, name="w")
                train, session = optimizer.minimize(w * w), ff.Session()
                assert (train.type, graph.get_collection(ff.GraphKeys.TRAIN_OP)) == ("NoOp", [train])
                session.run(ff.global_variables_initializer())
                return lambda: session.run(train), lambda x=w: session.run(x), session, ff.global_variables()
        w = ff.Variable(1.0, dtype=dtype)

        def step():
            optimizer.minimize(lambda: w * w)

        compiled = ff.function(step) if request.param == "function" else step
        return compiled, lambda x=w: x.numpy(), None, {"w": w, "optimizer": optimizer}

    return make


@pytest.mark.parametrize("name", PATHS)
def test_three_steps(trainer, name):
    make, expected = PATHS[name]
    step, read, *_ = trainer(optimizer := make())
    assert [(step(), read())[1] for _ in range(3)] == pytest.approx(expected, rel=1e-12)
    assert read(optimizer.iterations) == 3


def test_the_rate_changes_between_compiled_steps(trainer):
    step, read, *_ = trainer(optimizer := SGD(0.25), np.float32)
    step()
    traces = ff.stats().traces
    optimizer.learning_rate = 0.125
    step()
    assert ff.stats().traces == traces
    assert_same(read(), np.float32(0.375))


@pytest.mark.parametrize(("before_saving", "before_restoring"), [(2, 0), (2, 1), (0, 1)])
def test_a_restored_run_continues_exactly(trainer, tmp_path, before_saving, before_restoring):
    def started(steps):
        step, read, session, var_list = trainer(optimizer := Adam(0.1))
        saver = ff.Saver(var_list)
        for _ in range(steps):
            step()
        return step, read, session, saver, optimizer

    step, read, session, saver, optimizer = started(before_saving)
    optimizer.learning_rate = 0.05
    path = saver.save(session, tmp_path / "model")
    unbroken = [(step(), read())[1] for _ in range(2)]
    step, read, session, saver, _ = started(before_restoring)
    saver.restore(session, path)
    assert [(step(), read())[1] for _ in range(2)] == unbroken


def test_a_checkpoint_of_other_variables_or_another_optimizer_is_refused(tmp_path):
    w, optimizer = ff.Variable([1.0, 2.0]), Adam()
    optimizer.apply_gradients([(np.ones(2), w)])
    path = ff.Saver([optimizer]).save(None, tmp_path / "model")
    with pytest.raises(ValueError, match="another kind of optimizer"):
        ff.Saver([SGD(momentum=0.5)]).restore(None, path)
    ff.Saver([fresh := Adam()]).restore(None, path)
    with pytest.raises(ValueError, match="restored for other variables"):
        fresh.apply_gradients([(1.0, ff.Variable(1.0))])


def test_a_fed_rate_and_a_global_step():
    with ff.Session() as session:
        rate, step = ff.placeholder(ff.float64, ()), ff.Variable(0, trainable=False)
        a, b = ff.Variable(1.0), ff.Variable(2.0)
        loss = a * b
        train = SGD(rate).minimize(loss, global_step=step)
        session.run(ff.global_variables_initializer())
        assert session.run([train, loss], {rate: 0.5}) == [None, 2]
        assert session.run([a, b, step]) == [0, 1.5, 1]
        assert len(session.explain(train, {rate: 0.5}).steps) == 1


def test_bad_pairs_change_nothing():
    a, b, optimizer = ff.Variable(1.0, name="a"), ff.Variable([1.0, 1.0], name="b"), SGD(0.5)
    for pairs, message in [
        ([], "no gradients"),
        ([(None, a)], "no gradients"),
        ([(1.0, a), (np.ones(3), b)], r"'b' has shape \(2,\)"),
        ([(1.0, a), (1.0, a)], "listed twice"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.apply_gradients(pairs)
    with pytest.raises(TypeError, match="in that order"):
        optimizer.apply_gradients([(a, 1.0)])
    with pytest.raises(TypeError, match="function of no arguments"):
        optimizer.minimize(a * a)
    with pytest.warns(RuntimeWarning, match="skipped: b"):
        optimizer.apply_gradients([(1.0, a), (None, b)])
    with pytest.raises(ValueError, match="first call did not have"):
        optimizer.apply_gradients([(1.0, ff.Variable(1.0))])
    with pytest.raises(ValueError, match="momentum must be"):
        SGD(momentum=2)
    assert (a.numpy(), optimizer.iterations.numpy()) == (0.5, 1)


def test_the_rate_decays_within_a_session():
    with ff.Session() as session:
        w, optimizer = ff.Variable(1.0), ff.optimizers.SGD(0.25)
        step = optimizer.minimize(w)
        session.run(ff.global_variables_initializer())
        optimizer.learning_rate *= 0.5
        optimizer.learning_rate = optimizer.learning_rate / 2
        session.run(step)
        assert session.run(w) == 1 - 1 / 16


def test_adam_in_float16():
    w = ff.Variable(np.float16(1))
    ff.optimizers.Adam(0.001).apply_gradients([(np.float16(5e-3), w)])
    assert w.numpy() == np.float16(0.999)


@pytest.mark.parametrize("together", [True, False])
def test_moments_find_their_variables_in_any_order(tmp_path, together):
    def run(resumes):
        a, b, optimizer = ff.Variable(1.0), ff.Variable(1.0), ff.optimizers.SGD(0.1, 0.9)
        if not resumes:
            optimizer.minimize(lambda: a + 100 * b)
        for place, nest in enumerate([[a, b, optimizer]] if together else [[a, b], [optimizer]]):
            saver = ff.Saver(nest)
            (saver.restore if resumes else saver.save)(None, tmp_path / str(place))
        optimizer.minimize(lambda: b if together else 100 * b + a)
        return a.numpy(), b.numpy()

    assert run(resumes=False) == run(resumes=True)


@pytest.mark.parametrize("method", ["L-BFGS-B", "Newton-CG", "trust-exact", "Powell"])
def test_scipy_minimizes_nested_parameters(method):
    def loss(p, target):
        return np.sum((p["w"] - target) ** 2) + (p["rest"][0] - p["w"][0, 0]) ** 2

    start, target = {"w": np.zeros((2, 1), np.float32), "rest": (5,)}, np.array([[1.0], [2.0]])
    found = ff.optimizers.minimize(loss, start, (target,), method)
    np.testing.assert_allclose(found.x["w"], target, atol=1e-4, strict=True)
    assert found.x["rest"] == (pytest.approx(1, abs=1e-4),)
    bounded = ff.optimizers.minimize(loss, start, (target,), lower=0, upper={"w": 1.5, "rest": (9,)})
    np.testing.assert_allclose(bounded.x["w"].ravel(), [1, 1.5], atol=1e-4)


def test_bounds_mean_what_they_do_in_scipy():
    found = ff.optimizers.minimize(lambda p: np.sum((p - 9) ** 2), np.full(2, 0.5), bounds=[(0, 1), (None, 2)])
    assert found.x.tolist() == [1, 2]


def test_moments_of_arrays_are_still_saved_after_a_restore(tmp_path):
    def last_checkpoint(restores):
        weights, optimizer = [np.arange(3.0)], ff.optimizers.Adam(0.1)
        saver = ff.Saver({"optimizer": optimizer})
        for _ in range(2):
            for _ in range(3):
                optimizer.minimize(lambda: np.sum((weights[0] - 5) ** 4), weights)
            prefix = saver.save(None, f"{tmp_path}/{restores}")
            if restores:
                saver.restore(None, prefix)
        return {key: np.array(variable) for key, variable in saver._variables().items()}

    np.testing.assert_equal(last_checkpoint(True), last_checkpoint(False))


@pytest.mark.parametrize("make", [ff.Variable, np.array])
def test_the_step_that_makes_the_moments_is_not_captured_again(make):
    weights, optimizer = [make([1.0, 2.0])], ff.optimizers.Adam(0.1)
    step = ff.function(lambda: optimizer.minimize(lambda: np.sum(weights[0] ** 2), weights), strict=True)
    step()
    before = ff.stats().traces
    step()
    assert (ff.stats().traces, int(optimizer.iterations)) == (before, 2)
    np.testing.assert_allclose(weights[0], [0.8, 1.8], atol=1e-3)

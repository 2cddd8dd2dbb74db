"""Variables and effects, eagerly and in functions."""

import copy
import pickle
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_same

import fusedflow as ff


def test_eager_variables():
    v = same = ff.Variable([1, 2], dtype=ff.float32, name="v")
    before, row = ff.identity(v), v[:]
    assert v.assign([2, 3]).tolist() == [2, 3]
    v += 1
    v *= 2
    v.assign_sub(ff.constant([1.0, 1.0]))
    v[0] = 0
    np.add(v, 1, out=v)
    row += 100
    v.numpy()[:] = -1
    assert v is same
    assert_same(
        [v.numpy(), before.numpy(), (v * v).numpy()], [np.float32([1, 8]), np.float32([1, 2]), np.float32([1, 64])]
    )
    assert repr(v) == "Variable('v:0', shape=(2,), dtype=float32, value=[1., 8.])"
    for clone in (copy.deepcopy(v), pickle.loads(pickle.dumps(v))):
        assert (clone.assign_add(1).tolist(), v.tolist(), clone.name) == ([2, 9], [1, 8], "v:0")


def test_bad_assigns_change_nothing():
    v = ff.Variable([1, 2])
    for change, error in (
        (lambda: v.assign(1), ValueError),
        (lambda: v.assign_add([[1], [2]]), ValueError),
        (lambda: v.assign([1.5, 2]), ValueError),
        (lambda: v.assign(ff.constant([1.5, 2])), TypeError),
        (lambda: v.__itruediv__(2), TypeError),
    ):
        with pytest.raises(error, match="the variable 'Variable'"):
            change()
    assert v.tolist() == [1, 2]


@pytest.mark.parametrize("jit", [True, False])
def test_reads_and_assigns_run_in_program_order(jit):
    v = ff.Variable(1)

    @ff.function
    def program():
        first = v.read_value()
        v.assign(2)
        second = v + 0
        v.assign_add(3)
        with ff.control_dependencies([v.assign(v * 2)]):
            return first, second, v, ff.group(v)

    with ff.options(jit=jit):
        assert program() == (1, 2, 10, None)
        assert program() == (10, 2, 10, None)
    assert type(program()[0]) is np.int64


def test_variables_are_live_and_arguments_give_tensors():
    a, b = ff.Variable(np.ones((2, 3))), ff.Variable(np.ones((2, 3)))

    @ff.function
    def step(target, source, rate):
        target[0] -= rate * source.T.sum(1)
        return source.sum()

    before = ff.stats().traces
    assert [step(a, b, rate).numpy() for rate in (1.0, 2.0)] == [6, 6]
    assert (a.numpy()[:, 0].tolist(), ff.stats().traces) == ([-5, 1], before + 1)
    assert step(b, b, 1.0).numpy() == 0
    a.assign(np.asfortranarray([[1.0, 2, 3], [4, 5, 6]]))
    ff.function(lambda x: a.assign(a + x.T))(np.zeros((3, 2)))
    assert_same(ff.function(lambda: a[1] + 0)(), np.array([4.0, 5, 6]))


def test_making_variables_in_a_function():
    model, runs = types.SimpleNamespace(count=None), []

    @ff.function
    def counted():
        runs.append(1)
        if model.count is None:
            model.count = ff.Variable(ff.zeros(()))
        return model.count.assign_add(1)

    assert (counted(), counted(), len(runs)) == (1, 2, 2)
    for strict in (False, True):
        fresh = ff.function(lambda: ff.Variable(1).assign_add(1), strict=strict)
        assert (fresh(), fresh(), fresh()) == (2, 2, 2)
    with pytest.raises(TypeError, match="cannot depend on"):
        ff.function(ff.Variable, strict=True)(np.ones(2))


@pytest.mark.parametrize("jit", [True, False])
def test_effects_happen_in_order_up_to_a_failure(jit, capsys):
    v = ff.Variable(0)

    @ff.function
    def program(n):
        v.assign_add(1)
        ff.print("n is", n)
        ff.assert_that(n < 0, "n must be negative")
        ff.print("passed")

    with ff.options(jit=jit):
        program(np.int64(-1))
        with pytest.raises(AssertionError, match=r"n must be negative\n.*test_variables"):
            program(np.int64(1))
    assert (capsys.readouterr().out, v.numpy()) == ("n is -1\npassed\nn is 1\n", 2)
    with pytest.raises(ff.errors.InvalidArgumentError, match="eagerly too"):
        ff.assert_that([True, False], "eagerly too")


@pytest.mark.parametrize("way", ["eager", "function", "session"])
def test_eight_threads_lose_no_increment(way):
    with ff.Graph().as_default() as graph:
        in_graph = ff.Variable(np.zeros(50_000))
        increment = in_graph.assign_add(1).op
    session, eager = ff.Session(graph=graph), ff.Variable(np.zeros(50_000))
    session.run(in_graph.initializer)
    step = {"eager": lambda: eager.assign_add(1), "session": lambda: session.run(increment)}
    step["function"] = ff.function(step["eager"])
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: [step[way]() is None for _ in range(200)], range(8)))
    assert set(session.run(in_graph if way == "session" else eager)) == {1600}


def test_readers_see_snapshots_and_wait_for_no_writer():
    a, b = ff.Variable(0), ff.Variable(0)
    inside, release = threading.Event(), threading.Event()

    class Gate:
        def write(self, _text):
            inside.set()
            assert release.wait(60)

    gate = Gate()
    read = ff.function(lambda: (a + 0, b + 0))
    with ThreadPoolExecutor(2) as pool:
        stalled = pool.submit(ff.function(lambda: (a.assign_add(1), ff.print(a, file=gate), b.assign_sub(1))))
        assert inside.wait(60)
        assert (read(), a.numpy()) == ((0, 0), 0)
        release.set()
        stalled.result()
        forwards = ff.function(lambda: (a.assign_add(1), b.assign_sub(1)))
        backwards = ff.function(lambda: (b.assign_sub(1), a.assign_add(1)))
        writers = [pool.submit(lambda f=f: [f() for _ in range(3000)]) for f in (forwards, backwards)]
        while not all(writer.done() for writer in writers):
            assert sum(read()) == 0
    assert read() == (6001, -6001)


def test_input_signature():
    @ff.function(input_signature=[ff.TensorSpec((None, 2), ff.float32), {"k": ff.TensorSpec((), ff.int8)}])
    def scale(x, options, shift=0):
        return x * options["k"] + shift

    assert_same(scale([[1, 2]], {"k": 3}, shift=1), np.float32([[4, 7]]))
    for args, error, message in (
        ((np.ones((1, 2)), {"k": 1}), TypeError, "'x' must be float32, not float64"),
        (([1, 2], {"k": 1}), ValueError, r"has shape \(None, 2\)"),
        (([[1, 2]], {"j": 1}), TypeError, "structure"),
    ):
        with pytest.raises(error, match=message):
            scale(*args)
    with ff.Session():
        assert scale(ff.placeholder(ff.float32, (None, None)), {"k": 1}).shape == (None, 2)


def test_a_variable_converts_to_a_copy():
    variable = ff.Variable([1.0, 2.0])
    for convert in (np.asarray, np.from_dlpack):
        convert(variable)[0] = 5
        assert convert(variable).tolist() == [1, 2]

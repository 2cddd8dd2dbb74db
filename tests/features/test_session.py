"""Running graphs: fetches, feeds, pruning, state and ordering."""

import collections
import types

import numpy as np
import pytest
from helpers import assert_same, normal

import fusedflow as ff
from fusedflow.errors import AssertionFailedError, FailedPreconditionError, InvalidArgumentError


@pytest.fixture(params=[True, False], ids=["compiled", "on NumPy"])
def sess(request):
    with ff.options(jit=request.param), ff.Session() as session:
        yield session


def initialized(*values):
    variables = [ff.Variable(value) for value in values]
    ff.variables_initializer(variables).run()
    return variables if len(values) > 1 else variables[0]


@ff.function
def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def test_a_function_in_a_graph_with_a_counter(sess):
    x, calls = ff.placeholder(ff.float32, (None, 3), name="x"), initialized(0)
    with ff.control_dependencies([calls.assign_add(1)]):
        ff.identity(softmax(x), name="y")
    for rows in (2, 500, 0, 2):
        batch = normal(rows, 3)
        assert_same(sess.run("y:0", {"x:0": batch}), softmax.__wrapped__(batch.astype("f4")), rtol=1e-6)
    assert calls.eval() == 4


def test_fetches_come_back_in_their_structure(sess):
    pair = collections.namedtuple("Pair", "a b")
    y = ff.constant(2.0, name="y")
    result = sess.run({"b": [y, "y:0", "y", y.op], "a": pair((), collections.OrderedDict(z=y)), "c": {}})
    assert result == {"b": [2, 2, None, None], "a": pair((), {"z": 2}), "c": {}}
    assert (list(result), type(result["a"].b), type(result["b"][0])) == (
        ["b", "a", "c"],
        collections.OrderedDict,
        np.float64,
    )
    for fetch, error in (
        (None, TypeError),
        ([None], TypeError),
        (3, TypeError),
        ("z:0", ValueError),
        ("z", ValueError),
    ):
        with pytest.raises(error):
            sess.run(fetch)


def test_eager_tensors_can_be_fetched_and_used():
    t, v = ff.constant([1.0]), ff.Variable(5)
    with ff.Session() as session:
        assert (session.run(t), t.eval(), session.run(v)) == ([1], [1], 5)
        total, step = t + 1, v.assign_add(1)
        assert session.run([total, step]) == [[2], 6]
    t += 1
    assert (v.numpy(), ff.Session(graph=session.graph).run(total)) == (6, [2])


def test_feeds(sess):
    n, x = ff.placeholder(ff.int8, (2,), name="n"), ff.placeholder(ff.float32, name="x")
    assert_same(sess.run(n + 1, {n: [1.0, True], x: 0}), np.int8([2, 2]))
    assert_same(
        sess.run(x * 2, {"x:0": np.arange(6.0).astype(">f4").reshape(2, 3).T}), np.float32([[0, 6], [2, 8], [4, 10]])
    )
    assert_same(sess.run(x, {x: 0.1}), np.float32(0.1))
    for feed, error, message in (
        ({n: [1.5, 1]}, ValueError, "cannot take 1.5"),
        ({n: [300, 1]}, ValueError, "cannot take 300"),
        ({n: [np.nan, 1]}, ValueError, "cannot take nan"),
        ({x: 1e300}, ValueError, "cannot take 1e"),
        ({x: 1j}, ValueError, "cannot take 1j"),
        ({x: "1"}, ValueError, "cannot take values of dtype"),
        ({n: [1]}, ValueError, r"has shape \(2,\), and cannot take shape \(1,\)"),
        ({n: [1, 2], "n:0": [1, 2]}, ValueError, "two values"),
        ({"n": [1, 2]}, TypeError, "Feed its result"),
        ({"other:0": 1}, TypeError, "no op named"),
        ({x: n}, TypeError, "belongs to a graph"),
        ({}, InvalidArgumentError, "needs the placeholder 'n:0'"),
    ):
        with pytest.raises(error, match=message):
            sess.run(n, feed)


def test_feeding_an_intermediate_prunes_its_ancestors(sess):
    calls, unfed = initialized(0), ff.placeholder(ff.int64, ())
    step = calls.assign_add(1)
    with ff.control_dependencies([step]):
        middle = unfed * 2
    constant = ff.constant(1)
    assert sess.run(middle + constant, {middle: 10, constant: 5}) == 15
    assert sess.run([step, calls], {step: 7}) == [7, 0]
    assert sess.run([step.op, step + 0], {step: 7}) == [None, 7]
    assert sess.run([calls, calls + 0], {calls: 9}) == [9, 9]
    assert calls.eval() == 1


def test_sizes_are_known_in_a_run(sess):
    x = ff.placeholder(ff.float32, (None, None))
    rows, columns = ff.shape(x)
    fetches = [x.sum() / rows, x.reshape(columns, rows), x[:, :rows], ff.zeros((rows, 1)), rows * 2, rows]
    data = np.ones((2, 3), "f4")
    expected = [np.float32(3), data.reshape(3, 2), data[:, :2], np.zeros((2, 1)), np.int64(4), np.int64(2)]
    assert_same(sess.run(fetches, {x: data}), expected)
    with pytest.raises(ValueError, match=r"(?s)do not broadcast.*test_session.*in the op 'add"):
        sess.run(x + np.ones(5), {x: data})


def test_only_ancestors_run_and_each_once(sess):
    v = initialized(0)
    step, _unfetched = v.assign_add(1), v.assign(100)
    assert sess.run([step, step, ff.group(step)]) == [1, 1, None]
    assert sess.run([v, step, v + 0]) == [1, 2, 1]


def test_identity_snapshots_a_variable(sess):
    v = initialized(10)
    before = ff.identity(v)
    with ff.control_dependencies([before]):
        after = v.assign(v + 5)
    assert sess.run((before, after)) == (10, 15)
    with ff.control_dependencies([v.assign_add(1)]):
        read, unrelated, same = ff.identity(v), ff.identity(ff.constant(0)), before
    assert [sess.run(read), sess.run(read), sess.run(unrelated), sess.run(same), sess.run(v)] == [16, 17, 0, 18, 18]


def test_unordered_assigns_apply_in_order_of_creation(sess):
    v = initialized(1)
    doubled, incremented, tripled = v.assign(v * 2), v.assign_add(1), ff.function(lambda: v.assign(v * 3))()
    assert sess.run([tripled, incremented, doubled, v]) == [9, 3, 2, 1]
    alias = v
    alias += 1
    assert (sess.run(alias), v.eval()) == (10, 10)


def test_state_belongs_to_a_session(sess):
    v, local = ff.Variable([1.0]), ff.Variable(0, collections=[ff.GraphKeys.LOCAL_VARIABLES])
    derived = ff.Variable(ff.Variable(v * 2) + 1)
    for fetch in (v, v + 1, v.assign_add(1)):
        with pytest.raises(FailedPreconditionError, match="'Variable' has no value"):
            sess.run(fetch)
    other = ff.Session()
    other.run(v.assign([5.0]))
    ff.global_variables_initializer().run()
    assert (v.eval(), derived.eval(), v.eval(session=other)) == ([1], [3], [5])
    with pytest.raises(FailedPreconditionError):
        local.eval()
    ff.local_variables_initializer().run()
    assert local.eval() == 0


def test_fetched_and_fed_arrays_are_not_the_stored_ones(sess):
    source = np.ones(3)
    v, constant, x = initialized(source), ff.constant(source), ff.placeholder(ff.float64, 3)
    source += 1
    for array in sess.run([v, constant, v.assign(x), v.assign_add(0), x], {x: source}):
        array[...] += 10
    source += 1
    assert_same(sess.run([v, constant]), [np.full(3, 2.0), np.ones(3)])


def test_a_run_that_raises_changes_no_variable(sess):
    a, b = initialized(0, 0)
    limit = ff.placeholder(ff.int64, ())
    with ff.control_dependencies([a.assign_add(1)]):
        check = ff.assert_that(a <= limit, "a is too large")
    with ff.control_dependencies([check]):
        step = b.assign_add(1)
    assert sess.run(step, {limit: 1}) == 1
    with pytest.raises(AssertionFailedError, match=r"a is too large\n.*\n.*assert_that"):
        sess.run(step, {limit: 1})
    with pytest.raises(ValueError, match="negative integer powers"):
        sess.run([a.assign_add(1), b.assign(b**limit)], {limit: -1})
    assert sess.run([a, b]) == [1, 1]


def test_print_runs_when_needed_and_in_order(sess, capsys):
    v = initialized([1, 2])
    first, _unfetched = ff.print("before", {"v": v}), ff.print("never")
    with ff.control_dependencies([first]), ff.control_dependencies([v.assign_add(1)]):
        second = ff.print("after", v, v.sum(), sep="|", end="!\n")
    assert sess.run([second, second]) == [None, None]
    assert capsys.readouterr().out == "before {'v': [1 2]}\nafter|[2 3]|5!\n"


def test_a_function_may_close_over_tensors_and_make_variables_once(sess):
    x, model = ff.placeholder(ff.float64, (None, 2)), types.SimpleNamespace(total=None)

    @ff.function
    def accumulate(scale):
        if model.total is None:
            model.total = ff.Variable(np.zeros(2), name="total")
        model.total.assign_add(scale * x.sum(0))

    step = accumulate(2.0)
    assert [variable.name for variable in ff.global_variables()] == ["total:0"]
    ff.global_variables_initializer().run()
    for rows in (1, 3):
        step.run({x: np.ones((rows, 2))})
    assert model.total.eval().tolist() == [8, 8]
    with pytest.raises(ValueError, match="new Variable each time"):
        ff.function(lambda: ff.Variable(1) + 1)()


def test_a_function_keeps_what_it_closed_over_when_it_was_called(sess):
    y = x = ff.placeholder(ff.int64, (None,))
    for factor in (2, 3, 5):
        y = ff.function(lambda t: t * factor)(y)  # noqa: B023
    assert sess.run(y, {x: [1]}) == [30]
    settings = types.SimpleNamespace(factor=2)
    z = ff.function(lambda t: t * settings.factor)(x)
    settings.factor = 3
    assert sess.run(z, {x: [1]}) == [2]


def test_a_function_keeps_arrays_and_layers_that_it_closed_over(sess):
    y = x = ff.placeholder(ff.float64, (None,))
    shift, config = np.zeros(()), {"scale": 1.0}
    for layer in range(3):
        shift[...], config["scale"], weight = layer, 10.0**layer, ff.Variable(layer + 1.0)
        y = ff.vmap(lambda row: row * weight + shift * config["scale"])(y)  # noqa: B023
    ff.global_variables_initializer().run()
    assert sess.run(y, {x: [1]}) == [236]
    model = types.SimpleNamespace(bias=np.zeros(1))
    z = ff.function(lambda t: t + model.bias)(x)
    model.bias += 1
    assert sess.run(z, {x: [1]}) == [1]


@pytest.mark.parametrize("part", [np.s_[1000:], np.s_[::1000], np.s_[:-1000], np.s_[1000:2000], np.s_[:1]])
def test_a_slice_of_an_unknown_size_has_an_unknown_size(sess, part):
    x = ff.placeholder(ff.float64, (None,))
    for kept in (x[part], ff.function(lambda x: x[part])(x)):
        assert kept.shape == (None,)
        assert sess.run([ff.shape(kept)[0], kept.max()], {x: np.ones(5000)}) == [len(np.ones(5000)[part]), 1]


def test_arithmetic_on_sizes(sess):
    x = ff.placeholder(ff.float64, (None, 2))
    rows, fed = ff.shape(x)[0], np.arange(6000.0).reshape(-1, 2)
    found = sess.run([x.reshape(rows * 2), x[: rows // 1000], x[rows - 1], rows / 2], {x: fed})
    assert_same(found, [fed.ravel(), fed[:3], fed[-1], 1500.0])
    with pytest.raises(TypeError, match=r"use ff\.shape"):
        x.sum() / x.shape[0]
    with pytest.raises(ValueError, match="by the shape inferred when it was made"):
        sess.run(ff.function(lambda x: x[: len(x) // 1000])(x), {x: fed})


def test_sessions_and_graphs_must_match():
    with ff.Graph().as_default() as graph:
        x = ff.constant(1)
    with pytest.raises(ValueError, match="no default session"):
        x.eval()
    with pytest.raises(RuntimeError, match="empty"):
        ff.Session().run("x:0")
    with pytest.raises(TypeError, match=r"Session\(graph=graph\)"):
        ff.Session(graph)
    with ff.Session(graph=graph).as_default(), ff.Session() as inner:
        y = ff.constant(2)
        with pytest.raises(ValueError, match="another graph"):
            x.eval()
        with pytest.raises(TypeError, match="another graph"):
            inner.run(y, {x: 1})


def test_identities_and_groups_cost_nothing_and_updates_fuse():
    with ff.Session() as session:
        y = x = ff.placeholder(ff.float64, (None,))
        for _ in range(1000):
            y = ff.identity(y)
        updates = ff.group([v.assign(v * 0.9 + 1) for v in initialized(*[np.ones(100)] * 4, np.ones((10, 10)), 1.0)])
        assert session.run(["Identity_500:0", ff.group(y)], {x: [1]}) == [[1], None]
        report = session.explain(y * 2, {x: np.ones(100)})
        assert [step.ops for step in report.steps] == [("multiply",)]
        assert report.removed["identity"] == 1000
        assert len(session.explain(updates).steps) == 1
        updates.run()
        assert all(np.all(value == 1.9) for value in session.run(ff.global_variables()))


def test_a_warm_run_traces_nothing():
    with ff.Session() as session:
        x = ff.placeholder(ff.float64, (None,))
        y = x + 1
        session.run({"y": y}, {x: np.ones(4)})
        before = ff.stats()
        assert session.run({"y": y}, {x: [1, 2, 3, 4]})["y"].sum() == 14
        assert ff.stats() == before

"""Building graphs: names, shapes, control edges, collections and defaults."""

import contextvars
import threading

import numpy as np
import pytest

import fusedflow as ff
from fusedflow.errors import FailedPreconditionError, TraceError


@pytest.fixture
def graph():
    with ff.Graph().as_default() as graph:
        yield graph


def names(*wanted):
    return [ff.no_op(name).name for name in wanted]


def test_default_names(graph):
    x, v = ff.constant([[1.0]]), ff.Variable(1.0)
    made = [
        x, ff.identity(x), ff.stop_gradient(x), ff.placeholder(ff.float32), v, ff.matmul(x, x), ff.reduce_sum(x),
        x + x, x - x, x * x, x**x,
    ]  # fmt: skip
    expected = "Const Identity StopGradient Placeholder Variable MatMul Sum add sub mul pow".split()
    assert [tensor.name for tensor in made] == [f"{name}:0" for name in expected]
    assert [op.name for op in (ff.no_op(), ff.group(x), ff.global_variables_initializer())] == [
        "NoOp",
        "group_deps",
        "init",
    ]
    with ff.Graph().as_default():
        assert [ff.add(1, 2).name, ff.multiply(1, 2).name, ff.function(lambda: ff.ones(1))().name] == [
            "Add:0",
            "Mul:0",
            "lambda:0",
        ]


def test_clashing_and_invalid_names(graph):
    assert names("a", "a", "a_1", "A", "b_1", "b", "b", "p/q") == ["a", "a_1", "a_1_1", "A_2", "b_1", "b", "b_2", "p/q"]
    for name in ("a b", "_a", "a:0", "", "<b>", "a\n"):
        with pytest.raises(ValueError, match="not a valid name"):
            ff.constant(1, name=name)


def test_name_scopes(graph):
    with ff.name_scope("o"), ff.name_scope("i") as scope:
        assert (scope, names("x")) == ("o/i/", ["o/i/x"])
        for root in (ff.name_scope(""), graph.name_scope(None)):
            with root:
                assert "/" not in ff.no_op().name
    for name, expected in (("s", "s/x"), ("s", "s_1/x"), ("s/", "s/x_1")):
        with ff.name_scope(name):
            assert names("x") == [expected]
    assert names("s") == ["s_2"]
    with ff.name_scope("layer") as scope:
        assert (ff.Variable(1, name="w").initializer.name, ff.identity(1, name=scope).name) == (
            "layer/w/Assign",
            "layer:0",
        )
    with pytest.raises(ValueError, match="takes a string"):
        ff.name_scope(None)


def test_looking_up_by_name(graph):
    a, v = ff.constant(1, name="a"), ff.Variable(1, name="v")
    assert graph.get_tensor_by_name("a:0") is a
    assert graph.get_tensor_by_name("v:0") is v
    assert graph.get_operation_by_name("a") is a.op is graph.get_operations()[0]
    for name, error in (("a", ValueError), ("b:0", KeyError), ("a:1", KeyError), ("a:x", ValueError), (3, TypeError)):
        with pytest.raises(error):
            graph.get_tensor_by_name(name)
    for name, error in (("a:0", ValueError), ("b", KeyError)):
        with pytest.raises(error):
            graph.get_operation_by_name(name)


def test_eager_tensors_take_names_but_have_none():
    with ff.name_scope("ignored") as scope:
        assert not hasattr(ff.identity([1.0], name="a"), "name")
    assert scope == "ignored/"


@pytest.mark.parametrize(
    ("shape", "function", "expected"),
    [
        ((None, 3), lambda x: x @ np.ones((3, 5)), (None, 5)),
        ((None, 3), lambda x: x.sum(axis=0), (3,)),
        ((None, 3), lambda x: x[:100], (None, 3)),
        ((None, 3), lambda x: x[1000], (3,)),
        ((None, 3), lambda x: x.reshape(-1, 7), (None, 7)),
        ((None, 3), lambda x: np.concatenate([x, x], axis=1), (None, 6)),
        ((None, 3), lambda x: x.reshape(ff.shape(x)[0], 1, 3), (None, 1, 3)),
        ((None, 3), ff.function(lambda x: x.T / x.shape[0]), (3, None)),
        ((None,), lambda x: x + np.ones(5), (5,)),
        ((None,), lambda x: x.reshape(2, 11), (2, 11)),
        ((None, None), lambda x: x + np.ones(5), (None, 5)),
        ((None, None), lambda x: x @ np.ones((5, 2)), (None, 2)),
        (None, lambda x: x + 1, None),
        (None, lambda x: x.sum(), ()),
        (None, lambda x: x @ np.ones((5, 2)), None),
    ],
)
def test_static_shapes(graph, shape, function, expected):
    assert function(ff.placeholder(ff.float64, shape)).shape == expected


def test_mistakes_are_found_while_building(graph):
    x, v = ff.placeholder(ff.float32, (None, 3)), ff.Variable([1.0, 2.0])
    before = graph.get_operations()
    for function, error, message in (
        (lambda: x + np.ones(4), ValueError, "do not broadcast"),
        (lambda: v.assign([1.0]), ValueError, r"has shape \(2,\), not \(1,\)"),
        (lambda: ff.Variable(x), ValueError, "needs a known shape"),
        (lambda: bool(x), TraceError, "only in a run"),
        (lambda: v.numpy(), TraceError, "in a Session"),
        (lambda: len(x), TypeError, "unknown until it runs"),
        (lambda: x.__setitem__(0, 1), TraceError, "cannot be written to"),
        (lambda: np.add(x, 1, out=x), TraceError, "cannot be written to"),
        (lambda: ff.function(lambda: x.__setitem__(0, 1))(), TraceError, "cannot be written to"),
        (lambda: v.__setitem__(0, 1), TraceError, "assign"),
        (lambda: np.linalg.cond(x), TraceError, "not supported"),
        (lambda: ff.placeholder(ff.int8, (-1,)), ValueError, "Use None"),
    ):
        with pytest.raises(error, match=f"(?s){message}.*test_building"):
            function()
    assert graph.get_operations() == before


def test_control_dependencies(graph):
    a, b = ff.no_op("a"), ff.constant(1, name="b")
    with ff.control_dependencies([a, "a"]), ff.control_dependencies(iter([b])), ff.control_dependencies([]):
        c, v = ff.constant(2), ff.Variable(0)
        assert c.op.control_inputs == [a, b.op]
        assert (c + 1).op.control_inputs == v.initializer.control_inputs == b.op.control_inputs == []
        with ff.control_dependencies(None), ff.control_dependencies([a]):
            assert ff.no_op().control_inputs == [a]
    for bad in ([None], [3], [[a]], a, b, [ff.Variable]):
        with pytest.raises(TypeError):
            ff.control_dependencies(bad)
    with ff.Graph().as_default() as other, pytest.raises(ValueError, match="another graph"):
        other.control_dependencies([a])


def test_groups(graph):
    a, b = ff.no_op(), ff.constant(1)
    group = ff.group([a, {"b": b}], a)
    assert (group.type, group.outputs, group.control_inputs) == ("NoOp", [], [a, b.op])
    assert len({ff.group(), ff.group(), ff.group(a), a}) == 4
    for bad in (None, 3):
        with pytest.raises(TypeError):
            ff.group(bad)


def test_eager_groups_and_control_dependencies():
    calls = []
    with ff.control_dependencies([lambda: calls.append(1), None, ff.constant(1)]):
        assert ff.group(3, None) is ff.no_op() is ff.global_variables_initializer() is None
    assert calls == [1]


def test_collections(graph):
    assert ff.get_collection("things") == []
    weights = [ff.Variable(0, name=name) for name in ("l1/w", "l10/w")]
    for item in (*weights, 3, 3):
        ff.add_to_collections(["things", "things"], item)
    ff.get_collection("things").clear()
    assert ff.get_collection("things") == [*weights, 3, 3]
    assert [len(ff.get_collection("things", scope)) for scope in ("l1", "l1/", "w", "")] == [2, 1, 0, 2]
    ff.get_collection_ref("things").remove(weights[1])
    ff.get_collection_ref("new").append(1)
    assert (graph.get_collection("things"), graph.get_collection("new")) == ([weights[0], 3, 3], [1])


def test_variables_join_collections(graph):
    usual, frozen = ff.Variable(0), ff.Variable(0.0, trainable=False)
    local = ff.Variable(0, collections=[ff.GraphKeys.LOCAL_VARIABLES])
    assert (ff.global_variables(), ff.trainable_variables(), ff.local_variables()) == (
        [usual, frozen],
        [usual, local],
        [local],
    )
    assert frozen not in ff.trainable_variables()
    keys = {name: key for name, key in vars(ff.GraphKeys).items() if name.isupper()}
    assert {name for name, key in keys.items() if key != name.lower()} == {"GLOBAL_VARIABLES"}
    assert ff.get_collection("variables") == [usual, frozen]


def test_eager_variables_join_none():
    ff.Variable(1)
    assert ff.global_variables() == []


def test_an_op_joins_its_inputs_graph():
    with ff.Graph().as_default() as first:
        x = ff.constant(1)
    with ff.Graph().as_default():
        y = ff.constant(1)
        assert (x + 1).graph is first
    assert np.sin(x).graph is ff.function(np.sin)(x).graph is ff.group(x).graph is first
    with pytest.raises(ValueError, match="different graphs"):
        x + y
    with pytest.raises(FailedPreconditionError, match="needs a graph"):
        ff.placeholder(ff.float32)


def test_finalize(graph):
    x = ff.constant(1)
    graph.finalize()
    for change in (lambda: x + 1, ff.no_op, lambda: ff.Variable(1), lambda: ff.add_to_collection("a", 1)):
        with pytest.raises(RuntimeError, match="finalized"):
            change()
    assert (graph.finalized, ff.Session().run(x), ff.get_collection("a")) == (True, 1, [])


def test_each_block_sets_its_own_defaults():
    def defaults():
        return ff.get_default_session(), ff.get_default_graph(), hasattr(ff.constant(1), "op")

    session = ff.Session()
    with session.as_default():
        assert defaults() == (session, None, False)
    with session.graph.as_default():
        assert defaults() == (None, session.graph, True)
        assert ff.Session().graph is session.graph
    with session:
        assert defaults() == (session, session.graph, True)
        seen, x = [], ff.constant(5)
        thread = threading.Thread(
            target=contextvars.Context().run, args=[lambda: seen.extend([defaults(), session.run(x)])]
        )
        thread.start()
        thread.join()
        assert seen == [(None, None, False), 5]
    assert defaults() == (None, None, False)
    session.close()
    with pytest.raises(RuntimeError, match="closed"):
        session.run(x)

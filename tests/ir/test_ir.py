"""The IR, the registry and the passes, on graphs that are built by hand."""

import pickle
import threading

import numpy as np
import pytest
from helpers import assert_same

from fusedflow._base.locations import user_location
from fusedflow._base.walks import postorder
from fusedflow._compiler.pipeline import compile_graph, optimize
from fusedflow._frontend import registry
from fusedflow._ir.graph import DataflowGraph, Node, Value, make_node
from fusedflow._ir.interpreter import interpret
from fusedflow._ir.op import Op
from fusedflow._ir.spec import Spec

X = np.arange(20.0)


def node(op, *inputs, control=(), device="", **attrs):
    op = registry.get_op(op) if isinstance(op, str) else op
    return make_node(op, [Value(source) for source in inputs], attrs, user_location(), control, device)


def graph_of(x, *outputs):
    return DataflowGraph(tuple(postorder([x, *outputs], Node.dependencies)), (x,), tuple(map(Value, outputs)))


@pytest.fixture
def x():
    return node("parameter", spec=Spec(X.shape, X.dtype))


def test_control_inputs_outlive_identities_and_order_effects(x):
    log = []
    note = Op("note", lambda *_, text: log.append(text) or (), lambda *_, text: (), effectful=True)
    first = node(note, node("exp", x), text="first")
    gate = node("identity", node("identity", x, control=(first,)))
    second = node(note, text="second", control=(node("sin", gate),))
    twin = node(note, text="second", control=second.control)
    graph = graph_of(x, node("identity", node("negative", x), control=(second, twin)))
    assert "identity" not in [member.op.name for member in optimize(graph)[0].nodes]
    for run in (lambda: interpret(graph, [X]), lambda: compile_graph(graph, [(1,)])(1, X)):
        log.clear()
        assert_same(run(), [-X])
        assert log == ["first", "second", "second"]


def test_devices_keep_nodes_apart(x):
    there = node("exp", node("identity", x, device="/GPU:0"), device="/GPU:0")
    optimized, _ = optimize(graph_of(x, there, node("exp", x), node("exp", x, device="/GPU:0")))
    assert sorted(member.op.name for member in optimized.nodes) == ["exp", "exp", "parameter"]


def test_an_opaque_op_may_have_several_results(x):
    both = node(Op("both", lambda x: (x, x[::-1]), lambda x: (x, x)), x)
    difference = make_node(registry.get_op("subtract"), both.results, {}, both.location)
    result, same = compile_graph(graph_of(x, difference, both), [(1,)])(1, X)
    assert_same([result, same], [X - X[::-1], X])
    assert not np.shares_memory(same, X)


def test_deep_graphs_pickle_and_compile_without_recursion(x):
    last = x
    for _ in range(5001):
        last = node("negative", last)
    graph = pickle.loads(pickle.dumps(graph_of(x, last)))
    assert graph.nodes[-1].op is registry.get_op("negative")
    assert_same(compile_graph(graph, [(1,)])(1, X), [-X])


def costly_branches(x, evaluate):
    """Two NumPy steps on large operands, neither of which needs the other, and their sum."""
    large = node("broadcast", x, shape=(100_000, 20))
    branch = Op("branch", evaluate, lambda large, *, side: Spec(X.shape, X.dtype))
    return compile_graph(graph_of(x, node("add", node(branch, large, side=1), node(branch, large, side=2))), [(1,)])


def test_independent_costly_steps_run_side_by_side(x):
    meeting, threads = threading.Barrier(2), set()

    def evaluate(large, *, side):
        threads.add(threading.get_ident())
        meeting.wait(60)
        return large[0] * side

    plan = costly_branches(x, evaluate)
    assert_same(plan(2, X), [3 * X])
    assert len(threads) == 2
    meeting, threads = threading.Barrier(1), set()
    assert_same(plan(1, X), [3 * X])
    assert threads == {threading.get_ident()}


@pytest.mark.parametrize("failing", [1, 2])
def test_a_failing_branch_ends_the_run_and_the_next_one_works(x, failing):
    def evaluate(large, *, side):
        if side == failing and not large.any():
            raise ZeroDivisionError
        return large[0]

    plan = costly_branches(x, evaluate)
    with pytest.raises(ZeroDivisionError):
        plan(2, 0 * X)
    assert_same(plan(2, X), [2 * X])

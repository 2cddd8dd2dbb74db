"""The graph verifier and printer, on graphs with one planted fault each."""

import re
from dataclasses import replace

import numpy as np
import pytest

from fusedflow._base.locations import user_location
from fusedflow._base.walks import postorder
from fusedflow._frontend import registry
from fusedflow._frontend.control.loop_ops import WHILE
from fusedflow._ir import debug
from fusedflow._ir.graph import DataflowGraph, Node, Value, make_node
from fusedflow._ir.op import Gather, Op, Overwrite, Reduction, View
from fusedflow._ir.printing import format_graph
from fusedflow._ir.spec import Spec


def node(op, *inputs, control=(), device="", **attrs):
    op = registry.get_op(op) if isinstance(op, str) else op
    return make_node(op, [Value(source) for source in inputs], attrs, user_location(), control, device)


def parameter(*shape, dtype="f8"):
    return node("parameter", spec=Spec(shape, np.dtype(dtype)))


def graph_of(inputs, *outputs):
    nodes = tuple(postorder([*inputs, *outputs], Node.dependencies))
    return DataflowGraph(nodes, tuple(inputs), tuple(map(Value, outputs)))


X, SHORTER, SINGLE, FLAG = parameter(4), parameter(3), parameter(4, dtype="f4"), parameter(dtype="?")
INPUTS = X, SHORTER, SINGLE, FLAG
EXP = node("exp", X)
SIN = node("sin", EXP)
VALID = graph_of([X], SIN)


def computing(result):
    return graph_of(INPUTS, result)


def of_kind(kind, *operands, result=X.specs[0], **attrs):
    """A graph with an op whose result rule checks nothing."""
    return computing(node(Op("custom", None, lambda *_, **__: result, kind), *operands, **attrs))


def looping(body, *operands):
    return computing(node(WHILE, *operands, body=body, repeats=True, steps=None))


FAULTS = {
    "operand 0 is defined after its use": replace(VALID, nodes=(X, SIN, EXP)),
    "operand 0 is not in the graph": replace(VALID, nodes=(X, SIN)),
    "it is listed twice": replace(VALID, nodes=(X, EXP, EXP, SIN)),
    "control input 0 is not in the graph": replace(
        VALID, nodes=(*VALID.nodes, node("cos", X, control=(node("tan", X),)))
    ),
    "control input 0 is defined after its use": replace(VALID, nodes=(X, node("cos", X, control=(EXP,)), EXP, SIN)),
    "a parameter, but not an input": replace(VALID, inputs=()),
    "input 1 is exp, not a parameter": replace(VALID, inputs=(X, EXP)),
    "listed twice as an input": replace(VALID, inputs=(X, X)),
    "input 1 is not in the graph": replace(VALID, inputs=(X, FLAG)),
    "output 0 is not in the graph": replace(VALID, nodes=(X, EXP)),
    "effect 0 is not in the graph": replace(VALID, effects=(node("cos", X),)),
    "output 0 is a result that its node does not have": replace(VALID, outputs=(Value(SIN, 1),)),
    "an operand is a result that its node does not have": computing(replace(EXP, inputs=(Value(X, 1),))),
    "its specs are (float32[4]), but its op gives (float64[4])": computing(replace(EXP, specs=SINGLE.specs)),
    "its op rejects the operands": computing(replace(node("broadcast", X, shape=(2, 4)), attrs={})),
    "do not all have the shape of its result": of_kind(EXP.op.kind, X, SHORTER),
    "do not all have the dtype of its result": of_kind(View(None), SINGLE),
    "over the axes (0,) does not give float64[4]": of_kind(Reduction(None, None), X, axes=(0,)),
    "are not int64 arrays of one shape": of_kind(Gather(), X, X),
    "it writes float32 into an array of float64": of_kind(Overwrite(None), X, SINGLE),
    "its body takes (bool[], float64[4])": looping(graph_of([FLAG, X], FLAG), FLAG, SHORTER),
    "its body returns (bool[], float64[3])": looping(graph_of([FLAG, X, SHORTER], FLAG, SHORTER), FLAG, X, SHORTER),
    "the condition, is not a bool scalar": looping(graph_of([X], EXP), X),
    "in its body, %1 (parameter": looping(graph_of([FLAG], FLAG, EXP), FLAG, X),
}


@pytest.fixture(autouse=True)
def verifying(monkeypatch):
    monkeypatch.setattr(debug, "VERIFY", True)


def test_valid_graphs_pass():
    for graph in (VALID, looping(graph_of([FLAG, X], FLAG, SIN), FLAG, X)):
        assert debug.check_graph("my_pass", graph) is graph


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_reported_with_its_stage_and_can_be_printed(message):
    with pytest.raises(debug.VerificationError, match=rf"^invalid graph after my_pass:\n.*{re.escape(message)}"):
        debug.check_graph("my_pass", FAULTS[message])
    assert format_graph(FAULTS[message]).startswith("graph(")


def test_the_printer_shows_bodies_constants_control_inputs_devices_and_effects():
    loop = node(WHILE, FLAG, X, body=graph_of([FLAG, X], FLAG, EXP), repeats=True)
    small, large = node("constant", value=np.ones(2)), node("constant", value=np.ones((3, 3)))
    last = node("sin", small, control=(loop, large), device="/GPU:0")
    graph = replace(graph_of([FLAG, X], last), outputs=(Value(loop, 1),), effects=(last,))
    assert format_graph(graph).splitlines() == [
        "graph(%0, %1):",
        "  %0: bool[] = parameter()",
        "  %1: float64[4] = parameter()",
        "  %2: float64[2] = constant(value=[1.0, 1.0])",
        "  %3: bool[], float64[4] = while_loop(%0, %1, repeats=True)",
        "    body(%0, %1):",
        "      %0: bool[] = parameter()",
        "      %1: float64[4] = parameter()",
        "      %2: float64[4] = exp(%1)",
        "      return %0, %2",
        "  %4: float64[3, 3] = constant(value=float64[3, 3])",
        "  %5: float64[2] = sin(%2) after %3, %4 on /GPU:0",
        "  effects %5",
        "  return %3.1",
    ]

import html
import sys

import numpy as np
import pytest
from helpers import normal
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fusedflow as ff

partition = ff.array_op(lambda x: np.partition(x, 9), result=lambda x: x, name="partition")


def network(x, w):
    hidden = np.tanh(partition(x @ w))
    return hidden / hidden.sum()


def test_the_text_says_what_runs_and_why_it_ends():
    before = ff.stats().kernels_compiled
    report = ff.function(network).explain(normal(100, 20), normal(20, 50))
    assert str(report).splitlines() == [
        "network: 3 kernels, 1 NumPy step, 304 kB moved; nodes removed: 3 identity",
        "kernel 1",
        "  ops     product, sum",
        "  reads   float64[100, 20], float64[20, 50] (24 kB)",
        "  writes  float64[100, 50] (40 kB)",
        "  ends    partition runs next, in NumPy",
        "NumPy step",
        "  ops     partition",
        "  reads   float64[100, 50] (40 kB)",
        "  writes  float64[100, 50] (40 kB)",
        "  ends    partition cannot be fused",
        "kernel 2",
        "  ops     tanh, sum",
        "  reads   float64[100, 50] (40 kB)",
        "  writes  float64[100, 50], float64[] (40 kB)",
        "  ends    the next step needs a reduction that is complete only after the last row",
        "kernel 3",
        "  ops     divide",
        "  reads   float64[100, 50], float64[] (40 kB)",
        "  writes  float64[100, 50] (40 kB)",
        "  ends    no later step uses its results",
        "   14          | def network(x, w):",
        "   15 compiled |     hidden = np.tanh(partition(x @ w))",
        "   16 compiled |     return hidden / hidden.sum()",
    ]
    assert "tanh(" in report.kernels[1].source
    assert ff.stats().kernels_compiled == before


def test_names_stay_text_in_dot_and_html():
    name = '<b>"} &lt; \\'
    weights = ff.Variable(normal(20, 50), name=name)

    def program(x):
        return network(x, weights)

    program.__name__ = name
    report = ff.function(program).explain(normal(100, 20))
    dot = report.to_dot()
    assert dot.count('label="<b>\\"} &amp;lt; \\\\') == 2
    assert (dot.count("subgraph cluster"), dot.count("->")) == (3, 9)
    assert report._repr_html_().count(html.escape(name)) == 2
    assert "<b>" not in report._repr_html_()


def read_back(logdir):
    accumulator = EventAccumulator(str(logdir))
    accumulator.Reload()
    return {node.name: node for node in accumulator.Graph().node}


def test_tensorboard_reads_a_graph_and_its_plan(tmp_path):
    with ff.Session() as session:
        x, calls = ff.placeholder(ff.float32, (None, 3), name="x"), ff.Variable(0, name="calls")
        with ff.name_scope("layer"), ff.device("/cpu:0"), ff.control_dependencies([calls.assign_add(1, name="count")]):
            y = np.modf(x)[1] * 2
        ff.write_graph(session.graph, tmp_path / "graph")
        ff.write_graph(session.explain(y, {x: np.ones((50, 3))}), tmp_path / "plan")
    nodes = read_back(tmp_path / "graph")
    assert {name: list(node.input) for name, node in nodes.items()} == {
        "x": [],
        "calls": [],
        "calls/Assign": ["calls"],
        "layer/count": ["calls"],
        "layer/Modf": ["x", "^layer/count"],
        "layer/mul": ["layer/Modf:1"],
    }
    assert (nodes["layer/mul"].op, nodes["layer/mul"].device) == ("Mul", "/device:CPU:0")
    assert [size.size for size in nodes["x"].attr["_output_shapes"].list.shape[0].dim] == [-1, 3]
    nodes = read_back(tmp_path / "plan")
    assert all(source in nodes for node in nodes.values() for source in node.input)
    assert [node.op for name, node in nodes.items() if name.startswith("kernel_")] == ["add", "trunc", "multiply"]


def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.graph_pb2", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[viz\]"'):
        ff.write_graph(ff.Graph(), tmp_path)

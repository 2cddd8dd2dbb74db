import html

import numpy as np
from helpers import normal

import fusedflow as ff


def network(x, w):
    hidden = np.tanh(x @ w)
    return hidden / hidden.sum()


def test_the_text_says_what_runs_and_why_it_ends():
    before = ff.stats().kernels_compiled
    report = ff.function(network).explain(normal(100, 20), normal(20, 50))
    assert str(report).splitlines() == [
        "network: 2 kernels, 1 NumPy step, 224 kB moved; nodes removed: 3 identity",
        "NumPy step",
        "  ops     matmul",
        "  reads   float64[100, 20], float64[20, 50] (24 kB)",
        "  writes  float64[100, 50] (40 kB)",
        "  ends    matmul has no fused form",
        "kernel 1",
        "  ops     tanh, sum",
        "  reads   float64[100, 50] (40 kB)",
        "  writes  float64[100, 50], float64[] (40 kB)",
        "  ends    the next step needs a reduction that is complete only after the last row",
        "kernel 2",
        "  ops     divide",
        "  reads   float64[100, 50], float64[] (40 kB)",
        "  writes  float64[100, 50] (40 kB)",
        "  ends    its results are the function's",
    ]
    assert "tanh(" in report.kernels[0].source
    assert ff.stats().kernels_compiled == before


def test_names_stay_text_in_dot_and_html():
    def program(x, w):
        return network(x, w)

    program.__name__ = name = '<b>"} \\'
    report = ff.function(program).explain(normal(100, 20), normal(20, 50))
    dot = report.to_dot()
    assert dot.startswith('digraph "<b>\\"} \\\\" {')
    assert (dot.count("subgraph cluster"), dot.count("->")) == (2, 7)
    assert html.escape(name) in report._repr_html_()
    assert "<b>" not in report._repr_html_()

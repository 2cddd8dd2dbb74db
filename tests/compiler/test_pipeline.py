"""The hooks after each stage: `FUSEDFLOW_VERIFY` and `FUSEDFLOW_DUMP`."""

import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import assert_same, normal, run_python

import fusedflow as ff
from fusedflow._compiler import pipeline, placed, reuse
from fusedflow._compiler.backends.cuda import drivers
from fusedflow._compiler.passes import placement
from fusedflow._compiler.runtime import gpu_plan, plan
from fusedflow._ir import debug
from fusedflow._ir.statements import If, argument

X = normal(40, 30)


in_numpy = ff.array_op(lambda x: np.partition(x, 9), result=lambda x: x, name="partition")


def program(x):
    return np.asarray(in_numpy(np.exp(x) * np.exp(x))).sum(0) + ff.identity(x[0])


def on_gpu(x):
    with ff.device("/gpu:0"):
        return np.exp(x).sum(0)


def reversed_nodes(graph):
    return replace(graph, nodes=graph.nodes[::-1])


def with_bad_condition(make_schedule):
    def faulty(*args):
        schedule = make_schedule(*args)
        schedule.statements.append(If(argument("chunk"), []))
        return schedule

    return faulty


@pytest.fixture(autouse=True)
def verifying(monkeypatch):
    monkeypatch.setattr(debug, "VERIFY", True)


@pytest.mark.parametrize("strict", [True, False])
def test_a_faulty_graph_pass_is_named(monkeypatch, strict):
    monkeypatch.setattr(pipeline, "PASSES", (*pipeline.PASSES, (reversed_nodes, None)))
    with pytest.raises(debug.VerificationError, match="invalid graph after reversed_nodes"):
        ff.function(program, strict=strict)(X)


@pytest.mark.parametrize(
    ("module", "name", "spoil", "stage"),
    [
        (placement, "with_devices", reversed_nodes, "placement"),
        (placed, "with_dense_constants", reversed_nodes, "with_dense_constants"),
        (placed, "fall_back_to_cpu", lambda pair: (reversed_nodes(pair[0]), pair[1]), "fall_back_to_cpu"),
        (placed, "copy_aliased_outputs", reversed_nodes, "copy_aliased_outputs"),
        (placed, "partition", lambda parts: [replace(p, graph=reversed_nodes(p.graph)) for p in parts], "partitioning"),
    ],
)
def test_a_faulty_device_pass_is_named(monkeypatch, module, name, spoil, stage):
    run = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: spoil(run(*args)))
    with pytest.raises(debug.VerificationError, match=f"invalid graph after {stage}"):
        ff.function(on_gpu).explain(X)


def test_a_faulty_cpu_schedule_is_named(monkeypatch):
    monkeypatch.setattr(plan, "schedule_kernel", with_bad_condition(plan.schedule_kernel))
    with pytest.raises(debug.VerificationError, match="invalid statement tree after CPU scheduling"):
        ff.function(program)(X)


def test_a_faulty_gpu_schedule_is_named(monkeypatch):
    (kernel,) = ff.function(on_gpu).explain(X).kernels
    monkeypatch.setattr(gpu_plan, "schedule_kernel", with_bad_condition(gpu_plan.schedule_kernel))
    fused = SimpleNamespace(inputs=[], constants={}, steps=[kernel._kernel], outputs=[])
    with pytest.raises(debug.VerificationError, match="invalid statement tree after GPU scheduling"):
        gpu_plan.make_gpu_plan(fused, drivers.Driver(0), fastmath=False)


def test_the_dump_shows_each_stage_in_order(monkeypatch, capsys):
    monkeypatch.setattr(debug, "DUMP", True)
    assert_same(ff.function(program)(X), np.asarray(program(X)), rtol=1e-12)
    printed = capsys.readouterr()
    assert not printed.out
    assert re.findall("^=== after (.*) ===$", printed.err, re.MULTILINE) == [
        "tracing",
        "remove_identities",
        "merge_common_subexpressions",
        "release_checks",
        "materialization",
        "lowering",
        "grouping",
        "kernel construction",
        "CPU scheduling",
        "CPU scheduling",
        "planning",
    ]
    for text in (
        "float64[40, 30] = exp(%0)",
        "reduces into",
        "ends because partition runs next",
        "each tile",
        "def plan(",
    ):
        assert text in printed.err


@pytest.mark.parametrize(
    ("step", "text"), [(np.cos, "= kernel("), (ff.array_op(lambda x: x[::-1], result=lambda x: x), "= scan(")]
)
def test_the_dump_shows_loops(monkeypatch, capsys, step, text):
    monkeypatch.setattr(debug, "DUMP", True)
    ff.function(lambda x: ff.scan(lambda carry, row: (step(carry + row), None), x[0], x)[0]).explain(X)
    assert text in capsys.readouterr().err.rpartition("after kernel construction")[2]


def test_nothing_is_verified_or_printed_when_the_hooks_are_off(monkeypatch, capsys):
    monkeypatch.setattr(debug, "VERIFY", False)
    monkeypatch.setattr(debug, "DUMP", False)
    for name in ("graph_violations", "statement_violations", "format_graph", "list_statements"):
        monkeypatch.setattr(debug, name, None)
    ff.function(program, strict=True)(X)
    assert not capsys.readouterr().err


def test_the_environment_turns_each_hook_on():
    code = "from fusedflow._ir import debug; print(debug.VERIFY, debug.DUMP)"
    assert run_python(code, FUSEDFLOW_VERIFY="1", FUSEDFLOW_DUMP="") == "True False"
    assert run_python(code, FUSEDFLOW_VERIFY="0", FUSEDFLOW_DUMP="1") == "False True"


@pytest.mark.usefixtures("fixed_sizes")
def test_an_equal_graph_reuses_its_plan_and_no_other_does(monkeypatch):
    def model(weight, scale):
        def deep(x):
            for _ in range(8):
                x = np.tanh(np.cos(x) * weight + scale) - np.sin(x * 2 + 1) / 3 + x.mean() * 0.1
            return x

        return deep

    planned = []
    monkeypatch.setattr(reuse, "_LEAST_NODES", 1)
    monkeypatch.setattr(pipeline, "lower", lambda *args, lower=pipeline.lower: planned.append(0) or lower(*args))
    for weight, scale, x, count in ((1, 0.5, X, 1), (2, 0.5, X, 1), (2, -0.5, X, 2), (2, 0.5, X[::-1], 3)):
        deep = model(np.full(X.shape, weight), scale)
        assert_same(ff.function(deep, strict=True)(x), deep(x), rtol=1e-9)
        assert len(planned) == count

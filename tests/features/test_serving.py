"""Compiling ahead, bundles, and what the batcher declares and reports."""

import platform
import subprocess
import sys

import numpy as np
import pytest
from helpers import run_python

import fusedflow as ff

CPU = "x86-64-v2" if platform.machine() in ("x86_64", "AMD64") else "generic"
APP = """
import numpy as np, fusedflow as ff

@ff.nondifferentiable_batch_function(max_batch_size=3, input_signature=[ff.TensorSpec((None, 4), np.float32)])
def predict(x):
    return np.tanh(x).sum(axis=1)

@ff.function
def smooth(x):
    for i in range(1, len(x)):
        x[i] += x[i - 1] / 2
    return np.sort(x)

def warm_up():
    predict.precompile()
    smooth.precompile(ff.TensorSpec(500_000))
"""
SERVE = """
import sys, numpy as np, fusedflow as ff, app
print(app.predict([[0, 0, 0, 0]] * 5).sum(), app.smooth(np.ones(500_000))[-1], ff.stats().kernels_compiled)
try:
    app.smooth(np.ones(500_000, np.float32))
except ff.errors.FailedPreconditionError as error:
    print("lacks" in str(error), "numba" in sys.modules)
"""


def test_a_bundle_serves_without_compiling(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "app.py").write_text(APP)
    run_python(None, "-m", "fusedflow", "precompile", "app:warm_up", "--cpu", CPU, "--output", "kernels.zip")
    (bundle := tmp_path / "kernels.zip").chmod(0o666)
    printed = run_python(SERVE, FUSEDFLOW_KERNELS=bundle, FUSEDFLOW_CACHE_DIR=tmp_path / "cache")
    assert printed.split() == ["0.0", "2.0", "0", "True", "False"]
    assert not (tmp_path / "cache").exists()

    other = "from fusedflow._compiler.backends.cpu import host; host.description = str\n" + SERVE
    with pytest.raises(AssertionError, match=r"kernels\.zip was made for another platform"):
        run_python(other, FUSEDFLOW_KERNELS=bundle)
    bundle.write_bytes(bundle.read_bytes()[:-100])
    with pytest.raises(AssertionError, match="cannot be read as a bundle"):
        run_python(SERVE, FUSEDFLOW_KERNELS=bundle)


def test_a_warm_up_that_is_not_there():
    command = [sys.executable, "-m", "fusedflow", "precompile", "absent:f", "--cpu", CPU, "--output", "unused"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)


def test_precompile_runs_nothing_and_leaves_nothing_to_do():
    class Model:
        total = ff.Variable(0.0)

        @ff.function(input_signature=[ff.TensorSpec((7, 3))])
        def add(self, x):
            self.total.assign_add(np.cosh(x).sum())

    (model := Model()).add.precompile()
    before = ff.stats()
    assert model.total.numpy() == 0
    model.add(np.zeros((7, 3)))
    assert (model.total.numpy(), ff.stats()) == (21, before)
    with pytest.raises(ff.errors.ShapeError, match="whole shapes"):
        model.add.precompile(ff.TensorSpec((None, 3)))
    with pytest.raises(ff.errors.TraceError, match="does not compile whole"):
        ff.function(lambda x: print(x)).precompile(ff.TensorSpec(3))


def test_the_batcher_checks_and_reports():
    @ff.nondifferentiable_batch_function(
        max_batch_size=4, batch_timeout_micros=10**7, allowed_batch_sizes=[4], input_signature=[ff.TensorSpec([None])]
    )
    def root(x):
        ff.assert_that(x >= 0)
        return np.sqrt(x)

    root.precompile()
    traces = ff.stats().traces
    assert np.isnan(root.stats().latency())
    for wrong in (np.ones(1, np.float32), np.ones((1, 1))):
        with pytest.raises(ff.errors.FusedFlowError, match="the argument 'x'"):
            root.submit(wrong)
    good = root.submit([1, 4, 9])
    assert (root.stats().queued_rows, root.stats().errors) == (3, 2)
    bad = root.submit(x=[-1])
    assert (good.result().tolist(), type(bad.exception())) == ([1, 2, 3], ff.errors.AssertionFailedError)
    stats = root.stats()
    assert (stats.queued_rows, stats.errors, stats.batch_sizes) == (0, 3, {1: 1, 3: 1, 4: 1})
    assert 0 < stats.latency(0.5) <= stats.latency(1) < 10
    assert ff.stats().traces == traces

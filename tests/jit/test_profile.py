"""What a profile counts. Nothing here depends on how long anything takes."""

import sys
import time

import numpy as np
import pytest

import fusedflow as ff
from fusedflow._base.sizes import Formulas
from fusedflow._jit import roofline


@pytest.fixture(autouse=True)
def brief_probes(monkeypatch):
    monkeypatch.setattr(roofline, "_ROUNDS", 1)


def test_bytes_and_operations_of_a_kernel_and_its_lines():
    @ff.function
    def blend(a, b, scale):
        total = a + b
        return total * np.abs(scale)

    a, scale = np.ones((300, 200)), np.ones(200)
    profile = blend.profile(a, a + 1, scale)
    (step,) = profile.steps
    assert (step.name, step.runs, step.bytes_moved) == ("kernel 1", 1, 3 * a.nbytes + scale.nbytes)
    assert step.operations == 2 * a.size + scale.size and step.bandwidth > 0 and step.arithmetic > 0
    lines = [line for line in profile.lines if line.name == "compiled"]
    assert [line.text for line in lines] == ["total = a + b", "return total * np.abs(scale)"]
    assert sum(line.seconds for line in lines) == pytest.approx(step.seconds)
    assert np.all(profile.result == 3) and profile.compile_seconds > 0
    assert blend.profile(a, a + 1, scale).compile_seconds == 0


def test_python_is_counted_by_line_and_the_call_is_made_once():
    class Job:
        calls = 0

        @ff.function
        def run(self, x):
            self.calls += 1
            for _ in range(3):
                x = np.tanh(x) * x + 1
                time.sleep(0.01 * ("<b>" != ""))
            return x

    job, tracer = Job(), sys.gettrace()
    profile = job.run.profile(np.ones(100_000))
    (sleeping,) = (line for line in profile.lines if "sleep" in line.text)
    assert (sleeping.name, sleeping.runs, sleeping.operations) == ("Python", 3, None) and sleeping.seconds >= 0.03
    assert sum(step.runs for step in profile.steps) == 3 and job.calls == 1 and sys.gettrace() is tracer
    assert "time.sleep" in str(profile) and "&lt;b&gt;" in profile.to_html() and "<b>" not in profile.to_html()


def test_filling_in_sizes_counts_as_compiling(monkeypatch):
    def slowly(*arguments):
        time.sleep(0.3)
        pauses.append(0.3)
        return function(*arguments)

    centred = ff.function(lambda x: x - x.mean())
    centred(x := np.ones(100))
    function, pauses = Formulas.function, []
    monkeypatch.setattr(Formulas, "function", slowly)
    assert centred.profile(x).compile_seconds >= sum(pauses) > 0


def test_products_loops_and_transforms():
    def relax(x, steps):
        for _ in range(steps):
            x = x * 0.5
        return x.sum()

    a = np.ones((50, 60))
    assert ff.function(np.matmul).profile(a, a.T).steps[0].operations == 50 * 60 * 50
    assert None in [step.operations for step in ff.function(relax).profile(a, 100).steps]
    gradient = ff.grad(relax)
    gradient(a, 100), gradient(a, 100)
    assert gradient.profile(a, 100).steps and np.all(gradient(a, 1) == 0.5)


def test_an_error_ends_the_tracing():
    tracer = sys.gettrace()
    with pytest.raises(IndexError):
        ff.function(lambda x, i: x[i]).profile(np.ones(3), np.array([5]))
    assert sys.gettrace() is tracer

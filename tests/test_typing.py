"""What an editor and `help()` show to users."""

import doctest
import inspect
import re
import runpy
from pathlib import Path

import mypy.api
import numpy as np
import pytest

import fusedflow as ff

ROOT = Path(__file__).parents[1]
# Each line that ends in a comment has a mistake, which mypy must report with that code. No other line has one.
PROGRAM = """
import numpy as np
import numpy.typing as npt

import fusedflow as ff
import fusedflow.numpy as fnp

Array = npt.NDArray[np.float64]

@ff.function
def scaled(x: Array, k: int = 2) -> Array:
    return x * k

@ff.function(strict=True)
def total(x: Array) -> float:
    return float(x.sum())

@ff.nondifferentiable_batch_function(max_batch_size=4)
def served(x: Array) -> Array:
    return x

class Model:
    @ff.function
    def predict(self, x: Array) -> Array:
        return x

x, v = np.ones(3), ff.Variable(1.0)
y: Array = scaled(Model().predict(served(x)), k=3)
v.assign_add(ff.tanh(v).sum() + fnp.zeros(1)[0])
print(scaled.explain(x).kernels, Model().predict.explain(x).lines, ff.grad(total)(x), ff.vmap(scaled)(x))
scaled(x, kk=1)  # call-arg
scaled(x, "2")  # arg-type
scaled.explain()  # call-arg
text: str = total(x)  # assignment
Model().predict(x, x)  # call-arg
ff.grad(total)(x, 1)  # call-arg
served(x, 1)  # call-arg
ff.function(scaled, stict=True)  # call-overload
ff.fucntion(scaled)  # attr-defined
ff.tahn(x)  # attr-defined
fnp.zerso(3)  # attr-defined
v.asign(x)  # attr-defined
ff.options(thread=2)  # call-arg
"""


def test_mypy_finds_a_users_mistakes(tmp_path):
    (file := tmp_path / "program.py").write_text(PROGRAM)
    output = "".join(mypy.api.run(["--strict", "--cache-dir", str(ROOT / ".mypy_cache"), str(file)])[:2])
    found = {(int(line), code) for line, code in re.findall(r":(\d+): error: .*\[([\w-]+)\]$", output, re.MULTILINE)}
    assert found == {(at, line.split("# ")[1]) for at, line in enumerate(PROGRAM.splitlines(), 1) if "# " in line}, (
        output
    )


def test_the_stub_has_every_array_function():
    stub = (ROOT / "src/fusedflow/_array_functions.pyi").read_text(encoding="utf-8")
    # Other versions of NumPy may have other names for the same functions.
    assert set(runpy.run_path(str(ROOT / "tools/list_functions.py"))["stub"]().splitlines()) <= set(stub.splitlines())


def test_every_public_name_has_a_docstring():
    sections = runpy.run_path(str(ROOT / "tools/list_api.py"))["sections"]()
    undescribed = [
        f"{heading}: {name}" for heading, _, entries in sections for name, text in entries if "(" in name and not text
    ]
    assert undescribed == []


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in ff.__all__
        if ">>>" in (inspect.getdoc(getattr(ff, name)) or "")
        and "fusedflow" in getattr(getattr(ff, name), "__module__", "")
    ],
)
def test_examples_in_docstrings(name):
    example = doctest.DocTestParser().get_doctest(
        inspect.getdoc(getattr(ff, name)), {"ff": ff, "np": np}, name, None, None
    )
    assert doctest.DocTestRunner().run(example).failed == 0

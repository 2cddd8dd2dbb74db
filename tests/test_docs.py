"""The manual's examples, the demo and the benchmarks all run."""

import re
import runpy
from pathlib import Path

import pytest
from helpers import run_python

from asv_benchmarks import benchmarks, race

ROOT = Path(__file__).parents[1]
SUITES = (benchmarks.Sessions, benchmarks.Plugins, benchmarks.Programs, benchmarks.Batching)
EXAMPLES = {
    str(page.relative_to(ROOT)): code
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("plugins/*/README.md")))
    if (code := "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(EXAMPLES[page], page, "exec"), {"__name__": "example"})


def test_demo():
    printed = run_python(None, ROOT / "examples/demo.py")
    assert printed.count("The answers agree with NumPy's") == printed.count("times as fast") == 2
    assert "price_options: 1 kernel" in printed
    assert float(re.search(r"held-out digits: ([\d.]+)%", printed)[1]) > 95


def test_benchmarks():
    workloads, overheads = benchmarks.Workloads(), benchmarks.Overheads()
    workloads.setup("small_logp")
    overheads.setup()
    for suite, args in ((workloads, ["small_logp"]), (overheads, [])):
        for name in dir(suite):
            if name.startswith("time_"):
                getattr(suite, name)(*args)
    assert workloads.track_kernels("small_logp") == 1
    run_python(overheads.timeraw_first_result_with_a_warm_cache())


@pytest.mark.parametrize(
    ("suite", "name"),
    [(s, name) for s in SUITES for name in dir(s) if name.startswith("track_") and "jax" not in name],
)
def test_ratio_benchmarks(suite, name, monkeypatch):
    monkeypatch.setattr(benchmarks, "ROUNDS", 1)
    instance, args = suite(), [choices[0] for choices in getattr(suite, "params", ())]
    instance.setup(*args)
    found = getattr(instance, name)(*args)
    assert found == 0 if "kernels" in name else found > 0


def test_race_checks_and_times_each_engine():
    ((name, times),) = race.race(["layer_norm"], ["fusedflow", "numpy"], rounds=1, seconds=0)
    assert (name, list(times)) == ("layer_norm", ["fusedflow", "numpy"])
    assert all(seconds > 0 for seconds in times.values())


@pytest.mark.parametrize(
    "name", ["cavity_flow", "fit_ode", "option_greeks", "hierarchical_model", "nearest_neighbours"]
)
def test_example_programs(name):
    """Each checks its own answers."""
    runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")


def test_the_list_of_functions_is_current():
    page = runpy.run_path(str(ROOT / "tools/list_functions.py"))["page"]()
    assert (ROOT / "docs/supported.md").read_text(encoding="utf-8") == page

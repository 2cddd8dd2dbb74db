"""The manual's examples and the demo all run."""

import re
import runpy
from pathlib import Path

import pytest
from helpers import run_python

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    str(page.relative_to(ROOT)): code
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("plugins/*/README.md")))
    if (code := "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples(page, tmp_path, monkeypatch):
    if "GPU:0" in EXAMPLES[page]:
        pytest.importorskip("cupy", reason="it needs the extra `cuda`")
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "example.py").write_text(EXAMPLES[page], encoding="utf-8")
    exec(compile(EXAMPLES[page], script, "exec"), {"__name__": "__main__"})


def test_data_parallel_training():
    assert "the weights differ from one process's by" in run_python(None, ROOT / "examples/data_parallel.py")


def test_a_tensorflow_script_writes_what_tensorboard_plots(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run_python(None, ROOT / "examples/tensorflow_1.py", tmp_path)
    events = EventAccumulator(str(tmp_path), {"scalars": 0, "histograms": 0}).Reload()
    losses, histograms = events.Scalars("loss"), events.Histograms("hidden/weights_1")
    assert [event.step for event in losses] == [event.step for event in histograms] == list(range(0, 300, 20))
    assert losses[-1].value < losses[0].value / 5
    assert sum(histograms[0].histogram_value.bucket) == 64 * 128
    assert "hidden/weights" in {node.name for node in events.Graph().node}


def test_demo():
    printed = run_python(None, ROOT / "examples/demo.py")
    assert printed.count("The answers agree with NumPy's") == printed.count("times as fast") == 2
    assert "price_options: 1 kernel" in printed
    assert float(re.search(r"held-out digits: ([\d.]+)%", printed)[1]) > 95


@pytest.mark.parametrize(
    "name",
    """cavity_flow fit_ode option_greeks hierarchical_model nearest_neighbours wave_speed hamiltonian_monte_carlo
    transformer""".split(),
)
def test_example_programs(name):
    """Each checks its own answers."""
    runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")


@pytest.mark.parametrize(("tool", "name"), [("list_functions", "supported"), ("list_api", "api")])
def test_generated_pages_are_current(tool, name):
    page = runpy.run_path(str(ROOT / f"tools/{tool}.py"))["page"]()
    assert (ROOT / f"docs/{name}.md").read_text(encoding="utf-8") == page

"""Each benchmark runs once, so that none rots. Nothing here depends on how long it takes."""

import inspect
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import run_python

import fusedflow as ff
from asv_benchmarks import benchmarks, chart, costs, race
from asv_benchmarks.more_workloads import MORE_WORKLOADS

BENCHMARKS = [
    (suite, name)
    for _, suite in inspect.getmembers(benchmarks, inspect.isclass)
    for name in vars(suite)
    if name.startswith(("time_", "timeraw_", "track_", "peakmem_")) and "jax" not in name
]


@pytest.mark.parametrize(("suite", "name"), BENCHMARKS)
def test_benchmark(suite, name, monkeypatch):
    monkeypatch.setattr(benchmarks, "ROUNDS", 1)
    monkeypatch.setattr(benchmarks.Growth, "ops", 12)
    instance, args = suite(), [choices[0] for choices in getattr(suite, "params", ())]
    if hasattr(suite, "setup"):
        instance.setup(*args)
    found = getattr(instance, name)(*args)
    if hasattr(suite, "teardown"):
        instance.teardown(*args)
    if name.startswith("timeraw_"):
        run_python(found)
    elif name.startswith("track_"):
        assert found == 0 if "other_sizes" in name else found > 0 or "captured" in name  # A difference of times.


@pytest.mark.parametrize("name", MORE_WORKLOADS)
def test_more_workloads_agree_with_numpy(name):
    run, _ = benchmarks.prepared(name)
    compiled = race.arrays_in(run())
    with ff.options(jit=False):
        race.check_agreement(
            {"fusedflow": compiled, "peer" if MORE_WORKLOADS[name].wrt else "numpy": race.arrays_in(run())}
        )


def test_the_race_checks_times_and_draws_each_engine():
    ((name, times),) = race.race(["layer_norm"], ["fusedflow", "numpy"], rounds=1, seconds=0)
    assert (name, list(times)) == ("layer_norm", ["fusedflow", "numpy"])
    drawing = ElementTree.fromstring(chart.bar_chart({name: times["numpy"] / times["fusedflow"]}))
    assert name in drawing.itertext()
    with pytest.raises(AssertionError, match="fusedflow"):
        race.check_agreement({"fusedflow": [np.ones(2)], "numpy": [np.full(2, 1.001)]})


def test_costs_are_measured_on_new_shapes():
    before = ff.stats().traces
    assert costs.with_empty_cache("fusedflow", "small_logp").keys() == {"compiler", "compile", "shape"}
    assert ff.stats().traces == before + 5

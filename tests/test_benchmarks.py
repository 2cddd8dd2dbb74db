"""Each benchmark runs once, so that none rots. Nothing here depends on how long it takes."""

import inspect

import pytest
from helpers import run_python

import fusedflow as ff
from asv_benchmarks import benchmarks, race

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


# A race checks every program's answers, so a third of the rounds' will do here.
FROM_ROUNDS = [name for field in race.FIELDS.values() for name in field][::3]


@pytest.mark.parametrize("name", [*race.MORE_WORKLOADS, *race.KINDS, *FROM_ROUNDS])
def test_workloads_agree_with_numpy(name):
    run, _ = benchmarks.prepared(name)
    compiled = race.arrays_in(run())
    with ff.options(jit=False):
        race.check_agreement(
            {"fusedflow": compiled, "peer" if race.WORKLOADS[name].wrt else "numpy": race.arrays_in(run())}
        )

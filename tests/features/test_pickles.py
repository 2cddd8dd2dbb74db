"""Pickles from every release still open. `pickles/make.py` wrote the files."""

from pathlib import Path

import pytest
from helpers import run_python

CHECK = """
    import pickle, sys
    found = pickle.loads(open(sys.argv[1], "rb").read())
    import numpy as np, fusedflow as ff

    weights, optimizer, rng = ff.Variable([1.0, 2.0]), ff.optimizers.Adam(0.5), ff.random.default_rng(7)
    for _ in range(2):
        optimizer.apply_gradients([(np.ones(2), weights)])
    found["optimizer"].apply_gradients([(np.ones(2), found["weights"])])
    assert (found["weights"].tolist(), found["weights"].name) == (weights.tolist(), "weights:0")
    assert (found["tensor"].tolist(), found["sgd"].learning_rate.numpy()) == ([3, 4], 0.1)
    assert found["rng"].random() == [rng.random(), rng.random()][1]
    assert found["function"]([1, 2]).tolist() == [-1, -2]
    results = [transform(np.ones(2)) for transform in found["transforms"]]
    np.testing.assert_equal(results, [np.ones(2), (2, np.ones(2)), np.ones(2), np.zeros((2, 2)), np.ones(2)])
    assert type(found["factors"][0]) is type(np.linalg.qr(np.eye(2)))
"""


@pytest.mark.parametrize(
    "file", sorted(Path(__file__).with_name("pickles").glob("*.pickle")), ids=lambda file: file.name
)
def test_it_opens_before_fusedflow_is_imported(file):
    run_python(CHECK, file, FUSEDFLOW_JIT=0)

"""Optimizers, with Keras's formulas. They work eagerly, within `ff.function`, and in graphs."""

from fusedflow._features.train.minimizing import minimize
from fusedflow._features.train.optimizers import SGD, Adam, _step  # noqa: F401 (earlier releases' pickles name it)

__all__ = ["SGD", "Adam", "minimize"]

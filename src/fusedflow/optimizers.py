"""Optimizers, with Keras's formulas. They work eagerly, within `ff.function`, and in graphs."""

from fusedflow._features.train.optimizers import SGD, Adam

__all__ = ["SGD", "Adam"]

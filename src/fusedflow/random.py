"""Random numbers that are made inside kernels, afresh on each call."""

from fusedflow._features.random import Generator, default_rng

__all__ = ["Generator", "default_rng"]

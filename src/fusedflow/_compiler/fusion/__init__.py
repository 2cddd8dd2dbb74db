"""Fusion turns a graph into kernels, by materialization, lowering to loop nests, and grouping."""

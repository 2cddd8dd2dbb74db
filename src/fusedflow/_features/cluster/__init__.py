"""Runs the partitions of a graph on the workers of a Dask cluster."""

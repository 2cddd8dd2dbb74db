"""Running the parts of a graph on the workers of a Dask cluster."""

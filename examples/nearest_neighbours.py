"""A nearest-neighbour search, served to many client threads. Their single queries run as batches."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import fusedflow as ff

CLIENTS, NEIGHBOURS = 32, 5
rng = np.random.default_rng(0)
points = rng.standard_normal((2000, 1024))
squared_norms = (points**2).sum(1)


def nearest(queries):
    """The closest points to each query, and their squared distances."""
    distances = (queries**2).sum(1, keepdims=True) - 2 * queries @ points.T + squared_norms
    order = np.argsort(distances)[:, :NEIGHBOURS]
    return {"ids": order, "distances": np.take_along_axis(distances, order, 1)}


search = ff.nondifferentiable_batch_function(max_batch_size=32, allowed_batch_sizes=[1, 16, 32])(nearest)


def serve(function, queries, threads):
    with ThreadPoolExecutor(threads) as clients:
        start = time.perf_counter()
        return list(clients.map(function, queries[:, None])), time.perf_counter() - start


if __name__ == "__main__":
    queries = rng.standard_normal((1000, 1024))
    for size in (1, 16, 32):  # So that compiling is not timed.
        search(queries[:size])
    (answers, seconds), (expected, their_seconds) = serve(search, queries, CLIENTS), serve(nearest, queries, 1)
    for ours, theirs in zip(answers, expected, strict=True):
        np.testing.assert_array_equal(ours["ids"], theirs["ids"])
        np.testing.assert_allclose(ours["distances"], theirs["distances"])
    print(f"{len(queries)} queries took {seconds:.2f} s in batches, and {their_seconds:.2f} s one by one in NumPy.")
    print(search.stats())
    search.close()

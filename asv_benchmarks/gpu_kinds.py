"""Large float32 programs for a GPU, one for each way in which its threads may have to share an array."""

from .workloads import Workload, f32, layer_norm, normal, softmax


def arrays(*shapes):
    return lambda rng: tuple(normal(rng, shape, f32) for shape in shapes)


def laplacian_3d(xp, u):
    across = u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
    return across + u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2] - 6 * u[1:-1, 1:-1, 1:-1]


def periodic_laplacian(xp, u):
    return xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1) - 4 * u


def log_softmax(xp, x):
    shifted = x - xp.max(x, axis=1, keepdims=True)
    return shifted - xp.log(xp.sum(xp.exp(shifted), axis=1, keepdims=True))


def standardized(xp, x):
    centred = x - xp.mean(x, axis=(0, 2, 3), keepdims=True)
    return centred / xp.sqrt(xp.mean(centred * centred, axis=(0, 2, 3), keepdims=True) + 1e-5)


def normalized_loss(xp, gain, bias, x):
    return xp.sum(xp.tanh(layer_norm(xp, x, gain, bias)))


def unit_vectors(xp, points):
    return points / xp.sqrt(xp.sum(points * points, axis=1, keepdims=True))


def table_and_rows(rng):
    return normal(rng, (100_000, 128), f32), rng.integers(0, 100_000, 1 << 20)


#: Each workload, and how many times each of its inputs is repeated along its first axis.
KINDS = {
    "sum_of_squares": (Workload(lambda xp, x: xp.sum(x * x), arrays((1 << 22) + 1)), (63,)),
    "column_sums": (Workload(lambda xp, x: xp.sum(x, axis=0), arrays((4096, 1024))), (64,)),
    "row_argmax": (Workload(lambda xp, x: xp.argmax(x, axis=1), arrays((4096, 1000))), (64,)),
    "transposed_sum": (Workload(lambda xp, x, y: x + y.T, arrays((256, 8192), (256, 8192))), (32, 32)),
    "unit_vectors": (Workload(unit_vectors, arrays((1 << 20, 3))), (48,)),
    "rows_of_20": (Workload(log_softmax, arrays((100_000, 20))), (64,)),
    "middle_axis": (Workload(log_softmax, arrays((4, 21, 65536))), (32,)),
    "rows_of_50257": (Workload(softmax, arrays((64, 50257))), (64,)),
    "laplacian_3d": (Workload(laplacian_3d, arrays((16, 512, 512))), (32,)),
    "periodic_laplacian": (Workload(periodic_laplacian, arrays((1024, 4096))), (32,)),
    "channel_norm": (Workload(standardized, arrays((8, 64, 56, 56))), (64,)),
    "layer_norm_gradient": (Workload(normalized_loss, arrays(768, 768, (4096, 768)), wrt=(0, 1, 2)), (1, 1, 64)),
    "two_products": (Workload(lambda xp, a, x: (a @ x) @ a, arrays((1024, 8192), 8192)), (32, 1)),
    "row_lookup": (Workload(lambda xp, table, rows: table[rows] * 2, table_and_rows), (1, 1)),
}

"""Kinds of program on which fusion alone gains little: chains of stencils, time loops and matrix products."""

from .workloads import Workload, f32, normal


def laplacian(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]


def horizontal_diffusion(xp, field, coefficient):
    lap = laplacian(field)
    across, along = lap[1:, 1:-1] - lap[:-1, 1:-1], lap[1:-1, 1:] - lap[1:-1, :-1]
    across = xp.where(across * (field[2:-1, 2:-2] - field[1:-2, 2:-2]) > 0, 0, across)
    along = xp.where(along * (field[2:-2, 2:-1] - field[2:-2, 1:-2]) > 0, 0, along)
    return field[2:-2, 2:-2] - coefficient * (across[1:] - across[:-1] + along[:, 1:] - along[:, :-1])


def heat_3d(xp, u):
    for _ in range(40):
        inner = u[1:-1, 1:-1, 1:-1]
        change = laplacian(u[:, :, 1:-1]) + u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2] - 2 * inner
        u = xp.pad(inner + 0.1 * change, 1)
    return u


def relaxation(xp, u, source):
    for _ in range(40):
        u = u + xp.pad(0.2 * laplacian(u) + source, 1)
    return u


def edges(xp, image):
    rows = image[:-4] + 4 * image[1:-3] + 6 * image[2:-2] + 4 * image[3:-1] + image[4:]
    smooth = (rows[:, :-4] + 4 * rows[:, 1:-3] + 6 * rows[:, 2:-2] + 4 * rows[:, 3:-1] + rows[:, 4:]) / 256
    return xp.sqrt((smooth[2:, 1:-1] - smooth[:-2, 1:-1]) ** 2 + (smooth[1:-1, 2:] - smooth[1:-1, :-2]) ** 2)


def residual_norm(xp, u, source):
    new = u[1:-1, 1:-1] + 0.25 * laplacian(u) + source
    return new, xp.sqrt(xp.mean(laplacian(new) ** 2))


def bending_energy(xp, x):
    stretch, bend = x[1:] - x[:-1], x[2:] - 2 * x[1:-1] + x[:-2]
    return xp.sum(xp.sqrt(1 + stretch**2)) + xp.sum(bend**2)


def cosine_matrix(xp, a, b):
    a, b = (x / xp.sqrt(xp.sum(x * x, axis=1, keepdims=True)) for x in (a, b))
    return a @ b.T


def dense_layer(xp, x, weight, bias):
    return xp.tanh(x @ weight + bias)


def few_rows(xp, x, weight):
    return xp.tanh(x @ weight)


def normal_equations(xp, a, x):
    return (a @ x) @ a


def both_ways(xp, a, x, y):
    return a @ x, y @ a


KINDS = {
    "horizontal_diffusion": Workload(horizontal_diffusion, lambda r: (r.random((68, 68, 60)), r.random((64, 64, 60)))),
    "heat_3d": Workload(heat_3d, lambda r: (r.random((70, 70, 70)),)),
    "relaxation": Workload(relaxation, lambda r: (r.random((1500, 1500)), r.random((1498, 1498)))),
    "edges": Workload(edges, lambda r: (r.random((2000, 3000), f32),)),
    "residual_norm": Workload(residual_norm, lambda r: (r.random((2000, 2000)), r.random((1998, 1998)))),
    "bending_energy": Workload(bending_energy, lambda r: (normal(r, 2_000_000),), wrt=(0,)),
    "cosine_matrix": Workload(cosine_matrix, lambda r: (normal(r, (2000, 256), f32), normal(r, (1500, 256), f32))),
    "dense_layer": Workload(
        dense_layer, lambda r: (normal(r, (1024, 1024), f32), normal(r, (1024, 1024), f32, 0.03), normal(r, 1024, f32))
    ),
    "few_rows": Workload(few_rows, lambda r: (normal(r, (8, 2048), f32), normal(r, (2048, 2048), f32, 0.02))),
    "normal_equations": Workload(normal_equations, lambda r: (normal(r, (3000, 4000)), normal(r, 4000))),
    "both_ways": Workload(both_ways, lambda r: (normal(r, (3000, 4000)), normal(r, 4000), normal(r, 3000))),
}

"""Geometry and graphics."""

from ..workloads import Workload, f32, normal


def cross(xp, a, b):
    return xp.stack([a[:, i] * b[:, j] - a[:, j] * b[:, i] for i, j in ((1, 2), (2, 0), (0, 1))], axis=1)


def unit(xp, v):
    return v / xp.sqrt(xp.sum(v * v, axis=-1, keepdims=True))


def face_normals(xp, vertices, faces):
    a, b, c = (vertices[faces[:, corner]] for corner in range(3))
    return unit(xp, cross(xp, b - a, c - a))


def rotate_by_quaternions(xp, q, v):
    q = unit(xp, q)
    twice = 2 * cross(xp, q[:, 1:], v)
    return v + q[:, :1] * twice + cross(xp, q[:, 1:], twice)


def project_points(xp, points, rotation, shift):
    camera = points @ rotation.T + shift
    image = camera[:, :2] / camera[:, 2:]
    r2 = xp.sum(image**2, axis=1, keepdims=True)
    return 800 * image * (1 - 0.1 * r2 + 0.02 * r2 * r2) + 320


def nearest_hit(xp, directions, centres, radii):
    along = directions @ centres.T
    gap = along**2 - xp.sum(centres**2, axis=1) + radii**2
    return xp.min(xp.where(gap > 0, along - xp.sqrt(xp.abs(gap)), 100), axis=1)


def chamfer_distance(xp, a, b):
    squared = xp.sum((a[:, None] - b[None]) ** 2, axis=-1)
    return xp.mean(xp.min(squared, axis=1)) + xp.mean(xp.min(squared, axis=0))


def distance_to_polyline(xp, points, line):
    edge, offset = line[1:] - line[:-1], points[:, None] - line[:-1]
    t = xp.clip(xp.sum(offset * edge, axis=-1) / xp.sum(edge * edge, axis=-1), 0, 1)
    return xp.sqrt(xp.min(xp.sum((offset - t[..., None] * edge) ** 2, axis=-1), axis=1))


def box_overlaps(xp, a, b):
    sides = xp.minimum(a[:, None, 2:], b[None, :, 2:]) - xp.maximum(a[:, None, :2], b[None, :, :2])
    shared = xp.maximum(sides[..., 0], 0) * xp.maximum(sides[..., 1], 0)
    area_a, area_b = ((box[:, 2] - box[:, 0]) * (box[:, 3] - box[:, 1]) for box in (a, b))
    return shared / (area_a[:, None] + area_b - shared)


def skinning(xp, vertices, weights, bones):
    blended = (weights @ bones.reshape((-1, 12))).reshape((-1, 3, 4))
    return xp.sum(blended[:, :, :3] * vertices[:, None, :], axis=-1) + blended[:, :, 3]


def polygon_areas(xp, polygons):
    x, y = polygons[..., 0], polygons[..., 1]
    following_x, following_y = xp.roll(x, -1, 1), xp.roll(y, -1, 1)
    perimeter = xp.sum(xp.sqrt((following_x - x) ** 2 + (following_y - y) ** 2), axis=1)
    return xp.abs(xp.sum(x * following_y - following_x * y, axis=1)) / 2, perimeter


def cloth_energy(xp, grid):
    edges = grid[1:] - grid[:-1], grid[:, 1:] - grid[:, :-1]
    return sum(xp.sum((xp.sqrt(xp.sum(edge**2, axis=-1)) - 1) ** 2) for edge in edges) + xp.sum(grid[..., 2])


def boxes(rng, count):
    return rng.random((count, 2, 2), f32).cumsum(1).reshape(count, 4)


WORKLOADS = {
    "face_normals": Workload(
        face_normals,
        lambda r: (
            normal(r, (200_000, 3)),
            r.integers(0, 190_000, (400_000, 1)) + r.integers(1, 50, (400_000, 3)).cumsum(1),
        ),
    ),
    "rotate_by_quaternions": Workload(
        rotate_by_quaternions, lambda r: (normal(r, (500_000, 4), f32), normal(r, (500_000, 3), f32))
    ),
    "project_points": Workload(project_points, lambda r: (r.random((600_000, 3)), r.random((3, 3)), 3 + r.random(3))),
    "nearest_hit": Workload(
        nearest_hit, lambda r: (normal(r, (60_000, 3), scale=0.5), normal(r, (50, 3)), r.random(50))
    ),
    "chamfer_distance": Workload(chamfer_distance, lambda r: (normal(r, (3000, 3), f32), normal(r, (2500, 3), f32))),
    "distance_to_polyline": Workload(distance_to_polyline, lambda r: (normal(r, (20_000, 2)), normal(r, (101, 2)))),
    "box_overlaps": Workload(box_overlaps, lambda r: (boxes(r, 2000), boxes(r, 1500))),
    "skinning": Workload(
        skinning, lambda r: (normal(r, (100_000, 3), f32), r.random((100_000, 24), f32), normal(r, (24, 3, 4), f32))
    ),
    "polygon_areas": Workload(polygon_areas, lambda r: (normal(r, (50_000, 24, 2)),)),
    "cloth_energy": Workload(cloth_energy, lambda r: (normal(r, (600, 600, 3)),), wrt=(0,)),
}

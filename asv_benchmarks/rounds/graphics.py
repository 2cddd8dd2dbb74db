"""Rendering: rays, shading and compositing."""

import math

from ..workloads import Workload, f32, normal


def unit(xp, v):
    return v / xp.sqrt(xp.sum(v * v, axis=-1, keepdims=True))


def rays_at_spheres(xp, directions, centres, radii):
    along = unit(xp, directions) @ centres.T
    gap = radii**2 - (xp.sum(centres * centres, axis=1) - along**2)
    hit = along - xp.sqrt(xp.maximum(gap, 0.0))
    return xp.min(xp.where((gap > 0) & (hit > 0), hit, 1e9), axis=1)


def microfacet_shading(xp, normals, views, light, albedo, roughness):
    normals, views = unit(xp, normals), unit(xp, views)
    half = unit(xp, views + light)
    nl, nv, nh, vh = (
        xp.maximum(xp.sum(a * b, axis=-1, keepdims=True), 1e-3)
        for a, b in ((normals, light), (normals, views), (normals, half), (views, half))
    )
    alpha, k = roughness**4, (roughness + 1) ** 2 / 8
    spread = alpha / (math.pi * (nh**2 * (alpha - 1) + 1) ** 2)
    masking = nl / (nl * (1 - k) + k) * nv / (nv * (1 - k) + k)
    fresnel = 0.04 + 0.96 * (1 - vh) ** 5
    return ((1 - fresnel) * albedo / math.pi + spread * masking * fresnel / (4 * nl * nv)) * nl


def volume_rendering(xp, density, colours, steps):
    depth = xp.maximum(density, 0.0) * steps
    weights = xp.exp(depth - xp.cumsum(depth, axis=1)) * (1 - xp.exp(-depth))
    return xp.sum(weights[:, :, None] * colours, axis=1)


def splat_loss(xp, centres, scales, colours, pixels, target):
    offsets = (pixels[:, None] - centres) / scales
    weights = xp.exp(-0.5 * xp.sum(offsets**2, axis=2))
    return xp.mean((weights @ colours - target) ** 2)


def sphere_tracing(xp, directions):
    travelled = 0 * directions[:, 0]
    for _ in range(16):
        x, y, z = directions[:, 0] * travelled, directions[:, 1] * travelled, directions[:, 2] * travelled - 3
        ring = xp.sqrt((xp.sqrt(x * x + z * z) - 1) ** 2 + y * y) - 0.3
        travelled = travelled + xp.minimum(ring, y + 1)
    return travelled


def composite_layers(xp, layers):
    image = layers[0, :, :, :3]
    for layer in layers[1:]:
        image = layer[:, :, :3] * layer[:, :, 3:] + image * (1 - layer[:, :, 3:])
    return xp.where(image < 0.0031308, 12.92 * image, 1.055 * image ** (1 / 2.4) - 0.055)


def harmonic_lighting(xp, normals, coefficients):
    x, y, z = normals[:, 0], normals[:, 1], normals[:, 2]
    basis = xp.stack([0 * x + 1, y, z, x, x * y, y * z, 3 * z * z - 1, x * z, x * x - y * y], axis=1)
    return xp.maximum(basis @ coefficients, 0.0)


def mipmaps(xp, texture):
    levels = []
    for _ in range(4):
        height, width, _ = texture.shape
        texture = xp.mean(texture.reshape((height // 2, 2, width // 2, 2, 4)), axis=(1, 3))
        levels.append(texture)
    return tuple(levels)


def project_vertices(xp, vertices, camera):
    clip = vertices @ camera[:, :3].T + camera[:, 3]
    screen = clip[:, :2] / clip[:, 3:]
    return (screen + 1) * 512, xp.sum(xp.where(xp.max(xp.abs(screen), axis=1) < 1, clip[:, 2], 0.0))


def ambient_occlusion(xp, depth):
    shade = 0 * depth
    for down, across in (1, 3), (-3, 1), (5, -2), (-2, -6), (7, 7), (-8, 4), (0, -9), (10, 0):
        rise = depth - xp.roll(depth, (down, across), (0, 1))
        shade = shade + xp.maximum(rise, 0.0) / (1 + rise**2) / math.hypot(down, across)
    return xp.exp(-shade)


WORKLOADS = {
    "rays_at_spheres": Workload(
        rays_at_spheres, lambda r: (normal(r, (200_000, 3), f32), normal(r, (32, 3), f32, 4), r.random(32, f32))
    ),
    "microfacet_shading": Workload(
        microfacet_shading,
        lambda r: (
            *r.random((2, 600, 800, 3), f32),
            r.random(3, f32),
            r.random((600, 800, 3), f32),
            0.4 + 0.6 * r.random((600, 800, 1), f32),
        ),
    ),
    "volume_rendering": Workload(
        volume_rendering,
        lambda r: (normal(r, (16384, 96), f32), r.random((16384, 96, 3), f32), 0.1 * r.random((16384, 96), f32)),
    ),
    "splat_loss": Workload(
        splat_loss,
        lambda r: (
            r.random((256, 2), f32),
            0.05 + 0.1 * r.random((256, 2), f32),
            r.random((256, 3), f32),
            r.random((16384, 2), f32),
            r.random((16384, 3), f32),
        ),
        wrt=(0, 1, 2),
    ),
    "sphere_tracing": Workload(sphere_tracing, lambda r: (r.random((300_000, 3)) / 2,)),
    "composite_layers": Workload(composite_layers, lambda r: (r.random((5, 720, 1280, 4), f32),)),
    "harmonic_lighting": Workload(harmonic_lighting, lambda r: (normal(r, (500_000, 3), f32), normal(r, (9, 3), f32))),
    "mipmaps": Workload(mipmaps, lambda r: (r.random((1024, 1024, 4), f32),)),
    "project_vertices": Workload(project_vertices, lambda r: (r.random((800_000, 3)), 0.5 + r.random((4, 4)))),
    "ambient_occlusion": Workload(ambient_occlusion, lambda r: (r.random((1080, 1920), f32),)),
}

"""Medical imaging: tomography, magnetic resonance, registration and segmentation."""

import math

from ..workloads import Workload, f32, normal


def back_projection(xp, sinogram, rays, fractions):
    flat = sinogram.reshape((-1,))
    return xp.sum(flat[rays] * (1 - fractions) + flat[rays + 1] * fractions, axis=0) * (math.pi / len(sinogram))


def relaxation_map(xp, echoes, times):
    logs, weights = xp.log(xp.maximum(echoes, 1e-3)), echoes**2
    total = xp.sum(weights, axis=0)
    t = times[:, None, None, None]
    mean_t, mean_log = xp.sum(weights * t, axis=0) / total, xp.sum(weights * logs, axis=0) / total
    slope = xp.sum(weights * (t - mean_t) * (logs - mean_log), axis=0) / xp.sum(weights * (t - mean_t) ** 2, axis=0)
    return -slope, xp.exp(mean_log - slope * mean_t)


def fractional_anisotropy(xp, signals, baseline, inverse_design):
    tensor = -xp.log(signals / baseline[:, None]) @ inverse_design.T
    diagonal, off = tensor[:, :3], tensor[:, 3:]
    mean = xp.mean(diagonal, axis=1, keepdims=True)
    shear = 2 * xp.sum(off**2, axis=1)
    spread, norm = xp.sum((diagonal - mean) ** 2, axis=1) + shear, xp.sum(diagonal**2, axis=1) + shear
    return xp.sqrt(1.5 * spread / norm), mean[:, 0]


def dice_loss(xp, logits, labels):
    e = xp.exp(logits - xp.max(logits, axis=1, keepdims=True))
    p = e / xp.sum(e, axis=1, keepdims=True)
    overlap, sizes = xp.sum(p * labels, axis=(2, 3, 4)), xp.sum(p + labels, axis=(2, 3, 4))
    return 1 - xp.mean((2 * overlap + 1) / (sizes + 1))


def edge_preserving_diffusion(xp, image):
    for _ in range(4):
        flow = 0
        for shift, axis in (1, 0), (-1, 0), (1, 1), (-1, 1):
            step = xp.roll(image, shift, axis) - image
            flow = flow + step * xp.exp(-((step / 0.3) ** 2))
        image = image + 0.2 * flow
    return image


def combine_coils(xp, images, sensitivities):
    combined = xp.sum(xp.conj(sensitivities) * images, axis=0) / xp.sum(xp.abs(sensitivities) ** 2, axis=0)
    return xp.abs(combined)


def demons_force(xp, fixed, moving):
    inner = fixed[1:-1, 1:-1, 1:-1]
    slopes = xp.stack(
        [
            fixed[2:, 1:-1, 1:-1] - fixed[:-2, 1:-1, 1:-1],
            fixed[1:-1, 2:, 1:-1] - fixed[1:-1, :-2, 1:-1],
            fixed[1:-1, 1:-1, 2:] - fixed[1:-1, 1:-1, :-2],
        ],
        axis=-1,
    )
    gap = moving[1:-1, 1:-1, 1:-1] - inner
    return slopes * (gap / (xp.sum(slopes**2, axis=-1) + gap**2 + 1e-3))[..., None]


def intensity_projections(xp, volume):
    windowed = xp.clip((volume - 40) / 400 + 0.5, 0.0, 1.0)
    return xp.max(windowed, axis=0), xp.max(windowed, axis=1), xp.max(windowed, axis=2)


def activation_map(xp, series, design, inverse):
    effects = inverse @ series
    residuals = series - design @ effects
    return effects[0] / xp.sqrt(xp.sum(residuals**2, axis=0) / (len(design) - len(inverse)))


def dose_objective(xp, beams, influence, prescribed, is_target):
    excess = influence @ beams**2 - prescribed
    return xp.mean(is_target * excess**2 + (1 - is_target) * 0.3 * xp.maximum(excess, 0.0) ** 2)


def waves(rng, shape):
    return normal(rng, shape, f32) + 1j * normal(rng, shape, f32)


WORKLOADS = {
    "back_projection": Workload(
        back_projection,
        lambda r: (
            r.random((90, 256), f32),
            256 * r.permutation(90)[:, None, None] + r.integers(0, 255, (90, 160, 160)),
            r.random((90, 160, 160), f32),
        ),
    ),
    "relaxation_map": Workload(relaxation_map, lambda r: (0.2 + r.random((8, 24, 128, 128)), 10 + 80 * r.random(8))),
    "fractional_anisotropy": Workload(
        fractional_anisotropy,
        lambda r: (0.1 + r.random((100_000, 30), f32), 1.2 + r.random(100_000, f32), normal(r, (6, 30), f32)),
    ),
    "dice_loss": Workload(
        dice_loss,
        lambda r: (normal(r, (2, 5, 48, 64, 64), f32), (r.random((2, 5, 48, 64, 64)) < 0.2).astype(f32)),
        wrt=(0,),
    ),
    "edge_preserving_diffusion": Workload(edge_preserving_diffusion, lambda r: (r.random((768, 768), f32),)),
    "combine_coils": Workload(combine_coils, lambda r: (waves(r, (12, 320, 320)), waves(r, (12, 320, 320)))),
    "demons_force": Workload(demons_force, lambda r: tuple(r.random((2, 96, 128, 128), f32))),
    "intensity_projections": Workload(intensity_projections, lambda r: (normal(r, (120, 256, 256), f32, 60),)),
    "activation_map": Workload(
        activation_map, lambda r: (normal(r, (180, 30_000)), normal(r, (180, 7)), normal(r, (7, 180), scale=0.01))
    ),
    "dose_objective": Workload(
        dose_objective,
        lambda r: (
            r.random(400, f32),
            r.random((20_000, 400), f32),
            60 + 10 * r.random(20_000, f32),
            (r.random(20_000) < 0.3).astype(f32),
        ),
        wrt=(0,),
    ),
}

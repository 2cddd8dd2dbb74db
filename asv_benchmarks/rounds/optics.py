"""Optics: diffraction, coatings, lenses, waveguides and microscopy."""

import math

from ..workloads import Workload, f32, normal


def fresnel_integral(xp, field, aperture, screen):
    r = xp.sqrt((screen[:, None] - aperture) ** 2 + 400)
    return xp.abs(xp.sum(field * xp.exp(12j * r) / r, axis=1)) ** 2


def coating_reflectance(xp, thicknesses, indices, wavelengths):
    r = 0j * wavelengths
    for layer in range(8):
        boundary = (indices[layer + 1] - indices[layer]) / (indices[layer + 1] + indices[layer])
        inner = r * xp.exp(4j * math.pi * indices[layer] * thicknesses[:, layer, None] / wavelengths)
        r = (boundary + inner) / (1 + boundary * inner)
    return xp.mean(xp.abs(r) ** 2, axis=1)


def spot_size(xp, curvatures, heights, slopes):
    for surface, ratio in enumerate((1 / 1.52, 1.52 / 1.62, 1.62, 1 / 1.52, 1.52)):
        tilt = xp.arcsin(heights * curvatures[surface])
        slopes = xp.arcsin(ratio * xp.sin(slopes + tilt)) - tilt
        heights = heights + 4 * xp.tan(slopes)
    return xp.mean((heights - xp.mean(heights)) ** 2)


def yee_step(xp, ez, hx, hy, permittivity):
    hx = hx - 0.5 * (ez[:, 1:] - ez[:, :-1])
    hy = hy + 0.5 * (ez[1:] - ez[:-1])
    curl = hy[1:, 1:-1] - hy[:-1, 1:-1] - hx[1:-1, 1:] + hx[1:-1, :-1]
    return ez + xp.pad(0.5 * curl / permittivity, 1), hx, hy


def strehl_ratios(xp, coefficients, modes):
    phase = coefficients @ modes
    return xp.mean(xp.cos(phase), axis=1) ** 2 + xp.mean(xp.sin(phase), axis=1) ** 2


def wavefront_slopes(xp, frames, offsets):
    cells = xp.maximum(frames.reshape((-1, 20, 12, 20, 12)) - 0.1, 0.0)
    total = xp.sum(cells, axis=(2, 4))
    return xp.sum(cells * offsets, axis=(2, 4)) / total, xp.sum(cells * offsets[:, None, None], axis=(2, 4)) / total


def phase_shifting(xp, frames):
    sin, cos = frames[3] - frames[1], frames[0] - frames[2]
    return xp.arctan2(sin, cos), 2 * xp.sqrt(sin**2 + cos**2) / xp.sum(frames, axis=0)


def polarization(xp, stokes, muellers):
    out = xp.sum(muellers * stokes[:, None, :], axis=2)
    return xp.sqrt(xp.sum(out[:, 1:] ** 2, axis=1)) / out[:, 0], 0.5 * xp.arctan2(out[:, 2], out[:, 1])


def localize_molecules(xp, places, photons, counts, pixels):
    across = xp.exp(-((pixels - places[:, :1]) ** 2) / 3.4)
    down = xp.exp(-((pixels - places[:, 1:]) ** 2) / 3.4)
    expected = photons[:, None, None] * down[:, :, None] * across[:, None, :] + 2
    return xp.sum(expected - counts * xp.log(expected))


def mode_overlaps(xp, fields, mode):
    overlap = xp.abs(xp.sum(fields * xp.conj(mode), axis=(1, 2))) ** 2
    return overlap / (xp.sum(xp.abs(fields) ** 2, axis=(1, 2)) * xp.sum(xp.abs(mode) ** 2))


def waves(rng, shape):
    return normal(rng, shape) + 1j * normal(rng, shape)


WORKLOADS = {
    "fresnel_integral": Workload(
        fresnel_integral, lambda r: (waves(r, 1000), normal(r, 1000), normal(r, 1200, scale=5))
    ),
    "coating_reflectance": Workload(
        coating_reflectance, lambda r: (50 + 100 * r.random((400, 8)), 1.3 + r.random(9), 400 + 300 * r.random(301))
    ),
    "spot_size": Workload(
        spot_size, lambda r: (normal(r, 5, scale=0.01), 10 * r.random(100_000) - 5, r.random(100_000) / 20), wrt=(0,)
    ),
    "yee_step": Workload(
        yee_step,
        lambda r: (r.random((900, 900)), r.random((900, 899)), r.random((899, 900)), 1 + r.random((898, 898))),
    ),
    "strehl_ratios": Workload(strehl_ratios, lambda r: (normal(r, (300, 21), f32, 0.2), normal(r, (21, 12_868), f32))),
    "wavefront_slopes": Workload(wavefront_slopes, lambda r: (r.random((50, 240, 240), f32), normal(r, 12, f32, 3))),
    "phase_shifting": Workload(phase_shifting, lambda r: (r.random((4, 1024, 1280), f32),)),
    "polarization": Workload(polarization, lambda r: (0.5 + r.random((200_000, 4)), r.random((200_000, 4, 4)))),
    "localize_molecules": Workload(
        localize_molecules,
        lambda r: (
            3 + 5 * r.random((10_000, 2)),
            50 + 50 * r.random(10_000),
            1.0 * r.poisson(8, (10_000, 11, 11)),
            r.permutation(11) + 0.5,
        ),
        wrt=(0, 1),
    ),
    "mode_overlaps": Workload(mode_overlaps, lambda r: (waves(r, (100, 128, 128)), waves(r, (128, 128)))),
}

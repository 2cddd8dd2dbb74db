"""Astronomy."""

import math

from ..workloads import Workload, f32, normal


def calibrate_frames(xp, frames, dark, flat):
    corrected = (frames - dark) / (flat / xp.mean(flat))
    return corrected - xp.mean(corrected, axis=(1, 2), keepdims=True)


def clipped_stack(xp, frames):
    mean = xp.mean(frames, axis=0)
    spread = xp.sqrt(xp.mean((frames - mean) ** 2, axis=0))
    weight = 1 / (1 + ((frames - mean) / (2 * spread)) ** 4)
    return xp.sum(weight * frames, axis=0) / xp.sum(weight, axis=0)


def to_horizon(xp, ascension, declination):
    hour, latitude = 1.3 - ascension, 0.9
    rise = xp.sin(declination) * math.sin(latitude) + xp.cos(declination) * math.cos(latitude) * xp.cos(hour)
    north = xp.sin(declination) * math.cos(latitude) - xp.cos(declination) * math.sin(latitude) * xp.cos(hour)
    return xp.arcsin(rise), xp.arctan2(-xp.cos(declination) * xp.sin(hour), north)


def luminosity_distances(xp, redshift, fractions):
    z = redshift[:, None] * fractions
    return (1 + redshift) * redshift * xp.mean(1 / xp.sqrt(0.3 * (1 + z) ** 3 + 0.7), axis=1)


def source_moments(xp, stamps, offsets):
    flux = xp.sum(stamps, axis=(1, 2))
    x, y = xp.sum(stamps * offsets, axis=(1, 2)) / flux, xp.sum(stamps * offsets[:, None], axis=(1, 2)) / flux
    dx, dy = offsets - x[:, None, None], offsets[:, None] - y[:, None, None]
    return flux, xp.sum(stamps * (dx**2 + dy**2), axis=(1, 2)) / flux, xp.sum(stamps * dx * dy, axis=(1, 2)) / flux


def template_fits(xp, fluxes, errors, templates):
    weight = 1 / errors[:, None] ** 2
    scale = xp.sum(weight * fluxes[:, None] * templates, axis=-1) / xp.sum(weight * templates**2, axis=-1)
    return xp.min(xp.sum(weight * (fluxes[:, None] - scale[..., None] * templates) ** 2, axis=-1), axis=1)


def radial_velocities(xp, times, orbits):
    period, eccentricity, amplitude = (orbits[:, at : at + 1] for at in range(3))
    mean = anomaly = 2 * math.pi * times / (1 + 10 * period)
    for _ in range(4):
        anomaly = anomaly - (anomaly - eccentricity * xp.sin(anomaly) - mean) / (1 - eccentricity * xp.cos(anomaly))
    return amplitude * (xp.cos(anomaly) - eccentricity) / (1 - eccentricity * xp.cos(anomaly))


def lens_deflections(xp, x, y, lenses):
    dx, dy = x[..., None] - lenses[:, 0], y[..., None] - lenses[:, 1]
    pull = lenses[:, 2] / (dx * dx + dy * dy + 1e-2)
    return x - xp.sum(pull * dx, axis=-1), y - xp.sum(pull * dy, axis=-1)


def galaxy_fit(xp, shape, x, y, image):
    along = (x - shape[0]) * xp.cos(shape[2]) + (y - shape[1]) * xp.sin(shape[2])
    across = (y - shape[1]) * xp.cos(shape[2]) - (x - shape[0]) * xp.sin(shape[2])
    radius = xp.sqrt(along**2 + (across / shape[3]) ** 2) / shape[4]
    return xp.sum((shape[5] * xp.exp(-(radius ** shape[6])) - image) ** 2)


def spectral_lines(xp, lines, wavelengths, flux):
    centre, width, depth = (lines[:, at, None] for at in range(3))
    model = xp.exp(-xp.sum(depth / (1 + ((wavelengths - centre) / width) ** 2), axis=0))
    return xp.mean((model - flux) ** 2)


WORKLOADS = {
    "calibrate_frames": Workload(
        calibrate_frames, lambda r: (r.random((12, 512, 512), f32), *(1 + r.random((2, 512, 512), f32)))
    ),
    "clipped_stack": Workload(clipped_stack, lambda r: (normal(r, (15, 500, 500), f32),)),
    "to_horizon": Workload(to_horizon, lambda r: (r.uniform(0, 6, 500_000), r.uniform(-1.5, 0.5, 500_000))),
    "luminosity_distances": Workload(luminosity_distances, lambda r: (3 * r.random(40_000), r.random(50))),
    "source_moments": Workload(source_moments, lambda r: (r.random((10_000, 15, 15)), normal(r, 15))),
    "template_fits": Workload(
        template_fits, lambda r: (r.random((3000, 6)), 0.1 + r.random((3000, 6)), r.random((200, 6)))
    ),
    "radial_velocities": Workload(radial_velocities, lambda r: (30 * r.random(300), 0.5 * r.random((1000, 3)))),
    "lens_deflections": Workload(lens_deflections, lambda r: (*normal(r, (2, 300, 300)), r.random((25, 3)))),
    "galaxy_fit": Workload(galaxy_fit, lambda r: (0.5 + r.random(7), *normal(r, (3, 500, 500))), wrt=(0,)),
    "spectral_lines": Workload(
        spectral_lines, lambda r: (0.1 + 0.1 * r.random((40, 3)), r.random(30_000), r.random(30_000)), wrt=(0,)
    ),
}

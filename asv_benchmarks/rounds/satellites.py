"""Remote sensing: optical, thermal and radar images of the Earth."""

from ..workloads import Workload, f32, normal


def vegetation_indices(xp, bands):
    blue, red, near, short = bands[0], bands[2], bands[3], bands[4]
    is_cloud = (blue > 0.8) & (short > 0.5)
    ndvi = (near - red) / (near + red + 1e-6)
    evi = 2.5 * (near - red) / (near + 6 * red - 0.75 * blue + 1)
    return xp.where(is_cloud, -1.0, ndvi), xp.where(is_cloud, -1.0, evi)


def spectral_angles(xp, cube, library):
    cosines = (cube @ library.T) / xp.sqrt(xp.sum(cube**2, axis=2, keepdims=True) * xp.sum(library**2, axis=1))
    return xp.min(xp.arccos(cosines), axis=2)


def pan_sharpen(xp, colours, sharp, weights):
    height, width, _ = colours.shape
    intensity = xp.sum(colours * weights, axis=2)
    ratio = sharp.reshape((height, 2, width, 2)) / (intensity[:, None, :, None] + 1e-3)
    return (colours[:, None, :, None] * ratio[..., None]).reshape((2 * height, 2 * width, 3))


def shaded_relief(xp, heights):
    east, south = (heights[1:-1, 2:] - heights[1:-1, :-2]) / 60, (heights[2:, 1:-1] - heights[:-2, 1:-1]) / 60
    slope, aspect = xp.arctan(xp.sqrt(east**2 + south**2)), xp.arctan2(south, -east)
    return 255 * xp.maximum(0.7071 * xp.cos(slope) + 0.7071 * xp.sin(slope) * xp.cos(2.356 - aspect), 0.0)


def coherence(xp, first, second):
    def looks(image):
        return xp.sum(image.reshape((-1, 4, image.shape[1] // 8, 8)), axis=(1, 3))

    return xp.abs(looks(first * xp.conj(second))) / xp.sqrt(looks(xp.abs(first) ** 2) * looks(xp.abs(second) ** 2))


def speckle_filter(xp, intensity):
    def box(image):
        rows = sum(image[k : len(image) - 4 + k] for k in range(5))
        return sum(rows[:, k : image.shape[1] - 4 + k] for k in range(5)) / 25

    mean = box(intensity)
    variance = box(intensity**2) - mean**2
    return mean + variance / (variance + 0.25 * mean**2) * (intensity[2:-2, 2:-2] - mean)


def clear_sky_composite(xp, scenes, clouds):
    weights = (1 - clouds[:, None]) ** 4
    return xp.sum(weights * scenes, axis=0) / (xp.sum(weights, axis=0) + 1e-6)


def surface_temperature(xp, counts, cover):
    radiance = 3.342e-4 * counts + 0.1
    brightness = 1321.08 / xp.log(774.89 / radiance + 1)
    emissivity = 0.986 + 0.004 * xp.clip((cover - 0.2) / 0.3, 0.0, 1.0) ** 2
    return brightness / (1 + 10.9e-6 * brightness / 1.438e-2 * xp.log(emissivity)) - 273.15


def unmixing_loss(xp, logits, endmembers, pixels):
    abundances = xp.exp(logits) / xp.sum(xp.exp(logits), axis=1, keepdims=True)
    return xp.mean((abundances @ endmembers - pixels) ** 2) + 0.01 * xp.mean(xp.sqrt(abundances))


def change_magnitude(xp, before, after):
    def standardized(image):
        centred = image - xp.mean(image, axis=(0, 1))
        return centred / xp.sqrt(xp.mean(centred**2, axis=(0, 1)))

    return xp.sqrt(xp.sum((standardized(after) - standardized(before)) ** 2, axis=2))


def echoes(rng):
    return normal(rng, (1024, 1536), f32) + 1j * normal(rng, (1024, 1536), f32)


WORKLOADS = {
    "vegetation_indices": Workload(vegetation_indices, lambda r: (r.random((6, 1200, 1200), f32),)),
    "spectral_angles": Workload(spectral_angles, lambda r: (r.random((145, 145, 200), f32), r.random((16, 200), f32))),
    "pan_sharpen": Workload(
        pan_sharpen, lambda r: (r.random((600, 600, 3), f32), r.random((1200, 1200), f32), r.random(3, f32))
    ),
    "shaded_relief": Workload(shaded_relief, lambda r: (300 * r.random((1201, 1201), f32),)),
    "coherence": Workload(coherence, lambda r: (echoes(r), echoes(r))),
    "speckle_filter": Workload(speckle_filter, lambda r: (r.gamma(4, 0.25, (1500, 1500)).astype(f32),)),
    "clear_sky_composite": Workload(
        clear_sky_composite, lambda r: (r.random((12, 4, 366, 366), f32), r.random((12, 366, 366), f32))
    ),
    "surface_temperature": Workload(
        surface_temperature, lambda r: (20_000 + 12_000 * r.random((1500, 1500), f32), r.random((1500, 1500), f32))
    ),
    "unmixing_loss": Workload(
        unmixing_loss,
        lambda r: (normal(r, (20_000, 6), f32), r.random((6, 162), f32), r.random((20_000, 162), f32)),
        wrt=(0, 1),
    ),
    "change_magnitude": Workload(change_magnitude, lambda r: tuple(r.random((2, 600, 600, 6)))),
}

"""Images and vision."""

from ..workloads import Workload, f32, normal


def box(x):
    rows = x[..., :-2, :] + x[..., 1:-1, :] + x[..., 2:, :]
    return (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]) / 9


def harris_corners(xp, image):
    dx, dy = image[1:-1, 2:] - image[1:-1, :-2], image[2:, 1:-1] - image[:-2, 1:-1]
    xx, yy, xy = box(dx * dx), box(dy * dy), box(dx * dy)
    return xx * yy - xy * xy - 0.04 * (xx + yy) ** 2


def structural_similarity(xp, a, b):
    mean_a, mean_b = box(a), box(b)
    spread, shared = box(a * a + b * b) - mean_a**2 - mean_b**2, box(a * b) - mean_a * mean_b
    return xp.mean(
        (2 * mean_a * mean_b + 1e-4) * (2 * shared + 9e-4) / ((mean_a**2 + mean_b**2 + 1e-4) * (spread + 9e-4))
    )


def srgb_to_lab(xp, image, to_xyz):
    linear = xp.where(image > 0.04045, ((image + 0.055) / 1.055) ** 2.4, image / 12.92)
    xyz = linear @ to_xyz
    f = xp.where(xyz > 0.008856, xyz ** (1 / 3), 7.787 * xyz + 16 / 116)
    return xp.stack([116 * f[..., 1] - 16, 500 * (f[..., 0] - f[..., 1]), 200 * (f[..., 1] - f[..., 2])], axis=-1)


def max_pool(xp, x):
    batch, channels, height, width = x.shape
    return xp.max(xp.maximum(x, 0).reshape((batch, channels, height // 2, 2, width // 2, 2)), axis=(3, 5))


def depthwise_convolution(xp, x, weights):
    height, width = x.shape[1] - 2, x.shape[2] - 2
    taps = (x[:, i : i + height, j : j + width] * weights[i, j] for i in range(3) for j in range(3))
    return xp.clip(sum(taps), 0, 6)


def bilateral_filter(xp, image):
    centre, total, weights = image[2:-2, 2:-2], 0, 0
    for i in range(5):
        for j in range(5):
            near = image[i : i + centre.shape[0], j : j + centre.shape[1]]
            weight = xp.exp(-50 * (near - centre) ** 2 - ((i - 2) ** 2 + (j - 2) ** 2) / 8)
            total, weights = total + weight * near, weights + weight
    return total / weights


def alpha_composite(xp, layers):
    colour = layers[0, ..., :3]
    for index in range(1, layers.shape[0]):
        alpha = layers[index, ..., 3:]
        colour = alpha * layers[index, ..., :3] + (1 - alpha) * colour
    return colour


def stereo_costs(xp, left, right):
    width = left.shape[1] - 12
    return xp.min(xp.stack([box(xp.abs(left[:, 12:] - right[:, d : d + width])) for d in range(12)]), axis=0)


def total_variation(xp, image, noisy):
    across, down = image[:-1, 1:] - image[:-1, :-1], image[1:, :-1] - image[:-1, :-1]
    return xp.sum((image - noisy) ** 2) + 0.1 * xp.sum(xp.sqrt(across**2 + down**2 + 1e-6))


def group_norm(xp, x, gain):
    groups = x.reshape((x.shape[0], 8, -1))
    centred = groups - xp.mean(groups, axis=2, keepdims=True)
    y = (centred / xp.sqrt(xp.mean(centred**2, axis=2, keepdims=True) + 1e-5)).reshape(x.shape) * gain[:, None, None]
    return y / (1 + xp.exp(-y))


def pictures(count, *shape):
    return lambda rng: tuple(rng.random(shape, f32) for _ in range(count))


WORKLOADS = {
    "harris_corners": Workload(harris_corners, pictures(1, 1536, 2560)),
    "structural_similarity": Workload(structural_similarity, pictures(2, 1080, 1920)),
    "srgb_to_lab": Workload(srgb_to_lab, lambda r: (r.random((480, 640, 3), f32), r.random((3, 3), f32))),
    "max_pool": Workload(max_pool, lambda r: (normal(r, (16, 64, 56, 56), f32),)),
    "depthwise_convolution": Workload(
        depthwise_convolution, lambda r: (normal(r, (8, 58, 58, 96), f32), normal(r, (3, 3, 96), f32))
    ),
    "bilateral_filter": Workload(bilateral_filter, pictures(1, 480, 640)),
    "alpha_composite": Workload(alpha_composite, pictures(1, 4, 540, 960, 4)),
    "stereo_costs": Workload(stereo_costs, pictures(2, 480, 640)),
    "total_variation": Workload(total_variation, pictures(2, 1080, 1920), wrt=(0,)),
    "group_norm": Workload(group_norm, lambda r: (normal(r, (8, 128, 56, 56), f32), normal(r, 128, f32))),
}

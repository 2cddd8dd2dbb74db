"""More programs of the kinds in `workloads`, with other shapes and layouts, so that no tuning fits those alone."""

from .workloads import M, Workload, f32, normal


def swiglu(xp, gate, value):
    return gate / (1.0 + xp.exp(-gate)) * value


def tone_map(xp, image, balance):
    lit = image * balance
    luminance = 0.2126 * lit[:, :, 0] + 0.7152 * lit[:, :, 1] + 0.0722 * lit[:, :, 2]
    return xp.sqrt(lit / (1.0 + luminance[:, :, None]))


def column_logsumexp(xp, x):
    peak = xp.max(x, axis=0)
    return peak + xp.log(xp.sum(xp.exp(x - peak), axis=0))


def batch_norm(xp, x, gain):
    centred = x - xp.mean(x, axis=(0, 2, 3), keepdims=True)
    return centred * (gain[:, None, None] / xp.sqrt(xp.mean(centred**2, axis=(0, 2, 3), keepdims=True) + 1e-5))


def cosine_similarity(xp, a, b):
    return xp.sum(a * b, axis=1) / xp.sqrt(xp.sum(a * a, axis=1) * xp.sum(b * b, axis=1))


def symmetrize(xp, a):
    return 0.5 * (a + a.T)


def diffusion_3d(xp, u):
    inner = u[1:-1, 1:-1, 1:-1]
    planes = u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
    return inner + 0.1 * (planes + u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2] - 6.0 * inner)


def gray_scott(xp, u, v):
    def laplacian(z):
        return xp.roll(z, 1, 0) + xp.roll(z, -1, 0) + xp.roll(z, 1, 1) + xp.roll(z, -1, 1) - 4.0 * z

    reaction = u * v * v
    return u + 0.16 * laplacian(u) - reaction + 0.035 * (1.0 - u), v + 0.08 * laplacian(v) + reaction - 0.1 * v


def nearest_centre(xp, points, centres):
    return -xp.max(-xp.sum((points[:, None, :] - centres) ** 2, axis=2), axis=1)


def kernel_density(xp, grid, sample):
    return xp.mean(xp.exp(-0.5 * ((grid[:, None] - sample) / 0.3) ** 2), axis=1)


def attention(xp, query, key, value):
    scores = query @ key.T / 8.0
    e = xp.exp(scores - xp.max(scores, axis=1, keepdims=True))
    return e / xp.sum(e, axis=1, keepdims=True) @ value


def planck(xp, wavelength, temperature):
    return 2.0 / wavelength**5 / xp.expm1(1.4 / (wavelength * temperature))


def box_blur(xp, image):
    across = (image[:, :-2] + image[:, 1:-1] + image[:, 2:]) / 3
    return (across[:-2] + across[1:-1] + across[2:]) / 3


def log_softmax(xp, logits):
    shifted = logits - xp.max(logits, axis=1, keepdims=True)
    return shifted - xp.log(xp.sum(xp.exp(shifted), axis=1, keepdims=True))


def deep_regression(xp, first, second, last, features, target):
    return xp.mean((xp.tanh(xp.tanh(features @ first) @ second) @ last - target) ** 2)


def rosenbrock(xp, x):
    return xp.sum(100.0 * (x[1:] - x[:-1] ** 2) ** 2 + (1.0 - x[:-1]) ** 2)


def lennard_jones(xp, position):
    r2 = xp.sum((position[:, None, :] - position[None, :, :]) ** 2, axis=-1) + 0.5
    inverse6 = 1.0 / (r2 * r2 * r2)
    return xp.sum(inverse6 * inverse6 - inverse6)


def rms_norm_loss(xp, x, gain, target):
    return xp.mean((x / xp.sqrt(xp.mean(x * x, axis=1, keepdims=True) + 1e-6) * gain - target) ** 2)


def softmax_regression(xp, weight, features, one_hot):
    logits = features @ weight
    shifted = logits - xp.max(logits, axis=1, keepdims=True)
    return xp.mean(xp.log(xp.sum(xp.exp(shifted), axis=1)) - xp.sum(one_hot * shifted, axis=1))


def small_poisson(xp, weight, features, counts):
    rate = features @ weight
    return xp.sum(counts * rate - xp.exp(rate)) - 0.5 * xp.sum(weight * weight)


MORE_WORKLOADS = {
    "swiglu": Workload(swiglu, lambda r: (normal(r, (2048, 1376), f32), normal(r, (2048, 1376), f32))),
    "tone_map": Workload(tone_map, lambda r: (r.random((1080, 1440, 3), f32), 1 + r.random(3, f32))),
    "column_logsumexp": Workload(column_logsumexp, lambda r: (normal(r, (5000, 500)),)),
    "batch_norm": Workload(batch_norm, lambda r: (normal(r, (64, 64, 28, 28), f32), normal(r, 64, f32))),
    "cosine_similarity": Workload(
        cosine_similarity, lambda r: (normal(r, (150_000, 24), f32), normal(r, (150_000, 24), f32))
    ),
    "symmetrize": Workload(symmetrize, lambda r: (normal(r, (2000, 2000)),)),
    "diffusion_3d": Workload(diffusion_3d, lambda r: (r.random((160, 160, 160), f32),)),
    "gray_scott": Workload(gray_scott, lambda r: (r.random((1200, 1200)), r.random((1200, 1200)))),
    "nearest_centre": Workload(nearest_centre, lambda r: (normal(r, (30_000, 12), f32), normal(r, (50, 12), f32))),
    "kernel_density": Workload(kernel_density, lambda r: (normal(r, 500), normal(r, 5000))),
    "attention": Workload(attention, lambda r: tuple(normal(r, (1024, 64), f32) for _ in range(3))),
    "planck": Workload(planck, lambda r: (r.uniform(0.3, 3, M), r.uniform(0.3, 3, M))),
    "box_blur": Workload(box_blur, lambda r: (r.random((2000, 3000), f32),)),
    "log_softmax": Workload(log_softmax, lambda r: (normal(r, (200_000, 20), f32),)),
    "deep_regression": Workload(
        deep_regression,
        lambda r: tuple(normal(r, shape, f32, 0.2) for shape in ((20, 64), (64, 64), (64, 1), (8192, 20), (8192, 1))),
        wrt=(0, 1, 2),
    ),
    "rosenbrock": Workload(rosenbrock, lambda r: (normal(r, 2 * M),), wrt=(0,)),
    "lennard_jones": Workload(lennard_jones, lambda r: (normal(r, (1000, 3), scale=3.0),), wrt=(0,)),
    "rms_norm_loss": Workload(
        rms_norm_loss,
        lambda r: (normal(r, (4096, 768), f32), normal(r, 768, f32), normal(r, (4096, 768), f32)),
        wrt=(0, 1),
    ),
    "softmax_regression": Workload(
        softmax_regression,
        lambda r: (
            normal(r, (20, 6), scale=0.1),
            normal(r, (100_000, 20)),
            r.multinomial(1, [1 / 6] * 6, 100_000) * 1.0,
        ),
        wrt=(0,),
    ),
    "small_poisson": Workload(
        small_poisson, lambda r: (normal(r, 5, scale=0.1), normal(r, (60, 5)), r.poisson(2, 60) * 1.0), wrt=(0,)
    ),
}

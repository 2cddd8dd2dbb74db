"""Language models."""

from ..workloads import Workload, f32, normal


def softmax(xp, x):
    e = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return e / xp.sum(e, axis=-1, keepdims=True)


def log_softmax(xp, x):
    shifted = x - xp.max(x, axis=-1, keepdims=True)
    return shifted - xp.log(xp.sum(xp.exp(shifted), axis=-1, keepdims=True))


def rms_norm(xp, x, gain):
    return x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + 1e-6) * gain


def rotary_embedding(xp, x, angles):
    first, second, cos, sin = x[..., :32], x[..., 32:], xp.cos(angles), xp.sin(angles)
    return xp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)


def causal_attention(xp, q, k, v, mask):
    return softmax(xp, xp.where(mask > 0, q @ xp.swapaxes(k, -1, -2) / 8, -1e9)) @ v


def decode_step(xp, query, keys, values):
    return softmax(xp, query @ xp.swapaxes(keys, -1, -2) / 8) @ values


def embed_tokens(xp, table, positions, gain, tokens):
    return rms_norm(xp, table[tokens] + positions, gain)


def feed_forward(xp, x, gain, up, down):
    hidden = rms_norm(xp, x, gain) @ up
    return x + (hidden / (1 + xp.exp(-hidden))) @ down


def distillation_loss(xp, student, teacher):
    target = log_softmax(xp, teacher / 2)
    return xp.sum(xp.exp(target) * (target - log_softmax(xp, student / 2)))


def quantize_groups(xp, weights):
    groups = weights.reshape((-1, 32))
    scale = xp.max(xp.abs(groups), axis=1, keepdims=True) / 7
    return xp.clip(groups / scale, -7, 7).reshape(weights.shape), scale


def expert_router(xp, x, gate):
    shares = softmax(xp, x @ gate)
    return shares, xp.sum(xp.mean(shares, axis=0) ** 2)


def late_interaction(xp, query, documents):
    return xp.sum(xp.max(documents @ query.T, axis=1), axis=1)


def selective_scan(xp, x, steps, decay, b, c):
    state, outputs = 0 * x[0, :, None] * decay, []
    for t in range(x.shape[0]):
        state = xp.exp(steps[t, :, None] * decay) * state + (steps[t] * x[t])[:, None] * b[t]
        outputs.append(xp.sum(state * c[t], axis=1))
    return xp.stack(outputs)


def tensors(*shapes, scale=1.0):
    return lambda rng: tuple(normal(rng, shape, f32, scale) for shape in shapes)


WORKLOADS = {
    "rotary_embedding": Workload(rotary_embedding, tensors((8, 12, 512, 64), (512, 32))),
    "causal_attention": Workload(causal_attention, tensors(*[(4, 8, 256, 64)] * 3, (256, 256))),
    "decode_step": Workload(decode_step, tensors((4, 16, 1, 64), *[(4, 16, 1024, 64)] * 2)),
    "embed_tokens": Workload(
        embed_tokens, lambda r: (*tensors((20_000, 384), (512, 384), 384)(r), r.integers(0, 20_000, (16, 512)))
    ),
    "feed_forward": Workload(feed_forward, tensors((8, 256, 128), 128, (128, 512), (512, 128), scale=0.3)),
    "distillation_loss": Workload(distillation_loss, lambda r: tuple(normal(r, (2, 32, 32_000))), wrt=(0,)),
    "quantize_groups": Workload(quantize_groups, tensors((2048, 2048))),
    "expert_router": Workload(expert_router, tensors((8192, 512), (512, 16), scale=0.2)),
    "late_interaction": Workload(late_interaction, tensors((32, 128), (300, 100, 128))),
    "selective_scan": Workload(
        selective_scan,
        lambda r: (
            normal(r, (32, 4096), f32),
            r.random((32, 4096), f32),
            -r.random((4096, 16), f32),
            *tensors((32, 16), (32, 16))(r),
        ),
    ),
}

"""A small transformer, which stands for large programs: what matters is how long it takes to compile."""

import numpy as np

from .workloads import Workload

WIDTH, TOKENS, BATCH, HEADS, VOCABULARY = 32, 8, 64, 4, 50


def normalized(xp, x, gain, bias):
    centred = x - xp.mean(x, axis=-1, keepdims=True)
    return centred / xp.sqrt(xp.mean(centred**2, axis=-1, keepdims=True) + 1e-5) * gain + bias


def softmax(xp, x):
    e = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return e / xp.sum(e, axis=-1, keepdims=True)


def block(xp, layer, x):
    batch, tokens, width = x.shape
    h = normalized(xp, x, *layer["norm1"])
    q, k, v = ((h @ w).reshape(batch, tokens, HEADS, -1).transpose(0, 2, 1, 3) for w in layer["attention"])
    scores = xp.where(np.tri(tokens, dtype=bool), q @ k.transpose(0, 1, 3, 2) / (width / HEADS) ** 0.5, -1e9)
    x = x + (softmax(xp, scores) @ v).transpose(0, 2, 1, 3).reshape(x.shape) @ layer["out"]
    h = normalized(xp, x, *layer["norm2"]) @ layer["up"] + layer["up_bias"]
    return x + (0.5 * h * (1 + xp.tanh(0.7978845608 * (h + 0.044715 * h**3)))) @ layer["down"]


def block_loss(xp, layer, x):
    return xp.mean(block(xp, layer, x) ** 2)


def gpt(xp, model, tokens):
    x = model["tokens"][tokens] + model["positions"]
    for layer in model["layers"]:
        x = block(xp, layer, x)
    return softmax(xp, normalized(xp, x, *model["norm"]) @ model["tokens"].T)


def weights(rng, *shape):
    return rng.standard_normal(shape, np.float32) / shape[0] ** 0.5


def new_layer(rng):
    layer = {name: [1 + weights(rng, WIDTH), weights(rng, WIDTH)] for name in ("norm1", "norm2")}
    layer |= {"attention": [weights(rng, WIDTH, WIDTH) for _ in range(3)], "out": weights(rng, WIDTH, WIDTH)}
    shapes = {"up": (WIDTH, 4 * WIDTH), "up_bias": (4 * WIDTH,), "down": (4 * WIDTH, WIDTH)}
    return layer | {name: weights(rng, *shape) for name, shape in shapes.items()}


def block_inputs(rng):
    return new_layer(rng), rng.standard_normal((BATCH, TOKENS, WIDTH), np.float32)


def gpt_inputs(rng):
    model = {"tokens": weights(rng, VOCABULARY, WIDTH), "positions": weights(rng, TOKENS, WIDTH)}
    model |= {"layers": [new_layer(rng) for _ in range(3)], "norm": new_layer(rng)["norm1"]}
    return model, rng.integers(0, VOCABULARY, (BATCH, TOKENS))


LARGE = {"block_gradient": Workload(block_loss, block_inputs, wrt=(0,)), "gpt_forward": Workload(gpt, gpt_inputs)}

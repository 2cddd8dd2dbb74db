"""Two of the examples, as a JAX user would write them. They do not import the examples, which import fusedflow."""

import tempfile

import jax
import jax.numpy as jnp
import numpy as np

GROUPS, ROWS, DRAWS, LEAPS, STEP = 20, 1000, 1000, 16, 0.07
TOKENS, VOCABULARY, WIDTH, HEADS, BATCH, STEPS = 8, 16, 32, 4, 64, 300


def log_density(theta, group, x, y):
    intercepts, slopes = theta[:2, None] + jnp.exp(theta[2:4, None]) * theta[4:].reshape(2, GROUPS)
    logits = intercepts[group] + slopes[group] * x
    return jnp.sum(y * logits - jnp.logaddexp(0, logits)) - 0.5 * jnp.sum(theta**2)


@jax.jit
def sample(theta, data, momenta, uniforms):
    def leap(_, state):
        position, _, force, momentum = state
        momentum += STEP / 2 * force
        density, force = jax.value_and_grad(log_density)(position := position + STEP * momentum, *data)
        return position, density, force, momentum + STEP / 2 * force

    def draw(state, noise):
        *new, momentum = jax.lax.fori_loop(0, LEAPS, leap, (*state, noise[0]))
        is_accepted = jnp.log(noise[1]) < 0.5 * (noise[0] @ noise[0] - momentum @ momentum) - state[1] + new[1]
        state = [jnp.where(is_accepted, *pair) for pair in zip(new, state, strict=True)]
        return state, (state[0], is_accepted)

    return jax.lax.scan(draw, [theta, *jax.value_and_grad(log_density)(theta, *data)], (momenta, uniforms))[1]


def hamiltonian_monte_carlo():
    """NumPy draws the noise beforehand, which spares JAX from compiling its generator."""
    jax.config.update("jax_enable_x64", True)
    rng, size = np.random.default_rng(0), 4 + 2 * GROUPS
    effects, group = rng.normal([[0.5], [-1]], 0.5, (2, GROUPS)), rng.integers(GROUPS, size=ROWS)
    x = rng.normal(size=ROWS)
    data = group, x, (rng.random(ROWS) < 1 / (1 + np.exp(-effects[0, group] - effects[1, group] * x))) * 1.0
    assert np.asarray(sample(np.zeros(size), data, rng.normal(size=(DRAWS, size)), rng.random(DRAWS))[1]).mean() > 0.6


def normalized(x):
    return x / jnp.sqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-5)


def logits(w, tokens):
    x = w["tokens"][tokens] + w["places"]
    q, k, v = (normalized(x) @ w["attend"]).reshape(len(x), TOKENS, 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
    x += (jax.nn.softmax(q @ k.mT / (WIDTH / HEADS) ** 0.5) @ v).transpose(0, 2, 1, 3).reshape(x.shape) @ w["mix"]
    x += jax.nn.relu(normalized(x) @ w["up"]) @ w["down"]
    return normalized(x) @ w["out"]


def loss(w, tokens):
    return -jnp.mean(jnp.sum(jax.nn.log_softmax(logits(w, tokens)) * jax.nn.one_hot(tokens[:, ::-1], VOCABULARY), -1))


@jax.jit
def learn(state, step, tokens):
    rate, new = 3e-3 * jnp.sqrt(1 - 0.999**step) / (1 - 0.9**step), {}
    for name, g in jax.grad(loss)({name: parts[0] for name, parts in state.items()}, tokens).items():
        w, mean, square = state[name]
        mean, square = mean + 0.1 * (g - mean), square + 0.001 * (g * g - square)
        new[name] = [w - rate * mean / (jnp.sqrt(square) + 1e-7), mean, square]
    return new


@jax.jit
def predict(state, tokens):
    return logits({name: parts[0] for name, parts in state.items()}, tokens).argmax(axis=-1)


def transformer():
    """JAX has no batcher, so it is handed full batches."""
    shapes = {"tokens": (VOCABULARY, WIDTH), "places": (TOKENS, WIDTH), "attend": (WIDTH, 3 * WIDTH)}
    shapes |= {"mix": (WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH), "out": (WIDTH, VOCABULARY)}
    rng = np.random.default_rng(0)
    state = {
        name: [rng.standard_normal(shape, np.float32) / shape[0] ** 0.5, *np.zeros((2, *shape), np.float32)]
        for name, shape in shapes.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        for first in (1, 1 + STEPS // 2):
            if first > 1:
                with np.load(f"{folder}/model.npz") as saved:
                    state = {name: list(parts) for name, parts in saved.items()}
            for step, tokens in enumerate(rng.integers(VOCABULARY, size=(STEPS // 2, BATCH, TOKENS)), first):
                state = learn(state, step, tokens)
            np.savez(f"{folder}/model.npz", **state)
    requests = rng.integers(VOCABULARY, size=(8, 16, TOKENS))
    assert np.mean([np.asarray(predict(state, batch)) for batch in requests] == requests[..., ::-1]) > 0.99

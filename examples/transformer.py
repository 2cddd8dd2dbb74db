"""A small transformer learns to reverse a sequence. It is trained, resumed from a checkpoint, and served in batches."""

import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import fusedflow as ff

TOKENS, VOCABULARY, WIDTH, HEADS, BATCH, STEPS = 8, 16, 32, 4, 64, 300
SHAPES = {"tokens": (VOCABULARY, WIDTH), "places": (TOKENS, WIDTH), "attend": (WIDTH, 3 * WIDTH), "mix": (WIDTH, WIDTH)}
SHAPES |= {"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH), "out": (WIDTH, VOCABULARY)}


def normalized(x):
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-5)


def logits(w, tokens):
    x = w["tokens"][tokens] + w["places"]
    q, k, v = (normalized(x) @ w["attend"]).reshape(len(x), TOKENS, 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
    scores = q @ k.mT / (WIDTH / HEADS) ** 0.5
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    x = x + (weights / weights.sum(axis=-1, keepdims=True) @ v).transpose(0, 2, 1, 3).reshape(x.shape) @ w["mix"]
    x = x + np.maximum(normalized(x) @ w["up"], 0) @ w["down"]
    return normalized(x) @ w["out"]


def loss(w, tokens):
    z = logits(w, tokens)
    is_wanted = tokens[:, ::-1, None] == np.arange(VOCABULARY)
    return np.mean(np.log(np.exp(z).sum(axis=-1)) - np.where(is_wanted, z, 0).sum(axis=-1))


def first_weights(rng):
    return {name: rng.standard_normal(shape, np.float32) / shape[0] ** 0.5 for name, shape in SHAPES.items()}


class Model:
    def __init__(self, rng):
        self.weights = {name: ff.Variable(value) for name, value in first_weights(rng).items()}
        self.adam = ff.optimizers.Adam(3e-3)
        self.saver = ff.Saver({"weights": self.weights, "adam": self.adam})

    @ff.function
    def learn(self, tokens):
        value, gradients = ff.value_and_grad(loss)(self.weights, tokens)
        self.adam.apply_gradients([(gradients[name], variable) for name, variable in self.weights.items()])
        return value

    @ff.nondifferentiable_batch_function(
        allowed_batch_sizes=[16], input_signature=[ff.TensorSpec((None, TOKENS), np.int64)]
    )
    def predict(self, tokens):
        return logits(self.weights, tokens).argmax(axis=-1)


def trained(rng, folder):
    """Takes half of the steps, and then the rest as a new process would."""
    for _ in range(2):
        model = Model(rng)
        if latest := ff.latest_checkpoint(folder):
            model.saver.restore(None, latest)
        for tokens in rng.integers(VOCABULARY, size=(STEPS // 2, BATCH, TOKENS)):
            model.learn(tokens)
        model.saver.save(None, f"{folder}/model", global_step=int(model.adam.iterations))
    return model


def main():
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        model = trained(rng, folder)
    requests = rng.integers(VOCABULARY, size=(128, 1, TOKENS))
    with ThreadPoolExecutor(16) as clients:
        accuracy = np.mean(list(clients.map(model.predict, requests)) == requests[..., ::-1])
    stats = model.predict.stats()
    print(f"After {int(model.adam.iterations)} steps, {accuracy:.1%} of the tokens are right.")
    print(f"{stats.calls} calls took {stats.batches} batches, and the median one {1000 * stats.latency():.1f} ms.")
    assert accuracy > 0.99
    assert int(model.adam.iterations) == STEPS


if __name__ == "__main__":
    main()

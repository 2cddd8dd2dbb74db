"""Synchronous data-parallel training, with a parameter server and two workers.

Each worker keeps a shard of the data and takes the gradient on it. The server averages these, and updates the weights.
"""

import numpy as np

import fusedflow as ff

WORKERS, FEATURES, HIDDEN, STEPS = 2, 16, 32, 60


def make_data(rows=2048):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, FEATURES))
    return x, np.sin(x[:, 0]) + x[:, 1] * x[:, 2]


def loss_of(weights, x, y):
    hidden, output = weights
    return np.mean((np.tanh(x @ hidden) @ output - y) ** 2)


def build(devices):
    """`devices` names the server, and then each worker."""
    (server, *workers), rng = devices, np.random.default_rng(1)
    with ff.Graph().as_default() as graph:
        with ff.device(server):
            weights = [ff.Variable(0.3 * rng.standard_normal(shape)) for shape in ((FEATURES, HIDDEN), HIDDEN)]
        losses = []
        for worker, x, y in zip(workers, *(np.split(array, len(workers)) for array in make_data()), strict=True):
            with ff.device(worker):
                shard = [ff.Variable(array, trainable=False) for array in (x, y)]
                losses.append(loss_of(weights, *shard))
        with ff.device(server):
            loss = sum(losses) / len(losses)
            # Each gradient op runs where its forward op does, and each update where its variable lives.
            step = ff.optimizers.Adam(0.02).minimize(loss)
        return graph, ff.global_variables_initializer(), step, loss, weights


def train(cluster, devices):
    graph, initializer, step, loss, weights = build(devices)
    with ff.Session(cluster, graph) as session:
        session.run(initializer)
        losses = [session.run([step, loss])[1] for _ in range(STEPS)]
        return losses, session.run(weights)


def main():
    with ff.Cluster.local({"ps": 1, "worker": WORKERS}) as cluster:
        losses, weights = train(cluster, ["/job:ps", *(f"/job:worker/task:{task}" for task in range(WORKERS))])
    _, alone = train(None, ["CPU:0"] * (1 + WORKERS))
    gap = max(np.abs(ours - theirs).max() for ours, theirs in zip(weights, alone, strict=True))
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}; the weights differ from one process's by {gap:.1e}")
    assert losses[-1] < losses[0] / 2
    assert gap < 1e-10


if __name__ == "__main__":
    main()

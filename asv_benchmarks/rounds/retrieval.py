"""Search and recommendation."""

from ..workloads import Workload, f32, normal


def bm25(xp, counts, lengths, rarity):
    damping = 1.2 * (0.25 + 0.75 * lengths / xp.mean(lengths))
    return xp.sum(rarity * counts * 2.2 / (counts + damping[:, None]), axis=1)


def tf_idf(xp, counts):
    rarity = xp.log(counts.shape[0] / (1 + xp.sum(xp.minimum(counts, 1), axis=0)))
    weights = xp.log1p(counts) * rarity
    return weights / xp.sqrt(xp.sum(weights**2, axis=1, keepdims=True))


def factorization_machine(xp, table, linear, features):
    vectors = table[features]
    pairs = xp.sum(xp.sum(vectors, axis=1) ** 2 - xp.sum(vectors**2, axis=1), axis=1) / 2
    return 1 / (1 + xp.exp(-xp.sum(linear[features], axis=1) - pairs))


def quantized_distances(xp, query, centroids, codes, parts):
    table = xp.sum((centroids - query[:, None]) ** 2, axis=-1)
    return xp.sum(table[parts, codes], axis=1)


def pooled_history(xp, history, mask, candidates):
    scores = xp.where(mask > 0.3, xp.sum(history * candidates[:, None], axis=-1), -1e9)
    weights = xp.exp(scores - xp.max(scores, axis=1, keepdims=True))
    return xp.sum(weights[..., None] * history, axis=1) / xp.sum(weights, axis=1, keepdims=True)


def cross_layers(xp, x, weights, biases):
    y = x
    for at in range(weights.shape[0]):
        y = x * (y @ weights[at])[:, None] + biases[at] + y
    return y


def upper_confidence(xp, features, inverse, weights):
    return features @ weights + 0.5 * xp.sqrt(xp.sum((features @ inverse) * features, axis=1))


def ranking_loss(xp, scores, relevance):
    gaps, margins = relevance[:, :, None] - relevance[:, None], scores[:, :, None] - scores[:, None]
    return xp.mean(xp.maximum(gaps, 0) * xp.log1p(xp.exp(-margins)))


def preference_loss(xp, users, items, who, liked, other):
    margin = xp.sum(users[who] * (items[liked] - items[other]), axis=1)
    return xp.mean(xp.log1p(xp.exp(-margin)))


def completion_loss(xp, users, items, ratings, seen):
    return xp.sum(seen * (users @ items.T - ratings) ** 2) + 0.1 * (xp.sum(users**2) + xp.sum(items**2))


def indices(rng, count, *shape):
    return rng.integers(0, count, shape)


WORKLOADS = {
    "bm25": Workload(
        bm25, lambda r: (r.poisson(1, (300_000, 12)).astype(f32), r.random(300_000, f32), r.random(12, f32))
    ),
    "tf_idf": Workload(tf_idf, lambda r: (r.poisson(0.3, (2000, 1500)).astype(f32),)),
    "factorization_machine": Workload(
        factorization_machine,
        lambda r: (normal(r, (50_000, 16), f32, 0.1), normal(r, 50_000, f32, 0.1), indices(r, 50_000, 10_000, 26)),
    ),
    "quantized_distances": Workload(
        quantized_distances,
        lambda r: (
            normal(r, (16, 8), f32),
            normal(r, (16, 256, 8), f32),
            indices(r, 256, 150_000, 16),
            r.permutation(16),
        ),
    ),
    "pooled_history": Workload(
        pooled_history,
        lambda r: (normal(r, (2000, 50, 32), f32), r.random((2000, 50), f32), normal(r, (2000, 32), f32)),
    ),
    "cross_layers": Workload(
        cross_layers, lambda r: (normal(r, (10_000, 200), f32), *normal(r, (2, 4, 200), f32, 0.05))
    ),
    "upper_confidence": Workload(
        upper_confidence, lambda r: (r.random((100_000, 20)), r.random((20, 20)), normal(r, 20))
    ),
    "ranking_loss": Workload(ranking_loss, lambda r: (normal(r, (500, 40), f32), r.random((500, 40), f32)), wrt=(0,)),
    "preference_loss": Workload(
        preference_loss, lambda r: (*normal(r, (2, 5000, 32), f32, 0.3), *indices(r, 5000, 3, 40_000)), wrt=(0, 1)
    ),
    "completion_loss": Workload(
        completion_loss,
        lambda r: (normal(r, (1500, 10)), normal(r, (1000, 10)), *r.random((2, 1500, 1000))),
        wrt=(0, 1),
    ),
}

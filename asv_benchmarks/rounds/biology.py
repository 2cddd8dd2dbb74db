"""Biology and medicine."""

from ..workloads import Workload, f32, normal


def normalize_counts(xp, counts):
    levels = xp.log1p(1e4 * counts / xp.sum(counts, axis=1, keepdims=True))
    mean = xp.mean(levels, axis=0)
    return levels, xp.mean((levels - mean) ** 2, axis=0) / mean


def association_scan(xp, genotypes, trait):
    centred = genotypes - xp.mean(genotypes, axis=1, keepdims=True)
    r = centred @ trait / xp.sqrt(xp.sum(centred**2, axis=1) * xp.sum(trait**2))
    return r / xp.sqrt(1 - r * r)


def motif_scores(xp, sequences, motif):
    length = sequences.shape[1] - motif.shape[0] + 1
    return xp.max(sum(sequences[:, at : at + length] @ motif[at] for at in range(motif.shape[0])), axis=1)


def neuron_step(xp, v, m, h, n):
    current = 120 * m**3 * h * (v - 50) + 36 * n**4 * (v + 77) + 0.3 * (v + 54.4)
    m = m + 0.01 * (0.1 * (v + 40) / (1 - xp.exp(-(v + 40) / 10)) * (1 - m) - 4 * xp.exp(-(v + 65) / 18) * m)
    h = h + 0.01 * (0.07 * xp.exp(-(v + 65) / 20) * (1 - h) - h / (1 + xp.exp(-(v + 35) / 10)))
    n = n + 0.01 * (0.01 * (v + 55) / (1 - xp.exp(-(v + 55) / 10)) * (1 - n) - 0.125 * xp.exp(-(v + 65) / 80) * n)
    return v + 0.01 * (10 - current), m, h, n


def epidemics(xp, contact, recovery):
    infected = 0.01 + 0 * contact
    susceptible, peak = 1 - infected, infected
    for _ in range(100):
        new = contact * susceptible * infected
        susceptible, infected = susceptible - new, infected + new - recovery * infected
        peak = xp.maximum(peak, infected)
    return susceptible, peak


def distance_agreement(xp, model, truth):
    ours, theirs = (xp.sqrt(xp.sum((x[:, None] - x) ** 2, axis=-1) + 1e-6) for x in (model, truth))
    is_near, error = xp.where(theirs < 1.5, 1 + 0 * theirs, 0), xp.abs(ours - theirs)
    return xp.sum(is_near / (1 + error**2), axis=1) / xp.sum(is_near, axis=1)


def bray_curtis(xp, abundances):
    a, b = abundances[:, None], abundances[None]
    return xp.sum(xp.abs(a - b), axis=-1) / xp.sum(a + b, axis=-1)


def prune_tree(xp, left, right, transitions):
    partial = (left @ transitions[0]) * (right @ transitions[1])
    scale = xp.max(partial, axis=-1, keepdims=True)
    return partial / scale, xp.sum(xp.log(scale))


def dose_response(xp, curves, doses, responses):
    low, high, middle, slope = (curves[:, at : at + 1] for at in range(4))
    return xp.sum((low + (high - low) / (1 + xp.exp(slope * (middle - doses))) - responses) ** 2)


def overlap_loss(xp, logits, labels):
    e = xp.exp(logits - xp.max(logits, axis=1, keepdims=True))
    p = e / xp.sum(e, axis=1, keepdims=True)
    return xp.mean(1 - 2 * xp.sum(p * labels, axis=(2, 3)) / xp.sum(p + labels, axis=(2, 3)))


WORKLOADS = {
    "normalize_counts": Workload(normalize_counts, lambda r: (r.poisson(1, (1500, 2000)).astype(f32),)),
    "association_scan": Workload(
        association_scan, lambda r: (r.integers(0, 3, (5000, 800)).astype(f32), normal(r, 800, f32))
    ),
    "motif_scores": Workload(motif_scores, lambda r: (r.random((1000, 500, 4), f32), normal(r, (10, 4), f32))),
    "neuron_step": Workload(neuron_step, lambda r: (r.uniform(-80, -56, 400_000), *r.random((3, 400_000)))),
    "epidemics": Workload(epidemics, lambda r: (0.5 * r.random(100_000), 0.2 * r.random(100_000))),
    "distance_agreement": Workload(distance_agreement, lambda r: tuple(normal(r, (2, 1200, 3)))),
    "bray_curtis": Workload(bray_curtis, lambda r: (r.random((300, 200)),)),
    "prune_tree": Workload(prune_tree, lambda r: (*r.random((2, 300_000, 4)), r.random((2, 4, 4)))),
    "dose_response": Workload(
        dose_response, lambda r: (r.random((50_000, 4)), normal(r, 11), r.random((50_000, 11))), wrt=(0,)
    ),
    "overlap_loss": Workload(
        overlap_loss, lambda r: (normal(r, (4, 5, 256, 256)), r.random((4, 5, 256, 256))), wrt=(0,)
    ),
}

"""Statistics and inference."""

from ..workloads import Workload, normal


def log_sum_exp(xp, x, axis):
    peak = xp.max(x, axis=axis, keepdims=True)
    return peak + xp.log(xp.sum(xp.exp(x - peak), axis=axis, keepdims=True))


def em_step(xp, data, means, variances):
    logp = -0.5 * xp.sum((data[:, None] - means) ** 2 / variances + xp.log(variances), axis=2)
    shares = xp.exp(logp - log_sum_exp(xp, logp, 1))
    mass = xp.sum(shares, axis=0)[:, None]
    return shares.T @ data / mass, shares.T @ data**2 / mass


def bootstrap_means(xp, data, picks):
    samples = data[picks]
    means = xp.mean(samples, axis=1, keepdims=True)
    return means, xp.sqrt(xp.mean((samples - means) ** 2, axis=1))


def matern_kernel(xp, a, b, lengths):
    distance = xp.sqrt(5 * xp.sum(((a[:, None] - b) / lengths) ** 2, axis=-1))
    return (1 + distance + distance**2 / 3) * xp.exp(-distance)


def welch_tests(xp, a, b):
    def moments(x):
        mean = xp.mean(x, axis=1, keepdims=True)
        return mean[:, 0], xp.sum((x - mean) ** 2, axis=1) / (x.shape[1] - 1) / x.shape[1]

    (mean_a, error_a), (mean_b, error_b) = moments(a), moments(b)
    return (mean_a - mean_b) / xp.sqrt(error_a + error_b)


def sinkhorn(xp, cost):
    plan = xp.exp(-cost / 0.1)
    for _ in range(10):
        plan = plan / xp.sum(plan, axis=1, keepdims=True)
        plan = plan / xp.sum(plan, axis=0, keepdims=True)
    return xp.sum(plan * cost)


def reweighted_step(xp, design, labels, beta):
    p = 1 / (1 + xp.exp(-(design @ beta)))
    return design.T @ (design * (p * (1 - p))[:, None]), design.T @ (labels - p)


def item_response(xp, ability, difficulty, slope, answers):
    logit = slope * (ability[:, None] - difficulty)
    return xp.sum(answers * logit - xp.log1p(xp.exp(logit)))


def cox_likelihood(xp, beta, covariates, events):
    risk = covariates @ beta
    return xp.sum(events * (risk - xp.log(xp.cumsum(xp.exp(risk), axis=0))))


def varying_intercepts(xp, intercepts, slope, group, x, y):
    residual = y - intercepts[group] - slope * x
    return -2.5 * xp.sum(xp.log1p(residual**2 / 4)) - 0.5 * xp.sum(intercepts**2)


def mutual_information(xp, counts):
    joint = counts / xp.sum(counts, axis=(1, 2), keepdims=True)
    apart = xp.sum(joint, axis=1, keepdims=True) * xp.sum(joint, axis=2, keepdims=True)
    return xp.sum(joint * xp.log(joint / apart), axis=(1, 2))


WORKLOADS = {
    "em_step": Workload(em_step, lambda r: (normal(r, (50_000, 5)), normal(r, (10, 5)), 0.5 + r.random((10, 5)))),
    "bootstrap_means": Workload(bootstrap_means, lambda r: (normal(r, 1000), r.integers(0, 1000, (2000, 1000)))),
    "matern_kernel": Workload(matern_kernel, lambda r: (normal(r, (1200, 6)), normal(r, (1000, 6)), 1 + r.random(6))),
    "welch_tests": Workload(welch_tests, lambda r: (normal(r, (40_000, 30)), normal(r, (40_000, 45)))),
    "sinkhorn": Workload(sinkhorn, lambda r: (r.random((700, 600)),)),
    "reweighted_step": Workload(
        reweighted_step, lambda r: (normal(r, (100_000, 20)), r.random(100_000), normal(r, 20, scale=0.2))
    ),
    "item_response": Workload(
        item_response, lambda r: (normal(r, 10_000), normal(r, 100), r.random(100), r.random((10_000, 100))), (0, 1, 2)
    ),
    "cox_likelihood": Workload(
        cox_likelihood, lambda r: (normal(r, 12, scale=0.2), normal(r, (200_000, 12)), r.random(200_000)), wrt=(0,)
    ),
    "varying_intercepts": Workload(
        varying_intercepts,
        lambda r: (normal(r, 500), normal(r, 1), r.integers(0, 500, 500_000), normal(r, 500_000), normal(r, 500_000)),
        wrt=(0, 1),
    ),
    "mutual_information": Workload(mutual_information, lambda r: (1 + r.random((5000, 16, 16)),)),
}

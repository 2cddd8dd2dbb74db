"""Robotics and control."""

from ..workloads import Workload, f32, normal


def arm_reach(xp, joints, links):
    angles = xp.cumsum(joints, axis=1)
    return xp.cos(angles) @ links, xp.sin(angles) @ links


def rollout_costs(xp, steering, start):
    x, y, heading, cost = start[0], start[1], start[2], 0
    for turn in range(steering.shape[0]):
        heading = heading + 0.1 * xp.tan(steering[turn])
        x, y = x + 0.1 * xp.cos(heading), y + 0.1 * xp.sin(heading)
        cost = cost + (x - 2) ** 2 + y**2 + 0.1 * steering[turn] ** 2
    return cost


def particle_weights(xp, particles, beacons, ranges):
    expected = xp.sqrt(xp.sum((particles[:, None] - beacons) ** 2, axis=-1))
    score = -xp.sum((expected - ranges) ** 2, axis=1) / 20
    weights = xp.exp(score - xp.max(score))
    return weights @ particles / xp.sum(weights)


def covariance_prediction(xp, covariance, transition, noise):
    return transition @ covariance @ xp.swapaxes(transition, 1, 2) + noise


def value_iteration(xp, value, reward):
    for _ in range(20):
        across = xp.maximum(xp.roll(value, 1, 0), xp.roll(value, -1, 0))
        value = reward + 0.95 * xp.maximum(across, xp.maximum(xp.roll(value, 1, 1), xp.roll(value, -1, 1)))
    return value


def depth_to_points(xp, depth, u, v, rotation):
    points = xp.stack([depth * (u - 320) / 525, depth * (v[:, None] - 240) / 525, depth], axis=-1)
    return points @ rotation.T


def frequency_response(xp, frequency, gains):
    real = gains[:, 0:1] - gains[:, 1:2] * frequency**2
    imaginary = gains[:, 2:3] * frequency
    return xp.max(-10 * xp.log10(real**2 + imaginary**2), axis=1), xp.min(xp.arctan2(imaginary, real), axis=1)


def occupancy_update(xp, odds, hits, misses):
    odds = xp.clip(odds + 0.85 * hits - 0.4 * misses, -5, 5)
    p = 1 / (1 + xp.exp(-odds))
    return odds, -xp.sum(p * xp.log(p) + (1 - p) * xp.log(1 - p))


def path_cost(xp, paths, obstacles):
    gaps = xp.sqrt(xp.sum((paths[:, :, None] - obstacles) ** 2, axis=-1))
    return xp.sum(xp.maximum(1 - gaps, 0) ** 2) + xp.sum((paths[:, 2:] - 2 * paths[:, 1:-1] + paths[:, :-2]) ** 2)


def clipped_policy_loss(xp, means, log_spread, actions, old, advantages):
    logp = -xp.sum(0.5 * ((actions - means) * xp.exp(-log_spread)) ** 2 + log_spread, axis=1)
    ratio = xp.exp(logp - old)
    return -xp.mean(xp.minimum(ratio * advantages, xp.clip(ratio, 0.8, 1.2) * advantages))


WORKLOADS = {
    "arm_reach": Workload(arm_reach, lambda r: (normal(r, (200_000, 7)), r.random(7))),
    "rollout_costs": Workload(rollout_costs, lambda r: (r.uniform(-0.5, 0.5, (30, 20_000)), r.random(3))),
    "particle_weights": Workload(
        particle_weights, lambda r: (normal(r, (100_000, 2)), normal(r, (16, 2)), 1 + r.random(16))
    ),
    "covariance_prediction": Workload(
        covariance_prediction, lambda r: (normal(r, (20_000, 6, 6)), normal(r, (20_000, 6, 6)), normal(r, (6, 6)))
    ),
    "value_iteration": Workload(value_iteration, lambda r: (r.random((600, 600), f32), r.random((600, 600), f32))),
    "depth_to_points": Workload(
        depth_to_points, lambda r: tuple(r.random(shape, f32) for shape in ((960, 1280), 1280, 960, (3, 3)))
    ),
    "frequency_response": Workload(frequency_response, lambda r: (3 * r.random(400), 0.1 + r.random((2000, 3)))),
    "occupancy_update": Workload(occupancy_update, lambda r: tuple(r.random((1400, 1400), f32) for _ in range(3))),
    "path_cost": Workload(path_cost, lambda r: (normal(r, (200, 200, 2)), normal(r, (30, 2))), wrt=(0,)),
    "clipped_policy_loss": Workload(
        clipped_policy_loss,
        lambda r: tuple(normal(r, shape, scale=0.2) for shape in ((65_536, 12), 12, (65_536, 12), 65_536, 65_536)),
        wrt=(0, 1),
    ),
}

"""Weather and climate."""

from ..workloads import Workload, f32, normal


def shallow_water(xp, h, u, v):
    for _ in range(20):
        u = u - 0.1 * (xp.roll(h, -1, 1) - h) + 0.01 * v
        v = v - 0.1 * (xp.roll(h, -1, 0) - h) - 0.01 * u
        h = h - 0.1 * (u - xp.roll(u, 1, 1) + v - xp.roll(v, 1, 0))
    return h, u, v


def lorenz_96(xp, x):
    def slope(x):
        return (xp.roll(x, -1, 1) - xp.roll(x, 2, 1)) * xp.roll(x, 1, 1) - x + 8

    k1 = slope(x)
    k2 = slope(x + 0.005 * k1)
    k3 = slope(x + 0.005 * k2)
    return x + 0.01 / 6 * (k1 + 2 * k2 + 2 * k3 + slope(x + 0.01 * k3))


def moist_potential_temperature(xp, temperature, humidity, pressure):
    vapour = humidity * 6.112 * xp.exp(17.67 * (temperature - 273.15) / (temperature - 29.65))
    mixing = 0.622 * vapour / (pressure[:, None, None] - vapour)
    return temperature * (1000 / pressure[:, None, None]) ** 0.286 * xp.exp(2490 * mixing / temperature)


def anomalies(xp, monthly, latitude):
    by_year = monthly.reshape((-1, 12, *monthly.shape[1:]))
    anomaly = by_year - xp.mean(by_year, axis=0)
    weight = xp.cos(latitude)[:, None]
    return xp.sum(anomaly * weight, axis=(2, 3)) / (xp.sum(weight) * monthly.shape[2])


def trends(xp, field, years):
    t = (years - xp.mean(years))[:, None, None]
    centred = field - xp.mean(field, axis=0)
    slope = xp.sum(t * centred, axis=0) / xp.sum(t * t)
    return slope, xp.sqrt(xp.mean((centred - slope * t) ** 2, axis=0))


def smagorinsky(xp, u, v):
    stretch = (u[:, 1:-1, 2:] - u[:, 1:-1, :-2]) - (v[:, 2:, 1:-1] - v[:, :-2, 1:-1])
    shear = (u[:, 2:, 1:-1] - u[:, :-2, 1:-1]) + (v[:, 1:-1, 2:] - v[:, 1:-1, :-2])
    flux = 0.04 * xp.sqrt(stretch**2 + shear**2) * shear
    return flux[:, 2:, 1:-1] - flux[:, :-2, 1:-1], flux[:, 1:-1, 2:] - flux[:, 1:-1, :-2]


def limited_advection(xp, q):
    jump = q[1:] - q[:-1]
    ahead, behind = jump[1:], jump[:-1]
    slope = xp.where(ahead * behind > 0, 2 * ahead * behind / (ahead + behind + 1e-30), 0)
    flux = 0.4 * (q[1:-1] + 0.3 * slope)
    return q[2:-1] - (flux[1:] - flux[:-1])


def outgoing_radiation(xp, temperature, depth):
    above = xp.exp(-xp.cumsum(depth, axis=0))
    return xp.sum(5.67e-8 * temperature[1:] ** 4 * (above[:-1] - above[1:]), axis=0)


def ensemble_score(xp, members, observed):
    spread = xp.mean(xp.abs(members[:, None] - members[None, :]), axis=(0, 1))
    return xp.mean(xp.abs(members - observed), axis=0) - spread / 2


def analysis_cost(xp, state, background, observed):
    increment = state - background
    curvature = increment[2:, 1:-1] + increment[:-2, 1:-1] + increment[1:-1, 2:] + increment[1:-1, :-2]
    curvature = curvature - 4 * increment[1:-1, 1:-1]
    return xp.sum(increment**2) + xp.sum(curvature**2) + xp.sum((state[::4, ::4] - observed) ** 2)


WORKLOADS = {
    "shallow_water": Workload(shallow_water, lambda r: tuple(normal(r, (512, 512)) for _ in range(3))),
    "lorenz_96": Workload(lorenz_96, lambda r: (normal(r, (20_000, 40)),)),
    "moist_potential_temperature": Workload(
        moist_potential_temperature,
        lambda r: (r.uniform(250, 300, (20, 181, 360)), r.random((20, 181, 360)), r.uniform(300, 1000, 20)),
    ),
    "anomalies": Workload(anomalies, lambda r: (normal(r, (360, 90, 180), f32), r.random(90, f32))),
    "trends": Workload(trends, lambda r: (normal(r, (60, 180, 360), f32), r.random(60, f32))),
    "smagorinsky": Workload(smagorinsky, lambda r: (normal(r, (30, 200, 300), f32), normal(r, (30, 200, 300), f32))),
    "limited_advection": Workload(limited_advection, lambda r: (normal(r, (1500, 1500)),)),
    "outgoing_radiation": Workload(
        outgoing_radiation, lambda r: (r.uniform(200, 300, (50, 30_000)), 0.1 * r.random((50, 30_000)))
    ),
    "ensemble_score": Workload(ensemble_score, lambda r: (normal(r, (20, 50_000), f32), normal(r, 50_000, f32))),
    "analysis_cost": Workload(
        analysis_cost, lambda r: (normal(r, (1200, 1200)), normal(r, (1200, 1200)), normal(r, (300, 300))), wrt=(0,)
    ),
}

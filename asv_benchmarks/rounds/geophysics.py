"""Earthquakes, reservoirs and surveys."""

import math

from ..workloads import Workload, f32, normal


def acoustic_step(xp, now, before, speed):
    def second(a, b, c, d, e):
        return (16 * (b + d) - a - e - 30 * c) / 12

    centre = now[2:-2, 2:-2]
    down = second(now[:-4, 2:-2], now[1:-3, 2:-2], centre, now[3:-1, 2:-2], now[4:, 2:-2])
    across = second(now[2:-2, :-4], now[2:-2, 1:-3], centre, now[2:-2, 3:-1], now[2:-2, 4:])
    return 2 * now - before + xp.pad(speed**2 * (down + across), 2)


def onset_trigger(xp, traces):
    energy = xp.cumsum(traces**2, axis=1)
    short, long = (energy[:, 500:] - energy[:, 450:-50]) / 50, (energy[:, 500:] - energy[:, :-500]) / 500
    return xp.max(short / long, axis=1)


def locate_event(xp, grid, stations, arrivals):
    travel = xp.sqrt(xp.sum((grid[:, None] - stations) ** 2, axis=2)) / 5.8
    residual = arrivals - travel
    return xp.sum(xp.abs(residual - xp.mean(residual, axis=1, keepdims=True)), axis=1)


def gravity_misfit(xp, density, cells, sites, observed):
    offsets = cells - sites[:, None]
    pull = offsets[:, :, 2] / xp.sum(offsets**2, axis=2) ** 1.5
    return xp.sum((pull @ density - observed) ** 2) + 0.1 * xp.sum((density[1:] - density[:-1]) ** 2)


def semblance(xp, gathers):
    stacked, power = xp.sum(gathers, axis=1) ** 2, xp.sum(gathers**2, axis=1)

    def smoothed(x):
        return x[:, :-4] + x[:, 1:-3] + x[:, 2:-2] + x[:, 3:-1] + x[:, 4:]

    return smoothed(stacked) / (gathers.shape[1] * smoothed(power) + 1e-6)


def reflectivity(xp, fast, slow, density, angles):
    def contrast(x):
        return (2 * (x[:, 1:] - x[:, :-1]) / (x[:, 1:] + x[:, :-1]))[:, :, None]

    ratio, sines = ((slow[:, 1:] / fast[:, 1:]) ** 2)[:, :, None], xp.sin(angles) ** 2
    shear = 4 * ratio * sines
    return 0.5 * (1 - shear) * contrast(density) + contrast(fast) / (2 * (1 - sines)) - shear * contrast(slow)


def darcy_residual(xp, pressure, permeability):
    def flux(p, q, k, m):
        return 2 * k * m / (k + m) * (q - p)

    down = flux(pressure[:-1], pressure[1:], permeability[:-1], permeability[1:])
    across = flux(pressure[:, :-1], pressure[:, 1:], permeability[:, :-1], permeability[:, 1:])
    residual = down[1:, 1:-1] - down[:-1, 1:-1] + across[1:-1, 1:] - across[1:-1, :-1]
    return residual, xp.max(xp.abs(residual))


def hazard_curves(xp, distances, magnitudes, rates, levels):
    median = 0.9 * magnitudes - 1.3 * xp.log(xp.sqrt(distances**2 + 36)) - 0.003 * distances - 3
    exceeds = 1 / (1 + xp.exp(1.7 * (xp.log(levels) - median[:, :, None]) / 0.6))
    return 1 - xp.exp(-50 * xp.sum(rates[:, None] * exceeds, axis=1))


def aftershock_likelihood(xp, parameters, times, magnitudes):
    background, productivity, growth, delay, decay = (xp.exp(parameters[i]) for i in range(5))
    since = times[:, None] - times
    weights = productivity * xp.exp(growth * magnitudes)
    triggered = xp.where(since > 0, weights * (xp.abs(since) + delay) ** (-1 - decay), 0.0)
    return background * times[-1] + xp.sum(weights) - xp.sum(xp.log(background + xp.sum(triggered, axis=1)))


def hillshade(xp, height):
    east, south = (height[1:-1, 2:] - height[1:-1, :-2]) / 60, (height[2:, 1:-1] - height[:-2, 1:-1]) / 60
    slope, aspect = xp.arctan(xp.sqrt(east**2 + south**2)), xp.arctan2(south, -east)
    return 255 * (math.cos(0.8) * xp.cos(slope) + math.sin(0.8) * xp.sin(slope) * xp.cos(2.4 - aspect))


WORKLOADS = {
    "acoustic_step": Workload(
        acoustic_step, lambda r: (*normal(r, (2, 1204, 2004), f32), 0.3 * r.random((1200, 2000), f32))
    ),
    "onset_trigger": Workload(onset_trigger, lambda r: (normal(r, (200, 12_000)),)),
    "locate_event": Workload(
        locate_event, lambda r: (100 * r.random((64_000, 3)), 100 * r.random((40, 3)), 20 * r.random(40))
    ),
    "gravity_misfit": Workload(
        gravity_misfit,
        lambda r: (r.random(4000), 1 + r.random((4000, 3)), r.random((500, 3)), r.random(500)),
        wrt=(0,),
    ),
    "semblance": Workload(semblance, lambda r: (normal(r, (100, 48, 1500), f32),)),
    "reflectivity": Workload(reflectivity, lambda r: (*(2 + r.random((3, 300, 800))), 0.6 * r.random(12))),
    "darcy_residual": Workload(darcy_residual, lambda r: (r.random((1200, 1200)), r.lognormal(0, 1, (1200, 1200)))),
    "hazard_curves": Workload(
        hazard_curves,
        lambda r: (200 * r.random((400, 300)), 5 + 3 * r.random(300), 1e-3 * r.random(300), 0.01 + r.random(20)),
    ),
    "aftershock_likelihood": Workload(
        aftershock_likelihood,
        lambda r: (normal(r, 5, scale=0.3), r.random(1200).cumsum(), r.exponential(0.4, 1200)),
        wrt=(0,),
    ),
    "hillshade": Workload(hillshade, lambda r: (100 * r.random((1500, 1500), f32),)),
}

"""Hydrology: rainfall, soil, rivers and aquifers."""

import math

from ..workloads import Workload, f32


def reference_evaporation(xp, temperature, humidity, wind, radiation):
    saturation = 0.6108 * xp.exp(17.27 * temperature / (temperature + 237.3))
    slope = 4098 * saturation / (temperature + 237.3) ** 2
    drying = 0.066 * 900 / (temperature + 273) * wind * saturation * (1 - humidity)
    return xp.sum((0.408 * slope * radiation + drying) / (slope + 0.066 * (1 + 0.34 * wind)), axis=0)


def soil_water_step(xp, head, alpha, n, conductivity):
    m = 1 - 1 / n
    saturation = (1 + (alpha * xp.abs(head)) ** n) ** -m
    k = conductivity * xp.sqrt(saturation) * (1 - (1 - saturation ** (1 / m)) ** m) ** 2
    flux = -0.5 * (k[:, 1:] + k[:, :-1]) * ((head[:, 1:] - head[:, :-1]) / 0.05 - 1)
    return saturation[:, 1:-1] - 0.01 * (flux[:, 1:] - flux[:, :-1])


def bucket_calibration(xp, capacity, recession, rain, observed):
    soil, error = 0.5 * capacity, 0.0
    for day in range(14):
        soil = soil + rain[day] * (1 - (soil / capacity) ** 2)
        runoff = recession * soil
        soil = soil - runoff - 2 * xp.tanh(soil / capacity)
        error = error + xp.mean((runoff - observed[day]) ** 2)
    return error


def flood_step(xp, depth, bed, roughness):
    level = depth + bed

    def flux(upper, lower, water, n):
        fall = (upper - lower) / 10
        return water ** (5 / 3) * fall / (n * xp.sqrt(xp.abs(fall) + 1e-4))

    east = flux(level[:, :-1], level[:, 1:], (depth[:, :-1] + depth[:, 1:]) / 2, roughness[:, 1:])
    south = flux(level[:-1], level[1:], (depth[:-1] + depth[1:]) / 2, roughness[1:])
    gained = east[1:-1, :-1] - east[1:-1, 1:] + south[:-1, 1:-1] - south[1:, 1:-1]
    return xp.maximum(depth[1:-1, 1:-1] + 0.01 * gained, 0.0)


def flow_directions(xp, terrain):
    rows, columns = terrain.shape
    drops = [
        (terrain[1:-1, 1:-1] - terrain[1 + i : rows - 1 + i, 1 + j : columns - 1 + j]) / math.hypot(i, j)
        for i in (-1, 0, 1)
        for j in (-1, 0, 1)
        if i or j
    ]
    return xp.argmax(xp.stack(drops), axis=0), xp.max(xp.stack(drops), axis=0)


def gauge_interpolation(xp, cells, gauges, rain):
    weights = 1 / (xp.sum((cells[:, None] - gauges) ** 2, axis=2) + 1e-3)
    return (weights @ rain) / xp.sum(weights, axis=1, keepdims=True)


def efficiency_scores(xp, simulated, observed):
    mean, spread = xp.mean(simulated, axis=1), xp.sum((observed - xp.mean(observed)) ** 2)
    departures = simulated - mean[:, None]
    variation = xp.sum(departures**2, axis=1)
    correlation = xp.sum(departures * (observed - xp.mean(observed)), axis=1) / xp.sqrt(variation * spread)
    misses = (correlation - 1) ** 2 + (xp.sqrt(variation / spread) - 1) ** 2 + (mean / xp.mean(observed) - 1) ** 2
    return 1 - xp.sqrt(misses), 1 - xp.sum((simulated - observed) ** 2, axis=1) / spread


def flood_frequency(xp, parameters, maxima):
    location, scale, shape = parameters[:, :1], xp.exp(parameters[:, 1:2]), 0.1 + 0.1 * parameters[:, 2:]
    reduced = xp.log1p(shape * (maxima - location) / scale) / shape
    return xp.sum(xp.log(scale) + (1 + shape) * reduced + xp.exp(-reduced))


def storm_depths(xp, reflectivity):
    rates = (10 ** (reflectivity / 10) / 200) ** 0.625
    totals = xp.cumsum(rates, axis=0) / 12
    return xp.max(totals[12:] - totals[:-12], axis=0), totals[-1]


def plume(xp, x, y, sources, ages):
    along, across = x[None, :, None] - sources[:, 0] - 0.3 * ages, y[:, None, None] - sources[:, 1]
    spread = along**2 / (4 * 2.0 * ages) + across**2 / (4 * 0.2 * ages)
    return xp.sum(sources[:, 2] / (8 * ages) * xp.exp(-spread - 0.001 * ages), axis=2)


WORKLOADS = {
    "reference_evaporation": Workload(
        reference_evaporation, lambda r: tuple(most * r.random((365, 60, 80), f32) for most in (30, 1, 6, 20))
    ),
    "soil_water_step": Workload(
        soil_water_step, lambda r: (-0.2 - 3 * r.random((8000, 40)), *1.3 + r.random((3, 8000, 1)))
    ),
    "bucket_calibration": Workload(
        bucket_calibration,
        lambda r: (100 + 200 * r.random(30_000), r.random(30_000) / 10, *10 * r.random((2, 14, 30_000))),
        wrt=(0, 1),
    ),
    "flood_step": Workload(
        flood_step, lambda r: (r.random((700, 900)), 5 * r.random((700, 900)), 0.03 + r.random((700, 900)) / 20)
    ),
    "flow_directions": Workload(flow_directions, lambda r: (100 * r.random((1000, 1000), f32),)),
    "gauge_interpolation": Workload(
        gauge_interpolation, lambda r: (100 * r.random((25_000, 2)), 100 * r.random((90, 2)), r.random((90, 24)))
    ),
    "efficiency_scores": Workload(efficiency_scores, lambda r: (r.random((600, 3652)), r.random(3652))),
    "flood_frequency": Workload(
        flood_frequency, lambda r: (r.random((12_000, 3)), 5 * r.random((12_000, 60))), wrt=(0,)
    ),
    "storm_depths": Workload(storm_depths, lambda r: (50 * r.random((72, 160, 160), f32),)),
    "plume": Workload(
        plume, lambda r: (200 * r.random(400), 50 * r.random(150), 40 * r.random((30, 3)), 100 + 400 * r.random(30))
    ),
}

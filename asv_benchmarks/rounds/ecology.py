"""Ecology: populations, communities, habitats and ecosystems."""

from ..workloads import Workload, f32, normal


def occupancy_likelihood(xp, slopes, detection, habitat, effort, seen):
    occupied = 1 / (1 + xp.exp(-(habitat @ slopes)))
    chance = 1 / (1 + xp.exp(-detection[0] - detection[1] * effort))
    history = xp.exp(xp.sum(xp.log(xp.where(seen > 0, chance, 1 - chance)), axis=1))
    return -xp.sum(xp.log(occupied * history + (1 - occupied) * (1 - xp.max(seen, axis=1))))


def competition(xp, abundance, growth, interactions):
    for _ in range(5):
        abundance = abundance * xp.exp(0.1 * growth * (1 - abundance @ interactions))
    return abundance


def diversity(xp, counts):
    shares = counts / xp.sum(counts, axis=1, keepdims=True)
    shannon = -xp.sum(xp.where(shares > 0, shares * xp.log(shares + 1e-300), 0.0), axis=1)
    return xp.exp(shannon), 1 / xp.sum(shares**2, axis=1), xp.sum(xp.minimum(counts, 1.0), axis=1)


def stage_projection(xp, stages, survival, fecundity):
    for year in range(6):
        crowding = 1 / (1 + xp.sum(stages, axis=1, keepdims=True) / 500)
        born = xp.sum(stages * fecundity, axis=1, keepdims=True) * crowding
        stages = xp.concatenate([born, stages[:, :-1] * survival[year]], axis=1)
    return stages


def patch_connectivity(xp, places, areas, occupied):
    distances = xp.sqrt(xp.sum((places[:, None] - places) ** 2, axis=2))
    immigrants = xp.sum(xp.exp(-0.5 * distances) * occupied * xp.sqrt(areas), axis=1)
    colonized = immigrants**2 / (immigrants**2 + 4)
    return colonized / (colonized + xp.minimum(0.3 / areas**0.8, 1.0) * (1 - colonized))


def canopy_photosynthesis(xp, light, temperature, leaf_area, depths):
    absorbed = 0.5 * light[:, None] * xp.exp(-0.5 * leaf_area[:, None] * depths)
    capacity = (25 * 2 ** ((temperature - 25) / 10) / (1 + xp.exp(0.3 * (temperature - 36))))[:, None]
    both = 0.08 * absorbed + capacity
    rate = (both - xp.sqrt(both**2 - 0.224 * absorbed * capacity)) / 1.4
    return leaf_area * xp.mean(rate - 0.015 * capacity, axis=1)


def dryland_patterns(xp, water, plants):
    for _ in range(2):
        uptake = water * plants**2
        around = xp.roll(plants, 1, 0) + xp.roll(plants, -1, 0) + xp.roll(plants, 1, 1) + xp.roll(plants, -1, 1)
        water = water + 0.01 * (2 - water - uptake + 20 * (xp.roll(water, -1, 1) - water))
        plants = plants + 0.01 * (uptake - 0.45 * plants + around - 4 * plants)
    return water, plants


def climate_niches(xp, climate, optima, tolerances):
    suitability = xp.exp(-0.5 * xp.sum(((climate[:, None, :] - optima) / tolerances) ** 2, axis=2))
    return xp.sum(suitability, axis=1), xp.mean(suitability, axis=0)


def step_selection(xp, preferences, covariates):
    scores = xp.sum(covariates * preferences, axis=2)
    return xp.sum(xp.log(xp.sum(xp.exp(scores), axis=1)) - scores[:, 0])


def forest_growth(xp, diameters, species, traits):
    heights = traits[species, 0] * 40 * (1 - xp.exp(-0.03 * diameters))
    basal = 7.85e-5 * diameters**2
    shading = xp.sum(xp.where(heights[:, None, :] > heights[:, :, None], basal[:, None, :], 0.0), axis=2)
    grown = diameters + traits[species, 1] * xp.sqrt(diameters) * xp.exp(-0.2 * shading)
    return grown, xp.sum(0.0673 * (traits[species, 2] * grown**2 * heights) ** 0.976, axis=1)


WORKLOADS = {
    "occupancy_likelihood": Workload(
        occupancy_likelihood,
        lambda r: (
            normal(r, 6, scale=0.3),
            normal(r, 2),
            normal(r, (60_000, 6)),
            r.random((60_000, 5)),
            1.0 * (r.random((60_000, 5)) < 0.2),
        ),
        wrt=(0, 1),
    ),
    "competition": Workload(competition, lambda r: (r.random((6000, 24)), 0.5 + r.random(24), r.random((24, 24)) / 10)),
    "diversity": Workload(diversity, lambda r: (1.0 * r.poisson(0.8, (5000, 300)),)),
    "stage_projection": Workload(
        stage_projection, lambda r: (50 * r.random((40_000, 12)), r.random((6, 40_000, 11)), r.random(12))
    ),
    "patch_connectivity": Workload(
        patch_connectivity, lambda r: (60 * r.random((1500, 2)), 0.1 + r.random(1500), 1.0 * (r.random(1500) < 0.5))
    ),
    "canopy_photosynthesis": Workload(
        canopy_photosynthesis, lambda r: (*(most * r.random(120_000) for most in (1800, 35, 6)), r.random(10))
    ),
    "dryland_patterns": Workload(dryland_patterns, lambda r: tuple(2 * r.random((2, 800, 800)))),
    "climate_niches": Workload(
        climate_niches, lambda r: (normal(r, (25_000, 7), f32), normal(r, (80, 7), f32), 1 + r.random((80, 7), f32))
    ),
    "step_selection": Workload(
        step_selection, lambda r: (normal(r, 9, scale=0.3), normal(r, (15_000, 21, 9))), wrt=(0,)
    ),
    "forest_growth": Workload(
        forest_growth,
        lambda r: (5 + 60 * r.random((1500, 60)), r.integers(0, 30, (1500, 60)), 0.4 + r.random((30, 3)) / 2),
    ),
}

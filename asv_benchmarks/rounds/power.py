"""Power engineering: networks, generation, storage and markets."""

import math

from ..workloads import Workload, f32, normal


def power_mismatch(xp, angles, voltages, conductance, susceptance, real, reactive):
    gaps = angles[:, None] - angles
    p = voltages * xp.sum(voltages * (conductance * xp.cos(gaps) + susceptance * xp.sin(gaps)), axis=1)
    q = voltages * xp.sum(voltages * (conductance * xp.sin(gaps) - susceptance * xp.cos(gaps)), axis=1)
    return xp.sum((p - real) ** 2 + (q - reactive) ** 2)


def line_losses(xp, voltages, starts, ends, admittance):
    drop = voltages[:, starts] - voltages[:, ends]
    return xp.sum(xp.real(drop * xp.conj(drop * admittance)), axis=1)


def outage_screening(xp, flows, factors, limits):
    loading = xp.abs(flows[:, None] + factors * flows) / limits[:, None]
    return xp.max(loading, axis=0), xp.sum(xp.maximum(loading - 1, 0.0) ** 2, axis=0)


def wake_deficits(xp, east, north, directions):
    dx, dy = east[:, None] - east, north[:, None] - north
    cos, sin = xp.cos(directions)[:, None, None], xp.sin(directions)[:, None, None]
    downwind, across = dx * cos + dy * sin, dy * cos - dx * sin
    width = 0.04 * xp.maximum(downwind, 0.0) + 45
    deficit = xp.where(downwind > 1, (1 - xp.sqrt(1 - 1600 / width**2)) * xp.exp(-0.5 * (across / width) ** 2), 0.0)
    return xp.mean((1 - xp.sqrt(xp.sum(deficit**2, axis=2))) ** 3, axis=0)


def solar_yield(xp, beam, diffuse, air, zenith, azimuth, tilts):
    tilt = tilts[:, None]
    incidence = xp.cos(zenith) * xp.cos(tilt) + xp.sin(zenith) * xp.sin(tilt) * xp.cos(azimuth - math.pi)
    light = beam * xp.maximum(incidence, 0.0) + diffuse * (1 + xp.cos(tilt)) / 2
    cell = air + 0.03 * light
    return xp.sum(xp.minimum(light * (1 - 0.004 * (cell - 25)), 850.0), axis=1)


def battery_dispatch(xp, surplus, capacity):
    charge, imported = 0.5 * capacity, 0 * capacity
    for hour in range(24):
        wanted = xp.clip(surplus[:, hour], -3.0, 3.0)
        new = xp.minimum(xp.maximum(charge + xp.where(wanted > 0, 0.95 * wanted, wanted / 0.95), 0.0) / capacity, 1.0)
        imported = imported + xp.maximum(new * capacity - charge - surplus[:, hour], 0.0)
        charge = new * capacity
    return charge, imported


def merit_order(xp, available, costs, demand):
    before = xp.cumsum(available, axis=1) - available
    dispatched = xp.maximum(demand[:, None] - before, 0.0)
    dispatched = xp.where(dispatched < available, dispatched, available)
    return xp.max(xp.where(dispatched > 0, costs, 0.0), axis=1), dispatched @ costs


def three_phase_power(xp, volts, amps):
    volts, amps = volts.reshape((-1, 128, 3)), amps.reshape((-1, 128, 3))
    active = xp.mean(xp.sum(volts * amps, axis=2), axis=1)
    apparent = xp.sum(xp.sqrt(xp.mean(volts**2, axis=1) * xp.mean(amps**2, axis=1)), axis=1)
    return active, active / apparent


def rotor_swings(xp, angles, speeds, coupling, drive):
    for _ in range(5):
        sin, cos = xp.sin(angles), xp.cos(angles)
        speeds = speeds + 0.01 * (drive - 0.1 * speeds - sin * (cos @ coupling) + cos * (sin @ coupling))
        angles = angles + 0.01 * speeds
    return angles, speeds


def quantile_forecast_loss(xp, weights, features, load, levels):
    errors = load[:, None] - features @ weights
    return xp.mean(xp.where(errors > 0, levels * errors, (levels - 1) * errors))


WORKLOADS = {
    "power_mismatch": Workload(
        power_mismatch,
        lambda r: (normal(r, 900, scale=0.2), 1 + r.random(900) / 20, *normal(r, (2, 900, 900)), *normal(r, (2, 900))),
        wrt=(0, 1),
    ),
    "line_losses": Workload(
        line_losses,
        lambda r: (
            1 + normal(r, (288, 3000), scale=0.05) + 0.1j * normal(r, (288, 3000)),
            *r.integers(0, 3000, (2, 4200)),
            r.random(4200) - 5j * r.random(4200),
        ),
    ),
    "outage_screening": Workload(
        outage_screening, lambda r: (normal(r, 2200), normal(r, (2200, 2200), scale=0.1), 1 + r.random(2200))
    ),
    "wake_deficits": Workload(wake_deficits, lambda r: (*(9000 * r.random((2, 150))), math.tau * r.random(72))),
    "solar_yield": Workload(
        solar_yield,
        lambda r: (
            *(r.random((5, 8760)) * [[900], [200], [35], [1.5], [math.tau]]),
            r.random(400),
        ),
    ),
    "battery_dispatch": Workload(battery_dispatch, lambda r: (normal(r, (100_000, 24)), 5 + 10 * r.random(100_000))),
    "merit_order": Workload(
        merit_order, lambda r: (100 * r.random((17_520, 140)), 80 * r.random(140), 3000 + 3000 * r.random(17_520))
    ),
    "three_phase_power": Workload(three_phase_power, lambda r: tuple(normal(r, (2, 768_000, 3), f32))),
    "rotor_swings": Workload(rotor_swings, lambda r: (*normal(r, (2, 4000, 54)), r.random((54, 54)), normal(r, 54))),
    "quantile_forecast_loss": Workload(
        quantile_forecast_loss,
        lambda r: (normal(r, (44, 9), scale=0.1), normal(r, (70_000, 44)), normal(r, 70_000), r.random(9)),
        wrt=(0,),
    ),
}

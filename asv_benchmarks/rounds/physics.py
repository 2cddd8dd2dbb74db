"""Physics and chemistry."""

from ..workloads import Workload, f32, normal


def ising_sweep(xp, spins, chances, colour):
    field = xp.roll(spins, 1, 0) + xp.roll(spins, -1, 0) + xp.roll(spins, 1, 1) + xp.roll(spins, -1, 1)
    cost = 2 * spins * field
    return xp.where(chances * colour > 1 - xp.exp(-0.4 * xp.abs(cost)), -spins, spins)


def lattice_collision(xp, f, directions, weights):
    density = xp.sum(f, axis=-1, keepdims=True)
    velocity = f @ directions / density
    along = velocity @ directions.T
    squared = xp.sum(velocity**2, axis=-1, keepdims=True)
    return f + (density * weights * (1 + 3 * along + 4.5 * along**2 - 1.5 * squared) - f) / 0.6


def particle_density(xp, positions):
    offset = positions[:, None] - positions
    q = xp.sqrt(xp.sum(offset**2, axis=-1)) / 0.3
    return xp.sum(xp.where(q < 1, 1 - 1.5 * q**2 + 0.75 * q**3, 0.25 * xp.maximum(2 - q, 0) ** 3), axis=1)


def structure_factor(xp, waves, positions, strengths):
    phase = waves @ positions.T
    return (xp.cos(phase) @ strengths) ** 2 + (xp.sin(phase) @ strengths) ** 2


def absorption_spectrum(xp, grid, centres, widths, strengths):
    x = (grid[:, None] - centres) / widths
    return xp.exp(-xp.sum(strengths * (0.6 / (1 + x * x) + 0.4 * xp.exp(-0.69 * x * x)), axis=1))


def euler_fluxes(xp, density, momentum, energy):
    speed = momentum / density
    pressure = 0.4 * (energy - 0.5 * momentum * speed)
    fastest = xp.abs(speed) + xp.sqrt(1.4 * pressure / density)
    bound = xp.maximum(fastest[1:], fastest[:-1])
    fluxes = momentum, momentum * speed + pressure, speed * (energy + pressure)
    faces = [
        (f[1:] + f[:-1] - bound * (q[1:] - q[:-1])) / 2
        for f, q in zip(fluxes, (density, momentum, energy), strict=True)
    ]
    return tuple(face[1:] - face[:-1] for face in faces)


def reaction_rates(xp, temperature, amounts, energies, orders, yields):
    rates = xp.exp(xp.log(amounts) @ orders - energies / temperature[:, None])
    return rates @ yields


def double_pendulums(xp, a, b):
    p, q = 0 * a, 0 * b
    for _ in range(12):
        pull = xp.sin(a - b)
        p, q = p - 0.05 * (2 * xp.sin(a) + pull), q - 0.05 * (xp.sin(b) - pull)
        a, b = a + 0.05 * p, b + 0.05 * q
    return a, b


def chain_energy(xp, chains):
    bonds = chains[:, 1:] - chains[:, :-1]
    lengths = xp.sqrt(xp.sum(bonds**2, axis=-1))
    cosines = xp.sum(bonds[:, 1:] * bonds[:, :-1], axis=-1) / (lengths[:, 1:] * lengths[:, :-1])
    return xp.sum((lengths - 1) ** 2) + xp.sum((cosines + 0.33) ** 2)


def invariant_masses(xp, momentum, rapidity, angle):
    parts = (
        momentum * xp.cosh(rapidity),
        momentum * xp.cos(angle),
        momentum * xp.sin(angle),
        momentum * xp.sinh(rapidity),
    )
    energy, x, y, z = (xp.sum(part, axis=1) for part in parts)
    return energy**2 - x**2 - y**2 - z**2


WORKLOADS = {
    "ising_sweep": Workload(
        ising_sweep,
        lambda r: (
            r.choice(f32([-1, 1]), (1500, 1500)),
            r.choice(f32([0.1, 0.9, 0.99]), (1500, 1500)),
            r.choice(f32([0, 1]), (1500, 1500)),
        ),
    ),
    "lattice_collision": Workload(
        lattice_collision, lambda r: (1 + r.random((300, 600, 9)), normal(r, (9, 2)), r.random(9))
    ),
    "particle_density": Workload(particle_density, lambda r: (r.random((1500, 3)),)),
    "structure_factor": Workload(
        structure_factor, lambda r: (normal(r, (2000, 3)), normal(r, (800, 3)), r.random(800))
    ),
    "absorption_spectrum": Workload(
        absorption_spectrum, lambda r: (r.random(8000), r.random(250), 0.05 + 0.1 * r.random(250), 0.02 * r.random(250))
    ),
    "euler_fluxes": Workload(euler_fluxes, lambda r: (1 + r.random(10**6), r.random(10**6), 3 + r.random(10**6))),
    "reaction_rates": Workload(
        reaction_rates,
        lambda r: (
            1 + r.random(40_000),
            0.5 + r.random((40_000, 10)),
            r.random(25),
            r.random((10, 25)),
            r.random((25, 10)),
        ),
    ),
    "double_pendulums": Workload(double_pendulums, lambda r: (normal(r, 60_000), normal(r, 60_000))),
    "chain_energy": Workload(chain_energy, lambda r: (normal(r, (1000, 300, 3)),), wrt=(0,)),
    "invariant_masses": Workload(invariant_masses, lambda r: tuple(r.random((200_000, 4)) for _ in range(3))),
}

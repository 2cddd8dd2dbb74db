"""Molecules, reactors and spectra."""

from ..workloads import Workload, f32, normal


def bond_angles(xp, positions, triples):
    left, right = (positions[triples[:, end]] - positions[triples[:, 1]] for end in (0, 2))
    lengths = xp.sqrt(xp.sum(left**2, axis=1) * xp.sum(right**2, axis=1))
    return xp.arccos(0.999 * xp.sum(left * right, axis=1) / lengths)


def gyration_radii(xp, frames, masses):
    centres = xp.sum(frames * masses[:, None], axis=1, keepdims=True) / xp.sum(masses)
    return xp.sqrt(xp.sum(masses * xp.sum((frames - centres) ** 2, axis=2), axis=1) / xp.sum(masses))


def electron_density(xp, points, centres, exponents, orbitals):
    squares = xp.sum((points[:, None] - centres) ** 2, axis=-1)
    return 2 * xp.sum((xp.exp(-exponents * squares) @ orbitals) ** 2, axis=1)


def fock_matrix(xp, core, repulsion, density):
    coulomb = xp.sum(repulsion * density, axis=(2, 3))
    exchange = xp.sum(repulsion * density[None, :, None, :], axis=(1, 3))
    return core + coulomb - 0.5 * exchange


def flash_fractions(xp, feed, ratios):
    vapour = 0.5 + 0 * feed[:, :1]
    for _ in range(6):
        terms = (ratios - 1) / (1 + vapour * (ratios - 1))
        step = xp.sum(feed * terms, axis=1, keepdims=True) / xp.sum(feed * terms**2, axis=1, keepdims=True)
        vapour = xp.minimum(xp.maximum(vapour + step, 0.0), 1.0)
    return feed / (1 + vapour * (ratios - 1))


def heat_capacities(xp, temperatures, fractions, low, high):
    t = temperatures[:, None]

    def polynomial(c):
        return c[0] + t * (c[1] + t * (c[2] + t * (c[3] + t * c[4])))

    return 8.314 * xp.sum(fractions * xp.where(t < 1, polynomial(low), polynomial(high)), axis=1)


def tanimoto_search(xp, queries, library):
    shared = queries @ library.T
    return xp.max(shared / (xp.sum(queries, axis=1)[:, None] + xp.sum(library, axis=1) - shared), axis=1)


def corrected_spectra(xp, transmitted, reference):
    absorbance = -xp.log10(transmitted / reference)
    centred = absorbance - xp.mean(absorbance, axis=1, keepdims=True)
    scaled = centred / xp.sqrt(xp.mean(centred**2, axis=1, keepdims=True))
    return (2 * (scaled[:, 4:] - scaled[:, :-4]) + scaled[:, 3:-1] - scaled[:, 1:-3]) / 10


def free_energies(xp, offsets, energies):
    exponents = offsets[:, None] - energies
    top = xp.max(exponents, axis=0)
    return xp.mean(top + xp.log(xp.sum(xp.exp(exponents - top), axis=0))) - xp.mean(offsets)


def morse_energy(xp, positions, pairs, lengths):
    distances = xp.sqrt(xp.sum((positions[pairs[:, 0]] - positions[pairs[:, 1]]) ** 2, axis=1))
    return xp.sum((1 - xp.exp(-1.8 * (distances - lengths))) ** 2)


def neighbours(rng, atoms, count, width):
    """Rows of different atoms that are close in the list, as bonded ones are."""
    steps = rng.integers(1, 9, (count, width)).cumsum(axis=1)
    return (rng.integers(0, atoms, (count, 1)) + steps) % atoms


def fingerprints(rng, count):
    return (rng.random((count, 256)) < 0.2).astype(f32)


WORKLOADS = {
    "bond_angles": Workload(bond_angles, lambda r: (normal(r, (100_000, 3)), neighbours(r, 100_000, 200_000, 3))),
    "gyration_radii": Workload(gyration_radii, lambda r: (normal(r, (500, 2000, 3), f32), 1 + r.random(2000, f32))),
    "electron_density": Workload(
        electron_density, lambda r: (normal(r, (40_000, 3)), normal(r, (48, 3)), r.random(48), normal(r, (48, 10)))
    ),
    "fock_matrix": Workload(fock_matrix, lambda r: (r.random((44, 44)), r.random((44,) * 4), r.random((44, 44)))),
    "flash_fractions": Workload(
        flash_fractions, lambda r: (r.dirichlet([2] * 7, 80_000), r.lognormal(0, 1, (80_000, 7)))
    ),
    "heat_capacities": Workload(
        heat_capacities, lambda r: (2 * r.random(50_000), r.random((50_000, 53)), *r.random((2, 5, 53)))
    ),
    "tanimoto_search": Workload(tanimoto_search, lambda r: (fingerprints(r, 50), fingerprints(r, 20_000))),
    "corrected_spectra": Workload(
        corrected_spectra, lambda r: (0.1 + r.random((3000, 700), f32), 1.1 + r.random(700, f32))
    ),
    "free_energies": Workload(free_energies, lambda r: (normal(r, 24), normal(r, (24, 60_000))), wrt=(0,)),
    "morse_energy": Workload(
        morse_energy,
        lambda r: (normal(r, (60_000, 3)), neighbours(r, 60_000, 150_000, 2), 1 + r.random(150_000)),
        wrt=(0,),
    ),
}

"""Quantum mechanics: circuits, spins, wave packets and variational states."""

import math

from ..workloads import Workload, normal


def rotation_layer(xp, state, angles):
    for qubit in range(6):
        pairs = state.reshape((2**qubit, 2, -1))
        cos, sin = xp.cos(angles[qubit] / 2), xp.sin(angles[qubit] / 2)
        zero, one = pairs[:, 0], pairs[:, 1]
        state = xp.stack([cos * zero - sin * one, sin * zero + cos * one], axis=1).reshape((-1,))
    return state


def cut_expectation(xp, state, cuts, angle):
    state = state * xp.exp(-1j * angle * cuts)
    return state, xp.sum(cuts * (xp.real(state) ** 2 + xp.imag(state) ** 2))


def wave_packet_step(xp, psi, potential):
    def derivative(u):
        laplacian = xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1) - 4 * u
        return 1j * (0.5 * laplacian - (potential + xp.abs(u) ** 2) * u)

    return psi + 0.01 * derivative(psi + 0.005 * derivative(psi))


def boltzmann_machine(xp, weights, biases, spins, energies):
    log_amplitudes = xp.sum(xp.log(xp.cosh(spins @ weights + biases)), axis=1)
    return 2 * xp.mean((energies - xp.mean(energies)) * log_amplitudes)


def jastrow_factor(xp, electrons):
    r = xp.sqrt(xp.sum((electrons[:, :, None] - electrons[:, None]) ** 2, axis=3) + 1e-12)
    nuclear = xp.sqrt(xp.sum(electrons**2, axis=2))
    return xp.sum(0.25 * xp.sum(r / (1 + 0.4 * r), axis=(1, 2)) - 10 * xp.sum(nuclear, axis=1))


def bloch_precession(xp, spins, detunings, pulse):
    x, y, z = spins[:, 0], spins[:, 1], spins[:, 2]
    cos, sin = xp.cos(detunings), xp.sin(detunings)
    for step in range(12):
        x, y = 0.99 * (cos * x - sin * y), 0.99 * (sin * x + cos * y)
        c, s = xp.cos(pulse[step]), xp.sin(pulse[step])
        y, z = c * y - s * z, 0.999 * (s * y + c * z) + 0.001
    return xp.stack([x, y, z], axis=1)


def density_of_states(xp, kx, ky, energies):
    bands = -2 * (xp.cos(kx)[:, None] + xp.cos(ky)) + 1.2 * xp.cos(kx)[:, None] * xp.cos(ky)
    return xp.mean(0.05 / ((energies[:, None, None] - bands) ** 2 + 0.05**2), axis=(1, 2)) / math.pi


def berry_curvature(xp, states):
    def link(axis):
        return xp.sum(xp.conj(states) * xp.roll(states, -1, axis), axis=2)

    across, down = link(0), link(1)
    return xp.angle(across * xp.roll(down, -1, 0) * xp.conj(xp.roll(across, -1, 1) * down))


def path_action(xp, paths):
    kinetic = 0.5 * (xp.roll(paths, -1, 1) - paths) ** 2 / 0.1
    return xp.mean(xp.sum(kinetic + 0.1 * (paths**2 - 1) ** 2, axis=1))


def readout_fidelity(xp, traces, filters, threshold):
    signal = xp.real(xp.sum(traces * xp.conj(filters), axis=2))
    return xp.mean(1 / (1 + xp.exp(threshold - signal)), axis=0)


def amplitudes(rng, shape):
    return normal(rng, shape) + 1j * normal(rng, shape)


WORKLOADS = {
    "rotation_layer": Workload(rotation_layer, lambda r: (amplitudes(r, 1 << 19), r.random(6))),
    "cut_expectation": Workload(
        cut_expectation, lambda r: (amplitudes(r, 1 << 20), 1.0 * r.integers(0, 30, 1 << 20), r.random(1))
    ),
    "wave_packet_step": Workload(wave_packet_step, lambda r: (amplitudes(r, (512, 512)), r.random((512, 512)))),
    "boltzmann_machine": Workload(
        boltzmann_machine,
        lambda r: (
            normal(r, (64, 128), scale=0.05),
            normal(r, 128, scale=0.05),
            r.choice([-1.0, 1.0], (4096, 64)),
            normal(r, 4096),
        ),
        wrt=(0, 1),
    ),
    "jastrow_factor": Workload(jastrow_factor, lambda r: (normal(r, (4096, 10, 3)),), wrt=(0,)),
    "bloch_precession": Workload(
        bloch_precession, lambda r: (normal(r, (300_000, 3)), normal(r, 300_000), r.random(12))
    ),
    "density_of_states": Workload(
        density_of_states, lambda r: (*(math.tau * r.random((2, 160))), 10 * r.random(200) - 5)
    ),
    "berry_curvature": Workload(berry_curvature, lambda r: (2 + 0.3 * amplitudes(r, (400, 400, 4)),)),
    "path_action": Workload(path_action, lambda r: (normal(r, (8000, 256)),), wrt=(0,)),
    "readout_fidelity": Workload(
        readout_fidelity, lambda r: (amplitudes(r, (3000, 5, 100)), 0.1 * amplitudes(r, (5, 100)), normal(r, 5))
    ),
}

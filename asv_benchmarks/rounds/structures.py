"""Structural engineering: finite elements, materials, vibration and reliability."""

import math

import numpy as np

from ..workloads import Workload, normal


def truss_energy(xp, displacements, joints, starts, ends, stiffness):
    spans = joints[ends] - joints[starts]
    moved = spans + displacements[ends] - displacements[starts]
    stretch = xp.sqrt(xp.sum(moved**2, axis=1)) - xp.sqrt(xp.sum(spans**2, axis=1))
    return 0.5 * xp.sum(stiffness * stretch**2)


def element_stiffness(xp, strains, elasticity, areas):
    return areas[:, None, None] * (xp.swapaxes(strains, 1, 2) @ (elasticity @ strains))


def radial_return(xp, stress, hardening):
    pressure = xp.mean(stress[:, :3], axis=1, keepdims=True)
    normals, shears = stress[:, :3] - pressure, stress[:, 3:]
    mises = xp.sqrt(1.5 * xp.sum(normals**2, axis=1) + 3 * xp.sum(shears**2, axis=1))
    flow = xp.maximum(mises - 250 - 1e3 * hardening, 0.0) / 2.4e5
    scale = (1 - 2.39e5 * flow / mises)[:, None]
    return xp.concatenate([scale * normals + pressure, scale * shears], axis=1), hardening + flow


def rubber_energy(xp, gradients):
    f = gradients
    volume = (
        f[:, 0, 0] * (f[:, 1, 1] * f[:, 2, 2] - f[:, 1, 2] * f[:, 2, 1])
        - f[:, 0, 1] * (f[:, 1, 0] * f[:, 2, 2] - f[:, 1, 2] * f[:, 2, 0])
        + f[:, 0, 2] * (f[:, 1, 0] * f[:, 2, 1] - f[:, 1, 1] * f[:, 2, 0])
    )
    return xp.sum(0.5 * (xp.sum(f * f, axis=(1, 2)) - 3) - xp.log(volume) + 5 * xp.log(volume) ** 2)


def plate_bending(xp, deflection, load):
    def laplacian(w):
        return w[2:, 1:-1] + w[:-2, 1:-1] + w[1:-1, 2:] + w[1:-1, :-2] - 4 * w[1:-1, 1:-1]

    residual = laplacian(laplacian(deflection)) - load[2:-2, 2:-2]
    return deflection[2:-2, 2:-2] - 0.02 * residual, xp.max(xp.abs(residual))


def modal_response(xp, frequencies, naturals, shapes, participation):
    ratio = frequencies[:, None] / naturals
    gains = participation / xp.sqrt((1 - ratio**2) ** 2 + (0.04 * ratio) ** 2)
    return xp.sqrt(gains**2 @ shapes**2)


def fatigue_damage(xp, peaks, valleys, cycles):
    amplitude, mean = (peaks - valleys) / 2, (peaks + valleys) / 2
    corrected = amplitude / (1 - xp.maximum(mean, 0.0) / 600)
    life = xp.where(corrected > 52, 2e6 * (71 / corrected) ** 3, 5e6 * (52 / corrected) ** 5)
    return xp.sum(cycles / life, axis=1)


def load_envelope(xp, cases, combinations):
    combined = xp.sum(combinations[:, :, None, None] * cases, axis=1)
    return xp.max(combined, axis=0), xp.min(combined, axis=0)


def density_update(xp, density, compliance):
    sensitivity = xp.pad(3 * density**3 * compliance, 1)
    rows = sensitivity[:-2] + 2 * sensitivity[1:-1] + sensitivity[2:]
    filtered = (rows[:, :-2] + 2 * rows[:, 1:-1] + rows[:, 2:]) / (16 * density)
    step = xp.clip(density * xp.sqrt(filtered / xp.mean(filtered)) - density, -0.2, 0.2)
    return xp.clip(density + step, 0.001, 1.0)


def buckling_reliability(xp, samples):
    strength, modulus = 355 * xp.exp(0.07 * samples[:, 0]), 2.1e5 * (1 + 0.03 * samples[:, 1])
    slenderness = 80 * (1 + 0.02 * samples[:, 2]) / math.pi * xp.sqrt(strength / modulus)
    phi = 0.5 * (1 + 0.34 * (slenderness - 0.2) + slenderness**2)
    margin = strength / (phi + xp.sqrt(phi**2 - slenderness**2)) - 90 - 20 * samples[:, 3] - 40 * xp.abs(samples[:, 4])
    return xp.mean(margin), xp.mean(xp.where(margin < 0, -margin, 0.0))


WORKLOADS = {
    "truss_energy": Workload(
        truss_energy,
        lambda r: (
            normal(r, (30_000, 3), scale=0.01),
            normal(r, (30_000, 3)),
            r.integers(0, 15_000, 120_000),
            r.integers(15_000, 30_000, 120_000),
            r.random(120_000),
        ),
        wrt=(0,),
    ),
    "element_stiffness": Workload(
        element_stiffness, lambda r: (normal(r, (50_000, 3, 6)), normal(r, (3, 3)), r.random(50_000))
    ),
    "radial_return": Workload(radial_return, lambda r: (normal(r, (250_000, 6), scale=120), r.random(250_000) / 50)),
    "rubber_energy": Workload(
        rubber_energy,
        lambda r: (normal(r, (150_000, 3, 3), scale=0.08) + np.eye(3),),
        wrt=(0,),
    ),
    "plate_bending": Workload(plate_bending, lambda r: tuple(r.random((2, 1000, 1000)))),
    "modal_response": Workload(
        modal_response, lambda r: (50 * r.random(4000), 1 + 49 * r.random(60), normal(r, (60, 300)), normal(r, 60))
    ),
    "fatigue_damage": Workload(
        fatigue_damage,
        lambda r: (20 + 150 * r.random((20_000, 64)), -80 * r.random((20_000, 64)), 1e4 * r.random(64)),
    ),
    "load_envelope": Workload(load_envelope, lambda r: (normal(r, (7, 15_000, 6)), 1.5 * r.random((40, 7)))),
    "density_update": Workload(density_update, lambda r: (0.1 + 0.9 * r.random((600, 1800)), r.random((600, 1800)))),
    "buckling_reliability": Workload(buckling_reliability, lambda r: (normal(r, (600_000, 5)),)),
}

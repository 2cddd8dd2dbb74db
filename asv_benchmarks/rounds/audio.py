"""Audio: synthesis, effects, separation and speech."""

import math

from ..workloads import Workload, f32, normal


def additive_synthesis(xp, times, frequencies, amplitudes, decays):
    t = times[:, None]
    return xp.sum(amplitudes * xp.exp(-decays * t) * xp.sin(math.tau * frequencies * t), axis=1)


def compressor(xp, stereo):
    blocks = stereo.reshape((-1, 64, 2))
    level = 10 * xp.log10(xp.mean(blocks**2, axis=(1, 2)) + 1e-9)
    over = level + 18
    reduction = xp.where(over > 3, 0.75 * over, xp.where(over > -3, 0.75 * (over + 3) ** 2 / 12, 0.0))
    return xp.tanh(blocks * (10 ** (-reduction / 20))[:, None, None]).reshape((-1, 2))


def wiener_masks(xp, mixture, estimates):
    powers = estimates**2
    return mixture * (powers / (xp.sum(powers, axis=0) + 1e-8))


def pitch_differences(xp, frames):
    window = frames[:, :512]
    gaps = xp.stack([xp.sum((window - frames[:, lag : lag + 512]) ** 2, axis=1) for lag in range(20, 52)], axis=1)
    return xp.min(gaps / xp.cumsum(gaps, axis=1), axis=1)


def factorize_spectrogram(xp, spectrogram, bases, gains):
    gains = gains * (bases.T @ (spectrogram / (bases @ gains + 1e-6))) / xp.sum(bases, axis=0)[:, None]
    return bases * ((spectrogram / (bases @ gains + 1e-6)) @ gains.T) / xp.sum(gains, axis=1), gains


def separation_loss(xp, estimates, sources):
    estimates = estimates - xp.mean(estimates, axis=-1, keepdims=True)
    scale = xp.sum(estimates * sources, axis=-1, keepdims=True) / xp.sum(sources**2, axis=-1, keepdims=True)
    target = scale * sources
    return -10 * xp.mean(xp.log10(xp.sum(target**2, axis=-1) / xp.sum((estimates - target) ** 2, axis=-1)))


def resample(xp, samples, places, fractions):
    a, b, c, d = (samples[places + offset] for offset in range(4))
    cubic = 3 * (b - c) + d - a
    return b + 0.5 * fractions * (c - a + fractions * (2 * a - 5 * b + 4 * c - d + fractions * cubic))


def mix_down(xp, tracks, gains, pans):
    left, right = gains * xp.cos(pans * math.pi / 2), gains * xp.sin(pans * math.pi / 2)
    mixed = xp.stack([xp.sum(left[:, None] * tracks, axis=0), xp.sum(right[:, None] * tracks, axis=0)], axis=1)
    return mixed / xp.max(xp.abs(mixed))


def onset_strength(xp, spectra):
    levels = xp.log1p(100 * xp.abs(spectra))
    flux = xp.mean(xp.maximum(levels[1:] - levels[:-1], 0.0), axis=1)
    return flux - xp.mean(flux)


def cepstral_features(xp, energies, cosines):
    cepstra = xp.log(energies + 1e-6) @ cosines
    cepstra = cepstra - xp.mean(cepstra, axis=1, keepdims=True)
    deltas = (cepstra[:, 3:-1] - cepstra[:, 1:-3] + 2 * (cepstra[:, 4:] - cepstra[:, :-4])) / 10
    return xp.concatenate([cepstra[:, 2:-2], deltas], axis=2)


def spectra(rng, shape):
    return normal(rng, shape, f32) + 1j * normal(rng, shape, f32)


WORKLOADS = {
    "additive_synthesis": Workload(
        additive_synthesis, lambda r: (r.random(44_100), 55 + 4000 * r.random(48), r.random(48), 5 * r.random(48))
    ),
    "compressor": Workload(compressor, lambda r: (normal(r, (64 * 20_000, 2), f32, 0.15),)),
    "wiener_masks": Workload(wiener_masks, lambda r: (spectra(r, (1025, 600)), r.random((4, 1025, 600), f32))),
    "pitch_differences": Workload(pitch_differences, lambda r: (normal(r, (1500, 1024), f32),)),
    "factorize_spectrogram": Workload(
        factorize_spectrogram, lambda r: (r.random((513, 2000)), r.random((513, 20)), r.random((20, 2000)))
    ),
    "separation_loss": Workload(
        separation_loss, lambda r: ((s := normal(r, (16, 2, 64_000), f32)) + normal(r, s.shape, f32, 0.3), s), wrt=(0,)
    ),
    "resample": Workload(
        resample,
        lambda r: (
            normal(r, 1_000_000, f32),
            (0.91875 * r.random(1_000_000).round().cumsum() * 2).astype(int),
            r.random(1_000_000, f32),
        ),
    ),
    "mix_down": Workload(mix_down, lambda r: (normal(r, (24, 240_000), f32), *r.random((2, 24), f32))),
    "onset_strength": Workload(onset_strength, lambda r: (spectra(r, (2000, 1025)),)),
    "cepstral_features": Workload(
        cepstral_features, lambda r: (r.random((64, 800, 40), f32), normal(r, (40, 13), f32))
    ),
}

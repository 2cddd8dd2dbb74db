"""Signal processing."""

import math

from ..workloads import M, Workload, f32, normal


def fir_filter(xp, signal, taps):
    count = taps.shape[0]
    return sum(taps[k] * signal[k : signal.shape[0] - count + k] for k in range(count))


def fm_demodulate(xp, i, q):
    phase = xp.arctan2(q[1:] * i[:-1] - i[1:] * q[:-1], i[1:] * i[:-1] + q[1:] * q[:-1])
    return xp.mean(phase.reshape((-1, 8)), axis=1)


def frame_features(xp, audio, window):
    frames = audio.reshape((-1, window.shape[0]))
    energy = 10 * xp.log10(xp.mean((frames * window) ** 2, axis=1) + 1e-10)
    crossings = xp.mean(xp.abs(xp.sign(frames[:, 1:]) - xp.sign(frames[:, :-1])), axis=1) / 2
    return energy, crossings, xp.max(xp.abs(frames), axis=1)


def lomb_scargle(xp, times, values, frequencies):
    phase = frequencies[:, None] * times
    cos, sin = xp.cos(phase), xp.sin(phase)
    return (cos @ values) ** 2 / xp.sum(cos**2, axis=1) + (sin @ values) ** 2 / xp.sum(sin**2, axis=1)


def mel_spectrum(xp, real, imaginary, filters):
    mel = xp.log((real**2 + imaginary**2) @ filters + 1e-6)
    return mel - xp.mean(mel, axis=0)


def haar_denoise(xp, x):
    details = []
    for _ in range(4):
        even, odd = x[:, 0::2], x[:, 1::2]
        x, detail = (even + odd) / math.sqrt(2), (even - odd) / math.sqrt(2)
        details.append(xp.sign(detail) * xp.maximum(xp.abs(detail) - 0.5, 0))
    for detail in reversed(details):
        x = xp.stack([x + detail, x - detail], axis=-1).reshape((x.shape[0], -1)) / math.sqrt(2)
    return x


def mu_law(xp, x):
    peak = xp.max(xp.abs(x))
    return xp.sign(x) * xp.log1p(255 * xp.abs(x) / peak) / math.log(256)


def moving_rms(xp, x):
    total = xp.cumsum(x * x, axis=1)
    return xp.sqrt((total[:, 64:] - total[:, :-64]) / 64)


def qam_likelihoods(xp, received, points, bits):
    distance = xp.sum((received[:, None, :] - points) ** 2, axis=-1)
    weight = xp.exp(-distance / 0.8)
    return xp.log(weight @ bits) - xp.log(weight @ (1 - bits))


def tone_fit(xp, amplitude, frequency, decay, times, recording):
    model = xp.sum(amplitude * xp.exp(-decay * times[:, None]) * xp.sin(frequency * times[:, None]), axis=1)
    return xp.mean((model - recording) ** 2)


WORKLOADS = {
    "fir_filter": Workload(fir_filter, lambda r: (normal(r, 2 * M, f32), normal(r, 31, f32))),
    "fm_demodulate": Workload(fm_demodulate, lambda r: (normal(r, 2 * M + 1, f32), normal(r, 2 * M + 1, f32))),
    "frame_features": Workload(frame_features, lambda r: (normal(r, 400 * 10_000, f32), r.random(400, f32))),
    "lomb_scargle": Workload(lomb_scargle, lambda r: (100 * r.random(1000), normal(r, 1000), 5 * r.random(1500))),
    "mel_spectrum": Workload(
        mel_spectrum, lambda r: (normal(r, (6000, 257), f32), normal(r, (6000, 257), f32), r.random((257, 40), f32))
    ),
    "haar_denoise": Workload(haar_denoise, lambda r: (normal(r, (512, 4096)),)),
    "mu_law": Workload(mu_law, lambda r: (normal(r, 4 * M, f32),)),
    "moving_rms": Workload(moving_rms, lambda r: (normal(r, (64, 30_000)),)),
    "qam_likelihoods": Workload(
        qam_likelihoods, lambda r: (normal(r, (100_000, 2)), normal(r, (16, 2)), r.uniform(0.01, 0.99, (16, 4)))
    ),
    "tone_fit": Workload(
        tone_fit,
        lambda r: (normal(r, 12), 100 * r.random(12), r.random(12), r.random(100_000), normal(r, 100_000)),
        wrt=(0, 1, 2),
    ),
}

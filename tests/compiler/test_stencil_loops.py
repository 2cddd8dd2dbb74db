"""Time loops over stencils in native code: margins that are read in place, double buffers, and skewing."""

import numpy as np
import pytest
from helpers import assert_same, normal

import fusedflow as ff


def laplacian(p):
    return p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * p[1:-1, 1:-1]


def rolled(u, steps):
    for _ in range(steps):
        u = u + 0.1 * (np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1) - 4 * u)
    return u


def reflected(u, steps):
    for _ in range(steps):
        u = u + 0.1 * laplacian(np.pad(u, 1, "reflect"))
    return u


def with_fixed_edges(u, steps):
    for _ in range(steps):
        u = u + np.pad(0.1 * laplacian(u), 1)
    return u


def with_ghost_cells(u, steps):
    for _ in range(steps):
        u[0], u[-1] = u[-2], u[1]
        u[:, 0], u[:, -1] = u[:, -2], u[:, 1]
        u[1:-1, 1:-1] += 0.1 * laplacian(u)


def by_remainders(u, steps):
    new, rows = np.empty_like(u), len(u)
    for _ in range(steps):
        for i in range(rows):
            new[i] = (u[(i + 1) % rows] + u[(i - 1) % rows]) / 2
        u[:] = new


def with_peaks(u, steps):
    peaks = np.zeros(100)
    for t in range(steps):
        u[1:-1, 1:-1] += 0.1 * laplacian(u)
        peaks[t] = u[1:-1, 1:-1].max() + (u > 0).sum()
    return peaks


def renormalized(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] += 0.1 * laplacian(u)
        u /= u.max()


@pytest.mark.parametrize("shape", [(30, 70), (701, 203)])
@pytest.mark.parametrize(
    "program", [rolled, reflected, with_fixed_edges, with_ghost_cells, by_remainders, with_peaks, renormalized]
)
def test_boundaries_and_totals_are_exact_and_allow_skewing(program, shape, monkeypatch):
    monkeypatch.setattr("fusedflow._compiler.backends.cpu.host.cache_bytes", lambda: 1 << 20)
    compiled = ff.function(program, strict=True)
    for steps in (37, 18, 1):
        ours, theirs = normal(*shape), normal(*shape)
        assert_same([compiled(ours, steps), ours], [program(theirs, steps), theirs])
    assert ("skewed" in str(compiled.explain(ours, 37))) == (shape[0] > 30 and program is not renormalized)


@pytest.mark.parametrize("mode", ["edge", "wrap"])
def test_the_margins_of_a_vector_keep_their_own_loads_when_skewed(mode, monkeypatch):
    def program(a, b, steps):
        for _ in range(steps):
            b[:] = np.pad(a, (2, 0), mode)[:-2] / 2
            a[:] = np.roll(b, 1) + np.roll(b, -1)

    monkeypatch.setattr("fusedflow._compiler.backends.cpu.host.cache_bytes", lambda: 1 << 20)
    compiled, (ours, theirs) = ff.function(program, strict=True), ([normal(200_000), normal(200_000)] for _ in range(2))
    compiled(*ours, 37), program(*theirs, 37)
    assert_same(ours, theirs)
    assert "skewed" in str(compiled.explain(*ours, 37))


@pytest.mark.parametrize("shape", [(200,), (20, 200)])
def test_a_margin_is_read_before_the_middle_overwrites_it(shape):
    def program(x, steps):
        for _ in range(steps):
            x[...] = np.concatenate([2 * x[..., :-1], x[..., :1]], axis=-1)

    ours, theirs = normal(*shape), normal(*shape)
    ff.function(program, strict=True)(ours, 30), program(theirs, 30)
    assert_same(ours, theirs)


def test_only_a_loop_that_sweeps_its_rows_is_skewed(monkeypatch):
    def rises(x):
        found = []
        for t in range(1, len(x)):
            if x[t] > x[t - 1]:
                found.append(t)
        return np.array(found)

    def smooth(a, b):
        for _ in range(20):
            b[1:-1] = (a[2:] + a[:-2]) / 2
            a[1:-1] = (b[2:] + b[:-2]) / 2

    def recorded(u, forcing, history):
        for t in range(len(history)):
            u[1:-1] = (u[2:] + u[:-2]) / 2 + forcing[t, 1:-1]
            history[t] = u

    monkeypatch.setattr("fusedflow._compiler.backends.cpu.host.cache_bytes", lambda: 1 << 20)
    assert "skewed" not in str(ff.function(recorded).explain(np.zeros(500), *np.zeros((2, 1000, 500))))
    assert "skewed" not in str(ff.function(rises).explain(np.zeros(200_000)))
    assert "skewed" in str(ff.function(smooth).explain(np.zeros(200_000), np.zeros(200_000)))

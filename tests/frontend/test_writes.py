"""Writes that the random programs do not make, and what a write costs."""

import numpy as np
import pytest
from helpers import assert_same, normal

import fusedflow as ff
import fusedflow.numpy as fnp


def run(lines, *arrays, compile=lambda program: ff.function(program, strict=True)):
    namespace = {"np": fnp, "plain": np}
    exec("def program(a, b):\n    " + "\n    ".join(lines.split("; ")), namespace)
    return compile(namespace["program"])(*arrays)


@pytest.mark.parametrize(
    "lines",
    [
        "np.asarray(a, order='C')[0] = 1",
        "np.array(a, copy=False, ndmin=3)[0, 1] += 1",
        "np.ascontiguousarray(a)[1] = np.asanyarray(b)[0]",
        "a[np.array(1)][...] = 7; a[np.asarray(b.argmax() % 4)][...] = 7",
        "a[b.argmax() % 4][1:] = 7",
        "a.flat[::5] = 0",
        "a[np.triu_indices_from(a, 1)] = -1",
        "np.linalg.matrix_power(a, 1)[0] = 2",
        "np.fill_diagonal(a, b[0, :3]); np.copyto(b, a, where=a > 0)",
        "np.put_along_axis(a, b.argsort(1)[:, :2], 9, 1); b.sort(0)",
        "np.maximum.at(a, (b[0] > 0).astype(int), b); np.subtract.at(b, ([0, 0], [1, 1]), 2)",
        "a[b > b.max() - 1e-9] = [5.0]; a[b >= np.sort(b, None)[-3]] = b[0, :3]",
        "s = a[b > 0]; r = s.real; r *= 2; a[b > 0] = s",
        "d = np.diag([1.0, 2, 3, 4]); d[0] = a[0]; t = np.tile([1.0], (4, 4)); t += b; a[...] = d + t",
        "c = np.zeros(4, np.uint32); np.add.at(c, b.argmax(0), b.argmin(0)); a[0] = c",
        "a[...], b[...] = b.copy(), a.copy()",
        "a[0] = np.nanvar(np.where(b > 0, b, np.nan), 0, ddof=2)",
    ],
)
@pytest.mark.filterwarnings("ignore:Degrees of freedom")
def test_arguments_end_as_in_numpy(lines):
    ours, theirs = ([normal(4, 4), normal(4, 4, seed=1)] for _ in range(2))
    run(lines, *ours)
    run(lines, *theirs, compile=lambda program: program)
    assert_same(ours, theirs, rtol=1e-14)


@pytest.mark.parametrize(
    "lines",
    [
        "w = np.zeros(3); plain.asarray(w)[0] = 5; return w",
        "w = np.arange(6.0); w.resize(2, 3, refcheck=False); return w",
        "s = a[a[:, 0] > 0]; c = s[:, 1]; c *= 10; return s.sum()",
        "w = plain.zeros(4); w[0] = a[0, 0]; return w",
        "w = plain.zeros((4, 4)); w[:] = a; return w",
        "w = plain.zeros(4); plain.add.at(w, a.argmax(0), 1); return w",
        "w = a.astype('i1'); np.maximum.at(w, [0], b.astype('i2')[:1]); return w",
    ],
)
def test_a_write_is_never_lost(lines):
    arrays = normal(4, 4), normal(4, 4, seed=1)
    assert_same(run(lines, *arrays, compile=ff.function), run(lines, *arrays, compile=lambda program: program), 1e-14)


@pytest.mark.parametrize(
    "lines",
    [
        "a[3, 4] = 1; a[5, :3] += a[6, :3]",
        "a.T[2:][0, :5] = b[0, :5]",
        "a.reshape(-1)[::100_000] *= 2",
        "a[:, 1][b[0, :3].argsort()] = 0; np.add.at(a, ([1, 1], [2, 2]), 1.0)",
        "first = a[0, :4].copy(); a[0, :4] = a[1, :4]; a[1, :4] = first",
    ],
)
def test_an_update_moves_only_what_it_touches(lines):
    a = np.zeros((1000, 1000))
    report = run(lines, a, a.copy(), compile=lambda program: ff.function(program).explain)
    assert sum(step.bytes_read + step.bytes_written for step in report.steps) < 1000, report


def test_a_whole_array_update_is_one_pass():
    def step(position, velocity):
        velocity -= 0.1 * position
        position += 0.1 * velocity

    (kernel,) = ff.function(step).explain(normal(10**5), normal(10**5)).steps
    assert kernel.bytes_written == 2 * 8 * 10**5


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("row", "column"), [(2, 3), (3, 2), (1, 1)])
def test_a_line_that_crosses_its_source_is_as_in_numpy(order, row, column):
    def cross(m, v, i, j):
        m[i] = m[:, j]
        v[::2] = v[:4]
        v[:4] = v[1::2]

    ours, theirs = ([np.arange(16.0).reshape(4, 4).copy(order), np.arange(8.0)] for _ in range(2))
    ff.function(cross)(*ours, row, column), cross(*theirs, row, column)
    assert_same(ours, theirs)


def test_a_mask_beside_a_computed_index():
    def pick(x, mask, at):
        x[at, :, mask] += 1
        return x[mask[:3], at].sum(), x[at, :, mask].sum(0), x[:, at, mask].sum(1)

    given = np.array([True, False, True, True, False]), np.int64(-2)
    ours, theirs = (np.arange(60.0).reshape(3, 4, 5) for _ in range(2))
    assert_same((ff.function(pick, strict=True)(ours, *given), ours), (pick(theirs, *given), theirs))

"""What fuses with what, and what is never stored."""

import functools
import tracemalloc

import numpy as np
import pytest
from helpers import assert_same, check, kernel_count, normal

import fusedflow as ff
from asv_benchmarks.workloads import WORKLOADS
from examples.demo import classify
from fusedflow._compiler import pipeline
from fusedflow._compiler.fusion.machine import Machine
from fusedflow._frontend.capture.library import Native

ONE_KERNEL = "triad gelu black_scholes haversine adam softmax layer_norm heat_step gravity".split()


def workload(name):
    return functools.partial(WORKLOADS[name].program, np), WORKLOADS[name].inputs(np.random.default_rng(0))


def peak_bytes(function, *args):
    compiled = ff.function(function)
    with ff.options(jit=True):
        compiled(*args)
    tracemalloc.start()
    try:
        compiled(*args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_agree_with_numpy(name):
    program, inputs = workload(name)
    actual, expected = ff.function(program)(*inputs), program(*inputs)
    for ours, theirs in zip(*(r if isinstance(r, tuple) else [r] for r in (actual, expected)), strict=True):
        assert_same(ours, theirs, atol=100 * np.finfo(theirs.dtype).eps * np.abs(theirs).max())


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_workloads_that_are_one_kernel(name):
    program, inputs = workload(name)
    assert kernel_count(program, *inputs) == 1


def test_identities_do_not_break_a_chain():
    def chain(x):
        for _ in range(10):
            x = ff.identity(np.sin(x) + 1, name="link")
        return x

    report = ff.function(chain).explain(normal(1000))
    assert len(report.steps) == 1
    assert report.removed["identity"] == 10
    assert "identity" not in report.kernels[0].ops


def test_gravity_stores_nothing_per_pair():
    program, (position, mass) = workload("gravity")
    assert peak_bytes(program, position, mass) < 4 * position.nbytes


def test_the_digits_classifier_stores_no_pairs_by_features():
    test, train, one_hot = normal(400, 64), normal(1300, 64), normal(1300, 10)
    assert peak_bytes(classify, test, train, one_hot, 2.0) < 2 * 400 * 1300 * 8


def test_logistic_loss_and_gradient_read_the_matrix_once():
    def loss_and_gradient(weight, features, sign):
        margin = sign * (features @ weight)
        loss = np.mean(np.log1p(np.exp(-margin))) + 0.01 * np.sum(weight * weight)
        slope = -sign / (1 + np.exp(margin))
        return loss, features.T @ slope / len(sign) + 0.02 * weight

    _, (weight, features, sign) = workload("logistic_loss")
    for matrix in (features, np.asfortranarray(features)):
        (kernel,) = ff.function(loss_and_gradient).explain(weight, matrix, sign).steps
        assert kernel.bytes_read == weight.nbytes + features.nbytes + sign.nbytes
        assert kernel.bytes_written == weight.nbytes + 8
        check(loss_and_gradient, weight, matrix, sign, rtol=1e-11)


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def group_norm(x):
    groups = x.reshape(len(x), 4, -1)
    return ((groups - groups.mean(-1, keepdims=True)) / groups.std(-1, keepdims=True)).reshape(x.shape)


FUSED = {
    "views": (lambda x: (np.exp(x.T[::-1, 1:]) * x.T[:, :-1]).reshape(-1) + 1, (50, 40)),
    "flattened outer product": (lambda x: (x[:, None] * x).ravel().sum(), (300,)),
    "several results": (lambda x: (np.exp(x), np.exp(x).sum(0), np.exp(x).max(1), x.argmin()), (600, 70)),
    "batched softmax": (softmax, (6, 50, 70)),
    "softmax over a middle axis": (lambda x: softmax(x, 1), (20, 50, 70)),
    "softmax over a short axis": (softmax, (5000, 3)),
    "group norm": (group_norm, (10, 16, 9, 9)),
    "variance by row": (lambda x: x.var(axis=1), (500, 100)),
    "stacked components": (lambda x: np.stack([np.sin(x), np.cos(x), x], axis=-1).sum(-1) * x, (1000,)),
    "concatenated columns": (lambda x: softmax(np.concatenate([x, x[:, :20] * 2], axis=1)), (300, 50)),
    "a small operand first": (lambda x: x * np.exp(x[0]), (500, 100)),
    "pairwise rows": (lambda x: softmax(-((x[:, None] - x) ** 2).sum(-1)).argmin(1), (200, 20)),
    "two layers": (lambda x: softmax(np.tanh(x @ x[:40]) @ x[:30].T), (200, 40)),
    "rolled stencil": (lambda x: sum(np.roll(x, by, axis) for by in (1, -2) for axis in (0, 1)) - x, (90, 70)),
    "padded stencil": (lambda x: np.diff(np.pad(x, 1), 2, axis=0)[:, 1:-1] + x, (90, 70)),
    "skinny product": (lambda x: np.tanh(x @ x[:3].T).sum(0), (500, 40)),
}


@pytest.mark.parametrize("name", FUSED)
def test_programs_that_are_one_kernel(name):
    function, shape = FUSED[name]
    assert kernel_count(function, normal(*shape)) == 1
    check(function, normal(*shape), rtol=1e-11, atol=1e-13)


def test_a_costly_stencil_input_is_stored_rather_than_recomputed():
    def smoothed(x):
        e = np.exp(x)
        return e[2:] + e[1:-1] + e[:-2]

    (kernel,) = ff.function(smoothed).explain(normal(1000)).kernels
    assert kernel.ops == ("exp", "add", "add")
    assert kernel.bytes_written == 998 * 8
    first, _ = ff.function(lambda x: (e := np.exp(x))[500:] + e[:500]).explain(normal(1000)).kernels
    assert "other rows" in first.reason


def _interior_written(x):
    out = np.zeros_like(x)
    out[1:-1, 1:-1] = x[2:, 1:-1] - x[1:-1, :-2]
    return out


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ((y := np.exp(x))[2:, 1:] - y[:-2, :-1]).sum(),
        lambda x: (y := np.exp(x), y[1:] - y[:-1]),
        lambda x: np.roll(y := np.exp(x), 1, 1) - np.roll(y, -2, 1),
        lambda x: np.exp(np.cumsum(x / 9, 1)).mean(1),
        lambda x: np.exp(np.cumsum(x / 9, 0)).mean(0),
        _interior_written,
    ],
)
def test_stencils_and_running_totals_fuse_with_their_neighbours(function, modest_caches):
    check(function, normal(300, 200), rtol=1e-11, atol=1e-11)
    assert kernel_count(function, normal(300, 200)) == 1


def test_a_value_that_dwarfs_its_sources_is_recomputed_rather_than_stored():
    def normalised(x):
        affinity = np.exp(-((x[:, None] - x) ** 2))
        return (affinity / affinity.sum()).max(axis=1)

    assert peak_bytes(normalised, normal(2000)) < 2000 * 2000
    check(normalised, normal(2000), rtol=1e-12)


def as_machine(monkeypatch, vector_bytes, own_cache):
    monkeypatch.setattr(pipeline, "Machine", lambda *_: Machine(vector_bytes, 32 << 10, own_cache, 32 << 20))


@pytest.mark.parametrize(
    ("machine", "is_stored"), [((64, 1 << 20), False), ((16, 1 << 20), True), ((64, 2 << 20), True)]
)
def test_a_cheap_value_is_recomputed_if_storing_it_takes_longer(monkeypatch, machine, is_stored):
    as_machine(monkeypatch, *machine)

    def spread(x):
        centred = x - x.mean(0) - x.mean(1, keepdims=True) + x.mean()
        return np.abs(centred - (centred**2).mean()).sum()

    check(spread, x := normal(6000, 30), rtol=1e-12)
    assert ("writes  float64[6000, 30]" in str(ff.function(spread).explain(x))) == is_stored


@pytest.mark.parametrize(("vector_bytes", "kernels"), [(64, 1), (16, 2)])
def test_tiles_overlap_only_if_the_repeated_work_costs_less_than_the_traffic(monkeypatch, vector_bytes, kernels):
    def slope(x):
        return np.diff(np.tanh(np.sin(x)) + np.log1p(x * x) * np.arctan(np.cos(x)) * np.expm1(x), axis=0)

    as_machine(monkeypatch, vector_bytes, 1 << 20)
    check(slope, x := normal(400, 1000), rtol=1e-12, atol=1e-14)
    assert kernel_count(slope, x) == kernels


def test_a_tall_product_fuses_with_what_keeps_its_outer_axis():
    def shares(x, w):
        weights = np.exp(x @ w)
        return (weights / weights.sum(1, keepdims=True)).mean(2)

    check(shares, *(inputs := (normal(40, 24, 4), normal(4, 50))), rtol=1e-12)
    assert kernel_count(shares, *inputs) == 1


@pytest.mark.parametrize("width", [2, 3, 4, 7])
def test_a_scatter_of_short_rows_keeps_its_order(width):
    def scatter(rows, places):
        np.add.at(totals := np.zeros((5, width)), places, rows)
        (last := np.ones((9, width)))[places] = rows
        return totals, last

    check(scatter, normal(300, width), np.arange(300) ** 2 % 5)


def test_repeated_stencils_share_their_kernels():
    def sweeps(u):
        for _ in range(30):
            u = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) + u[1:-1, 1:-1]
        return u

    before = ff.stats()
    check(sweeps, normal(200, 200))
    assert ff.stats().kernels_compiled <= before.kernels_compiled + 3


def test_kernel_size_is_capped():
    def chain(x):
        for _ in range(3000):
            x = x * 0.999 + 0.001
        return x

    unrolled = ff.function(Native(chain))
    report = unrolled.explain(normal(50))
    assert 1 < len(report.kernels) < 20
    assert "slow to compile" in report.kernels[0].reason
    assert_same(unrolled(normal(50)), chain(normal(50)))


def test_results_follow_their_operands_layout_but_copies_are_c_ordered():
    x = np.asfortranarray(normal(40, 50))
    doubled, copied = check(lambda x: (x * 2, x.copy()), x)
    assert doubled.flags.f_contiguous
    assert copied.flags.c_contiguous


def test_optimizer_removes_unused_constant_and_duplicate_nodes():
    @ff.function
    def program(x):
        np.tan(x)
        return np.exp(x) * np.exp(x) + np.sqrt(ff.constant(4.0) + 5)

    report = program.explain(normal(100))
    assert sorted(report.kernels[0].ops) == ["add", "exp", "multiply"]
    assert report.removed == {"unused": 1, "identity": 1, "constant": 3, "duplicate": 1}


@pytest.mark.parametrize("shape", [(5000,), (70, 90)])
def test_a_computed_array_is_padded_and_rolled_where_it_is_used(shape):
    def step(u, rate):
        inner = u[(slice(1, -1),) * u.ndim]
        return u + np.pad(inner * inner - rate / 2, 1) - np.roll(u * rate, 2, -1)

    check(step, normal(*shape), 0.3)
    (*_, last) = ff.function(step).explain(normal(*shape), 0.3).kernels
    assert {"multiply", "subtract", "add"} <= set(last.ops)


def test_a_total_of_weights_does_not_part_a_loss_from_its_gradient():
    def loss(x, weights):
        shares = x / np.sum(x, axis=1, keepdims=True)
        return np.sum(weights * np.sqrt(1 + np.exp(shares / weights))) / np.sum(weights)

    args = 1 + np.abs(normal(2, 20_000, 4))
    report = ff.value_and_grad(loss).explain(*args)
    assert [kernel.bytes_written for kernel in report.kernels] == [8, 8 + args[0].nbytes]


def test_a_long_gradient_on_large_arrays_stores_no_step():
    def loss(rate):
        level = rate
        for _ in range(16):
            level = level - np.tanh(level / rate) * np.exp(-level)
        return np.sum(level)

    rate = 2 + np.abs(normal(20_000))
    gradient = ff.grad(Native(loss))
    assert len(gradient.explain(rate).kernels) == 1
    with ff.options(jit=False):
        expected = gradient(rate)
    assert_same(gradient(rate), expected, rtol=1e-13)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_a_wide_table_is_summed_over_its_rows_with_little_error(dtype):
    table = np.full((30_001, 300), 0.1, dtype)
    table[12_345, :3], table[20_000, 1] = (np.inf, np.inf, np.nan), -np.inf
    expected = np.array([np.inf, np.nan, np.nan, *[30_001 * float(table[0, 0].real)] * 297]).astype(dtype)
    assert_same(ff.function(lambda table: table.sum(axis=0))(table), expected, rtol=3e-7)

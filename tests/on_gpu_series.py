"""Tests of how a plan queues its work on GPU:0. They are run in the same ways as `on_gpu.py`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_same, normal

import fusedflow as ff
from fusedflow._base.gpus import IS_SIMULATED
from fusedflow._compiler.backends.cuda.drivers import driver_of
from fusedflow._compiler.passes import placement
from fusedflow._compiler.runtime import gpu_plan, gpu_series

CALLS = 3 if IS_SIMULATED else 40


def on_card(array):
    return ff.constant(array).to_device("GPU:0")


def spy(monkeypatch, owner, name):
    """Returns a list that gets the arguments of each call."""
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or real(*args))
    return calls


@pytest.fixture
def chains(monkeypatch):
    """The graphs that are built. NumPy's addresses may never repeat, so the simulator builds them at once."""
    monkeypatch.setattr(placement, "_MIN_GPU_LOOP_ELEMENTS", 8)
    if IS_SIMULATED:
        monkeypatch.setattr(gpu_series, "_RUNS_BEFORE_A_GRAPH", 1)
    return spy(monkeypatch, driver_of(0), "chain")


def relax(x, y):
    for _ in range(9):
        x, y = np.roll(y, 1) + x.mean(), x * np.arange(12.0) / 11
        for _ in range(3):
            y = y - np.roll(y, 2) / 4
    return x, y, x - y.max()


def test_a_graph_sees_new_values_and_leaves_earlier_results_alone(chains):
    compiled, kept = ff.function(relax, strict=True), []
    for seed in range(CALLS):
        given = normal(12, seed=seed), normal(12, seed=seed + 100)
        result = compiled(*map(on_card, given))
        assert_same([x.numpy() for x in result], list(relax(*given)), rtol=1e-12, atol=1e-13)
        kept += [] if seed % 16 else [(result[0], relax(*given)[0])]
    for tensor, expected in kept:
        assert_same(tensor.numpy(), expected, rtol=1e-12, atol=1e-13)
    assert chains


def diffuse(x, y):
    for _ in range(25):
        x, y = y, x + (np.roll(x, 1) - x.mean()) * np.linspace(0.1, 0.3, 12)
    return x, y


@pytest.mark.parametrize("most_steps", [1, 10, 2048])
def test_a_loop_gives_the_same_in_one_graph_as_trip_by_trip(chains, monkeypatch, most_steps):
    monkeypatch.setattr(gpu_plan, "_MOST_UNROLLED_STEPS", most_steps)
    compiled, given = ff.function(diffuse, strict=True), (normal(12), normal(12, seed=1))
    tensors = list(map(on_card, given))
    for _ in range(1 if IS_SIMULATED else CALLS):
        assert_same([x.numpy() for x in compiled(*tensors)], list(diffuse(*given)), rtol=1e-12, atol=1e-13)
    assert any(len(launches) >= 25 for (launches,) in chains) == (most_steps == 2048)


def test_an_error_in_a_graph_is_raised_and_then_forgotten(chains):
    compiled, x = ff.function(lambda x, i: (x - x[::-1].cumsum().max())[i].sum() * x), on_card(np.ones(40))
    for index in [3] * CALLS + [40, 3, -41, 3]:
        if abs(index) < 40:
            assert compiled(x, np.full(30, index)).tolist() == [-39 * 30] * 40
        else:
            with pytest.raises(IndexError):
                compiled(x, np.full(30, index))
    assert chains


def test_a_tensor_on_the_card_may_meet_arrays_of_any_length():
    compiled, x = ff.function(lambda x, y: x * y.sum()), on_card(np.ones(40))
    for length in 40, 40, 41, 41, 42, 42:
        assert compiled(x, np.ones(length)).tolist() == [length] * 40


def test_threads_share_a_plan(chains):
    compiled = ff.function(relax, strict=True)

    def work(seed):
        given = normal(12, seed=seed), normal(12, seed=seed + 100)
        tensors = list(map(on_card, given))
        for _ in range(1 if IS_SIMULATED else CALLS):
            assert_same(compiled(*tensors)[2].numpy(), relax(*given)[2], rtol=1e-12, atol=1e-13)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(2 if IS_SIMULATED else 8)))
    assert chains


def test_a_large_temporary_is_freed_before_the_results_are_allocated(monkeypatch):
    def program(x):
        for _ in range(2):
            x = x @ x
        return x @ x

    monkeypatch.setattr(gpu_plan, "_LARGE_BYTES", 800)
    series, x = spy(monkeypatch, gpu_plan, "make_series"), normal(10, 10)
    assert_same(ff.function(program)(on_card(x)).numpy(), program(x), rtol=1e-11, atol=1e-9)
    assert [len(steps) for _, _, steps, _, _ in series] == [1, 1, 1]


#: Products of two arrays of shape (2, 3, 24, 24), and whether cuBLAS can read their factors where they lie.
PRODUCTS = [
    (lambda a, b: a[1, 2, :9, :10] @ b[0, 1, 3:13, 5:16], True),
    (lambda a, b: a[1, 2, 2:12, :9].T @ b[0, 1, :10], True),
    (lambda a, b: a[0, 0, :18:2] @ b[0, 1, 1:12].T, True),
    (lambda a, b: a[..., :9].mT @ b[..., 1:11, :].mT, True),
    (lambda a, b: a[0, 0, :9] @ b, True),
    (lambda a, b: a[:, 1] @ b[:1, 2], True),
    (lambda a, b: a.reshape(144, 24) @ b.reshape(24, 144)[:, 7:20], True),
    (lambda a, b: a[0, 0, ::-1] @ b[0, 0], False),
    (lambda a, b: a[0, 0] @ b[0, 0, :, ::2], False),
    (lambda a, b: a[:, :2] @ b[:, 1:], False),
    (lambda a, b: a[::-1, 0] @ b[:, 0], False),
    (lambda a, b: a[1].transpose(1, 0, 2).reshape(24, 72)[:, :24] @ b[0, 0], True),
    (lambda a, b: a.mT.reshape(48, 72)[:, :48].T @ b.reshape(48, 72), False),
    (lambda a, b: np.lib.stride_tricks.sliding_window_view(a[0, 0, 0], 10) @ b[0, 0, :10], False),
]


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
def test_products_of_any_layout(dtype, monkeypatch):
    rng, commands = np.random.default_rng(0), spy(monkeypatch, driver_of(0), "_gemm")
    a, b = rng.integers(-4, 5, (2, 2, 3, 24, 24)) + 1j * rng.integers(-4, 5, (2, 2, 3, 24, 24))
    a, b = ((x if dtype[0] == "c" else x.real).astype(dtype) for x in (a, b))
    direct = []
    for product, _ in PRODUCTS:
        commands.clear()
        assert_same(ff.function(product, strict=True)(on_card(a), on_card(b)).numpy(), product(a, b), zero_signs=False)
        direct.append(bool(commands))
    assert direct == [is_direct for _, is_direct in PRODUCTS]


def test_a_real_stream_orders_graphs_products_and_uploads():
    import cupy

    def program(x, scale):
        y = np.tanh(x @ x * scale)
        return (y - y.mean(0)) @ (y - y.max(1, keepdims=True).T) / y.std()

    compiled, x = ff.function(program), normal(300, 300)
    with cupy.cuda.Stream(non_blocking=True):
        given = cupy.asarray(x)
        totals = [cupy.from_dlpack(compiled(given, 0.01 * step)).max() for step in range(1, CALLS)]
        assert_same([x.item() for x in totals], [program(x, 0.01 * s).max().item() for s in range(1, CALLS)], rtol=1e-9)


def test_a_loop_records_its_states_on_the_card(chains, monkeypatch):
    def program(x):
        states = []
        for _ in range(40):
            x = np.sin(x) + 0.5
            states.append(x)
        return np.stack(states)

    given, downloads = on_card(x := normal(12 if IS_SIMULATED else 5000)), spy(monkeypatch, driver_of(0), "download")
    result = ff.function(program, strict=True)(given)
    assert (result.device, [each.size for (each,) in downloads if each.size > 1]) == (given.device, [])
    assert_same(result.numpy(), program(x), rtol=1e-12)

"""Tests that need GPU:0. `make gpu` runs them on a card, and `test_cuda.py` in Numba's simulator."""

import copy
import functools
import math

import fuzz
import fuzz_ensembles
import fuzz_loops
import fuzz_reductions
import fuzz_writes
import grid_programs
import numpy as np
import pytest
from frontend.test_ufuncs import cases_for, compare
from helpers import assert_same, count_halvings, normal

import fusedflow as ff
from asv_benchmarks import gpu_race
from fusedflow._base.gpus import IS_SIMULATED
from fusedflow._compiler.backends.cuda import grids as grid_schedules
from fusedflow._compiler.backends.cuda import toolchain
from fusedflow._compiler.backends.cuda.drivers import driver_of
from fusedflow._compiler.backends.cuda.thread_groups import Geometry
from fusedflow._compiler.fusion import expansion
from fusedflow._compiler.loops import grids
from fusedflow._compiler.passes import placement

CPU, GPU = (f"/job:localhost/replica:0/task:0/device:{kind}:0" for kind in ("CPU", "GPU"))
# The simulator takes about a third of a millisecond for each element.
LONG, PROGRAMS, ELEMENTS = (70, 40, 600) if IS_SIMULATED else (300_001, 300, fuzz.MOST_ELEMENTS)
GEOMETRIES = (
    [Geometry(4, 2, 32), Geometry(8, 2, 8)] if IS_SIMULATED else [Geometry(resident=n) for n in (64, 4096, 2**18)]
)
cuda = toolchain._cuda()  # A plain import warns under NumPy 2.5.
on_gpu = functools.partial(ff.function, device="GPU:0")


def check(function, *args, **tolerance):
    """Asserts that `function` runs entirely on the GPU, and gives NumPy's answers."""
    compiled = on_gpu(function)
    assert {step.device for step in compiled.explain(*args).steps if step.name != "transfer"} == {GPU}
    assert_same(compiled(*args), function(*args), **tolerance)


class Foreign:
    """Stands for another library's GPU array. In the simulator it wraps a NumPy array, but reports a CUDA device."""

    def __init__(self, values):
        self.array = driver_of(0).upload(values)

    def __array__(self, *_, **__):
        raise TypeError("no implicit copy to the host")

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return 2, 0

    def values(self):
        return driver_of(0).download(self.array)


@pytest.fixture
def traffic(monkeypatch):
    """Records the size of each array that is copied between the host and the GPU."""
    driver, sizes = driver_of(0), {"upload": [], "download": []}
    for name, real in ((name, getattr(driver, name)) for name in sizes):
        monkeypatch.setattr(driver, name, lambda x, name=name, real=real: sizes[name].append(x.size) or real(x))
    return sizes


@pytest.mark.parametrize("dtype", ["c8", "c16", "f2"])
def test_complex_numbers_and_float16(dtype):
    def function(z, places):
        totals = np.zeros(5, z.dtype)
        np.add.at(totals, places, z[0])
        return np.where(z.real > 0, z * z - 2, np.exp(z)), abs(z).max(1), z.sum(0), z[:, places].T + 1, totals

    z = np.rint(normal(3, 20) + 1j * normal(3, 20, seed=1))
    check(function, (z.real if dtype == "f2" else z).astype(dtype), np.arange(20) % 5, rtol=4 * np.finfo(dtype).eps)


@pytest.fixture(params=GEOMETRIES, ids=str)
def seeds(request, monkeypatch):
    """Some seeds for each geometry. On a card that seems small, small arrays get the layouts of large ones."""
    monkeypatch.setattr(driver_of(0), "geometry", request.param)
    return range(GEOMETRIES.index(request.param), PROGRAMS, len(GEOMETRIES))


def test_random_programs(seeds):
    assert sum(fuzz.check_seed(seed, "GPU:0", ELEMENTS) for seed in seeds) >= 0.8 * len(seeds)


def test_random_reductions(seeds):
    assert all(fuzz_reductions.check_seed(seed, "GPU:0", ELEMENTS) for seed in seeds)


def test_random_writes():
    assert sum(fuzz_writes.check_seed(seed, "GPU:0") for seed in range(PROGRAMS // 3)) >= 0.2 * PROGRAMS


@pytest.mark.parametrize("code", ["f4", "i1"] if IS_SIMULATED else "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split())
def test_ufuncs_on_awkward_values(code):
    step = 7 if IS_SIMULATED else 1
    cases = [(u, [np.ravel(x)[::step] for x in xs] if u.nin > 1 else xs) for u, xs in cases_for(*[np.dtype(code)] * 2)]
    with ff.device("GPU:0"):
        compare(cases)


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
@pytest.mark.parametrize("shape", [(LONG, 5), (3, LONG), (33, 20)])
def test_reductions_fuse_with_producers_and_consumers(shape, geometry, monkeypatch):
    def program(x):
        e = np.exp(x - x.max(axis=1, keepdims=True))
        return e / e.sum(axis=1, keepdims=True), x - (x * x).mean(axis=0), abs(x).sum(), x.argmin(), x.argmax(axis=0)

    monkeypatch.setattr(driver_of(0), "geometry", geometry)
    check(program, normal(*shape), rtol=1e-11, atol=1e-13)


def test_arrays_that_vectors_cannot_load():
    whole = Foreign(np.arange(41, dtype=np.float32))
    compiled, parts = ff.function(lambda x: (x + x.sum()) * 2), [copy.copy(whole), copy.copy(whole)]
    for start, part in enumerate(parts):
        part.array = whole.array[start : start + 40]
        assert_same(compiled(part).numpy(), compiled.__wrapped__(part.values()))


def test_a_long_float32_sum_does_not_drift():
    x = np.full(5000 if IS_SIMULATED else 100_000_000, 0.1, np.float32)
    assert on_gpu(np.sum)(x) == pytest.approx(x.sum(dtype=float), rel=1e-6)


def test_gathers_scatters_and_index_errors():
    def program(table, index, weights):
        totals, last = np.zeros_like(table), np.zeros_like(table)
        np.add.at(totals, index, weights[:, None] * table[index])
        last[index] = weights[:, None]
        return totals, last

    table, index = normal(9, 3), np.arange(LONG) * 5 % 17 - 8
    check(program, table, index, normal(LONG), rtol=1e-9, atol=1e-9)
    index[-2] = 9
    with pytest.raises(IndexError, match="out of bounds"):
        on_gpu(program)(table, index, normal(LONG))


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "u8", "i2"])
def test_scatters_with_repeated_indices(dtype):
    ufuncs = [np.subtract, np.maximum, np.minimum, *([np.multiply, np.bitwise_xor] if dtype[0] != "f" else [])]

    def program(x, index, values):
        results = [x.copy() for _ in range(len(ufuncs) + 5)]
        for ufunc, result in zip(ufuncs, results, strict=False):
            ufunc.at(result[0], index, values)
        results[-1][1, index] = values
        results[-2][::-1, index] = values + x[:, :1]
        results[-3][np.arange(3)[:, None], (index + np.arange(3)[:, None]) % 9] = values
        results[-4].T[index] = values[:, None]
        results[-5][:, index] = 7
        return results

    rng, count = np.random.default_rng(0), min(LONG // 2, 5000)
    x, values = (rng.integers(0, 50, shape).astype(dtype) * 2 + 1 for shape in ((3, 9), count))
    values[5] = np.nan if dtype[0] == "f" else 3
    with np.errstate(invalid="ignore"):
        check(program, x, rng.integers(-7, 7, count), values)


def test_exact_powers_are_exact():
    bases, exponents = (axis.ravel() for axis in np.meshgrid([2.0, 3, 5, 7, 10, -3], np.arange(8.0)))
    check(np.power, bases, exponents)


def test_rolls_and_paddings():
    def program(u):
        padded = np.pad(u, 1, mode="edge")
        return np.roll(u, 1, 0) - np.roll(u, (-2, 3), (0, 1)), (padded[2:, 1:-1] * np.roll(u, -1, 1)).max(1)

    def with_a_scalar(x):
        y = x[0] + x
        return y - np.roll(y, -1)

    check(program, normal(9, LONG))
    check(with_a_scalar, normal(LONG))


def test_random_numbers_match_the_cpu():
    def draw(seed):
        generator = ff.random.default_rng(seed)
        return generator.integers(0, 1000, LONG), generator.random(LONG, np.float32), generator.standard_normal(LONG)

    assert_same(on_gpu(draw)(np.int64(5)), ff.function(draw)(np.int64(5)), rtol=1e-12, atol=1e-14)


def test_library_steps():
    def program(a, b):
        return (
            np.tanh(a.T @ b),
            np.sort(a),
            np.argsort(b, 0),
            np.cumsum(a[::-1], 0),
            np.linalg.solve(a, b),
            np.fft.rfft(a),
        )

    check(program, normal(12, 12), normal(12, 10), rtol=1e-9, atol=1e-11)
    check(np.fft.irfft, np.full(8193, 1 + 100j, np.complex64), atol=1e-3, zero_signs=False)
    check(np.copysign, np.ones(3), -0.0)
    with pytest.raises(np.linalg.LinAlgError):
        on_gpu(np.linalg.inv)(np.zeros((3, 3)))


@ff.elementwise_op(gradient=lambda g, y, x: g / (1 + np.exp(-x)))
def softplus(x):
    return max(x, 0.0) + math.log1p(math.exp(-abs(x)))


halvings = ff.elementwise_op(count_halvings)


def test_plugin_ops_fuse_or_run_between_transfers():
    x = 9 * normal(LONG)
    fused, between = on_gpu(lambda x: softplus(x * 2) + 1), on_gpu(lambda x: halvings(x * 2) + 1)
    assert [kernel.device for kernel in fused.explain(x).kernels] == [GPU]
    assert_same(fused(x), np.logaddexp(2 * x, 0) + 1, rtol=1e-14)
    assert [kernel.device for kernel in between.explain(x).kernels] == [GPU, CPU, GPU]
    assert_same(between(x), np.ceil(np.log2(np.maximum(2 * x, 1))) + 1)


@pytest.fixture
def small_grids(monkeypatch):
    """Any loop is worth a grid or launches, and a grid's threads must take several iterations each."""
    monkeypatch.setattr(placement, "_MIN_GPU_LOOP_ELEMENTS", 16)
    monkeypatch.setattr(grids, "_FEWEST_THREADS", 1)
    monkeypatch.setattr(grid_schedules, "_MOST_FOLDING_BLOCKS", 5)


@pytest.mark.usefixtures("small_grids")
@pytest.mark.parametrize("case", grid_programs.cases(min(LONG // 2, 3000)), ids=lambda case: case[0].__name__)
def test_independent_loops_become_grids(case, traffic):
    program, *args = case
    assert "a grid of GPU threads" in str(on_gpu(program).explain(*args))
    assert_same(on_gpu(program, strict=True)(*args), expected := program(*args), rtol=1e-12)
    results = expected if isinstance(expected, tuple) else [expected]
    assert sum(size > 1 for size in traffic["download"]) == sum(np.size(result) > 1 for result in results)


@pytest.mark.usefixtures("small_grids")
def test_a_scan_does_not_wait_and_a_while_loop_stops(traffic):
    x = ff.constant(np.ones(40, np.float32)).to_device("GPU:0")
    scanned = ff.scan(lambda carry, _: (carry + carry.mean(), None), x, length=2)[0]
    assert (scanned.device, traffic["download"]) == (GPU, [])
    assert_same(ff.while_loop(lambda x: x[0] < 3, lambda x: x * 2, x).numpy(), scanned.numpy())
    assert set(scanned.numpy()) == {4}


@pytest.mark.usefixtures("small_grids")
def test_loops_of_launches_take_as_many_trips_as_in_python(traffic):
    def stopping(x):
        for _ in range(100):
            if (total := x.sum()) > 300:
                break
            x = x + total // 100 + 1
        return x

    def skipped(x):
        if x[0] > 1:
            for _ in range(100):
                x = x + x.max() % 3
        return x

    def counted(x, counts):
        for _ in range(counts[0], counts[1]):
            x = x + x.max() % 3
        return x

    x, waits = np.ones(20), []
    for program, *args in [stopping], [skipped], *([counted, np.array([2, stop])] for stop in (0, 3, 9)):
        assert "Python loop" in str(on_gpu(program).explain(x, *args))
        traffic["download"].clear()
        assert_same(on_gpu(program, strict=True)(x, *args), program(x, *args))
        waits.append(len(traffic["download"]))
    assert waits[-1] == waits[-2]


@pytest.mark.usefixtures("small_grids")
def test_random_time_loops():
    assert all(fuzz_ensembles.check_seed(seed, "GPU:0", min(LONG // 7, 3000)) for seed in range(PROGRAMS // 5))


def test_short_running_totals_fuse(monkeypatch):
    def program(x):
        return np.cumsum(x * 2, 0) - 1, np.cumprod(x[::-1].T, 1)[:, -1].max()

    monkeypatch.setattr(expansion, "_FEWEST_GPU_TOTALS", 8)
    x = normal(5, LONG)
    assert "CuPy" not in str(on_gpu(program).explain(x))
    check(program, x, rtol=1e-15)


@pytest.mark.parametrize(
    ("shape", "axis"), [((LONG,), 0), ((2, 27), 1), ((2, 6, 2), 1), ((LONG // 5, 3), 0), ((4, 1), 0)]
)
def test_long_running_totals_fuse_in_blocks(shape, axis, monkeypatch):
    def program(x):
        peaks = np.maximum.accumulate(sums := np.cumsum(x, axis), axis)
        return sums, (peaks - sums).max(), np.cumprod(x.astype(int) | 1, axis), np.cumsum(-0.0 * abs(x), axis)

    monkeypatch.setattr(expansion, "_GPU_BLOCK", 3 if IS_SIMULATED else expansion._GPU_BLOCK)
    x = np.rint(9 * normal(*shape))
    assert "cumsum cannot" not in str(on_gpu(program).explain(x))
    check(program, x)


@pytest.mark.parametrize("first", [0, 1e-300])
def test_a_product_overflows_only_where_numpys_does(first):
    x = np.ones(LONG)
    x[7:10] = first, 1e200, 1e200
    check(lambda x: (np.prod(x), np.cumprod(x)), x)


@pytest.mark.usefixtures("small_grids")
def test_a_bad_index_in_a_grid_is_an_error():
    with pytest.raises(IndexError):
        on_gpu(grid_programs.histogram)(np.arange(40) % 8)


@pytest.mark.usefixtures("small_grids")
@pytest.mark.parametrize("start", [0] if IS_SIMULATED else range(0, PROGRAMS, 50))
def test_random_loops(start):
    # Nested serial loops take minutes to simulate.
    for seed in (0, 1, 3, 7) if IS_SIMULATED else range(start, start + 50):
        fuzz_loops.check(seed, on_gpu)


@pytest.mark.usefixtures("small_grids")
def test_a_loop_updates_an_objects_gpu_array_in_place():
    class Field:
        def step(self):
            for i in range(len(self.values)):
                self.values[i] = self.values[i] * 2 + i
            self.steps += 1

    field, given = Field(), Foreign(np.ones(40))
    field.values, field.steps = given, 0
    for _ in range(2):
        ff.function(Field.step, strict=True)(field)
    assert field.values is given and field.steps == 2
    assert_same(given.values(), 4 + 3 * np.arange(40.0))


def test_eager_ops_and_tapes():
    with ff.device("GPU:0"):
        x, zeros = ff.constant([1.0, 2.0, 3.0]), ff.zeros(3)
    with ff.GradientTape() as tape:
        tape.watch(x)
        y = np.sum(x[1:] ** 2 * np.array([1.0, 10.0]))
    gradient = tape.gradient(y, x)
    zeros[1] = y
    assert {tensor.device for tensor in (x, zeros, y, gradient)} == {GPU}
    assert (float(y), gradient.tolist(), zeros.tolist()) == (94, [0, 4, 60], [0, 94, 0])
    with ff.device("CPU:0"):
        assert (x + 1).device == CPU
    assert (x.to_device("cpu").device, (x * 1j).tolist()) == (CPU, [1j, 2j, 3j])
    assert ff.function(lambda y: x + y)(np.ones(3)).tolist() == [2, 3, 4]


def test_variables_and_results_stay_on_the_gpu(traffic, tmp_path):
    def run(device):
        with ff.device(device):
            w, data = ff.Variable(np.ones(9)), ff.constant(normal(9))
        optimizer = ff.optimizers.Adam(0.1)

        @ff.function
        def step(data):
            optimizer.minimize(lambda: np.sum((w - data) ** 2))
            return w * 2

        step(data)
        for sizes in traffic.values():
            sizes.clear()
        return w, optimizer, [step(data) for _ in range(2)][-1]

    expected, (w, optimizer, result) = run("CPU:0")[0].numpy(), run("GPU:0")
    assert (w.device, result.device, traffic["download"]) == (GPU, GPU, [])
    assert set(traffic["upload"]) <= {1}
    saver = ff.Saver([w, optimizer])
    path = saver.save(None, tmp_path / "model")
    w.assign(np.zeros(9))
    saver.restore(None, path)
    assert w.device == GPU
    assert_same(w.numpy(), expected, rtol=1e-13)


def test_a_failed_run_changes_no_variable():
    with ff.device("GPU:0"):
        v = ff.Variable([1, 2])
    with pytest.raises(IndexError):
        ff.function(lambda i: v.assign_add(v[i]))(np.int64(2))
    assert v.tolist() == [1, 2]


def test_sessions_and_gradients_follow_devices():
    with ff.Graph().as_default() as graph:
        x = ff.placeholder(ff.float64, (None,))
        with ff.device("/gpu:0"):
            w = ff.Variable(2.0)
            inner = np.sin(w * x)
        with ff.device("/cpu:0"):
            gradient = ff.gradients(np.sum(np.exp(inner)), [w])[0]
    values = normal(7)
    feeds = values, Foreign(values), ff.constant(Foreign(values))
    with ff.Session(graph=graph) as session:
        session.run(w.initializer)
        where = {op: k.device for k in session.explain(gradient, {x: values}).kernels for op in k.ops}
        assert (where["sin"], where["cos"], where["exp"]) == (GPU, GPU, CPU)
        expected = np.sum(np.exp(np.sin(2 * values)) * np.cos(2 * values) * values)
        for feed in feeds:
            assert_same(session.run(gradient, {x: feed}), expected, rtol=1e-13)


def test_other_libraries_arrays_pass_without_a_copy(traffic):
    @ff.function
    def program(x, out):
        out[::2] += x[::2]
        return x * 2

    x, out = Foreign(np.arange(6.0)), Foreign(np.ones(6))
    traffic["upload"].clear()
    result = program(x, out)
    driver = driver_of(0)
    first, second = driver.xp.from_dlpack(result), driver.xp.from_dlpack(result)
    assert (result.device, traffic) == (GPU, {"upload": [], "download": []})
    assert driver.address(first) == driver.address(second)
    assert (driver.download(first).tolist(), out.values().tolist()) == ([0, 2, 4, 6, 8, 10], [1, 1, 3, 1, 5, 1])
    with pytest.raises(ff.errors.TraceError, match="overlap"):
        ff.function(program.__wrapped__, strict=True)(x, copy.copy(x))
    variable = ff.Variable(x)
    driver.xp.from_dlpack(variable)[...] = 0
    assert (variable.device, variable.tolist()) == (GPU, list(range(6)))


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_real_cupy_and_torch_on_streams_of_their_own(library):
    xp = __import__(library)
    stream = xp.cuda.Stream(non_blocking=True) if library == "cupy" else xp.cuda.stream(xp.cuda.Stream())
    with stream:
        x = xp.ones(1 << 26, **({"device": "cuda"} if library == "torch" else {}))
        for _ in range(50):
            x += 1
        assert float(xp.from_dlpack(ff.function(lambda x: x * 2)(x)).min()) == 102


def test_errors():
    with pytest.raises(ff.errors.InvalidArgumentError, match=r"asks for /device:GPU:99.*device:GPU:0"):
        ff.function(np.sin, device="GPU:99")(np.ones(2))
    with pytest.raises(ff.errors.ResourceExhaustedError, match=r"(?s)GPU:0 is out of memory.*on_gpu\.py"):
        on_gpu(lambda x: np.broadcast_to(x, (1 << 50,)) + 1)(np.ones(1))
    assert on_gpu(np.negative)(np.ones(1)) == -1


def test_the_gpu_race_runs_fusedflow(monkeypatch):
    monkeypatch.setattr(gpu_race, "CALLS", 1)
    (seconds,), moved = gpu_race.race_once(*gpu_race.GROUPS["main"]["small_logp"], ["fusedflow"])
    assert (seconds > 0, moved) == (True, 4 * 16 * 8 + 8)
    assert gpu_race.copy_bandwidth(1000) > 0


def test_an_array_op_brings_its_own_kernel():
    @cuda.jit
    def kernel(x, differences, sums, lag):
        i = cuda.grid(1)
        if i < len(x) - lag:
            differences[i], sums[i] = x[i + lag] - x[i], x[i + lag] + x[i]

    def launch(x, differences, sums, *, lag):
        kernel[(len(x) + 31) // 32, 32](x, differences, sums, lag)

    @ff.array_op(result=lambda x, *, lag: [ff.TensorSpec(x.shape[0] - lag, x.dtype)] * 2, cuda=launch)
    def pairs(x, *, lag):
        return x[lag:] - x[:-lag], x[lag:] + x[:-lag]

    check(lambda x: np.asarray(np.multiply(*pairs(2 * x[::-1], lag=3))), normal(LONG), rtol=1e-13)

"""Faults that similar engines have shipped, each with its right value."""

import numpy as np
import pytest
from helpers import LENGTHS, assert_same, forks_with_threads, needs_posix, run_python
from numpy import inf, nan

import fusedflow as ff

INT_MIN = np.iinfo(np.int64).min
u8, f32 = np.uint8, np.float32

# name: (function, a value for each argument, the result)
ELEMENTWISE = {
    "inf times zero": (lambda x: x * 0, [inf], nan),
    "nan times zero": (lambda x: x * 0, [nan], nan),
    "negative times zero": (lambda x: x * 0, [-3.0], -0.0),
    "adding zero": (lambda x: 1 / (x + 0.0), [-0.0], inf),
    "constants by their bits": (lambda x: np.copysign(x, 0.0) - np.copysign(x, -0.0), [2.0], 4.0),
    "root of square": (lambda x: np.sqrt(x**2), [-3.0], 3.0),
    "root of overflowed square": (lambda x: np.sqrt(x**2), [1e200], inf),
    "square of root": (lambda x: np.sqrt(x) ** 2, [-3.0], nan),
    "no fused multiply-add": (lambda a, b, c, d: a * b - c * d, [0.1] * 4, 0.0),
    "isnan": (lambda x: np.isnan(x / 0), [0.0], True),
    "log of subnormal": (np.log, [1e-310], -713.8013788281542),
    "subnormal exp": (np.exp, [-720.0], 2.0322308024e-313),
    "maximum with nan": (lambda x: np.maximum(1.0, x), [nan], nan),
    "clip of nan": (lambda x: np.clip(x, -1, 1), [nan], nan),
    "lowest // -1": (lambda m: m // -1, [INT_MIN], INT_MIN),
    "positive % 0": (lambda x: x % 0, [7], 0),
    "negative % 0": (lambda x: x % 0, [-7], 0),
    "positive // 0": (lambda x: x // 0, [7], 0),
    "negative // 0": (lambda x: x // 0, [-7], 0),
    "floor division": (lambda x: x // 2, [-7], -4),
    "narrow sum wraps": (lambda u: (u + u) // 2, [u8(200)], u8(72)),
    "narrow negation wraps": (lambda u: -u < 10, [u8(200)], False),
    "bools add to a bool": (lambda a, b: a + b, [True, True], True),
    "python float is weak": (lambda x: x * 0.3, [f32(2)], f32(2) * f32(0.3)),
    "python int power is weak": (lambda x: x**3, [f32(2)], f32(8)),
    "numpy scalar is strong": (lambda x: x * np.float64(0.3), [f32(2)], 0.6),
}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise(name):
    function, values, result = ELEMENTWISE[name]
    compiled = ff.function(function)
    for length in LENGTHS:
        assert_same(compiled(*(np.full(length, value) for value in values)), np.full(length, result))


def test_lowest_integer_remainder_does_not_kill_the_process():
    code = """
        import numpy as np, fusedflow as ff
        remainder = ff.function(np.remainder)
        for dtype in np.int64, np.int32:
            for n in 1, 33, 200_003:
                lowest = np.full(n, np.iinfo(dtype).min, dtype)
                print(remainder(lowest, -1).any(), remainder(lowest, np.full(n, -1, dtype)).any())
    """
    assert run_python(code).split() == ["False"] * 12


@pytest.mark.parametrize("length", LENGTHS)
def test_scalar_argument_stays_weak(length):
    x, scale, power = np.full(length, 2, f32), ff.function(lambda x, k: x * k), ff.function(lambda x, k: x**k)
    assert_same(scale(x, 0.3), x * 0.3)
    assert_same(power(x, 3), x**3)
    assert_same(power(x, 3.0), x**3)
    assert_same(scale(x, np.float64(0.3)), x * np.float64(0.3))


def test_float32_sum_does_not_drift():
    total = ff.function(np.sum)(np.full(10**6, 0.1, f32))
    assert total.dtype == f32
    assert abs(total - f32(100000.01)) <= np.spacing(total)


def test_reductions_start_and_accumulate_rightly():
    assert_same(ff.function(np.min)(np.arange(20, 60, dtype=u8)), u8(20))
    assert_same(ff.function(np.max)(-np.arange(20, 60, dtype=np.int8)), np.int8(-20))
    assert_same(ff.function(np.sum)(np.int8([100] * 3)), np.int64(300))


def test_axes_of_length_one():
    product = ff.function(np.multiply)(np.array([[1.0], [2.0]]), np.array([[10.0, 20.0, 30.0]]))
    assert_same(product, np.array([[10.0, 20, 30], [20, 40, 60]]))

    @ff.function
    def shifted(x):
        z = ff.numpy.zeros(1)
        z[[0]] = 2
        return x + z

    assert_same(shifted(np.array([1.0, 2, 3])), np.array([3.0, 4, 5]))


def test_reducing_axes_of_length_zero_or_one():
    total = ff.function(lambda x, axis: x.sum(axis))
    assert_same(ff.function(np.matmul)(np.ones((3, 0)), np.ones(0)), np.zeros(3))
    assert_same(total(np.ones((0, 4)), 1), np.zeros(0))
    assert_same(total(np.ones((0, 4)), 0), np.zeros(4))
    assert_same(total(np.array([[4], [6]]), 1), np.array([4, 6]))


def test_read_only_and_byte_swapped_inputs():
    read_only = np.array([1.0, 2.0])
    read_only.flags.writeable = False
    for x in (read_only, read_only.astype(">f8")):
        result = ff.function(lambda x: x * 2)(x)
        assert_same(result, np.array([2.0, 4.0]))
        assert result.flags.writeable


@pytest.mark.parametrize("dtype", ["f8", "c16"])
@pytest.mark.parametrize("jit", [True, False])
def test_results_share_memory_just_as_in_numpy(dtype, jit):
    stored = np.ones(4, dtype)

    def program(x):
        y, total = x + 1, x.reshape(2, 2).sum(0)
        return x * 1.0, x, x.copy(), x[::-1], x.real, y, y, y[1:], y.reshape(2, 2), total, total[None], stored

    def sharing(function):
        arrays = [x, stored, *function(x), *function(x)]
        assert all(array.flags.writeable for array in arrays)
        return [[(a is b, np.shares_memory(a, b)) for b in arrays] for a in arrays]

    x = np.arange(4).astype(dtype)
    with ff.options(jit=jit):
        assert sharing(ff.function(program, strict=True)) == sharing(program)


def test_in_place_writes_do_not_overwrite_what_they_read():
    def shift(x):
        x[1:] = x[:-1]

    def add_reversed(x):
        x += x[::-1]

    def into_operand(x):
        np.subtract(3 * x, x, out=x)

    for function, before, after in (
        (shift, [0, 1, 2, 3], [0, 0, 1, 2]),
        (add_reversed, [0, 1, 2, 3], [3, 3, 3, 3]),
        (into_operand, [1, 2], [2, 4]),
    ):
        x = np.array(before, float)
        ff.function(function)(x)
        assert x.tolist() == after


@pytest.mark.parametrize("static", [(), "k"])
def test_one_and_one_point_zero_and_true_are_different_keys(static):
    scale = ff.function(lambda x, k: x * k, static=static)
    assert [scale(np.array([True]), k).dtype for k in (1, 1.0, True)] == [np.int64, np.float64, bool]


def test_the_disk_cache_sees_helpers_and_wiring(tmp_path):
    code = """
        import numpy as np, fusedflow as ff
        from helper import helper
        a, b = np.array([5]), np.array([2])
        print(*ff.function(lambda x: x + helper())(np.array([1])), *ff.function(lambda a, b: (a - b) * {})(a, b))
    """
    environment = {"PYTHONPATH": tmp_path, "PYTHONDONTWRITEBYTECODE": 1}
    for constant, factor, expected in ((10, "a", "11 15"), (20, "b", "21 6")):
        (tmp_path / "helper.py").write_text(f"def helper():\n    return {constant}\n")
        assert run_python(code.format(factor), **environment) == expected


@needs_posix
def test_loaded_and_compiled_kernels_do_not_collide(tmp_path):
    code = """
        import os, numpy as np, fusedflow as ff
        x = np.zeros(1)
        if os.fork() == 0:
            ff.function(lambda x: x + 1)(x)
            os._exit(0)
        os.wait()
        print(*(ff.function(f)(x)[0] for f in (lambda x: x + 1, lambda x: x + 2, lambda x: 3 - x)), ff.stats())
    """
    printed = run_python(code, FUSEDFLOW_CACHE_DIR=tmp_path)
    assert printed == "1.0 2.0 3.0 Stats(traces=3, kernels_compiled=1, kernels_loaded=1)"


@needs_posix
@forks_with_threads
def test_parallel_kernels_survive_concurrent_callers_and_fork():
    code = """
        import os, threading, numpy as np, fusedflow as ff
        from concurrent.futures import ThreadPoolExecutor
        total, x = ff.function(lambda x: (2 * x).sum()), np.ones(10**6)

        def in_child():
            if os.fork() == 0:
                print(total(x), threading.active_count(), flush=True)
                os._exit(0)
            os.wait()

        print(total(x))
        with ThreadPoolExecutor(2) as pool:
            print(*set(pool.map(total, [x] * 200)), flush=True)
            pool.submit(in_child).result()
    """
    assert run_python(code, FUSEDFLOW_THREADS=3).split() == ["2000000.0"] * 3 + ["3"]

"""The kernel cache, threads, recycled memory, options and the command line."""

import pickle
import tracemalloc

import numpy as np
import pytest
from helpers import IS_WINDOWS, TESTS, assert_same, normal, run_python

import fusedflow as ff
from fusedflow import _self_check as self_check
from fusedflow._compiler.backends.cpu import abi
from fusedflow._compiler.runtime import memory, scheduler
from fusedflow._ir.spec import Spec

JOB = """
    import sys, numpy as np, fusedflow as ff
    total = ff.function(lambda x: np.exp(x).sum())(np.zeros(1_000_000))
    print(total, ff.stats().kernels_compiled, ff.stats().kernels_loaded, "numba" in sys.modules)
"""


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def test_importing_does_not_import_numba():
    assert run_python("import sys, fusedflow; print('numba' in sys.modules)") == "False"


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: 2 * x + np.tanh(x), lambda n: (n,)),
        (lambda x: (x - x.mean()) / x.std(), lambda n: (n,)),
        (lambda x: x[1:] - x[:-1], lambda n: (n + 1,)),
        (softmax, lambda n: (n,)),
        (softmax, lambda n: (n, 50)),
        (softmax, lambda n: (20, n + 1024)),
        (lambda x: (x - x.mean(0)) / x.std(0), lambda n: (n, 40)),
    ],
)
def test_other_lengths_compile_nothing(function, shape):
    compiled = ff.function(function, strict=True)
    compiled(normal(*shape(100_000)))
    before = ff.stats()
    for length in [*range(9, 70), *np.geomspace(70, 200_000, 39).astype(int)]:
        x = normal(*shape(length))
        assert_same(compiled(x), function(x), rtol=1e-9, atol=1e-12)
    after = ff.stats()
    assert after.kernels_compiled == before.kernels_compiled and 0 < after.traces - before.traces < 50


def test_short_rows_share_a_kernel_for_each_number_of_registers():
    compiled, before = ff.function(lambda x: softmax(x * 1.5 + x), strict=True), ff.stats()
    for length in range(9, 70):
        x = normal(20, length)
        assert_same(compiled(x), softmax(x * 1.5 + x), rtol=1e-9, atol=1e-12)
    assert ff.stats().kernels_compiled <= before.kernels_compiled + 21  # Up to twelve, and the last is full or not.


def test_a_second_process_compiles_nothing_and_a_damaged_cache_heals(tmp_path):
    cache = {"FUSEDFLOW_CACHE_DIR": tmp_path / "cache"}
    assert run_python(JOB, **cache) == "1000000.0 1 0 True"
    assert run_python(JOB, **cache) == "1000000.0 0 1 False"
    assert IS_WINDOWS or (tmp_path / "cache").stat().st_mode & 0o077 == 0
    for path in (tmp_path / "cache").iterdir():
        path.write_bytes(path.read_bytes()[:-50])
    assert run_python(JOB, **cache) == "1000000.0 1 0 True"
    assert run_python(JOB, **cache) == "1000000.0 0 1 False"


def test_a_cache_that_cannot_be_written_warns_once(tmp_path):
    (tmp_path / "file").touch()
    with (
        ff.options(cache_dir=tmp_path / "file" / "cache"),
        pytest.warns(RuntimeWarning, match="cannot cache") as caught,
    ):
        results = [ff.function(lambda x, f=f: f(f(f(x))))(np.zeros(9, "f4")) for f in (np.arcsinh, np.arctanh)]
    assert len(caught) == 1
    assert_same(results, [np.zeros(9, "f4")] * 2)


def test_the_command_line(tmp_path):
    for name in ("old.ffkernel", "notes.txt"):
        (tmp_path / name).write_text("1234")
    environment = {"FUSEDFLOW_CACHE_DIR": tmp_path, "FUSEDFLOW_THREADS": 5}
    info = run_python(None, "-m", "fusedflow", "info", **environment)
    for fact in (ff.__version__, np.__version__, "CPU:0", "5 threads", "built-in", f"{tmp_path} (1 files, 4 bytes)"):
        assert fact in info
    assert run_python(None, "-m", "fusedflow", "clear-cache", **environment).startswith("removed 1 ")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_jit_off_compiles_nothing():
    assert run_python(JOB, FUSEDFLOW_JIT="off") == "1000000.0 0 0 False"


def test_options_nest_and_end():
    with ff.options(threads=7) as outer, ff.options(jit=False) as inner:
        assert (outer.threads, outer.jit, inner.threads, inner.jit) == (7, True, 7, False)
    with ff.options() as usual:
        assert (usual.jit, usual.max_nodes) == (True, 500_000)


def test_results_do_not_depend_on_the_thread_count():
    compiled, x = ff.function(lambda x: (x.sum(), x.sum(0), x.var(1), softmax(x))), normal(3000, 700, dtype="f4")
    first = compiled(x)
    for threads in (1, 2, 3, 16, 2):
        with ff.options(threads=threads):
            assert_same(compiled(x), first)


@pytest.mark.parametrize("size", [5_000, 1_234_567])
def test_large_results_are_recycled_only_when_no_view_is_left(size):
    add, x = ff.function(np.add), np.zeros(size)
    first = add(x, 1.0)
    address, view = first.ctypes.data, memoryview(first[5:][::2])
    del first
    second = add(x, 2.0)
    assert second.ctypes.data != address
    assert view[0] == view[-1] == 1
    del view
    assert add(x, 3.0).ctypes.data == address
    assert (second == 2).all()


def test_idle_memory_is_bounded():
    held = [memory.empty(Spec((40_000_000 + size,), np.dtype("u1")), (1,)) for size in range(20)]
    del held
    assert 400e6 < memory.pool()[abi.IDLE_BYTES] <= 2**29


@pytest.mark.parametrize("size", [0, 5, 100_000])
def test_results_own_their_memory(size):
    result = ff.function(lambda x: x + 1)(np.arange(size * 1.0))
    assert result.base is None
    for length in (300_000, 7):
        result.resize(length, refcheck=False)
        assert_same(result, np.where(np.arange(length) < size, np.arange(length) + 1.0, 0))
    assert_same(pickle.loads(pickle.dumps(result)), result)


def test_a_launch_that_fails_frees_what_it_has_allocated():
    compiled = ff.grad(lambda x, places: np.sort(np.exp(x) / np.exp(x).sum())[places].sum())
    x, good, bad = normal(100_000), np.array([1, 2]), np.array([1, 100_000])
    compiled(x, good)
    tracemalloc.start()
    for _ in range(20):
        with pytest.raises(IndexError):
            compiled(x, bad)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < x.nbytes


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8"])
def test_kernels_touch_nothing_outside_their_arrays(dtype):
    code = """
        import sys, numpy as np, fusedflow as ff
        from helpers import TESTS, between_guard_pages
        inside = between_guard_pages(1).view(sys.argv[1])
        inside[:] = 1
        program = ff.function(lambda x: (x + x[::-1], x[::3].sum(), x[: len(x) // 3 * 3].reshape(-1, 3).max(1)))
        print(all(program(x)[1] == len(x[::3]) for n in range(30, 70) for x in (inside[:n], inside[-n:])))
    """
    assert run_python(code, dtype, PYTHONPATH=TESTS) == "True"


def test_independent_library_calls_run_side_by_side(monkeypatch):
    made = []
    overlapped = scheduler.OverlappedPlan
    monkeypatch.setattr(scheduler, "OverlappedPlan", lambda *arguments: made.append(True) or overlapped(*arguments))
    a, b = normal(2, 600_000)
    assert_same(ff.function(lambda a, b: (np.sort(a), np.sort(b)), strict=True)(a, b), (np.sort(a), np.sort(b)))
    assert made


def test_the_self_check_reports_a_wrong_result(monkeypatch, capsys):
    answers = [1.0, 2.0]
    cases = [("sine", np.sin, [normal(9)]), ("unsteady", lambda x: x + answers.pop(), [normal(9)])]
    monkeypatch.setattr(self_check, "_cases", lambda _: cases)
    assert not self_check.check("cpu")
    assert capsys.readouterr().out.startswith("ok     sine\nFAILED unsteady\nAssertionError")

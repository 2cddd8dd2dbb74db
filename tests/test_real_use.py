"""What long-lived programs meet: threads, processes, Ctrl-C, bad caches, many shapes and absurd sizes."""

import errno
import gc
import os
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_same, needs_posix, normal, run_python

import fusedflow as ff
from fusedflow._compiler.backends import cache
from fusedflow._compiler.backends.cpu import host
from fusedflow._jit import region


def novel(name):
    """A function whose kernel no other test has made, with its values on `[0, 1, 2]`."""

    def program(x):
        for letter in name:
            x = (np.bitwise_xor, np.add, np.subtract, np.multiply, np.maximum)[ord(letter) % 5](x, ord(letter))
        return x

    return program, program(np.arange(3, dtype=np.uint16))


def test_eight_threads_meet_a_first_compile():
    (program, expected), start, before = novel("eight threads"), threading.Barrier(8), ff.stats()
    compiled = ff.function(program)

    def call(_):
        start.wait()
        return compiled(np.arange(3, dtype=np.uint16))

    with ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(call, range(8))), [expected] * 8)
    assert (ff.stats().traces, ff.stats().kernels_compiled) == (before.traces + 1, before.kernels_compiled + 1)


def test_processes_share_a_cache_and_pickled_functions(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("""
import multiprocessing, joblib, numpy as np, fusedflow as ff

@ff.elementwise_op
def bump(x):
    return x + 1

@ff.function
def total(x):
    return bump(x * 2).sum()

if __name__ == "__main__":
    inputs = [np.full(300_000, float(n)) for n in range(4)]
    with multiprocessing.get_context("spawn").Pool(4) as pool:
        print(*pool.map(total, inputs, chunksize=1))
    print(*joblib.Parallel(2)(map(joblib.delayed(total), inputs)))
    print(*map(total, inputs), ff.stats().kernels_compiled)
""")
    totals = "300000.0 900000.0 1500000.0 2100000.0"
    assert run_python(None, script, FUSEDFLOW_CACHE_DIR=tmp_path / "cache") == f"{totals}\n{totals}\n{totals} 0"


@needs_posix
def test_a_fork_during_another_threads_compile():
    printed = run_python("""
        import os, threading, time, warnings, numpy as np, fusedflow as ff
        warnings.simplefilter("ignore")
        def slow(x):
            for _ in range(16):
                x = np.tanh(x) + np.arcsinh(x)
            return x
        ff.function(np.negative)(np.ones(10))
        import fusedflow._compiler.backends.cpu.compilation as compilation
        started, real = threading.Event(), compilation.Emitter.emit
        compilation.Emitter.emit = lambda *args: started.set() or real(*args)
        threading.Thread(target=ff.function(slow), args=(np.ones(10, "f4"),)).start()
        started.wait()
        if os.fork() == 0:
            os._exit(int(ff.function(lambda x: (x >> 1) * x - (x | 9))(np.full(40, 6, "u2"))[0]))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    assert printed == "3"


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_stops_a_long_kernel(threads):
    total = ff.Variable(0.0)
    pairs = ff.function(lambda x: total.assign(np.sin(x[:, None] - x).sum() + len(x)))
    with ff.options(threads=threads):
        pairs(np.zeros(1000))
        gc.collect()  # Python drops a Ctrl-C that lands in a finalizer.
        threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            pairs(np.zeros(1_000_000))  # It would take most of an hour.
        assert (total.numpy(), pairs(np.zeros(2000))) == (1000, 2000)


@pytest.mark.parametrize(
    "stage",
    [
        "fusedflow._frontend.tracing.trace.make_node",
        "fusedflow._compiler.pipeline.group_units",
        "fusedflow._compiler.backends.cpu.emitter.emit_primitive",
        "fusedflow._compiler.backends.cpu.compilation._optimize",
        "fusedflow._compiler.backends.cache.save",
        "llvmlite.binding.ExecutionEngine.get_function_address",
    ],
)
def test_ctrl_c_during_a_compile(stage, monkeypatch):
    program, expected = novel(stage)
    compiled, x = ff.function(program), np.arange(3, dtype=np.uint16)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stage, lambda *_, **__: signal.raise_signal(signal.SIGINT))
        compiled(x)
    assert_same(compiled(x), expected)


def test_ctrl_c_while_numba_is_imported(tmp_path):
    code = """
        import signal, sys, numpy as np, fusedflow as ff
        sys.addaudithook(
            lambda event, args: event == "import" and args[0] == "numba.core.types.scalars" and signal.raise_signal(2)
        )
        try:
            ff.function(np.negative)(np.ones(1))
        except KeyboardInterrupt:
            print(ff.function(np.negative)(np.ones(1)))
    """
    assert run_python(code, FUSEDFLOW_CACHE_DIR=tmp_path) == "[-1.]"


def test_a_full_disk_warns_once_and_leaves_nothing(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    with ff.options(cache_dir=tmp_path), warnings.catch_warnings(record=True, action="always") as caught:
        for program, expected in map(novel, ("a full disk", "still full")):
            assert_same(ff.function(program)(np.arange(3, dtype=np.uint16)), expected)
    assert (len(caught), list(tmp_path.iterdir())) == (1, [])


@needs_posix
def test_the_cache_is_private_and_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_BYTES", 3500)
    monkeypatch.setattr(cache, "_SAVES_BETWEEN_TRIMS", 1)
    with ff.options(cache_dir=tmp_path / "new"):
        for age, key in enumerate("abcdef"):
            cache.save(key, bytes(1000))
            os.utime(tmp_path / "new" / f"{key}.ffkernel", (age, age))
            cache.load("a")
        assert sorted(path.stem for path in cache.entries()) == ["a", "d", "e", "f"]
        assert not any(path.stat().st_mode & 0o077 for path in (tmp_path / "new", *cache.entries()))
        (tmp_path / "new/a.ffkernel").chmod(0o666)
        with pytest.warns(RuntimeWarning, match="ignores kernels in .*new: Another user"):
            assert (cache.load("a"), cache.load("f")) == (None, bytes(1000))


def test_another_processors_kernels_are_not_loaded(tmp_path):
    code = """
        import numpy as np, fusedflow as ff
        from fusedflow._compiler.backends.cpu import host
        host.description = lambda: {!r}
        print(ff.function(np.negative)(np.ones(2)), ff.stats().kernels_loaded)
    """
    for processor in ("another", host.description()):
        assert run_python(code.format(processor), FUSEDFLOW_CACHE_DIR=tmp_path) == "[-1. -1.] 0"


@pytest.mark.parametrize("what", ["shapes", "closures"])
def test_memory_stays_flat(what, monkeypatch):
    monkeypatch.setattr(region, "_MOST_KEYS", 20)
    doubled = ff.function(lambda x: (x * 2).sum(), strict=True)

    def blocks_after(numbers):
        for n in numbers:
            scaled = doubled if what == "shapes" else ff.function(lambda x, n=n: (x * (n / n * 2)).sum())
            size = n if what == "shapes" else 100 + n % 100  # New ones would still be filling the compiler's caches.
            assert scaled(np.ones(size)) == 2 * size
        gc.collect()
        gc.collect()  # Free-threaded Python leaves some garbage to a second collection.
        return sys.getallocatedblocks()

    before = blocks_after(range(100, 200))
    assert blocks_after(range(200, 600)) < before + 400 * 5  # A trace that was kept would be hundreds of blocks.


def test_more_than_two_to_the_31_elements():
    x = np.zeros(2**31 + 50, np.int8)
    x[-7] = 3
    found = ff.function(lambda x, i: (x.argmax(), (x + 1).sum(), x[i], x[::-1].argmax()))(x, np.int64(2**31 + 43))
    assert found == (2**31 + 43, 2**31 + 53, 3, 6)


@needs_posix
def test_absurd_requests_are_refused_under_a_memory_cap():
    printed = run_python("""
        import functools, resource, numpy as np, fusedflow as ff
        strict = functools.partial(ff.function, strict=True)
        ff.function(np.negative)(np.ones(10**6))
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        def endless(x):
            while True:
                x = x + 1
        def nested(leaf):
            for _ in range(100_000):
                leaf = [leaf]
            return leaf
        x, session = np.ones(10**6), ff.Session()
        for attempt in (
            lambda: strict(endless)(x),
            lambda: strict(np.negative)(nested(x)),
            lambda: strict(lambda x: nested(x))(x),
            lambda: ff.grad(np.sum)(nested(x)),
            lambda: ff.constant(nested(1.0)),
            lambda: session.run(nested("x")),
            lambda: strict(lambda x: x[:, None, None, None] * x[:, None, None] * x[:, None] * x)(x),
            lambda: ff.function(lambda x: x[:, None] * x)(x),
            lambda: ff.constant(x)[:, None] * x,
        ):
            try:
                with ff.options(max_nodes=20_000):
                    attempt()
            except ff.errors.FusedFlowError as error:
                print(type(error).__name__, len(str(error)) < 400, "<string>" in str(error))
        print(ff.function(np.negative)(x)[0])
    """)
    *refusals, last = (line.split() for line in printed.splitlines())
    assert [line[0] for line in refusals][-2:] == ["ResourceExhaustedError"] * 2
    assert ([line[1:] for line in refusals], last) == ([["True", "True"]] * 9, ["-1.0"])


def test_a_long_chain_meets_no_recursion_limit():
    def chain(x):
        for _ in range(sys.getrecursionlimit()):
            x = -x[::-1]
        return x.sum()

    x = normal(20)
    assert_same(ff.value_and_grad(chain)(x), (x.sum(), np.ones(20)), rtol=1e-14)

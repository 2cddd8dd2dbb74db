import ctypes
import mmap
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import fusedflow as ff

MACHINE_DTYPES = [np.dtype(code) for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split()]
DTYPES = [*MACHINE_DTYPES, *map(np.dtype, ("f2", "c8", "c16"))]
# One element, a vector with a tail, and enough for several threads.
LENGTHS = (1, 33, 200_003)
TESTS = os.path.dirname(__file__)
IS_WINDOWS = sys.platform == "win32"
IS_WINE = IS_WINDOWS and hasattr(ctypes.windll.ntdll, "wine_get_version")
IS_QEMU = "QEMU_CPU" in os.environ
forks_with_threads = pytest.mark.skipif(IS_QEMU, reason="qemu-user aborts if a forked child starts a thread")
needs_posix = pytest.mark.skipif(IS_WINDOWS, reason="Windows has no fork, no resource limits and no file modes")


def assert_same(actual, expected, rtol=0.0, atol=0.0, zero_signs=True):
    """Compares structure, type, dtype, shape, values, NaNs and the signs of zeros."""
    if isinstance(expected, tuple | list):
        assert len(actual) == len(expected)
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other, rtol, atol, zero_signs)
        return
    assert isinstance(actual, np.ndarray | np.generic) or type(actual) is type(expected), type(actual)
    assert np.ndim(actual) or isinstance(actual, np.generic) or type(actual) is type(expected), type(actual)
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype.newbyteorder("="), actual.shape) == (expected.dtype.newbyteorder("="), expected.shape)
    if (rtol or atol) and expected.dtype.kind in "fc":
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)
    else:
        np.testing.assert_array_equal(actual, expected)
    if zero_signs and expected.dtype.kind == "f":
        zeros = (expected == 0) & (actual == 0)
        np.testing.assert_array_equal(np.signbit(actual) & zeros, np.signbit(expected) & zeros)


def check(function, *args, **tolerance):
    """Compares the function, compiled whole, with plain NumPy, and returns its result."""
    with np.errstate(all="ignore"):
        expected = function(*args)
    actual = ff.function(function, strict=True)(*args)
    assert_same(actual, expected, **tolerance)
    return actual


def kernel_count(function, *args):
    report = ff.function(function, strict=True).explain(*args)
    assert len(report.steps) == len(report.kernels), report
    return len(report.kernels)


def normal(*shape, dtype=np.float64, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def count_halvings(x):
    """A scalar body whose loop depends on the data."""
    count = 0
    while x > 1:
        x, count = x / 2, count + 1
    return count


def run_python(code, *args, **environment):
    """Runs code, or with `code=None` just the arguments, in a new interpreter. Returns what it printed."""
    command = [] if code is None else ["-c", textwrap.dedent(code)]
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(
        [sys.executable, *command, *args], capture_output=True, text=True, timeout=300, env=variables, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def whole(*shape, dtype=np.float32):
    """Small whole numbers, whose sums and products are exact in any order."""
    return np.rint(3 * normal(*shape)).astype(dtype)


def between_guard_pages(count):
    """That many pages of bytes. Touching the page before them or the one after them ends the process."""
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, (count + 2) * page), np.uint8)
    for guard in 0, (count + 1) * page:
        address = ctypes.c_void_p(memory.ctypes.data + guard)
        if IS_WINDOWS:
            assert ctypes.windll.kernel32.VirtualProtect(address, page, 1, ctypes.byref(ctypes.c_ulong()))
        else:
            assert ctypes.CDLL(None).mprotect(address, page, 0) == 0
    return memory[page:-page]

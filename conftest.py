import gc
import os
import shutil
import signal
import tempfile

import pytest

# Verify the IR after every stage of the compiler. fusedflow reads this at import, and subprocesses inherit it.
os.environ.setdefault("FUSEDFLOW_VERIFY", "1")

# After each call BLAS's idle threads spin, on the cores that the other test processes need.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# A shell starts a background job with Ctrl-C ignored, and the tests that send it would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Set before fusedflow is imported, so that tests neither read nor fill the user's cache. Workers inherit it.
_OWNS_CACHE = "PYTEST_XDIST_WORKER" not in os.environ
if _OWNS_CACHE:
    os.environ["FUSEDFLOW_CACHE_DIR"] = tempfile.mkdtemp(prefix="fusedflow-tests-")


@pytest.fixture(params=[32, 64])
def each_vector_size(request, monkeypatch):
    monkeypatch.setattr("fusedflow._compiler.backends.cpu.host.vector_bytes", lambda: request.param)


@pytest.fixture
def modest_caches(monkeypatch):
    """For a test that counts kernels, since what fuses depends on the machine's caches."""
    from fusedflow._compiler.backends.cpu import host

    monkeypatch.setattr(host, "caches", lambda: host.Caches(32 << 10, 512 << 10, 32 << 20))


@pytest.fixture
def fixed_sizes(monkeypatch):
    """For a test that looks at what the compiler makes. Symbolic sizes cannot be used once it has finished."""
    monkeypatch.setattr("fusedflow._jit.families._MOST_NODES_TO_GUESS", 0)


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection walks all that the tests have imported.


def pytest_unconfigure():
    if _OWNS_CACHE:
        shutil.rmtree(os.environ["FUSEDFLOW_CACHE_DIR"])

"""Tests of the CUDA back end that need no GPU: kernels are compiled to cubins, and run in Numba's simulator."""

import functools
import math
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import normal, run_python

import fusedflow as ff
from asv_benchmarks.workloads import WORKLOADS
from fusedflow._base import gpus
from fusedflow._compiler.backends.cuda import drivers, toolchain

pytest.importorskip("numba_cuda")

ELEMENTWISE = ("triad", "gelu", "black_scholes", "haversine", "adam")


def explain(function, *args):
    return ff.function(function, device="GPU:0").explain(*args)


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_compile_to_cubins(name):
    workload = WORKLOADS[name]
    program, inputs = functools.partial(workload.program, np), workload.inputs(np.random.default_rng(0))
    report = explain(ff.value_and_grad(program, workload.wrt) if workload.wrt else program, *inputs)
    assert len(report.kernels) in ((1,) if name not in ("standardize", "mlp_loss") else (2, 3))
    for kernel in report.kernels:
        ptx = kernel.ptx(cc=(9, 0))
        assert ".target sm_90" in ptx
        assert toolchain.to_cubin(kernel.source, (9, 0)).startswith(b"\x7fELF")
        assert (".f64" in ptx) == (inputs[0].dtype == np.float64)
        if name in ELEMENTWISE:
            vector = "v4.f32" if inputs[0].dtype == np.float32 else "v2.f64"
            assert ptx.count(f"ld.global.{vector}") >= len(inputs)
            assert f"st.global.{vector}" in ptx


@pytest.mark.parametrize("dtype", ["c8", "c16", "f2"])
def test_complex_numbers_and_float16_compile(dtype):
    report = explain(lambda z: (np.where(z.real > 0, z * z - 2, np.exp(z)), z.sum(0)), normal(300, 200).astype(dtype))
    assert report.kernels
    assert all(toolchain.to_cubin(kernel.source, (9, 0)).startswith(b"\x7fELF") for kernel in report.kernels)


def test_float32_stays_float32_and_products_are_rounded():
    @ff.elementwise_op
    def softplus(x):
        return max(x, 0.0) + math.log1p(math.exp(-abs(x)))

    def functions(x):
        return np.sin(x) + np.tan(x) + x**x + np.hypot(x, 2) + x % 3 + softplus(x) + np.log10(x)

    x = normal(1000, dtype=np.float32)
    (kernel,) = explain(functions, x).kernels
    assert ".f64" not in kernel.ptx()
    (kernel,) = explain(lambda x: x * x + x, x).kernels
    assert "def kernel(" in kernel.source
    assert re.findall(r"mul\.rn\.f32|fma", kernel.ptx()) == ["mul.rn.f32"] * 4


def test_the_report_shows_transfers_and_what_stays_on_the_cpu():
    report = explain(lambda a: np.linalg.eigvalsh(np.exp(a) @ a) * 2, normal(64, 64))
    headings = [line for line in str(report).splitlines()[1:] if not line.startswith(" ")]
    assert headings == [
        *("transfer", "kernel 1 on GPU:0", "CuPy step on GPU:0"),
        *("transfer", "kernel 2", "transfer", "kernel 3 on GPU:0", "transfer"),
    ]
    assert report.steps[3].reason == "from GPU:0 to CPU:0; eigvalsh has no GPU form"
    assert report.to_dot().count("->") == 6
    assert "kernel 3 on GPU:0" in report.to_html()
    with pytest.raises(ff.errors.InvalidArgumentError, match="no GPU kernel"):
        report.steps[4].ptx()


def test_a_loop_that_is_left_with_no_body_compiles():
    def program(x, count):
        for i in range(count):
            x[i]
        return x * 2

    kernels = [kernel for kernel in explain(program, normal(2000), 2000).kernels if "GPU" in kernel.device]
    assert {".entry" in kernel.ptx(cc=(9, 0)) for kernel in kernels} == {True}


def test_a_similar_shape_or_a_new_constant_needs_no_new_kernel():
    sources = {
        explain(lambda x, n=n: (x * (n / 7)).sum(1), normal(n, 3 * n)).kernels[0].source for n in (600, 702, 810)
    }
    assert len(sources) == 1


def test_cubins_are_cached_on_disk(tmp_path, monkeypatch):
    source = explain(np.negative, normal(100)).kernels[0].source
    with ff.options(cache_dir=tmp_path):
        code = drivers._cubin(source, (9, 0))
        assert b".text.kernel" in code
        monkeypatch.delattr(toolchain, "to_cubin")
        assert drivers._cubin(source, (9, 0)) == code


def test_without_a_driver_or_the_extra(monkeypatch):
    printed = run_python(
        """
        import fusedflow as ff
        f = ff.function(ff.negative, device="GPU:0")
        f.explain(1.0)
        try:
            f(1.0)
        except ff.errors.InvalidArgumentError as error:
            print(error)
        """,
        CUDA_VISIBLE_DEVICES="",
    )
    assert "CUDA found no usable NVIDIA driver and card" in printed
    monkeypatch.setattr(gpus, "find_spec", lambda _: None)
    monkeypatch.setattr(gpus, "detect_gpus", gpus.detect_gpus.__wrapped__)
    with pytest.raises(ff.errors.MissingExtraError, match=r'pip install "\.\[cuda\]"'):
        ff.function(np.sin, device="GPU:0")(1.0)


@pytest.mark.parametrize("part", ["random or ufuncs", "not (random or ufuncs or real)"])
def test_in_the_simulator(part):
    """The simulator cannot share a process with the compiler. The `real` tests need a card, for CuPy and PyTorch."""
    tests = map(str, Path(__file__).parents[1].glob("on_gpu*.py"))
    printed = run_python(None, "-m", "pytest", "-q", *tests, "-k", part, NUMBA_ENABLE_CUDASIM=1)
    assert re.search(r"\d+ passed", printed)


def test_the_self_check_in_the_simulator():
    printed = run_python(None, "-m", "fusedflow", "check", "--device", "gpu", NUMBA_ENABLE_CUDASIM=1)
    assert "ok     a gradient of float64" in printed

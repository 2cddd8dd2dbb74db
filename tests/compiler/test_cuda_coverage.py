"""Compiles every op, dtype and kind of generated program to cubins. `make test-cuda` does so for every architecture."""

import functools
import itertools
import os

import fuzz
import fuzz_ensembles
import fuzz_gradients
import fuzz_loops
import fuzz_reductions
import fuzz_stencils
import fuzz_transforms
import fuzz_writes
import grid_programs
import numpy as np
import pytest
from frontend.test_op_rules import APART, BUILT_IN, cases_of
from frontend.test_ufuncs import ALL
from helpers import DTYPES

import fusedflow as ff
from fusedflow._compiler.backends.cuda import toolchain
from fusedflow._compiler.loops import grids
from fusedflow._frontend.capture.library import Native
from fusedflow._frontend.tracing.tensor import apply_multiple
from fusedflow._jit.executable import Executable

pytest.importorskip("numba_cuda")

# The oldest and the newest go through different versions of NVVM.
ARCHITECTURES = [(7, 5), (12, 0)]
if EXHAUSTIVE := "EVERY_ARCHITECTURE" in os.environ:
    ARCHITECTURES += [(8, 0), (8, 6), (8, 9), (9, 0), (10, 0)]
# Each has a seed whose program is quick to compile.
GENERATORS = [
    *((module.check_seed, 1) for module in (fuzz, fuzz_stencils, fuzz_transforms)),
    *((module.check_seed, 2) for module in (fuzz_ensembles, fuzz_reductions, fuzz_writes)),
    (fuzz_loops.check, 2),
    (fuzz_gradients.check, 7),
]


def explain(function, *args):
    return ff.function(function, device="GPU:0", strict=True).explain(*args)


def gpu_sources(report):
    return {kernel.source for kernel in report.kernels if "GPU" in kernel.device}


def compile_everywhere(sources):
    assert sources
    for source, capability in itertools.product(sorted(sources), ARCHITECTURES):
        assert toolchain.to_cubin(source, capability).startswith(b"\x7fELF")


def has_loop_for(ufunc, dtype):
    return any(loop.startswith(f"{np.dtype(dtype).char * ufunc.nin}->") for loop in ufunc.types)


def test_every_other_op_compiles():
    """The ops of ufuncs are left to the tests below, which give them each dtype."""
    ops = [op for name, op in BUILT_IN.items() if name not in APART and not op.implements and not name.endswith("_at")]
    cases = [(op, *case) for op in ops if op.kind for case in cases_of(op)]

    def program(operands):
        return [apply_multiple(op, *inputs, **attrs) for (op, _, attrs), inputs in zip(cases, operands, strict=True)]

    compile_everywhere(gpu_sources(explain(Native(program), [list(inputs) for _, inputs, _ in cases])))


@pytest.mark.parametrize("dtype", DTYPES if EXHAUSTIVE else ["u2", "f4", "c8"], ids=str)
def test_ufuncs_compile(dtype):
    ufuncs = [ufunc for ufunc in ALL if has_loop_for(ufunc, dtype)]
    report = explain(lambda x, y: [u(*(x, y)[: u.nin]) for u in ufuncs], *np.ones((2, 1), dtype))
    compile_everywhere(gpu_sources(report))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_scatters_compile(dtype):
    def program(ufuncs, x, places):
        results = [x.copy() for _ in ufuncs]
        for ufunc, result in zip(ufuncs, results, strict=True):
            ufunc.at(result, places, *[x[places]][: ufunc.nin - 1])
        return results

    def assign(x, places):
        x[places] = x[0]

    ufuncs = [each for each in (ALL if EXHAUSTIVE else [np.add]) if f"{each.__name__}_at" in BUILT_IN]
    ufuncs = [each for each in ufuncs if has_loop_for(each, dtype)]
    # A longer loop would not be unrolled.
    batches = [functools.partial(program, ufuncs[start : start + 8]) for start in range(0, len(ufuncs), 8)]
    for each in [assign, *batches]:
        compile_everywhere(gpu_sources(explain(each, np.ones(20, dtype), np.arange(20) % 5)))


def test_scatters_across_dtypes_compile():
    def program(x, counts):
        np.add.at(counts, counts % 3, x)
        np.ldexp.at(x, counts % 5, counts)

    compile_everywhere(gpu_sources(explain(program, np.ones(20), np.arange(20))))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_reductions_compile(dtype):
    reductions = [np.sum, np.prod, np.max, np.min, np.argmax, np.argmin] if EXHAUSTIVE else [np.sum]
    for reduce, axis in itertools.product(reductions, [0, 1] if EXHAUSTIVE else [0]):
        compile_everywhere(gpu_sources(explain(functools.partial(reduce, axis=axis), np.ones((30, 200), dtype))))


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("dtype", DTYPES if EXHAUSTIVE else ["f2"], ids=str)
def test_casts_and_selections_compile(dtype):
    def program(x, mask):
        return [x.astype(each) for each in DTYPES], np.concatenate([np.where(mask, x, x[::-1]), x])

    compile_everywhere(gpu_sources(explain(program, np.ones(9, dtype), np.ones(9, bool))))


@pytest.mark.parametrize("case", grid_programs.cases(20_000), ids=lambda case: case[0].__name__)
def test_grids_compile(case):
    report = explain(*case)
    assert "a grid of GPU threads" in str(report)
    compile_everywhere(gpu_sources(report))


@pytest.mark.usefixtures("fixed_sizes")
@pytest.mark.parametrize(("check", "quick_seed"), GENERATORS, ids=lambda each: getattr(each, "__module__", ""))
def test_generated_programs_compile(check, quick_seed, monkeypatch):
    """Each graph that a generator's program runs on the CPU is planned for a GPU too."""
    executables, compile_for_cpu = [], Executable.compile
    monkeypatch.setattr(Executable, "compile", lambda self: executables.append(self) or compile_for_cpu(self))
    for seed in range(6) if EXHAUSTIVE else [quick_seed]:
        check(seed)
    monkeypatch.setattr(grids, "_FEWEST_THREADS", 1)
    with ff.device("GPU:0"):
        compile_everywhere(set().union(*(gpu_sources(each.explain("")) for each in executables)))

"""The processor that kernels are compiled for, and the number of threads."""

import os

import numpy as np
import pytest
from helpers import assert_same, run_python

import fusedflow as ff
from fusedflow._base.cores import usable_cores
from fusedflow._compiler.backends.cpu import host

ASSEMBLY = """
    import sys, llvmlite.binding as llvm, numpy as np, fusedflow as ff
    from fusedflow._compiler.backends.cpu import compilation, host, loader
    llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
    target = host.baseline(*sys.argv[1:])
    host.target = lambda: target

    def show(module):
        machine = llvm.Target.from_triple(target.triple).create_target_machine(target.name, target.features, opt=3)
        module.triple = target.triple
        print(machine.emit_assembly(module))
        raise SystemExit

    own = host.Target(llvm.get_process_triple(), "generic", "")
    compilation._Generator._get_host_cpu_name = lambda _: own.name
    compilation._Generator._get_host_cpu_features = lambda _: own.features
    compilation.object_code = show
    with ff.options(threads=1):
        ff.function(lambda x: np.exp(x) * np.floor(x))(np.ones(100_000))
"""
JOB = """
    import numpy as np, fusedflow as ff
    print(ff.function(np.exp)(np.zeros(99)).sum(), ff.stats().kernels_compiled)
"""


@pytest.mark.parametrize(
    ("triple", "name", "present", "absent"),
    [
        ("x86_64-unknown-linux-gnu", "x86-64-v2", ["mulpd", "roundpd", "prefetcht0"], ["ymm", "fma", "call"]),
        ("x86_64-unknown-linux-gnu", "x86-64-v3", ["vfmadd", "ymm", "vmovntp"], ["zmm", "call"]),
        ("x86_64-unknown-linux-gnu", "x86-64-v4", ["vfmadd", "zmm31", "{%k"], ["call"]),
        ("aarch64-unknown-linux-gnu", "generic", ["fmla", "v31.2d", "frintm", "prfm"], ["\tbl"]),
    ],
)
def test_code_uses_the_targets_vectors_and_calls_no_library(triple, name, present, absent, tmp_path):
    assembly = run_python(ASSEMBLY, triple, name, FUSEDFLOW_CACHE_DIR=tmp_path)
    assert [word for word in present + absent if word in assembly] == present


def test_numbas_settings_do_not_change_the_machine_code(tmp_path):
    odd = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_ENABLE_AVX": 0, "NUMBA_OPT": 0}
    for name, settings in (("odd", odd), ("usual", {})):
        assert run_python(JOB, FUSEDFLOW_CACHE_DIR=tmp_path / name, **settings) == "99.0 1"
    odd, usual = ({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("odd", "usual"))
    assert odd == usual


def test_a_baseline_has_kernels_of_its_own(tmp_path):
    name = "x86-64-v2" if host.is_x86() else "generic"
    for cpu, compiled in (("", 1), (name, 1), (name, 0)):
        assert run_python(JOB, FUSEDFLOW_CACHE_DIR=tmp_path, FUSEDFLOW_CPU=cpu) == f"99.0 {compiled}"
    with pytest.raises(AssertionError, match=f"FUSEDFLOW_CPU, must be one of {name}"):
        run_python(JOB, FUSEDFLOW_CPU="pentium")


@pytest.mark.skipif(not host.is_x86(), reason="only x86 processors may lack a fused multiply-add")
def test_functions_are_as_accurate_without_fused_multiply_adds():
    tests = os.path.join(os.path.dirname(__file__), "..", "ir", "test_accuracy.py")
    assert "passed" in run_python(None, "-m", "pytest", "-q", tests, FUSEDFLOW_CPU="x86-64-v2", ACCURACY_SAMPLES=150)


@pytest.mark.parametrize("source", ["f4", "f8"])
def test_a_negative_float_becomes_unsigned_as_in_this_machines_numpy(source):
    def casts(x):
        return [x.astype(dtype) for dtype in ("u1", "u2", "u4", "u8")]

    x = np.array([-1.5, -100, -0.5, 7], source)
    with np.errstate(invalid="ignore"):
        # On Arm, NumPy's vector loops wrap, and so its answer for a longer array depends on the element's place.
        expected = [np.concatenate(parts) for parts in zip(*map(casts, x[:, None]), strict=True)]
        assert_same(ff.function(casts, strict=True)(x), expected)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1),
        ("0::/pod/box", {"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        (
            "4:cpu,cpuacct:/box",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000"}, 64),
        (None, {}, 64),
    ],
)
def test_threads_stay_within_a_containers_quota(groups, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == expected


@pytest.mark.parametrize(
    ("listed", "kilobytes"),
    [
        ("1 Data 48K, 1 Instruction 64K, 2 Unified 512K, 3 Unified 262144K", (32, 512, 32768)),
        ("1 Data 128K, 2 Unified 12288K", (128, 2048, 12288)),
        ("", (32, 1024, 32768)),
    ],
)
def test_caches_are_those_that_the_system_lists(listed, kilobytes, tmp_path):
    for place, cache in enumerate(filter(None, listed.split(", "))):
        (folder := tmp_path / f"index{place}").mkdir()
        for name, text in zip(("level", "type", "size"), cache.split(), strict=True):
            (folder / name).write_text(text + "\n")
    assert host.listed_caches(tmp_path) == tuple(1024 * size for size in kilobytes)

"""What is known of this machine's processor."""

import functools

import llvmlite.binding as llvm


@functools.cache
def description() -> str:
    """Machine code is valid wherever this is equal."""
    return f"{llvm.get_process_triple()} {llvm.get_host_cpu_name()} {llvm.get_host_cpu_features().flatten()}"


@functools.cache
def vector_bytes() -> int:
    features = llvm.get_host_cpu_features()
    return 64 if features.get("avx512f") else 32 if features.get("avx2") else 16


def name() -> str:
    return str(llvm.get_host_cpu_name())

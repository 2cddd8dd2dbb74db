"""CUDA graphs, which queue many launches for the cost of one.

They are built node by node. Capturing a stream would make another thread's `synchronize` fail meanwhile.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver

from fusedflow._ir.spec import Array


class Node(NamedTuple):
    function: int
    blocks: int
    threads: int
    shared_bytes: int
    #: The bytes of the kernel's one argument.
    argument: Array


def _checked(returned: tuple[Any, ...]) -> Any:
    """Raises CUDA's error as CuPy does, or returns the call's result."""
    status = returned[0]
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("there is no room for a CUDA graph")
    if status:
        raise RuntimeError(status.name)
    return returned[-1]


def _parameters(node: Node, arguments: Array) -> Any:
    parameters = driver.CUDA_KERNEL_NODE_PARAMS()
    parameters.func, parameters.sharedMemBytes = node.function, node.shared_bytes
    parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = node.blocks, 1, 1
    parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = node.threads, 1, 1
    parameters.kernelParams = arguments.ctypes.data
    return parameters


class Chain:
    """A graph that runs its nodes one after another."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        graph, previous = _checked(driver.cuGraphCreate(0)), list[Any]()
        try:
            for node in nodes:
                arguments = np.array([node.argument.ctypes.data], np.uintp)
                added = driver.cuGraphAddKernelNode(graph, previous, len(previous), _parameters(node, arguments))
                previous = [_checked(added)]
            self._executable = _checked(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver.cuGraphDestroy(graph)
        weakref.finalize(self, driver.cuGraphExecDestroy, self._executable).atexit = False

    def launch(self, stream: int) -> None:
        _checked(driver.cuGraphLaunch(self._executable, stream))

"""A workload on each engine. `engine(workload)(inputs)` converts the inputs, and gives a call with no arguments."""

import functools
import inspect

import numpy as np


def with_fusedflow(workload):
    import fusedflow as ff

    program = functools.partial(workload.program, np)
    compiled = ff.value_and_grad(program, workload.wrt) if workload.wrt else ff.function(program)
    return lambda inputs: functools.partial(compiled, *inputs)


def with_numpy(workload):
    return lambda inputs: functools.partial(workload.program, np, *inputs)


def compiled_by_jax(workload):
    import jax

    jax.config.update("jax_enable_x64", True)
    program = functools.partial(workload.program, jax.numpy)
    return jax.jit(jax.value_and_grad(program, workload.wrt) if workload.wrt else program)


def with_jax(workload):
    import jax

    compiled = compiled_by_jax(workload)

    def bound(inputs):
        arrays = jax.block_until_ready(jax.device_put(inputs))
        return lambda: jax.block_until_ready(compiled(*arrays))

    return bound


def compiled_by_torch(workload):
    import torch

    class Namespace:
        max = staticmethod(torch.amax)  # torch.max would return the indices too.
        min = staticmethod(torch.amin)
        maximum = staticmethod(lambda x, y: torch.clamp(x, min=y))  # torch.maximum takes no plain numbers.
        minimum = staticmethod(lambda x, y: torch.clamp(x, max=y))
        pad = staticmethod(lambda x, width: torch.nn.functional.pad(x, (width,) * 2 * x.ndim))

        def __getattr__(self, name):
            return getattr(torch, name)

    def program(*tensors):
        return workload.program(namespace, *tensors)

    def value_and_grad(*tensors):
        # Compiled as one graph, this is faster than a compiled forward pass under autograd.
        return torch.func.grad_and_value(program, workload.wrt)(*tensors)[::-1]

    torch.compiler.reset()
    namespace = Namespace()
    return torch.compile(value_and_grad if workload.wrt else program, fullgraph=True, dynamic=False)


def with_torch(workload):
    import torch

    compiled = compiled_by_torch(workload)
    return lambda inputs: functools.partial(compiled, *map(torch.from_numpy, inputs))


def with_pytensor(workload):
    import pytensor
    import pytensor.tensor as pt

    def bound(inputs):
        symbols = [pt.tensor(dtype=array.dtype.name, shape=array.shape) for array in inputs]
        # Python's floats take this dtype, as they would in NumPy.
        with pytensor.config.change_flags(floatX=inputs[0].dtype.name):
            result = workload.program(pt, *symbols)
            outputs = list(result) if isinstance(result, tuple) else [result]
            outputs += pytensor.grad(result, [symbols[place] for place in workload.wrt]) if workload.wrt else []
            compiled = pytensor.function(symbols, outputs, mode="NUMBA", trust_input=True)
        return functools.partial(compiled, *inputs)

    return bound


def with_njit(workload):
    import numba

    # Numba fuses calls of a module's functions only if that module is a global.
    exec(inspect.getsource(workload.program).replace("(xp, ", "(", 1), namespace := {"xp": np})
    compiled = numba.njit(namespace[workload.program.__name__], parallel=True)
    return lambda inputs: functools.partial(compiled, *inputs)


ENGINES = {
    "fusedflow": with_fusedflow,
    "jax": with_jax,
    "torch": with_torch,
    "pytensor": with_pytensor,
    "njit": with_njit,
    "numpy": with_numpy,
}

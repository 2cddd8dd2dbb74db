"""fusedflow turns NumPy programs into fused Numba kernels. Start with `ff.function`."""

import typing as _typing

from numpy import (
    bool,
    complex64,
    complex128,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)

from fusedflow import errors, numpy, optimizers, plugins, random
from fusedflow._base.config import options
from fusedflow._base.counters import stats
from fusedflow._base.devices import DeviceSpec, list_devices
from fusedflow._compiler.backends.cpu.builtins import routine_address as _routine_address
from fusedflow._compiler.parts import borrow as _borrow
from fusedflow._features.authoring.arrays import array_op
from fusedflow._features.authoring.composite import composite_op
from fusedflow._features.authoring.discovery import discover_rewrites as _discover_rewrites
from fusedflow._features.authoring.discovery import has_op as _has_op
from fusedflow._features.authoring.discovery import plugin_or_numpy as _plugin_or_numpy
from fusedflow._features.authoring.elementwise import elementwise_op
from fusedflow._features.authoring.numba_calls import call_helper as _call_helper
from fusedflow._features.authoring.patterns import rewrite
from fusedflow._features.cluster.cluster import Cluster
from fusedflow._features.pickles import register_old_modules as _register_old_modules
from fusedflow._features.serving.batched import nondifferentiable_batch_function
from fusedflow._features.session.building import (
    control_dependencies,
    device,
    get_default_graph,
    get_default_session,
    group,
    name_scope,
    no_op,
    placeholder,
)
from fusedflow._features.session.collections import (
    add_to_collection,
    add_to_collections,
    get_collection,
    get_collection_ref,
    global_variables,
    global_variables_initializer,
    local_variables,
    local_variables_initializer,
    trainable_variables,
    variables_initializer,
)
from fusedflow._features.session.gradients import gradients
from fusedflow._features.session.graph import Graph, GraphKeys
from fusedflow._features.session.operation import Operation
from fusedflow._features.session.session import Session
from fusedflow._features.session.tensorboard import write_graph
from fusedflow._features.train.checkpoint import latest_checkpoint
from fusedflow._features.train.saver import Saver
from fusedflow._frontend import ops, registry
from fusedflow._frontend.capture import library as _capture
from fusedflow._frontend.control.structured import fori_loop as _fori_loop
from fusedflow._frontend.expansions import expand as _expand
from fusedflow._frontend.expansions.scatters import scatter_as_loop as _scatter_as_loop
from fusedflow._frontend.numpy.effects import assert_that, print
from fusedflow._frontend.numpy.table import numpy_functions as _numpy_functions
from fusedflow._frontend.numpy.tensor_functions import (
    cast,
    constant,
    identity,
    reduce_max,
    reduce_mean,
    reduce_min,
    reduce_sum,
    stop_gradient,
)
from fusedflow._frontend.numpy.tensor_functions import under_numpy_names as _under_numpy_names
from fusedflow._frontend.registry import hookimpl
from fusedflow._frontend.tracing.dispatch import LATE as _LATE
from fusedflow._frontend.tracing.dispatch import NUMPY_FUNCTIONS as _NUMPY_FUNCTIONS
from fusedflow._frontend.tracing.tensor import Tensor
from fusedflow._frontend.tracing.variable import Variable
from fusedflow._ir.rewrites import REWRITES as _REWRITES
from fusedflow._jit.control import cond, fori_loop, scan, while_loop
from fusedflow._jit.decorator import function
from fusedflow._jit.eager import run_op as _run_op
from fusedflow._jit.signature import TensorSpec
from fusedflow._jit.tape import GradientTape
from fusedflow._jit.transformed import custom_gradient, grad, hessian, jacobian, jvp, value_and_grad, vjp, vmap

__version__ = "0.1.0"

registry.register(*registry.offered_by(ops))
_REWRITES.discover = _discover_rewrites
_NUMPY_FUNCTIONS.update(_numpy_functions(registry.OPS.values()))
_LATE.call_unlisted, _LATE.run_on_device, _LATE.borrow_gpu_array = _plugin_or_numpy, _run_op, _borrow
_LATE.expand, _LATE.routine_address, _LATE.has_op = _expand, _routine_address, _has_op
_LATE.call_numba_helper, _LATE.fori_loop, _LATE.scatter_as_loop = _call_helper, _fori_loop, _scatter_as_loop

__all__ = [
    "Cluster",
    "DeviceSpec",
    "GradientTape",
    "Graph",
    "GraphKeys",
    "Operation",
    "Saver",
    "Session",
    "Tensor",
    "TensorSpec",
    "Variable",
    "add_to_collection",
    "add_to_collections",
    "array_op",
    "assert_that",
    "bool",
    "cast",
    "complex64",
    "complex128",
    "composite_op",
    "cond",
    "constant",
    "control_dependencies",
    "custom_gradient",
    "device",
    "elementwise_op",
    "errors",
    "float16",
    "float32",
    "float64",
    "fori_loop",
    "function",
    "get_collection",
    "get_collection_ref",
    "get_default_graph",
    "get_default_session",
    "global_variables",
    "global_variables_initializer",
    "grad",
    "gradients",
    "group",
    "hessian",
    "hookimpl",
    "identity",
    "int8",
    "int16",
    "int32",
    "int64",
    "jacobian",
    "jvp",
    "latest_checkpoint",
    "list_devices",
    "local_variables",
    "local_variables_initializer",
    "name_scope",
    "no_op",
    "nondifferentiable_batch_function",
    "numpy",
    "optimizers",
    "options",
    "placeholder",
    "plugins",
    "print",
    "random",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_sum",
    "rewrite",
    "scan",
    "stats",
    "stop_gradient",
    "trainable_variables",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "value_and_grad",
    "variables_initializer",
    "vjp",
    "vmap",
    "while_loop",
    "write_graph",
]
_ARRAY_FUNCTIONS = {name: ours for name, ours in _under_numpy_names(_NUMPY_FUNCTIONS).items() if name not in __all__}
__all__ += list(_ARRAY_FUNCTIONS)
globals().update(_ARRAY_FUNCTIONS)

_capture.traceable(*_ARRAY_FUNCTIONS.values(), constant, identity, stop_gradient, gives_tensors=True)
_capture.traceable(cast, gives_tensors=True, numbers="x")
_capture.traceable(print, numbers="values")
_capture.traceable(reduce_max, reduce_mean, reduce_min, reduce_sum, gives_tensors=True)
_capture.traceable(function, grad, value_and_grad, jacobian, hessian, jvp, vjp, vmap, custom_gradient, gradients)
_capture.traceable(assert_that, Variable, GradientTape, TensorSpec)
_capture.traceable(device, name_scope, control_dependencies, group, no_op)
_capture.makes_state(Variable)
_capture.assigns(Variable.assign, Variable.assign_add, Variable.assign_sub)
_register_old_modules()

if _typing.TYPE_CHECKING:
    from fusedflow._array_functions import *  # noqa: F403

"""TensorFlow 1's graph API, with its signatures and defaults: `import fusedflow.v1 as tf`."""

import functools as _functools
import sys as _sys
import types as _types
import typing as _typing

import numpy as _np

import fusedflow as _ff
from fusedflow import GraphKeys, Operation, device, errors, get_default_session
from fusedflow._features.session import tensorboard as _tensorboard
from fusedflow.v1 import initializers, layers, losses, math, nn, random, summary, train
from fusedflow.v1._arrays import *
from fusedflow.v1._control import *
from fusedflow.v1._graph import (
    Graph,
    Tensor,
    colocate_with,
    control_dependencies,
    get_default_graph,
    name_scope,
    reset_default_graph,
)
from fusedflow.v1._graph import in_graph as _in_graph
from fusedflow.v1._python import py_func
from fusedflow.v1._session import ConfigProto, GPUOptions, InteractiveSession, Session
from fusedflow.v1._shapes import TensorShape
from fusedflow.v1._variables import (
    AUTO_REUSE,
    Variable,
    VariableScope,
    assign,
    assign_add,
    assign_sub,
    get_variable,
    get_variable_scope,
    make_template,
    scatter_add,
    scatter_sub,
    scatter_update,
    variable_scope,
)
from fusedflow.v1.math import *
from fusedflow.v1.random import set_random_seed, truncated_normal

float16, float32, float64, double, bool = _np.float16, _np.float32, _np.float64, _np.float64, _np.bool_
int8, int16, int32, int64, uint8, newaxis = _np.int8, _np.int16, _np.int32, _np.int64, _np.uint8, None

group, no_op, variables_initializer = _in_graph(_ff.group), _in_graph(_ff.no_op), _in_graph(_ff.variables_initializer)
add_to_collection, add_to_collections = map(_in_graph, (_ff.add_to_collection, _ff.add_to_collections))
get_collection, get_collection_ref = map(_in_graph, (_ff.get_collection, _ff.get_collection_ref))
global_variables, local_variables = map(_in_graph, (_ff.global_variables, _ff.local_variables))
trainable_variables = _in_graph(_ff.trainable_variables)
global_variables_initializer = initialize_all_variables = _in_graph(_ff.global_variables_initializer)
local_variables_initializer = _in_graph(_ff.local_variables_initializer)
all_variables, initialize_variables = global_variables, variables_initializer
model_variables = _functools.partial(get_collection, GraphKeys.MODEL_VARIABLES)
moving_average_variables = _functools.partial(get_collection, GraphKeys.MOVING_AVERAGE_VARIABLES)

random_normal, random_uniform, random_shuffle = random.normal, random.uniform, random.shuffle
zeros_initializer, ones_initializer = initializers.zeros, initializers.ones
constant_initializer, variance_scaling_initializer = initializers.constant, initializers.variance_scaling
random_normal_initializer, random_uniform_initializer = initializers.random_normal, initializers.random_uniform
truncated_normal_initializer = initializers.truncated_normal
glorot_uniform_initializer, glorot_normal_initializer = initializers.glorot_uniform, initializers.glorot_normal

compat = _types.SimpleNamespace(v1=_sys.modules[__name__])


def disable_v2_behavior() -> None:
    """Does nothing, since this namespace has no other behaviour."""


disable_eager_execution = disable_v2_behavior


def __getattr__(name: str) -> _typing.Any:
    if name == "Summary":
        return _tensorboard.messages("summary").Summary
    raise AttributeError(f"fusedflow.v1 has no {name!r}. docs/tensorflow.md lists what it has")

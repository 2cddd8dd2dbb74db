"""Optimizers with the formulas and variable names of TensorFlow 1, the global step, and checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np

import fusedflow as ff
from fusedflow._base.locations import located
from fusedflow._base.structure import leaves_of
from fusedflow.errors import InvalidArgumentError
from fusedflow.v1 import _arrays, initializers
from fusedflow.v1._checkpoints import *  # noqa: F403
from fusedflow.v1._graph import building, get_default_graph, in_graph, op, tensor
from fusedflow.v1._variables import Variable, get_variable, get_variable_scope


def _beside(variable: Any, name: str, start: Callable[[], Any]) -> Variable:
    """Makes a variable that is not trained, and is named after another."""
    with ff.name_scope(""), ff.control_dependencies(None), ff.device(None), ff.device(variable.op.device):
        return Variable(start, False, name=get_variable_scope()._within(f"{variable.op.name}/{name}"))


class Optimizer:
    """The base of the optimizers. A subclass gives the first value of each slot, and the step."""

    GATE_NONE, GATE_OP, GATE_GRAPH = range(3)
    _first_values: Mapping[str, float] = MappingProxyType({})

    def __init__(self, name: str, *settings: Any) -> None:
        self._name, self._settings = name, settings
        self._slots: dict[Any, dict[str, Variable]] = {}

    def minimize(
        self, loss: Any, global_step: Any = None, var_list: Any = None, *, name: Any = None, **options: Any
    ) -> Any:
        """Returns the op that takes one step to reduce `loss`."""
        return self.apply_gradients(self.compute_gradients(loss, var_list, **options), global_step, name)

    def compute_gradients(
        self,
        loss: Any,
        var_list: Any = None,
        gate_gradients: Any = GATE_OP,
        aggregation_method: Any = None,
        colocate_gradients_with_ops: bool = False,
        grad_loss: Any = None,
    ) -> list[tuple[Any, Any]]:
        """Pairs each variable with its gradient, which is None if the loss does not depend on it."""
        with building(loss):
            variables = ff.trainable_variables() if var_list is None else leaves_of(var_list)
            if not variables:
                raise InvalidArgumentError(located("there are no variables to train"))
            return list(zip(ff.gradients(_arrays.identity(loss), variables, grad_loss), variables, strict=True))

    def apply_gradients(self, grads_and_vars: Any, global_step: Any = None, name: Any = None) -> Any:
        """Returns the op that takes a step from pairs of a gradient and a variable, and adds 1 to `global_step`."""
        pairs = [(g, variable) for g, variable in grads_and_vars if g is not None]
        if not pairs:
            raise InvalidArgumentError(located("there are no gradients: the loss depends on none of the variables"))
        with building(pairs):
            shared, updates = self._shared(), []
        with building(pairs), ff.name_scope(name or self._name) as scope:
            for g, x in pairs:
                if x not in self._slots:
                    self._slots[x] = {
                        key: _beside(x, self._name, partial(_arrays.fill, x.shape, x.dtype.type(value)))
                        for key, value in self._first_values.items()
                    }
                settings = [setting() if callable(setting) else setting for setting in (*self._settings, *shared)]
                with ff.device(x.op.device):
                    updates.append(op(f"Apply{self._name}")(self._apply)(x, g, list(self._slots[x].values()), settings))
            with ff.control_dependencies(updates):
                counted = [*self._finish(), *([] if global_step is None else [global_step.assign_add(1)])]
                ff.add_to_collection(ff.GraphKeys.TRAIN_OP, train_op := ff.group(updates, counted, name=scope))
            return train_op

    def get_slot_names(self) -> list[str]:
        return sorted(self._first_values)

    def get_slot(self, var: Any, name: str) -> Variable | None:
        return self._slots.get(var, {}).get(name)

    def variables(self) -> list[Variable]:
        own = [*self._shared(), *(slot for slots in self._slots.values() for slot in slots.values())]
        return sorted(own, key=lambda variable: variable.name)

    def _apply(self, x: Any, g: Any, slots: list[Any], settings: list[Any]) -> Any:
        new = x.assign_sub(self._step(tensor(g, x.dtype), *slots, *(tensor(s, x.dtype) for s in settings)))
        return new if getattr(x, "constraint", None) is None else x.assign(x.constraint(new))

    #: `_step(gradient, *slots, *settings, *shared)` updates the slots, and gives what to subtract from the variable.
    _step: Callable[..., Any]

    def _shared(self) -> list[Variable]:
        return []

    def _finish(self) -> list[Any]:
        return []


class GradientDescentOptimizer(Optimizer):
    def __init__(self, learning_rate: Any, use_locking: bool = False, name: str = "GradientDescent") -> None:
        super().__init__(name, learning_rate)

    def _step(self, g: Any, rate: Any) -> Any:
        return rate * g


class MomentumOptimizer(Optimizer):
    _first_values = MappingProxyType({"momentum": 0.0})

    def __init__(
        self,
        learning_rate: Any,
        momentum: Any,
        use_locking: bool = False,
        name: str = "Momentum",
        use_nesterov: bool = False,
    ) -> None:
        super().__init__(name, learning_rate, momentum)
        self._looks_ahead = use_nesterov

    def _step(self, g: Any, total: Any, rate: Any, momentum: Any) -> Any:
        new = total.assign(total * momentum + g)
        return rate * (g + momentum * new if self._looks_ahead else new)


class AdagradOptimizer(Optimizer):
    def __init__(
        self,
        learning_rate: Any,
        initial_accumulator_value: float = 0.1,
        use_locking: bool = False,
        name: str = "Adagrad",
    ) -> None:
        super().__init__(name, learning_rate)
        self._first_values = {"accumulator": initial_accumulator_value}

    def _step(self, g: Any, squares: Any, rate: Any) -> Any:
        return rate * g / np.sqrt(squares.assign_add(g * g))


class RMSPropOptimizer(Optimizer):
    def __init__(
        self,
        learning_rate: Any,
        decay: Any = 0.9,
        momentum: Any = 0.0,
        epsilon: Any = 1e-10,
        use_locking: bool = False,
        centered: bool = False,
        name: str = "RMSProp",
    ) -> None:
        super().__init__(name, learning_rate, decay, momentum, epsilon)
        self._first_values = {"rms": 1.0, **({"mg": 0.0} if centered else {}), "momentum": 0.0}

    def _step(self, g: Any, square: Any, *others: Any) -> Any:
        *means, velocity, rate, decay, momentum, epsilon = others
        spread = square.assign_add((g * g - square) * (1 - decay))
        spread -= sum(mean.assign_add((g - mean) * (1 - decay)) ** 2 for mean in means)
        return velocity.assign(momentum * velocity + rate * g / np.sqrt(spread + epsilon))


class AdamOptimizer(Optimizer):
    _first_values = MappingProxyType({"m": 0.0, "v": 0.0})

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        epsilon: Any = 1e-8,
        use_locking: bool = False,
        name: str = "Adam",
    ) -> None:
        super().__init__(name, learning_rate, beta1, beta2, epsilon)
        self._powers: dict[Any, list[Variable]] = {}

    def _shared(self) -> list[Variable]:
        if (graph := get_default_graph()) not in self._powers:
            self._powers[graph] = [Variable(self._settings[at], False, name=f"beta{at}_power") for at in (1, 2)]
        return self._powers[graph]

    def _finish(self) -> list[Any]:
        return [power.assign(power * beta) for power, beta in zip(self._shared(), self._settings[1:3], strict=True)]

    def _step(self, g: Any, m: Any, v: Any, rate: Any, beta1: Any, beta2: Any, epsilon: Any, *powers: Any) -> Any:
        mean, square = m.assign_add((g - m) * (1 - beta1)), v.assign_add((g * g - v) * (1 - beta2))
        return rate * np.sqrt(1 - powers[1]) / (1 - powers[0]) * mean / (np.sqrt(square) + epsilon)


class ExponentialMovingAverage:
    """Keeps an average beside each variable or tensor that `apply` is given."""

    def __init__(self, decay: Any, num_updates: Any = None, *, name: str = "ExponentialMovingAverage") -> None:
        self._decay, self._count, self.name = decay, num_updates, name
        self._averages: dict[Any, Variable] = {}

    def apply(self, var_list: Any = None) -> Any:
        """Returns the op that updates the averages. That of a variable starts at its value, and any other at 0."""
        with building(var_list):
            sources: list[Any] = ff.trainable_variables() if var_list is None else list(var_list)
            for x in (x for x in sources if x not in self._averages):
                if is_variable := isinstance(x, Variable):
                    ff.add_to_collection(ff.GraphKeys.MOVING_AVERAGE_VARIABLES, x)
                start = x.initialized_value if is_variable else partial(_arrays.zeros, x.shape, x.dtype)
                self._averages[x] = _beside(x, self.name, start)
            return ff.group([_moved(self._averages[x], x, self._decay, self._count) for x in sources], name=self.name)

    def average(self, var: Any) -> Variable | None:
        return self._averages.get(var)

    def average_name(self, var: Any) -> str:
        return f"{var.op.name}/{self.name}"

    @in_graph
    def variables_to_restore(self, moving_avg_variables: Any = None) -> dict[str, Any]:
        """Returns a `var_list` for a Saver that gives variables their saved averages."""
        averaged = ff.trainable_variables() + ff.get_collection(ff.GraphKeys.MOVING_AVERAGE_VARIABLES)
        keyed = {self.average_name(x): x for x in moving_avg_variables or averaged}
        return {x.op.name: x for x in ff.global_variables() if self.average_name(x) not in keyed} | keyed


@op("AssignMovingAvg")
def _moved(average: Any, x: Any, decay: Any, count: Any) -> Any:
    decay = tensor(decay, average.dtype)
    if count is not None:
        decay = np.minimum(decay, (1 + tensor(count, decay.dtype)) / (10 + tensor(count, decay.dtype)))
    return average.assign_sub((1 - decay) * (average - x))


def get_global_step(graph: Any = None) -> Variable | None:
    graph = graph or get_default_graph()
    named = graph.get_collection(ff.GraphKeys.GLOBAL_VARIABLES, "global_step:0")
    return next(iter([*graph.get_collection(ff.GraphKeys.GLOBAL_STEP), *named]), None)


def create_global_step(graph: Any = None) -> Variable:
    if get_global_step(graph) is not None:
        raise InvalidArgumentError(located("the graph already has a global step"))
    collections = [ff.GraphKeys.GLOBAL_VARIABLES, ff.GraphKeys.GLOBAL_STEP]
    with (graph or get_default_graph()).as_default():
        step: Variable = get_variable(
            "global_step", (), np.int64, initializers.zeros, lambda _: None, False, collections
        )
    return step


def get_or_create_global_step(graph: Any = None) -> Variable:
    return create_global_step(graph) if (step := get_global_step(graph)) is None else step


def global_step(sess: Any, global_step_tensor: Any) -> int:
    return int(sess.run(global_step_tensor))


@op("ExponentialDecay")
def exponential_decay(
    learning_rate: Any, global_step: Any, decay_steps: Any, decay_rate: Any, staircase: bool = False, name: Any = None
) -> Any:
    rate = tensor(learning_rate)
    periods = tensor(global_step, rate.dtype) / tensor(decay_steps, rate.dtype)
    return rate * tensor(decay_rate, rate.dtype) ** (np.floor(periods) if staircase else periods)


@op("PiecewiseConstant")
def piecewise_constant(x: Any, boundaries: Any, values: Any, name: Any = None) -> Any:
    if len(values) != len(boundaries) + 1:
        raise InvalidArgumentError(located("there must be one more value than there are boundaries"))
    return tensor(values)[np.sum(tensor(x) > tensor(boundaries))]

"""Optimizers, with Keras's formulas. They work eagerly, within `ff.function`, and in graphs."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from numbers import Real
from typing import Any

import numpy as np

from fusedflow._base.contexts import setting
from fusedflow._base.devices import on_device
from fusedflow._base.locations import located, user_location
from fusedflow._base.structure import leaves_of
from fusedflow._features.session.building import control_dependencies, device, group, name_scope
from fusedflow._features.session.gradients import gradients, upstream_variables
from fusedflow._features.session.graph import DEFAULT_SESSION, Graph, GraphKeys
from fusedflow._features.session.operation import Operation
from fusedflow._features.session.session import Session
from fusedflow._frontend.capture.core import current_capture, follow, opened
from fusedflow._frontend.capture.library import makes_state, traceable, transparent
from fusedflow._frontend.capture.models import arrays_of, is_model, watching_models
from fusedflow._frontend.tracing.bounds import open_trace
from fusedflow._frontend.tracing.recording import DEFAULT_GRAPH, recording_graph
from fusedflow._frontend.tracing.tape import TAPES
from fusedflow._frontend.tracing.tensor import Tensor, as_tensor
from fusedflow._frontend.tracing.trace import current_trace, set_current_trace
from fusedflow._frontend.tracing.variable import Stateful, Variable
from fusedflow._frontend.transforms.derivatives import grad
from fusedflow._ir.spec import Array, Spec
from fusedflow._jit.function import own_function, shared_function
from fusedflow._jit.signature import check_shape
from fusedflow._jit.tape import GradientTape
from fusedflow.errors import DTypeError, InvalidArgumentError, NotFoundError, ShapeError


@contextmanager
def _eagerly() -> Iterator[None]:
    with set_current_trace(None), setting(DEFAULT_GRAPH, None):
        yield


@contextmanager
def _making_moments() -> Iterator[None]:
    """A region that makes an optimizer's moments serves later calls too, since those find the same ones."""
    capture = current_capture()
    is_reusable = capture and capture.policy.has_inputs and not capture.trace.has_made_variables
    yield
    if capture and is_reusable:
        capture.trace.has_made_variables = False


def _loss_value(loss: Any) -> Any:
    return loss.read_value() if isinstance(loss, Variable) else loss


def _trainable(variables: Iterable[Variable]) -> list[Variable]:
    """Returns the trainable variables in the order of creation, which unlike that of use is stable across runs."""
    return sorted((variable for variable in variables if variable.trainable), key=lambda variable: variable._number)


def _checked_fraction(name: str, value: float, may_be_one: bool = False) -> float:
    if not isinstance(value, Real) or not (0 <= value < 1 or (may_be_one and value == 1)):
        raise InvalidArgumentError(
            located(f"{name} must be a number from 0 {'to' if may_be_one else 'up to'} 1, not {value!r}")
        )
    return float(value)


class _Optimizer(Stateful):
    """The base class of optimizers. Pickles hold its attributes by name, so they must not be renamed."""

    def __init__(self, learning_rate: Any, moments: Sequence[str]) -> None:
        self._name, self._moment_names = type(self).__name__, moments
        self._owns_rate = not (isinstance(learning_rate, Variable) or getattr(learning_rate, "_graph", None))
        shape = getattr(learning_rate, "shape", None)
        if shape or not isinstance(learning_rate, Real | Tensor | np.ndarray):
            raise DTypeError(located(f"learning_rate must be a number or a scalar tensor, not {learning_rate!r}"))
        if trace := current_trace():
            trace.root.has_made_variables = True
        # The rate is an eager variable even in a graph, so that it can be set without a session.
        with _eagerly():
            self._rate: Any = (
                Variable(learning_rate, False, name="learning_rate", dtype=float) if self._owns_rate else learning_rate
            )
        self._iterations = Variable(0, trainable=False, name=f"{self._name}/iterations")
        #: The index into `_moments` of each variable of the first call. A restore may fill `_moments` before that call.
        self._places: dict[Variable, int] = {}
        self._compiled_step = own_function(_step)
        self._moments: list[list[Variable]] = []

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled_step"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _compiled_step=own_function(_step))

    @property
    def learning_rate(self) -> Any:
        """The rate: a Variable, or the tensor that was given. Setting it affects the next step, compiled or not."""
        return self._rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        if self._rate._graph is not None:
            raise InvalidArgumentError(located("this learning rate belongs to a graph. Feed it, or run its assign op"))
        # `learning_rate *= 0.5` gives a graph tensor within `with session:`.
        if graph := getattr(value, "_graph", None):
            session = DEFAULT_SESSION.get()
            value = (session if session and session.graph is graph else Session(graph=graph)).run(value)
        with setting(DEFAULT_GRAPH, None):
            self._rate.assign(value)

    @property
    def iterations(self) -> Variable:
        """A Variable that counts the steps taken."""
        return self._iterations

    def minimize(self, loss: Any, var_list: Any = None, *, global_step: Variable | None = None) -> Operation | None:
        """Takes one step to reduce `loss`. In a graph, returns the op that takes the step.

        Args:
            loss: a graph's tensor, or a function of no arguments that computes the loss.
            var_list: the variables to train. The default is every trainable variable that the loss depends on. It may
                instead be a model object or a list of plain arrays, which are then updated in place.
            global_step: a variable to increment with each step.
        """
        if callable(loss) and _holds_arrays(var_list):
            shared_function(_minimize_arrays, loss)(self, loss, var_list, global_step)
            return None
        if callable(loss):
            with GradientTape(watch_accessed_variables=var_list is None) as tape:
                tape.watch([] if var_list is None else var_list)
                value = _loss_value(loss())
            variables = _trainable(tape.watched_variables()) if var_list is None else leaves_of(var_list)
            found = tape.gradient(value, variables)
        elif isinstance(loss, Tensor) and (loss._graph or current_trace()):
            loss, trace = _loss_value(loss), current_trace()
            known = trace.variables_used if trace else upstream_variables(loss)
            variables = _trainable(known) if var_list is None else leaves_of(var_list)
            found = gradients(loss, variables)
        else:
            raise DTypeError(located("outside a graph, the loss must be a function of no arguments that computes it"))
        pairs = [pair for pair in zip(found, variables, strict=True) if var_list is not None or pair[0] is not None]
        return self.apply_gradients(pairs, global_step=global_step)

    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Any, Variable]], *, global_step: Variable | None = None
    ) -> Operation | None:
        """Takes one step from pairs of a gradient and a variable. In a graph, returns the op that takes the step.

        The step is atomic: it updates all of the variables or none. It also increments `global_step`, if given. In
        place of the variables there may be plain arrays or model objects, which are updated in place.
        """
        given = [tuple(pair) if isinstance(pair, tuple | list) else () for pair in grads_and_vars]
        if all(len(pair) == 2 for pair in given) and _holds_arrays([target for _, target in given]):
            shared_function(_apply_to_arrays, _step)(self, *zip(*given, strict=True), global_step)
            return None
        if not all(len(pair) == 2 and isinstance(pair[1], Variable) for pair in given):
            raise DTypeError(located("apply_gradients takes pairs of a gradient and a Variable, in that order"))
        pairs = [(g if isinstance(g, Tensor) else np.asarray(g), variable) for g, variable in given if g is not None]
        if not pairs:
            raise InvalidArgumentError(located("there are no gradients: the loss depends on none of the variables"))
        if len({variable for _, variable in given}) < len(given):
            raise InvalidArgumentError(located("a variable is listed twice"))
        for g, variable in pairs:
            check_shape(variable.shape, g.shape, f"the variable {variable._name!r}")
            if variable.dtype.kind not in "fc":
                raise DTypeError(
                    located(f"the variable {variable._name!r} holds {variable.dtype}, so it cannot be trained")
                )
        if skipped := [variable._name for g, variable in given if g is None]:
            message = f"these variables have no gradient, and are skipped: {', '.join(skipped)}"
            warnings.warn_explicit(message, RuntimeWarning, *user_location())

        graph = recording_graph(pairs)
        with nullcontext() if graph is None else graph.as_default():
            self._build([variable for _, variable in given], graph)
            counters = [self._iterations, *([] if global_step is None else [global_step])]
            steps = [(variable, self._moments[self._places[variable]], g) for g, variable in pairs]
            if graph is None:
                with setting(TAPES, ()):
                    self._compiled_step(self, self._rate, counters, steps)
                return None
            with name_scope(self._name) as scope:
                updates = []
                for step in steps:
                    with on_device(step[0]._request):
                        updates.append(graph._record(f"Apply{self._name}", self._update, (self._rate, *step), {}, None))
                with control_dependencies(updates):
                    train_op = group(updates, [counter.assign_add(1) for counter in counters], name=scope)
            graph.add_to_collection(GraphKeys.TRAIN_OP, train_op)
            return train_op

    def _build(self, variables: Sequence[Variable], graph: Graph | None) -> None:
        """Creates the moments on the first call. On later calls, checks that no variable is new."""
        if self._places:
            for variable in variables:
                if variable not in self._places:
                    message = f"the optimizer's first call did not have the variable {variable._name!r}"
                    raise InvalidArgumentError(located(f"{message}. Make a new optimizer for a new set of variables"))
            return
        if self._moments and [moments[0]._spec for moments in self._moments] != list(map(_moment_spec, variables)):
            raise ShapeError(located("the optimizer was restored for other variables, or for these in another order"))
        if graph is not None:
            if self._iterations._graph is not graph:
                self._iterations = Variable(0, trainable=False, name=f"{self._name}/iterations")
            if self._owns_rate:
                self._rate._name = graph._unique(f"{self._name}/learning_rate")
                graph.add_to_collection(GraphKeys.GLOBAL_VARIABLES, self._rate)
        with _making_moments():
            self._moments = self._moments or [[self._moment(x, n) for n in self._moment_names] for x in variables]
        self._places = {variable: place for place, variable in enumerate(variables)}

    def _step_arrays(self, gradients: Any, targets: Any, global_step: Variable | None) -> None:
        """Takes a step for the arrays that have gradients. Their moments are known by their order."""
        arrays = arrays_of(targets)
        pairs = {id(x): (x, g) for name, g in arrays_of(gradients).items() if (x := arrays.get(name)) is not None}
        if not pairs:
            raise InvalidArgumentError(located("there are no gradients: the loss depends on none of the arrays"))
        for x, g in pairs.values():
            check_shape(x.shape, g.shape, "an array")
        specs = [_moment_spec(x) for x, _ in pairs.values()]
        if not self._moments:
            root = open_trace().root
            with _making_moments(), _eagerly():
                root.has_made_variables = True
                self._moments = [
                    [Variable(np.zeros(*spec), False, name=name) for name in self._moment_names] for spec in specs
                ]
        is_same = len(specs) == len(self._moments) and all(
            m._spec == spec for ms, spec in zip(self._moments, specs, strict=True) for m in ms
        )
        if self._places or (self._moment_names and not is_same):
            raise ShapeError(located("the optimizer's first call had other arrays. Make a new optimizer for these"))
        with setting(TAPES, ()):
            steps = zip(pairs.values(), specs, itertools.chain(self._moments, itertools.repeat([])), strict=False)
            # Arrays may be views of one another, so all are read before any is written.
            new = [x + self._delta(as_tensor(self._rate), g.astype(spec.dtype), *ms) for (x, g), spec, ms in steps]
            for (x, _), value in zip(pairs.values(), new, strict=True):
                x._write(value.astype(x.dtype))
            for counter in (self._iterations, *([] if global_step is None else [global_step])):
                counter.assign_add(1)

    def _moment(self, variable: Variable, name: str) -> Variable:
        with name_scope(""), device(None), device(variable._request):
            return Variable(np.zeros(*_moment_spec(variable)), False, name=f"{variable._name}/{self._name}/{name}")

    def _update(self, rate: Any, variable: Variable, moments: Sequence[Variable], gradient: Any) -> None:
        with on_device(variable._request):
            rate, gradient = as_tensor(rate), as_tensor(gradient).astype(_moment_spec(variable).dtype)
            variable.assign_add(self._delta(rate, gradient, *moments))

    def _delta(self, rate: Any, gradient: Any, *moments: Any) -> Any:
        """Updates the moments, and returns the amount to add to the variable."""
        raise NotImplementedError

    def _state(self, beside: Mapping[str, Variable]) -> dict[str, Variable]:
        """Returns the variables to save. Moments are keyed by their variables' keys if all are saved, or by index."""
        state = {"iterations": self._iterations} | ({"learning_rate": self._rate} if self._owns_rate else {})
        keys = {variable: f"of/{key}" for key, variable in beside.items()}
        is_keyed = self._places and self._places.keys() <= keys.keys()
        labels = [keys[variable] for variable in self._places] if is_keyed else range(len(self._moments))
        for label, moments in zip(labels, self._moments, strict=True):
            state |= {f"{name}/{label}": moment for name, moment in zip(self._moment_names, moments, strict=True)}
        return state

    def _saved_labels(self, saved: Mapping[str, Array]) -> list[str]:
        labels = [key.partition("/")[2] for key in saved if key.partition("/")[0] in self._moment_names[:1]]
        return sorted(labels, key=lambda label: (len(label), label))

    def _omitted(self, saved: Mapping[str, Array], beside: Mapping[str, Variable]) -> dict[str, Array]:
        if saved.get("iterations") == 0:
            return {key: variable._anchor for key, variable in self._state(beside).items() if key not in saved}
        if saved and not self._places:
            if {key.partition("/")[0] for key in saved if "/" in key} != {*self._moment_names}:
                message = f"the checkpoint holds another kind of optimizer than this {self._name}"
                raise InvalidArgumentError(located(message))
            for label in self._saved_labels(saved):
                if label.startswith("of/") and label[3:] not in beside:
                    message = f"the optimizer was saved with the variable {label[3:]!r}, and must be restored with it"
                    raise NotFoundError(located(message))
        return {}

    def _adopt(self, saved: Mapping[str, Array], beside: Mapping[str, Variable]) -> None:
        if not (self._places or self._moments):  # Compiled steps hold on to the moments that there are.
            labels = self._saved_labels(saved)
            self._places = {beside[label[3:]]: at for at, label in enumerate(labels) if label.startswith("of/")}
            with _eagerly():
                self._moments = [
                    [Variable(saved[f"{name}/{label}"], trainable=False, name=name) for name in self._moment_names]
                    for label in labels
                ]


def _holds_arrays(targets: Any) -> bool:
    return any(is_model(x) or (isinstance(x, np.ndarray) and not isinstance(x, Variable)) for x in leaves_of(targets))


def _apply_to_arrays(optimizer: _Optimizer, gradients: Any, targets: Any, global_step: Variable | None) -> None:
    optimizer._step_arrays(gradients, targets, global_step)


def _minimize_arrays(optimizer: _Optimizer, loss: Any, targets: Any, global_step: Variable | None) -> None:
    with watching_models() as as_model:
        gradients = grad(lambda _: opened(follow(loss)), [as_model(targets)], {}, argnums=0, has_aux=False)
    optimizer._step_arrays(gradients, targets, global_step)


transparent(_apply_to_arrays, _minimize_arrays)


def _moment_spec(variable: Tensor) -> Spec:
    """Returns the spec of a variable's moments: at least float32, since a squared gradient underflows in float16."""
    return Spec(variable.shape, np.result_type(variable.dtype, np.float32))


def _step(optimizer: _Optimizer, rate: Any, counters: Sequence[Variable], steps: Sequence[Any]) -> None:
    for step in steps:
        optimizer._update(rate, *step)
    for counter in counters:
        counter.assign_add(1)


class SGD(_Optimizer):
    """Gradient descent: `velocity = momentum * velocity - learning_rate * gradient` is added to the variable.

    Args:
        learning_rate: a number, a Variable or a graph's scalar tensor.
        momentum: the fraction of the velocity that is kept from step to step.
        nesterov: use Nesterov's accelerated gradient.

    Example:
        >>> w = ff.Variable(4.0)
        >>> ff.optimizers.SGD(learning_rate=0.25).minimize(lambda: w**2)
        >>> w.tolist()
        2.0
    """

    def __init__(self, learning_rate: Any = 0.01, momentum: float = 0.0, nesterov: bool = False) -> None:
        self._momentum, self._nesterov = _checked_fraction("momentum", momentum, may_be_one=True), bool(nesterov)
        super().__init__(learning_rate, ["velocity"] if momentum else [])

    momentum = property(lambda self: self._momentum, doc="The fraction of the velocity that is kept.")
    nesterov = property(lambda self: self._nesterov, doc="Whether Nesterov's accelerated gradient is used.")

    def _delta(self, rate: Any, gradient: Any, *moments: Any) -> Any:
        descent = -rate.astype(gradient.dtype) * gradient
        if not moments:
            return descent
        velocity = moments[0].assign(self._momentum * moments[0] + descent)
        return self._momentum * velocity + descent if self._nesterov else velocity


class Adam(_Optimizer):
    """The Adam optimizer (Kingma and Ba), in the form that applies the bias correction to the learning rate.

    Args:
        learning_rate: a number, a Variable or a graph's scalar tensor.
        beta_1: the decay rate of the moving average of the gradient.
        beta_2: the decay rate of the moving average of the squared gradient.
        epsilon: a small number that is added to the denominator.

    Example:
        >>> w = ff.Variable([1.0, -1.0])
        >>> ff.optimizers.Adam(learning_rate=0.1).apply_gradients([(np.array([3.0, -0.5]), w)])
        >>> w.numpy().round(3)
        array([ 0.9, -0.9])
    """

    def __init__(
        self, learning_rate: Any = 0.001, beta_1: float = 0.9, beta_2: float = 0.999, epsilon: float = 1e-7
    ) -> None:
        self._beta_1, self._beta_2 = _checked_fraction("beta_1", beta_1), _checked_fraction("beta_2", beta_2)
        self._epsilon = _checked_fraction("epsilon", epsilon, may_be_one=True)
        super().__init__(learning_rate, ["mean", "square"])

    beta_1 = property(lambda self: self._beta_1, doc="The decay rate of the gradient's average.")
    beta_2 = property(lambda self: self._beta_2, doc="The decay rate of the squared gradient's average.")
    epsilon = property(lambda self: self._epsilon, doc="The number that is added to the denominator.")

    def _delta(self, rate: Any, gradient: Any, *moments: Any) -> Any:
        step = self._iterations + 1
        corrected = rate * np.sqrt(1 - self._beta_2**step) / (1 - self._beta_1**step)
        mean = moments[0].assign_add((1 - self._beta_1) * (gradient - moments[0]))
        square = moments[1].assign_add((1 - self._beta_2) * (gradient * gradient.conj() - moments[1]))
        return -corrected.astype(gradient.dtype) * mean / (np.sqrt(square) + self._epsilon)


traceable(SGD, Adam)
makes_state(SGD, Adam)

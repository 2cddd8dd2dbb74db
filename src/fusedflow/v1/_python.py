"""`py_func`. A plan needs every shape, so a run learns those of the function's results and is planned again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedflow._base.locations import located
from fusedflow._base.structure import leaves_of
from fusedflow._features.session.operation import OpCall, OutputInfo
from fusedflow._frontend.tracing.tensor import apply_multiple
from fusedflow._ir.op import Op
from fusedflow._ir.spec import Array, DType, Spec
from fusedflow._jit.signature import TensorSpec
from fusedflow.errors import InvalidArgumentError
from fusedflow.v1 import _arrays
from fusedflow.v1._graph import as_dtype, get_default_graph, in_graph


class ShapesUnknownError(Exception):
    """The function must be called before the rest of a run can be planned."""

    def __init__(self, function: PythonFunction) -> None:
        self.function = function


class ShapesLearntError(Exception):
    """Ends a run, which then has changed no variable, since it was planned for other shapes."""


class PythonFunction:
    def __init__(self, function: Callable[..., Any], dtypes: Sequence[DType]) -> None:
        self._function, self._dtypes = function, dtypes
        self.operation: Any = None
        #: The results' specs, by those of the operands. It is empty until the function is first called.
        self._specs: dict[tuple[Spec, ...], tuple[Spec, ...]] = {}
        #: What it gave earlier in this run, so that starting the run again does not call it twice.
        self.results: tuple[Array, ...] | None = None
        self.is_running = self.is_learning = False

    def __call__(self, *operands: Any) -> Any:
        key = tuple(operand._spec for operand in operands)
        specs = self._specs.get(key)
        if specs is None and self.is_running and not self.is_learning:
            raise ShapesUnknownError(self)

        def evaluate(*arrays: Array) -> tuple[Array, ...]:
            self.results = self._called(arrays) if self.results is None else self.results
            self._specs[key] = tuple(Spec(x.shape, x.dtype) for x in self.results)
            if self._specs[key] != specs:
                raise ShapesLearntError
            return self.results

        declared = (Spec(tuple(size or 1 for size in y.shape or ()), y.dtype) for y in self.operation.outputs)
        planned, blocked = specs or tuple(declared), range(len(operands))
        op = Op("py_func", evaluate, lambda *_: planned, effectful=True, needs_caller=True, blocked=blocked)
        return apply_multiple(op, *operands)

    def _called(self, arrays: Sequence[Array]) -> tuple[Array, ...]:
        returned = self._function(*(array.copy()[()] for array in arrays))
        parts = returned if len(self._dtypes) != 1 or isinstance(returned, tuple | list) else [returned]
        results = tuple(map(np.array, parts)) if self._dtypes else ()
        if (found := [x.dtype for x in results]) != list(self._dtypes):
            given, wanted = (", ".join(map(str, dtypes)) for dtypes in (found, self._dtypes))
            raise InvalidArgumentError(
                located(f"{self.operation.name} gave {given}, but was declared to give {wanted}")
            )
        return results


@in_graph
def py_func(func: Callable[..., Any], inp: Any, Tout: Any, stateful: bool = True, name: str | None = None) -> Any:  # noqa: N803
    """Adds an op that calls a Python function on arrays, once in each run. No gradient passes through it."""
    graph, operands = get_default_graph(), tuple(map(_arrays.convert_to_tensor, inp))
    if graph._scope.block is not None:
        raise InvalidArgumentError(located("py_func cannot be in a branch or a loop. Put that in its function instead"))
    dtypes = [np.dtype(as_dtype(dtype)) for dtype in leaves_of(Tout)]
    function, infos = PythonFunction(func, dtypes), [OutputInfo(TensorSpec(None, dtype)) for dtype in dtypes]
    function.operation = operation = graph._add("PyFunc", name, operands, (), infos, OpCall(function, operands, {}))
    operation._result_indices = list(range(len(dtypes)))
    graph._python_functions.append(function)
    return operation if not dtypes else operation.outputs if isinstance(Tout, list | tuple) else operation.outputs[0]

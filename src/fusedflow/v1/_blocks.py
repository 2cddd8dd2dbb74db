"""The ops of a branch or a loop's body. Python builds them once, as in TensorFlow, and each plan traces them again."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from fusedflow._base.structure import leaves_of, map_leaves
from fusedflow._base.walks import postorder
from fusedflow._features.session.operation import GraphTensor, Operation
from fusedflow._frontend.tracing.recording import replay_scope
from fusedflow._frontend.tracing.tensor import as_tensor
from fusedflow._jit.signature import check_shape


class Block:
    """A function from `parameters` to `results`, through the ops for which `is_inside` holds."""

    def __init__(self, parameters: Sequence[Any], results: Any, is_inside: Callable[[Operation], bool]) -> None:
        def inner(ops: Iterable[Operation]) -> list[Operation]:
            return list(filter(is_inside, ops))

        self._parameters, self._results = parameters, results
        last = inner(x.op for x in leaves_of(results))
        needed = list(postorder(last, lambda op: inner([*(x.op for x in op._inputs), *op._control_inputs])))
        self._ops = sorted((op for op in needed if op._call), key=lambda op: op._number)
        #: The ops outside that those inside wait for. They run whether or not the block does.
        self.awaited = [other for op in needed for other in op._control_inputs if not is_inside(other)]

    def __call__(self, *arguments: Any) -> Any:
        scope = replay_scope()
        assert scope is not None
        values = dict(zip(self._parameters, leaves_of(arguments), strict=True))
        outer_value_of, outer_values = scope.value_of, scope.values
        with ExitStack() as stack:
            stack.callback(vars(scope).update, value_of=outer_value_of, values=outer_values)
            scope.value_of = lambda x: values[x] if x in values else outer_value_of(x)
            scope.values = ChainMap(values, outer_values)  # type: ignore[arg-type]
            for op in self._ops:
                assert op._call is not None
                leaves = leaves_of(op._call.run(scope.value_of))
                for output, index in zip(op._outputs, op._result_indices, strict=True):
                    assert isinstance(output, GraphTensor)
                    values[output] = int(leaves[index]) if output._info.is_size else as_tensor(leaves[index])
                    check_shape(output.shape, getattr(values[output], "shape", ()), repr(output.name))
            return map_leaves(scope.value_of, self._results)

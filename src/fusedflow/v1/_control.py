"""Branches, loops, gradients and checks, with TensorFlow's signatures."""

from typing import Any

import numpy as np

import fusedflow as ff
from fusedflow._base.structure import leaves_of, map_leaves, with_leaves
from fusedflow._frontend.capture.library import Native
from fusedflow._frontend.control import structured
from fusedflow.v1 import _arrays
from fusedflow.v1._graph import in_graph, op, tensor


@op("cond")
def cond(pred: Any, true_fn: Any, false_fn: Any, strict: bool = False, name: Any = None) -> Any:
    """The two functions are called again for each new set of shapes."""
    if_true, if_false = (Native(lambda side=side: map_leaves(tensor, side())) for side in (true_fn, false_fn))
    return structured.cond(if_true, if_false, tensor(pred), ())


@op("while")
def while_loop(cond: Any, body: Any, loop_vars: Any, *, name: Any = None, maximum_iterations: Any = None) -> Any:
    """The loop variables keep their shapes."""

    def goes_on(state: Any) -> Any:
        return tensor(cond(*state[1])) & (maximum_iterations is None or state[0] < maximum_iterations)

    def step(state: Any) -> Any:
        return state[0] + 1, with_leaves(loop_vars, map(tensor, leaves_of(body(*state[1]))))

    last = structured.while_loop(Native(goes_on), Native(step), (np.int64(0), map_leaves(tensor, loop_vars)), None)[1]
    return last[0] if len(last) == 1 else last


@in_graph
def gradients(
    ys: Any,
    xs: Any,
    grad_ys: Any = None,
    name: str = "gradients",
    *,
    stop_gradients: Any = None,
    unconnected_gradients: str = "none",
) -> Any:
    return ff.gradients(
        ys, xs, grad_ys, name, stop_gradients=stop_gradients, unconnected_gradients=unconnected_gradients
    )


@op("Assert")
def Assert(condition: Any, data: Any, summarize: Any = None, name: Any = None) -> None:  # noqa: N802
    """The error shows the strings among `data`."""
    ff.assert_that(condition, " ".join(x for x in data if isinstance(x, str)) or "an assertion failed")


@in_graph
def Print(input_: Any, data: Any, message: str | None = None, *, name: Any = None) -> Any:  # noqa: N802
    with ff.control_dependencies([ff.print(message or "", *data)]):
        return _arrays.identity(input_, name)

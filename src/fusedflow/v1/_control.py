"""Branches, loops, gradients and checks, with TensorFlow's signatures."""

import builtins
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import fusedflow as ff
from fusedflow._base.structure import leaves_of, map_leaves, with_leaves
from fusedflow._frontend.capture.library import Native
from fusedflow._frontend.control import structured
from fusedflow._frontend.tracing.trace import current_trace
from fusedflow.v1 import _arrays, math
from fusedflow.v1._blocks import Block
from fusedflow.v1._graph import get_default_graph, in_graph, op, tensor

__all__ = ["Assert", "Print", "case", "cond", "gradients", "map_fn", "scan", "tuple", "while_loop"]


def _result(value: Any, side: bool = True) -> Any:
    """An op stands for a tensor that tells the side of a branch, once it has run."""
    if not isinstance(value, ff.Operation):
        return _arrays.identity(value)
    with ff.control_dependencies([value]):
        return _arrays.constant(side)


def _block(function: Callable[..., Any], *models: Any, side: bool = True) -> Any:
    """Calls `function` once, on stand-ins for `models`. Within an `ff.function`, that is left to its trace."""
    if current_trace():
        return Native(lambda *arguments: map_leaves(tensor, function(*arguments)))
    with get_default_graph()._with_scope(block=(own := object()), control=()):
        stand_ins = map_leaves(lambda x: ff.placeholder(x.dtype, x.shape), models)
        results = map_leaves(lambda x: _result(x, side), function(*stand_ins))
    return Block(leaves_of(stand_ins), results, lambda op: op._block is own)


def _over(op_type: str, name: Any, run: Callable[..., Any], blocks: list[Any], *operands: Any) -> Any:
    """Adds the op that calls `run(*blocks, *operands)`."""
    with ff.control_dependencies([x for block in blocks for x in getattr(block, "awaited", ())]):
        return op(op_type)(lambda operands, name=None: run(*map(Native, blocks), *operands))(operands, name=name)


@in_graph
def cond(
    pred: Any, true_fn: Any = None, false_fn: Any = None, strict: bool = False, name: Any = None, **old: Any
) -> Any:
    blocks = [_block(true_fn or old["fn1"]), _block(false_fn or old["fn2"], side=False)]
    found = _over("cond", name, lambda yes, no, pred: structured.cond(yes, no, tensor(pred), ()), blocks, pred)
    return found[0] if not strict and type(found) in (list, builtins.tuple) and len(found) == 1 else found


@in_graph
def case(
    pred_fn_pairs: Any, default: Any = None, exclusive: bool = False, strict: bool = False, name: Any = None
) -> Any:
    """Runs the function of the first predicate that is true."""
    pairs = list(pred_fn_pairs.items() if isinstance(pred_fn_pairs, dict) else pred_fn_pairs)
    count = math.add_n([_arrays.to_int32(pred) for pred, _ in pairs])
    checks = [Assert(count <= 1, ["more than one predicate is true"])] if exclusive else []
    if default is None:
        checks.append(Assert(count >= 1, ["no predicate is true"]))
        default = pairs.pop()[1]
    for pred, function in reversed(pairs):
        default = functools.partial(cond, pred, function, default, strict, name)
    with ff.control_dependencies(checks):
        return map_leaves(_result, default())


@in_graph
def while_loop(
    cond: Any,
    body: Any,
    loop_vars: Any,
    shape_invariants: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    name: Any = None,
    maximum_iterations: Any = None,
    return_same_structure: bool = False,
) -> Any:
    """The loop variables keep their shapes."""

    def run(goes_on: Any, step: Any, start: Any, most: Any) -> Any:
        return structured.while_loop(
            Native(lambda state: goes_on(*state[1]) & (most is None or state[0] < most)),
            Native(lambda state: (state[0] + 1, with_leaves(start, leaves_of(step(*state[1]))))),
            (np.int64(0), start),
            None,
        )[1]

    start = map_leaves(_arrays.identity, loop_vars)
    last = _over("while", name, run, [_block(cond, *start), _block(body, *start)], start, maximum_iterations)
    last = last if back_prop else map_leaves(_arrays.stop_gradient, last)
    return last[0] if len(last) == 1 and not return_same_structure else last


def _scanned(name: Any, step: Any, start: Any, elems: Any, back_prop: bool, reverse: bool = False) -> Any:
    def run(step: Any, start: Any, elems: Any) -> Any:
        return structured.scan(step, start, elems, None, reverse)[1]

    start, elems = map_leaves(_arrays.identity, (start, elems))
    found = _over("scan", name, run, [_block(step, start, map_leaves(lambda x: x[0], elems))], start, elems)
    return found if back_prop else map_leaves(_arrays.stop_gradient, found)


@in_graph
def scan(
    fn: Any,
    elems: Any,
    initializer: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    infer_shape: bool = True,
    reverse: bool = False,
    name: Any = None,
) -> Any:
    def step(total: Any, x: Any) -> Any:
        return (with_leaves(total, leaves_of(fn(total, x))),) * 2

    if initializer is not None:
        return _scanned(name, step, initializer, elems, back_prop, reverse)
    order = -1 if reverse else 1
    elems = map_leaves(lambda x: _arrays.identity(x)[::order], elems)
    first, rest = map_leaves(lambda x: x[0], elems), map_leaves(lambda x: x[1:], elems)
    pairs = zip(leaves_of(first), leaves_of(_scanned(name, step, first, rest, back_prop)), strict=True)
    return with_leaves(first, [_arrays.concat([x[None], later], 0)[::order] for x, later in pairs])


@in_graph
def map_fn(
    fn: Any,
    elems: Any,
    dtype: Any = None,
    parallel_iterations: Any = None,
    back_prop: bool = True,
    swap_memory: bool = False,
    infer_shape: bool = True,
    name: Any = None,
    fn_output_signature: Any = None,
) -> Any:
    return _scanned(name, lambda nothing, x: (nothing, fn(x)), (), elems, back_prop)


@in_graph
def tuple(tensors: Any, name: Any = None, control_inputs: Any = None) -> list[Any]:
    """Gives the same values, once all of them are computed."""
    with ff.control_dependencies([x for x in (*tensors, *(control_inputs or ())) if x is not None]):
        return [x if x is None else _result(x) for x in tensors]


@in_graph
def gradients(
    ys: Any,
    xs: Any,
    grad_ys: Any = None,
    name: str = "gradients",
    colocate_gradients_with_ops: bool = False,
    gate_gradients: bool = False,
    aggregation_method: Any = None,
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
def Print(  # noqa: N802
    input_: Any, data: Any, message: str | None = None, first_n: Any = None, summarize: Any = None, name: Any = None
) -> Any:
    """It prints whole tensors, in every run."""
    with ff.control_dependencies([ff.print(message or "", *data)]):
        return _arrays.identity(input_, name)

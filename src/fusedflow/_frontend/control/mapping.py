"""`vmap`: matching `in_axes` and `out_axes` to nested arguments and results."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fusedflow._base.locations import located
from fusedflow._base.sizes import example
from fusedflow._base.structure import as_container, leaves_of, paired_children, with_leaves
from fusedflow._frontend.control.lanes import map_by_loop, suits_a_loop
from fusedflow._frontend.tracing.tensor import Tensor, apply, as_tensor, assign, identity_copy, is_numeric
from fusedflow._frontend.tracing.trace import current_trace
from fusedflow._frontend.transforms.batching import BatchedTensor, batched_node
from fusedflow._frontend.transforms.bodies import inline, trace_body
from fusedflow._frontend.transforms.reverse import tensor_of
from fusedflow._ir.structural import IOTA
from fusedflow.errors import InvalidArgumentError, ShapeError


def _axis_of_each_leaf(axes: Any, value: Any, name: str) -> list[int | None]:
    """Expands `axes`, which is a prefix of the structure of `value`, to one axis for each leaf."""
    if axes is None or (isinstance(axes, int | np.integer) and not isinstance(axes, bool)):
        return [None if axes is None else int(axes)] * len(leaves_of(value))
    if as_container(axes) is None:
        raise InvalidArgumentError(located(f"{name} may hold only ints and None, not {axes!r}"))
    pairs = paired_children(axes, value)
    if pairs is None:
        container = as_container(value)
        found = f"a {type(value).__name__} of {len(container.children)}" if container else "one value"
        raise InvalidArgumentError(located(f"{name} has {axes!r} where there is {found}"))
    return [axis for pair in pairs for axis in _axis_of_each_leaf(*pair, name)]


def _check_axis(axis: int, ndim: int, subject: str) -> None:
    if not -ndim <= axis < ndim:
        raise ShapeError(located(f"vmap cannot use axis {axis} of {subject}"))


def vmap(fn: Callable[..., Any], args: Any, kwargs: dict[str, Any], *, in_axes: Any, out_axes: Any) -> Any:
    leaves = leaves_of((args, kwargs))
    axes = [*_axis_of_each_leaf(in_axes, args, "in_axes"), *[0] * len(leaves_of(kwargs))]
    owners = [f"argument {name!r}" for name, arg in (*enumerate(args), *kwargs.items()) for _ in leaves_of(arg)]
    moved: dict[int, Any] = {}
    for place, (leaf, axis) in enumerate(zip(leaves, axes, strict=True)):
        if axis is not None and leaf is not None:
            shape = tuple(map(example, as_tensor(leaf).shape)) if is_numeric(leaf) else ()
            kind = f"has shape {shape}" if shape else "is not an array with axes. Give it None in in_axes"
            _check_axis(axis, len(shape), f"{owners[place]}, which {kind}")
            moved[place] = np.moveaxis(as_tensor(leaf), axis, 0)  # type: ignore[type-var]
    sizes = {x.shape[0]: f"{example(x.shape[0])} in {owners[place]}" for place, x in reversed(moved.items())}
    if len(sizes) != 1:
        found = f"the mapped axes differ in size: {', '.join(reversed(sizes.values()))}"
        raise ShapeError(located(f"vmap has no batch size, because {found if sizes else 'no argument is mapped'}"))
    (size,) = sizes

    result: Any = None
    written: list[int] = []
    counters: list[Any] = []

    def one_lane(number: Tensor, *lanes: Tensor) -> list[Any]:
        nonlocal result
        trace: Any = current_trace()
        trace.lane = number
        given = dict(zip(moved, lanes, strict=True))
        for place, lane in given.items():
            lane._layout = moved[place]._layout
        own_args, own_kwargs = with_leaves((args, kwargs), [given.get(at, leaf) for at, leaf in enumerate(leaves)])
        result = fn(*own_args, **own_kwargs)
        written.extend(place for place, lane in given.items() if lane._cell.is_written)
        counters.extend(variable for variable in trace.variables_written if variable._counts_for_all_lanes)
        counts = [tensor_of(trace.variables_written.pop(counter)) for counter in counters]
        return [*counts, *(given[place] for place in written), *filter(is_numeric, leaves_of(result))]

    operands = [BatchedTensor(tensor, 0) for tensor in (apply(IOTA, size=size), *moved.values())]
    graph, captured = trace_body(one_lane, [operand.spec for operand in operands], "a function under vmap")
    operands += [BatchedTensor(tensor, None) for tensor in captured]
    is_loop = size > 0 and suits_a_loop(graph, operands)
    outputs = iter(map_by_loop(graph, operands, size) if is_loop else inline(graph, operands, batched_node))
    for counter in counters:
        counter.assign(next(outputs).tensor.max(initial=0))
    for place in written:
        assign(moved[place], next(outputs).with_batch_axis(size))

    def batched(leaf: Any, axis: int | None) -> Any:
        if not is_numeric(leaf):
            return leaf
        lanes = next(outputs)
        if axis is None:
            if lanes.axis is not None:
                raise InvalidArgumentError(located("out_axes is None for a result that depends on a mapped argument"))
            return identity_copy(lanes.tensor) if isinstance(leaf, Tensor) else leaf
        full: Any = lanes.with_batch_axis(size)
        _check_axis(axis, full.ndim, f"a result, which would have {full.ndim} axes")
        return np.moveaxis(full, 0, axis).copy("K")

    return with_leaves(result, map(batched, leaves_of(result), _axis_of_each_leaf(out_axes, result, "out_axes")))

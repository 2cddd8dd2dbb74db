"""Makes a loop that draws random numbers safe to run again, as its derivatives must.

It becomes two loops. The first makes the draws and logs them. The second does all else, and reads them from the logs.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fusedflow._base.config import current_options
from fusedflow._base.contexts import setting
from fusedflow._base.locations import located
from fusedflow._frontend.control.bodies import Carries, repeat, unset
from fusedflow._frontend.ops.calls import DRAW
from fusedflow._frontend.ops.indexing import CHECKED_INDEX, GATHER, UPDATE
from fusedflow._frontend.tracing.bounds import open_trace
from fusedflow._frontend.tracing.tape import TAPES
from fusedflow._frontend.tracing.tensor import Tensor, apply, as_tensor, traced_value
from fusedflow._frontend.transforms.bodies import applied, inline
from fusedflow._ir.dataflow import is_loop
from fusedflow._ir.graph import DataflowGraph, Node
from fusedflow._ir.op import Op
from fusedflow._ir.properties import alias_chain, has_side_effects
from fusedflow._ir.scalar.expr import Failure
from fusedflow._ir.spec import Spec
from fusedflow.errors import NoGradientError, ResourceExhaustedError

_LEAST_ROOM = 1 << 30
_FULL = Failure(ResourceExhaustedError, "a derivative keeps the random draws, which outgrow gradient_memory")

#: `handle(draw, operands, state)` gives the results of a draw, and updates the logs and their lengths in `state`.
Handler = Callable[[Node, Sequence[Tensor], Carries], Sequence[Tensor]]


def draws_in(body: DataflowGraph, times: float = 1) -> Iterator[tuple[Node, float]]:
    """The draws at any depth, each with the most times that it is made if the body runs that many."""
    for node in body.nodes:
        if node.op is DRAW:
            yield node, times
        elif is_loop(node):
            yield from draws_in(node.attrs["body"], times * _most_trips(node.attrs))


def _most_trips(attrs: Any) -> float:
    return (attrs.get("most_steps") or math.inf) if attrs.get("repeats", True) else 1


def refuse_draws(body: DataflowGraph) -> None:
    if any(draws_in(body)):
        raise NoGradientError(
            located("a loop that draws random numbers can be differentiated only from a tape or ff.grad")
        )


def record_with_replay(op: Op, operands: Sequence[Tensor], body: DataflowGraph, **attrs: Any) -> list[Tensor]:
    room = max(current_options().gradient_memory, _LEAST_ROOM)
    rows = {
        node: int(min(most, max(room // node.specs[1].nbytes, 1))) for node, most in draws_in(body, _most_trips(attrs))
    }
    counts: Carries = {("count", node): 0 for node in rows}

    def draw(node: Node, given: Sequence[Tensor], state: Carries) -> Sequence[Tensor]:
        token, values = applied(node, given)
        row = apply(CHECKED_INDEX, state["count", node], as_tensor(rows[node]), size=None, wraps=False, failure=_FULL)
        state["log", node] = apply(UPDATE, state["log", node], values, row, path=())
        return token, values

    def replay(node: Node, given: Sequence[Tensor], state: Carries) -> Sequence[Tensor]:
        return given[0], apply(GATHER, logs["log", node], state["count", node])

    with setting(TAPES, ()):
        logs = counts | {
            ("log", n): unset(Spec((size, *n.specs[1].shape), n.specs[1].dtype)) for n, size in rows.items()
        }
        drawn = _loop(op, operands, draw, logs, None, body=body, **attrs)
    open_trace().effects += [traced_value(drawn[0]).node] if body.effects and not has_side_effects(body) else []
    replayed = _loop(op, operands, replay, counts, range(len(drawn)), body=body, **attrs)
    return [(drawn if _is_token(body, place) else replayed)[place] for place in range(len(drawn))]


def _is_token(body: DataflowGraph, place: int) -> bool:
    """Whether a carry is the token that keeps the draws and their order."""
    return any(
        (node.op is DRAW and not position) or (is_loop(node) and _is_token(node.attrs["body"], position))
        for node, position in alias_chain(body.outputs[place])
    )


def _loop(
    op: Op, operands: Sequence[Tensor], handle: Handler, state: Carries, used: Any, body: DataflowGraph, **attrs: Any
) -> list[Tensor]:
    count, own = len(body.outputs), dict(draws_in(body))

    def step(carries: Carries) -> Carries:
        def handled(node: Node, given: Sequence[Tensor]) -> Sequence[Tensor]:
            if is_loop(node) and any(draws_in(node.attrs["body"])):
                return _loop(node.op, given, handle, carries, None, **node.attrs)
            if node.op is not DRAW:
                return applied(node, given)
            results = handle(node, given, carries)
            carries["count", node] = carries["count", node] + 1
            return results

        results = inline(body, [*(carries[place] for place in range(count)), *operands[count:]], handled)
        return carries | dict(enumerate(results))

    keys = [key for key in state if isinstance(key, tuple) and key[1] in own]
    last = repeat(op, step, dict(enumerate(operands[:count])) | {key: state[key] for key in keys}, used, **attrs)
    state.update({key: last[key] for key in keys})
    return [last[place] for place in range(count)]

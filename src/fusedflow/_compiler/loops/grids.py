"""Finds the loops of a native loop whose iterations can each have a thread, as on a GPU."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fusedflow._compiler.fusion.loop_kernels import why_not_a_kernel
from fusedflow._compiler.loops.ensembles import as_ensemble
from fusedflow._compiler.loops.folds import Fold
from fusedflow._compiler.loops.independence import independence
from fusedflow._compiler.loops.programs import trial_program
from fusedflow._compiler.loops.transforms import interchanged
from fusedflow._compiler.loops.trees import body_of, has_loops, known, nested, variant_in, written_in
from fusedflow._ir.graph import Node
from fusedflow._ir.ranges import Ranges
from fusedflow._ir.spec import Shape, dense_strides
from fusedflow._ir.statements import Allocate, Block, For, If, Invoke, Statement, Store

# With fewer iterations, most of a GPU would be idle.
_FEWEST_THREADS = 1024


class Grid(NamedTuple):
    program: Block
    #: The statements that lead to the outermost loop, from the top of the program. The last is that loop.
    path: Block
    #: The loops whose iterations are shared out, each the last statement of the one before.
    loops: list[For]
    folds: Sequence[Fold]
    most_threads: int


def is_fallback(statement: Statement) -> bool:
    """Whether it runs only in place of the usual loop."""
    outermost = [s for s in body_of(statement) if has_loops([s])] if isinstance(statement, If) else []
    return statement.is_cold if isinstance(statement, For) else bool(outermost) and all(map(is_fallback, outermost))


def _path_to_loop(block: Sequence[Statement]) -> Block:
    """The way to the only loop of a block, or nothing if it has several or writes to memory before it."""
    usual = [statement for statement in block if not is_fallback(statement)]
    places = [at for at, statement in enumerate(usual) if has_loops([statement])]
    if len(places) != 1 or written_in(usual[: places[0]]):
        return []
    if not isinstance(found := usual[places[0]], If):
        return [found]
    return [found, *inner] if (inner := _path_to_loop(found.body)) else []


def find_grid(program: Block) -> Grid | str:
    """Returns the grid of a loop's statements, or why it has none."""
    for statement in nested(program):
        is_narrow_sum = isinstance(statement, Store) and statement.adds and statement.value.dtype.itemsize < 4
        if is_narrow_sum or isinstance(statement, Invoke):
            return "a GPU's threads cannot do all that its body does"
    found = _of_independent_loop(program)
    return _of_ensemble(program) or found if isinstance(found, str) else found


def _of_ensemble(program: Block) -> Grid | None:
    if (ensemble := as_ensemble(program)) is None:
        return None
    allocations, loops, scalar_part = ensemble
    program = [*allocations, loops[0], *scalar_part]
    threads = math.prod(known(loop.stop) or 0 for loop in loops)
    return Grid(program, [loops[0]], loops, (), threads) if threads >= _FEWEST_THREADS else None


def _of_independent_loop(program: Block) -> Grid | str:
    if not (path := _path_to_loop(program)):
        return "it takes several passes over its arrays"
    if not isinstance(loop := path[-1], For):
        return "each iteration decides whether there is another"
    loops = [interchanged(loop) or loop]
    dependence, folds, scratch, _ = independence(loops[0])
    if dependence or scratch:
        return dependence or "its iterations share an array as scratch"
    while not folds and loops[-1].body and isinstance(inner := loops[-1].body[-1], For):
        before = loops[-1].body[:-1]
        is_rectangular = inner.stop not in variant_in(loops[0]) and not has_loops(before) and not written_in(before)
        if not is_rectangular or any(independence(inner)[:3]) or any(isinstance(s, Allocate) for s in before):
            break
        loops.append(inner)
    most = math.prod(min(Ranges().interval(each.stop)[1], each.most_trips or math.inf) for each in loops)
    if most < _FEWEST_THREADS:
        return "it has too few iterations to fill a GPU"
    return Grid(program, path, loops, folds, int(min(most, 2**62)))


def why_not_a_grid(loop: Node, strides: Sequence[Shape]) -> str:
    """Why a loop node cannot be one GPU kernel, or "" if it can."""
    if reason := why_not_a_kernel(loop, lambda: _of_ensemble(trial_program(loop, strides)) is not None):
        return reason
    found = find_grid(trial_program(loop, strides))
    return found if isinstance(found, str) else ""


def is_grid(loop: Node) -> bool:
    """For placement, which comes before any layout is known."""
    return not why_not_a_grid(loop, [dense_strides(value.spec.shape) for value in loop.inputs])

"""Finds scratch: an array that carries nothing from one iteration to the next, so that each thread can have its own."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from fusedflow._compiler.loops.dependence import are_same
from fusedflow._compiler.loops.prefixes import written_prefix
from fusedflow._compiler.loops.trees import Layout, Substitution, accesses, body_of, known, nested, passed_to_calls
from fusedflow._ir.ranges import Ranges
from fusedflow._ir.statements import Allocate, Block, For, If, Let, Memory, Statement, Store, While


def scratch_size(loop: For, memory: Memory) -> int:
    """The size of an array of which each iteration writes every element before it reads that one, and otherwise 0."""
    return _written_first(loop.body, memory, is_whole=True)


def _written_first(body: Sequence[Statement], memory: Memory, is_whole: bool) -> int:
    """The size of an array of which a block reads only what it has written, and otherwise 0."""
    layouts: list[Layout] = [a.subscript.payload for a in accesses(nested(body)) if a.memory is memory]
    if memory in passed_to_calls(body) or len({layout.span for layout in layouts}) > 1:
        return 0
    size, is_vector = layouts[0].span, layouts[0].strides == (1,) and len(set(layouts)) == 1
    lengths = (written_prefix(body, memory, size, is_backward) for is_backward in (False, True) if is_vector)
    is_covered = any(length is not None and (length == size or not is_whole) for length in lengths)
    return size if is_covered or _is_filled_first(body, memory) else 0


def _is_filled_first(body: Sequence[Statement], memory: Memory) -> bool:
    """Whether the first use of an array is by a nest of loops that writes all of it."""
    first = next(access for access in accesses(nested(body)) if access.memory is memory)
    path = _path_to(first.statement, body)
    layout: Layout = first.subscript.payload
    is_filled = isinstance(first.statement, Store) and not first.statement.adds
    if not is_filled or not all(isinstance(outer, For) for outer in path):
        return False
    covered = {outer.index: known(outer.stop) for outer in path if isinstance(outer, For)}
    sizes = [(index, size) for index, size in zip(first.subscript.args, layout.shape, strict=True) if size > 1]
    if len(covered) != len(sizes) or dict(sizes) != covered:
        return False
    filling = [access for access in accesses(nested(path[:1])) if access.memory is memory]
    ranges = Ranges(ignores_overflow=True)
    return all(are_same(ranges, access.subscript, first.subscript) for access in filling)


def _path_to(target: Statement, block: Sequence[Statement]) -> Block:
    """The statements round `target`, from the outermost in."""
    outer = next(s for s in block if any(inner is target for inner in nested([s])))
    return [] if outer is target else [outer, *_path_to(target, body_of(outer))]


def _scopes(statements: Sequence[Statement], dead: Collection[Memory]) -> dict[Memory, Block]:
    """For each array whose last contents nothing needs: the statements in its scope that enclose all reads of it."""
    depths, scopes = dict.fromkeys(dead, 0), dict[Memory, Block]()

    def visit(block: Sequence[Statement], path: Block) -> None:
        for statement in block:
            if isinstance(statement, Allocate):
                depths[statement.memory] = len(path)
            elif isinstance(statement, Let) and statement.value.op == "load" and statement.value.payload in depths:
                inner = path[depths[memory := statement.value.payload] :]
                scopes[memory] = [a for a, b in zip(scopes.get(memory, inner), inner, strict=False) if a is b]
            elif body := body_of(statement):
                visit(body, [*path, statement])

    visit(statements, [])
    return scopes


def with_scratch_inside_loops(statements: Sequence[Statement], dead: Collection[Memory]) -> Sequence[Statement]:
    """Declares an array afresh inside a loop, if what it holds is needed by neither another trip nor what follows.

    `dead` has the kernel's arrays that no later step reads. Such scratch need not be filled whole.
    """
    homes, passed = defaultdict[int, dict[Memory, int]](dict), passed_to_calls(statements)
    for memory, path in _scopes(statements, dead).items():
        first = next((at for at, s in enumerate(path) if isinstance(s, For) and memory not in passed), len(path))
        for statement in reversed(path[first:]):
            if size := _written_first(body_of(statement), memory, is_whole=False):
                homes[id(statement)][memory] = size
                break
    moved = {memory for sizes in homes.values() for memory in sizes}

    def rebuilt(block: Sequence[Statement], unused: set[Memory]) -> Block:
        new = Block()
        for statement in block:
            if isinstance(statement, If | For | While):
                sizes = homes.get(id(statement), {})
                own = {memory: Memory(memory.dtype, -1) for memory in sizes}
                body = rebuilt(statement.body, unused - sizes.keys())
                body = Substitution(memories=own).block(body) if own else body
                new.append(replace(statement, body=[*(Allocate(own[m], size) for m, size in sizes.items()), *body]))
            elif not (isinstance(statement, Store | Allocate) and statement.memory in unused):
                new.append(statement)
        return new

    return rebuilt(statements, moved) if moved else statements

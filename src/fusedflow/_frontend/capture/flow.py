"""Bytecode, decoded, and the facts about its control flow that native loops and branches need."""

from __future__ import annotations

import dis
import functools
import itertools
import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fusedflow._base.walks import postorder

_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")


class Handler(NamedTuple):
    """An entry of the exception table."""

    target: int
    depth: int
    pushes_offset: bool


class Instruction(NamedTuple):
    name: str
    #: The raw argument, and what it stands for. A jump's is the index of its target.
    arg: int
    value: Any
    text: str
    line: int
    handler: Handler | None
    is_jump: bool = False


class Loop(NamedTuple):
    """The instructions from `head` to `end`, of which some jump back to the head."""

    head: int
    end: int
    #: The index of its `FOR_ITER`, if it is a `for` loop.
    iteration: int | None
    #: The variables that it assigns to.
    assigned: frozenset[str]
    has_inner: bool
    #: Whether it is a list comprehension, and whether it yields.
    appends: bool
    yields: bool

    @property
    def back_edge(self) -> float:
        """The position at which paths wait to go round again: after the body, and after those of loops in it."""
        return self.end + 1 / (self.head + 2)


def _names(instruction: Instruction) -> tuple[Sequence[str], Sequence[str]]:
    """The variables that an instruction assigns to, and those that it needs from before."""
    name, value = instruction.name, instruction.value
    if "_FAST" not in name:
        return (), ()
    names = [value] if isinstance(value, str) else value
    if name == "STORE_FAST_LOAD_FAST":
        return names[:1], [other for other in names[1:] if other != names[0]]
    is_cleared = name in ("DELETE_FAST", "LOAD_FAST_AND_CLEAR")
    return (names, ()) if name.startswith("STORE") else (names if is_cleared else (), names)


class Flow:
    def __init__(self, code: types.CodeType) -> None:
        bytecode: Any = dis.Bytecode(code)
        raw, line = list(bytecode), code.co_firstlineno
        index = {instruction.offset: place for place, instruction in enumerate(raw)}
        self.instructions: list[Instruction] = []
        for old in raw:
            entry = next((e for e in bytecode.exception_entries if e.start <= old.offset < e.end), None)
            handler = entry and Handler(index[entry.target], entry.depth, entry.lasti)
            value = index[old.argval] if (is_jump := old.opcode in dis.hasjrel) else old.argval
            value = code.co_consts[old.arg] if old.opname == "KW_NAMES" else value
            line = old.positions.lineno or line
            self.instructions.append(Instruction(old.opname, old.arg or 0, value, old.argrepr, line, handler, is_jump))
        self._join_copied_tails([old.positions for old in raw])
        #: The position of a path that has returned.
        self.end = len(raw)
        # Cells are variables too, and `super()` reads the first argument without an instruction.
        first = code.co_varnames[:1] if "__class__" in code.co_freevars else ()
        self._always_live = frozenset((*code.co_cellvars, *code.co_freevars, *first))

    def _join_copied_tails(self, spans: Sequence[dis.Positions]) -> None:
        """Python 3.12 copies the end of `return f(a if c else b)` into each branch. A jump makes it one call again."""
        code = self.instructions
        returns = [place for place, each in enumerate(code) if each.name == "RETURN_VALUE"]
        for early, late in itertools.pairwise(returns):
            lines = range(spans[late].lineno or 0, (spans[late].end_lineno or 0) + 1)
            is_one_statement = all(each.line in lines for each in code[early:late])
            back = 0
            while is_one_statement and not code[early - back].is_jump and early < late - back and back < early:
                if (code[early - back], spans[early - back]) != (code[late - back], spans[late - back]):
                    break
                back += 1
            if back > 1:
                first = early - back + 1
                code[first] = code[first]._replace(name="JUMP_FORWARD", value=late - back + 1, is_jump=True)

    def _successors(self, place: int) -> list[int]:
        instruction = self.instructions[place]
        goes_on = instruction.name not in _ENDS and not instruction.name.startswith(("JUMP_FORWARD", "JUMP_BACKWARD"))
        return [*([place + 1] if goes_on else []), *([instruction.value] if instruction.is_jump else [])]

    @functools.cached_property
    def loops(self) -> dict[int, Loop]:
        """The loops by their heads, but for those that only an exception leads to."""
        ends: dict[int, int] = {}
        for place in sorted(postorder([0], self._successors)):
            ends |= {target: max(place, ends.get(target, 0)) for target in self._successors(place) if target <= place}
            if self.instructions[place].name == "FOR_ITER":  # If every trip breaks, nothing jumps back to it.
                before = itertools.takewhile(
                    lambda each: each.name == "EXTENDED_ARG", self.instructions[place - 1 :: -1]
                )
                ends[place - len(list(before))] = self.instructions[place].value - 1
        # A `while` with a `continue` has two heads. The first is taken to be a loop round the second.
        for head in sorted(ends, reverse=True):
            ends[head] = max(end for other, end in ends.items() if head <= other <= ends[head])
        loops = {}
        for head, end in ends.items():
            body = self.instructions[head : end + 1]
            first = next(place for place, each in enumerate(body, head) if each.name != "EXTENDED_ARG")
            assigned = frozenset(name for each in body for name in _names(each)[0])
            iteration = first if self.instructions[first].name == "FOR_ITER" else None
            names, has_inner = {each.name for each in body}, any(head < other <= end for other in ends)
            loops[head] = Loop(
                head, end, iteration, assigned, has_inner, "LIST_APPEND" in names, "YIELD_VALUE" in names
            )
        return loops

    @functools.cache  # noqa: B019 (Flows are cached too.)
    def liveness(self, at_end: frozenset[str]) -> list[frozenset[str]]:
        """For each position, the variables that may be read before they are next assigned to."""
        live, before = [self._always_live] * self.end + [at_end | self._always_live], None
        while live != before:
            before = list(live)
            for place, instruction in reversed(list(enumerate(self.instructions))):
                after = self._successors(place) or [self.end]
                assigned, used = _names(instruction)
                on_error = live[instruction.handler.target] if instruction.handler else ()
                live[place] = _union(live[at] for at in after).difference(assigned).union(used, on_error)
        return live

    @functools.cache  # noqa: B019
    def always_raises(self, place: int) -> bool:
        """Whether every path from here ends in a `raise`, and has no loop on the way."""
        reached = list(postorder([place], self._successors))
        is_forward = all(target > at for at in reached for target in self._successors(at))
        return is_forward and not any(self.instructions[at].name.startswith(("RETURN", "YIELD")) for at in reached)


def _union(sets: Iterable[frozenset[str]]) -> frozenset[str]:
    return frozenset[str]().union(*sets)


@functools.lru_cache(maxsize=2048)
def flow_of(code: types.CodeType, _file: str) -> Flow:
    """Equal code in two files is not the same, since its lines are."""
    return Flow(code)

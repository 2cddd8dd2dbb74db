"""An interpreter of CPython's bytecode, from 3.11 on. It only moves values; all else is a call through `Capture`.

It needs no source text, so it works the same in a script, a notebook and the REPL.
"""

from __future__ import annotations

import dis
import functools
import inspect
import operator
import os
import types
from collections.abc import Callable, Generator, MutableMapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusedflow._base.contexts import setting
from fusedflow._base.locations import INTERPRETED, Location, interprets_user_code, located
from fusedflow._frontend.capture.core import Capture, Mode
from fusedflow._frontend.capture.heap import CONTENTS, ITEMS, SLOTS
from fusedflow._frontend.capture.values import MISSING, RaisedError, UnprofitableError, unsupported
from fusedflow.errors import FusedFlowError, TraceError

# A loop is unrolled if it is short or does little. Beyond these sizes compiling it would take seconds.
_FEW_TRIPS, _SMALL_LOOP, _LARGE_LOOP = 16, 1000, 2000
_MOST_RECURSIVE_CALLS = 300
# Interpreting this many instructions, or evaluating this many known elements, takes a fraction of a second.
_MOST_INSTRUCTIONS, _MOST_EVALUATED = 100_000, 100_000_000

_STANDARD_FOLDER = os.path.dirname(dis.__file__) + os.sep

#: The place that a call keeps free for `self`.
NULL: Any = object()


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


Operation = Callable[["Frame", Instruction], object]
OPERATIONS: dict[str, Operation] = {}


@functools.lru_cache(maxsize=2048)
def _decode(code: types.CodeType, _file: str) -> list[Instruction]:
    bytecode: Any = dis.Bytecode(code)
    raw, decoded, line = list(bytecode), [], code.co_firstlineno
    index = {instruction.offset: place for place, instruction in enumerate(raw)}
    for old in raw:
        entry = next((e for e in bytecode.exception_entries if e.start <= old.offset < e.end), None)
        handler = entry and Handler(index[entry.target], entry.depth, entry.lasti)
        value = index[old.argval] if old.opcode in dis.hasjrel else old.argval
        value = code.co_consts[old.arg] if old.opname == "KW_NAMES" else value
        line = old.positions.lineno or line
        decoded.append(Instruction(old.opname, old.arg or 0, value, old.argrepr, line, handler))
    return decoded


def is_standard(code: types.CodeType) -> bool:
    """Whether the code is part of Python's standard library."""
    file = code.co_filename
    return file.startswith(("<frozen ", _STANDARD_FOLDER)) and "-packages" not in file


@dataclass
class _Loop:
    iterator: Any
    size_at_start: int
    trips: int = 0


class Frame:
    """One activation of a code object.

    Args:
        function: the stand-in of the function whose globals it uses.
        variables: its locals. A name that a nested function shares holds a cell.
        first_parameter: the variable that `super()` takes, if it is not the code's first.
    """

    def __init__(
        self,
        capture: Capture,
        code: types.CodeType,
        function: Any,
        variables: MutableMapping[str, Any],
        first_parameter: str = "",
    ) -> None:
        self.capture, self.code, self.function, self.variables = capture, code, function, variables
        self.stack: list[Any] = []
        self.keywords: tuple[str, ...] = ()
        #: The exception that an `except` block is handling.
        self.exception: BaseException | None = None
        self.is_running = self.has_returned = False
        self._instructions = _decode(code, code.co_filename)
        self._next = 0
        self._first_parameter = first_parameter or next(iter(code.co_varnames), "")
        self._loops: dict[int, _Loop] = {}
        # A line in the standard library, or in code that it has generated, would not help the user.
        is_hidden = is_standard(code) or code.co_qualname.startswith("__create_fn__")
        self._shown = INTERPRETED.get() if is_hidden else None

    def location(self) -> Location:
        return Location(self.code.co_filename, self._instructions[self._next - 1].line)

    @functools.cached_property
    def globals(self) -> Any:
        return self.capture.heap.field(self.function, "__globals__", is_fixed=True)

    def start(self) -> Any:
        """The result of the call."""
        if self.code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
            unsupported("it is a coroutine")
        capture = self.capture
        capture.recursive_calls += any(code is self.code for code in capture.running)
        is_long = capture.recursive_calls > _FEW_TRIPS and (
            capture.size > _SMALL_LOOP or capture.recursive_calls > _MOST_RECURSIVE_CALLS
        )
        if (is_long or self._is_over_budget()) and not capture.needs_one_graph:
            raise UnprofitableError(located("it makes too many calls to follow"))
        if self.code.co_flags & inspect.CO_GENERATOR:
            return self._generate()
        capture.running.append(self.code)
        try:
            return self._run()
        finally:
            capture.running.pop()

    def _is_over_budget(self) -> bool:
        capture = self.capture
        return capture.instructions > _MOST_INSTRUCTIONS or capture.trace.evaluated > _MOST_EVALUATED

    def _generate(self) -> Generator[Any, Any, Any]:
        while True:
            value = self._run()
            if self.has_returned:
                return value
            handler = self._instructions[self._next - 1].handler
            if handler and self._instructions[handler.target].name == "PUSH_EXC_INFO":
                self.capture.suspended.add(self)
            self.push((yield value))
            self.capture.suspended.discard(self)

    @interprets_user_code
    def _run(self) -> Any:
        """Runs until the code returns or yields."""
        self.is_running = True
        with setting(INTERPRETED, self._shown or self.location):
            while self.is_running:
                instruction = self._instructions[self._next]
                self._next += 1
                self.capture.instructions += 1
                try:
                    if instruction.name not in OPERATIONS:
                        unsupported(f"it uses Python's instruction {instruction.name}, which is not compiled")
                    OPERATIONS[instruction.name](self, instruction)
                except RaisedError as raised:
                    if instruction.handler is None:
                        raised.frames.append((self.code, instruction.line))
                        raise
                    self._unwind(instruction.handler, raised.error)
                except FusedFlowError as error:
                    # Where Python cannot take over, an error that stands for one of NumPy's goes to the user's handler.
                    if (
                        isinstance(error, TraceError)
                        or not instruction.handler
                        or self.capture.policy.mode is Mode.SPLIT
                    ):
                        raise
                    self._unwind(instruction.handler, error)
        return self.pop()

    def _unwind(self, handler: Handler, error: BaseException) -> None:
        del self.stack[handler.depth :]
        if handler.pushes_offset:
            self.push(0)
        self.push(error)
        self._next = handler.target

    def push(self, *values: Any) -> None:
        self.stack += values

    def pop(self) -> Any:
        return self.stack.pop()

    def take(self, count: int) -> list[Any]:
        """Pops that many values, and gives them in the order in which they were pushed."""
        values = self.stack[len(self.stack) - count :]
        del self.stack[len(self.stack) - count :]
        return values

    def jump(self, target: int) -> None:
        if target < self._next and not self.capture.needs_one_graph:
            self._check_loop_is_short(target)
        self._next = target

    def _check_loop_is_short(self, head: int) -> None:
        capture = self.capture
        iterator = (
            self.stack[-1] if self._instructions[head].name in ("FOR_ITER", "EXTENDED_ARG") and self.stack else None
        )
        loop = self._loops.get(head)
        if loop is None or loop.iterator is not iterator:
            self._loops[head] = _Loop(iterator, capture.size)
            return
        loop.trips += 1
        trips = 1 + loop.trips + operator.length_hint(iterator)
        size = (capture.size - loop.size_at_start) * trips // loop.trips
        if size > (_SMALL_LOOP if trips > _FEW_TRIPS else _LARGE_LOOP) or self._is_over_budget():
            self._next = head + 1  # So that the reason names the loop's first line.
            raise UnprofitableError(located("the loop is too long to unroll"))

    def load(self, name: str) -> Any:
        if (value := self.variables.get(name, MISSING)) is MISSING:
            raise RaisedError(UnboundLocalError(f"the local variable {name!r} has no value"))
        return value

    def load_cell(self, name: str) -> Any:
        if (value := self.capture.heap.get(SLOTS, self.load(name), CONTENTS, name)) is MISSING:
            unsupported(f"the variable {name!r} has no value")
        return value

    def load_global(self, name: str) -> Any:
        heap = self.capture.heap
        if (value := heap.get(ITEMS, self.globals, name, name)) is MISSING:
            value = heap.get(ITEMS, heap.fixed(self.function.__builtins__, "builtins"), name, name)
        if value is MISSING:
            raise RaisedError(NameError(f"name {name!r} is not defined"))
        return value

    def first_argument(self) -> Any:
        name = self._first_parameter
        return self.load_cell(name) if name in (*self.code.co_cellvars, *self.code.co_freevars) else self.load(name)


def bind(capture: Capture, function: Any, code: types.CodeType, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The variables that a call of a Python function starts with."""
    heap, names = capture.heap, code.co_varnames
    positional, named = names[: code.co_argcount], names[code.co_argcount :][: code.co_kwonlyargcount]
    variables, rest = dict(zip(positional, args, strict=False)), iter(names[len(positional) + len(named) :])
    extra = dict(kwargs)
    for name in (*positional[code.co_posonlyargcount :], *named):
        if name in extra and name not in variables:
            variables[name] = extra.pop(name)
        elif name in extra:
            unsupported(f"{code.co_name}() got multiple values for argument {name!r}")
    if code.co_flags & inspect.CO_VARARGS:
        variables[next(rest)] = tuple(args[len(positional) :])
    elif len(args) > len(positional):
        unsupported(f"{code.co_name}() takes {len(positional)} positional arguments, but {len(args)} were given")
    if code.co_flags & inspect.CO_VARKEYWORDS:
        variables[next(rest)] = extra
    elif extra:
        unsupported(f"{code.co_name}() got an unexpected keyword argument {next(iter(extra))!r}")
    if not variables.keys() >= set(positional):
        defaults = heap.field(function, "__defaults__") or ()
        variables = dict(zip(reversed(positional), reversed(defaults), strict=False)) | variables
    if not variables.keys() >= set(named) and (defaults := heap.field(function, "__kwdefaults__")) is not None:
        variables = {name: heap.get(ITEMS, defaults, name) for name in named if name not in variables} | variables
    for name in (*positional, *named):
        if variables.get(name, MISSING) is MISSING:
            unsupported(f"{code.co_name}() is missing a required argument: {name!r}")
    if code.co_freevars:
        variables.update(zip(code.co_freevars, heap.field(function, "__closure__", is_fixed=True), strict=True))
    return variables

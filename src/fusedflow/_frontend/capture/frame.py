"""An interpreter of CPython's bytecode, from 3.11 on. It only moves values; all else is a call through `Capture`.

It needs no source text, so it works the same in a script, a notebook and the REPL.
"""

from __future__ import annotations

import dis
import functools
import inspect
import os
import sys
import types
from collections.abc import Callable, Generator, Hashable, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

from fusedflow._base.contexts import setting
from fusedflow._base.locations import INTERPRETED, Location, interprets_user_code, located
from fusedflow._base.sizes import need_fixed_sizes
from fusedflow._frontend.capture import idioms
from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.flow import Handler, Instruction, Loop, flow_of
from fusedflow._frontend.capture.heap import CONTENTS, ITEMS, SLOTS
from fusedflow._frontend.capture.iterators import Counted
from fusedflow._frontend.capture.loops import NativeLoop, Trip
from fusedflow._frontend.capture.merging import bound
from fusedflow._frontend.capture.paths import Path, merge
from fusedflow._frontend.capture.policy import Mode
from fusedflow._frontend.capture.predicates import always_check, condition_of, fail_here, split
from fusedflow._frontend.capture.rolling import FEW_TRIPS, SMALL_LOOP, Unrolling, review, unroll_instead, wants_rolling
from fusedflow._frontend.capture.values import (
    MISSING,
    Computed,
    RaisedError,
    RetryError,
    UnprofitableError,
    unsupported,
)
from fusedflow._frontend.tracing.bounds import open_trace
from fusedflow._frontend.tracing.branching import under
from fusedflow._frontend.tracing.predicates import Predicate, simplest_union
from fusedflow.errors import FusedFlowError, TraceError

_MOST_RECURSIVE_CALLS = 300
# Interpreting this many instructions, or evaluating this many known elements, takes a fraction of a second.
_MOST_INSTRUCTIONS, _MOST_EVALUATED = 100_000, 100_000_000

_STANDARD_FOLDER = os.path.dirname(dis.__file__) + os.sep

#: The place that a call keeps free for `self`.
NULL: Any = object()


Operation = Callable[["Frame", Instruction], object]
OPERATIONS: dict[str, Operation] = {}


def is_standard(code: types.CodeType) -> bool:
    """Whether the code is part of Python's standard library."""
    file = code.co_filename
    return file.startswith(("<frozen ", _STANDARD_FOLDER)) and "-packages" not in file


class Frame:
    """One activation of a code object.

    Args:
        function: the stand-in of the function whose globals it uses.
        variables: its locals. A name that a nested function shares holds a cell.
        first_parameter: the variable that `super()` takes, if it is not the code's first.
        live_at_end: the variables that are needed after the code has returned.
    """

    def __init__(
        self,
        capture: Capture,
        code: types.CodeType,
        function: Any,
        variables: MutableMapping[str, Any],
        first_parameter: str = "",
        live_at_end: frozenset[str] = frozenset(),
    ) -> None:
        self.capture, self.code, self.function, self.variables = capture, code, function, variables
        self.stack: list[Any] = []
        self.keywords: tuple[str, ...] = ()
        #: The exception that an `except` block is handling.
        self.exception: BaseException | None = None
        self.has_started = self.has_returned = False
        #: For a generator expression: the call that takes its items, and the function that is called with each one.
        self.consumed_at: Hashable = None
        self.consumer: Any = None
        self._flow = flow_of(code, code.co_filename)
        self._instructions, self._live_at_end = self._flow.instructions, live_at_end
        self._first_parameter = first_parameter or next(iter(code.co_varnames), "")
        #: The current path's next instruction, and its position if it has just jumped back. See `Path`.
        self._next, self._back_edge = 0, 0.0
        self._is_on_path, self._has_yielded = True, False
        #: The other paths, and the predicates of those that have been checked not to be taken.
        self._waiting: list[Path] = []
        self._dropped: list[Predicate | None] = []
        self._unrolling: dict[int, Unrolling] = {}
        self._native_loops = 0
        # A line in the standard library, or in code that it has generated, would not help the user.
        is_hidden = (
            is_standard(code) or code.co_qualname.startswith("__create_fn__") or code.co_filename == idioms.__file__
        )
        self._shown = INTERPRETED.get() if is_hidden else None

    def location(self) -> Location:
        return Location(self.code.co_filename, self._instructions[self._next - 1].line)

    @property
    def position(self) -> Hashable:
        return id(self._flow), self._next

    @property
    def drops_result(self) -> bool:
        """Whether the current instruction is a statement of its own."""
        return self._instructions[self._next].name == "POP_TOP"

    @functools.cached_property
    def globals(self) -> Any:
        return self.capture.heap.field(self.function, "__globals__", is_fixed=True)

    def start(self) -> Any:
        """The result of the call."""
        if self.code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
            unsupported("it is a coroutine")
        capture = self.capture
        is_recursive = any(frame.code is self.code for frame in capture.frames)
        if is_recursive and capture.heap.scope() and not self._shown:
            unsupported("it calls itself in a native loop or branch")
        capture.recursive_calls += is_recursive
        is_long = capture.recursive_calls > FEW_TRIPS and (
            capture.size > SMALL_LOOP or capture.recursive_calls > _MOST_RECURSIVE_CALLS
        )
        if (is_long or self._is_over_budget()) and not capture.needs_one_graph:
            raise UnprofitableError(located("it makes too many calls to follow"))
        if not self.code.co_flags & inspect.CO_GENERATOR:
            return self._run()
        capture.generators[id(generator := capture.make(self._generate()))] = self
        return generator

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
        self.has_started, self._has_yielded, variables = True, False, self.variables
        self.capture.frames.append(self)
        try:
            with setting(INTERPRETED, self._shown or self.location), under(open_trace().predicate):
                self._advance(self._flow.end)
                if self._has_yielded:
                    return self.pop()
                if not self._waiting:
                    unsupported("every path through it raises an exception")
                self.has_returned = True
                last = self._merged(self._waiting) if len(self._waiting) > 1 else self._waiting[0]
                if last.variables is not variables:
                    variables.clear()  # They may hold the stores of a path that raises.
                    variables.update(last.variables)
                return last.stack[-1]
        finally:
            self.capture.frames.pop()

    def _advance(self, limit: float) -> None:
        """Runs until the code yields, or until every path waits at `limit` or beyond."""
        while not self._has_yielded:
            is_behind = self._is_on_path and not self._waiting and not self._back_edge and self._next < limit
            if not is_behind and not self._switch(limit):
                return
            if self._back_edge:
                self._go_round()
            elif (loop := self._flow.loops.get(self._next)) and self._enter(loop):
                continue
            self._step()

    @interprets_user_code
    def _step(self) -> None:
        instruction = self._instructions[self._next]
        self._next += 1
        self.capture.instructions += 1
        try:
            if instruction.name not in OPERATIONS:
                unsupported(f"it uses Python's instruction {instruction.name}, which is not compiled")
            OPERATIONS[instruction.name](self, instruction)
        except RaisedError as raised:
            if self._waiting or self._native_loops:
                self._drop(raised)
            elif instruction.handler is None:
                raised.frames.append((self.code, instruction.line))
                raise
            else:
                self._unwind(instruction.handler, raised.error)
        except FusedFlowError as error:
            # Where Python cannot take over, an error that stands for one of NumPy's goes to the user's handler.
            is_for_user = not isinstance(error, TraceError) and self.capture.policy.mode is not Mode.SPLIT
            may_be_skipped = self._waiting or self._native_loops
            if is_for_user and may_be_skipped and not self.capture.can_rerun:
                self._drop(RaisedError(type(error)(str(error).partition("\n")[0])))
            elif not is_for_user or not instruction.handler or may_be_skipped:
                raise
            else:
                self._unwind(instruction.handler, error)

    def _unwind(self, handler: Handler, error: BaseException) -> None:
        need_fixed_sizes()  # They may be the cause of the error.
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

    # Paths

    def jump(self, target: int) -> None:
        loop = self._flow.loops.get(target) if target < self._next and target in self._unrolling else None
        if target < self._next and not loop and (self._waiting or self._is_over_budget()):  # It is in a handler.
            raise UnprofitableError(located("the loop is too long to unroll"))
        self._next, self._back_edge = target, loop.back_edge if loop else 0.0

    def branch(self, value: Any, truth: bool, target: int, keeps_value: bool = False) -> None:
        """Jumps if the value has that truth. If the data decides, the path is split."""
        capture, condition = self.capture, condition_of(self.capture, value)
        if not isinstance(condition, bool) and capture.can_rerun and not self._catches():
            for outcome, place in ((truth, target), (not truth, self._next)):
                if not isinstance(condition, bool) and place < self._flow.end and self._flow.always_raises(place):
                    always_check(~condition if outcome else condition, RuntimeError, "the function raises an exception")
                    condition = not outcome
        if not isinstance(condition, bool):
            yes, no = split(capture, condition)
            self._waiting.append(self._path().copy(predicate=no if truth else yes))
            open_trace().predicate, condition = yes if truth else no, truth
        if condition == truth:
            self.push(*[value] * keeps_value)
            self.jump(target)

    def leave(self, value: Any) -> None:
        self.stack, self._next = [value], self._flow.end

    def give(self, value: Any) -> None:
        """Yields a value, or hands it to the consumer."""
        if self.consumer is None:
            if self._waiting:
                self.ask_for_consumer()
                unsupported("it yields in a branch on data")
            self.push(value)
            self._has_yielded = True
            return
        stops, resumed = self.capture.call(self.consumer, value), self._next
        self.push(None)
        self.branch(stops, True, self._flow.end)
        if self._next != resumed:
            self.leave(None)

    def ask_for_consumer(self) -> None:
        if self.consumed_at:
            self.capture.hints.drained.add(self.consumed_at)
            raise RetryError

    def _catches(self) -> bool:
        """Whether the current instruction is within a `try`."""
        handler = self._instructions[self._next - 1].handler
        names = [each.name for each in self._instructions[handler.target :][:2]] if handler else []
        return names[:1] == ["PUSH_EXC_INFO"] and names[1] != "WITH_EXCEPT_START"

    def _drop(self, raised: RaisedError) -> None:
        """Ends a path that raises an exception, with a check that it is not taken."""
        if self._catches() or (self._instructions[self._next - 1].handler and not self.capture.can_rerun):
            unsupported("it catches an exception in a native loop or branch")
        fail_here(raised)
        self._dropped.append(open_trace().predicate)
        self._is_on_path = False

    def _path(self) -> Path:
        return Path(self._next, self._back_edge or self._next, self.variables, self.stack, open_trace().predicate)

    def _resume(self, path: Path) -> None:
        self._next, self.variables, self.stack, self._is_on_path = path.next, path.variables, path.stack, True
        self._back_edge = 0.0 if path.position == path.next else path.position
        open_trace().predicate = path.predicate

    def _live(self, path: Path) -> frozenset[str]:
        return self._flow.liveness(self._live_at_end)[path.next]

    def _merged(self, paths: Sequence[Path]) -> Path:
        path = merge(self.capture, paths, self._live(paths[0])) if len(paths) > 1 else paths[0]
        for dropped in self._dropped[::-1]:
            if len(both := simplest_union([path.predicate, dropped])) == 1:
                path.predicate = both[0]
                self._dropped.remove(dropped)
        return path

    def _switch(self, limit: float) -> bool:
        """Goes on with the paths that are furthest behind. Gives false if none is before `limit`."""
        self._waiting += [self._path()] if self._is_on_path else []
        self._is_on_path = False
        position = min((path.position for path in self._waiting), default=limit)
        if position >= limit:
            return False
        here = [path for path in self._waiting if path.position == position]
        self._waiting = [path for path in self._waiting if path.position != position]
        self._resume(self._merged(here))
        return True

    # Loops

    def _enter(self, loop: Loop) -> bool:
        """Gives whether a loop has been captured whole. If not, it is to be unrolled."""
        capture, iterator = self.capture, None if loop.iteration is None else self.stack[-1]
        self._next += 1  # So that a reason names the loop's first line.
        key, can_suspend = capture.position, loop.yields and self.consumer is None
        can_roll = iterator is None or (type(iterator) is Counted and iterator.is_fresh)
        if wants_rolling(capture, key, loop, iterator):
            if not can_suspend:
                self._unrolling[loop.head] = Unrolling(capture, key, loop, iterator, None, can_roll)
                self._roll(loop, key, iterator)
                return True
            self.ask_for_consumer()
        self._next -= 1
        can_roll &= not can_suspend or bool(self.consumed_at)
        self._unrolling[loop.head] = Unrolling(capture, key, loop, iterator, open_trace().predicate, can_roll)
        capture.unrolled.add(Location(self.code.co_filename, self._instructions[loop.head].line))
        return False

    def _go_round(self) -> None:
        self._back_edge = 0.0
        self._next += 1
        self._unrolling[self._next - 1].check(self._is_over_budget())
        self._next -= 1

    def _nest(self, loop: Loop, key: Hashable, iterator: Counted | None, path: Path, outer: tuple[Any, ...]) -> Trip:
        """Runs one of the loops that the iterator stands for, within those that `outer` has the indices of."""
        counts = iterator.counts if iterator else ()

        def trip(inner: Path, index: Any) -> Trip:
            with under(inner.predicate):
                if len(indices := (*outer, index)) >= len(counts):
                    found = self._trip(loop, inner, iterator, indices)
                else:
                    found = self._nest(loop, key, iterator, inner, indices)
            self._next = loop.head + 1
            return found

        count = counts[len(outer)] if counts else None
        check = functools.partial(review, self.capture, key, counts) if not outer else lambda _: None
        return NativeLoop(self.capture, trip, count, loop.assigned, self._live, (key, len(outer)), check).run(path)

    def _roll(self, loop: Loop, key: Hashable, iterator: Counted | None) -> None:
        capture, counts = self.capture, iterator.counts if iterator else ()
        try:
            start = replace(self._path(), next=loop.head, position=loop.back_edge)
            done, exits = self._nest(loop, key, iterator, start, ())
        except RetryError:
            raise
        except FusedFlowError as error:
            if Computed in map(type, counts):
                raise
            self._next = loop.head + 1
            unroll_instead(capture, key, error)
        self._waiting += exits
        self._is_on_path = False
        if iterator and loop.iteration is not None:
            iterator.spend()
            iterator.check_intact()
            if done:
                self._resume(done)
                self._next = loop.iteration + 1
                self.exhaust(self._instructions[loop.iteration].value)

    @interprets_user_code
    def _trip(self, loop: Loop, path: Path, iterator: Counted | None, indices: tuple[Any, ...]) -> Trip:
        outer, self._waiting, self._dropped = (self._waiting, self._dropped), [], []
        self._native_loops += 1
        self._resume(replace(path, position=loop.head))
        if iterator and loop.iteration is not None:
            self._next = loop.iteration + 1
            self.push(iterator.item(*indices))
        else:
            self._step()
        self._advance(loop.back_edge)
        positions = dict.fromkeys(each.position for each in self._waiting)
        ends = {at: self._merged([each for each in self._waiting if each.position == at]) for at in positions}
        self._waiting, self._dropped = outer
        self._native_loops -= 1
        return Trip(ends.pop(loop.back_edge, None), list(ends.values()))

    def exhaust(self, target: int) -> None:
        """Leaves a `for` loop whose iterator has run out."""
        if sys.version_info < (3, 12):
            self.pop()
        else:  # END_FOR takes a last item, and the iterator is dropped there or just after.
            self.push(None)
        self.jump(target)

    # Variables

    def load(self, name: str) -> Any:
        if (value := self.variables.get(name, MISSING)) is MISSING:
            raise RaisedError(UnboundLocalError(f"the local variable {name!r} has no value"))
        return bound(self.capture, value, name)

    def load_cell(self, name: str) -> Any:
        if (value := self.capture.heap.get(SLOTS, self.load(name), CONTENTS, name)) is MISSING:
            unsupported(f"the variable {name!r} has no value")
        return bound(self.capture, value, name)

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

"""A few lines of control flow over 64-bit words, written as LLVM IR.

Numba's front end would read more plainly, but takes most of a second to load and to compile them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from fusedflow._compiler.backends.cpu.code import Code
from fusedflow._compiler.backends.cpu.primitives import I32, I64, call

WORD = 8


def _operator(emit: Callable[..., Any]) -> Callable[[Word, Word | int], Word]:
    return lambda self, other: self.words.of(emit(self.words.builder, self.value, raw(other)))


def _comparison(symbol: str) -> Callable[[Word, Word | int], Word]:
    return _operator(lambda builder, a, b: builder.icmp_signed(symbol, a, b))


class Word:
    """A number, or the address of some words. `address[place]` reads or writes one, in order with other threads."""

    def __init__(self, words: Words, value: Any) -> None:
        self.words, self.value = words, value

    __add__, __sub__, __mul__ = map(_operator, (ir.IRBuilder.add, ir.IRBuilder.sub, ir.IRBuilder.mul))
    __and__, __floordiv__ = map(_operator, (ir.IRBuilder.and_, ir.IRBuilder.sdiv))
    __lt__, eq, ne = map(_comparison, ("<", "==", "!="))

    def _pointer(self, place: Word | int) -> Any:
        return self.words.builder.inttoptr(self.at(place).value, I64.as_pointer())

    def at(self, place: Word | int) -> Word:
        return self + (place * WORD)

    def __getitem__(self, place: Word | int) -> Word:
        return self.words.of(self.words.builder.load_atomic(self._pointer(place), "acquire", WORD))

    def __setitem__(self, place: Word | int, new: Word | int) -> None:
        self.words.builder.store_atomic(raw(new), self._pointer(place), "release", WORD)

    def add(self, place: int, amount: Word | int) -> Word:
        """Gives the value before."""
        return self.words.of(self.words.builder.atomic_rmw("add", self._pointer(place), raw(amount), "seq_cst"))

    def swap_if(self, place: int, old: Word | int, new: Word | int) -> Word:
        """Gives whether it did."""
        builder = self.words.builder
        return self.words.of(
            builder.extract_value(builder.cmpxchg(self._pointer(place), raw(old), raw(new), "seq_cst"), 1)
        )

    def __call__(self, *args: Word | int) -> Word:
        function = self.words.builder.inttoptr(self.value, ir.FunctionType(I64, [I64] * len(args)).as_pointer())
        return self.words.of(self.words.builder.call(function, list(map(raw, args))))


def raw(word: Word | int) -> Any:
    return word.value if isinstance(word, Word) else I64(word)


class Words:
    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder, self._code = builder, Code(builder)

    def of(self, value: Any) -> Word:
        return Word(self, value if value.type == I64 else self.builder.zext(value, I64))

    def external(self, name: str, *args: Word | int, gives_int: bool = False) -> Word:
        """Calls a C function. A Python int is passed as an `int`."""
        operands = [arg.value if isinstance(arg, Word) else I32(arg) for arg in args]
        return self.of(call(self.builder, name, I32 if gives_int else I64, operands))

    def on_stack(self, count: Word) -> Word:
        return self.of(self.builder.ptrtoint(self.builder.alloca(I64, count.value), I64))

    def variable(self, start: Word | int) -> Word:
        """Its value is its item 0."""
        variable = self.of(self.builder.ptrtoint(self._code.slot(I64), I64))
        variable[0] = start
        return variable

    def select(self, condition: Word, if_true: Word | int, if_false: Word | int) -> Word:
        return self.of(self.builder.select(self._holds(condition), raw(if_true), raw(if_false)))

    def _holds(self, condition: Word) -> Any:
        return self.builder.icmp_signed("!=", condition.value, I64(0))

    def when(self, condition: Word) -> Any:
        return self.builder.if_then(self._holds(condition))

    @contextmanager
    def counting(self, start: int, stop: Word) -> Iterator[Word]:
        with self._code.counting(I64(start), stop.value) as index:
            yield self.of(index)

    @contextmanager
    def as_long_as(self, condition: Callable[[], Word]) -> Iterator[None]:
        builder = self.builder
        test, body, done = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        builder.cbranch(self._holds(condition()), body, done)
        builder.position_at_end(body)
        yield
        builder.branch(test)
        builder.position_at_end(done)

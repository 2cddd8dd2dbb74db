"""A small embedded language of 64-bit words, atomics and control flow, which emits the runtime's LLVM IR.

The runtime would read more plainly in Numba, but its front end takes most of a second to load and to compile it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from llvmlite import ir

from fusedflow._compiler.backends.cpu.function_builder import FunctionBuilder
from fusedflow._compiler.backends.cpu.primitives import I32, I64, call

WORD = 8


def _operator(emit: Callable[..., ir.Value]) -> Callable[[Word, Word | int], Word]:
    return lambda self, other: self.words.wrap(emit(self.words.builder, self.value, _unwrap(other)))


def _comparison(symbol: str) -> Callable[[Word, Word | int], Word]:
    return _operator(lambda builder, a, b: builder.icmp_signed(symbol, a, b))


class Word:
    """A 64-bit integer or pointer. `pointer[i]` is an atomic load (acquire) or store (release) of word `i`."""

    def __init__(self, words: WordBuilder, value: ir.Value) -> None:
        self.words, self.value = words, value

    __add__, __sub__, __mul__ = map(_operator, (ir.IRBuilder.add, ir.IRBuilder.sub, ir.IRBuilder.mul))
    __and__, __or__, __floordiv__ = map(_operator, (ir.IRBuilder.and_, ir.IRBuilder.or_, ir.IRBuilder.sdiv))
    __lt__, __le__, __gt__, __ge__, eq, ne = map(_comparison, ("<", "<=", ">", ">=", "==", "!="))
    __radd__ = __add__

    def rounded_up(self, power_of_two: Word | int) -> Word:
        return (self + power_of_two - 1) & (power_of_two * -1)

    def _pointer(self, place: Word | int) -> ir.Value:
        return self.words.builder.inttoptr(self.at(place).value, I64.as_pointer())

    def at(self, place: Word | int) -> Word:
        """Returns the address of word `place`."""
        return self + (place * WORD)

    def __getitem__(self, place: Word | int) -> Word:
        return self.words.wrap(self.words.builder.load_atomic(self._pointer(place), "acquire", WORD))

    def __setitem__(self, place: Word | int, new: Word | int) -> None:
        self.words.builder.store_atomic(_unwrap(new), self._pointer(place), "release", WORD)

    def fetch_add(self, place: int, amount: Word | int) -> Word:
        """Atomically adds `amount` to word `place`, and returns its previous value."""
        return self.words.wrap(self.words.builder.atomic_rmw("add", self._pointer(place), _unwrap(amount), "seq_cst"))

    def compare_and_swap(self, place: int, old: Word | int, new: Word | int) -> Word:
        """Atomically replaces word `place` by `new` if it equals `old`. Returns whether it did."""
        builder = self.words.builder
        return self.words.wrap(
            builder.extract_value(builder.cmpxchg(self._pointer(place), _unwrap(old), _unwrap(new), "seq_cst"), 1)
        )

    def __call__(self, *args: Word | int) -> Word:
        function = self.words.builder.inttoptr(self.value, ir.FunctionType(I64, [I64] * len(args)).as_pointer())
        return self.words.wrap(self.words.builder.call(function, list(map(_unwrap, args))))


def _unwrap(word: Word | int) -> ir.Value:
    return word.value if isinstance(word, Word) else I64(int(word))


class WordBuilder:
    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder, self._code = builder, FunctionBuilder(builder)
        #: Zero as a whole word, which `call_c` needs for a pointer or a size.
        self.null = Word(self, I64(0))
        self.spill = self._code.spill

    def wrap(self, value: ir.Value) -> Word:
        return Word(self, value if value.type == I64 else self.builder.zext(value, I64))

    def call_c(self, name: str, *args: Word | int, returns_int: bool = False) -> Word:
        """Calls a C function. A Python int is passed as a C `int`, and a `Word` as 64 bits."""
        operands = [arg.value if isinstance(arg, Word) else I32(arg) for arg in args]
        return self.wrap(call(self.builder, name, I32 if returns_int else I64, operands))

    def address_of(self, name: str) -> Word:
        module = self.builder.module
        return self.wrap(self.builder.ptrtoint(module.globals.get(name) or ir.GlobalVariable(module, I64, name), I64))

    def on_stack(self, count: Word) -> Word:
        return self.wrap(self.builder.ptrtoint(self.builder.alloca(I64, count.value), I64))

    def variable(self, start: Word | int) -> Word:
        """Returns a pointer to a new stack variable, which is read and written as `variable[0]`."""
        variable = self.wrap(self.builder.ptrtoint(self._code.alloca(I64), I64))
        variable[0] = start
        return variable

    def select(self, condition: Word, if_true: Word | int, if_false: Word | int) -> Word:
        return self.wrap(self.builder.select(self._is_nonzero(condition), _unwrap(if_true), _unwrap(if_false)))

    def minimum(self, a: Word, b: Word) -> Word:
        return self.select(a < b, a, b)

    def _is_nonzero(self, condition: Word) -> ir.Value:
        return self.builder.icmp_signed("!=", condition.value, I64(0))

    def if_then(self, condition: Word) -> AbstractContextManager[object]:
        branch: AbstractContextManager[object] = self.builder.if_then(self._is_nonzero(condition))
        return branch

    @contextmanager
    def for_range(self, start: Word | int, stop: Word) -> Iterator[Word]:
        with self._code.for_range(_unwrap(start), stop.value) as index:
            yield self.wrap(index)

    @contextmanager
    def while_loop(self, condition: Callable[[], Word]) -> Iterator[None]:
        builder = self.builder
        test, body, done = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        builder.cbranch(self._is_nonzero(condition()), body, done)
        builder.position_at_end(body)
        yield
        builder.branch(test)
        builder.position_at_end(done)

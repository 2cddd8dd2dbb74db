"""The text printer for statement trees. On the CPU the text determines the machine code, so it is the cache key."""

from collections.abc import Sequence
from typing import NamedTuple

from fusedflow._base.walks import postorder
from fusedflow._ir.scalar.expr import Expr, Failure, literal_value
from fusedflow._ir.spec import DTYPES
from fusedflow._ir.statements import (
    Assign,
    AtomicAdd,
    Barrier,
    CallOutlined,
    Check,
    For,
    Fork,
    If,
    InterleavedStore,
    Invoke,
    Let,
    Memory,
    Poll,
    Prefetch,
    PrefetchAhead,
    Statement,
    Store,
    Transpose,
    While,
    map_passed,
    operands_of,
)

# `dtype.name` is slower than formatting all the rest of a line.
_TYPES = {dtype: dtype.name for dtype in DTYPES}


class Listing(NamedTuple):
    text: str
    #: The code that each failure leaves in the error word. Codes count from 1, in this order.
    failures: dict[Failure, int]
    #: In an outlined function, the place from 1 that each ("parameter", number) and ("array", number) is given.
    slots: dict[tuple[str, int], int]


def list_statements(statements: Sequence[Statement], is_outlined: bool = False) -> Listing:
    printer = _Printer(is_outlined)
    for statement in statements:
        printer.statement(statement)
    return Listing("\n".join(printer.lines), printer.failures, printer.slots)


class _Printer:
    def __init__(self, is_outlined: bool) -> None:
        self._is_outlined, self.slots = is_outlined, dict[tuple[str, int], int]()
        self.failures: dict[Failure, int] = {}
        self._names: dict[object, str] = {}
        self.lines: list[str] = []
        self._indent = ""
        self._last_body: Sequence[Statement] = ()

    def _add(self, line: str) -> None:
        self.lines.append(self._indent + line)

    def _slot(self, kind: str, number: int) -> int:
        return self.slots.setdefault((kind, number), len(self.slots) + 1) if self._is_outlined else number

    def _block(self, heading: str, statements: Sequence[Statement]) -> None:
        self._add(heading)
        known, indent = len(self._names), self._indent
        self._indent += "  "
        for statement in statements:
            self.statement(statement)
        self._indent = indent
        while len(self._names) > known:
            self._names.popitem()

    def statement(self, statement: Statement) -> None:
        name = self._name
        match statement:
            case Let(value):
                name(value)
            case Assign(variable, value):
                source = name(value)
                declaration = "" if variable in self._names else f": {_TYPES[variable.dtype]} x {variable.lanes}"
                self._add(f"{self._names.setdefault(variable, f'v{len(self.lines)}')}{declaration} = {source}")
            case Store(memory, index, value, streams):
                sign = "+=" if statement.adds else "="
                self._add(f"{self._element(memory, index)} {sign} {name(value)}{self._streaming(streams)}")
            case InterleavedStore(memory, index, values, streams):
                self._add(
                    f"{self._element(memory, index)}, ... = {', '.join(map(name, values))}{self._streaming(streams)}"
                )
            case Transpose(table, rows, scratch, columns, is_inward):
                sides = [
                    (self._pointer(memory), *map(name, starts))
                    for memory, starts in ((table, rows), (scratch, columns))
                ]
                self._add(f"transpose {sides[0]} {'to' if is_inward else 'from'} {sides[1]}".replace("'", ""))
            case Prefetch(memory, index):
                self._add(f"prefetch {self._element(memory, index)}")
            case PrefetchAhead(memory, cursor, share):
                self._add(f"prefetch {share} a lane from {self._element(memory, cursor.value)}, and advance")
            case If(condition, body):
                self._block(f"if {name(condition)}:", body)
            case While(condition, body):
                self._block("repeat:", [If(condition, body)])
            case Check(condition, failure):
                self._add(f"check {name(condition)}, or fail with {self._code(failure)}")
            case Poll(work):
                self._add(f"poll after {name(work)}")
            case CallOutlined(address, tile):
                self._add(f"call {name(address)} on {name(tile)}")
            case Fork(chunks):
                self._add(f"fork {name(chunks)} chunks")
            case Invoke(function, arguments, failure):
                passed = map_passed(lambda x: self._pointer(x) if isinstance(x, Memory) else name(x), arguments)
                ending = f", or fail with {self._code(failure)}" if failure else ""
                self._add(f"call {name(function)}{passed}{ending}".replace("'", ""))
            case For():
                self._for(statement)
            case AtomicAdd(memory, index, value):
                self._add(f"atomic {self._element(memory, index)} += {name(value)}")
            case Barrier():
                self._add("barrier")

    def _code(self, failure: Failure) -> int:
        return self.failures.setdefault(failure, len(self.failures) + 1)

    def _for(self, loop: For) -> None:
        clauses = f"from {self._name(loop.start)} to {self._name(loop.stop)}"
        if loop.is_remainder:
            clauses += " (a remainder)"
        if loop.step != 1:
            clauses += f" by {self._name(loop.step) if isinstance(loop.step, Expr) else loop.step}"
        if loop.lanes > 1:
            clauses += f" in {loop.lanes} lanes"
        if loop.is_masked:
            clauses += ", masked"
        heading = f"for {self._names.setdefault(loop.index, f'i{len(self.lines)}')} {clauses}:"
        if loop.body is self._last_body:
            self._add(f"{heading} as above")
        else:
            self._block(heading, loop.body)
        self._last_body = loop.body

    def _streaming(self, streams: Expr | None) -> str:
        return "" if streams is None else f", streaming if {self._name(streams)}"

    def _element(self, memory: Memory, index: Expr) -> str:
        return f"{self._pointer(memory)}[{self._name(index)}]"

    def _pointer(self, memory: Memory) -> str:
        offset = "" if memory.offset is None else f" + {self._name(memory.offset)}"
        offset += f", class {memory.alias_class}" if memory.alias_class else ""
        return f"{_TYPES[memory.dtype]}(array{self._slot('array', memory.array)}{offset})"

    def _name(self, root: Expr) -> str:
        """Returns the name of an expression, after printing a line for each part of it that has no name yet."""
        names = self._names
        if root not in names:
            for expr in postorder([root], operands_of, names):
                if expr.op == "literal":
                    names[expr] = f"{_TYPES[expr.dtype]}({literal_value(expr)!r})"
                elif expr.op == "parameter":
                    names[expr] = f"{_TYPES[expr.dtype]}(p{self._slot('parameter', expr.payload)})"
                elif expr.op == "argument":
                    names[expr] = expr.payload
                else:
                    names[expr] = f"t{len(self.lines)}"
                    self._add(f"{names[expr]}: {_TYPES[expr.dtype]} = {self._operation(expr)}")
        return names[root]

    def _operation(self, expr: Expr) -> str:
        if expr.op == "load":
            return self._element(expr.payload, expr.args[0])
        if expr.op == "variable":
            return self._names.get(expr.payload, "undeclared")
        operands = [self._names[arg] for arg in expr.args]
        if expr.op == "call":
            return f"{expr.payload.__name__}({', '.join(operands)})"
        if isinstance(expr.payload, Failure):
            operands.append(str(self._code(expr.payload)))
        elif expr.payload is not None:
            operands.append(str(expr.payload))
        return f"{expr.op} {', '.join(operands)}"

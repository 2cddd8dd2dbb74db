"""The verifier for statement trees. It checks the scopes and types that both back ends rely on."""

from collections.abc import Sequence

from fusedflow._base.walks import postorder
from fusedflow._ir.scalar.expr import BOOL, INT64, Expr
from fusedflow._ir.spec import DType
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
    Local,
    Memory,
    Poll,
    Prefetch,
    PrefetchAhead,
    Statement,
    Store,
    Transpose,
    While,
    operands_of,
)

# These belong to loop nests and to ops' bodies. Scheduling must replace them all.
_UNLOWERED = frozenset("read position constant address gather subscript unknown".split())
_COMPARISONS = frozenset("lt le eq ne".split())
# The operands and the result of each of these have one dtype.
_UNIFORM = frozenset(
    "add sub mul div and or xor shl shr gcd neg abs sqrt floor ceil trunc rint fma copysign half".split()
)
# The first operand of each of these is a condition, and the others have the result's dtype.
_CONDITIONAL = frozenset("select rarely require".split())


def statement_violations(statements: Sequence[Statement]) -> list[str]:
    """Returns a message for each broken invariant."""
    verifier = _Verifier()
    verifier.block(statements)
    return verifier.messages


class _Verifier:
    def __init__(self) -> None:
        self.messages: list[str] = []
        #: The locals, loop indices and evaluated expressions that are in scope, innermost last.
        self._scope: dict[Expr | Local, None] = {}
        #: The position and the type of each statement from the root down to the current one.
        self._path: list[tuple[int, type]] = []

    def block(self, statements: Sequence[Statement], index: Expr | None = None) -> None:
        outer = len(self._scope)
        if index is not None:
            self._scope[index] = None
        for position, statement in enumerate(statements):
            self._path.append((position, type(statement)))
            self._statement(statement)
            self._path.pop()
        while len(self._scope) > outer:
            self._scope.popitem()

    def _report(self, message: str) -> None:
        self.messages.append(f"{' > '.join(f'{kind.__name__} {at}' for at, kind in self._path)}: {message}")

    def _statement(self, statement: Statement) -> None:
        match statement:
            case Let(value):
                self._evaluate(value)
            case Assign(variable, value):
                self._expect(value, variable.dtype, "the assigned value")
                self._scope[variable] = None
            case Store(memory, index, value, streams):
                self._store(memory, index, [value], streams)
            case InterleavedStore(memory, index, values, streams):
                self._store(memory, index, values, streams)
            case Transpose(table, rows, scratch, columns):
                for element in (*(table[row] for row in rows), *(scratch[column] for column in columns)):
                    self._expect(element, table.dtype, "an element")
            case AtomicAdd(memory, index, value):
                self._store(memory, index, [value], None)
            case Prefetch(memory, index):
                self._evaluate(memory[index])
            case PrefetchAhead(memory, cursor):
                self._evaluate(memory[cursor.value])
            case If(condition, body) | While(condition, body):
                self._expect(condition, BOOL, "the condition")
                self.block(body)
            case Check(condition):
                self._expect(condition, BOOL, "the condition")
            case Poll(count) | Fork(count) | CallOutlined(_, count):
                self._expect(count, INT64, "the count")
            case Invoke():
                for item in statement.passed():
                    if isinstance(word := item.offset if isinstance(item, Memory) else item, Expr):
                        self._expect(word, INT64, "an argument")
            case For():
                self._for(statement)
            case Barrier():
                pass
            case _:
                self._report("it is not a statement")

    def _for(self, loop: For) -> None:
        self._expect(loop.start, INT64, "the start")
        self._expect(loop.stop, INT64, "the stop")
        if isinstance(loop.step, Expr):
            self._expect(loop.step, INT64, "the step")
        elif loop.step < 1:
            self._report(f"the step is {loop.step}, which is not positive")
        if loop.lanes < 1:
            self._report(f"the loop has {loop.lanes} lanes")
        if loop.index.op != "index":
            self._report(f"the counter is {loop.index.op}, not an index")
        elif loop.index in self._scope:
            self._report("an enclosing loop has the same index")
        self.block(loop.body, loop.index)

    def _store(self, memory: Memory, index: Expr, values: Sequence[Expr], streams: Expr | None) -> None:
        self._evaluate(memory[index])  # A store's address obeys the same rules as a load's.
        for value in values:
            self._expect(value, memory.dtype, "the stored value")
        if streams is not None:
            self._expect(streams, BOOL, "the non-temporal flag")

    def _expect(self, expr: Expr, dtype: DType, role: str) -> None:
        self._evaluate(expr)
        self._check_dtype(expr, dtype, role)

    def _check_dtype(self, expr: Expr, dtype: DType, role: str) -> None:
        if expr.dtype != dtype:
            self._report(f"{role} is {expr.dtype}, not {dtype}")

    def _evaluate(self, root: Expr) -> None:
        for expr in postorder([root], operands_of, self._scope):
            self._expression(expr)
            self._scope[expr] = None

    def _expression(self, expr: Expr) -> None:
        op, args = expr.op, expr.args
        if op in _UNIFORM:
            for arg in args:
                self._check_dtype(arg, expr.dtype, f"an operand of {op}")
        elif op in _COMPARISONS:
            self._check_dtype(args[1], args[0].dtype, f"an operand of {op}")
            self._check_dtype(expr, BOOL, f"the result of {op}")
        elif op in _CONDITIONAL:
            self._check_dtype(args[0], BOOL, f"the condition of {op}")
            for arg in args[1:]:
                self._check_dtype(arg, expr.dtype, f"an operand of {op}")
        elif op == "load":
            self._load(expr, expr.payload, args[0])
        elif op == "variable" and expr.payload not in self._scope:
            self._report("a local is used outside its scope")
        elif op == "index":  # An index that is in scope counts as evaluated, so it does not get here.
            self._report("a loop index is used outside its loop")
        elif op == "bitcast" and args[0].dtype.itemsize != expr.dtype.itemsize:
            self._report(f"a bitcast from {args[0].dtype} to {expr.dtype} changes the width")
        elif op in _UNLOWERED:
            self._report(f"a {op} expression has not been lowered")

    def _load(self, load: Expr, memory: Memory, index: Expr) -> None:
        self._check_dtype(load, memory.dtype, "the loaded value")
        self._check_dtype(index, INT64, "the index")
        if memory.offset is not None:
            self._check_dtype(memory.offset, INT64, "the offset")

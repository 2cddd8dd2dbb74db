"""A statement tree as text that determines its machine code. It is both what people read and the cache's key."""

from collections.abc import Sequence

from fusedflow._base.walks import postorder
from fusedflow._ir.scalar.expr import Expr, Failure, literal_value
from fusedflow._ir.spec import FUSED_DTYPES
from fusedflow._ir.statements import Assign, For, If, Interleave, Let, Memory, Prefetch, Statement, Store, Sweep, While

# NumPy takes longer to name a dtype than the rest of a line takes.
_TYPES = {dtype: dtype.name for dtype in FUSED_DTYPES}


def _operands(expr: Expr) -> Sequence[Expr]:
    return (*expr.args, expr.payload.offset) if expr.op == "load" and expr.payload.offset is not None else expr.args


class Listing:
    def __init__(self, statements: Sequence[Statement]) -> None:
        #: In the order of their codes in the error word, which start at 1.
        self.failures: dict[Failure, int] = {}
        self._names: dict[object, str] = {}
        self._lines: list[str] = []
        self._indent = ""
        self._last_body: Sequence[Statement] = ()
        for statement in statements:
            self._statement(statement)
        self.text = "\n".join(self._lines)

    def _add(self, line: str) -> None:
        self._lines.append(self._indent + line)

    def _block(self, heading: str, statements: Sequence[Statement]) -> None:
        self._add(heading)
        known, indent = len(self._names), self._indent
        self._indent += "  "
        for statement in statements:
            self._statement(statement)
        self._indent = indent
        while len(self._names) > known:
            self._names.popitem()

    def _statement(self, statement: Statement) -> None:
        name = self._name
        match statement:
            case Let(value):
                name(value)
            case Assign(variable, value):
                source = name(value)
                declaration = "" if variable in self._names else f": {_TYPES[variable.dtype]} x {variable.lanes}"
                self._add(f"{self._names.setdefault(variable, f'v{len(self._lines)}')}{declaration} = {source}")
            case Store(memory, index, value, streams):
                self._add(f"{self._place(memory, index)} = {name(value)}{self._manner(streams)}")
            case Interleave(memory, index, values, streams):
                self._add(f"{self._place(memory, index)}, ... = {', '.join(map(name, values))}{self._manner(streams)}")
            case Prefetch(memory, index):
                self._add(f"prefetch {self._place(memory, index)}")
            case Sweep(memory, cursor, share):
                self._add(f"prefetch {share} a lane from {self._place(memory, cursor.value)}, and advance")
            case If(condition, body):
                self._block(f"if {name(condition)}:", body)
            case While(condition, body, work):
                self._block(f"repeat, at {name(work)} a step:", [If(condition, body)])
            case For(index, start, stop, body, step, lanes, is_masked, is_remainder):
                pace = f" by {step}" * (step != 1) + f" in {lanes} lanes" * (lanes > 1) + ", masked" * is_masked
                bounds = f"from {name(start)} to {name(stop)}" + " (a remainder)" * is_remainder
                heading = f"for {self._names.setdefault(index, f'i{len(self._lines)}')} {bounds}{pace}:"
                if body is self._last_body:
                    self._add(f"{heading} as above")
                else:
                    self._block(heading, body)
                self._last_body = body

    def _manner(self, streams: Expr | None) -> str:
        return "" if streams is None else f", streaming if {self._name(streams)}"

    def _place(self, memory: Memory, index: Expr) -> str:
        offset = "" if memory.offset is None else f" + {self._name(memory.offset)}"
        array = f"local{-memory.array} of {memory.length}" if memory.length else f"array{memory.array}"
        return f"{_TYPES[memory.dtype]}({array}{offset})[{self._name(index)}]"

    def _name(self, root: Expr) -> str:
        """It first lists whatever has no name yet."""
        names = self._names
        if root not in names:
            for expr in postorder([root], _operands, names):
                if expr.op == "literal":
                    names[expr] = f"{_TYPES[expr.dtype]}({literal_value(expr)!r})"
                elif expr.op == "parameter":
                    names[expr] = f"{_TYPES[expr.dtype]}(p{expr.payload})"
                elif expr.op == "argument":
                    names[expr] = expr.payload
                else:
                    names[expr] = f"t{len(self._lines)}"
                    self._add(f"{names[expr]}: {_TYPES[expr.dtype]} = {self._operation(expr)}")
        return names[root]

    def _operation(self, expr: Expr) -> str:
        if expr.op == "load":
            return self._place(expr.payload, expr.args[0])
        if expr.op == "variable":
            return self._names[expr.payload]
        operands = [self._names[arg] for arg in expr.args]
        if expr.op == "call":
            return f"{expr.payload.__name__}({', '.join(operands)})"
        if isinstance(expr.payload, Failure):
            operands.append(str(self.failures.setdefault(expr.payload, len(self.failures) + 1)))
        elif expr.payload is not None:
            operands.append(str(expr.payload))
        return f"{expr.op} {', '.join(operands)}"

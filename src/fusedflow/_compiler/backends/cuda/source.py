"""Generates `numba.cuda` source from a statement tree. The GPU's compiler and the simulator get the same text.

The text contains only generated names, never a user's. It calls the functions in `libdevice`, and intrinsics that
`toolchain` and `emulation` each define. Arrays are passed as raw addresses. A float16 is held as its bits, and a
complex number as a tuple of its parts.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fusedflow._base.walks import postorder
from fusedflow._compiler.backends.cuda.layouts import VECTOR_BYTES
from fusedflow._compiler.backends.cuda.libdevice import FUNCTIONS
from fusedflow._compiler.backends.cuda.schedule import CudaSchedule
from fusedflow._compiler.backends.kernel_args import BLOCK_LOCAL, FIRST_ARRAY, SCRATCH
from fusedflow._ir.scalar.expr import (
    INT64,
    Expr,
    Failure,
    from_parts,
    is_fusible_product,
    literal,
    literal_value,
    select,
)
from fusedflow._ir.scalar.half import HALF
from fusedflow._ir.spec import MACHINE_DTYPES, DType
from fusedflow._ir.statements import (
    Assign,
    AtomicAdd,
    Barrier,
    Check,
    For,
    If,
    Let,
    Local,
    Memory,
    Statement,
    Store,
    While,
)

#: A launch passes these, then the address of each array, and then the scalar parameters.
LEADING_ARGUMENTS = ("first_phase", "last_phase", "first_code", "error", "scratch")
TYPE_NAMES = {dtype: "boolean" if dtype.kind == "b" else dtype.name for dtype in MACHINE_DTYPES}

_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shl": "<<",
    "shr": ">>",
}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_PROLOGUE = (
    "thread, threads = int64(cuda.threadIdx.x), int64(cuda.blockDim.x)",
    "chunk, chunks = int64(cuda.blockIdx.x), int64(cuda.gridDim.x)",
    f"shared = (address_of(cuda.shared.array(0, uint8)) + {VECTOR_BYTES - 1}) & -{VECTOR_BYTES}",
)


class _Ramp(NamedTuple):
    """The vector `base + lane`. An index in this form shows that an access is contiguous."""

    base: str


#: The source text of a value: one expression per lane, or a single one if all lanes are equal.
_Lanes = list[str]


def _operands(expr: Expr) -> Sequence[Expr]:
    return expr.args[::2] if expr.op == "rarely" else expr.args


def _has_function(name: str, dtype: DType) -> bool:
    return dtype.kind == "f" and name in FUNCTIONS and bool(FUNCTIONS[name].name_for(dtype))


def _type_name(dtype: DType) -> str:
    return "uint16" if dtype == HALF else TYPE_NAMES[dtype]


def _as_floats(memory: Memory) -> Memory:
    return replace(memory, dtype=np.finfo(memory.dtype).dtype)


def _literal(expr: Expr) -> str:
    if expr.dtype == HALF:
        return f"uint16({np.frombuffer(expr.payload, np.uint16)[0]})"
    value = literal_value(expr)
    if expr.dtype.kind == "b":
        return repr(value)
    is_special = expr.is_float and not math.isfinite(value)
    return f"{TYPE_NAMES[expr.dtype]}({str(value).upper() if is_special else repr(value)})"


def _cast(value: str, source: DType, target: DType) -> str:
    # As in NumPy, a float goes through a signed integer that is wide enough, so -1.0 wraps to the largest unsigned.
    name = TYPE_NAMES[target]
    if source.kind != "f" or target.kind == "f":
        return f"{name}({value})"
    signed = f"{name}({'int32' if target.itemsize < 4 or target == 'i4' else 'int64'}({value}))"
    return f"select({value} < {TYPE_NAMES[source]}(0), {signed}, uint64({value}))" if target == "u8" else signed


class KernelSource(NamedTuple):
    text: str
    #: The error code of each requirement that can fail. Codes are consecutive, and start at 1.
    failures: dict[Failure, int]


def generate_source(schedule: CudaSchedule, fastmath: bool) -> KernelSource:
    """Returns a module that defines the function `kernel` and its `SIGNATURE`."""
    return _SourceWriter(fastmath).write(schedule)


class _SourceWriter:
    def __init__(self, fastmath: bool) -> None:
        self._fastmath, self._lanes, self._indent = fastmath, 1, "    "
        self._failures: dict[Failure, int] = {}
        self._values: dict[Expr, _Lanes | _Ramp] = {}
        self._variables: dict[Local, _Lanes] = {}
        self._lines: list[str] = []

    def write(self, schedule: CudaSchedule) -> KernelSource:
        kernel, values = schedule.args.kernel, schedule.args.values()
        arrays = [f"a{place}" for place in range(len(kernel.inputs) + len(kernel.outputs))]
        parameters = [f"p{place}" for place in range(len(values))]
        self._lines.append(f"def kernel({', '.join([*LEADING_ARGUMENTS, *arrays, *parameters])}):")
        for line in _PROLOGUE:
            self._add(line)
        self._statements(schedule.statements)
        dtypes = [INT64] * (len(LEADING_ARGUMENTS) + len(arrays)) + [value.dtype for value in values]
        signature = f"SIGNATURE = ({', '.join(TYPE_NAMES[dtype] for dtype in dtypes)})"
        return KernelSource("\n".join([signature, *self._lines, ""]), self._failures)

    def _add(self, line: str) -> None:
        self._lines.append(self._indent + line)

    def _temporary(self, code: str) -> str:
        """Assigns `code` to a new temporary, and returns its name."""
        self._add(f"{(name := f't{len(self._lines)}')} = {code}")
        return name

    @contextmanager
    def _block(self, heading: str) -> Iterator[None]:
        self._add(heading)
        outer, known = self._indent, len(self._values)
        self._indent += "    "
        yield
        self._indent = outer
        while len(self._values) > known:
            self._values.popitem()

    def _statement(self, statement: Statement) -> None:
        match statement:
            case Let(value):
                self._evaluate(value)
            case Assign(variable, value):
                self._assign(variable, self._per_lane(value))
            case Store(memory, index, value) if statement.adds:
                self._statement(AtomicAdd(memory, index, value))
            case Store(memory, index, value) | AtomicAdd(memory, index, value) if value.is_complex:
                self._evaluate(value)
                for place, part in enumerate((value.real, value.imag)):
                    self._statement(type(statement)(_as_floats(memory), index * 2 + place, part))
            case Store(memory, index, value):
                self._store(memory, index, value)
            case AtomicAdd(memory, index, value):
                self._add(f"atomic_add({self._base(memory)}, {self._scalar(index)}, {self._scalar(value)})")
            case Barrier():
                self._add("cuda.syncthreads()")
            case If(condition, body):
                with self._block(f"if {self._scalar(condition)}:"):
                    self._statements(body)
            case While(condition, body):
                with self._block("while True:"):
                    with self._block(f"if not {self._scalar(condition)}:"):
                        self._add("break")
                    self._statements(body)
            case Check(condition, failure):
                with self._block(f"if not {self._scalar(condition)}:"):
                    self._add(f"require(False, error, first_code + {self._code(failure)})")
                    self._add("return")
            case For(lanes=1):
                self._for(statement)
            case For(body=body, lanes=lanes):  # It runs once, and only says how wide `LANE` is.
                self._lanes = lanes
                self._statements(body)
                self._lanes = 1
            case _:
                raise AssertionError(statement)

    def _assign(self, variable: Local, values: _Lanes) -> None:
        new = [f"v{len(self._variables)}_{lane}" for lane in range(variable.lanes)]
        for lane, name in enumerate(self._variables.setdefault(variable, new)):
            self._add(f"{name} = {values[lane % len(values)]}")

    def _code(self, failure: Failure) -> int:
        return self._failures.setdefault(failure, len(self._failures) + 1)

    def _statements(self, body: Sequence[Statement]) -> None:
        for statement in body:
            self._statement(statement)
        if self._lines[-1].endswith(":"):
            self._add("pass")

    def _for(self, loop: For) -> None:
        """Writes the loop as a `while`, because `range` would divide to find its trip count."""
        step = self._scalar(loop.step) if isinstance(loop.step, Expr) else loop.step
        stop, index = self._scalar(loop.stop), self._temporary(self._scalar(loop.start))
        with self._block(f"while {index} < {stop}:"):
            self._values[loop.index] = [index]
            self._statements(loop.body)
            self._add(f"{index} += {step}")

    def _evaluate(self, root: Expr) -> _Lanes | _Ramp:
        for expr in postorder([root], _operands, self._values):
            self._values[expr] = self._compute(expr)
        return self._values[root]

    def _per_lane(self, expr: Expr) -> _Lanes:
        value = self._evaluate(expr)
        return [f"({value.base} + {lane})" for lane in range(self._lanes)] if isinstance(value, _Ramp) else value

    def _scalar(self, expr: Expr) -> str:
        (name,) = self._per_lane(expr)
        return name

    def _compute(self, expr: Expr) -> _Lanes | _Ramp:
        match expr.op:
            case "literal":
                return [_literal(expr)]
            case "undefined":
                return self._evaluate(literal(0, expr.dtype))
            case "argument":
                return [expr.payload]
            case "parameter":
                return [f"p{expr.payload}"]
            case "variable":
                return list(map(self._temporary, self._variables[expr.payload]))
            case "lane":
                return _Ramp("int64(0)") if self._lanes > 1 else ["int64(0)"]
            case "load" if expr.is_complex:
                floats, first = _as_floats(expr.payload), expr.args[0] * 2
                return self._per_lane(from_parts(floats[first], floats[first + 1]))
            case "load":
                return self._load(expr.payload, expr.args[0])
            case "compare_exchange":
                operands = ", ".join([self._base(expr.payload), *map(self._scalar, expr.args)])
                return [self._temporary(f"compare_exchange({operands})")]
            case "rarely":
                return self._rarely(*expr.args)
            case "half":
                lanes = self._per_lane(expr.args[0])
                return lanes if len(lanes) == 1 else lanes[expr.payload * len(lanes) // 2 :][: len(lanes) // 2]
            case "call" if not _has_function(expr.payload.__name__, expr.dtype):
                fastmath, self._fastmath = self._fastmath, False
                lanes = self._per_lane(expr.payload(*expr.args))
                self._fastmath = fastmath
                return lanes
            case "require":
                code = self._code(expr.payload)
                for holds in self._per_lane(expr.args[0]):
                    self._add(f"require({holds}, error, first_code + {code})")
                return self._per_lane(expr.args[1])
        if ramp := self._ramp(expr):
            return ramp
        values = [self._per_lane(arg) for arg in expr.args]
        count = max(map(len, values))
        return [
            self._temporary(self._operation(expr, [names[lane % len(names)] for names in values]))
            for lane in range(count)
        ]

    def _rarely(self, condition: Expr, rare: Expr, usual: Expr) -> _Lanes:
        operands = (expr for expr in postorder([rare], self._unevaluated_operands) if expr in self._values)
        count = max(len(self._per_lane(expr)) for expr in (condition, usual, *operands))

        def in_every_lane(expr: Expr) -> _Lanes:
            return (lanes := self._per_lane(expr)) * (count // len(lanes))

        conditions, results = in_every_lane(condition), list(map(self._temporary, in_every_lane(usual)))
        with self._block(f"if {' | '.join(conditions)}:"):
            for result, holds, value in zip(results, conditions, in_every_lane(rare), strict=True):
                self._add(f"{result} = {self._operation(select(condition, rare, usual), [holds, value, result])}")
        return results

    def _unevaluated_operands(self, expr: Expr) -> Sequence[Expr]:
        return () if expr in self._values else expr.args

    def _ramp(self, expr: Expr) -> _Ramp | None:
        if expr.op not in ("add", "sub"):
            return None
        first, second = (self._values[arg] for arg in expr.args)
        if expr.op == "add" and isinstance(second, _Ramp):
            first, second = second, first
        if isinstance(first, _Ramp) and not isinstance(second, _Ramp) and len(second) == 1:
            return _Ramp(self._temporary(f"{first.base} {_OPERATORS[expr.op]} {second[0]}"))
        return None

    def _operation(self, expr: Expr, operands: Sequence[str]) -> str:
        op, dtype, listed = expr.op, expr.dtype, ", ".join(operands)
        if op in ("real", "imag"):
            return f"{listed}[{int(op == 'imag')}]"
        if expr.is_complex:
            return f"({listed if op == 'complex' else ', '.join(self._part(expr, operands, at) for at in (0, 1))})"
        name = expr.payload.__name__ if op == "call" else op
        may_fuse = op == "mul" and (self._fastmath or is_fusible_product(expr))
        if _has_function(name, dtype) and not may_fuse:
            return f"{FUNCTIONS[name].name_for(dtype)}({listed})"
        if op in _COMPARISONS:
            return f" {_COMPARISONS[op]} ".join(operands)
        if op == "div":
            return f"quotient({listed})"
        if op in _OPERATORS:
            # Numba widens narrow integers, and NumPy does not.
            code = f" {_OPERATORS[op]} ".join(operands)
            return f"{TYPE_NAMES[dtype]}({code})" if dtype.kind in "iu" and dtype.itemsize < 8 else code
        if op == "cast":
            return _cast(listed, expr.args[0].dtype, dtype)
        if op == "bitcast":
            return f"bitcast({_type_name(dtype)}, {listed})"
        return f"-{listed}" if op == "neg" else f"{op}({listed})"

    def _part(self, expr: Expr, operands: Sequence[str], place: int) -> str:
        """One part of a complex sum, difference or choice."""
        parts = [f"{name}[{place}]" if arg.is_complex else name for name, arg in zip(operands, expr.args, strict=True)]
        return self._operation(Expr(expr.op, (), expr.real.dtype), parts)

    def _base(self, memory: Memory) -> str:
        terms = [] if memory.offset is None else [self._scalar(memory.offset)]
        if memory.array != BLOCK_LOCAL:  # The offset of block-local memory is a whole address.
            terms.insert(0, "scratch" if memory.array == SCRATCH else f"a{memory.array - FIRST_ARRAY}")
        return " + ".join(terms)

    def _intrinsic(self, verb: str, memory: Memory, lanes: int) -> str:
        """Names a load or store intrinsic. Block-local memory may be shared or global, so it takes the generic form."""
        space = "_own" if memory.array == BLOCK_LOCAL else ""
        return f"{verb}{space}{lanes if lanes > 1 else ''}"

    def _load(self, memory: Memory, index: Expr) -> _Lanes:
        start, place = f"{_type_name(memory.dtype)}, {self._base(memory)}", self._values[index]
        if not isinstance(place, _Ramp):
            return [
                self._temporary(f"{self._intrinsic('load', memory, 1)}({start}, {i})") for i in self._per_lane(index)
            ]
        names = [f"t{len(self._lines)}_{lane}" for lane in range(self._lanes)]
        self._add(f"{', '.join(names)} = {self._intrinsic('load', memory, self._lanes)}({start}, {place.base})")
        return names

    def _store(self, memory: Memory, index: Expr, value: Expr) -> None:
        base, place, values = self._base(memory), self._evaluate(index), self._per_lane(value)
        if isinstance(place, _Ramp):
            listed = ", ".join(values * (self._lanes // len(values)))
            self._add(f"{self._intrinsic('store', memory, self._lanes)}({base}, {place.base}, ({listed}))")
        else:
            for lane, position in enumerate(self._per_lane(index)):
                self._add(f"{self._intrinsic('store', memory, 1)}({base}, {position}, {values[lane % len(values)]})")

"""Translates a kernel's source to NVVM IR.

The source is a small part of Python in which every type is explicit. Numba's front end could compile it, but its type
inference takes seconds, and grows faster than the source does.
"""

import ast
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from fusedflow._compiler.backends.cuda.intrinsics import (
    INTRINSICS,
    WORD,
    Typed,
    from_word,
    llvm_type,
    special_register,
)
from fusedflow._compiler.backends.cuda.source import TYPE_NAMES
from fusedflow._ir.scalar.expr import BOOL
from fusedflow._ir.spec import DType

_DTYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}
_NUMBERS = {"INF": math.inf, "NAN": math.nan}
_REGISTERS = {"threadIdx": "tid.x", "blockDim": "ntid.x", "blockIdx": "ctaid.x", "gridDim": "nctaid.x"}
_COMPARISONS = {ast.Lt: "<", ast.LtE: "<=", ast.Eq: "==", ast.NotEq: "!="}
_FLOAT_OPERATORS = {ast.Add: "fadd", ast.Sub: "fsub", ast.Mult: "fmul"}
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor"}


def translate(source: str, module: ir.Module) -> ir.Function:
    """Adds the source's kernel to `module`. It takes one array, with a 64-bit word for each argument."""
    signature, definition = ast.parse(source).body
    assert isinstance(signature, ast.Assign) and isinstance(definition, ast.FunctionDef)
    dtypes = [_DTYPES[node.id] for node in ast.walk(signature.value) if isinstance(node, ast.Name)]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [ir.ArrayType(WORD, len(dtypes))]), definition.name)
    _Translator(function, definition, dtypes)
    return function


def _number(node: ast.expr) -> float | None:
    match node:
        case ast.Constant(int() | float() as value):
            return value
        case ast.Name(name):
            return _NUMBERS.get(name)
        case ast.UnaryOp(ast.USub(), operand) if (magnitude := _number(operand)) is not None:
            return -magnitude
    return None


def _constant(number: float, dtype: DType) -> Typed:
    return Typed(llvm_type(dtype)(float(number) if dtype.kind == "f" else int(number)), dtype)


def _no_unrolling(module: ir.Module) -> ir.MDValue:
    """To unroll a loop with a long step, NVVM would divide for its trip count, and use many more registers."""
    option = module.add_metadata(["llvm.loop.unroll.disable"])
    loop = ir.MDValue(module, (), str(len(module.metadata)))
    loop.operands = loop, option
    return loop


class _Translator:
    """A value is a `Typed`, a list of those for a tuple, or a dtype."""

    def __init__(self, function: ir.Function, definition: ast.FunctionDef, dtypes: Sequence[DType]) -> None:
        self._entry, self._builder = (ir.IRBuilder(function.append_basic_block()) for _ in range(2))
        self._exits: list[ir.Block] = []
        names = (node for node in ast.walk(definition) if isinstance(node, ast.Name))
        self._assignments = Counter(name.id for name in names if isinstance(name.ctx, ast.Store))
        #: The value of each name that is assigned once, and the stack slot of each other.
        self._names: dict[str, Any] = dict(_DTYPES)
        for place, (argument, dtype) in enumerate(zip(definition.args.args, dtypes, strict=True)):
            self._names[argument.arg] = from_word(self._entry, dtype, self._entry.extract_value(*function.args, place))
        self._statements(definition.body)
        self._builder.ret_void()
        self._entry.branch(function.blocks[1])

    def _statements(self, body: Sequence[ast.stmt]) -> None:
        for statement in body:
            self._statement(statement)

    def _statement(self, statement: ast.stmt) -> None:
        builder = self._builder
        match statement:
            case ast.Assign([target], value):
                self._assign(target, self._value(value))
            case ast.AugAssign(ast.Name() as target, op, value):
                self._assign(target, self._value(ast.BinOp(target, op, value)))
            case ast.Expr(value):
                self._value(value)
            case ast.If(test, body):
                with builder.if_then(self._value(test).value):
                    self._statements(body)
            case ast.While(test, body):
                start, inside, end = (builder.append_basic_block() for _ in range(3))
                builder.branch(start)
                builder.position_at_end(start)
                builder.cbranch(self._value(test).value, inside, end)
                builder.position_at_end(inside)
                self._exits.append(end)
                self._statements(body)
                back_edge = builder.branch(start)
                if isinstance(last := body[-1], ast.AugAssign) and _number(last.value) != 1:
                    back_edge.set_metadata("llvm.loop", _no_unrolling(builder.module))
                builder.position_at_end(self._exits.pop())
            case ast.Break():
                builder.branch(self._exits[-1])
            case ast.Return():
                builder.ret_void()
            case _:
                assert isinstance(statement, ast.Pass), ast.unparse(statement)

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Tuple):
            for name, item in zip(target.elts, value, strict=True):
                self._assign(name, item)
            return
        assert isinstance(target, ast.Name)
        if self._assignments[target.id] == 1:
            self._names[target.id] = value
            return
        items = value if isinstance(value, list) else [value]
        if target.id not in self._names:
            self._names[target.id] = [Typed(self._entry.alloca(item.value.type), item.dtype) for item in items]
        for slot, item in zip(self._names[target.id], items, strict=True):
            self._builder.store(item.value, slot.value)

    def _read(self, name: str) -> Any:
        if self._assignments[name] <= 1:
            return self._names[name]
        items = [Typed(self._builder.load(slot.value), slot.dtype) for slot in self._names[name]]
        return items if len(items) > 1 else items[0]

    def _value(self, node: ast.expr) -> Any:
        builder = self._builder
        if (number := _number(node)) is not None:
            return _constant(number, np.result_type(number))
        match node:
            case ast.Name(name):
                return self._read(name)
            case ast.Attribute(ast.Attribute(_, register)):
                return special_register(_REGISTERS[register], builder)
            case ast.Tuple(items):
                return list(map(self._value, items))
            case ast.Subscript(value, ast.Constant(int(place))):
                return self._value(value)[place]
            case ast.Call(ast.Name(name), [operand]) if name in _DTYPES and (number := _number(operand)) is not None:
                return _constant(number, _DTYPES[name])
            case ast.Call(function, operands):
                name = function.id if isinstance(function, ast.Name) else ast.unparse(function)
                return INTRINSICS[name](builder, *map(self._value, operands))
            case ast.UnaryOp(ast.Not(), operand):
                return Typed(builder.not_(self._value(operand).value), BOOL)
            case ast.UnaryOp(ast.USub(), operand):
                x = self._value(operand)
                return Typed(builder.fsub(x.value.type(-0.0), x.value), x.dtype)
            case ast.BinOp(left, op, right):
                return self._arithmetic(type(op), self._value(left), self._value(right))
            case ast.Compare(left, [comparison], [right]):
                return self._compare(_COMPARISONS[type(comparison)], self._value(left), self._value(right))
        raise AssertionError(ast.unparse(node))

    def _arithmetic(self, op: Any, a: Typed, b: Typed) -> Typed:
        shifts = {ast.LShift: "shl", ast.RShift: "ashr" if a.dtype.kind == "i" else "lshr"}
        name = _FLOAT_OPERATORS[op] if a.dtype.kind == "f" else _OPERATORS.get(op) or shifts[op]
        return Typed(getattr(self._builder, name)(a.value, b.value), a.dtype)

    def _compare(self, symbol: str, a: Typed, b: Typed) -> Typed:
        if a.dtype.kind == "f":
            compare = self._builder.fcmp_unordered if symbol == "!=" else self._builder.fcmp_ordered
        else:
            compare = self._builder.icmp_signed if a.dtype.kind == "i" else self._builder.icmp_unsigned
        return Typed(compare(symbol, a.value, b.value), BOOL)

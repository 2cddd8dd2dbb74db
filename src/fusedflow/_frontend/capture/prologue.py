"""The straight-line Python that runs before a compiled region: it reads each source and checks each guard."""

import re
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from fusedflow._frontend.capture.values import MISSING, value_key
from fusedflow._ir.spec import DType, Shape

_SYMBOL = re.compile(r"\b[sg]\d+\b")

#: What earlier captures read, by expression and operands. The operands are kept so that no identity is reused.
Memo = dict[Hashable, tuple[Any, list[Any]]]


class Prologue:
    """Each line is evaluated as it is written, so capture sees exactly what later calls will check.

    Only names made here go into the text. Everything of the user's reaches it through `constants`.

    Args:
        parameters: the generated function's parameters, with this call's values.
        memo: if given, reads are answered from it, so that every capture sees the state that the first one saw.
    """

    def __init__(self, parameters: dict[str, Any], memo: Memo | None = None) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {"MISSING": MISSING}
        #: Objects that guards refer to weakly. The region is of no use once one has gone.
        self.referents: list[Any] = []
        #: The symbols whose values are guarded.
        self.fixed: set[str] = set()
        #: The shape, strides and dtype for each name that a region may bind to a quicker test of those.
        self.layouts: dict[str, tuple[Shape, Shape, DType]] = {}
        self._values = dict(parameters)
        self._names: dict[int, str] = {}
        self._symbols: dict[str, str] = {}
        self._guards: set[str] = set()
        self._memo = memo
        #: Whether reads see the objects as they are now.
        self.is_live = memo is None

    def __getitem__(self, symbol: str) -> Any:
        return self.constants[symbol] if symbol in self.constants else self._values[symbol]

    def snapshot(self) -> dict[str, Any]:
        """A namespace in which every symbol has this call's value."""
        return self.constants | self._values

    def constant(self, value: Any) -> str:
        if id(value) not in self._names:
            self._names[id(value)] = name = f"g{len(self.constants)}"
            self.constants[name] = value
        return self._names[id(value)]

    def let(self, expression: str) -> str:
        """The symbol of an expression. The prologue has no effects, so equal expressions share one."""
        if expression not in self._symbols:
            symbol = f"s{len(self._values)}"
            self._values[symbol] = self._evaluate(expression)
            self._symbols[expression] = symbol
            self.lines.append(f"{symbol} = {expression}")
        return self._symbols[expression]

    def call(self, function: Any, *operands: str) -> str:
        return self.let(f"{self.constant(function)}({', '.join(operands)})")

    def guard(self, condition: str) -> None:
        if condition not in self._guards:
            self._guards.add(condition)
            self.lines.append(f"if not ({condition}): return MISSING")

    def guard_type(self, symbol: str) -> None:
        if symbol not in self.constants:
            self.guard(f"type({symbol}) is {self.constant(type(self[symbol]))}")

    def guard_identity(self, symbol: str, is_weak: bool = False) -> None:
        if symbol in self.constants:
            return
        if is_weak:
            self.referents.append(self[symbol])
            self.guard(f"{symbol} is {self.constant(weakref.ref(self[symbol]))}() is not None")
        else:
            self.guard(f"{symbol} is {self.constant(self[symbol])}")

    def guard_layout(self, symbol: str) -> None:
        array = self[symbol]
        self.layouts[quick := f"fits_{symbol}"] = layout = array.shape, array.strides, array.dtype
        self.constants[quick] = callable  # It is false of any array, until machine code takes its place.
        shape, strides, dtype = map(self.constant, layout)
        slow = f"{symbol}.shape == {shape} and {symbol}.strides == {strides} and {symbol}.dtype == {dtype}"
        self.guard(f"{quick}({symbol}) or {slow}")

    def guard_distinct(self, symbols: Sequence[str]) -> None:
        if len(symbols) == 2:
            self.guard(" is not ".join(symbols))
        else:
            self.guard(f"len({{{', '.join(f'id({symbol})' for symbol in symbols)}}}) == {len(symbols)}")

    def guard_value(self, symbol: str) -> Any:
        """Guards that a constant keeps its type and value, which it returns."""
        value = self[symbol]
        if symbol in self.constants:
            return value
        name = self.constant(value)
        self.fixed.add(symbol)
        if value is None or value is ... or type(value) is bool:
            self.guard_identity(symbol)
        elif type(value) in (int, str) or (type(value) is float and abs(value) > 0):
            self.guard(f"{symbol} is {name} or type({symbol}) is type({name}) and {symbol} == {name}")
        else:
            self.guard(
                f"{symbol} is {name} or {self.constant(value_key)}({symbol}) == {self.constant(value_key(value))}"
            )
        return value

    def _evaluate(self, expression: str) -> Any:
        if self._memo is None or not (operands := [self[name] for name in _SYMBOL.findall(expression)]):
            return eval(expression, self.constants, self._values)
        key = _SYMBOL.sub("_", expression), *(value_key(operand) or id(operand) for operand in operands)
        if key not in self._memo:
            value = eval(expression, self.constants, self._values)
            self._memo[key] = value.copy("K") if type(value) is np.ndarray else value, operands
        return self._memo[key][0]

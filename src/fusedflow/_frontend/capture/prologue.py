"""The straight-line Python that runs before a compiled region: it reads each source and checks each guard."""

import re
import sys
import weakref
from collections.abc import Hashable, Sequence
from types import CellType, FunctionType
from typing import Any

import numpy as np

from fusedflow._frontend.capture.values import MISSING, value_key
from fusedflow._ir.spec import Layout

_SYMBOL = re.compile(r"\b[sg]\d+\b")
# A read of a fixed dict's item, or of a fixed object's attribute.
_LOOKUP = re.compile(r"(g\d+)(?:\[(g\d+)\]|\.get\((g\d+), MISSING\)|\.(\w+))")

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
        #: The layouts that arrays must have, and the lines that test them, by symbol.
        self.layouts: dict[str, Layout] = {}
        self.layout_lines: dict[str, str] = {}
        #: The symbols of the arguments, if all are given by position.
        self.arguments: list[str] | None = None
        #: Each dict and key, or object and name, that must give one object, and that object.
        self.lookups: list[tuple[Any, Any, Any]] = []
        #: The conditions that hold, and the expressions that are not needed, if all of those are as required.
        self._implied: set[str] = set()
        self._expressions: dict[str, str] = {}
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
            self._symbols[expression], self._expressions[symbol] = symbol, expression
            self.lines.append(f"{symbol} = {expression}")
        return self._symbols[expression]

    def call(self, function: Any, *operands: str) -> str:
        return self.let(f"{self.constant(function)}({', '.join(operands)})")

    def guard(self, condition: str, is_implied: bool = False) -> None:
        if is_implied:
            self._implied.add(condition)
        if condition not in self._guards:
            self._guards.add(condition)
            self.lines.append(f"if not ({condition}): return MISSING")

    @property
    def is_simple(self) -> bool:
        """Whether it only tests the `layouts` of its `arguments`, and its `lookups`."""
        has_arrays = self.arguments is not None and self.layouts.keys() == set(self.arguments)
        return has_arrays and self._implied >= {*self._guards, *self._symbols}

    def take_arguments(self, count: int, names: list[str]) -> list[str]:
        """Guards the number of positional arguments and the names of the others. Gives the symbols of the former."""
        keywords = f"[*second] == {self.constant(names)}" if names else "not second"
        self.guard(f"len(first) == {count} and {keywords}", is_implied=True)
        self._implied.update(expressions := [f"first[{place}]" for place in range(count)])
        symbols = list(map(self.let, expressions))
        self.arguments = None if names else symbols
        return symbols

    def _is_lookup(self, symbol: str) -> bool:
        """Notes that a symbol keeps its value, if it is read in a way that `lookups` can describe."""
        if not (found := _LOOKUP.fullmatch(self._expressions.get(symbol, ""))):
            return False
        holder, key = self[found[1]], sys.intern(found[4]) if found[4] else self[found[2] or found[3]]
        if type(key) is not str or type(holder) not in ((FunctionType, CellType) if found[4] else (dict,)):
            return False
        if found[0] not in self._implied:
            self._implied.add(found[0])
            self.lookups.append((holder, key, self[symbol]))
        return True

    def guard_type(self, symbol: str) -> None:
        if symbol not in self.constants:
            kind = type(self[symbol])
            self.guard(f"type({symbol}) is {self.constant(kind)}", is_implied=kind is np.ndarray)

    def guard_identity(self, symbol: str, is_weak: bool = False) -> None:
        if symbol in self.constants:
            return
        if is_weak:
            self.referents.append(self[symbol])
            self.guard(f"{symbol} is {self.constant(weakref.ref(self[symbol]))}() is not None")
        else:
            self.guard(f"{symbol} is {self.constant(self[symbol])}", self._is_lookup(symbol))

    def guard_layout(self, symbol: str, layout: Layout | None = None) -> None:
        """A `layout` with symbolic sizes may be given."""
        array = self[symbol]
        self.layouts[symbol] = layout = layout or (array.shape, array.strides, array.dtype)
        self.constants[f"fits_{symbol}"] = callable  # It is false of any array, until machine code takes its place.
        shape, strides, dtype = map(self.constant, layout)
        slow = f"{symbol}.shape == {shape} and {symbol}.strides == {strides} and {symbol}.dtype == {dtype}"
        self.guard(f"fits_{symbol}({symbol}) or {slow}", is_implied=True)
        self.layout_lines[symbol] = self.lines[-1]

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
            self.guard(
                f"{symbol} is {name} or type({symbol}) is type({name}) and {symbol} == {name}", self._is_lookup(symbol)
            )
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

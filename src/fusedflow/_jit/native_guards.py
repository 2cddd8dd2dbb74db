"""Once a region has run, machine code takes over the tests and copies that cost it the most."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusedflow._compiler.backends.cpu import builtins
from fusedflow._frontend.capture.prologue import Prologue
from fusedflow._frontend.capture.ragged import trimmed
from fusedflow._frontend.capture.values import MISSING
from fusedflow._ir.spec import Layout
from fusedflow._jit.context import is_watched

#: `shortcut(args, kwargs)` is a quicker entry to a region. It may give `MISSING` where the usual one would not.
Shortcut = Callable[[Any, Any], Any]


class NativeGuards:
    """It keeps nothing of the captured call alive.

    Args:
        rest: the region's lines that follow its prologue, or None if it is to have no shortcut.
        is_plain_call: whether those only call the plan with the arguments, and return its one result.
    """

    def __init__(self, prologue: Prologue, rest: Sequence[str] | None, is_plain_call: bool) -> None:
        self._arguments, self._lookups = prologue.arguments or [], prologue.lookups
        text, self._is_plain_call = "\n    ".join(rest or ()), is_plain_call
        is_possible = rest and prologue.is_simple and set(re.findall(r"\bs\d+\b", text)) <= set(self._arguments)
        self._source = f"def run({', '.join(['threads', *self._arguments])}):\n    {text}" if is_possible else ""

    def install(
        self, layouts: Mapping[str, Layout], compiled: Callable[[str], Any], namespace: dict[str, Any]
    ) -> Shortcut | None:
        """Rebinds names in the region's namespace, whose `plan` must be final. Gives its shortcut, if it has one."""
        if not builtins.is_loaded():
            return None
        namespace |= {f"fits_{symbol}": builtins.layout_test(layout) for symbol, layout in layouts.items()}
        namespace["trimmed"] = builtins.row_copier(trimmed)
        if not self._source:
            return None
        exec(compiled(self._source), namespace)
        run, given = namespace.pop("run"), [layouts[symbol] for symbol in self._arguments]
        run = namespace["plan"] if self._is_plain_call else run
        return builtins.shortcut(given, self._lookups, is_watched, MISSING, run, unpacks=self._is_plain_call)

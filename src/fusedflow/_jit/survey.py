"""Finds which lines of a split function are compiled, without running any. `explain` shows the result."""

from __future__ import annotations

import ast
import copy
import functools
import inspect
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fusedflow._base.locations import first_sentence
from fusedflow._compiler.explain.report import Report, SourceLine, combined_report, source_lines
from fusedflow._frontend.capture.values import MISSING
from fusedflow._jit.attempt import Attempt
from fusedflow._jit.liveness import bound_names
from fusedflow._jit.region import explain
from fusedflow._jit.rewriting import SourceStatement
from fusedflow._jit.sites import TOO_SMALL, Fragment, Site
from fusedflow._jit.source import parse
from fusedflow._jit.splitting import SplitCode, Splitter
from fusedflow.errors import TraceError

_UNKNOWN = "it uses a value that Python computes, so call the function once to see"
_JUMPS = "a region cannot jump, return from a block or yield"
#: For each line: why it is Python, or "" if it is compiled.
Marks = dict[int, str]


def python_function(fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Sequence[Any], dict[str, Any]]:
    """The function under any partials, bound methods and callable objects, with the arguments that it gets."""
    if isinstance(fn, functools.partial):
        return python_function(fn.func, (*fn.args, *args), fn.keywords | kwargs)
    if isinstance(fn, types.MethodType):
        return python_function(fn.__func__, (fn.__self__, *args), kwargs)
    if inspect.isfunction(type(fn).__call__) and not hasattr(fn, "__wrapped__"):
        return type(fn).__call__, (fn, *args), kwargs
    return fn, args, kwargs


def uniform_listing(fn: Any, reason: str) -> list[SourceLine]:
    """The source of a function whose lines all run in one way."""
    function = inspect.unwrap(python_function(fn, (), {})[0])
    if not inspect.isfunction(function):
        return []
    code = function.__code__
    lines = [line for place in code.co_positions() for line in place[:2] if line and place[3]]
    return source_lines(code, dict.fromkeys(range(min(lines, default=1), max(lines, default=0) + 1), reason))


def _mark(marks: Marks, statement: SourceStatement, reason: str, is_whole: bool) -> None:
    node = statement.node
    last = node.end_lineno if is_whole or not statement.blocks else statement.blocks[0][0].node.lineno - 1
    for line in range(node.lineno, max(last or 0, node.lineno) + 1):
        # Of several statements on one line, the first that has a real cause to be Python speaks for it.
        if line not in marks or (marks[line] in ("", TOO_SMALL, _JUMPS) and reason not in ("", TOO_SMALL, _JUMPS)):
            marks[line] = reason


class _Survey:
    """Goes through the statements as a call would, with zeros for what kernels would compute."""

    def __init__(self, split: SplitCode, title: str, variables: dict[str, Any] | None, cells: Sequence[Any]) -> None:
        self.marks: Marks = {}
        self.reports: list[Report] = []
        self._split, self._title, self._variables, self._cells = split, title, variables, cells

    def block(self, block: Sequence[SourceStatement]) -> None:
        place = 0
        while place < len(block):
            statement = block[place]
            fragments, reason = self._region(self._split.sites[statement.number])
            for fragment in fragments:
                _mark(self.marks, fragment.statement, "", not fragment.is_head)
            if not fragments:
                _mark(
                    self.marks,
                    statement,
                    first_sentence(reason, self._split.original.co_filename, statement.node.lineno),
                    False,
                )
            if not fragments or fragments[-1].is_head:
                self._in_python(fragments[-1].statement if fragments else statement, has_head=bool(fragments))
            place += len(fragments) or 1

    def _region(self, site: Site) -> tuple[Sequence[Fragment], str]:
        statement = site.statement
        if not statement.is_self_contained and not statement.head:
            return (), _JUMPS
        if self._variables is not None:
            proposal = site.propose(self._variables, self._cells, copy.deepcopy(site.cache.history))
            if not proposal.reason:
                self.reports.append(explain(proposal.attempt, self._title))
                self._preview(proposal.attempt)
                return proposal.fragments, ""
            # An error may only come of a variable that is unknown here, or a list that Python would have filled.
            error = proposal.attempt.error
            is_doubtful = error is not None and (not isinstance(error, TraceError) or "has no value" in str(error))
            if not site.fragments and not (is_doubtful and self.marks and proposal.reason == str(error)):
                return (), proposal.reason
        if site.fragments and (region := site.latest) and region.executable:
            self.reports.append(region.executable.explain(self._title))
            for fragment in site.fragments:
                self._forget(fragment.statement)
            return site.fragments, ""
        return (), site.reason or _UNKNOWN

    def _in_python(self, statement: SourceStatement, has_head: bool) -> None:
        node = statement.node
        if isinstance(node, ast.For):  # Its body is surveyed for the first trip.
            first = parse("[_] = next(zip(_))").body[0]
            first.targets[0].elts, first.value.args[0].args = [node.target], [node.iter]  # type: ignore[attr-defined]
            self._evaluate(
                SourceStatement(statement.number, ast.copy_location(first, node), None, live_after=bound_names(node))
            )
        elif not statement.blocks and not has_head:
            self._evaluate(statement)
        for block in statement.blocks:
            self.block(block)

    def _evaluate(self, statement: SourceStatement) -> None:
        if self._variables is not None and statement.is_self_contained:
            site = self._split.sites[statement.number]
            found = site.capture(
                [Fragment(statement)], self._variables, self._cells, copy.deepcopy(site.cache.history), []
            )
            if found.error:
                self._forget(statement)
            else:
                self._preview(found)

    def _forget(self, statement: SourceStatement) -> None:
        for name in bound_names(statement.node):
            (self._variables or {}).pop(name, None)

    def _preview(self, found: Attempt) -> None:
        """Binds the variables that a region would. Its other stores are not made."""
        namespace = found.capture.prologue.snapshot()
        namespace |= {f"o{at}": np.zeros(*value.spec) for at, value in enumerate(found.outputs)}
        stores = [line for owner, line in found.stores if any(owner is cell for cell in self._cells)]
        exec("\n".join([*found.lines, *stores, f"result = {found.result}"]), namespace)
        assert self._variables is not None
        self._variables.update(namespace["result"][1])


def _cell(value: Any) -> types.CellType:
    return types.CellType() if value is MISSING else types.CellType(value)


def _contents(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():
            yield name, cell.cell_contents


def survey(splitter: Splitter, title: str, fn: Any, args: Any, kwargs: Any, reason: str) -> Report:
    """The report of a function that cannot be captured whole, for `reason`."""
    function, args, kwargs = python_function(fn, args, kwargs)
    split = splitter.split(function) if inspect.isfunction(function) else None
    if split is None:
        return combined_report(title, [], uniform_listing(fn, f"it cannot be split, and {first_sentence(reason)}"))
    bound = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
    bound.apply_defaults()
    variables = dict(_contents(function)) | bound.arguments
    surveys = [_Survey(split, title, variables, [_cell(variables.get(name, MISSING)) for name in split.syntax.cells])]
    helpers = [other for other, _ in list(splitter.known.values()) if other and other is not split]
    surveys += [_Survey(helper, title, None, ()) for helper in helpers]
    for each, code in zip(surveys, [split, *helpers], strict=True):
        each.block(code.syntax.body)
    pairs = zip(surveys, [split, *helpers], strict=True)
    listings = [line for each, code in pairs for line in source_lines(code.original, each.marks)]
    return combined_report(title, [report for each in surveys for report in each.reports], listings)

"""The regions that start at one statement of a split function: how far they reach, and running them."""

from __future__ import annotations

import ast
import itertools
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.frame import Frame
from fusedflow._frontend.capture.policy import Mode, Policy
from fusedflow._frontend.capture.sources import History
from fusedflow._frontend.capture.values import MISSING, Number, is_constant, unsupported
from fusedflow._jit.attempt import Attempt, Outcome, attempt
from fusedflow._jit.context import allows_native_loops
from fusedflow._jit.costs import Budget, compile_time, overhead, saving
from fusedflow._jit.liveness import NameSet, bound_names, own_nodes
from fusedflow._jit.region import KEEPS_CHANGING, PYTHON, Region, RegionCache, compile_region
from fusedflow._jit.rewriting import HEAD, FunctionSyntax, SourceStatement

TOO_SMALL = "it does too little to pay for a call of a kernel"
# After this many captures in a row that have not paid for themselves, a site tries less and less often.
_PATIENCE = 3


class Fragment(NamedTuple):
    """A statement, or just its head."""

    statement: SourceStatement
    is_head: bool = False


class Proposal(NamedTuple):
    """The outcome of capturing from a statement on."""

    attempt: Attempt
    fragments: Sequence[Fragment]
    #: Why the first statement stays Python, if it does.
    reason: str = ""


class _Variables(dict[str, Any]):
    """A frame's variables, which are taken from the running function as they are needed."""

    def __init__(self, capture: Capture, syntax: FunctionSyntax) -> None:
        self._capture, self._cells = capture, syntax.cells

    def __copy__(self) -> _Variables:
        duplicate = _Variables.__new__(_Variables)
        vars(duplicate).update(vars(self))
        duplicate.update(self)
        return duplicate

    def get(self, name: str, default: Any = None) -> Any:
        if name not in self:
            prologue = self._capture.prologue
            source = (
                f"second[{self._cells.index(name)}]"
                if name in self._cells
                else f"first.get({prologue.constant(name)}, MISSING)"
            )
            self[name] = self._capture.heap.adopt(prologue.let(source), name)
        return self[name]


class Site:
    """A statement, and the regions that start at it. `scope` is any function with the right globals."""

    def __init__(
        self,
        syntax: FunctionSyntax,
        statement: SourceStatement,
        scope: types.FunctionType,
        fastmath: bool,
        budget: Budget,
    ) -> None:
        self.statement = statement
        #: The statements of the latest region, or why there was none.
        self.fragments: Sequence[Fragment] = ()
        self.reason = ""
        self.latest: Region | None = None
        self.cache = RegionCache(_PATIENCE)
        self.cache.history.changing |= syntax.varying
        self._syntax, self._scope, self._fastmath, self._budget = syntax, scope, fastmath, budget
        #: The sizes of the regions so far. One of the same size is likely to have the same kernels.
        self._sizes: set[int] = set()

    def run(self, threads: int, variables: Mapping[str, Any], cells: Any) -> tuple[Any, bool]:
        """Gives the number of statements done and their results, or `PYTHON`, and whether the region was cached."""
        cache = self.cache
        result, region = cache.run(key := bool(threads), threads, variables, cells)
        was_cached = region is not None
        if region is None:
            if self._budget.left <= 0:
                self.reason = self.reason or "compiling other parts has taken long enough for now"
                return PYTHON, False
            if not cache.misses.is_due():
                self.reason = KEEPS_CHANGING
                return PYTHON, False
            region = self._new_region(key, variables, cells)
            result = region.enter(threads, variables, cells)
        self.reason = region.reason
        cache.misses.earn(region.gain)
        self._budget.earn(region.gain)
        return PYTHON if result is MISSING else result, was_cached

    def _new_region(self, key: bool, variables: Mapping[str, Any], cells: Any) -> Region:
        history = self.cache.history
        effort, proposal = history.effort, self.propose(variables, cells, history)
        self._budget.left -= history.effort - effort
        if not proposal.reason:
            capture = proposal.attempt.capture
            self._budget.left -= compile_time(capture) / (10 if capture.size in self._sizes else 1)
            self._sizes.add(capture.size)
        self.cache.add(key, region := compile_region(proposal.attempt, self._fastmath, proposal.reason))
        self.fragments, self.latest = () if proposal.reason else proposal.fragments, region
        return region

    def propose(self, variables: Mapping[str, Any], cells: Any, history: History) -> Proposal:
        """Captures as far as it can, and then keeps the statements that gain the most."""
        whole = list(itertools.takewhile(_can_be_captured, self.statement.rest))
        fragments = [
            *map(Fragment, whole),
            *(Fragment(s, True) for s in self.statement.rest[len(whole) :][:1] if s.head),
        ]
        while True:
            savings: list[float] = []
            found = self.capture(fragments, variables, cells, history, savings)
            failed = fragments[len(savings)] if found.error and len(savings) < len(fragments) else None
            if failed and not failed.is_head and failed.statement.head:
                fragments = [*fragments[: len(savings)], Fragment(failed.statement, is_head=True)]
                continue
            usable = savings[: len(fragments) - 1] if found.error else savings
            if not usable:
                return Proposal(found, fragments, str(found.error or "it deletes a variable"))
            best, operands = max(usable), len(found.inputs) + len(found.outputs)
            if best <= overhead(() if found.error else found.capture.trace.nodes, operands):
                return Proposal(found, fragments, TOO_SMALL)
            if not found.error and usable.index(best) == len(fragments) - 1:
                return Proposal(found, fragments)
            fragments = fragments[: usable.index(best) + 1]

    def capture(
        self, fragments: Sequence[Fragment], variables: Any, cells: Any, history: History, savings: list[float]
    ) -> Attempt:
        """Captures these fragments. After each one, it adds the estimated saving so far to `savings`."""
        syntax = self._syntax

        def body(capture: Capture) -> Outcome:
            savings.clear()
            frame_variables, scope = _Variables(capture, syntax), capture.heap.fixed(self._scope, "")
            out: dict[str, Any] = {}
            for fragment in fragments:
                live = self._live_after(fragment) & syntax.locals
                value = Frame(
                    capture, _code(syntax, fragment), scope, frame_variables, syntax.first_parameter, live
                ).start()
                out = {HEAD: value} if fragment.is_head else {}
                savings.append(saving(capture))
            bound = frozenset[str]().union(
                *(bound_names(fragment.statement.node) for fragment in fragments if not fragment.is_head)
            )
            for name in sorted(bound & syntax.locals & frame_variables.keys()):
                is_live = bool(fragments) and name in self._live_after(fragments[-1])
                if (value := frame_variables[name]) is MISSING and is_live:
                    unsupported(f"it may leave {name!r} without a value")
                # A dead array is never made, but the variable's old value is still let go.
                out[name] = value if is_live or _is_cheap(capture, value) else None
            return Outcome((sum(not fragment.is_head for fragment in fragments), out))

        policy = Policy(
            Mode.SPLIT,
            is_churning=self.cache.misses.is_exhausted,
            has_control_flow=allows_native_loops(variables.values()),
        )
        return attempt(body, variables, cells, history, policy)

    def _live_after(self, fragment: Fragment) -> NameSet:
        return self._syntax.live_after_head(fragment.statement) if fragment.is_head else fragment.statement.live_after


def _is_cheap(capture: Capture, value: Any) -> bool:
    """Whether a variable can be given its value at no real cost. It may be what keeps an object alive."""
    if type(value) in (tuple, list) and not capture.heap.is_external(value):
        return all(type(item) is not list and _is_cheap(capture, item) for item in value)
    return capture.heap.is_external(value) or is_constant(value) or type(value) is Number


def _can_be_captured(statement: SourceStatement) -> bool:
    deleted = (
        part for part in own_nodes(statement.node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Del)
    )
    return statement.is_self_contained and not any(deleted)


def _code(syntax: FunctionSyntax, fragment: Fragment) -> types.CodeType:
    if fragment not in syntax.codes:
        head = fragment.statement.head
        syntax.codes[fragment] = syntax.code_of(
            ast.copy_location(ast.Return(head), head) if head and fragment.is_head else fragment.statement.node
        )
    return syntax.codes[fragment]

"""Rewrites a function so that it asks, before each statement, whether a compiled region can take over.

    if not skip: skip, out = activation.visit(3, locals(), cells)
    if skip:                      # A region has done this statement's work.
        skip -= 1
        if "y" in out: y = out.pop("y")
    else:
        y = activation.enter(helper)(x)

The statements keep their lines and their frame, so tracebacks, logging and warnings see the user's own function.
"""

import ast
import copy
import functools
import types
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fusedflow._jit.liveness import LOOPS, NameSet, blocks_of, bound_names, live_after, own_nodes, used_names
from fusedflow._jit.source import Definition, compile_like, define, parameters, parse

ACTIVATION = "__ff__"
#: The key in `out` of the value of a `return`, or of the test of an `if`.
HEAD = ""

_VISIT = """
if not __ff_skip__ and "" not in __ff_out__:
    __ff_skip__, __ff_out__ = __ff__.visit({number}, __ff__.locals(), __ff_cells__)
if __ff_skip__:
    __ff_skip__ -= 1
"""
_TAKE = "if {name!r} in __ff_out__: {name} = __ff_out__.pop({name!r})"
_HEAD = "__ff_out__.pop('') if '' in __ff_out__ else None"
_LOOP = """
{name} = __ff__.loop({number})
if {name} and ({name} := {name}.next_trip()): pass
"""
# With one of these, a function could see our variables among its own.
_INTROSPECTION = {"locals", "vars", "dir", "eval", "exec", "breakpoint", "_getframe", "currentframe", "f_locals"}
# pandas and numexpr evaluate text among their caller's variables.
_READS_CALLER = {"query", "eval", "evaluate"}


@dataclass(eq=False)
class SourceStatement:
    """A place where a region may start."""

    number: int
    node: ast.stmt
    #: The statement round it, and those from it to the end of its block.
    parent: "SourceStatement | None"
    rest: list["SourceStatement"] = field(default_factory=list)
    blocks: list[list["SourceStatement"]] = field(default_factory=list)
    live_after: NameSet = frozenset()

    @functools.cached_property
    def is_self_contained(self) -> bool:
        """Whether it always goes on to the next statement, so that it can be captured as a whole."""
        nodes = list(own_nodes(self.node))
        in_loops = {
            part for loop in nodes if isinstance(loop, LOOPS) for inner in loop.body for part in own_nodes(inner)
        }
        leaves = (ast.Return, ast.Yield, ast.YieldFrom, ast.Await, ast.AsyncFor, ast.AsyncWith)
        jumps = [part for part in nodes if isinstance(part, ast.Break | ast.Continue) and part not in in_loops]
        return not jumps and not any(isinstance(part, leaves) for part in nodes)

    @functools.cached_property
    def head(self) -> ast.expr | None:
        """The expression that a region may end with."""
        node = self.node
        found = node.test if isinstance(node, ast.If) else node.value if isinstance(node, ast.Return) else None
        binding = (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)
        return None if found is None or any(isinstance(part, binding) for part in own_nodes(found)) else found


class _Plain(ast.NodeTransformer):
    """Takes out declarations, which go to the top of the function, and annotations, which locals never evaluate."""

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.Global | ast.Nonlocal):
            return ast.copy_location(ast.Pass(), node)
        if isinstance(node, ast.AnnAssign) and not node.value:  # It only makes the name local.
            binding = ast.If(ast.Constant(False), [ast.Assign([node.target], ast.Constant(None))], [])
            return _placed(binding if node.simple else ast.Pass(), node)
        if isinstance(node, ast.AnnAssign) and node.value:
            return ast.copy_location(ast.Assign([node.target], node.value), node)
        if isinstance(node, ast.While) and not node.orelse and not isinstance(node.test, ast.Constant):
            # As a statement of the body, the test can be compiled too.
            test = ast.If(node.test, [ast.Pass()], [ast.Break()])
            node.test, node.body = (
                ast.copy_location(ast.Constant(True), node.test),
                [_placed(test, node.test, False), *node.body],
            )
        return node if isinstance(node, (*Definition.__args__, ast.ClassDef, ast.expr)) else self.generic_visit(node)


class _Entering(ast.NodeTransformer):
    """Sends calls through the activation, so that helpers are split too."""

    def visit(self, node: Any) -> Any:
        if isinstance(
            node,
            (
                *Definition.__args__,
                ast.ClassDef,
                ast.Lambda,
                ast.comprehension,
                ast.GeneratorExp,
                ast.ListComp,
                ast.SetComp,
                ast.DictComp,
            ),
        ):
            return node
        self.generic_visit(node)
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") != "super":
            entered: Any = _placed(parse(f"{ACTIVATION}.enter()").body[0], node.func).value
            entered.args, node.func = [node.func], entered
        return node


def _placed(node: Any, model: Any, overwrite: bool = True) -> Any:
    for part in ast.walk(node):
        if overwrite or not hasattr(part, "lineno"):
            ast.copy_location(part, model)
    return node


def _parsed(template: str, model: ast.stmt, **fields: Any) -> list[Any]:
    """Parses a template at a statement's line. Only numbers and the names of variables may go into it."""
    start = ast.Pass(
        lineno=model.lineno, end_lineno=model.lineno, col_offset=model.col_offset, end_col_offset=model.col_offset
    )
    return [_placed(node, start) for node in parse(template.format(**fields)).body]


def _outlined(
    nodes: Sequence[ast.stmt],
    parent: SourceStatement | None,
    live: dict[ast.stmt, NameSet],
    every: list[SourceStatement],
) -> list[SourceStatement]:
    """Makes the statements of a block, and adds them and all within them to `every`."""
    block = []
    for node in nodes:
        block.append(statement := SourceStatement(len(every), node, parent, live_after=live[node]))
        every.append(statement)
        statement.blocks = [_outlined(inner, statement, live, every) for inner in blocks_of(node)]
    for place, statement in enumerate(block):
        statement.rest = block[place:]
    return block


def analyze(code: types.CodeType, definition: Definition) -> "FunctionSyntax":
    parts = [part for node in definition.body for part in own_nodes(node)]
    globals_ = sorted({name for part in parts if isinstance(part, ast.Global) for name in part.names})
    nonlocals = sorted({name for part in parts if isinstance(part, ast.Nonlocal) for name in part.names})
    arguments = [part.arg for part in ast.walk(definition.args) if isinstance(part, ast.arg)]
    bound = frozenset(arguments).union(*map(bound_names, definition.body)) - {*globals_, *nonlocals}
    cells = sorted({*code.co_freevars, *(bound & set(code.co_cellvars))})
    methods = {getattr(node.func, "attr", None) for node in ast.walk(definition) if isinstance(node, ast.Call)}
    nodes, statements = [_Plain().visit(node) for node in definition.body], list[SourceStatement]()
    body = _outlined(nodes, None, live_after(nodes, bound if methods & _READS_CALLER else frozenset()), statements)
    return FunctionSyntax(code, definition, globals_, nonlocals, cells, bound - set(cells), body, statements)


@dataclass
class FunctionSyntax:
    """A function's statements and variables. It gives the code of each statement, and of the rewritten function."""

    _code: types.CodeType
    _definition: Definition
    _globals: list[str]
    _nonlocals: list[str]
    #: The variables that nested functions share, and the others.
    cells: list[str]
    locals: NameSet
    body: list[SourceStatement]
    #: Every statement, by its number.
    statements: list[SourceStatement]
    #: The code of each statement and head that has been captured.
    codes: dict[object, types.CodeType] = field(default_factory=dict)

    @property
    def first_parameter(self) -> str:
        return next(iter(self._code.co_varnames), "")

    @functools.cached_property
    def varying(self) -> NameSet:
        """The variables that loops bind, and that are therefore expected to change."""
        return frozenset[str]().union(*(bound_names(s.node) for s in self.statements if isinstance(s.node, LOOPS)))

    @property
    def can_be_rewritten(self) -> bool:
        nodes = list(ast.walk(self._definition))
        calls = [
            node
            for node in nodes
            if isinstance(node, ast.Call) and not (getattr(node.func, "id", "") in ("vars", "dir") and node.args)
        ]
        names = {getattr(call.func, "id", None) for call in calls} | {
            n.attr for n in nodes if isinstance(n, ast.Attribute) and n.attr not in ("eval", "exec", "dir")
        }
        is_mangled = any(name.startswith("__") and name != "__class__" for name in (*self.locals, *self.cells))
        return not is_mangled and not names & _INTROSPECTION

    def live_after_head(self, statement: SourceStatement) -> NameSet:
        if isinstance(statement.node, ast.Return):
            return statement.live_after & frozenset().union(
                *(used_names(s.node) for s in self._ancestors(statement) if not isinstance(s.node, (ast.If, *LOOPS)))
            )
        return statement.live_after | used_names(statement.node) | self._live_at_jumps(statement)

    def _live_at_jumps(self, statement: SourceStatement) -> NameSet:
        loop = next((outer for outer in self._ancestors(statement) if isinstance(outer.node, LOOPS)), None)
        if loop is None or statement.is_self_contained:
            return frozenset()
        return loop.live_after | loop.blocks[0][-1].live_after

    @staticmethod
    def _ancestors(statement: SourceStatement) -> list[SourceStatement]:
        return [statement.parent, *FunctionSyntax._ancestors(statement.parent)] if statement.parent else []

    def code_of(self, node: ast.stmt) -> types.CodeType:
        """A statement as a function of all the locals."""
        declarations = [ast.Global(self._globals)] if self._globals else []
        shared = [name for name in self.cells if name != "__class__"]
        body = [*declarations, *([ast.Nonlocal(shared)] if shared else []), node]
        unit = ast.copy_location(define("_statement_", parameters(*sorted(self.locals)), body), node)
        return compile_like(self._code, unit, self.cells)

    def rewritten(self) -> types.CodeType:
        first = self.body[0].node
        cells = f"(lambda: [{', '.join(self.cells)}]).__closure__" if self.cells else "()"
        declarations = [
            kind(names) for kind, names in ((ast.Global, self._globals), (ast.Nonlocal, self._nonlocals)) if names
        ]
        start = _parsed("__ff_skip__, __ff_out__, __ff_cells__ = 0, (), {cells}", first, cells=cells)
        definition = copy.copy(self._definition)
        definition.body = [*declarations, *start, *self._split(self.body)]
        return compile_like(self._code, definition, [*self._code.co_freevars, ACTIVATION])

    def _split(self, block: Sequence[SourceStatement]) -> list[ast.stmt]:
        return [node for statement in block for node in self._visiting(statement)]

    def _visiting(self, statement: SourceStatement) -> list[ast.stmt]:
        node = statement.node
        if not statement.is_self_contained and statement.head is None:
            return self._in_python(statement)
        visit, covered = _parsed(_VISIT, node, number=statement.number)
        if isinstance(node, ast.Pass | ast.Delete):  # No region starts with one of these.
            visit = ast.copy_location(ast.Pass(), node)
        covered.body += [_parsed(_TAKE, node, name=name)[0] for name in sorted(bound_names(node) & self.locals)]
        covered.orelse = self._in_python(statement)
        return [visit, covered]

    def _in_python(self, statement: SourceStatement) -> list[ast.stmt]:
        node: Any = copy.deepcopy(statement.node)
        originals = [list(block) for block in blocks_of(node)]
        blocks = blocks_of(node)
        for block in blocks:
            block.clear()
        node = _Entering().visit(node)
        for block, inner in zip(blocks, statement.blocks, strict=True):
            block.extend(self._split(inner))
        if statement.head:
            name = "test" if isinstance(node, ast.If) else "value"
            choice = _parsed(_HEAD, node)[0].value
            choice.orelse = getattr(node, name)
            setattr(node, name, choice)
        if not isinstance(node, LOOPS):
            return [node]
        # Once a loop's trips gain nothing from their regions, it goes on with its original body.
        setup, choice = _parsed(_LOOP, node, name=f"__ff_loop{statement.number}__", number=statement.number)
        choice.body, choice.orelse, node.body = node.body, originals[0], [choice]
        return [setup, node]

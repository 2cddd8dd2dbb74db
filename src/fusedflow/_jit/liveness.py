"""Which variables a statement binds, and which are still needed after it. A region hands only those to Python."""

import ast
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
LOOPS = (ast.For, ast.AsyncFor, ast.While)

NameSet = frozenset[str]


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The node and what lies in it, but not in the bodies of the functions and classes that it defines."""
    yield node
    for child in ast.iter_child_nodes(node):
        body = getattr(node, "body", None)
        if not isinstance(node, _SCOPES) or not (child is body or (isinstance(body, list) and child in body)):
            yield from own_nodes(child)


def bound_names(node: ast.AST) -> NameSet:
    nodes = list(own_nodes(node))
    private = {part for each in nodes if isinstance(each, ast.comprehension) for part in ast.walk(each.target)}
    names = set()
    for part in nodes:
        if isinstance(part, ast.Name) and not isinstance(part.ctx, ast.Load) and part not in private:
            names.add(part.id)
        elif isinstance(part, ast.alias):
            names.add(part.asname or part.name.partition(".")[0])
        elif isinstance(part, (*_SCOPES, ast.ExceptHandler, ast.pattern)):
            names.add(getattr(part, "name", None) or getattr(part, "rest", None) or "")
    return frozenset(names - {""})


def used_names(node: ast.AST) -> NameSet:
    """The names that a node may read. Words in strings count, since formulas may name their caller's variables."""
    names = set()
    for part in ast.walk(node):
        if isinstance(part, ast.Name) and not isinstance(part.ctx, ast.Store):
            names.add(part.id)
        elif isinstance(part, ast.AugAssign) and isinstance(part.target, ast.Name):
            names.add(part.target.id)
        elif isinstance(part, ast.Constant) and isinstance(part.value, str):
            names.update(re.findall(r"\w+", part.value))
    return frozenset(names)


def blocks_of(statement: ast.stmt) -> list[list[ast.stmt]]:
    """The lists of statements directly within one."""
    if isinstance(statement, _SCOPES):
        return []
    owners = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    blocks = [
        block for owner in owners for name in ("body", "orelse", "finalbody") if (block := getattr(owner, name, []))
    ]
    return sorted(blocks, key=lambda block: block[0].lineno)


class _Exits(NamedTuple):
    """What is live where `break`, `continue` and an exception lead."""

    on_break: NameSet = frozenset()
    on_continue: NameSet = frozenset()
    on_error: NameSet = frozenset()


def live_after(body: Sequence[ast.stmt], always: NameSet) -> dict[ast.stmt, NameSet]:
    """Finds, for each statement, the variables that may be read before they are bound again."""
    found: dict[ast.stmt, NameSet] = {}

    def block(statements: Sequence[ast.stmt], live: NameSet, exits: _Exits) -> NameSet:
        for statement in reversed(statements):
            found[statement] = live | exits.on_error
            live = before(statement, live, exits) | exits.on_error
        return live

    def before(statement: ast.stmt, live: NameSet, exits: _Exits) -> NameSet:
        match statement:
            case ast.Break() | ast.Continue():
                return exits.on_break if isinstance(statement, ast.Break) else exits.on_continue
            case ast.Return() | ast.Raise():
                return used_names(statement)
            case ast.Assign():
                names = {n.id for target in statement.targets for n in ast.walk(target) if isinstance(n, ast.Name)}
                return live - (names & bound_names(statement)) | used_names(statement)
            case ast.If():
                return (
                    used_names(statement.test)
                    | block(statement.body, live, exits)
                    | block(statement.orelse, live, exits)
                )
            case (
                ast.For(target=first, iter=second)
                | ast.AsyncFor(target=first, iter=second)
                | ast.While(test=first as second)
            ):
                head = block(statement.orelse, live, exits) | used_names(first)
                targets = frozenset() if isinstance(statement, ast.While) else bound_names(first)
                for _ in range(2):  # The first pass finds all that is live at the head, and the second records it.
                    head |= block(statement.body, head, exits._replace(on_break=live, on_continue=head)) - targets
                return head | used_names(second)
        # Control may leave any part of a `try` or a `with` for any other, or for what follows.
        everything = live | used_names(statement)
        for inner in blocks_of(statement):
            entry = block(
                inner,
                everything,
                exits._replace(on_error=exits.on_error | everything | exits.on_break | exits.on_continue),
            )
            everything |= entry
        if isinstance(statement, ast.With):  # Its targets are bound before anything in it can fail.
            targets = frozenset[str]().union(
                *(bound_names(item.optional_vars) for item in statement.items if item.optional_vars)
            )
            return (everything - targets).union(*map(used_names, statement.items))
        return everything

    block(body, always, _Exits(on_error=always))
    return found

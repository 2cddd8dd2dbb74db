"""The syntax tree of a function, and compiling changed forms of it in the scope of the original."""

import __future__

import ast
import copy
import dis
import functools
import itertools
import linecache
import types
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from fusedflow._base.contexts import collecting_no_garbage

Definition = ast.FunctionDef | ast.AsyncFunctionDef

# These depend on what surrounds a function, or on its size.
_INCIDENTAL = {"PUSH_NULL", "EXTENDED_ARG", "NOP", "RESUME", "MAKE_CELL", "COPY_FREE_VARS", "PRECALL", "KW_NAMES"}


def parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def define(name: str, arguments: ast.arguments, body: Sequence[ast.stmt]) -> ast.FunctionDef:
    definition = ast.parse("def _(): pass").body[0]
    assert isinstance(definition, ast.FunctionDef)
    definition.name, definition.args, definition.body = name, arguments, list(body)
    return definition


def compile_like(original: types.CodeType, node: ast.stmt, outer_names: Sequence[str]) -> types.CodeType:
    """The code of a function that is defined where `original` was, within a function that has these variables."""
    scopes = original.co_qualname.split(".")[:-1]
    classes = [name for name, after in itertools.pairwise([*scopes, ""]) if "<" not in name + after]
    wrapped: Any = parse("class _: pass" if classes else "if 1: pass").body[0]
    wrapped.name, wrapped.body = classes[-1] if classes else "", [node]  # A class mangles private names.
    # The definition must not make its own name, or its class's, a variable of the enclosing function.
    defined = classes[-1:] or ([node.name] if isinstance(node, Definition) else [])
    declarations = [ast.Global([name]) for name in defined if name not in outer_names]
    outer = define(
        "_", parameters(*(name for name in outer_names if name != "__class__" or not classes)), [*declarations, wrapped]
    )
    flags = original.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The user has seen any syntax warning already.
        code = compile(
            ast.fix_missing_locations(ast.Module([outer], [])), original.co_filename, "exec", flags, dont_inherit=True
        )
    for _ in range(3 if classes else 2):
        # Any code in the defaults comes before the function's own.
        code = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)][-1]
    assert isinstance(code, types.CodeType)
    return _renamed(code, code.co_qualname, original.co_qualname).replace(co_name=original.co_name)


def _renamed(code: types.CodeType, old: str, new: str) -> types.CodeType:
    """Replaces the start of the qualified names of a function and of those within it."""
    constants = [_renamed(item, old, new) if isinstance(item, types.CodeType) else item for item in code.co_consts]
    name = new + code.co_qualname.removeprefix(old) if code.co_qualname.startswith(old) else code.co_qualname
    return code.replace(co_qualname=name, co_consts=tuple(constants))


def _fingerprint(code: types.CodeType, skipped: set[int]) -> Iterator[tuple[Any, ...]]:
    for instruction in dis.get_instructions(code):
        name, value, place = instruction.opname, instruction.argval, instruction.positions
        if name in _INCIDENTAL or place is None or place.lineno in skipped or not place.end_col_offset:
            continue
        if isinstance(value, types.CodeType):
            yield from _fingerprint(value, skipped)
        elif name in ("LOAD_METHOD", "LOAD_ATTR") or "FAST" in name:
            yield from ((place.end_lineno, part) for part in (value if isinstance(value, tuple) else (value,)))
        elif name.startswith(("JUMP", "CALL")) or (value is None and name in ("LOAD_CONST", "RETURN_CONST")):
            yield (
                place.end_lineno,
                name.partition("_")[0] if name.startswith("CALL") else "",
                "jump" if name == "JUMP_BACKWARD" else "",
            )
        elif name == "LOAD_CONST" and isinstance(value, tuple):
            yield name, repr(value)  # The place of a call's keywords depends on whether its module was imported.
        else:
            is_constant = instruction.opcode in dis.hasconst and not isinstance(value, frozenset)
            yield place, name, repr(value) if is_constant else None if instruction.opcode in dis.hasjrel else value


def parse(text: str) -> ast.Module:
    # Python 3.11's parser is not reentrant, and a finalizer that logs a traceback would enter it.
    with collecting_no_garbage():
        return ast.parse(text)


@functools.lru_cache(maxsize=16)
def _parse_file(text: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return parse(text)


def _bare(node: Definition | ast.Lambda) -> Any:
    """A copy without what is evaluated when the function is defined."""
    node = copy.deepcopy(node)
    arguments = node.args
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    if not isinstance(node, ast.Lambda):
        node.decorator_list, node.returns = [], None
        vars(node).update(type_params=[])
    return node


def definition_of(function: types.FunctionType) -> Definition | None:
    """Finds a function's syntax tree. Gives None if there is no source, or if the file has been edited since."""
    code = function.__code__
    try:
        tree = _parse_file("".join(linecache.getlines(code.co_filename, function.__globals__)))
    except (SyntaxError, ValueError):
        return None
    for node in ast.walk(tree):
        if not isinstance(node, Definition | ast.Lambda) or getattr(node, "name", "<lambda>") != code.co_name:
            continue
        if min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) != code.co_firstlineno:
            continue
        bare = _bare(node)
        statement = ast.copy_location(ast.Expr(bare), bare) if isinstance(bare, ast.Lambda) else bare
        # pytest compiles assertions in a way of its own.
        is_rewritten = "@pytest_ar" in code.co_names
        asserts = [part for part in ast.walk(bare) if isinstance(part, ast.Assert) and is_rewritten]
        skipped = {line for part in asserts for line in range(part.lineno, (part.end_lineno or part.lineno) + 1)}
        try:
            again = compile_like(code, statement, code.co_freevars)
        except SyntaxError:
            continue
        if _signature(again) == _signature(code) and set(_fingerprint(again, skipped)) == set(
            _fingerprint(code, skipped)
        ):
            if isinstance(bare, ast.Lambda):
                result = ast.copy_location(ast.Return(bare.body), bare.body)
                return ast.copy_location(define("_lambda_", bare.args, [result]), bare)
            return bare  # type: ignore[no-any-return]
    return None


def _signature(code: types.CodeType) -> tuple[Any, ...]:
    count = code.co_argcount + code.co_kwonlyargcount
    return code.co_varnames[:count], code.co_argcount, code.co_posonlyargcount, code.co_freevars

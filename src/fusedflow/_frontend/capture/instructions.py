"""What each bytecode instruction does to a frame. One that is not here ends the capture."""

import itertools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

from fusedflow._frontend.capture.flow import Instruction
from fusedflow._frontend.capture.frame import NULL, OPERATIONS, Frame, Operation
from fusedflow._frontend.capture.heap import CONTENTS, ITEMS, SLOTS
from fusedflow._frontend.capture.objects import special_method
from fusedflow._frontend.capture.values import MISSING, Deferred, RaisedError, natively, unsupported

_VERSION = sys.version_info[:2]
_ARITHMETIC = {
    "+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow", "@": "matmul",
    "&": "and", "|": "or", "^": "xor", "<<": "lshift", ">>": "rshift",
}  # fmt: skip
_OPERATORS = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt", ">=": "ge", "[]": "getitem", **_ARITHMETIC}
_OPERATORS |= {f"{symbol}=": f"i{name}" for symbol, name in _ARITHMETIC.items()}
_CONVERSIONS = (None, str, repr, ascii)
_FUNCTION_ATTRIBUTES = {8: "__closure__", 4: "__annotations__", 2: "__kwdefaults__", 1: "__defaults__"}
_IS_SEQUENCE, _IS_MAPPING, _MATCHES_ITSELF = 1 << 5, 1 << 6, 1 << 22


def _does(names: str) -> Callable[[Operation], Operation]:
    def register(operation: Operation) -> Operation:
        OPERATIONS.update(dict.fromkeys(names.split(), operation))
        return operation

    return register


def _applies(names: str, function: Callable[..., Any], count: int) -> None:
    _does(names)(lambda frame, _: frame.push(frame.capture.call(function, *frame.take(count))))


_does("NOP RESUME PRECALL EXTENDED_ARG COPY_FREE_VARS NOT_TAKEN")(lambda *_: None)
_does("POP_TOP POP_ITER")(lambda frame, _: frame.pop())
_does("PUSH_NULL")(lambda frame, _: frame.push(NULL))
_does("COPY")(lambda frame, i: frame.push(frame.stack[-i.arg]))
_does("LOAD_CONST LOAD_SMALL_INT")(lambda frame, i: frame.push(i.value))
_does("LOAD_ASSERTION_ERROR")(lambda frame, _: frame.push(AssertionError))
# The others are `tuple`, `all` and `any`, which a name is compared with before their inlined loops are taken.
# Their handlers do better than those loops, so the comparison is made to fail.
_does("LOAD_COMMON_CONSTANT")(lambda frame, i: frame.push((AssertionError, NotImplementedError, *[None] * 3)[i.arg]))
_applies("UNARY_NEGATIVE", operator.neg, 1)
_applies("UNARY_POSITIVE", operator.pos, 1)
_applies("UNARY_INVERT", operator.invert, 1)
_applies("BINARY_SUBSCR", operator.getitem, 2)
_applies("LIST_TO_TUPLE", tuple, 1)
_applies("TO_BOOL", bool, 1)
_applies("FORMAT_SIMPLE", format, 1)
_applies("FORMAT_WITH_SPEC", format, 2)
_applies("UNARY_NOT", operator.not_, 1)


@_does("SWAP")
def _swap(frame: Frame, i: Instruction) -> None:
    frame.stack[-1], frame.stack[-i.arg] = frame.stack[-i.arg], frame.stack[-1]


# Variables.

_does("LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_BORROW LOAD_CLOSURE")(lambda frame, i: frame.push(frame.load(i.value)))
_does("LOAD_FAST_LOAD_FAST LOAD_FAST_BORROW_LOAD_FAST_BORROW")(lambda frame, i: frame.push(*map(frame.load, i.value)))
_does("LOAD_DEREF")(lambda frame, i: frame.push(frame.load_cell(i.value)))
_does("STORE_DEREF")(lambda frame, i: frame.capture.heap.set(SLOTS, frame.load(i.value), CONTENTS, frame.pop()))
_does("STORE_GLOBAL")(lambda frame, i: frame.capture.heap.set(ITEMS, frame.globals, i.value, frame.pop()))
_does("LOAD_GLOBAL")(lambda frame, i: frame.push(*([NULL] if i.arg & 1 else []), frame.load_global(i.value)))


@_does("STORE_FAST STORE_FAST_STORE_FAST")
def _store_fast(frame: Frame, i: Instruction) -> None:
    for name in [i.value] if isinstance(i.value, str) else i.value:
        frame.variables[name] = frame.pop()


@_does("STORE_FAST_LOAD_FAST")
def _store_and_load(frame: Frame, i: Instruction) -> None:
    frame.variables[i.value[0]] = frame.pop()
    frame.push(frame.load(i.value[1]))


@_does("DELETE_FAST")
def _delete_fast(frame: Frame, i: Instruction) -> None:
    frame.load(i.value)
    frame.variables[i.value] = MISSING


@_does("LOAD_FAST_AND_CLEAR")
def _load_and_clear(frame: Frame, i: Instruction) -> None:
    frame.push(frame.variables.get(i.value, MISSING))
    frame.variables[i.value] = MISSING


@_does("MAKE_CELL")
def _make_cell(frame: Frame, i: Instruction) -> None:
    value = frame.variables.get(i.value, MISSING)
    frame.variables[i.value] = frame.capture.make(types.CellType() if value is MISSING else types.CellType(value))


@_does("IMPORT_NAME")
def _import(frame: Frame, i: Instruction) -> None:
    (level, names), heap = frame.take(2), frame.capture.heap
    modules = heap.fixed(sys.modules, "sys.modules")
    if level or heap.get(ITEMS, modules, i.value) in (MISSING, None):
        frame.push(frame.capture.unknown(__import__, i.value, frame.globals, None, names, level))
    else:
        frame.push(heap.get(ITEMS, modules, i.value if names else i.value.partition(".")[0]))


_does("IMPORT_FROM")(lambda frame, i: frame.push(frame.capture.call(getattr, frame.stack[-1], i.value)))

# Attributes, items and operators.


@_does("LOAD_ATTR LOAD_METHOD")
def _load_attribute(frame: Frame, i: Instruction) -> None:
    frame.push(frame.capture.call(getattr, frame.pop(), i.value))
    if i.name == "LOAD_METHOD" or (_VERSION >= (3, 12) and i.arg & 1):
        frame.push(NULL)


@_does("LOAD_SUPER_ATTR")
def _load_super_attribute(frame: Frame, i: Instruction) -> None:
    frame.push(frame.capture.call(*frame.take(3)))
    _load_attribute(frame, i)


@_does("STORE_ATTR")
def _store_attribute(frame: Frame, i: Instruction) -> None:
    frame.capture.call(setattr, frame.pop(), i.value, frame.pop())


@_does("STORE_SUBSCR STORE_SLICE")
def _store_item(frame: Frame, i: Instruction) -> None:
    key = slice(*frame.take(2)) if i.name == "STORE_SLICE" else frame.pop()
    frame.capture.call(operator.setitem, frame.pop(), key, frame.pop())


@_does("BINARY_SLICE")
def _load_slice(frame: Frame, _: Instruction) -> None:
    owner, start, stop = frame.take(3)
    frame.push(frame.capture.call(operator.getitem, owner, slice(start, stop)))


_does("DELETE_ATTR")(lambda frame, i: frame.capture.call(delattr, frame.pop(), i.value))
_does("DELETE_SUBSCR")(lambda frame, _: frame.capture.call(operator.delitem, *frame.take(2)))
_does("IS_OP")(
    lambda frame, i: frame.push(frame.capture.call(operator.is_not if i.arg else operator.is_, *frame.take(2)))
)


@_does("BINARY_OP COMPARE_OP")
def _binary(frame: Frame, i: Instruction) -> None:
    symbol = i.value if i.name == "COMPARE_OP" else i.text
    result = frame.capture.call(getattr(operator, f"__{_OPERATORS[symbol]}__"), *frame.take(2))
    frame.push(frame.capture.call(bool, result) if i.text.startswith("bool") else result)


@_does("CONTAINS_OP")
def _contains(frame: Frame, i: Instruction) -> None:
    found = frame.capture.call(operator.contains, frame.pop(), frame.pop())
    frame.push(frame.capture.call(operator.not_ if i.arg else operator.truth, found))


@_does("CALL_INTRINSIC_1")
def _intrinsic(frame: Frame, i: Instruction) -> None:
    functions: dict[str, Any] = {"INTRINSIC_UNARY_POSITIVE": operator.pos, "INTRINSIC_LIST_TO_TUPLE": tuple}
    if i.text == "INTRINSIC_STOPITERATION_ERROR" and not isinstance(frame.stack[-1], StopIteration):
        return
    frame.push(frame.capture.call(functions.get(i.text) or unsupported(f"it uses {i.text}"), frame.pop()))


# Displays and unpacking.

_does("BUILD_TUPLE")(lambda frame, i: frame.push(tuple(frame.take(i.arg))))
_does("BUILD_LIST")(lambda frame, i: frame.push(frame.capture.make(frame.take(i.arg))))
_does("BUILD_SLICE")(lambda frame, i: frame.push(slice(*frame.take(i.arg))))
_does("BUILD_SET")(lambda frame, i: frame.push(frame.capture.call(set, frame.take(i.arg))))
_does("BUILD_STRING")(lambda frame, i: frame.push(_joined(frame, frame.take(i.arg))))
_does("CONVERT_VALUE")(lambda frame, i: frame.push(frame.capture.call(_CONVERSIONS[i.arg], frame.pop())))


def _joined(frame: Frame, parts: list[Any]) -> Any:
    return frame.capture.call(str.join, "", tuple(parts)) if Deferred in map(type, parts) else "".join(parts)


def _adds(names: str, method: Any, count: int) -> None:
    @_does(names)
    def add(frame: Frame, i: Instruction) -> None:
        values = frame.take(count)
        frame.capture.call(method, frame.stack[-i.arg], *values)


_adds("LIST_APPEND", list.append, 1)
_adds("LIST_EXTEND", list.extend, 1)
_adds("SET_ADD", set.add, 1)
_adds("SET_UPDATE", set.update, 1)
_adds("MAP_ADD", dict.__setitem__, 2)
_adds("DICT_UPDATE", dict.update, 1)


@_does("DICT_MERGE")
def _merge(frame: Frame, i: Instruction) -> None:
    more = frame.capture.call(dict, frame.pop())
    if more.keys() & frame.stack[-i.arg].keys():
        unsupported("a keyword argument is given twice")
    frame.stack[-i.arg].update(more)


@_does("BUILD_MAP BUILD_CONST_KEY_MAP")
def _build_map(frame: Frame, i: Instruction) -> None:
    if i.name == "BUILD_MAP":
        items = frame.take(2 * i.arg)
        keys, values = items[::2], items[1::2]
    else:
        keys, values = frame.pop(), frame.take(i.arg)
    frame.push(frame.capture.make(dict(zip(map(frame.capture.heap.key, keys), values, strict=True))))


@_does("FORMAT_VALUE")
def _format(frame: Frame, i: Instruction) -> None:
    spec, value = frame.pop() if i.arg & 4 else "", frame.pop()
    frame.push(
        frame.capture.call(format, frame.capture.call(_CONVERSIONS[i.arg & 3], value) if i.arg & 3 else value, spec)
    )


@_does("UNPACK_SEQUENCE")
def _unpack(frame: Frame, i: Instruction) -> None:
    items = list(itertools.islice(frame.capture.iterate(frame.pop()), i.arg + 1))
    if len(items) != i.arg:
        raise RaisedError(ValueError(f"{'too many' if len(items) > i.arg else 'not enough'} values to unpack"))
    frame.push(*reversed(items))


@_does("UNPACK_EX")
def _unpack_with_star(frame: Frame, i: Instruction) -> None:
    items = list(frame.capture.iterate(frame.pop()))
    start, stop = i.arg & 255, len(items) - (i.arg >> 8)
    if stop < start:
        raise RaisedError(ValueError("not enough values to unpack"))
    frame.push(*reversed([*items[:start], items[start:stop], *items[stop:]]))


# Functions and calls.


@_does("KW_NAMES")
def _keyword_names(frame: Frame, i: Instruction) -> None:
    frame.keywords = i.value


@_does("CALL CALL_KW")
def _call(frame: Frame, i: Instruction) -> None:
    names, frame.keywords = frame.pop() if i.name == "CALL_KW" else frame.keywords, ()
    function, *args = (value for value in frame.take(i.arg + 2) if value is not NULL)
    if function is super and not args:
        args = [frame.load_cell("__class__"), frame.first_argument()]
    count = len(args) - len(names)
    frame.push(frame.capture.call(function, *args[:count], **dict(zip(names, args[count:], strict=True))))


@_does("CALL_FUNCTION_EX")
def _call_with_stars(frame: Frame, i: Instruction) -> None:
    kwargs = frame.pop() if i.arg & 1 or _VERSION >= (3, 14) else NULL
    function, args = (value for value in frame.take(3) if value is not NULL)
    frame.push(frame.capture.call(function, *frame.capture.iterate(args), **({} if kwargs is NULL else kwargs)))


@_does("MAKE_FUNCTION")
def _make_function(frame: Frame, i: Instruction) -> None:
    code = frame.pop()
    empty = tuple(types.CellType() for _ in code.co_freevars)
    frame.push(frame.capture.make(types.FunctionType(code, frame.globals, closure=empty)))
    for flag in _FUNCTION_ATTRIBUTES:
        if i.arg & flag:
            _set_function_attribute(frame, i._replace(arg=flag))


@_does("SET_FUNCTION_ATTRIBUTE")
def _set_function_attribute(frame: Frame, i: Instruction) -> None:
    value, old = frame.take(2)
    if (name := _FUNCTION_ATTRIBUTES.get(i.arg)) == "__closure__":  # It cannot be assigned to.
        new = frame.capture.make(types.FunctionType(old.__code__, old.__globals__, closure=value))
        new.__defaults__, new.__kwdefaults__ = old.__defaults__, old.__kwdefaults__
        old = new
    elif name in ("__defaults__", "__kwdefaults__"):
        setattr(old, name, value)
    frame.push(old)


_does("RETURN_VALUE")(lambda frame, _: frame.leave(frame.pop()))
_does("RETURN_CONST")(lambda frame, i: frame.leave(i.value))
_does("YIELD_VALUE")(lambda frame, _: frame.give(frame.pop()))
_does("RETURN_GENERATOR")(lambda frame, _: frame.push(None))

# Branches and loops.

_does("JUMP_FORWARD JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT")(lambda frame, i: frame.jump(i.value))


@_does(" ".join(f"POP_JUMP{way}_IF_{test}" for way in ("", "_FORWARD", "_BACKWARD") for test in ("TRUE", "FALSE")))
def _branch(frame: Frame, i: Instruction) -> None:
    frame.branch(frame.pop(), i.name.endswith("TRUE"), i.value)


@_does(" ".join(f"POP_JUMP{way}_IF_{test}" for way in ("", "_FORWARD", "_BACKWARD") for test in ("NONE", "NOT_NONE")))
def _branch_on_none(frame: Frame, i: Instruction) -> None:
    frame.branch(frame.capture.call(operator.is_, frame.pop(), None), i.name.endswith("IF_NONE"), i.value)


@_does("JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP")
def _short_circuit(frame: Frame, i: Instruction) -> None:
    frame.branch(frame.pop(), "TRUE" in i.name, i.value, keeps_value=True)


@_does("GET_ITER GET_YIELD_FROM_ITER")
def _iterate(frame: Frame, _: Instruction) -> None:
    # A comprehension may ask again for the iterator that it has been given.
    if not (frame.code.co_name == "<genexpr>" and frame.stack[-1] is frame.variables.get(".0")):
        frame.push(frame.capture.call(iter, frame.pop()))


@_does("FOR_ITER")
def _next_item(frame: Frame, i: Instruction) -> None:
    if (item := next(frame.stack[-1], NULL)) is not NULL:
        frame.push(item)
    else:
        frame.exhaust(i.value)


_does("END_FOR")(lambda frame, _: frame.take(2 if _VERSION == (3, 12) else 1))


@_does("SEND")
def _send(frame: Frame, i: Instruction) -> None:
    if frame.pop() is not None:
        unsupported("it sends a value to a generator")
    try:
        frame.push(next(frame.stack[-1]))
    except StopIteration as stop:
        if _VERSION == (3, 11):
            frame.pop()
        frame.push(stop.value)
        frame.jump(i.value)


_does("END_SEND")(lambda frame, _: frame.push(frame.take(2)[1]))

# Exceptions and `with`.


@_does("RAISE_VARARGS RERAISE")
def _raise(frame: Frame, i: Instruction) -> None:
    error: Any = frame.pop() if i.name == "RERAISE" else frame.take(i.arg)[0] if i.arg else frame.exception
    error = frame.capture.call(error) if isinstance(error, type) else error
    if not issubclass(type(error), BaseException):
        unsupported("it raises something that is no exception")
    raise RaisedError(error)


@_does("PUSH_EXC_INFO")
def _enter_handler(frame: Frame, _: Instruction) -> None:
    error = frame.pop()
    frame.push(frame.exception, error)
    frame.exception = error


@_does("POP_EXCEPT")
def _leave_handler(frame: Frame, _: Instruction) -> None:
    frame.exception = frame.pop()


@_does("CHECK_EXC_MATCH")
def _matches(frame: Frame, _: Instruction) -> None:
    classes = frame.pop()
    frame.push(natively(isinstance, frame.stack[-1], classes))


@_does("BEFORE_WITH")
def _enter(frame: Frame, _: Instruction) -> None:
    manager = frame.pop()
    frame.push(special_method(frame.capture, manager, "__exit__"))
    frame.push(frame.capture.call(special_method(frame.capture, manager, "__enter__")))


@_does("LOAD_SPECIAL")
def _load_special(frame: Frame, i: Instruction) -> None:
    frame.push(special_method(frame.capture, frame.pop(), i.text), NULL)


@_does("WITH_EXCEPT_START")
def _exit_with_exception(frame: Frame, _: Instruction) -> None:
    leave, error = frame.stack[-5 if _VERSION >= (3, 14) else -4], frame.stack[-1]
    frame.push(frame.capture.call(leave, type(error), error, None))


# `match`.

_does("GET_LEN")(lambda frame, _: frame.push(frame.capture.call(len, frame.stack[-1])))


@_does("MATCH_SEQUENCE MATCH_MAPPING")
def _match_kind(frame: Frame, i: Instruction) -> None:
    flag = _IS_SEQUENCE if i.name == "MATCH_SEQUENCE" else _IS_MAPPING
    frame.push(bool(frame.capture.type_of(frame.stack[-1]).__flags__ & flag))


@_does("MATCH_KEYS")
def _match_keys(frame: Frame, _: Instruction) -> None:
    (subject, keys), call = frame.stack[-2:], frame.capture.call
    values = tuple(call(call(getattr, subject, "get"), key, NULL) for key in keys)
    frame.push(None if any(value is NULL for value in values) else values)


@_does("MATCH_CLASS")
def _match_class(frame: Frame, i: Instruction) -> None:
    (subject, cls, keywords), call = frame.take(3), frame.capture.call
    if not call(isinstance, subject, cls):
        frame.push(None)
        return
    names = call(getattr, cls, "__match_args__", ())[: i.arg]
    itself = (subject,) if i.arg and not names and cls.__flags__ & _MATCHES_ITSELF else ()
    if len(names) + len(itself) != i.arg:
        unsupported(f"{cls.__name__} takes fewer positional patterns")
    values = (*itself, *(call(getattr, subject, name, NULL) for name in (*names, *keywords)))
    frame.push(None if any(value is NULL for value in values) else values)

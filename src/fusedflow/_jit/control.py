"""The public branches and loops. Called directly they are compiled; within a trace they are part of it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedflow._base.locations import located
from fusedflow._frontend.capture import idioms
from fusedflow._frontend.capture.core import Capture, follow
from fusedflow._frontend.capture.handlers import handles
from fusedflow._frontend.capture.library import library_call, traceable
from fusedflow._frontend.capture.values import Number
from fusedflow._frontend.control import structured
from fusedflow._jit.function import shared_function
from fusedflow.errors import DTypeError

_NUMBERS = "operands init lower upper"


def _compiled(construct: Callable[..., Any], *bodies: Callable[..., Any]) -> Callable[..., Any]:
    for body in bodies:
        if not callable(body):
            raise DTypeError(located(f"{construct.__name__} needs a function, not {type(body).__name__}"))
    return functools.partial(shared_function(construct, bodies[-1]), *bodies)


traceable(structured.cond, structured.scan, structured.fori_loop, structured.while_loop, numbers=_NUMBERS)


def _fixed(number: Any) -> Any:
    return int(number) if issubclass(type(number), np.integer) else number


def cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *operands: Any) -> Any:
    """Returns `true_fn(*operands)` if the scalar `pred` is true, and otherwise `false_fn(*operands)`. Only one runs."""
    return _compiled(structured.cond, true_fn, false_fn)(pred, operands)


def scan(body: Callable[..., Any], init: Any, xs: Any = None, length: int | None = None, reverse: bool = False) -> Any:
    """Runs `carry, y = body(carry, x)` for each `x` along the first axis of `xs`. Gives the last carry, and the ys.

    Args:
        length: the number of steps, if there is no `xs`.
        reverse: go from the last `x` to the first. Each `y` still stands where its `x` does.

    Example:
        >>> ff.scan(lambda total, x: (total + x, total), 0, np.array([1, 2, 3]))
        (np.int64(6), array([0, 1, 3]))
    """
    return _compiled(structured.scan, body)(init, xs, _fixed(length), bool(reverse))


def fori_loop(lower: Any, upper: Any, body: Callable[..., Any], init: Any) -> Any:
    """Runs `carry = body(i, carry)` for each `i` in `range(lower, upper)`."""
    return _compiled(structured.fori_loop, body)(_fixed(lower), _fixed(upper), init)


def while_loop(cond_fn: Callable[..., Any], body: Callable[..., Any], init: Any, max_steps: int | None = None) -> Any:
    """Runs `carry = body(carry)` while `cond_fn(carry)` is true.

    Args:
        max_steps: it is an error to need more.

    Example:
        >>> int(ff.while_loop(lambda n: n < 100, lambda n: n * 3, 1))
        243
    """
    return _compiled(structured.while_loop, cond_fn, body)(init, _fixed(max_steps))


@handles(cond)
def _capture_cond(capture: Capture, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args and type(args[0]) is Number and not kwargs:
        return capture.call(follow, idioms.either_way, cond, *args)
    return library_call(capture, cond, *args, _numbers=_NUMBERS, **kwargs)


traceable(scan, fori_loop, while_loop, numbers=_NUMBERS)

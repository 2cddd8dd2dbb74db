"""SciPy's frozen distributions. `norm(mean, scale).logpdf(x)` is captured as `norm.logpdf(x, mean, scale)`."""

import functools
import operator
import sys
import types
from dataclasses import dataclass
from typing import Any

from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.handlers import handles, intercepts
from fusedflow._frontend.capture.values import StandIn, is_tensor, unsupported
from fusedflow._frontend.tracing.dispatch import LATE


@dataclass(eq=False)
class Frozen(StandIn):
    family: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _is_scipys(value: Any) -> bool:
    return type(value).__module__.startswith("scipy.stats.")


def _has_op(family: Any, name: str) -> bool:
    return type(method := getattr(family, name, None)) is types.MethodType and LATE.has_op(method)


def is_family(capture: Capture, value: Any) -> bool:
    """Whether calling it freezes a distribution whose density compiles."""
    is_scipys = _is_scipys(value) and capture.heap.is_external(value)
    return is_scipys and any(_has_op(value, name) for name in ("logpdf", "logpmf"))


def method_of_frozen(capture: Capture, owner: Any, name: str) -> Any:
    """A method of a distribution that was frozen outside the function. It is None for any other, or if it has no op."""
    own = getattr(owner, "dist", None) if _is_scipys(owner) and capture.heap.is_external(owner) else None
    family = getattr(sys.modules.get("scipy.stats"), str(getattr(own, "name", "")), None)
    if type(family) is not type(own) or not _has_op(family, name):
        return None
    own, args, kwargs = (capture.call(getattr, owner, part) for part in ("dist", "args", "kwds"))
    label = capture.call(getattr, own, "name")  # Reading it guards that the family stays the same.
    frozen = Frozen(capture.heap.fixed(family, label), args, dict(capture.heap.contents(kwargs)))
    return capture.call(getattr, frozen, name)


def _evaluate(frozen: Frozen, name: str, x: Any, /) -> Any:
    """Names the call of a frozen distribution's method."""
    raise NotImplementedError


@handles(_evaluate)
def _call_family(capture: Capture, _: Any, frozen: Frozen, name: str, x: Any, /) -> Any:
    parameters = (*frozen.args, *frozen.kwargs.values())
    is_multivariate = not hasattr(frozen.family, "numargs")
    if is_multivariate and any(is_tensor(part) and part._cell.is_written for part in parameters):
        unsupported("it writes to a parameter of a frozen distribution, which may have read it already")
    return capture.call(capture.call(getattr, frozen.family, name), x, *frozen.args, **frozen.kwargs)


@intercepts(Frozen)
def _call_on_frozen(capture: Capture, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_test_for_none = function in (operator.is_, operator.is_not) and args[1] is None
    if function is _evaluate or is_test_for_none or capture.is_interpreted(function):
        return NotImplemented
    if function is not getattr or type(args[0]) is not Frozen or not _has_op(args[0].family, args[1]):
        unsupported("it uses a frozen distribution for more than the methods that compile")
    return capture.make(functools.partial(_evaluate, *args[:2]))

"""The closed list of the calls that capture understands."""

from collections.abc import Callable
from typing import Any, TypeVar

#: `handler(capture, function, *args, **kwargs)` gives the result of a call.
Handler = Callable[..., Any]
H = TypeVar("H", bound=Handler)

BY_IDENTITY: dict[int, tuple[Any, Handler]] = {}
BY_TYPE: dict[type, Handler] = {}

INTERCEPTORS: dict[type, Handler] = {}


def handles(*functions: Any) -> Callable[[H], H]:
    """Registers the handler of calls to these functions."""

    def register(handler: H) -> H:
        BY_IDENTITY.update({id(function): (function, handler) for function in functions})
        return handler

    return register


def handles_instances(*kinds: type) -> Callable[[H], H]:
    """Registers the handler of calls to any instance of these classes."""

    def register(handler: H) -> H:
        BY_TYPE.update(dict.fromkeys(kinds, handler))
        return handler

    return register


def intercepts(*kinds: type) -> Callable[[H], H]:
    """Registers a handler that goes first when an argument has one of these types. It may give `NotImplemented`."""

    def register(handler: H) -> H:
        INTERCEPTORS.update(dict.fromkeys(kinds, handler))
        return handler

    return register

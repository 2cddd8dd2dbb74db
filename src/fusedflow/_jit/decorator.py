"""The `ff.function` decorator and its settings."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, overload

from fusedflow._base.devices import DeviceSpec, as_device_spec
from fusedflow._base.locations import located
from fusedflow._base.structure import leaves_of
from fusedflow._frontend.capture.policy import Mode
from fusedflow._jit.function import Function, Settings
from fusedflow._jit.signature import TensorSpec
from fusedflow.errors import DTypeError

P = ParamSpec("P")
R = TypeVar("R")


class _Decorator(Protocol):
    def __call__(self, fn: Callable[P, R], /) -> Function[P, R]: ...


class _Keywords(TypedDict, total=False):
    static: str | Iterable[str]
    device: str | DeviceSpec | None
    fastmath: bool
    input_signature: Sequence[Any] | None
    strict: bool


@overload
def function(fn: Callable[P, R], **settings: Unpack[_Keywords]) -> Function[P, R]: ...
@overload
def function(fn: None = None, **settings: Unpack[_Keywords]) -> _Decorator: ...
def function(
    fn: Callable[..., Any] | None = None,
    *,
    static: str | Iterable[str] = (),
    device: str | DeviceSpec | None = None,
    fastmath: bool = False,
    input_signature: Sequence[Any] | None = None,
    strict: bool = False,
) -> Any:
    """Compiles NumPy code into fused kernels. Use it as `@ff.function` or `@ff.function(...)`.

    The function behaves as the plain one does. What cannot be compiled runs as Python, and `.explain` shows where.

    Args:
        fn: the function.
        static: names of parameters whose numbers are compiled in, however often they change.
        device: where it must run. Unlike `ff.device`, a device that is absent is an error.
        fastmath: allows fused multiply-adds and multiplying by reciprocals, which change the last bits.
        input_signature: a `TensorSpec`, or a nest of them, for each of the first parameters that is not static.
        strict: raise `TraceError` rather than run any part as Python.

    Example:
        >>> @ff.function
        ... def normalized(x):
        ...     return x / x.sum()
        >>> normalized(np.array([1.0, 3.0]))
        array([0.25, 0.75])
    """
    if input_signature is not None and not (
        isinstance(input_signature, Sequence)
        and all(isinstance(s, TensorSpec) for s in leaves_of(input_signature, TensorSpec))
    ):
        raise DTypeError(located("input_signature must be a list of ff.TensorSpec, or of nests of them"))
    settings = Settings(
        (static,) if isinstance(static, str) else tuple(static),
        None if device is None else as_device_spec(device),
        fastmath,
        None if input_signature is None else tuple(input_signature),
        Mode.STRICT if strict else Mode.SPLIT,
    )
    return functools.partial(Function, settings=settings) if fn is None else Function(fn, settings)

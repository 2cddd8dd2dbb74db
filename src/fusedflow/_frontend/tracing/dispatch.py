"""Late-bound functions that Tensors need from higher layers. Importing `fusedflow` binds them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from fusedflow._ir.graph import Node, Value
from fusedflow._ir.op import Op
from fusedflow._ir.spec import Array

#: Maps NumPy's callables to their implementations here. Tensor's methods and operators dispatch through it.
NUMPY_FUNCTIONS: dict[Any, Callable[..., Any]] = {}


class _UnlistedCall(Protocol):
    def __call__(
        self, function: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any], /
    ) -> Any: ...


class _OpRunner(Protocol):
    def __call__(self, op: Op, operands: Sequence[Array], attrs: Mapping[str, Any], /) -> list[Array]: ...


class LateBindings:
    """The functions that the front end calls, but cannot import."""

    #: Calls a NumPy function that is not in the table: through a plugin's op, or on known values.
    call_unlisted: _UnlistedCall
    #: Whether a function is in the table, once the plugins have been loaded.
    has_op: Callable[[Any], bool]
    #: Captures a call of a `numba.njit` function, given the capture, the function and its arguments.
    call_numba_helper: Callable[[Any, Any, Sequence[Any], dict[str, Any]], Any]
    #: Runs an op eagerly, on the requested device or else the one that holds its operands.
    run_on_device: _OpRunner
    #: Gives the native form of a built-in op that NumPy would otherwise run.
    expand: Callable[[Node], list[Value] | None]
    #: Gives a scatter as a loop over copies of its target, if it can be one.
    scatter_as_loop: Callable[[Node], Value | None]
    #: Records or runs `carry = body(i, carry)`, given the body, the bounds and the first carry.
    fori_loop: Callable[..., Any]
    #: Gives the address of one of the CPU back end's C functions, by name.
    routine_address: Callable[[str], int]
    #: Wraps another library's GPU array as a `Resident`, without a copy.
    borrow_gpu_array: Callable[[object], Any]


LATE = LateBindings()

"""`nondifferentiable_batch_function`, and the callable that it returns."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Protocol, TypeVar, overload

import numpy as np

from fusedflow._base.locations import located, user_location
from fusedflow._base.structure import leaves_of, map_leaves
from fusedflow._features.serving.merging import Merger, concatenate_results, has_rows, parse_call, row_count
from fusedflow._features.serving.queues import Batcher, CallSlice, Limits, QueuedCall
from fusedflow._features.serving.tracing import record_call, without_gradient
from fusedflow._frontend.capture.library import traceable
from fusedflow._frontend.tracing.recording import default_graph, recording_graph
from fusedflow._frontend.tracing.tape import active_tapes
from fusedflow._frontend.tracing.tensor import Tensor, as_plain_array, as_tensor, exact_snapshot
from fusedflow._frontend.tracing.trace import current_trace
from fusedflow._frontend.tracing.variable import Variable
from fusedflow._ir.op import Rule
from fusedflow._ir.spec import Array
from fusedflow._jit.function import own_function, title_of
from fusedflow._jit.signature import TensorSpec, conform, example_of
from fusedflow.errors import DTypeError, InvalidArgumentError, TraceError

if TYPE_CHECKING:
    from concurrent.futures import Future


@dataclass(frozen=True, kw_only=True)
class BatchStats:
    """Running totals for one batched function."""

    #: The calls that were accepted, and those that were rejected because a queue was full.
    calls: int = 0
    rejected: int = 0
    #: The runs of the body, and how many of those retried part of a failed batch.
    batches: int = 0
    retries: int = 0
    #: The rows that came from calls, and the rows that were added to reach an allowed batch size.
    rows: int = 0
    padding: int = 0
    #: The calls that ended in an error, apart from the rejected ones.
    errors: int = 0
    #: The rows that are waiting now.
    queued_rows: int = 0
    #: How many batches have had each number of rows, before padding.
    batch_sizes: Mapping[int, int] = field(default_factory=dict, hash=False)
    _latencies: Sequence[float] = field(default=(), repr=False, compare=False)

    def latency(self, quantile: float = 0.5) -> float:
        """The seconds from arrival to result, at a quantile of the latest 4,096 calls. It is NaN before the first."""
        return float(np.quantile(self._latencies or [np.nan], quantile))


P = ParamSpec("P")
R = TypeVar("R")


class BatchedFunction(Generic[P, R]):
    """A function whose concurrent calls run as one batch."""

    def __init__(
        self,
        fn: Callable[..., Any],
        limits: Limits,
        sizes: list[int],
        jit: bool,
        result: Rule | None,
        specs: Sequence[Any],
    ) -> None:
        if not callable(fn) or inspect.iscoroutinefunction(fn):
            raise DTypeError(located(f"only a plain function can be batched, not {fn!r}"))
        functools.update_wrapper(self, fn, updated=())
        self._name, self._limits, self._jit, self._result = title_of(fn), limits, jit, result
        self._fn, self._merger = fn, Merger(self._name, fn, jit, sizes, user_location())
        self._sizes = sizes or range(1, limits.rows + 1)
        self._declared = _by_parameter(fn, specs) if specs else {}
        self._signature = inspect.signature(fn) if specs else inspect.Signature()
        self._batcher = Batcher(self._name, limits, self._run)
        self._as_op = own_function(functools.partial(BatchedFunction._record, self))

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self._dispatch(args, kwargs)
        return result

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = self._conformed(args, kwargs)
        if current_trace():
            return self._record((args, kwargs))
        is_plain = not kwargs and default_graph() is None and all(type(value) is np.ndarray for value in args)
        if not is_plain and (graph := recording_graph((args, kwargs))):
            return graph._record(self._name, self._record, [(args, kwargs)], {}, None)
        if active_tapes():
            return self._call_under_tapes((args, kwargs))
        return self._wait((args, kwargs), {})

    def submit(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Queues a call on copies of its arrays, and returns a Future. It can be cancelled until a row of it runs."""
        if current_trace() or recording_graph((args, kwargs)):
            raise TraceError(located(f"in a function or a graph, call {self._name} itself, not submit or acall"))
        return self._submit(map_leaves(_copied, self._conformed(args, kwargs)), {}, will_wait=False)

    async def acall(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Calls the function from a coroutine, without blocking the event loop."""
        import asyncio  # It is slow to import.

        return await asyncio.wrap_future(self.submit(*args, **kwargs))

    def precompile(self, /, *args: Any, **kwargs: Any) -> None:
        """Compiles for every size of batch, and runs nothing. `input_signature` gives the arrays that are left out."""
        rest = dict(list(self._declared.items())[sum(map(_is_array, args)) :])

        def with_rows(rows: int, leaf: Any) -> Any:
            return (
                example_of(TensorSpec(leaf.shape and (rows, *leaf.shape[1:]), leaf.dtype)) if _is_array(leaf) else leaf
            )

        for rows in self._sizes:
            given = map_leaves(functools.partial(with_rows, rows), (args, rest | kwargs), TensorSpec)
            self._merger.precompile(*self._conformed(*given))

    def _conformed(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if not self._declared:
            return args, kwargs
        try:
            bound = self._signature.bind(*args, **kwargs)
            for name, declared in self._declared.items():
                bound.arguments[name] = conform(declared, bound.arguments.get(name), name)
        except (TypeError, ValueError):
            self._batcher.count(errors=1)
            raise
        return bound.args, bound.kwargs

    def stats(self) -> BatchStats:
        """Returns the counts of calls, batches, rows and errors so far, the depth of the queues, and the latency."""
        return BatchStats(**self._batcher.measures())

    def close(self) -> None:
        """Runs the queued calls, waits for them to finish, and refuses any further call."""
        self._batcher.close()

    def _record(self, arguments: Any) -> Any:
        return record_call(self._name, self._fn, self._jit, self._result, self._wait, arguments)

    def _call_under_tapes(self, arguments: Any) -> Any:
        """Makes the call an op on the active tapes, so that a gradient through it raises instead of being lost."""
        if self._jit or self._result:
            return self._as_op(arguments)
        return without_gradient(self._name, self._wait(map_leaves(_untracked, arguments), {}), arguments)

    def _wait(self, arguments: Any, values: Mapping[Variable, Array]) -> Any:
        future = self._submit(arguments, values, will_wait=True)
        try:
            return future.result()
        except BaseException:
            future.cancel()  # After Ctrl-C, the queued rows need not run.
            raise

    def _submit(self, arguments: Any, values: Mapping[Variable, Array], will_wait: bool) -> Future[Any]:
        call = parse_call(arguments, values)
        rows = row_count(self._name, call.arrays)
        if rows > self._limits.rows and not self._limits.may_split:
            message = f"{self._name} takes at most {self._limits.rows} rows, not {rows}, since splitting is off"
            raise InvalidArgumentError(located(message))
        return self._batcher.submit(
            call.key, QueuedCall(rows, call, _as_tensors if call.has_tensors else concatenate_results), will_wait
        )

    def _run(self, slices: Sequence[CallSlice]) -> list[Any]:
        rows = sum(piece.stop - piece.start for piece in slices)
        self._batcher.count_batch(rows, self._merger.padded(rows) - rows)
        return self._merger(slices)

    def __get__(self, instance: Any, _owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> Any:
        return self.__qualname__  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return f"<batched function {self._name}>"


traceable(BatchedFunction.__call__)


class _Method:
    """A batched function bound to an instance. Each instance has its own queues, and all share the threads."""

    def __init__(self, function: BatchedFunction[Any, Any], instance: Any) -> None:
        self.__func__, self.__self__ = function, instance
        self.submit, self.acall = (functools.partial(method, instance) for method in (function.submit, function.acall))
        self.precompile = functools.partial(function.precompile, instance)
        self.stats, self.close = function.stats, function.close

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)


def _by_parameter(fn: Callable[..., Any], specs: Sequence[Any]) -> dict[str, Any]:
    parameters = inspect.signature(fn).parameters.values()
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.name not in ("self", "cls")]
    if len(specs) > len(names):
        raise InvalidArgumentError(located("input_signature has more entries than the function has parameters"))
    for leaf in leaves_of(specs, TensorSpec):
        if not isinstance(leaf, TensorSpec) or (leaf.shape or ())[:1] != (None,):
            raise DTypeError(located(f"input_signature takes TensorSpecs whose first size is None, not {leaf!r}"))
    return dict(zip(names, specs, strict=False))


def _is_array(value: Any) -> bool:
    return any(isinstance(leaf, TensorSpec) or has_rows(leaf) for leaf in leaves_of(value, TensorSpec))


def _as_tensors(results: Sequence[Any]) -> Any:
    return map_leaves(lambda y: y if y is None else as_tensor(y), concatenate_results(results))


def _copied(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return exact_snapshot(leaf) if has_rows(leaf) else leaf
    return as_plain_array(leaf).copy() if has_rows(leaf) else leaf


def _untracked(leaf: Any) -> Any:
    return leaf.numpy() if isinstance(leaf, Tensor) and has_rows(leaf) else leaf


def _at_least(least: int, name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or isinstance(value, bool) or operator.index(value) < least:
        raise InvalidArgumentError(located(f"{name} must be an integer of at least {least}, not {value!r}"))
    return operator.index(value)


class _Decorator(Protocol):
    def __call__(self, fn: Callable[P, R], /) -> BatchedFunction[P, R]: ...


@overload
def nondifferentiable_batch_function(num_batch_threads: Callable[P, R]) -> BatchedFunction[P, R]: ...
@overload
def nondifferentiable_batch_function(
    num_batch_threads: int = ...,
    max_batch_size: int = ...,
    batch_timeout_micros: int = ...,
    allowed_batch_sizes: Iterable[int] | None = ...,
    max_enqueued_batches: int = ...,
    enable_large_batch_splitting: bool = ...,
    jit: bool = ...,
    result: Rule | None = ...,
    input_signature: Sequence[Any] | None = ...,
) -> _Decorator: ...
def nondifferentiable_batch_function(
    num_batch_threads: int | Callable[..., Any] = 1,
    max_batch_size: int = 256,
    batch_timeout_micros: int = 1000,
    allowed_batch_sizes: Iterable[int] | None = None,
    max_enqueued_batches: int = 10,
    enable_large_batch_splitting: bool = True,
    jit: bool = True,
    result: Rule | None = None,
    input_signature: Sequence[Any] | None = None,
) -> Any:
    """Decorates a function to merge concurrent calls along axis 0 of every array argument, and run its body once.

    Use it with or without arguments. The body must treat rows independently. If it raises, it is run again on parts of
    the batch.

    Args:
        num_batch_threads: how many batches may run at once.
        max_batch_size: the most rows in a batch. A full batch starts at once.
        batch_timeout_micros: how long a batch that is not full waits, counted from its first call.
        allowed_batch_sizes: increasing sizes. A batch is padded to the next one, and the last is the largest batch.
        max_enqueued_batches: how many batches may wait in one queue. A call beyond that raises `UnavailableError`.
        enable_large_batch_splitting: lets a call's rows go into several batches.
        jit: compile the body. Otherwise it may be any Python, and gets NumPy arrays.
        result: maps the arguments' TensorSpecs to the results'. Needed to use `jit=False` in functions and graphs.
        input_signature: a TensorSpec for each of the first parameters. A call that does not fit is refused at once.

    Example:
        >>> @ff.nondifferentiable_batch_function(max_batch_size=2, batch_timeout_micros=10_000_000)
        ... def double(x):
        ...     return 2 * x
        >>> futures = [double.submit(np.array([value])) for value in (1, 2)]
        >>> [future.result() for future in futures]
        [array([2]), array([4])]
        >>> double.stats().batches
        1
    """
    fn, threads = (num_batch_threads, 1) if callable(num_batch_threads) else (None, num_batch_threads)
    max_rows = _at_least(1, "max_batch_size", max_batch_size)
    given = [] if allowed_batch_sizes is None else list(allowed_batch_sizes)
    sizes = [_at_least(1, "each of allowed_batch_sizes", size) for size in given]
    largest = sizes[-1] if sizes else max_rows
    if any(itertools.starmap(operator.ge, itertools.pairwise(sizes))) or largest > max_rows:
        message = f"allowed_batch_sizes must be increasing and at most max_batch_size, but is {sizes}"
        raise InvalidArgumentError(located(message))
    if largest < max_rows and not enable_large_batch_splitting:
        raise InvalidArgumentError(
            located("with splitting off, the last of allowed_batch_sizes must be max_batch_size")
        )
    if result is not None and not callable(result):
        raise DTypeError(located("result= must be a function from the arguments' TensorSpecs to the result's"))
    limits = Limits(
        _at_least(1, "num_batch_threads", threads),
        largest,
        _at_least(0, "batch_timeout_micros", batch_timeout_micros) / 1e6,
        _at_least(1, "max_enqueued_batches", max_enqueued_batches),
        bool(enable_large_batch_splitting),
    )

    is_one = isinstance(input_signature, TensorSpec)

    def decorate(body: Callable[P, R]) -> BatchedFunction[P, R]:
        return BatchedFunction(
            body, limits, sizes, jit, result, [input_signature] if is_one else list(input_signature or ())
        )

    return decorate if fn is None else decorate(fn)

"""Queues of calls, and the threads that run them in batches. The contents of a call are opaque to this module."""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import functools
import math
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakSet

from fusedflow._base.locations import located
from fusedflow.errors import FailedPreconditionError, UnavailableError

if TYPE_CHECKING:
    from concurrent.futures import Future

# In seconds. An idle thread exits, so that an unreferenced function can be garbage collected.
_IDLE_TIMEOUT = 1.0
# In seconds. A body that never returns must not keep the interpreter from exiting.
_EXIT_TIMEOUT = 5.0
_LATENCIES_KEPT = 4096


def _new_future() -> Future[Any]:
    from concurrent.futures import Future  # It brings in logging, which is slow to import.

    return Future()


@dataclass(eq=False)
class QueuedCall:
    """A queued call and its progress. Its rows may be spread over several batches."""

    rows: int
    payload: Any
    #: Combines the results of its slices, which are given in order.
    join: Callable[[Sequence[Any]], Any]
    future: Future[Any] = field(default_factory=_new_future)
    #: The results of its finished slices, by their first row.
    results: dict[int, Any] = field(default_factory=dict)
    rows_done: int = 0
    is_started: bool = False
    is_finished: bool = False
    arrival: float = field(default_factory=time.perf_counter)


class CallSlice(NamedTuple):
    """The rows of one call that are in one batch."""

    call: QueuedCall
    start: int
    stop: int


@dataclass(eq=False)
class _Batch:
    deadline: float
    slices: list[CallSlice] = field(default_factory=list)
    rows: int = 0


class Limits(NamedTuple):
    threads: int
    rows: int
    #: In seconds.
    timeout: float
    #: How many batches may wait in one queue.
    backlog: int
    may_split: bool


class WholeBatchError(Exception):
    """The body is at fault rather than any call, so nothing is retried. Each call gets a new `make_error()`."""

    def __init__(self, make_error: Callable[[], Exception]) -> None:
        self.make_error = make_error


def _resolve_future(setter: Callable[[Any], None], outcome: Any) -> None:
    # A future logs its callbacks' errors, but lets SystemExit and the like through. Those must not end a worker.
    with contextlib.suppress(BaseException):
        setter(outcome)


class Batcher:
    """Groups calls with equal keys into batches. Its threads pass each to `run`, which returns a result per slice."""

    def __init__(self, name: str, limits: Limits, run: Callable[[Sequence[CallSlice]], Sequence[Any]]) -> None:
        self._name, self._limits, self._run = name, limits, run
        self._counts: Counter[str] = Counter()
        self._batch_sizes: Counter[int] = Counter()
        self._latencies: deque[float] = deque(maxlen=_LATENCIES_KEPT)
        self._is_closed = self._is_exiting = False
        self._reset()
        _batchers.add(self)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._queues: dict[Hashable, deque[_Batch]] = {}
        self._unfinished: set[QueuedCall] = set()
        self._workers: set[threading.Thread] = set()
        self._busy = 0

    def count(self, **amounts: int) -> None:
        with self._changed:
            self._counts.update(amounts)

    def count_batch(self, rows: int, padding: int) -> None:
        with self._changed:
            self._counts.update(batches=1, rows=rows, padding=padding)
            self._batch_sizes[rows] += 1

    def measures(self) -> dict[str, Any]:
        with self._changed:
            waiting = (piece for queue in self._queues.values() for batch in queue for piece in batch.slices)
            depth = sum(piece.stop - piece.start for piece in waiting if not piece.call.future.cancelled())
            sizes = dict(sorted(self._batch_sizes.items()))
            return {**self._counts, "queued_rows": depth, "batch_sizes": sizes, "_latencies": tuple(self._latencies)}

    def submit(self, key: Hashable, call: QueuedCall, will_wait: bool) -> Future[Any]:
        with self._changed:
            if self._is_closed:
                raise FailedPreconditionError(located(f"{self._name} is closed"))
            # A worker that waited on its own queue could deadlock, so its call runs inline.
            is_reentrant = will_wait and threading.current_thread() in self._workers
            is_queued = bool(call.rows) and not self._is_exiting and not is_reentrant
            if is_queued:
                self._start_worker_if_needed()
                self._enqueue(key, call)
            self._counts["calls"] += 1
        if not is_queued:
            for start in range(0, call.rows or 1, self._limits.rows):
                piece = CallSlice(call, start, min(start + self._limits.rows, call.rows))
                # A fresh context hides the caller's graph, as on a worker thread.
                contextvars.Context().run(self._execute, [piece])
        return call.future

    def _start_worker_if_needed(self) -> None:
        if len(self._workers) < self._limits.threads:
            # Free-threaded Python would hand the thread its first caller's graph and tapes.
            serve = functools.partial(contextvars.Context().run, self._serve)
            worker = threading.Thread(target=serve, name=f"fusedflow-batches of {self._name}", daemon=True)
            worker.start()
            self._workers.add(worker)

    def _enqueue(self, key: Hashable, call: QueuedCall) -> None:
        limits, queue = self._limits, self._queues.get(key) or deque()
        if not self._has_room(queue, call):
            queue = self._without_cancelled(queue)
            self._queues[key] = queue
            if not self._has_room(queue, call):
                self._counts["rejected"] += 1
                message = f"{self._name} has {len(queue)} batches waiting, and max_enqueued_batches is {limits.backlog}"
                raise UnavailableError(located(f"{message}. Try again later"))
        self._queues[key] = queue
        self._unfinished.add(call)
        start = 0
        while start < call.rows:
            if not self._free_rows(queue, call):
                queue.append(_Batch(time.monotonic() + limits.timeout))
            batch = queue[-1]
            stop = min(call.rows, start + limits.rows - batch.rows)
            batch.slices.append(CallSlice(call, start, stop))
            batch.rows, start = batch.rows + stop - start, stop
            if len(batch.slices) == 1 or batch.rows == limits.rows:
                self._changed.notify_all()

    def _free_rows(self, queue: deque[_Batch], call: QueuedCall) -> int:
        """Returns how many rows of this call the queue's last batch has room for."""
        rows = self._limits.rows - queue[-1].rows if queue else 0
        return rows if self._limits.may_split or rows >= call.rows else 0

    def _has_room(self, queue: deque[_Batch], call: QueuedCall) -> bool:
        """Whether the call fits. An empty queue takes any size, and each idle thread allows one more batch."""
        new = math.ceil(max(call.rows - self._free_rows(queue, call), 0) / self._limits.rows)
        return not queue or not new or len(queue) + new <= self._limits.backlog + self._limits.threads - self._busy

    def _without_cancelled(self, queue: deque[_Batch]) -> deque[_Batch]:
        for batch in queue:
            batch.slices = [p for p in batch.slices if not p.call.future.cancelled() or self._try_start(p.call)]
            batch.rows = sum(piece.stop - piece.start for piece in batch.slices)
        return deque(batch for batch in queue if batch.slices)

    def _serve(self) -> None:
        while batch := self._next_batch():
            try:
                self._execute(batch.slices)
            finally:
                del batch
                with self._changed:
                    self._busy -= 1

    def _next_batch(self) -> _Batch | None:
        """Waits for the oldest batch that is full or has timed out. Returns None when the thread should exit."""

        def start_time(queue: deque[_Batch]) -> float:
            is_ready = len(queue) > 1 or queue[0].rows == self._limits.rows or self._is_closed or self._is_exiting
            return queue[0].deadline - self._limits.timeout if is_ready else queue[0].deadline

        with self._changed:
            while True:
                if not self._queues:
                    is_ending = self._is_closed or self._is_exiting
                    if is_ending or (not self._changed.wait(_IDLE_TIMEOUT) and not self._queues):
                        self._workers.discard(threading.current_thread())
                        return None
                    continue
                now = time.monotonic()
                ready = [key for key, queue in self._queues.items() if start_time(queue) <= now]
                if not ready:
                    self._changed.wait(min(min(map(start_time, self._queues.values())) - now, threading.TIMEOUT_MAX))
                    continue
                key = min(ready, key=lambda key: self._queues[key][0].deadline)
                batch = self._queues[key].popleft()
                if not self._queues[key]:
                    del self._queues[key]
                self._busy += 1
                return batch

    def _try_start(self, call: QueuedCall) -> bool:
        """Marks a call as running, so that it cannot be cancelled. Returns False if it was cancelled or has ended."""
        if not call.is_started:
            call.is_started, call.is_finished = True, not call.future.set_running_or_notify_cancel()
        if call.is_finished:
            self._unfinished.discard(call)
        return not call.is_finished

    def _execute(self, slices: Sequence[CallSlice]) -> None:
        with self._changed:
            slices = [piece for piece in slices if self._try_start(piece.call)]
        if not slices:
            return
        try:
            results = self._run(slices)
        except WholeBatchError as failure:
            for piece in slices:
                self._fail(piece.call, failure.make_error())
            return
        except BaseException as error:
            if len(slices) == 1:
                self._fail(slices[0].call, error)
                return
        else:
            for piece, result in zip(slices, results, strict=True):
                self._deliver(piece, result)
            return
        # Bisect, so that one bad call among many costs few runs. This is outside the handler, so errors do not chain.
        self.count(retries=2)
        self._execute(slices[: len(slices) // 2])
        self._execute(slices[len(slices) // 2 :])

    def _try_finish(self, call: QueuedCall, has_failed: bool) -> bool:
        """Marks a call as finished. Returns True only to the first thread that does so."""
        with self._changed:
            was_finished, call.is_finished = call.is_finished, True
            self._unfinished.discard(call)
            if not was_finished:
                self._counts["errors"] += has_failed
                self._latencies.append(time.perf_counter() - call.arrival)
            return not was_finished

    def _fail(self, call: QueuedCall, error: BaseException) -> None:
        if self._try_finish(call, has_failed=True):
            # An asyncio future cannot hold a StopIteration, and would never finish.
            if isinstance(error, StopIteration):
                error = RuntimeError(f"{self._name} raised {error!r}")
            _resolve_future(call.future.set_exception, error)

    def _deliver(self, piece: CallSlice, result: Any) -> None:
        call = piece.call
        with self._changed:
            call.results[piece.start] = result
            call.rows_done += piece.stop - piece.start
            if call.rows_done < call.rows:
                return
        try:
            whole = call.join([call.results[start] for start in sorted(call.results)])
        except Exception as error:
            self._fail(call, error)
        else:
            if self._try_finish(call, has_failed=False):
                _resolve_future(call.future.set_result, whole)

    def close(self, at_exit: bool = False) -> None:
        with self._changed:
            self._is_exiting, self._is_closed = self._is_exiting or at_exit, self._is_closed or not at_exit
            self._changed.notify_all()
            workers = [] if threading.current_thread() in self._workers else list(self._workers)
        deadline = time.monotonic() + _EXIT_TIMEOUT
        for worker in workers:
            worker.join(max(deadline - time.monotonic(), 0) if at_exit else None)

    def _after_fork(self) -> None:
        orphans = self._unfinished
        self._reset()
        for call in orphans:
            # Reset the future: its lock may be held, and its callbacks belong to the parent.
            type(call.future).__init__(call.future)
            call.future.set_exception(UnavailableError(f"this call of {self._name} stayed in the parent process"))


_batchers: WeakSet[Batcher] = WeakSet()


def _each_batcher(action: Callable[[Batcher], None]) -> None:
    for batcher in list(_batchers):
        action(batcher)


atexit.register(_each_batcher, lambda batcher: batcher.close(at_exit=True))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _each_batcher(Batcher._after_fork))

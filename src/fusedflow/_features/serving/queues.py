"""Queues of requests, and the threads that run them in batches. Nothing here knows what a request holds."""

from __future__ import annotations

import atexit
import contextlib
import contextvars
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

# In seconds. An idle thread ends, so that a function that nobody holds leaves nothing behind.
_IDLE_LIFE = 1.0
# A body that never returns must not keep the interpreter from exiting.
_GRACE_AT_EXIT = 5.0


def _new_future() -> Future[Any]:
    from concurrent.futures import Future  # It brings in logging, which is slow to import.

    return Future()


@dataclass(eq=False)
class Request:
    rows: int
    payload: Any
    #: Makes the result from those of its parts, in order.
    join: Callable[[Sequence[Any]], Any]
    future: Future[Any] = field(default_factory=_new_future)
    #: The results so far, by their first row.
    results: dict[int, Any] = field(default_factory=dict)
    rows_done: int = 0
    is_started: bool = False
    is_over: bool = False


class Part(NamedTuple):
    request: Request
    start: int
    stop: int


@dataclass(eq=False)
class _Batch:
    deadline: float
    parts: list[Part] = field(default_factory=list)
    rows: int = 0


class Limits(NamedTuple):
    threads: int
    rows: int
    timeout: float
    backlog: int
    may_split: bool


class WholeBatchError(Exception):
    """The body is at fault rather than any request, so none is tried again. Each gets its own `make_error()`."""

    def __init__(self, make_error: Callable[[], Exception]) -> None:
        self.make_error = make_error


def _settle(setter: Callable[[Any], None], outcome: Any) -> None:
    # A future logs what its callbacks raise, but lets the likes of SystemExit through. They must not end a worker.
    with contextlib.suppress(BaseException):
        setter(outcome)


class Batcher:
    def __init__(self, name: str, limits: Limits, run: Callable[[Sequence[Part]], Sequence[Any]]) -> None:
        """`run` gives a result for each part."""
        self._name, self._limits, self._run = name, limits, run
        self._counts: Counter[str] = Counter()
        self._is_closed = self._is_exiting = False
        self._reset()
        _batchers.add(self)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._queues: dict[Hashable, deque[_Batch]] = {}
        self._unfinished: set[Request] = set()
        self._workers: set[threading.Thread] = set()
        self._busy = 0

    def count(self, **amounts: int) -> None:
        with self._changed:
            for name, amount in amounts.items():
                self._counts[name] += amount

    def counts(self) -> Counter[str]:
        with self._changed:
            return self._counts.copy()

    def submit(self, key: Hashable, request: Request, will_wait: bool) -> Future[Any]:
        with self._changed:
            if self._is_closed:
                raise FailedPreconditionError(located(f"{self._name} is closed"))
            # A worker that waited for its own queue might wait for ever.
            is_own = will_wait and threading.current_thread() in self._workers
            is_queued = bool(request.rows) and not self._is_exiting and not is_own
            if is_queued:
                self._hire()
                self._enqueue(key, request)
            self._counts["calls"] += 1
        if not is_queued:
            for start in range(0, request.rows or 1, self._limits.rows):
                part = Part(request, start, min(start + self._limits.rows, request.rows))
                contextvars.Context().run(self._execute, [part])  # Outside the caller's graph, as a worker is.
        return request.future

    def _hire(self) -> None:
        if len(self._workers) < self._limits.threads:
            worker = threading.Thread(target=self._serve, name=f"fusedflow-batches of {self._name}", daemon=True)
            worker.start()
            self._workers.add(worker)

    def _enqueue(self, key: Hashable, request: Request) -> None:
        limits, queue = self._limits, self._queues.get(key) or deque()
        if not self._has_room(queue, request):
            queue = self._without_cancelled(queue)
            self._queues[key] = queue
            if not self._has_room(queue, request):
                self._counts["rejected"] += 1
                message = f"{self._name} has {len(queue)} batches waiting, and max_enqueued_batches is {limits.backlog}"
                raise UnavailableError(located(f"{message}. Try again later"))
        self._queues[key] = queue
        self._unfinished.add(request)
        start = 0
        while start < request.rows:
            if not self._vacancy(queue, request):
                queue.append(_Batch(time.monotonic() + limits.timeout))
            batch = queue[-1]
            stop = min(request.rows, start + limits.rows - batch.rows)
            batch.parts.append(Part(request, start, stop))
            batch.rows, start = batch.rows + stop - start, stop
            if len(batch.parts) == 1 or batch.rows == limits.rows:
                self._changed.notify_all()

    def _vacancy(self, queue: deque[_Batch], request: Request) -> int:
        """How many of its rows the last batch could take."""
        rows = self._limits.rows - queue[-1].rows if queue else 0
        return rows if self._limits.may_split or rows >= request.rows else 0

    def _has_room(self, queue: deque[_Batch], request: Request) -> bool:
        """An empty queue takes a call of any size. A batch that an idle thread is about to take is not waiting."""
        new = math.ceil(max(request.rows - self._vacancy(queue, request), 0) / self._limits.rows)
        return not queue or not new or len(queue) + new <= self._limits.backlog + self._limits.threads - self._busy

    def _without_cancelled(self, queue: deque[_Batch]) -> deque[_Batch]:
        for batch in queue:
            batch.parts = [p for p in batch.parts if not p.request.future.cancelled() or self._starts(p.request)]
            batch.rows = sum(part.stop - part.start for part in batch.parts)
        return deque(batch for batch in queue if batch.parts)

    def _serve(self) -> None:
        while batch := self._next_batch():
            try:
                self._execute(batch.parts)
            finally:
                del batch
                with self._changed:
                    self._busy -= 1

    def _next_batch(self) -> _Batch | None:
        """The oldest that is full or has waited long enough. With none in sight the thread retires."""

        def due(queue: deque[_Batch]) -> float:
            is_ready = len(queue) > 1 or queue[0].rows == self._limits.rows or self._is_closed or self._is_exiting
            return queue[0].deadline - self._limits.timeout * is_ready

        with self._changed:
            while True:
                if not self._queues:
                    is_ending = self._is_closed or self._is_exiting
                    if is_ending or (not self._changed.wait(_IDLE_LIFE) and not self._queues):
                        self._workers.discard(threading.current_thread())
                        return None
                    continue
                now = time.monotonic()
                ready = [key for key, queue in self._queues.items() if due(queue) <= now]
                if not ready:
                    self._changed.wait(min(min(map(due, self._queues.values())) - now, threading.TIMEOUT_MAX))
                    continue
                key = min(ready, key=lambda key: self._queues[key][0].deadline)
                batch = self._queues[key].popleft()
                if not self._queues[key]:
                    del self._queues[key]
                self._busy += 1
                return batch

    def _starts(self, request: Request) -> bool:
        """Whether it is still wanted. From here on it cannot be cancelled."""
        if not request.is_started:
            request.is_started, request.is_over = True, not request.future.set_running_or_notify_cancel()
        if request.is_over:
            self._unfinished.discard(request)
        return not request.is_over

    def _execute(self, parts: Sequence[Part]) -> None:
        with self._changed:
            parts = [part for part in parts if self._starts(part.request)]
        if not parts:
            return
        try:
            results = self._run(parts)
        except WholeBatchError as fault:
            for part in parts:
                self._fail(part.request, fault.make_error())
            return
        except BaseException as error:
            if len(parts) == 1:
                self._fail(parts[0].request, error)
                return
        else:
            for part, result in zip(parts, results, strict=True):
                self._deliver(part, result)
            return
        # Halves, so that one bad request among many costs few runs. Outside the handler, so errors do not chain.
        self.count(retries=2)
        self._execute(parts[: len(parts) // 2])
        self._execute(parts[len(parts) // 2 :])

    def _ends(self, request: Request) -> bool:
        """True for just one of the threads that may come to end it."""
        with self._changed:
            was_over, request.is_over = request.is_over, True
            self._unfinished.discard(request)
            return not was_over

    def _fail(self, request: Request, error: BaseException) -> None:
        if self._ends(request):
            # An asyncio future cannot hold a StopIteration, and would never be done.
            is_unfit = isinstance(error, StopIteration)
            _settle(request.future.set_exception, RuntimeError(f"{self._name} raised {error!r}") if is_unfit else error)

    def _deliver(self, part: Part, result: Any) -> None:
        request = part.request
        with self._changed:
            request.results[part.start] = result
            request.rows_done += part.stop - part.start
            if request.rows_done < request.rows:
                return
        try:
            whole = request.join([request.results[start] for start in sorted(request.results)])
        except Exception as error:
            self._fail(request, error)
        else:
            if self._ends(request):
                _settle(request.future.set_result, whole)

    def close(self, at_exit: bool = False) -> None:
        with self._changed:
            self._is_exiting, self._is_closed = self._is_exiting or at_exit, self._is_closed or not at_exit
            self._changed.notify_all()
            workers = [] if threading.current_thread() in self._workers else list(self._workers)
        deadline = time.monotonic() + _GRACE_AT_EXIT
        for worker in workers:
            worker.join(max(deadline - time.monotonic(), 0) if at_exit else None)

    def _after_fork(self) -> None:
        orphans = self._unfinished
        self._reset()
        for request in orphans:
            type(request.future).__init__(request.future)  # Its lock may be held, and its callbacks are the parent's.
            request.future.set_exception(UnavailableError(f"this call of {self._name} stayed in the parent process"))


_batchers: WeakSet[Batcher] = WeakSet()


def _each_batcher(action: Callable[[Batcher], None]) -> None:
    for batcher in list(_batchers):
        action(batcher)


atexit.register(_each_batcher, lambda batcher: batcher.close(at_exit=True))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _each_batcher(Batcher._after_fork))

"""The code that runs on a worker.

Compiled partitions and resident arrays are stored outside Dask's own data. Dask would recompute a lost value, which for
a variable means replaying its whole history.
"""

import collections
import contextlib
import ctypes
import pickle
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from distributed import get_worker

from fusedflow._base.devices import LOCAL_CPU_NAME
from fusedflow._compiler.parts import PartitionPlan
from fusedflow._ir.spec import Array
from fusedflow.errors import UnavailableError

#: The arrays that one task sends, by their numbers in the run.
Message = dict[int, Array]

_send_exception = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.c_void_p)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)


@dataclass(frozen=True)
class Command:
    """What one Dask task should do. It is a dataclass because Dask would search lists and dicts for futures."""

    #: The id of the Cluster, and the name of the task.
    owner: str
    task: str
    #: The keys of stored objects that the client no longer refers to.
    released: Sequence[str]
    #: The keys of the values that are already stored on the worker, by their numbers.
    held: Mapping[int, str]
    #: The key of the partition to run, if any, and the numbers of its operands and results.
    part: str = ""
    sources: Sequence[int] = ()
    results: Sequence[int] = ()
    #: The results to store, with their keys, and the values to return.
    kept: Mapping[int, str] = field(default_factory=dict)
    sent: Sequence[int] = ()
    #: The id of the run that it is a part of.
    run: str = ""


@dataclass(frozen=True)
class Payload:
    """The data that the client sends: its own arrays, and on first use the pickled partition."""

    values: Message
    part: bytes = b""

    def __sizeof__(self) -> int:
        return len(self.part) + sum(array.nbytes for array in self.values.values())


class StateLostError(UnavailableError):
    """The worker has been restarted, and lacks what the client stored on it."""


class PartFailedError(Exception):
    """Wraps an op's error, since Dask and asyncio give some exception types special meanings."""


def _stores(worker: Any) -> dict[str, dict[str, Any]]:
    stores: dict[str, dict[str, Any]] = vars(worker).setdefault("fusedflow_stores", {})
    return stores


class AbandonedError(Exception):
    """Ends a partition whose results nobody waits for any more."""


def _absorb_exception(thread: int) -> None:
    """Takes an `AbandonedError` that may be on its way. Withdrawing it would make Python 3.11 hang under any tracer."""
    with contextlib.suppress(AbandonedError):
        while True:
            _send_exception(thread, id(AbandonedError))


class _Runs:
    """The threads on which a worker is running partitions."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: dict[int, str] = {}
        #: A task may start after its run has been given up.
        self._abandoned = collections.deque[str](maxlen=256)

    @contextlib.contextmanager
    def interruptible(self, run: str) -> Iterator[None]:
        thread = threading.get_ident()
        try:
            with self._lock:
                if run in self._abandoned:
                    raise AbandonedError
                self._running[thread] = run
            yield
        finally:
            with self._lock:
                if self._running.pop(thread, None) is None:
                    _absorb_exception(thread)

    def abandon(self, prefix: str) -> None:
        with self._lock:
            self._abandoned.append(prefix)
            for thread in [thread for thread, run in self._running.items() if run.startswith(prefix)]:
                del self._running[thread]
                _send_exception(thread, id(AbandonedError))


def _runs(worker: Any) -> _Runs:
    runs: _Runs = vars(worker).setdefault("fusedflow_runs", _Runs())
    return runs


def abandon(run: str, dask_worker: Any) -> None:
    _runs(dask_worker).abandon(run)


def execute(command: Command, payload: Payload, *messages: Message) -> Message:
    worker = get_worker()
    store = _stores(worker).setdefault(command.owner, {})
    for key in command.released:
        store.pop(key, None)
    if payload.part and command.part not in store:
        graph, fastmath = pickle.loads(payload.part)
        store[command.part] = PartitionPlan(graph, LOCAL_CPU_NAME, fastmath)
    if not all(key in store for key in (*command.held.values(), *filter(None, [command.part]))):
        raise StateLostError(command.task)
    values = {number: store[key] for number, key in command.held.items()} | payload.values
    for message in messages:
        values |= message
    if command.part:
        try:
            operands = [values[number] for number in command.sources]
            # Compiling is never interrupted, because it imports Numba, which cannot recover from a failed import.
            plan = store[command.part].compiled_for(operands)
            with _runs(worker).interruptible(command.run):
                results = plan(worker.state.nthreads, *operands)
        except Exception as error:
            error.add_note(f"  on the task {command.task}")
            raise PartFailedError(error, command.task) from error
        values.update(zip(command.results, results, strict=True))
    store.update({key: values[number] for number, key in command.kept.items()})
    return {number: values[number] for number in command.sent}


def pick(message: Message, numbers: frozenset[int]) -> Message:
    return {number: message[number] for number in numbers}


def forget(owner: str, dask_worker: Any) -> None:
    abandon(owner, dask_worker)  # The id of each of its runs starts with its own.
    _stores(dask_worker).pop(owner, None)

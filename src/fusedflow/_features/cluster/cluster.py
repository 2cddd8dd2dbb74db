"""`ff.Cluster`. Dask is not imported until a cluster is made."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from importlib.util import find_spec
from numbers import Integral
from typing import Any

from fusedflow._base.config import current_options
from fusedflow._base.contexts import setting
from fusedflow._base.devices import CLUSTER, LOCAL_CPU, DeviceSpec
from fusedflow._base.locations import located
from fusedflow._compiler.placed import PartitionedGraph
from fusedflow._compiler.runtime.scheduler import Plan
from fusedflow.errors import DTypeError, InvalidArgumentError, MissingExtraError

#: The `with cluster:` blocks that this thread has entered.
_ENTERED: ContextVar[tuple[ExitStack, ...]] = ContextVar("fusedflow_clusters_entered", default=())


def _check_extra() -> None:
    if not all(map(find_spec, ("distributed", "cryptography"))):
        raise MissingExtraError(
            located('a Cluster needs the extra `cluster`. In a clone of fusedflow: pip install ".[cluster]"')
        )


def _positive_int(value: object, what: str) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        raise InvalidArgumentError(located(f"{what} must be a positive integer, not {value!r}"))
    return int(value)


def _task_names(jobs: object, replicas: object) -> list[str]:
    if not isinstance(jobs, Mapping) or not jobs:
        raise DTypeError(located(f'jobs must give each job\'s number of tasks, as in {{"worker": 2}}, not {jobs!r}'))
    for job in jobs:
        if not isinstance(job, str) or job in ("", LOCAL_CPU.job) or set(job) & set("/:"):
            raise InvalidArgumentError(located(f"a job cannot be named {job!r}"))
    return [
        str(DeviceSpec(job, replica, task))
        for job, tasks in jobs.items()
        for replica in range(_positive_int(replicas, "replicas"))
        for task in range(_positive_int(tasks, f"the number of tasks in the job {job!r}"))
    ]


class Cluster:
    """A set of Dask workers, which `/job:`, `/replica:` and `/task:` in device names refer to.

    Pass it to a Session. Within `with cluster:`, functions and eager ops can use it too, and it is closed at the end.

    Args:
        client: a `distributed.Client`, whose workers have names such as `/job:worker/task:0`. Others are ignored.
    """

    def __init__(self, client: Any) -> None:
        _check_extra()
        from distributed import Client

        from fusedflow._features.cluster.connection import Connection

        if not isinstance(client, Client) or client.asynchronous:
            hint = ". To start workers, use ff.Cluster.local" if isinstance(client, Mapping) else ""
            raise DTypeError(located(f"a Cluster takes a synchronous distributed.Client, not {client!r}{hint}"))
        self._connection, self._cleanup, self._depth = Connection(client), ExitStack(), 0
        self._cleanup.callback(self._connection.close)
        self._connection.refresh()
        if not self._devices:
            hint = "Start each with a name, as in: dask worker ADDRESS --name /job:worker/task:0"
            raise InvalidArgumentError(located(f"none of the client's workers is named as a task. {hint}"))

    @classmethod
    def local(
        cls, jobs: Mapping[str, int], replicas: int = 1, *, threads: int | None = None, tls: bool = True
    ) -> Cluster:
        """Starts a worker process for each task, on loopback. In a script, call it under `if __name__ == "__main__":`.

        Args:
            jobs: each job's number of tasks, such as `{"ps": 1, "worker": 2}`.
            replicas: how many copies of each job there are.
            threads: each worker's thread count. By default the `threads` option is divided among them.
            tls: authenticate and encrypt connections. Without it, any user of this machine can run code on the workers.
        """
        names = _task_names(jobs, replicas)
        threads = (
            max(current_options().threads // len(names), 1) if threads is None else _positive_int(threads, "threads")
        )
        _check_extra()
        from fusedflow._features.cluster import local

        with ExitStack() as cleanup:
            cluster = cls(local.start(names, threads, tls, cleanup))
            cleanup.push(cluster._cleanup)
            cluster._cleanup = cleanup.pop_all()
        return cluster

    @property
    def client(self) -> Any:
        """The `distributed.Client`."""
        return self._connection.client

    def list_devices(self) -> list[str]:
        """Returns the full name of each task's device."""
        self._look_for_tasks()
        return list(map(str, self._devices))

    def as_default(self) -> AbstractContextManager[Cluster]:
        """Lets this thread's functions and eager ops use the cluster. Unlike `with cluster:`, it does not close it."""
        self._connection.check_open()
        return setting(CLUSTER, self)

    def __enter__(self) -> Cluster:
        stack = ExitStack()
        stack.enter_context(self.as_default())
        _ENTERED.set((*_ENTERED.get(), stack))
        self._depth += 1
        return self

    def __exit__(self, *_: object) -> None:
        *outer, stack = _ENTERED.get()
        _ENTERED.set(tuple(outer))
        stack.close()
        self._depth -= 1
        if not self._depth:
            self.close()

    def close(self) -> None:
        """Frees what the tasks hold, and stops the processes that `local` started."""
        self._cleanup.close()

    def __repr__(self) -> str:
        state = ", closed" if self._connection.is_closed else ""
        return f"<ff.Cluster of {len(self._devices)} tasks{state}>"

    @property
    def _devices(self) -> list[DeviceSpec]:
        return self._connection.devices

    def _look_for_tasks(self) -> None:
        self._connection.refresh()

    def _plan(self, placed: PartitionedGraph, fastmath: bool) -> Plan:
        from fusedflow._features.cluster.plan import ClusterPlan

        return ClusterPlan(self, placed, fastmath)

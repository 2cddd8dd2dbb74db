"""Runs a placed graph on a cluster. Each remote partition is a Dask task, which gets its operands from their owners."""

import contextlib
import uuid
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from fusedflow._base.devices import LOCAL_CPU_NAME, is_local, short_name
from fusedflow._compiler.parts import PartitionPlan, to_device
from fusedflow._compiler.passes.partitioning import Partition
from fusedflow._compiler.placed import PartitionedGraph
from fusedflow._features.cluster import worker
from fusedflow._features.cluster.connection import Connection, RemoteHandle
from fusedflow._features.cluster.pickling import pickle_partition
from fusedflow._ir.graph import Value
from fusedflow._ir.resident import Resident
from fusedflow._ir.spec import Array, Spec

# Sending a worker this many unneeded bytes takes about as long as an extra task that filters them out.
_MAX_UNNEEDED_BYTES = 1 << 20


class RemoteArray(Resident):
    """An array that is stored on a worker."""

    def __init__(self, cluster: Any, device: str, spec: Spec) -> None:
        super().__init__(*spec, device)
        self.cluster, self.handle = cluster, RemoteHandle(cluster._connection, device)

    def host(self) -> Array:
        connection: Connection = self.cluster._connection
        addresses = connection.addresses([self.device])
        sending = connection.submit(self.device, addresses, worker.Payload({}), (), held={0: self.handle.key}, sent=[0])
        try:
            return np.array(connection.gather([sending], addresses)[0][0], order="C")
        finally:
            sending.release()


class _ValueStore:
    """The values that one run has computed so far. Each is transferred to a device at most once."""

    def __init__(self, placed: PartitionedGraph, inputs: Sequence[Any]) -> None:
        self._returned: dict[int, Any] = {}
        self.made: dict[Value, Any] = dict(zip(placed.inputs, inputs, strict=True))
        self._copies: dict[Value, dict[str, Any]] = {}

    def on(self, value: Value, device: str) -> Any:
        copies = self._copies.setdefault(value, {})
        if device not in copies:
            copies[device] = to_device(self.made[value], device)
        return copies[device]

    def output(self, value: Value, device: str) -> Any:
        """Returns an output on `device`, in memory that it shares with no other output."""
        array = to_device(self.made[value], device)
        is_taken = id(array) in self._returned
        self._returned[id(array)] = array
        return array.copy() if is_taken else array


class ClusterPlan:
    """A plan with remote partitions. It holds the routing tables that all of its runs share."""

    def __init__(self, cluster: Any, placed: PartitionedGraph, fastmath: bool) -> None:
        self._placed = placed
        self._plans = {p: PartitionPlan(p.graph, p.device, fastmath) for p in placed.parts if is_local(p.device)}
        self.cluster, self.fastmath = cluster, fastmath
        self.devices = sorted(device for device in placed.devices if not is_local(device))
        self.handles = {
            part: RemoteHandle(cluster._connection, part.device) for part in placed.parts if not is_local(part.device)
        }
        #: For each partition that has been sent: the worker's address and the epoch in which it is known to be there.
        self.registered: dict[Partition, tuple[str, int]] = {}
        self.homes = dict(zip(placed.inputs, placed.homes, strict=True))
        self.producer = {value: part for part in placed.parts for value in part.results}
        #: The numbers by which messages refer to values.
        self.numbers = {value: number for number, value in enumerate([*placed.inputs, *self.producer])}
        outputs = list(zip(placed.outputs, placed.destinations, strict=True))
        #: The outputs that go to the client, those that stay on workers, and all values that leave a partition.
        self.fetched = [value for value, device in outputs if is_local(device)]
        self.kept = {value for value, device in outputs if not is_local(device)}
        self.sent = {*self.fetched, *(value for part in placed.parts for value in part.sources)}
        self._last = set(placed.parts) - {first for part in placed.parts for first in part.after}
        self._order = _remote_first(placed.parts)

    def __call__(self, threads: int, *inputs: Any) -> Sequence[Any]:
        values = _ValueStore(self._placed, inputs)
        with contextlib.closing(_Execution(self, values)) as execution:
            for part in self._order:
                if is_local(part.device):
                    execution.fetch(part.sources, part.after)
                    operands = [values.on(source, part.device) for source in part.sources]
                    values.made.update(zip(part.results, self._plans[part].run(threads, *operands), strict=True))
                else:
                    execution.start(part)
            execution.fetch(self.fetched, self._last)
            execution.is_complete = True
            self.registered.update(execution.registering)
            outputs = zip(self._placed.outputs, self._placed.destinations, strict=True)
            return [values.output(value, to) if is_local(to) else execution.kept[value] for value, to in outputs]


def _remote_first(parts: Sequence[Partition]) -> list[Partition]:
    """Orders the partitions so that remote work starts before any local one that it does not depend on.

    The client blocks while it runs a local partition.
    """
    barrier: dict[Partition, int] = {}
    for place, part in enumerate(parts):
        barrier[part] = place if is_local(part.device) else max((barrier[first] for first in part.after), default=-1)
    return sorted(parts, key=barrier.__getitem__)


class _Execution:
    """The Dask futures and remote results of one run of a plan."""

    def __init__(self, plan: ClusterPlan, values: _ValueStore) -> None:
        self._plan, self._values, self._connection = plan, values, plan.cluster._connection
        self._addresses = self._connection.addresses(plan.devices)
        self._id, self.is_complete = self._connection.owner + uuid.uuid4().hex, False
        self._inputs = dict(values.made)
        self._futures: dict[Hashable, Any] = {}
        self._arrived: set[Value] = set()
        self.kept: dict[Value, RemoteArray] = {}
        self.registering: dict[Partition, tuple[str, int]] = {}

    def start(self, part: Partition) -> None:
        plan, values, numbers = self._plan, self._values, self._plan.numbers
        held, from_client, elsewhere = {}, {}, []
        for value in part.sources:
            if (home := self._device_of(value)) == part.device and value not in plan.producer:
                held[numbers[value]] = self._inputs[value].handle.key
            elif is_local(home):
                from_client[numbers[value]] = values.on(value, LOCAL_CPU_NAME)
            else:
                elsewhere.append(value)
        self.registering[part] = self._addresses[part.device], self._connection.epoch
        is_known = plan.registered.get(part) == self.registering[part]
        code = b"" if is_known else pickle_partition(part.graph, plan.fastmath, short_name(part.device))
        kept = {
            value: RemoteArray(plan.cluster, part.device, value.spec) for value in part.results if value in plan.kept
        }
        self.kept.update(kept)
        self._futures[part] = self._connection.submit(
            part.device,
            self._addresses,
            worker.Payload(from_client, code),
            self._message_futures(elsewhere, part.after, part.device),
            held=held,
            part=plan.handles[part].key,
            sources=[numbers[value] for value in part.sources],
            results=[numbers[value] for value in part.results],
            kept={numbers[value]: array.handle.key for value, array in kept.items()},
            sent=[numbers[value] for value in part.results if value in plan.sent],
            run=self._id,
        )

    def fetch(self, wanted: Iterable[Value], after: Iterable[Partition]) -> None:
        """Brings the `wanted` values to the client, and waits for the partitions in `after`."""
        missing = [value for value in wanted if not is_local(self._device_of(value)) and value not in self._arrived]
        if futures := self._message_futures(missing, after, LOCAL_CPU_NAME):
            messages = self._connection.gather(futures, self._addresses)
            found = {number: array for message in messages for number, array in message.items()}
            # Copy, since Dask's arrays may be read-only, or be the memory of a worker in this process.
            self._values.made.update({value: np.array(found[self._plan.numbers[value]]) for value in missing})
            self._arrived.update(missing)

    def close(self) -> None:
        """Releases the futures. Dask keeps a task's error while its future lives, and the traceback holds this run."""
        if not self.is_complete:
            self._connection.abandon(self._id)
        for future in self._futures.values():
            future.release()
        self.kept.clear()

    def _device_of(self, value: Value) -> str:
        return self._plan.producer[value].device if value in self._plan.producer else self._plan.homes[value]

    def _message_futures(self, wanted: Iterable[Value], after: Iterable[Partition], receiver: str) -> list[Any]:
        """Returns futures that hold the `wanted` remote values, and finish only after the partitions in `after`."""
        by_sender: dict[Partition | str, set[Value]] = defaultdict(
            set, {p: set() for p in after if not is_local(p.device)}
        )
        for value in wanted:
            by_sender[self._plan.producer.get(value) or self._plan.homes[value]].add(value)
        return [self._message_future(sender, frozenset(values), receiver) for sender, values in by_sender.items()]

    def _message_future(self, sender: Partition | str, values: frozenset[Value], receiver: str) -> Any:
        plan, connection = self._plan, self._connection
        if isinstance(sender, Partition):
            extra = sum(value.spec.nbytes for value in sender.results if value in plan.sent and value not in values)
            if receiver == sender.device or extra <= (0 if receiver == LOCAL_CPU_NAME else _MAX_UNNEEDED_BYTES):
                return self._futures[sender]
        if (sender, values) not in self._futures:
            if isinstance(sender, Partition):
                numbers = frozenset(plan.numbers[value] for value in values)
                future = connection.submit_pinned(
                    self._addresses[sender.device], worker.pick, self._futures[sender], numbers
                )
            else:
                held = {plan.numbers[value]: self._inputs[value].handle.key for value in values}
                future = connection.submit(sender, self._addresses, worker.Payload({}), (), held=held, sent=list(held))
            self._futures[sender, values] = future
        return self._futures[sender, values]

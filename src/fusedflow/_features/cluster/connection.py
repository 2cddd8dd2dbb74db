"""The client's side of a cluster: maps tasks to Dask workers, sends them commands, and detects dead workers."""

import asyncio
import collections
import concurrent.futures
import contextlib
import time
import uuid
import weakref
from collections.abc import Coroutine, Iterable, Sequence
from typing import Any, NoReturn

from distributed import KilledWorker

from fusedflow._base.devices import LOCAL_CPU, DeviceSpec, short_name
from fusedflow._base.locations import located
from fusedflow._features.cluster import worker
from fusedflow.errors import FailedPreconditionError, InvalidArgumentError, UnavailableError

# In seconds: how often a waiting run checks that its workers are alive, and how long a new run waits for one.
_POLL_INTERVAL, _RECONNECT_TIMEOUT = 0.25, 6.0
# A payload of more bytes than this goes straight to its worker, not through the scheduler.
_DIRECT_SEND_BYTES = 1 << 20
_RECOVERY_HINT = "Its variables are lost. Once it is back, restore a checkpoint or initialise them"


class RemoteHandle:
    """The key of an object that a worker stores. When this is garbage collected, the object is queued for release."""

    def __init__(self, connection: "Connection", device: str) -> None:
        self.key = uuid.uuid4().hex
        weakref.finalize(self, connection.released[device].append, self.key).atexit = False


def _device_named(name: object) -> DeviceSpec | None:
    with contextlib.suppress(InvalidArgumentError):
        spec = DeviceSpec.from_string(str(name))
        if spec.job and spec.job != LOCAL_CPU.job and spec.task is not None:
            return spec.replace(replica=spec.replica or 0, device_type="CPU", device_index=0)
    return None


class Connection:
    """A Cluster's connection to its Dask scheduler and workers."""

    def __init__(self, client: Any) -> None:
        self.client, self.owner, self.is_closed = client, uuid.uuid4().hex, False
        #: Every task that has been seen, so that one that has gone is reported as unavailable rather than unknown.
        self.devices: list[DeviceSpec] = []
        #: For each device, the keys to release. They are sent with its next command.
        self.released: dict[str, collections.deque[str]] = collections.defaultdict(collections.deque)
        #: Incremented when a worker turns out to have lost the partitions that it was sent, so that they are resent.
        self.epoch = 0
        self._addresses: dict[str, str] = {}
        self._last_heard = 0.0

    def check_open(self) -> None:
        if self.is_closed:
            raise FailedPreconditionError(located("the cluster is closed, and what its tasks held is gone"))

    def refresh(self) -> None:
        self.check_open()
        try:
            workers = self._run_with_timeout(self.client.scheduler.identity(n_workers=-1))["workers"]
        except (OSError, AttributeError, RuntimeError) as error:  # A closed client has no scheduler.
            raise UnavailableError(located(f"the cluster's scheduler does not answer: {error!r}")) from None
        found: dict[DeviceSpec, str] = {}
        for address, info in workers.items():
            if (device := _device_named(info["name"])) and found.setdefault(device, address) != address:
                raise InvalidArgumentError(located(f"two workers are named {short_name(str(device))}"))
        self.devices = sorted({*self.devices, *found}, key=lambda spec: (spec.job, spec.replica, spec.task))
        self._addresses = {str(device): address for device, address in found.items()}
        self._last_heard = time.monotonic()

    def _schedule(self, work: Coroutine[Any, Any, Any]) -> concurrent.futures.Future[Any]:
        return asyncio.run_coroutine_threadsafe(work, self.client.loop.asyncio_loop)

    def _run_with_timeout(self, work: Coroutine[Any, Any, Any]) -> Any:
        return self._schedule(asyncio.wait_for(work, _RECONNECT_TIMEOUT)).result(_RECONNECT_TIMEOUT + 1)

    def addresses(self, devices: Iterable[str]) -> dict[str, str]:
        """Returns the worker addresses for one run. A restarted worker keeps its name, but usually not its address."""
        self.check_open()
        start = time.monotonic()
        if start - self._last_heard > _POLL_INTERVAL:
            self.refresh()
        while absent := [device for device in devices if device not in self._addresses]:
            if time.monotonic() - start > _RECONNECT_TIMEOUT:
                _raise_lost(absent, "is not connected")
            time.sleep(_POLL_INTERVAL)
            self.refresh()
        return {device: self._addresses[device] for device in devices}

    def submit(
        self, device: str, addresses: dict[str, str], payload: worker.Payload, messages: Sequence[Any], **fields: Any
    ) -> Any:
        released, address = self.released[device], addresses[device]
        keys = []
        with contextlib.suppress(IndexError):  # Other threads pop from it too.
            while True:
                keys.append(released.popleft())
        if payload.__sizeof__() > _DIRECT_SEND_BYTES:
            scattering = self.client.scatter([payload], [address], direct=True, hash=False, asynchronous=True)
            (payload,) = self.wait(scattering, addresses)
        command = worker.Command(self.owner, short_name(device), keys, **fields)
        return self.submit_pinned(address, worker.execute, command, payload, *messages)

    def submit_pinned(self, address: str, *call: Any) -> Any:
        """Submits a Dask task that must run on the worker at `address`, with no retries."""
        if self.client.status != "running":
            raise UnavailableError(located("the cluster's Dask client is not connected"))
        return self.client.submit(*call, key=f"fusedflow-{uuid.uuid4().hex}", workers=[address], retries=0)

    def gather(self, futures: Sequence[Any], addresses: dict[str, str]) -> list[worker.Message]:
        messages: list[worker.Message] = self.wait(self.client.gather(futures, asynchronous=True), addresses)
        self._last_heard = time.monotonic()
        return messages

    def wait(self, work: Coroutine[Any, Any, Any], addresses: dict[str, str]) -> Any:
        """Waits for `work`, and checks that its workers are alive. Dask would wait forever for one that has died."""
        outcome = self._schedule(work)
        try:
            while not concurrent.futures.wait([outcome], _POLL_INTERVAL).done:
                self._check_alive(addresses)
            return outcome.result()
        except worker.PartFailedError as failure:
            raise failure.args[0] from None
        except worker.StateLostError as error:
            self.epoch += 1
            raise UnavailableError(located(f"the task {error} has been restarted. {_RECOVERY_HINT}")) from None
        except KilledWorker as error:
            self._last_heard = 0.0
            _raise_lost([d for d, address in addresses.items() if address == error.last_worker.address], "has died")
        except (OSError, concurrent.futures.CancelledError):
            time.sleep(_POLL_INTERVAL)
            self._check_alive(addresses)
            raise
        finally:
            outcome.cancel()

    def _check_alive(self, addresses: dict[str, str]) -> None:
        self.refresh()
        if gone := [device for device, address in addresses.items() if self._addresses.get(device) != address]:
            _raise_lost(gone, "has died")

    def abandon(self, run: str) -> None:
        """Stops whatever the workers are still doing for a run. Dask cannot stop a task that has started."""
        if self.client.status == "running":
            self._schedule(self.client.run(worker.abandon, run, on_error="ignore", asynchronous=True))

    def close(self) -> None:
        if not self.is_closed and self.client.status == "running":
            with contextlib.suppress(OSError):
                self._run_with_timeout(self.client.run(worker.forget, self.owner, on_error="ignore", asynchronous=True))
        self.is_closed = True


def _raise_lost(devices: Sequence[str], what: str) -> NoReturn:
    raise UnavailableError(
        located(f"the task {', '.join(map(short_name, devices))} {what}. {_RECOVERY_HINT}")
    ) from None

"""The client's side of the connection: which worker is which task, sending orders, and waiting without hanging."""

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

# In seconds: how often a waiting run checks that its workers live, and how long a new run waits for one to come back.
_POLL, _GRACE = 0.25, 6.0
# More bytes than this go straight to their worker, not through the scheduler.
_LARGE = 1 << 20
_WAY_OUT = "Its variables are lost. Once it is back, restore a checkpoint or initialise them"


class Claim:
    """The key of something that a worker holds, for as long as this lives."""

    def __init__(self, link: "Link", device: str) -> None:
        self.key = uuid.uuid4().hex
        weakref.finalize(self, link.released[device].append, self.key).atexit = False


def _device_named(name: object) -> DeviceSpec | None:
    with contextlib.suppress(InvalidArgumentError):
        spec = DeviceSpec.from_string(str(name))
        if spec.job and spec.job != LOCAL_CPU.job and spec.task is not None:
            return spec.replace(replica=spec.replica or 0, device_type="CPU", device_index=0)
    return None


class Link:
    def __init__(self, client: Any) -> None:
        self.client, self.owner, self.is_closed = client, uuid.uuid4().hex, False
        #: Every task that has been seen. One that has gone is unavailable, not unknown.
        self.devices: list[DeviceSpec] = []
        self.released: dict[str, collections.deque[str]] = collections.defaultdict(collections.deque)
        #: It changes when a worker turns out to have lost the parts that it was sent.
        self.epoch = 0
        self._addresses: dict[str, str] = {}
        self._last_heard = 0.0

    def check_open(self) -> None:
        if self.is_closed:
            raise FailedPreconditionError(located("the cluster is closed, and what its tasks held is gone"))

    def refresh(self) -> None:
        self.check_open()
        try:
            workers = self._in_time(self.client.scheduler.identity(n_workers=-1))["workers"]
        except (OSError, AttributeError, RuntimeError) as error:  # A client that has closed has no scheduler.
            raise UnavailableError(located(f"the cluster's scheduler does not answer: {error!r}")) from None
        found: dict[DeviceSpec, str] = {}
        for address, facts in workers.items():
            if (device := _device_named(facts["name"])) and found.setdefault(device, address) != address:
                raise InvalidArgumentError(located(f"two workers are named {short_name(str(device))}"))
        self.devices = sorted({*self.devices, *found}, key=lambda spec: (spec.job, spec.replica, spec.task))
        self._addresses = {str(device): address for device, address in found.items()}
        self._last_heard = time.monotonic()

    def _started(self, work: Coroutine[Any, Any, Any]) -> concurrent.futures.Future[Any]:
        return asyncio.run_coroutine_threadsafe(work, self.client.loop.asyncio_loop)

    def _in_time(self, work: Coroutine[Any, Any, Any]) -> Any:
        return self._started(asyncio.wait_for(work, _GRACE)).result(_GRACE + 1)

    def addresses(self, devices: Iterable[str]) -> dict[str, str]:
        """A run sticks to these. A worker that is restarted keeps its name, but as a rule not its address."""
        self.check_open()
        start = time.monotonic()
        if start - self._last_heard > _POLL:
            self.refresh()
        while absent := [device for device in devices if device not in self._addresses]:
            if time.monotonic() - start > _GRACE:
                _report_lost(absent, "is not connected")
            time.sleep(_POLL)
            self.refresh()
        return {device: self._addresses[device] for device in devices}

    def submit(
        self, device: str, addresses: dict[str, str], supplies: worker.Supplies, parcels: Sequence[Any], **fields: Any
    ) -> Any:
        released, address = self.released[device], addresses[device]
        keys = []
        with contextlib.suppress(IndexError):  # Other threads take from it too.
            while True:
                keys.append(released.popleft())
        if supplies.__sizeof__() > _LARGE:
            scattering = self.client.scatter([supplies], [address], direct=True, hash=False, asynchronous=True)
            (supplies,) = self.wait(scattering, addresses)
        order = worker.Order(self.owner, short_name(device), keys, **fields)
        return self.pinned(address, worker.carry_out, order, supplies, *parcels)

    def pinned(self, address: str, *call: Any) -> Any:
        if self.client.status != "running":
            raise UnavailableError(located("the cluster's Dask client is not connected"))
        return self.client.submit(*call, key=f"fusedflow-{uuid.uuid4().hex}", workers=[address], retries=0)

    def gather(self, futures: Sequence[Any], addresses: dict[str, str]) -> list[worker.Parcel]:
        parcels: list[worker.Parcel] = self.wait(self.client.gather(futures, asynchronous=True), addresses)
        self._last_heard = time.monotonic()
        return parcels

    def wait(self, work: Coroutine[Any, Any, Any], addresses: dict[str, str]) -> Any:
        """Dask would wait for ever for a task whose worker has died."""
        outcome = self._started(work)
        try:
            while not concurrent.futures.wait([outcome], _POLL).done:
                self._check_alive(addresses)
            return outcome.result()
        except worker.PartFailedError as failure:
            raise failure.args[0] from None
        except worker.StateLostError as error:
            self.epoch += 1
            raise UnavailableError(located(f"the task {error} has been restarted. {_WAY_OUT}")) from None
        except KilledWorker as error:
            self._last_heard = 0.0
            _report_lost([d for d, address in addresses.items() if address == error.last_worker.address], "has died")
        except (OSError, concurrent.futures.CancelledError):
            time.sleep(_POLL)
            self._check_alive(addresses)
            raise
        finally:
            outcome.cancel()

    def _check_alive(self, addresses: dict[str, str]) -> None:
        self.refresh()
        if gone := [device for device, address in addresses.items() if self._addresses.get(device) != address]:
            _report_lost(gone, "has died")

    def close(self) -> None:
        if not self.is_closed and self.client.status == "running":
            with contextlib.suppress(OSError):
                self._in_time(self.client.run(worker.forget, self.owner, on_error="ignore", asynchronous=True))
        self.is_closed = True


def _report_lost(devices: Sequence[str], what: str) -> NoReturn:
    raise UnavailableError(located(f"the task {', '.join(map(short_name, devices))} {what}. {_WAY_OUT}")) from None

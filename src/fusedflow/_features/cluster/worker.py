"""What runs on a worker.

Parts and resident arrays are kept beside Dask's own data. Dask would compute a lost value again, which for a variable
means replaying its whole history.
"""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from distributed import get_worker

from fusedflow._base.devices import HERE
from fusedflow._compiler.parts import PartPlan
from fusedflow._ir.spec import Array
from fusedflow.errors import UnavailableError

#: The values that one message carries, by their numbers in the run.
Parcel = dict[int, Array]


@dataclass(frozen=True)
class Order:
    """Dask searches lists and dicts for futures, but takes this as it is."""

    #: The identity of the Cluster, and the task's name.
    owner: str
    task: str
    #: What the client no longer refers to.
    released: Sequence[str]
    #: The keys of the values that are already here.
    held: Mapping[int, str]
    #: The part to run, if any, and the numbers of its operands and results.
    part: str = ""
    sources: Sequence[int] = ()
    results: Sequence[int] = ()
    #: The results that are to stay, with their keys, and the values to send on.
    kept: Mapping[int, str] = field(default_factory=dict)
    sent: Sequence[int] = ()


@dataclass(frozen=True)
class Supplies:
    """What the client sends: its own values, and on first use the pickled part."""

    values: Parcel
    part: bytes = b""

    def __sizeof__(self) -> int:
        return len(self.part) + sum(array.nbytes for array in self.values.values())


class StateLostError(UnavailableError):
    """The worker is not the process that the client has been talking to."""


class PartFailedError(Exception):
    """It carries an op's error past Dask and asyncio, which give meanings of their own to some kinds."""


def _stores(worker: Any) -> dict[str, dict[str, Any]]:
    stores: dict[str, dict[str, Any]] = vars(worker).setdefault("fusedflow_stores", {})
    return stores


def carry_out(order: Order, supplies: Supplies, *parcels: Parcel) -> Parcel:
    worker = get_worker()
    store = _stores(worker).setdefault(order.owner, {})
    for key in order.released:
        store.pop(key, None)
    if supplies.part and order.part not in store:
        graph, fastmath = pickle.loads(supplies.part)
        store[order.part] = PartPlan(graph, HERE, fastmath)
    if not all(key in store for key in (*order.held.values(), *filter(None, [order.part]))):
        raise StateLostError(order.task)
    values = {number: store[key] for number, key in order.held.items()} | supplies.values
    for parcel in parcels:
        values |= parcel
    if order.part:
        try:
            results = store[order.part](worker.state.nthreads, *(values[number] for number in order.sources))
        except Exception as error:
            error.add_note(f"  on the task {order.task}")
            raise PartFailedError(error, order.task) from error
        values.update(zip(order.results, results, strict=True))
    store.update({key: values[number] for number, key in order.kept.items()})
    return {number: values[number] for number in order.sent}


def pick(parcel: Parcel, numbers: frozenset[int]) -> Parcel:
    return {number: parcel[number] for number in numbers}


def forget(owner: str, dask_worker: Any) -> None:
    _stores(dask_worker).pop(owner, None)

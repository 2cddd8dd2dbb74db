"""Running a placed graph: a Dask task for each remote part, which gets its operands from whoever has them."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from fusedflow._base.devices import HERE, is_local, short_name
from fusedflow._compiler.parts import LocalPlan, Values
from fusedflow._compiler.passes.partitioning import Part
from fusedflow._compiler.placed import Placed
from fusedflow._features.cluster import worker
from fusedflow._features.cluster.link import Claim, Link
from fusedflow._features.cluster.pickling import pickled
from fusedflow._ir.graph import Value
from fusedflow._ir.resident import Resident
from fusedflow._ir.spec import Array, Spec

# Sending a worker this many bytes that it does not need takes about as long as a task to leave them out.
_WORTH_PICKING = 1 << 20


class RemoteArray(Resident):
    def __init__(self, cluster: Any, device: str, spec: Spec) -> None:
        super().__init__(*spec, device)
        self.cluster, self.claim = cluster, Claim(cluster._link, device)

    def host(self) -> Array:
        link: Link = self.cluster._link
        addresses = link.addresses([self.device])
        sending = link.submit(self.device, addresses, worker.Supplies({}), (), held={0: self.claim.key}, sent=[0])
        try:
            return np.array(link.gather([sending], addresses)[0][0], order="C")
        finally:
            sending.release()


class ClusterPlan(LocalPlan):
    def __init__(self, cluster: Any, placed: Placed, fastmath: bool) -> None:
        super().__init__(placed, fastmath)
        self.cluster, self.fastmath = cluster, fastmath
        self.devices = sorted(device for device in placed.devices if not is_local(device))
        self.claims = {part: Claim(cluster._link, part.device) for part in placed.parts if not is_local(part.device)}
        #: Each part, with the worker and the epoch in which it is known to have arrived.
        self.registered: dict[Part, tuple[str, int]] = {}
        self.homes = dict(zip(placed.inputs, placed.homes, strict=True))
        self.maker = {value: part for part in placed.parts for value in part.results}
        self.numbers = {value: number for number, value in enumerate([*placed.inputs, *self.maker])}
        outputs = list(zip(placed.outputs, placed.destinations, strict=True))
        self.fetched = [value for value, device in outputs if is_local(device)]
        self.kept = {value for value, device in outputs if not is_local(device)}
        self.sent = {*self.fetched, *(value for part in placed.parts for value in part.sources)}
        self._last = set(placed.parts) - {first for part in placed.parts for first in part.after}
        self._order = _remote_first(placed.parts)

    def __call__(self, threads: int, *inputs: Any) -> Sequence[Any]:
        values = Values(self._placed, inputs)
        with contextlib.closing(_Step(self, values)) as step:
            for part in self._order:
                if is_local(part.device):
                    step.fetch(part.sources, part.after)
                    self._run(part, values, threads)
                else:
                    step.start(part)
            step.fetch(self.fetched, self._last)
            self.registered.update(step.registering)
            outputs = zip(self._placed.outputs, self._placed.destinations, strict=True)
            return [values.output(value, to) if is_local(to) else step.kept[value] for value, to in outputs]


def _remote_first(parts: Sequence[Part]) -> list[Part]:
    """The client waits for each of its own parts, so it first starts whatever does not depend on that part."""
    barrier: dict[Part, int] = {}
    for place, part in enumerate(parts):
        barrier[part] = place if is_local(part.device) else max((barrier[first] for first in part.after), default=-1)
    return sorted(parts, key=barrier.__getitem__)


class _Step:
    """The messages of one run."""

    def __init__(self, plan: ClusterPlan, values: Values) -> None:
        self._plan, self._values, self._link = plan, values, plan.cluster._link
        self._addresses = self._link.addresses(plan.devices)
        self._inputs = dict(values.made)
        self._futures: dict[Hashable, Any] = {}
        self._arrived: set[Value] = set()
        self.kept: dict[Value, RemoteArray] = {}
        self.registering: dict[Part, tuple[str, int]] = {}

    def start(self, part: Part) -> None:
        plan, values, numbers = self._plan, self._values, self._plan.numbers
        held, own, elsewhere = {}, {}, []
        for value in part.sources:
            if (home := self._home(value)) == part.device and value not in plan.maker:
                held[numbers[value]] = self._inputs[value].claim.key
            elif is_local(home):
                own[numbers[value]] = values.on(value, HERE)
            else:
                elsewhere.append(value)
        self.registering[part] = self._addresses[part.device], self._link.epoch
        is_known = plan.registered.get(part) == self.registering[part]
        code = b"" if is_known else pickled(part.graph, plan.fastmath, short_name(part.device))
        kept = {
            value: RemoteArray(plan.cluster, part.device, value.spec) for value in part.results if value in plan.kept
        }
        self.kept.update(kept)
        self._futures[part] = self._link.submit(
            part.device,
            self._addresses,
            worker.Supplies(own, code),
            self._parcels(elsewhere, part.after, part.device),
            held=held,
            part=plan.claims[part].key,
            sources=[numbers[value] for value in part.sources],
            results=[numbers[value] for value in part.results],
            kept={numbers[value]: array.claim.key for value, array in kept.items()},
            sent=[numbers[value] for value in part.results if value in plan.sent],
        )

    def fetch(self, wanted: Iterable[Value], after: Iterable[Part]) -> None:
        """Brings values to the client, and waits for parts."""
        missing = [value for value in wanted if not is_local(self._home(value)) and value not in self._arrived]
        if futures := self._parcels(missing, after, HERE):
            found = {n: array for parcel in self._link.gather(futures, self._addresses) for n, array in parcel.items()}
            # What Dask hands over may be read-only, or with workers in this process their own memory.
            self._values.made.update({value: np.array(found[self._plan.numbers[value]]) for value in missing})
            self._arrived.update(missing)

    def close(self) -> None:
        """Dask keeps a failed task's error while its future lives, and the error's traceback keeps this step."""
        for future in self._futures.values():
            future.release()
        self.kept.clear()

    def _home(self, value: Value) -> str:
        return self._plan.maker[value].device if value in self._plan.maker else self._plan.homes[value]

    def _parcels(self, wanted: Iterable[Value], after: Iterable[Part], receiver: str) -> list[Any]:
        """Futures that hold these remote values, and are done only when these parts are."""
        by_sender: dict[Part | str, set[Value]] = defaultdict(set, {p: set() for p in after if not is_local(p.device)})
        for value in wanted:
            by_sender[self._plan.maker.get(value) or self._plan.homes[value]].add(value)
        return [self._parcel(sender, frozenset(values), receiver) for sender, values in by_sender.items()]

    def _parcel(self, sender: Part | str, values: frozenset[Value], receiver: str) -> Any:
        plan, link = self._plan, self._link
        if isinstance(sender, Part):
            extra = sum(value.spec.nbytes for value in sender.results if value in plan.sent and value not in values)
            if receiver == sender.device or extra <= (0 if receiver == HERE else _WORTH_PICKING):
                return self._futures[sender]
        if (sender, values) not in self._futures:
            if isinstance(sender, Part):
                numbers = frozenset(plan.numbers[value] for value in values)
                future = link.pinned(self._addresses[sender.device], worker.pick, self._futures[sender], numbers)
            else:
                held = {plan.numbers[value]: self._inputs[value].claim.key for value in values}
                future = link.submit(sender, self._addresses, worker.Supplies({}), (), held=held, sent=list(held))
            self._futures[sender, values] = future
        return self._futures[sender, values]

"""Runs costly steps concurrently, if they are independent.

The steps are split into chains, each of which is a straight-line plan. A multithreaded kernel already fills the cores,
so only single-threaded work counts in deciding whether to do this.
"""

import contextvars
import heapq
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from fusedflow._base.sizes import later
from fusedflow._compiler.fusion.nests import Buffer
from fusedflow._compiler.fusion.program import Program, ProgramStep
from fusedflow._ir.spec import Array

#: `plan(threads, *inputs)` gives the outputs.
Plan = Callable[..., Sequence[Array]]

# In the units of `Nest.cost`, this is about half a millisecond, or several times what starting a thread takes.
_MIN_SAVED_WORK = 5_000_000


def gains_from_overlap(program: Program, serial_work: Mapping[ProgramStep, int]) -> bool:
    """Whether enough of the single-threaded work lies off the critical path."""
    finish: dict[ProgramStep, int] = {}
    for step in program.steps:
        finish[step] = serial_work[step] + max((finish[first] for first in program.after[step]), default=0)
    return sum(serial_work.values()) - max(finish.values(), default=0) >= _MIN_SAVED_WORK


@dataclass
class _Chain:
    steps: list[ProgramStep] = field(default_factory=list)
    inputs: list[Buffer] = field(default_factory=list)
    outputs: list[Buffer] = field(default_factory=list)
    #: How many chains it waits for, and the indices of the chains that wait for it.
    waits: int = 0
    followers: list[int] = field(default_factory=list)


def _split_into_chains(program: Program) -> list[_Chain]:
    followers = Counter(first for step in program.steps for first in program.after[step])
    chains: list[_Chain] = []
    number: dict[ProgramStep, int] = {}
    for step in program.steps:
        awaited = {number[first] for first in program.after[step]}
        if (
            len(awaited) == 1
            and (last := chains[min(awaited)].steps[-1]) in program.after[step]
            and not (followers[last] > 1 or chains[min(awaited)].followers)
        ):
            number[step] = min(awaited)
        else:
            number[step] = len(chains)
            chains.append(_Chain(waits=len(awaited)))
            for first in awaited:
                chains[first].followers.append(number[step])
        chains[number[step]].steps.append(step)

    users: dict[Buffer, set[int]] = defaultdict(set)
    writers: dict[Buffer, dict[int, None]] = defaultdict(dict)
    for step in program.steps:
        for buffer in (*step.inputs, *step.outputs):
            users[buffer].add(number[step])
        for buffer in step.outputs:
            writers[buffer][number[step]] = None
    given, returned = set(program.inputs), set(program.outputs)
    for buffer, numbers in users.items():
        for writer in writers[buffer] if len(numbers) > 1 or buffer in returned else ():
            chains[writer].outputs.append(buffer)
        if buffer not in program.constants:
            for user in numbers - set([] if buffer in given else list(writers[buffer])[:1]):
                chains[user].inputs.append(buffer)
    return chains


def overlapped_plan(program: Program, straight_line: Callable[[Program], Plan]) -> Plan:
    chains = _split_into_chains(program)
    plans = tuple(straight_line(Program(s.inputs, program.constants, s.steps, s.outputs, {})) for s in chains)
    for chain in chains:
        chain.steps = []
    return later(OverlappedPlan, program.inputs, program.outputs, chains, plans)


class OverlappedPlan:
    def __init__(
        self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], chains: Sequence[_Chain], plans: Sequence[Plan]
    ) -> None:
        self.inputs, self.outputs, self.chains, self.plans = inputs, outputs, chains, plans
        self.uses = Counter([*outputs, *(buffer for chain in chains for buffer in chain.inputs)])

    def __call__(self, threads: int, *inputs: Array) -> Sequence[Array]:
        run = _Run(self, threads, inputs)
        try:
            run.work()
            with run.changed:
                run.changed.wait_for(lambda: not run.workers)
        except BaseException as interruption:
            run.errors.append(interruption)  # Tells the other threads to start nothing more.
            raise
        if run.errors:
            raise run.errors[0]
        return [run.arrays.pop(buffer) for buffer in self.outputs]


class _Run:
    """The state of one call."""

    def __init__(self, plan: OverlappedPlan, threads: int, inputs: Sequence[Array]) -> None:
        self._plan, self._threads = plan, threads
        self.arrays = dict(zip(plan.inputs, inputs, strict=True))
        self._uses = plan.uses.copy()
        self._waits = [chain.waits for chain in plan.chains]
        self._ready = [number for number, waits in enumerate(self._waits) if not waits]
        self.errors: list[BaseException] = []
        self.workers = 1
        self.changed = threading.Condition()

    def work(self) -> None:
        finished = None
        while (finished := self._next(finished)) is not None:
            chain = self._plan.chains[finished]
            try:
                results = self._plan.plans[finished](self._threads, *[self.arrays[buffer] for buffer in chain.inputs])
                self.arrays.update(zip(chain.outputs, results, strict=True))
                del results
            except Exception as error:
                self.errors.append(error)

    def _next(self, finished: int | None) -> int | None:
        """Takes the earliest chain that is ready, and starts one more thread if another is ready too."""
        with self.changed:
            if finished is not None and not self.errors:
                self._release(self._plan.chains[finished])
            if self.errors or not self._ready:
                self.workers -= 1
                self.changed.notify()
                return None
            taken = heapq.heappop(self._ready)
            wants_help = bool(self._ready) and self.workers < self._threads
            self.workers += wants_help
        if wants_help:
            threading.Thread(target=contextvars.copy_context().run, args=(self.work,), daemon=True).start()
        return taken

    def _release(self, chain: _Chain) -> None:
        for buffer in chain.inputs:
            self._uses[buffer] -= 1
            if not self._uses[buffer]:
                del self.arrays[buffer]
        for follower in chain.followers:
            self._waits[follower] -= 1
            if not self._waits[follower]:
                heapq.heappush(self._ready, follower)

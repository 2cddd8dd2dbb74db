"""Whether code is worth compiling, and worth capturing again. Times are estimates in microseconds.

Nothing here reads a clock, so a program takes the same path, and rounds in the same way, on every run.
"""

from collections import Counter
from collections.abc import Sequence

from fusedflow._base.walks import postorder
from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.control.loop_ops import AT_MOST_ONCE, PYTHON_LOOP
from fusedflow._frontend.tracing.predicates import MOVE
from fusedflow._frontend.tracing.tensor import traced_value
from fusedflow._ir.graph import Node, Value
from fusedflow._ir.op import Call, Elementwise, Overwrite, Reduction
from fusedflow._ir.properties import alias_chain, bodies, is_fused, is_view, node_cost
from fusedflow._ir.structural import view_base
from fusedflow._jit.checks import checks_in

# What NumPy takes for a call on arrays, for one on scalars, and for each element of a cheap op.
_ARRAY_CALL, _SCALAR_CALL, _ELEMENT = 0.6, 0.06, 0.0006
# What NumPy takes to prepare a call of LAPACK or its like.
_LIBRARY_CALL = 2.5
# What a region takes beside its kernels, what each array adds, and what a step that NumPy runs for it adds.
_REGION, _OPERAND, _NUMPY_STEP = 7.0, 0.4, 5.0
# The guess for a number of trips that is not known.
_MANY_TRIPS = 1000
_CAPTURE, _EAGER_OP = 5000.0, 30.0
# What a function may spend on capturing and compiling its regions at first, and what is added now and then.
_ALLOWANCE, _TOP_UP = 1e6, 3e5
#: Code for one way through some branches fuses across them, so this many ways may get their own.
MOST_WAYS = 4
# The share of compiling's saving that a standby loses, and the calls that it always serves for one way.
_STANDBY_LOSS, _LEAST_PATIENCE = 0.2, 3
_MOST_COUNTED = 64


def _elements(node: Node) -> int:
    if isinstance(node.op.kind, Overwrite | Reduction):
        return node.inputs[isinstance(node.op.kind, Overwrite)].spec.size
    return node.specs[0].size


def _computations(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if node.inputs and not is_view(node) and not node.op.marker]


def _saving(node: Node) -> float:
    if node.op is PYTHON_LOOP or node.op is AT_MOST_ONCE:
        trips = (
            node.attrs.get("steps") or min(node.attrs.get("most_steps") or _MANY_TRIPS, _MANY_TRIPS)
            if node.attrs["repeats"]
            else 1
        )
        return trips * _saving_of_trip(node)
    if node.op is MOVE:
        return 0
    if node.op.effectful or bodies(node):  # Called from Python, control flow is traced each time.
        return _CAPTURE if bodies(node) else 0
    if not is_fused(node) and not _needs_python(node):
        return _ARRAY_CALL if node.op.simplify or node.op.kind else _LIBRARY_CALL
    if not is_fused(node):
        return -_NUMPY_STEP
    if _elements(node) == 1:
        return _SCALAR_CALL
    if all(view_base(value).spec.size == 1 for value in node.inputs):
        return 0
    weight = 1 + node_cost(node) / 20 if isinstance(node.op.kind, Elementwise) else 1
    return _ARRAY_CALL + _ELEMENT * _elements(node) * weight


def _needs_python(node: Node) -> bool:
    """Whether NumPy runs a node, or one within it."""
    if bodies(node):
        return any(_needs_python(inner) for body in bodies(node).values() for inner in _computations(body.nodes))
    return not is_fused(node) and not (node.op.simplify or node.op.expand or isinstance(node.op.kind, Call))


def _saving_of_trip(loop: Node) -> float:
    nodes = _computations(loop.attrs["body"].nodes)
    # If NumPy runs any of it, Python runs the loop, and launches a kernel before and after each such step.
    steps = sum(map(_needs_python, nodes))
    return sum(map(_saving, nodes)) - (_REGION * (1 + steps) / 2 if steps else 0)


def is_worthwhile(loop: Node) -> bool:
    return _saving_of_trip(loop) > 0


def _written(capture: Capture) -> list[Value]:
    return [traced_value(input.tensor) for input in capture.inputs.all if input.tensor._cell.is_written]


def checks_follow_writes(capture: Capture, written: Sequence[Value]) -> bool:
    """Whether something that may fail needs the new contents of an input, which then needs a backup."""
    writers = {value.node for last in written for value in alias_chain(last) if value.node.inputs}
    checks = checks_in(capture.trace.nodes) if writers else []
    return not writers.isdisjoint(postorder(checks, Node.dependencies))


def saving(capture: Capture, written: Sequence[Value] | None = None) -> float:
    """What Python would spend on the code so far that its kernels do not."""
    written = _written(capture) if written is None else written
    copied = sum(value.spec.size for value in written) if checks_follow_writes(capture, written) else 0
    # Called from Python, a transform is captured each time, and a tape takes each operation by itself.
    transforms = _EAGER_OP * len(capture.trace.nodes) if capture.uses_transforms else 0
    return sum(map(_saving, _computations(capture.trace.nodes))) + transforms - 2 * _ELEMENT * copied


def overhead(nodes: Sequence[Node], operands: int) -> float:
    """What a region costs, with the one pass over its data that any kernel makes."""
    largest = max((_elements(node) for node in _computations(nodes) if is_fused(node)), default=0)
    return _REGION + _OPERAND * operands + 1.1 * _ELEMENT * largest


def why_slower_than_python(capture: Capture) -> str:
    """Why a function that can be captured whole should not be, or "" if it should."""
    nodes = _computations(capture.trace.nodes)
    if (
        capture.tensor_typed
        or any(node.op.effectful for node in capture.trace.effects)
        or capture.trace.variables_used
        or any(n.device for n in nodes)
    ):
        return ""
    is_plain = not nodes and len(capture.prologue.lines) > 100 and not capture.inputs.all
    return "it only computes with Python's numbers" if is_plain else ""


def capture_time(capture: Capture) -> float:
    return 500 + 3 * capture.instructions + 50 * len(capture.trace.all_nodes) + 20 * len(capture.prologue.lines)


def compile_time(capture: Capture) -> float:
    """Estimates the time to compile a capture whose kernels are not in the cache."""
    return 30_000 + 800 * capture.size


class ColdWays:
    """The last guard of a standby. It admits each way until that has lost about what code of its own would cost.

    A way is the values of the numbers that the standby has opened.
    """

    def __init__(self, special: Capture, gain: float, own_way: tuple[int, ...]) -> None:
        self._history, self._hot, self._calls = special.heap.history, {own_way}, Counter[tuple[int, ...]]()
        self._patience = max(compile_time(special) / max(_STANDBY_LOSS * gain, 1), _LEAST_PATIENCE)

    def __call__(self, *way: int) -> bool:
        if way not in self._hot and len(self._hot) < MOST_WAYS:
            if len(self._calls) > _MOST_COUNTED:
                self._calls.clear()
            self._calls[way] += 1
            if self._calls[way] > self._patience:
                self._hot.add(way)
                self._history.is_promoting = True
        return way not in self._hot


class Budget:
    """Bounds what one function spends on regions, so that no program makes a call much slower than it was."""

    def __init__(self) -> None:
        self.left, self._calls = _ALLOWANCE, 0

    def count_call(self) -> None:
        self._calls += 1
        if self._calls > 1 and not self._calls & (self._calls - 1):
            self.left = min(self.left + _TOP_UP, _ALLOWANCE)

    def earn(self, gain: float) -> None:
        """Gains are only estimates, so most of each is kept in hand."""
        self.left = min(self.left + gain / 4, _ALLOWANCE)


class Backoff:
    """Makes tries that come to nothing ever rarer."""

    def __init__(self, patience: int) -> None:
        self.failures, self._patience, self._earned = 0, patience, 0.0

    @property
    def is_exhausted(self) -> bool:
        return self.failures > self._patience

    def is_due(self) -> bool:
        """Whether to try. It counts as a failure until something makes up for it."""
        self.failures = count = self.failures + 1
        return count <= self._patience or not count & (count - 1)

    def forgive_most(self) -> None:
        """For a try that has cost a small part of what a capture does."""
        self.earn(0.95 * _CAPTURE)

    def earn(self, gain: float) -> None:
        """Once regions have saved what a capture costs, one failure is forgiven."""
        self._earned += gain
        if self._earned > _CAPTURE:
            self.failures = max(min(self.failures, self._patience) - 1, 0)
            self._earned = min(self._earned - _CAPTURE, _CAPTURE)

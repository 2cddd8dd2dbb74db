"""A loop with a small body as one kernel, which runs the body's nests one after another on one thread."""

import itertools

from fusedflow._compiler.fusion.kernels import Kernel, Repeat, in_sequence, without_dead_stores
from fusedflow._compiler.fusion.lowering import Lowering
from fusedflow._compiler.fusion.materialization import choose_cuts
from fusedflow._compiler.fusion.nests import Buffer, LoopStep, Nest, NumpyStep
from fusedflow._ir.spec import Array

# In points times `Nest.cost`. A step of more work gains more from threads than it loses to Python.
_MOST_WORK = 300_000
# Compile time, in the units of `Nest.cost`.
_MOST_CODE = 20_000


class TooLargeError(Exception):
    """The body must run as a plan of its own, for the reason given."""


def as_kernel(step: LoopStep, constants: dict[Buffer, Array]) -> Kernel:
    """The constants of the body are added to `constants`."""
    found: dict[Buffer, Array] = {}
    repeat = _repeat(step, found)
    if sum(nest.cost for nest in repeat.nests) > _MOST_CODE:
        raise TooLargeError("its body would be slow to compile as one kernel")
    outside = {*step.inputs, *found}
    inputs = tuple(dict.fromkeys(a.buffer for nest in repeat.nests for a in nest.reads if a.buffer in outside))
    constants.update({buffer: found[buffer] for buffer in inputs if buffer in found})
    return Kernel(
        (), (), (), (), inputs, step.outputs, frozenset(), (step.node,), ("a loop is a kernel of its own",), repeat
    )


def _repeat(step: LoopStep, constants: dict[Buffer, Array]) -> Repeat:
    body, carried = step.node.attrs["body"], {place: place for place in range(len(step.outputs))}
    lowering = Lowering(body, [*step.outputs, *step.inputs], choose_cuts(body, ())[0], carried, rebinds=False)
    constants.update(lowering.constants)
    for unit in reversed(lowering.units):
        if isinstance(unit, NumpyStep):
            raise TooLargeError(f"NumPy runs {unit.node.op.name} in its body")
    work = sum(unit.points * unit.cost for unit in lowering.units if isinstance(unit, Nest))
    if work > _MOST_WORK:
        raise TooLargeError("its body has enough work for several threads")

    parts: list[Nest | Repeat] = []
    needed = set(step.outputs)
    for _, run in itertools.groupby(reversed(lowering.units), type):
        units = list(run)
        nests = [unit for unit in reversed(units) if isinstance(unit, Nest)]
        parts[:0] = without_dead_stores(in_sequence(nests), needed, ())
        for inner in (unit for unit in units if isinstance(unit, LoopStep)):
            parts.insert(0, _repeat(inner, constants))
            needed.update(inner.inputs, inner.outputs)
    return Repeat(step.outputs[0], tuple(parts), work)

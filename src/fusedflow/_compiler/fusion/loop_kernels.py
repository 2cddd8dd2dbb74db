"""Fuses a loop with a small body into one kernel, which runs the body's nests in order on one thread."""

import itertools

from fusedflow._compiler.fusion.kernels import LoopKernel, SerialLoop, fuse_loop_body, without_dead_stores
from fusedflow._compiler.fusion.lowering import lower
from fusedflow._compiler.fusion.materialization import choose_materialized
from fusedflow._compiler.fusion.nests import Buffer, LoopStep, Nest, NotFused, NumpyStep
from fusedflow._ir.spec import Array

# The most work in one iteration, in points times `Nest.cost`. Above it, threads gain more than Python's overhead costs.
_MOST_WORK = 300_000
# The most code in the body, in the units of `Nest.cost`. This bounds compile time.
_MOST_CODE = 20_000


def make_loop_kernel(step: LoopStep, constants: dict[Buffer, Array]) -> LoopKernel | NotFused:
    """Fuses a loop into one kernel if it can, and then adds the constants of its body to `constants`."""
    found: dict[Buffer, Array] = {}
    loop = _serial_loop(step, found)
    if isinstance(loop, NotFused):
        return loop
    if sum(nest.cost for nest in loop.nests) > _MOST_CODE:
        return NotFused("its body would be slow to compile as one kernel")
    outside = {*step.inputs, *found}
    inputs = tuple(dict.fromkeys(a.buffer for nest in loop.nests for a in nest.reads if a.buffer in outside))
    constants.update({buffer: found[buffer] for buffer in inputs if buffer in found})
    reasons = ("a loop is a kernel of its own",)
    return LoopKernel(inputs=inputs, outputs=step.outputs, nodes=(step.node,), reasons=reasons, serial_loop=loop)


def _serial_loop(step: LoopStep, constants: dict[Buffer, Array]) -> SerialLoop | NotFused:
    body, carried = step.node.attrs["body"], {place: place for place in range(len(step.outputs))}
    lowered = lower(body, [*step.outputs, *step.inputs], choose_materialized(body, ())[0], carried, rebinds=False)
    constants.update(lowered.constants)
    for unit in reversed(lowered.units):
        if isinstance(unit, NumpyStep):
            return NotFused(f"NumPy runs {unit.node.op.name} in its body")
    work = sum(unit.points * unit.cost for unit in lowered.units if isinstance(unit, Nest))
    if work > _MOST_WORK:
        return NotFused("its body has enough work for several threads")

    parts: list[Nest | SerialLoop] = []
    needed = set(step.outputs)
    for _, run in itertools.groupby(reversed(lowered.units), type):
        units = list(run)
        nests = [unit for unit in reversed(units) if isinstance(unit, Nest)]
        parts[:0] = without_dead_stores(fuse_loop_body(nests), needed, ())
        for inner in (unit for unit in units if isinstance(unit, LoopStep)):
            if isinstance(nested := _serial_loop(inner, constants), NotFused):
                return nested
            parts.insert(0, nested)
            needed.update(inner.inputs, inner.outputs)
    return SerialLoop(step.outputs[0], tuple(parts), work)

"""Where the carries of a native loop live: in locals, in storage that is updated in place, or in a double buffer."""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from fusedflow._base.locations import Location
from fusedflow._compiler.loops.arrays import Array, Registers, Storage, Stored
from fusedflow._compiler.loops.builder import TINY, Builder
from fusedflow._compiler.loops.trees import ZERO, assign_together
from fusedflow._ir.graph import DataflowGraph, Node, Value
from fusedflow._ir.op import Elementwise, Gather, Loop, Overwrite
from fusedflow._ir.properties import is_view
from fusedflow._ir.statements import Assign, Block, Local


@dataclass
class Carry:
    start: Array
    #: The line that computes its next value.
    location: Location
    storage: Storage | None = None
    #: If true, each trip reads one half of the storage and writes the other, so that nothing is copied.
    is_double: bool = False
    #: Its elements or, for a double buffer, the number of the half that holds it.
    variables: list[Local] = field(default_factory=list)

    def declare(self, builder: Builder) -> None:
        builder.location = self.location
        self.variables = builder.declare(
            self.start.items if isinstance(self.start, Registers) else [ZERO][: self.is_double]
        )

    def current(self, builder: Builder) -> Array:
        values = list(map(builder.read, self.variables))
        if self.storage is None:
            return Registers(self.start.spec, values)
        return Stored(self.start.spec, replace(self.storage, half=values[0]) if self.is_double else self.storage)

    def target(self, current: Array) -> Storage | None:
        """The storage in which its next value belongs."""
        if isinstance(current, Stored) and self.is_double and current.storage.half is not None:
            return replace(current.storage, half=1 - current.storage.half)
        return self.storage

    def advance(self, current: Array, following: Array) -> Block:
        """The assignments that end a trip."""
        if self.storage is None and isinstance(following, Registers):
            return assign_together(self.variables, following.items)
        target = self.target(current)
        return [Assign(self.variables[0], target.half)] if self.is_double and target and target.half is not None else []


def accumulated(body: DataflowGraph) -> dict[Value, int]:
    """The sums that are the only use of the array that they replace, as in `total += row`, with its place in each."""
    uses = Counter([*body.outputs, *(value for node in body.nodes for value in node.inputs)])
    found = {}
    for parameter, output in zip(map(Value, body.inputs), body.outputs, strict=False):
        node = output.node
        is_sum = node.op.implements in (np.add, np.subtract) and isinstance(node.op.kind, Elementwise)
        if is_sum and parameter in node.inputs and uses[parameter] == 1 and output.spec.size > TINY:
            found[output] = node.inputs.index(parameter)
    return found


def is_indexed(graph: DataflowGraph, parameter: Node) -> bool:
    """Whether the graph may read or write an input's elements at places that are computed."""
    aliases = {Value(parameter)}
    for node in graph.nodes:
        kind = node.op.kind
        if isinstance(kind, Loop):
            body = node.attrs["body"]
            places = [place for place, value in enumerate(node.inputs) if value in aliases]
            if any(is_indexed(body, body.inputs[place]) for place in places):
                return True
            aliases.update(node.results[place] for place in places if place < len(node.specs))
        elif node.inputs[:1] and node.inputs[0] in aliases:
            if isinstance(kind, Gather) or (isinstance(kind, Overwrite) and node.inputs[2:]):
                return True
            if is_view(node) or isinstance(kind, Overwrite):
                aliases.add(Value(node))
    return False

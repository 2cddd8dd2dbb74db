"""Chooses which values are materialized, by a loop nest of their own. All others are inlined into their users.

A materialized value need not reach memory: nests whose loops are fused pass it in a register.
"""

from collections import defaultdict
from collections.abc import Container, Sequence

import numpy as np

from fusedflow._ir.graph import DataflowGraph, Node
from fusedflow._ir.op import Elementwise, Gather, Overwrite, Reduction, RunningTotal
from fusedflow._ir.properties import is_fused, is_view, node_cost, scalar_ops
from fusedflow._ir.structural import IOTA, uniform_constant, view_base

# This is about the cost of a store and a load, so recomputing a value that is no dearer loses nothing.
_CHEAP = 12
_READ = 2
_SLOW_IN_SCALARS = 24
# A nest's cost is capped, since LLVM's compile time grows faster than the length of a loop's body.
_LARGEST_NEST = 600


def choose_materialized(graph: DataflowGraph, recomputed: Container[Node]) -> tuple[set[Node], set[Node]]:
    """Returns the nodes to materialize, and the subset of them that was chosen only to save work.

    A node in `recomputed` is never chosen only to save work.
    """
    own_cost = {
        node: node_cost(node)
        for node in graph.nodes
        if isinstance(node.op.kind, Elementwise | Gather) and is_fused(node)
    }
    users: dict[Node, dict[Node, None]] = defaultdict(dict)
    needed = [*graph.outputs, *(value for node in graph.effects for value in node.results)]
    for node in graph.nodes:
        for value in node.inputs:
            users[value.node][node] = None
        needed += [value for first in node.control for value in first.results]
        if not is_view(node) and not is_fused(node):
            needed += node.inputs
        elif isinstance(node.op.kind, Gather):
            needed.append(node.inputs[0])
    forced = {view_base(value).node for value in needed}
    shared, broadcast = _reuse(graph, users)
    # A scatter or a running total may be scalar code, so a vector loop had better compute its costly operands.
    scatters = [node for node in graph.nodes if isinstance(node.op.kind, Overwrite) and node.inputs[2:]]
    scattered = {
        view_base(value).node for node in scatters for value in node.inputs[1:] if node.inputs[2].spec.size > 1
    }

    scattered |= {view_base(node.inputs[0]).node for node in graph.nodes if isinstance(node.op.kind, RunningTotal)}

    # Forward pass: a reused value is a candidate if it, and all that is inlined into it, is not cheap.
    candidates: set[Node] = set()
    inlined_cost: dict[Node, int] = {}
    branching: set[Node] = set()
    for node, own in own_cost.items():
        sources = [view_base(value).node for value in set(node.inputs) if uniform_constant(value) is None]
        total = own + sum(inlined_cost.get(source, _READ) for source in sources)
        is_dear = total > _CHEAP or _is_residual(node, sources)
        # A broadcast scalar is not recomputed, since it is hoisted out of the loop anyway.
        is_repeated = node in broadcast and node.specs[0].size > 1
        if scattered and (_may_branch(node) or any(s in branching and s in inlined_cost for s in sources)):
            branching.add(node)
        if node in scattered and (total > _SLOW_IN_SCALARS or node in branching):
            forced.add(node)
        elif node.op is IOTA:
            inlined_cost[node] = 0
        elif node not in recomputed and (is_repeated or (is_dear and (node in shared or node in broadcast))):
            candidates.add(node)
        elif node not in forced:
            inlined_cost[node] = total

    # Backward pass: a candidate stays inlined if all of its users are in one nest, and read it at the same index.
    materialized = set(forced)
    owner: dict[Node, tuple[Node, Node] | None] = {}  # The nest's root, and the last view on the path from it.
    size: dict[Node, int] = defaultdict(int)
    for node in reversed(graph.nodes):
        owners = {owner[user] for user in users[node]}
        found = owners.pop() if len(owners) == 1 else None
        if is_view(node):
            owner[node] = found and (found[0], node)
            continue
        if node in own_cost:
            is_full = found is not None and size[found[0]] + own_cost[node] > _LARGEST_NEST
            if is_full or (node in candidates and (found is None or node in broadcast)):
                materialized.add(node)
        owner[node] = found = (node, node) if node in materialized or node not in own_cost else found
        if found:
            size[found[0]] += own_cost.get(node, 0) + 1
    return materialized, (materialized & candidates) - forced


def _is_residual(node: Node, sources: Sequence[Node]) -> bool:
    """Whether it adds a reduction's result to an array. Inlined, each layer of a model would lengthen the next."""
    whole = [source for source in sources if source.specs[0].size == node.specs[0].size]
    return node.op.implements is np.add and len(whole) > 1 and any(isinstance(s.op.kind, Reduction) for s in whole)


def _may_branch(node: Node) -> bool:
    """In scalar code LLVM chooses between floats by a branch, which is mispredicted half of the time."""
    is_float = isinstance(node.op.kind, Elementwise) and node.specs[0].dtype.kind == "f"
    return is_float and not scalar_ops(node).isdisjoint(("select", "call"))


def _reuse(graph: DataflowGraph, users: dict[Node, dict[Node, None]]) -> tuple[set[Node], set[Node]]:
    """Returns the nodes that have several users, and the nodes that are broadcast. Both look through views."""
    shared: set[Node] = set()
    broadcast: set[Node] = set()
    for node in reversed(graph.nodes):
        views = [user for user in users[node] if is_view(user)]
        if len(users[node]) > 1 or any(view in shared for view in views):
            shared.add(node)
        if any(view in broadcast or view.specs[0].size > view.inputs[0].spec.size for view in views):
            broadcast.add(node)
    return shared, broadcast

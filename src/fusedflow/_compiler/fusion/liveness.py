"""Liveness analysis for in-place updates: what still needs an array's old contents when a node overwrites it."""

from collections import defaultdict
from collections.abc import Container

from fusedflow._base.walks import postorder
from fusedflow._ir.graph import DataflowGraph, Node, Value


class Liveness:
    def __init__(self, graph: DataflowGraph) -> None:
        self._order = {node: place for place, node in enumerate(graph.nodes)}
        self._outputs = set(graph.outputs)
        self._users: dict[Value, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for value in node.inputs:
                self._users[value].append(node)

    def needed_after(self, value: Value, writer: Node, stored: Container[Value]) -> list[Value]:
        """Returns the values that are live after `writer`, among `value` and the unstored values computed from it."""
        now = self._order[writer]

        def is_needed(item: Value) -> bool:
            return item in self._outputs or any(self._order[user] > now for user in self._users[item])

        def unstored_users(item: Value) -> list[Value]:
            users = () if is_needed(item) else self._users[item]
            return [Value(user) for user in users if user is not writer and user.specs and Value(user) not in stored]

        return list(filter(is_needed, postorder([value], unstored_users)))

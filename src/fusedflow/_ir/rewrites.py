"""Named algebraic rewrites, which the built-in ops and plugins register alike."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from fusedflow._ir.graph import Node, Value


@dataclass(frozen=True, eq=False)
class Rewrite:
    name: str
    #: The names of the ops whose nodes it may replace.
    roots: tuple[str, ...]
    #: Gives the value that replaces a node's one result, or None if the node does not match.
    rule: Callable[[Node], Value | None]
    #: If true, it is matched against the graph as it was written, before any op is folded or simplified.
    is_early: bool = False


#: How many nodes the graph passes have removed for each cause, and how often each rewrite has fired.
Tally = Mapping[str | Rewrite, int]


@dataclass
class Rewrites:
    by_root: dict[str, tuple[Rewrite, ...]] = field(default_factory=dict)
    #: Loads the plugins that must be there before any graph is optimized. Importing `fusedflow` binds it.
    discover: Callable[[], None] = lambda: None

    def all(self) -> dict[str, Rewrite]:
        return {rewrite.name: rewrite for rewrites in self.by_root.values() for rewrite in rewrites}

    def add(self, rewrite: Rewrite) -> None:
        for root in rewrite.roots:
            self.by_root[root] = tuple(dict.fromkeys([*self.by_root.get(root, ()), rewrite]))

    def remove(self, rewrite: Rewrite) -> None:
        for root in rewrite.roots:
            self.by_root[root] = tuple(other for other in self.by_root[root] if other is not rewrite)


REWRITES = Rewrites()

"""The cost model of fusion. It weighs arithmetic against the traffic that computing a value again would save."""

from typing import NamedTuple

# Writing a byte and reading it back, in operations on one vector: in a core's own cache, the shared one, and memory.
# `make decisions` checks them.
_IN_OWN, _IN_SHARED, _IN_MEMORY = 3 / 16, 3 / 4, 3 / 2


class Machine(NamedTuple):
    vector_bytes: int
    #: The bytes of a core's first cache, of the largest that it has to itself, and of the one that it shares.
    first_cache: int
    own_cache: int
    shared_cache: int
    is_cpu: bool = True

    def cost_of_storing(self, nbytes: int) -> float:
        """The `Nest.cost` that takes as long as writing an element of such an array, and reading it back."""
        each = _IN_OWN if nbytes <= self.own_cache else _IN_SHARED if nbytes <= self.shared_cache else _IN_MEMORY
        return each * self.vector_bytes


#: A GPU has as much arithmetic for each byte as the widest CPU whose arrays are all in memory.
GPU = Machine(64, 1 << 15, 1 << 20, 0, is_cpu=False)

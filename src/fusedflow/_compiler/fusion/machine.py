"""The cost model of fusion. It weighs arithmetic against the traffic that computing a value again would save."""

from typing import NamedTuple

# Storing a vector and loading it again, in `Nest.cost`. `make decisions` checks this and the next.
_IN_OWN = 12
# What each of its bytes adds to that, if it goes to the shared cache, or to memory.
_TO_SHARED, _TO_MEMORY = 9 / 16, 21 / 16
_SHARING_CORES = 32


class Machine(NamedTuple):
    vector_bytes: int
    #: The bytes of a core's first cache, of the largest that it has to itself, and of the one that it shares.
    first_cache: int
    own_cache: int
    shared_cache: int
    is_cpu: bool = True

    @property
    def near_cache(self) -> int:
        """The bytes that a tile may take. A core with a small cache can also count on a slice of the shared one."""
        return max(self.own_cache, self.shared_cache // _SHARING_CORES)

    def cost_of_storing(self, nbytes: int) -> float:
        """The `Nest.cost` that takes as long as writing an element of such an array, and reading it back."""
        each = 0 if nbytes <= self.own_cache else _TO_SHARED if nbytes <= self.shared_cache else _TO_MEMORY
        return _IN_OWN + each * self.vector_bytes


#: A GPU has as much arithmetic for each byte as the widest CPU whose arrays are all in memory.
GPU = Machine(64, 1 << 15, 1 << 20, 0, is_cpu=False)

"""Back ends: they turn kernels into machine code. Only they import Numba, and only to compile."""

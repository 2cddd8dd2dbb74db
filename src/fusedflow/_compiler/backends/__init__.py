"""The back ends turn kernels into machine code. No other package imports Numba, and they do so only to compile."""

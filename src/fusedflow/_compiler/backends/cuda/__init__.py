"""The CUDA back end: a schedule for blocks of threads, its `numba.cuda` source, and the drivers that launch it."""

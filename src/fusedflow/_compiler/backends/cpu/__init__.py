"""The CPU back end: tiles, vector loops, LLVM code through Numba, and the launcher that shares out chunks."""

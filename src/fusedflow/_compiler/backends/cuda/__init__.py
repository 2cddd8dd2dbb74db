"""The CUDA back end: a schedule for blocks of threads, its source and NVVM IR, and the drivers that launch it."""

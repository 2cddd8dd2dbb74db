"""The CPU back end: tiling, vectorisation, LLVM code generation, and the launcher that gives chunks to threads."""

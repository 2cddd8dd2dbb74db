"""Derivatives and `vmap`, as ordinary Tensor code. Nothing here compiles: `_jit/` wraps it for that."""

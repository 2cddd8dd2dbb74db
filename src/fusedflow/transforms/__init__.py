"""Derivatives and `vmap`, as ordinary Tensor code. Nothing here compiles: `functions/` wraps it for that."""

"""Differentiation and `vmap`, written as ordinary Tensor code. `_jit/` wraps these functions to compile them."""

"""Tensors and variables, and the traces and tapes that record operations on them."""

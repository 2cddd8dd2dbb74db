"""Tensors, and the recording of what is done to them."""

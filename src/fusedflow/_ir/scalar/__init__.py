"""Scalar expressions over a few primitives, and the mathematics written in them."""

"""Scalar expressions over a few primitives, and the mathematical functions that are written in them."""

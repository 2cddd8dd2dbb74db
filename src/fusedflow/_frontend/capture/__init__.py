"""Capture: interprets ordinary Python on stand-ins, with no effects, and records what it reads and writes."""

from fusedflow._frontend.capture import attributes, calls, complexes, consumers, instructions, lists, ragged_functions  # noqa: F401 (they register their handlers)

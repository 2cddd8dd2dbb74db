"""Capture: interprets ordinary Python on stand-ins, with no effects, and records what it reads and writes."""

from fusedflow._frontend.capture import attributes, calls, instructions  # noqa: F401 (they register their handlers)

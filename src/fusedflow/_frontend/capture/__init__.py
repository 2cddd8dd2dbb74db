"""Capture: interprets ordinary Python on stand-ins, with no effects, and records what it reads and writes."""

from fusedflow._frontend.capture import (  # noqa: F401 (they register their handlers)
    attributes,
    calls,
    complex_math,
    complexes,
    consumers,
    draws,
    eigenvalues,
    index_tricks,
    instructions,
    list_calls,
    ragged_functions,
    ragged_ordering,
    sizes,
)

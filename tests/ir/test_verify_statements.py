"""The statement verifier and printer, on trees with one planted fault each."""

import re

import numpy as np
import pytest

from fusedflow._ir import debug
from fusedflow._ir.listing import list_statements
from fusedflow._ir.scalar.expr import BOOL, INT64, Expr, literal, unknown
from fusedflow._ir.statements import (
    Assign,
    AtomicAdd,
    Barrier,
    For,
    If,
    InterleavedStore,
    Let,
    Local,
    Memory,
    Poll,
    Prefetch,
    PrefetchAhead,
    Store,
    While,
    argument,
    new_index,
)

FLOAT = np.dtype(np.float64)
ZERO, ONE, TRUE, N = literal(0, INT64), literal(1, FLOAT), literal(True, BOOL), argument("n")
ARRAY, TOTAL, INDEX = Memory(FLOAT, 2), Local(FLOAT), new_index()
ELEMENT = ARRAY[INDEX]

FAULTS = [
    ("Let 0: a local is used outside its scope", [Let(TOTAL.value)]),
    ("Assign 0: a local is used outside its scope", [Assign(TOTAL, TOTAL.value + 1)]),
    ("Let 1: a local is used outside its scope", [If(TRUE, [Assign(TOTAL, ONE)]), Let(TOTAL.value)]),
    ("PrefetchAhead 0: a local is used outside its scope", [PrefetchAhead(ARRAY, Local(INT64), 1.0)]),
    ("Let 1: a loop index is used outside its loop", [For(INDEX, ZERO, N, [Let(ELEMENT)]), Let(ELEMENT)]),
    ("For 0: a loop index is used outside its loop", [For(INDEX, ZERO, INDEX, [])]),
    ("a loop index is used outside its loop", [Store(Memory(FLOAT, 1, INDEX), ZERO, ONE)]),
    ("For 0 > For 0: an enclosing loop has the same index", [For(INDEX, ZERO, N, [For(INDEX, ZERO, N, [])])]),
    ("the counter is argument, not an index", [For(N, ZERO, N, [])]),
    ("the start is float64, not int64", [For(INDEX, ONE, N, [])]),
    ("the stop is float64, not int64", [For(INDEX, ZERO, ONE, [])]),
    ("the step is float64, not int64", [For(INDEX, ZERO, N, [], ONE)]),
    ("the step is 0, which is not positive", [For(INDEX, ZERO, N, [], 0)]),
    ("the loop has 0 lanes", [For(INDEX, ZERO, N, [], lanes=0)]),
    ("the assigned value is int64, not float64", [Assign(TOTAL, ZERO)]),
    ("the stored value is int64, not float64", [Store(ARRAY, ZERO, ZERO)]),
    ("the stored value is int64, not float64", [InterleavedStore(ARRAY, ZERO, [ONE, ZERO])]),
    ("the stored value is int64, not float64", [AtomicAdd(ARRAY, ZERO, ZERO)]),
    ("the non-temporal flag is int64, not bool", [Store(ARRAY, ZERO, ONE, N)]),
    ("the index is float64, not int64", [Prefetch(ARRAY, ONE)]),
    ("the offset is float64, not int64", [Let(Memory(FLOAT, 1, ONE)[ZERO])]),
    ("the loaded value is int64, not float64", [Let(Expr("load", (ZERO,), INT64, ARRAY))]),
    ("If 0: the condition is int64, not bool", [If(N, [])]),
    ("While 0: the condition is int64, not bool", [While(N, [])]),
    ("the count is float64, not int64", [Poll(ONE)]),
    ("the condition of select is int64, not bool", [Let(Expr("select", (N, ONE, ONE), FLOAT))]),
    ("an operand of select is int64, not float64", [Let(Expr("select", (TRUE, ONE, N), FLOAT))]),
    ("an operand of add is int64, not float64", [Let(Expr("add", (ONE, N), FLOAT))]),
    ("an operand of lt is int64, not float64", [Let(Expr("lt", (ONE, N), BOOL))]),
    ("the result of lt is int64, not bool", [Let(Expr("lt", (N, N), INT64))]),
    ("a bitcast from float64 to int32 changes the width", [Let(ONE.view(np.int32))]),
    ("unknown expression has not been lowered", [Let(unknown(FLOAT))]),
    ("it is not a statement", [ONE]),
]


@pytest.fixture(autouse=True)
def verifying(monkeypatch):
    monkeypatch.setattr(debug, "VERIFY", True)


@pytest.mark.parametrize(("message", "statements"), FAULTS)
def test_a_fault_is_reported_with_its_stage_and_can_be_printed(message, statements):
    with pytest.raises(
        debug.VerificationError, match=rf"^invalid statement tree after my_pass:\n.*{re.escape(message)}"
    ):
        debug.check_statements("my_pass", statements)
    list_statements(statements)


def test_a_valid_tree_passes_and_is_listed_with_the_statements_of_a_gpu():
    loop = For(INDEX, ZERO, N, [Assign(TOTAL, TOTAL.value + ELEMENT)], argument("threads"))
    statements = [Assign(TOTAL, ONE), loop, Barrier(), AtomicAdd(ARRAY, ZERO, TOTAL.value)]
    debug.check_statements("my_pass", statements)
    assert list_statements(statements).text.splitlines() == [
        "v0: float64 x 1 = float64(1.0)",
        "for i1 from int64(0) to n by threads:",
        "  t2: float64 = v0",
        "  t3: float64 = float64(array2)[i1]",
        "  t4: float64 = add t2, t3",
        "  v0 = t4",
        "barrier",
        "t7: float64 = v0",
        "atomic float64(array2)[int64(0)] += t7",
    ]

"""`composite_op`, and what all kinds of op share."""

import pydoc
import traceback

import numpy as np
import pytest
from helpers import assert_same, kernel_count, normal

import fusedflow as ff
from fusedflow.testing import check_op


@ff.function
def root(x):
    guess = x * 1
    while np.max(abs(guess * guess - x)) > 1e-14:
        guess = (guess + x / guess) / 2
    return guess


@pytest.mark.parametrize(
    "rules", [{}, {"gradient": lambda g, y, x: g / (2 * y)}, {"jvp": lambda tangents, y, x: tangents[0] / (2 * y)}]
)
def test_a_compiled_function_is_an_op_with_or_without_rules(rules):
    op, x = ff.composite_op(root, **rules), np.array([0.5, 2.0, 3.0])
    check_op(op, x)
    assert_same(ff.grad(lambda x: op(x).sum())(x), 0.5 / np.sqrt(x), rtol=1e-12)
    with ff.Session() as session:
        fed = ff.placeholder(ff.float64, (None,))
        assert_same(session.run(op(fed, name="root"), {fed: x}), np.sqrt(x), rtol=1e-14)


def test_it_fuses_and_its_rule_takes_attributes():
    @ff.composite_op(gradient=lambda g, y, x, *, bits: g[0] + 0 * y[1])
    def quantized(x, *, bits=2):
        """Rounds, and gives the error too."""
        rounded = np.round(x * 2**bits) / 2**bits
        return rounded, x - rounded

    loss = ff.value_and_grad(lambda x: np.sum(quantized(x + 1, bits=1)[0] * 3))
    assert_same(loss(np.array([0.3])), (np.float64(4.5), np.array([3.0])))
    assert kernel_count(loss, normal(99)) == 1
    shown = pydoc.render_doc(quantized, renderer=pydoc.plaintext)
    assert "quantized(x, *, bits=2)\n    Rounds, and gives the error too." in shown


def test_implements_reaches_every_name_and_earlier_captures(monkeypatch):
    table = ff._frontend.tracing.dispatch.NUMPY_FUNCTIONS
    monkeypatch.setitem(table, np.cbrt, table[np.cbrt])
    earlier, x = [ff.function(lambda x: np.cbrt(x)), ff.function(lambda x: ff.cbrt(x))], np.full(2, 8.0)
    assert [function(x)[0] for function in earlier * 3] == [2] * 6
    ff.elementwise_op(lambda x: -x, implements=np.cbrt)
    assert [function(x)[0] for function in earlier] + ff.cbrt(x).tolist() == [-8] * 4


def test_an_error_in_a_body_names_the_op_and_the_line():
    @ff.composite_op
    def joined(x):
        return x + x[1:]

    for function in (joined, ff.grad(lambda x: joined(x).sum())):
        with pytest.raises(ValueError, match="in the op joined") as caught:
            function(np.ones(3))
        assert "x + x[1:]" in "".join(traceback.format_exception(caught.value))


def test_a_result_is_no_view():
    def program(x):
        found = rest(y := x * 1)
        y[1] = 50
        return found

    rest = ff.composite_op(lambda x: x[1:])
    assert ff.function(program, strict=True)(np.ones(3)).tolist() == [1, 1]

"""Bad input gets a short error, with the user's line, of the type that a NumPy user would catch."""

import contextlib
import random

import numpy as np
import pytest
from numpy.random import poisson

import fusedflow as ff
from fusedflow.errors import DTypeError, FusedFlowError, TraceError

X = np.ones((2, 3))

# Each function stands on one line, which the error must name.
CASES = [
    (lambda x: x + x.T, ValueError, r"shapes \(2, 3\) and \(3, 2\) do not broadcast"),
    (lambda x: x @ x, ValueError, r"matmul cannot multiply shapes \(2, 3\) and \(2, 3\)"),
    (lambda x: x.reshape(4), ValueError, "cannot be reshaped to 4"),
    (lambda x: np.concatenate([x, x.T]), ValueError, "do not join along axis 0"),
    (lambda x: np.stack([x, x.T]), ValueError, "cannot be stacked"),
    (lambda x: np.broadcast_to(x, 3), ValueError, "does not broadcast to"),
    (lambda x: x[:0].max(), ValueError, "no elements"),
    (lambda x: x[:0].argmin(0), ValueError, "no elements"),
    (lambda x: x.sum(axis=2), np.exceptions.AxisError, "axis 2 is out of bounds"),
    (lambda x: x[2], IndexError, "index 2 is out of bounds"),
    (lambda x: x[0, 0, 0], IndexError, "too many indices"),
    (lambda x: x[0.5], IndexError, "only integers"),
    (lambda x: x.astype(str), DTypeError, "dtype <U0 is not supported"),
    (lambda x: x + np.array([None]), DTypeError, "dtype object is not supported"),
    (lambda x: x & 1, DTypeError, "bitwise_and is not defined for float64 and int"),
    (lambda x: np.sort(x, order="a"), ValueError, "no fields"),
    (lambda x: np.argsort(x, order="a"), ValueError, "no fields"),
    (lambda x: ff.numpy.asarray(x, np.float32, copy=False), ValueError, "without a copy"),
    (lambda x: ff.numpy.array([x, x], copy=False), ValueError, "without a copy"),
    (lambda x: np.unique(x, axis=0), TraceError, "unique with these options is not supported"),
    (lambda x: np.linalg.cond(x), TraceError, "numpy.linalg.cond is not supported"),
    (lambda x: np.power.reduceat(x.astype(int), [0]), TraceError, "power.reduceat is not supported"),
    (lambda x: x.choose([1, 2]), TraceError, r"\.choose\(\) is not supported"),
    (lambda x: "ab"[x.argmax()], TraceError, "Python needs a value that depends on the data"),
    (lambda x: np.sort(x[: x.argmax()]), TraceError, "it calls sort"),
    (lambda x: x + np.random.beta(1, 2), TraceError, "it calls RandomState.beta"),
    (lambda x: x + poisson(3), TraceError, "it calls RandomState.poisson"),
    (lambda x: x + random.random(), TraceError, "it calls Random.random"),
    (lambda x: x.sum(foo=1), TypeError, r"sum\(\) got an unexpected keyword argument 'foo'"),
    (lambda x: x * np.ma.ones(3), TraceError, "it calls"),
]


@pytest.mark.parametrize(("function", "error", "message"), CASES, ids=[message for *_, message in CASES])
def test_errors_name_the_users_line(function, error, message):
    with pytest.raises(error, match=message) as caught:
        ff.function(function, strict=True)(X)
    assert isinstance(caught.value, FusedFlowError)
    assert f"{__file__}:{function.__code__.co_firstlineno}\n" in str(caught.value)
    assert len(str(caught.value).splitlines()) == 3


@pytest.mark.parametrize(
    "argument", [np.array(["a"]), np.zeros(2, "M8[s]"), np.ma.ones(2), X.view(np.matrix)], ids=repr
)
def test_unsupported_arguments_name_their_use(argument):
    with pytest.raises(TraceError, match=r"test_errors.py:\d+\n +ff.function"):
        ff.function(lambda x: np.sort(x), strict=True)(argument)


def test_a_traced_value_cannot_outlive_its_body():
    def leaking(x):
        leaked = []
        ff.scan(lambda carry, row: (carry, leaked.append(row + 1)), 0, x)
        return leaked[0].sum()

    with pytest.raises(TraceError, match="outside its function"):
        ff.grad(leaking)(X)


def test_a_failed_trace_leaves_everything_usable():
    compiled = ff.function(lambda a, b: a + b)
    with pytest.raises(ValueError, match="broadcast"):
        compiled(X, X.T)
    assert compiled(X, X).sum() == 12
    assert (ff.constant(1) + 1).numpy() == 2


def test_max_nodes():
    with ff.options(max_nodes=50), pytest.raises(TraceError, match="more than max_nodes = 50"):
        ff.function(lambda x: sum([x] * 100), strict=True)(X)


def test_check_nans_names_the_first_op_to_make_one():
    @ff.function
    def program(x):
        shifted = x - 1
        return np.log(shifted) * 2

    x = np.array([np.nan, 3.0])
    with ff.options(check_nans=True):
        program(x)
        with pytest.raises(FloatingPointError, match=r"log made a NaN\n.*\n +return np.log\(shifted\)"):
            program(x - 3)
    assert np.isnan(program(x - 3)).all()


@pytest.mark.parametrize(
    "bad", [{"threads": 0}, {"threads": 1.5}, {"threads": True}, {"jit": "maybe"}, {"cache_dir": 3}]
)
def test_bad_options(bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))} must be"), ff.options(**bad):
        pass


def sorts_then_checks(b, k):
    b.sort()
    found = b[k[0]] + b[int(b[0])]
    b.sort()
    return found


def checks_a_copy(b, k):
    t = b.copy()
    t[k[0] // 99] = 0
    found = t[k[0] + int(t[1]) // 99]
    b[:] = t[:]
    return found


def checks_between_sorts(b, k):
    y = b * 2
    for _ in range(3):
        for _ in range(19):
            y[b > 2 + k[0] / 9] = y[y > 4][::-1]
        b.sort()
    return y


@pytest.mark.parametrize("function", [sorts_then_checks, checks_a_copy, checks_between_sorts])
def test_every_write_to_an_argument_waits_for_the_checks(function):
    compiled = ff.function(function, strict=True)
    for index in (0, 99):
        outcomes = []
        for run in (function, compiled):
            b = np.arange(50.0)[::-1].copy()
            with contextlib.suppress(IndexError, ValueError):
                run(b, np.array([index]))
            outcomes.append(b.tolist())
        assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("is_global", [False, True])
def test_a_copy_into_an_argument_waits_for_the_checks_before_it(is_global):
    def roll_and_reset(state, fresh):
        state[1:] = state[:-1]
        assert state.sum() < 0
        state[...] = X if is_global else fresh

    state = np.arange(6.0).reshape(2, 3)
    with pytest.raises(AssertionError):
        ff.function(roll_and_reset, strict=True)(state, X * 7)
    assert state.tolist() == [[0, 1, 2]] * 2


def overwritten(x, places):
    x[places] = 1
    x[:] = 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x, places: np.where(False, x[places], 1),
        lambda x, places: (np.where(False, x[places], 1), x[places][0]),
        lambda x, places: (x[places] > 0) & False,
        lambda x, places: x[places][:, None] * np.zeros(0),
        overwritten,
    ],
)
def test_an_index_is_checked_though_the_optimizer_needs_none_of_its_elements(function):
    compiled, x, places = ff.function(function, strict=True), np.arange(5), np.zeros(40, int)
    compiled(x.copy(), places)
    places[7] = 9
    with pytest.raises(IndexError, match="index 9 is out of bounds"):
        compiled(x, places)
    assert x.tolist() == [0, 1, 2, 3, 4]

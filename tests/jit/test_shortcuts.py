"""A function of arrays alone is entered through machine code, which must notice all that the usual guards do."""

import sys
import types

import numpy as np
import pytest
from helpers import assert_same

import fusedflow as ff

SCALE = 2.0


def warmed(function, *args):
    compiled = ff.function(function)
    compiled(*args), compiled(*args)
    assert compiled._cache.latest.shortcut is not None
    return compiled


@pytest.mark.parametrize(
    "other",
    [np.ones(5), np.ones(4, "f4"), np.ones(4, ">f8"), np.arange(8.0)[::2], np.ones((4, 1)), np.ma.ones(4), 3.0, [1]],
    ids=repr,
)
def test_other_arguments(other):
    compiled = warmed(lambda x: x + x, np.ones(4))
    assert type(compiled(other)) is type(other + other)
    assert np.array_equal(compiled(other), other + other)
    assert_same(compiled(x=np.ones(4)), np.full(4, 2.0))
    with pytest.raises(TypeError):
        compiled(np.ones(4), other)


def test_changed_names(monkeypatch):
    x, offset, module = np.ones(4), 1, types.ModuleType("module")
    module.step = np.negative

    def function(x):
        return module.step(abs(x) * SCALE + offset)

    def change_offset():
        nonlocal offset
        offset = 5

    for change in (
        lambda: monkeypatch.setitem(globals(), "abs", np.sin),
        lambda: setattr(module, "step", np.exp),
        lambda: monkeypatch.setitem(globals(), "SCALE", 3.0),
        change_offset,
        lambda: setattr(function, "__code__", (lambda x: module.step(x - offset)).__code__),
    ):
        compiled = warmed(function, x)
        change()
        assert_same(compiled(x), function(x), rtol=1e-14)


def test_scopes():
    compiled, x = warmed(lambda x: 1 / x, np.ones(4)), np.zeros(4)
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        compiled(x)
    with ff.GradientTape():
        assert isinstance(compiled(x), ff.Tensor)
    compiled = warmed(lambda x: x / x, x + 1)
    with ff.options(check_nans=True), pytest.raises(ff.errors.NaNError):
        compiled(x)


def test_a_failed_check_raises_pythons_error():
    compiled = warmed(lambda x, places: (x[places], x[x > 0]), np.ones(4), np.array([1, 2]))
    with pytest.raises(IndexError, match="out of bounds for axis 0"):
        compiled(np.ones(4), np.array([1, 9]))


@pytest.mark.parametrize("function", [lambda x: x * SCALE, lambda x: (x[x > 0], x.sum())])
def test_no_reference_is_gained_or_lost(function):
    compiled = warmed(function, x := np.ones(4))
    watched = x, x.dtype, function.__code__, SCALE
    before = list(map(sys.getrefcount, watched))
    for _ in range(1000):
        compiled(x)
    assert list(map(sys.getrefcount, watched)) == before

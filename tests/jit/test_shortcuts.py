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


@pytest.mark.parametrize("shape", [(5,), (1, 3), (5, 1), (5, 5), (4, 2, 3)])
@pytest.mark.parametrize("dtype", [bool, "f4", complex])
@pytest.mark.parametrize(
    "program",
    [
        lambda a, first, last: a[first],
        lambda a, first, last: a[..., last],
        lambda a, first, last: a[first][..., : last.sum()].copy(),
        lambda a, first, last: a[..., : last.sum()].copy(),
    ],
)
def test_results_of_every_length_are_copied_out(program, dtype, shape):
    rng = np.random.default_rng(0)
    a = rng.integers(0, 50, shape).astype(dtype)
    compiled = warmed(program, a, np.ones(shape[0], bool), np.ones(shape[-1], bool))
    for rows, columns in np.ndindex(shape[0] + 1, shape[-1] + 1):
        arguments = a, rng.permutation(shape[0]) < rows, rng.permutation(shape[-1]) < columns
        np.testing.assert_array_equal(compiled(*arguments), program(*arguments), strict=True)

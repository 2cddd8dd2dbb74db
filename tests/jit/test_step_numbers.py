"""Step numbers and loop indices as slice bounds, and as arguments of NumPy's functions."""

import numpy as np
import pytest
from helpers import assert_same, normal

import fusedflow as ff

X, BYTES = np.abs(normal(40)).astype(np.float32), np.arange(40, dtype=np.int8) % 3

USES = {
    "cast": lambda x, k: x * np.float32(k),
    "power": lambda x, k: x**k,
    "power of bytes": lambda x, k: (x > 1).astype(np.int8) ** k,
    "power of a constant": lambda x, k: x * np.float32(2) ** k,
    "roll": lambda x, k: np.roll(x, k),
    "fill": lambda x, k: np.full_like(x, k),
    "clip": lambda x, k: np.clip(x * 9, a_min=1, a_max=k),
    "linspace": lambda x, k: np.linspace(x[0], k, 5),
    "list": lambda x, k: np.array([k, 1]) * x[0],
    "schedule": lambda x, k: x * np.interp(k, [0, 10], [1, 2]),
    "divmod": lambda x, k: x * divmod(k, 3)[1],
    "arange": lambda x, k: np.arange(k, k + 40) * x,
    "batch": lambda x, k: x[k * 4 : (k + 1) * 4] * 2,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_new_step_captures_and_compiles_nothing(use):
    (compiled := ff.function(use, strict=True))(X, 1)
    before = ff.stats()
    for step in range(9):
        assert_same(compiled(X, step), use(X, step), 1e-6)
    assert ff.stats() == before


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_computed_int_takes_the_dtype_of_the_array(use):
    assert_same(ff.function(lambda x, k: use(x, int(k[0])))(X, np.array([3])), use(X, 3), 1e-6)


@pytest.mark.parametrize("is_computed", [False, True])
@pytest.mark.parametrize(
    "use",
    [
        lambda x, k: np.full_like(x, k),
        lambda x, k: np.full_like(x[: k % 7], k),
        lambda x, k: np.int8(k) + x,
        lambda x, k: np.array(k, np.int8) + x,
        lambda x, k: np.pad(x, 1, constant_values=k),
    ],
)
def test_an_int_that_does_not_fit_is_refused(use, is_computed):
    compiled = ff.function(lambda x, k: use(x, int(k)), strict=True)
    kind = np.int64 if is_computed else int
    assert_same(compiled(BYTES, kind(100)), use(BYTES, 100))
    with pytest.raises(OverflowError):
        compiled(BYTES, kind(300))


@pytest.mark.parametrize("transform", [ff.function, ff.grad])
def test_a_growing_prefix_is_captured_twice(transform):
    compiled, start, x = transform(lambda x, step: (x[:step] ** 2).sum()), ff.stats().traces, X.astype(float)
    for step in (3, 4, 0, 9, 40, 50):
        expected = (x[:step] ** 2).sum() if transform is ff.function else 2 * x * (np.arange(40) < step)
        assert_same(compiled(x, step), expected, 1e-12, zero_signs=False)
    assert ff.stats().traces - start == 2


def test_a_short_last_batch():
    compiled, x = ff.grad(lambda x, step: (x[step * 12 : step * 12 + 12] ** 2).sum()), X.astype(float)
    for step in (0, 1, 2, 3, 4, 0, 3):
        assert_same(compiled(x, step), 2 * x * (np.arange(40) // 12 == step), 1e-12, zero_signs=False)


@pytest.mark.parametrize("kind", [int, np.int64])
def test_a_window_that_is_returned_is_a_view(kind):
    compiled, x = ff.function(lambda x, k: x[int(k) % 7 : int(k) % 7 + 3][::-1], strict=True), np.zeros(10)
    for step in range(5):
        compiled(x, kind(step))[0] = step + 1
    assert x.tolist() == [0, 0, 1, 2, 3, 4, 5, 0, 0, 0]


def test_a_window_of_a_tensor_is_a_tensor():
    compiled = ff.function(lambda x, k: [type(x[k : k + 2]), x[k : k + 2] * 2])
    for step in range(3):
        kind, doubled = compiled(ff.constant(X), step)
        assert kind is type(doubled) is ff.Tensor
        assert_same(np.asarray(doubled), X[step : step + 2] * 2)


def test_a_prefix_of_a_tensor_is_a_tensor():
    compiled = ff.function(lambda x, k: [type(x[:k].sum()), x[:k].sum()])
    for step in range(1, 5):
        kind, total = compiled(ff.constant(X), step)
        assert kind is type(total) is ff.Tensor
        assert_same(np.asarray(total)[()], X[:step].sum(), 1e-6)

"""Step numbers and loop indices as slice bounds, and as arguments of NumPy's functions."""

import numpy as np
import pytest
from helpers import assert_same, normal

import fusedflow as ff
from fusedflow._compiler.fusion.loop_kernels import nodes_within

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


ROTATION = np.array([[0.6, -0.8], [0.8, 0.6]])
RATES, MILESTONES = {step: step / 7 for step in range(9)}, {20, 30}
HALVED = ff.function(lambda x, k: x * k / 2)

OTHER_USES = {
    "operand of cond": lambda x, k: ff.cond(x[0] > 0, lambda a, n: a * n, lambda a, n: a + n, x, k),
    "nested operand": lambda x, k: ff.cond(x[0] > 0, lambda p: p[0] * p[1]["n"], lambda p: p[0], (x, {"n": k})),
    "compiled branch": lambda x, k: ff.cond(x[0] > 0, HALVED, HALVED, x, k),
    "start of scan": lambda x, k: ff.scan(lambda total, item: (total + item, total), k, x)[1],
    "start of a counter": lambda x, k: ff.scan(lambda count, _: (count + 1, count), init=k, xs=x)[1],
    "start of fori_loop": lambda x, k: ff.fori_loop(lower=0, upper=k, body=lambda i, c: c + x[i], init=k),
    "start of while_loop": lambda x, k: ff.while_loop(lambda c: c[0] < 9, lambda c: (c[0] + 1, c[1] / 2), (k, x))[1],
    "seed": lambda x, k: np.asarray(ff.random.default_rng(k).normal(size=3)),
    "sum of a range": lambda x, k: x * sum(range(k)),
    "bits": lambda x, k: x * (k.bit_length() + (-k).bit_count()),
    "literal list": lambda x, k: x * [0.5, 1.5, 2.5][k % 3],
    "dict": lambda x, k: x * RATES[k],
    "absent key": lambda x, k: x * {20: 2.0}.get(k, 3.0),
    "set": lambda x, k: x * (k in MILESTONES or k in {40, 50}),
    "range": lambda x, k: x * (k in range(0, 90, 3)),
    "matrix power": lambda x, k: np.linalg.matrix_power(ROTATION * x[0], k),
}


@pytest.mark.parametrize("use", OTHER_USES.values(), ids=OTHER_USES)
def test_a_step_in_our_functions_and_in_containers(use):
    (compiled := ff.function(use, strict=True))(X, 1)
    results, before = [compiled(X, 1)], ff.stats()
    results += [compiled(X, step) for step in range(9)]
    assert ff.stats() == before
    for step, result in zip([1, *range(9)], results, strict=True):
        assert_same(result, use(X, step), 1e-6)


@pytest.mark.parametrize("use", OTHER_USES.values(), ids=OTHER_USES)
def test_a_computed_int_in_our_functions_and_in_containers(use):
    assert_same(ff.function(lambda x, k: use(x, int(k.sum())))(X, np.array([1, 2])), use(X, 3), 1e-6)


@pytest.mark.parametrize("step", [-3, 0, 1, 2, 13])
def test_any_power_of_a_matrix(step):
    compiled = ff.function(lambda a, k: np.linalg.matrix_power(a, int(k.sum())), strict=True)
    assert_same(compiled(ROTATION, np.array([step])), np.linalg.matrix_power(ROTATION, step), 1e-12)


def test_bits_of_computed_ints():
    def bits(values):
        return [sum(int(value).bit_length() << 8 | int(value).bit_count() for value in row) for row in values]

    values = np.array([[0], [1], [-1], [255], [-256], [2**61 + 5]])
    assert ff.function(bits, strict=True)(values) == bits(values)


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.float32, np.bool_])
def test_a_step_is_assigned_to_a_variable(dtype):
    variable = ff.Variable(dtype(0))
    (compiled := ff.function(lambda x, step: (variable.assign(step), x * 2), strict=True))(X, 0)
    before = ff.stats()
    compiled(X, 1)
    assert ff.stats() == before or dtype is np.bool_
    if dtype in (np.int8, np.bool_):
        with pytest.raises(ff.errors.InvalidArgumentError):
            compiled(X, 300)
    assert_same(variable.numpy()[()], dtype(1))


def test_a_start_or_a_seed_that_does_not_fit_is_refused():
    total = ff.function(lambda x, k: ff.scan(lambda total, item: (total + item, None), k, x)[0])
    assert_same(total(BYTES, 1), BYTES.sum(dtype=np.int8, initial=1))
    with pytest.raises(OverflowError):
        total(BYTES, 300)
    (draw := ff.function(OTHER_USES["seed"]))(X, 1)
    with pytest.raises(ValueError, match="negative"):
        draw(X, -1)


def test_a_log_by_step_captures_once():
    def record(x, step, log):
        log[step], log[-step] = x.sum() * step, None

    compiled, logs, start = ff.function(record, strict=True), ({}, {}), ff.stats().traces
    for step in (1, 5, 0, 5, 2):
        compiled(X.astype(int), step, logs[0])
        record(X.astype(int), step, logs[1])
    assert list(logs[0].items()) == list(logs[1].items()) and ff.stats().traces - start == 1


@pytest.mark.parametrize(
    "after",
    [
        lambda log, step: log[2],
        lambda log, step: log[step],
        lambda log, step: log.get(step + 1),
        lambda log, step: list(log.items()),
        lambda log, step: log.pop(2),
        lambda log, step: log.update({2: 0, 3: 1}),
    ],
)
def test_a_store_by_step_is_seen_by_what_follows(after):
    def record(x, step, log):
        before, log[2] = log.get(step), -1
        log[step] = step * 10
        return x * 2, before, after(log, step)

    compiled, logs = ff.function(record), ({}, {})
    for step in (1, 2, 3, 1, 2):
        assert compiled(X, step, logs[0])[1:] == record(X, step, logs[1])[1:]
        assert list(logs[0].items()) == list(logs[1].items())


def test_a_step_beyond_a_table_raises():
    compiled = ff.function(lambda x, k: x * (0.5, 1.5)[k] * RATES[k * 9])
    assert_same(compiled(X, 0), X * 0)
    for step, error in ((1, KeyError), (2, IndexError)):
        with pytest.raises(error):
            compiled(X, step)


def window_sums(x, radius):
    sums = np.zeros_like(x)
    for i in range(radius, len(x) - radius):
        for offset in range(-radius, radius + 1):
            sums[i] += x[i + offset]
    return sums


def test_bounds_that_follow_from_one_int_prove_its_indices():
    compiled, x = ff.function(window_sums, strict=True), np.arange(300.0)
    for radius in (3, 7, 0, 149, 150, 400):
        assert_same(compiled(x, radius), window_sums(x, radius))
    (loop,) = (node for node in compiled._cache.latest.executable.graph.nodes if "body" in node.attrs)
    assert {"gather", "check_index"} & {node.op.name for node in nodes_within(loop)} == {"gather"}


def test_multiples_of_an_int_do_not_wrap():
    def multiples(x, n):
        return x + (5 - n * 3 - (n + 2)), x - -(n * 2**29 + 1), x + (n * 2**29 * 4 - n), x + (n - n)

    compiled, x = ff.function(multiples), np.arange(4000)
    for n in (1, 2, -3, 2**31 - 1, -(2**31), 2**31):
        assert_same(compiled(x, n), multiples(x, n))
    with pytest.raises(OverflowError):
        compiled(x, 2**40)

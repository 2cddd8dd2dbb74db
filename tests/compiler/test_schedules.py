"""The CPU's optimizations (non-temporal stores, blocking, inlined padding, the warm call) at their boundaries."""

import numpy as np
import pytest
from helpers import assert_same, check, kernel_count, normal, whole

import fusedflow as ff
from fusedflow._compiler.backends.cpu import columns, host


@pytest.mark.usefixtures("each_vector_size")
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_streamed_results_are_whole_at_every_alignment(monkeypatch, dtype):
    monkeypatch.setattr(host, "cache_bytes", lambda: 0)
    compiled = ff.function(lambda x: (x[:, 1:] - x[:, :-1], x[:, 1:] * 2))
    assert "streaming" in compiled.explain(whole(70, 1000, dtype=dtype)).kernels[0].source
    for width in range(1000, 1034):
        x = whole(70, width, dtype=dtype)
        assert_same(compiled(x), (np.diff(x), x[:, 1:] * 2))


@pytest.mark.usefixtures("each_vector_size")
@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8])
@pytest.mark.parametrize("members", [2, 3, 4, 7])
def test_short_axes_are_taken_apart_and_streamed_back_together(monkeypatch, dtype, members):
    def program(x):
        return x[..., ::-1] * x.max(axis=-1, keepdims=True), x[..., ::-1, 0] + x[..., -1]

    monkeypatch.setattr(host, "cache_bytes", lambda: 0)
    monkeypatch.setattr(columns, "_LEAST_GAIN", np.inf)
    # NumPy's maximum of 0.0 and -0.0 depends on the processor, as does a negative float's cast to uint8.
    x = whole(20001, members, dtype=int).astype(dtype)
    source = ff.function(program).explain(x).kernels[0].source
    assert any("..." in line and "streaming" in line for line in source.splitlines()) == (x.itemsize >= 4)
    check(program, x)
    for length in (1024, 1025):
        check(program, whole(9, length + 1, members, dtype=int).astype(dtype)[:, 1:])


@pytest.mark.usefixtures("each_vector_size")
@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8, bool])
def test_the_fields_of_a_record_share_their_loads(dtype):
    def program(*tables):
        return [x[:, first] + x[:, last] * x[:, last - 1] for x, (_, first, last) in zip(tables, records, strict=True)]

    records = (2, 0, 1), (3, 1, 2), (4, 0, 2), (6, 1, 5), (7, 0, 3), (8, 0, 7), (8, 5, 6)
    tables = [whole(201 + width, width, dtype=int).astype(dtype) for width, *_ in records]
    assert "field" in ff.function(program).explain(*tables).kernels[0].source
    check(program, *tables)


@pytest.mark.parametrize("reduce", [np.sum, np.max])
@pytest.mark.parametrize("channels", [1, 4, 50])
def test_pooling_windows_are_unrolled(reduce, channels):
    def pooled(x):
        windows = x.reshape(20, 3, 35, 2, channels)
        return reduce(windows, axis=(1, 3)) * 2, windows.argmax(axis=1)

    # Adding zero removes negative zeros, since NumPy's own choice between two zeros varies with length and machine.
    check(pooled, whole(60, 70, channels) + 0)


@pytest.mark.parametrize("channels", [3, 16, 37])
def test_a_convolution_with_weights_for_each_channel(channels):
    def convolved(x, weights):
        return sum(x[i : i + 5, j : j + 30] * weights[i, j] for i in range(3) for j in range(3))

    check(convolved, normal(7, 32, channels), normal(3, 3, channels))


def test_a_running_total_leaves_choices_to_a_vector_loop():
    def program(x):
        return np.cumsum(np.maximum(x, 0) * 2, axis=1)

    check(program, x := whole(300, 100))
    assert "lanes" in ff.function(program).explain(x).kernels[0].source


@pytest.mark.parametrize(("shape", "kernels"), [((40, 9000), 1), ((1000, 100), 1), ((1000, 3000), 2)])
def test_passes_share_strips_of_columns_only_if_wide_ones_stay_in_cache(shape, kernels, modest_caches):
    def blur(x):
        across = np.exp2(x[:, 1:] + x[:, :-1])
        return across[::-1] + across

    x = whole(*shape, dtype=np.float32)
    check(blur, x)
    assert kernel_count(blur, x) == kernels


@pytest.mark.usefixtures("each_vector_size")
def test_peeled_rows_are_whole_and_need_no_other_code(monkeypatch):
    def program(x):
        return x[:, 1:] * 2, (x[:, 1:] + x[:, :-1]).astype(np.float64)

    def source(width):
        return ff.function(program).explain(whole(70, width + 1)).kernels[0].source

    monkeypatch.setattr(host, "cache_bytes", lambda: 0)
    assert source(1025) == source(1024) == source(101)
    for width in (101, 512, 513, 527, 8193, 8207):
        check(program, whole(7, width + 1))
    check(lambda x: np.concatenate([x[:3], x * 2, x[1:] - 1]), whole(20001))


@pytest.mark.usefixtures("each_vector_size")
@pytest.mark.parametrize("width", [16, 24, 32, 48])
def test_short_runs_of_whole_lines_are_streamed_whole(monkeypatch, width):
    monkeypatch.setattr(host, "cache_bytes", lambda: 0)
    check(lambda x: np.concatenate([x[..., width:] * 2, x[..., :width] + 1], axis=-1), whole(11, 301, 2 * width))


def test_long_sums_do_not_drift_in_any_schedule():
    x = np.full((64, 3, 5000), 0.1, np.float32)
    for function in (lambda x: x.sum((0, 2)), lambda x: x.reshape(-1, 20).T @ x.reshape(-1, 20)[:, :3]):
        np.testing.assert_allclose(ff.function(function)(x), function(x.astype(np.float64)), rtol=2e-6)
    check(lambda x: x.sum((0, 2)), whole(20, 12, 1300))


@pytest.mark.parametrize("mode", ["constant", "edge", "wrap", "reflect", "symmetric"])
def test_margins_are_read_in_place(mode):
    def blurred(x):
        padded = np.pad(x, ((1, 2), (3, 1)), mode)
        return padded[:-3, 4:] + padded[3:, :-4] * 2

    for shape in [(9, 9), (40, 33), (20, 130)]:
        check(blurred, whole(*shape))
    assert sum(kernel.bytes_written for kernel in ff.function(blurred).explain(whole(300, 300)).kernels) < 400_000


def test_a_rolled_array_is_read_before_it_is_overwritten():
    def step(u, flags):
        held = np.roll(u, -1, 0)
        u[...] = np.roll(u, (1, 1), (0, 1)) + u
        return held + 1, np.roll(flags, 2, 1) ^ flags

    ours, theirs, flags = whole(30, 50), whole(30, 50), whole(30, 50) > 0
    assert_same(ff.function(step)(ours, flags), step(theirs, flags))
    assert_same(ours, theirs)


def test_a_warm_call_still_makes_every_check():
    offset = 1

    @ff.function
    def compiled(x, scale, power):
        return np.log(x**power * scale + offset)

    def warm():
        return [compiled(x, 2.0, 1) for _ in range(3)][-1]

    x = np.arange(6.0).reshape(2, 3)
    others = [x[:1], np.asfortranarray(x), x.astype(">f8"), x.astype(np.int64), x.tolist()[0][1], x[:, ::-1]]
    for arguments in [*((other, 2.0, 1) for other in others), (x, 3.0, 1), (x, 2, 1), (x, 2.0, 2), (x, 2.0, True)]:
        warm()
        np.testing.assert_allclose(compiled(*arguments), compiled.__wrapped__(*arguments), rtol=1e-15)
    warm()
    with ff.options(check_nans=True), pytest.raises(ff.errors.NaNError):
        compiled(x, -2.0, 1)
    assert type(compiled(np.ma.masked_array(x), 2.0, 1)) is np.ma.MaskedArray
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        compiled(x, -2.0, 1)
    with ff.GradientTape():
        assert isinstance(compiled(x, 2.0, 1), ff.Tensor)
    with ff.Graph().as_default():
        assert isinstance(compiled(x, 2.0, 1), ff.Tensor)
    offset = 5
    assert_same(compiled(x, 2.0, 1), np.log(x * 2 + 5), rtol=1e-15)


def test_more_layers_of_a_model_share_their_code():
    def model(x, layers):
        for w in layers:
            x = x @ w
            x = (x - x.max(1, keepdims=True)) % 11
            x = (x + x.sum(0)) % 7
        return x

    def compiled_for(count):
        x, layers, before = whole(100, 24), [whole(24, 24) + at for at in range(count)], ff.stats().kernels_compiled
        assert_same(ff.function(model, strict=True)(x, layers), model(x, layers), zero_signs=False)
        return ff.stats().kernels_compiled - before

    compiled_for(10)
    assert compiled_for(14) <= 1


@pytest.mark.parametrize("shape", [(101, 37), (9, 66, 3), (3000, 3), (700, 2), (3, 700), (5, 7, 40), (2, 300, 6)])
def test_running_totals_along_each_axis_equal_numpys(shape):
    def program(x):
        totals = [np.cumsum(x * np.arange(shape[-1]), axis) + 1 for axis in range(x.ndim)]
        return totals, np.maximum.accumulate(np.roll(x, 1, 1)[::-1], 1), np.cumsum(x + 1j, 1)

    x = normal(*shape)
    assert_same(ff.function(program, strict=True)(x), program(x))

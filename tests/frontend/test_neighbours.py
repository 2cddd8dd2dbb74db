"""Tensors and compiled functions among other libraries' arrays."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fusedflow as ff


class Wrapper:
    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        return "theirs", [type(x) for x in inputs]

    def __array_function__(self, function, types, args, kwargs):
        return "theirs", function


def test_an_unknown_array_type_gets_its_turn():
    t, other = ff.constant(np.ones(3)), Wrapper()
    assert t.__array_ufunc__(np.add, "__call__", t, other) is NotImplemented
    assert t + other == np.add(t, other) == ("theirs", [ff.Tensor, Wrapper])
    assert np.concatenate([t, other]) == ("theirs", np.concatenate)


@pytest.mark.parametrize("make", [ff.constant, ff.Variable])
def test_labels_are_kept_and_lazy_arrays_stay_lazy(make):
    t, series = make(np.arange(3.0)), pd.Series([1.0, 2, 3], list("abc"))
    for result in (series + t, t + series, np.add(t, series)):
        pd.testing.assert_series_equal(result, series + np.arange(3.0))
    assert (t * xr.DataArray(np.ones(3), dims="x")).dims == ("x",)
    failing = da.ones(3).map_blocks(lambda _: 1 / 0, meta=np.ones(0))
    assert all(isinstance(lazy, da.Array) for lazy in (t + failing, failing + t, np.where(t > 0, t, failing)))


def test_a_tape_keeps_its_derivative_beside_a_series():
    w = ff.Variable(np.ones(2))
    with ff.GradientTape() as tape:
        loss = (pd.Series([2.0, 3.0]) * w).sum()
    assert tape.gradient(loss, w).tolist() == [2, 3]


def smoothed(x, decay):
    y = x.copy()
    for i in range(1, x.shape[-1]):
        y[..., i] += decay * y[..., i - 1]
    return y


@pytest.mark.parametrize("scheduler", ["threads", "processes"])
def test_compiled_functions_in_dask_and_xarray(scheduler):
    x, compiled = np.random.default_rng(0).random((10, 50)), ff.function(smoothed)
    blocks = da.from_array(x, (4, -1)).map_blocks(compiled, 0.5)
    labelled = xr.DataArray(x.T, {"site": range(10)}, ("time", "site"))
    settings = {"input_core_dims": [["time"], []], "output_core_dims": [["time"]], "dask": "parallelized"}
    eager, lazy = (xr.apply_ufunc(compiled, data, 0.5, **settings) for data in (labelled, labelled.chunk(site=3)))
    for result in (eager, *da.compute(blocks, lazy, scheduler=scheduler, num_workers=2)):
        np.testing.assert_allclose(result, smoothed(x, 0.5))
    assert eager.site.values.tolist() == list(range(10))

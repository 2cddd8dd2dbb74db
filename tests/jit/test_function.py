"""Arguments, results, and when a function is traced again."""

import array
import collections
import dataclasses
import functools
import gc
import math
import pickle
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_same, check, normal, run_python

import fusedflow as ff
from fusedflow._base.contexts import collecting_no_garbage

Pair = collections.namedtuple("Pair", "left right")
SCALE = 2.0
X = np.arange(3.0)


@dataclasses.dataclass(frozen=True)
class Params:
    weight: np.ndarray
    rate: float
    label: str = "p"


@ff.function
def scaled(x):
    """Doubles."""
    return x * SCALE


def scale_by_global(x):
    return x * SCALE


@pytest.fixture
def traces():
    """How many traces there have been since the test began."""
    start = ff.stats().traces
    return lambda: ff.stats().traces - start


def test_nested_arguments_and_results():
    @ff.function
    def step(params, batch):
        total = batch["pair"].left + batch["list"][0] * params.rate
        return {
            "params": dataclasses.replace(params, weight=params.weight + total),
            "rest": Pair([total.sum()], None),
            "n": 3,
        }

    result = step(Params(X, 0.5), {"pair": Pair(X, "unused"), "list": [X]})
    assert list(result) == ["params", "rest", "n"]
    assert_same(result["params"].weight, X * 2.5)
    assert (result["params"].rate, result["params"].label, result["rest"], result["n"]) == (0.5, "p", ([4.5], None), 3)
    assert type(result["rest"].left[0]) is np.float64


def test_dict_order_is_part_of_the_key():
    first = ff.function(lambda d: next(iter(d.values())) + 0)
    assert_same([first({"a": X, "b": -X}), first({"b": -X, "a": X})], [X, -X + 0])


def test_any_spelling_of_arguments():
    @ff.function
    def affine(x, scale=2.0, *, shift=1):
        return x * scale + shift

    for result in (affine(X), affine(X, 2.0), affine(scale=2.0, x=X), affine(X, shift=1)):
        assert_same(result, X * 2 + 1)
    assert_same(ff.function(lambda *xs, **named: sum(xs) * named["k"])(X, X, k=X), 2 * X * X)


def test_arrays_as_people_have_them(tmp_path):
    class Column:
        def __array__(self, dtype=None, copy=None):
            return X

    records = np.zeros(3, [("flag", "u1"), ("value", "f8")])
    records["value"] = X
    unaligned = np.frombuffer(b"\0" + X.tobytes(), offset=1)
    np.save(tmp_path / "x.npy", X)
    for x in (
        records["value"],
        unaligned,
        np.load(tmp_path / "x.npy", mmap_mode="r"),
        X.astype(">f8")[::-1][::-1],
    ):
        assert_same(scaled(x), 2 * X)
    check(lambda x: np.sqrt(x) + X * x, Column())
    for x in (
        np.float32(3),
        np.array(3),
        np.broadcast_to(X, (20, 3)),
        np.empty((0, 2)),
        np.array([2, 0], "u1").view(bool),
    ):
        assert_same(scaled(x), np.asarray(x) * 2.0)


def test_a_float_is_a_run_time_value(traces):
    @ff.function
    def advance(x, dt):
        assert isinstance(dt, float)
        dt *= 0.5
        return x + -dt * x / (1 + dt**2), np.sqrt(dt) * x

    x = X.astype("f4")
    for dt in (0.1, 0.2, 0.3):
        assert_same(advance(x, dt), advance.__wrapped__(x, dt))
    assert traces() == 1


@pytest.mark.parametrize(
    "use",
    [
        math.sqrt, int, round, lambda dt: 1 if dt > 0.5 else 2, lambda dt: {0.25: 3}.get(dt, 4), lambda dt: dt // 0.1,
        lambda dt: np.geomspace(1, dt, 3), lambda dt: np.arange(0, dt, 0.1).size, lambda dt: np.array([dt, 1, 2]),
        lambda dt: max(dt, 0.5), lambda dt: 1 if np.exp(dt) > 2 else 2,
        lambda dt: len(f"{dt}"), lambda dt: dt.is_integer(),
        lambda dt: np.full(3, dt), lambda dt: (dt > 0.5) * 0.5, lambda dt: abs(dt * 1j), np.float32, math.floor,
    ],
)  # fmt: skip
def test_python_may_look_at_a_float(use, traces):
    compiled, x = ff.function(lambda x, dt, other: x * use(dt) + other, strict=True), X.astype("f4")
    compiled.explain(x, 0.25, 1.0)  # The first use of a plugin's op in a process captures its body.
    before = traces()
    for dt, other in ((0.25, 1.0), (4.0, 2.0), (0.25, 3.0)):
        assert_same(compiled(x, dt, other), x * use(dt) + other)
    assert traces() - before <= 2


def test_static_arguments(traces):
    compiled = ff.function(lambda x, k: np.copysign(x, k[0]) * len(k), static="k")
    assert_same([compiled(X, (0.0,)), compiled(X, (-0.0,)), compiled(X, (0.0,))], [X, -X, X])
    assert traces() == 2
    with pytest.raises(TypeError, match="static argument 'k' holds an array"):
        compiled(X, X)
    with pytest.raises(ValueError, match="no such parameter"):
        ff.function(lambda x: x, static=["y"])


def test_repeated_retracing_warns_once_and_names_the_argument():
    compiled = ff.function(lambda x, step: x + np.ones(step).sum())
    with pytest.warns(RuntimeWarning, match="'step', which keeps changing") as caught:
        for step in range(20):
            assert_same(compiled(X, step), X + step)
    assert [warning.filename for warning in caught] == [__file__]
    for length in range(20):
        compiled(np.zeros(100 + length), 1)


def test_a_rebound_global_is_seen_through_helpers(monkeypatch):
    callers = [scaled, ff.function(lambda x: scale_by_global(x)), ff.function(lambda x: scaled(x))]
    callers.append(ff.function(functools.partial(scale_by_global)))
    for scale in (2.0, 5.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert_same([caller(X) for caller in callers], [X * scale] * 4)


@pytest.mark.parametrize(
    ("container", "view"),
    [
        (collections.UserList([2]), None),
        (collections.UserDict({0: 2}), None),
        (collections.ChainMap({}, {0: 2}), None),
        (array.array("d", [2]), None),
        (bytearray([2]), None),
        ({0: 2}, types.MappingProxyType),
        ({0: 2}, dict.values),
        ({0: 2}, dict.items),
        (collections.OrderedDict({0: 2}), collections.OrderedDict.values),
    ],
)
def test_an_item_of_any_standard_container_is_read_afresh(container, view):
    seen, traces = view(container) if view else container, []

    def program(x):
        traces.append(None)
        return x * (seen[0] if hasattr(seen, "__getitem__") else np.max(list(seen)))

    compiled = ff.function(program)
    for item in (2, 2, 5, 5):
        container[0] = item
        assert_same(compiled(X), X * item)
    assert len(traces) == 4


def test_copy_false_takes_a_byte_swapped_array_as_numpy_does():
    swapped = X.astype(X.dtype.newbyteorder())
    assert_same(ff.function(lambda x: ff.numpy.asarray(x, float, copy=False) + 1)(X), X + 1)
    assert_same(ff.function(lambda x: x + ff.numpy.asarray(swapped, copy=False))(X), 2 * X)


def test_an_array_changed_during_tracing_is_read_as_it_was_each_time():
    def program(x):
        buffer = np.zeros(3)
        for step in range(3):
            buffer[step] = step + 1
            x = x + buffer
        return x

    check(program, X)


class Model:
    bias = 0.0

    def __init__(self):
        self.layer, self.steps = types.SimpleNamespace(weight=np.ones(3)), 0

    @property
    def weight(self):
        return self.layer.weight

    @ff.function
    def predict(self, x):
        return x * self.weight + self.bias


def test_methods_follow_their_objects_attributes():
    model, other = Model(), Model()
    assert_same(model.predict(X), X)
    model.steps += 1
    assert len(model.predict.explain(X).kernels) == 1
    model.layer.weight = X
    assert_same(model.predict(X), X * X)
    model.bias = 1.0
    assert_same([model.predict(X), other.predict(X)], [X * X + 1, X])


def test_slots_and_closed_over_dicts_are_followed():
    class Slotted:
        __slots__ = ("k",)

    holder, settings = Slotted(), {}
    compiled = ff.function(lambda x, holder: x * holder.k + settings["shift"])
    for holder.k, settings["shift"] in ((1, 0), (2, 0), (2, 5)):
        assert_same(compiled(X, holder), X * holder.k + settings["shift"])


def test_nothing_keeps_arguments_alive():
    model, x = Model(), normal(200_000, 3)
    model.predict(x)
    references = [weakref.ref(item) for item in (model, model.weight, x)]
    del model, x
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def symmetric(holder):
    return holder.array + holder.array.T


def relaxed(holder):
    while holder.array.max() > 0.1:
        holder.array = np.sin(holder.array) / 2
        holder.totals.append(float(holder.array.sum()))


@pytest.mark.parametrize("plain", [symmetric, relaxed])
def test_arguments_are_freed_without_a_garbage_collection(plain):
    holder, compiled = Model(), ff.function(plain, strict=True)
    holder.array, holder.totals = np.ones((30, 30)), []
    references = [weakref.ref(holder), weakref.ref(holder.array)]
    with collecting_no_garbage():
        compiled(holder)
        del holder
        assert [reference() for reference in references] == [None] * 2


def test_nested_functions_inline(traces):
    inner = ff.function(lambda x: x)

    @ff.function
    def outer(x):
        y = inner(x * 1)
        y += 1
        return scaled(y) + x

    assert_same(outer(X), 3 * X + 2)
    assert (traces(), len(outer.explain(X).steps)) == (1, 1)


def test_functions_pickle_and_keep_their_names():
    assert pickle.loads(pickle.dumps(scaled)) is scaled
    assert (scaled.__name__, scaled.__doc__) == ("scaled", "Doubles.")
    assert_same(pickle.loads(pickle.dumps(ff.function(scale_by_global)))(X), 2 * X)
    assert_same(pickle.loads(pickle.dumps(Model().predict))(X), X)


def test_threads_share_the_first_trace(traces):
    compiled, inputs = ff.function(lambda x: np.cbrt(x).sum(axis=0)), [normal(2000, 50, seed=s) for s in range(8)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(compiled, inputs * 5))
    assert_same(results, [np.cbrt(x).sum(axis=0) for x in inputs * 5], rtol=1e-11)
    assert traces() == 1


def test_fastmath_is_a_separate_kernel_and_keeps_special_values():
    def program(a, b, c):
        return a * b - c, np.exp(a * np.inf)

    a = np.full(40, 0.1)
    exact, fast = (ff.function(program, fastmath=flag)(a, a, a * a) for flag in (False, True))
    assert not exact[0].any()
    assert_same(fast, exact, atol=1e-17)
    if "+fma" in ff._compiler.backends.cpu.host.description():
        assert fast[0].all()


def test_a_returned_float_stays_weak():
    step = ff.function(lambda u, t, dt: (u * t, t + dt))
    u, t = np.ones(3, "f4"), 1.0
    for _ in range(2):
        u, t = step(u, t, 0.5)
    assert (u.dtype, type(t), t) == (np.float32, float, 2.0)


def test_type_tests_take_numpys_branch():
    def program(x, dt):
        total = x.sum()
        tests = [isinstance(x, np.ndarray), np.isscalar(total), isinstance(total, float), isinstance(total, np.ndarray)]
        return np.array([*tests, np.isscalar(x), np.isscalar(dt), hasattr(dt, "__len__"), np.iterable(dt)]) * x.size

    check(program, X, 0.5)


def test_subclasses_of_containers_keep_their_attributes():
    class Options(dict):
        scale = 1

    class Attributes(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    class Point(tuple):
        def __new__(cls, a, b):
            return super().__new__(cls, (a, b))

    options, table = Options(a=X), collections.defaultdict(lambda: 7)
    options.scale = 10
    arguments = options, Attributes(b=X), Point(X, 2), collections.deque([X], 5), table
    check(lambda o, a, p, q, t: o["a"] * o.scale + a.b * p[1] + p[0] + q[0] * q.maxlen + t["new"], *arguments)
    by_key = ff.function(lambda d: np.ones(1, bool) * next(iter(d))[0])
    assert [by_key({(key,): 0}).dtype for key in (1, 1.0)] == [np.int64, np.float64]


def test_changes_within_containers_and_classes_are_seen():
    class Base:
        k = 1.0

    class Net(Base):
        def __float__(self):
            return self.bias

    net, settings = Net(), {}
    net.layers, net.table, net.bias = [X], {"W0": X}, 0.0

    def helper(x, config=settings):
        return x * config.get("gain", 1)

    def program(x):
        return helper(x) * sum(net.layers) + net.table[f"W{0}"] * net.k + getattr(net, "extra", 0) + float(net)

    compiled = ff.function(program, strict=True)
    for change in (
        lambda: None,
        lambda: net.layers.append(X),
        lambda: net.layers.__setitem__(0, -X),
        lambda: net.table.update(W0=X + 1),
        lambda: settings.update(gain=3),
        lambda: setattr(Net, "k", 5.0),
        lambda: setattr(net, "extra", 1),
        lambda: setattr(net, "bias", 2.0),
    ):
        change()
        assert_same(compiled(X), program(X))


def test_a_cached_constant_outlives_its_trace():
    table = functools.cache(lambda: ff.numpy.ones(3) * 2)
    compiled = ff.function(lambda x: x * table())
    assert_same([compiled(X), compiled(X[None])], [2 * X, 2 * X[None]])


def test_a_scripts_function_pickles_by_name_and_by_value():
    code = """
        import pickle, joblib, numpy as np, fusedflow as ff

        @ff.function
        def double(x):
            return 2 * x

        in_workers = joblib.Parallel(2)(joblib.delayed(double)(np.int8(n)) for n in (1, 2))
        print(*in_workers, pickle.loads(pickle.dumps(double))(3))
    """
    assert run_python(code, FUSEDFLOW_JIT=0) == "2 4 6"


def test_numpy_functions_compile_directly():
    assert ff.function(np.var)(np.array([1.0, 3.0])) == 1


def test_static_scalars_are_keyed_with_their_units():
    seconds = ff.function(lambda x, span: x + int(span / np.timedelta64(1, "s")), static="span")
    assert [seconds(np.int64(0), np.timedelta64(1, unit)) for unit in "sh"] == [1, 3600]


def swap(d):
    d["a"], d["b"] = d["b"], d["a"]


def advance(d):
    d["time"] += 0.5


def count(d):
    d["steps"] += 1


@pytest.mark.parametrize("change", [swap, advance, count])
def test_a_change_to_an_arguments_container_reaches_the_caller(change):
    ours, theirs = ({"a": X, "b": -X, "time": 0.0, "steps": 0} for _ in range(2))
    compiled = ff.function(change, strict=True)
    for _ in range(3):
        compiled(ours)
        change(theirs)
        np.testing.assert_equal(ours, theirs)


def test_buffers_are_run_time_values():
    values = array.array("d", [1, 2])
    doubled = ff.function(lambda x: np.multiply(x, 2), strict=True)
    doubled(values)
    values[0] = 7
    assert_same(doubled(values), np.array([14.0, 4]))


def test_the_stand_in_for_numpy_reduces_lists_of_traced_values():
    assert_same(ff.function(lambda x: ff.numpy.mean([x, 3 * x], axis=0))(X), 2 * X)


def test_a_large_result_can_be_locked_and_unlocked():
    result = ff.function(lambda x: x + 1)(np.zeros(100_000))
    result.flags.writeable = False
    result.flags.writeable = True
    result += 1
    assert result.sum() == 200_000

"""Ordinary Python that compiles whole. Each scenario is played plainly, with `strict=True`, and by default."""

import collections
import copy
import dataclasses
import enum
import functools
import gc
import itertools
import math
import operator
import traceback
import types
import typing
import weakref
from numbers import Number

import numpy as np
import pytest
from fuzz_programs import observed
from helpers import assert_same, check
from numpy import array as imported_array
from numpy import zeros as imported_zeros

import fusedflow as ff

X = np.array([1.0, -2.0, 4.0])
OFFSET = np.ones(3)
CALLS = 0
SCENARIOS = []
scenario = SCENARIOS.append


def outcome(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return next(cls.__name__ for cls in type(error).__mro__ if "fusedflow" not in cls.__module__)


@scenario
def globals_are_read_afresh_and_written_back(jit):
    global OFFSET, CALLS
    OFFSET, CALLS = np.ones(3), 0

    @jit
    def shifted(x):
        global OFFSET, CALLS  # noqa: PLW0603
        CALLS += 1
        OFFSET[0] += x[1]
        OFFSET = OFFSET * 2
        return x + OFFSET * CALLS

    first = OFFSET
    return [shifted(X) for _ in range(4)], first, OFFSET, CALLS


@scenario
def closures_and_defaults(jit):
    total, memory = 0.0, np.zeros(3)

    @jit
    def accumulate(x, kept=memory, *, history=[]):  # noqa: B006
        nonlocal total
        total += x.sum()
        kept += x
        history.append(total)
        return history

    return [list(accumulate(X)) for _ in range(3)], total, memory


@scenario
def objects_are_made_changed_and_returned(jit):
    @dataclasses.dataclass(frozen=True, slots=True)
    class State:
        position: np.ndarray
        time: float = 0.0

    class Tracker:
        instances = 0

        def __init__(self, state):
            type(self).instances += 1
            self.state, self.me, self.__secret = state, self, [state]

        @classmethod
        def starting_at(cls, x):
            return cls(State(x))

        @staticmethod
        def rate():
            return 0.5

        @functools.cached_property
        def speed(self):
            return self.state.position * self.rate()

    @jit
    def advance(x):
        tracker = Tracker.starting_at(x)
        tracker.state = dataclasses.replace(tracker.state, position=x + tracker.speed, time=1.0)
        return tracker

    return advance(X), advance(X), Tracker.instances


@scenario
def inheritance_descriptors_and_fallbacks(jit):
    class Doubled:
        def __set_name__(self, owner, name):
            self.name = "_" + name

        def __get__(self, instance, owner=None):
            return getattr(instance, self.name) * 2

        def __set__(self, instance, value):
            setattr(instance, self.name, value)

    class Base:
        weight = Doubled()

        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(name)
            return len(name)

        def __call__(self, x):
            return x * self.weight

    class Layer(Base):
        def __call__(self, x):
            self.weight = x + self.anything
            return super().__call__(x) + hasattr(self, "_absent")

    layer, compiled = Layer(), jit(lambda layer, x: layer(x))
    results = [compiled(layer, X)]
    layer.anything = X
    results.append(compiled(layer, X))
    Base.__call__ = lambda self, x: -x
    return results, compiled(layer, X), layer


@scenario
def operators_of_the_users_classes(jit):
    class Dual:
        __array_ufunc__ = None

        def __init__(self, value, slope=0.0):
            self.value, self.slope = value, slope

        def __mul__(self, other):
            other = other if isinstance(other, Dual) else Dual(other)
            return Dual(self.value * other.value, self.slope * other.value + self.value * other.slope)

        __rmul__ = __mul__

        def __neg__(self):
            return self * -1

        def __iter__(self):
            yield from (self.value, self.slope)

    return jit(lambda x: tuple(-(x * Dual(x, 1.0) * 2)))(X)


@scenario
def containers_of_every_kind(jit):
    table, order = collections.defaultdict(list), collections.OrderedDict(b=X)
    window, counts, seen = collections.deque(maxlen=2), collections.Counter(), {"a"}

    @jit
    def note(key, x):
        table[key].append(x * 2)
        order[key] = order.pop("b", x) + 1
        window.append(x.sum())
        counts[key] += 1
        return sum(window), sorted(order), key in seen, {name: len(rows) for name, rows in table.items()}

    return [note(key, X + len(key)) for key in ("a", "b", "a", "cc")], table, order, window, counts


@scenario
def two_names_for_one_container(jit):
    @jit
    def bump(first, second):
        first["x"] = first["x"] + 1
        return second["x"] * 1

    one, other = {"x": X}, {"x": X}
    return bump(one, other), bump(one, one), bump(one, other), one, other


@scenario
def a_captured_array_overlaps_an_argument(jit):
    buffer = np.arange(6.0)

    @jit
    def smear(x):
        buffer[1:4] += x
        return x * 1

    return [smear(x) for x in (X, buffer[:3], buffer[2:5], X, buffer[::-2])], buffer


@scenario
def views_and_identities(jit):
    matrix = np.arange(6.0).reshape(2, 3)
    compiled = jit(lambda m, i: (m, np.asarray(m), m.T[1:], np.split(m, 2), (y := m * 2), y[0], m[i], m.T.ravel()))
    return matrix, [compiled(matrix, i) for i in (0, 1, -1, np.int64(1))]


@scenario
def memory_order_and_writability(jit):
    results = jit(
        lambda m: (
            m.T.copy(),
            np.zeros((2, 3), order="F") + 0,
            np.ones((2, 3), order="F"),
            np.broadcast_to(m + 1, (2, 2, 3)),
            m.T + 1,
        )
    )
    return [(y.flags.c_contiguous, y.flags.f_contiguous, y.flags.writeable) for y in results(np.ones((2, 3)))[::2]]


@scenario
def creators_however_imported(jit):
    @jit
    def build(x):
        grid, rest = imported_zeros((2, 3)), np.empty(2, int)
        grid[0], rest[:] = x, (1, x.argmax())
        grid.flat[::5] = x[1]
        return grid, rest, imported_array([[x[0], 1], [2.5, x.sum()]]), np.eye(3)[1] * np.linspace(0, 1, 3), np.r_[1, 2]

    return build(X), build(X * 2)


@scenario
def python_numbers_keep_their_types(jit):
    @jit
    def numbers(x, n, dt):
        total = float(x.sum())
        kernel = total * 2, int(total) + n, total > 0, math.floor(total / 2), round(x[0]), x[2].item(), abs(total) // 2
        return (
            kernel,
            n / 2,
            n // 2,
            n**-1,
            dt * n,
            n > dt,
            divmod(n, 2),
            x.astype("f4") * total * n,
            np.where(True, 1, 2),
        )

    return [numbers(X * n, n, dt) for n, dt in ((1, 0.5), (2, 0.25), (3, 4.0))]


@scenario
def min_and_max_pick_as_python_does(jit):
    compiled = jit(lambda x: (max(x[0], 0), min(x[1], x[0], 0.5), x / max(x.sum(), 1e-3), max(x), max(x[0], 0) * 2))
    return [compiled(x) for x in (X, -X, np.array([np.nan, 1, 2]), np.array([1, np.nan, 2]))]


@scenario
def errors_of_pythons_arithmetic(jit):
    functions = [
        lambda x: 1 / float(x[0]), lambda x: math.sqrt(x[0] - 1), lambda x: math.log(x[0]), lambda x: int(x[1]),
        lambda x: math.exp(x[2]), lambda x: float(x[0] - 1) ** 0.5, lambda x: int(x[2]) ** 9,
        lambda x: math.gamma(x[0]),
    ]  # fmt: skip
    inputs = np.array([1.0, 2.5, 0.0]), np.array([0.0, np.nan, 1e4])
    return [repr(outcome(jit(function), x)) for function in functions for x in inputs]


@scenario
def writes_before_an_error_stay(jit):
    state = types.SimpleNamespace(steps=0)

    @jit
    def scatter(x, index, matrix):
        x[0] += 1
        state.steps += 1
        x[index] = 7
        np.linalg.inv(matrix)
        x[2] += 1
        x[index + 1]

    cases, x = [([1], np.eye(2)), ([5], np.eye(2)), ([1], np.zeros((2, 2))), ([2], np.eye(2))], X.copy()
    return [(outcome(scatter, x, np.array(index), matrix), x.copy(), state.steps) for index, matrix in cases]


@scenario
def a_partly_used_gather_is_checked_in_full(jit):
    return outcome(jit(lambda x, index: x[index][:1] * 2), X, np.array([0, 9]))


@scenario
def an_integer_array_refuses_what_it_cannot_hold(jit):
    put = jit(lambda counts, x: operator.setitem(counts, 0, x[0]) or counts)
    return [outcome(put, np.zeros(2, np.int64), np.array([value])) for value in (2.5, np.nan, np.inf)]


@scenario
def handlers_generators_and_match(jit):
    class Kind(enum.Enum):
        SHIFT, SCALE = 1, 2

    class Step(typing.NamedTuple):
        kind: Kind
        by: object

    def steps(options):
        try:
            yield Step(Kind.SHIFT, options["shift"])
        except KeyError:
            yield {"power": 2}
        finally:
            options["used"] = True
        yield Step(Kind.SCALE, 3)

    @jit
    def run(x, options):
        for step in steps(options):
            match step:
                case Step(Kind.SHIFT, by) if isinstance(by, Number):
                    x = x + by
                case Step(kind=Kind.SCALE, by=int(by)):
                    x = x * by * step.kind.value
                case {"power": power}:
                    x = x**power
        return x

    return [(run(X, options), options) for options in ({}, {"shift": 1}, {"shift": X})]


@scenario
def the_standard_librarys_tools(jit):
    def logged(function):
        @functools.wraps(function)
        def call(*args, **kwargs):
            return function(*args, **kwargs) + 1

        return call

    @jit
    def program(x, config):
        import math as maths

        scaled = logged(functools.partial(np.multiply, 2))
        pairs = sorted(zip(itertools.count(), config["rates"]), key=operator.itemgetter(1), reverse=True)
        copied = copy.deepcopy(config)
        copied["rates"].append(maths.pi)
        first, *rest = map(scaled, (x * rate for _, rate in pairs))
        return functools.reduce(operator.sub, rest, first), f"{len(rest):03d}-{config['name']!r}".upper(), copied

    return [program(X, {"rates": rates, "name": "a"}) for rates in ([1, 3], [2, 1], [0.5, 4])]


@scenario
def layouts_are_numpys(jit):
    compiled = jit(
        lambda a: (
            np.zeros_like(a), np.array(a), np.sort(a), np.concatenate([a, a]), a * 1j, np.zeros(a.shape, float, "F"),
            (a + 1)[:, :2], a.T[None].transpose(2, 0, 1) * 2, a.copy(), np.cumsum(a, 0),
        )
    )  # fmt: skip
    matrix = np.arange(12.0).reshape(3, 4)
    layouts = (matrix, np.asfortranarray(matrix), matrix.astype(">f8"))
    return [[(y.dtype.str, y.flags.c_contiguous, y.flags.f_contiguous) for y in compiled(a)] for a in layouts]


@scenario
def a_view_keeps_the_index_that_it_was_made_with(jit):
    @jit
    def window(a, cursor):
        view = a[cursor : cursor + 2]
        cursor[...] += 1
        return view

    return window(X, cursor := np.array(0)), cursor


@scenario
def large_integers_are_not_rounded(jit):
    stamps = np.array([2**60 + 1, 3])
    return jit(lambda t: (max(0.0, t.max()), min(math.inf, t[0]), int(t[0]) == float(t[0])))(stamps)


@scenario
def corners_of_numpys_types(jit):
    @jit
    def program(x, k):
        total = [0.0, 0.0, 0.0]
        total += x
        for place, value in enumerate(x.flat):
            x[(place + 1) % 3] += value
        small = np.array([x[0] * k], "i1")
        return total, np.allclose(x, x), np.real(k) * x.astype("f4"), x[:0].max(initial=0), max(x, key=abs), small

    return program(X.copy(), 2.0), outcome(program, X.copy(), 200.0)


@scenario
def more_ways_to_change_containers(jit):
    class Axis(enum.IntEnum):
        Y = 1

    seen, cache, slots, log = set(), collections.OrderedDict(a=1, b=2), [None] * 3, []
    record = log.append

    @jit
    def program(x, k):
        program.calls += 1
        seen.add(k)
        cache.move_to_end("a")
        cache.update(zip("cd", x, strict=False))
        slots[k] = x * k
        record(cache.popitem(last=False))
        return dict(enumerate(x)), x[Axis.Y], np.mean(collections.deque([x, x]), axis=0), divmod(float(x[2]), 3)

    program.calls = 0
    return [program(X, k) for k in (0, 1, 2, 1)], sorted(seen), cache, slots, log, program.calls


@scenario
def a_class_changes_its_bases(jit):
    first, second = (type("Base", (), {"gain": gain}) for gain in (1, 2))
    model, compiled = type("Model", (first,), {})(), jit(lambda model, x: x * model.gain)
    before = compiled(model, X)
    type(model).__bases__ = (second,)
    return before, compiled(model, X)


@scenario
def numpys_errors_reach_handlers(jit):
    state = types.SimpleNamespace(tries=0)

    @jit
    def guarded(x):
        try:
            return x[5]
        except IndexError:
            return x * 2
        finally:
            state.tries += 1

    return guarded(X), state.tries


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("play", SCENARIOS, ids=lambda play: play.__name__)
def test_it_behaves_as_the_plain_function(play, strict):
    assert observed(play(functools.partial(ff.function, strict=strict)), {}) == observed(play(lambda f: f), {})


@pytest.mark.parametrize("name", sorted(set(dir(math)) - {"e", "pi", "tau", "inf", "nan", "frexp", "modf"}))
def test_every_function_of_math(name):
    function = getattr(math, name)
    if not callable(function) or name.startswith("_"):
        assert name.startswith("_")
        return
    x, n = np.array([0.25, 1.5]), np.array([6, 4])
    forms = [
        lambda x, n: (x[0],),
        lambda x, n: (x[1],),
        lambda x, n: (n[0],),
        lambda x, n: (x[0], x[1]),
        lambda x, n: (n[0], n[1]),
    ]
    forms += [lambda x, n: (x[0], 2), lambda x, n: (x,), lambda x, n: (x, x * 2), lambda x, n: (x[0], x[1], 2.0)]
    form = next(form for form in forms if not isinstance(outcome(function, *form(x, n)), str))
    found, expected = ff.function(lambda x, n: function(*form(x, n)), strict=True)(x, n), function(*form(x, n))
    assert (type(found), found) == (type(expected), pytest.approx(expected, rel=1e-15))


def test_numbers_that_change_are_compiled_once_more_at_most():
    state = types.SimpleNamespace(step=0, time=0.0, losses=[])

    @ff.function(strict=True)
    def advance(table, x):
        state.step, state.time = state.step + 1, state.time + 0.1
        table[state.step % 3] = state.step
        state.losses.append((x * table[-state.step % 3]).sum())
        return x * state.step + math.sin(state.time) * (len(state.losses) > 0)

    start, table = ff.stats().traces, np.zeros(3)
    results = [advance(table, X) for _ in range(50)]
    assert ff.stats().traces - start == 2
    assert_same([results[-1], table], [X * 50 + math.sin(state.time), np.array([48.0, 49, 50])])


def test_instances_share_their_regions():
    class Model:
        def __init__(self, scale):
            self.weights = X * scale

        @ff.function(strict=True)
        def predict(self, x):
            return self.weights @ x

    start = ff.stats().traces
    assert [Model(scale).predict(X) for scale in range(5)] == [21 * scale for scale in range(5)]
    assert ff.stats().traces - start == 1


def test_a_function_that_is_redefined_in_place_is_seen():
    def helper(x):
        return x + 1

    compiled = ff.function(lambda x: helper(x), strict=True)
    compiled(X)
    helper.__code__ = (lambda x: x - 1).__code__
    assert_same(compiled(X), X - 1)


def test_a_models_variables_go_with_it():
    model = types.SimpleNamespace(weights=ff.Variable(X))
    compiled = ff.function(lambda model: model.weights * 2)
    compiled(model)
    value = weakref.ref(model.weights._slot.value)
    del model
    gc.collect()
    gc.collect()  # Free-threaded Python frees a function only in a collection, and what that held in the next.
    assert value() is None


def test_captured_tables_may_decide_shapes():
    mask, counts = X > 0, np.array([1, 0, 2])
    compiled = ff.function(lambda x: (x[mask], np.repeat(x, counts)), strict=True)
    for _ in range(2):
        assert_same(compiled(X), (X[mask], np.repeat(X, counts)))
        mask[1], counts[1] = True, 3
    check(lambda x: x[OFFSET > 0] + np.unique(OFFSET).sum(), X)


class Regression:
    def __init__(self):
        self.data, self.penalty, self.evaluations = X.copy(), 1, 0

    def loss(self, w):
        self.evaluations += 1
        return math.sqrt(float(((w - self.data) ** 2).sum())) + self.penalty * max(w[0], 0.0)


def test_transforms_see_fresh_state_and_keep_derivatives():
    model, w = Regression(), np.ones(3)
    gradient, mapped = ff.grad(model.loss), ff.vmap(model.loss)
    batched = ff.nondifferentiable_batch_function(lambda rows: rows * model.data * model.penalty)
    for _ in range(3):
        residual = w - model.data
        assert_same(gradient(w), residual / np.linalg.norm(residual) + [model.penalty, 0, 0], rtol=1e-14)
        assert_same(mapped(w[None]), np.array([np.linalg.norm(residual) + model.penalty]), rtol=1e-14)
        assert_same(batched(w[None]), (model.data * model.penalty)[None])
        model.data += 2
        model.penalty += 1
    assert model.evaluations == 6
    assert ff.grad(math.erf)(0.0) == pytest.approx(2 / math.sqrt(math.pi))


def test_a_transform_really_makes_the_calls_that_it_cannot_compile(capsys):
    rng, other = np.random.default_rng(0), np.random.default_rng(0)

    def noisy(w):
        print("at", w.sum())
        return (w * rng.normal(size=3)).sum()

    gradient = ff.grad(noisy)
    assert_same([gradient(X), gradient(X)], [other.normal(size=3), other.normal(size=3)])
    assert capsys.readouterr().out == "at 3.0\nat 3.0\n"


def test_a_transform_refuses_what_would_lose_a_derivative():
    linalg = pytest.importorskip("scipy.linalg")
    with pytest.raises(ff.errors.NoGradientError, match="test_capture"):
        ff.grad(lambda w: linalg.toeplitz(w).sum())(X)
    with pytest.raises(ff.errors.NoGradientError):
        ff.grad(lambda w: math.gamma(w[0]))(X)


def test_a_transforms_traceback_has_the_users_lines():
    def inner(w):
        raise KeyError(len(w))

    with pytest.raises(KeyError, match="3") as caught:
        ff.grad(lambda w: inner(w))(X)
    assert [frame.line for frame in traceback.extract_tb(caught.tb)][-2:] == [
        "ff.grad(lambda w: inner(w))(X)",
        "raise KeyError(len(w))",
    ]


def test_a_traced_body_may_not_change_an_object():
    state = types.SimpleNamespace(steps=0)

    def body(carry, _):
        state.steps += 1
        return carry, None

    with pytest.raises(ff.errors.TraceError, match="cannot change state"):
        ff.scan(body, 0.0, length=3)
    assert state.steps == 0


def test_a_library_function_that_is_swapped_is_seen():
    holder = types.SimpleNamespace()
    compiled = ff.function(lambda x: holder.function(x), strict=True)
    for holder.function, expected in ((ff.exp, np.exp(X)), (ff.negative, -X), (np.isscalar, False), (copy.copy, X)):
        assert np.allclose(compiled(X), expected)

"""Functions that cannot be captured whole: their behaviour, what stays compiled, and how the user finds out."""

import ast
import asyncio
import collections
import contextlib
import functools
import gc
import importlib.util
import inspect
import logging
import math
import statistics
import sys
import time
import traceback
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from helpers import assert_same, normal, run_python

import fusedflow as ff
from fusedflow._jit.executable import Executable

X = normal(20_000)


@pytest.fixture
def launches(monkeypatch):
    """Grows by one for each run of a region."""
    log, launch = [], Executable._launch
    monkeypatch.setattr(Executable, "_launch", lambda self, operands: log.append(None) or launch(self, operands))
    with ff.device("/CPU:0"):  # Within a scope, no call goes straight to its plan.
        yield log


def marks(report):
    return {line.text.strip(): line.runs_as for line in report.lines if line.runs_as}


def smoothed(x):
    y = np.tanh(x) * 2 + 1
    print("smoothing")
    return np.sqrt(y * y + 1) - x


def test_a_function_splits_round_a_statement(capsys, launches):
    compiled = ff.function(smoothed)
    report = compiled.explain(X)
    assert (capsys.readouterr().out, launches, len(report.kernels)) == ("", [], 2)
    assert list(marks(report).values()) == ["compiled", "Python", "compiled"]
    assert "it calls print" in str(report)
    assert "it calls print" in report.to_html()
    assert_same([compiled(X), compiled(X)], [smoothed(X)] * 2, rtol=1e-14)
    assert (capsys.readouterr().out, len(launches)) == ("smoothing\n" * 3, 4)


def test_strict_raises_instead(capsys):
    with pytest.raises(ff.errors.TraceError, match=r'it calls print.*\n.*\n +print\("smoothing"\)'):
        ff.function(smoothed, strict=True)(X)
    assert not capsys.readouterr().out


class Solver:
    def __init__(self):
        self.__field, self.residuals = X.copy(), []

    def relax(self, rate):
        change = rate * (np.roll(self.__field, 1) - self.__field)
        self.__field += change
        logging.getLogger("solver").info("relaxed")
        return np.abs(change * 2).max()

    def solve(self, steps):
        for step in range(steps):
            with contextlib.suppress(ZeroDivisionError):
                self.residuals.append(self.relax(1 / (step + 2)))
            if step % 100 == 99:
                print(step)
        return self.__field


def test_loops_and_helpers_keep_their_kernels(capsys, caplog, launches):
    ours, theirs, compiled, start = Solver(), Solver(), ff.function(Solver.solve), ff.stats().traces
    with caplog.at_level(logging.INFO), warnings.catch_warnings(action="ignore"):
        assert_same([compiled(ours, 200), ours.residuals], [theirs.solve(200), theirs.residuals], rtol=1e-9)
    assert (len(launches), capsys.readouterr().out) == (400, "99\n199\n" * 2)
    assert ff.stats().traces - start < 40
    assert {(record.funcName, record.lineno) for record in caplog.records} == {
        ("relax", Solver.relax.__code__.co_firstlineno + 3)
    }
    lines = marks(compiled.explain(ours, 200))
    assert (lines["self.__field += change"], lines["print(step)"]) == ("compiled", "Python")


def test_a_long_loop_is_never_unrolled(launches):
    def decay(x):
        for step in range(1000):
            x = x * 0.999 + np.sin(x) / (step + 1)
            time.time()
        return x

    compiled, start = ff.function(decay), ff.stats()
    assert_same(compiled(X), decay(X), rtol=1e-9)
    assert (len(launches), ff.stats().kernels_compiled - start.kernels_compiled <= 1) == (1000, True)


def test_a_long_loop_that_may_not_be_native_is_refused_under_strict():
    def decay(x):
        for _ in range(1000):
            x = np.sin(x)
        return x

    with ff.options(check_nans=True), pytest.raises(ff.errors.TraceError, match="too long to unroll"):
        ff.function(decay, strict=True)(X)


def test_a_while_loops_test_is_compiled(launches):
    def halve(x):
        while np.abs(x * x - x).max() > 0.1:
            x = np.tanh(x) / 2
            time.time()
        return x

    assert_same(ff.function(halve)(X), halve(X), rtol=1e-14)
    assert set(marks(ff.function(halve).explain(X)).values()) == {"compiled", "Python"}
    assert len(launches) > 5


def test_slices_that_move_end_a_region_and_no_more(launches):
    def windows(x):
        total = 0.0
        for start in range(400):
            part = x[start : start + 10_000]
            total += np.exp(part * 0.5).sum()
            time.time()
        return total

    start = ff.stats().traces
    assert_same(ff.function(windows)(X), windows(X), rtol=1e-13)
    assert (len(launches), ff.stats().traces - start < 25) == (400, True)


def test_generators_and_coroutines(launches):
    def powers(x):
        for _ in range(2):
            x = np.exp(-x * x) + 1
            yield x

    async def later(x):
        await asyncio.sleep(0)
        return np.exp(-x * x) + 1

    assert_same(list(ff.function(powers)(X)), list(powers(X)), rtol=1e-14)
    assert_same(asyncio.run(ff.function(later)(X)), np.exp(-X * X) + 1, rtol=1e-14)
    assert len(launches) == 3


class Angle(np.ndarray):
    def sum(self):
        return np.asarray(self).sum() % 360


@pytest.mark.parametrize(
    "value",
    [
        pd.Series([1.0, np.nan, 3.0], list("abc")),
        pd.DataFrame({"a": [1.0, np.nan]}),
        np.ma.array([1.0, 2.0], mask=[0, 1]),
        np.array([300.0, 100.0]).view(Angle),
        np.array([1, 2], "m8[s]"),
        np.array([1, 2], np.longdouble),
        np.array([2**70, 1], object),
    ],
    ids=lambda value: f"{type(value).__name__} of {getattr(value, 'dtype', 'columns')}",
)
def test_other_arrays_keep_their_behaviour(value, launches):
    def program(value, x):
        total = (value * 2).sum()
        return total, np.exp(x * x).sum()

    (ours, rest), (theirs, expected) = ff.function(program)(value, X), program(value, X)
    assert (type(ours), repr(ours), rest, len(launches)) == (type(theirs), repr(theirs), pytest.approx(expected), 1)


def test_pandas_finds_variables_in_the_frame():
    def above(frame, x, rule="a > @limit"):
        limit = np.exp(x * x).mean()  # noqa: F841
        return frame.query(rule)

    assert ff.function(above)(pd.DataFrame({"a": [0, 1e9]}), X).index.tolist() == [1]


def test_a_function_that_looks_at_its_own_variables_is_left_alone():
    def described(x):
        y = np.exp(x * x) + 1
        return sorted(locals())

    assert ff.function(described)(X) == ["x", "y"]


def test_old_arrays_are_freed_as_in_python():
    def program(x):
        x = np.exp(x) + 1
        first = weakref.ref(x)
        x = np.exp(-x) + 1
        return first() is None

    assert ff.function(program)(X)


def test_errstate_is_honoured():
    def program(x):
        y = np.exp(x) * 2
        with np.errstate(invalid="raise"):
            return np.sqrt(y - 2) * 3 + 1

    with pytest.raises(FloatingPointError):
        ff.function(program)(X)


def test_tracebacks_show_the_users_lines():
    def inner(y):
        return scipy.linalg.inv(y * 0)

    def outer(x):
        y = np.tanh(x) * 2 + 1
        return inner(y[:4].reshape(2, 2))

    with pytest.raises(np.linalg.LinAlgError) as caught:
        ff.function(outer)(X)
    frames = [(frame.name, frame.line) for frame in traceback.extract_tb(caught.tb) if frame.filename == __file__]
    assert frames[1:] == [("outer", "return inner(y[:4].reshape(2, 2))"), ("inner", "return scipy.linalg.inv(y * 0)")]


def test_a_debugger_stops_at_each_line_with_real_values():
    @ff.function
    def program(x):
        y = x * 2
        return y + 1

    def debugger(frame, event, _):
        if event == "line" and frame.f_code.co_name == "program":
            stops.append({name: type(value) for name, value in frame.f_locals.items()})
        return debugger

    stops, previous = [], sys.gettrace()
    program(X)
    sys.settrace(debugger)
    try:
        program(X)
    finally:
        sys.settrace(previous)
    assert stops == [{"x": np.ndarray}, {"x": np.ndarray, "y": np.ndarray}]


def test_slow_python_warns_once_and_names_the_line():
    @ff.function
    def program(x, seconds):
        y = np.exp(x) * 2 + 1
        time.sleep(seconds)
        return y

    program(X, 0.0)
    with ff.options(jit=False):  # Whoever asks for NumPy expects no speed.
        program(X, 0.15)
    with pytest.warns(ff.errors.PerformanceWarning, match=r"it calls sleep.*\n.*\n +time.sleep\(seconds\)") as caught:
        program(X, 0.15)
        program(X, 0.15)
    assert [warning.lineno for warning in caught] == [program.__wrapped__.__code__.co_firstlineno + 3]


def test_a_function_with_assertions_splits_under_pytest(launches):
    def program(x):
        y = np.exp(x) * 2 + 1
        assert y.min() > 0, "negative"
        time.time()
        return np.log(y * y) + 1

    assert_same(ff.function(program)(X), program(X), rtol=1e-14)
    assert len(launches) == 2


def test_an_edited_file_is_not_believed(tmp_path):
    text = "import numpy as np\ndef program(x):\n    id(x)\n    return np.exp(x) * 2 + 1\n"
    (path := tmp_path / "edited.py").write_text(text)
    specification = importlib.util.spec_from_file_location("edited", path)
    specification.loader.exec_module(module := importlib.util.module_from_spec(specification))
    path.write_text(text.replace("+", "-"))
    assert_same(ff.function(module.program)(X), np.exp(X) * 2 + 1)


def test_with_no_source_it_is_whole_or_plain(capsys):
    exec(
        "def fused(x):\n    return np.exp(x) * 2\ndef noisy(x):\n    print(1)\n    return fused(x)", names := {"np": np}
    )
    assert len(ff.function(names["fused"]).explain(X).kernels) == 1
    assert_same(ff.function(names["noisy"])(X), np.exp(X) * 2)
    assert (capsys.readouterr().out, "it calls print" in str(ff.function(names["noisy"]).explain(X))) == ("1\n", True)


def test_a_notebooks_cell_is_split():
    printed = run_python('''
        from IPython.core.interactiveshell import InteractiveShell
        InteractiveShell().run_cell("""
        import numpy as np, fusedflow as ff
        @ff.function
        def program(x):
            y = np.exp(x) * 2 + 1
            print(y.shape)
            return np.log(y * y) + x
        x = np.ones(20_000)
        program(x)
        print(len(program.explain(x).kernels))
        """).raise_error()
    ''')
    assert printed.split() == ["(20000,)", "2"]


def test_decorated_wrappers_partials_and_lambdas(capsys, launches):
    @functools.wraps(smoothed)
    def wrapper(*args):
        return smoothed(*args)

    class Smoother:
        __call__ = staticmethod(smoothed)

    for function in (wrapper, functools.partial(smoothed), lambda x: smoothed(x), Smoother()):
        assert_same(ff.function(function)(X), smoothed(X), rtol=1e-14)
    assert len(launches) >= 6


def test_a_tape_sees_through_a_function_that_splits(capsys):
    x = ff.constant(X)
    with ff.GradientTape() as tape:
        tape.watch(x)
        y = ff.function(smoothed)(x)
    assert_same(tape.gradient(y, x).numpy(), ff.grad(lambda x: smoothed(x).sum())(X), rtol=1e-9)


def test_threads_lose_no_writes():
    slots, rows, queue, state = [None] * 40, np.zeros((40, 1000)), collections.deque(range(40)), {"calls": 0}

    @ff.function
    def work(x):
        k = queue.popleft()
        rows[k] += 1
        slots[k] = np.sin(x * k).sum() + math.log(rows[k].sum())

    @ff.function
    def count(x):
        state["calls"] += 1
        return np.sin(x) * 2

    with ThreadPoolExecutor(4) as pool, warnings.catch_warnings(action="ignore"):
        list(pool.map(work, [X] * 40))
        list(pool.map(count, [X] * 400))
    assert_same(slots, [np.sin(X * k).sum() + math.log(1000) for k in range(40)], rtol=1e-9)
    assert ((rows == 1).all(), state) == (True, {"calls": 400})


def test_a_write_reaches_elements_that_share_memory():
    def poke(view):
        view[0] = 5
        return view.sum()

    base = np.zeros(1)
    assert (ff.function(poke)(np.lib.stride_tricks.as_strided(base, (3,), (0,))), base[0]) == (15, 5)


def test_an_array_like_keeps_its_own_operators():
    class Quantity:
        __array_priority__ = 10

        def __array__(self, dtype=None, copy=None):
            return X

        def __radd__(self, other):
            return "mine"

    assert ff.function(lambda x, quantity: x + quantity)(X, Quantity()) == "mine"


def test_other_warnings_are_given():
    for function, category in (
        (lambda z: z.astype(float), np.exceptions.ComplexWarning),
        (lambda z: z[:0].mean(), RuntimeWarning),
    ):
        compiled = ff.function(function)
        for _ in range(2):
            with pytest.warns(category), np.errstate(all="ignore"):
                compiled(X + 1j)


def test_recursion_goes_as_deep_as_in_python():
    @ff.function
    def countdown(x, n):
        return countdown(x + 1, n - 1) if n else x

    limit = sys.getrecursionlimit()
    with warnings.catch_warnings(action="ignore"):
        assert countdown(np.zeros(1), 600) == 600
    assert sys.getrecursionlimit() == limit


def test_a_variable_that_is_not_used_again_still_keeps_its_object():
    class Resource:
        pass

    def program(holder, x):
        kept = holder.pop()  # noqa: F841
        y = np.exp(x * x) + 1
        return alive() is not None, y

    holder = [Resource()]
    alive = weakref.ref(holder[0])
    assert ff.function(program)(holder, X)[0]


def test_inspect_sees_what_kind_of_function_it_is():
    assert inspect.isgeneratorfunction(ff.function(lambda: (yield)))


def test_a_long_loop_keeps_its_derivatives_compiled(launches):
    def descend(x):
        for _ in range(100):
            with ff.GradientTape() as tape:
                tape.watch(x)
                loss = np.sum((x - 1) ** 2)
            x = x - 0.125 * tape.gradient(loss, x) - 0.125 * ff.grad(lambda x: np.sum((x - 1) ** 2))(x)
        return x

    start = ff.stats().traces
    assert_same(ff.function(descend)(np.zeros(3)), np.ones(3), rtol=1e-14)
    assert (len(launches), ff.stats().traces - start < 20) == (100, True)


def test_recursion_is_not_followed_far():
    def halves(x):
        return x.sum() if len(x) < 20 else halves(x[: len(x) // 2]) + halves(x[len(x) // 2 :])

    start = ff.stats().traces
    with warnings.catch_warnings(action="ignore"):
        assert ff.function(halves)(X) == pytest.approx(X.sum())
    assert ff.stats().traces - start < 60


def test_explain_does_not_take_what_it_cannot_know_for_an_error():
    def collect(x):
        rows = []
        while len(rows) < x[0]:
            rows.insert(0, x * 2)
        return np.stack(rows)

    assert "call the function once" in ff.function(collect).explain(X + 9).lines[-1].reason


class Sample:
    def typical_size(self, x):
        sizes = np.sqrt(np.sum(x**2, axis=1))
        return statistics.median(sizes) if isinstance(self, Sample) else None


def test_a_method_that_names_its_class_and_passes_keywords_splits():
    assert ff.function(Sample.typical_size).explain(Sample(), np.ones((10_000, 40))).kernels


def test_a_finalizer_may_parse_while_a_function_is_split(tmp_path, monkeypatch):
    source = "import os\ndef f(x):\n    os.getpid()\n    return x + 1\n" + "y = [[1], [2]]\n" * 2000
    (tmp_path / "long_module.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    f = ff.function(importlib.import_module("long_module").f)
    gc.callbacks.append(lambda *_: ast.parse("0"))
    try:
        assert_same(f(np.ones(3)), np.full(3, 2.0))
    finally:
        gc.callbacks.pop()


def test_a_side_that_would_raise_leaves_variables_alone():
    def program(x):
        count = len(repr(x[0]))
        y = np.exp(x) * np.tanh(x)
        if x[0] < 99:
            y += 1
        else:
            while count > 0:
                count -= 1
            raise ValueError
        return y, repr(count)

    assert_same(ff.function(program)(X), program(X), rtol=1e-14)

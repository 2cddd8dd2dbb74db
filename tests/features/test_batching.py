import asyncio
import gc
import random
import sys
import threading
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait

import numpy as np
import pytest
from helpers import assert_same, forks_with_threads, needs_posix, run_python

import fusedflow as ff
from fusedflow.errors import FailedPreconditionError, NoGradientError, TraceError, UnavailableError

batched = ff.nondifferentiable_batch_function
# With this timeout, a batch starts only when it is full or the function is closed, so no test depends on timing.
NEVER = 10**9


def rows(*values):
    return np.array(values, float)


def recording(**parameters):
    """Returns a batched function that doubles, and a list of the batches it has seen. A negative row makes it fail."""
    seen = []

    @batched(**({"batch_timeout_micros": NEVER, "jit": False} | parameters))
    def doubled(x):
        seen.append(x.tolist())
        if (x < 0).any():
            raise ArithmeticError(f"{x.min()} is negative")
        return 2 * x

    return doubled, seen


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: call(), calls))


def test_bare_with_nests_keywords_and_tensors():
    @batched
    def scaled(pair, *, by=1.0):
        return {"sum": (pair[0] + pair[1]) * by, "nothing": None}

    found = scaled((rows(1, 2), np.array([3, 4], np.int8)), by=0.5)
    assert_same(found["sum"], rows(2, 3))
    assert found["nothing"] is None
    assert isinstance(scaled([ff.constant([1.0]), rows(2)])["sum"], ff.Tensor)
    assert scaled.__name__ == "scaled"


@pytest.mark.parametrize(
    ("parameters", "calls", "batches"),
    [
        ({"max_batch_size": 4, "allowed_batch_sizes": [2, 4]}, [[1, 2], [3]], [[1, 2, 3, 1]]),
        ({"max_batch_size": 4}, [[1, 2, 3], [4, 5, 6]], [[1, 2, 3, 4], [5, 6]]),
        ({"max_batch_size": 4, "allowed_batch_sizes": [2, 3]}, [[1, 2, 3, 4]], [[1, 2, 3], [4, 4]]),
        ({"max_batch_size": 4, "enable_large_batch_splitting": False}, [[1, 2, 3], [4, 5, 6]], [[1, 2, 3], [4, 5, 6]]),
        ({"max_batch_size": 2, "max_enqueued_batches": 1}, [[1, 2, 3, 4, 5, 6, 7]], [[1, 2], [3, 4], [5, 6], [7]]),
        ({"max_batch_size": 8}, [[1] * 6, [2], [3] * 6], [[1] * 6 + [2, 3], [3] * 5]),
    ],
)
def test_padding_and_splitting(parameters, calls, batches):
    doubled, seen = recording(**parameters)
    futures = [doubled.submit(rows(*call)) for call in calls]
    doubled.close()
    assert_same([future.result(0) for future in futures], [2 * rows(*call) for call in calls])
    assert seen == batches
    stats = doubled.stats()
    assert (stats.calls, stats.batches, stats.rows + stats.padding) == (
        len(calls),
        len(batches),
        sum(map(len, batches)),
    )
    with pytest.raises(FailedPreconditionError, match="doubled is closed"):
        doubled(rows(1))


def test_incompatible_calls_use_separate_queues():
    means = batched(batch_timeout_micros=NEVER)(lambda x, shift=0: x.mean(1) + shift)
    other = batched(batch_timeout_micros=NEVER)(lambda x: -x.mean(1))
    pair = rows([2, 4])
    calls = [(means, pair), (means, rows([3, 6, 9])), (means, pair.astype("f4")), (means, pair, 1), (other, pair)]
    futures = [function.submit(*args) for function, *args in (*calls, (means, pair + 1))]
    means.close(), other.close()
    assert_same(
        [future.result(0) for future in futures], [rows(3), rows(6), np.float32([3]), rows(4), rows(-3), rows(4)]
    )
    assert means.stats().batches == 4


def test_a_timeout_starts_a_batch_and_an_empty_call_runs_at_once():
    assert recording(batch_timeout_micros=0)[0](rows(1)) == recording(batch_timeout_micros=2000)[0](rows(1)) == 2
    assert_same(recording(allowed_batch_sizes=[4])[0](rows()), rows())


def test_a_failed_or_cancelled_call_spares_its_neighbours():
    doubled, seen = recording(max_batch_size=4)
    given = rows(1)
    first, bad, cancelled = doubled.submit(given), doubled.submit(rows(-1)), doubled.submit(rows(3))
    given[0] = 9
    assert cancelled.cancel()
    assert (doubled(rows(4)), first.result()) == (8, 2)
    with pytest.raises(ArithmeticError, match=r"-1\.0 is negative"):
        bad.result()
    assert wait([cancelled], 0).done
    assert (seen, doubled.stats().retries) == ([[1, -1, 4], [1], [-1, 4], [-1], [4]], 4)


def test_a_compiled_body_that_fails_on_one_call():
    table = ff.constant([10.0, 20.0])
    look_up = batched(max_batch_size=2, batch_timeout_micros=NEVER)(lambda i: table[i])
    bad, good = (look_up.submit(np.array([index])) for index in (7, 1))
    assert (type(bad.exception()), good.result()) == (ff.errors.OutOfRangeError, 20)


@pytest.mark.parametrize("body", [lambda x: x[:1], lambda x: x.sum(), lambda x: (x, "text")])
def test_a_result_with_the_wrong_rows(body):
    function = batched(max_batch_size=2, batch_timeout_micros=NEVER)(body)
    for future in [function.submit(rows(1)) for _ in range(2)]:
        with pytest.raises(FailedPreconditionError, match=r"a row for each row.* for 2 rows\n  at .*test_batching"):
            future.result()
    with pytest.raises(ValueError, match="a row for each row"):
        ff.function(lambda x: function(x), strict=True)(rows(1, 2))


def test_the_backlog_is_bounded_and_threads_run_side_by_side():
    both, release = threading.Barrier(3), threading.Event()

    @batched(num_batch_threads=2, max_batch_size=1, max_enqueued_batches=2, jit=False)
    def slow(x):
        if x[0] < 2:
            both.wait(60)
        release.wait(60)
        return x

    futures = [slow.submit(rows(number)) for number in range(2)]
    both.wait(60)
    futures += [slow.submit(rows(number)) for number in (2, 3)]
    with pytest.raises(UnavailableError, match="max_enqueued_batches is 2"):
        slow.submit(rows(4))
    futures.pop().cancel()
    futures.append(slow.submit(rows(5)))
    release.set()
    assert [future.result()[0] for future in futures] == [0, 1, 2, 5]
    assert slow.stats().rejected == 1


def test_asyncio():
    doubled, seen = recording(max_batch_size=3)

    @batched(jit=False)
    def exhausted(x):
        return next(iter(()))

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(doubled.acall(rows(9)), 0.01)
        with pytest.raises(RuntimeError, match="StopIteration"):
            await exhausted.acall(rows(1))
        return await asyncio.gather(doubled.acall(rows(1)), doubled.acall(rows(2)))

    assert asyncio.run(main()) == [2, 4]
    assert seen == [[1, 2]]


@pytest.mark.parametrize("jit", [True, False])
def test_functions_sessions_and_plain_calls_share_one_batch(jit):
    scale = ff.Variable(10.0)
    scaled = batched(max_batch_size=6, batch_timeout_micros=NEVER, jit=jit, result=lambda x: x)(lambda x: x * scale)
    with ff.Graph().as_default() as graph:
        fed = ff.placeholder(ff.float64, (None,))
        fetch = scaled(fed) + 1
    with ff.Session(graph=graph).as_default() as session:
        found = together(
            lambda: scaled(rows(1)),
            lambda: ff.function(lambda x: -scaled(x + 1))(rows(1)),
            lambda: session.run(fetch, {fed: [3]}),
            lambda: session.run(fetch, {fed: [4]}),
            lambda: ff.vmap(scaled)(rows([5], [6])),
        )
    assert_same(found, [rows(10), rows(-20), rows(31), rows(41), rows([50], [60])])
    assert (fetch.shape, scaled.stats().batches) == ((None,), 1)


def test_the_body_sees_variables_as_its_caller_does():
    scale = ff.Variable(1.0)
    scaled = batched(lambda x: x * scale)
    assert ff.function(lambda x: (scale.assign(2.0), scaled(x))[1])(rows(3)) == 6
    constant = ff.function(lambda: scaled(rows(3)))
    assert [constant(), scale.assign(5.0).numpy(), constant(), scaled(rows(1))] == [6, 5, 15, 5]
    with ff.Graph().as_default() as graph:
        weight, bias, fed = ff.Variable(1.0), ff.Variable(1.0), ff.placeholder(ff.float64, (None,))
        layer = batched(max_batch_size=2, batch_timeout_micros=NEVER)(lambda x, bias: x * weight + bias)
        fetch, init, change = layer(fed, bias), ff.global_variables_initializer(), weight.assign(10.0)
    sessions = [ff.Session(graph=graph) for _ in range(2)]
    sessions[0].run(init), sessions[1].run(init), sessions[1].run(change)
    assert together(*(lambda s=session: s.run(fetch, {fed: [2]}) for session in sessions * 2)) == [3, 21, 3, 21]
    assert layer.stats().batches == 2
    with pytest.raises(TraceError, match="cannot assign to"):
        batched(lambda x: x * scale.assign_add(1.0))(rows(1))


@pytest.mark.parametrize("jit", [True, False])
def test_a_gradient_is_an_error_that_points_to_stop_gradient(jit):
    x, doubled = ff.Variable([3.0]), batched(jit=jit)(lambda x: 2 * x)
    with ff.GradientTape(persistent=True) as tape:
        y = doubled(x * 1)
        stopped = ff.stop_gradient(y) * x
    assert tape.gradient(stopped, x).numpy() == 6
    with pytest.raises(NoGradientError, match="stop_gradient"):
        tape.gradient(y, x)
    with pytest.raises(TraceError, match="stop_gradient" if jit else "needs result="):
        ff.grad(lambda x: doubled(x).sum())(rows(1))


def test_a_gradient_for_a_variable_in_the_body_is_an_error():
    weight = ff.Variable(2.0)
    with ff.GradientTape() as tape:
        y = batched(lambda x: x * weight)(rows(1))
    with pytest.raises(NoGradientError, match="stop_gradient"):
        tape.gradient(y, weight)


def test_methods_and_a_body_that_calls_itself():
    class Model:
        def __init__(self, scale):
            self.scale = scale

        @batched(jit=False)
        def power(self, x, times):
            return self.power(x * self.scale, times - 1) if times else x

    assert [Model(2).power(rows(1), 3), Model(3).power.submit(rows(1), 2).result()] == [8, 9]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: batched(0),
        lambda: batched(max_batch_size=2.5),
        lambda: batched(batch_timeout_micros=-1),
        lambda: batched(allowed_batch_sizes=[4, 2]),
        lambda: batched(allowed_batch_sizes=[512]),
        lambda: batched(allowed_batch_sizes=[4], enable_large_batch_splitting=False),
        lambda: batched(max_batch_size=1, enable_large_batch_splitting=False)(np.negative)(rows(1, 2)),
        lambda: batched(np.add)(rows(1), rows(1, 2)),
        lambda: batched(np.negative)(np.array(1.0)),
        lambda: batched(np.negative)([1.0]),
    ],
)
def test_mistakes(mistake):
    with pytest.raises(ff.errors.InvalidArgumentError, match="test_batching"):
        mistake()


def test_nothing_is_kept():
    doubled, given = batched(lambda x: 2 * x), rows(1)
    doubled(given)
    doubled.close()
    references = [weakref.ref(doubled), weakref.ref(given)]
    del doubled, given
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@needs_posix
@forks_with_threads
def test_fork_and_exit_leave_nothing_hanging():
    code = """
        import os, numpy as np, fusedflow as ff
        doubled = ff.nondifferentiable_batch_function(max_batch_size=2, batch_timeout_micros=10**9)(lambda x: 2 * x)
        doubled(np.ones(2))
        waiting = doubled.submit(np.ones(1))
        waiting.add_done_callback(lambda done: print("at exit", done.result()))
        if not os.fork():
            print(type(waiting.exception(60)).__name__, doubled(np.ones(2)), flush=True)
        else:
            os.wait()
    """
    assert run_python(code) == "UnavailableError [2. 2.]\nat exit [2.]"


def test_stress():
    """Each row holds its caller's number, so a row that reaches the wrong caller is detected."""

    @batched(num_batch_threads=2, max_batch_size=16, batch_timeout_micros=200, allowed_batch_sizes=[9, 16])
    def compiled(x):
        ff.assert_that(x >= 0, "negative")
        return x + 0.5

    @batched(num_batch_threads=3, max_batch_size=7, batch_timeout_micros=100, max_enqueued_batches=4, jit=False)
    def plain(x):
        assert (x >= 0).all(), "negative"
        return x + 0.25

    def client(number):
        choose, outcomes = random.Random(number), []
        for call in range(625):
            function, added = choose.choice([(compiled, 0.5), (plain, 0.25)])
            shape, fails = (
                (choose.choice([0, 1, 1, 1, 2, 3, 20]), *choose.choice([(), (2,), (3, 2)])),
                choose.random() < 0.02,
            )
            x = (number * 625 + call) * 1000.0 + np.arange(np.prod(shape)).reshape(shape)
            x[-1:] *= -1 if fails and x.size and x.flat[-1] else 1
            try:
                future = function.submit(x)
                if choose.random() < 0.05:
                    future.cancel()
                found = future.result(120)
            except (UnavailableError, CancelledError) as error:
                outcomes.append(type(error))
            except AssertionError:
                assert (x < 0).any()
                outcomes.append(AssertionError)
            else:
                assert (x >= 0).all()
                assert found.shape == shape
                assert (found == x + added).all()
                outcomes.append(None)
        return outcomes

    with ThreadPoolExecutor(32) as pool:
        outcomes = [outcome for found in pool.map(client, range(32)) for outcome in found]
    compiled.close(), plain.close()
    assert len(outcomes) == sum(f.stats().calls + f.stats().rejected for f in (compiled, plain)) == 20_000
    assert outcomes.count(None) > 10_000
    assert min(outcomes.count(CancelledError), outcomes.count(AssertionError)) > 100


def test_a_list_of_rows_is_not_taken_for_a_nest():
    by_row = batched(max_batch_size=2, batch_timeout_micros=NEVER, jit=False)(lambda x: [2 * row for row in x])
    pair = batched(max_batch_size=2, batch_timeout_micros=NEVER, jit=False)(lambda x: [x, -x])
    wrong, right = ([function.submit(rows([n, n])) for n in (1, 2)] for function in (by_row, pair))
    assert [type(future.exception()) for future in wrong] == [FailedPreconditionError] * 2
    assert_same(right[1].result(), [rows([2, 2]), rows([-2, -2])])


def test_no_rows_within_a_session_and_a_callback_that_exits():
    with ff.Session() as session:
        fed, weight = ff.placeholder(ff.float64, (None,)), ff.Variable(3.0)
        fetch = batched(lambda x: x * weight)(fed)
        session.run(weight.initializer)
        assert_same(session.run(fetch, {fed: rows()}), rows())
    doubled, _ = recording(max_batch_size=2)
    doubled.submit(rows(1)).add_done_callback(sys.exit)
    assert [doubled(rows(2)), doubled(rows(3, 4))[0]] == [4, 6]

"""The asv suite. Workloads with `wrt` are timed as value and gradient."""

import functools
import itertools
import math
import statistics
import tempfile
import time
import timeit
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

import fusedflow as ff

from . import costs, function_race, gradient_race, loop_race, op_race, ordinary, programs
from .engines import with_fusedflow
from .race import WORKLOADS, share_of_peak

ROUNDS = 21


def prepared(name):
    run = with_fusedflow(WORKLOADS[name])(WORKLOADS[name].inputs(np.random.default_rng(0)))
    return run, run.func.explain(*run.args)


class Workloads:
    params = (list(WORKLOADS),)
    param_names = ("workload",)

    def setup(self, name):
        self.run, self.report = prepared(name)
        self.run()

    def time_run(self, _name):
        self.run()

    def peakmem_run(self, _name):
        self.run()

    def time_trace_and_plan(self, name):
        """All that a new shape costs, and one run."""
        with_fusedflow(WORKLOADS[name])(self.run.args)()

    def track_kernels(self, _name):
        return len(self.report.kernels)

    track_kernels.unit = "kernels"

    def track_share_of_peak(self, name):
        return share_of_peak(name, statistics.median(timeit.repeat(self.run, number=1, repeat=ROUNDS)))

    track_share_of_peak.unit = "ratio"


class Compiling:
    params = (list(WORKLOADS),)
    param_names = ("workload",)
    number, repeat, rounds, warmup_time = 1, 1, 3, 0  # A process compiles a kernel only once.

    def setup(self, name):
        self.run, self.cache = prepared(name)[0], tempfile.TemporaryDirectory()
        with ff.options(cache_dir=self.cache.name):
            ff.function(np.negative)(np.ones(10**6))

    def teardown(self, _name):
        self.cache.cleanup()

    def time_with_an_empty_cache(self, _name):
        with ff.options(cache_dir=self.cache.name):
            self.run()


class LargePrograms:
    params = (list(costs.LARGE),)
    param_names = ("program",)
    unit = "seconds"

    def track_cold_start(self, name):
        return costs.cold_start("fusedflow", name)


class Bandwidth:
    params = (["triad", "adam", "layer_norm", "standardize", "heat_step"],)
    param_names = ("workload",)
    unit = "ratio"

    def track_share_of_copy_bandwidth(self, name):
        """Bytes read and written in a second, over those of two threads that each copy half of 64 MB."""
        run, report = prepared(name)
        moved = sum(step.bytes_read + step.bytes_written for step in report.steps)
        source, target = np.ones((2, 2, 1 << 22))
        with ThreadPoolExecutor(2) as pool, ff.options(threads=2):
            return time_ratio(lambda: list(pool.map(np.copyto, target, source)), run, 5) * moved / (2 * source.nbytes)


class Overheads:
    def setup(self):
        self.x, self.lengths = np.ones(16), itertools.count(17)
        self.compiled = ff.function(lambda a, b: 2 * a + b)
        self.compiled(self.x, self.x)

    def time_warm_call(self):
        self.compiled(self.x, self.x)

    def track_warm_call_over_bare_numba(self):
        import numba

        @numba.njit
        def by_hand(a, b, result):
            for i in range(len(result)):
                result[i] = 2 * a[i] + b[i]

        x, compiled = self.x, self.compiled
        return time_ratio(lambda: compiled(x, x), lambda: by_hand(x, x, np.empty(16)), 5000)

    track_warm_call_over_bare_numba.unit = "ratio"

    def track_each_captured_array(self):
        """What one more array that is reached through an object adds to a warm call."""
        total = ff.function(lambda model: sum(layer.weights for layer in model))
        few, many = ([types.SimpleNamespace(weights=self.x + 1) for _ in range(count)] for count in (2, 12))
        times = [
            min(timeit.repeat(functools.partial(total, model), number=2000, repeat=ROUNDS)) for model in (few, many)
        ]
        return (times[1] - times[0]) / 10 / 2000 * 1e6

    track_each_captured_array.unit = "microseconds"

    def time_new_shape(self):
        x = np.ones(next(self.lengths))
        self.compiled(x, x)

    def timeraw_first_result_with_a_warm_cache(self):
        return "import numpy as np, fusedflow as ff; ff.function(lambda a, b: 2 * a + b)(np.ones(16), np.ones(16))"


class Growth:
    params = (list(programs.OF_ANY_LENGTH),)
    param_names = ("program",)
    unit, timeout, ops = "ratio", 300, 1000

    def track_ten_times_the_ops(self, name):
        """The time to trace, optimise and compile 10,000 ops, over that for 1,000."""
        with tempfile.TemporaryDirectory() as cache, ff.options(cache_dir=cache):
            ff.function(np.negative)(np.ones(100))

            def run(ops):
                with ff.Graph().as_default(), ff.Session() as session:  # In a graph, loops unroll.
                    x = ff.placeholder(ff.float64, (100,))
                    session.run(ff.function(programs.OF_ANY_LENGTH[name])(x, ops), {x: np.ones(100)})

            few, many = (timeit.timeit(functools.partial(run, ops), number=1) for ops in (self.ops, 10 * self.ops))
        return many / few


def time_ratio(first, second, calls):
    """How many times as long `first` takes as `second`: the median of rounds in which they take turns."""
    first(), second()
    return statistics.median(
        timeit.timeit(first, number=calls) / timeit.timeit(second, number=calls) for _ in range(ROUNDS)
    )


class Sessions:
    unit = "ratio"

    def setup(self):
        self.session = ff.Session()

    def small_run(self, identities=0):
        with self.session.graph.as_default():
            x = ff.placeholder(ff.float64, (None,))
            y = 2 * x
            for _ in range(identities):
                y = ff.identity(y)
            return functools.partial(self.session.run, y + x, {x: np.ones(16)})

    def track_run_over_function_call(self):
        return time_ratio(self.small_run(), functools.partial(ff.function(lambda x: 2 * x + x), np.ones(16)), 2000)

    def track_1000_identities_over_none(self):
        return time_ratio(self.small_run(identities=1000), self.small_run(), 2000)

    def track_branches_in_sequence_over_side_by_side(self):
        """Each branch is a sort, which NumPy runs on one thread."""
        with self.session.graph.as_default():
            values = [ff.Variable(row) for row in np.random.default_rng(0).random((2, 1_000_000))]
            branches = [each.assign(np.sort(each)).op for each in values]
            both = ff.group(branches)
            self.session.run(ff.global_variables_initializer())
        with ff.options(threads=2):
            return time_ratio(lambda: [*map(self.session.run, branches)], lambda: self.session.run(both), 2)


@ff.elementwise_op
def softplus(x):
    return max(x, 0.0) + math.log1p(math.exp(-abs(x)))


@ff.elementwise_op
def huber(x):
    if abs(x) < 1:
        return 0.5 * x * x
    return abs(x) - 0.5


class Plugins:
    params = (["float32", "float64"],)
    param_names = ("dtype",)
    unit = "ratio"

    def setup(self, dtype):
        self.x = np.random.default_rng(0).standard_normal(1_000_000).astype(dtype)

    def over_built_in(self, op, formula):
        ours, theirs = ff.function(lambda x: op(2 * x) + x), ff.function(lambda x: formula(2 * x) + x)
        np.testing.assert_allclose(ours(self.x), theirs(self.x), atol=1e-5)
        return time_ratio(lambda: ours(self.x), lambda: theirs(self.x), 10)

    def track_softplus_over_built_in_ops(self, _dtype):
        return self.over_built_in(softplus, lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x))))

    def track_huber_over_built_in_ops(self, _dtype):
        return self.over_built_in(huber, lambda x: np.where(abs(x) < 1, 0.5 * x * x, abs(x) - 0.5))


class Lanes:
    """Scalar programs whose trip counts differ between elements."""

    unit = "ratio"

    def setup(self):
        self.x = np.random.default_rng(0).uniform(0.5, 3, 200_000)

    def over_numba(self, ours):
        theirs = numba.vectorize(["f8(f8)"])(op_race.cube_root)
        np.testing.assert_allclose(ours(self.x), theirs(self.x), rtol=1e-11)
        return time_ratio(lambda: theirs(self.x), lambda: ours(self.x), 1)

    def track_numba_over_vmap(self):
        return self.over_numba(ff.vmap(op_race.cube_root))

    def track_numba_over_an_elementwise_op(self):
        return self.over_numba(ff.function(ff.elementwise_op(op_race.cube_root)))


class Ordinary:
    params = (list(ordinary.PROGRAMS),)
    param_names = ("program",)
    unit = "ratio"

    def track_plain_over_ours(self, name):
        plain, arguments = ordinary.PROGRAMS[name]
        ours, theirs = (lambda f=f: f(*arguments(np.random.default_rng(0))) for f in (ff.function(plain), plain))
        with warnings.catch_warnings(action="ignore", category=ff.errors.PerformanceWarning):
            np.testing.assert_allclose(ours(), theirs(), rtol=1e-9, atol=1e-12)
            return time_ratio(theirs, ours, 1)


class Loops:
    params = (list(loop_race.PROGRAMS),)
    param_names = ("program",)
    unit, timeout = "ratio", 300

    def track_faster_of_plain_and_njit_over_ours(self, name):
        return loop_race.speedup(loop_race.race(name, ROUNDS)[0])


class Gradients:
    params = (list(gradient_race.PROGRAMS),)
    param_names = ("program",)
    unit, timeout = "ratio", 300

    def track_gradient_over_forward(self, name):
        seconds, error = gradient_race.race(name, ROUNDS)
        assert error < 1e-4
        return seconds["gradient"] / seconds["forward"]


class Functions:
    params = (list(function_race.FUNCTIONS), function_race.SIZES)
    param_names = ("function", "size")
    unit, timeout = "ratio", 300

    def track_numpy_over_ours(self, name, size):
        return function_race.speedup(name, size)


class Programs:
    unit = "ratio"

    def setup(self):
        self.lorenz = functools.partial(programs.lorenz, np, ff.scan)

    def track_jacobi_numpy_over_ours(self):
        ours, theirs = np.random.default_rng(0).random((2, 700, 700))
        ours[...], compiled, before = theirs, ff.function(programs.jacobi), ff.stats()
        compiled(ours), programs.jacobi(theirs)
        np.testing.assert_array_equal(ours, theirs)
        after = ff.stats()
        assert after.kernels_compiled + after.kernels_loaded <= before.kernels_compiled + before.kernels_loaded + 4
        return time_ratio(lambda: programs.jacobi(theirs), lambda: compiled(ours), 1)

    def track_stencil_beyond_the_cache_over_within_it(self):
        @ff.function
        def sweeps(a, b):
            for _ in range(32):
                for old, new in ((a, b), (b, a)):
                    new[1:-1, 1:-1] = 0.25 * (old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2])

        large, small = np.ones((2, 3000, 1500)), np.ones((2, 300, 1500))
        large, small = (functools.partial(sweeps, *map(np.copy, grids)) for grids in (large, small))
        return time_ratio(large, small, 1) / 10

    def track_scan_over_numba(self):
        import numba

        ours, theirs = (
            functools.partial(function, *programs.LORENZ_INPUTS)
            for function in (ff.function(self.lorenz), numba.njit(programs.lorenz_by_hand))
        )
        np.testing.assert_array_equal(ours(), theirs())
        return time_ratio(ours, theirs, 10)

    def track_scan_gradient_jax_over_ours(self):
        try:
            import jax
        except ImportError:
            return math.nan  # asv shows it as skipped.
        jax.config.update("jax_enable_x64", True)
        ours = ff.value_and_grad(lambda *args: (self.lorenz(*args) ** 2).mean())
        theirs = jax.jit(jax.value_and_grad(lambda *a: (programs.lorenz(jax.numpy, jax.lax.scan, *a) ** 2).mean()))
        inputs = programs.LORENZ_INPUTS
        np.testing.assert_allclose(ours(*inputs)[1], theirs(*inputs)[1], rtol=1e-6)
        return time_ratio(lambda: jax.block_until_ready(theirs(*inputs)), lambda: ours(*inputs), 3)

    def track_normals_numpy_over_ours(self):
        ours, theirs = ff.random.default_rng(0), np.random.default_rng(0)
        return time_ratio(lambda: theirs.standard_normal(10**7), lambda: ours.standard_normal(10**7), 1)

    def track_one_element_update_large_over_small(self):
        def bump(x):
            x[5] += 1

        compiled, large, small = ff.function(bump), np.zeros(10**7), np.zeros(10)
        return time_ratio(lambda: compiled(large), lambda: compiled(small), 1000)


class Batching:
    params = (["array", "variable"],)
    param_names = ("weights",)
    unit = "ratio"

    def setup(self, kind):
        weights = np.random.default_rng(0).standard_normal((2048, 2048), np.float32)
        weights = ff.Variable(weights) if kind == "variable" else weights
        self.layer, self.rows = lambda x: np.maximum(x @ weights, 0), np.ones((64, 2048), np.float32)
        self.batched = ff.nondifferentiable_batch_function(max_batch_size=64)(self.layer)
        for size in (*range(1, 10), 64):
            self.batched(self.rows[:size])

    def track_throughput_of_64_clients_over_one_thread(self, _kind):
        """The one thread calls the compiled layer itself, so it waits for no batch."""
        compiled, row = ff.function(self.layer), self.rows[:1]

        def client(function, calls=10):
            for _ in range(calls):
                function(row)

        with ThreadPoolExecutor(64) as pool:
            return time_ratio(lambda: client(compiled, 640), lambda: list(pool.map(client, [self.batched] * 64)), 1)

    def track_lone_wait_beyond_its_timeout(self, _kind):
        doubled, row = ff.nondifferentiable_batch_function(batch_timeout_micros=5000)(lambda x: 2 * x), self.rows[:1]
        return statistics.median(timeit.repeat(lambda: doubled(row), number=1, repeat=101)) * 1000 - 5

    track_lone_wait_beyond_its_timeout.unit = "ms"

    def track_kernels_for_other_sizes(self, _kind):
        before = ff.stats()
        for size in range(1, 65):
            self.batched(self.rows[:size])
        return ff.stats().kernels_compiled + ff.stats().kernels_loaded - before.kernels_compiled - before.kernels_loaded

    track_kernels_for_other_sizes.unit = "kernels"


class Clusters:
    unit, timeout = "ratio", 300

    def setup(self):
        self.cluster = ff.Cluster.local({"worker": 2}, threads=1)
        self.session = ff.Session(self.cluster)
        self.bare = functools.partial(self.bare_task, next(iter(self.cluster.client.nthreads())))

    def teardown(self):
        self.cluster.close()

    def bare_task(self, address):
        return self.cluster.client.submit(abs, 1, workers=[address], pure=False).result()

    def relay(self, size):
        """A run in which an array of that many bytes goes from one task to the other."""
        with self.session.graph.as_default():
            x = ff.placeholder(ff.float64, ())
            with ff.device("/job:worker/task:0"):
                y = x + ff.arange(size // 8)
            with ff.device("/job:worker/task:1"):
                return functools.partial(self.session.run, y.sum(), {x: 1.0})

    def track_two_task_step_over_a_bare_task(self):
        return time_ratio(self.relay(8), self.bare, 10)

    def track_one_worker_over_two(self):
        def halves_on(*tasks):
            with self.session.graph.as_default():
                x, totals = ff.placeholder(ff.float64, (None,)), []
                for task, width in zip(tasks, (1.0, 2.0), strict=True):
                    with ff.device(f"/job:worker/task:{task}"):
                        totals.append(np.sin((x[:, None] - x) / width).sum())
                return functools.partial(self.session.run, totals, {x: np.linspace(0, 1, 8000)})

        return time_ratio(halves_on(0, 0), halves_on(0, 1), 1)

    def track_latency_of_a_task(self):
        run = self.relay(8)
        return statistics.median(timeit.repeat(run, number=1, repeat=10 * ROUNDS)) * 1000 / 2

    def track_client_and_scheduler_time_for_a_task(self):
        """They share this process."""
        run = self.relay(8)
        return timeit.timeit(run, run, time.process_time, number=10 * ROUNDS) * 1000 / (2 * 10 * ROUNDS)

    def track_worker_to_worker(self):
        return 64 / statistics.median(timeit.repeat(self.relay(64_000_000), number=1, repeat=ROUNDS))

    track_latency_of_a_task.unit = track_client_and_scheduler_time_for_a_task.unit = "ms"
    track_worker_to_worker.unit = "MB/s"

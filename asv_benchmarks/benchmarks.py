"""The asv suite. Workloads with `wrt` are timed as value and gradient, though NumPy computes only their value."""

import functools
import itertools
import math
import statistics
import timeit

import numpy as np

import fusedflow as ff

from .workloads import WORKLOADS


class Workloads:
    params = (list(WORKLOADS),)
    param_names = ("workload",)

    def setup(self, name):
        self.program = functools.partial(WORKLOADS[name].program, np)
        self.inputs = WORKLOADS[name].inputs(np.random.default_rng(0))
        wrt = WORKLOADS[name].wrt
        self.compile = functools.partial(ff.value_and_grad, argnums=wrt) if wrt else ff.function
        self.compiled = self.compile(self.program)
        self.compiled(*self.inputs)

    def time_fusedflow(self, _name):
        self.compiled(*self.inputs)

    def time_numpy(self, _name):
        self.program(*self.inputs)

    def time_trace_and_plan(self, _name):
        """All that a new shape costs, and one run."""
        self.compile(self.program)(*self.inputs)

    def track_kernels(self, _name):
        return len(self.compiled.explain(*self.inputs).kernels)

    track_kernels.unit = "kernels"


class Overheads:
    def setup(self):
        self.x, self.lengths = np.ones(16), itertools.count(17)
        self.compiled = ff.function(lambda a, b: 2 * a + b)
        self.compiled(self.x, self.x)

    def time_warm_call(self):
        self.compiled(self.x, self.x)

    def time_new_shape(self):
        x = np.ones(next(self.lengths))
        self.compiled(x, x)

    def timeraw_first_result_with_a_warm_cache(self):
        return "import numpy as np, fusedflow as ff; ff.function(lambda a, b: 2 * a + b)(np.ones(16), np.ones(16))"


def time_ratio(first, second, calls):
    """How many times as long `first` takes as `second`: the median of rounds in which they take turns."""
    first(), second()
    return statistics.median(
        timeit.timeit(first, number=calls) / timeit.timeit(second, number=calls) for _ in range(21)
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
        """Each branch is a chain of complex ops, which NumPy runs on one thread."""
        with self.session.graph.as_default():
            waves = [ff.Variable(np.linspace(0, 1, 200_000) * phase) for phase in (1j, 2j)]
            branches = [wave.assign(np.log(np.exp(wave))).op for wave in waves]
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

"""The asv suite. Workloads with `wrt` are timed for their value alone."""

import functools
import itertools

import numpy as np

import fusedflow as ff

from .workloads import WORKLOADS


class Workloads:
    params = (list(WORKLOADS),)
    param_names = ("workload",)

    def setup(self, name):
        self.program = functools.partial(WORKLOADS[name].program, np)
        self.inputs = WORKLOADS[name].inputs(np.random.default_rng(0))
        self.compiled = ff.function(self.program)
        self.compiled(*self.inputs)

    def time_fusedflow(self, _name):
        self.compiled(*self.inputs)

    def time_numpy(self, _name):
        self.program(*self.inputs)

    def time_trace_and_plan(self, _name):
        """All that a new shape costs, and one run."""
        ff.function(self.program)(*self.inputs)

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

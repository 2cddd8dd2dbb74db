"""Random graphs with state and control edges, run compiled and on NumPy, and compared with a simple model."""

import functools
import io
import random

import numpy as np
import pytest

import fusedflow as ff

KINDS = ["add", "mix", "total", "costly", "identity", "identity", "group", "assign", "assign_add", "print", "print"]


def compute(kind, a, b):
    if kind == "add":
        return (a + b) % 11
    if kind == "mix":
        return (a[::-1] * 2 + b) % 11
    if kind == "total":
        return (a + b.sum()) % 11
    return ((a * 1j).imag.astype(int) + b) % 11


class Case:
    def __init__(self, seed):
        choose, self.size = random.Random(seed), 150_000 if seed % 2 else 20
        self.log, self.graph = io.StringIO(), ff.Graph()
        self.initial = [np.arange(self.size) % (3 + place) for place in range(3)]
        # Each step: its kind, its two operands, its control inputs and its variable. Steps 0 to 2 are the variables.
        self.steps = [("variable", (), (), place) for place in range(3)]
        with self.graph.as_default():
            self.made = [ff.Variable(value) for value in self.initial]
            for number in range(3, 30):
                tensors = [place for place, made in enumerate(self.made) if isinstance(made, ff.Tensor)]
                kind, operands = choose.choice(KINDS), choose.choices(tensors, k=2)
                operands = operands[: 0 if kind == "group" else 2 if kind in KINDS[:4] else 1]
                control, variable = choose.sample(range(number), choose.choice((0, 0, 1, 2))), choose.randrange(3)
                if kind.startswith("assign") and operands[0] == variable:
                    kind = "identity"
                self.steps.append((kind, operands, control, variable))
                with ff.control_dependencies([self.made[place] for place in control]):
                    self.made.append(self.build(number, kind, [self.made[place] for place in operands], variable))
            self.init = ff.global_variables_initializer()
        self.runs = [choose.sample(range(30), choose.randint(1, 8)) for _ in range(2)] * 2

    def build(self, number, kind, operands, variable):
        if kind == "print":
            return ff.print(number, operands[0].sum(), file=self.log)
        if kind.startswith("assign"):
            return getattr(self.made[variable], kind)(*operands)
        if kind in ("identity", "group"):
            return getattr(ff, kind)(*operands)
        # Inside one function, the read of a variable is ordered after the ancestors of both operands.
        reads_variable = any(isinstance(operand, ff.Variable) for operand in operands)
        return (ff.function(compute) if reads_variable else compute)(kind, *operands)

    @functools.cache  # noqa: B019
    def ancestors(self, number):
        _, operands, control, _ = self.steps[number]
        return {number}.union(*map(self.ancestors, {*operands, *control}))

    def model(self, state, fetches):
        values, written, printed, start = {}, {}, [], list(state)
        for number in sorted(set().union(*map(self.ancestors, fetches))):
            kind, operands, _, variable = self.steps[number]
            earlier = sorted(self.ancestors(number) & written.keys())
            seen = dict(enumerate(start)) | {written[place]: values[place] for place in earlier}
            args = [seen[place] if place < 3 else values[place] for place in operands]
            if kind.startswith("assign"):
                values[number] = state[variable] = args[0] + (state[variable] if kind == "assign_add" else 0)
                written[number] = variable
            elif kind == "print":
                printed.append(f"{number} {args[0].sum()}")
            elif kind != "group":
                values[number] = (
                    start[variable] if kind == "variable" else compute(kind, *args) if args[1:] else args[0]
                )
        return [values.get(number) for number in fetches], printed


@pytest.mark.parametrize("seed", range(24))
def test_values_and_effects(seed):
    case = Case(seed)
    for jit in (False, True):
        session, state = ff.Session(graph=case.graph), list(case.initial)
        with ff.options(jit=jit, threads=3):
            session.run(case.init)
            for fetches in case.runs:
                start = case.log.tell()
                actual = session.run([case.made[number] for number in fetches])
                expected, printed = case.model(state, fetches)
                np.testing.assert_equal(actual, expected)
                np.testing.assert_equal(session.run(case.made[:3]), state)
                # The order of creation is an order of dependency, so no effect has run before one that it waits for.
                assert case.log.getvalue()[start:].splitlines() == printed

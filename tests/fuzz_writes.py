"""Random sequences of views and writes, on arguments that may overlap, against NumPy.

python tests/fuzz_writes.py FIRST_SEED COUNT
"""

import random
import re

import numpy as np
import pytest
from fuzz import Writer, main
from helpers import assert_same

import fusedflow as ff

SIZES = (1, 2, 3, 3, 4, 4, 6, 9, 16, 40, 150)


class Mutator(Writer):
    def __init__(self, seed):
        self.seed, self.random, self.lines = seed, random.Random(seed), []
        choose = self.random
        self.shape = [choose.choice(SIZES) for _ in range(choose.choice((1, 2, 2, 3)))]
        self.shape[0] = min(self.shape[0], 30_000 // int(np.prod(self.shape[1:])))
        self.dtype = choose.choice(("f8", "f8", "f4", "i4", "u1"))
        choices = [
            "a",
            "b",
            "b",
            "b.T",
            "a.T",
            f"a[{self.index(self.shape)}, ...]",
            f"b[{self.index(self.shape)}, ...]",
        ]
        self.arguments = [
            "a",
            *(choose.choice(choices).replace("..., ...", "...") for _ in range(choose.randint(0, 2))),
        ]
        self.parameters = [*(f"v{place}" for place in range(len(self.arguments))), "i"]
        self.values = dict(zip(self.parameters, self.inputs()[1], strict=True))
        self.indices = self.values.pop("i")
        for _ in range(choose.choice((2, 4, 8, 14))):
            self.attempt()
        self.results = [self.pick() for _ in range(choose.randint(1, 3))]

    def description(self):
        return f"seed {self.seed}, {self.dtype}{self.shape}, arguments {self.arguments}\n{self.source()}"

    def inputs(self):
        rng = np.random.default_rng(self.seed)
        wholes = {name: rng.integers(0, 5, self.shape).astype(self.dtype) for name in "ab"}
        return wholes.values(), [*(eval(text, {}, wholes) for text in self.arguments), rng.integers(-99, 99, 5)]

    def place(self, name):
        choose, shape = self.random, np.shape(self.values[name])
        if not shape or 0 in shape or choose.random() < 0.5:
            return f"{name}[{self.index(shape)}]"
        axis = choose.randrange(len(shape))
        size, before = shape[axis], ":, " * axis
        return f"{name}[" + choose.choice([
            f"{before}i % {size}", f"{before}i[1] % {size} - {size}", f"{before}[0, -1, 0]",
            f"{before}i[0] % {max(size - 1, 1)} : i[0] % {max(size - 1, 1)} + {min(size, 2)}",
            ", ".join(f"(i + {at}) % {length}" for at, length in enumerate(shape)),
            f"i[2] % {shape[0]}, ..., i % {shape[-1]}",
        ]) + "]"  # fmt: skip

    def attempt(self):
        choose, name, a, b = self.random, f"v{len(self.values)}", self.pick(), self.pick()
        target, shape = self.place(a), np.shape(self.values[a])
        twin = b + target[len(a) :]
        new = choose.choice(
            ("np.uint8(2)", f"{twin} + 1", f"np.copy({twin}[::-1])", f"{self.place(b)} * 1", f"{b}.max()")
        )
        is_inside = f"{b} > 2"
        line = choose.choice([
            *[f"{target} = {new}"] * 3, f"{target} += {new}", f"{a} += {b}", f"{a} -= {a}[::-1]", f"{a}[...] = {b} % 3",
            f"{a}[...] = {b}",
            f"{a}[1:] = {a}[:-1]", f"np.add({a}, {b}, out={self.place(a)})", f"{a}[{is_inside}] = 1",
            f"{a}[{is_inside}] += {b}[{is_inside}]",
            f"np.add.at({a}, np.s_{target[len(a) :]}, {target} * 0 + np.max({new}))",
            *[f"{name} = {target}"] * 2, f"{name} = {a}.T", f"{name} = {a}.copy()", f"{name} = {a} * 2 - {b}",
            f"{name} = {a}.reshape({self.factors(shape)})", f"{name} = {a}.max(-1)", f"{name} = np.zeros_like({a})",
            f"{name} = np.sort({a})", f"{name} = {target}.copy()",
        ])  # fmt: skip
        if is_inside in line and not np.size(self.values[b]):  # NumPy takes an empty mask of any shape.
            return
        trial = self.values | {"i": self.indices}
        if self.run(line, trial):
            self.values = {key: value for key, value in trial.items() if key != "i"}


def twice_in_a_loop(program, is_native):
    """The program as the body of a loop, whose carries are C-ordered copies of the arguments."""

    def step(carries, _):
        return carries, [np.copy(result) for result in program(*carries)]

    def looped(*arguments):
        carries = [np.copy(argument, "K" if is_native else "C") for argument in arguments]
        if is_native:
            return ff.scan(step, carries, length=2)
        return carries, list(map(np.stack, zip(step(carries, 0)[1], step(carries, 1)[1], strict=True)))

    return looped


UNFIT = r"with a traced start does not fit|shape \(2,.* does not broadcast"


#: Each raises, and a compiled function finds that out only as it runs.
FAILURES = [
    "i[i[0] + 999]",
    "i[int(v0.sum() % 2) + 5]",
    "assert i[0] > 99",
    "for q in range(99): v0[q % len(v0)] += 1 // int(q < i[0] % 5)",
]


def check_failure(seed):
    """A program that raises leaves the writes before that line, and none after it. Returns whether it compiled."""
    writer, namespace, errors = Mutator(seed), {"np": np}, []
    writer.lines, writer.results = writer.lines[: writer.random.randint(1, 6)], ["v0"]
    writer.lines.insert(writer.random.randint(0, len(writer.lines)), writer.random.choice(FAILURES))
    if seed % 2 and writer.arguments[1:2] == ["b"]:
        writer.lines.append("v0[...] = v1")
    exec(writer.source(), namespace)
    (their_wholes, theirs), (our_wholes, ours) = writer.inputs(), writer.inputs()
    for program, arguments in (namespace["program"], theirs), (ff.function(namespace["program"], strict=True), ours):
        with pytest.raises((IndexError, AssertionError, ZeroDivisionError, ValueError, ff.errors.TraceError)) as raised:
            program(*arguments)
        errors.append(raised.value)
    if isinstance(errors[1], ff.errors.FusedFlowError):
        return False
    try:
        assert repr(errors[0]) == repr(errors[1])
        assert_same(list(our_wholes), list(their_wholes), zero_signs=False)
    except AssertionError as error:
        error.add_note(writer.description())
        raise
    return True


def check_seed(seed, device=None):
    """Returns whether the program ran, rather than meeting one of the refusals that it may."""
    writer, namespace = Mutator(seed), {"np": np}
    exec(writer.source(), namespace)
    (their_wholes, theirs), (our_wholes, ours) = writer.inputs(), writer.inputs()
    plain = compiled = namespace["program"]
    if seed % 3 == 0 and all(np.ndim(argument) for argument in ours):
        plain, compiled = twice_in_a_loop(plain, False), twice_in_a_loop(plain, True)
    try:
        expected = plain(*theirs)
    except ValueError:  # The writer saw other values under a mask.
        return False
    try:
        with ff.options(jit=seed % 8 != 0):
            assert_same(ff.function(compiled, device=device, strict=True)(*ours), expected, zero_signs=False)
        assert_same(list(our_wholes), list(their_wholes), zero_signs=False)
    except Exception as error:
        if isinstance(error, ff.errors.TraceError) and re.search(
            "may or may not reach|length of x.mask|with a bool", str(error)
        ):
            return False
        # NumPy would cut such a slice short at the end of an axis.
        if isinstance(error, ff.errors.FusedFlowError) and " + 2]" in writer.source() and re.search(UNFIT, str(error)):
            return False
        error.add_note(writer.description())
        raise
    return True


if __name__ == "__main__":
    main(check_seed)
    main(check_failure)

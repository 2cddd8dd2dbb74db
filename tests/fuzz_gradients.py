"""Differentiates the random programs of `fuzz_loops`, and compares that with finite differences of the plain ones.

Reverse and forward mode must agree, and leave the arguments as one plain call does. Some programs are also
differentiated twice, or mapped. Run `python tests/fuzz_gradients.py SEED COUNT`.
"""

import collections
import contextlib
import linecache
import sys
import warnings
from unittest import mock

import numpy as np
from fuzz_loops import PRELUDE_CODE, N, Writer

import fusedflow as ff
from fusedflow._compiler.backends.cpu import forking, loop_schedule
from fusedflow._jit import attempt

# Products make the programs nonlinear, so that the backward pass needs what they overwrite.
NONLINEAR = {
    "F": ["math.sin(F * F)", "(F * a[P] % 5)", "(F * m[P, P] % 5)", "np.tanh(a[:j] @ x[:j])", "np.sin(V).sum()"],
    "X": ["np.sin(X * X)", "np.tanh(m @ X / 99)"],
    "statement": ["a[P] *= math.cos(F)", "m[P, P] = math.sin(m[P, P] * F)", "m[P, j:] *= np.cos(m[P, j:])"],
}
LOSS = """
def total(value):
    if isinstance(value, (tuple, list)):
        return sum(total(item) for item in value)
    return 0.0 if value is None else np.sum(np.sin(value * 0.3 + 1))

def loss(a, b, m, c, k, u, h, box, n, flag):
    result = main(a, b, m, k, u, h, box, n, c, flag)
    return result + total((a[::2], b, m * WEIGHTS, h, box.w, box.t))
"""
RESULTS = ["s + 2 * z + y @ v / 99 + w[1]", "s * z / 99", "F", "np.sin(V).sum()", "np.sum(np.array(out)) + y[0]"]
STEP = 1e-6
#: How many programs have been compared, have raised an error, and have had no smooth result.
TALLY = collections.Counter()


def program(seed):
    writer = Writer(seed)
    for symbol, options in writer.rules.items():
        options[:] = [option for option in options if "float16" not in option] + 2 * NONLINEAR.get(symbol, [])
    body = writer.source().replace("return None", "return z").rpartition("return ")[0]
    return f"{body}return {writer.expand(writer.random.choice(RESULTS))}\n{LOSS}"


def arguments(seed, world, shift=0.0):
    rng, direction = np.random.default_rng(seed), tangents(seed)
    a, b, w, h = rng.uniform(-2, 7, (4, N))
    floats = [x + shift * t for x, t in zip((a, b, rng.uniform(0, 5, (N, N)), 1.37), direction, strict=True)]
    k = rng.integers(0, N, N)
    return [*floats, k, k.astype(np.uint8), h.copy(), world["Box"](w.copy()), N - 1 - seed % 7, bool(seed % 2)]


def tangents(seed):
    rng = np.random.default_rng(seed + 1)
    return *rng.standard_normal((2, N)), rng.standard_normal((N, N)), 0.7


def along(seed, gradients):
    return sum(np.sum(g * t) for g, t in zip(gradients, tangents(seed), strict=True))


def slope(function):
    """Extrapolated central differences, or None where the one-sided ones show that the function is not smooth."""
    low, middle, high = map(function, (-STEP, 0.0, STEP))
    is_smooth = abs(high - 2 * middle + low) < 1e-3 * abs(high - low) + 1e-12 * abs(middle) and abs(middle) < 1e6
    if not is_smooth:
        return None
    return (4 * (function(STEP / 2) - function(-STEP / 2)) - (high - low) / 2) / (3 * STEP)


def state(given):
    box = given[7]
    return np.hstack([*(np.ravel(x) for x in given[:7]), box.w, box.t, box.n, len(box.log), box.rng.random()])


def compare(seed, world):
    loss, reverse = world["loss"], ff.value_and_grad(world["loss"], (0, 1, 2, 3))
    try:
        expected = loss(*(plain := arguments(seed, world)))
        expected_slope = slope(lambda shift: loss(*arguments(seed, world, shift)))
    except Exception:
        return "raises"
    if expected_slope is None:
        return "not smooth"
    value, gradients = reverse(*(given := arguments(seed, world)))
    np.testing.assert_allclose(value, expected, rtol=1e-7, atol=1e-7)
    np.testing.assert_allclose(state(given), state(plain), rtol=1e-7, atol=1e-7)
    np.testing.assert_allclose(along(seed, gradients), expected_slope, rtol=1e-4, atol=1e-5 + 1e-8 * abs(expected))

    def of_floats(function):
        rest = arguments(seed, world)[4:]
        return lambda *floats: function(*floats, *rest)

    floats = arguments(seed, world)[:4]
    if seed % 4 == 1:
        forward = ff.jvp(of_floats(loss), floats, tangents(seed))[1]
        np.testing.assert_allclose(forward, along(seed, gradients), rtol=1e-8, atol=1e-9)
    elif seed % 8 == 2 and (curve := slope(lambda h: along(seed, reverse(*arguments(seed, world, h))[1]))) is not None:
        first, direction = of_floats(reverse), tangents(seed)

        def directional(*floats):
            return sum(np.sum(g * t) for g, t in zip(first(*floats)[1], direction, strict=True))

        is_reverse = seed % 16 == 2
        found = ff.grad(directional, (0, 1, 2, 3))(*floats) if is_reverse else ff.jvp(directional, floats, direction)
        np.testing.assert_allclose(along(seed, found) if is_reverse else found[1], curve, rtol=1e-4, atol=1e-4)
    return "compared"


def finish_only_by_value(found, outcome, finish=attempt._finish):
    if not found.capture.policy.is_by_value:
        raise ff.errors.TraceError("the test asks for the last resort")
    finish(found, outcome)


def check(seed):
    source, name = program(seed), f"<gradients {seed}>"
    linecache.cache[name] = (0, None, source.splitlines(keepends=True), name)
    world = {"__name__": "program", "N": N, "WEIGHTS": np.random.default_rng(0).random((N, N))}
    exec(PRELUDE_CODE, world)
    exec(compile(source, name, "exec"), world)
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            # The arrays are tiny, so some programs are given almost no memory, and others threads for any loop.
            stack.enter_context(ff.options(gradient_memory=(1 << 29, 1 << 29, 40, 700, 5000)[seed % 5]))
            if seed % 7 < 3:
                stack.enter_context(
                    mock.patch.multiple(forking, LEAST_FORKED=8, _CHUNK_WORK=8, _WORK_PER_COPIED=1, _NEAR=3)
                )
                stack.enter_context(mock.patch.object(loop_schedule, "LEAST_FORKED", 8))
            if seed % 13 == 5:
                stack.enter_context(mock.patch.object(attempt, "_finish", finish_only_by_value))
            outcome = compare(seed, world)
    except Exception as error:
        error.add_note(f"seed {seed}\n{source}")
        raise
    finally:
        linecache.cache.pop(name, None)
    TALLY[outcome] += 1
    return outcome


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    for number in range(first, first + count):
        check(number)
    print(dict(TALLY))

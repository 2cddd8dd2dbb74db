"""Random programs that take any sizes, each called with many. A family's region must act as a fresh capture does.

Run `python tests/fuzz_sizes.py SEED COUNT`. The sizes often equal one another, or a number in the program.
"""

import random
from collections import Counter

import numpy as np
from fuzz import main

import fusedflow as ff
from fusedflow._base.counters import COUNTS

NUMBERS = [1, 2, 3, 9, 10, 12, 16, 33]
SIZES = [0, 1, 2, 8, 9, 10, 11, 12, 13, 16, 18, 20, 24, 32, 33, 34, 40, 64, 65, 100, 128, 300]
TALLY = Counter()

# `a` and `b` are n by m, `u` has n elements, and `v` has m.
EXPRESSIONS = """
{a} + {a}; {a} * {v}; {a} - {u}[:, None]; np.tanh({a}); np.where({a} > {a}, {a}, {s}); {a} / {n}; {a}[::-1]; {a}.T.T
np.roll({a}, {k}, {axis}); np.pad({a}, 1)[2:, :-2]; np.concatenate([{a}[{k}:], {a}[:{k}]]); np.cumsum({a}, {axis})
{a} - {a}.mean({axis}, keepdims=True); {a} / (1 + {a}.var({axis}, keepdims=True)); np.outer({u}, {v})
np.full_like({a}, {n}); {a}.copy().reshape(-1).reshape(a.shape); {a}.reshape(len(a), -1); np.ones(a.shape) * {v}
({a} @ {a}.T) @ {a} / a.size; np.stack([{a}, {a}]).max(0); np.broadcast_to({v}, (len(u), v.size)) + 1
np.sort({a}, {axis}); np.expand_dims({a}, 1).squeeze(1); np.concatenate([{a}[:, ::2], {a}[:, 1::2]], 1)
{a} + {a}[{k} - 1]; {a}[np.argsort({u})]; np.diff({a}, axis=0, prepend=0)
np.pad({a}, {k}, "reflect")[: len(a), -len(v) :]; np.pad({a}, (2, {k}), "wrap")[-len(a) :, : len(v)]
np.tile({a}, 2)[:, ::2]; np.pad({a}, 3, "edge")[6:, :-6]
""", """
{a}.sum(1); {a} @ {v}; {u} * {s}; {u}[::-1]; {a}[:, {k}]; {a}[:, -{k}:].mean(1); np.arange(len(u)) + {u}
{a}.argmax(1) * 1.0; np.cumsum({u}); np.roll({u}, -{k}); np.zeros(len(u)) + {s}; np.maximum({u}, {n})
{a}[:, : {n} // 2].sum(1); np.median({a}, 1); np.convolve({u}, u[:3], "same"); np.interp({u}, np.sort(v), {v})
np.repeat({u}, 3)[1::3]; np.searchsorted(np.sort(v), {u}) * 0.5
""", """
{a}.mean(0); {u} @ {a}; {v} + {s}; {a}[-{k}]; {a}[{k} : -{k} : {k}].sum(0); {a}[-{k} :: -2].sum(0); {a}.std(0)
{a}[{n} - 9]; {a}[u > 0].sum(0); np.percentile({a}, 30, 0)
""", """
{a}.sum(); {u}.mean(); {v}.max(); {u}[{k}]; {u} @ {u}; {u}.sum() / {n}; {u}[{k}:].sum(); {a}[:{k}, ::{k}].sum(); 0.5
{n}; {a}.reshape(-1, 2)[:, 1].sum(); (2.0 if {n} % 3 else 0.25); ({n} in {{12, 33}}); {n} ** 0.5; np.sqrt({n})
np.float32(3) / {n}; (type({n}) is int); len(str({n})); (a.shape == ({k}, len(v))); min({n}, {k})
{{10: 1.0}}.get({n}, 2.0); len(range({k}, {n})); {a}[a > 0.5].mean(); np.median({u}); np.diff({u}[u > 0]).sum()
np.lib.stride_tricks.sliding_window_view({u}, {k}).max(1).sum()
"""  # fmt: skip
TEMPLATES = {
    kind: [part for line in text.strip().splitlines() for part in line.split("; ")]
    for kind, text in zip("auvs", EXPRESSIONS, strict=True)
}
WRITES = ["b[1:-1, 1:-1] = {a}[2:, :-2]", "b[{k}:] += {a}[:-{k}]", "u[::2] = {s}", "b[:, -{k}] = {u}", "v *= {s}"]
LOOPS = [
    "for _ in range(99): b[1:-1] = (b[2:] + b[:-2]) / 3; b[:, 0] = b[:, 1]; u[0] += b.sum()",
    "for i in range(1, len(u)): u[i] += u[i - 1] / 2 + a[i, :i].sum()",
    "for i in range(len(v) - 1, {k}, -2): b[:, i] -= np.tanh(b[:, i - 1] * {s})",
    "for row, weight in zip({a}, u): v += np.tanh(row @ v) * weight",
    "for i in range(len(u)):\n        for j in range(i % {k}, len(v)): v[0] += a[i, j] * u[i] / (len(u) - i)",
    "while abs(u).max() > 0.1: u /= 1.5 + abs({v}).mean()",
]
RESULTS = [
    "{a}",
    "{u}",
    "{v}",
    "{s}",
    "{a}[{k}:, ::2]",
    "a[: {n} // 2]",
    "a.shape",
    "{a}.T",
    "{u}[u > 0]",
    "a[:, v < 0]",
]


class Writer:
    def __init__(self, seed):
        self.rng = random.Random(seed)

    def filled(self, template, depth):
        writer, rng = self, self.rng

        class Fields(dict):
            def __missing__(self, kind):
                if kind in TEMPLATES and depth and rng.random() < 0.7:
                    return f"({writer.filled(rng.choice(TEMPLATES[kind]), depth - 1)})"
                sizes = ["len(a)", "a.shape[1]", "u.size", "(len(v) - 9)"]
                return rng.choice({"a": "ab", "s": ["1.5"], "n": sizes, "axis": "01"}.get(kind, kind))

        return template.format_map(Fields(k=rng.choice(NUMBERS)))

    def source(self, is_loss):
        rng = self.rng
        writes = [self.filled(rng.choice(WRITES), 1) for _ in range(rng.choice([0, 0, 1, 2]) * (not is_loss))]
        writes += [self.filled(rng.choice(LOOPS), 1)] if not is_loss and rng.random() < 0.5 else []
        results = [self.filled(rng.choice(RESULTS[:3] if is_loss else RESULTS), 2) for _ in range(rng.randint(1, 2))]
        result = " + ".join(f"np.mean({each} ** 2)" for each in results) if is_loss else ", ".join(results) + ","
        return "\n    ".join(["def program(a, b, u, v):", *writes, f"return {result}"])


def outcome(function, arrays, lay_out):
    arrays = list(map(lay_out, arrays))
    try:
        with np.errstate(all="ignore"):
            return [*function(*arrays), *arrays]
    except (ValueError, IndexError, ZeroDivisionError, TypeError, RuntimeWarning) as error:
        return [type(error).__name__]


def with_gaps(array):
    whole = np.zeros((*array.shape[:-1], 300), array.dtype)
    whole[..., : array.shape[-1]] = array
    return whole[..., : array.shape[-1]]


def assert_equal_or_regrouped(mine, other, dtype):
    """A family may miss a merge that only some sizes allow, or keep a loop that a fresh capture just unrolls."""
    try:
        np.testing.assert_array_equal(mine, other, strict=True)
    except AssertionError:
        rounding = 64 * np.finfo(dtype).eps * np.nanmax(np.abs(other))
        np.testing.assert_allclose(mine, other, rtol=0, atol=rounding, strict=True)
        TALLY["regrouped"] += 1


def check_seed(seed):
    writer, namespace, numbers = Writer(seed), {"np": np}, np.random.default_rng(seed)
    rng = writer.rng
    exec(source := writer.source(is_loss := rng.random() < 0.3), namespace)
    program, dtype = namespace["program"], rng.choice([np.float32, np.float64])
    decorated = (lambda: ff.grad(program, (0, 1, 2, 3))) if is_loss else (lambda: ff.function(program))
    lay_out = rng.choice([np.copy, np.copy, lambda x: x.copy("F"), with_gaps])
    shared, (n, m), varies = decorated(), rng.sample(SIZES[13:], 2), rng.choice(["n", "m", "nm"])
    for call in range(14):
        if call:
            sizes = SIZES if call > 7 else [n + 1, n + 2, m + 3, m - 2] if call > 1 else SIZES[13:]
            n, m = (
                min(rng.choice(sizes), 300) if name in varies else old for name, old in zip("nm", (n, m), strict=True)
            )
        arrays = [numbers.normal(size=shape).astype(dtype) for shape in ((n, m), (n, m), n, m)]
        traces, actual = COUNTS["traces"], outcome(shared, arrays, lay_out)
        if COUNTS["traces"] > traces and call > 2:
            TALLY["captured"] += 1
            continue
        TALLY["shared"] += call > 2
        try:
            for mine, other in zip(actual, outcome(decorated(), arrays, lay_out), strict=True):
                assert type(mine) is type(other)
                assert_equal_or_regrouped(mine, other, dtype)
                assert type(mine) is not np.ndarray or mine.flags.f_contiguous == other.flags.f_contiguous
        except Exception as error:
            error.add_note(f"seed {seed}, {dtype.__name__}, call {call}, {n} by {m}\n{source}")
            raise
    return True


if __name__ == "__main__":
    main(check_seed)
    print(TALLY)

"""Random whole programs, run plainly and under `ff.function`. Nothing that a caller can see may differ.

They have objects, containers, aliases, helpers, exceptions and effects, and their state changes between calls.
Run `python tests/fuzz_programs.py SEED COUNT`.
"""

import collections
import contextlib
import io
import linecache
import random
import re
import sys
import warnings
from unittest import mock

import numpy as np

import fusedflow as ff
from fusedflow._jit import sites

PRELUDE = """
import collections, contextlib, dataclasses, math
import numpy as np

Pair = collections.namedtuple("Pair", "left right")

@dataclasses.dataclass
class Record:
    data: np.ndarray
    weight: float = 0.5

class Base:
    made = 0
    gain = 2

    def apply(self, x):
        return x * self.gain

class Model(Base):
    def __init__(self, w):
        Base.made += 1
        self.w, self.t, self.n, self.log = w, 0.0, 0, []

    @property
    def half(self):
        return self.w / 2

    @half.setter
    def half(self, value):
        self.w = value * 2

    def apply(self, x):
        self.n += 1
        return super().apply(x) + self.w

    def __call__(self, x, shift=1):
        return x - shift

    def __getitem__(self, i):
        return self.w[i]

    def __add__(self, other):
        return Model(self.w + other.w)

class Slotted:
    __slots__ = ("w", "t")

    def __init__(self, w):
        self.w, self.t = w, 1.5

@contextlib.contextmanager
def noting(log):
    log.append("in")
    try:
        yield len(log)
    finally:
        log.append("out")

def make_counter():
    count = 0
    def bump(by=1):
        nonlocal count
        count += by
        return count
    return bump

def pieces(x):
    yield x + 1
    yield from (x, x[::-1])

G, K, F = np.array([1.0, -2, 3, 0]), 2, 0.25
M = np.arange(16.0).reshape(4, 4)
TABLE, LOG, QUEUE = {"a": G * 2, "k": 3}, [], collections.deque([G + 1], 3)
SHARED, SLOT, bump, RNG = Model(np.ones(4)), Slotted(G - 1), make_counter(), np.random.default_rng(0)
"""
STATE = "G K F M TABLE LOG QUEUE SHARED SLOT".split()

# A is an array of four, S a number, I an index, C a condition, O an object, L a list and D a dict. a, s and o are
# variables that can be assigned to.
GRAMMAR = {
    "A": """a; a; a; a; G; O.w; O.half; SLOT.w; TABLE["a"]; D["a"]; items[I]; QUEUE[-1]; M[I]; M[:, I]; M.T[1]
        (A + A); (A - S); (S * A); (A * A % 7); np.abs(A); np.maximum(A, S); np.where(A > S, A, S); A[::-1]
        A.copy(); -A; np.zeros(4); np.full(4, S); np.array([S, S, 1, S]); np.asarray(A); np.arange(4)
        A.astype(np.float32); A.reshape(2, 2).T.ravel(); A.reshape(2, 2).reshape(4); np.roll(A, 1); np.sort(A)
        np.cumsum(A); O.apply(A); O(A, shift=S); HELPER(A, S); (A if C else A); Pair(A, S).left; Record(A).data
        sum([A, A]); (O + O).w; [x * 2 for x in (A, A)][I]; next(pieces(A)); list(pieces(A))[I]
        (lambda x, k=S: x + k)(A); A[[0, 2, 1, I]]; D.get("b", A); RNG.integers(0, 5, 4)
        np.unique(np.arange(4) + 0 * (A > 0)); np.add(A, 1, out=a); np.clip(A, -1, S)
        np.concatenate([A[2:], A[:2]]); np.floor(A).astype(int); np.ones_like(A)""",
    "S": """s; s; s; K; F; O.t; O.n; SLOT.t; D["k"]; Base.gain; 0; 1; 2; 0.5; -1.5; A[I]; A.sum(); A.max()
        float(S); O[I]; (S + S); (S - S); (S * S % 5); (S / S // 1); (S // S); abs(S); min(S, S); max(S, S, 0)
        int(S); len(L); bump(); math.floor(S); math.sqrt(S) // 1; (S if C else S); round(S); A[I].item(); A.argmax()
        np.float32(S); -S; (S > S); A[A > 0].sum(); len(A[A > S]); Record(A).weight; bool(S); getattr(O, "extra", 3)
        math.fabs(S); A.size""",
    "I": "0; 1; -1; 0; 1; 2; K; O.n % 4; n; int(S) % 4; np.abs(A).argmin(); 5",
    "C": """S > S; n > 1; flag; not flag; A.sum() > 0; "b" in D; L; O is SHARED; a is a; isinstance(S, float)
        K == 2; (C and C); (C or C); hasattr(O, "extra"); type(S) is int; (A > 0).any()""",
    "O": "o; o; model; SHARED",
    "L": "LOG; O.log; items",
    "D": "TABLE; options",
}
STATEMENTS = """a = A; a = A; a = A; a = A; s = S; s = S; s += S; a += A; a *= 2; a[I] = S; a[1:] = A[:-1]
        a[a > S] = S; a, a = A, A; O.w = A; O.w += A; O.half = A; O.t += S; O.n += 1; O.extra = S; SLOT.w = A
        SLOT.t -= 1; G = A; G[I] += 1; K = (K + 1) % 3; F = S; M[I] = A; M[:, I] *= -1; D["a"] = A; D["b"] = A
        D["k"] += 1; D.pop("b", None); del D["b"]; D.update(k=S); D.setdefault("b", A); LOG.append(A)
        O.log.append(S); LOG.append((S, [A])); items.append(A); items.pop(); items[I] = A; items.reverse()
        QUEUE.append(A); o = Model(A); o = O; Base.gain = S; bump(2); print(S, flag); HELPER(A, S)
        print(f'{S:.2f}'); assert C; np.add.at(a, [0, 0, I], 1); LOG.append(Record(A, S)); LOG.append(O); a.sort()
        s, *_ = A; a.fill(S); LOG.append({"x": A, **D}); LOG.append(sorted(D)); np.copyto(a, A); s: float = S"""
BLOCKS = """if C:; if C:|else:; for _ in range(2):; for n in range(3):; for a in (A, A):; for s in A:
        try:|except Exception:; for n, a in enumerate(list(items)):
        try:|except (KeyError, IndexError) as error:|finally:; with noting(LOG) as s:
        with contextlib.suppress(ArithmeticError):; for _ in range(2):|else:; with np.errstate(all="ignore"):
        while bump() < 9 and C:"""
EXITS = ["return A", "raise ValueError(S)", "break", "continue"]
RESULTS = ["A", "S", "(A, S)", "(A, A, O)", "[A, {'s': S}]", "Pair(A, A[1:])", "None", "L"]


def choices(text):
    return [part.strip() for line in text.splitlines() for part in line.split(";")]


class Writer:
    def __init__(self, seed):
        self.random, self.helpers = random.Random(seed), []

    def expand(self, template, depth=0):
        def filled(match):
            word = match[0]
            if word in "aso":
                return self.random.choice({"a": "xyz", "s": "uv", "o": ["model", "other"]}[word])
            if word == "HELPER":
                return self.random.choice(self.helpers or ["np.add"])
            options = choices(GRAMMAR[word])
            if depth > self.random.choice([0, 1, 2]):
                options = [option for option in options if not SYMBOL.search(option.replace("O.", "").strip("aso"))]
            return self.expand(self.random.choice(options), depth + 1)

        return SYMBOL.sub(filled, template)

    def block(self, depth, in_loop=False):
        lines = []
        for _ in range(self.random.randint(1, 2 if depth else 6)):
            if depth < 2 and self.random.random() < 0.25:
                heads = self.random.choice(choices(BLOCKS)).split("|")
                for head in heads:
                    is_loop = in_loop or head.startswith(("for", "while"))
                    lines += [self.expand(head), *("    " + line for line in self.block(depth + 1, is_loop))]
            else:
                lines.append(self.expand(self.random.choice(choices(STATEMENTS))))
        if depth and self.random.random() < 0.15:
            lines.append(self.expand(self.random.choice(EXITS[: 4 if in_loop else 2])))
        return lines

    def function(self, head, start, result):
        lines = ["global G, K, F", start, *self.block(0), f"return {self.expand(result)}"]
        return "\n    ".join([head, *lines]) + "\n"

    def source(self):
        parts = []
        for name in ("first", "second")[: self.random.randint(0, 2)]:
            start = (
                "y, z, v, n, flag, model, other, items, options = x * 2, x, 1, 1, True, SHARED, SHARED, [x, G], TABLE"
            )
            parts.append(self.function(f"def {name}(x, u):", start, "A"))
            self.helpers.append(name)
        head = "def main(x, y, u, n, flag, model, items, options):"
        return "\n".join([*parts, self.function(head, "z, v, other = x + 1, 2.0, model", self.random.choice(RESULTS))])


SYMBOL = re.compile(r"""(?<![\w."'])(?:HELPER|[ASICOLDaso])(?![\w"'])""")


def observed(value, seen):
    """Everything about a value that a caller could test: types, contents, identities and shared memory.

    `seen` has the number and the value of each object that has been met, by its identity.
    """
    if isinstance(value, np.generic | float | int | str | None):
        return type(value).__name__, repr(value + 0 if isinstance(value, float | np.floating) else value)
    if type(value) is tuple and all(isinstance(item, np.generic | float | int) for item in value):
        return "tuple", [observed(item, seen) for item in value]  # Python does not say which of these are one object.
    if id(value) in seen:
        return "same as", seen[id(value)][0]
    seen[id(value)] = len(seen), value
    if isinstance(value, np.ndarray):
        sharers = [
            at for at, other in seen.values() if isinstance(other, np.ndarray) and np.shares_memory(value, other)
        ]
        return type(value).__name__, str(value.dtype), repr((value + value.dtype.type(0)).tolist()), sharers
    if isinstance(value, dict):
        parts = list(value.items())
    elif isinstance(value, tuple | list | collections.deque):
        parts = list(enumerate(value))
    else:
        parts = (
            list(vars(value).items())
            if hasattr(value, "__dict__")
            else [(n, getattr(value, n)) for n in value.__slots__]
        )
    return type(value).__name__, [(name, observed(part, seen)) for name, part in parts]


def play(seed, code, decorate):
    """What each of several calls returns, prints and leaves behind."""
    rng, world = random.Random(seed), {"__name__": "program"}
    exec(PRELUDE_CODE, world)
    exec(code, world)
    main, model = decorate(world["main"]), world["Model"](np.array([2.0, 0, -1, 4]))
    wide = np.arange(8.0) - 3
    items, options, record = [np.ones(4), wide[:4] * 2], {"a": wide[4:] * 1, "k": 1}, []
    arguments = [np.array([3.0, 1, -2, 0]), np.array([0.5, 2, 2, -1]), 1.5, 1, True, model, items, options]
    for _ in range(5):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                result = main(*arguments)
            except Exception as error:
                result = "raises " + next(c.__name__ for c in type(error).__mro__ if "fusedflow" not in c.__module__)
        extras = [world["Base"].made, world["Base"].gain, world["bump"](0), world["RNG"].random(), printed.getvalue()]
        record.append(observed([result, wide, *arguments, *(world[name] for name in STATE), *extras], {}))
        change = rng.randrange(16)
        if change < 6:
            place, values = rng.choice(
                [
                    (0, [wide[:4], wide[::2], model.w, world["G"], np.arange(4), np.ones(4, np.float32)]),
                    (1, [arguments[0], wide[2:6], wide[::-2], items[-1] if items else wide[:4]]),
                    (2, [0.0, 2, np.float64(3), -1.0, True]),
                    (3, [0, 2, 3, 7, np.int64(1)]),
                    (4, [False, True]),
                    (5, [world["SHARED"], world["Model"](wide[4:])]),
                    (6, [world["LOG"][:0], [arguments[0]] * 2]),
                    (7, [world["TABLE"], {"k": 0.5, "a": wide[:4], "b": wide[:4]}]),
                ]
            )
            arguments[place] = rng.choice(values)
        elif change == 6:
            model.w -= 1
        elif change == 7:
            world.update(K=rng.randrange(4), F=rng.random() // 0.25, G=world["G"] + 1)
        elif change == 8:
            model.gain, world["SHARED"].log = 3, world["LOG"]
        elif change == 9:
            world["Base"].apply = lambda self, x: x - self.gain
    return record


PRELUDE_CODE = compile(PRELUDE, "<prelude>", "exec")
linecache.cache["<prelude>"] = (0, None, PRELUDE.splitlines(keepends=True), "<prelude>")


def check_seed(seed, jit):
    source, name = Writer(seed).source(), f"<program {seed}>"
    if seed % 10:  # The others have no source.
        linecache.cache[name] = (0, None, source.splitlines(keepends=True), name)
    with warnings.catch_warnings(action="ignore"):  # Python 3.14 warns of a `return` in a `finally`.
        code = compile(source, name, "exec")
    # The arrays are tiny, so most programs are told that any region is worth its call.
    costs = (
        mock.patch.multiple(sites, overhead=lambda *_: 0, saving=lambda capture: capture.instructions)
        if seed % 4
        else contextlib.nullcontext()
    )
    try:
        with warnings.catch_warnings(action="ignore"), ff.options(jit=jit), costs:
            expected, actual = play(seed, code, lambda function: function), play(seed, code, ff.function)
        for call, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            for (place, mine), (_, other) in zip(ours[1], theirs[1], strict=True):
                assert mine == other, f"call {call}, value {place}:\n  compiled {mine}\n  plain    {other}"
    except Exception as error:
        error.add_note(f"seed {seed}\n{source}")
        raise
    finally:
        linecache.cache.pop(name, None)


def check(seed):
    """Compiling is slow, so only some programs get kernels. The rest run their graphs on NumPy."""
    check_seed(seed, jit=seed % 25 == 1)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    for number in range(first, first + count):
        check(number)
    print(f"{count} programs agree")

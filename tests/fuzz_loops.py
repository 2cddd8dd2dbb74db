"""Random programs of loops and branches, run plainly and under `ff.function`. Nothing that a caller can see may differ.

Their numbers are small and whole, so that no order of adding them rounds. Run `python tests/fuzz_loops.py SEED COUNT`.
"""

import collections
import contextlib
import itertools
import linecache
import random
import re
import sys
import warnings
from unittest import mock

import numpy as np
from fuzz_programs import choices, observed

import fusedflow as ff
from fusedflow._compiler.backends.cpu import forking, loop_schedule
from fusedflow._compiler.loops import ownership
from fusedflow._ir import properties
from fusedflow._jit import fallback

PRELUDE = """
import itertools, math
import numpy as np

class Box:
    def __init__(self, w):
        self.w, self.t, self.n, self.log = w, 0.0, 0, []
        self.rng, self.old = np.random.default_rng(1), np.random.RandomState(1)

    def add(self, value):
        self.n += 1
        self.t = (self.t + value) % 9
        return self.n

def clamp(value, low, high):
    if value < low:
        return low
    return high if value > high else value

def find(values, wanted):
    for place, value in enumerate(values):
        if value == wanted:
            return place
    return -1

def steps(number):
    count = 0
    while number > 1:
        number = number // 2 if number % 2 == 0 else number - 1
        count += 1
    return count

TABLE = (3, 1, 4, 1, 5)
"""
# X is an array of N floats, F a float, I an int, P a place, C a condition, R a range, V a slice whose length changes.
# f, t, x and w are variables that can be assigned to, and j is a loop's.
GRAMMAR = {
    "X": """x; x; x; a; b; box.w; m[P]; m[:, P]; ((X + X) % 7); (X * 2 % 5); X[::-1]; np.where(X > F, X, 1.0); X.copy()
        np.roll(X, 1)""",
    "F": """f; f; f; a[P]; a[P]; b[P]; x[P]; m[P, P]; m[P][P]; box.t; 1.0; 2.0; c; w[I % 3]; (F + F); (F - F)
        (F * F % 7); abs(F); max(F, F); min(F, F); float(I); (F if C else F); clamp(F, 0, 4); (F // 2); X.sum()
        X.max(); V.sum(); math.sqrt(abs(F)) // 1; (w @ w % 5); float(F); -F; sum(a[q] for q in R); np.sum(V * 2)
        np.dot(a[:j], b[:j]); (m[P, j:] @ a[j:] % 9); max(V, default=0.0); h[P]; (complex(F, F) * complex(1, F)).real
        a[k[j : j + 3]].sum(); np.abs(a[j:]).max(); m[j:, :j].sum(); sum([b[q] * 2 for q in R]); (F * I % 5)
        (F + I)""",
    "I": """t; t; j; j; j; n; 1; 2; 3; k[P]; int(F); (I + I); (I - I); (I * I % 11); (I // 2); (I % 4); min(I, I)
        max(I, 0); (I & 6); (I ^ I); (I >> 1); (1 << I % 5); abs(I); len(V); find(k, I); steps(I); box.add(F)
        TABLE[I % 5]; len(out); int(X.argmax()); np.argmin(a[j:]); (I if C else I); int(C); u[P]
        sum(1 for q in R if C); (I // (I % 3)); ((int(I) << 50) * 99991 + int(I) & 7); (find(k, I) or None or 2)""",
    "P": "j; j; j; j; j; t; j - 1; N - 1 - j; (j + 1) % N; I % N; k[j]; 0; -1; j + 1; j // 2",
    "C": """F > F; F <= 2; I == I; I % 2; j < n; j > 0; (C and C); (C or C); not C; 0 <= I < 4; flag; F != F
        I in (1, 3); any(b[q] > 4 for q in R); (X > 3).any(); best is None; all(V > 0)""",
    "R": """range(N); range(N); range(N); range(1, N); range(N - 1, -1, -1); range(n); range(j); range(j, N)
        range(0, N, 2); range(k[j], N); range(3); reversed(range(N - 1)); range(j + 1, N, I % 3 + 1)
        range(I % 4, n)""",
    "V": """a[:j]; a[j:]; x[j - 2 : j + 1]; m[P, j:]; m[:j, P]; b[k[j] : N - 2]; a[j::2]; x[j::-1]; (V * 2); np.abs(V)
        V[1:]""",
}
STATEMENTS = """f = F; f = F; f += F; f += F; f = max(f, F); f = min(f, F); t = I; t += 1; t -= 1; t += I; t ^= I
        a[P] = F; a[P] = F; b[P] += F; x[P] = F; x[j] = F; m[P, P] = F; m[P, P] -= F; m[P] = X; m[:, P] += X
        k[P] = I % N; u[P] = I % 9; h[P] = F; x = X; x = X; x += X; x[:] = X; x, x = x, x; f, f = f, F
        a[P], a[P] = a[P], a[P]; box.t = F; box.n += 1; box.w = X; box.w[P] = F; out.append(F); out.append(F)
        box.log.append((I, F))
        a[:j] = F; a[j:] += b[j:]; m[P, j:] -= m[P, j:]; a[1 : j + 1] = a[:j]; x[:j] = x[:j][::-1]; w = (w + F) % 5
        w[I % 3] = F; flag = C; best = F; w = np.array([F, w[0], w[1]]); assert C or j; f = f * -1; m[j:, :j] += 1
        counts[I % 4] += 1; best = (I, F); m[j:, j:] = (m[j:, j:] - np.outer(a[j:], b[j:])) % 5; x = np.zeros(N)
        f = out.pop() if out else F; m[i, g] = (m[i, g - 1] + m[P, P]) % 5; x[k[j] : k[j] + 2] += F
        a[j : j + 1 + int(k[j] == 0)] = F; b[N - 1 - j : N - j + int(k[j] < 2)] -= F; m[k[j]] = X"""
# A third of the programs also use these: masks, library calls, complex arrays and the caller's generator.
LIBRARY = {
    "X": """(np.cumsum(X) % 7); np.sort(X); np.maximum.accumulate(X); (X * 1j + X).imag; X[np.argsort(X, stable=True)]
        (box.rng.integers(0, 5, N) * 1.0); np.partition(X, 3); (X.astype(np.float16) + 1).astype(float)""",
    "F": """np.median(X); (box.rng.random() * 4 // 1); (box.old.randn() * 2 // 1); np.add.reduceat(X, k[:3])[1]
        ((X + 1j * X) @ (X - 1j)).real % 9; np.rint(np.linalg.det(m[:3, :3] // 1 % 5)) % 7; X[X > F].sum()
        np.rint(np.fft.fft(X).real[0]); np.median(np.append(V, F))""",
    "I": "box.rng.integers(4); box.old.randint(N); len(X[X > F]); np.searchsorted(np.sort(V), F); len(np.unique(V))",
    "V": """X[X > F]; (np.flatnonzero(X > F) * 1.0); np.unique(X); np.sort(V); np.append(V, F); np.cumsum(V); np.diff(V)
        a[np.flatnonzero(V > 1) % N]; np.delete(X, k[:3]); np.repeat(w, u[:3] % 3); m[X > F, P]
        (np.bincount(k[:j]) * 1.0); m[np.nonzero(m[:3, :3] > F)]""",
    "statement": """x[np.flatnonzero(X > F)] = F; np.add.at(x, np.flatnonzero(X > F) // 2, F); x[x > 2] = x[x > 2][::-1]
        x[X > F] += 1; box.rng.random(); np.maximum.at(x, k, X); m[np.flatnonzero(X > F), P] = F; x.sort()""",
}
BLOCKS = """if C:; if C:; if C:|else:; if C:|elif C:|else:; for j in R:; for j in R:; for j in R:; for j in R:|else:
        for j, f in enumerate(X):; for f, f in zip(X, X):; for j, j in np.ndindex(N, 3):; for f in V:
        for j, j in itertools.product(R, range(2)):; while (fuel := fuel - 1) > 0 and C:; if F > f:
        while 0 <= t < N and (fuel := fuel - 1) > 0:; for i, g in itertools.product(range(1, N), range(1, N - 1)):"""
# A seventh of the programs also use these statements, and the loops below.
NESTED = """grid.append([F, I]); grid.append([a[q] + F for q in range(N)]); m[j % 9, j % 9 + j // 2] = F
        m[:, :3][j] += w; m[P, :3] -= w * F; m.reshape(-1)[i * n + g % (n + 1)] = F"""
# Each has a line before it, a head, and the first lines of its body. `@` is its depth.
COUNTED = [
    ["c@ = I % 3", "while c@ < n:", "j = c@", "c@ += 1"],
    ["c@ = 0", "while c@ <= N - 1:", "j, c@ = c@, c@ + 3"],
    ["c@ = n", "while 1 < c@:", "c@ -= 2", "j = c@"],
    ["c@ = 0", "while True:", "if c@ >= N: break", "j = c@", "c@ += 1"],
    ["c@ = 0", "for j in range(N):", "x[c@ % N] = F", "c@ += 1"],
    ["x[0] = F", "for g in range(1, N):", "x[g] = (x[g - 1] + F) % 5"],
    ["x[-1] = F", "for g in range(N - 2, -1, -1):", "x[g] = (x[g + 1] + x[P]) % 5"],
]
EXITS = ["return F", "return None", "raise ValueError(I)", "break", "break", "continue", "continue"]
RESULTS = [
    "(s, z, r, p, y, v, w)",
    "(s, r, out, grid)",
    "(y, z, best, flag)",
    "(np.array(out), counts, p, i)",
    "None",
    "(F, I)",
    "V",
]
START = """s, z, r, p, i, g, y, v, w = 0.0, 1, 0, 2, 1, 2, a * 1, b, np.ones(3)  # start
    out, best, fuel, counts, grid = [], None, 30, [0] * 4, []  # start"""
SYMBOL = re.compile(r"""(?<![\w."'])[XFIPCRVftxj](?![\w"'])""")
NAMES = {"f": "sz", "t": "rp", "x": "yv", "j": "ig"}
N = 19


def most_trips(head):
    """A rough bound, which keeps the plain program from running for minutes."""
    return N * N if head.startswith("for i, g") else N if head.startswith(("for", "while")) else 1


class Writer:
    #: The value of `n` in each call, and the share of the outermost blocks that are plain loops.
    counts, loop_share = (N - 1, 7, 0), 0.6
    #: The length of the arrays in each call, if it is not `N`.
    lengths = ()

    def __init__(self, seed):
        self.random, self.blocks = random.Random(seed), choices(BLOCKS)
        # A program that uses only some of the grammar is more often one whose iterations are independent.
        share = self.random.choice([0.15, 0.3, 1])
        self.rules = {
            symbol: [option for at, option in enumerate(choices(text)) if at < 4 or self.random.random() < share]
            for symbol, text in (GRAMMAR | {"statement": STATEMENTS}).items()
        }
        for symbol, text in LIBRARY.items() if seed % 3 == 0 else ():
            self.rules[symbol] += self.random.choices(choices(text), k=len(self.rules[symbol]) // 2)
        self.has_counted = seed % 7 == 3
        self.rules["statement"] += self.random.choices(choices(NESTED), k=4 * self.has_counted)

    def expand(self, template, depth=0):
        same = {}

        def filled(match):
            word = match[0]
            if word in NAMES:
                name = self.random.choice(NAMES[word])
                return same.setdefault(word, name) if self.random.random() < 0.7 else name
            options = self.rules[word]
            if depth > self.random.choice([0, 0, 1, 2]):
                options = [option for option in options if not re.search(r"\b[XFICRV]\b", option)] or options[:1]
            return self.expand(self.random.choice(options), depth + 1)

        return SYMBOL.sub(filled, template)

    def block(self, depth, trips=1):
        lines = []
        for _ in range(self.random.randint(1, 2 if depth != 1 else 3)):
            if self.has_counted and depth < 2 and self.random.random() < (0.7, 0.1)[depth]:
                before, head, *firsts = self.expand(
                    "\n".join(self.random.choice(COUNTED)).replace("c@", f"c{depth}")
                ).split("\n")
                lines += [before, head, *("    " + line for line in [*firsts, *self.block(depth + 1, trips * N)])]
            elif depth < 3 and self.random.random() < (0.9, 0.35, 0.2)[depth]:
                is_plain = not depth and self.random.random() < self.loop_share
                heads = "for j in R:" if is_plain else self.random.choice(self.blocks)
                for head in heads.split("|") if trips * most_trips(heads) <= N**3 else ["if C:"]:
                    inner = self.block(depth + 1, trips * most_trips(head))
                    lines += [self.expand(head), *("    " + line for line in inner)]
            else:
                lines.append(self.expand(self.random.choice(self.rules["statement"])))
        if depth > 1 and self.random.random() < 0.2:
            lines.append(self.expand(self.random.choice(EXITS[: None if trips > 1 else 3])))
        return lines

    def source(self):
        lines = [START, *self.block(0), f"return {self.expand(self.random.choice(RESULTS))}"]
        return "\n    ".join(["def main(a, b, m, k, u, h, box, n, c, flag):", *lines]) + "\n"


def play(seed, code, decorate, calls):
    """What each call returns and leaves behind."""
    rng, world = np.random.default_rng(seed), {"__name__": "program", "N": N}
    exec(PRELUDE_CODE, world)
    exec(code, world)
    main, record = decorate(world["main"]), []
    for n, length in calls:
        a, b, w = rng.integers(-2, 7, (3, length)).astype(float)
        m, k = rng.integers(0, 5, (length, length)).astype(float), rng.integers(0, length, length)
        k = np.sort(k) if seed % 16 == 11 else k
        arguments = [a.copy(), b.copy(), m.T if seed % 5 == 0 else m, k, k.astype(np.uint8), a.astype(np.float32)]
        arguments += [world["Box"](w.copy()), n, float(n % 3), bool(seed % 2)]
        try:
            result = main(*arguments)
        except Exception as error:
            if debug_error(error) or type(error) is SyntaxError:
                raise
            result = f"raises {type(error).__name__}"
        box = arguments[6]
        box.rng, box.old = box.rng.integers(9999), np.rint(box.old.randn(2) * 999)
        record.append(observed([result, *arguments], {}))
    return record


def largest_floats(seed, code, calls):
    """For each plain call, the largest float that a variable holds at any time."""
    peaks = []

    def note(frame, event, _):
        if frame.f_code.co_name != "main":
            return None
        peaks.extend([0.0] * (event == "call"))
        floats = [
            x for x in frame.f_locals.values() if isinstance(x, float | np.ndarray) and np.result_type(x).kind == "f"
        ]
        peaks[-1] = max([peaks[-1], *(np.abs(x).max(initial=0) for x in floats)])
        return note

    earlier = sys.gettrace()
    sys.settrace(note)
    try:
        with np.errstate(all="ignore"):
            play(seed, code, lambda function: function, calls)
    finally:
        sys.settrace(earlier)
    return peaks


def debug_error(error):
    """Whether it is a fault of ours, which the tests raise rather than hide."""
    return type(error).__name__ in ("VerificationError", "AttributeError", "KeyError", "NameError") or (
        type(error) is AssertionError and bool(error.args)
    )


PRELUDE_CODE = compile(PRELUDE, "<prelude of loops>", "exec")
linecache.cache["<prelude of loops>"] = (0, None, PRELUDE.splitlines(keepends=True), "<prelude of loops>")
#: How many calls have run natively, have run as Python, and have been too large for their sums to be exact.
TALLY = collections.Counter()


def is_exact(record):
    """Whether every number is small enough for any sum of them to be exact, even in float32."""
    return not re.search(r"\d{7}|e\+|inf|nan", repr(record))


def check(seed, decorator=ff.function, writer=Writer):
    author, name = writer(seed), f"<loops {seed}>"
    source, calls = author.source(), list(itertools.zip_longest(author.counts, author.lengths, fillvalue=N))
    linecache.cache[name] = (0, None, source.splitlines(keepends=True), name)
    code = compile(source, name, "exec")
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            expected = play(seed, code, lambda function: function, calls)
            if seed % 2:  # The arrays are tiny, so half of the programs are told that any loop is worth threads.
                stack.enter_context(mock.patch.multiple(forking, LEAST_FORKED=8, _CHUNK_WORK=8))
                stack.enter_context(mock.patch.multiple(loop_schedule, LEAST_FORKED=8, LARGE_SCATTER=8))
                stack.enter_context(mock.patch.object(loop_schedule, "_PICKING", -99 if seed % 4 == 1 else 999))
                stack.enter_context(mock.patch.multiple(properties, LARGE_SCATTER=8, _VALUES_PER_COPIED=0.25))
                stack.enter_context(mock.patch.multiple(ownership, _ROUND=16, _WORD=4, _BATCH_WORDS=3, _RUN_BITS=0))
            runs = stack.enter_context(
                mock.patch.object(
                    fallback.Fallback, "run", autospec=True, wraps=None, side_effect=fallback.Fallback.run
                )
            )
            actual = play(seed, code, decorator, calls)
        TALLY.update(python=runs.call_count, native=len(actual) - runs.call_count)
        for call, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            # A sum that has rounded on the way can still decide the results, through a remainder.
            is_comparable = is_exact(theirs) and (ours == theirs or largest_floats(seed, code, calls)[call] < 2**53)
            TALLY.update(inexact=not is_comparable)
            for (place, mine), (_, other) in zip(ours[1], theirs[1], strict=True):
                is_same = mine == other or not is_comparable
                assert is_same, f"call {call}, value {place}:\n  compiled {mine}\n  plain    {other}"
    except Exception as error:
        error.add_note(f"seed {seed}\n{source}")
        raise
    finally:
        linecache.cache.pop(name, None)


if __name__ == "__main__":
    sys.set_int_max_str_digits(0)
    first, count = map(int, sys.argv[1:3])
    for number in range(first, first + count):
        check(number)
    print(f"{count} programs agree; their calls: {dict(TALLY)}")

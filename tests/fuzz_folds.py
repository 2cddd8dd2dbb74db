"""Random loops that only reduce, with ties, NaNs and mixed types. Run `python tests/fuzz_folds.py SEED COUNT`."""

import collections
import linecache
import random
import re
import sys
import warnings
from unittest import mock

import numpy as np
from fuzz_programs import choices

import fusedflow as ff
from fusedflow._compiler.backends.cpu import forking, loop_schedule

# V is a number, C a condition, and `@` the variable's own number.
GRAMMAR = {
    "V": "x[i]; x[i]; y[i]; -x[i]; float(x[i]); k[i]; int(k[i]); 1; 2.0; i % 5; (x[i] > 1); (V if C else V); abs(y[i])",
    "C": "x[i] > 0; k[i] == 2; k[i] % 2; y[i] < 1; i % 3; x[0] > 0; (C and C); (C or C); not C; i > 70; k[i] > 9",
}
# The updates in one group can make a fold together.
UPDATES = [
    "t@ += V; t@ -= V; t@ = V + t@; t@ += V if C else 0",
    "t@ = max(t@, V); t@ = max(t@, V, V); if (v := V) > t@: t@, at@ = v, i; if t@ < (v := V): t@, at@ = v, (i, V)",
    "t@ = min(V, t@); t@ = min(V, V, t@); t@ = t@ if t@ < (v := V) else v; if not (v := V) > t@: t@, at@ = v, -i",
    "if not (v := V) >= t@: t@, at@ = v, V; if not t@ <= (v := V) and C: t@ = v",
    "if (v := V) >= t@: t@, at@ = v, i; if t@ <= (v := V): t@ = v; if C and (v := V) >= t@: t@, at@ = v, V",
    "if (v := V) < t@: t@, at@ = v, i; if (v := V) < t@ and C: t@, at@ = v, V; at@ = i if V < t@ else at@",
    "t@ = V; t@, at@ = V, i; t@ = V if C else t@; at@ = i % 3; t@ = t@ if C else 2",
    "row@ += m[i]; row@ -= m[i] * V; row@ = m[i] + row@; row@[k[i]] += V; row@[0] += 1",
    "out[i] = V; t@ = max(V, t@)",
    "t@ += np.float32(V); t@ -= np.float32(V); t@ = np.float32(V) + t@ - np.float32(V); t@ = np.float32(V) - t@",
    "t@ += z[i]; t@ -= z[i] * V; t@ = z[i] + t@; t@ += complex(V, V); t@ += x[i] * 1j; t@ = z[i] - t@; t@ = V",
    "t@ += complex(V, V); t@ = t@ - complex(V, 1); t@ += np.complex64(z[i])",
]
BLOCKS = "if C:; if C:|else:; if C:|else:; if C:|elif C:|else:; if C:|elif C:; for _ in range(k[i]):"
STARTS = "0; 0; 0.0; 2; -0.0; x[0]; k[0]; False; -np.inf; np.inf; 0j"
TALLY = collections.Counter()


def source_of(seed):
    rng = random.Random(seed)
    groups = [choices(rng.choice(UPDATES)) for _ in range(rng.randint(1, 3))]
    groups = [rng.sample(group, rng.randint(1, 2)) for group in groups]
    if rng.random() < 0.1:
        groups[0].append(rng.choice(choices(rng.choice(UPDATES))))

    def expand(text):
        return re.sub(r"\b[VC]\b", lambda match: expand(rng.choice(choices(GRAMMAR[match[0]]))), text)

    def block(depth):
        lines = []
        for _ in range(rng.randint(1, 2)):
            if rng.random() < (0.6, 0.2, 0)[depth]:
                for head in rng.choice(choices(BLOCKS)).split("|"):
                    lines += [expand(head), *("    " + line for line in block(depth + 1))]
            else:
                number = rng.randrange(len(groups))
                lines.append(expand(rng.choice(groups[number])).replace("@", str(number)))
        return lines + ["continue"] * (depth > 0 and rng.random() < 0.1)

    names = [f"t{number}, at{number}, row{number}" for number in range(len(groups))]
    starts = [f"{name} = {rng.choice(choices(STARTS))}, {rng.choice([-1, None])}, np.zeros(20)" for name in names]
    head = f"for i in {rng.choice(['range(len(x))', 'range(len(x))', 'range(len(x) - 1, -1, -1)'])}:"
    body = ["    " + line for line in block(0)]
    lines = ["def main(x, y, k, m, out):", "z = x + 1j * k", *starts, head, *body]
    return "\n    ".join([*lines, f"return {', '.join(names)}, out"])


def check(seed):
    compare_loop(source_of(seed), seed, nans=(0, 0, 1, 9))


def compare_loop(source, seed, nans):
    """Calls the source's `main`, plain and compiled, once for each count of NaNs."""
    name, world = f"<loop {seed}>", {"np": np}
    linecache.cache[name] = (0, None, source.splitlines(keepends=True), name)
    exec(compile(source, name, "exec"), world)
    compiled, rng = ff.function(world["main"]), np.random.default_rng(seed)
    with (
        warnings.catch_warnings(action="ignore"),
        np.printoptions(threshold=9999),
        mock.patch.multiple(forking, LEAST_FORKED=200, _CHUNK_WORK=200, _WORK_PER_COPIED=1),
        mock.patch.object(loop_schedule, "LEAST_FORKED", 200),
    ):
        for count in nans:
            x, y, *m = rng.integers(-3, 4, (22, 101)).astype(float)
            y[rng.integers(0, 101, count)] = np.nan
            given = x, y, rng.integers(0, 4, 101), np.transpose(m)
            outcomes = []
            for function in (compiled, world["main"]):
                try:
                    outcomes.append(repr(function(*given, np.zeros(101))))
                except (TypeError, OverflowError, IndexError) as error:
                    outcomes.append(type(error).__name__)
            assert outcomes[0] == outcomes[1], f"seed {seed}\n{source}\ncompiled {outcomes[0]}\nplain    {outcomes[1]}"
        if "(" in outcomes[1]:
            loops = [line.loops for line in compiled.explain(*given, np.zeros(101)).lines if line.loops]
            TALLY.update([loops[0][0].split()[0].strip(",:") if loops else "no loop"])
    del linecache.cache[name]


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    for number in range(first, first + count):
        check(number)
    print(f"{count} programs agree; their loops: {dict(TALLY)}")

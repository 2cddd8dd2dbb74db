"""Random programs that a step number steers. Run `python tests/fuzz_steps.py SEED COUNT`."""

import sys

import fuzz_loops
from fuzz_programs import choices

import fusedflow as ff

# Most of these numbers raise an error for some steps, which a branch may or may not keep away.
STEPS = {
    "C": """n > 7; n < 7; n % 2; n % 3 == 1; n; not n; n != 7; 0 < n < 9; (n > 2 and C); (n == 7 or C); t > 2; f > 1
        n in (2, 8); n in [t, 7]; any(n % q for q in (2, 3)); all([n > 2, C])""",
    "I": "(n - 7); (12 // n); (12 % (n - 7)); (12 // n if n else I); TABLE[n - 7]; 2 ** (n - 7) // 1; (n or 3); box.n",
    "F": "(14 / n // 1); (math.sqrt(n - 7) // 1); (math.log2(n) // 1 if n else 0); (2.0 if n % 2 else c); float(n)",
    "X": "np.roll(X, n); np.full(N, n, float); np.clip(X, 0, n); (np.arange(n, n + N) * 1.0); ((h % 2) ** n)",
    "V": "a[n : n + 3]; x[n * 2 : n * 2 + 2]; m[n : n + 2, 3]; b[:n]; x[n:]; a[n - 7 :]; (u[:4] ** (n % 3) * 1.0)",
    "statement": """a[n : n + 3] += b[n + 1 : n + 4]; x[n : n + 2] = x[n + 1 : n + 3]; b[:n] = F; w = a[n : n + 3]
        u[:] = np.full(N, n * 20, np.uint8); t = n - 7; t = 4; t = 12 // n; f = 3.0; f = c; f = n * 2.0; n = n // 2
        box.n = n; box.t = c""",
}


class Writer(fuzz_loops.Writer):
    counts, loop_share = (7, 0, 11, 8, 2, 3, 7, 18), 0.1

    def __init__(self, seed):
        super().__init__(seed)
        self.blocks += choices("if C:; if C:|else:; if C:|elif C:|else:") * 10
        self.counts = self.random.sample(self.counts, len(self.counts))
        for symbol, text in STEPS.items():
            share = 3 if symbol == "C" else 1
            self.rules[symbol] += self.random.choices(choices(text), k=share * len(self.rules[symbol]))


def check(seed):
    fuzz_loops.check(seed, ff.function, Writer)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    for number in range(first, first + count):
        check(number)
    print(f"{count} programs agree; their calls: {dict(fuzz_loops.TALLY)}")

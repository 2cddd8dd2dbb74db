"""Random loops that reuse an array, as scratch or not. Run `python tests/fuzz_scratch.py SEED COUNT`."""

import random
import re
import sys

from fuzz_folds import TALLY, compare_loop
from fuzz_programs import choices

# N is a length, P a place, V a number and C a condition. A `|` starts a new line.
GRAMMAR = {
    "N": "n; n; n; n; m; m; n - 1; n + 1; 20; 24; k[i]; min(n, 5); 17",
    "P": "j; j; j; j; j; j + 1; j - 1; n - 1 - j; j // 2; 23 - j; 0",
    "V": "x[i]; y[i]; x[i] + 1; i; buf[0]; buf[m - 1]; x[i] * 2; y[i] - i",
    "C": "x[i] > 0; k[i] == 2; i % 3; n > 4; m > 0; not C",
}
WRITES = [
    "for j in range(N):| buf[P] = V + j",
    "for j in range(n):| buf[j] = V + j",
    "for j in range(N):| if rows[i, j % 20] > 0:|  buf[m] = V + j|  m += 1",
    "for j in range(N):| if rows[i, j % 20] > 0:|  m += 1| buf[m] = V",
    "buf[0] = V|for j in range(N):| buf[j + 1] = buf[P] + V",
    "for j in range(N):| if rows[i, j % 20] > 2:|  break| buf[j] = V",
    "buf[:N] = V",
    "buf[m] = V|m += 1",
    "m = 0|while m < N:| buf[m] = V - m| m += 1",
]
READS = [
    "for j in range(N):| out[i] += buf[P] * (j + 1)",
    "for j in range(n):| out[i] += buf[j] * (j + 1)",
    "for j in range(m):| out[i] += buf[j] * (j + 1)",
    "out[i] += buf[:N].sum()",
    "while m > 0:| m -= 1| out[i] += buf[m] * m",
    "for j in range(N):| buf[P] += 1",
    "m = N",
]


def source_of(seed):
    rng = random.Random(seed)

    def expand(text):
        return re.sub(r"\b[NPVC]\b", lambda match: expand(rng.choice(choices(GRAMMAR[match[0]]))), text)

    def maybe_nested(lines):
        heads = ["if C:", "if C:", "for _ in range(k[i]):"]
        return [expand(rng.choice(heads)), *(" " + line for line in lines)] if rng.random() < 0.15 else lines

    parts = [rng.choice(kind) for kind in [WRITES, *rng.choices([WRITES, READS], k=rng.randint(0, 1)), READS]]
    body = maybe_nested([line for part in parts for line in maybe_nested(expand(part).split("|"))])
    loop = ["for i in range(len(x)):", *(" " + line for line in ["n, m = 5 * k[i], 0", *body])]
    loop = ["for _ in range(k[0] + 1):", *(" " + line for line in loop)] if rng.random() < 0.2 else loop
    results = rng.choice(["out", "out", "out", "out, buf", "out + buf[3]"])
    return "\n ".join(["def main(x, y, k, rows, out):", "buf = np.arange(24.0) + x[0]", *loop, f"return {results}"])


def check(seed):
    compare_loop(source_of(seed), seed, nans=(0, 0))


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    for number in range(first, first + count):
        check(number)
    print(f"{count} programs agree; their loops: {dict(TALLY)}")

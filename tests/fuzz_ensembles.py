"""Random time loops in which most statements keep the elements of their arrays apart, and a few do not.

Run `python tests/fuzz_ensembles.py SEED COUNT`. The values are small whole numbers, so every result must be exact.
"""

import random

import numpy as np
from fuzz import main
from helpers import assert_same

import fusedflow as ff

APART = (
    "{x} = ({x} + {y} * noise[t] + s) % 7",
    "{x} += {y} % 3; {x} %= 7",
    "{x}[...] = np.where({y} > t % 7, {x}, noise[t])",
    "w = ({x} * {y}) % 5; {x} = w + 1; {y} = (w * {y}) % 7",
    "record[t] = {x}",
    "record[t % 2] += {x}",
    "if t % 3: {x} = np.maximum({x}, {y}) - 1",
    "if s > 2: {x}[...] = {y} % 2",
    "for _ in range(t % 3): {x} = ({x} * 2 + 1) % 7",
    "for i in range(len(a)): {x}[i] = ({x}[i] + {y}[i] + i) % 7",
    "{x} = ({x} + {y}.sum(-1, keepdims=True)) % 7",
    "s = (2 * s + t) % 5",
    "counts[t] = s",
    "if s == 3 and t > 9: break",
)
TOGETHER = (
    "{x} = ({x} + {y}[::-1]) % 7",
    "{x}[0] = s",
    "s = int({x}.ravel()[1]) % 5",
    "{x} = ({x} + noise[t].max()) % 7",
    "{x}[1:] = {y}[:-1]",
    "counts[t % 2] += 1; s = int(counts[0]) % 5",
)


def check_seed(seed, device=None, rows=3000):
    choose, rng = random.Random(seed), np.random.default_rng(seed)
    shape, steps = (rows, *choose.choice([(), (), (3,), (9,)])), choose.choice([0, 1, 18, 18, 18])
    lines = [choose.choice(APART if choose.random() < 0.9 else TOGETHER) for _ in range(choose.randint(1, 4))]
    body = "".join(f"        {line.format(x=choose.choice('ab'), y=choose.choice('abc'))}\n" for line in lines)
    count = choose.choice(["steps", "len(noise)"])
    source = f"def program(a, b, c, noise, record, counts, steps):\n    s = 1\n    for t in range({count}):\n{body}"
    exec(f"{source}    return s, a + 0, b + 0", namespace := {"np": np})
    arrays = [rng.integers(0, 7, each).astype(float) for each in (*[shape] * 3, *[(18, *shape)] * 2, 18)]
    ours, theirs = ([x.copy() for x in arrays] for _ in range(2))
    try:
        actual = ff.function(namespace["program"], device=device)(*ours, steps)
        assert_same([actual, ours], [namespace["program"](*theirs, steps), theirs], zero_signs=False)
    except Exception as error:
        error.add_note(f"seed {seed}, {shape}, {steps} steps\n{source}")
        raise
    return True


if __name__ == "__main__":
    main(check_seed)

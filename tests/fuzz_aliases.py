"""Random views, copies and writes, where the data decides shapes and branches: values and sharing, against NumPy.

python tests/fuzz_aliases.py FIRST_SEED COUNT
"""

import itertools
import random

import numpy as np
from fuzz import main
from helpers import assert_same

import fusedflow as ff

RAGGED = ["{a}[mask]", "{a}[..., mask]", "{a}[:k]", "{a}[..., 5 - k :]", "{a}[np.flatnonzero(mask)]"]
VALUES = """
{a}[0]; {a}[..., -1]; {a}[1:]; {a}[::-1]; {a}.T; {a}.real; {a}.imag; {a}[None]; {a}[0, ...]; {a}.ravel()
{a}.reshape(-1); np.asarray({a}); np.ascontiguousarray({a}); np.flip({a}); {a}.copy(); {a} + 1; {a} - {b}; {a}.conj()
np.r_[{a}, {b}]; {a}.astype({a}.dtype, copy=False); {a}.ravel("K"); {a}[k - 3 :]; {a}[1:, 0]; np.split({a}, [k - 1])[0]
""".strip().replace("\n", "; ").split("; ")  # fmt: skip
MERGES = ["{a} if mask[0] else {b}", "{a}.T if mask[1] else {b}.T", "{a}[::-1] if mask[0] else {a} + 1"]
STATEMENTS = [
    "for _ in range(k - 3): {a} = {a}[1:]",
    "for _ in range(k - 3): {a} = {a}[{a}.real > 3]",
    "if mask[2] and mask[0]: {a} = {b}",
    "{a} += 1",
    "{a}[0] = 9",
    "{a}[...] = {b}",
    "{a}[1:] = {a}[:-1]",
    "if mask[1]: {a} *= 2",
    "print(end='')",
]
MASKS = np.array([[1, 0, 1, 1, 0], [0, 1, 1, 1, 1]], bool)


def arguments(seed, mask):
    whole = np.arange(25).reshape(5, 5) * (1 + 2j if seed % 3 == 0 else 1.0)
    return whole.T if seed % 2 else whole, mask


def source(seed):
    choose, names, lines = random.Random(seed), ["v0"], ["k = mask.sum()"]

    def runs(line):
        orders = set()
        for mask in MASKS:
            namespace = dict(zip(("v0", "mask"), arguments(seed, mask), strict=True), np=np)
            try:
                exec("\n".join([*lines, line]), namespace)
            except (IndexError, ValueError, TypeError):
                return False
            arrays = [value for name, value in namespace.items() if name[0] == "v"]
            if any(type(array) is not np.ndarray for array in arrays):
                return False
            orders.add(tuple(array.copy("K").flags.c_contiguous for array in arrays))
        return len(orders) == 1  # A memory order that the data decides is not kept.

    for _ in range(choose.randint(2, 9)):
        form = choose.choice(choose.choice([RAGGED, VALUES, VALUES, VALUES, MERGES, STATEMENTS]))
        text, name = form.format(a=choose.choice(names[-3:]), b=choose.choice(names)), f"v{len(names)}"
        if runs(line := text if form in STATEMENTS else f"{name} = {text}"):
            lines.append(line)
            names += [] if form in STATEMENTS else [name]
    results = ", ".join(choose.choices(names, k=3))
    return "\n    ".join(["def program(v0, mask):", *lines, f"return v0, {results}"])


def sharing(arrays):
    return [np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2)]


def check_seed(seed):
    exec(text := source(seed), namespace := {"np": np})
    compiled = ff.function(plain := namespace["program"])
    for mask in MASKS:
        actual, expected = compiled(*arguments(seed, mask)), plain(*arguments(seed, mask))
        try:
            assert_same(actual, expected, zero_signs=False)
            assert sharing(actual) == sharing(expected)
        except AssertionError as error:
            error.add_note(f"seed {seed}\n{text}")
            raise
    return True


if __name__ == "__main__":
    main(check_seed)

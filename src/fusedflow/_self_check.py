"""`python -m fusedflow check`: compares one device's results with NumPy's, and measures its bandwidth."""

import functools
import timeit
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import fusedflow as ff
from fusedflow._base.gpus import IS_SIMULATED
from fusedflow._ir.spec import Array

Case = tuple[str, Callable[..., Any], Sequence[Array]]

_UFUNCS = {
    "f": """add subtract multiply divide floor_divide remainder power hypot arctan2 maximum less sqrt cbrt exp expm1 log
        log1p sin cos tan arcsin arctan sinh tanh arcsinh rint floor sign isnan""",
    "c": "add multiply divide absolute sqrt exp log sin conjugate",
    "i": "add multiply floor_divide remainder maximum less left_shift right_shift bitwise_xor absolute",
    "b": "logical_and logical_xor invert",
}
_SPECIAL = [0.0, -0.0, 1, -1, 2.5, -7, 100.25, np.inf, -np.inf, np.nan]


def _softmax(x: Any) -> Any:
    e = np.exp(x - x.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)


def _scatter(x: Any, places: Any) -> Any:
    np.add.at(totals := np.zeros(7, x.dtype), places % 7, x[places, 0])
    return totals


def _relax(x: Any) -> Any:
    for _ in range(5):
        x[1:-1, 1:-1] = (x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2]) / 4
    return x


def _apply_all(ufuncs: Sequence[np.ufunc], *operands: Any) -> list[Any]:
    return [ufunc(*operands[: ufunc.nin]) for ufunc in ufuncs]


def _cases(rows: int) -> Iterator[Case]:
    for dtype in map(np.dtype, ("f4", "f8", "c8", "i1", "i8", "u4", "?")):
        # On Windows, NumPy's complex functions give a NaN where they overflow.
        chosen = {"f": _SPECIAL, "c": _SPECIAL[2:6]}.get(dtype.kind, _SPECIAL[2:7])
        values = np.array(chosen).astype(int if dtype.kind in "iu" else dtype)
        ufuncs = [getattr(np, name) for name in _UFUNCS[dtype.kind.replace("u", "i")].split()]
        pairs = [axis.ravel() for axis in np.meshgrid(values.astype(dtype), values.astype(dtype))]
        yield f"ufuncs of {dtype}", functools.partial(_apply_all, ufuncs), pairs
    rng = np.random.default_rng(0)
    for dtype in map(np.dtype, ("f4", "f8")):
        x, places = rng.uniform(1, 2, (rows, 37)).astype(dtype), rng.integers(0, rows, rows)
        yield f"reductions of {dtype}", lambda x: (_softmax(x), x.mean(0, float), x.T[::2].max(1), x.argmin()), [x]
        yield f"a gather and a scatter of {dtype}", _scatter, [x, places[:999]]
        yield f"a time loop of {dtype}", _relax, [x]
        yield f"a product and a sort of {dtype}", lambda x: (x[:30] @ x[:30].T, np.sort(x), x.cumsum(1)), [x]
        yield f"a gradient of {dtype}", ff.grad(lambda x, at: (np.tanh(x[at]) ** 2).sum()), [x, places]


def _difference(device: str, function: Callable[..., Any], arrays: Sequence[Array]) -> str:
    """What is wrong with the function's results on the device, or ""."""
    try:
        with np.errstate(all="ignore"), ff.options(jit=False):
            expected: Any = function(*(x.copy() for x in arrays))
        actual: Any = ff.function(function, device=device, strict=True)(*(x.copy() for x in arrays))
        pairs = [(actual, expected)] if isinstance(expected, np.ndarray) else zip(actual, expected, strict=True)
        for ours, theirs in pairs:
            eps = np.finfo(theirs.dtype).eps if theirs.dtype.kind in "fc" else 0
            np.testing.assert_allclose(ours, theirs, rtol=100 * eps, atol=10 * eps, strict=True)
    except Exception as error:
        return f"{type(error).__name__}: {error}".strip()
    return ""


def _bandwidths(device: str, rows: int) -> Iterator[tuple[str, float]]:
    """The bytes that each of some functions must move, over its time."""
    with ff.device(device):
        x, y = (ff.constant(np.full((rows, 1024), value, np.float32)) for value in (1, 2))
    functions: dict[str, tuple[Callable[..., Any], int]] = {
        "copy": (lambda x, _: x.copy(), 2),
        "triad": (lambda x, y: x + 3 * y, 3),
        "tanh": (lambda x, _: np.tanh(x), 2),
        "column sums": (lambda x, _: x.sum(0), 1),
        "softmax": (lambda x, _: _softmax(x), 2),
        "transpose": (lambda x, _: np.ascontiguousarray(x.T), 2),
    }
    wait, calls = ff.function(lambda result: result[(0,) * result.ndim].copy(), device=device), 1 if IS_SIMULATED else 8

    def run(function: Callable[..., Any]) -> None:
        for _ in range(calls):
            result = function(x, y)
        float(wait(result))

    for name, (function, arrays) in functions.items():
        times = timeit.repeat(functools.partial(run, ff.function(function, device=device)), number=1, repeat=3)
        yield name, arrays * 4 * x.size * calls / min(times)


def check(kind: str) -> bool:
    """Prints a report on the first "cpu" or "gpu". Returns whether every result was right."""
    device, failures = f"{kind.upper()}:0", 0
    is_slow = IS_SIMULATED and kind == "gpu"
    ff.function(lambda x: -x, device=device)(np.ones(1))  # Without the device, this says why.
    for name, function, arrays in _cases(8 if is_slow else 30_001):
        failures += bool(problem := _difference(device, function, arrays))
        print(f"{'FAILED' if problem else 'ok':7}{name}", *([problem] if problem else []), sep="\n", flush=True)
    print(f"\n{'':12}{'GB/s':>8}  of a copy")
    rates = dict(_bandwidths(device, 1 if is_slow else 1 << (18 if kind == "gpu" else 15)))
    for name, rate in rates.items():
        print(f"{name:12}{rate / 1e9:8.1f}  {rate / rates['copy']:9.0%}")
    return not failures

"""Random programs over the ufuncs and the other functions, under each transform, against NumPy.

python tests/fuzz_transforms.py FIRST_SEED COUNT
"""

import random
import warnings

import numpy as np
from frontend.test_ufuncs import ALL
from fuzz import main, make_input
from helpers import MACHINE_DTYPES

import fusedflow as ff

SIZES = (1, 2, 3, 4, 5, 8, 9, 17, 33, 70)
# np.spacing and np.nextafter magnify the last bit.
UFUNCS = [ufunc for ufunc in ALL if ufunc not in (np.spacing, np.nextafter)]
FUNCTIONS = (
    """
{a}.{fold}(axis={axis}, keepdims=True); {a}.{fold}(); {a} - {a}.{fold}(axis={axis}, keepdims=True)
{a}.astype('{dtype}'); {a} ** 2; {a} * 0.7; np.sinc({a}); {a}[..., 1:]
np.where({a} > 0.31, {a}, {b}); np.clip({a}, -0.41, 0.73); np.cumsum({a}, {axis}); np.cumprod({a}, {axis}); {a} @ {b}.mT
np.maximum.accumulate({a}, {axis}); np.sort({a}, {axis}); np.median({a}, {axis}); np.quantile({a}, 0.3, {axis}); {a}.T
np.take({a}, [0, -1, 0], {axis}); np.take_along_axis({a}, np.argsort({a}, {axis}, kind='stable'), {axis}); {a}[::-2]
np.diff({a}, axis={axis}); np.gradient({a}, axis={axis}); np.roll({a}, 2, {axis}); np.pad({a}, 1, 'reflect')
np.concatenate([{a}, {b}], {axis}); np.stack([{a}, {b}], -1); np.repeat({a}, 2, {axis}); np.tile({a}, 2); np.tril({a})
np.flip({a}, {axis}); {a}.ravel(); np.trace({a}); np.diagonal({a}); np.outer({a}, {b}[..., :2]); np.vecdot({a}, {b})
np.einsum('...i,...j->...ji', {a}, {b}); np.tensordot({a}, {b}, 1); np.linalg.norm({a}, axis={axis}); np.cross({a}, {b})
np.fft.rfft({a}).real; abs(np.fft.fft({a} + {b} * 1j)); np.fft.irfft({a} + 0j); np.linalg.svdvals({a}); {a} ** 3
np.linalg.solve(definite({a}), {a}); np.linalg.inv(definite({a})); np.linalg.cholesky(definite({a}))
np.linalg.slogdet(definite({a}))[1]; np.linalg.det(definite({a})); np.linalg.eigvalsh(definite({a}))
np.convolve({a}.ravel(), {b}.ravel()[:3]); np.trapezoid({a}); np.polyval({b}.ravel()[:3], {a}); np.cov({a})
written({a}, {b}); added_at({a}); {a}[{a} > 0.11].sum(); np.nansum({a}, {axis}); np.average({a}, {axis}, abs({b}) + 1)
""".replace("\n", ";")
    .strip(";")
    .split(";")
)


def definite(a):
    return a @ a.mT / a.shape[-1] + np.eye(a.shape[-2])


def written(a, b):
    result = (a + b).copy()
    result[..., ::2] *= result[..., :1].copy()
    return result


def added_at(a):
    result = a * 2
    np.add.at(result, np.array([0, 0, -1]), a[-1])
    return result


HELPERS = {"np": np, "definite": definite, "written": written, "added_at": added_at}


def write_program(choose, inputs):
    """Keeps the lines that NumPy accepts, and whose values stay moderate."""
    values, lines = {f"v{place}": x for place, x in enumerate(inputs)}, []
    for _ in range(choose.choice((4, 10, 24))):
        a, b = (choose.choice(list(values)[-choose.choice((2, 9)) :]) for _ in range(2))
        ufunc, axis = choose.choice(UFUNCS), choose.randrange(-1, np.ndim(values[a]))
        call = f"np.{ufunc.__name__}({', '.join([a, b][: ufunc.nin])})" + "[0]" * (ufunc.nout > 1)
        fold, dtype = choose.choice("sum mean max min prod var std argmax".split()), choose.choice(MACHINE_DTYPES)
        other = choose.choice(FUNCTIONS).strip().format(a=a, b=b, axis=axis, fold=fold, dtype=dtype)
        line = choose.choice((call, other, f"{a} {choose.choice('+-*')} {b}", other))
        if np.size(values[a]) * np.size(values[b]) > 4_000_000 or ("'u" in line and np.min(values[a], initial=0) < 0):
            continue
        try:
            with warnings.catch_warnings(action="error"):
                value = eval(line, HELPERS, values)
        except (ValueError, TypeError, IndexError, AttributeError, ZeroDivisionError, Warning):
            continue
        if 0 < np.size(value) < 60_000 and value.dtype in MACHINE_DTYPES and np.abs(value.astype(float)).max() < 50:
            values[name := f"v{len(values)}"] = value
            lines.append(f"{name} = {line}")
    results = [name for name in values if name == list(values)[-1] or choose.random() < 0.2]
    return "\n    ".join(
        [f"def program({', '.join(list(values)[: len(inputs)])}):", *lines, f"return {', '.join(results)},"]
    )


def are_close(ours, theirs, tolerance):
    return all(
        np.allclose(a, b, rtol=tolerance, atol=tolerance * (1 + np.abs(b * 1.0).max()))
        for a, b in zip(ours, theirs, strict=True)
    )


def in_a_graph(program, inputs):
    with ff.Graph().as_default(), ff.Session() as session:
        feeds = {ff.placeholder(x.dtype, x.shape): x for x in inputs}
        return session.run(ff.function(program)(*feeds), feeds)


def check_derivatives(program, inputs, directions, tolerance):
    """Where the program is smooth enough for NumPy's differences to agree among themselves."""

    def loss(*args):
        return sum(np.sum(np.sin(result * 1.0)) for result in program(*args)) + np.sum(args[0])

    def slope(step):
        return (loss(*(x + step * d for x, d in zip(inputs, directions, strict=True))) - loss(*inputs)) / step

    slopes = [slope(step) for step in (1e-6, -1e-6, 1e-7, -1e-7)]
    if not are_close(slopes, [slopes[0]] * 4, 1e-4):
        return
    gradients = ff.grad(loss, tuple(range(len(inputs))))(*inputs)
    reverse = sum(np.sum(g * d) for g, d in zip(gradients, directions, strict=True))
    forward = ff.jvp(loss, inputs, directions)[1]
    if np.isfinite(reverse):  # A chain rule may meet 0 times infinity where the whole has a derivative.
        assert are_close([reverse, forward], [(slopes[0] + slopes[1]) / 2] * 2, 1e-3), (reverse, forward, slopes)
        assert are_close([reverse], [forward], tolerance), (reverse, forward)


def check_seed(seed):
    """Returns whether it could tell. It cannot if the last bits of the inputs decide NumPy's own answer."""
    choose, rng = random.Random(seed), np.random.default_rng(seed)
    full, dtype = (
        [choose.choice(SIZES) for _ in range(choose.randint(1, 3))],
        np.dtype(choose.choice(("f4", "f8", "f8"))),
    )
    inputs = []
    for shape in (full, full, full[1:])[: choose.randint(1, 3)]:
        layout = choose.sample(range(len(shape)), len(shape)), [choose.choice((1, 1, 1, -1, 2)) for _ in shape], False
        inputs.append(make_input(rng, shape, dtype, layout))
        inputs[-1][...] = rng.uniform(choose.choice((-1, 0.1)), 1, shape)
    source, namespace = write_program(choose, inputs), dict(HELPERS)
    exec(source, namespace)
    program, directions = namespace["program"], [rng.uniform(-1, 1, x.shape).astype(dtype) for x in inputs]
    is_single = dtype == "f4" or "float32" in source or any(y.dtype == "f4" for y in program(*inputs))
    tolerance, transform = (
        2e-3 if is_single else 1e-8,
        choose.choice(("plain", "vmap", "scan", "graph", "grad", "grad")),
    )
    try:
        with np.errstate(all="ignore"), ff.options(threads=1 + seed % 4):
            expected = program(*inputs)
            for _ in range(6):
                nudged = [x * (1 + tolerance / 200 * rng.uniform(-1, 1, x.shape)).astype(dtype) for x in inputs]
                if not are_close(program(*nudged), expected, tolerance / 2):
                    return False
            twice = [np.stack([x, x]) for x in inputs]
            if transform == "vmap":
                axes = [0, *(choose.choice((0, -1, None)) for _ in inputs[1:])]
                mapped = [
                    x[0] if axis is None else np.moveaxis(x, 0, axis) for x, axis in zip(twice, axes, strict=True)
                ]
                found = [y[1] for y in ff.vmap(program, tuple(axes))(*mapped)]
            elif transform == "scan":
                found = [y[1] for y in ff.scan(lambda carry, xs: (carry, program(*xs)), 0, twice)[1]]
            else:
                found = (
                    in_a_graph(program, inputs) if transform == "graph" else ff.function(program, strict=True)(*inputs)
                )
            assert [(y.shape, y.dtype) for y in found] == [(y.shape, y.dtype) for y in expected]
            assert are_close(found, expected, tolerance), (found, expected)
            if transform == "grad" and not is_single:
                check_derivatives(program, inputs, directions, tolerance)
    except Exception as error:
        error.add_note(f"seed {seed}, {transform}, inputs {[(x.shape, x.dtype) for x in inputs]}\n{source}")
        raise
    return True


if __name__ == "__main__":
    main(check_seed)

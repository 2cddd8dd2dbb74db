import itertools

import numpy as np
import pytest
from fuzz import Writer
from helpers import assert_same, normal

import fusedflow as ff


def test_a_batch_of_one_and_a_shared_operand():
    assert_same(ff.vmap(np.sum)(np.array([7.0])), np.array([7.0]))
    assert ff.vmap(np.dot, (1, None))(np.arange(6.0).reshape(2, 3), np.array([1.0, 2.0])).tolist() == [6, 9, 12]
    assert_same(ff.vmap(lambda x: x @ x)(np.ones((0, 3))), np.ones(0))


@pytest.mark.parametrize(("outer", "inner", "out"), list(itertools.product(range(3), range(2), range(-1, 1))))
def test_nested_maps_of_equal_sizes(outer, inner, out):
    x, y = normal(3, 3, 3), normal(3, 3)

    def function(a, b):
        return a[::-1] * b.max() + a @ b

    def looped(a):
        return np.stack([function(row, column) for row, column in zip(np.moveaxis(a, inner, 0), y.T, strict=True)], out)

    with ff.options(jit=False):
        found = ff.vmap(ff.vmap(function, (inner, 1), out), (outer, None), 1)(x, y)
    assert_same(found, np.stack(list(map(looped, np.moveaxis(x, outer, 0))), 1), rtol=1e-13)


def test_an_inner_map_can_close_over_an_outer_lane():
    x = normal(4)
    assert_same(ff.vmap(lambda a: ff.vmap(lambda b: a - b)(x))(x), x[:, None] - x)


def test_axes_follow_nesting_and_keywords_are_mapped():
    def function(pair, label, *, shift):
        return {"sum": pair["a"] + pair["b"] + shift, "fixed": pair["b"] * 2, "label": label, "one": 1.0}

    a, b, shift = normal(2, 3), normal(2), normal(3)
    out_axes = {"sum": 1, "fixed": None, "label": None, "one": 0}
    found = ff.vmap(function, ({"b": None, "a": 1}, None), out_axes)({"a": a, "b": b}, "text", shift=shift)
    assert_same([found["sum"], found["fixed"], found["one"]], [a + b[:, None] + shift, 2 * b, np.ones(3)])
    assert found["label"] == "text"


def test_per_example_gradients_are_one_kernel():
    def loss(weight, x, sign):
        return np.log1p(np.exp(-sign * (x @ weight)))

    weight, x, sign = normal(20), normal(500, 20), np.sign(normal(500))
    each = ff.vmap(ff.grad(loss), (None, 0, 0))
    assert_same(each(weight, x, sign), (-sign / (1 + np.exp(sign * (x @ weight))))[:, None] * x, rtol=1e-12)
    assert len(each.explain(weight, x, sign).steps) == 1


def test_writes_to_a_mapped_argument_and_reads_of_a_variable():
    scale, x = ff.Variable(2.0), np.ones((2, 3))

    def function(column):
        column[0] *= scale
        return column.sum()

    assert (ff.vmap(function, 1)(x).tolist(), x.tolist()) == ([3, 3, 3], [[2, 2, 2], [1, 1, 1]])


@pytest.mark.parametrize("seed", range(60))
def test_random_programs_against_a_loop(seed):
    writer, namespace = Writer(seed), {"np": np, "ff": ff}
    if writer.writes:  # The program may write to an argument that the lanes share.
        writer.lines[:0] = [f"{name} = {name}.copy()" for name in writer.parameters]
    exec(writer.source(), namespace)
    program, inputs = namespace["program"], [np.array(x, order="C") for x in writer.inputs()]
    lanes = [[np.roll(inputs[0], lane), *inputs[1:]] for lane in range(2)]
    axes = [seed % (inputs[0].ndim + 1), *[None] * (len(inputs) - 1)]
    with np.errstate(all="ignore"):
        expected = [np.stack(results) for results in zip(*itertools.starmap(program, lanes), strict=True)]
    with ff.options(jit=seed % 6 == 0):
        found = ff.vmap(program, axes)(np.stack([lane[0] for lane in lanes], axes[0]), *inputs[1:])
    assert_same(found, expected, zero_signs=False)


COUNTER, LEAKED = ff.Variable(0.0, name="counter"), []


def adds_to_shared(x, total):
    total += x


ERRORS = [
    (lambda: ff.vmap(np.add)(np.ones(2), np.ones(3)), ValueError, "differ in size: 2 in argument 0, 3 in argument 1"),
    (lambda: ff.vmap(np.add)(np.ones(2), 1.0), ValueError, "argument 1, which is not an array with axes"),
    (lambda: ff.vmap(np.sin, 1)(np.ones(2)), ValueError, r"axis 1 of argument 0, which has shape \(2,\)"),
    (lambda: ff.vmap(np.sin, None)(np.ones(2)), ValueError, "no argument is mapped"),
    (lambda: ff.vmap(np.sin, (0, 0))(np.ones(2)), ValueError, r"in_axes has \(0, 0\) where there is a tuple of 1"),
    (lambda: ff.vmap(np.sin, "0")(np.ones(2)), ValueError, "only ints and None"),
    (lambda: ff.vmap(np.sin, 0, None)(np.ones(2)), ValueError, "depends on a mapped argument"),
    (lambda: ff.vmap(np.sin, 0, 1)(np.ones(2)), ValueError, "axis 1 of a result"),
    (lambda: ff.vmap(COUNTER.assign_add)(np.ones(2)), TypeError, "cannot assign to the variable 'counter'"),
    (lambda: ff.vmap(adds_to_shared, (0, None))(np.ones(2), np.ones(1)), TypeError, "that vmap does not map"),
    (lambda: ff.vmap(lambda x: len(str(x)))(np.ones(2)), TypeError, "depends on the data"),
    (lambda: ff.function(lambda x: [ff.vmap(LEAKED.append)(x), LEAKED[0] + 1])(np.ones(2)), TypeError, "outside its"),
]


@pytest.mark.parametrize(("call", "builtin", "message"), ERRORS)
def test_errors_name_the_cause_and_the_line(call, builtin, message):
    with pytest.raises(builtin, match=message) as caught:
        call()
    assert f"at {__file__}:" in str(caught.value)

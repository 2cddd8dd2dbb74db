"""Matrix products on the CPU: their blocks, panels and remainders, and the choice between a kernel and BLAS."""

import itertools

import fuzz_lone_products
import numpy as np
import pytest
from helpers import TESTS, assert_same, check, kernel_count, normal, run_python, whole

import fusedflow as ff
from fusedflow._compiler.backends.cpu import host, schedule


@pytest.mark.usefixtures("each_vector_size")
@pytest.mark.parametrize("orders", ["CC", "CF", "FC"])
def test_blocked_products_at_every_remainder(orders):
    compiled = ff.function(np.matmul)
    for rows, inner, width in itertools.product((9, 10, 11, 64, 131), (9, 300), (9, 16, 47)):
        a, b = whole(rows, inner).copy(orders[0]), whole(inner, width).copy(orders[1])
        assert_same(compiled(a, b), a @ b, zero_signs=False)


@pytest.mark.parametrize("shape", [(2049, 9), (5003, 70)])
def test_a_sum_over_a_long_batch_joins_the_pass_that_makes_its_terms(shape):
    def gradient(x, y):
        return x.T @ (x - y)

    x, y = whole(*shape), whole(shape[0], 1)
    check(gradient, x, y, zero_signs=False)
    assert kernel_count(gradient, x, y) <= 2


def test_a_product_may_fuse_its_terms_but_a_written_sum_may_not():
    a, b = np.full(64, 0.1), np.repeat([0.1, -0.1], 32)
    assert ff.function(lambda a, b: (a * b).sum())(a, b) == 0


@pytest.mark.usefixtures("each_vector_size")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("order", ["CC", "CF", "FC"])
def test_long_products_add_each_block_once(dtype, order):
    for rows, terms, width in (50, 385, 70), (401, 1003, 96), (13, 768, 257), (300, 131, 7):
        a, b = whole(rows, terms, dtype=dtype).copy(order[0]), whole(terms, width, dtype=dtype).copy(order[1])
        check(lambda a, b: np.maximum((a + 1) @ b, 1), a, b)


def test_long_products_in_stacks_and_under_a_stencil():
    check(lambda a, b: (a + 1) @ b + 1, whole(3, 40, 800), whole(3, 800, 50))
    check(lambda a, b: np.diff((a + 1) @ b + 0.5, axis=0) + 1, whole(700, 500), whole(500, 40))
    check(lambda a, b: ((c := (a + 1) @ b) + 0, c[1:] - c[:-1] + 1), whole(700, 500), whole(500, 40), zero_signs=False)


@pytest.mark.usefixtures("fixed_sizes")
@pytest.mark.parametrize(("batch", "tokens"), [(4, 64), (64, 6)])
def test_a_batch_of_tokens_makes_tall_products_in_several_chunks(batch, tokens, monkeypatch):
    def layer(x, w):
        x = x @ w
        return (x @ x.mT % 3) @ x % 5 @ w

    made = []
    monkeypatch.setattr(
        "fusedflow._compiler.runtime.plan.schedule_kernel",
        lambda *arguments: made.append(schedule.schedule_kernel(*arguments)) or made[-1],
    )
    check(layer, whole(batch, tokens, 48) % 3, whole(48, 48) % 3, zero_signs=False)
    assert all(each.tiling.chunks > 1 for each in made)
    products = [nest for each in made for nest in each.kernel.body if nest.extents[-2:] == (48, 48)]
    assert [nest.extents[-3] >= 64 for nest in products] == [True, True]


def test_a_large_layer_is_one_kernel():
    x, w = np.ones((1024, 1024), np.float32), np.ones((1024, 1024), np.float32)
    steps = ff.function(lambda x, w: np.tanh(x @ w + 1)).explain(x, w).steps
    assert len(steps) == (1 if host.is_x86() else 2)


def test_a_short_product_shares_strips_of_columns_with_its_reduction():
    def misfit(data, design, effects):
        return np.sqrt(((data - design @ effects) ** 2).sum(axis=0))

    arguments = whole(180, 1500), whole(180, 7), whole(7, 1500)
    check(misfit, *arguments)
    assert kernel_count(misfit, *arguments) == 1


@pytest.mark.parametrize("shape", [(1, 700, 1031), (5, 700, 1031), (17, 2500, 300), (65, 385, 1031), (70, 385, 256)])
def test_products_with_a_wide_right_factor_stay_in_one_kernel(shape):
    rows, terms, columns = shape
    a, b = normal(rows, terms), normal(terms, columns)
    assert [step.name for step in ff.function(np.matmul).explain(a, b).steps] == ["kernel 1"]
    check(np.matmul, a, b, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("seed", range(12))
def test_random_products_equal_numpys(seed):
    fuzz_lone_products.check_seed(seed)


@pytest.mark.usefixtures("each_vector_size")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_dot_products_of_several_rows_at_every_remainder(dtype):
    compiled = ff.function(lambda a, b: a @ b)
    for rows, terms, columns in itertools.product((9, 10, 11, 12), (200, 4099), ((), (3,))):
        a, b = whole(rows, terms, dtype=dtype), whole(terms, *columns, dtype=dtype)
        assert_same(compiled(a, b), a @ b, zero_signs=False)


@pytest.mark.usefixtures("each_vector_size")
@pytest.mark.parametrize("orders", ["CC", "CF", "FC"])
def test_products_of_few_terms_or_few_rows(orders):
    compiled = ff.function(np.matmul)
    for rows, terms, width in (67, 3, 131), (131, 20, 256), (5, 301, 37), (37, 301, 8), (2, 301, 3):
        a, b = whole(rows, terms).copy(orders[0]), whole(terms, width).copy(orders[1])
        assert_same(compiled(a, b), a @ b, zero_signs=False)


def test_a_long_product_with_a_wide_table_is_as_accurate_as_a_blocked_sum():
    tenths = np.full((1000, 1031), 0.1, np.float32)
    np.testing.assert_allclose(ff.function(np.matmul)(np.ones(1000, np.float32), tenths), 100, rtol=2e-6)


@pytest.mark.parametrize("rows", [9, 16, 255])
def test_a_wide_table_is_added_up_a_few_rows_at_a_time(rows):
    check(lambda x, table: x @ table, whole(rows), whole(rows, 5003), zero_signs=False)
    tenths = np.full((rows, 5003), 0.1, np.float32)
    np.testing.assert_allclose(ff.function(lambda x: x.mean(0))(tenths), tenths[0], rtol=4e-7)


def test_a_narrow_factor_is_packed_without_reading_past_its_end():
    code = """
        import numpy as np, fusedflow as ff
        from helpers import TESTS, between_guard_pages
        inside = between_guard_pages(16).view("f4")
        inside[:] = 1
        product, a = ff.function(lambda a, b: a @ b.T), np.ones((40, 400), "f4")
        print(all((product(a, inside[-400 * n :].reshape(n, 400)) == 400).all() for n in (9, 15, 17, 35)))
    """
    assert run_python(code, PYTHONPATH=TESTS) == "True"


@pytest.mark.parametrize("shapes", [((30, 40), (40,)), ((30,), (30, 40)), ((4, 30, 40), (40, 20))])
def test_a_reshaped_product_is_made_in_its_final_shape(shapes):
    product = check(np.matmul, *(whole(*shape) for shape in shapes), zero_signs=False)
    assert (product.base, product.flags.c_contiguous) == (None, True)


def test_only_large_products_go_to_blas_and_without_a_copy():
    def steps(product, *shapes):
        arrays = (np.empty(shape, np.float32) for shape in shapes)
        return [step.ops for step in ff.function(lambda *x: np.tanh(product(*x))).explain(*arrays).steps]

    in_blas = [("matmul",), ("tanh",)]
    assert steps(lambda a, b: a.T @ b, (3000, 3000), (3000, 3000)) == in_blas
    assert steps(lambda a: a.T @ a, (2000, 600)) == in_blas
    assert all("matmul" not in ops for ops in steps(lambda a, b: a.T @ b, (5000, 60), (5000, 70)))

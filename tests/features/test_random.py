import pickle

import numpy as np
import pytest
import scipy.stats
from helpers import assert_same, kernel_count

import fusedflow as ff
from fusedflow._frontend.ops.random import BELOW, PHILOX
from fusedflow._frontend.tracing.tensor import apply
from fusedflow._jit.function import own_function

# From the known-answer file of Random123: key, counter and block, as 32-bit words.
KNOWN_ANSWERS = [
    "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
    "a4093822 299f31d0 243f6a88 85a308d3 13198a2e 03707344 d16cfe09 94fdcceb 5001e420 24126ea1",
]


@pytest.mark.parametrize("jit", [True, False])
def test_known_answers(jit):
    words = np.array([[int(word, 16) for word in line.split()] for line in KNOWN_ANSWERS], "<u4").view("<u8").T
    with ff.options(jit=jit):
        found = own_function(lambda *given: [apply(PHILOX, *given, word=word) for word in (0, 1)])(*words[:3])
        assert_same(found, list(words[3:]))
        assert ff.random.default_rng(0).random(2).tolist() == [(int(word) >> 11) / 2**53 for word in words[3:, 0]]
        high, low, bound = np.random.default_rng(0).integers(0, 2**64, (3, 50), np.uint64)
        exact = [((int(a) << 64 | int(b)) * int(n)) >> 128 for a, b, n in zip(high, low, bound, strict=True)]
        assert own_function(lambda *given: apply(BELOW, *given))(high, low, bound).tolist() == exact


@pytest.mark.parametrize(
    ("draw", "law"),
    [
        (lambda rng: rng.random(10**5), scipy.stats.uniform()),
        (lambda rng: rng.random((1001, 99), np.float32), scipy.stats.uniform()),
        (lambda rng: rng.uniform(-2, np.full(10**5, 3)), scipy.stats.uniform(-2, 5)),
        (lambda rng: rng.standard_normal((500, 200)), scipy.stats.norm()),
        (lambda rng: rng.standard_normal(10**5 + 1, np.float32), scipy.stats.norm()),
        (lambda rng: rng.normal(1, 3, 10**5) - rng.normal(0, 4, 10**5), scipy.stats.norm(1, 5)),
        (lambda rng: rng.normal(size=(10**5, 2)).sum(1), scipy.stats.norm(0, 2**0.5)),
        (lambda rng: rng.integers(-(2**62), 2**63 - 1, 10**5) / 2**62, scipy.stats.uniform(-1, 3)),
        (lambda rng: rng.integers(0, 2**64, 10**5, np.uint64) / 2.0**64, scipy.stats.uniform()),
        (lambda rng: ff.vmap(lambda _: rng.normal())(np.zeros(10**5)), scipy.stats.norm()),
        (lambda rng: ff.scan(lambda c, _: (c, rng.random()), 0, length=10**5)[1], scipy.stats.uniform()),
    ],
)
def test_distributions(draw, law):
    sample = ff.function(draw)(ff.random.default_rng(1)).ravel()
    assert scipy.stats.kstest(sample, law.cdf).pvalue > 1e-3
    assert abs(np.corrcoef(sample[1:], sample[:-1])[0, 1]) < 0.015


def test_discrete_draws():
    rng, p = ff.random.default_rng(2), np.array([0.5, 0, 0.3, 0.2])
    dice = rng.integers(1, 6, 60_000, np.int8, endpoint=True)
    assert dice.dtype == np.int8
    assert scipy.stats.chisquare(np.bincount(dice, minlength=7)[1:]).pvalue > 1e-3
    for firsts in (rng.choice(4, 10**4, p=p), ff.vmap(lambda _: rng.choice(4, 3, False, p))(np.zeros(10**4))[:, 0]):
        np.testing.assert_allclose(np.bincount(firsts) / 10**4, p, atol=0.02)
    orders = ff.vmap(lambda _: rng.permutation(3))(np.zeros(6000))
    assert (np.sort(orders) == [0, 1, 2]).all()
    assert scipy.stats.chisquare(np.unique(orders, axis=0, return_counts=True)[1]).pvalue > 1e-3
    table = np.arange(12).reshape(3, 4)
    assert_same(np.sort(rng.permutation(table, axis=1)), table)
    assert_same(np.sort(rng.choice(table, 4, replace=False, axis=1)), table)
    assert isinstance(rng.choice([1.5, 2.5]), np.float64)


def test_one_seed_gives_one_stream_however_it_is_run():
    def draws(rng):
        rng.random(3)  # An unused draw still advances the stream.
        return rng.random((400, 500)), rng.integers(9, size=5), rng.normal(size=7)

    expected = draws(ff.random.default_rng(5))
    for options in ({"threads": 1}, {"threads": 3}):
        with ff.options(**options):
            assert_same(ff.function(draws)(ff.random.default_rng(5)), expected)
    with ff.options(jit=False):
        found = ff.function(draws)(ff.random.default_rng(5))
    assert_same(found[:2], expected[:2])
    assert_same(found[2], expected[2], rtol=1e-14)
    assert_same(ff.function(lambda seed: draws(ff.random.default_rng(seed)))(np.int64(5)), expected)
    assert_same(ff.random.default_rng(5).normal(size=(3, 3)).ravel(), ff.random.default_rng(5).normal(size=10)[:9])


def test_each_call_step_and_lane_draws_afresh():
    rng = ff.random.default_rng(0)

    @ff.function
    def many(x):
        def walk(steps):
            return ff.fori_loop(0, steps, lambda i, c: np.append(c[1:], rng.random()), rng.random(3))

        nested = ff.vmap(ff.vmap(lambda _: rng.random()))(x)
        return np.concatenate([nested.ravel(), ff.vmap(walk)(np.arange(3)).ravel(), rng.random(2)])

    drawn = np.concatenate([many(np.zeros((3, 3))) for _ in range(2)])
    assert len(set(drawn)) == len(drawn)


def test_a_generator_made_inside_restarts():
    def seeded(seed):
        rng = ff.random.default_rng(seed)
        return ff.scan(lambda c, _: (c, rng.random()), 0, length=2)[1], rng.spawn(2)[1].random()

    compiled, outside = ff.function(seeded, strict=True), ff.random.default_rng(3)
    expected = np.array([outside.random(), outside.random()]), outside.spawn(2)[1].random()
    assert_same([compiled(3), compiled(3)], [expected, expected])
    assert_same([lanes[1] for lanes in ff.vmap(seeded)(np.array([1, 3]))], expected)
    with pytest.raises(ff.errors.TraceError, match="needs a seed"):
        compiled(None)


def test_a_gradient_sees_the_draws_that_the_value_did():
    rng = ff.random.default_rng(0)
    value, slope = ff.value_and_grad(lambda s: ff.fori_loop(0, 9, lambda i, c: c + rng.normal(0, s), 0.0))(2.0)
    assert slope == pytest.approx(value / 2)
    slopes = ff.jacobian(lambda s: ff.fori_loop(0, 9, lambda i, c: c + s * rng.normal(), np.zeros(2)))(2.0)
    assert slopes[0] == slopes[1]


def test_draws_are_made_inside_the_kernel():
    rng = ff.random.default_rng(0)
    for size in (10**6, 10**6 + 1, (5000, 64)):
        report = ff.function(lambda: np.exp(rng.normal(size=size)).mean(-1)).explain()  # noqa: B023
        assert sum(step.bytes_written for step in report.steps) < 50_000, report
    assert kernel_count(lambda: rng.standard_normal(1000).sum()) <= 2


def test_a_restored_generator_goes_on_as_before(tmp_path):
    rng, other = ff.random.default_rng(), ff.random.default_rng([1, 2])
    rng.random()
    ff.Saver([rng]).save(None, tmp_path / "rng")
    ff.Saver([other]).restore(None, tmp_path / "rng")
    assert rng.random() == other.random() != ff.random.default_rng().random()
    with ff.Session() as session:
        draw = ff.random.default_rng(7).random()
        session.run(ff.global_variables_initializer())
        found = [session.run(draw) for _ in range(2)]
    same = ff.random.default_rng(7)
    assert found == [same.random(), same.random()]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda rng: rng.normal(0, -1.0),
        lambda rng: rng.normal(np.zeros(3), 1, 2),
        lambda rng: rng.integers(3, 3),
        lambda rng: rng.integers(np.uint8(0)),
        lambda rng: rng.integers(np.array([300]), dtype=np.int8),
        lambda rng: rng.choice(2, 3, replace=False),
        lambda rng: rng.choice(2, p=[0.5, 0.6]),
        lambda rng: rng.random(-1),
        lambda rng: ff.random.default_rng(-1),
    ],
)
def test_mistakes_draw_nothing(mistake):
    rng = ff.random.default_rng(0)
    with pytest.raises(ff.errors.InvalidArgumentError):
        mistake(rng)
    assert rng.random() == ff.random.default_rng(0).random()


def test_sizes_may_be_numpy_integers():
    rng, three = ff.random.default_rng(0), np.int64(3)
    drawn = rng.normal(size=(three, 1)), rng.random(three), rng.permutation(three), rng.choice(three, three)
    assert list(map(len, drawn)) == [3] * 4


def test_a_pickled_generator_goes_on_as_before():
    rng = ff.random.default_rng(0)
    rng.random()
    draw = ff.vmap(lambda rng, _: rng.random(), (None, 0))
    assert_same(draw(pickle.loads(pickle.dumps(rng)), np.ones(2)), draw(rng, np.ones(2)))


@pytest.mark.parametrize(
    ("method", "name", "cases"),
    [
        ("standard_gamma", "gamma", [(0.05,), (1.0,), (40.0,)]),
        ("beta", "beta", [(0.5, 0.5), (2.0, 30.0)]),
        ("standard_t", "t", [(1.0,), (9.0,)]),
        ("standard_exponential", "expon", [()]),
        ("poisson", "poisson", [(0.3,), (9.9,), (10.0,), (1e6,)]),
        ("binomial", "binom", [(5, 0.9), (20, 0.5), (10**6, 0.01)]),
    ],
)
def test_distributions_fit(method, name, cases):
    for parameters in cases:
        drawn, true = getattr(ff.random.default_rng(0), method)(*parameters, size=200_000), getattr(scipy.stats, name)
        edges = np.unique(true.ppf(np.linspace(0, 1, 41)[1:-1], *parameters))
        expected = np.diff([0, *true.cdf(edges, *parameters), 1]) * len(drawn)
        counts = np.bincount(np.searchsorted(edges, drawn), minlength=len(expected))
        assert not counts[expected == 0].any()
        assert scipy.stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_distributions_of_vectors():
    rng, cov = ff.random.default_rng(0), np.array([[2.0, -1], [-1, 1]])
    np.testing.assert_allclose(np.cov(rng.multivariate_normal([5, 0], cov, 100_000).T), cov, atol=0.03)
    np.testing.assert_allclose(rng.dirichlet([1e-3, 1, 3], 100_000).mean(0), [0, 0.25, 0.75], atol=0.003)


def test_a_draw_refuses_bad_parameters_and_derivatives_that_it_lacks():
    rng = ff.random.default_rng(0)
    for draw in (lambda: rng.gamma(-1.0), lambda: rng.poisson(np.nan), lambda: rng.binomial(3, 1.5)):
        with pytest.raises(ValueError, match="must be"):
            draw()
    assert ff.grad(lambda scale: rng.gamma(2.0, scale, 10_000).mean())(3.0) == pytest.approx(2, rel=0.05)
    with pytest.raises(ff.errors.NoGradientError):
        ff.grad(lambda shape: rng.gamma(shape))(3.0)


def test_a_normal_vector_has_derivatives_where_eigenvalues_repeat():
    def spread(a):
        return np.sum(np.cos(ff.random.default_rng(0).multivariate_normal([0, 1], np.eye(2) + a * (1 - np.eye(2)), 9)))

    low, middle, high = (float(spread(a)) for a in (-1e-3, 0.0, 1e-3))
    assert ff.grad(spread)(0.0) == pytest.approx((high - low) / 2e-3, 1e-4)
    assert ff.hessian(spread)(0.0) == pytest.approx((high - 2 * middle + low) / 1e-6, 1e-4)

"""Programs with loops as they must be written for `jax.grad`. Each is the fastest form that was found."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

jax.config.update("jax_enable_x64", True)


def tridiagonal_solve(lower, diagonal, upper, rhs):
    def eliminate(before, row):
        pivot = row[1] - row[0] * before[0]
        new = row[2] / pivot, (row[3] - row[0] * before[1]) / pivot
        return new, new

    def substitute(after, row):
        x = row[1] - row[0] * after
        return x, x

    return lax.scan(substitute, 0.0, lax.scan(eliminate, (0.0, 0.0), (lower, diagonal, upper, rhs))[1], reverse=True)[1]


def time_warp(a, b):
    """It sweeps the anti-diagonals, whose cells are independent."""
    n, m = len(a), len(b)
    padded = jnp.pad(b[::-1], n)

    def diagonal(last_two, k):
        older, old = last_two
        column = k - jnp.arange(n)
        gaps = jnp.abs(a - lax.dynamic_slice(padded, (n + m - 1 - k,), (n,)))
        new = jnp.where(
            (column >= 0) & (column < m), gaps + jnp.minimum(older[:-1], jnp.minimum(old[:-1], old[1:])), 1e300
        )
        return (old, jnp.concatenate([jnp.full(1, 1e300), new])), None

    far = jnp.full(n + 1, 1e300)
    return lax.scan(diagonal, (far.at[0].set(0), far), jnp.arange(n + m - 1))[0][1][-1]


def coulomb_energy(position, charge):
    same = jnp.eye(len(charge), dtype=bool)
    squared = jnp.where(same, 1, sum((x[:, None] - x) ** 2 for x in position.T))
    return charge * (jnp.where(same, 0, jnp.exp(-squared) * lax.rsqrt(squared)) @ charge)


def neighbour_softmax(rows, neighbours, weights, value):
    """It is given the row of each entry, worked out beforehand."""
    attention = jnp.exp(weights)
    sums = (
        jax.ops.segment_sum(x, rows, len(value), indices_are_sorted=True)
        for x in (attention * value[neighbours], attention)
    )
    return next(sums) / next(sums)


def rolling_zscore(x, window):
    past = x[jnp.arange(len(x) - window)[:, None] + jnp.arange(window)]
    return (x[window:] - past.mean(1)) / past.std(1)


def pivoted_solve(a, b):
    """The loops, with masks for their changing lengths. `jnp.linalg.solve` would be another program."""
    at = jnp.arange(len(b))

    def eliminate(both, k):
        best = jnp.argmax(jnp.where(at >= k, jnp.abs(both[:, k]), -1))
        both = both.at[jnp.array([k, best])].set(both[jnp.array([best, k])])
        return both - jnp.outer(jnp.where(at > k, both[:, k] / both[k, k], 0), both[k]), None

    def substitute(x, row_and_k):
        row, k = row_and_k
        return x.at[k].set((row[-1] - row[:-1] @ x) / row[k]), None

    both = lax.scan(eliminate, jnp.column_stack([a, b]), at)[0]
    return lax.scan(substitute, jnp.zeros(len(b)), (both, at), reverse=True)[0]


def american_put(spot, strike, up, discount):
    @jax.checkpoint
    def level(state, _):
        spot, value = state[0] * 1.004, state[1]
        return (spot, jnp.maximum(discount * (up * jnp.roll(value, -1) + (1 - up) * value), strike - spot)), None

    return lax.scan(level, (spot, jnp.maximum(strike - spot, 0.0)), length=len(spot) - 1)[0][1][0]


def runge_kutta(state, damping, dt, steps):
    def slope(state):
        return jnp.array([state[1], -damping * state[1] - jnp.sin(state[0])])

    @jax.checkpoint
    def step(state, _):
        k1 = slope(state)
        k2 = slope(state + dt / 2 * k1)
        k3 = slope(state + dt / 2 * k2)
        state = state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + slope(state + dt * k3))
        return state, state

    return lax.scan(step, state, length=steps)[1]


def kalman_loglik(observed, move, observe, process_noise, sensor_noise):
    """The 2 x 2 inverse and determinant are written out, since a call of LAPACK would be slower."""

    def step(state, y):
        mean, cov = move @ state[0], move @ state[1] @ move.T + process_noise * jnp.eye(4)
        surprise = y - observe @ mean
        (p, q), (r, s) = observe @ cov @ observe.T + sensor_noise * jnp.eye(2)
        inverse = jnp.array([[s, -q], [-r, p]]) / (p * s - q * r)
        gain = cov @ observe.T @ inverse
        term = (jnp.log(p * s - q * r) + surprise @ inverse @ surprise) / 2
        return (mean + gain @ surprise, cov - gain @ observe @ cov), term

    return -lax.scan(step, (jnp.zeros(4), jnp.eye(4)), observed)[1].sum()


REWRITES = {
    function.__name__: function
    for function in (
        *(tridiagonal_solve, time_warp, coulomb_energy, neighbour_softmax, rolling_zscore),
        *(pivoted_solve, american_put, runge_kutta, kalman_loglik),
    )
}


def prepared(name, program):
    """The compiled gradient and a maker of its arguments, after checking that it agrees with ours."""
    given = list(program.arguments())
    if name == "neighbour_softmax":
        given[0] = np.repeat(np.arange(len(given[0]) - 1), np.diff(given[0]))
    static = [at for at, x in enumerate(given) if type(x) is int]
    given = [x if type(x) is int else jnp.asarray(x) for x in given]
    gradient = jax.jit(
        jax.value_and_grad(lambda *args: jnp.sum(REWRITES[name](*args) ** 2), program.argnums), static_argnums=static
    )
    for ours, theirs in zip(program.gradient(*program.arguments())[1], gradient(*given)[1], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-9 * np.abs(ours).max())
    return lambda *args: jax.block_until_ready(gradient(*args)), lambda: given

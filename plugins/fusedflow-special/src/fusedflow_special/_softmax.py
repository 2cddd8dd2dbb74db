"""Sums of exponentials. They are array code, so they fuse with their neighbours as any reduction does."""

from typing import Any

import scipy.special

import fusedflow as ff
import fusedflow.numpy as np


def _shift(x: Any, axis: Any) -> Any:
    """The largest term, or 0 where that is not finite. The results do not depend on it, so it has no derivative."""
    largest = ff.stop_gradient(np.max(x, axis, keepdims=True, initial=-np.inf))
    return np.where(np.isfinite(largest), largest, 0)


def _log_sum_gradient(g: Any, _y: Any, terms: Any, *, axis: Any) -> Any:
    return g / np.sum(terms, axis, keepdims=True) * np.ones_like(terms)


@ff.composite_op(gradient=_log_sum_gradient)
def _log_sum(terms: Any, *, axis: Any) -> Any:
    """The logarithm of a sum whose largest terms are 1. Those are counted apart, so as not to round the rest away."""
    is_one = terms == 1
    ones = np.sum(is_one, axis, keepdims=True, dtype=terms.dtype)
    rest = np.sum(np.where(is_one, 0, terms), axis, keepdims=True)
    return np.where(ones > 0, np.log1p(rest + (ones - 1)), np.log(rest))


@ff.composite_op(implements=scipy.special.logsumexp)
def logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False) -> Any:
    """The logarithm of the sum of `b * exp(a)`, computed without overflow."""
    x = np.atleast_1d(a)
    x = x if x.dtype.kind in "fc" else x.astype(float)
    if x.dtype.kind == "c":
        raise ff.errors.NotSupportedError("logsumexp of complex values is not compiled")
    if b is None:
        shift = _shift(x, axis)
        size = _log_sum(np.exp(x - shift), axis=axis) + shift
        sign = np.where(np.isnan(size), size, size > -np.inf)
    else:
        x = x.astype(np.result_type(x, b if np.isscalar(b) else np.asarray(b)))
        shift = _shift(np.where(np.equal(b, 0), -np.inf, x), axis)
        total = np.sum(np.where(np.equal(b, 0) & ~(x - shift < 80), 0, b * np.exp(x - shift)), axis, keepdims=True)
        size, sign = np.log(abs(total) if return_sign else total) + shift, np.sign(total)
    size, sign = ((y if keepdims else np.squeeze(y, axis))[()] for y in (size, sign))
    return (size, sign) if return_sign else size


@ff.composite_op(implements=scipy.special.softmax)
def softmax(x: Any, axis: Any = None) -> Any:
    """`exp(x)`, scaled to a sum of 1."""
    x = np.asarray(x)
    terms = np.exp(x - ff.stop_gradient(np.max(x, axis, keepdims=True)))
    return terms / np.sum(terms, axis, keepdims=True)


@ff.composite_op(implements=scipy.special.log_softmax)
def log_softmax(x: Any, axis: Any = None) -> Any:
    """The logarithm of `softmax`, computed without underflow."""
    x = np.asarray(x)
    largest = ff.stop_gradient(np.max(x, axis, keepdims=True))
    shifted = x - np.where(np.isfinite(largest), largest, 0)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))

"""Functions of `scipy.special` as fusedflow ops. Once this is installed, SciPy's own calls fuse and differentiate."""

from collections.abc import Callable
from typing import Any

import numpy as np

import fusedflow as ff
from fusedflow_special import _bessel, _gamma, _incomplete, _logistic, _normal, _softmax, _stats

_MODULES = (_gamma, _incomplete, _logistic, _normal, _softmax)
_OPS = {name: op for module in _MODULES for name, op in vars(module).items() if getattr(op, "implements", None)}
_OPS |= _bessel.OPS

__all__ = list(_OPS)


def __getattr__(name: str) -> Any:
    if name not in _OPS:
        raise AttributeError(f"fusedflow_special has no op named {name!r}")
    return _OPS[name]


@ff.hookimpl
def fusedflow_register_ops(register: Callable[[Any], None]) -> None:
    for op in (*_OPS.values(), *_stats.OPS):
        register(op)


# Likelihoods are written with logarithms, and are often turned back into probabilities.
REWRITES = (
    ff.rewrite(lambda x: np.exp(_logistic.log_expit(x)), _logistic.expit, "exp of log_expit"),
    ff.rewrite(lambda x: np.exp(_normal.log_ndtr(x)), _normal.ndtr, "exp of log_ndtr"),
)


@ff.hookimpl
def fusedflow_register_rewrites(register: Callable[[Any], None]) -> None:
    for rewrite in REWRITES:
        register(rewrite)

"""Functions of `scipy.special` as fusedflow ops. Once this is installed, SciPy's own calls fuse and differentiate."""

from collections.abc import Callable
from typing import Any

import fusedflow as ff
from fusedflow_special._gamma import digamma, gammaln
from fusedflow_special._logistic import expit, log_expit, logit, xlog1py, xlogy
from fusedflow_special._normal import erf, erfc, log_ndtr, ndtr

__all__ = ["digamma", "erf", "erfc", "expit", "gammaln", "log_expit", "log_ndtr", "logit", "ndtr", "xlog1py", "xlogy"]


@ff.hookimpl
def fusedflow_register_ops(register: Callable[[Any], None]) -> None:
    for op in (digamma, erf, erfc, expit, gammaln, log_expit, log_ndtr, logit, ndtr, xlog1py, xlogy):
        register(op)

"""`np.linalg.eig` of a real matrix, whose dtype the data decides."""

from typing import Any

import numpy as np

from fusedflow._frontend.capture.arrays import Method, is_tensor_typed, numpy_function
from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.handlers import handles
from fusedflow._frontend.capture.values import Choice, unsupported
from fusedflow._frontend.capture.variable_length import (
    as_array,
    is_data,
)
from fusedflow._frontend.numpy.common import converted
from fusedflow._frontend.numpy.linalg import GIVES_REAL_EIGENVALUES
from fusedflow._frontend.tracing.bounds import declare
from fusedflow._ir.scalar.expr import INT64


@handles(np.linalg.eig, np.linalg.eigvals)
def _eig(capture: Capture, function: Any, a: Any) -> Any:
    """For a real matrix, the data decides the dtype. Under a transform it is always complex."""
    found = numpy_function(capture, function, a)
    results = list(found) if isinstance(found, tuple) else [found]
    is_settled = results[0].dtype.kind != "c" or not is_data(results[0]) or as_array(capture, a).dtype.kind == "c"
    if is_settled or not GIVES_REAL_EIGENVALUES or capture.needs_one_graph or is_tensor_typed(capture, results[0]):
        return found
    if not capture.may_branch:
        unsupported("the dtype of the eigenvalues depends on the data")
    which = converted((results[0].imag != 0).any(), INT64)
    declare(which, 0, 2)
    choices = [Choice(which, (capture.call(Method("copy"), capture.call(np.real, x)), x)) for x in results]
    return tuple.__new__(type(found), choices) if isinstance(found, tuple) else choices[0]

"""Ops whose values come from SciPy's own C functions, which a kernel calls for each element."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special
from scipy.special import cython_special

import fusedflow as ff

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

# The weights of a central difference of order 8, for the steps 1 to 4.
_WEIGHTS = (4 / 5, -1 / 5, 4 / 105, -1 / 280)


def _c_function(name: str, count: int) -> Any:
    """Finds the form of a function that takes doubles. Cython gives each a last parameter, which is not used."""
    signature = f"double ({'double, ' * count}int __pyx_skip_dispatch)".encode()
    capsules = map(cython_special.__pyx_capi__.get, (name, *(f"__pyx_fuse_{form}{name}" for form in range(3))))
    capsule = next(capsule for capsule in capsules if capsule and _capsule_name(capsule) == signature)
    prototype = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_double] * count, ctypes.c_int)
    return prototype(_capsule_pointer(capsule, signature))


def from_scipy(name: str, gradient: Callable[..., Any]) -> Any:
    ufunc = getattr(scipy.special, name)
    function = _c_function(name, ufunc.nin)
    body = (lambda x: function(x, 0), lambda a, x: function(a, x, 0), lambda a, b, x: function(a, b, x, 0))[
        ufunc.nin - 1
    ]
    body.__doc__ = f"As `scipy.special.{name}`."
    return ff.elementwise_op(body, name=name, implements=ufunc, gradient=gradient)


def slope(function: Callable[[Any], Any], at: Any, scale: Any) -> Any:
    """A derivative that has no closed form, by differences. `scale` is the distance over which the function bends."""
    at = at.astype(float)
    step = 2.0 ** np.floor(np.log2(ff.stop_gradient(scale + 0 * at) / 64))  # A power of two keeps the points exact.
    terms = (weight * (function(at + k * step) - function(at - k * step)) for k, weight in enumerate(_WEIGHTS, 1))
    return sum(terms) / step

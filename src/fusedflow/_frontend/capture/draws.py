"""Draws from the caller's random generators. Kernels call NumPy's own C functions, so the streams are NumPy's.

Each draw takes and gives one token, which is an output of the region. That keeps every draw, and their order.
"""

import ctypes
import functools
import inspect
import math
import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import Generator, RandomState

from fusedflow._frontend.capture import idioms
from fusedflow._frontend.capture.arrays import is_tensor_typed
from fusedflow._frontend.capture.core import Capture
from fusedflow._frontend.capture.generators import address_of, pcg64_next_double, spare_of, spare_offset
from fusedflow._frontend.capture.handlers import handles
from fusedflow._frontend.capture.numbers import as_computed, is_scalar, typed_scalar
from fusedflow._frontend.capture.predicates import always_check
from fusedflow._frontend.capture.values import is_tensor, natively, unsupported
from fusedflow._frontend.numpy.common import common_shape, converted
from fusedflow._frontend.ops.calls import DRAW, call
from fusedflow._frontend.ops.random import C_LOG
from fusedflow._frontend.tracing.bounds import declare, interval, is_at_most
from fusedflow._frontend.tracing.cells import Contiguity
from fusedflow._frontend.tracing.dispatch import LATE
from fusedflow._frontend.tracing.tape import tapes_of
from fusedflow._frontend.tracing.tensor import Tensor, apply, assign, snapshot, wrap
from fusedflow._ir.op import Address, Word
from fusedflow._ir.scalar.expr import INT64
from fusedflow._ir.spec import DType, Shape, Spec

Handler = Callable[..., Any]

_FLOAT = np.dtype(float)
# The cost of one number, in instructions.
_WORK = 30


@functools.cache
def _function(name: str) -> int:
    """NumPy's extension module exports the functions of its C interface."""
    library = ctypes.CDLL(inspect.getfile(inspect.getmodule(Generator)))  # type: ignore[arg-type]
    return ctypes.cast(getattr(library, f"random_{name}"), ctypes.c_void_p).value or 0


def _bits(capture: Capture, generator: Any) -> str:
    """The symbol of its bit generator."""
    prologue = capture.prologue
    symbol = prologue.let(f"{capture.heap.symbol(generator)}._bit_generator")
    prologue.guard_type(symbol)
    if not isinstance(prologue[symbol], np.random.BitGenerator):
        unsupported("its bit generator is not one of NumPy's kind")
    return symbol


def _input(capture: Capture, generator: Any, function: Any, *symbols: str) -> Any:
    symbol = capture.prologue.call(function, *symbols)
    if symbol not in capture.generator_inputs:
        capture.generator_inputs[symbol] = capture.inputs.array(symbol, capture.heap.label(generator))
    return capture.generator_inputs[symbol]


def _filled(
    capture: Capture, generator: Any, name: str, spec: Spec, *bounds: Tensor, after: tuple[int, ...] = ()
) -> Any:
    """Records `random_<name>(state, *bounds, count, *after, out)`."""
    capture.generators_used[bits := _bits(capture, generator)] = None
    if capture.draw_token is None:
        capture.draw_token = wrap(capture.trace.constant(np.zeros(1, INT64)), capture.trace, Contiguity.DENSE)
        capture.draw_token._cell.predicate = None
    function = _function(name)
    if name == "standard_uniform_fill" and (known := pcg64_next_double()):
        function, after = LATE.routine_address("fill_uniform"), (known, function)
    operands = capture.draw_token, _input(capture, generator, address_of, capture.prologue.call(id, bits)), *bounds
    arguments: Any = *map(Word, range(1, len(operands))), spec.size, *after, Address(len(operands))
    token, values = call(
        function,
        arguments,
        *operands,
        updates=1,
        outputs=[spec],
        is_ordered=True,
        work=_WORK * spec.size,
        op=DRAW,
    )
    assign(capture.draw_token, token)
    return values


def _draws(*methods: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        @handles(*methods)
        def draw(capture: Capture, method: Any, generator: Any = None, /, *args: Any, **kwargs: Any) -> Any:
            policy = capture.policy
            is_known = type(generator) in (Generator, RandomState) and capture.heap.is_external(generator)
            is_known &= not any(is_tensor_typed(capture, value) for value in (*args, *kwargs.values()))
            try:
                inspect.signature(handler).bind(capture, generator, *args, **kwargs)
            except TypeError:
                is_known = False
            # A traced body, or a region under a tape, may run again. And calls that are really made would come first.
            runs_once = policy.has_control_flow and capture.is_in_plain_code and not tapes_of(None)
            if not is_known or not runs_once or policy.runs_unknown_calls:
                return capture.unknown(method, generator, *args, **kwargs)
            return handler(capture, generator, *args, **kwargs)

        return handler

    return register


def _shape(capture: Capture, size: Any, *parameters: Tensor) -> Shape:
    shapes = [x.shape for x in parameters]
    shape = common_shape(shapes) if size is None else natively(np.broadcast_shapes, capture.plain(size))
    if 0 in shape or common_shape([shape, *shapes]) != shape:
        unsupported("it draws no numbers, or fewer than it has parameters")
    return shape


def _parameter(capture: Capture, value: Any) -> Any:
    tensor = as_computed(capture, value).tensor if is_scalar(value) else capture.call(np.asarray, value)
    if not is_tensor(tensor) or tensor.dtype.kind == "c":
        unsupported("it draws with a parameter that is not real")
    return converted(tensor, _FLOAT)


def _scale(capture: Capture, value: Any) -> Any:
    scale = _parameter(capture, value)
    if not (type(value) in (int, float) and value > 0):
        always_check((~np.signbit(scale) | np.isnan(scale)).all(), ValueError, "scale < 0")
    return scale


def _result(values: Any, size: Any) -> Any:
    return typed_scalar(values, [float]) if size is None and not values.ndim else snapshot(values, Contiguity.DENSE)


def _standard(name: str, capture: Capture, generator: Any, shape: Shape, dtype: DType = _FLOAT) -> Any:
    if dtype not in (np.float32, np.float64):
        unsupported(f"it draws floats of dtype {dtype}")
    if type(generator) is Generator or name == "uniform":
        return _filled(capture, generator, f"standard_{name}_fill{'_f' * (dtype != _FLOAT)}", Spec(shape, dtype))
    if name == "exponential":
        return -apply(C_LOG, 1.0 - _standard("uniform", capture, generator, shape))
    if not capture.may_branch or spare_offset() is None:
        unsupported("it draws normal numbers from a RandomState")
    own = capture.heap.symbol(generator)
    spare = (_input(capture, generator, spare_of, own, capture.prologue.constant(flag)) for flag in (True, False))
    uniform, values = types.MethodType(RandomState.random_sample, generator), capture.call(np.empty, math.prod(shape))
    capture.call(capture.heap.fixed(idioms.polar_normals, "a loop"), values, uniform, _polar_factor, *spare)
    return snapshot(values.reshape(shape))


def _polar_factor(_square: Any) -> Any:
    """Names a step of `idioms.polar_normals`."""
    raise NotImplementedError


handles(_polar_factor)(lambda _capture, _, square: np.sqrt(-2.0 * apply(C_LOG, square) / square))


def _define_standard(name: str, modern: Any, *legacy: Any) -> None:
    @_draws(modern)
    def draw(capture: Capture, generator: Any, size: Any = None, dtype: Any = float) -> Any:
        return _result(_standard(name, capture, generator, _shape(capture, size), np.dtype(capture.plain(dtype))), size)

    _draws(*legacy)(lambda capture, generator, size=None: draw(capture, generator, size))


_define_standard("uniform", Generator.random, RandomState.random, RandomState.random_sample)
_define_standard("normal", Generator.standard_normal, RandomState.standard_normal)
_define_standard("exponential", Generator.standard_exponential, RandomState.standard_exponential)
_draws(RandomState.rand)(lambda capture, rng, *size: capture.call(RandomState.random_sample, rng, size or None))
_draws(RandomState.randn)(lambda capture, rng, *size: capture.call(RandomState.standard_normal, rng, size or None))


@_draws(Generator.uniform, RandomState.uniform)
def _uniform(capture: Capture, generator: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    low, high = _parameter(capture, low), _parameter(capture, high)
    shape, width = _shape(capture, size, low, high), high - low
    always_check(np.isfinite(width).all(), OverflowError, "the range exceeds valid bounds")
    if type(generator) is Generator:
        always_check(~np.signbit(width).any(), ValueError, "high - low < 0")
    return _result(low + width * _standard("uniform", capture, generator, shape), size)


@_draws(Generator.normal, RandomState.normal)
def _normal(capture: Capture, generator: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    loc, scale = _parameter(capture, loc), _scale(capture, scale)
    return _result(loc + scale * _standard("normal", capture, generator, _shape(capture, size, loc, scale)), size)


@_draws(Generator.exponential, RandomState.exponential)
def _exponential(capture: Capture, generator: Any, scale: Any = 1.0, size: Any = None) -> Any:
    scale = _scale(capture, scale)
    return _result(scale * _standard("exponential", capture, generator, _shape(capture, size, scale)), size)


def _bound(capture: Capture, value: Any) -> Any:
    tensor = as_computed(capture, value).tensor if is_scalar(value) else None
    if tensor is None or not np.can_cast(tensor.dtype, INT64):
        unsupported("it draws integers between bounds that are not single integers")
    return converted(tensor, INT64)


@_draws(Generator.integers)
def _integers(
    capture: Capture,
    rng: Any,
    low: Any,
    high: Any = None,
    size: Any = None,
    dtype: Any = np.int64,
    endpoint: Any = False,
) -> Any:
    kind, shape, gap = capture.plain(dtype), _shape(capture, size), int(not capture.truth(endpoint))
    if (
        dtype := np.dtype("long" if kind is int and isinstance(rng, RandomState) else kind)
    ).kind not in "iu" or not dtype.isnative:
        unsupported(f"it draws integers of dtype {dtype}")
    low, high = (_bound(capture, bound) for bound in ((0, low) if high is None else (low, high)))
    limits = np.iinfo(dtype)
    for a, b, least in ((low, high, gap), (limits.min, low, 0), (high, min(limits.max + gap, 2**63 - 1), 0)):
        if not is_at_most(a, b, least):
            always_check(
                (operator.lt if least else operator.le)(a, b), ValueError, "the bounds are out of order or range"
            )
    first = low if dtype.itemsize == 8 else low & (2**limits.bits - 1)
    name, is_masked = f"bounded_uint{limits.bits}_fill", int(type(rng) is RandomState)
    values = _filled(capture, rng, name, Spec(shape, dtype), first, high - gap - low, after=(is_masked,))
    if size is not None:
        return snapshot(values, Contiguity.DENSE)
    if dtype == INT64 and interval(high)[1] < 2**62:
        declare(values, low, high + (1 - gap))
    return typed_scalar(values, [int if kind is int else dtype.type])


@_draws(RandomState.randint)
def _randint(capture: Capture, rng: Any, low: Any, high: Any = None, size: Any = None, dtype: Any = int) -> Any:
    return _integers(capture, rng, low, high, size, dtype)

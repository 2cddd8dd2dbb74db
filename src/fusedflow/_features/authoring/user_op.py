"""The base class of user-defined ops: a callable that builds an `Op` for each set of attributes it is called with."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import numpy as np

from fusedflow._base.locations import Location, located, user_location
from fusedflow._base.structure import map_leaves
from fusedflow._features.authoring.dependencies import Dependencies
from fusedflow._features.authoring.numba_calls import backend
from fusedflow._features.authoring.overriding import implement
from fusedflow._features.authoring.rebinding import Rebinder
from fusedflow._frontend.capture.core import followed, guard
from fusedflow._frontend.capture.library import traceable
from fusedflow._frontend.numpy.common import converted, weak_type
from fusedflow._frontend.numpy.elementwise import as_ufunc
from fusedflow._frontend.numpy.fallback import on_numpy, unsupported
from fusedflow._frontend.numpy.table import entry
from fusedflow._frontend.tracing.recording import recordable
from fusedflow._frontend.tracing.tensor import Tensor
from fusedflow._ir.op import Rule
from fusedflow._ir.spec import DType
from fusedflow._jit.arguments import static_key
from fusedflow._jit.function import is_found_by_name
from fusedflow.errors import DTypeError, InvalidArgumentError, TraceError

_MAX_VARIANTS = 256

#: True while an installed plugin is being imported. Its ops override no function then, since the import may fail.
IS_DISCOVERING = ContextVar("fusedflow_discovering", default=False)


class _Variant(NamedTuple):
    """The op that was built for one key, and what it depends on."""

    made: Any
    dependencies: Dependencies
    #: Keeps the attributes alive, since the key holds the ids of some of them.
    attrs: Mapping[str, Any]


def _static_value(leaf: Any) -> Any:
    """Converts a leaf of an attribute to an immutable, concrete value."""
    if weak_type(leaf) is float:
        return float(leaf)
    if not isinstance(leaf, Tensor | np.ndarray):
        return leaf
    array = np.array(leaf)
    array.flags.writeable = False
    return array[()]


def _by_value(leaf: Any) -> Any:
    return (leaf.dtype, leaf.shape, leaf.tobytes()) if isinstance(leaf, np.ndarray) else leaf


class UserOp:
    """A user-defined op. Call it like the function that it was made from. It returns Tensors.

    In a graph, it also takes `name=`.
    """

    _arguments: tuple[Any, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        op = super().__new__(cls)
        op._arguments = args, kwargs
        return op

    def __init__(
        self, fn: Callable[..., Any], name: str | None, implements: Any, compiles_body: bool, **rules: Rule | None
    ) -> None:
        self._body = getattr(fn, "py_func", fn)
        if not callable(fn) or (compiles_body and not inspect.isfunction(self._body)):
            raise DTypeError(located(f"an op's body must be a plain Python function, not {type(fn).__name__}"))
        is_named = isinstance(implements, str) and ":" in implements
        for role, rule in (*rules.items(), ("implements", None if is_named else implements)):
            if rule is not None and not callable(rule):
                raise DTypeError(located(f"{role}= must be a function, not {type(rule).__name__}"))
        functools.update_wrapper(self, fn, updated=())
        self._name = str(name or getattr(fn, "__name__", "op")).replace("<lambda>", "op")
        if not self._name.isidentifier():
            raise InvalidArgumentError(located(f"an op's name must be a Python identifier, not {self._name!r}"))
        self._fn, self._rules, self._implements, self._compiles_body = fn, rules, implements, compiles_body
        self._signature = inspect.signature(self._body)
        code = getattr(self._body, "__code__", None)
        self._location = Location(code.co_filename, code.co_firstlineno) if code else user_location()
        self._variants: dict[Hashable, _Variant] = {}
        if implements is not None and not IS_DISCOVERING.get():
            implement(implements, self._dispatcher, replaces=True)

    name = property(lambda self: self._name)
    implements = property(lambda self: self._implements)
    gradient = property(lambda self: self._rules["gradient"])
    jvp = property(lambda self: self._rules["jvp"])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        name = None if "name" in self._signature.parameters else kwargs.pop("name", None)
        return recordable(self._name)(self._bind_and_apply)(args, kwargs, name=name)

    def _bind_and_apply(self, args: Any, kwargs: Any) -> Any:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise DTypeError(located(f"{self._name}(): {error}")) from None
        bound.apply_defaults()
        return self._apply(bound.args, map_leaves(_static_value, bound.kwargs))

    def _apply(self, inputs: tuple[Any, ...], attrs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _as_helper(self) -> Any:
        """Returns the plain function that another op's body calls in place of this op."""
        return self._body

    def _variant(self, key: Hashable, attrs: dict[str, Any], make: Callable[[], Any]) -> Any:
        """Returns the cached result of `make()`, which is called again if a name that the body uses is rebound."""
        key = (key, static_key(map_leaves(_by_value, dict(sorted(attrs.items()))), "attribute"))
        found = self._variants.get(key)
        if found is None or not found.dependencies.are_unchanged():
            # A body that is not compiled reads its globals on each run, so it needs no watching.
            roots = [self._body, *attrs.values()] if self._compiles_body else []
            found = _Variant(make(), Dependencies.reachable_from(roots), attrs)
            self._variants[key] = found
            if len(self._variants) > _MAX_VARIANTS:
                self._variants.pop(next(iter(self._variants.copy())), None)
        guard(found.dependencies.are_unchanged)
        return found.made

    def _bound_rules(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        return {role: functools.partial(followed(rule), **attrs) for role, rule in self._rules.items() if rule}

    def _dispatcher(self, original: Any) -> Callable[..., Any]:
        """Returns a wrapper of the op with the calling convention of the function that it implements."""
        if isinstance(original, np.ufunc) and original.signature is None and original.nout == 1:

            def in_loop_dtypes(*operands: Tensor) -> Tensor:
                if any(operand.dtype.kind == "c" for operand in operands):
                    return on_numpy(original, operands, {}, unsupported(f"{original.__name__} of complex values"))  # type: ignore[no-any-return]
                return self._call_with_dtype(
                    original.resolve_dtypes((*(x.dtype for x in operands), None))[-1], operands
                )

            return entry(self._name, as_ufunc(original, in_loop_dtypes), is_elementwise=True)

        def with_original_signature(*args: Any, **kwargs: Any) -> Any:
            parameters = self._signature.parameters.values()
            count = sum(parameter.kind <= parameter.POSITIONAL_OR_KEYWORD for parameter in parameters)
            if len(args) > count and all(parameter.kind is not parameter.VAR_POSITIONAL for parameter in parameters):
                names = list(inspect.signature(original).parameters)[count:]
                args, kwargs = args[:count], dict(zip(names, args[count:], strict=False)) | kwargs
            return self(*args, **kwargs)

        return entry(self._name, with_original_signature)

    def _call_with_dtype(self, dtype: DType, operands: tuple[Tensor, ...]) -> Tensor:
        return converted(self(*operands), dtype)

    def _for_numba(self, attrs: Mapping[str, Any]) -> list[Any]:
        """Returns the body and then its attributes, with each plain function that they reach in `numba.njit`."""
        rebind, names = Rebinder(backend().jitted), self._signature.parameters
        return [rebind(self._body), *(rebind(attrs[name]) for name in names if name in attrs)]

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        """Reports Numba's compile errors as a TraceError that names the op."""
        try:
            yield
        except backend().COMPILE_ERRORS as error:
            cause, location = backend().summarize_error(error)
            message = f"Numba cannot compile the op {self._name}: {cause}"
            raise TraceError(located(message, location or self._location)) from None

    def __get__(self, _instance: object, _owner: type | None = None) -> Self:
        """With this method, `help` takes the op for a function, and shows its signature."""
        return self

    def __reduce__(self) -> Any:
        if self.__module__ != "__main__" and is_found_by_name(self):
            return self.__qualname__  # type: ignore[attr-defined]
        return UserOp.__new__, (type(self),), (self._recipe, self._location)

    def __setstate__(self, state: tuple[Callable[[], Any], Location]) -> None:
        self._arguments = args, kwargs = state[0]()
        type(self).__init__(self, *args, **kwargs)
        self._location = state[1]

    @functools.cached_property
    def _recipe(self) -> Callable[[], Any]:
        """A function that returns the constructor's arguments.

        The state is a function because pickle then finds a script's op by name, while cloudpickle sends it by value.
        """
        arguments = self._arguments

        def recipe() -> Any:
            return arguments

        recipe.__module__, recipe.__qualname__ = self.__module__, f"{getattr(self, '__qualname__', '')}._recipe"
        return recipe

    def __repr__(self) -> str:
        return f"<op {self._name}>"


traceable(UserOp.__call__, gives_tensors=True)

"""What both kinds of new op share: a callable that makes an `Op` for each set of attributes that it meets."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import numpy as np

from fusedflow._base.locations import Location, located, user_location
from fusedflow._base.structure import map_leaves
from fusedflow._compiler.backends.importing import import_numba
from fusedflow._features.authoring.dependencies import Dependencies
from fusedflow._features.authoring.rebinding import Rebinder
from fusedflow._frontend.capture.core import followed, guard
from fusedflow._frontend.capture.library import traceable
from fusedflow._frontend.numpy.common import converted, weak_type
from fusedflow._frontend.numpy.elementwise import as_ufunc
from fusedflow._frontend.numpy.fallback import on_numpy, unsupported
from fusedflow._frontend.numpy.table import entry
from fusedflow._frontend.tracing.dispatch import NUMPY_FUNCTIONS
from fusedflow._frontend.tracing.recording import recordable
from fusedflow._frontend.tracing.tensor import Tensor
from fusedflow._ir.op import Op, Rule
from fusedflow._ir.spec import DType
from fusedflow._jit.arguments import static_key
from fusedflow._jit.function import is_found_by_name
from fusedflow.errors import DTypeError, InvalidArgumentError, TraceError

_MOST_VARIANTS = 256

#: While an installed plugin is imported its ops take over no function, since it may yet fail.
IS_DISCOVERING = ContextVar("fusedflow_discovering", default=False)


class _Variant(NamedTuple):
    made: Any
    dependencies: Dependencies
    #: The key holds the identities of some.
    attrs: Mapping[str, Any]


def _fixed(leaf: Any) -> Any:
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
    """Call it as the function that it was made from. It gives Tensors, and takes `name=` in a graph."""

    _arguments: tuple[Any, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        op = super().__new__(cls)
        op._arguments = args, kwargs
        return op

    def __init__(
        self, fn: Callable[..., Any], name: str | None, implements: Any, freezes_body: bool, **rules: Rule | None
    ) -> None:
        self._body = getattr(fn, "py_func", fn)
        if not callable(fn) or (freezes_body and not inspect.isfunction(self._body)):
            raise DTypeError(located(f"an op's body must be a plain Python function, not {type(fn).__name__}"))
        for role, rule in (*rules.items(), ("implements", implements)):
            if rule is not None and not callable(rule):
                raise DTypeError(located(f"{role}= must be a function, not {type(rule).__name__}"))
        functools.update_wrapper(self, fn, updated=())
        self._name = str(name or getattr(fn, "__name__", "op")).replace("<lambda>", "op")
        if not self._name.isidentifier():
            raise InvalidArgumentError(located(f"an op's name must be a Python identifier, not {self._name!r}"))
        self._fn, self._rules, self._implements, self._freezes_body = fn, rules, implements, freezes_body
        self._signature = inspect.signature(self._body)
        code = getattr(self._body, "__code__", None)
        self._location = Location(code.co_filename, code.co_firstlineno) if code else user_location()
        self._variants: dict[Hashable, _Variant] = {}
        if implements is not None and not IS_DISCOVERING.get():
            NUMPY_FUNCTIONS[implements] = self._dispatcher()

    name = property(lambda self: self._name)
    implements = property(lambda self: self._implements)
    gradient = property(lambda self: self._rules["gradient"])
    jvp = property(lambda self: self._rules["jvp"])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        name = None if "name" in self._signature.parameters else kwargs.pop("name", None)
        return recordable(self._name)(self._bound)(args, kwargs, name=name)

    def _bound(self, args: Any, kwargs: Any) -> Any:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise DTypeError(located(f"{self._name}(): {error}")) from None
        bound.apply_defaults()
        return self._apply(bound.args, map_leaves(_fixed, bound.kwargs))

    def _apply(self, inputs: tuple[Any, ...], attrs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _as_helper(self) -> Any:
        """What another op's body calls in its place."""
        return self._body

    def _variant(self, key: Hashable, attrs: dict[str, Any], make: Callable[[], Any]) -> Any:
        """`make()`, which is called again if a name that the body uses has been rebound."""
        key = (key, static_key(map_leaves(_by_value, dict(sorted(attrs.items()))), "attribute"))
        found = self._variants.get(key)
        if found is None or not found.dependencies.are_unchanged():
            # A body that stays Python sees its globals afresh on each run.
            found = _Variant(make(), Dependencies([self._body, *attrs.values()] if self._freezes_body else []), attrs)
            self._variants[key] = found
            if len(self._variants) > _MOST_VARIANTS:
                self._variants.pop(next(iter(self._variants.copy())), None)
        guard(found.dependencies.are_unchanged)
        return found.made

    def _op(self, attrs: Mapping[str, Any], **fields: Any) -> Op:
        rules: dict[str, Any] = {
            role: functools.partial(followed(rule), **attrs) for role, rule in self._rules.items() if rule
        }
        return Op(self._name, **(rules | fields))

    def _dispatcher(self) -> Callable[..., Any]:
        """The op, with the calling convention of the function that it implements."""
        theirs = self._implements
        if isinstance(theirs, np.ufunc) and theirs.signature is None and theirs.nout == 1:

            def in_loop_dtypes(*operands: Tensor) -> Tensor:
                if any(operand.dtype.kind == "c" for operand in operands):
                    return on_numpy(theirs, operands, {}, unsupported(f"{theirs.__name__} of complex values"))  # type: ignore[no-any-return]
                return self._giving(theirs.resolve_dtypes((*(x.dtype for x in operands), None))[-1], operands)

            return entry(self._name, as_ufunc(theirs, in_loop_dtypes), is_elementwise=True)

        def by_their_names(*args: Any, **kwargs: Any) -> Any:
            parameters = self._signature.parameters.values()
            count = sum(parameter.kind <= parameter.POSITIONAL_OR_KEYWORD for parameter in parameters)
            if len(args) > count and all(parameter.kind is not parameter.VAR_POSITIONAL for parameter in parameters):
                names = list(inspect.signature(theirs).parameters)[count:]
                args, kwargs = args[:count], dict(zip(names, args[count:], strict=False)) | kwargs
            return self(*args, **kwargs)

        return entry(self._name, by_their_names)

    def _giving(self, dtype: DType, operands: tuple[Tensor, ...]) -> Tensor:
        return converted(self(*operands), dtype)

    def _rebinder(self) -> Rebinder:
        """Gives a function as Numba compiles it, with its plain helpers compiled too."""
        import_numba()
        from fusedflow._compiler.backends.cpu.foreign_code import jitted

        return Rebinder(jitted, {})

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        import_numba()
        from fusedflow._compiler.backends.cpu.foreign_code import COMPILE_ERRORS, summary

        try:
            yield
        except COMPILE_ERRORS as error:
            cause, location = summary(error)
            message = f"Numba cannot compile the op {self._name}: {cause}"
            raise TraceError(located(message, location or self._location)) from None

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
        """pickle finds a script's function by name, and cloudpickle sends it whole. As one, this suits both."""
        arguments = self._arguments

        def recipe() -> Any:
            return arguments

        recipe.__module__, recipe.__qualname__ = self.__module__, f"{getattr(self, '__qualname__', '')}._recipe"
        return recipe

    def __repr__(self) -> str:
        return f"<op {self._name}>"


traceable(UserOp.__call__, gives_tensors=True)

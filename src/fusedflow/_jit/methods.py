"""A compiled method, bound to its object."""

import functools
import inspect
import types
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

from fusedflow._compiler.explain.profile import Profile
from fusedflow._compiler.explain.report import Report

P = ParamSpec("P")
R = TypeVar("R")


class BoundFunction(functools.partial[R], Generic[P, R]):
    # A bound method that has `explain` and its like too. As a partial it is made and called with no Python code.

    __func__ = property(lambda self: self.func)
    __self__ = property(lambda self: self.args[0])
    __wrapped__ = property(lambda self: types.MethodType(self.__func__, self.__self__))
    __signature__ = property(lambda self: inspect.signature(self.__wrapped__))
    __doc__ = property(lambda self: self.__func__.__doc__)

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...

    else:

        def __getattr__(self, name: str) -> str:
            if name not in ("__name__", "__qualname__"):
                raise AttributeError(name)
            return getattr(self.__func__, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BoundFunction) and self.__wrapped__ == other.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> Any:
        return BoundFunction, (self.func, *self.args)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def explain(self, /, *args: P.args, **kwargs: P.kwargs) -> Report:
        report: Report = self.__func__.explain(self.__self__, *args, **kwargs)
        return report

    def precompile(self, /, *args: Any, **kwargs: Any) -> None:
        self.__func__.precompile(self.__self__, *args, **(kwargs or ({} if args else self.__func__._declared)))

    def profile(self, /, *args: P.args, **kwargs: P.kwargs) -> Profile:
        profile: Profile = self.__func__.profile(self.__self__, *args, **kwargs)
        return profile

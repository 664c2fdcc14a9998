"""Tables that functions join where they are defined, so that no file has to list them all."""

from collections.abc import Callable
from typing import Any, TypeVar

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


class Registry(dict[type, Callable[..., Any]]):
    """A function for each class of operator or task. ``@registry(Class, ...)`` adds one."""

    def __call__(self, *kinds: type) -> Callable[[FunctionT], FunctionT]:
        def register(function: FunctionT) -> FunctionT:
            self.update(dict.fromkeys(kinds, function))
            return function

        return register

    def of(self, value: object) -> Callable[..., Any]:
        """The function for the value's class, or for the nearest base class that has one."""
        return next(self[kind] for kind in type(value).__mro__ if kind in self)

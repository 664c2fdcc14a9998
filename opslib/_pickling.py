"""The format in which values are pickled: a version, a public name and its arguments.

Pickles name `restore`, so it stays where it is. When arguments change their meaning, raise
`VERSION` and migrate the older ones there.
"""

import dataclasses
from importlib import import_module
from typing import Any

from ._errors import OpslibError

VERSION = 1
_PUBLIC_MODULES = ("opslib", "opslib.ops")
# Pickles have the names on the left, so that the functions can move.
_MAKERS = {
    "bound model": "opslib.interop._bound.rebound",
    "cpu backend": "opslib.cpu._backend.nearest_backend",
    "cpu kernel": "opslib.cpu._runtime.kernel.reconfigured",
    "open model": "opslib.interop._model.reopened",
    "prepared slot": "opslib._core.pack.Prepared",
    "size": "opslib._core.sizes.from_tree",
    "snapshot": "opslib._core.pack.unprepared",
    "state": "opslib.interop._bound.State",
    "traced function": "opslib.ops._tracing.Traced",
}


def restore(version: int, kind: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if version > VERSION:
        raise OpslibError(f"this pickle has format {version}, and needs a newer opslib")
    if isinstance(kind, str):
        module, _, name = _MAKERS.get(kind, kind).rpartition(".")
        kind = getattr(import_module(module), name)
    return kind(*args, **keywords)


def reduced(kind: Any, /, *args: Any, **keywords: Any) -> tuple[Any, ...]:
    """What ``__reduce__`` returns."""
    return restore, (VERSION, kind, args, keywords)


class Pickled:
    """Pickles as a call of the constructor; by default, with a dataclass's fields."""

    __slots__ = ()

    def _constructor_arguments(self: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (), {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __reduce__(self) -> tuple[Any, ...]:
        kind: Any = type(self)
        homes = (m for m in _PUBLIC_MODULES if vars(import_module(m)).get(kind.__name__) is kind)
        name = next((f"{home}.{kind.__name__}" for home in homes), kind)
        args, keywords = self._constructor_arguments()
        return reduced(name, *args, **keywords)

"""The exceptions, and the phrases their messages share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class OpslibError(Exception):
    """Base of every error that opslib raises."""


class ConfigError(OpslibError, ValueError):
    """An operator, a tensor description or a backend option is invalid."""


class VaryingSizeError(ConfigError, TypeError):
    """Something needs to know a ``size`` that varies, or only the ``sign_of`` an expression."""

    def __init__(self, size: object, sign_of: object = None) -> None:
        super().__init__(f"the size {size} cannot vary here")
        self.size, self.sign_of, self.names_axis = size, sign_of, False

    def __reduce__(self) -> tuple[object, ...]:
        return ConfigError, self.args


class PackError(OpslibError, ValueError):
    """The tensors given to a kernel do not fit it. Nothing has been written."""


class OutOfRangeError(OpslibError, IndexError, ValueError):
    """A run met an index that its operator forbids. The outputs hold no result."""


class KernelError(OpslibError, RuntimeError):
    """The kernel of a `CustomOperator` has reported a failure. The outputs hold no result."""


class ModelError(OpslibError, ValueError):
    """A model file is damaged or needs something that opslib lacks."""


class DeviceError(OpslibError):
    """A device is missing or has failed."""


class OutOfMemoryError(DeviceError, MemoryError):
    """The host cannot allocate an output, a workspace, a table or prepared constants."""


@contextmanager
def as_out_of_memory(what: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise OutOfMemoryError(f"cannot allocate {what}: {error}") from None


def listing(names: Iterable[object], most: int = 32) -> str:
    """Quoted names for a message, cut short where a graph has hundreds."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def unknown_slot(owner: str, slot: object, known: Iterable[str]) -> str:
    names = list(known)
    guesses = get_close_matches(str(slot).lower(), names, n=1)
    hint = f"did you mean {guesses[0]!r}? " if guesses else ""
    return f"{owner}: unknown slot {slot!r}; {hint}The slots are {listing(names)}"

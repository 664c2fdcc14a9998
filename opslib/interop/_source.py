"""What the reader of a model format provides, and how its failures are reported."""

import struct
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from .._errors import ModelError, OpslibError
from .._tensor_info import DType, QuantizationInfo
from ._values import Value


class Port(NamedTuple):
    """An input as the file declares it. A text stands for a size that is left open."""

    name: str
    shape: tuple[int | str, ...] | None
    dtype: DType
    quantization: QuantizationInfo | None = None
    # Whether the sizes that it does give are the only ones allowed.
    is_strict: bool = True


class Source(Protocol):
    inputs: list[Port]
    outputs: list[str]

    def convert(self, inputs: Sequence[Value]) -> list[Value]:
        """The outputs in terms of these inputs."""


# What Python and NumPy raise on offsets, indices and attributes that make no sense.
_SIGNS_OF_DAMAGE = (
    ArithmeticError,
    AttributeError,
    LookupError,
    MemoryError,
    RecursionError,
    TypeError,
    ValueError,
    struct.error,
)


@contextmanager
def reading(place: str) -> Iterator[None]:
    """Whatever goes wrong inside is a fault of the model, at ``place``."""
    try:
        yield
    except ModelError as error:
        error.args = (f"{place}: {error}",)
        raise
    except OpslibError as error:
        raise ModelError(f"{place}: {error}") from error
    except OSError as error:
        raise ModelError(f"{place}: {error.strerror or error}") from error
    except _SIGNS_OF_DAMAGE as error:
        cause = f"{type(error).__name__}: {error}"
        raise ModelError(f"{place}: the model is truncated or damaged ({cause})") from error


def require_operators(missing: Iterable[str]) -> None:
    if names := sorted(set(missing)):
        raise ModelError(f"opslib lacks these operators: {', '.join(names)}")


def supported(what: str, value: object, options: Container[object]) -> None:
    if value not in options:
        raise ModelError(f"{what} {value!r} is not supported")

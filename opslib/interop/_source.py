"""What the reader of a model format provides, and how its failures are reported."""

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from opslib._core.tensor_info import DType, QuantizationInfo
from opslib._errors import DeviceError, ModelError, OpslibError
from ._ir.values import Value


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


@contextmanager
def reading(place: str) -> Iterator[None]:
    """Reports a refusal inside as a fault of the model, at ``place``.

    Any other exception is a fault of the machine or of opslib, and passes through as it is.
    """
    try:
        yield
    except ModelError as error:
        error.args = (f"{place}: {error}",)
        raise
    except DeviceError:
        raise
    except OpslibError as error:
        raise ModelError(f"{place}: {error}") from error


def require_operators(missing: Iterable[str]) -> None:
    if names := sorted(set(missing)):
        raise ModelError(f"opslib lacks these operators: {', '.join(names)}")


def supported(what: str, value: object, options: Container[object]) -> None:
    if value not in options:
        raise ModelError(f"{what} {value!r} is not supported")

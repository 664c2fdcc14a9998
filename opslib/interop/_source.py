"""What the readers of model formats provide and share, and how their failures are reported."""

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple, Protocol

from opslib._core.tensor_info import DType, QuantizationInfo
from opslib._errors import DeviceError, ModelError, OpslibError
from ._ir.values import Value

# Each format has a module of converters for every operator family, and one for quantization.
_FAMILIES = """elementwise movement indexing products pooling reductions normalization resampling
    detection control recurrent scatter selection quantization"""


class Port(NamedTuple):
    """An input as the file declares it. A string in its shape is a size that is left open."""

    name: str
    shape: tuple[int | str, ...] | None
    dtype: DType
    quantization: QuantizationInfo | None = None
    # Whether a caller must keep the declared sizes that are numbers.
    is_strict: bool = True

    @property
    def is_open(self) -> bool:
        return self.shape is None or any(isinstance(size, str) for size in self.shape)

    def allows(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        differs = any(isinstance(declared, int) and declared != n for declared, n in pairs)
        return len(shape) == len(self.shape) and not (differs and self.is_strict)


class Declared(NamedTuple):
    """An input or output in `Model.signature`. What the file leaves out is None."""

    dtype: DType | None
    quantization: QuantizationInfo | None
    shape: tuple[int | str, ...] | None


class Source(Protocol):
    inputs: list[Port]
    outputs: list[str]
    # The first value of everything that the model keeps between runs, by name.
    states: dict[str, Value]

    def declared_outputs(self) -> list[Declared]: ...

    def convert(self, inputs: Sequence[Value]) -> list[Value]:
        """Returns the outputs and then the next states, from the inputs and then the states."""


@dataclass
class Operands:
    """The inputs of one node of a model, by position. One that is left out is None."""

    inputs: list[Value | None]
    # The positions of the inputs, and names of the attributes, that the converter has asked for.
    read: set[str | int] = field(default_factory=set, kw_only=True)

    def __getitem__(self, position: int) -> Value:
        if (value := self.optional(position)) is None:
            raise ModelError(f"input {position} is missing")
        return value

    @property
    def operands(self) -> list[Value]:
        return [self[position] for position in range(len(self.inputs))]

    def optional(self, position: int) -> Value | None:
        self.read.add(position)
        return self.inputs[position] if position < len(self.inputs) else None


def converters_in(modules: str) -> dict[str, Any]:
    """Merges the ``CONVERTERS`` of all families. ``modules`` has ``{}`` for a family's name."""
    tables = (import_module(modules.format(family)).CONVERTERS for family in _FAMILIES.split())
    return {name: converter for table in tables for name, converter in table.items()}


@contextmanager
def reading(place: str) -> Iterator[None]:
    """Turns opslib's errors in the block into a `ModelError` that starts with ``place``.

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


def state_name(wanted: str, taken: Iterable[str]) -> str:
    """A name that neither is, nor starts, one of those ``taken``."""
    names, name = list(taken), f"state/{wanted}"
    while any(x == name or x.startswith(f"{name}.") for x in names):
        name += "'"
    return name

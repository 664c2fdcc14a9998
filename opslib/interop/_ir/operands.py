"""The inputs of one node of a model, by position."""

from dataclasses import dataclass

from opslib._errors import ModelError
from .values import Value


@dataclass
class Operands:
    inputs: list[Value | None]

    def __getitem__(self, position: int) -> Value:
        if (value := self.optional(position)) is None:
            raise ModelError(f"input {position} is missing")
        return value

    @property
    def operands(self) -> list[Value]:
        return [self[position] for position in range(len(self.inputs))]

    def optional(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

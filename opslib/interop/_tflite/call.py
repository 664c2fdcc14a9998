"""One operator of a TFLite model, as a converter sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..._operator import Operator
from ..._tensor_info import OutputInfo
from .._operands import Operands
from .._source import supported
from .._values import Value, apply

_FUSED = {0: None, 1: "relu", 2: "relu1", 3: "relu6", 4: "tanh"}


@dataclass
class Call(Operands):
    # The options table of the tflite package, or a custom operator's options as a dict.
    options: Any
    outputs: list[OutputInfo]

    def integers(self, position: int) -> list[int]:
        return [int(n) for n in self[position].data.ravel()]

    def integer(self, position: int) -> int:
        return int(self[position].data.item())

    def option(self, name: str, default: Any = 0) -> Any:
        """A writer may leave out a table in which everything is at its default."""
        return default if self.options is None else getattr(self.options, name)()

    @property
    def activation(self) -> Any:
        supported("the fused activation", code := self.option("FusedActivationFunction"), _FUSED)
        return _FUSED[code]

    def apply(self, op: Operator, src: Value | None = None, /, **inputs: Value | None) -> Value:
        """With the output quantized as the model says."""
        dst = self.outputs[0] if self.outputs[0].quantization else None
        return apply(op, src, **inputs, dst=dst)


Converter = Callable[[Call], Value | Sequence[Value]]

"""One operator of a TFLite model, as a converter sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tflite

from opslib._core.operator import Operator
from opslib._core.tensor_info import INT16, INT32, QUANTIZED, DType, OutputInfo, QuantizationInfo
from opslib._errors import ModelError
from .._ir.forms import AS_STORED, cast, quantized_as, reshape
from .._ir.values import Value, apply
from .._source import Operands, supported
from .tables import Options

# The schema also has TANH and SIGN_BIT, which LiteRT's kernels skip.
_FUSED = {0: None, 1: "relu", 2: "relu1", 3: "relu6"}


def names_in(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if isinstance(code, int)}


TYPE_NAMES = names_in(tflite.TensorType)


class Tensor(NamedTuple):
    """A tensor as the file declares it."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    # The declared scale and zero point. An int32 tensor may have them, but few operators care.
    scaling: QuantizationInfo | None
    data: Value | None
    # For a variable, this is its name among the model's variables.
    state: str | None = None

    @property
    def quantization(self) -> QuantizationInfo | None:
        return self.scaling if self.dtype in QUANTIZED else None


class Scope(NamedTuple):
    """What an operator may touch beyond its operands."""

    # The current value of each variable by name, which operators replace.
    variables: dict[str, Value]
    # This converts the subgraph of some number, given its inputs and the variables.
    run: Callable[[int, Sequence[Value], dict[str, Value]], list[Value]]
    # The names of the variables. A handle is a constant that holds a position among them.
    handles: list[str]
    # This gives the positions at which a subgraph has the same tensor as its input and output.
    handed_on: Callable[[int], set[int]]


@dataclass
class Call(Operands):
    """Records what a converter reads, so that any other option or input can be refused."""

    options: Options
    declared: list[Tensor | None]
    outputs: list[Tensor]
    intermediates: list[Tensor]
    scope: Scope

    def update(self, position: int, value: Value) -> None:
        """Replaces an input that is a variable tensor."""
        if (tensor := self.declared[position]) is None or tensor.state is None:
            raise ModelError(f"input {position} must be a variable")
        self.scope.variables[tensor.state] = quantized_as(
            reshape(value, self[position].shape), tensor.quantization
        )

    def require_all_read(self) -> None:
        self.options.require_all_read()
        for position, value in enumerate(self.inputs):
            if value is not None and position not in self.read:
                raise ModelError(f"input {position} is not supported")

    def ranked(self, position: int, rank: int) -> Value:
        if (x := self[position]).ndim != rank:
            raise ModelError(f"input {position} must have rank {rank}, got the shape {x.shape}")
        return x

    def integers(self, position: int, count: int | None = None) -> list[int]:
        x = self[position]
        if x.dtype.kind not in "iu" or count not in (None, x.info.size):
            amount = "" if count is None else f"{count} "
            raise ModelError(f"input {position} must hold {amount}integers, got {x.info}")
        return [int(n) for n in x.data.ravel()]

    def integer(self, position: int) -> int:
        return self.integers(position, 1)[0]

    def pairs(self, position: int, count: int) -> list[tuple[int, int]]:
        """Reads a constant input as a (before, after) pair for each of ``count`` axes."""
        ends = self.integers(position, 2 * count)
        return list(zip(ends[::2], ends[1::2], strict=True))

    def indices(self, position: int) -> Value:
        x = quantized_as(self[position], None)
        return cast(x, INT32) if x.dtype == INT16 else x

    def scaling(self, position: int) -> QuantizationInfo | None:
        return tensor.scaling if (tensor := self.declared[position]) else None

    def as_output(self, position: int) -> Value:
        """Gives an input the output's quantization, for operators where LiteRT copies codes."""
        return quantized_as(self[position], self.dst.quantization)

    def choice(self, name: str, meanings: Sequence[Any]) -> Any:
        supported(name, code := self.options[name], range(len(meanings)))
        return meanings[code]

    def require_type(self, name: str, dtype: DType) -> None:
        """An option that repeats a tensor's type must agree with it, or be left out."""
        if (code := self.options[name]) and TYPE_NAMES.get(code) != dtype.name.upper():
            raise ModelError(f"{name} is {TYPE_NAMES.get(code, code)}, but the tensor is {dtype}")

    @property
    def activation(self) -> Any:
        supported("the fused activation", code := self.options["fused_activation_function"], _FUSED)
        return _FUSED[code]

    @property
    def window(self) -> dict[str, Any]:
        """The parameters that convolutions and pools share."""
        return {
            "stride": (self.options["stride_h"], self.options["stride_w"]),
            "padding": self.choice("padding", ("same", "valid")),
            "activation": self.activation,
        }

    @property
    def dst(self) -> OutputInfo:
        return OutputInfo(self.outputs[0].dtype, self.outputs[0].quantization)

    def apply(self, op: Operator, src: Value | None = None, /, **inputs: Value | None) -> Value:
        """Applies ``op``, with its output quantized as the model declares."""
        return apply(op, src, **inputs, dst=self.dst if self.dst.quantization else None)

    def on_codes(self, op: Operator) -> Value:
        """Applies an operator that keeps its input's scale, so plain integers work as well."""
        x = self.as_output(0)
        is_plain = x.dtype in QUANTIZED and not x.info.quantization
        return apply(op, quantized_as(x, AS_STORED) if is_plain else x)


Converter = Callable[[Call], Value | Sequence[Value]]

"""One node of an ONNX graph, as a converter sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from ..._errors import ModelError
from ..._tensor_info import DTYPES, DType
from .._operands import Operands
from .._values import Value, constant


def dtype_of(code: int) -> DType:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(code) if code else None
    if dtype is None or dtype.kind not in "biufc" or dtype not in DTYPES:
        raise ModelError(f"the type {onnx.TensorProto.DataType.Name(code)} is not supported")
    return dtype


def constant_of(tensor: onnx.TensorProto) -> Value:
    dtype_of(tensor.data_type)
    if onnx.external_data_helper.uses_external_data(tensor):
        raise ModelError(f"the external data of {tensor.name!r} has not been loaded")
    value = constant(onnx.numpy_helper.to_array(tensor))
    value.node.name = tensor.name
    return value


@dataclass
class Call(Operands):
    opset: int
    attributes: dict[str, Any]
    # How many outputs there are, up to the last that is asked for.
    outputs: int

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def setting(self, position: int, name: str = "", default: Any = None) -> Any:
        """A constant input as Python numbers. Older opsets have it as the attribute ``name``."""
        value = self.optional(position)
        return self.get(name, default) if value is None else value.data.tolist()

    def number(self, position: int, name: str = "", default: Any = None) -> Any:
        value = self.optional(position)
        return self.get(name, default) if value is None else value.data.item()


# None leaves the node to the function that ONNX defines it by.
Converter = Callable[[Call], Value | Sequence[Value] | None]

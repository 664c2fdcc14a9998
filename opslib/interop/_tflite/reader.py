"""Reads the tables of a TFLite model and walks its operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tflite
from flatbuffers import flexbuffers

from ..._errors import ModelError
from ..._tensor_info import DTYPES, QUANTIZED, DType, OutputInfo, QuantizationInfo
from .._forms import cast, quantized_as
from .._source import Port, reading, require_operators
from .._values import Value, christen, constant
from . import elementwise, layers, movement
from .call import Call

CONVERTERS = elementwise.CONVERTERS | layers.CONVERTERS | movement.CONVERTERS


def _names_in(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if isinstance(code, int)}


_OPERATORS, _OPTIONS, _TYPES = map(
    _names_in, (tflite.BuiltinOperator, tflite.BuiltinOptions, tflite.TensorType)
)
_DTYPES = {dtype.name.upper(): dtype for dtype in DTYPES}


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: DType
    quantization: QuantizationInfo | None
    data: Value | None


class Operation(NamedTuple):
    name: str
    # Positions among the tensors; -1 for an optional input that is left out.
    inputs: list[int]
    outputs: list[int]
    options: Any


class TfliteSource:
    """The first subgraph, which is the model itself."""

    def __init__(self, file: bytes) -> None:
        model = tflite.Model.GetRootAs(file)
        graph = model.Subgraphs(0)
        names = [_operator_name(model.OperatorCodes(n)) for n in range(model.OperatorCodesLength())]
        operators = [graph.Operators(n) for n in range(graph.OperatorsLength())]
        require_operators({names[x.OpcodeIndex()] for x in operators} - CONVERTERS.keys())
        self.operations = [
            Operation(
                names[x.OpcodeIndex()],
                _listed(x.InputsAsNumpy()),
                _listed(x.OutputsAsNumpy()),
                _options(x),
            )
            for x in operators
        ]
        self.tensors = [
            _tensor(graph.Tensors(n), model, file) for n in range(graph.TensorsLength())
        ]
        self._inputs, self._outputs = (
            _listed(graph.InputsAsNumpy()),
            _listed(graph.OutputsAsNumpy()),
        )
        if not self._outputs:
            raise ModelError("the model is truncated or damaged: it has no outputs")
        # LiteRT lets a caller resize any input.
        given = (self.tensors[n] for n in self._inputs)
        self.inputs = [
            Port(x.name, x.shape, x.dtype, x.quantization, is_strict=False) for x in given
        ]
        self.outputs = [self.tensors[n].name for n in self._outputs]

    def convert(self, inputs: Sequence[Value]) -> list[Value]:
        values = dict(zip(self._inputs, inputs, strict=True))
        for operation in self.operations:
            values |= zip(operation.outputs, self.results(operation, values), strict=True)
        return [self._value(n, values) for n in self._outputs]

    def results(self, operation: Operation, values: dict[int, Value]) -> list[Value]:
        declared = [self.tensors[n] for n in operation.outputs]
        with reading(f"{operation.name} {declared[0].name!r}"):
            inputs = [None if n < 0 else self._value(n, values) for n in operation.inputs]
            requests = [OutputInfo(x.dtype, x.quantization) for x in declared]
            found = CONVERTERS[operation.name](Call(inputs, operation.options, requests))
            results = []
            for x, tensor in zip(
                [found] if isinstance(found, Value) else found, declared, strict=True
            ):
                christen(x, tensor.name)
                results.append(quantized_as(cast(x, tensor.dtype), tensor.quantization))
            return results

    def _value(self, position: int, values: dict[int, Value]) -> Value:
        tensor = self.tensors[position]
        if (value := values.get(position, tensor.data)) is None:
            raise ModelError(f"nothing before it makes the tensor {tensor.name!r}")
        return value


def _listed(vector: Any) -> list[Any]:
    """The tflite package gives 0 for a vector that is absent."""
    return [] if isinstance(vector, int) else list(vector.tolist())


def _operator_name(code: Any) -> str:
    name = _OPERATORS.get(code.BuiltinCode(), f"builtin number {code.BuiltinCode()}")
    return (code.CustomCode() or b"").decode(errors="replace") if name == "CUSTOM" else name


def _options(operator: Any) -> Any:
    if operator.CustomOptionsLength():
        return flexbuffers.Loads(operator.CustomOptionsAsNumpy().tobytes())
    if (table := operator.BuiltinOptions()) is None or not operator.BuiltinOptionsType():
        return None
    options = getattr(tflite, _OPTIONS[operator.BuiltinOptionsType()])()
    options.Init(table.Bytes, table.Pos)
    return options


def _tensor(tensor: Any, model: Any, file: bytes) -> Tensor:
    name, shape = (tensor.Name() or b"").decode(errors="replace"), _listed(tensor.ShapeAsNumpy())
    with reading(f"tensor {name!r}"):
        kind = _TYPES.get(tensor.Type(), tensor.Type())
        if kind not in _DTYPES or tensor.Sparsity() is not None:
            raise ModelError(f"{'sparse ' * bool(tensor.Sparsity())}{kind} is not supported")
        dtype, buffer, data = _DTYPES[str(kind)], model.Buffers(tensor.Buffer()), None
        # The scale of an int32 bias follows from the other operands.
        quantization = _quantization(tensor.Quantization()) if dtype in QUANTIZED else None
        if buffer.Offset() > 1:
            # A model of more than 2 GB has its weights after the tables.
            raw = np.frombuffer(file, np.uint8, buffer.Size(), buffer.Offset())
        else:
            raw = buffer.DataAsNumpy() if buffer.DataLength() else np.empty(0, np.uint8)
        if raw.size or 0 in shape:
            data = constant(raw.view(dtype).reshape(shape), quantization=quantization)
            data.node.name = name
        return Tensor(name, tuple(shape), dtype, quantization, data)


def _quantization(table: Any) -> QuantizationInfo | None:
    if table is None or not table.ScaleLength() or not (scales := table.ScaleAsNumpy()).any():
        return None
    zero_points = _listed(table.ZeroPointAsNumpy()) or [0]
    if scales.size == 1:
        return QuantizationInfo(scales[0], zero_points[0])
    # A channel of nothing but zeros may have been given the scale 0.
    tiny = np.finfo(np.float32).tiny
    return QuantizationInfo(np.where(scales, scales, tiny), zero_points, table.QuantizedDimension())

"""Reads the tables of a TFLite model and walks its operators."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import tflite

from opslib._core.arrays import Array, ceil_div
from opslib._core.tensor_info import (
    DTYPES,
    FLOAT32,
    INT8,
    INT32,
    QUANTIZED,
    QuantizationInfo,
    TensorInfo,
)
from opslib._errors import ModelError
from .._ir.blocks import LEAST_BLOCK, real_matrix
from .._ir.forms import quantized_as, reshape
from .._ir.values import Value, assign_name, constant
from .._source import Declared, Port, converters_in, reading, require_operators, supported
from .call import TYPE_NAMES, Call, Converter, Tensor, names_in
from .schema import NEWEST_VERSIONS, options_of
from .tables import CustomOptions, Table, damaged, span

CONVERTERS: dict[str, Converter] = converters_in("opslib.interop._tflite.{}")

_OPERATORS, _OPTIONS = names_in(tflite.BuiltinOperator), names_in(tflite.BuiltinOptions)
_BUILTINS = set(_OPERATORS.values())
# NumPy lacks the 4-bit integers, so stored ones are widened to bytes.
_DTYPES = {dtype.name.upper(): dtype for dtype in DTYPES} | {"INT4": INT8}
# The number of BlockwiseQuantization in the union of a quantization's details.
_BLOCKWISE = 2

T = TypeVar("T")


class Operation(NamedTuple):
    name: str
    # Positions among the tensors; -1 for an optional input that is left out.
    inputs: list[int]
    outputs: list[int]
    options: Table | CustomOptions


class TfliteSource:
    """Reads a TFLite file's first subgraph, which is the model itself."""

    def __init__(self, file: bytes | Array) -> None:
        model = Table("Model", file, 0)
        supported("the schema version", model["version"], [3])
        graph = _item(model["subgraphs"], 0, "subgraph")
        operators, codes = graph["operators"], model["operator_codes"]
        names = [
            _operator_name(_item(codes, x["opcode_index"], "operator code")) for x in operators
        ]
        require_operators(set(names) - CONVERTERS.keys())
        stored = [_tensor(x, model["buffers"], file) for x in graph["tensors"]]
        self.tensors = [
            _with_blocks(*pair, stored) for pair in zip(stored, graph["tensors"], strict=True)
        ]
        self.operations = list(map(self._operation, names, operators))
        self._inputs, self._outputs = (self._positions(graph[x]) for x in ("inputs", "outputs"))
        if not self._outputs:
            raise damaged("it has no outputs")
        model.require_all_read()

        self.inputs: list[Port] = []
        for x in (self.tensors[n] for n in self._inputs):
            # A stripped model has no names, but shapes are given by name.
            is_taken = any(port.name == x.name for port in self.inputs)
            name = f"{x.name}#{len(self.inputs)}" if is_taken else x.name
            # LiteRT lets a caller resize any input.
            self.inputs.append(Port(name, x.shape, x.dtype, x.quantization, is_strict=False))
        self.outputs = [self.tensors[n].name for n in self._outputs]

    def declared_outputs(self) -> list[Declared]:
        tensors = (self.tensors[n] for n in self._outputs)
        return [Declared(x.dtype, x.quantization, x.shape) for x in tensors]

    def convert(self, inputs: Sequence[Value]) -> list[Value]:
        values = dict(zip(self._inputs, inputs, strict=True))
        for operation in self.operations:
            values |= zip(operation.outputs, self.results(operation, values), strict=True)
        return [self._value(n, values) for n in self._outputs]

    def results(self, operation: Operation, values: dict[int, Value]) -> list[Value]:
        declared = [self.tensors[n] for n in operation.outputs]
        with reading(f"{operation.name} {declared[0].name!r}"):
            call = Call(
                [None if n < 0 else self._value(n, values) for n in operation.inputs],
                operation.options.unread(),
                [None if n < 0 else self.tensors[n] for n in operation.inputs],
                declared,
            )
            found = CONVERTERS[operation.name](call)
            call.require_all_read()
            results = [found] if isinstance(found, Value) else found
            if len(results) != len(declared):
                raise ModelError(f"it makes {len(results)} outputs, but lists {len(declared)}")
            for x, tensor in zip(results, declared, strict=True):
                if x.dtype != tensor.dtype:
                    raise ModelError(f"it makes {x.dtype}, but {tensor.name!r} is {tensor.dtype}")
                assign_name(x, tensor.name)
            return [quantized_as(x, y.quantization) for x, y in zip(results, declared, strict=True)]

    def _value(self, position: int, values: dict[int, Value]) -> Value:
        tensor = self.tensors[position]
        if (value := values.get(position, tensor.data)) is None:
            raise ModelError(f"nothing before it makes the tensor {tensor.name!r}")
        return value

    def _positions(self, vector: Array, first: int = 0) -> list[int]:
        positions: list[int] = vector.tolist()
        if strays := [n for n in positions if not first <= n < len(self.tensors)]:
            raise damaged(f"it has no tensor {strays[0]}")
        return positions

    def _operation(self, name: str, operator: Table) -> Operation:
        inputs = self._positions(operator["inputs"], first=-1)
        if not (outputs := self._positions(operator["outputs"])):
            raise damaged(f"a {name} has no outputs")
        with reading(f"{name} {self.tensors[outputs[0]].name!r}"):
            if operator["mutating_variable_inputs"].any():
                raise ModelError("Operator.mutating_variable_inputs is not supported")
            options = _options(name, operator)
            operator.require_all_read()
        return Operation(name, inputs, outputs, options)


def _item(items: Sequence[T], position: int, what: str) -> T:
    if not 0 <= position < len(items):
        raise damaged(f"it has no {what} {position}")
    return items[position]


def _operator_name(code: Table) -> str:
    # Old files have only the first field, which stops at 127, and some have only the second.
    number = max(code["deprecated_builtin_code"], code["builtin_code"])
    name, custom = _OPERATORS.get(number, f"builtin number {number}"), code["custom_code"]
    if name == "CUSTOM":
        name = f"custom {custom}" if custom in _BUILTINS else custom
    is_known = code["version"] <= NEWEST_VERSIONS.get(name, 1) or name not in CONVERTERS
    return name if is_known else f"{name} version {code['version']}"


def _options(name: str, operator: Table) -> Table | CustomOptions:
    wanted, number = options_of(name), operator["builtin_options_type"]
    found = _OPTIONS.get(number, f"number {number}")
    table = operator.union("builtin_options", wanted or found)
    # Writers leave out a table of defaults, and give any empty one to an operator that has none.
    if found != wanted and not (table.is_empty and (wanted is None or not number)):
        raise ModelError(f"it takes {wanted or 'no options'}, but has options of type {found}")
    return table if name in _BUILTINS else CustomOptions(operator["custom_options"].tobytes())


def _tensor(tensor: Table, buffers: Sequence[Table], file: bytes | Array) -> Tensor:
    name = tensor["name"]
    with reading(f"tensor {name!r}"):
        kind = TYPE_NAMES.get(tensor["type"], f"type number {tensor['type']}")
        if kind not in _DTYPES:
            raise ModelError(f"{kind} is not supported")
        if tensor["sparsity"] is not None:
            raise ModelError(f"sparse {kind} is not supported")
        dtype = _DTYPES[kind]
        # As in LiteRT, a scale on any other type means nothing.
        scaling = _quantization(tensor["quantization"], dtype in (*QUANTIZED, INT32))
        shape, data = TensorInfo(tensor["shape"].tolist(), dtype).shape, None
        # Buffer 0 means that the tensor has no stored data.
        number = tensor["buffer"]
        raw = _contents(_item(buffers, number, "buffer"), file) if number else np.empty(0, "B")
        if kind == "INT4":
            if raw.size != ceil_div(math.prod(shape), 2):
                raise ModelError(
                    f"INT4 is supported only for stored weights, of {list(shape)} here"
                )
            raw = (np.stack([raw << 4, raw], axis=-1).view(INT8) >> 4).ravel()[: math.prod(shape)]
        if raw.size or 0 in shape:
            if raw.size != math.prod(shape) * dtype.itemsize:
                raise damaged(f"{raw.size} bytes are not {dtype}{list(shape)}")
            array = raw != 0 if dtype.kind == "b" else raw.view(dtype)
            data = constant(array.reshape(shape), None, scaling if dtype in QUANTIZED else None)
            data.node.name = name
        return Tensor(name, shape, dtype, scaling, data)


def _with_blocks(tensor: Tensor, table: Table, tensors: Sequence[Tensor]) -> Tensor:
    """Weights with a scale for each block stand as their real values. Other tensors hold those."""
    with reading(f"tensor {tensor.name!r}"):
        if (quantization := table["quantization"]) and quantization.unread()[
            "details_type"
        ] == _BLOCKWISE:
            details = quantization.union("details", "BlockwiseQuantization")
            supported("the type of the details", quantization["details_type"], [_BLOCKWISE])
            supported("the zero points of blocks", details["zero_points"], [-1])
            block, scales = details["block_size"], _item(tensors, details["scales"], "tensor").data
            details.require_all_read()
            if (
                not (tensor.data and len(tensor.shape) == 2 and tensor.dtype == INT8 and scales)
                or block < LEAST_BLOCK
                or not tensor.data.info.size
            ):
                raise ModelError(
                    "blocks need a stored matrix, stored scales, and 16 weights or more"
                )
            scales = reshape(scales, (tensor.shape[0], ceil_div(tensor.shape[1], block)))
            data = real_matrix(tensor.data.data, scales, None, block, FLOAT32)
            data.node.name = tensor.name
            tensor = tensor._replace(dtype=FLOAT32, scaling=None, data=data)
        table.require_all_read()
        return tensor


def _contents(buffer: Table, file: bytes | Array) -> Array:
    # A model of more than 2 GB has its weights after the tables. An offset of 1 is a placeholder.
    data, offset, size = buffer["data"], buffer["offset"], buffer["size"]
    if offset > 1 and data.size:
        raise damaged("a buffer has both data and an offset")
    return np.frombuffer(span(file, offset, size) if offset > 1 else data, np.uint8)


def _quantization(table: Table | None, applies: bool) -> QuantizationInfo | None:
    if table is None:
        return None
    scales, axis = table["scale"], table["quantized_dimension"]
    zero_points = table["zero_point"].tolist() or [0]
    if not applies or not scales.any():
        return None
    if scales.size == 1 and len(set(zero_points)) == 1:
        return QuantizationInfo(scales[0], zero_points[0])
    # A channel of nothing but zeros may have been given the scale 0.
    return QuantizationInfo(np.where(scales, scales, np.finfo(np.float32).tiny), zero_points, axis)

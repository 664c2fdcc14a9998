"""One-operator TFLite models, and LiteRT's answers for them."""

from typing import NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from flatbuffers import flexbuffers


class Operand(NamedTuple):
    array: np.ndarray
    is_input: bool = False
    scale: object = None
    zero_point: int = 0
    axis: int = 0


def tensor_of(model, operand, *, stored):
    buffer, tensor = schema.BufferT(), schema.TensorT()
    buffer.data = np.frombuffer(operand.array.tobytes(), np.uint8) if stored else None
    tensor.name, tensor.shape = f"t{len(model.buffers)}", list(operand.array.shape)
    tensor.type = getattr(schema.TensorType, operand.array.dtype.name.upper())
    tensor.buffer = len(model.buffers)
    model.buffers.append(buffer)
    if operand.scale is not None:
        tensor.quantization = quantization = schema.QuantizationParametersT()
        quantization.scale = np.ravel(operand.scale).tolist()
        quantization.zeroPoint = [operand.zero_point] * np.size(operand.scale)
        quantization.quantizedDimension = operand.axis
    return tensor


def one_operator(name, inputs, outputs, table=None, edit=None, **options):
    """``edit`` may change the model's objects before they are written."""
    model, graph = schema.ModelT(), schema.SubGraphT()
    operator, code = schema.OperatorT(), schema.OperatorCodeT()
    model.version, model.buffers = 3, [schema.BufferT()]
    model.subgraphs, model.operatorCodes, graph.operators = [graph], [code], [operator]
    code.builtinCode = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
    code.version = 1 + (name == "BROADCAST_TO")
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    if code.builtinCode == schema.BuiltinOperator.CUSTOM:
        code.customCode, operator.customOptions = name, list(flexbuffers.Dumps(options))
    elif table is not None:
        operator.builtinOptions = getattr(schema, f"{table}OptionsT")()
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
        assert options.keys() <= vars(operator.builtinOptions).keys()
        vars(operator.builtinOptions).update(options)
    graph.tensors = [tensor_of(model, x, stored=not x.is_input) for x in inputs]
    graph.tensors += [tensor_of(model, x, stored=False) for x in outputs]
    operator.inputs = list(range(len(inputs)))
    graph.inputs = [n for n, x in enumerate(inputs) if x.is_input]
    graph.outputs = operator.outputs = list(range(len(inputs), len(graph.tensors)))
    if edit is not None:
        edit(model)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def run_in_litert(model, inputs):
    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    litert = Interpreter(model_content=model, experimental_op_resolver_type=resolver)
    litert.allocate_tensors()
    for details, array in zip(litert.get_input_details(), inputs, strict=True):
        litert.set_tensor(details["index"], array)
    litert.invoke()
    return [litert.get_tensor(details["index"]) for details in litert.get_output_details()]

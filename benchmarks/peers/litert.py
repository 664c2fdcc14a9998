"""LiteRT, which runs most operators on XNNPACK. A case becomes a one-operator model."""

from collections.abc import Iterator
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from opslib import QuantizationInfo, TensorInfo, ops, testing
from ..case import Array, Case, Entry, ModelCase

_FUSED = {None: 0, "relu": 1, "relu1": 2, "relu6": 3}
_ACTIVATIONS = ("relu", "relu6", "logistic", "tanh", "hard_swish", "gelu", "elu")
_REDUCTIONS = {"sum": "SUM", "mean": "MEAN", "max": "REDUCE_MAX", "min": "REDUCE_MIN"}

Operand = tuple[TensorInfo, Array | None]


def _integers(values: Any) -> Operand:
    array = np.array(values, np.int32)
    return TensorInfo.of(array), array


def _options(kind: str, op: Any = None, **fields: Any) -> Any:
    options = getattr(schema, f"{kind}OptionsT")()
    if op is not None:
        fields["fusedActivationFunction"] = _FUSED[op.activation and op.activation.function]
    vars(options).update(fields)
    return options


def _window(op: Any) -> dict[str, Any]:
    valid = op.padding == ((0, 0), (0, 0))
    return {"padding": int(valid), "strideH": op.stride[0], "strideW": op.stride[1]}


def _bias(case: Case, infos: Any) -> Operand:
    if quantization := infos["weights"].quantization:
        scales = np.multiply(quantization.scale, infos["src"].quantization.scale)
        quantization = QuantizationInfo(scales, 0, quantization.axis)
    return TensorInfo.of(case.inputs["bias"], quantization), case.inputs["bias"]


def _convolution(op: ops.Conv2d, case: Case, infos: Any) -> tuple[str, Any, list[Operand]]:
    weights, quantization = case.inputs["weights"], infos["weights"].quantization
    fields = _window(op) | {"dilationHFactor": op.dilation[0], "dilationWFactor": op.dilation[1]}
    name, kind = "CONV_2D", "Conv2D"
    if op.groups == infos["src"].shape[-1] > 1:
        name, kind = "DEPTHWISE_CONV_2D", "DepthwiseConv2D"
        fields["depthMultiplier"] = len(weights) // op.groups
        weights = weights.transpose(3, 1, 2, 0)
        if quantization and quantization.axis is not None:
            quantization = QuantizationInfo(quantization.scale, quantization.zero_point, 3)
    constants = [(TensorInfo.of(weights, quantization), weights), _bias(case, infos)]
    return name, _options(kind, op, **fields), constants


def _operator(case: Case, infos: Any) -> tuple[str, Any, list[Operand]] | None:
    """The builtin's name, its options and its constant operands."""
    op: Any = case.op
    # LiteRT has no explicit padding, and with a stride its "same" is lopsided.
    explicit = getattr(op, "padding", "same") not in ("same", ((0, 0), (0, 0)))
    if getattr(op, "layout", "nhwc") != "nhwc" or (explicit and op.stride != (1, 1)):
        return None
    match op:
        case ops.Conv2d():
            return _convolution(op, case, infos)
        case ops.FullyConnected():
            constants = [(infos["weights"], case.inputs["weights"]), _bias(case, infos)]
            return "FULLY_CONNECTED", _options("FullyConnected", op), constants
        case ops.Activation(function) if function in _ACTIVATIONS:
            return function.upper(), _options("Gelu") if function == "gelu" else None, []
        case ops.Softmax(axis=-1, log=False):
            return "SOFTMAX", _options("Softmax", beta=op.beta), []
        case ops.Pool2d("avg", size=None):
            return "MEAN", _options("Reducer", keepDims=True), [_integers([1, 2])]
        case ops.Pool2d("avg" | "max"):
            size = {"filterHeight": op.size[0], "filterWidth": op.size[1]}
            name = "MAX_POOL_2D" if op.kind == "max" else "AVERAGE_POOL_2D"
            return name, _options("Pool2D", op, **size, **_window(op)), []
        case ops.Reduce(kind) if kind in _REDUCTIONS:
            axes = range(infos["src"].ndim) if op.axes is None else op.axes
            return _REDUCTIONS[kind], _options("Reducer", keepDims=op.keepdims), [_integers(axes)]
        case ops.Resize(mode="bilinear", coordinates="half_pixel"):
            options = _options("ResizeBilinear", halfPixelCenters=True)
            return "RESIZE_BILINEAR", options, [_integers(op.size)]
        case ops.Resize(mode="nearest", coordinates="asymmetric", nearest="floor"):
            return (
                "RESIZE_NEAREST_NEIGHBOR",
                _options("ResizeNearestNeighbor"),
                [_integers(op.size)],
            )
        case ops.Permute():
            return "TRANSPOSE", None, [_integers(op.order)]
        case ops.Quantize() | ops.Dequantize():
            return type(op).__name__.upper(), None, []
    return None


def _tensor(model: Any, info: TensorInfo, data: Array | None) -> Any:
    buffer = schema.BufferT()
    buffer.data = None if data is None else np.frombuffer(data.tobytes(), np.uint8)
    model.buffers.append(buffer)
    tensor = schema.TensorT()
    tensor.shape, tensor.buffer = list(info.shape), len(model.buffers) - 1
    tensor.type = getattr(schema.TensorType, info.dtype.name.upper())
    if info.quantization is not None:
        tensor.quantization = schema.QuantizationParametersT()
        tensor.quantization.scale = np.ravel(info.quantization.scale).tolist()
        tensor.quantization.zeroPoint = np.ravel(info.quantization.zero_point).tolist()
        tensor.quantization.quantizedDimension = info.quantization.axis or 0
    return tensor


def _model(case: Case) -> bytes | None:
    infos = testing.Case(case.op, case.inputs, **case.infos).infos
    if (found := _operator(case, infos)) is None:
        return None
    name, options, constants = found
    model, graph = schema.ModelT(), schema.SubGraphT()
    operator, code = schema.OperatorT(), schema.OperatorCodeT()
    model.version, model.buffers = 3, [schema.BufferT()]
    model.subgraphs, model.operatorCodes = [graph], [code]
    code.builtinCode = getattr(schema.BuiltinOperator, name)
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    operands = [(infos["src"], None), *constants, (infos["dst"], None)]
    graph.tensors = [_tensor(model, *operand) for operand in operands]
    graph.inputs, graph.outputs, graph.operators = [0], [len(operands) - 1], [operator]
    operator.inputs, operator.outputs = list(range(len(operands) - 1)), graph.outputs
    if options is not None:
        operator.builtinOptions = options
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1])
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def entries(case: Case, threads: int, *, reference_kernels: bool = False) -> Iterator[Entry]:
    if (model := _model(case)) is None:
        return
    resolver = OpResolverType.BUILTIN_REF if reference_kernels else OpResolverType.AUTO
    interpreter = Interpreter(
        model_content=model, num_threads=threads, experimental_op_resolver_type=resolver
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, case.inputs["src"])
    output = interpreter.get_output_details()[0]["index"]
    yield Entry(interpreter.invoke, lambda: interpreter.get_tensor(output))


def model_entries(case: ModelCase, threads: int) -> Iterator[Entry]:
    interpreter = Interpreter(str(case.path), num_threads=threads)
    interpreter.allocate_tensors()
    inputs = [(x["index"], case.inputs[x["name"]]) for x in interpreter.get_input_details()]
    outputs = [x["index"] for x in interpreter.get_output_details()]

    def run() -> list[Array]:
        for index, array in inputs:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    yield Entry(run, lambda: run()[0])

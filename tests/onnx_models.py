"""ONNX models for tests, and ONNX Runtime's answers for them."""

import onnx
import onnxruntime
from onnx import numpy_helper

from .helpers import noise


def parsed(text, opset=18, **weights):
    """A model from a graph in ONNX's text form, with initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def run_in_onnxruntime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return session.run(
        None, {x.name: array for x, array in zip(session.get_inputs(), inputs, strict=True)}
    )


def small_cnn():
    """Of one 16x16 image, with a Winograd layer, a depthwise one and a residual sum."""
    shapes = {"a": (16, 3, 3, 3), "b": (16, 16, 3, 3), "c": (16, 1, 3, 3), "d": (10, 16)}
    return parsed(
        """g (float[1, 3, 16, 16] image) => (float[1, 10] scores) {
            stem = Conv<pads=[1, 1, 1, 1]>(image, a) active = Relu(stem)
            wide = Conv<pads=[1, 1, 1, 1]>(active, b) sum = Add(wide, active)
            deep = Conv<group=16, strides=[2, 2]>(sum, c) gated = Sigmoid(deep)
            pooled = GlobalAveragePool(gated) flat = Flatten(pooled)
            scores = Gemm<transB=1>(flat, d)
        }""",
        **{name: noise(*shape) / 5 for name, shape in shapes.items()},
    )

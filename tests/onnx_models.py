"""ONNX models for tests, and ONNX Runtime's answers for them."""

import onnx
import onnxruntime
from onnx import numpy_helper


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

"""ONNX models for tests and benchmarks, and ONNX Runtime's answers for them."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"


def parsed(text, opset=18, **weights):
    """A model from a graph in ONNX's text form, with initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def with_random_weights(name):
    """One of the architectures that come with onnx, whose weights are all one constant."""
    model, rng = onnx.load(LIGHT / f"light_{name}.onnx"), np.random.default_rng(0)
    graph = model.graph
    stored = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
    variances = {node.input[4] for node in graph.node if node.op_type == "BatchNormalization"}
    factors = {node.input[1] for node in graph.node if node.op_type == "BatchNormalization"}
    scaled = {x for node in graph.node if node.op_type == "Mul" for x in node.input}
    factors |= {
        x.input[0] for x in graph.node if x.op_type == "Unsqueeze" and x.output[0] in scaled
    }
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape, weight = stored.pop(node.input[0]), node.output[0]
        if weight in variances | factors:
            values = rng.uniform(0.5, 1.0, shape)
        else:
            values = rng.standard_normal(shape) / np.sqrt(
                shape[1:].prod() if len(shape) > 1 else 100
            )
        stored[weight] = values.astype(np.float32)
        graph.node.remove(node)
    made = {x for node in graph.node for x in node.output}
    read = {x for node in graph.node for x in node.input}
    inputs = [x for x in graph.input if x.name in read - made - stored.keys()]
    weights = [numpy_helper.from_array(x, name) for name, x in stored.items() if name in read]
    rebuilt = helper.make_graph(graph.node, name, inputs, graph.output, weights)
    return helper.make_model(rebuilt, ir_version=7, opset_imports=model.opset_import)


def run_in_onnxruntime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return session.run(
        None, {x.name: array for x, array in zip(session.get_inputs(), inputs, strict=True)}
    )

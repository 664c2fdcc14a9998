"""Well-known networks as ONNX models, with random weights."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"


def with_random_weights(name: str) -> onnx.ModelProto:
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


def save_quantized(source: Path, target: Path) -> None:
    """As ONNX Runtime advises for x86: uint8 activations, and int8 weights per channel."""
    import onnxruntime
    from onnxruntime import quantization

    model = onnx.version_converter.convert_version(onnx.load(source), 13)
    # A quantized softmax of random logits is nearly constant, and would hide a wrong answer.
    if (last := model.graph.node[-1]).op_type == "Softmax":
        last.CopyFrom(helper.make_node("Identity", last.input, last.output))
    # It has integer forms of neither Sum nor batch norm, so those go first.
    for node in model.graph.node:
        node.op_type = "Add" if node.op_type == "Sum" and len(node.input) == 2 else node.op_type
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    shape = [size.dim_value for size in model.graph.input[0].type.tensor_type.shape.dim]
    images = iter(np.random.default_rng(1).standard_normal((4, *shape), np.float32))

    class Images(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            image = next(images, None)
            return None if image is None else {model.graph.input[0].name: image}

    types = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True}
    quantization.quantize_static(target, target, Images(), **types)

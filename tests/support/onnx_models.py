"""ONNX models for tests, and ONNX Runtime's answers for them."""

import re

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

from opslib import cpu, interop
from opslib.interop.onnx import run_model
from .helpers import noise


def parsed(text, opset=18, **weights):
    """A model from a graph in ONNX's text form, with initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def program(body, inputs, opset=21, **constants):
    """A model that makes ``y`` from ``inputs``, a mapping from names to arrays."""
    model = parsed(
        f"g () => (y) {{ {body} }}", opset, **{k: np.asarray(x) for k, x in constants.items()}
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    for name, x in inputs.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, x.shape))
    return model


def result_of(body, inputs, opset=21, backend=cpu, **constants):
    return run_model(program(body, inputs, opset, **constants), inputs, backend=backend)[0]


def run_in_onnxruntime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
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


def small_models():
    """Mostly structure and few weights, so that a flipped byte changes the structure."""
    weights = {"w": noise(2, 2, 2, 2), "v": noise(4), "q": np.int8([[1, -2], [3, 4]] * 2)}
    integers = {"two": [2], "sizes": [1, 2, 7, 5], "pads": [0, 0, 1, 2, 0, 0, 2, 1], "ids": [0, -1]}
    weights |= {name: np.int64(values) for name, values in integers.items()}
    for body in (
        "a = Conv<dilations=[1, 2], pads=[1,0,1,2]>(x, w) y = ConvTranspose<strides=[2, 3]>(a, w)",
        "a = MaxPool<kernel_shape=[2, 3], ceil_mode=1>(x) y = AveragePool<kernel_shape=[2, 1]>(a)",
        'a = Resize<mode="linear">(x, , , sizes) y = Pad<mode="reflect">(a, pads)',
        "a = LayerNormalization(x, v) b = Softmax<axis=2>(a) y = ReduceMean<keepdims=0>(b, two)",
        "a, b = Split<axis=1, num_outputs=2>(x) c = Concat<axis=3>(b, a) y = Gather(c, ids)",
        "a = Transpose<perm=[3, 1, 0, 2]>(x) y, i = TopK<axis=0>(a, two)",
        "a = Shape(x) b = ConstantOfShape(a) c = Add(b, x) d = Tile(c, sizes) y = Flatten(d)",
        "s = Constant<value=float {0.1}>() a = DequantizeLinear(q, s) y = MatMul(x, a)",
        "a = Slice(x, two, two, two) b = Unsqueeze(x, two) y = LRN<size=3>(x) z = Mish(y)",
    ):
        used = {name: x for name, x in weights.items() if re.search(rf"\b{name}\b", body)}
        yield parsed(f"g (float[1, 2, 4, 4] x) => (y) {{ {body} }}", **used)


def model_of(text, **weights):
    """Loads a graph that is written in ONNX's own notation."""
    model = onnx.parser.parse_model(f'<opset_import: ["": 18]> net {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    return interop.load(model.SerializeToString())

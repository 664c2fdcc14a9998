"""RoiPool beside ONNX Runtime, and DetectionPostprocess beside LiteRT."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opslib.ops.detection import DetectionPostprocess, RoiPool
from ..support.helpers import Quantized, described, noise, run


@pytest.mark.parametrize(("size", "scale"), [((7, 7), 0.25), ((3, 11), 0.3)])
def test_roi_pool_is_max_roi_pool(backend, size, scale):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    rng = np.random.default_rng(0)
    rois = np.column_stack([rng.integers(0, 2, 500), rng.integers(-30, 300, (500, 4))])
    inputs = {"src": noise(2, 3, 60, 70), "rois": np.float32(rois)}
    node = onnx.helper.make_node(
        "MaxRoiPool", inputs, ["dst"], pooled_shape=size, spatial_scale=scale
    )
    *sources, dst = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        for name in (*inputs, "dst")
    )
    graph = onnx.helper.make_graph([node], "pool", sources, [dst])
    opset = onnx.helper.make_opsetid("", 13)
    model = onnx.helper.make_model(graph, opset_imports=[opset], ir_version=8)
    (expected,) = runtime.InferenceSession(model.SerializeToString()).run(None, inputs)
    op = RoiPool(size, spatial_scale=scale, layout="nchw")
    assert_array_equal(run(backend, op, **inputs), expected)


def litert_postprocess(options, **inputs):
    """Boxes, classes, scores and count, from a model that has only the custom operator."""
    interpreters = pytest.importorskip("ai_edge_litert.interpreter")
    from ai_edge_litert import schema_py_generated as schema
    from flatbuffers import Builder, flexbuffers

    arrays, infos = described(**inputs)
    tensors = [schema.TensorT(type=schema.TensorType.FLOAT32, shape=[]) for _ in range(7)]
    for tensor, info in zip(tensors, infos.values(), strict=False):
        tensor.shape, tensor.type = info.shape, getattr(schema.TensorType, info.dtype.name.upper())
        if steps := info.quantization:
            tensor.quantization = schema.QuantizationParametersT(
                scale=[steps.scale], zeroPoint=[steps.zero_point]
            )
    wires = {"inputs": [0, 1, 2], "outputs": [3, 4, 5, 6]}
    operator = schema.OperatorT(**wires, customOptions=list(flexbuffers.Dumps(options)))
    custom = schema.BuiltinOperator.CUSTOM
    code = schema.OperatorCodeT(custom, "TFLite_Detection_PostProcess", builtinCode=custom)
    graph = schema.SubGraphT(tensors, **wires, operators=[operator])
    builder = Builder()
    builder.Finish(
        schema.ModelT(3, [code], [graph], buffers=[schema.BufferT()]).Pack(builder), b"TFL3"
    )
    interpreter = interpreters.Interpreter(model_content=bytes(builder.Output()))
    interpreter.allocate_tensors()
    for number, array in enumerate(arrays.values()):
        interpreter.set_tensor(number, array)
    interpreter.invoke()
    return [interpreter.get_tensor(number) for number in wires["outputs"]]


@pytest.mark.parametrize(
    ("is_regular", "classes_per_box", "classes", "is_quantized"),
    [(False, 1, 6, True), (False, 3, 7, False), (True, 2, 6, True), (True, 1, 7, False)],
)
def test_detection_postprocess_is_tflites(
    backend, is_regular, classes_per_box, classes, is_quantized
):
    rng = np.random.default_rng(1)
    anchors = np.column_stack([rng.integers(0, 256, (300, 2)), rng.integers(60, 160, (300, 2))])
    inputs = {
        "deltas": Quantized(rng.integers(0, 256, (1, 300, 6)), "uint8", 0.02, 130),
        "scores": Quantized(rng.integers(0, 256, (1, 300, 7)), "uint8", 1 / 256),
        "anchors": Quantized(anchors, "uint8", 1 / 256),
    }
    if not is_quantized:
        inputs = {
            "deltas": noise(1, 300, 6),
            "scores": noise(1, 300, 7, seed=1),
            "anchors": np.float32(anchors / 256),
        }
    options = {
        "max_detections": 60,
        "max_classes_per_detection": classes_per_box,
        "detections_per_class": 12,
        "use_regular_nms": is_regular,
        "nms_score_threshold": 0.875,
        "nms_iou_threshold": 0.25,
        "num_classes": classes,
        "y_scale": 10.0,
        "x_scale": 9.0,
        "h_scale": 5.0,
        "w_scale": 4.0,
    }
    op = DetectionPostprocess(
        0.25,
        score_threshold=0.875,
        limit=60,
        method="regular" if is_regular else "fast",
        class_limit=12,
        classes_per_box=classes_per_box,
        weights=(10, 9, 5, 4),
        has_background=classes < 7,
    )
    arrays, infos = described(**inputs)
    boxes, scores, labels, (count,) = backend.configure(op, **infos)(**arrays)
    *expected, (found,) = litert_postprocess(options, **inputs)
    assert count == found * (1 if is_regular else classes_per_box) > 20
    assert_allclose(boxes[:, :count], expected[0][:, :count], atol=1e-6)
    assert_array_equal(labels[:, :count], expected[1][:, :count])
    assert_array_equal(scores[:, :count], expected[2][:, :count])

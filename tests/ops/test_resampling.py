"""Resize and ConvTranspose2d against other libraries, and at their edges."""

import itertools
from dataclasses import replace
from typing import get_args

import flatbuffers
import numpy as np
import onnxruntime
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from hypothesis import assume, given, settings
from onnx import helper

from opslib import ConfigError, OutputInfo, QuantizationInfo, TensorInfo, cpu, ops, testing
from opslib._core.operator import resolve
from opslib.ops.resampling import Coordinates, Nearest
from ..support.helpers import Quantized, floats, noise, run

# Pairs of these meet ties and whole positions, which float32 rounds either way.
SIDES = [1, 2, 3, 6, 7, 13, 14, 22, 26, 41, 47, 82, 83]


def expected(op, **inputs):
    return testing.Case(op, inputs).expected["dst"]


def onnx_session(kind, inputs, **attributes):
    """One node, whose inputs have these dtypes; None leaves one out."""
    names = [name if dtype else "" for name, dtype in inputs.items()]
    values = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None)
        for name, dtype in inputs.items()
        if dtype
    ]
    node = helper.make_node(kind, names, ["y"], **attributes)
    graph = helper.make_graph([node], kind, values, [helper.make_empty_tensor_value_info("y")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


@pytest.mark.parametrize("coordinates", get_args(Coordinates))
@pytest.mark.parametrize("nearest", [None, *get_args(Nearest)])
@pytest.mark.parametrize("by", ["sizes", "scales"])
def test_resize_against_onnx_runtime(coordinates, nearest, by):
    crops = coordinates == "tf_crop_and_resize"
    session = onnx_session(
        "Resize",
        {"x": "f", "roi": crops and "f", "scales": by == "scales" and "f"}
        | {"sizes": by == "sizes" and "int64"},
        mode="nearest" if nearest else "linear",
        nearest_mode=nearest or "floor",
        coordinate_transformation_mode=coordinates,
        extrapolation_value=7.0,
    )
    op = ops.Resize(
        1,
        mode="nearest" if nearest else "bilinear",
        coordinates=coordinates,
        nearest=nearest or "floor",
        region=((0.1, 0.9), (1.25, -0.5)) if crops else None,
        fill=7,
        layout="nchw",
    )
    for n, m in itertools.combinations(SIDES[::2] if by == "scales" else SIDES, 2):
        feeds = {"x": noise(1, 1, n, m)}
        if crops:
            feeds["roi"] = np.float32([0, 0, 0.1, 1.25, 1, 1, 0.9, -0.5])
        scale = (m + 0.4) / n, (n + 0.7) / m
        feeds[by] = np.float32([1, 1, *scale]) if by == "scales" else np.int64([1, 1, m, n])
        (theirs,) = session.run(None, feeds)
        ours = replace(op, size=(m, n), scale=scale if by == "scales" else None)
        np.testing.assert_allclose(
            expected(ours, src=feeds["x"]), theirs, rtol=0, atol=2e-6, err_msg=f"{n} and {m}"
        )


def litert_resize(mode, image, size, **flags):
    kind = {"nearest": "ResizeNearestNeighbor", "bilinear": "ResizeBilinear"}[mode]
    builtin = {"nearest": "RESIZE_NEAREST_NEIGHBOR", "bilinear": "RESIZE_BILINEAR"}[mode]
    code = getattr(schema.BuiltinOperator, builtin)
    operator = schema.OperatorT(
        inputs=[0, 1],
        outputs=[2],
        builtinOptionsType=getattr(schema.BuiltinOptions, f"{kind}Options"),
        builtinOptions=getattr(schema, f"{kind}OptionsT")(**flags),
    )
    tensors = [
        schema.TensorT(shape=image.shape),
        schema.TensorT(shape=[2], type=schema.TensorType.INT32, buffer=1),
        schema.TensorT(shape=[1, *size, 1]),
    ]
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code)],
        subgraphs=[schema.SubGraphT(tensors, inputs=[0], outputs=[2], operators=[operator])],
        buffers=[schema.BufferT(), schema.BufferT(np.int32(size).view(np.uint8))],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    interpreter = Interpreter(
        model_content=bytes(builder.Output()),
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, image)
    interpreter.invoke()
    return interpreter.get_tensor(2)


@pytest.mark.parametrize(
    ("mode", "flags", "coordinates", "nearest"),
    [
        ("bilinear", {}, "asymmetric", "floor"),
        ("bilinear", {"alignCorners": True}, "align_corners", "floor"),
        ("bilinear", {"halfPixelCenters": True}, "half_pixel", "floor"),
        ("nearest", {}, "asymmetric", "floor"),
        ("nearest", {"alignCorners": True}, "align_corners", "round_prefer_ceil"),
        ("nearest", {"halfPixelCenters": True}, "tf_half_pixel_for_nn", "floor"),
    ],
)
def test_resize_against_litert(mode, flags, coordinates, nearest):
    op = ops.Resize(1, mode=mode, coordinates=coordinates, nearest=nearest, convention="tflite")
    for n, m in itertools.combinations(SIDES, 2):
        image = noise(1, n, m, 1)
        np.testing.assert_allclose(
            expected(replace(op, size=(m, n)), src=image),
            litert_resize(mode, image, (m, n), **flags),
            rtol=0,
            atol=2e-6,
            err_msg=f"{n} and {m}",
        )


@pytest.mark.parametrize("channels", [1, 3, 21])
def test_an_infinity_without_weight_stays_in_its_place(backend, channels):
    image = np.float32([[1, np.inf], [3, 5]])[None, :, :, None].repeat(channels, 3)
    result = run(backend, ops.Resize(3, coordinates="align_corners"), src=image)
    wanted = [[1, np.inf, np.inf], [2, np.inf, np.inf], [3, 4, 5]]
    np.testing.assert_array_equal(result[0].transpose(2, 0, 1), [wanted] * channels)


def test_a_segmentation_map_has_the_same_bytes_everywhere(cl_backend):
    codes = np.random.default_rng(0).integers(0, 256, (1, 9, 33, 21))
    src, op = Quantized(codes, "uint8", 0.2, 90), ops.Resize((40, 513), coordinates="align_corners")
    for dst in None, OutputInfo("int8", QuantizationInfo(0.17, -3)):
        on_cl = run(cl_backend, op, dst, src=src)
        testing.check_outputs(testing.Case(op, {"src": src.array}, src=src.info, dst=dst), on_cl)
        for target in cpu.targets():
            np.testing.assert_array_equal(run(cpu.Backend(target=target), op, dst, src=src), on_cl)


@pytest.mark.parametrize("region", [((2, 3), (0, 1)), ((0, 1), (-3e38, 3e38))])
def test_a_region_beyond_the_image_is_all_fill(backend, region):
    op = ops.Resize(2, coordinates="tf_crop_and_resize", region=region, fill=1.5)
    result = run(backend, op, src=Quantized(np.zeros((1, 3, 3, 2)), "uint8", 0.5, 10))
    np.testing.assert_array_equal(result, np.full((1, 2, 2, 2), 13))


@settings(max_examples=max(60, settings().max_examples))
@given(case=testing.cases(ops.ConvTranspose2d, dtypes=["float32"]))
def test_conv_transpose_against_onnx_runtime(case):
    assume(all(info.size for info in case.infos.values()))
    # It takes less output padding than a stride, and lets "same" padding go negative.
    extra = np.minimum(case.op.output_padding, np.subtract(case.op.stride, 1))
    op = replace(case.op, output_padding=extra, activation=None, layout="nchw")
    inputs = {
        slot: np.nan_to_num(x, posinf=3, neginf=-3).clip(-9, 9) for slot, x in case.inputs.items()
    }
    if case.op.layout == "nhwc":
        inputs |= {slot: inputs[slot].transpose(0, 3, 1, 2) for slot in ("src", "weights")}
    filters, depth, *window = inputs["weights"].shape
    reach = np.multiply(op.dilation, np.subtract(window, 1)) + 1
    assume(cpu.validate(op, **{slot: TensorInfo.of(x) for slot, x in inputs.items()}))
    assume(op.padding != "same" or all(reach + extra >= op.stride))

    session = onnx_session(
        "ConvTranspose",
        dict.fromkeys(inputs, "f"),
        strides=op.stride,
        dilations=op.dilation,
        output_padding=op.output_padding,
        group=op.groups,
        **{"auto_pad": "SAME_UPPER"}
        if op.padding == "same"
        else {"pads": np.ravel(op.padding, "F")},
    )
    by_input = inputs["weights"].reshape(op.groups, -1, depth, *window).swapaxes(1, 2)
    weights = by_input.reshape(op.groups * depth, filters // op.groups, *window)
    (theirs,) = session.run(None, inputs | {"weights": weights})
    ours = expected(op, **inputs)
    assert ours.shape == theirs.shape
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5 * max(1, abs(ours).max()))


@pytest.mark.parametrize(
    ("op", "window", "steps"),
    [
        (ops.ConvTranspose2d(padding=1), 3, 1),
        (ops.ConvTranspose2d(2), 2, 2),
        (ops.ConvTranspose2d(2, padding=1), 4, 2),
        (ops.ConvTranspose2d(8, padding=4), 16, 2),
        (ops.ConvTranspose2d(2, padding=1, output_padding=1), 3, 5),
    ],
)
def test_phases_with_equal_taps_are_one_convolution(op, window, steps):
    infos = {"src": floats(1, 6, 6, 4), "weights": floats(5, window, window, 4), "bias": floats(5)}
    assert len(cpu.Backend()._plan(op, resolve(op, infos)).working_steps) == steps


def test_a_vast_dilation_costs_only_what_is_not_cropped(backend):
    op = ops.ConvTranspose2d(2, dilation=100_001, padding=[(100_000, 200_000)] * 2)
    case = testing.Case(op, {"src": noise(1, 3, 3, 2), "weights": noise(2, 4, 4, 2)})
    kernel = backend.configure(op, **case.infos)
    assert kernel.workspace_size < 2**20
    assert case.expected["dst"].any()
    testing.check_outputs(case, kernel(case.inputs))


@pytest.mark.parametrize(
    ("make", "src", "message"),
    [
        (lambda: ops.Resize(2**31), floats(1, 2, 2, 1), "size must be an integer from 0 to"),
        (lambda: ops.Resize(2, scale=0), floats(1, 2, 2, 1), "scale must be a positive"),
        (lambda: ops.Resize(2, region=[(0, 1)] * 2), floats(1, 2, 2, 1), "region must be left out"),
        (lambda: ops.Resize(2, region=(0, 1)), floats(1, 2, 2, 1), r"region must be \(\(top"),
        (lambda: ops.Resize(2), floats(1, 0, 2, 1), "src must be from 1 to"),
        (lambda: ops.Resize(2), TensorInfo((1, 2, 2, 1), "int32"), "src must be float32"),
        (
            lambda: ops.Resize(
                2, mode="nearest", coordinates="tf_crop_and_resize", region=[(0, 2)] * 2, fill=-1
            ),
            TensorInfo((1, 2, 2, 1), "uint8"),
            "fill must be a value of uint8",
        ),
        (lambda: ops.ConvTranspose2d(2**30), floats(1, 2, 1, 1), "dst must be from 1 to .* high"),
        (lambda: ops.ConvTranspose2d(padding=(0, 1)), floats(1, 2, 2, 1), "dst must be .* wide"),
    ],
)
def test_refusals(make, src, message):
    def configure(op):
        weights = {"weights": floats(1, 1, 1, 1)} if "weights" in op._slots.inputs else {}
        cpu.configure(op, src=src, **weights)

    with pytest.raises(ConfigError, match=message):
        configure(make())

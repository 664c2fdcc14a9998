"""Each TFLite operator, against LiteRT."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opslib import ModelError, OutOfRangeError, cpu, interop
from opslib.interop._tflite.reader import CONVERTERS
from ..support.helpers import noise
from ..support.tflite_models import Operand, one_operator, run_in_litert


def given(*shape, seed=0, change=np.asarray):
    return Operand(change(noise(*shape, seed=seed)), is_input=True)


def stored(*shape):
    return Operand(noise(*shape, seed=7))


def integers(values, is_input=False):
    return Operand(np.array(values, np.int32), is_input)


def codes(*shape, scale=0.05, zero_point=-3, is_input=True, axis=0):
    array = np.clip(noise(*shape, seed=sum(shape)) * 40, -127, 127).astype(np.int8)
    return Operand(array, is_input, scale, zero_point, axis)


def result(dtype="float32", scale=None, zero_point=0):
    return Operand(np.zeros(1, dtype), False, scale, zero_point)


X, Y, POSITIVE = given(2, 4, 6, 8), given(4, 1, 8, seed=1), given(3, 5, change=np.exp)
TRUTHS = [given(3, 5, seed=n, change=lambda x: x > 0) for n in range(2)]
WHOLE = [integers([-7, 7, -8, 9, 0], True), integers([2, -2, 3, 4, 5], True)]
Q, BYTES, INTEGERS, BOOLS = (
    codes(2, 4, 6, 8),
    result("int8", 0.11, 5),
    result("int32"),
    result("bool"),
)
STRIDES = {"strideH": 2, "strideW": 1}
POOL = {"filterHeight": 3, "filterWidth": 2, "fusedActivationFunction": 1, **STRIDES}
CASES = []


def case(name, *inputs, to=(result(),), table=None, **options):  # noqa: B008
    outputs = [to] if isinstance(to, Operand) else to
    CASES.append(pytest.param(name, inputs, outputs, table, options, id=name))


for name in [
    "ABS",
    "CEIL",
    "COS",
    "ELU",
    "EXP",
    "FLOOR",
    "HARD_SWISH",
    "LOGISTIC",
    "LOG_SOFTMAX",
    "NEG",
    "RELU",
    "RELU6",
]:
    case(name, X)
for name in ["RELU_0_TO_1", "RELU_N1_TO_1", "ROUND", "SIGN", "SIN", "SQUARE", "TANH", "ZEROS_LIKE"]:
    case(name, X)
for name in ("LOG", "RSQRT", "SQRT"):
    case(name, POSITIVE)
for name in ("ADD", "SUB", "MUL", "DIV"):
    case(name, X, Y, table=name.title(), fusedActivationFunction=3)
for name in ("ADD", "SUB", "MUL"):
    case(name, Q, codes(8, scale=0.02), to=BYTES, table=name.title())
for name in ("FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "PRELU", "SQUARED_DIFFERENCE"):
    case(name, X, Y)
for name in ("BITWISE_XOR", "DIV", "FLOOR_DIV", "FLOOR_MOD"):
    case(name, *WHOLE, to=INTEGERS, table="Div" if name == "DIV" else None)
for name in ("EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "NOT_EQUAL"):
    case(name, WHOLE[0], integers(7), to=BOOLS)
for name in ("LOGICAL_AND", "LOGICAL_OR"):
    case(name, *TRUTHS, to=BOOLS)
for name in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"):
    case(name, X, integers([-1, 1, 1]), table="Reducer", keepDims=name == "SUM")
for name in ("REDUCE_ALL", "REDUCE_ANY"):
    case(name, TRUTHS[0], integers(0), to=BOOLS, table="Reducer")
for name in ("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D"):
    case(name, X, table="Pool2D", **POOL)
for flags in ({}, {"alignCorners": True}, {"halfPixelCenters": True}):
    case("RESIZE_BILINEAR", X, integers([7, 5]), table="ResizeBilinear", **flags)
    case("RESIZE_NEAREST_NEIGHBOR", X, integers([7, 5]), table="ResizeNearestNeighbor", **flags)
for padding, size in ((0, [8, 6]), (0, [7, 6]), (1, [9, 7]), (1, [10, 7])):
    operands = integers([2, *size, 5]), stored(5, 3, 2, 8), X, stored(5)
    case("TRANSPOSE_CONV", *operands, table="TransposeConv", padding=padding, **STRIDES)
for masks in (
    {},
    {"beginMask": 2, "endMask": 5},
    {"shrinkAxisMask": 1},
    {"ellipsisMask": 1},
    {"newAxisMask": 1},
):
    bounds = map(integers, ([1, -1, 0], [2, 0, 5], [1, -2, 2]))
    case("STRIDED_SLICE", X, *bounds, table="StridedSlice", **masks)
for regular, each in ((False, 1), (True, 1)):
    case(
        "TFLite_Detection_PostProcess",
        *(given(1, 30, 4), given(1, 30, 4, seed=2, change=abs), Operand(abs(noise(30, 4)))),
        to=[result()] * 4,
        **{f"{axis}_scale": 5.0 for axis in "yxhw"},
        max_detections=4,
        max_classes_per_detection=each,
        use_regular_nms=regular,
        nms_score_threshold=0.1,
        nms_iou_threshold=0.5,
        num_classes=3,
    )
case("ADD_N", X, given(2, 4, 6, 8, seed=1), X)
case("ARG_MAX", X, integers(-1), to=result("int64"), table="ArgMax", outputType=4)
case("ARG_MIN", Q, integers([1]), to=INTEGERS, table="ArgMin", outputType=2)
case("BATCH_MATMUL", X, given(4, 5, 8), table="BatchMatMul", adjY=True)
case("BATCH_TO_SPACE_ND", given(12, 2, 3, 5), integers([2, 3]), integers([[1, 0], [0, 2]]))
case("BROADCAST_TO", Y, integers([2, 4, 3, 8]))
case("CAST", integers([-200, 300, 5], True), to=result("int8"))
case("CONCATENATION", X, X, table="Concatenation", axis=-2)
case("CONV_2D", X, stored(6, 3, 2, 4), stored(6), table="Conv2D", dilationWFactor=2, **STRIDES)
case("CUMSUM", X, integers(2), table="Cumsum", exclusive=True, reverse=True)
case("DEPTH_TO_SPACE", X, table="DepthToSpace", blockSize=2)
case(
    "DEPTHWISE_CONV_2D",
    *(X, stored(1, 3, 3, 16), stored(16)),
    table="DepthwiseConv2D",
    depthMultiplier=2,
    padding=1,
    **STRIDES,
)
case("DEQUANTIZE", Q)
case("EMBEDDING_LOOKUP", integers([2, 0], True), stored(3, 5))
case("EXPAND_DIMS", X, integers(-2))
case("FILL", integers([2, 3]), given())
case("FULLY_CONNECTED", X, stored(5, 8), stored(5), table="FullyConnected", keepNumDims=True)
case("FULLY_CONNECTED", X, stored(5, 16), table="FullyConnected", fusedActivationFunction=1)
case("GATHER", X, integers([[3, 0], [1, 1]], True), table="Gather", axis=2, batchDims=1)
case("GATHER_ND", X, integers([[1, 3], [0, 2]], True))
case("GELU", X, table="Gelu", approximate=True)
case("L2_NORMALIZATION", X, table="L2Norm")
case("LEAKY_RELU", X, table="LeakyRelu", alpha=0.3)
case(
    "LOCAL_RESPONSE_NORMALIZATION",
    X,
    table="LocalResponseNormalization",
    radius=2,
    bias=2,
    alpha=0.3,
    beta=0.6,
)
case("LOGICAL_NOT", TRUTHS[0], to=BOOLS)
case("LOGISTIC", Q, to=result("int8", 1 / 256, -128))
case("MIRROR_PAD", POSITIVE, integers([[2, 0], [1, 3]]), table="MirrorPad", mode=1)
case("ONE_HOT", WHOLE[1], integers(5), stored(), given(), table="OneHot", axis=0)
case("PACK", X, X, table="Pack", valuesCount=2, axis=1)
case("PAD", Q, integers([[0, 0], [1, 2], [0, 0], [0, 3]]), to=Q)
case(
    "PADV2",
    Q,
    integers([[0, 0], [1, 2], [0, 0], [0, 3]]),
    Q._replace(array=np.array(9, np.int8), is_input=False),
    to=Q,
)
case("POW", POSITIVE, given(5))
case("QUANTIZE", X, to=BYTES)
case("RANGE", integers(9), integers(-2), integers(-3), to=INTEGERS)
case("RANK", X, to=INTEGERS)
case("RESHAPE", X, integers([-1, 12]))
case("RESHAPE", X, table="Reshape", newShape=[3, -1])
case("REVERSE_V2", X, integers([2]))
case("RIGHT_SHIFT", WHOLE[0], integers([0, 1, 2, 3, 4]), to=INTEGERS)
case("SELECT", given(2, change=lambda x: x > 0), X, given(2, 4, 6, 8, seed=1))
case("SELECT_V2", TRUTHS[0], given(5), given(2, 3, 1))
case("SHAPE", X, to=INTEGERS, table="Shape", outType=2)
case("SLICE", X, integers([1, 0, 2, 3]), integers([1, -1, 2, 4]), to=given(1, 4, 2, 4))
case("SOFTMAX", X, table="Softmax", beta=2.0)
case("SPACE_TO_BATCH_ND", X, integers([2, 3]), integers([[1, 1], [0, 3]]))
case("SPACE_TO_DEPTH", X, table="SpaceToDepth", blockSize=2)
case("SPLIT", integers(2), X, to=[result()] * 3, table="Split", numSplits=3)
case("SPLIT_V", X, integers([3, -1]), integers(3), to=[result()] * 2, table="SplitV", numSplits=2)
case("SQUEEZE", given(1, 3, 1), table="Squeeze", squeezeDims=[-1])
case("TILE", POSITIVE, integers([2, 3]))
case("TOPK_V2", X, integers(3), to=[result(), INTEGERS])
case("TRANSPOSE", Q, integers([3, 0, 2, 1]), to=Q)
case("UNPACK", X, to=[result()] * 4, table="Unpack", num=4, axis=1)

# Integers of other widths, and without a scale.
SHORTS = Operand((noise(1, 4, 5, 8) * 8000).astype(np.int16), True, 1e-4)
PIXELS = Operand((Q.array // 4 * 4).view(np.uint8), True)
FILTERS = codes(6, 2, 2, 8, scale=np.linspace(1e-3, 2e-3, 6), zero_point=0, is_input=False)
WIDE_BIAS, TO_SHORTS = Operand(np.arange(-3, 3) * 10**6), result("int16", 2e-4)
case(
    "CONV_2D",
    SHORTS,
    FILTERS,
    WIDE_BIAS,
    to=TO_SHORTS,
    table="Conv2D",
    fusedActivationFunction=1,
    **STRIDES,
)
case(
    "TRANSPOSE_CONV",
    integers([1, 8, 5, 6]),
    FILTERS,
    SHORTS,
    WIDE_BIAS,
    to=TO_SHORTS,
    table="TransposeConv",
    **STRIDES,
)
case(
    "FULLY_CONNECTED",
    SHORTS,
    codes(6, 8, scale=1e-3, zero_point=0, is_input=False),
    WIDE_BIAS,
    to=TO_SHORTS,
    table="FullyConnected",
    quantizedBiasType=4,
)
case("BATCH_MATMUL", codes(3, 4), codes(4, 5, zero_point=9), to=INTEGERS, table="BatchMatMul")
case("QUANTIZE", Operand(np.int32([-(2**31), -900, 77, 2**30]), True, 0.01), to=BYTES)
case("QUANTIZE", SHORTS, to=result("int32", 1e-4 / 2**15))
case("RESIZE_BILINEAR", PIXELS, integers([8, 12]), to=result("uint8"), table="ResizeBilinear")
case(
    "RESIZE_NEAREST_NEIGHBOR",
    X,
    integers([7, 5]),
    table="ResizeNearestNeighbor",
    alignCorners=True,
    halfPixelCenters=True,
)
case(
    "MAX_POOL_2D",
    PIXELS,
    to=result("uint8"),
    table="Pool2D",
    filterHeight=2,
    filterWidth=2,
    **STRIDES,
)
case("GATHER", X, Operand(np.int16([1, 0]), True), table="Gather")
case("GATHER_ND", X, Operand(np.int16([[1, 3]]), True))
case("ARG_MAX", TRUTHS[0], integers(1), to=INTEGERS, table="ArgMax", outputType=2)
case("RIGHT_SHIFT", WHOLE[0], integers([-1, 40, -9, 32, 1]), to=INTEGERS)
case("BITWISE_XOR", Q, codes(8), to=Q)
for dtype in ("int32", "int64"):
    terms = Operand(np.array([[-7, 7, 1, -1], [0, 4, 0, -3], [2, 0, 1, -2]], dtype), True)
    case("MEAN", terms, integers([0]), to=result(dtype), table="Reducer")

# These operators copy codes, whatever scale their output is given.
case("MAXIMUM", Q, codes(8, scale=0.02), to=BYTES)
case("SELECT_V2", TRUTHS[0], codes(5), codes(3, 1, scale=0.02), to=BYTES)
case("MAX_POOL_2D", Q, to=BYTES, table="Pool2D", **POOL)
case("PAD", codes(2, 3), integers([[1, 0], [0, 2]]), to=BYTES)

case("PADV2", POSITIVE, integers([[1, 0], [0, 2]]), given())
case("SUM", given(), integers([0]), table="Reducer")
for beta in (0.0, -1.5):
    case("SOFTMAX", X, table="Softmax", beta=beta)
# In float32, the first four quotients are rounded up to whole numbers.
case(
    "FLOOR_DIV",
    *(
        Operand(np.float32(x), True)
        for x in ([1, 6, -1, 2, 7, -1], [0.1, 0.2, -0.1, 0.2, 7, np.inf])
    ),
)
for bounds in ((0, 0.3, 0.01), (-1, 1, 0.001), (5, 0, -0.1)):
    case("RANGE", *(Operand(np.float32(x)) for x in bounds))
for begin, length, stride in (([-2, -4], [2, 3], [1, 2]), ([-9, -1], [1, -3], [1, -1])):
    case(
        "STRIDED_SLICE",
        POSITIVE,
        *map(integers, (begin, length, stride)),
        table="StridedSlice",
        offset=True,
    )
case("SCATTER_ND", integers([[2], [0], [2]], True), given(3, 5), integers([4, 5]))
case("WHERE", TRUTHS[0], to=result("int64"))
case(
    "CONV_3D",
    given(1, 4, 5, 6, 3),
    stored(2, 3, 2, 3, 4),
    stored(4),
    table="Conv3D",
    strideD=1,
    **STRIDES,
)


@pytest.mark.parametrize(("name", "inputs", "outputs", "table", "options"), CASES)
def test_operator(name, inputs, outputs, table, options, tmp_path):
    model = one_operator(name, inputs, outputs, table, **options)
    (tmp_path / "model").write_bytes(model)
    arrays = [x.array for x in inputs if x.is_input]
    results = interop.load(tmp_path / "model").bind(cpu)(*arrays)
    for ours, expected, output in zip(results, run_in_litert(model, arrays), outputs, strict=True):
        steps = int(output.scale is not None and output is not Q and expected.itemsize < 4)
        assert_allclose(ours, expected, rtol=1e-5, atol=1e-5 + steps, strict=True)


def run(tmp_path, name, inputs, output, table=None, backend=cpu, **options):
    (tmp_path / "model").write_bytes(one_operator(name, inputs, [output], table, **options))
    bound = interop.load(tmp_path / "model").bind(backend)
    return bound(*(x.array for x in inputs if x.is_input))[0]


def exactly(values, dtype):
    return Operand(np.array(values, dtype), is_input=True)


@pytest.mark.parametrize(
    ("name", "inputs", "expected"),
    [
        ("ADD_N", [exactly([x], "float16") for x in (6e4, 6e4, -6e4)], [6e4]),
        ("ADD_N", [exactly([x], "float16") for x in (2048, 1, 1)], [2050]),
        ("FLOOR_DIV", [exactly([x], "float16") for x in (4096, 2.002)], [2046]),
        ("FLOOR_DIV", [exactly([x], "float16") for x in (3074, 3)], [1024]),
        ("MEAN", [exactly([[2**31 - 1] * 3], "int32"), integers([1])], [2**31 - 1]),
        ("MEAN", [exactly([[-(2**63)] * 2 + [1 - 2**63]], "int64"), integers([1])], [1 - 2**63]),
        ("SUM", [exactly([[100, 100, -90]], "int8"), integers([1])], [110]),
        (
            "RANGE",
            [Operand(np.int64(x)) for x in (2**60 + 1, 2**60 + 3, 1)],
            [2**60 + 1, 2**60 + 2],
        ),
    ],
)
def test_nothing_is_lost_inside_an_operator(name, inputs, expected, tmp_path):
    dtype = inputs[0].array.dtype
    ours = run(tmp_path, name, inputs, result(dtype))
    assert_array_equal(ours, np.array(expected, dtype), strict=True)


def test_old_dynamic_range_weights_are_signed(tmp_path):
    signed, x = codes(3, 8, zero_point=0, is_input=False), given(2, 8)
    weights, real = signed._replace(array=signed.array.view(np.uint8)), signed.array * signed.scale
    ours = run(tmp_path, "FULLY_CONNECTED", [x, weights], result())
    assert_array_equal(ours, run(tmp_path, "FULLY_CONNECTED", [x, signed], result()))
    ours = run(tmp_path, "EMBEDDING_LOOKUP", [integers([2, 0], True), weights], result())
    assert_allclose(ours, real[[2, 0]], rtol=1e-6)


def test_softmax_of_int16(tmp_path):
    weights = np.exp(SHORTS.array * SHORTS.scale)
    ours = run(tmp_path, "SOFTMAX", [SHORTS], result("int16", 2**-15), "Softmax", beta=1.0)
    assert_allclose(ours, 2**15 * weights / weights.sum(-1, keepdims=True), rtol=0, atol=0.51)


@pytest.mark.parametrize("index", [-1, 3])
@pytest.mark.parametrize("name", ["EMBEDDING_LOOKUP", "GATHER", "GATHER_ND"])
def test_an_index_out_of_range_is_an_error(name, index, backend, tmp_path):
    inputs = [stored(3, 5), integers([index], True)][:: -1 if name == "EMBEDDING_LOOKUP" else 1]
    with pytest.raises(RuntimeError):
        run_in_litert(one_operator(name, inputs, [result()]), [np.int32([index])])
    with pytest.raises(OutOfRangeError):
        run(tmp_path, name, inputs, result(), backend=backend)


def test_every_operator_has_a_case():
    here = Path(__file__).parent
    elsewhere = set(re.findall(r'"(\w+)"', (here / "test_tflite_state.py").read_text()))
    # MediaPipe's operator is in the zoo's selfie segmenter.
    missing = CONVERTERS.keys() - {case.id for case in CASES} - elsewhere
    assert missing == {"Convolution2DTransposeBias"}


def test_a_missing_operator_is_named(tmp_path):
    (tmp_path / "model").write_bytes(one_operator("SKIP_GRAM", [X], [result()]))
    with pytest.raises(ModelError, match="lacks these operators: SKIP_GRAM"):
        interop.load(tmp_path / "model")

"""Results that an importer loses easily: by rounding between steps, by folding, or by a default."""

import math

import numpy as np
import pytest
from numpy import float16, float32, int32, int64
from numpy.testing import assert_allclose, assert_array_equal

from opslib import ModelError, OutOfRangeError
from ..support.helpers import noise
from ..support.onnx_models import program, result_of, run_in_onnxruntime

HALF = noise(2, 3, 4, 4).astype(float16)
LARGE = np.full((2, 32), 6e4, float16)


@pytest.mark.parametrize(
    ("body", "x", "constants"),
    [
        ("y = Sum(x, x, k)", LARGE, {"k": float16([-6e4])}),
        ("y = Mean(x, x, x)", LARGE, {}),
        ("y = Gemm<alpha=1e-6, transB=1>(x, k)", LARGE, {"k": LARGE / 2048}),
        ("y = Gemm<transB=1>(x, k, c)", LARGE, {"k": LARGE / 6e4 / 16, "c": -LARGE[:, :2]}),
        (
            "y = Gemm<beta=2.0, transB=1>(x, k, c)",
            LARGE,
            {"k": LARGE / -1e3 / 1e3, "c": LARGE[0, :2]},
        ),
        ("y = LpNormalization<p=1>(x)", LARGE, {}),
        ("y = ReduceL2(x)", LARGE / 16, {}),
        ("y = LayerNormalization(x, k, c)", HALF, {"k": HALF * 0 + 5e4, "c": np.sign(HALF) * -5e4}),
        ("y = Pow(x, k)", HALF * 9, {"k": float16(3)}),
        ("y = Softsign(x)", HALF * 999, {}),
        ("y = Celu<alpha=0.01>(x)", LARGE, {}),
        ("y = SwiGLU(x, k)", HALF - 18, {"k": HALF * 999}),
        ("y = Attention(x, x, x)", HALF * 500, {}),
        ("y = RotaryEmbedding(x, k, k)", HALF * 999, {"k": HALF[:, 0, :, :2]}),
        ("y = NegativeLogLikelihoodLoss(x, i, k)", LARGE, {"i": [0, 1], "k": LARGE[0] / 1e4}),
        ('y = Resize<mode="linear">(x, , , n)', HALF, {"n": [3, 5, 7, 4]}),
    ],
)
def test_float16_is_rounded_once(body, x, constants):
    wide = {k: float32(v) if np.asarray(v).dtype == float16 else v for k, v in constants.items()}
    with np.errstate(over="ignore"):
        expected = result_of(body, {"x": float32(x)}, 28, **wide).astype(float16)
    assert np.isfinite(expected).mean() > 0.8
    assert_array_equal(result_of(body, {"x": x}, 28, **constants), expected, strict=True)


@pytest.mark.parametrize("is_constant", [True, False])
def test_batch_norm_keeps_its_float32_statistics(is_constant):
    x, statistics = float16([[2048], [1024]]), {"m": float32([1024.25]), "v": float32([2**20])}
    inputs, constants = ({}, statistics) if is_constant else (statistics, {})
    body = "y = BatchNormalization(x, s, b, m, v)"
    y = result_of(body, {"x": x, **inputs}, s=float16([4]), b=float16([0]), **constants)
    assert_array_equal(y, float16([[4 - 2**-10], [-(2**-10)]]))


def test_quantizing_divides_in_float32_unless_told_otherwise():
    x, constants = {"x": float16([1000])}, {"s": float16(0.03), "z": np.uint16(0)}
    assert result_of("y = QuantizeLinear(x, s, z)", x, 23, **constants) == 33335
    assert result_of("y = QuantizeLinear<precision=10>(x, s, z)", x, 23, **constants) == 33344


def test_layer_norm_gives_its_statistics_without_cancellation():
    x = float32([[4095, 4097] * 4]) + 2**16
    body = "n, m, y = LayerNormalization<epsilon=0.0>(x, k)"
    assert_array_equal(result_of(body, {"x": x}, k=np.ones(8, float32)), [[1]])


def test_a_float16_box_finds_an_image_beyond_2048():
    x = (np.arange(2050) % 2).astype(float16).reshape(-1, 1, 1, 1)
    y = result_of("y = RoiAlign(x, r, i)", {"x": x}, r=float16([[0, 0, 1, 1]]), i=[2049])
    assert y.item() == 1


def truncated_mean(row):
    total = sum(row)
    return abs(total) // len(row) * (1 if total > 0 else -1)


@pytest.mark.parametrize("dtype", [int32, int64, np.uint32, np.uint64])
def test_integer_means_are_exact(backend, dtype):
    codes = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(codes.min, codes.max, (20, 7), dtype)
    x[:2] = np.array([[codes.min], [codes.max]], dtype)
    y = result_of("y = ReduceMean<keepdims=0>(x, k)", {"x": x}, backend=backend, k=[1])
    assert y.tolist() == [truncated_mean(row) for row in x.tolist()]


@pytest.mark.parametrize("dtype", [int32, int64])
def test_integer_norms_and_logarithms_are_exact(dtype):
    x = np.array([[0, 0], [2**30 + 1, 5], [3 * 99999989, 4 * 99999989], [46340, 1]], dtype)
    y = result_of("y = ReduceL2<keepdims=0>(x, k)", {"x": x}, k=[1])
    assert y.tolist() == [math.isqrt(a * a + b * b) for a, b in x.tolist()]
    # e**16 is 8886110.52.
    x = np.array([[8886109, 1], [8886110, 1], [2**31 - 1] * 2], dtype)
    assert result_of("y = ReduceLogSum<keepdims=0>(x, k)", {"x": x}, k=[1]).tolist() == [15, 16, 22]
    x = np.array([[2**30 + 1] * 3, [-(2**30) - 1] * 3], dtype)
    y = result_of("y = ReduceLogSumExp<keepdims=0>(x, k)", {"x": x}, k=[1])
    assert y.tolist() == [2**30 + 2, 1 - 2**30]


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize(
    ("base", "exponent", "expected"),
    [
        (int64([3, -7, 2, -1]), float32([39, 21, -1, 1e20]), [3**39, -(7**21), 0, 1]),
        (int32([46339, 5]), float16([2, 0]), [46339**2, 1]),
        (int64([2**62 - 1, 2**62, 3]), float32([0.5, 0.5, 30]), [2**31 - 1, 2**31, 3**30]),
        (int32([-1, -1, 3]), int64([2**40, -(2**40) - 1, 19]), [1, -1, 3**19]),
        (float32([-1, -1, -2]), int64([2**24 + 1, 2**24, 3]), [-1, 1, -8]),
    ],
)
def test_powers_of_mixed_types_are_exact(base, exponent, expected, is_constant):
    inputs, constants = ({}, {"k": exponent}) if is_constant else ({"k": exponent}, {})
    y = result_of("y = Pow(x, k)", {"x": base, **inputs}, **constants)
    assert (y.dtype, y.tolist()) == (base.dtype, expected)


def test_an_integer_result_that_cannot_be_exact_is_an_error():
    x, k = int64([10**12]), float32([1.25])
    assert result_of("y = Pow(x, k)", {}, x=x, k=k) == 10**15
    with pytest.raises(ModelError, match="fractional power"):
        result_of("y = Pow(x, k)", {"x": x}, k=k)
    with pytest.raises(OutOfRangeError):
        result_of("y = Pow(x, k)", {"x": x, "k": k})
    with pytest.raises(OutOfRangeError):
        result_of("y = ReduceL2(x)", {"x": x})


IMAGE = np.arange(35, dtype=float32).reshape(1, 1, 5, 7)
CODES = np.uint8(noise(2, 3, 4) * 30 + 128)
SCALING = {"s": float32(0.03), "z": np.uint8(0), "t": float32(1 / 256)}
POOL = "kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1"


@pytest.mark.parametrize(
    ("body", "x", "opset", "constants"),
    [
        ("y = Clip<max=1.0>(x)", float32([-np.inf, 3]), 10, {}),
        ("y = Clip(x, k)", float32([np.inf, -3]), 13, {"k": float32(0)}),
        ("k = ReduceMin<keepdims=0>(x) y = Clip(x, k)", float16([np.inf, -3]), 13, {}),
        (f'y = AveragePool<{POOL}, auto_pad="">(x)', IMAGE, 19, {}),
        (f'y = MaxPool<{POOL}, auto_pad="VALID">(x)', IMAGE, 19, {}),
        ("y = Resize(x, k)", IMAGE, 10, {"k": float32([1, 1, 0.6, 1.7])}),
        ("y = Resize(x, k)", IMAGE, 10, {"k": float32([1, 1, 2.5, 0.4])}),
        ("a = Neg(x) b = Abs(x) y = Concat<axis=0>(a, b)", np.int8([-128, -5, 127]), 13, {}),
        ("y = Shrink<bias=1.5, lambd=1.5>(x)", int32([-5, -2, -1, 1, 2, 5]), 13, {}),
        ("y = Shrink<bias=2.0, lambd=3.0>(x)", np.uint8([0, 3, 4, 255]), 13, {}),
        ("y = com.microsoft.QLinearSoftmax<opset=12>(x, s, z, t, z)", CODES, 12, SCALING),
    ],
)
def test_corners_agree_with_onnx_runtime(body, x, opset, constants):
    (expected,) = run_in_onnxruntime(program(body, {"x": x}, opset, **constants), [x])
    y = result_of(body, {"x": x}, opset, **constants)
    assert (y.shape, y.dtype) == (expected.shape, expected.dtype)
    assert_allclose(np.float64(y), expected, rtol=0, atol="QLinear" in body)


@pytest.mark.parametrize(
    ("step", "x", "weight", "k"),
    [
        ("Mul", [1e-25, 3e-25], 1e25, 1e25),
        ("Mul", [1e30, 3e30], 1e-30, 1e-30),
        ("Div", [1e30, 3e30], 1e-30, 1e30),
        ("Div", [1e-25, 3e-25], 1e10, 1e-40),
        ("Mul", [1e25, 1e25], 1, 1e25),
    ],
)
def test_folding_keeps_weights_in_range(step, x, weight, k):
    x, weights, k = float32([x]), float32([[weight], [-weight]]), float32(k)
    y = result_of(f"a = Gemm(x, w) y = {step}(a, k)", {"x": x}, w=weights, k=k)
    assert_allclose(y, x @ weights * k if step == "Mul" else x @ weights / k, rtol=1e-6)


def test_folding_keeps_the_bias_in_range():
    constants = {"w": float32([[1]]), "b": float32([3e38]), "k": float32(3e38)}
    y = result_of("a = Gemm(x, w, b) y = Add(a, k)", {"x": float32([[-3e38]])}, **constants)
    assert y == float32(3e38)


def test_batch_norm_subtracts_a_far_mean_first():
    x, one = float32([[1e7 + 1], [1e7 - 2]]), float32([1])
    body = "y = BatchNormalization<epsilon=0.0>(x, s, s, m, v)"
    y = result_of(body, {"x": x}, s=one, m=one * 1e7, v=one * 9)
    assert_allclose(y, [[4 / 3], [1 / 3]], rtol=1e-6)


@pytest.mark.parametrize(
    "pair",
    [
        "a = Pad(x, widths, plus) b = Pad(x, widths, minus)",
        "a = LeakyRelu<alpha=-0.0>(x) b = LeakyRelu<alpha=0.0>(x)",
    ],
)
def test_zeros_of_both_signs_are_not_merged(pair):
    constants = {"widths": [1, 0], "plus": float32(0), "minus": float32(-0.0)}
    y = result_of(f"{pair} y = Concat<axis=0>(a, b)", {"x": float32([-1])}, **constants)
    assert np.signbit(y[y == 0]).tolist() == [False, True]


def test_a_clamp_between_two_codes_rounds_to_even():
    body = """d = DequantizeLinear(x, s) a = Add(d, d) c = Clip(a, , top)
        y = QuantizeLinear(c, s)"""
    assert result_of(body, {"x": np.uint8([9])}, s=float32(1), top=float32(2.5)) == 2


TABLE = noise(3, 4)
BOX = float32([[0, 0, 1, 1]])


@pytest.mark.parametrize(
    ("body", "constants", "good", "bad"),
    [
        ("y = Gather(w, i)", {"w": TABLE}, [[2], [-3]], [[3], [-4], [2**40]]),
        ("y = GatherElements<axis=1>(w, i)", {"w": TABLE}, [[[3]], [[-4]]], [[[4]], [[-5]]]),
        ("y = GatherND(w, i)", {"w": TABLE}, [[2, 3], [-3, -4]], [[3, 0], [0, -5]]),
        ("y = SoftmaxCrossEntropyLoss(w, i)", {"w": TABLE[:1]}, [[3]], [[4], [-1]]),
        (
            "y = NegativeLogLikelihoodLoss<ignore_index=-9>(w, i)",
            {"w": TABLE[:2]},
            [[0, -9]],
            [[0, -1]],
        ),
        (
            "y = RotaryEmbedding(x, w, w, i)",
            {"x": noise(1, 1, 1, 8), "w": TABLE},
            [[[2]]],
            [[[3]], [[-1]]],
        ),
        ("y = RoiAlign(x, r, i)", {"x": noise(2, 1, 3, 3), "r": BOX}, [[1]], [[2], [-1]]),
    ],
)
def test_an_index_out_of_range_is_an_error(backend, body, constants, good, bad):
    for i in map(int64, good):
        expected = result_of(body, {}, 23, i=i, **constants)
        assert_allclose(result_of(body, {"i": i}, 23, backend, **constants), expected, 1e-5)
    for i in map(int64, bad):
        with pytest.raises(OutOfRangeError):
            result_of(body, {"i": i}, 23, backend, **constants)
        with pytest.raises(ModelError, match="out of range"):
            result_of(body, {}, 23, backend, i=i, **constants)


def test_a_gather_that_moves_before_a_permute_still_checks():
    body = "t = Transpose(x) g = Gather(t, i) y = Transpose(g)"
    assert_array_equal(result_of(body, {"x": TABLE, "i": int64([3])}), TABLE[:, 3:])
    with pytest.raises(OutOfRangeError):
        result_of(body, {"x": TABLE, "i": int64([4])})


def test_a_pooled_box_names_an_image_of_the_batch():
    body, x = "y = MaxRoiPool<pooled_shape=[1, 1]>(x, r)", noise(2, 1, 3, 3)
    assert result_of(body, {"x": x, "r": float32([[1, 0, 0, 2, 2]])}) == x[1].max()
    with pytest.raises(OutOfRangeError):
        result_of(body, {"x": x, "r": float32([[2, 0, 0, 2, 2]])})


def test_a_group_is_never_negative():
    body, constants = "y = GroupedMatMul(x, w, i)", {"x": noise(1, 4), "w": noise(2, 4, 4)}
    assert result_of(body, {"i": int64([[1]])}, 29, **constants).size == 4
    with pytest.raises(OutOfRangeError):
        result_of(body, {"i": int64([[-1]])}, 29, **constants)

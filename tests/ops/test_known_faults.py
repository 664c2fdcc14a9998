"""Mistakes that operator libraries are known to make, each with the right value."""

from concurrent.futures import ThreadPoolExecutor
from math import inf, nan

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opslib import (
    ConfigError,
    OutputInfo,
    PackError,
    QuantizationInfo,
    TensorInfo,
    ops,
    reference,
    testing,
)
from ..support.cl_samples import posing_as
from ..support.helpers import Quantized, described, floats, noise, python, run

LENGTHS = range(1, 66)
SIXTEEN = np.arange(1, 17).reshape(4, 4)


def image(plane, dtype=np.float32):
    """One row or a plane, as NHWC with one channel; or as OHWI weights."""
    return np.atleast_2d(np.array(plane, dtype))[None, :, :, None]


def quantized(dtype, scale=1, zero_point=0):
    return OutputInfo(dtype, QuantizationInfo(scale, zero_point))


def check_at_every_position(backend, op, src, expected, dst=None, rtol=0):
    """Each value takes each place in tensors of each length: vector bodies and tails differ."""
    (values,), (info,) = (side.values() for side in described(src=src))
    for length in LENGTHS:
        kernel = backend.configure(
            op, src=TensorInfo((length,), info.dtype, info.quantization), dst=dst
        )
        for shift in range(values.size):
            picks = (np.arange(length) + shift) % values.size
            assert_allclose(kernel(src=values[picks]), np.array(expected)[picks], rtol=rtol, atol=0)


@pytest.mark.parametrize(
    ("op", "plane", "expected"),
    [
        pytest.param(
            ops.Pool2d("avg", size=3, stride=2, ceil_mode=True, exclude_padding=False),
            SIXTEEN,
            [[6, 7.5], [12, 13.5]],
            id="overhang is not counted",
        ),
        pytest.param(
            ops.Pool2d("avg", size=3, padding=1, ceil_mode=True),
            [[1, 2], [3, 4]],
            [[2.5]],
            id="no window without input",
        ),
        pytest.param(
            ops.Pool2d("avg", size=(1, 2), padding=(0, (0, 1))),
            [1, 2, 3],
            [1.5, 3],
            id="one-sided padding excluded",
        ),
        pytest.param(
            ops.Pool2d("avg", size=(1, 2), padding=(0, (0, 1)), exclude_padding=False),
            [1, 2, 3],
            [1.5, 1.5],
            id="one-sided padding included",
        ),
        pytest.param(
            ops.Pool2d("max", size=(1, 2), padding=(0, 1)),
            [-3, -2, -1],
            [-3, -1],
            id="padding never wins",
        ),
        pytest.param(
            ops.Pool2d("max", size=2),
            np.full((2, 4), -inf),
            [-inf, -inf],
            id="maximum of minus infinity",
        ),
        pytest.param(
            ops.Pool2d("max", size=2),
            np.full((2, 2), -inf),
            [-inf],
            id="global maximum of minus infinity",
        ),
        pytest.param(
            ops.Pool2d("max", size=(1, 2), stride=1, padding=(0, 1), dilation=(1, 2)),
            [9, 1, 2, 3, 4],
            [1, 9, 3, 4, 3],
            id="clipping keeps dilated taps",
        ),
        *(
            pytest.param(
                ops.Pool2d(kind, size=2, activation=fused),
                plane,
                expected,
                id=f"NaN in {kind}, {fused}, {len(expected)}",
            )
            for kind in ("avg", "max")
            for fused in (None, "relu6")
            for plane, expected in [
                ([[5, nan], [5, 5]], [nan]),
                ([[5, nan, 5, 5], [5, 5, nan, 5]], [nan, nan]),
            ]
        ),
    ],
)
def test_pooling(backend, op, plane, expected):
    for channels in (1, 3, 8, 17, 65):
        src, wanted = (image(values).repeat(channels, axis=3) for values in (plane, expected))
        assert_array_equal(run(backend, op, src=src), wanted)


@pytest.mark.parametrize(
    ("op", "plane", "weights", "expected"),
    [
        pytest.param(
            ops.Conv2d(2, padding="same"),
            SIXTEEN,
            [[1]],
            [[1, 3], [9, 11]],
            id="same padding is never negative",
        ),
        pytest.param(
            ops.Conv2d(padding="same", dilation=2),
            [1, 2, 3, 4, 5],
            [1, 1, 1],
            [4, 6, 9, 6, 8],
            id="same padding counts dilation",
        ),
        pytest.param(
            ops.Conv2d(padding=1),
            [[2]],
            np.arange(1, 10).reshape(3, 3),
            [[10]],
            id="window larger than the image",
        ),
        pytest.param(
            ops.Conv2d(),
            [1, 1, 1, 1, inf],
            [1, 1, 1],
            [3, 3, inf],
            id="no zero lane meets infinity",
        ),
        pytest.param(
            ops.Conv2d(activation="relu"), [nan, -1], [1], [nan, 0], id="fused ReLU keeps NaN"
        ),
    ],
)
def test_convolution(backend, op, plane, weights, expected):
    assert_array_equal(run(backend, op, src=image(plane), weights=image(weights)), image(expected))
    depthwise = ops.Conv2d(**vars(op) | {"groups": 19})
    src, weights = image(plane).repeat(19, axis=3), image(weights).repeat(19, axis=0)
    assert_array_equal(
        run(backend, depthwise, src=src, weights=weights), image(expected).repeat(19, 3)
    )


def test_depth_multiplier_channel_order(backend):
    weights = np.float32([1, 2, 3, 4]).reshape(4, 1, 1, 1)
    result = run(backend, ops.Conv2d(groups=2), src=[[[[1, 10]]]], weights=weights)
    assert result.ravel().tolist() == [1, 2, 30, 40]


@pytest.mark.parametrize(
    ("lhs", "rhs", "expected"),
    [
        ([[2]], [[3]], [[6]]),
        (np.ones((2, 0)), np.ones((0, 3)), np.zeros((2, 3))),
        ([inf, 1], [0, 1], nan),
    ],
)
def test_products_ignore_the_old_output_and_skip_no_zero(backend, lhs, rhs, expected):
    arrays, infos = described(lhs=np.float32(lhs), rhs=np.float32(rhs))
    dst = np.full(np.shape(expected), 5 if np.isnan(expected).all() else nan, np.float32)
    backend.configure(ops.MatMul(), **infos).run_op(arrays, {"dst": dst})
    assert_array_equal(dst, expected)


def test_quantized_borders_hold_the_zero_point(backend):
    for channels, groups in ((1, 1), (9, 9)):
        src = Quantized(np.full((1, 2, 2, channels), -126), "int8", zero_point=-128)
        weights = Quantized(np.ones((channels, 3, 3, 1)), "int8")
        op = ops.Conv2d(padding=1, groups=groups)
        assert (run(backend, op, OutputInfo("int32"), src=src, weights=weights) == 8).all()
    src = Quantized([-126], "int8", zero_point=-128)
    assert run(backend, ops.Pad([(1, 1)]), src=src).tolist() == [-128, -126, -128]
    pool = ops.Pool2d("avg", size=3, stride=1, padding=1, exclude_padding=False)
    assert run(backend, pool, src=Quantized(image(136, int), "uint8", zero_point=100)) == 104


@pytest.mark.parametrize(
    ("lhs", "rhs", "expected"),
    [
        (Quantized([255, 255], "uint8"), Quantized([127, 127], "int8"), 64770),
        (Quantized([-128, -128], "int8"), Quantized([-128, -128], "int8"), 32768),
        (Quantized([3, 5], "uint8", 1, 2), Quantized([125, -128], "int8", 1, -26), -155),
        (Quantized([255] * 33025, "uint8"), Quantized([255] * 33025, "uint8"), 255 * 255 * 33025),
    ],
)
def test_integer_products_are_exact(backend, lhs, rhs, expected):
    assert run(backend, ops.MatMul(), OutputInfo("int32"), lhs=lhs, rhs=rhs) == expected


@pytest.mark.parametrize(
    ("lhs", "rhs", "message"),
    [
        (Quantized([32767] * 600, "int16"), Quantized([127] * 600, "int8"), "lhs must be"),
        (Quantized([255] * 33100, "uint8"), Quantized([255] * 33100, "uint8"), "overflow int32"),
    ],
)
def test_sums_that_could_overflow_are_refused(backend, lhs, rhs, message):
    with pytest.raises(ConfigError, match=message):
        run(backend, ops.MatMul(), OutputInfo("int32"), lhs=lhs, rhs=rhs)


def rescaled(backend, sums, factor, rounding):
    """Sums, given as the bias of a product of zeros, times a factor."""
    op = ops.FullyConnected(rounding=rounding)
    src, weights = Quantized([[0]], "int8", factor), Quantized(np.zeros((len(sums), 1)), "int8")
    return run(backend, op, quantized("int8"), src=src, weights=weights, bias=np.int32(sums))[
        0
    ].tolist()


@pytest.mark.parametrize("rounding", ["float", "double", "single"])
def test_rescaling_saturates_and_takes_any_factor(backend, rounding):
    hundred = Quantized([[100]], "uint8")
    op = ops.MatMul(rounding=rounding)
    assert run(backend, op, quantized("uint8", 0.2), lhs=hundred, rhs=hundred) == 255
    assert rescaled(backend, [3, -7], 4.6, rounding) == [14, -32]
    assert rescaled(backend, [0, 1], 300, rounding) == [0, 127]
    assert rescaled(backend, [2**30, 1], 2**-40, rounding) == [0, 0]
    assert rescaled(backend, [5, -100], 1, rounding) == [5, -100]
    assert rescaled(backend, [10**7, 0], 3e-6, rounding) == [30, 0]
    assert rescaled(backend, [2**31 - 1, -(2**31)], 1e30, rounding) == [127, -128]


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        ("double", [1, 1, 2, 2, 3, -1, -2, -3]),
        ("single", [0, 1, 1, 2, 3, 0, -1, -2]),
        ("float", [0, 0, 1, 2, 2, 0, -2, -2]),
    ],
)
def test_each_rounding_mode_has_its_own_ties(backend, rounding, expected):
    assert rescaled(backend, [1, 2, 5, 6, 10, -2, -6, -10] * 5, 0.25, rounding) == expected * 5


@pytest.mark.parametrize(
    ("op", "src", "dst", "expected"),
    [
        pytest.param(
            ops.Dequantize(),
            Quantized([127, -128], "int8", 0.5, -128),
            None,
            [127.5, 0],
            id="zero point subtracted wide",
        ),
        pytest.param(
            ops.Quantize(),
            [0.5, 1.5, 2.5, -0.5],
            quantized("int8", 1, 1),
            [1, 3, 3, 1],
            id="ties to even before the zero point",
        ),
        pytest.param(
            ops.Quantize(),
            [3e9, inf, -inf, -129, nan],
            quantized("int8", 1, 1),
            [127, 127, -128, -128, 1],
            id="clamp before converting",
        ),
        pytest.param(
            ops.Quantize(), [1.55, 0], quantized("int8", 0.1), [15, 0], id="divide by the scale"
        ),
        pytest.param(
            ops.Activation("relu6"),
            Quantized([-128, -10, 0, 127], "int8", 0.1, -10),
            None,
            [-10, -10, 0, 50],
            id="bounds are quantized",
        ),
        pytest.param(ops.Activation("relu"), [nan, -1], None, [nan, 0], id="ReLU keeps NaN"),
        pytest.param(ops.Activation("relu6"), [nan, 7], None, [nan, 6], id="ReLU6 keeps NaN"),
        pytest.param(ops.Activation("tanh"), [50, 90], None, [1, 1], id="large tanh"),
        pytest.param(ops.Activation("logistic"), [-110, 110], None, [0, 1], id="large logistic"),
        pytest.param(ops.Activation("softplus"), [100, inf], None, [100, inf], id="large softplus"),
        pytest.param(
            ops.Activation("gelu_tanh"), [-14, 20, inf], None, [0, 20, inf], id="large GELU"
        ),
        pytest.param(
            ops.Cast("float16"),
            [65519, 65520, 2**-24, 2049, 2051],
            None,
            [65504, inf, 2**-24, 2048, 2052],
            id="float16 rounds",
        ),
    ],
)
def test_exact_element_values(backend, op, src, dst, expected):
    check_at_every_position(backend, op, src, expected, dst)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        ("tanh", 1e-6, 1e-6),
        ("elu", -1e-8, -1e-8),
        ("logistic", -20, 2.0611536e-9),
        ("softplus", -20, 2.0611536e-9),
    ],
)
def test_nothing_cancels_near_zero(backend, function, x, expected):
    check_at_every_position(backend, ops.Activation(function), [x], [expected], rtol=1e-6)


def test_reductions_honour_the_outputs_quantization(backend):
    src = Quantized([10, 20, 33], "uint8", 0.5, 10)
    results = [
        run(backend, ops.Reduce(k), quantized("uint8", 0.25, 3), src=src) for k in ("mean", "sum")
    ]
    assert results == [25, 69]


@pytest.mark.parametrize("rows", [19, 2**23, 2**23 + 1])
@pytest.mark.parametrize(
    ("dtype", "code", "zero_point"),
    [("int8", -128, 127), ("int8", 127, -128), ("uint8", 0, 255), ("uint8", 255, 0)],
)
def test_means_of_extreme_codes_do_not_overflow(backend, dtype, code, zero_point, rows):
    src = Quantized(np.full((rows, 2), code, dtype), dtype, 0.5, zero_point)
    assert run(backend, ops.Reduce("mean", axes=0), src=src).tolist() == [code] * 2


def test_reductions_find_nan_and_the_first_of_equals(backend):
    for kind, src, expected in [
        ("max", [nan, nan, nan, 42], nan),
        ("argmax", [1, 7, 7], 1),
        ("argmax", [2, nan, 7], 1),
        ("argmax", [-0.0, 0.0], 0),
        ("argmin", [inf, inf], 0),
    ]:
        assert_array_equal(run(backend, ops.Reduce(kind), src=src), expected)
    for length in LENGTHS:
        rows = np.where(np.eye(length), np.float32(nan), np.float32(1))
        assert np.isnan(run(backend, ops.Reduce("max", axes=1), src=rows)).all()
        ties = np.triu(np.ones((length, length), np.float32))
        assert run(backend, ops.Reduce("argmax", axes=1), src=ties).tolist() == list(range(length))


@pytest.mark.parametrize(
    ("op", "src", "expected"),
    [
        (ops.Softmax(), Quantized([127, -128], "int8"), [127, -128]),
        (ops.Softmax(), [1000, 1001], [0.26894142, 0.73105858]),
        (ops.Softmax(), [-1000, -1001], [0.73105858, 0.26894142]),
        (ops.Softmax(), [-inf, -inf], [nan, nan]),
        (ops.Softmax(), [inf, 1, 2], [nan, nan, nan]),
        (ops.Softmax(log=True), [0, -200], [0, -200]),
        (ops.Softmax(0), np.zeros((2, 3), np.float32), np.full((2, 3), 0.5)),
        (ops.Softmax(-1), np.zeros((2, 1), np.float32), np.ones((2, 1))),
    ],
)
def test_softmax(backend, op, src, expected):
    assert_allclose(run(backend, op, src=src), expected, rtol=1e-6)


def test_masked_softmax_is_exact(backend):
    for length in LENGTHS:
        masks = np.where(np.eye(length), np.float32(0), np.float32(-inf))
        assert_array_equal(run(backend, ops.Softmax(), src=masks), np.eye(length))


def test_a_negative_beta_is_refused():
    with pytest.raises(ConfigError, match="beta must be a positive"):
        ops.Softmax(beta=-1)


def test_permute_counts_axes_as_numpy_does(backend):
    assert run(backend, ops.Permute((1, 2, 0)), src=noise(1, 2, 3)).shape == (2, 3, 1)


def test_sums_are_wider_than_their_elements(backend):
    assert run(backend, ops.Reduce("mean"), src=np.ones(70000, np.float16)) == 1
    assert run(backend, ops.Reduce("sum"), src=np.ones(4096, np.float16)) == 4096
    assert run(backend, ops.MatMul(), lhs=np.float16([300, 300]), rhs=np.float16([300, -300])) == 0
    tenths = np.full((1_000_000, 2), 0.1, np.float32)
    assert run(backend, ops.Reduce("sum", axes=0), src=tenths).tolist() == [100000, 100000]


def test_empty_axes(backend):
    empty = np.zeros((2, 0), np.float32)
    for kind, expected in (("sum", 0), ("prod", 1), ("mean", nan)):
        assert_array_equal(run(backend, ops.Reduce(kind, axes=1), src=empty), [expected] * 2)
    assert run(backend, ops.Reduce("max", axes=0), src=empty).shape == (0,)
    with pytest.raises(ConfigError, match="non-empty"):
        run(backend, ops.Reduce("max", axes=1), src=empty)


def test_mirror_padding(backend):
    for mode, expected in (("reflect", [3, 2, 1, 2, 3]), ("symmetric", [2, 1, 1, 2, 3])):
        assert run(backend, ops.Pad([(2, 0)], mode=mode), src=[1, 2, 3]).tolist() == expected
    with pytest.raises(ConfigError, match="at most 2"):
        run(backend, ops.Pad([(4, 0)], mode="reflect"), src=[1, 2, 3])


def test_strides_are_honoured_or_refused(backend):
    transposed, buffer = np.arange(6, dtype=np.float32).reshape(2, 3).T, np.zeros(12, np.float32)
    reshape = backend.configure(ops.Reshape(6), src=floats(3, 2))
    assert reshape(src=transposed).tolist() == [0, 3, 1, 4, 2, 5]
    for src, dst in ((transposed, buffer[:6]), (transposed.copy(), buffer[::2])):
        with pytest.raises(PackError, match="C-contiguous"):
            reshape.run_op({"src": src, "dst": dst})
    assert not buffer.any()


def test_overlaps_are_refused_before_writing(backend):
    a = np.float32([[1, 2], [3, 4]])
    matmul = backend.configure(ops.MatMul(), lhs=floats(2, 2), rhs=floats(2, 2))
    double = backend.configure(ops.Activation("linear", alpha=2), src=floats(3))
    for kernel, pack in [
        (matmul, {"lhs": a, "rhs": a, "dst": a}),
        (double, {"src": a.ravel()[:3], "dst": a.ravel()[1:]}),
    ]:
        with pytest.raises(PackError, match="overlaps"):
            kernel.run_op(pack)
    assert a.tolist() == [[1, 2], [3, 4]]


def test_raw_weights_are_read_afresh(backend):
    arrays, infos = described(src=[[2, 3]], weights=[[1, 1]])
    kernel = backend.configure(ops.FullyConnected(), **infos)
    assert kernel(arrays) == 5
    arrays["weights"][:] = [10, 0]
    assert kernel(arrays) == 20


def test_eight_threads_share_one_kernel(backend):
    conv = backend.configure(
        ops.Conv2d(padding=1), src=floats(1, 20, 20, 16), weights=floats(24, 3, 3, 16)
    )
    packs = [
        {"src": noise(1, 20, 20, 16, seed=n), "weights": noise(24, 3, 3, 16, seed=n)}
        for n in range(8)
    ]
    serial = [conv(pack) for pack in packs]
    with ThreadPoolExecutor(8) as threads:
        assert_array_equal(list(threads.map(conv, packs * 30)), serial * 30)


def test_refusals_do_not_depend_on_assertions():
    code = """
        from opslib import ConfigError, TensorInfo, cpu, ops
        infos = {"src": TensorInfo((2,), "float32")}
        print(cpu.validate(ops.Softmax(3), **infos).reason)
        try:
            cpu.configure(ops.Softmax(3), **infos)
        except ConfigError as error:
            print(error)
    """
    message = "Softmax: src must be a tensor with an axis 3, got TensorInfo((2,), 'float32')"
    assert python(code, PYTHONOPTIMIZE=1).splitlines() == [message] * 2


def test_quantizing_divides_exactly_at_every_tie(backend):
    rng = np.random.default_rng(0)
    for scale in np.float32([0.1, 0.25, 3e-38, 2e37, *np.exp(rng.uniform(-20, 20, 20))]):
        with np.errstate(over="ignore"):
            ties = np.arange(-140.5, 140, dtype=np.float32) * scale
            near = (ties.view(np.int32) + np.arange(-6, 7, dtype=np.int32)[:, None]).view("f4")
            far = np.outer([-scale, scale], np.geomspace(1e2, 1e9, 4000)).astype(np.float32)
        # Alone among zeros, so that no neighbour sends its vector down the slow path.
        src = np.zeros((near.size + far.size, 67), np.float32)
        src[:, 0] = np.concatenate([near.ravel(), far.ravel()])
        dst = OutputInfo("int8", QuantizationInfo(scale, rng.integers(-128, 128)))
        expected = reference.run(ops.Quantize(), {"src": src}, dst=dst)["dst"]
        np.testing.assert_array_equal(run(backend, ops.Quantize(), dst, src=src), expected)


@pytest.mark.parametrize("source", ["uint8", "int8"])
@pytest.mark.parametrize("target", ["uint8", "int8"])
def test_requantizing_is_exact_for_every_code(backend, source, target):
    rng = np.random.default_rng(0)

    def zero_point(dtype):
        return np.iinfo(dtype).min + rng.integers(256)

    for ratio in [0.5, 1, 1.5, 1e-9, 3.999, *np.exp(rng.uniform(-7, 2, 300))]:
        src = Quantized(np.arange(300).astype(source), source, 0.03 * ratio, zero_point(source))
        dst = OutputInfo(target, QuantizationInfo(0.03, zero_point(target)))
        expected = reference.run(ops.Quantize(), {"src": src.array}, src=src.info, dst=dst)["dst"]
        np.testing.assert_array_equal(run(backend, ops.Quantize(), dst, src=src), expected)


def test_the_log_probability_of_a_near_certainty_is_not_zero(backend):
    op, x = ops.Softmax(log=True), np.float32([0, -60])
    for result in (run(backend, op, src=x), reference.run(op, {"src": x})["dst"]):
        assert_allclose(result, [-np.exp(-60.0), -60], rtol=1e-4)


@pytest.mark.parametrize("terms", [98, 196, 784])
def test_a_mean_breaks_ties_to_even(backend, terms):
    lower = np.arange(0x3C00, 0x4000, dtype=np.uint16)
    pairs = np.stack([lower, lower + 1], axis=1).view(np.float16)
    means = run(backend, ops.Reduce("mean", axes=1), src=pairs.repeat(terms // 2, axis=1))
    assert_array_equal(means.view(np.uint16), lower + lower % 2)


def test_the_mean_of_a_constant_is_that_constant_without_float64(cl_backend):
    backend = posing_as(cl_backend, has_float64=False)
    assert run(backend, ops.Reduce("mean"), src=np.ones(41, np.float32)) == 1


@pytest.mark.parametrize("shape", [(3, 40), (9, 40), (1, 40), (40, 1)])
@pytest.mark.parametrize("axes", [0, 1])
def test_a_sum_of_negative_zeros_is_positive(backend, shape, axes):
    sums = run(backend, ops.Reduce("sum", axes=axes), src=np.full(shape, -0.0, np.float32))
    assert not np.signbit(sums).any()


@pytest.mark.parametrize(
    "activation", ["gelu", "gelu_tanh", "hard_swish", "swish", ops.Activation("swish", alpha=-2)]
)
def test_the_tolerance_of_a_sum_covers_the_trough_of_its_activation(activation):
    # The terms cancel, so each sum may lie anywhere from -2 to 2.
    inputs = {"src": np.float32([[2**18, -(2**18)]]), "weights": np.float32([[1, 1]])}
    case = testing.Case(ops.FullyConnected(activation), inputs)
    op = ops.Activation(activation) if isinstance(activation, str) else activation
    lowest = reference.run(op, {"src": np.linspace(-2, 2, 4001, dtype=np.float32)})["dst"].min()
    testing.check_outputs(case, np.float32([[lowest]]))
    with pytest.raises(AssertionError):
        testing.check_outputs(case, np.float32([[1.001 * lowest]]))

"""What ONNX Runtime's quantizer writes, in each of its modes, gives ONNX Runtime's results."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from opslib import cpu, interop
from ..support.helpers import noise
from ..support.onnx_models import parsed, result_of, run_in_onnxruntime

BODY = """c = Conv<pads=[1, 1, 1, 1]>(x, w, b) r = Relu(c) u = Resize(r, , twice)
    p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(u) h = Where(mask, p, c) e = Pad(h, widths)
    m = MatMul(e, v) s, t = Split<axis=1>(m) j = Add(s, t) n = Transpose<perm=[0, 1, 3, 2]>(j)
    g = Gather<axis=2>(n, rows) f = Flatten(g) y = Gemm<alpha=0.5>(f, d, b)"""
WEIGHTS = {
    "w": noise(4, 4, 3, 3) / 4 + 0.1,
    "b": noise(4),
    "v": noise(7, 5) / 2 + 0.2,
    "d": noise(24, 4),
    "twice": np.float32([1, 1, 2, 2]),
    "mask": noise(6) > 0,
    "widths": np.int64([0, 0, 0, 1, 0, 0, 0, 0]),
    "rows": np.int64([4, 0]),
}
BYTES = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
OPERATORS = {"quant_format": QuantFormat.QOperator}

# Without VNNI, ONNX Runtime's products of signed weights saturate unless their range is reduced.
MODES = {
    "pairs": {},
    "pairs per channel": {"per_channel": True, "reduce_range": True},
    "unsigned pairs per channel": {"per_channel": True, **BYTES},
    "16 bits": {"activation_type": QuantType.QInt16, "weight_type": QuantType.QInt16},
    "4-bit weights": {"weight_type": QuantType.QInt4, "per_channel": True},
    "contrib pairs": {"extra_options": {"UseQDQContribOps": True}, "per_channel": True},
    "pairs on weights": {"extra_options": {"AddQDQPairToWeight": True, "QuantizeBias": False}},
    "operators": {**OPERATORS, **BYTES},
    "signed operators": {**OPERATORS, "per_channel": True, "reduce_range": True},
    "operators per channel": {**OPERATORS, **BYTES, "per_channel": True, "reduce_range": True},
    "forced operators": {**OPERATORS, **BYTES, "extra_options": {"ForceQuantizeNoInputCheck": 1}},
    "dynamic": {"weight_type": QuantType.QInt8, "reduce_range": True},
    "dynamic per channel": {"weight_type": QuantType.QUInt8, "per_channel": True},
}


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_runs(tmp_path, mode):
    # Unless it is forced, the quantizer fails on a Where between quantized operators.
    lacks_where = "operators" in mode and "forced" not in mode
    body = BODY.replace("Where(mask, p, c)", "Mul(p, c)") if lacks_where else BODY
    model = parsed(f"g (float[1, 4, 6, 6] x) => (float[1, 4] y) {{ {body} }}", 17, **WEIGHTS)
    for node in model.graph.node:
        node.name = node.output[0]
    source, path, x = tmp_path / "float.onnx", tmp_path / "model.onnx", noise(1, 4, 6, 6)
    onnx.save(model, source)
    if mode.startswith("dynamic"):
        quantization.quantize_dynamic(source, path, **MODES[mode])
    else:
        reader = SimpleNamespace(get_next=partial(next, iter([{"x": x}]), None))
        quantization.quantize_static(source, path, reader, **MODES[mode])
    (expected,) = run_in_onnxruntime(path, [x])
    # Either runtime may round a tie its own way.
    assert_allclose(interop.load(path).bind(cpu)(x)[0], expected, atol=np.ptp(expected) * 2 / 255)


@pytest.mark.parametrize(
    "body",
    [
        "y = com.microsoft.QGemm<transB=1>(x, one, z, w, s, zeros, b, t, z)",
        "a = Unsqueeze(x, cell) v = Unsqueeze(w, cell) "
        "c = QLinearConv(a, one, z, v, s, zeros, t, z, b) y = Flatten(c)",
    ],
)
def test_each_channel_may_have_its_own_zero_point(body):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(0, 256, (n, 9), np.uint8) for n in (5, 3))
    zeros, bias, scales = np.uint8([0, 131, 255]), np.int32([70, -9000, 5]), np.float32([1, 2, 4])
    constants = {"one": np.float32(1), "t": np.float32(1024), "z": np.uint8(120), "cell": [2, 3]}
    sums = (np.int64(x) - 120) @ (np.int64(w).T - zeros) + bias
    y = result_of(body, {"x": x}, w=w, s=scales, zeros=zeros, b=bias, **constants)
    assert_array_equal(y, np.clip(np.rint(sums * scales / 1024) + 120, 0, 255))


@pytest.mark.parametrize("sizes", [[1, 2, 7, 9], [2, 3, 4, 9]])
def test_a_linear_resize_rounds_codes_once(sizes):
    x = np.random.default_rng(0).integers(0, 256, (1, 2, 4, 5), np.uint8)
    body = 'y = Resize<mode="linear">(x, , , sizes)'
    y, real = (result_of(body, {"x": v}, sizes=sizes) for v in (x, np.float32(x)))
    assert y.dtype == np.uint8
    assert abs(y - real).max() < 0.501

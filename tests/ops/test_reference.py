"""The reference against outside implementations, so that it cannot share a mistake with us."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from benchmarks.case import Case as PeerCase
from benchmarks.peers import litert
from benchmarks.peers.onnx_model import OnnxModel
from benchmarks.peers.onnx_runtime import session_for
from opslib import OutputInfo, QuantizationInfo, TensorInfo, ops, testing
from opslib.testing._families.products import window_geometry

OPERATORS = [
    ops.Activation,
    ops.Binary,
    ops.Conv2d,
    ops.Flatten,
    ops.FullyConnected,
    ops.MatMul,
    ops.Pad,
    ops.Permute,
    ops.Pool2d,
    ops.Quantize,
    ops.Reduce,
    ops.Reshape,
    ops.Softmax,
]


def with_explicit_padding(case):
    """ONNX Runtime has no "same" padding with a dilation; this works it out on its own."""
    if getattr(case.op, "padding", None) != "same" or case.op.dilation == (1, 1):
        return case.op
    spatial = slice(1, 3) if case.op.layout == "nhwc" else slice(2, 4)
    taps = getattr(case.op, "size", None) or case.infos["weights"].shape[spatial]
    axes = zip(
        case.infos["src"].shape[spatial], taps, case.op.stride, case.op.dilation, strict=True
    )
    totals = [max(0, (n - 1) // s * s + d * (k - 1) + 1 - n) for n, k, s, d in axes]
    return replace(case.op, padding=[(total // 2, total - total // 2) for total in totals])


def suits_onnx_runtime(op, infos):
    if isinstance(op, ops.Pool2d) and op.size:
        # It takes no padding as wide as the taps, and lets "same" padding go negative.
        if op.padding == "same":
            return not op.ceil_mode and all(np.less_equal(op.stride, op.size))
        return all(np.max(op.padding, axis=1) < op.size)
    return all(info.size for info in infos.values()) and all(info.ndim for info in infos.values())


def before_activation(op, inputs):
    bare = replace(op, activation=None) if hasattr(op, "activation") else op
    return np.nan_to_num(testing.Case(bare, inputs).expected["dst"], posinf=0, neginf=0)


@pytest.mark.slow
@pytest.mark.parametrize("operator", OPERATORS)
@settings(max_examples=max(100, settings().max_examples))
@given(data=st.data())
def test_against_onnx_runtime(operator, data):
    drawn = data.draw(testing.cases(operator, dtypes=["float32"]))
    if operator is ops.FullyConnected:
        # ONNX cannot mix float types, and widening the weights changes no value.
        drawn = testing.Case(drawn.op, {s: x.astype("f") for s, x in drawn.inputs.items()})
    op = with_explicit_padding(drawn)
    assume(suits_onnx_runtime(op, drawn.infos))
    # Libraries differ on NaN and the infinities, so those have tests of their own.
    inputs = {
        s: np.nan_to_num(x, nan=2, posinf=3, neginf=-3).clip(-9, 9) for s, x in drawn.inputs.items()
    }
    expected = testing.Case(drawn.op, inputs, **drawn.infos).expected["dst"]
    assume(np.isfinite(expected).all())
    model = OnnxModel(PeerCase("", op, drawn.infos, given=inputs))
    # Its fusion of a transpose into a product with a vector gives wrong results.
    (answer,) = session_for(model, threads=1, optimized=False).run(None, model.feeds)
    theirs = model.in_case_layout(answer)
    assert theirs.shape == expected.shape
    if expected.dtype.kind == "f":
        largest = max(1, abs(expected).max(), abs(before_activation(drawn.op, inputs)).max())
        np.testing.assert_allclose(theirs, expected, rtol=1e-4, atol=2e-5 * largest)
    else:
        np.testing.assert_array_equal(theirs, expected)


@st.composite
def int8_convolutions(draw):
    plane, window, geometry = window_geometry(draw)
    plane = [n + d * (k - 1) for n, k, d in zip(plane, window, geometry["dilation"], strict=True)]
    geometry["padding"] = draw(st.sampled_from(["same", "valid"]))
    channels, each = draw(st.integers(1, 19)), draw(st.integers(1, 3))
    groups = draw(st.sampled_from([1, channels]))
    filters, depth = channels * each, channels // groups
    per_channel = draw(testing.quantizations("int8", (filters,), 0))
    src, dst = draw(testing.quantizations("int8")), draw(testing.quantizations("int8"))
    typical_sum = 5000 * np.sqrt(depth * np.prod(window)) * src.scale * per_channel.scale[0]
    activation = draw(st.sampled_from([None, "relu", "relu6"]))
    infos = {
        "src": TensorInfo((1, *plane, channels), "int8", src),
        "weights": TensorInfo(
            (filters, *window, depth), "int8", QuantizationInfo(per_channel.scale, 0, 0)
        ),
        "bias": TensorInfo((filters,), "int32"),
        "dst": OutputInfo(
            "int8", QuantizationInfo(typical_sum / draw(st.integers(20, 2000)), dst.zero_point)
        ),
    }
    op = ops.Conv2d(groups=groups, activation=activation, rounding="double", **geometry)
    return PeerCase("", op, infos, constants=("weights", "bias"))


@pytest.mark.slow
@settings(max_examples=max(40, settings().max_examples))
@given(case=int8_convolutions())
def test_double_rounding_equals_litert_bit_for_bit(backend, case):
    (theirs,) = litert.entries(case, threads=1, reference_kernels=True)
    theirs.run()
    np.testing.assert_array_equal(case.expected["dst"], theirs.answer())
    np.testing.assert_array_equal(
        backend.configure(case.op, **case.infos)(case.inputs), theirs.answer()
    )

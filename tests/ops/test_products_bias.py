"""A sum plus its bias may need 33 bits, and still gives the right result."""

import numpy as np
import pytest

from opslib import OutputInfo, QuantizationInfo, TensorInfo, ops, testing
from ..support.helpers import Quantized, run

EXTREMES = [2**31 - 1, -(2**31), 2**31 - 9000, -(2**31) + 9000, 2**30, -77, 0, 2**31 - 2**22]


def test_a_total_just_beyond_int32(backend):
    tensors = {
        "src": Quantized([[100]], "int8", 1e-4),
        "weights": Quantized([[100], [-100]], "int8", 1e-5),
        "bias": np.int32([2**31 - 1, -(2**31)]),
    }
    dense, dst = ops.FullyConnected(), OutputInfo("int8", QuantizationInfo(0.05))
    assert run(backend, dense, dst, **tensors).tolist() == [[43, -43]]
    assert run(backend, dense, OutputInfo("int32"), **tensors).tolist() == [[2**31 - 1, -(2**31)]]


ROUTES = {
    "dense": (ops.FullyConnected, {}, (3, 33000), (8, 33000)),
    "one row": (ops.FullyConnected, {}, (1, 300), (8, 300)),
    "winograd": (ops.Conv2d, {"padding": 1}, (1, 12, 12, 32), (32, 3, 3, 32)),
    "depthwise": (ops.Conv2d, {"groups": 16, "padding": 1}, (1, 5, 5, 16), (16, 3, 3, 1)),
    "grouped": (ops.Conv2d, {"groups": 2, "layout": "nchw"}, (1, 8, 4, 4), (8, 4, 2, 2)),
    "transposed": (ops.ConvTranspose2d, {"stride": 3}, (1, 3, 3, 8), (8, 2, 2, 8)),
}
ENDS = {
    "saturating": (1e-3, {}),
    "in range": (2**-25, {}),
    "single": (2**-25, {"rounding": "single"}),
    "double": (2**-25, {"rounding": "double"}),
    "tanh": (2**-25, {"activation": ops.Activation("tanh", alpha=100, beta=0.01)}),
    "int32": (None, {}),
}


@pytest.mark.parametrize(
    ("route", "end"),
    [(r, e) for r in ROUTES for e in ENDS if r == "dense" or e in ("saturating", "in range")],
)
def test_every_route_to_an_integer_product(backend, route, end):
    (kind, settings, src_shape, weights_shape), (multiplier, more) = ROUTES[route], ENDS[end]
    rng, filters = np.random.default_rng(0), weights_shape[0]
    # Each filter pushes its sums the same way as its bias does.
    bias = np.resize(np.int32(EXTREMES), filters)
    weights = np.where(bias > 0, 255, 0).astype(np.uint8).repeat(np.prod(weights_shape[1:]))
    inputs = {
        "src": rng.integers(200, 256, src_shape, np.uint8),
        "weights": weights.reshape(weights_shape),
        "bias": bias,
    }
    case = testing.Case(
        kind(**settings, **more),
        inputs,
        src=TensorInfo.of(inputs["src"], QuantizationInfo(multiplier or 1)),
        weights=TensorInfo.of(inputs["weights"], QuantizationInfo(1, 128)),
        dst=OutputInfo("int8", QuantizationInfo(1)) if multiplier else OutputInfo("int32"),
    )
    result = backend.configure(case.op, **case.infos)(case.inputs)
    testing.check_outputs(case, {"dst": result})
    assert result.min() < -50
    assert result.max() > 50

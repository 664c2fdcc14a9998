"""TFLite's softmax and normalization operators."""

import numpy as np

from opslib import ops
from opslib._core.tensor_info import INT16
from .._ir.forms import cast
from .._ir.values import Value, apply
from .call import Call, Converter
from .quantization import dequantized


def _softmax(call: Call) -> Value:
    x, beta = call[0], call.options["beta"]
    if beta > 0 and x.dtype != INT16:
        return call.apply(ops.Softmax(beta=beta), x)
    real = dequantized(x)
    result = apply(ops.Softmax(beta=abs(beta) or 1), real if beta > 0 else real * np.sign(beta))
    return call.apply(ops.Quantize(), result) if x.info.quantization else cast(result, x.dtype)


def _local_response(call: Call) -> Value:
    size = 2 * call.options["radius"] + 1
    alpha, beta, bias = (call.options[name] for name in ("alpha", "beta", "bias"))
    return apply(ops.LocalResponseNorm(size, alpha=alpha * size, beta=beta, bias=bias), call[0])


CONVERTERS: dict[str, Converter] = {
    "L2_NORMALIZATION": lambda call: call.apply(ops.L2Normalize(), call[0]),
    "LOCAL_RESPONSE_NORMALIZATION": _local_response,
    "LOG_SOFTMAX": lambda call: call.apply(ops.Softmax(log=True), call[0]),
    "SOFTMAX": _softmax,
}

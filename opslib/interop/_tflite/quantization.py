"""TFLite's conversions between real numbers and codes."""

import numpy as np
from numpy.typing import ArrayLike

from opslib import ops
from opslib._core.tensor_info import FLOAT32, INT8, INT32, INT64, UINT8, QuantizationInfo, kind_of
from opslib._errors import ModelError
from .._ir.forms import cast, quantized_as, wrapping_cast
from .._ir.values import Value, apply
from .call import Call, Converter, Tensor


def dequantized(x: Value) -> Value:
    if kind_of(x.dtype) == "f":
        return cast(x, FLOAT32)
    if not x.info.quantization:
        raise ModelError(f"{x.dtype} without a scale stands for no real numbers")
    return apply(ops.Dequantize(), x)


def signed_weights(weights: Value) -> Value:
    """Dynamic-range weights are signed and symmetric, even where an old file calls them uint8."""
    quantization = weights.info.quantization
    if quantization and np.any(quantization.zero_point):
        raise ModelError(f"weights for floats must have the zero point 0, got {quantization}")
    if weights.dtype == UINT8:
        weights = quantized_as(wrapping_cast(quantized_as(weights, None), INT8), quantization)
    return weights


def real_weights(weights: Value) -> Value:
    return dequantized(signed_weights(weights))


def per_tensor(scaling: QuantizationInfo | None, what: str) -> tuple[float, int]:
    if scaling is None or isinstance(scaling.scale, tuple) or isinstance(scaling.zero_point, tuple):
        raise ModelError(f"{what} must have a single scale, got {scaling}")
    return scaling.scale, scaling.zero_point


def requantized(x: Value, scale: ArrayLike, output: Tensor) -> Value:
    """Quantizes ``x * scale`` for ``output``, where ``x`` holds integers too wide for float32."""
    step, zero_point = per_tensor(output.scaling, "the output")
    # This is fixed point, with as many fraction bits as int64 allows. Whatever the limit cuts
    # off would saturate the output anyway.
    bits = 8 * output.dtype.itemsize
    ratio, shift = np.minimum(np.asarray(scale, np.float64) / step, 2.0**bits), 61 - bits
    limit = np.ceil(np.minimum(2.0**bits / ratio, 2.0**62))
    clamped = cast(x, INT64).combined("min", limit).combined("max", -limit)
    fixed = clamped * np.rint(ratio * 2**shift)
    codes = (fixed + 2 ** (shift - 1)).combined("shift_right", shift) + zero_point
    return quantized_as(cast(codes, output.dtype), output.quantization)


def _quantize(call: Call) -> Value:
    x = call[0]
    if x.dtype.kind not in "iu" or INT32 not in (x.dtype, call.dst.dtype):
        return call.apply(ops.Quantize(), x)
    scale, zero_point = per_tensor(call.scaling(0), "the input")
    return requantized(cast(quantized_as(x, None), INT64) - zero_point, scale, call.outputs[0])


CONVERTERS: dict[str, Converter] = {
    "DENSIFY": lambda call: call[0],
    "DEQUANTIZE": lambda call: dequantized(call[0]),
    "QUANTIZE": _quantize,
}

"""ONNX's Fourier transforms."""

import numpy as np

from opslib import ops
from opslib._errors import ModelError
from .._ir import forms
from .._ir.values import Value, apply, constant
from ._call import Call, Converter
from ._tensors import dtype_of


def _dft(call: Call) -> Value:
    flags = {name: call.flag(name) for name in ("inverse", "onesided")}
    return apply(ops.Fft(call.number(2, "axis", -2), length=call.number(1), **flags), call[0])


def _stft(call: Call) -> Value:
    x, window = call.ranked(0, 2, 3), call.optional(2)
    length = call.number(3, "", window and window.info.size)
    op = ops.Stft(length, call.number(1), onesided=call.flag("onesided"))
    # PyTorch's exporter leaves out the last axis of a real signal.
    return apply(op, forms.unsqueeze(x, [2]) if x.ndim == 2 else x, window=window)


def _mel_weights(call: Call) -> Value:
    bands, length, rate, *edges = (forms.reshape(x, ()).data.item() for x in call.operands)
    if not (0 < bands < 2**12 and 0 < length < 2**16 and 0 <= edges[0] <= edges[1] <= rate / 2 > 0):
        raise ModelError("its counts must be positive and moderate, and its edges below rate / 2")
    low, high = 2595 * np.log10(1 + np.array(edges) / 700)
    hertz = 700 * (10 ** ((low + np.arange(bands + 2) * (high - low) / (bands + 2)) / 2595) - 1)
    corners, bins = (length + 1) * hertz // rate, np.arange(length // 2 + 1)[:, None]
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    slopes = (
        (bins - left) / np.maximum(peak - left, 1),
        (right - bins) / np.maximum(right - peak, 1),
    )
    weights = np.where(bins == peak, 1, np.minimum(*slopes).clip(0))
    return constant(weights, dtype_of(call.get("output_datatype")))


CONVERTERS: dict[str, Converter] = {"DFT": _dft, "MelWeightMatrix": _mel_weights, "STFT": _stft}

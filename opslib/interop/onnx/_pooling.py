"""ONNX's pooling operators."""

from functools import partial
from typing import Any

from opslib import ops
from opslib._core.tensor_info import kind_of
from .._ir import forms
from .._ir.forms import through_nhwc
from .._ir.values import Value, apply
from ._call import Call, Converter, counted
from ._reductions import reduced
from ._windows import in_plane, padded_window, pads_to_same


def _pool(kind: Any, call: Call) -> Value:
    # storage_order affects only MaxPool's second output, the indices, which is not supported.
    call.ignore("storage_order")

    def layer(images: Value) -> Value:
        taps = counted("kernel_shape", call.get("kernel_shape"), call[0].ndim - 2)
        op = ops.Pool2d(
            kind,
            size=in_plane(taps, 1),
            ceil_mode=call.flag("ceil_mode") and not pads_to_same(call),
            exclude_padding=not call.flag("count_include_pad"),
            **padded_window(call, images, taps),
        )
        if kind_of(images.dtype) == "f":
            return apply(op, images)
        return forms.quantized_as(apply(op, forms.quantized_as(images, forms.AS_STORED)), None)

    return through_nhwc(layer, call[0])


CONVERTERS: dict[str, Converter] = {
    "AveragePool": partial(_pool, "avg"),
    "GlobalAveragePool": lambda call: reduced("mean", call[0], range(2, call[0].ndim)),
    "GlobalMaxPool": lambda call: reduced("max", call[0], range(2, call[0].ndim)),
    "MaxPool": partial(_pool, "max"),
}

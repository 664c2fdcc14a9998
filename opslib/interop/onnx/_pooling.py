"""ONNX's pooling operators."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from opslib import ops
from opslib._core.sizes import size_max
from opslib._core.tensor_info import INT64, kind_of
from opslib._errors import ModelError
from .._ir import forms
from .._ir.forms import reshape, through_nhwc
from .._ir.values import Value, apply, apply_all, constant
from ._call import Call, Converter, counted, in_float32
from ._reductions import reduced
from ._windows import in_plane, padded_window, pads_to_same, per_axis


def _window(call: Call, images: Value) -> dict[str, Any]:
    taps = counted("kernel_shape", call.get("kernel_shape"), call[0].ndim - 2)
    ceil_mode = call.flag("ceil_mode") and not pads_to_same(call)
    return {"size": in_plane(taps, 1), "ceil_mode": ceil_mode, **padded_window(call, images, taps)}


def _comparable(x: Value) -> Value:
    return x if kind_of(x.dtype) == "f" else forms.quantized_as(x, forms.AS_STORED)


def _pool(kind: Any, call: Call) -> Value:
    def layer(images: Value) -> Value:
        family = ops.Pool3d if images.ndim == 5 else ops.Pool2d
        op = family(
            kind, exclude_padding=not call.flag("count_include_pad"), **_window(call, images)
        )
        if (
            images.ndim == 5
            and op.ceil_mode
            and not op.exclude_padding
            and op.dilation != (1, 1, 1)
        ):
            raise ModelError("ONNX and ONNX Runtime count the cells of such windows differently")
        return forms.quantized_as(apply(op, _comparable(images)), None)

    return through_nhwc(layer, call[0])


def _max_pool(call: Call) -> Value | list[Value]:
    is_by_columns = call.flag("storage_order")
    if not any(call.outputs[1:]):
        return _pool("max", call)
    x = call.ranked(0, 3, 4)
    images = forms.channels_last(forms.as_planes(x))
    results = apply_all(ops.ArgMaxPool2d(**_window(call, images)), src=_comparable(images))
    best, cells = (forms.squeeze(forms.channels_first(y), [2] * (4 - x.ndim)) for y in results)
    (_, height, width, _), cells = images.shape, forms.cast(cells, INT64)
    cells = cells.combined("mod", width) * height + cells / width if is_by_columns else cells
    # ONNX's indices count through the whole tensor, and opslib's within a plane.
    starts = forms.counting(x.shape[0] * x.shape[1]) * (height * width)
    return [
        forms.quantized_as(best, None),
        cells + reshape(starts, (*x.shape[:2], *[1] * (x.ndim - 2))),
    ]


def _max_unpool(call: Call) -> Value:
    x, taps = call.ranked(0, 3), call.get("kernel_shape")
    rank, pads = len(counted("kernel_shape", taps, x.ndim - 2)), per_axis(call, "pads", 0, each=2)
    axes = zip(
        x.shape[2:], per_axis(call, "strides", 1), taps, pads[:rank], pads[rank:], strict=True
    )
    natural = [*x.shape[:2], *((n - 1) * step + size - a - b for n, step, size, a, b in axes)]
    shape = counted("output_shape", call.setting(2, "", natural), x.ndim)
    zeros = forms.filled((math.prod(shape),), constant(0, x.dtype))
    indices, updates = (reshape(y, (x.info.size,)) for y in (call[1], x))
    return reshape(
        apply(ops.ScatterElements(out_of_range="error"), zeros, indices=indices, updates=updates),
        shape,
    )


def _norms(add_up: Callable[[Call, Value], Value], call: Call) -> Value:
    if (power := call.get("p")) < 1:
        raise ModelError(f"p must be at least 1, got {power}")
    return add_up(call, forms.activate("abs", call[0]).combined("pow", power)).combined(
        "pow", 1 / power
    )


def _window_sums(call: Call, x: Value) -> Value:
    """Zeros are added where the last window overhangs, so that all windows have one size."""

    def layer(images: Value) -> Value:
        family, window = ops.Pool3d if images.ndim == 5 else ops.Pool2d, _window(call, images)
        axes = family("avg", **window)._axes(images.info)
        ends = [(x.before, size_max(x.start(x.outputs - 1) + x.reach - x.size, 0)) for x in axes]
        window.update(padding=0, ceil_mode=False)
        op = family("avg", **window)
        return apply(op, apply(ops.Pad([(0, 0), *ends, (0, 0)]), images)) * math.prod(
            window["size"]
        )

    return through_nhwc(layer, x)


def _global(kind: str, call: Call, x: Value | None = None) -> Value:
    return reduced(kind, x or call[0], range(2, call[0].ndim))


CONVERTERS: dict[str, Converter] = {
    "AveragePool": partial(_pool, "avg"),
    "GlobalAveragePool": partial(_global, "mean"),
    "GlobalLpPool": partial(in_float32, partial(_norms, partial(_global, "sum"))),
    "GlobalMaxPool": partial(_global, "max"),
    "LpPool": partial(in_float32, partial(_norms, _window_sums)),
    "MaxPool": _max_pool,
    "MaxUnpool": _max_unpool,
}

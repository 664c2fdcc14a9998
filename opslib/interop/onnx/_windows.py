"""The sliding-window attributes that ONNX's convolutions and pools share."""

from collections.abc import Sequence
from typing import Any

from opslib._core.arrays import ceil_div
from opslib._core.sizes import size_max
from opslib._errors import ModelError
from .._ir.values import Value
from ._call import Call, counted


def in_plane(values: Sequence[Any] | None, default: Any) -> tuple[Any, ...]:
    """Extends per-axis values to (height, width), treating 1-D data as an image of height 1."""
    return (default, default, *(values or ()))[-max(len(values or ()), 2) :]


def per_axis(call: Call, name: str, default: int, each: int = 1) -> Sequence[int]:
    """Returns an attribute with ``each`` numbers per spatial axis, none below ``default``."""
    count = each * (call.ranked(0, 3).ndim - 2)
    values = counted(name, call.get(name) or [default] * count, count)
    if min(values) < default:
        raise ModelError(f"{name} must be at least {default}, got {values}")
    return values


def _auto_pad(call: Call) -> str:
    return call.choice("auto_pad", ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")) or "NOTSET"


def split_padding(total: int, call: Call) -> tuple[int, int]:
    lesser = total // 2
    upper = _auto_pad(call) == "SAME_UPPER"
    return (lesser, total - lesser) if upper else (total - lesser, lesser)


def explicit_window(call: Call, taps: Sequence[int]) -> tuple[dict[str, Any], list[int]]:
    """Returns a window's stride, dilation and stated padding, and its size once dilated."""
    stride, dilation = (in_plane(per_axis(call, name, 1), 1) for name in ("strides", "dilations"))
    if list(taps) != (stated := call.get("kernel_shape") or list(taps)):
        raise ModelError(f"kernel_shape is {stated}, but the weights have {list(taps)}")
    pads = per_axis(call, "pads", 0, each=2)
    if any(pads) and _auto_pad(call) != "NOTSET":
        raise ModelError("pads cannot be given together with auto_pad")
    ends = in_plane(pads[: len(pads) // 2], 0), in_plane(pads[len(pads) // 2 :], 0)
    extents = [d * (k - 1) + 1 for d, k in zip(dilation, in_plane(taps, 1), strict=True)]
    padding = list(zip(*ends, strict=True))
    return {"stride": stride, "dilation": dilation, "padding": padding}, extents


def pads_to_same(call: Call) -> bool:
    return _auto_pad(call).startswith("SAME")


def padded_window(call: Call, x: Value, taps: Sequence[int]) -> dict[str, Any]:
    window, extents = explicit_window(call, taps)
    if pads_to_same(call):
        window["padding"] = [
            split_padding(size_max(0, (ceil_div(size, step) - 1) * step + extent - size), call)
            for size, step, extent in zip(x.shape[1:-1], window["stride"], extents, strict=True)
        ]
    return window

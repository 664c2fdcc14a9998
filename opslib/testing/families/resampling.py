"""Cases of resizing and transposed convolution."""

from typing import Any, get_args

from hypothesis import strategies as st

from ..._tensor_info import FLOATS, QUANTIZED, DType, TensorInfo
from ...ops._rules import in_layout
from ...ops.conv_transpose import ConvTranspose2d
from ...ops.resize import Convention, Coordinates, Nearest, Resize
from .._case import Case
from .._strategies import rarely, sizes, tensors
from .common import layouts, numeric, requantized
from .products import any_size, product_case

_fractions = st.sampled_from([0, 1, 0.25, 0.6, -0.3, 1.2, 2])
_scales = st.sampled_from([2, 0.5, 0.6, 1.7, 3.3])


def _images(draw: st.DrawFn) -> int:
    return 0 if rarely(draw) and draw(st.booleans()) else draw(st.integers(1, 2))


def resize(draw: st.DrawFn, dtype: DType) -> Case:
    mixes = dtype in FLOATS + QUANTIZED and draw(st.sampled_from([True, True, False]))
    plane = draw(st.sampled_from([3, 2, 1, 4, 7, 12])), draw(sizes)
    # The widest rows are cut into blocks.
    width = draw(st.one_of(sizes, st.sampled_from([2 * plane[1], 3 * plane[1], 700, 2100])))
    size = 0 if rarely(draw) and draw(st.booleans()) else draw(st.sampled_from([5, 2, 1, 3, 8]))
    channels = min(draw(st.one_of(st.sampled_from([1, 3, 2, 21]), sizes)), 9000 // width)

    settings: dict[str, Any] = {
        "mode": "bilinear" if mixes else "nearest",
        "coordinates": draw(st.sampled_from(get_args(Coordinates))),
        "nearest": draw(st.sampled_from(get_args(Nearest))),
        "convention": draw(st.sampled_from(get_args(Convention))),
        "layout": draw(layouts),
    }
    if settings["coordinates"] == "tf_crop_and_resize":
        settings["region"] = [[draw(_fractions) for _ in range(2)] for _ in range(2)]
        settings["fill"] = draw(st.integers(0, 1))
    elif draw(st.integers(0, 3)) == 3:
        settings["scale"] = draw(_scales), draw(_scales)

    shape = in_layout((_images(draw), *plane, channels), settings["layout"])
    src = numeric(draw, dtype, shape) if mixes or draw(st.booleans()) else TensorInfo(shape, dtype)
    op = Resize((size, width), **settings)
    return Case(op, {"src": draw(tensors(src))}, src=src, dst=requantized(draw, src))


def conv_transpose(draw: st.DrawFn, dtype: DType) -> Case:
    plane, window, stride, dilation, extra, padding = [], [], [], [], [], []
    for longest in (5, 17):
        plane.append(draw(st.integers(1, longest)))
        stride.append(draw(st.sampled_from([2, 2, 1, 3, 4])))
        window.append(draw(st.sampled_from([stride[-1], 3, 2 * stride[-1], 1, 2, 5])))
        dilation.append(draw(st.sampled_from([1, 1, 1, 2, 3, 9])))
        extra.append(draw(st.sampled_from([0, 0, 0, 1, 6])))
        reach = dilation[-1] * (window[-1] - 1) + 1
        spare = (plane[-1] - 1) * stride[-1] + reach + extra[-1] - 1
        before = draw(st.integers(0, min(spare, reach + 2)))
        padding.append((before, draw(st.integers(0, min(spare - before, reach + 2)))))

    style = draw(st.sampled_from(["dense", "dense", "depthwise", "grouped"]))
    if style == "depthwise":
        groups, depth, each = min(draw(sizes), 33), 1, draw(st.sampled_from([1, 1, 2, 3]))
    else:
        groups = draw(st.integers(2, 3)) if style == "grouped" else 1
        depth, each = min(any_size(draw), 33), min(any_size(draw), 33)
    layout = draw(layouts)
    op = ConvTranspose2d(
        stride,
        padding=draw(st.sampled_from([padding, padding, "same", "valid"])),
        output_padding=extra,
        dilation=dilation,
        groups=groups,
        layout=layout,
    )
    src = in_layout((_images(draw), *plane, groups * depth), layout)
    return product_case(draw, op, dtype, src, in_layout((groups * each, *window, depth), layout), 0)

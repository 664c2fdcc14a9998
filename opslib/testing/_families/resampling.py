"""The strategies and tolerances of resizing."""

from typing import Any, get_args

import numpy as np
from hypothesis import strategies as st

from opslib import ops
from opslib._core.tensor_info import (
    FLOATS,
    QUANTIZED,
    REALS,
    DType,
    TensorInfo,
    scales,
    zero_points,
)
from opslib.ops._checks import in_layout
from opslib.ops.resampling import Convention, Coordinates, Nearest
from opslib.reference._values import Value, store
from opslib.reference.resampling import resized
from .._case import Case, strategy_for, tolerance_for
from .._strategies import rarely, sizes, tensors
from .common import image_count, layouts, numeric, requantized
from .intervals import EPSILON, FUNCTION_ERROR, NEGLIGIBLE, Interval, magnitude, within

_fractions = st.sampled_from([0, 1, 0.25, 0.6, -0.3, 1.2, 2])
_scales = st.sampled_from([2, 0.5, 0.6, 1.7, 3.3])


@strategy_for(ops.Resize, REALS)
def resize(draw: st.DrawFn, dtype: DType) -> Case:
    mixes = dtype in FLOATS + QUANTIZED and draw(st.sampled_from([True, True, False]))
    plane = draw(st.sampled_from([3, 2, 1, 4, 7, 12])), draw(sizes)
    # Kernels cut very wide rows into blocks, so some rows must be that wide.
    width = draw(st.one_of(sizes, st.sampled_from([2 * plane[1], 3 * plane[1], 700, 2100])))
    size = 0 if rarely(draw) and draw(st.booleans()) else draw(st.sampled_from([5, 2, 1, 3, 8]))
    channels = min(draw(st.one_of(st.sampled_from([1, 3, 2, 21]), sizes)), 9000 // width)

    settings: dict[str, Any] = {
        "mode": draw(st.sampled_from(["bilinear", "bilinear", "cubic", "area"]))
        if mixes
        else "nearest",
        "antialias": rarely(draw),
        "exclude_outside": draw(st.booleans()),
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

    shape = in_layout((image_count(draw), *plane, channels), settings["layout"])
    src = numeric(draw, dtype, shape) if mixes or draw(st.booleans()) else TensorInfo(shape, dtype)
    op = ops.Resize((size, width), **settings)
    return Case(op, {"src": draw(tensors(src))}, src=src, dst=requantized(draw, src))


@tolerance_for(ops.Resize)
def resize_tolerance(case: Case, slot: str) -> Interval | None:
    """A few float32 roundings. A code may differ only where those cross a tie."""
    op, src, dst = case.op, case.infos["src"], case.infos["dst"]
    assert isinstance(op, ops.Resize)
    if op.mode == "nearest":
        return None
    real = Value(case.inputs["src"], src).real
    if op._is_filtered:
        # A cubic filter has negative weights, so its terms may cancel.
        error = 1 if dst.quantization else FUNCTION_ERROR * magnitude(real).max(initial=0)
        return within(case, slot, error)
    if src.quantization is None:
        error = 4 * EPSILON * magnitude(resized(op, src, magnitude(real), dst))
        return within(case, slot, error + NEGLIGIBLE)
    # Kernels blend the stored integers, so the error scales with those and not the real values.
    largest = np.abs(case.inputs["src"].astype(np.int64)).max(initial=0) + abs(zero_points(src))
    exact, error = resized(op, src, real, dst), 8 * EPSILON * largest * scales(src)
    return Interval(store(exact - error, dst), store(exact + error, dst))

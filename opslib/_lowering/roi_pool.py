"""RoiPool: which cells each bin touches."""

from typing import Any

import numpy as np

from .._tensor_info import FLOAT32, INT32, zero_points
from ..ops._boxes import scale_pair
from ..ops._rules import channels_last
from ..ops._sliding import pair
from ..ops.roi_align import MAX_COORDINATE
from ..ops.roi_pool import RoiPool
from .box_tasks import Cells, RoiPooling
from .boxes import image_formula
from .folds import accumulation, store_selected
from .formula import Expr, at_least, clamp, setting, trace, where
from .movement import as_nhwc, written_as_nhwc
from .plan import Plan, Tensor
from .quantization import real_value

# Adding 0.5 itself would carry 0.49999997 up to 1.
_UNDER_A_HALF = 0.5 - 2**-25


def lower_roi_pool(plan: Plan[Any], op: RoiPool, src: Tensor, rois: Tensor, dst: Tensor) -> None:
    images, *plane, _ = channels_last(src.shape, op.layout)
    image = image_formula(rois, images)
    rows, columns = (_cells(op, rois, axis, extent) for axis, extent in enumerate(plane))
    load = trace(accumulation("max", src.info, 1).load, src.dtype)
    finish = trace(lambda peak: store_selected(peak, src.info, dst.info), load.dtype)
    zero = np.array(zero_points(src.info), load.dtype)
    nhwc = as_nhwc(plan, src, op.layout)
    with written_as_nhwc(plan, dst, op.layout) as out:
        plan.add(RoiPooling(nhwc, rois, out, image, rows, columns, load, finish, zero))


def _cells(op: RoiPool, rois: Tensor, axis: int, extent: int) -> Cells:
    scale = setting(scale_pair(op.spatial_scale)[axis], FLOAT32)
    bins, nudge = setting(pair(op.size)[axis], FLOAT32), setting(_UNDER_A_HALF, FLOAT32)

    def edge(number: Expr, *stored: Expr, rounds_up: bool) -> Expr:
        ends = [real_value(end, rois.info) * scale for end in stored]
        is_near = (abs(ends[0]) < MAX_COORDINATE) & (abs(ends[1]) < MAX_COORDINATE)
        low, high = (where(is_near, x + nudge.apply("copy_sign", x), 0).to(INT32) for x in ends)
        offset = number.to(FLOAT32) * (at_least(high - low + 1, 1).to(FLOAT32) / bins)
        cells = -(-offset).apply("floor") if rounds_up else offset
        return where(is_near, clamp(low + cells.to(INT32), 0, setting(extent, INT32)), 0)

    types = INT32, rois.dtype, rois.dtype
    return Cells(
        trace(lambda number, *ends: edge(number, *ends, rounds_up=False), *types),
        trace(lambda number, *ends: edge(number + 1, *ends, rounds_up=True), *types),
    )

"""The device's kernels, one file of OpenCL C for each family, and the table that finds them."""

from collections.abc import Callable
from typing import Any

from ..._lowering import box_tasks, line_tasks, resizing, tasks, transposed_conv
from ..._lowering.plan import BoundsCheck
from .._step import ClPlan
from . import boxes, lines, movement, product, reduce, resampling, selection, sliding
from .elementwise import plan_map

KERNELS: dict[type, Callable[[ClPlan, Any], None]] = {
    BoundsCheck: selection.plan_bounds_check,
    box_tasks.BoxDecoding: boxes.plan_box_decoding,
    box_tasks.Gather: selection.plan_gather,
    box_tasks.Ranking: selection.plan_ranking,
    box_tasks.RoiPooling: boxes.plan_roi_pooling,
    box_tasks.RoiSampling: boxes.plan_roi_sampling,
    box_tasks.Suppression: selection.plan_suppression,
    line_tasks.GroupStatistics: lines.plan_group_statistics,
    line_tasks.Response: lines.plan_response,
    line_tasks.Scan: lines.plan_scan,
    line_tasks.Standardization: lines.plan_standardization,
    resizing.Resampling: resampling.plan_resampling,
    tasks.Border: movement.plan_border,
    tasks.Copy: movement.plan_copy,
    tasks.Map: plan_map,
    tasks.Normalization: reduce.plan_softmax,
    tasks.Pool: sliding.plan_pool,
    tasks.Product: product.plan_product,
    tasks.Reduction: reduce.plan_reduction,
    transposed_conv.Interleaving: resampling.plan_interleaving,
}

"""The device's kernels, one file of OpenCL C for each family, and the table that finds them."""

from collections.abc import Callable
from typing import Any

from ..._lowering import box_tasks, tasks
from .._step import ClPlan
from . import boxes, movement, product, reduce, selection, sliding
from .elementwise import plan_map

KERNELS: dict[type, Callable[[ClPlan, Any], None]] = {
    box_tasks.BoxDecoding: boxes.plan_box_decoding,
    box_tasks.Gather: selection.plan_gather,
    box_tasks.Ranking: selection.plan_ranking,
    box_tasks.RoiSampling: boxes.plan_roi_sampling,
    box_tasks.Suppression: selection.plan_suppression,
    tasks.Border: movement.plan_border,
    tasks.Copy: movement.plan_copy,
    tasks.Map: plan_map,
    tasks.Normalization: reduce.plan_softmax,
    tasks.Pool: sliding.plan_pool,
    tasks.Product: product.plan_product,
    tasks.Reduction: reduce.plan_reduction,
}

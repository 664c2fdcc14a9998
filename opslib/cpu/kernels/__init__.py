"""The CPU's kernels, one file for each family, and the table that finds them."""

from collections.abc import Callable
from typing import Any

from ..._lowering import box_tasks, tasks
from .._step import CpuPlan
from .border import plan_border
from .box_decoding import plan_box_decoding
from .copy import plan_copy
from .elementwise import plan_map
from .pool import plan_pool
from .product import plan_product
from .reduce import plan_reduction
from .roi_sampling import plan_roi_sampling
from .selection import plan_gather, plan_ranking
from .softmax import plan_softmax
from .suppression import plan_suppression

KERNELS: dict[type, Callable[[CpuPlan, Any], None]] = {
    box_tasks.BoxDecoding: plan_box_decoding,
    box_tasks.Gather: plan_gather,
    box_tasks.Ranking: plan_ranking,
    box_tasks.RoiSampling: plan_roi_sampling,
    box_tasks.Suppression: plan_suppression,
    tasks.Border: plan_border,
    tasks.Copy: plan_copy,
    tasks.Map: plan_map,
    tasks.Normalization: plan_softmax,
    tasks.Pool: plan_pool,
    tasks.Product: plan_product,
    tasks.Reduction: plan_reduction,
}

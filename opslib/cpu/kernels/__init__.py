"""The CPU's kernels, one file for each family, and the table that finds them."""

from collections.abc import Callable
from typing import Any

from ..._lowering import box_tasks, line_tasks, resizing, tasks, transposed_conv
from ..._lowering.plan import BoundsCheck
from .._step import CpuPlan
from .border import plan_border
from .box_decoding import plan_box_decoding
from .copy import plan_copy
from .elementwise import plan_map
from .interleaving import plan_interleaving
from .pool import plan_pool
from .product import plan_product
from .reduce import plan_reduction
from .resampling import plan_resampling
from .response import plan_response
from .roi_pooling import plan_roi_pooling
from .roi_sampling import plan_roi_sampling
from .scan import plan_scan
from .selection import plan_bounds_check, plan_gather, plan_ranking
from .softmax import plan_softmax
from .standardize import plan_group_statistics, plan_standardization
from .suppression import plan_suppression

KERNELS: dict[type, Callable[[CpuPlan, Any], None]] = {
    BoundsCheck: plan_bounds_check,
    box_tasks.BoxDecoding: plan_box_decoding,
    box_tasks.Gather: plan_gather,
    box_tasks.Ranking: plan_ranking,
    box_tasks.RoiPooling: plan_roi_pooling,
    box_tasks.RoiSampling: plan_roi_sampling,
    box_tasks.Suppression: plan_suppression,
    line_tasks.GroupStatistics: plan_group_statistics,
    line_tasks.Response: plan_response,
    line_tasks.Scan: plan_scan,
    line_tasks.Standardization: plan_standardization,
    resizing.Resampling: plan_resampling,
    tasks.Border: plan_border,
    tasks.Copy: plan_copy,
    tasks.Map: plan_map,
    tasks.Normalization: plan_softmax,
    tasks.Pool: plan_pool,
    tasks.Product: plan_product,
    tasks.Reduction: plan_reduction,
    transposed_conv.Interleaving: plan_interleaving,
}

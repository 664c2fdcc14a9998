"""The CPU's kernels, one file for each family, and the table that finds them."""

from collections.abc import Callable
from typing import Any

from ..._lowering import tasks
from .._step import CpuPlan
from .border import plan_border
from .copy import plan_copy
from .elementwise import plan_map
from .pool import plan_pool
from .product import plan_product
from .reduce import plan_reduction
from .softmax import plan_softmax

KERNELS: dict[type, Callable[[CpuPlan, Any], None]] = {
    tasks.Border: plan_border,
    tasks.Copy: plan_copy,
    tasks.Map: plan_map,
    tasks.Normalization: plan_softmax,
    tasks.Pool: plan_pool,
    tasks.Product: plan_product,
    tasks.Reduction: plan_reduction,
}

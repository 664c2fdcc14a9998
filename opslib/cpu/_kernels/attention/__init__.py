"""Attention with an online softmax: keys come in blocks, and no score leaves the cache.

Each query keeps the largest score so far, its *peak*, and sums its weights and weighted values
relative to that. A block with a higher peak scales the earlier sums down.
"""

from opslib._core.sizes import indicator
from opslib._lowering.ir.tasks.attention import Attention
from opslib.cpu._plan import CpuPlan, kernel_for
from . import cache  # noqa: F401
from .rows import most_queries, plan_rows
from .tiles import plan_tiles


@kernel_for(Attention)
def plan_attention(plan: CpuPlan, task: Attention) -> None:
    has_many_rows = indicator(task.sizes.queries - most_queries(task, plan.target))
    if has_many_rows != 1:
        plan_rows(plan, task, 1 - has_many_rows)
    if has_many_rows not in (0, 1):
        plan.alternatives.add(len(plan.steps))
    if has_many_rows != 0:
        plan_tiles(plan, task, has_many_rows)

"""Attention with an online softmax: keys come in blocks, and no score leaves the cache.

Each query keeps the largest score so far, its *peak*, and sums its weights and weighted values
relative to that. A block with a higher peak scales the earlier sums down.
"""

from opslib._lowering.ir.tasks.attention import Attention
from opslib.cpu._plan import CpuPlan, kernel_for
from .rows import plan_rows
from .tiles import plan_tiles


@kernel_for(Attention)
def plan_attention(plan: CpuPlan, task: Attention) -> None:
    if task.sizes.rows <= plan.target.lanes // 2:
        plan_rows(plan, task)
    else:
        plan_tiles(plan, task)

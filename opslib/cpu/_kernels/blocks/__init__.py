"""Products with weights of 4, 8 or 16 bits, which stay that small in memory."""

from opslib._lowering.ir.tasks.blocks import BlockProduct
from opslib.cpu._plan import CpuPlan, kernel_for
from .cells import pack_cells
from .layout import Layout
from .multiplying import plan_multiply
from .weights import pack_weights


@kernel_for(BlockProduct)
def plan_block_product(plan: CpuPlan, task: BlockProduct) -> None:
    layout = Layout.of(task, plan.target)
    weights = pack_weights(plan, task, layout)
    plan_multiply(plan, task, layout, pack_cells(plan, task, layout), weights)

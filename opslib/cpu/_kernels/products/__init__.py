"""Convolution, fully connected and matrix products. Those with no special kernel take `gemm`."""

from dataclasses import replace

from opslib._core.tensor_info import FLOAT32
from opslib._lowering.ir.tasks.products import Product
from opslib._lowering.rules.elementwise import mapped
from opslib.cpu._plan import CpuPlan, kernel_for
from . import interleaving  # noqa: F401
from .amx.matrix_tiles import MatrixPanel
from .amx.planner import amx_tiling
from .arithmetic import choose_arithmetic
from .depthwise import plan_depthwise, suits_depthwise
from .gemm.blocks import plan_gemm
from .gemm.panel import Panel
from .gemm.planner import vector_tiling
from .gemm.varying import stand_in, tilings_for
from .halves import plan_halves, suits_halves
from .thin import dots, unpacked
from .winograd import patches
from .winograd.convolution import plan_winograd


@kernel_for(Product)
def plan_product(plan: CpuPlan, task: Product) -> None:
    if suits_halves(task):
        plan_halves(plan, task)
    elif task.src.dtype == FLOAT32 != task.weights.dtype:
        with plan.packing():
            weights = mapped(plan, lambda x: x.to(FLOAT32), task.weights)
        plan_product(plan, replace(task, weights=weights))
    elif suits_depthwise(plan, task):
        plan_depthwise(plan, task)
    elif dots.suits_dots(task, plan.target):
        dots.plan_dots(plan, task)
    elif unpacked.suits_unpacked(plan, task):
        unpacked.plan_unpacked(plan, task)
    elif plan.winograd and (side := patches.choose_side(plan, stand_in(task))):
        plan_winograd(plan, task, side)
    else:
        arithmetic = choose_arithmetic(stand_in(task), plan.target)
        planner, panel = (
            (amx_tiling, MatrixPanel) if arithmetic.in_matrix_tiles else (vector_tiling, Panel)
        )
        tilings = tilings_for(plan, task, lambda fixed: planner(plan, fixed, arithmetic))
        plan_gemm(plan, task, arithmetic, tilings, panel)

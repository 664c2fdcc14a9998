"""Convolution, fully connected and matrix products: one tiled kernel for all of them."""

from ...._lowering.plan import Written
from ...._lowering.strides import Dim
from ...._lowering.tasks import Product
from ..._step import CpuPlan, Scratch, Units
from .._indexing import open_ended
from ..depthwise import plan_depthwise, suits_depthwise
from .arithmetic import choose_arithmetic
from .packing import plan_packing
from .tiles import multiply
from .tiling import choose_tiling


def plan_product(plan: CpuPlan, task: Product) -> None:
    if suits_depthwise(plan, task):
        plan_depthwise(plan, task)
        return
    arithmetic = choose_arithmetic(task, plan.target)
    tiling = choose_tiling(task, arithmetic, plan.target)
    with plan.packing():
        packed = plan_packing(plan, task, arithmetic, tiling.panels)

    images, _, _, filters = task.dst.shape
    cycles = task.dst.info.size * (tiling.panels.words + 4) / (2 * plan.target.lanes)
    batch = [Dim(axis.size, (axis.src_stride, axis.weights_stride)) for axis in task.batch]
    plan.step(
        f"implicit GEMM, {tiling.tile_height}x{tiling.panels.width} {arithmetic.name} tiles",
        multiply,
        *(task.src, packed, task.bias, Written(task.dst)),
        *(arithmetic.convert_src, arithmetic.padding),
        *task.epilogue,
        Scratch(tiling.band.elements if tiling.band else 0, arithmetic.convert_src.dtype),
        Scratch(tiling.most_tiles * tiling.tile_height * tiling.panels.width, arithmetic.total),
        Units(images * tiling.blocks * tiling.panels.total, cycles + packed.info.nbytes / 8),
        tiling=tiling,
        batch=open_ended(batch),
        extents=task.epilogue.extents(filters),
        pitch=task.pitch or filters,
    )

"""Convolution, fully connected and matrix products: one tiled kernel for most of them."""

import numpy as np

from ...._lowering.plan import Written
from ...._lowering.tasks import Product
from ...._tensor_info import FLOAT32
from ..._step import CpuPlan, Scratch, Units
from ..depthwise import plan_depthwise, suits_depthwise
from . import dots, flat_bands, patches, unpacked, zones
from .arithmetic import choose_arithmetic
from .blocks import multiply
from .matrices import batch_of
from .packing import plan_packing
from .tiling import choose_tiling, cycles_to_read
from .winograd import plan_winograd


def plan_product(plan: CpuPlan, task: Product) -> None:
    if suits_depthwise(plan, task):
        plan_depthwise(plan, task)
    elif dots.suits_dots(task, plan.target):
        dots.plan_dots(plan, task)
    elif unpacked.suits_unpacked(plan, task):
        unpacked.plan_unpacked(plan, task)
    elif plan.winograd and (side := patches.choose_side(plan, task)):
        plan_winograd(plan, task, side)
    else:
        _plan_tiled(plan, task)


def _plan_tiled(plan: CpuPlan, task: Product) -> None:
    arithmetic = choose_arithmetic(task, plan.target)
    tiling = choose_tiling(plan, task, arithmetic)
    name, blocks, zoned_blocks = "implicit GEMM", tiling.blocks, None
    # Other types are converted on their way into a band.
    if task.src.dtype == FLOAT32 and (zoned := zones.in_zones(tiling)):
        tiling, table = zoned
        name, blocks, zoned_blocks = f"{name} in zones", len(table), (table, np.int64(len(table)))
    if flat := flat_bands.flattened(plan, tiling, task.dst.shape[0]):
        name, tiling = f"{name} in flat bands", flat
    with plan.packing():
        packed = plan_packing(plan, task, arithmetic, tiling.panels)

    images, _, _, filters = task.dst.shape
    steps = tiling.panels.words / (5 if tiling.in_matrix_tiles else 1)
    cycles = task.dst.info.size * (steps + 4) / (2 * plan.target.lanes)
    filling = tiling.band.elements / (4 * arithmetic.word) if tiling.band else 0
    pixel_terms: tuple[object, object] = None, None
    if arithmetic.weights_zero:
        pixels = tiling.down.largest * tiling.across.largest
        pixel_terms = np.int32(arithmetic.weights_zero), Scratch(pixels, arithmetic.total)
        filling += pixels * (tiling.panels.words / plan.target.lanes + 3)
    cycles += cycles_to_read(packed.info.nbytes, plan.machine)
    plan.step(
        f"{name}, {tiling.tile_height}x{tiling.panels.width} {arithmetic.name} tiles",
        multiply,
        *(task.src, packed, task.bias, Written(task.dst)),
        *(arithmetic.convert_src, arithmetic.padding),
        *task.epilogue,
        Scratch(tiling.band.elements if tiling.band else 0, arithmetic.convert_src.dtype),
        Scratch(tiling.parked_sums, arithmetic.total),
        *pixel_terms,
        zoned_blocks,
        Units(images * blocks * tiling.panels.total, cycles, filling),
        tiling=tiling,
        batch=batch_of(task),
        extents=task.epilogue.extents(filters),
        pitch=task.pitch or filters,
    )

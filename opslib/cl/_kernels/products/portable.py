"""Picks the kernel for each product, and plans the implicit GEMM that runs on any device."""

from dataclasses import replace
from typing import NamedTuple

from opslib._core.arrays import ceil_div
from opslib._core.sizes import largest
from opslib._core.tensor_info import TensorInfo
from opslib._lowering.ir.tasks.movement import Copy
from opslib._lowering.ir.tasks.products import Product
from opslib._lowering.ir.tensors import temporary
from opslib.cl._plan import ClPlan, kernel_for
from . import winograd
from .depthwise import has_narrow_groups, plan_narrow_groups
from .epilogue import epilogue_arguments, split_k
from .gemm import Gemm, signature
from .nvidia.tensor_cores import plan_tensor_cores, suits_tensor_cores

_K_BLOCK = 16


class Tile(NamedTuple):
    """The rows and columns of one work-item's sums, and the work-items across a work-group."""

    rows: int
    columns: int
    across: int

    def shape(self, group: int) -> tuple[int, int]:
        across = min(self.across, group)
        return group // across * self.rows, across * self.columns


_SMALL = Tile(4, 4, 16)
# The candidate tiles, each with its speed relative to the first.
TILES = {
    Tile(8, 8, 16): 1.0,
    Tile(12, 8, 16): 1.1,
    Tile(8, 8, 8): 0.9,
    Tile(8, 4, 16): 0.85,
    Tile(4, 8, 16): 0.75,
    Tile(8, 4, 8): 0.7,
    _SMALL: 0.7,
    Tile(4, 4, 8): 0.6,
    Tile(4, 4, 4): 0.45,
}


@kernel_for(Product)
def plan_product(plan: ClPlan, task: Product) -> None:
    if has_narrow_groups(plan, task):
        plan_narrow_groups(plan, _depth_first(plan, task))
        return
    if suits_tensor_cores(plan, task):
        plan_tensor_cores(plan, _with_dense_src(plan, task))
        return
    if side := winograd.choose_side(plan, task):
        winograd.plan_winograd(plan, _with_dense_src(plan, task), side)
        return
    task = _depth_first(plan, task)
    gemm = Gemm.of(task)
    tile, parts = plan.choose(signature("portable", task), task, _cuts(plan, task, gemm.typical))
    high, wide = tile.shape(plan.device.group)
    sizes = gemm.sizes(task, parts, _K_BLOCK)
    with split_k(plan, task, parts) as summing:
        plan.step(
            f"implicit GEMM, {high}x{wide} tiles",
            "epilogue windows product",
            groups=gemm.tiles(high, wide) * parts,
            **epilogue_arguments(summing, sizes, src=task.src, weights=task.weights),
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            ACROSS=min(tile.across, plan.device.group),
            RUN_FILTERS=4,
            # On a CPU device, unrolling costs much compile time and gains nothing.
            K_BLOCK_UNROLLING=f'_Pragma("unroll {_K_BLOCK if plan.device.is_gpu else 1}")',
        )


def _with_dense_src(plan: ClPlan, task: Product) -> Product:
    """Copies a strided input, for the kernels that need whole, aligned rows."""
    if task.src.strides is None:
        return task
    dense = temporary(task.src.info)
    plan.add(Copy(task.src.start(dense.dtype), dense, task.src.strides))
    return replace(task, src=dense)


def _depth_first(plan: ClPlan, task: Product) -> Product:
    """Packs the weights as (sets, depth, filters), so that loads along the filters coalesce."""
    if not task.depth_is_last or task.weights.info.size == 0:
        return task
    sets, filters, depth = task.weights.shape
    packed = temporary(TensorInfo((sets, depth, filters), task.weights.dtype))
    with plan.packing():
        plan.add(Copy(task.weights, packed, (filters * depth, 1, depth)))
    return replace(task, weights=packed, depth_is_last=False)


def _k_block_bytes(high: int, wide: int) -> int:
    return 4 * _K_BLOCK * (high + wide + 4)


def _cuts(plan: ClPlan, task: Product, gemm: Gemm) -> list[tuple[Tile, int]]:
    """The candidate (tile, parts of the depth) pairs, fastest first by the cost model."""
    device = plan.device
    if not plan.specialises(max(largest(x.info.size) for x in (task.src, task.weights, task.dst))):
        return [(_SMALL, 1)]

    def cycles(cut: tuple[Tile, int]) -> float:
        (high, wide), (tile, parts) = cut[0].shape(device.group), cut
        rounds = ceil_div(gemm.tiles(high, wide) * parts, device.compute_units)
        # One work-group alone cannot hide its own latency.
        share = (rounds + 0.25) * high * wide / (100 * TILES[tile])
        summing = gemm.summing_cycles(parts, device.compute_units)
        return share * (gemm.depth_per_part(parts, _K_BLOCK) + _K_BLOCK) + summing

    cuts = [
        (tile, parts)
        for tile in TILES
        if _k_block_bytes(*(shape := tile.shape(device.group))) <= device.local_bytes
        for parts in gemm.splits(gemm.tiles(*shape), device.compute_units, _K_BLOCK)
    ]
    return sorted(cuts, key=cycles) or [(_SMALL, 1)]

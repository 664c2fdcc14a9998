"""Products of 16-bit floats, 8-bit integers and, if it is allowed, TF32 on tensor cores."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opslib._core.arrays import ceil_div
from opslib._core.sizes import largest
from opslib._core.tensor_info import BYTES, FLOAT32, HALVES
from opslib._lowering.ir.tasks.products import Product
from opslib._lowering.ir.tensors import Tensor
from opslib.cl._plan import ClPlan
from ...common.nvidia.mma import mma_macros
from ..epilogue import epilogue_arguments, split_k
from ..gemm import Gemm, signature
from . import warpgroups
from .operands import laid_out, zero_point_sums_of
from .warpgroups import WarpgroupTile

# Weights this small are read through L1, or all work-groups would contend for a few lines of L2.
_MAX_L1_WEIGHT_BYTES = 64 * 1024
# Several work-groups of a chain should fit a compute unit.
_MOST_BYTES_OF_A_LINK = 64 * 1024


class Tile(NamedTuple):
    """The output tiles of a work-group and of its eight warps, and the bytes of depth per chunk."""

    pixels: int
    filters: int
    warp_pixels: int
    warp_filters: int
    chunk_bytes: int

    @property
    def stage_bytes(self) -> int:
        return (self.pixels + self.filters) * self.chunk_bytes


# These tiles take all the registers of a compute unit, so one work-group runs on it at a time.
_LARGEST = Tile(128, 256, 64, 64, 64), Tile(256, 128, 64, 64, 64)
TILES = _LARGEST + tuple(
    Tile(*shape, chunk_bytes)
    for shape in (
        (128, 128, 64, 32),
        (256, 64, 64, 32),
        (128, 64, 32, 32),
        (64, 128, 32, 32),
        (64, 64, 16, 32),
        (256, 32, 32, 32),
        (128, 32, 16, 32),
        (128, 16, 16, 16),
    )
    for chunk_bytes in (32, 64, 128)
)


class Cut(NamedTuple):
    tile: Tile | WarpgroupTile
    parts: int


def suits_tensor_cores(plan: ClPlan, task: Product) -> bool:
    dtype = task.src.dtype
    if not plan.device.has_tensor_cores or plan.device.group != 256 or not _fitting_tiles(plan):
        return False
    if task.groups > 1 and task.src.shape[-1] // task.groups * dtype.itemsize % 4:
        return False
    if dtype in BYTES:
        # Weights must be symmetric: correcting for their zero point would need the input's sums.
        usable = task.weights_zero_point == np.iinfo(task.weights.dtype).min + 128
    else:
        usable = dtype == task.weights.dtype and (dtype in HALVES or plan.allow_tf32)
    return usable and largest(task.src.info.size) > 0


def plan_tensor_cores(plan: ClPlan, given: Product) -> None:
    task = laid_out(plan, given)
    with plan.packing():
        zero_point_sums = zero_point_sums_of(plan, task)
    tile, parts = plan.choose(signature("tensor cores", task), given, _cuts(plan, task))
    if isinstance(tile, WarpgroupTile):
        warpgroups.plan_warpgroups(plan, task, tile, parts, zero_point_sums)
    else:
        _plan_warps(plan, task, tile, parts, zero_point_sums)


def _cuts(plan: ClPlan, task: Product) -> list[Cut]:
    """The quickest come first. Those for warps stay behind Hopper's, as tuning files name them."""
    gemm, itemsize = Gemm.of(task).typical, task.src.dtype.itemsize
    units = plan.device.compute_units

    def ranked(tiles: Sequence[Any], cycles: Callable[[Any, int], float]) -> list[Cut]:
        cuts = (
            Cut(tile, parts)
            for tile in tiles
            for parts in gemm.splits(gemm.tiles(*tile[:2]), units, tile.chunk_bytes // itemsize)
        )
        return sorted(cuts, key=lambda cut: cycles(*cut))

    tiles = warpgroups.TILES if warpgroups.suits_warpgroups(plan, task) else ()
    first = ranked(tiles, partial(warpgroups.cycles, task=task, compute_units=units))
    cycles = partial(_cycles, gemm=gemm, itemsize=itemsize, compute_units=units)
    return first + ranked(_fitting_tiles(plan), cycles)


def _plan_warps(
    plan: ClPlan, task: Product, tile: Tile, parts: int, zero_point_sums: Tensor | None
) -> None:
    gemm, itemsize = Gemm.of(task), task.src.dtype.itemsize
    chunks = gemm.depth_per_part(parts, tile.chunk_bytes // itemsize) * itemsize // tile.chunk_bytes
    stages = min(4, plan.device.local_bytes // tile.stage_bytes)
    local_bytes = min(stages, chunks) * tile.stage_bytes
    with split_k(plan, task, parts) as summing:
        plan.step(
            f"tensor cores, {tile.pixels}x{tile.filters} tiles",
            "epilogue windows mma copies tensor_cores",
            groups=gemm.tiles(*tile[:2]) * parts,
            **epilogue_arguments(
                summing,
                gemm.sizes(task, parts, tile.chunk_bytes // itemsize),
                src=task.src,
                weights=task.weights,
                zero_point_sums=zero_point_sums,
            ),
            local_bytes=local_bytes,
            is_brief=local_bytes <= _MOST_BYTES_OF_A_LINK,
            PADDING=f"{(task.src_zero_point & 0xFF) * 0x01010101}u",
            total_t="widen_src_t",
            **mma_macros(task.src.dtype),
            INTERLEAVES=int(tile in _LARGEST),
            IS_TF32=int(task.src.dtype == FLOAT32),
            TILE_PIXELS=tile.pixels,
            TILE_FILTERS=tile.filters,
            WARP_PIXELS=tile.warp_pixels,
            WARP_FILTERS=tile.warp_filters,
            RUN_FILTERS=tile.warp_filters // 4,
            CHUNK_BYTES=tile.chunk_bytes,
            PIECE_BYTES=math.gcd(16, task.src.shape[-1] // task.groups * itemsize),
            WEIGHTS_ROUTE="THROUGH_L1"
            if largest(task.weights.info.nbytes) <= _MAX_L1_WEIGHT_BYTES
            else "PAST_L1",
            STAGES=stages,
            LATER_STAGES=stages - 2,
            BUFFERS=min(stages, chunks),
        )


def _fitting_tiles(plan: ClPlan) -> list[Tile]:
    """Local memory must hold two stages: one that is multiplied, and one that is on its way."""
    return [tile for tile in TILES if 2 * tile.stage_bytes <= plan.device.local_bytes]


def _cycles(tile: Tile, parts: int, gemm: Gemm, itemsize: int, compute_units: int) -> float:
    """Estimated cycles for the busiest compute unit. The constants fit timings on an H200."""
    depth_bytes = gemm.depth_per_part(parts, tile.chunk_bytes // itemsize) * itemsize
    chunks, sums = depth_bytes // tile.chunk_bytes, tile.pixels * tile.filters
    rounds = ceil_div(gemm.tiles(*tile[:2]) * parts, compute_units)
    multiplying, fetching = sums / 2300, (tile.pixels + tile.filters) / 53
    work = depth_bytes * (multiplying + fetching) + sums / 15 + 16 * chunks + 165
    if tile in _LARGEST:
        work += sums / 7
    elif rounds > 1 and sums * tile.chunk_bytes >= 128**3:
        # The tile takes so many registers that no second work-group overlaps with it.
        work *= 1.15
    return rounds * work + 200 * chunks + gemm.summing_cycles(parts, compute_units)

"""Which products `block_warps.cl` takes, and how it cuts them."""

from itertools import product
from typing import Any

from opslib._core.arrays import ceil_div
from opslib._core.tensor_info import FLOAT16, HALVES, UINT8
from opslib._lowering.ir.tasks.blocks import BlockProduct
from opslib.cl._plan import ClPlan
from ...common.nvidia.mma import mma_macros

_WARPS, _PIECE, _SLICE, _TILE = 8, 32, 256, 8
# The slices of tiles that a work-item has registers for.
_HELD = 4


def suits_warps(plan: ClPlan, task: BlockProduct) -> bool:
    dtype, zero_points = task.src.dtype, task.zero_points
    return (
        plan.device.has_tensor_cores
        and plan.device.group == 32 * _WARPS
        and task.bits == 4
        and dtype in HALVES
        and not task.quantizes_src
        and all(n % _PIECE == 0 for n in (task.block, task.src.shape[1], 2 * task.weights.shape[1]))
        # Only a float16 holds every integer zero point exactly, on top of its power of two.
        and (zero_points is None or (zero_points.dtype == UINT8 and dtype == FLOAT16))
    )


def cut_for_warps(plan: ClPlan, task: BlockProduct) -> tuple[int, dict[str, Any]]:
    """The work-groups for each row, and the kernel's definitions."""
    slices, filters = ceil_div(task.src.shape[1], _SLICE), task.dst.shape[1]

    def groups(team: int, tiles: int) -> int:
        return ceil_div(filters, _WARPS // team * tiles * _TILE)

    def steps(team: int, tiles: int) -> int:
        own = ceil_div(slices, team)
        return ceil_div(own, ceil_div(own, _HELD // tiles))

    def time(team: int, tiles: int) -> float:
        """In products of a tile. Pairing cells takes half as long, and waiting for loads twice."""
        waves = max(groups(team, tiles) / (2 * plan.device.compute_units), 1)
        rounds = ceil_div(slices, team * steps(team, tiles))
        return waves * rounds * (steps(team, tiles) * (tiles + 0.5) + 2)

    team, tiles = min(product((8, 4, 2, 1), (4, 2, 1)), key=lambda cut: time(*cut))
    macros = {"TEAM": team, "TILES": tiles, "STEPS": steps(team, tiles)}
    macros["IS_FLOAT16"] = int(task.src.dtype == FLOAT16)
    return groups(team, tiles), macros | mma_macros(task.src.dtype)

"""Attention of 16-bit floats on tensor cores; see `flash.cl`."""

from functools import partial
from typing import Any

from opslib._core.arrays import ceil_div, round_up
from opslib._core.sizes import largest, smallest
from opslib._core.tensor_info import FLOAT16, HALVES
from opslib._lowering.ir.tasks.attention import Attention
from opslib.cl._plan import ClPlan
from ...common.nvidia.mma import mma_macros
from ...common.nvidia.wgmma import wgmma_macro
from ..launches import Launch

# The sums and the queries of a wider head would not fit the registers.
_WIDEST_HEAD = 128
_TILE, _ALIGNMENT = 64, 1024


def _local_bytes(task: Attention, block: int) -> int:
    size, value_size = (round_up(n, 64) for n in (task.sizes.size, task.sizes.value_size))
    return 2 * (size * (_TILE + block) + value_size * block) + _ALIGNMENT


def suits_flash(plan: ClPlan, task: Attention) -> bool:
    dtype, device, sizes = task.query.dtype, plan.device, task.sizes
    return (
        device.has_tensor_cores
        and dtype in HALVES
        and dtype == task.key.dtype == task.value.dtype
        and all(0 < n <= _WIDEST_HEAD and n % 8 == 0 for n in (sizes.size, sizes.value_size))
        and (task.mask is None or smallest(sizes.keys) > 0)
        and device.group == 256
        and _local_bytes(task, 64) <= device.local_bytes
    )


def plan_flash(launch: Launch) -> None:
    plan, task = launch.plan, launch.task
    is_half, uses_wgmma = task.query.dtype == FLOAT16, plan.device.has_wgmma
    is_plain = task.mask is None and task.cap is None and 1e-20 < task.scale < 1e20
    # These leave room for five or four work-groups on a compute unit.
    block, registers = 64, 96 if is_plain and task.sizes.value_size <= 64 else 128
    tiles = largest(launch.planes * ceil_div(launch.rows, _TILE))
    if launch.parts == 1 and tiles <= 2 * plan.device.compute_units and uses_wgmma:
        # With so few, nothing hides a block's latencies, and longer blocks have fewer.
        block, registers = 128, 255
    is_one_wave = launch.parts > 1 or tiles <= plan.device.compute_units
    local_bytes, product = _local_bytes(task, block), partial(wgmma_macro, dtype=task.query.dtype)
    products: dict[str, Any] = {
        "FIRST_SCORE(sums, lhs, rhs)": product(block, adds=False),
        "SCORE(sums, lhs, rhs)": product(block),
        "MIX(sums, lhs, rhs)": product(
            round_up(task.sizes.value_size, 64), lhs_in_registers=True, transposes=True
        ),
    }
    launch.step(
        f"attention on {'wgmma' if uses_wgmma else 'tensor cores'}, {_TILE}x{block} tiles",
        f"staging mma {'hopper' * uses_wgmma} fragments flash",
        _TILE,
        group=128,
        local_bytes=local_bytes,
        uses_wgmma=uses_wgmma,
        # A chain has few work-groups, and too few registers for long blocks of wide heads.
        is_brief=(block == 64 or task.sizes.value_size <= 64) and is_one_wave,
        **products if uses_wgmma else {},
        USES_WGMMA=int(uses_wgmma),
        LOCAL_BYTES=local_bytes,
        BLOCK=block,
        REGISTERS=f'"{registers}"',
        HEAD_SIZE=task.sizes.size,
        HEAD_VALUES=task.sizes.value_size,
        **mma_macros(task.query.dtype),
        IS_FLOAT=1,
        TERMS=1 if is_half and plan.allow_tf32 else 2,
        LEADING_BITS="0xFFFFE000u" if is_half else "0xFFFF0000u",
        HEADROOM="15.0f" if is_half else "0.0f",
        IS_PLAIN=int(is_plain),
    )

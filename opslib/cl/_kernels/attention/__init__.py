"""The kernels of attention and its cache."""

from opslib._core.arrays import ceil_div
from opslib._core.sizes import indicator, largest, size_min, smallest
from opslib._lowering.ir.formulas.tracing import setting, trace
from opslib._lowering.ir.tasks.attention import Attention, RowUpdate
from opslib._lowering.ir.tensors import Written
from opslib.cl._plan import ClPlan, kernel_for
from .launches import FEW_ROWS, Launch
from .nvidia.flash import plan_flash, suits_flash

_BLOCK = 64
# A work-item holds at most this many columns of each row's sums. Wider heads take more groups.
_MAX_COLUMNS = 8


@kernel_for(Attention)
def plan_attention(plan: ClPlan, task: Attention) -> None:
    rows, kernel = task.sizes.rows, plan_flash if suits_flash(plan, task) else _plan_portable
    few, is_many = Launch(plan, task, size_min(rows, FEW_ROWS), 1), indicator(rows - FEW_ROWS)
    if smallest(rows) > FEW_ROWS or few.parts == 1:
        kernel(Launch(plan, task, rows, 1))
        return
    kernel(few._replace(runs=1 - is_many))
    if largest(rows) > FEW_ROWS:
        kernel(Launch(plan, task, rows, is_many))


def _plan_portable(launch: Launch) -> None:
    device, value_size = launch.plan.device, launch.task.sizes.value_size
    # With few rows, as in decoding, more of the work-items go to the keys.
    across = min(device.group, 16 if largest(launch.rows) > FEW_ROWS else _BLOCK)
    down = device.group // across

    def fits(own_rows: int, depth: int) -> bool:
        rows = own_rows * down
        floats = depth * (rows + _BLOCK + 8) + rows * (_BLOCK + across + 5)
        return 4 * floats <= device.local_bytes

    most = 4 if smallest(launch.rows) > FEW_ROWS or across < _BLOCK else 2
    wanted = (n for n in (4, 2) if n <= most and n * down // 2 < largest(launch.rows))
    own_rows = next((n for n in wanted if fits(n, 16)), 1)
    # Deeper slices take fewer barriers, as long as several work-groups fit a compute unit.
    depth = next((n for n in (64, 32) if n * own_rows <= 128 and fits(own_rows, n)), 16)
    columns = min(_MAX_COLUMNS, 1 << (ceil_div(value_size, across) - 1).bit_length())
    columns = max(columns, ceil_div(4, across))
    launch.step(
        f"attention, {own_rows * down}x{_BLOCK} tiles",
        "attention",
        own_rows * down,
        column_parts=ceil_div(value_size, columns * across),
        ACROSS=across,
        OWN_ROWS=own_rows,
        OWN_COLUMNS=columns,
        BLOCK=_BLOCK,
        DEPTH=depth,
        GPU_UNROLLING='_Pragma("unroll 16")' if device.is_gpu else '_Pragma("unroll 1")',
    )


@kernel_for(RowUpdate)
def plan_row_update(plan: ClPlan, task: RowUpdate) -> None:
    (_, planes, count, width), capacity = task.rows.shape, task.dst.shape[2]
    plan.step(
        "copy of a cache",
        "growth",
        groups=plan.groups_for(task.dst.info.size),
        tensors={"src": task.src, "dst": Written(task.dst)},
        formulas={"fill": trace(lambda: setting(task.fill, task.dst.dtype))},
        sizes={
            "ITEMS": task.dst.info.size,
            "OLD": task.src.shape[2] * width,
            "NEW": capacity * width,
        },
        only_moves=True,
    )
    if largest(count):
        plan.step(
            "rows into a cache",
            "row_update",
            groups=plan.groups_for(task.rows.info.size),
            tensors={"rows": task.rows, "positions": task.positions, "dst": Written(task.dst)},
            sizes={
                "ITEMS": task.rows.info.size,
                "PLANES": planes,
                "COUNT": count,
                "WIDTH": width,
                "CAPACITY": capacity,
                "STRIDE": task.rows.steps[:3],
            },
            WRAPS=int(task.wraps),
        )

"""The kernels of attention and its cache."""

from opslib._core.arrays import ceil_div
from opslib._core.sizes import largest, size_min
from opslib._core.tensor_info import FLOAT32
from opslib._lowering.ir.formulas.quantization import widening
from opslib._lowering.ir.formulas.tracing import Expr, setting, trace, where
from opslib._lowering.ir.tasks.attention import MASKED, Attention, RowUpdate
from opslib._lowering.ir.tensors import Written
from opslib.cl._plan import ClPlan, kernel_for

_BLOCK = 64
_DEPTH = 16
# A work-item holds at most this many columns of each row's sums. Wider heads take more groups.
_MAX_COLUMNS = 8


@kernel_for(Attention)
def plan_attention(plan: ClPlan, task: Attention) -> None:
    sizes, group = task.sizes, plan.device.group
    # With few rows, as in decoding, more of the work-items go to the keys.
    across = min(group, 16 if largest(sizes.rows) > 8 else _BLOCK)
    down = group // across

    def local_bytes(rows: int) -> int:
        return 4 * (rows * (_BLOCK + across + _DEPTH + 3) + _BLOCK * (_DEPTH + 1))

    fitting = (n for n in (4, 2) if local_bytes(n * down) <= plan.device.local_bytes)
    own_rows = next((n for n in fitting if n * down // 2 < largest(sizes.rows)), 1)
    columns = min(_MAX_COLUMNS, 1 << (ceil_div(sizes.value_size, across) - 1).bit_length())
    row_parts = ceil_div(sizes.rows, own_rows * down)
    column_parts = ceil_div(sizes.value_size, columns * across)

    def average(total: Expr, weight: Expr) -> Expr:
        return where(weight.eq(0), setting(task.fill, FLOAT32), total / weight).to(task.dst.dtype)

    # A reach beyond all the keys is as good as none, and keeps the indices narrow.
    farthest = sizes.queries + sizes.keys + abs(task.offset)
    tensors = {name: getattr(task, name) for name in ("query", "key", "value", "mask", "lengths")}
    plan.step(
        f"attention, {own_rows * down}x{_BLOCK} tiles",
        "attention",
        groups=sizes.batch * sizes.key_heads * row_parts * column_parts,
        tensors=tensors | {"dst": Written(task.dst)},
        formulas={
            **{
                f"load_{name}": widening(getattr(task, name).dtype, 0)
                for name in ("query", "key", "value")
            },
            "scaled": trace(lambda x: x * setting(task.scale, FLOAT32), FLOAT32),
            "cap": task.cap,
            "bias": task.bias,
            "masked": MASKED,
            "average": trace(average, FLOAT32, FLOAT32),
        },
        sizes={
            **{f"{name.upper()}_STRIDE": x for name, x in task.strides._asdict().items()},
            "KEY_HEADS": sizes.key_heads,
            "HEAD_GROUP": sizes.group,
            "ROWS": sizes.rows,
            "KEYS": sizes.keys,
            "SIZE": sizes.size,
            "VALUE_SIZE": sizes.value_size,
            "ROW_PARTS": row_parts,
            "COLUMN_PARTS": column_parts,
            "BEFORE": size_min(task.before, farthest),
            "AFTER": size_min(task.after, farthest),
            "OFFSET": task.offset,
            "FROM_END": int(task.counts_from_end),
        },
        ACROSS=across,
        OWN_ROWS=own_rows,
        OWN_COLUMNS=columns,
        BLOCK=_BLOCK,
        DEPTH=_DEPTH,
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

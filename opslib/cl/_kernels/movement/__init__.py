"""Strided copies and padding, on unsigned integers as wide as the elements or their halves."""

import math

import numpy as np

from opslib._core.arrays import ceil_div
from opslib._core.sizes import largest
from opslib._lowering.ir.formulas.tracing import trace
from opslib._lowering.ir.strides import LoopAxis, count, dense_strides
from opslib._lowering.ir.tasks.movement import Border, Copy
from opslib._lowering.ir.tensors import Tensor, Written
from opslib.cl._plan import ClPlan, kernel_for
from ..elementwise import plan_rows

# With a narrower side, most of a tile would be empty and the caches gather just as well.
_MIN_TRANSPOSED_SIDE = 8
# These are in the order in which `border.cl` lists them.
_MODES = "constant", "reflect", "symmetric", "edge", "wrap"


def _as_words(tensor: Tensor) -> Tensor:
    """A view as (elements, words) of unsigned integers. Only a complex number has two words."""
    word = np.dtype(f"u{tensor.dtype.alignment}")
    return tensor.viewed((tensor.info.size, tensor.dtype.itemsize // word.itemsize), word)


def as_bits(tensor: Tensor) -> Tensor:
    """A view as unsigned integers, so that dtypes of one width share a program without float64."""
    return tensor.viewed(tensor.shape, np.dtype(f"u{tensor.dtype.itemsize}"))


@kernel_for(Copy)
def plan_copy(plan: ClPlan, task: Copy) -> None:
    word = np.dtype(f"u{task.dst.dtype.alignment}")
    src, dst = task.src.start(word), task.dst.start(word)
    dims = task.loops(task.dst.dtype.itemsize // word.itemsize)
    across = [dim for dim in dims[:-1] if dim.strides[0] == 1 == dims[-1].strides[1]]
    is_broad = (
        across and min(largest(across[-1].size), largest(dims[-1].size)) >= _MIN_TRANSPOSED_SIDE
    )
    if is_broad and _fits(plan, 32, dst):
        dims.remove(across[-1])
        _plan_transposition(plan, src, dst, dims[:-1], dims[-1], across[-1])
        return
    is_dense = all(dim.strides == (1, 1) for dim in dims)
    label = "copy" if is_dense else "strided copy"
    plan_rows(plan, label, trace(lambda x: x, dst.dtype), [src], dst, dims, only_moves=is_dense)


def _fits(plan: ClPlan, tile: int, dst: Tensor) -> bool:
    return tile * (tile + 1) * dst.dtype.itemsize <= plan.device.local_bytes


def _plan_transposition(
    plan: ClPlan, src: Tensor, dst: Tensor, outer: list[LoopAxis], rows: LoopAxis, columns: LoopAxis
) -> None:
    def suits(tile: int) -> bool:
        sides = largest(rows.size), largest(columns.size)
        covered = math.prod(ceil_div(side, tile) * tile for side in sides)
        return _fits(plan, tile, dst) and 2 * covered <= 3 * math.prod(sides)

    large = plan.specialises(count([*outer, rows, columns])) and suits(64)
    tile = 64 if large else 32
    plan.step(
        f"transpose {tile}x{tile}",
        "transpose",
        groups=count(outer) * ceil_div(rows.size, tile) * ceil_div(columns.size, tile),
        tensors={"src": src, "dst": Written(dst)},
        sizes={
            "HEIGHT": rows.size,
            "WIDTH": columns.size,
            "ROW_STEP": rows.strides[0],
            "COLUMN_STEP": columns.strides[1],
            "RANK": len(outer),
            "SIZE": [dim.size for dim in outer],
            "READ": [dim.strides[0] for dim in outer],
            "WRITE": [dim.strides[1] for dim in outer],
        },
        TILE=tile,
    )


@kernel_for(Border)
def plan_border(plan: ClPlan, task: Border) -> None:
    src, dst = _as_words(task.src), _as_words(task.dst)
    rank = 1 + max(n for n, size in enumerate(task.src.shape) if size != task.dst.shape[n])
    cell = math.prod(task.dst.shape[rank:]) * dst.shape[1]
    lanes = max(2, 16 // dst.dtype.itemsize)
    items = math.prod(task.dst.shape[:rank]) * ceil_div(cell, lanes)
    fill = np.resize(np.frombuffer(task.fill.tobytes(), dst.dtype), lanes)
    plan.step(
        f"pad, {task.mode}",
        "border",
        groups=plan.groups_for(items),
        tensors={"src": src, "dst": Written(dst), "fill": fill},
        sizes={
            "ITEMS": items,
            "CELL": cell,
            "RANK": rank,
            "SIZE": task.src.shape[:rank],
            "PADDED": task.dst.shape[:rank],
            "BEFORE": task.before[:rank],
            "STRIDE": [stride * cell for stride in dense_strides(task.src.shape[:rank])],
            "MODE": _MODES.index(task.mode),
        },
        LANES=lanes,
    )

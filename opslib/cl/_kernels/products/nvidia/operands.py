"""Brings the operands of a product into the forms that the tensor-core kernels copy."""

from dataclasses import replace

import numpy as np

from opslib._core.arrays import ceil_div, round_up
from opslib._core.sizes import largest, varies
from opslib._core.tensor_info import BYTES, HALVES, INT8, INT32, UINT8, TensorInfo
from opslib._lowering.ir.formulas.tracing import Expr, setting, trace
from opslib._lowering.ir.tasks.elementwise import Map
from opslib._lowering.ir.tasks.movement import Border, Copy
from opslib._lowering.ir.tasks.products import Product
from opslib._lowering.ir.tasks.reductions import Reduction
from opslib._lowering.ir.tensors import Buffer, Tensor, Written, temporary
from opslib.cl._plan import ClPlan
from opslib.ops._sliding import Axis

# The 16-bit floats of one copy, and of a line of L2.
_PIECE, _LINE = 8, 64


def laid_out(plan: ClPlan, task: Product) -> Product:
    return _in_whole_words(plan, _with_windows_as_cells(plan, _with_patches_as_cells(task)))


def _with_patches_as_cells(task: Product) -> Product:
    """Where windows tile a row, as ViT's do, each is one cell, which copies in larger pieces."""
    (*outer, width, channels), taps = task.src.shape, task.columns.taps
    if task.groups > 1 or varies(width) or task.columns != Axis(width, width // taps, taps, taps):
        return task
    if taps == 1 or width % taps or channels * task.src.dtype.itemsize % 16 == 0:
        return task
    src = task.src.viewed((*outer, width // taps, taps * channels))
    return replace(task, src=src, columns=Axis(width // taps, width // taps))


def _may_unfold(plan: ClPlan, task: Product) -> bool:
    return (
        plan.device.has_wgmma
        and task.src.dtype in HALVES
        and task.groups == 1
        and not varies(task.src.shape[1:])
        and task.src.shape[-1] <= 4
        and task.columns.dilation == 1
        and 1 < task.columns.taps <= 11
    )


def _with_windows_as_cells(plan: ClPlan, task: Product) -> Product:
    """An image's cells are too short for wgmma's copies, so each row of a window becomes one."""
    if not _may_unfold(plan, task):
        return task
    (images, height, width, channels), columns = task.src.shape, task.columns
    length = columns.taps * channels
    cell = max(1 << (length - 1).bit_length(), _PIECE)
    # A window's cells are contiguous, and as often as can be it starts a line of the cache.
    lead = task.rows.before * cell % _LINE
    shape = images, height, columns.outputs, cell
    info = TensorInfo(shape, task.src.dtype)
    # Large windows with few filters would need a workspace out of all proportion.
    if largest(info.nbytes) > min(
        2 * largest(task.dst.info.nbytes), plan.device.allocation_bytes // 8
    ):
        return task
    memory = Buffer(info.nbytes + lead * info.dtype.itemsize)
    steps = height * columns.outputs * cell, cell, height * cell, 1
    cells = Tensor(memory, info).shifted(lead).strided(steps)
    lines = ceil_div(lead + height * cell, _LINE)
    items = images * lines * columns.outputs * (_LINE // _PIECE)
    plan.step(
        "unfolding windows",
        "unfolding",
        groups=plan.groups_for(items),
        tensors={"src": task.src, "dst": Written(cells)},
        sizes={
            "ITEMS": items,
            "LENGTH": length,
            "CELL": cell,
            "LEAD": lead,
            "LINES": lines,
            "HEIGHT": height,
            "OUTPUTS": columns.outputs,
            "ROW": width * channels,
            "STRIDE": columns.stride * channels,
            "BEFORE": columns.before * channels,
        },
        LANES=_PIECE,
        LINE=_LINE,
    )
    weights = task.weights.viewed((*task.weights.shape[:2], task.rows.taps, length))
    with plan.packing():
        weights = _padded(plan, weights, cell, 0)
    weights = weights.viewed((*weights.shape[:2], task.rows.taps * cell))
    return replace(task, src=cells, weights=weights, columns=Axis(shape[2], shape[2]))


def _padded(plan: ClPlan, tensor: Tensor, channels: int, fill: int) -> Tensor:
    if channels == tensor.shape[-1]:
        return tensor
    result = temporary(TensorInfo((*tensor.shape[:-1], channels), tensor.dtype))
    plan.add(Border(tensor, result, (0,) * 4, "constant", np.array(fill, tensor.dtype)))
    return result


def _in_whole_words(plan: ClPlan, task: Product) -> Product:
    """Repacks the operands: weights signed and depth-last, and channels padded to 32-bit words."""
    src, weights = task.src, task.weights
    sets, filters = weights.shape[0], task.dst.shape[-1]
    channels, taps = src.shape[-1] // task.groups, task.rows.taps * task.columns.taps
    wanted = round_up(channels, 4 // src.dtype.itemsize)

    with plan.packing():
        if not task.depth_is_last:
            given = weights
            weights = temporary(TensorInfo((sets, filters, channels), given.dtype))
            plan.add(Copy(given, weights, (filters * channels, 1, filters)))
        if weights.dtype == UINT8:
            given, weights = weights, temporary(TensorInfo(weights.shape, INT8))
            plan.add(Map(trace(lambda x: (x ^ 0x80).bits_as(INT8), UINT8), (given,), weights))
        weights = _padded(plan, weights.viewed((sets, filters, taps, channels)), wanted, 0)
    return replace(
        task,
        src=_padded(plan, src, wanted * task.groups, task.src_zero_point),
        weights=weights.viewed((sets, filters, taps * wanted)),
        weights_zero_point=0,
        depth_is_last=True,
    )


def zero_point_sums_of(plan: ClPlan, task: Product) -> Tensor | None:
    """Each filter's correction for the input's zero point: ``-zero_point * sum(weights)``."""
    if task.src.dtype not in BYTES:
        return None

    def finish(total: Expr) -> Expr:
        return total * setting(-task.src_zero_point, INT32)

    sums = temporary(TensorInfo(task.weights.shape[:2], INT32))
    load = trace(lambda weight, position: weight.to(INT32), INT8, INT32)
    plan.add(Reduction(task.weights, sums, frozenset({2}), "sum", load, trace(finish, INT32)))
    return sums

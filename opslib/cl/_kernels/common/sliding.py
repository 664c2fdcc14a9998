"""How pooling and depthwise convolution share their outputs among work-items."""

from opslib._core.arrays import ceil_div
from opslib._core.sizes import largest
from opslib._lowering.ir.tasks.pooling import Pool
from opslib._lowering.ir.tasks.products import Product
from opslib._lowering.ir.tensors import Tensor, image_steps, pitch_of
from opslib.cl._plan import ClPlan, Size
from opslib.ops._sliding import Axis

LANES_PER_ITEM = 4
MAX_UNROLLED_TAPS = 7


def window_sizes(rows: Axis, columns: Axis) -> dict[str, Size]:
    sizes: dict[str, Size] = {"HEIGHT": rows.size, "WIDTH": columns.size}
    for direction, axis in (("DOWN", rows), ("ACROSS", columns)):
        for field in ("outputs", "taps", "stride", "dilation", "before"):
            sizes[f"{field.upper()}_{direction}"] = getattr(axis, field)
    return sizes | {"IS_PADDED": int(rows.leaves_input or columns.leaves_input)}


def step_sizes(src: Tensor) -> dict[str, Size]:
    return dict(zip(("IMAGE_STEP", "ROW_STEP", "CELL_STEP"), image_steps(src), strict=True))


def sliding_layout(task: Pool | Product, lanes: int, run: int) -> tuple[int, dict[str, Size]]:
    """The number of work-items, and the sizes for `ClPlan.step`."""
    images, height, width, filters = task.dst.shape
    items = images * ceil_div(height, run) * width * ceil_div(filters, lanes)
    return items, window_sizes(task.rows, task.columns) | {
        "ITEMS": items,
        "CHANNELS": task.src.shape[-1],
        "FILTERS": filters,
        "PITCH": pitch_of(task.dst),
        **step_sizes(task.src),
    }


def rows_per_item(plan: ClPlan, task: Pool | Product) -> int:
    """Vertically adjacent windows overlap, so a work-item takes several if there are plenty."""
    plenty = largest(task.dst.info.size) >= 2**13 * plan.device.compute_units
    if not plenty or not plan.specialises(task.dst.info.size):
        return 1
    return 4 if task.rows.stride == 1 else 2

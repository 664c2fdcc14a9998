"""The last step of a transposed convolution, which interleaves the outputs of its phases."""

from typing import Any

from opslib._core.arrays import ceil_div
from opslib._lowering.ir.tasks.products import Interleaving
from opslib._lowering.ir.tensors import Written
from opslib.cl._plan import ClPlan, kernel_for
from ..movement import as_bits


@kernel_for(Interleaving)
def plan_interleaving(plan: ClPlan, task: Interleaving) -> None:
    images, height, width, channels = task.dst.shape
    lanes = 16 // task.dst.dtype.itemsize
    items = images * height * width * ceil_div(channels, lanes)
    numbers = range(len(task.sources))
    defines: dict[str, Any] = {"FOR_SOURCES(DO)": " ".join(f"DO({n})" for n in numbers)}
    plan.step(
        "interleave phases",
        "interleaving",
        groups=plan.groups_for(items),
        tensors={
            **{f"src{n}": as_bits(task.sources[n]) for n in numbers},
            "dst": Written(as_bits(task.dst)),
            "image_strides": task.image_strides,
            "row_parts": task.rows.parts,
            "row_offsets": task.rows.offsets,
            "column_parts": task.columns.parts,
            "column_offsets": task.columns.offsets,
        },
        sizes={
            "ITEMS": items,
            "HEIGHT": height,
            "WIDTH": width,
            "CHANNELS": channels,
            "PARTS_DOWN": task.columns.offsets.shape[1],
            "PARTS_ACROSS": task.rows.offsets.shape[1],
        },
        LANES=lanes,
        **defines,
    )

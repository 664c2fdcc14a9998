"""Resizing, and the interleaving of a transposed convolution's phases."""

from typing import Any

import numpy as np

from ..._arrays import ceil_div
from ..._lowering.plan import Tensor, Written
from ..._lowering.resizing import Resampling
from ..._lowering.transposed_conv import Interleaving
from .._step import Argument, ClPlan


def _as_bits(tensor: Tensor) -> Tensor:
    """Copies of all the dtypes of one width share a program, and need no float64."""
    return tensor.viewed(tensor.shape, np.dtype(f"u{tensor.dtype.itemsize}"))


def plan_resampling(plan: ClPlan, task: Resampling) -> None:
    _, height, width, channels = task.src.shape
    _, outputs_down, outputs_across, _ = task.dst.shape
    src, dst = (x if task.mixing else _as_bits(x) for x in (task.src, task.dst))
    tensors: dict[str, Argument] = {"src": src, "dst": Written(dst)}
    for axis, taps in ("row", task.rows), ("column", task.columns):
        tensors[f"{axis}_cells"] = taps.cells
        tensors[f"{axis}_weights"] = taps.weights if task.mixing else None
    plan.step(
        "bilinear resampling" if task.mixing else "nearest resampling",
        "resampling",
        groups=plan.groups_for(ceil_div(dst.info.size, 4)),
        tensors=tensors,
        formulas=task.mixing._asdict() if task.mixing else {},
        sizes={
            "ELEMENTS": dst.info.size,
            "HEIGHT": height,
            "WIDTH": width,
            "CHANNELS": channels,
            "OUTPUTS_DOWN": outputs_down,
            "OUTPUTS_ACROSS": outputs_across,
        },
        TAPS=task.rows.cells.shape[1],
    )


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
            **{f"src{n}": _as_bits(task.sources[n]) for n in numbers},
            "dst": Written(_as_bits(task.dst)),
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

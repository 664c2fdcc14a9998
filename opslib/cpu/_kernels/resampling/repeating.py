"""Nearest upsampling of narrow pixels by small whole factors, where every shuffle is a constant."""

import numpy as np

from opslib._lowering.ir.tasks.resampling import Resampling, Taps
from opslib._lowering.ir.tensors import Written
from opslib.cpu._codegen import Ptr, Span, Strip, Target, current_target, loop, overlapping_strips
from opslib.cpu._plan import CpuPlan, Units

_MAX_FACTOR = 4
_MAX_CHANNELS = 4


def _factor(taps: Taps, size: int) -> int | None:
    factor, rest = divmod(len(taps.cells), size)
    if rest or not 1 <= factor <= _MAX_FACTOR:
        return None
    return factor if (taps.cells[:, 0] == np.arange(len(taps.cells)) // factor).all() else None


def suits_repeating(task: Resampling, target: Target) -> bool:
    _, height, width, channels = task.src.shape
    is_narrow = (
        channels <= _MAX_CHANNELS and channels * task.src.dtype.itemsize < target.vector_bytes
    )
    if task.mixing or not is_narrow:
        return False
    return None not in (_factor(task.rows, height), _factor(task.columns, width))


def plan_repeating(plan: CpuPlan, task: Resampling) -> None:
    images, height, width, channels = task.src.shape
    word = np.dtype(f"u{task.src.dtype.itemsize}")
    plan.step(
        "repeat pixels",
        repeat,
        src=task.src.viewed((0,), word),
        dst=Written(task.dst.viewed((0,), word)),
        rows=Units(images * height, 2 * task.dst.info.nbytes / plan.target.vector_bytes),
        width=width,
        channels=channels,
        down=task.dst.shape[1] // height,
        across=task.dst.shape[2] // width,
    )


def repeat(
    src: Ptr, dst: Ptr, rows: Span, *, width: int, channels: int, down: int, across: int
) -> None:
    """A unit is a row of the input."""
    register = current_target().vector_bytes // src.dtype.itemsize
    pixels = min(register // (channels & -channels), 1 << width.bit_length() - 1)
    picks = [n // across * channels + c for n in range(pixels * across) for c in range(channels)]
    line = width * across * channels
    with loop(rows) as row:
        x, y = src + row * (width * channels), dst + row * (down * line)
        for strip in overlapping_strips(width, pixels, pixels):
            cells = x.load(Strip.whole(strip.offset * channels, pixels * channels))
            repeated = cells.shuffle(picks)
            for copy in range(down):
                start = strip.offset * (across * channels) + copy * line
                y.store(Strip.whole(start, len(picks)), repeated)

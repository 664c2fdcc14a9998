"""The bytes of a task's inputs that it does not touch, which must not count toward its GB/s."""

import math
from typing import Any

import numpy as np

from opslib._core.sizes import largest
from opslib.ops._sliding import Axis
from ..ir.tasks.attention import RowUpdate
from ..ir.tasks.detection import RoiPooling, RoiSampling, Suppression
from ..ir.tasks.indexing import Gather
from ..ir.tasks.movement import Copy
from ..ir.tasks.pooling import Pool
from ..ir.tasks.resampling import Resampling


def skipped_bytes(task: Any) -> int:
    """Where the data decide what is read, only what is certain to be read counts."""
    match task:
        case Suppression():
            return largest(task.boxes.info.nbytes)
        case RowUpdate():
            whole, rows = (largest(x.info.nbytes) for x in (task.dst, task.rows))
            return largest(task.src.info.nbytes) + max(whole - rows, 0)
        case Gather() | RoiPooling() | RoiSampling():
            read = task.dst.info.size
        case Copy():
            read = math.prod(
                n for n, step in zip(task.dst.shape, task.strides, strict=True) if step != 0
            )
        case Pool():
            images, _, _, channels = task.src.shape
            read = images * _covered(task.rows) * _covered(task.columns) * channels
        case Resampling():
            images, _, _, channels = task.src.shape
            rows, columns = (np.unique(taps.cells).size for taps in (task.rows, task.columns))
            read = images * rows * columns * channels
        case _:
            return 0
    return int(max(largest(task.src.info.size) - largest(read), 0) * task.src.dtype.itemsize)


def _covered(axis: Axis) -> int:
    """How many cells lie in some window."""
    if axis.varies:
        return axis.size
    starts = np.arange(axis.outputs) * axis.stride - axis.before
    cells = np.unique(np.add.outer(starts, np.arange(axis.taps) * axis.dilation))
    return int(np.count_nonzero((cells >= 0) & (cells < axis.size)))

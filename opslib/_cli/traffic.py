"""The bytes of a layer's inputs that it does not touch, which must not count toward its GB/s."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from .._kernel import Kernel
from .._lowering.box_tasks import Gather, RoiPooling, RoiSampling, Suppression
from .._lowering.lower import lower_kernel
from .._lowering.plan import Plan
from .._lowering.resizing import Resampling
from .._lowering.tasks import Copy, Pool
from ..ops._sliding import Axis


def skipped_bytes(kernel: Kernel) -> dict[tuple[str, int], int]:
    """By the name of a layer and the size of all its tensors."""
    # In this plan each task is its own step, so a layer leads back to its task.
    plan = Plan[Any](defaultdict(lambda: lambda plan, task: plan.steps.append(task)))
    lower_kernel(plan, kernel.op, dict(kernel.infos))
    return {(x.name, x.nbytes): _skipped(plan.steps[x.steps.start]) for x in plan.layers if x.steps}


def _skipped(task: Any) -> int:
    """Where the data decide what is read, only what is certain to be read counts."""
    match task:
        case Suppression():
            return task.boxes.info.nbytes
        case Gather() | RoiPooling() | RoiSampling():
            read = task.dst.info.size
        case Copy():
            read = math.prod(
                n for n, step in zip(task.dst.shape, task.strides, strict=True) if step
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
    return int(max(task.src.info.size - read, 0) * task.src.dtype.itemsize)


def _covered(axis: Axis) -> int:
    """How many cells lie in some window."""
    starts = np.arange(axis.outputs) * axis.stride - axis.before
    cells = np.unique(np.add.outer(starts, np.arange(axis.taps) * axis.dilation))
    return int(np.count_nonzero((cells >= 0) & (cells < axis.size)))

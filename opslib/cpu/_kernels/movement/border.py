"""Padding, in one pass over the output. It works on bytes, so that all dtypes share its code."""

import math
from typing import NamedTuple

import numpy as np

from opslib._core.sizes import largest
from opslib._core.tensor_info import UINT8
from opslib._lowering.ir.tasks.movement import Border
from opslib._lowering.ir.tensors import Written
from opslib.cpu._codegen import (
    Index,
    Ptr,
    Scalar,
    Span,
    Strip,
    Vec,
    loop,
    maximum,
    minimum,
    strips,
    when,
    where,
)
from opslib.cpu._codegen.values import scalar
from opslib.cpu._plan import CpuPlan, MayVary, Units, kernel_for
from ..common.coordinates import coordinates
from .copy import copy_run

_FILL_BYTES = 64
# Cells this large are rows of their own, which gives the threads more units to share.
_LARGE_CELL_BYTES = 512


class _Axis(NamedTuple):
    size: int
    before: int
    padded: int

    def source(self, position: Scalar, mode: str) -> Scalar:
        """The input cell at an output position. In constant mode it may lie outside."""
        index = position - self.before
        if mode == "constant" or self.padded == self.size:
            return index
        if mode == "edge":
            return minimum(maximum(index, 0), self.size - 1)
        if mode == "wrap":
            return (position + (self.size - self.before % self.size)) % self.size
        repeats_edge = int(mode == "symmetric")
        index = where(index < 0, -repeats_edge - index, index)
        return where(index < self.size, index, 2 * self.size - 2 + repeats_edge - index)


@kernel_for(Border)
def plan_border(plan: CpuPlan, task: Border) -> None:
    axes = list(map(_Axis, task.src.shape, task.before, task.dst.shape))
    cell = task.dst.dtype.itemsize
    while axes and axes[-1].padded == axes[-1].size:
        cell *= axes.pop().size
    row = axes.pop() if largest(cell) < _LARGE_CELL_BYTES else _Axis(1, 0, 1)
    rows = math.prod(axis.padded for axis in axes)
    plan.step(
        f"pad, {task.mode}",
        pad_rows,
        src=task.src.viewed((0,), UINT8),
        dst=Written(task.dst.viewed((0,), UINT8)),
        fill=np.resize(np.frombuffer(task.fill.tobytes(), UINT8), _FILL_BYTES),
        rows=Units(rows, task.dst.info.nbytes / plan.machine.copy_bandwidth + 5 * rows),
        outer=MayVary(tuple(axes)),
        row=MayVary(row),
        cell=MayVary(cell),
        mode=task.mode,
    )


def pad_rows(
    src: Ptr,
    dst: Ptr,
    fill: Ptr,
    rows: Span,
    *,
    outer: tuple[_Axis, ...],
    row: _Axis,
    cell: int,
    mode: str,
) -> None:
    pattern = fill.load(Strip.whole(0, _FILL_BYTES))
    with loop(rows) as number:
        source_row: Index = 0
        inside = scalar(True, np.dtype(bool))
        positions = coordinates(number, [axis.padded for axis in outer])
        for position, axis in zip(positions, outer, strict=True):
            index = axis.source(position, mode)
            source_row = source_row * axis.size + index
            inside &= (index >= 0) & (index < axis.size)
        x, y = src + source_row * (row.size * cell), dst + number * (row.padded * cell)

        with when(inside):
            copy_run(x, y + row.before * cell, row.size * cell)
            for begin, end in ((0, row.before), (row.before + row.size, row.padded)):
                if mode == "constant":
                    _fill(y + begin * cell, (end - begin) * cell, pattern)
                    continue
                with loop(begin, end) as position:
                    copy_run(x + row.source(position, mode) * cell, y + position * cell, cell)
        if mode == "constant":
            with when(~inside):
                _fill(y, row.padded * cell, pattern)


def _fill(out: Ptr, nbytes: int, pattern: Vec) -> None:
    for strip in strips(nbytes, pattern.lanes):
        out.store(strip, pattern)

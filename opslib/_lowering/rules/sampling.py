"""The rules for sampling: tables of each output's cells and weights, and then their sums."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.tensor_info import FLOAT32, INT32, INT64, TensorInfo
from opslib.ops.resampling import size_pair
from opslib.ops.sampling import CUBIC_COEFFICIENT
from ..ir.formulas.tracing import Expr, clamp, polynomial, setting, where
from ..ir.plan import Plan
from ..ir.strides import dense_strides
from ..ir.tasks.sampling import WeightedRows
from ..ir.tensors import Tensor, temporary
from .dispatch import rule_for
from .elementwise import as_float32, map_into, mapped, written_as_float32
from .movement import as_nhwc, counting, permuted, written_as_nhwc

# A position this far outside an image has no tap inside it.
_FAR = 3
_TAPS = {"nearest": (0,), "bilinear": (0, 1), "cubic": (-1, 0, 1, 2)}


def _weight(mode: str, distance: Expr) -> Expr:
    if mode != "cubic":
        return 1 - distance
    a = CUBIC_COEFFICIENT
    near, far = (1, 0, -a - 3, a + 2), (-4 * a, 8 * a, -5 * a, a)
    return where(distance > 1, polynomial(distance, far), polynomial(distance, near))


def _sample(
    plan: Plan[Any],
    src: Tensor,
    images: Tensor,
    positions: Sequence[Tensor],
    dst: Tensor,
    mode: str,
    inside: Callable[[Expr, int], Expr],
) -> None:
    """Samples float32 channels-last ``src``. ``inside(cell, size)`` gives the cell to read, or -1.

    ``images``, -1 for none, and ``positions`` broadcast to the axes of ``dst`` before its last.
    """
    sizes, offsets, rank = src.shape[1:-1], _TAPS[mode], len(positions)
    outputs, strides = dst.shape[:-1], dense_strides(src.shape[:-1])
    taps = [
        x.reshape(-1, *[1] * len(outputs))
        for x in np.array(offsets, FLOAT32)[np.indices([len(offsets)] * rank)]
    ]

    def weight(*values: Expr) -> Expr:
        pairs = zip(values[:rank], values[rank:], strict=True)
        return reduce(
            Expr.__mul__, (_weight(mode, abs(x - x.apply("floor") - tap)) for x, tap in pairs)
        )

    def row(image: Expr, *values: Expr) -> Expr:
        axes = zip(values[:rank], values[rank:], sizes, strict=True)
        cells = [image, *(inside(x.apply("floor") + tap, size).to(INT32) for x, tap, size in axes)]
        offset = reduce(
            Expr.__add__, (x * setting(n, INT32) for x, n in zip(cells, strides, strict=True))
        )
        # A term of no weight is left out, so that an infinite neighbour does no harm.
        return where((reduce(Expr.__or__, cells) < 0) | weight(*values).eq(0), -1, offset)

    rows, weights = (
        temporary(TensorInfo((len(offsets) ** rank, *outputs), x)) for x in (INT32, FLOAT32)
    )
    map_into(plan, row, [images, *positions, *taps], rows)
    map_into(plan, weight, [*positions, *taps], weights)
    tables = [x.viewed((x.shape[0], math.prod(outputs))) for x in (rows, weights)]
    src, dst = (x.viewed((1, math.prod(x.shape[:-1]), x.shape[-1])) for x in (src, dst))
    plan.add(WeightedRows(src, tables[0], tables[1], dst))


def _reflected(x: Expr, size: int, margin: float) -> Expr:
    """Mirrors a position at ``margin`` beyond the centres of the outermost cells."""
    span = setting(size, FLOAT32) + (2 * margin - 1)
    folded = span - abs(abs(x + margin).apply("remainder", span * 2) - span) - margin
    return where(folded.eq(folded), folded, 0)


def _or_none(cell: Expr, size: int) -> Expr:
    return where((cell > -1) & (cell < setting(size, cell.dtype)), cell, -1)


@rule_for(ops.GridSample)
def lower_grid_sample(
    plan: Plan[Any], op: ops.GridSample, src: Tensor, grid: Tensor, dst: Tensor
) -> None:
    margin, rank = 0 if op.align_corners else 0.5, grid.shape[-1]
    layout = op.layout.replace("hw", "dhw"[-rank:])

    def position(size: int, x: Expr) -> Expr:
        length = setting(size, FLOAT32)
        x = (x.to(FLOAT32) + 1) * (length + (2 * margin - 1)) * 0.5 - margin
        x = _reflected(x, size, margin) if op.padding == "reflection" else x
        x = clamp(where(x.eq(x), x, -_FAR), -_FAR, length + _FAR)
        return x.apply("round") if op.mode == "nearest" else x

    def inside(cell: Expr, size: int) -> Expr:
        if op.padding == "zeros":
            return _or_none(cell, size)
        cell = _reflected(cell, size, margin) if op.padding == "reflection" else cell
        return clamp(cell, 0, setting(size - 1, FLOAT32))

    x, images, count = (
        as_nhwc(plan, as_float32(plan, src), layout),
        grid.shape[0],
        math.prod(grid.shape[1:-1]),
    )
    planes = permuted(plan, grid.viewed((images * count, rank)), (1, 0)).viewed((images, count))
    positions = [
        mapped(plan, partial(position, size), planes.shifted((rank - 1 - n) * images * count))
        for n, size in enumerate(x.shape[1:-1])
    ]
    numbers = mapped(plan, lambda n: n.to(INT32), counting(plan, images).viewed((images, 1)))
    with written_as_float32(plan, dst) as reals, written_as_nhwc(plan, reals, layout) as out:
        _sample(
            plan, x, numbers, positions, out.viewed((images, count, x.shape[-1])), op.mode, inside
        )


@rule_for(ops.CropResize)
def lower_crop_resize(
    plan: Plan[Any], op: ops.CropResize, src: Tensor, boxes: Tensor, images: Tensor, dst: Tensor
) -> None:
    x, count = as_nhwc(plan, as_float32(plan, src), op.layout), images.info.size
    corners = permuted(plan, as_float32(plan, boxes), (1, 0)).viewed((count, 1, 1))

    def positions(axis: int) -> Tensor:
        """They are -1 where they fall outside the image."""
        last, outputs = setting(x.shape[1 + axis] - 1, FLOAT32), size_pair(op.size)[axis]

        def position(start: Expr, stop: Expr, step: Expr) -> Expr:
            at = (start + stop) * 0.5 * last
            if outputs > 1:
                at = start * last + step * ((stop - start) * last / setting(outputs - 1, FLOAT32))
            cell = (at + 0.5).apply("floor") if op.mode == "nearest" else at
            return where(at.eq(at) & ~(at < 0) & ~(at > last), cell, -1)

        shape = (outputs, 1) if axis == 0 else (1, outputs)
        steps, result = (
            np.arange(outputs, dtype=FLOAT32).reshape(shape),
            temporary(TensorInfo((count, *shape), FLOAT32)),
        )
        map_into(
            plan,
            position,
            [corners.shifted(axis * count), corners.shifted((axis + 2) * count), steps],
            result,
        )
        return result

    def filled(value: Expr, image: Expr, y: Expr, x: Expr) -> Expr:
        return where((image < 0) | (y < 0) | (x < 0), setting(op.fill, FLOAT32), value)

    numbers = mapped(
        plan, lambda n: _or_none(n.to(INT64), x.shape[0]).to(INT32), images.viewed((count, 1, 1))
    )
    places = [positions(0), positions(1)]
    with written_as_nhwc(plan, dst, op.layout) as out:
        sums = out if op.fill == 0 else temporary(out.info)
        _sample(plan, x, numbers, places, sums, op.mode, _or_none)
        if sums is not out:
            map_into(
                plan, filled, [sums, *(y.viewed((*y.shape, 1)) for y in (numbers, *places))], out
            )

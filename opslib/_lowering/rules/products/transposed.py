"""Transposed convolution, as ordinary convolutions and an interleaving of their results.

Along an axis, outputs that are a stride apart make a *phase*. Only every so many taps add to a
phase, and those, reversed, are an ordinary convolution with no stride. Phases have at most two
numbers of taps. Those with the same number make a *part*, which is one convolution with a set of
filters for each phase. So there are at most four convolutions, and no zero is inserted.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from opslib import ops
from opslib._core.arrays import Array, ceil_div
from opslib._core.sizes import require_fixed, varies
from opslib._core.tensor_info import QuantizationInfo, TensorInfo, is_per_channel, scales
from opslib._lowering.ir.plan import Plan
from opslib._lowering.ir.strides import broadcast_strides, dense_strides
from opslib._lowering.ir.tasks.movement import Copy
from opslib._lowering.ir.tasks.products import Interleaving, Origins
from opslib._lowering.ir.tensors import Tensor, temporary
from opslib.ops._checks import channels_last
from opslib.ops._product_types import common_zero_point
from opslib.ops._sliding import Axis
from opslib.ops.products import Spread
from ..dispatch import rule_for
from ..movement import as_nhwc, permuted, written_as_nhwc
from .plain import lower_conv

# Each phase of a varying length may take a step of its own.
_MAX_VARYING_PHASES = 1024


class _Part(NamedTuple):
    """Phases that share a convolution. Each starts at its own tap, and steps by ``period``."""

    phases: range
    period: int
    axis: Axis

    @property
    def last_tap(self) -> int:
        """The last tap of the first phase."""
        return self.phases.start + (self.axis.taps - 1) * self.period


class _Split(NamedTuple):
    """An axis in parts, of which None stands for the outputs that no input reaches."""

    parts: list[_Part | None]
    # For each output: its part's number, and its position and its phase in that part's result.
    numbers: Array
    positions: Array
    phases: Array

    @property
    def is_regular(self) -> bool:
        """Whether one part gives all the outputs in order, so that a copy can interleave them."""
        part, *others = self.parts
        if part is None or others:
            return False
        order = self.positions * len(part.phases) + self.phases
        return np.array_equal(order, np.arange(part.axis.outputs * len(part.phases)))


def _split(spread: Spread) -> _Split:
    size, outputs, taps, stride, dilation, before = spread
    period, spacing = spread.period, dilation * spread.period // stride
    parts: list[_Part | None] = []
    numbers, positions, phases = np.zeros((3, outputs), np.int64)
    numbers[:] = -1
    for firsts in range(taps % period), range(taps % period, min(period, taps)):
        count = ceil_div(taps - firsts.start, period)
        for phase, first in enumerate(firsts):
            for step, tap in enumerate(range(first, taps, period)):
                start = tap * dilation - before
                cells = np.arange(
                    max(0, ceil_div(-start, stride)), min(size, ceil_div(outputs - start, stride))
                )
                reached = start + cells * stride
                numbers[reached], phases[reached] = len(parts), phase
                positions[reached] = cells + step * spacing
        if (own := numbers == len(parts)).any():
            # Only what is needed is computed, except that a convolution has to read all its input.
            overhang = (count - 1) * spacing
            low = min(int(positions[own].min()), overhang)
            high = max(int(positions[own].max()), size - 1)
            positions[own] -= low
            axis = Axis(size, high - low + 1, count, 1, spacing, overhang - low, high - size + 1)
            parts.append(_Part(firsts, period, axis if count > 1 else Axis(size, size)))
    if (unreached := numbers < 0).any():
        numbers[unreached] = len(parts)
        parts.append(None)
    return _Split(parts, numbers, positions, phases)


@rule_for(ops.ConvTranspose2d)
def lower_conv_transpose(
    plan: Plan[Any],
    op: ops.ConvTranspose2d,
    src: Tensor,
    weights: Tensor,
    dst: Tensor,
    bias: Tensor | None = None,
) -> None:
    require_fixed(weights.shape)
    spreads = op._axes(src.info, weights.info)
    nhwc = _typed_like(as_nhwc(plan, src, op.layout), src.info)
    convolutions = _Convolutions(plan, op, nhwc, weights, bias, dst.info)
    with written_as_nhwc(plan, dst, op.layout) as out:
        if varies(spreads):
            _write_by_phase(convolutions, spreads, out)
            return
        rows, columns = map(_split, spreads)
        (down, *_), (across, *_) = rows.parts, columns.parts
        if down and across and rows.is_regular and columns.is_regular:
            convolutions.write_whole(down, across, out)
            return
        has_gaps = None in rows.parts + columns.parts
        only_bias = convolutions.bias_only_pixel() if has_gaps else out
        sources = tuple(
            convolutions.by_phase(down, across) if down and across else only_bias
            for down in rows.parts
            for across in columns.parts
        )
        plan.add(_interleaving(sources, out, rows, columns))


def _write_by_phase(
    convolutions: "_Convolutions", spreads: tuple[Spread, ...], dst: Tensor
) -> None:
    """For a length that varies, which no table can describe: a copy puts each phase in place."""
    is_column = varies(spreads[0])
    spread, other = spreads if is_column else spreads[::-1]
    if other[:3] != (1, 1, 1) or other.before or spread.stride > _MAX_VARYING_PHASES:
        require_fixed(spread)
    size, outputs, taps, stride, dilation, before = spread
    require_fixed(before)
    period, spacing = spread.period, dilation * spread.period // stride
    images, filters, plan = dst.shape[0], dst.shape[-1], convolutions.plan
    unreached, single = set(range(stride)), _Part(range(1), 1, Axis(1, 1))

    def write(first: int, source: Tensor, strides: tuple[int, int], step: int = stride) -> None:
        part = dst.viewed((images, ceil_div(outputs - first, step), filters))
        part = part.shifted(first * filters).strided((outputs * filters, step * filters, 1))
        plan.add(Copy(source, part, (*strides, 1)))

    for firsts in filter(None, (range(taps % period), range(taps % period, min(period, taps)))):
        count = ceil_div(taps - firsts.start, period)
        # For each phase: the position in the full convolution of its first output, and that output.
        starts = [divmod(first * dilation - before, stride) for first in firsts]
        starts = [(-shift, output) for shift, output in starts]
        overhang = (count - 1) * spacing
        low = min(overhang, *(position for position, _ in starts))
        beyond = max(x + ceil_div(outputs - size * stride - n, stride) for x, n in starts)
        padding = overhang - low, max(beyond, 0)
        length = size + padding[1] - low
        part = _Part(firsts, period, Axis(size, length, count, 1, spacing, *padding))
        source = convolutions.by_phase(*((part, single) if is_column else (single, part)))
        pixel = len(firsts) * filters
        unreached -= {output for _, output in starts}
        if dilation == 1 and len(firsts) == stride:
            # The results are in the order of the outputs already.
            write(
                0, source.shifted((before - low * stride) * filters), (length * pixel, filters), 1
            )
            continue
        for phase, (position, output) in enumerate(starts):
            first = source.shifted((position - low) * pixel + phase * filters)
            write(output, first, (length * pixel, pixel))
    if unreached:
        only_bias = convolutions.bias_only_pixel()
        for output in sorted(unreached):
            write(output, only_bias, (0, 0))


def _interleaving(
    sources: tuple[Tensor, ...], dst: Tensor, rows: _Split, columns: _Split
) -> Interleaving:
    strides = np.array([broadcast_strides(source.shape, 6) for source in sources], np.int64)
    grid = strides.reshape(len(rows.parts), len(columns.parts), 6)

    def origins(split: _Split, position_strides: Array, phase_strides: Array) -> Origins:
        offsets = position_strides[split.numbers] * split.positions[:, None]
        offsets += phase_strides[split.numbers] * split.phases[:, None]
        return Origins(split.numbers.astype(np.uint8), offsets)

    down = origins(rows, grid[..., 1], grid[..., 3])
    across = origins(columns, grid[..., 2].T, grid[..., 4].T)
    return Interleaving(sources, dst, strides[:, 0], down, across)


def _typed_like(tensor: Tensor, like: TensorInfo) -> Tensor:
    """``tensor`` with the dtype and the quantization of ``like``, since views drop the latter."""
    return replace(tensor, info=replace(like, shape=tensor.shape))


@dataclass
class _Convolutions:
    """Plans the convolution for a part of the rows and a part of the columns."""

    plan: Plan[Any]
    op: ops.ConvTranspose2d
    src: Tensor
    weights: Tensor
    bias: Tensor | None
    dst: TensorInfo

    def write_whole(self, down: _Part, across: _Part, out: Tensor) -> None:
        """Writes the output when this one pair of parts covers all of it."""
        if len(down.phases) == len(across.phases) == 1:
            self._convolve(down, across, _typed_like(out, self.dst))
            return
        source, order = self.by_phase(down, across), (0, 1, 3, 2, 4, 5)
        shape, strides = (
            [x[n] for n in order] for x in (source.shape, dense_strides(source.shape))
        )
        self.plan.add(Copy(source, out.viewed(shape), tuple(strides)))

    def by_phase(self, down: _Part, across: _Part) -> Tensor:
        """The results as (images, rows, columns, row phases, column phases, filters)."""
        plane = self.src.shape[0], down.axis.outputs, across.axis.outputs
        phases, filters = (len(down.phases), len(across.phases)), self.weights.shape[0]
        sums = temporary(replace(self.dst, shape=(*plane, math.prod(phases) * filters)))
        self._convolve(down, across, sums)
        groups = self.op.groups
        grouped = sums.viewed((math.prod(plane), groups, math.prod(phases), filters // groups))
        return permuted(self.plan, grouped, (0, 2, 1, 3)).viewed((*plane, *phases, filters))

    def bias_only_pixel(self) -> Tensor:
        """The value of the outputs that no input reaches: the bias, activated and stored."""
        filters = self.weights.shape[0]
        pixel = temporary(replace(self.dst, shape=(1, 1, 1, filters)))
        src = _typed_like(self.src.viewed((1, 1, 1, 0)), self.src.info)
        weights = _typed_like(self.weights.viewed((filters, 1, 1, 0)), self.weights.info)
        op = ops.Conv2d(activation=self.op.activation, rounding=self.op.rounding)
        lower_conv(self.plan, op, src, weights, pixel, self.bias)
        return pixel

    def _convolve(self, down: _Part, across: _Part, dst: Tensor) -> None:
        with self.plan.packing():
            weights = self._filters(down, across)
            bias = self._repeated_bias(len(down.phases) * len(across.phases))
        op = ops.Conv2d(
            padding=[(axis.before, axis.after) for axis in (down.axis, across.axis)],
            dilation=(down.axis.dilation, across.axis.dilation),
            groups=self.op.groups,
            activation=self.op.activation,
            rounding=self.op.rounding,
        )
        lower_conv(self.plan, op, self.src, weights, dst, bias)

    def _filters(self, down: _Part, across: _Part) -> Tensor:
        """OHWI weights, in which O runs over groups, then phases, then a group's own filters."""
        info, groups, layout = self.weights.info, self.op.groups, self.op.layout
        filters, _, _, depth = channels_last(info.shape, layout)
        per_filter, per_row, per_column, per_channel = channels_last(
            dense_strides(info.shape), layout
        )
        axes = [
            (groups, filters // groups * per_filter),
            (len(down.phases), per_row),
            (len(across.phases), per_column),
            (filters // groups, per_filter),
            (down.axis.taps, -down.period * per_row),
            (across.axis.taps, -across.period * per_column),
            (depth, per_channel),
        ]
        shape, strides = zip(*axes, strict=True)
        arranged = self.weights
        if depth:
            arranged = temporary(TensorInfo(shape, info.dtype))
            last = self.weights.shifted(down.last_tap * per_row + across.last_tap * per_column)
            self.plan.add(Copy(last, arranged, strides))

        quantization = info.quantization
        if is_per_channel(info):
            repeated = np.broadcast_to(scales(info).reshape(groups, 1, 1, -1), shape[:4])
            quantization = QuantizationInfo(repeated.ravel(), common_zero_point(info), axis=0)
        ohwi = TensorInfo((math.prod(shape[:4]), *shape[4:]), info.dtype, quantization)
        return replace(arranged, info=ohwi)

    def _repeated_bias(self, phases: int) -> Tensor | None:
        if self.bias is None or phases == 1:
            return self.bias
        each = self.bias.info.size // self.op.groups
        repeated = temporary(TensorInfo((self.op.groups, phases, each), self.bias.dtype))
        self.plan.add(Copy(self.bias, repeated, (each, 0, 1)))
        return repeated.viewed((repeated.info.size,))

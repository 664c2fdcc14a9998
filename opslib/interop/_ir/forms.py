"""Shorthands that apply operators to values. Many skip an operator that would change nothing."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from opslib import ops
from opslib._core.sizes import size_max, varies
from opslib._core.tensor_info import FLOAT32, HALVES, INT64, UINT64, OutputInfo, QuantizationInfo
from opslib._errors import ModelError
from . import symbolic
from .values import Operand, Value, apply, apply_all, like

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
# Scale 1 and zero point 0, which let plain integers into operators that need quantized ones.
AS_STORED = QuantizationInfo(1)
# A gather that fails on an index beyond either end, as all of LiteRT's do. A negative index does
# not count from the back.
CHECKED: dict[str, Any] = {"out_of_range": "error", "allow_negative": False}


def axis_in(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def reshape(x: Value, shape: Sequence[int]) -> Value:
    x = x.made_by(ops.Reshape).get("src", x)
    result = apply(ops.Reshape(shape), x)
    return x if result.shape == x.shape else result


def squeeze(x: Value, axes: Sequence[int] | None) -> Value:
    """Drops ``axes``, or else all those of size one."""
    if axes is None:
        # Unlike ==, this form does not pass over a size that varies and may be one.
        axes = [axis for axis, size in enumerate(x.shape) if not size - 1]
    dropped = [axis_in(axis, x.ndim) for axis in axes]
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def unsqueeze(x: Value, axes: Sequence[int]) -> Value:
    """Inserts axes of size one at the positions ``axes`` of the result."""
    rank, sizes = x.ndim + len(axes), iter(x.shape)
    added = {axis_in(axis, rank) for axis in axes}
    return reshape(x, [1 if axis in added else next(sizes, 1) for axis in range(rank)])


def along(x: Value, axis: int, rank: int) -> Value:
    """Reshapes a vector to broadcast along one axis of a tensor of this rank."""
    return reshape(x, [x.info.size] + [1] * (rank - 1 - axis_in(axis, rank)))


def permute(x: Value, order: Sequence[int]) -> Value:
    return x if list(order) == list(range(x.ndim)) else apply(ops.Permute(order), x)


def sliced(x: Value, slices: dict[int, slice]) -> Value:
    """Slices each axis that is a key of ``slices``, and keeps the others whole."""
    given = {axis_in(axis, x.ndim): part for axis, part in slices.items()}
    op = ops.Slice([given.get(axis, slice(None)) for axis in range(x.ndim)])
    return x if op._ranges(x.info) == [(0, size, 1) for size in x.shape] else apply(op, x)


def concat(parts: Sequence[Value], axis: int, dst: OutputInfo | None = None) -> Value:
    sources = {f"src{n}": part for n, part in enumerate(parts)}
    return apply(ops.Concat(axis, count=len(parts)), **sources, dst=dst)


def split(x: Value, parts: int | Sequence[int], axis: int) -> list[Value]:
    return apply_all(ops.Split(parts, axis=axis), src=x)


def activate(function: Any, x: Value, **settings: float) -> Value:
    return apply(ops.Activation(function, **settings), x)


def compare(relation: Any, lhs: Value, rhs: Operand) -> Value:
    return apply(ops.Compare(relation), lhs=lhs, rhs=like(rhs, lhs))


def select(condition: Value, then: Value, otherwise: Operand) -> Value:
    return apply(ops.Select(), condition=condition, lhs=then, rhs=like(otherwise, then))


def matmul(lhs: Value, rhs: Value, dst: OutputInfo | None = None) -> Value:
    return apply(ops.MatMul(), lhs=lhs, rhs=rhs, dst=dst)


def combine_all(kind: str, operands: Sequence[Value]) -> Value:
    return reduce(lambda total, operand: total.combined(kind, operand), operands)


def filled(shape: Sequence[int], element: Value) -> Value:
    return apply(ops.BroadcastTo(shape), reshape(element, ()))


def repeated(vector: Value, times: int) -> Value:
    """Repeats each element of a vector, as ``numpy.repeat`` does."""
    return reshape(apply(ops.Tile((1, times)), reshape(vector, (-1, 1))), (-1,))


def counting(stop: int, dtype: DTypeLike = INT64, start: int = 0) -> Value:
    """The whole numbers from ``start`` up to ``stop``, either of which may vary."""
    return cast(apply(ops.Range(start, stop)), dtype)


def one_hot(indices: Value, depth: int, on: Value, off: Value, axis: int) -> Value:
    classes = along(counting(depth, indices.dtype), axis, indices.ndim + 1)
    return select(compare("equal", unsqueeze(indices, [axis]), classes), on, off)


def cast(x: Value, dtype: DTypeLike) -> Value:
    """Casts as `ops.Cast` does: a value that does not fit saturates."""
    return x if x.dtype == dtype else apply(ops.Cast(dtype), x)


def widened(x: Value) -> Value:
    return cast(x, FLOAT32) if x.dtype in HALVES else x


def wrapping_cast(x: Value, dtype: DTypeLike) -> Value:
    """Casts as C does: between integer types, bits that do not fit are dropped."""
    target = np.dtype(dtype)
    if x.dtype.kind not in "iu" or target.kind not in "iu" or np.can_cast(x.dtype, target):
        return cast(x, target)
    if x.node.sizes is not None and symbolic.holds(target, x.node.sizes):
        return cast(x, target)
    wide, top = cast(x, INT64 if x.dtype.kind == "i" else UINT64), 8 * target.itemsize - 1
    top_bit = cast(wide.combined("shift_right", top).combined("and", 1), target)
    lower_bits = cast(wide.combined("and", 2**top - 1), target)
    return lower_bits.combined("or", top_bit.combined("shift_left", top))


def toward_zero(floor: Value, has_fraction: Value) -> Value:
    return floor + cast(compare("less", floor, 0).combined("and", has_fraction), floor.dtype)


def integer_mean(x: Value, add_up: Callable[[Value], Value]) -> Value:
    """Returns the exact mean, rounded toward zero. ``add_up`` sums along the axes to average."""
    total = add_up(cast(x, INT64))
    count = size_max(x.info.size // size_max(total.info.size, 1), 1)
    if x.dtype.itemsize < 8:
        return cast(total.combined("trunc_div", count), x.dtype)
    # The sum of 64-bit numbers may not fit, but those of their quotients and remainders do.
    wholes, rests = (add_up(wrapping_cast(y, INT64)) for y in (x / count, x.combined("mod", count)))
    floor = wrapping_cast(wholes + rests / count, x.dtype)
    return toward_zero(floor, compare("not_equal", rests.combined("mod", count), 0))


def quantized_as(x: Value, quantization: QuantizationInfo | None) -> Value:
    """Reinterprets the stored integers with another quantization, without changing them."""
    if (origin := x.made_by(ops.Cast).get("src")) and origin.dtype == x.dtype:
        x = origin
    if x.info.quantization == quantization:
        return x
    return apply(ops.Cast(x.dtype), x, dst=OutputInfo(x.dtype, quantization))


def as_planes(weights: Value) -> Value:
    """Gives the weights of a 1-D convolution a height of 1, so that a 2-D one can use them."""
    return unsqueeze(weights, [2]) if weights.ndim == 3 else weights


def filters_first(planes: Value, groups: int) -> Value:
    """Reorders a transposed convolution's weights from (in, out / groups, H, W) to OHWI."""
    channels, each, *taps = planes.shape
    by_group = permute(reshape(planes, (groups, -1, each, *taps)), (0, 2, 3, 4, 1))
    return reshape(by_group, (groups * each, *taps, channels // groups))


def through_nhwc(layer: Callable[[Value], Value], x: Value) -> Value:
    """Applies a channels-last layer to a channels-first tensor. A line is an image of height 1."""
    if x.ndim == 3:
        return squeeze(through_nhwc(layer, unsqueeze(x, [2])), [2])
    if x.ndim not in (4, 5):
        raise ModelError(f"only one to three spatial axes are supported, got the shape {x.shape}")
    return channels_first(layer(channels_last(x)))


def channels_last(x: Value) -> Value:
    return permute(x, (0, *range(2, x.ndim), 1))


def channels_first(x: Value) -> Value:
    return permute(x, (0, x.ndim - 1, *range(1, x.ndim - 1)))


def nonzero(x: Value) -> Value:
    """A row of coordinates for each axis, with a column for each element that is not zero."""
    indices, count = apply_all(ops.NonZero(), src=x)
    return leading(indices, count.size(x.info.size), 1)


def leading(x: Value, count: int, axis: int = 0) -> Value:
    """The first entries along an axis, of which the caller knows that there are enough."""
    if varies(count):
        # A slice's length would be a minimum of two sizes, which later operators cannot match.
        return apply(ops.Gather(axis), x, indices=counting(count))
    return sliced(x, {axis: slice(count)})

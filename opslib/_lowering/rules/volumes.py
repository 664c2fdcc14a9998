"""The rules for three spatial axes, which reduce them to two."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opslib import ops
from opslib._core.sizes import largest, require_fixed
from opslib._core.tensor_info import TensorInfo
from opslib.ops._sliding import Axis
from ..ir.plan import Plan
from ..ir.tasks.movement import Copy
from ..ir.tensors import Tensor, temporary
from .dispatch import applied, rule_for
from .elementwise import as_float32, written_as_float32
from .movement import as_nhwc, permuted, written_as_nhwc


def _geometry(axes: Sequence[Axis]) -> dict[str, Any]:
    return {
        "stride": [axis.stride for axis in axes],
        "dilation": [axis.dilation for axis in axes],
        "padding": [(axis.before, axis.after) for axis in axes],
    }


def _like(tensor: Tensor, original: Tensor, shape: Sequence[int]) -> Tensor:
    return replace(tensor, info=replace(original.info, shape=tuple(shape)))


@rule_for(ops.Conv3d)
def lower_conv3d(
    plan: Plan[Any],
    op: ops.Conv3d,
    src: Tensor,
    weights: Tensor,
    dst: Tensor,
    bias: Tensor | None = None,
) -> None:
    """Each output slice is a 2-D convolution, whose channels are those of all slices it reads."""
    require_fixed(weights.shape)
    (deep, rows, columns), x = op._axes(src.info, weights.info), as_nhwc(plan, src, op.layout)
    images, _, height, width, channels = x.shape
    if (deep.before, deep.after) != (0, 0):
        lines = _like(x, src, (images, deep.size, height * width * channels))
        x = applied(plan, ops.Pad([(0, 0), (deep.before, deep.after), (0, 0)]), src=lines)
    own, plane = channels // op.groups, height * width * channels
    stacked = temporary(
        TensorInfo((images, deep.outputs, height * width, op.groups, deep.taps, own), src.dtype)
    )
    if largest(stacked.info.size):
        steps = x.shape[1] * plane, deep.stride * plane, channels, own, deep.dilation * plane, 1
        plan.add(Copy(x, stacked, steps))
    with plan.packing():
        filters = permuted(plan, weights, [op.layout.index(axis) for axis in "nhwdc"])
    conv = ops.Conv2d(
        groups=op.groups,
        activation=op.activation,
        rounding=op.rounding,
        **_geometry((rows, columns)),
    )
    with written_as_nhwc(plan, dst, op.layout) as out:
        applied(
            plan,
            conv,
            src=_like(stacked, src, (images * deep.outputs, height, width, deep.taps * channels)),
            weights=_like(filters, weights, (*filters.shape[:3], deep.taps * own)),
            bias=bias,
            dst=_like(out, dst, (images * deep.outputs, *out.shape[2:])),
        )


@rule_for(ops.Pool3d)
def lower_pool3d(plan: Plan[Any], op: ops.Pool3d, src: Tensor, dst: Tensor) -> None:
    """Every kind of pooling can take the planes first, and then the depth."""

    def pooling(*axes: Axis, **settings: Any) -> ops.Pool2d:
        if op.size is None and axes[1] is not cell:
            return ops.Pool2d(op.kind, **settings)
        settings |= {"ceil_mode": op.ceil_mode, "exclude_padding": op.exclude_padding}
        require_fixed(size := [axis.taps for axis in axes])
        return ops.Pool2d(op.kind, size=size, **_geometry(axes), **settings)

    (deep, rows, columns), cell = op._axes(src.info), Axis(1, 1)
    x = as_nhwc(plan, as_float32(plan, src), op.layout)
    images, depth, height, width, channels = x.shape
    planes = applied(
        plan, pooling(rows, columns), src=x.viewed((images * depth, height, width, channels))
    )
    cells = rows.outputs * columns.outputs, channels
    with written_as_float32(plan, dst) as reals, written_as_nhwc(plan, reals, op.layout) as out:
        source, target = (
            planes.viewed((images, depth, *cells)),
            out.viewed((images, deep.outputs, *cells)),
        )
        applied(plan, pooling(deep, cell, activation=op.activation), src=source, dst=target)

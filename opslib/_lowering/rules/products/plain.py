"""Convolution, fully connected and matrix products, all as one `Product` task."""

import math
from typing import Any

from opslib import ops
from opslib._core.sizes import require_fixed, varies
from opslib._core.tensor_info import FLOATS, INT32, TensorInfo, scales
from opslib._lowering.ir.formulas.tracing import clamp, setting, trace
from opslib._lowering.ir.plan import Plan
from opslib._lowering.ir.strides import broadcast_strides, collapse
from opslib._lowering.ir.tasks.elementwise import Map
from opslib._lowering.ir.tasks.products import BatchAxis, Product
from opslib._lowering.ir.tensors import Tensor, temporary
from opslib.ops._checks import broadcast, channels_last
from opslib.ops._product_types import common_zero_point, largest_product
from opslib.ops._sliding import Axis, require_one_dimension
from opslib.ops.elementwise import clamp_range
from ..dispatch import rule_for
from ..movement import as_nhwc, permuted, written_as_nhwc
from .epilogues import product_epilogue
from .tiled import multiply_in_tiles


def _arithmetic(
    plan: Plan[Any],
    op: ops.Conv2d | ops.FullyConnected | ops.MatMul,
    src: Tensor,
    weights: Tensor,
    dst: Tensor,
    bias: Tensor | None = None,
) -> dict[str, Any]:
    """The fields of a `Product` that come from dtypes and quantizations."""
    require_fixed(weights.shape[-2:] if isinstance(op, ops.MatMul) else weights.shape)
    activation, infos = getattr(op, "activation", None), (src.info, weights.info, dst.info)
    first, last = bias, None
    if bias is not None and bias.dtype == INT32:
        first = _bounded_bias(plan, bias, *infos) if clamp_range(activation) else None
        last = None if first else bias
    return {
        "bias": first,
        "adds_bias_last": last is not None,
        "epilogue": product_epilogue(
            *infos, activation=activation, rounding=op.rounding, bias=last
        ),
        "src_zero_point": common_zero_point(src.info),
        "weights_zero_point": common_zero_point(weights.info),
    }


def _bounded_bias(
    plan: Plan[Any], bias: Tensor, src: TensorInfo, weights: TensorInfo, dst: TensorInfo
) -> Tensor | None:
    """A bias that the sums can start from without leaving int32, or None if there is none.

    The bias is clamped, which is safe only if a bias that large saturates the output anyway.
    """
    largest_sum = math.prod(weights.shape[1:]) * largest_product(src, weights)
    limit = 2**31 - 1 - largest_sum
    if dst.dtype in FLOATS:
        return None
    multiplier = float(scales(weights).min()) * float(scales(src)) / float(scales(dst))
    if dst.dtype == INT32 or (limit - largest_sum) * multiplier < 256**dst.dtype.itemsize:
        return None
    bounded = temporary(TensorInfo(bias.shape, INT32))
    bounds = setting(-limit, INT32), setting(limit, INT32)
    formula = trace(lambda x: clamp(x, *bounds), INT32)
    with plan.packing():
        plan.add(Map(formula, (bias.viewed(bias.shape),), bounded))
    return bounded


def as_matrices(
    src: Tensor, dst: Tensor, count: int, rows: int, depth: int, filters: int
) -> dict[str, Any]:
    """The fields of a `Product` that make it a batch of plain matrix products."""
    return {
        "src": src.viewed((count, 1, rows, depth)),
        "dst": dst.viewed((dst.info.size // (rows * filters), 1, rows, filters)),
        "rows": Axis(1, 1),
        "columns": Axis(rows, rows),
    }


@rule_for(ops.Conv2d)
def lower_conv(
    plan: Plan[Any],
    op: ops.Conv2d,
    src: Tensor,
    weights: Tensor,
    dst: Tensor,
    bias: Tensor | None = None,
) -> None:
    rows, columns = op._axes(src.info, weights.info)
    images, _, _, channels = channels_last(src.shape, op.layout)
    filters = weights.shape[0]
    common = _arithmetic(plan, op, src, weights, dst, bias)
    with plan.packing():
        ohwi = as_nhwc(plan, weights, op.layout).viewed((1, filters, math.prod(weights.shape[1:])))
    nhwc = as_nhwc(plan, src, op.layout)
    geometry: dict[str, Any]
    with written_as_nhwc(plan, dst, op.layout) as out:
        if all(axis == Axis(axis.size, axis.size) for axis in (rows, columns)):
            pixels = images * rows.size * columns.size
            geometry = as_matrices(nhwc, out, 1, pixels, channels, filters) | {"batch": ()}
        else:
            require_one_dimension(rows, columns)
            if rows.varies:
                # A single column has the bytes of a single row, and kernels vary only in that.
                rows, columns = columns, rows
                nhwc, out = (x.viewed((images, 1, x.shape[1], x.shape[3])) for x in (nhwc, out))
            batch = (BatchAxis(images, 1, 0),)
            geometry = {"src": nhwc, "dst": out, "rows": rows, "columns": columns, "batch": batch}
        plan.add(Product(weights=ohwi, groups=op.groups, **geometry, **common))


@rule_for(ops.FullyConnected)
def lower_fully_connected(
    plan: Plan[Any],
    op: ops.FullyConnected,
    src: Tensor,
    weights: Tensor,
    dst: Tensor,
    bias: Tensor | None = None,
) -> None:
    filters, depth = weights.shape
    plan.add(
        Product(
            weights=weights.viewed((1, filters, depth)),
            batch=(),
            **as_matrices(src, dst, 1, src.shape[0], depth, filters),
            **_arithmetic(plan, op, src, weights, dst, bias),
        )
    )


@rule_for(ops.MatMul)
def lower_matmul(plan: Plan[Any], op: ops.MatMul, lhs: Tensor, rhs: Tensor, dst: Tensor) -> None:
    left, right = op._operands(lhs.info, rhs.info)
    if varies(right.depth, right.outer) and lhs.dtype in FLOATS:
        multiply_in_tiles(plan, left, right, lhs, rhs, dst)
        return
    count, sets = math.prod(left.batch), math.prod(right.batch)
    rows, depth, filters = left.outer, left.depth, right.outer
    src = lhs if left.depth_is_last else permuted(plan, lhs.viewed((count, depth, rows)), (0, 2, 1))

    shape = broadcast(left.batch, right.batch) or ()
    dims = collapse(shape, *(broadcast_strides(side.batch, len(shape)) for side in (left, right)))
    if dims and dims[-1].strides == (1, 0):
        # Consecutive lhs matrices that share one rhs are stacked into one taller matrix.
        stacked = dims.pop().size
        count, rows = count // stacked, rows * stacked
    else:
        stacked = 1
    plan.add(
        Product(
            weights=rhs.viewed(
                (sets, filters, depth) if right.depth_is_last else (sets, depth, filters)
            ),
            batch=tuple(BatchAxis(size, read // stacked, which) for size, (read, which) in dims),
            depth_is_last=right.depth_is_last,
            **as_matrices(src, dst, count, rows, depth, filters),
            **_arithmetic(plan, op, lhs, rhs, dst),
        )
    )

"""The references for weights that are quantized in blocks."""

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.tensor_info import TensorInfo
from opslib._errors import OutOfRangeError
from opslib.ops.blocks import NEGLIGIBLE_BLOCK, Blocks
from ._values import Value, reference_for, store
from .elementwise import store_activated


def real_weights(
    op: Blocks, depth: int, weights: Value, scales: Value, zero_points: Value | None
) -> Array:
    rows, length = len(weights.stored), int(np.prod(weights.info.shape[1:]))
    codes = weights.stored.reshape(rows, length)
    if op.bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(rows, 2 * length)
    block = np.arange(depth) // op._block_for(depth)
    zeros = op._middle(weights.info) if zero_points is None else zero_points.real[:, block]
    return np.asarray((codes[:, :depth].astype(np.float64) - zeros) * scales.real[:, block])


def _per_block(fold: np.ufunc, x: Array, block: int) -> Array:
    return np.asarray(fold.reduceat(x, np.arange(0, x.shape[-1], block), axis=-1))


def real_src(op: ops.BlockFullyConnected, src: Value) -> Array:
    """What the weights are multiplied by. Quantizing is defined in float32."""
    if not op.quantize_src:
        return src.real
    x, block = src.real.astype(np.float32), op._block_for(src.info.shape[-1])
    peak = _per_block(np.maximum, np.abs(x), block)[..., np.arange(x.shape[-1]) // block]
    codes = np.rint(x * np.where(peak > NEGLIGIBLE_BLOCK, 127 / peak, 0))
    return np.asarray(codes.astype(np.float64) * (peak / 127))


@reference_for(ops.BlockFullyConnected)
def block_fully_connected(
    op: ops.BlockFullyConnected,
    src: Value,
    weights: Value,
    scales: Value,
    dst: TensorInfo,
    zero_points: Value | None = None,
    bias: Value | None = None,
) -> Array:
    matrix = real_weights(op, src.info.shape[-1], weights, scales, zero_points)
    sums = real_src(op, src) @ matrix.T + (0 if bias is None else bias.real)
    return store_activated(sums, dst, op.activation)


@reference_for(ops.BlockGather)
def block_gather(
    op: ops.BlockGather,
    weights: Value,
    scales: Value,
    indices: Value,
    dst: TensorInfo,
    zero_points: Value | None = None,
) -> Array:
    rows, at = len(weights.stored), indices.stored.astype(np.int64)
    found = (-rows <= at) & (at < rows)
    if op.out_of_range == "error" and not found.all():
        raise OutOfRangeError(f"BlockGather: index {at[~found][0]} is out of range for {rows} rows")
    result = np.zeros(dst.shape, np.float32)
    result[found] = real_weights(op, dst.shape[-1], weights, scales, zero_points)[at[found]]
    return store(result, dst)


@reference_for(ops.BlockQuantize)
def block_quantize(
    op: ops.BlockQuantize, src: Value, weights: TensorInfo, scales: TensorInfo
) -> tuple[Array, Array]:
    x, middle = src.real.astype(np.float32), op._middle(weights)
    depth = x.shape[1]
    high, low = (_per_block(fold, x, op._block_for(depth)) for fold in (np.maximum, np.minimum))
    steps = store(np.where(high > -low, high, low) / -middle, scales)
    own = steps.astype(np.float32)[:, np.arange(depth) // op._block_for(depth)]
    codes = np.rint(np.nan_to_num(np.where(own == 0, 0, x / own))).clip(-middle, middle - 1)
    codes = (codes + middle).astype(np.uint8)
    if op.bits == 4:
        codes = np.pad(codes, ((0, 0), (0, depth % 2)), constant_values=middle)
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    return codes, steps

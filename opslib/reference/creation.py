"""The references of tensors that are made from parameters."""

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.tensor_info import TensorInfo
from opslib.ops._sliding import pair
from opslib.ops.creation import MIXING, SEED_STEP
from opslib.ops.resampling import size_pair
from ._values import Value, reference_for, store


@reference_for(ops.Fill)
def fill(op: ops.Fill, dst: TensorInfo) -> Array:
    value = store(np.array(op.value, np.float64), dst) if dst.quantization else op.value
    return np.full(dst.shape, value, dst.dtype)


@reference_for(ops.Random)
def random(op: ops.Random, seed: Value, dst: TensorInfo) -> Array:
    def mixed(bits: Array) -> Array:
        for shift, factor in MIXING:
            bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
        return bits

    steps = np.arange(1, dst.size + 1, dtype=np.uint64) * np.uint64(SEED_STEP)
    bits = mixed(mixed(seed.stored.ravel().astype(np.uint64)) + steps)
    draws = (bits >> np.uint64(40)) / 2**24
    if op.distribution == "normal":
        draws = np.sqrt(-2 * np.log(1 - draws)) * np.cos(2 * np.pi * (bits % 2**24) / 2**24)
    return store(np.minimum(op.offset + op.scale * draws, op._highest()), dst).reshape(dst.shape)


@reference_for(ops.PriorBoxes)
def prior_boxes(op: ops.PriorBoxes, dst: TensorInfo) -> Array:
    cells = np.indices(size_pair(op.plane)).reshape(2, -1).T
    centers = ((cells + op.offset) * op._steps())[:, None, ::-1]
    halves, image = np.reshape(op._sides(), (-1, 2)) / 2, pair(op.image)[::-1]
    corners = np.concatenate([(centers - halves) / image, (centers + halves) / image], -1).ravel()
    rows = corners.clip(0, 1) if op.clip else corners, np.resize(op.variances, corners.size)
    return np.array(rows, np.float32)

"""Batch norm, other per-channel arithmetic and padding, folded into the layer beside them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.arguments import FLOAT32_MAX
from opslib._core.arrays import Array
from opslib._core.tensor_info import FLOAT32
from .._ir.forms import along, cast, permute
from .._ir.values import Value, constant
from .rewriting import UsedOnce, remade

_SMALLEST_NORMAL = float(np.finfo(FLOAT32).smallest_normal)
# Folding grows no weight beyond this, or products could overflow where the layer's own did not.
_LARGEST_WEIGHT = 2.0**20
# A mean of more standard deviations than this is not folded, as x * factor would round badly.
_LARGEST_MEAN = 2.0**10


def _stays_in_range(before: Array, factors: Array, most: float = FLOAT32_MAX) -> bool:
    """Whether ``before * factors`` neither underflows float32 nor grows beyond ``most``."""
    with np.errstate(all="ignore"):
        sizes, gains = np.abs(before), np.abs(factors)
        after = sizes * gains
    underflows = (after < _SMALLEST_NORMAL) & (sizes > 0) & (gains > 0) & (gains < 1)
    return not (underflows | ~((after <= most) | (gains <= 1))).any()


def expand_batch_norm(value: Value, used_once: UsedOnce) -> Value | None:
    """Turns a batch norm with constant statistics into ``x * a + b``, for other passes to fold."""
    op, inputs = value.node.op, dict(value.node.inputs)
    if not isinstance(op, ops.BatchNorm) or op.activation is not None:
        return None
    src = inputs.pop("src")
    if not all(x.is_constant for x in inputs.values()):
        return None
    given: dict[str, Any] = {slot: x.data.astype(np.float64) for slot, x in inputs.items()}
    with np.errstate(all="ignore"):
        factor = given.get("scale", 1) / np.sqrt(given["variance"] + op.epsilon)
        term = given.get("bias", 0) - given["mean"] * factor
        size = np.maximum(1, np.maximum(abs(given.get("scale", 1)), abs(given.get("bias", 0))))
        is_near = (abs(term) <= np.minimum(_LARGEST_MEAN * size, FLOAT32_MAX)).all()
        if not is_near or not _stays_in_range(np.ones(1), factor):
            return None
        vectors = [constant(x, FLOAT32) for x in (factor, term)]
    factors, terms = (along(x, -1 if op.layout == "nhwc" else 1, src.ndim) for x in vectors)
    return cast(cast(src, FLOAT32) * factors + terms, src.dtype)


def fold_affine(value: Value, used_once: UsedOnce) -> Value | None:
    """Folds a constant per-channel factor or term into the preceding layer's weights and bias."""
    op = value.node.op
    if not isinstance(op, ops.Binary) or op.kind not in ("add", "sub", "mul", "div"):
        return None
    layer, operand = value.node.inputs["lhs"], value.node.inputs["rhs"]
    if layer.is_constant and op.kind in ("add", "mul"):
        layer, operand = operand, layer
    if not (operand.is_constant and used_once(layer) and layer.info == value.info):
        return None
    if value.dtype != FLOAT32 or not _is_foldable(layer):
        return None
    channels = value.shape[-1]
    if operand.shape[-1:] not in ((), (operand.info.size,)):
        return None
    numbers = operand.data
    if not np.isfinite(numbers).all() or (op.kind == "div" and not numbers.all()):
        return None

    inputs, vector = layer.node.inputs, constant(np.resize(numbers, channels))
    changed = {}
    if op.kind in ("mul", "div"):
        slot = "scale" if layer.made_by(ops.LayerNorm) else "weights"
        weights = inputs.get(slot, constant(1, FLOAT32))
        factors = vector if slot == "scale" else along(vector, 0, weights.ndim)
        with np.errstate(over="ignore"):
            gains = factors.data if op.kind == "mul" else 1 / factors.data
        if not _stays_in_range(weights.data, gains, _LARGEST_WEIGHT):
            return None
        changed[slot] = weights.combined(op.kind, factors)
    if "bias" in inputs or not changed:
        bias = inputs.get("bias", constant(0, FLOAT32))
        changed["bias"] = bias.combined(op.kind, vector)
        if not np.isfinite(changed["bias"].data).all():
            return None
    if op.activation is None:
        return remade(layer.node, **changed)[0]
    if layer.made_by(ops.LayerNorm):
        return None
    return remade(layer.node, replace(layer.node.op, activation=op.activation), **changed)[0]  # type: ignore[type-var]


def _is_foldable(layer: Value) -> bool:
    inputs = (
        layer.made_by((ops.Conv2d, ops.ConvTranspose2d), layout="nhwc", activation=None)
        or layer.made_by(ops.Conv3d, layout="ndhwc", activation=None)
        or layer.made_by(ops.FullyConnected, activation=None)
        or layer.made_by(ops.LayerNorm)
    )
    return bool(inputs) and all(x.is_constant for slot, x in inputs.items() if slot != "src")


def fold_padding(value: Value, used_once: UsedOnce) -> Value | None:
    """Folds a Pad with zeros into the padding of the convolution that reads it."""
    op, inputs = value.node.op, value.node.inputs
    if not isinstance(op, ops.Conv2d) or op.layout != "nhwc":
        return None
    order: Sequence[int] = range(4)
    padded = inputs["src"]
    if isinstance(between := padded.node.op, ops.Permute):
        padded, order = padded.node.inputs["src"], between.order
    pad = padded.node.op
    if not isinstance(pad, ops.Pad) or (pad.mode, pad.value) != ("constant", 0):
        return None
    images, *plane, channels = (pad.widths[axis] for axis in order)
    if any(images) or any(channels):
        return None
    # A convolution may skip its padding, but an infinite weight times an explicit zero is NaN.
    if inputs["weights"].is_constant and not np.isfinite(inputs["weights"].data).all():
        return None
    axes = zip(op._axes(inputs["src"].info, inputs["weights"].info), plane, strict=True)
    padding = [(axis.before + before, axis.after + after) for axis, (before, after) in axes]
    src = permute(padded.node.inputs["src"], order)
    return remade(value.node, replace(op, padding=padding), src=src)[0]

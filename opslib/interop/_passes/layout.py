"""Permutes move toward the outputs until they cancel, which keeps an NCHW model in NHWC inside.

An importer wraps each image layer in two permutes. Every operator that lies between two layers
can work in any order of axes, so the permute after one layer meets the permute before the next.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opslib import ops
from opslib._core.operator import Operator
from opslib._core.sizes import exact_quotient
from opslib._core.sizes import largest as most_of
from opslib._core.tensor_info import is_per_channel
from opslib._lowering.rules.movement import keeps_bytes
from .._ir.forms import permute, reshape
from .._ir.values import Node, Value, apply
from .rewriting import UsedOnce, remade

_ELEMENTWISE = tuple(getattr(ops, name) for name in ops.elementwise.__all__)


def _order(value: Value) -> Sequence[int] | None:
    return value.node.op.order if isinstance(value.node.op, ops.Permute) else None


def _inverse(order: Sequence[int]) -> list[int]:
    return [int(axis) for axis in np.argsort(order)]


def permuted(value: Value, order: Sequence[int]) -> Value:
    """Permutes ``value``, merging the two permutes if it is the result of another."""
    if (first := _order(value)) is None:
        return permute(value, order)
    return permute(value.node.inputs["src"], [first[axis] for axis in order])


def sink_permutes(value: Value, used_once: UsedOnce) -> Value | list[Value] | None:
    node, op = value.node, value.node.op
    if not node.inputs:
        return None
    largest = max(
        node.inputs.values(),
        key=lambda x: (not x.is_constant, most_of(x.info.size), bool(_order(x))),
    )
    if any(map(is_per_channel, node.infos.values())):
        return None
    if (order := _order(largest)) is None:
        if isinstance(op, ops.Permute) and used_once(largest):
            return _permuted_first(largest, op.order)
        return None
    if isinstance(op, ops.Permute):
        return permuted(largest, op.order)
    if isinstance(op, ops.Reshape):
        return _reshaped_first(largest.node.inputs["src"], order, value.shape)
    if isinstance(op, ops.GroupNorm) and op.layout == "nchw":
        is_channels_last = list(order) == [0, len(order) - 1, *range(1, len(order) - 1)]
        if is_channels_last and largest == node.inputs["src"]:
            src = largest.node.inputs["src"]
            return permute(remade(node, replace(op, layout="nhwc"), src=src)[0], order)
    if (moved := _on_source_axes(node, largest, order)) is None:
        return None
    if any(x.ndim > len(order) for x in node.inputs.values()):
        return None
    # Moving the permute adds one to each other operand, which must be smaller or shared.
    others = (x for x in node.inputs.values() if _order(x) != order and not x.is_constant)
    if any(x.info.size == largest.info.size and used_once(x) for x in others):
        return None
    if isinstance(op, ops.Gather):
        src = largest.node.inputs["src"]
        return permute(apply(moved, src, indices=node.inputs["indices"]), order)
    inputs = {
        slot: permuted(reshape(x, (1,) * (len(order) - x.ndim) + x.shape), _inverse(order))
        for slot, x in node.inputs.items()
    }
    if isinstance(op, ops.Reduce) and not op.keepdims:
        folded = op._folded_axes(largest.info)
        order = _inverse(_inverse([n for axis, n in enumerate(order) if axis not in folded]))
    return [permute(result, order) for result in remade(node, moved, **inputs)]


def _on_source_axes(node: Node, src: Value, order: Sequence[int]) -> Operator | None:
    """Returns the node's operator with its axes renumbered to run before the permute, if it can."""
    op, inverse = node.op, _inverse(order)
    match op:
        case ops.Concat() | ops.Split() | ops.Softmax() | ops.L2Normalize() | ops.CumSum():
            return replace(op, axis=order[op.axis])
        case ops.Gather(batch_dims=0) if node.inputs["indices"].ndim == 1 < src.ndim:
            return replace(op, axis=order[op.axis])
        case ops.Pad():
            return replace(op, widths=[op.widths[axis] for axis in inverse])
        case ops.Slice(slices=tuple(slices)) if len(slices) == len(order):
            return replace(op, slices=[slices[axis] for axis in inverse])
        case ops.Reduce():
            axes = [order[axis] for axis in sorted(op._folded_axes(src.info))]
            keeps_positions = axes == sorted(axes) or not op.kind.startswith("arg")
            return replace(op, axes=axes) if keeps_positions else None
    return op if isinstance(op, _ELEMENTWISE) else None


def _reshaped_first(src: Value, order: Sequence[int], shape: Sequence[int]) -> Value | None:
    """Rewrites a reshape of ``src.transpose(order)`` so that it comes before the permute.

    That is possible if it only splits axes, and merges those that are neighbours in ``src``.
    """
    real = [axis for axis in range(src.ndim) if src.shape[axis] != 1]
    waiting = [axis for axis in order if axis in real]
    if not src.info.size or waiting == real:
        return None
    # For each new axis, the axis of src that it starts in.
    origins, last, left = [], -1, 1
    for size in shape:
        if size != 1 and left == 1:
            left = src.shape[last := waiting.pop(0)]
        origins.append(last)
        while exact_quotient(left, size) is None:
            if real.index(waiting[0]) != real.index(last) + 1:
                return None
            left *= src.shape[last := waiting.pop(0)]
        left //= size
    places = sorted(range(len(shape)), key=origins.__getitem__)
    return permute(reshape(src, [shape[axis] for axis in places]), _inverse(places))


def _permuted_first(merged: Value, order: Sequence[int]) -> Value | None:
    """Turns permute, reshape, permute (as in a channel shuffle) into one permute and a reshape."""
    src = merged.made_by(ops.Reshape).get("src")
    if src is None or _order(src) is None or not src.info.size:
        return None
    waiting, groups = list(range(src.ndim)), []
    for size in merged.shape:
        group: list[int] = []
        while waiting and exact_quotient(math.prod(src.shape[n] for n in group), size) is None:
            group.append(waiting.pop(0))
        if math.prod(src.shape[axis] for axis in group) != size:
            return None
        groups.append(group)
    moved = permuted(src, [axis for n in order for axis in groups[n]] + waiting)
    return reshape(moved, [merged.shape[n] for n in order])


def drop_trivial_permutes(value: Value, used_once: UsedOnce) -> Value | None:
    """Replaces a permute that moves only axes of size one with a reshape."""
    if (order := _order(value)) is None or is_per_channel(value.info):
        return None
    src = value.node.inputs["src"]
    return reshape(src, value.shape) if keeps_bytes(src.shape, order) else None


def fold_transposes(value: Value, used_once: UsedOnce) -> Value | None:
    """Folds a transpose of a MatMul's right operand into its ``transpose_rhs``."""
    op = value.node.op
    if not isinstance(op, ops.MatMul) or (order := _order(rhs := value.node.inputs["rhs"])) is None:
        return None
    if list(order) != [*range(rhs.ndim - 2), rhs.ndim - 1, rhs.ndim - 2]:
        return None
    flipped = replace(op, transpose_rhs=not op.transpose_rhs)
    return remade(value.node, flipped, rhs=rhs.node.inputs["src"])[0]

"""The rules for stacks, shuffles and blocks in the batch."""

from dataclasses import replace
from typing import Any

from opslib import ops
from opslib._core.sizes import largest
from opslib.ops._checks import channels_last, in_layout
from opslib.ops._sliding import pair
from ..ir.plan import Plan
from ..ir.strides import as_lines, dense_strides
from ..ir.tasks.movement import Copy
from ..ir.tensors import Tensor, temporary
from .dispatch import applied, lower, rule_for
from .movement import permute_into


@rule_for(ops.Stack)
def lower_stack(plan: Plan[Any], op: ops.Stack, dst: Tensor, **sources: Tensor) -> None:
    parts = {slot: x.reshaped(op._expanded(x.shape)) for slot, x in sources.items()}
    lower(plan, ops.Concat(op.axis, count=op.count), parts | {"dst": dst})


@rule_for(ops.Unstack)
def lower_unstack(plan: Plan[Any], op: ops.Unstack, src: Tensor, **outputs: Tensor) -> None:
    outer, _, inner = as_lines(src.shape, op.axis)
    for n, slot in enumerate(op._slots.outputs):
        plan.add(
            Copy(
                src.shifted(n * inner), outputs[slot].viewed((outer, inner)), (op.count * inner, 1)
            )
        )


@rule_for(ops.ChannelShuffle)
def lower_shuffle(plan: Plan[Any], op: ops.ChannelShuffle, src: Tensor, dst: Tensor) -> None:
    outer, size, inner = as_lines(src.shape, op.axis)
    groups, rest = op.groups, size // op.groups
    source, target = (
        src.viewed((outer, groups, rest, inner)),
        dst.viewed((outer, rest, groups, inner)),
    )
    permute_into(plan, source, target, (0, 2, 1, 3))


def _regroup(plan: Plan[Any], op: Any, src: Tensor, dst: Tensor) -> None:
    # Both sides are permutations of six axes: n, h, w, c, and y and x within a block.
    spreads, (high, wide) = isinstance(op, ops.BatchToSpace), pair(op.block)
    images, *rest = channels_last((src if spreads else dst).shape, op.layout)
    sizes = dict(zip("nhwcyx", (images // (high * wide), *rest, high, wide), strict=True))
    orders = f"yx{op.layout}", op.layout.replace("hw", "hywx")
    read, written = orders if spreads else orders[::-1]
    strides = dict(zip(read, dense_strides([sizes[axis] for axis in read]), strict=True))
    target = dst.viewed([sizes[axis] for axis in written])
    plan.add(Copy(src, target, tuple(strides[axis] for axis in written)))


def _margins(ends: Any, layout: str) -> Any:
    pairs: Any = [(0, 0), *ends, (0, 0)]
    return in_layout(pairs, layout)


@rule_for(ops.SpaceToBatch)
def lower_space_to_batch(plan: Plan[Any], op: ops.SpaceToBatch, src: Tensor, dst: Tensor) -> None:
    if any(map(any, op.padding)):
        src = applied(plan, ops.Pad(_margins(op.padding, op.layout)), src=src)
    _regroup(plan, op, src, dst)


@rule_for(ops.BatchToSpace)
def lower_batch_to_space(plan: Plan[Any], op: ops.BatchToSpace, src: Tensor, dst: Tensor) -> None:
    axes = list(zip(dst.shape, _margins(op.crop, op.layout), strict=True))
    shape = tuple(size + sum(ends) for size, ends in axes)
    whole = dst if shape == dst.shape else temporary(replace(dst.info, shape=shape))
    _regroup(plan, op, src, whole)
    if whole is not dst and largest(dst.info.size):
        start = sum(ends[0] * step for (_, ends), step in zip(axes, whole.steps, strict=True))
        plan.add(Copy(whole.shifted(start), dst, whole.steps))

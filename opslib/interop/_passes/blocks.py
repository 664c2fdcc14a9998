"""Products and gathers of dequantized blocks read the codes instead."""

from dataclasses import replace

import numpy as np

from opslib import ops
from .._ir.values import Value, apply, request_for
from .rewriting import UsedOnce


def _blocks_of(
    matrix: Value, flipped: bool = False
) -> tuple[ops.BlockGather, dict[str, Value]] | None:
    """The format and the slots of a constant that is all the rows of some weights, in order."""
    while origin := matrix.made_by(ops.Permute, order=(1, 0)).get("src"):
        matrix, flipped = origin, not flipped
    op, slots = matrix.node.op, dict(matrix.node.inputs)
    if flipped or not isinstance(op, ops.BlockGather) or not matrix.is_constant:
        return None
    is_whole = np.array_equal(slots.pop("indices").data, np.arange(slots["weights"].shape[0]))
    return (op, slots) if is_whole else None


def absorb_blocks(value: Value, used_once: UsedOnce) -> Value | None:
    op, inputs = value.node.op, value.node.inputs
    if isinstance(op, ops.Gather) and (op.axis, op.batch_dims) == (0, 0):
        if not op.allow_negative or not (found := _blocks_of(inputs["src"])):
            return None
        gather = replace(found[0], out_of_range=op.out_of_range)
        return apply(gather, **found[1], indices=inputs["indices"], dst=request_for(value.info))
    if isinstance(op, ops.MatMul) and not op.transpose_lhs:
        src, found = inputs["lhs"], _blocks_of(inputs["rhs"], not op.transpose_rhs)
    elif isinstance(op, ops.FullyConnected) and inputs["src"].ndim == 2:
        src, found = inputs["src"], _blocks_of(inputs["weights"])
    else:
        return None
    if not found:
        return None
    form, slots = found
    product = ops.BlockFullyConnected(
        getattr(op, "activation", None), bits=form.bits, block=form.block
    )
    return apply(product, src, **slots, bias=inputs.get("bias"))

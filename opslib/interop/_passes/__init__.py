"""Rewrites of an imported model that need its constants' values. Others are in `_lowering`."""

from collections.abc import Sequence

from .._ir.values import Value
from . import attention, blocks, folding, layout, patterns, projections, quantized
from .rewriting import merging_duplicates, rewritten

PASSES = (
    blocks.absorb_blocks,
    patterns.simplify_power,
    patterns.recognise_layer_norm,
    patterns.recognise_group_norm,
    patterns.recognise_softmax,
    patterns.recognise_gated_activation,
    folding.expand_batch_norm,
    layout.sink_permutes,
    # With the permutes moved, a norm over channels is over the last axis, so look again.
    patterns.recognise_layer_norm,
    quantized.absorb_quantization,
    attention.recognise_attention,
    attention.drop_idle_mask,
    folding.fold_affine,
    folding.fold_padding,
    layout.fold_transposes,
    layout.drop_trivial_permutes,
    projections.join_projections,
)


def optimize(outputs: Sequence[Value]) -> list[Value]:
    for rule in PASSES:
        outputs = rewritten(outputs, rule)
    return rewritten(outputs, merging_duplicates())

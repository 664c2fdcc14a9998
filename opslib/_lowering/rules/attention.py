"""The rule for attention."""

import math
from typing import Any

from opslib import ops
from opslib._core.sizes import require_fixed
from opslib._core.tensor_info import BOOL, FLOAT32, TensorInfo
from ..ir.formulas.tracing import Expr, literal, setting, trace, where
from ..ir.plan import Plan
from ..ir.strides import broadcast_strides
from ..ir.tasks.attention import UNLIMITED, Attention, Sizes
from ..ir.tasks.movement import Copy
from ..ir.tensors import Tensor, temporary
from .dispatch import rule_for


def _bias(element: Expr) -> Expr:
    if element.dtype == BOOL:
        return where(element, literal(0, FLOAT32), literal(-math.inf, FLOAT32))
    return element.to(FLOAT32)


@rule_for(ops.Attention)
def lower_attention(
    plan: Plan[Any],
    op: ops.Attention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dst: Tensor,
    mask: Tensor | None = None,
    lengths: Tensor | None = None,
) -> None:
    (batch, heads, queries, size), (_, key_heads, keys, value_size) = query.shape, value.shape
    require_fixed(heads, key_heads, size, value_size)
    if keys == 0:
        mask = None
    if mask is not None and mask.shape[-1:] != (keys,):
        # The kernels read a mask in dense rows.
        wide = temporary(TensorInfo((*mask.shape[:-1], keys), mask.dtype))
        plan.add(Copy(mask, wide, broadcast_strides(mask.shape, wide.info.ndim)))
        mask = wide

    def cap(score: Expr) -> Expr:
        limit = setting(op.softcap or 0, FLOAT32)
        return (score / limit).apply("tanh") * limit

    before, after = (UNLIMITED if reach is None else reach for reach in op._reach)
    task = Attention(
        *(query, key, value, mask, lengths, dst),
        sizes=Sizes(batch, key_heads, heads // key_heads, queries, keys, size, value_size),
        scale=op._scale_for(query.info),
        cap=trace(cap, FLOAT32) if op.softcap else None,
        bias=trace(_bias, mask.dtype) if mask else None,
        before=before,
        after=after,
        offset=-queries if op.offset is None else op.offset,
        counts_from_end=op.offset is None,
        fill=op.fill,
    )
    plan.add(task)

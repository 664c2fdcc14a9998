"""The rules for attention, its positions and its cache."""

import math
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.sizes import largest, require_fixed
from opslib._core.tensor_info import BOOL, FLOAT32, TensorInfo, zero_points
from ..ir.formulas.tracing import Expr, literal, setting, trace, where
from ..ir.plan import Plan
from ..ir.strides import broadcast_strides
from ..ir.tasks.attention import UNLIMITED, Attention, RowUpdate, Sizes
from ..ir.tasks.movement import Copy
from ..ir.tensors import Tensor, temporary
from .dispatch import rule_for
from .elementwise import map_into, mapped
from .indexing import check_range, rows_at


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


@rule_for(ops.RotaryEmbedding)
def lower_rotary_embedding(
    plan: Plan[Any],
    op: ops.RotaryEmbedding,
    src: Tensor,
    cos: Tensor,
    sin: Tensor,
    dst: Tensor,
    positions: Tensor | None = None,
) -> None:
    """Each channel becomes ``itself * cos + its partner * sin``, with a minus for the first."""
    (*outer, size), pairs = src.shape, cos.shape[-1]
    tokens = positions.shape if positions else cos.shape[:-1]
    tokens = (tokens[0] if len(tokens) == 2 else 1), 1, tokens[-1]
    steps = src.steps[:-1]

    def copied(x: Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
        plan.add(Copy(x, result := temporary(TensorInfo(shape, x.dtype)), strides))
        return result

    def per_token(table: Tensor) -> Tensor:
        if positions is not None:
            table = rows_at(plan, table, positions)
        if op.interleaved:
            table = copied(table, (math.prod(tokens), pairs, 2), (pairs, 1, 0))
        return table.viewed((*tokens, 1, pairs * (1 + op.interleaved)))

    def turned(x: Expr, partner: Expr, cos: Expr, sin: Expr, sign: Expr) -> Expr:
        x, partner, cos, sin = (y.to(FLOAT32) for y in (x, partner, cos, sin))
        return (x * cos + partner * (sin * sign)).to(dst.dtype)

    if positions is not None:
        fault = f"a position is out of range; it must be from 0 to {cos.shape[0] - 1}"
        check_range(plan, op, positions, cos.shape[:1], allow_negative=False, fault=fault)
    if op.interleaved:
        shape, signs = (*outer, 1, 2 * pairs), np.tile(np.array([-1, 1], FLOAT32), pairs)
        partners = copied(src.shifted(1), (*outer, pairs, 2), (*steps, 2, -1)).viewed(shape)
    else:
        shape, signs = (*outer, 2, pairs), np.array([[-1], [1]], FLOAT32)
        partners = copied(src.shifted(pairs), shape, (*steps, -pairs, 1))
    is_whole = size == 2 * pairs
    own = src if is_whole else copied(src, (*outer, 2 * pairs), src.steps)
    result = dst if is_whole else temporary(own.info)
    sources = own.viewed(shape), partners, per_token(cos), per_token(sin), signs
    map_into(plan, turned, sources, result.viewed(shape))
    if not is_whole:
        for part, start, width in (result, 0, 2 * pairs), (src, 2 * pairs, size - 2 * pairs):
            home = dst.viewed((*outer, width)).shifted(start).strided(dst.steps)
            plan.add(Copy(part.shifted(start), home, part.steps))


@rule_for(ops.UpdateCache)
def lower_update_cache(
    plan: Plan[Any],
    op: ops.UpdateCache,
    cache: Tensor,
    rows: Tensor,
    positions: Tensor,
    dst: Tensor,
) -> None:
    axis = op.axis % dst.info.ndim
    if op.out_of_range == "error":
        starts = dst.shape[axis] - rows.shape[axis] + 1
        fault = "a position is negative, or the rows from it on do not fit in the cache"
        check_range(plan, op, positions, (starts,), allow_negative=False, fault=fault)
    if rows.dtype != dst.dtype and largest(rows.info.size):
        rows = mapped(plan, lambda x: x.to(FLOAT32).to(dst.dtype), rows)
    word = np.dtype(f"u{dst.dtype.itemsize}")

    def as_planes(x: Tensor) -> Tensor:
        planes, width = math.prod(x.shape[1:axis]), math.prod(x.shape[axis + 1 :])
        return x.viewed((x.shape[0], planes, x.shape[axis], width), word)

    fill = zero_points(dst.info).astype(word)
    tensors = as_planes(cache), as_planes(rows), positions, as_planes(dst)
    plan.add(RowUpdate(*tensors, fill, wraps=op.out_of_range == "wrap"))

"""Recognises attention that is written out as two products around a softmax, and simplifies it."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from opslib import ops
from opslib._core.tensor_info import BOOL, FLOATS
from opslib.ops.attention import HIDING
from .._ir.forms import reshape
from .._ir.values import Value, apply, constant
from .layout import permuted
from .patterns import factors_of, number_in, operands_of
from .rewriting import UsedOnce, remade

# Wider heads are better left to the general product.
_MAX_HEAD_SIZE = 256
_MAX_MASKS = 4


def recognise_attention(value: Value, used_once: UsedOnce) -> Value | None:
    if not (mixing := _plain_product(value)):
        return None
    weights, fill = _without_nan_guard(mixing["lhs"], used_once)
    op: Any = weights.node.op
    if not isinstance(op, ops.Softmax) or op.log or op.beta != 1:
        return None
    if op.axis % weights.ndim != weights.ndim - 1 or (fill and not used_once(weights)):
        return None
    if (found := _scores(weights.node.inputs["src"], used_once, _MAX_MASKS)) is None:
        return None
    product, scale, mask = found
    query, query_scale = _unscaled(product["lhs"])
    keys, key_scale = _unscaled(product["rhs"])
    operands = query, permuted(keys, _last_two_swapped(keys.ndim)), mixing["rhs"]
    scale *= query_scale * key_scale
    # Constant keys or values are weights, which the general product packs once.
    if any(x.is_constant or x.shape[:-2] != value.shape[:-2] for x in operands):
        return None
    if max(x.shape[-1] for x in operands) > _MAX_HEAD_SIZE or not 1e-20 < abs(scale) < 1e20:
        return None
    query, key, values = (reshape(x, (1,) * (4 - x.ndim) + x.shape) for x in operands)
    op = ops.Attention(scale=scale, fill=fill)
    return reshape(apply(op, query=query, key=key, value=values, mask=mask), value.shape)


def drop_idle_mask(value: Value, used_once: UsedOnce) -> Value | None:
    """Exporters write a mask even for a model that was given none."""
    mask = value.made_by(ops.Attention).get("mask")
    if mask is None or not mask.is_constant:
        return None
    # Its elements are all those of what it repeats, which may be far smaller.
    elements = mask.made_by(ops.BroadcastTo).get("src", mask).data
    is_idle = elements.all() if mask.dtype == BOOL else not elements.any()
    return remade(value.node, mask=None)[0] if is_idle else None


def _plain_product(value: Value) -> dict[str, Value]:
    inputs = value.made_by(ops.MatMul, transpose_lhs=False, transpose_rhs=False)
    is_batched = value.ndim in (3, 4) and all(x.ndim == value.ndim for x in inputs.values())
    return inputs if is_batched and all(x.dtype in FLOATS for x in inputs.values()) else {}


def _last_two_swapped(rank: int) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2]


def _without_nan_guard(weights: Value, used_once: UsedOnce) -> tuple[Value, float]:
    """Also gives what a fully masked row becomes. PyTorch turns its NaN weights into zeros."""
    if (guard := weights.made_by(ops.Select)) and used_once(weights):
        inner = guard["rhs"]
        compared = guard["condition"].made_by(ops.Compare, relation="not_equal")
        if [*compared.values()] == [inner, inner] and number_in(guard["lhs"]) == 0:
            return inner, 0
    return weights, math.nan


def _unscaled(value: Value) -> tuple[Value, float]:
    number, factors = factors_of(value)
    return (factors[0], number) if [x.shape for x in factors] == [value.shape] else (value, 1)


def _scores(
    value: Value, used_once: UsedOnce, depth: int
) -> tuple[dict[str, Value], float, Value | None] | None:
    """Splits a softmax's input into a product, the factor on that, and a mask."""
    if not used_once(value):
        return None
    inner, scale = _unscaled(value)
    if (product := _plain_product(inner)) and used_once(inner):
        return product, scale, None
    for scores, on_mask in _maskings(value) if depth else ():
        if scores.shape == value.shape and (found := _scores(scores, used_once, depth - 1)):
            return found[0], found[1], on_mask(found[2])
    return None


def _maskings(value: Value) -> Iterator[tuple[Value, Callable[[Value | None], Value]]]:
    """The ways to read a value as masked scores. Each can be done to an earlier mask instead."""
    terms, choice = operands_of(value, "add"), value.made_by(ops.Select)
    for scores, added in zip(terms, terms[::-1], strict=True):
        yield scores, partial(_added, added)
    for kept, other in (("lhs", "rhs"), ("rhs", "lhs")) if choice else ():
        if (number_in(choice[other]) or 0) < 2 * HIDING:
            yield choice[kept], partial(_selected, value, kept)


def _added(added: Value, mask: Value | None) -> Value:
    return added if mask is None else mask + added


def _selected(selection: Value, slot: str, mask: Value | None) -> Value:
    inputs = selection.node.inputs | {slot: mask or constant(0, selection.dtype)}
    return apply(ops.Select(), **inputs)

"""The operator for scaled dot-product attention."""

import math
from dataclasses import KW_ONLY, dataclass

from opslib._core.arguments import (
    boolean,
    finite,
    integer,
    non_negative,
    optional,
    positive_finite,
    several,
)
from opslib._core.operator import Infos, Operator, Slots, parameter
from opslib._core.sizes import largest
from opslib._core.tensor_info import BOOL, FLOAT32, INT32, INT64, OutputInfo, TensorInfo
from ._checks import broadcast, fill_value, require_rank, require_type

__all__ = ["Attention"]

# A mask below this would absorb any ordinary score. It replaces the score, so it hides a NaN too.
HIDING = -1e29


def _window(value: object) -> tuple[int | None, ...]:
    return (None, None) if value is None else several(optional(non_negative), 2)(value)


@dataclass(frozen=True, repr=False)
class Attention(Operator):
    """``softmax(scale * query @ key.T + mask) @ value``, on (batch, heads, length, size).

    Query ``i`` stands at position ``offset + i`` among the keys, which ``causal`` and ``window``
    count from. By default the queries are the last of the valid keys.
    """

    _: KW_ONLY
    scale: float | None = parameter(optional(finite), None)
    causal: bool = parameter(boolean, False)
    window: tuple[int | None, int | None] | int | None = parameter(_window, None)
    offset: int | None = parameter(optional(integer), None)
    softcap: float | None = parameter(optional(positive_finite), None)
    fill: float = parameter(fill_value, 0.0)

    _slots = Slots(
        inputs=("query", "key", "value", "mask", "lengths"), optional=("mask", "lengths")
    )

    def _scale_for(self, query: TensorInfo) -> float:
        return 1 / math.sqrt(query.shape[-1] or 1) if self.scale is None else self.scale

    @property
    def _reach(self) -> tuple[int | None, int | None]:
        """How many keys a query sees before and after its own position. None is all of them."""
        before, after = _window(self.window)
        return before, 0 if self.causal else after

    def _infer(
        self,
        query: TensorInfo,
        key: TensorInfo,
        value: TensorInfo,
        dst: OutputInfo,
        mask: TensorInfo | None = None,
        lengths: TensorInfo | None = None,
    ) -> Infos:
        require_type(self, "query", query, quantized=())
        for slot, info in ("query", query), ("key", key), ("value", value):
            require_type(self, slot, info, plain=[query.dtype], quantized=())
            require_rank(self, slot, info, 4, "(batch, heads, length, size)")
            if max(map(largest, info.shape)) >= 2**31:
                raise self._error(slot, expected="of sizes below 2**31", got=info)
        batch, heads, queries, size = query.shape
        _, key_heads, keys, _ = key.shape
        if key.shape != (batch, key_heads, keys, size) or (
            heads % key_heads if key_heads else heads
        ):
            expected = f"of shape ({batch}, a divisor of {heads}, keys, {size})"
            raise self._error("key", expected=expected, got=key)
        if value.shape[:3] != key.shape[:3]:
            expected = f"of shape ({batch}, {key_heads}, {keys}, any size)"
            raise self._error("value", expected=expected, got=value)
        if mask is not None:
            dtypes = [*dict.fromkeys((BOOL, query.dtype, FLOAT32))]
            require_type(self, "mask", mask, plain=dtypes, quantized=())
            if broadcast(mask.shape, scores := (batch, heads, queries, keys)) != scores:
                raise self._error(
                    "mask", expected=f"of a shape that broadcasts to {scores}", got=mask
                )
        if lengths is not None:
            require_type(self, "lengths", lengths, plain=(INT32, INT64), quantized=())
            if lengths.shape != (batch,):
                raise self._error("lengths", expected=f"of shape ({batch},)", got=lengths)
        return {"dst": TensorInfo((batch, heads, queries, value.shape[-1]), query.dtype)}

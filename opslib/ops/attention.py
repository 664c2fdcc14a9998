"""The operators for scaled dot-product attention, its positions and its cache."""

import math
from dataclasses import KW_ONLY, dataclass

from opslib._core.arguments import (
    boolean,
    choice,
    finite,
    integer,
    non_negative,
    optional,
    positive_finite,
    several,
)
from opslib._core.operator import Infos, Operator, Slots, parameter
from opslib._core.sizes import largest, or_size, require_fixed, size_max, varies
from opslib._core.tensor_info import (
    BOOL,
    FLOAT32,
    FLOATS,
    INT32,
    INT64,
    REALS,
    OutputInfo,
    TensorInfo,
)
from ._checks import broadcast, fill_value, require_axis, require_rank, require_type, stored_alike

__all__ = ["Attention", "RotaryEmbedding", "UpdateCache"]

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
    offset: int | None = parameter(optional(or_size(integer)), None)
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
        for slot, info in ("query", query), ("key", key), ("value", value):
            require_type(self, slot, info, quantized=())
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


@dataclass(frozen=True, repr=False, kw_only=True)
class RotaryEmbedding(Operator):
    """Turns pairs of channels of (batch, heads, length, size) by the angles in ``cos`` and ``sin``.

    The tables have a column for each pair, and later channels pass unchanged. Their rows are the
    tokens', or those that ``positions`` name. A pair is a channel from each half of those that
    turn, or two neighbours if ``interleaved``.
    """

    interleaved: bool = parameter(boolean, False)

    _slots = Slots(inputs=("src", "cos", "sin", "positions"), optional=("positions",))

    def _infer(
        self,
        src: TensorInfo,
        cos: TensorInfo,
        sin: TensorInfo,
        dst: OutputInfo,
        positions: TensorInfo | None = None,
    ) -> Infos:
        require_type(self, "src", src, quantized=())
        require_rank(self, "src", src, 4, "(batch, heads, length, size)")
        require_type(self, "cos", cos, quantized=())
        if sin != cos:
            raise self._error("sin", expected=repr(cos), got=sin)
        batch, _, length, size = src.shape
        require_fixed(size, cos.shape[-1:])
        tokens = (batch, length), (1, length), (length,)
        if positions is not None:
            require_type(self, "positions", positions, plain=(INT32, INT64), quantized=())
            require_rank(self, "cos", cos, 2, "(positions, pairs)")
            if positions.shape not in tokens:
                expected = f"of shape ({batch}, {length}) or ({length},)"
                raise self._error("positions", expected=expected, got=positions)
        elif cos.shape[:-1] not in tokens:
            expected = f"of shape ({batch}, {length}, pairs) or ({length}, pairs)"
            raise self._error("cos", expected=expected, got=cos)
        if not 1 <= cos.shape[-1] <= size // 2:
            raise self._error("cos", expected=f"from 1 to {size // 2} long at the end", got=cos)
        return {"dst": src}


@dataclass(frozen=True, repr=False)
class UpdateCache(Operator):
    """``cache``, with ``rows`` written along ``axis`` from each batch's entry of ``positions`` on.

    In place, it touches only those rows. A cache that is shorter than ``length`` grows by zeros.
    Rows that do not fit are an `OutOfRangeError`, or else are dropped or wrap around.
    """

    axis: int = parameter(integer, -2)
    _: KW_ONLY
    length: int = parameter(or_size(non_negative), 0)
    out_of_range: str = parameter(choice(("error", "drop", "wrap")), "error")

    _slots = Slots(inputs=("cache", "rows", "positions"))

    def _in_place(self, infos: Infos) -> tuple[tuple[str, str], ...]:
        sizes = infos["cache"].size, infos["dst"].size
        return (("cache", "dst"),) if varies(sizes) or sizes[0] == sizes[1] else ()

    def _infer(
        self, cache: TensorInfo, rows: TensorInfo, positions: TensorInfo, dst: OutputInfo
    ) -> Infos:
        require_type(self, "cache", cache, plain=(*REALS, BOOL))
        require_axis(self, "cache", cache, self.axis)
        if (axis := self.axis % cache.ndim) == 0:
            raise self._error("axis", expected="another than the batch axis", got=self.axis)
        if cache.dtype in FLOATS:
            require_type(self, "rows", rows, quantized=())
        elif not stored_alike(cache, rows):
            raise self._error("rows", expected="of the type of cache", got=rows)
        before, after = cache.shape[:axis], cache.shape[axis + 1 :]
        if rows.ndim != cache.ndim or rows.shape != (*before, rows.shape[axis], *after):
            expected = f"of the shape of cache, {cache.shape}, except on axis {axis}"
            raise self._error("rows", expected=expected, got=rows)
        require_type(self, "positions", positions, plain=(INT32, INT64), quantized=())
        if positions.shape != before[:1]:
            raise self._error("positions", expected=f"of shape {before[:1]}", got=positions)
        capacity = size_max(cache.shape[axis], self.length)
        if self.out_of_range == "wrap" and rows.shape[axis] > capacity:
            raise self._error("rows", expected=f"at most {capacity} long, to wrap", got=rows)
        return {"dst": TensorInfo((*before, capacity, *after), cache.dtype, cache.quantization)}

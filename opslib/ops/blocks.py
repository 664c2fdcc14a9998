"""The operators for weights that are quantized in blocks along their rows."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

from opslib._core.arguments import ExpectedError, boolean, choice, integer, integer_in, optional
from opslib._core.arrays import ceil_div
from opslib._core.operator import Infos, Operator, Slots, parameter
from opslib._core.sizes import require_fixed
from opslib._core.tensor_info import (
    FLOATS,
    INT8,
    INT32,
    INT64,
    MAX_RANK,
    UINT8,
    OutputInfo,
    TensorInfo,
)
from ._checks import require_rank, require_type
from .elementwise import Fused, fused_form

__all__ = ["BlockFullyConnected", "BlockGather", "BlockQuantize"]

_MAX_DEPTH = 2**24
# Activations that are quantized count as zero in a block whose magnitudes are all below this.
NEGLIGIBLE_BLOCK = 2.0**-100


def _bits(value: Any) -> int:
    if (bits := integer(value)) not in (4, 8):
        raise ExpectedError("4 or 8")
    return bits


@dataclass(frozen=True, repr=False, kw_only=True)
class Blocks(Operator):
    """A weight is ``(code - zero_point) * scale``. Each ``block`` of a row has its own two numbers.

    Two 4-bit codes share a byte, the earlier in the low bits. With no ``block``, a row is one.
    """

    bits: int = parameter(_bits, 4)
    block: int | None = parameter(optional(integer_in(16, _MAX_DEPTH)), 32)

    def _block_for(self, depth: int) -> int:
        return min(self.block or depth, depth)

    def _require_depth(self, slot: str, depth: int) -> None:
        require_fixed(depth)
        if not 1 <= depth <= _MAX_DEPTH:
            raise self._error(slot, expected=f"from 1 to {_MAX_DEPTH} long at the end", got=depth)

    def _require_weights(
        self, depth: int, weights: TensorInfo, scales: TensorInfo, zero_points: TensorInfo | None
    ) -> None:
        codes = (UINT8, INT8) if self.bits == 8 else (UINT8,)
        require_type(self, "weights", weights, plain=codes, quantized=())
        require_type(self, "scales", scales, quantized=())
        require_fixed(weights.shape)
        blocks = ceil_div(depth, self._block_for(depth))
        least, most = (ceil_div(n * self.bits, 8) for n in (depth, blocks * (self.block or depth)))
        if weights.ndim not in (2, 3) or not least <= math.prod(weights.shape[1:]) <= most:
            length = least if least == most else f"{least} to {most}"
            expected = f"rows of {length} bytes, for {depth} codes of {self.bits} bits"
            raise self._error("weights", expected=expected, got=weights)
        shape = weights.shape[0], blocks
        for slot, info in ("scales", scales), ("zero_points", zero_points):
            if info is not None and info.shape != shape:
                raise self._error(slot, expected=f"of shape {shape}, (rows, blocks)", got=info)
        if zero_points is not None:
            dtypes = weights.dtype, scales.dtype
            require_type(self, "zero_points", zero_points, plain=dtypes, quantized=())

    def _middle(self, weights: TensorInfo) -> int:
        """The zero point where none is given."""
        return 0 if weights.dtype == INT8 else 1 << (self.bits - 1)


@dataclass(frozen=True, repr=False)
class BlockFullyConnected(Blocks):
    """``src @ weights.T + bias`` along the last axis of ``src``, then ``activation``.

    With ``quantize_src``, each block of ``src`` is first rounded to 8 bits, which is much quicker.
    """

    activation: Fused = parameter(fused_form, None)
    _: KW_ONLY
    quantize_src: bool = parameter(boolean, False)

    _slots = Slots(
        inputs=("src", "weights", "scales", "zero_points", "bias"), optional=("zero_points", "bias")
    )

    def _infer(
        self,
        src: TensorInfo,
        weights: TensorInfo,
        scales: TensorInfo,
        dst: OutputInfo,
        zero_points: TensorInfo | None = None,
        bias: TensorInfo | None = None,
    ) -> Infos:
        require_type(self, "src", src, quantized=())
        if src.ndim == 0:
            raise self._error("src", expected="of rank 1 or more", got=src)
        self._require_depth("src", src.shape[-1])
        self._require_weights(src.shape[-1], weights, scales, zero_points)
        if bias not in (None, wanted := TensorInfo(weights.shape[:1], src.dtype)):
            raise self._error("bias", expected=repr(wanted), got=bias)
        return {"dst": TensorInfo((*src.shape[:-1], weights.shape[0]), src.dtype)}


@dataclass(frozen=True, repr=False)
class BlockGather(Blocks):
    """The real values of the rows of ``weights`` at ``indices``, which count as `Gather`'s do.

    A row has ``width`` values, by default as many as its bytes hold.
    """

    _: KW_ONLY
    width: int | None = parameter(optional(integer_in(1, _MAX_DEPTH)), None)
    out_of_range: str = parameter(choice(("zero", "error")), "zero")

    _slots = Slots(
        inputs=("weights", "scales", "zero_points", "indices"), optional=("zero_points",)
    )

    def _infer(
        self,
        weights: TensorInfo,
        scales: TensorInfo,
        indices: TensorInfo,
        dst: OutputInfo,
        zero_points: TensorInfo | None = None,
    ) -> Infos:
        width = self.width or math.prod(weights.shape[1:]) * 8 // self.bits
        self._require_depth("weights", width)
        self._require_weights(width, weights, scales, zero_points)
        require_type(self, "indices", indices, plain=(INT32, INT64), quantized=())
        if indices.ndim == MAX_RANK:
            raise self._error("indices", expected=f"of a rank below {MAX_RANK}", got=indices)
        dtype = dst.dtype if dst.dtype in FLOATS else scales.dtype
        return {"dst": TensorInfo((*indices.shape, width), dtype)}


@dataclass(frozen=True, repr=False)
class BlockQuantize(Blocks):
    """The ``weights`` and ``scales`` of a float matrix, for the default zero point.

    Each block's value of the largest magnitude gets the code 0, so a scale may be negative.
    """

    _slots = Slots(outputs=("weights", "scales"))

    def _infer(self, src: TensorInfo, weights: OutputInfo, scales: OutputInfo) -> Infos:
        require_type(self, "src", src, quantized=())
        require_rank(self, "src", src, 2, "(out, in)")
        rows, depth = src.shape
        self._require_depth("src", depth)
        dtype = scales.dtype if scales.dtype in FLOATS else src.dtype
        return {
            "weights": TensorInfo((rows, ceil_div(depth * self.bits, 8)), UINT8),
            "scales": TensorInfo((rows, ceil_div(depth, self._block_for(depth))), dtype),
        }

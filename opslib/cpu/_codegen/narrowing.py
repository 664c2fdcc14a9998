"""Narrowing wider lanes to bytes, with saturation."""

import math
from functools import reduce

import numpy as np

from opslib._core.tensor_info import FLOAT32, INT8, INT16, INT32, UINT8, UINT16, UINT32, DType
from .control import Var, when
from .session import call, current_target
from .shuffles import BLOCK_BYTES, zip_order
from .values import Vec, concat, maximum, minimum, multiply_add, scalar, where

# After adding this, a float's low bits are the rounded integer.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
# In 2^-16 steps, for a quotient below 256: rounding costs 1 in the reciprocal, 0.5 in the quotient
# and 0.75 in the fixed-point value.
_TIE_MARGIN = 3


def saturate_to_byte(x: Vec, dtype: DType) -> Vec:
    if _fills_four_registers(x):
        return _packed(x, 0, dtype)
    codes = np.iinfo(dtype)
    return minimum(maximum(x, codes.min), codes.max).to(dtype)


def round_to_byte(steps: Vec, zero_point: Vec, dtype: DType) -> Vec:
    """Rounds ties to even, and adds the zero point. ``steps`` is below 2^15, and is not NaN."""
    if not _fills_four_registers(steps) or zero_point.lanes > 1:
        return _byte_in(maximum(steps, -1024) + _ROUNDER, zero_point, dtype)
    # Anything too far below zero becomes the least int32, which saturates as it should.
    return _packed(_nearest_integers(steps), zero_point.to(INT16), dtype)


def divide_to_byte(x: Vec, scale: Vec, reciprocal: Vec, zero_point: Vec, dtype: DType) -> Vec:
    """Quantizes as dividing by ``scale`` does, but divides only near a tie.

    The product is made in 16.16 fixed point. NaN and overflow become -2^31, which looks like a tie.
    """

    def divided() -> Vec:
        real = x.again()
        steps = minimum(maximum(where(real.eq(real), real / scale, 0), -1024), 1024)
        return _byte_in(steps + _ROUNDER, zero_point, dtype)

    if not current_target().has_fma:
        return divided()
    signed_zero = zero_point - (np.iinfo(dtype).min + 128)
    offset = ((signed_zero << 16) + (0x8000 + _TIE_MARGIN)).to(FLOAT32)
    fixed = _nearest_integers(multiply_add(x, reciprocal * 0x10000, offset))
    codes, is_near_tie = _whole_parts(fixed, fractions_below=2 * _TIE_MARGIN)
    result = Var(codes if dtype == INT8 else codes.bits_as(dtype) ^ 0x80)
    with when(is_near_tie, rarely=True):
        result.value = divided()
    return result.value


def _whole_parts(fixed: Vec, fractions_below: int) -> tuple[Vec, Vec]:
    """The int8 whole parts of 16.16 numbers, and whether any fraction is below the limit."""
    if not _fills_four_registers(fixed):
        least = reduce(minimum, [part.bits_as(UINT16) for part in _registers(fixed)])
        limits = Vec.of([fractions_below, 0] * (least.lanes // 2), UINT16)
        return saturate_to_byte(fixed >> 16, INT8), limits.intrinsic("usub.sat", least).any()
    # One packing serves both halves: it saturates the whole part, and keeps a small fraction.
    a, b, c, d = (part.bits_as(INT16) for part in _registers(fixed))
    low, high = _pack(a, b, INT8), _pack(c, d, INT8)
    codes = _in_order(_pack(low.bits_as(INT16) >> 8, high.bits_as(INT16) >> 8, INT8))
    least = minimum(low.bits_as(UINT8), high.bits_as(UINT8))
    # Collecting top bits is the quickest test. Once lifted, only a small fraction lacks that bit.
    lifted = Vec.of([128 - fractions_below, 128] * (least.lanes // 2), UINT8)
    top_bits = (lifted.intrinsic("uadd.sat", least).bits_as(INT8) < 0).lane_mask()
    return codes, top_bits.ne(2**least.lanes - 1)


def rescale_to_byte(
    x: Vec, lower: Vec, slope: Vec, fraction: Vec, shift: Vec, whole: Vec, dtype: DType
) -> Vec:
    """``((((x << 8 | lower) * slope >> 16) + fraction) >> shift) + whole``, in 16 bits."""

    def line(words: Vec) -> Vec:
        high = (words.to(UINT32) * slope.broadcast(words.lanes).to(UINT32) >> 16).to(UINT16)
        return (high + fraction >> shift).bits_as(INT16) + whole

    def register(codes: Vec) -> Vec:
        # Unpacking and packing both work within 16 bytes, so the order comes back by itself.
        orders = (zip_order(codes.lanes, 1, BLOCK_BYTES, upper) for upper in (False, True))
        halves = (lower.broadcast(codes.lanes).shuffle(order, codes) for order in orders)
        low, high = (line(half.bits_as(UINT16)) for half in halves)
        return _pack(low, high, dtype)

    width = current_target().vector_bytes
    if _can_pack() and x.lanes % width == 0:
        return concat([register(part) for part in x.parts(width)])
    return saturate_to_byte(line(x.to(UINT16) << 8 | lower.to(UINT16)), dtype)


def _byte_in(rounded: Vec, zero_point: Vec, dtype: DType) -> Vec:
    return saturate_to_byte(rounded.bits_as(INT32) + (zero_point - _ROUNDER_BITS), dtype)


def _nearest_integers(x: Vec) -> Vec:
    """Rounds to int32, ties to even. What does not fit becomes the least int32."""
    zeros = Vec.full(0, INT32)
    if not _can_pack() or x.lanes % zeros.lanes:
        return where(abs(x) < 2.0**31, x.intrinsic("roundeven"), -(2.0**31)).to(INT32)
    if x.lanes > zeros.lanes:
        return concat([_nearest_integers(part) for part in _registers(x)])
    if x.lanes == 8:
        return zeros.like(call("llvm.x86.avx.cvt.ps2dq.256", zeros.ir.type, x.ir))
    every_lane, current_rounding = scalar(-1, INT16).ir, scalar(4, INT32).ir
    name = "llvm.x86.avx512.mask.cvtps2dq.512"
    return zeros.like(call(name, zeros.ir.type, x.ir, zeros.ir, every_lane, current_rounding))


def _can_pack() -> bool:
    return "avx2" in current_target().features


def _fills_four_registers(x: Vec) -> bool:
    return _can_pack() and x.dtype.itemsize == 4 and x.lanes == current_target().vector_bytes


def _registers(x: Vec) -> list[Vec]:
    return x.parts(math.gcd(x.lanes, current_target().lanes))


def _pack(low: Vec, high: Vec, dtype: DType) -> Vec:
    """Narrows two registers into one. As x86 does, it alternates between them every 16 bytes."""
    name = {INT16: "packssdw", INT8: "packsswb"}.get(dtype, "packuswb")
    intrinsic = f"avx2.{name}" if current_target().vector_bytes == 32 else f"avx512.{name}.512"
    packed = Vec.full(0, dtype, 2 * low.lanes)
    return packed.like(call(f"llvm.x86.{intrinsic}", packed.ir.type, low.ir, high.ir))


def _packed(x: Vec, offset: Vec | int, dtype: DType) -> Vec:
    a, b, c, d = _registers(x)
    low, high = (_pack(*pair, INT16).intrinsic("sadd.sat", offset) for pair in ((a, b), (c, d)))
    return _in_order(_pack(low, high, dtype))


def _in_order(packed: Vec) -> Vec:
    """Restores the lanes' order after two `_pack` rounds. LLVM would do so after each round."""
    words = packed.bits_as(INT32)
    order = (block + part for part in range(4) for block in range(0, words.lanes, 4))
    return words.shuffle(order).bits_as(packed.dtype)

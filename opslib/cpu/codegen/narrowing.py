"""From 32-bit lanes to bytes, with excess going to the nearest bound."""

import numpy as np

from ..._tensor_info import INT8, INT16, INT32, DType
from .session import call, current_target
from .values import Vec, concat, maximum, minimum, scalar


def saturate_to_byte(x: Vec, dtype: DType) -> Vec:
    if _fills_four_registers(x):
        return _packed(x, 0, dtype)
    codes = np.iinfo(dtype)
    return minimum(maximum(x, codes.min), codes.max).to(dtype)


def round_to_byte(steps: Vec, zero_point: Vec, dtype: DType) -> Vec:
    """Rounds ties to even, and adds the zero point. ``steps`` is below 2^15, and is not NaN."""
    if not _fills_four_registers(steps) or zero_point.lanes > 1:
        # After adding this, a float's low bits are the rounded integer.
        bits = (maximum(steps, -1024) + 1.5 * 2**23).bits_as(INT32)
        return saturate_to_byte(bits + (zero_point - 0x4B400000), dtype)
    # Anything too far below zero becomes the least int32, which saturates as it should.
    rounded = concat([_nearest_integers(part) for part in _registers(steps)])
    return _packed(rounded, zero_point.to(INT16), dtype)


def _nearest_integers(x: Vec) -> Vec:
    zeros = Vec.full(0, INT32)
    if x.lanes == 8:
        return zeros.like(call("llvm.x86.avx.cvt.ps2dq.256", zeros.ir.type, x.ir))
    every_lane, current_rounding = scalar(-1, INT16).ir, scalar(4, INT32).ir
    name = "llvm.x86.avx512.mask.cvtps2dq.512"
    return zeros.like(call(name, zeros.ir.type, x.ir, zeros.ir, every_lane, current_rounding))


def _fills_four_registers(x: Vec) -> bool:
    target = current_target()
    return target.is_x86 and target.vector_bytes > 16 and x.lanes == target.vector_bytes


def _registers(x: Vec) -> list[Vec]:
    lanes = current_target().lanes
    return [x.part(start, lanes) for start in range(0, x.lanes, lanes)]


def _packed(x: Vec, offset: Vec | int, dtype: DType) -> Vec:
    """Packing works within 16 bytes. LLVM would restore the order after each round, not once."""

    def pack(name: str, low: Vec, high: Vec, result: DType) -> Vec:
        intrinsic = f"avx2.{name}" if x.lanes == 32 else f"avx512.{name}.512"
        packed = Vec.full(0, result, 2 * low.lanes)
        return packed.like(call(f"llvm.x86.{intrinsic}", packed.ir.type, low.ir, high.ir))

    a, b, c, d = _registers(x)
    low, high = (pack("packssdw", *pair, INT16) for pair in ((a, b), (c, d)))
    low, high = (half.intrinsic("sadd.sat", offset) for half in (low, high))
    words = pack("packsswb" if dtype == INT8 else "packuswb", low, high, dtype).bits_as(INT32)
    order = (block + part for part in range(4) for block in range(0, words.lanes, 4))
    return words.shuffle(order).bits_as(dtype)

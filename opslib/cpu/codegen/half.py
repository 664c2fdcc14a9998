"""float16 conversion. Without hardware for it LLVM would call a helper that the JIT lacks."""

from llvmlite import ir

from ..._tensor_info import FLOAT16, FLOAT32, FLOAT64, INT32, UINT16
from .session import builder, current_target
from .values import Vec, ir_type, where


def _half_type(lanes: int) -> object:
    return ir.HalfType() if lanes == 1 else ir.VectorType(ir.HalfType(), lanes)


def widen(x: Vec) -> Vec:
    if current_target().has_half_conversion:
        halves = builder().bitcast(x.ir, _half_type(x.lanes))
        return Vec(builder().fpext(halves, ir_type(FLOAT32, x.lanes)), FLOAT32, x.lanes)
    bits = x.bits_as(UINT16).to(INT32)
    magnitude = bits & 0x7FFF
    # The exponent's bias grows by 112; that of inf and NaN must grow by as much again.
    normal = (magnitude << 13) + where(
        magnitude >= 0x7C00, Vec.full(224 << 23, INT32, 1), 112 << 23
    )
    subnormal = (magnitude.to(FLOAT32) * 2.0**-24).bits_as(INT32)
    return (where(magnitude < 0x400, subnormal, normal) | (bits >> 15 << 31)).bits_as(FLOAT32)


def narrow(x: Vec) -> Vec:
    """Rounds to the nearest float16, ties to even."""
    x = _round_to_odd(x) if x.dtype == FLOAT64 else x.to(FLOAT32)
    if current_target().has_half_conversion:
        halves = builder().fptrunc(x.ir, _half_type(x.lanes))
        return Vec(builder().bitcast(halves, ir_type(FLOAT16, x.lanes)), FLOAT16, x.lanes)
    size = abs(x)
    bits = size.bits_as(INT32)
    normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13
    # The last place of 0.5 is the smallest float16, so this sum does the rounding.
    subnormal = (size + 0.5).bits_as(INT32) - 0x3F000000
    result = where(size < 2.0**-14, subnormal, where(size < 65536.0, normal, 0x7C00))
    result = where(size.eq(size), result, 0x7E00) | (x.bits_as(INT32) >> 16 & 0x8000)
    return result.to(UINT16).bits_as(FLOAT16)


def _round_to_odd(x: Vec) -> Vec:
    """A float32 that remembers whether it is exact, so that a second rounding does no harm."""
    nearest = x.to(FLOAT32)
    back = nearest.to(FLOAT64)
    truncated = nearest.bits_as(INT32) - (abs(back) > abs(x)).to(INT32)
    return (truncated | back.ne(x).to(INT32)).bits_as(FLOAT32)

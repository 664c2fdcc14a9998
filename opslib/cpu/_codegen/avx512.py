"""Float instructions that only AVX-512 has. Each takes whole registers of float32."""

from opslib._core.tensor_info import INT16, INT32
from .session import call
from .values import Vec, concat, scalar

LANES = 16
TABLE_ENTRIES = 2 * LANES

_SMALLER_SIZE_WITHOUT_SIGN = 0b1010
_CURRENT_ROUNDING = 4


def size_at_most(x: Vec, bound: float) -> Vec:
    """``min(|x|, bound)``. NaN may not stay NaN."""
    how = scalar(_SMALLER_SIZE_WITHOUT_SIGN, INT32)
    return _unmasked("range", x, Vec.full(bound, x.dtype, x.lanes), how)


def beyond_half(x: Vec) -> Vec:
    """``x`` less the nearest multiple of 1/2. A tie goes to a whole number."""
    return _unmasked("reduce", x, scalar(1 << 4, INT32))


def fraction(x: Vec) -> Vec:
    """``x - floor(x)``, and zero for an infinity."""
    return _unmasked("reduce", x, scalar(1, INT32))


def scaled(x: Vec, exponent: Vec) -> Vec:
    """``x * 2^floor(exponent)``."""
    return _unmasked("scalef", x, exponent)


def look_up(table: Vec, indices: Vec) -> Vec:
    """Only the low five bits of an index count."""
    low, high = table.parts(LANES)
    name = "llvm.x86.avx512.vpermi2var.ps.512"
    found = (call(name, low.ir.type, low.ir, part.ir, high.ir) for part in indices.parts(LANES))
    return concat([low.like(value) for value in found])


def _unmasked(name: str, x: Vec, *others: Vec) -> Vec:
    """``others`` are scalar options, or as wide as ``x``."""
    intrinsic, results = f"llvm.x86.avx512.mask.{name}.ps.512", []
    for n, part in enumerate(x.parts(LANES)):
        rest = [other if other.lanes == 1 else other.part(n * LANES, LANES) for other in others]
        arguments = part, *rest, part, scalar(-1, INT16), scalar(_CURRENT_ROUNDING, INT32)
        results.append(part.like(call(intrinsic, part.ir.type, *(a.ir for a in arguments))))
    return concat(results)

"""Picking lanes by numbers that are only known at run time."""

from opslib._core.tensor_info import INT32, UINT8, DType
from .memory import Ptr, Strip
from .session import call, current_target
from .shuffles import BLOCK_BYTES, gather
from .target import Target
from .values import Vec


def permuted_lanes(target: Target, dtype: DType) -> int:
    """The lanes that `permute` takes of bytes, or of 32-bit elements."""
    return BLOCK_BYTES if dtype.itemsize == 1 else target.lanes


def permute(values: Vec, picks: Vec) -> Vec:
    """Lane ``i`` is ``values[picks[i]]``. Picks are integers as wide as the values."""
    if current_target().is_stand_in:
        table = Ptr.on_stack(values.dtype, values.lanes)
        table.store(Strip.whole(0, values.lanes), values)
        return gather(table, picks & values.lanes - 1)
    if values.lanes * values.dtype.itemsize > BLOCK_BYTES:
        name = "avx2.permd" if values.lanes == 8 else "avx512.permvar.si.512"
        return _look_up(f"x86.{name}", values, picks.bits_as(INT32))
    if values.dtype.itemsize == 4:
        picks = picks * 0x04040404 + 0x03020100
    name = "x86.ssse3.pshuf.b.128" if current_target().is_x86 else "aarch64.neon.tbl1.v16i8"
    return _look_up(name, values, picks.bits_as(UINT8))


def _look_up(name: str, values: Vec, picks: Vec) -> Vec:
    picked = call(f"llvm.{name}", picks.ir.type, values.bits_as(picks.dtype).ir, picks.ir)
    return picks.like(picked).bits_as(values.dtype)

"""The multiply-accumulate step of each arithmetic, on 32-bit lanes."""

from llvmlite import ir

from opslib._core.tensor_info import BFLOAT16, INT8, INT16, INT32, UINT8
from .session import builder, call, current_target
from .shuffles import deinterleave
from .values import Vec, concat, multiply_add, where

# This many independent sums keep two multipliers busy, each with four cycles of latency.
INDEPENDENT_SUMS = 8

_PAIR_PRODUCTS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_BYTE_PAIR_PRODUCTS = {
    4: "ssse3.pmadd.ub.sw.128",
    8: "avx2.pmadd.ub.sw",
    16: "avx512.pmaddubs.w.512",
}
_SIGN_TRANSFERS = {4: "ssse3.psign.b.128", 8: "avx2.psign.b"}


def dot(total: Vec, a: Vec, b: Vec) -> Vec:
    """Adds to each lane of ``total`` the products of the elements in that lane's 32 bits.

    That is one float32 or int32, two int16 or bfloat16, or four bytes. All fill one register.
    Bytes are uint8 by int8 on x86 and int8 by int8 on Arm. They need ``Target.has_byte_dot``, or on
    x86 that neighbouring products fit an int16 together.
    """
    target = current_target()
    if a.dtype.itemsize == 4:
        return multiply_add(a, b, total)
    if target.is_stand_in:
        return _plain_dot(total, a, b)
    if a.dtype == BFLOAT16:
        return _accumulate("x86.avx512bf16.dpbf16ps.512", total, a, b)
    if target.is_x86 and target.has_byte_dot:
        name = "vpdpwssd" if a.dtype == INT16 else "vpdpbusd"
        return _accumulate(f"x86.avx512.{name}.{32 * total.lanes}", total, a, b)
    if a.dtype != INT16 and target.is_x86:
        return add_codes(total, pair_products(a, b))
    if a.dtype != INT16:
        return _accumulate("aarch64.neon.sdot.v4i32.v16i8", total, a, b)
    if target.is_x86:
        name = f"llvm.x86.{_PAIR_PRODUCTS[total.lanes]}"
        # Left free, LLVM regroups the sums of an unrolled loop, and runs out of registers.
        return (total + total.like(call(name, total.ir.type, a.ir, b.ir))).pinned()
    return _plain_dot(total, a, b)


def matrix_dot(total: Vec, rows: Vec, columns: Vec) -> Vec:
    """Arm's mmla, on int8 or bfloat16. Each half of an operand is one row or one column.

    ``total`` has the two sums of the first row, and then those of the second.
    """
    if current_target().is_stand_in:
        half = rows.lanes // 2
        a = rows.shuffle(lane // 2 * half + k for lane in range(4) for k in range(half))
        b = columns.shuffle(lane % 2 * half + k for lane in range(4) for k in range(half))
        return _plain_dot(total, a, b)
    name = "bfmmla" if rows.dtype == BFLOAT16 else "smmla.v4i32.v16i8"
    return _accumulate(f"aarch64.neon.{name}", total, rows, columns)


class _Bfloat(ir.HalfType):  # type: ignore[misc]
    """The type that llvmlite lacks. Its base keeps one instance, which must not be this one."""

    def __new__(cls) -> "_Bfloat":
        return object.__new__(cls)

    def __str__(self) -> str:
        return "bfloat"


def add_codes(total: Vec, codes: Vec) -> Vec:
    """Adds to each lane of ``total`` its four bytes or two int16. Both fill one register."""
    if codes.dtype == INT16:
        return dot(total, codes, Vec.full(1, INT16, codes.lanes))
    target, is_signed = current_target(), codes.dtype == INT8
    ones = Vec.full(1, UINT8 if is_signed and target.is_x86 else INT8, codes.lanes)
    sides = (ones, codes) if is_signed else (codes, ones)
    if target.is_stand_in or (target.has_byte_dot and (target.is_x86 or is_signed)):
        return dot(total, *sides)
    if target.is_x86:
        return add_codes(total, pair_products(*sides))
    even, odd = deinterleave(codes.to(INT16), 2)
    even, odd = deinterleave((even + odd).to(INT32), 2)
    return total + (even + odd)


def _plain_dot(total: Vec, a: Vec, b: Vec) -> Vec:
    """A widening multiply-add for each element of a lane."""
    for x, y in zip(*(deinterleave(side, a.lanes // total.lanes) for side in (a, b)), strict=True):
        total = (total + x.to(total.dtype) * y.to(total.dtype)).pinned()
    return total


def _accumulate(name: str, total: Vec, a: Vec, b: Vec) -> Vec:
    sides = [a.ir, b.ir]
    if a.dtype == BFLOAT16:
        sides = [builder().bitcast(x, ir.VectorType(_Bfloat(), a.lanes)) for x in sides]
    return total.like(call(f"llvm.{name}", total.ir.type, total.ir, *sides))


def pair_products(unsigned: Vec, signed: Vec) -> Vec:
    """On x86, the int16 sums of neighbouring products of bytes. The caller rules out saturation."""
    pairs = Vec.full(0, INT16, unsigned.lanes // 2)
    name = f"llvm.x86.{_BYTE_PAIR_PRODUCTS[unsigned.lanes // 4]}"
    return pairs.like(call(name, pairs.ir.type, unsigned.ir, signed.ir))


class ByteSums:
    """Sums of products of weights and int8 cells, four to a lane, by the target's quickest way.

    No cell is -128. Weights of 8 bits are int8, except on x86 with a byte dot product. Weights of
    4 bits are unsigned, and without that instruction a lane takes at most 32 of their products.
    """

    def __init__(self, bits: int, start: Vec) -> None:
        target, self._start = current_target(), start
        self._in_pairs = target.is_x86 and not target.has_byte_dot and not target.is_stand_in
        self._is_narrow = self._in_pairs and bits == 4
        self._sums: Vec | None = None

    def add(self, weights: Vec, cells: Vec) -> None:
        if self._is_narrow:
            pairs = pair_products(weights, cells)
            self._sums = (pairs if self._sums is None else self._sums + pairs).pinned()
            return
        total = self._start if self._sums is None else self._sums
        if self._in_pairs:
            # With the sign moved to the cell, two products are at most 2 * 128 * 127.
            name = f"llvm.x86.{_SIGN_TRANSFERS[total.lanes]}" if total.lanes < 16 else None
            moved = (
                cells.like(call(name, cells.ir.type, cells.ir, weights.ir))
                if name
                else where(weights < 0, -cells, cells)
            )
            self._sums = add_codes(total, pair_products(abs(weights), moved))
        else:
            # Left free, LLVM finishes one sum after another, and each then waits on itself.
            self._sums = dot(total, weights, cells).pinned()

    @property
    def total(self) -> Vec:
        assert self._sums is not None
        return add_codes(self._start, self._sums) if self._is_narrow else self._sums


class _WideningSums(ByteSums):
    """For Arm without sdot. Products stay int16, one a lane, for as long as their sums fit."""

    def __init__(self, bits: int, start: Vec) -> None:
        self._start = start
        self._most, self._count = 16 if bits == 4 else 2, 0
        self._narrow = [Vec.full(0, INT16, 8)] * 2
        self._wide = [Vec.full(0, INT32)] * 2

    def add(self, weights: Vec, cells: Vec) -> None:
        halves = zip(self._narrow, weights.parts(8), cells.parts(8), strict=True)
        self._narrow = [(x + a.to(INT16) * b.to(INT16)).pinned() for x, a, b in halves]
        self._count += 1
        if self._count % self._most == 0:
            self._widen()

    def _widen(self) -> None:
        name = "llvm.aarch64.neon.saddlp.v4i32.v8i16"
        halves = zip(self._wide, self._narrow, strict=True)
        self._wide = [(x + x.like(call(name, x.ir.type, y.ir))).pinned() for x, y in halves]
        self._narrow = [Vec.full(0, INT16, 8)] * 2

    @property
    def total(self) -> Vec:
        if self._count % self._most:
            self._widen()
        even, odd = deinterleave(concat(self._wide), 2)
        return even + odd + self._start


def byte_sums(bits: int, start: Vec) -> ByteSums:
    target = current_target()
    is_plain_neon = not (target.is_x86 or target.has_byte_dot or target.is_stand_in)
    return (_WideningSums if is_plain_neon else ByteSums)(bits, start)

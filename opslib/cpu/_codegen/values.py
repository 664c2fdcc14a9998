"""Typed vectors with Python's operators. Using one emits the instruction."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from typing import Any, TypeAlias, overload

import numpy as np
from llvmlite import ir

from opslib._core.tensor_info import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    HALVES,
    INT32,
    INT64,
    UINT16,
    UINT64,
    DType,
    kind_of,
)
from .session import builder, call, current_target

_I32 = ir.IntType(32)


@cache
def ir_type(dtype: DType, lanes: int = 1) -> Any:
    """A 16-bit float is only stored, never computed with, so LLVM sees it as plain bits."""
    if dtype in (FLOAT32, FLOAT64):
        element = ir.FloatType() if dtype == FLOAT32 else ir.DoubleType()
    else:
        element = ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return element if lanes == 1 else ir.VectorType(element, lanes)


@lru_cache(maxsize=256)
def _lane_numbers(numbers: tuple[int, ...]) -> Any:
    return ir.Constant(ir.VectorType(_I32, len(numbers)), numbers)


class Vec:
    """``lanes`` elements of one dtype. A value of one lane is a scalar, and broadcasts.

    Python numbers take the dtype of the value they meet; two values must have the same one.
    ``//`` and ``%`` are for indices: they treat both operands as non-negative.
    """

    __slots__ = ("dtype", "ir", "lanes")

    def __init__(self, value: Any, dtype: DType, lanes: int = 1) -> None:
        self.ir, self.dtype, self.lanes = value, dtype, lanes

    @staticmethod
    def full(value: "Operand", dtype: DType = FLOAT32, lanes: int | None = None) -> "Vec":
        """``value`` in every lane; by default as many lanes as a register has 32-bit ones."""
        lanes = lanes or current_target().lanes
        if isinstance(value, Vec):
            return value.broadcast(lanes)
        element = _constant(value, dtype)
        if lanes > 1:
            element = ir.Constant(ir_type(dtype, lanes), [element] * lanes)
        return Vec(element, dtype, lanes)

    @staticmethod
    def of(values: Sequence[float], dtype: DType) -> "Vec":
        if len(values) == 1:
            return scalar(values[0], dtype)
        elements = [_constant(value, dtype) for value in values]
        return Vec(ir.Constant(ir_type(dtype, len(values)), elements), dtype, len(values))

    @property
    def is_float(self) -> bool:
        return kind_of(self.dtype) == "f"

    @property
    def suffix(self) -> str:
        """How the names of LLVM's intrinsics spell this type."""
        element = ir_type(self.dtype).intrinsic_name
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def like(self, value: Any) -> "Vec":
        return Vec(value, self.dtype, self.lanes)

    def intrinsic(self, name: str, *others: "Operand") -> "Vec":
        first, *rest = unify(self, *others)
        arguments = (value.ir for value in (first, *rest))
        return first.like(call(f"llvm.{name}.{first.suffix}", first.ir.type, *arguments))

    def again(self) -> "Vec":
        """The same value, for a rare branch. `Loaded` reloads it, which frees its register."""
        return self

    def pinned(self, *, in_order: bool = True) -> "Vec":
        """The same value, behind a barrier that emits no instruction, and may keep its place."""
        is_pinned = isinstance(getattr(self.ir, "callee", None), ir.InlineAsm)
        if is_pinned or current_target().is_stand_in:
            return self
        place = (
            "=v,0" if current_target().has_masks else "=x,0" if current_target().is_x86 else "=w,0"
        )
        signature = ir.FunctionType(self.ir.type, [self.ir.type])
        return self.like(builder().asm(signature, "", place, [self.ir], side_effect=in_order))

    def broadcast(self, lanes: int) -> "Vec":
        if lanes == self.lanes:
            return self
        if self.lanes != 1:
            raise TypeError(f"cannot broadcast {self.lanes} lanes to {lanes}")
        return self.shuffle([0] * lanes)

    def shuffle(self, lanes: Iterable[int], other: "Vec | None" = None) -> "Vec":
        """Picks lanes by number; those of ``other`` are numbered after this value's."""
        picks, first = _lane_numbers(tuple(lanes)), self._as_vector()
        result = builder().shuffle_vector(
            first, first if other is None else other._as_vector(), picks
        )
        if picks.type.count == 1:
            result = builder().extract_element(result, _I32(0))
        return Vec(result, self.dtype, picks.type.count)

    def _as_vector(self) -> Any:
        if self.lanes > 1:
            return self.ir
        return builder().insert_element(
            ir.VectorType(self.ir.type, 1)(ir.Undefined), self.ir, _I32(0)
        )

    def part(self, start: int, lanes: int) -> "Vec":
        return self if lanes == self.lanes else self.shuffle(range(start, start + lanes))

    def parts(self, lanes: int) -> list["Vec"]:
        return [self.part(start, lanes) for start in range(0, self.lanes, lanes)]

    def resized(self, lanes: int, fill: "Operand" = 0) -> "Vec":
        """The first ``lanes`` lanes, with ``fill`` in those that this value lacks."""
        if lanes <= self.lanes:
            return self.part(0, lanes)
        filler = Vec.full(fill, self.dtype, self.lanes)
        return self.shuffle((min(lane, self.lanes) for lane in range(lanes)), filler)

    def widened(self, lanes: int) -> "Vec":
        """As `resized`, but the new lanes hold anything, which takes no instruction."""
        anything = self.like(self.ir.type(ir.Undefined))
        return self.shuffle((min(lane, self.lanes) for lane in range(lanes)), anything)

    def fold(self, combine: Callable[["Vec", "Vec"], "Vec"]) -> "Vec":
        """Combines the lanes, a power of two of them, into a scalar."""
        if self.lanes == 1:
            return self
        half = self.lanes // 2
        return combine(self.part(0, half), self.part(half, half)).fold(combine)

    def sum(self) -> "Vec":
        return self.fold(Vec.__add__)

    def any(self) -> "Vec":
        """Whether any lane of an integer vector is not zero."""
        if self.lanes == 1:
            return self.ne(0)
        bits = call(f"llvm.vector.reduce.or.{self.suffix}", ir_type(self.dtype), self.ir)
        return Vec(bits, self.dtype).ne(0)

    def lane_mask(self) -> "Vec":
        """A bool vector as an int64, in which bit ``i`` is lane ``i``."""
        bits = builder().bitcast(self.ir, ir.IntType(self.lanes))
        return Vec(builder().zext(bits, ir_type(INT64)), INT64)

    def bits_as(self, dtype: DType) -> "Vec":
        if dtype == self.dtype:
            return self
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return Vec(builder().bitcast(self.ir, ir_type(dtype, lanes)), dtype, lanes)

    def to(self, dtype: DType) -> "Vec":
        """Converts as C does. A float must be within the range of the integer it becomes."""
        if dtype == self.dtype:
            return self
        if self.dtype == BFLOAT16:
            return (self.bits_as(UINT16).to(INT32) << 16).bits_as(FLOAT32).to(dtype)
        if dtype == BFLOAT16:
            return _to_bfloat(self.to(FLOAT32))
        if FLOAT16 in (self.dtype, dtype):
            return _from_half(self).to(dtype) if self.dtype == FLOAT16 else _to_half(self)
        if dtype == BOOL:
            return self.ne(0)
        if self.is_float != (kind_of(dtype) == "f"):
            return self._across_kinds(dtype)
        if self.dtype != BOOL and dtype.itemsize <= self.dtype.itemsize:
            method = "fptrunc" if self.is_float else "trunc"
        else:
            method = "fpext" if self.is_float else "sext" if kind_of(self.dtype) == "i" else "zext"
        return self._cast(method, dtype)

    def _across_kinds(self, dtype: DType) -> "Vec":
        integer = dtype if self.is_float else self.dtype
        if integer.itemsize < 4:
            return self.to(INT32).to(dtype)
        sign = "s" if integer.kind == "i" else "u"
        return self._cast(f"fpto{sign}i" if self.is_float else f"{sign}itofp", dtype)

    def _cast(self, method: str, dtype: DType) -> "Vec":
        value = getattr(builder(), method)(self.ir, ir_type(dtype, self.lanes))
        return Vec(value, dtype, self.lanes)

    def eq(self, other: "Operand") -> "Vec":
        return _compare("==", self, other)

    def ne(self, other: "Operand") -> "Vec":
        """True for NaN, unlike the other comparisons."""
        return ~self.eq(other)

    def __lt__(self, other: "Operand") -> "Vec":
        return _compare("<", self, other)

    def __le__(self, other: "Operand") -> "Vec":
        return _compare("<=", self, other)

    def __gt__(self, other: "Operand") -> "Vec":
        return _compare(">", self, other)

    def __ge__(self, other: "Operand") -> "Vec":
        return _compare(">=", self, other)

    def __add__(self, other: "Operand") -> "Vec":
        return _binary("fadd" if self.is_float else "add", self, other)

    def __sub__(self, other: "Operand") -> "Vec":
        return _binary("fsub" if self.is_float else "sub", self, other)

    def __rsub__(self, other: float) -> "Vec":
        return Vec.full(other, self.dtype, self.lanes) - self

    def __mul__(self, other: "Operand") -> "Vec":
        return _binary("fmul" if self.is_float else "mul", self, other)

    def __truediv__(self, other: "Operand") -> "Vec":
        return _binary("fdiv", self, other)

    def __rtruediv__(self, other: float) -> "Vec":
        return _binary("fdiv", other, self)

    def __floordiv__(self, other: "Operand") -> "Vec":
        return _binary("udiv", self, other)

    def __rfloordiv__(self, other: int) -> "Vec":
        return _binary("udiv", other, self)

    def __mod__(self, other: "Operand") -> "Vec":
        return _binary("urem", self, other)

    def __rmod__(self, other: int) -> "Vec":
        return _binary("urem", other, self)

    def __and__(self, other: "Operand") -> "Vec":
        return _binary("and_", self, other)

    def __or__(self, other: "Operand") -> "Vec":
        return _binary("or_", self, other)

    def __xor__(self, other: "Operand") -> "Vec":
        return _binary("xor", self, other)

    def __lshift__(self, other: "Operand") -> "Vec":
        return _binary("shl", self, other)

    def __rshift__(self, other: "Operand") -> "Vec":
        return _binary("ashr" if self.dtype.kind == "i" else "lshr", self, other)

    def __rlshift__(self, other: int) -> "Vec":
        return scalar(other, self.dtype) << self

    def __rrshift__(self, other: int) -> "Vec":
        return scalar(other, self.dtype) >> self

    def __invert__(self) -> "Vec":
        return self ^ (True if self.dtype == BOOL else -1)

    def __neg__(self) -> "Vec":
        return self.like(builder().fneg(self.ir)) if self.is_float else 0 - self

    def __abs__(self) -> "Vec":
        return self.intrinsic("fabs") if self.is_float else where(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("this value is only known at run time; use where() or when()")

    __radd__ = __add__
    __rmul__ = __mul__
    __rand__ = __and__
    __ror__ = __or__
    __rxor__ = __xor__


Scalar: TypeAlias = Vec
Operand: TypeAlias = Vec | float
# Index arithmetic that is known when the kernel is configured stays in Python.
Index: TypeAlias = Vec | int


def _constant(value: float, dtype: DType) -> Any:
    if dtype in HALVES:
        return ir_type(dtype)(int(np.array(value, dtype).view(np.int16)))
    if kind_of(dtype) == "f":
        return ir_type(dtype)(float(value))
    if not math.isfinite(value) or value != int(value):
        raise TypeError(f"{value} is no {dtype}")
    return ir_type(dtype)(int(value) - 2**64 * (dtype == UINT64 and value >= 2**63))


def scalar(value: Operand, dtype: DType = INT64) -> Vec:
    return value if isinstance(value, Vec) else Vec.full(value, dtype, 1)


def unify(*operands: Operand) -> list[Vec]:
    """The operands at one dtype and one number of lanes."""
    values = [operand for operand in operands if isinstance(operand, Vec)]
    dtype = values[0].dtype if values else INT64
    if any(value.dtype != dtype for value in values):
        raise TypeError(f"mixed dtypes: {[value.dtype.name for value in values]}")
    lanes = max((value.lanes for value in values), default=1)
    return [Vec.full(operand, dtype, lanes) for operand in operands]


def _binary(method: str, left: Operand, right: Operand) -> Vec:
    a, b = unify(left, right)
    return a.like(getattr(builder(), method)(a.ir, b.ir))


def _compare(relation: str, left: Operand, right: Operand) -> Vec:
    a, b = unify(left, right)
    method = {"f": "fcmp_ordered", "i": "icmp_signed"}.get(kind_of(a.dtype), "icmp_unsigned")
    return Vec(getattr(builder(), method)(relation, a.ir, b.ir), BOOL, a.lanes)


def where(condition: Vec, then: Operand, otherwise: Operand) -> Vec:
    a, b = unify(then, otherwise)
    lanes = max(a.lanes, condition.lanes)
    a, b = a.broadcast(lanes), b.broadcast(lanes)
    return a.like(builder().select(condition.ir, a.ir, b.ir))


@overload
def maximum(a: Vec, b: Operand) -> Vec: ...
@overload
def maximum(a: Index, b: Index) -> Index: ...
def maximum(a: Any, b: Any) -> Any:
    """The larger one, or ``b`` if either is NaN: one instruction on x86."""
    return where(a > b, a, b) if isinstance(a, Vec) or isinstance(b, Vec) else max(a, b)


@overload
def minimum(a: Vec, b: Operand) -> Vec: ...
@overload
def minimum(a: Index, b: Index) -> Index: ...
def minimum(a: Any, b: Any) -> Any:
    return where(a < b, a, b) if isinstance(a, Vec) or isinstance(b, Vec) else min(a, b)


def multiply_add(a: Vec, b: Operand, c: Operand) -> Vec:
    """``a * b + c``, rounded once where the target can."""
    return a.intrinsic("fma", b, c) if a.is_float and current_target().has_fma else a * b + c


def concat(parts: Sequence[Vec]) -> Vec:
    if len(parts) == 1:
        return parts[0]
    half = (len(parts) + 1) // 2
    low, high = concat(parts[:half]), concat(parts[half:])
    return low.shuffle(range(low.lanes + high.lanes), high.resized(low.lanes))


def _half_type(lanes: int) -> object:
    return ir.HalfType() if lanes == 1 else ir.VectorType(ir.HalfType(), lanes)


def _from_half(x: Vec) -> Vec:
    """Without hardware for float16, LLVM would call a helper that the JIT lacks."""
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


def _to_half(x: Vec) -> Vec:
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


def _to_bfloat(x: Vec) -> Vec:
    """Rounds to the nearest, ties to even. The hardware's own conversion flushes subnormals."""
    bits = x.bits_as(INT32)
    nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return where(x.eq(x), nearest, bits >> 16 & 0x8000 | 0x7FC0).to(UINT16).bits_as(BFLOAT16)


def _round_to_odd(x: Vec) -> Vec:
    """A float32 that remembers whether it is exact, so that a second rounding does no harm."""
    nearest = x.to(FLOAT32)
    back = nearest.to(FLOAT64)
    truncated = nearest.bits_as(INT32) - (abs(back) > abs(x)).to(INT32)
    return (truncated | back.ne(x).to(INT32)).bits_as(FLOAT32)

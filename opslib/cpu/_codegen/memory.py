"""Typed pointers, and the strips in which rows are loaded and stored."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from opslib._core.arrays import CACHE_LINE
from opslib._core.tensor_info import BOOL, INT32, INT64, UINT8, DType
from .control import Var, loop, when
from .session import POINTER, VOID, builder, call, current_target, stack_slot
from .values import Index, Operand, Scalar, Vec, concat, ir_type, minimum, scalar, where

STREAM_DISTANCE = 4096


class Strip(NamedTuple):
    """``length`` consecutive elements from ``offset`` on, held in the first of ``lanes`` lanes.

    The remainder of a row whose width varies has a length that is known only at run time.
    """

    offset: Index
    length: Any
    lanes: int

    @staticmethod
    def whole(offset: Index, lanes: int) -> "Strip":
        return Strip(offset, lanes, lanes)

    @staticmethod
    def nth(number: Index, lanes: int) -> "Strip":
        """The vector of that number in an array of whole vectors."""
        return Strip(number * lanes, lanes, lanes)

    def masked(self, value: Vec, fill: Operand) -> Vec:
        """``value`` with ``fill`` in the lanes beyond the strip."""
        return value if self.length == self.lanes else where(self.mask(), value, fill)

    @property
    def most(self) -> int:
        """The length, or its limit if it varies."""
        return self.lanes if isinstance(self.length, Vec) else int(self.length)

    def mask(self) -> Vec:
        if isinstance(self.length, Vec):
            return Vec.of(range(self.lanes), INT32) < self.length.to(INT32)
        return Vec.of([lane < self.length for lane in range(self.lanes)], BOOL)

    def positions(self) -> Vec:
        """The offset of each lane, as int32."""
        return Vec.of(range(self.lanes), INT32) + scalar(self.offset).to(INT32)


def strips(width: Index, lanes: int | None = None) -> Iterator[Strip]:
    """Emits the ``for`` body as a loop over whole vectors, then once more for any remainder."""
    lanes = lanes or current_target().lanes
    whole = width - width % lanes
    if isinstance(whole, Vec) or whole:
        with loop(0, whole, lanes) as offset:
            yield Strip.whole(offset, lanes)
    if isinstance(whole, Vec):
        with when(whole < width):
            yield Strip(whole, width - whole, lanes)
    elif whole < width:
        yield Strip(whole, width - whole, lanes)


def tapering_strips(width: Index, lanes: int, fewest: int) -> Iterator[Strip]:
    """As `strips`, but the remainder of a width that varies comes in strips of ``fewest`` lanes."""
    if isinstance(width, int) or lanes <= fewest:
        yield from strips(width, lanes)
        return
    with loop(0, whole := width - width % lanes, lanes) as offset:
        yield Strip.whole(offset, lanes)
    for strip in strips(width % lanes, fewest):
        yield strip._replace(offset=whole + strip.offset)


def copy_short(src: "Ptr", dst: "Ptr", length: Scalar, most: int) -> None:
    """Copies up to ``most`` elements, in one move for each bit that is set in their number."""
    for bit in reversed(range(most.bit_length())):
        with when((length & 1 << bit).ne(0)):
            strip = Strip.whole(length & -(2 << bit), 1 << bit)
            dst.store(strip, src.load(strip))


def overlapping_strips(width: int, count: int, lanes: int) -> Iterator[Strip]:
    """As `strips`, but emitted once: the last strip steps back over the one before it.

    For a body that may safely run twice on an element.
    """
    with loop(0, width, count) as offset:
        fits = width <= count or width % count == 0
        yield Strip(offset if fits else minimum(offset, width - count), min(count, width), lanes)


class Ptr:
    """A typed address. No access assumes any alignment, or touches bytes beyond its strip."""

    __slots__ = ("dtype", "ir")

    def __init__(self, value: Any, dtype: DType) -> None:
        self.ir, self.dtype = value, dtype

    @staticmethod
    def at(address: Scalar, dtype: DType) -> "Ptr":
        return Ptr(builder().inttoptr(address.ir, POINTER), dtype)

    @staticmethod
    def on_stack(dtype: DType, count: int) -> "Ptr":
        slot = stack_slot(ir_type(dtype), count)
        slot.align = CACHE_LINE
        return Ptr(slot, dtype)

    @property
    def address(self) -> Scalar:
        return Vec(builder().ptrtoint(self.ir, ir_type(INT64)), INT64)

    @property
    def _stored(self) -> DType:
        return UINT8 if self.dtype == BOOL else self.dtype

    def opaque(self) -> "Ptr":
        """The same address, with its origin hidden from LLVM. This emits no instruction.

        Analysing many addresses of a deep loop nest can take LLVM most of its compile time.
        """
        signature = ir.FunctionType(POINTER, [POINTER])
        return Ptr(builder().asm(signature, "", "=r,0", [self.ir], side_effect=False), self.dtype)

    def as_type(self, dtype: DType) -> "Ptr":
        return Ptr(self.ir, dtype)

    def __add__(self, offset: Index) -> "Ptr":
        if isinstance(offset, int) and offset == 0:
            return self
        index = scalar(offset).to(INT64).ir
        moved = builder().gep(self.ir, [index], source_etype=ir_type(self._stored))
        return Ptr(moved, self.dtype)

    def __getitem__(self, offset: Index) -> Scalar:
        return self.load(Strip.whole(offset, 1))

    def __setitem__(self, offset: Index, value: Operand) -> None:
        self.store(Strip.whole(offset, 1), value)

    def load(self, strip: Strip, fill: Operand = 0) -> Vec:
        """The strip's elements, with ``fill`` in the lanes beyond it."""
        address, dtype = (self + strip.offset).ir, self._stored
        if _needs_mask(strip, dtype):
            filler = Vec.full(fill, dtype, strip.lanes)
            name = f"llvm.masked.load.{filler.suffix}.p0"
            value = filler.like(call(name, filler.ir.type, address, strip.mask().ir, filler.ir))
            value = _in_registers(value) if current_target().has_masks else value
        elif isinstance(strip.length, Vec):
            staged, whole = Ptr.on_stack(dtype, strip.lanes), Strip.whole(0, strip.lanes)
            staged.store(whole, fill)
            copy_short(Ptr(address, dtype), staged, strip.length, strip.lanes)
            value = staged.load(whole)
        else:
            loaded = builder().load(address, align=1, typ=ir_type(dtype, strip.length))
            value = Vec(loaded, dtype, strip.length).resized(strip.lanes, fill)
        return value.to(self.dtype)

    def store(self, strip: Strip, value: Operand) -> None:
        vector = Vec.full(value, self.dtype, strip.lanes)
        if vector.dtype != self.dtype:
            raise TypeError(f"cannot store {vector.dtype} through a pointer to {self.dtype}")
        address, vector = (self + strip.offset).ir, vector.to(self._stored)
        if isinstance(strip.length, Vec) and (vector.lanes == 1 or not current_target().has_masks):
            _store_first(Ptr(address, vector.dtype), vector, strip.length)
        elif _needs_mask(strip, vector.dtype):
            call(f"llvm.masked.store.{vector.suffix}.p0", VOID, vector.ir, address, strip.mask().ir)
        else:
            builder().store(vector.part(0, strip.length).ir, address, align=1)

    def stream(self, strip: Strip, value: Vec) -> None:
        """Stores past the caches, at a multiple of 16 bytes. `finish_streaming` must follow."""
        stored = builder().store(value.to(self._stored).ir, (self + strip.offset).ir, align=16)
        stored.set_metadata("nontemporal", builder().module.add_metadata([ir.IntType(32)(1)]))

    def prefetch(self, *, level: int) -> None:
        """Asks for the line in cache ``level``. Any address will do: a prefetch never faults."""
        read, locality, data = (ir.IntType(32)(flag) for flag in (0, 4 - level, 1))
        call("llvm.prefetch.p0", VOID, self.ir, read, locality, data)

    def prefetch_stream(
        self, count: int, direction: Index = 1, *, distance: int = STREAM_DISTANCE, level: int = 1
    ) -> None:
        """Prefetches ``distance`` bytes ahead of a loop that reads ``count`` elements a pass.

        With much arithmetic between its loads, a loop outruns the hardware's own prefetching.
        """
        for offset in range(0, count * self.dtype.itemsize - CACHE_LINE + 1, CACHE_LINE):
            (self.as_type(UINT8) + (distance * direction + offset)).prefetch(level=level)


class Loaded(Vec):
    """A loaded strip that `again` can reload, so nothing may overwrite it while it is in use."""

    __slots__ = ("_start", "_strip")

    def __init__(self, start: Ptr, strip: Strip) -> None:
        self._start, self._strip = start, strip
        super().__init__(self.again().ir, start.dtype, strip.lanes)

    def again(self) -> Vec:
        return self._start.load(self._strip)


def finish_streaming() -> None:
    """Puts streamed stores in order with the ordinary ones that tell other threads of them."""
    if current_target().is_x86:
        call("llvm.x86.sse.sfence", VOID)


def _in_registers(loaded: Vec) -> Vec:
    """Keeps LLVM from merging a masked load into its user. This emits no instruction.

    It may split the two again, and then forgets the load's mask, which reads beyond the tensor.
    """
    lanes = max(1 << (loaded.lanes - 1).bit_length(), 16 // loaded.dtype.itemsize)
    words = loaded.resized(lanes).bits_as(INT32)
    parts = [
        x.pinned(in_order=False) for x in words.parts(min(words.lanes, current_target().lanes))
    ]
    return concat(parts).bits_as(loaded.dtype).part(0, loaded.lanes)


def _store_first(dst: Ptr, vector: Vec, length: Scalar) -> None:
    """Stores a piece for each bit that is set in ``length``. AMD's masked store is far slower."""
    rest = Var(vector)
    for size in (1 << bit for bit in reversed(range(vector.lanes.bit_length()))):
        with when((length & size).ne(0)):
            dst.store(Strip.whole(length & -2 * size, size), rest.value.part(0, size))
            rest.value = rest.value.shuffle((n + size) % vector.lanes for n in range(vector.lanes))


def _needs_mask(strip: Strip, dtype: DType) -> bool:
    if isinstance(strip.length, Vec):
        # AVX2 has masked loads of 32 and 64 bits. LLVM would expand others into a branch a lane.
        target = current_target()
        has_moves = target.is_x86 and target.vector_bytes >= 32 and dtype.itemsize >= 4
        return strip.lanes > 1 and (target.has_masks or has_moves)
    # Elsewhere LLVM cuts an odd-sized access into exact pieces, which beats AVX2's masked moves.
    return (
        current_target().has_masks and strip.length < strip.lanes and strip.length.bit_count() > 1
    )

"""Selecting and sorting by score, in linear time.

An entry is a uint64: a key that is smaller for a better score, above a 32-bit position. Entries
start out in the order of their positions, and all that follows is stable, which settles ties.
"""

from opslib._core.tensor_info import INT32, INT64, UINT8, UINT32, UINT64
from opslib.cpu._codegen import (
    Index,
    Ptr,
    Scalar,
    Var,
    Vec,
    loop,
    loop_while,
    maximum,
    strips,
    when,
)
from opslib.cpu._codegen.values import scalar

# The shift and the width of each digit of a key, from the top.
_SELECTION_DIGITS = ((53, 11), (42, 11), (32, 10))


def entry_of(score: Vec, position: Vec) -> Vec:
    """``score`` is a float32 other than NaN."""
    bits = (score + 0.0).bits_as(INT32)  # Adding zero turns -0 into 0.
    return ranked_entry(bits ^ (bits >> 31 & 0x7FFFFFFF), position)


def ranked_entry(rank: Vec, position: Vec) -> Vec:
    """``rank`` is an int32, larger for a better entry."""
    return (rank ^ 0x7FFFFFFF).bits_as(UINT32).to(UINT64) << 32 | position.to(UINT64)


def position_of(entry: Vec) -> Vec:
    return entry.to(UINT32).to(INT64)


def _clear(histogram: Ptr, buckets: int) -> None:
    for strip in strips(buckets):
        histogram.store(strip, 0)


def keep_best(entries: Ptr, count: Index, wanted: Scalar) -> Scalar:
    """Moves the ``wanted`` best entries to the front, in their order. Gives how many there are."""
    histogram = Ptr.on_stack(INT32, 2**11 + 1)
    left = Var(count)
    with when(left.value > wanted):
        # The leading digits of the worst key that stays. Each pass finds one more.
        cut = scalar(0)
        for shift, bits in _SELECTION_DIGITS:
            # Bucket 0 is for the entries that earlier digits have already shown to stay.
            base = (cut << bits) - 1
            _clear(histogram, 2**bits + 1)
            with loop(left.value) as index:
                histogram[maximum((entries[index] >> shift).to(INT64) - base, 0)] += 1
            bucket, room = _find_cut(histogram, wanted)
            cut = base + bucket
            is_last = shift == _SELECTION_DIGITS[-1][0]
            left.value = _compact(entries, left.value, shift, cut, room if is_last else None)
    return left.value


def _find_cut(histogram: Ptr, wanted: Scalar) -> tuple[Scalar, Scalar]:
    """The bucket that holds the last wanted entry, and how many are wanted from it."""
    bucket, room = Var(0), Var(wanted)
    with loop_while(lambda: histogram[bucket.value].to(INT64) < room.value):
        room.value -= histogram[bucket.value].to(INT64)
        bucket.value += 1
    return bucket.value, room.value


def _compact(entries: Ptr, count: Scalar, shift: int, cut: Scalar, ties: Scalar | None) -> Scalar:
    """Keeps the entries whose digits are below ``cut``, and all equal ones or the first ties."""
    kept, seen = Var(0), Var(0)
    with loop(count) as index:
        entry = entries[index]
        digits = (entry >> shift).to(INT64)
        stays = digits <= cut
        if ties is not None:
            seen.value += digits.eq(cut).to(INT64)
            stays &= (digits < cut) | (seen.value <= ties)
        # Storing always is cheaper than a branch that cannot be predicted.
        entries[kept.value] = entry
        kept.value += stays.to(INT64)
    return kept.value


def sort_best_first(entries: Ptr, spare: Ptr, count: Scalar) -> None:
    descents = Var(0)
    with loop(1, count) as index:
        descents.value += (entries[index] < entries[index - 1]).to(INT64)
    with when(descents.value > 0):
        with loop(32, 64, 16) as shift:
            _sort_by_byte(entries, spare, count, shift)
            _sort_by_byte(spare, entries, count, shift + 8)


def _sort_by_byte(src: Ptr, dst: Ptr, count: Scalar, shift: Scalar) -> None:
    buckets = 256
    places = Ptr.on_stack(INT32, buckets)

    def digit(entry: Scalar) -> Scalar:
        return (entry >> shift.to(UINT64)).to(UINT8).to(INT64)

    _clear(places, buckets)
    with loop(count) as index:
        places[digit(src[index])] += 1
    total = Var(scalar(0, INT32))
    with loop(buckets) as bucket:
        size = places[bucket]
        places[bucket] = total.value
        total.value += size
    with loop(count) as index:
        entry = src[index]
        place = places[digit(entry)]
        dst[place] = entry
        places[digit(entry)] = place + 1

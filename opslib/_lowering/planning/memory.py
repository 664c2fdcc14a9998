"""Memory planning: where in the workspace each of a plan's temporaries lives."""

from bisect import bisect_left, insort
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opslib._core.arrays import CACHE_LINE, round_up
from opslib._core.sizes import largest, size_max, varies
from ..ir.plan import Plan
from ..ir.tensors import Buffer

_MAX_PAIRS_PER_BLOCK = 1000


@dataclass
class _Block:
    """Memory that is in use from step ``first`` to step ``last``, by one buffer after another."""

    size: int
    first: int
    last: int
    offset: int = 0

    def __post_init__(self) -> None:
        self.nbytes = largest(self.size)


class Placement(NamedTuple):
    offsets: dict[Buffer, int]
    # The size of the workspace for the bounds of the Dims, and for the sizes of one run.
    nbytes: int
    used_bytes: int


def place_temporaries(
    plan: Plan[Any], positions: Sequence[int], outside: Collection[Buffer]
) -> Placement:
    """Offsets in one workspace for the temporaries of some steps.

    Buffers whose lifetimes do not overlap share bytes. Those in ``outside`` are left out.
    """
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for position in positions:
        step = plan.steps[position]
        for buffer in (*step.reads, *step.writes):
            if buffer.slot is None and buffer not in outside:
                first.setdefault(buffer, plan.time_of(position))
                last[buffer] = plan.time_of(position)
    births = dict(first)
    for loop in plan.loops:
        # What is used both in a loop and outside it must outlast all of its turns.
        for buffer, start in first.items():
            if start <= loop[0] < last[buffer] or start <= loop[-1] < last[buffer]:
                first[buffer], last[buffer] = min(start, loop[0]), max(last[buffer], loop[-1])

    blocks: list[_Block] = []
    block_of: dict[Buffer, _Block] = {}
    taken: set[Buffer] = set()
    for buffer in first:
        for source, steps in plan.reuse.get(buffer, ()):
            # An earlier writer, such as the other branch of an If, may still need the source.
            is_free = source in block_of and source not in taken and last[source] < steps.stop
            if is_free and births[buffer] in steps:
                block_of[source].first = min(block_of[source].first, first[buffer])
                taken.add(source)
                block_of[buffer] = block_of[source]
                block_of[buffer].last = max(last[source], last[buffer])
                break
        else:
            nbytes = round_up(buffer.nbytes, CACHE_LINE)
            blocks.append(_Block(nbytes, first[buffer], last[buffer]))
            block_of[buffer] = blocks[-1]

    is_crowded = _is_crowded(blocks)
    used = size = _pack_in_order(blocks) if is_crowded else _pack(blocks)
    if not is_crowded and varies([block.size for block in blocks]):
        used = _settle(blocks)
    return Placement({buffer: block.offset for buffer, block in block_of.items()}, size, used)


def _settle(blocks: Sequence[_Block]) -> int:
    """Lets each block rest on those below it, so that a small run keeps to a small workspace."""
    tops: dict[int, int] = {}
    for block in sorted(blocks, key=lambda block: block.offset):
        lifetime = range(block.first, block.last + 1) if block.nbytes else ()
        block.offset = size_max(0, *dict.fromkeys(tops.get(step, 0) for step in lifetime))
        tops |= dict.fromkeys(lifetime, block.offset + block.size)
    return size_max(0, *dict.fromkeys(tops.values()))


def _is_crowded(blocks: Sequence[_Block]) -> bool:
    """Whether `_pack` would be too slow: at each step it compares every pair of live blocks."""
    changes = np.zeros(max((block.last for block in blocks), default=0) + 2)
    for block in blocks:
        changes[block.first] += 1
        changes[block.last + 1] -= 1
    return bool((changes.cumsum() ** 2).sum() > _MAX_PAIRS_PER_BLOCK * len(blocks))


def _pack_in_order(blocks: Sequence[_Block]) -> int:
    """Places blocks in order of first use, each in the smallest freed gap that fits it."""
    ending = sorted(blocks, key=lambda block: -block.last)
    places: list[tuple[int, int]] = []
    size = 0
    for block in sorted(blocks, key=lambda block: block.first):
        while ending[-1].last < block.first:
            insort(places, ((left := ending.pop()).nbytes, left.offset))
        if (index := bisect_left(places, (block.nbytes, 0))) == len(places):
            block.offset, size = size, size + block.nbytes
            continue
        room, block.offset = places.pop(index)
        if room > block.nbytes:
            insort(places, (room - block.nbytes, block.offset + block.nbytes))
    return size


def _pack(blocks: Sequence[_Block]) -> int:
    """Places the largest blocks first, each as low as it fits among those alive with it."""
    alive: dict[int, list[_Block]] = {}
    for block in sorted(blocks, key=lambda block: -block.nbytes):
        lifetime = range(block.first, block.last + 1)
        overlapping = {id(other): other for step in lifetime for other in alive.get(step, ())}
        block.offset = _lowest_gap(block.nbytes, overlapping.values())
        for step in lifetime:
            alive.setdefault(step, []).append(block)
    return max((block.offset + block.nbytes for block in blocks), default=0)


def _lowest_gap(nbytes: int, overlapping: Iterable[_Block]) -> int:
    offset = 0
    for other in sorted(overlapping, key=lambda block: block.offset):
        if offset + nbytes <= other.offset:
            break
        offset = max(offset, other.offset + other.nbytes)
    return offset

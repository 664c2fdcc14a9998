"""Replaces the launches of small steps in a run by those of their chains."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pyopencl

from opslib._core.arrays import round_up
from opslib._core.pack import serial_numbers
from opslib._core.sizes import largest
from opslib._lowering.ir.tensors import Buffer
from .._chains import (
    LONE_PIECES,
    SCRIPT_WORDS,
    buffers_for,
    chains_in,
    group_of,
    links_of,
    most_pieces,
    source_of,
)
from .._plan import ClPlan, Step
from .lanes import COUNTERS
from .programs import Built, Call, Programs, uploaded

Overlap = Callable[[Buffer, Buffer], bool]

# This many recent scripts of a chain stay on the device.
_MAX_SCRIPTS = 64
# The sizes of weights that are worth fetching early, and that L2 can keep.
_FETCHED_BYTES = range(2**16, 2**24)


class Chain(NamedTuple):
    program: Built
    # Each step by its position in the plan, with the number of its link.
    steps: dict[int, tuple[Step, int]]
    uploaded: Callable[[bytes], pyopencl.Buffer]
    buffers: int
    group: int
    most_pieces: int
    most_groups: int


def build_chains(plan: ClPlan, programs: Programs) -> dict[int, Chain]:
    """The chain of each step that is in one, by the step's position."""
    found, device = dict[int, Chain](), plan.device
    for positions in chains_in(plan):
        steps = [plan.steps[n] for n in positions]
        uses_wgmma = any(step.uses_wgmma for step in steps)
        # A kernel this large may be too much for the compiler or for a work-group, and then its
        # steps run apart.
        try:
            program = programs.build(source_of(steps, device), device.options, uses_wgmma, "chain")
        except pyopencl.Error:
            continue
        if program.largest_group < device.group:
            continue
        sources, group = [*links_of(steps)], group_of(steps)
        chain = Chain(
            program,
            {n: (x, sources.index(x.source)) for n, x in zip(positions, steps, strict=True)},
            lru_cache(_MAX_SCRIPTS)(partial(uploaded, program.kernel.context)),
            buffers_for(steps),
            group,
            most_pieces(device),
            device.compute_units * (1 if group > device.group else 2),
        )
        found |= dict.fromkeys(positions, chain)
    return found


def overlap_in(offsets: Mapping[Buffer, int], in_place: Sequence[tuple[str, str]]) -> Overlap:
    """Tells whether two buffers may share a byte, given the ``offsets`` of the temporaries."""
    pairs = {frozenset(pair) for pair in in_place}

    def overlap(a: Buffer, b: Buffer) -> bool:
        if a in offsets and b in offsets:
            return -largest(a.nbytes) < offsets[a] - offsets[b] < largest(b.nbytes)
        return a is b or frozenset((a.slot, b.slot)) in pairs

    return overlap


def _conflict(a: Step, b: Step, overlap: Overlap) -> bool:
    pairs = *product(a.writes, b.reads + b.writes), *product(a.reads, b.writes)
    return any(overlap(*pair) for pair in pairs)


class _Script:
    """The steps of one launch of a chain, in the form that ``chain.cl`` describes."""

    def __init__(self, chain: Chain, overlap: Overlap) -> None:
        self.chain, self._overlap = chain, overlap
        self._launches: list[Call] = []
        self._buffers: dict[Any, int] = {}
        self._words: list[int] = []
        self._params = b""
        # Steps that do not depend on one another form a level, and run side by side.
        self._level: list[Step] = []
        self._before = self._pieces = self._widest = 0

    def add(self, position: int, launch: Call) -> bool:
        """False if there is no room. A bounds check is read back, so it ends a script."""
        (step, link), (params, *places) = self.chain.steps[position], launch.arguments
        buffers, offsets = dict(self._buffers), places[1::2]
        numbers = [buffers.setdefault(memory, len(buffers)) for memory in places[::2]]
        entry = [offset << 8 | n for offset, n in zip(offsets, numbers, strict=True)]
        fetches = [
            (entry[n], nbytes - nbytes % 16)
            for n, nbytes in step.weights
            if nbytes in _FETCHED_BYTES and offsets[n] % 16 == 0
        ]
        entry += (word for fetch in fetches for word in fetch)
        is_full = (
            len(buffers) > self.chain.buffers or len(self._words) + len(entry) + 3 > SCRIPT_WORDS
        )
        if is_full or (self._launches and self._launches[-1].check):
            return False

        if any(_conflict(other, step, self._overlap) for other in self._level):
            self._level, self._before = [], self._pieces
        self._level.append(step)
        self._pieces += launch.work[0] // step.group
        self._widest = max(self._widest, self._pieces - self._before)
        start = 8 * SCRIPT_WORDS + len(self._params)
        kind = link | (2 + len(entry)) << 8 | len(fetches) << 16 | start << 32
        self._words += self._pieces | self._before << 32, kind, *entry
        self._params += params.data.ljust(round_up(len(params.data), 8), b"\0")
        self._buffers = buffers
        self._launches.append(launch)
        return True

    def launch(self) -> Call:
        if len(self._launches) == 1:
            return self._launches[0]
        chain, words = self.chain, np.zeros(SCRIPT_WORDS, np.uint64)
        words[: 1 + len(self._words)] = self._pieces | self._before << 32, *self._words
        is_lone = self._widest <= LONE_PIECES or chain.most_pieces == LONE_PIECES
        work = chain.group * (1 if is_lone else min(self._widest, chain.most_groups))
        arguments = [None if is_lone else COUNTERS, chain.uploaded(words.tobytes() + self._params)]
        arguments += *self._buffers, *[None] * (chain.buffers - len(self._buffers))
        check = self._launches[-1].check
        return Call(chain.program, (work,), (chain.group,), arguments, check, next(serial_numbers))


def chained(
    launches: Mapping[int, Call],
    chains: Mapping[int, Chain],
    overlap: Overlap,
) -> Iterator[Call]:
    """``launches`` are by their steps' positions."""
    script: _Script | None = None
    for position, launch in launches.items():
        chain = chains.get(position)
        if chain and launch.work[0] > chain.most_pieces * launch.group[0]:
            chain = None
        if script and script.chain is chain and script.add(position, launch):
            continue
        if script:
            yield script.launch()
        script = chain and _Script(chain, overlap)
        if not (script and script.add(position, launch)):
            script = None
            yield launch
    if script:
        yield script.launch()

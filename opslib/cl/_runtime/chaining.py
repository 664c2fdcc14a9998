"""Replaces the launches of small steps in a run by those of their chains."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby, product
from typing import Any, NamedTuple

import pyopencl

from opslib._core.pack import serial_numbers
from opslib._core.sizes import largest
from opslib._lowering.ir.tensors import Buffer
from .._chains import LONE_PIECES, chains_in, group_of, most_pieces, pairs_of, params_of, source_of
from .._plan import ClPlan, Step
from .programs import Built, Programs, uploaded

# Stands for the counters of the queue that a run goes to, which `drawing.cl` needs.
COUNTERS, COUNTER_BYTES = object(), 384

Overlap = Callable[[Buffer, Buffer], bool]


class Chain(NamedTuple):
    program: Built
    # By their positions in the plan.
    steps: dict[int, Step]
    params: pyopencl.Buffer
    most_pieces: int
    most_groups: int


def build_chains(plan: ClPlan, programs: Programs) -> dict[int, Chain]:
    """The chain of each step that is in one, by the step's position."""
    found, device = dict[int, Chain](), plan.device
    for positions in chains_in(plan):
        steps = {n: plan.steps[n] for n in positions}
        uses_wgmma = any(step.uses_wgmma for step in steps.values())
        source = source_of([*steps.values()], device)
        # A kernel this large may be too much for the compiler or for a work-group, and then its
        # steps run apart.
        try:
            program = programs.build(source, device.options, uses_wgmma)
        except pyopencl.Error:
            continue
        if program.largest_group >= device.group:
            params = uploaded(program.kernel.context, b"".join(params_of([*steps.values()])))
            is_wide = group_of([*steps.values()]) > device.group
            resident = device.compute_units * (1 if is_wide else 2)
            chain = Chain(program, steps, params, most_pieces(device), resident)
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


def _joined(
    chain: Chain, links: Mapping[int, tuple[Any, ...]], overlap: Overlap, temporaries: Any
) -> tuple[Any, ...]:
    arguments: list[Any] = [chain.params, 0, temporaries, 0]
    # Steps that do not depend on one another form a level, and run side by side.
    level, before, pieces, widest = list[Step](), 0, 0, 0
    for position, step in chain.steps.items():
        if position not in links:
            arguments += (None, 0) * pairs_of(step)
            continue
        if any(_conflict(other, step, overlap) for other in level):
            level, before = [], pieces
        _, (work,), _, (params, *rest), *_ = links[position]
        arguments += params if step.gaps else None, before << 32 | work // step.group
        arguments += (None if x is temporaries else x for x in rest)
        level.append(step)
        pieces += work // step.group
        widest = max(widest, pieces - before)
    is_lone = widest <= LONE_PIECES or chain.most_pieces == LONE_PIECES
    groups, group = (
        1 if is_lone else min(widest, chain.most_groups),
        group_of([*chain.steps.values()]),
    )
    arguments = [None if is_lone else COUNTERS, *arguments]
    checked = links[max(links)][4]
    return chain.program, (groups * group,), (group,), arguments, checked, next(serial_numbers)


def chained(
    launches: Mapping[int, tuple[Any, ...]],
    chains: Mapping[int, Chain],
    overlap: Overlap,
    temporaries: Any,
) -> Iterator[tuple[Any, ...]]:
    """``launches`` are by their steps' positions, and ``temporaries`` is the memory of those."""

    def chain_of(position: int) -> Chain | None:
        chain, (_, (work,), (group,), *_) = chains.get(position), launches[position]
        return chain if chain and work <= chain.most_pieces * group else None

    for chain, positions in groupby(launches, chain_of):
        links = {n: launches[n] for n in positions}
        if chain and len(links) > 1:
            yield _joined(chain, links, overlap, temporaries)
        else:
            yield from links.values()

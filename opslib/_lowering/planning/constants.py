"""Constant folding: the steps that `Kernel.prepare` can run ahead of time."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from opslib._core.sizes import varies
from ..ir.plan import Plan
from ..ir.tensors import Buffer


@dataclass(frozen=True)
class Folding:
    """What `Kernel.prepare` does for some slots: the steps it spares a run, and what it keeps."""

    steps: tuple[int, ...]
    # The steps that it runs itself. The others only repeat their results.
    needed: tuple[int, ...]
    kept: tuple[Buffer, ...]
    # Each constant buffer that a run reads, and the position in ``kept`` that has its bytes.
    places: dict[Buffer, int]


def fold_constants(plan: Plan[Any], slots: Collection[str]) -> Folding:
    """Finds the steps that depend on nothing but ``slots``, and write temporaries of their own."""
    computed: set[Buffer] = set()
    forks = {position: fork for fork in plan.forks for position in fork.raw}
    usual = (step for position, step in enumerate(plan.steps) if position not in forks)
    writers = Counter(buffer for step in usual for buffer in step.writes)

    def is_constant(buffer: Buffer) -> bool:
        return buffer in computed or buffer.slot in slots

    folded, skipped, read_later = [], [], {}
    for position, step in enumerate(plan.steps):
        if position in forks and is_constant(forks[position].weights):
            skipped.append(position)
            continue
        if not any(map(is_constant, step.reads)):
            continue
        is_private = all(buffer.slot is None and writers[buffer] == 1 for buffer in step.writes)
        is_fixed = not step.varies and not (
            position in plan.checks and varies(plan.checks[position].limits)
        )
        # A check in a branch must fail only those runs that take the branch.
        is_steered = position in plan.jumps or (
            position in plan.checks and any(n < position < to for n, (_, to) in plan.jumps.items())
        )
        if all(map(is_constant, step.reads)) and is_private and is_fixed and not is_steered:
            folded.append(position)
            computed.update(step.writes)
        else:
            read_later.update(dict.fromkeys(filter(is_constant, step.reads)))

    # Nodes that share a weight each pack it, and one of the equal results serves them all.
    origin = Origins(plan, folded, {slot: slot for slot in slots})
    kept = _first_of_each(read_later, origin)
    numbers = {origin[buffer]: n for n, buffer in enumerate(kept)}
    written = (buffer for position in folded for buffer in plan.steps[position].writes)
    wanted, needed = {*kept, *_first_of_each(written, origin)}, []
    for position in reversed(folded):
        # A bounds check may write nothing, and must still be made.
        if position in plan.checks or not wanted.isdisjoint(plan.steps[position].writes):
            needed.append(position)
            wanted.update(plan.steps[position].reads)
    places = {buffer: numbers[origin[buffer]] for buffer in read_later}
    return Folding((*folded, *skipped), tuple(reversed(needed)), kept, places)


class Origins(dict[Buffer, str]):
    """A tag for each buffer of some folded steps. Buffers with one tag hold the same bytes."""

    def __init__(
        self, plan: Plan[Any], positions: Iterable[int], slot_tags: Mapping[str, str]
    ) -> None:
        self._slot_tags = slot_tags
        for step in (plan.steps[position] for position in positions):
            making = repr((step.recipe, [self[buffer] for buffer in step.reads]))
            digest = hashlib.sha256(making.encode()).hexdigest()
            self.update({b: f"{digest} {n} {b.nbytes}" for n, b in enumerate(step.writes)})

    def __missing__(self, buffer: Buffer) -> str:
        assert buffer.slot is not None
        return f"slot {self._slot_tags[buffer.slot]}"


def _first_of_each(buffers: Iterable[Buffer], origin: Origins) -> tuple[Buffer, ...]:
    first: dict[str, Buffer] = {}
    for buffer in buffers:
        first.setdefault(origin[buffer], buffer)
    return tuple(first.values())

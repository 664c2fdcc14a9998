"""Schedules: the steps of a plan that run in `prepare` or after it, and their memory."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from opslib._core.arrays import CACHE_LINE
from opslib._core.kernel import LayerRun
from opslib._core.pack import Snapshot
from opslib._errors import PackError, listing
from ..ir.plan import Plan
from ..ir.tensors import Buffer
from .constants import Folding, Origins, fold_constants
from .memory import place_temporaries


@dataclass(frozen=True, eq=False)
class Schedule:
    """Some of a plan's steps, and the offsets of their temporaries from a cache line."""

    positions: Sequence[int]
    offsets: dict[Buffer, int]
    # For the bounds of the Dims, and for the sizes of one run.
    nbytes: int
    used_bytes: int

    @property
    def workspace_size(self) -> int:
        """Includes slack for aligning a caller's workspace to a cache line."""
        return self.nbytes and self.nbytes + CACHE_LINE - 1

    @property
    def used_workspace(self) -> int:
        return self.nbytes and self.used_bytes + CACHE_LINE - 1


class Preparation(NamedTuple):
    """What `prepare` does: ``schedule`` computes the kept temporaries, and slots are copied."""

    schedule: Schedule
    layout: str
    folding: Folding


class Kept(NamedTuple):
    """A buffer that a run finds at ``position`` in the snapshot that is in ``slot``."""

    buffer: Buffer
    slot: str
    position: int


class Schedules:
    """A plan's schedules, each worked out on first use. They hold no code and no pack's data."""

    def __init__(self, plan: Plan[Any], owner: str, place: str) -> None:
        """Snapshots serve only kernels of the same ``place``, such as a target or a context."""
        self._plan, self._owner, self._place = plan, owner, place
        # Its memory serves either way of each fork, but for the weights that `prepare` packs.
        ahead = plan.packing_steps.intersection(n for fork in plan.forks for n in fork.prepared)
        packed = {buffer for position in ahead for buffer in plan.steps[position].writes}
        either = self._placed([n for n in range(len(plan.steps)) if n not in ahead], packed)
        self.whole = replace(either, positions=self._remaining(set()))
        self._preparations: dict[frozenset[str], Preparation] = {}
        self._runs: dict[frozenset[frozenset[str]], Schedule] = {frozenset(): self.whole}

    def preparation(self, slots: frozenset[str]) -> Preparation:
        if slots not in self._preparations:
            folding = fold_constants(self._plan, slots)
            schedule = self._placed(folding.needed, set(folding.kept))
            layout = self.digest(folding.needed, folding.kept)
            preparation = Preparation(schedule, layout, folding)
            self._preparations.setdefault(slots, preparation)
        return self._preparations[slots]

    def origins(self, slot_tags: Mapping[str, str]) -> list[str]:
        """A tag for each buffer that is kept for these slots, given one for each slot's bytes."""
        folding = self.preparation(frozenset(slot_tags)).folding
        origin = Origins(self._plan, folding.needed, slot_tags)
        return [f"{self._place} {origin[buffer]}" for buffer in folding.kept]

    def for_run(self, snapshots: Iterable[Snapshot]) -> tuple[Schedule, list[Kept]]:
        kept, groups = [], set()
        for snapshot in snapshots:
            _, layout, folding = self.preparation(snapshot.slots)
            if snapshot.layout != layout:
                raise PackError(
                    f"{self._owner}: slot {listing(sorted(snapshot.slots))} was prepared in "
                    "another kernel's layout; call prepare on this kernel"
                )
            slot = min(snapshot.slots)
            kept += [Kept(buffer, slot, position) for buffer, position in folding.places.items()]
            groups.add(snapshot.slots)
        return self.after(groups), kept

    def after(self, groups: Collection[frozenset[str]]) -> Schedule:
        """What is left to run once each of these groups of slots has been prepared."""
        if (key := frozenset(groups)) not in self._runs:
            foldings = [self.preparation(slots).folding for slots in groups]
            done = {position for folding in foldings for position in folding.steps}
            remaining = self._remaining(done)
            kept = {buffer for folding in foldings for buffer in folding.places}
            schedule = self._placed(remaining, kept)
            if schedule.nbytes > self.whole.nbytes:
                # Packing is greedy, so fewer buffers can take more room than all of them did.
                offsets = {buffer: self.whole.offsets[buffer] for buffer in schedule.offsets}
                schedule = Schedule(remaining, offsets, self.whole.nbytes, self.whole.used_bytes)
            self._runs.setdefault(key, schedule)
        return self._runs[key]

    def _remaining(self, done: set[int]) -> list[int]:
        untaken = {n for fork in self._plan.forks if fork.raw[0] not in done for n in fork.prepared}
        return self._plan.in_order(set(range(len(self._plan.steps))) - done - untaken)

    def by_layer(
        self, schedule: Schedule, bind: Callable[[Schedule], Callable[[], object]]
    ) -> list[LayerRun]:
        runs, remaining = [], set(schedule.positions)
        for name, steps, flops, nbytes in self._plan.layers:
            if positions := self._plan.in_order(remaining.intersection(steps)):
                labels = ", ".join(dict.fromkeys(self._plan.steps[n].label for n in positions))
                run = bind(replace(schedule, positions=positions))
                runs.append(LayerRun(name, labels, flops, nbytes, run))
        return runs

    def _placed(self, positions: Sequence[int], outside: Collection[Buffer]) -> Schedule:
        positions = self._plan.in_order(positions)
        return Schedule(positions, *place_temporaries(self._plan, positions, outside))

    def digest(self, positions: Sequence[int], kept: Sequence[Buffer] = ()) -> str:
        """A tag that two kernels share only if these steps of theirs give the same bytes."""
        numbers: dict[Buffer, int] = {}

        def names(buffers: Iterable[Buffer]) -> list[object]:
            return [(b.slot, numbers.setdefault(b, len(numbers))) for b in buffers]

        steps = [self._plan.steps[position] for position in positions]
        recipes = [(step.recipe, names(step.reads + step.writes)) for step in steps]
        recipes += [("jump", [self._plan.jumps[n][1]]) for n in positions if n in self._plan.jumps]
        results = names(kept), [buffer.nbytes for buffer in kept]
        return hashlib.sha256(repr((self._place, recipes, results)).encode()).hexdigest()

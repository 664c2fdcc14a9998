"""Constant folding: the steps that `Kernel.prepare` can run ahead of time."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ..ir.plan import Plan
from ..ir.tensors import Buffer


@dataclass(frozen=True)
class Folding:
    """What `Kernel.prepare` does for some slots: the steps it runs, and the buffers it keeps."""

    steps: tuple[int, ...]
    kept: tuple[Buffer, ...]


def fold_constants(plan: Plan[Any], slots: Collection[str]) -> Folding:
    """Finds the steps that depend on nothing but ``slots``, and write temporaries of their own."""
    computed: set[Buffer] = set()
    writers = Counter(buffer for step in plan.steps for buffer in step.writes)

    def is_constant(buffer: Buffer) -> bool:
        return buffer in computed or buffer.slot in slots

    folded, kept = [], {}
    for position, step in enumerate(plan.steps):
        is_private = all(buffer.slot is None and writers[buffer] == 1 for buffer in step.writes)
        if step.reads and all(map(is_constant, step.reads)) and is_private:
            folded.append(position)
            computed.update(step.writes)
        else:
            kept.update(dict.fromkeys(filter(is_constant, step.reads)))
    return Folding(tuple(folded), tuple(kept))

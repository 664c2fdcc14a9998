"""A residual sum, or another cheap map, computed by the norm after it as that reads its rows.

This runs after `fusion`, so it gets the sums that no product has taken.
"""

import math
from dataclasses import replace

from opslib._core.sizes import varies
from opslib._core.tensor_info import FLOATS
from ..ir.formulas.tracing import cost
from ..ir.strides import without_leading_ones
from ..ir.tasks.elementwise import Map
from ..ir.tasks.normalization import Standardization
from ..ir.tensors import Tensor
from .task_list import Entry, TaskList

# On a GPU a norm holds a whole row in registers, which leaves few for a formula and its sources.
_MAX_COST, _MAX_SOURCES = 16, 4
# With longer rows only one work-group fits a compute unit, and two launches are quicker.
_MAX_LENGTH = 2**13


def fuse_into_norms(tasks: TaskList) -> None:
    for norm in list(tasks.entries.values()):
        if isinstance(norm.task, Standardization) and norm.task.combine is None:
            for feeder in [*tasks.writers[norm.task.sources[0].buffer]]:
                if fused := _fused(tasks, feeder, norm):
                    tasks.remove(feeder)
                    tasks.change(norm, fused)


def _fused(tasks: TaskList, feeder: Entry, norm: Entry) -> Standardization | None:
    first, (between,) = feeder.task, norm.task.sources
    if not isinstance(first, Map) or feeder.is_packing != norm.is_packing or not _is_cheap(first):
        return None
    _, length, inner = between.shape
    if varies(length) or length > _MAX_LENGTH or inner != 1 or between.dtype != first.dst.dtype:
        return None
    others = tasks.readers[between.buffer] - {norm}
    if (
        not (between.is_whole and first.dst.is_whole)
        or [x.buffer for x in norm.reads].count(between.buffer) > 1
        or any(reader.position < norm.position for reader in others)
    ):
        return None
    sources = tuple(filter(None, (_as_rows(x, first.dst, between) for x in feeder.reads)))
    if len(sources) != len(first.sources):
        return None
    kept = between if others or not tasks.is_private(between) else None
    fused: Standardization = replace(norm.task, sources=sources, combine=first.formula, kept=kept)
    return fused if _reads_in_time(tasks, replace(norm, task=fused), (feeder, norm)) else None


def _is_cheap(task: Map) -> bool:
    code = task.formula.code
    return (
        0 < len(task.sources) <= _MAX_SOURCES
        and all(x.dtype in FLOATS for x in (*task.sources, task.dst))
        and cost(code) <= _MAX_COST
        # A table look-up needs whole vectors of bytes.
        and all(step.primitive != "look_up" for step in code)
    )


def _as_rows(source: Tensor, whole: Tensor, lines: Tensor) -> Tensor | None:
    """A source that is broadcast to ``whole``, as one value or as rows that repeat in ``lines``."""
    shape, length = without_leading_ones(source.shape), lines.shape[1]
    if source.strides or shape != whole.shape[len(whole.shape) - len(shape) :]:
        return None
    if source.info.size == lines.info.size:
        return source.viewed(lines.shape)
    if not shape:
        return source.viewed((1, 1, 1))
    splits = (n for n in range(len(shape)) if math.prod(shape[n:]) == length)
    return next((source.viewed((math.prod(shape[:n]), length, 1)) for n in splits), None)


def _reads_in_time(tasks: TaskList, fused: Entry, parts: tuple[Entry, Entry]) -> bool:
    """Whether no output that is run in place replaces an element before the fused task reads it."""
    replaceable = {x.buffer: fused.overwritable(x) for x in fused.writes}
    return all(
        x.buffer in replaceable[output] if writer in parts else writer.position > fused.position
        for x in fused.reads
        for output in tasks.overwriters[x.buffer]
        for writer in tasks.writers[output]
    )

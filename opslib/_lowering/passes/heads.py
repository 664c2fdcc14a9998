"""Removes the copies around attention, which can read and write its heads at any strides."""

from dataclasses import replace

from ..ir.strides import dense_strides
from ..ir.tasks.attention import Attention
from ..ir.tasks.movement import Copy
from ..ir.tensors import Tensor
from .task_list import Entry, TaskList


def stride_through_heads(tasks: TaskList) -> None:
    for entry in [x for x in tasks.entries.values() if isinstance(x.task, Attention)]:
        for name in "query", "key", "value":
            _read_from_source(tasks, entry, name)
        _write_to_target(tasks, entry)


def _moves_rows(copy: object, tensor: Tensor) -> bool:
    """Whether a task only rearranges the dense rows of a tensor of four axes."""
    return (
        isinstance(copy, Copy)
        and copy.pitch is None
        and copy.src.dtype == copy.dst.dtype == tensor.dtype
        and copy.dst.info.ndim == 4
        and (copy.dst.shape[-1], copy.strides[-1]) == (tensor.shape[-1], 1)
    )


def _read_from_source(tasks: TaskList, entry: Entry, name: str) -> None:
    task, tensor = entry.task, getattr(entry.task, name)
    writers = tasks.writers[tensor.buffer]
    if len(writers) != 1 or not tasks.is_private(tensor) or tasks.readers[tensor.buffer] != {entry}:
        return
    copy = (writer := next(iter(writers))).task
    if not _moves_rows(copy, tensor) or copy.dst != tensor or tasks.overwriters[copy.src.buffer]:
        return
    strides = task.strides._replace(**{name: copy.strides[:3]})
    tasks.change(entry, replace(task, strides=strides, **{name: copy.src}))
    # The same tensor may also be another of the task's inputs.
    if not tasks.readers[tensor.buffer]:
        tasks.remove(writer)


def _write_to_target(tasks: TaskList, entry: Entry) -> None:
    task, readers = entry.task, tasks.readers[entry.task.dst.buffer]
    if len(readers) != 1 or not tasks.is_private(task.dst):
        return
    copy = (reader := next(iter(readers))).task
    if not _moves_rows(copy, task.dst) or copy.src.offset:
        return
    # An input that may share the target's memory must not be needed once attention starts.
    sharers = (x for x, targets in tasks.overwriters.items() if copy.dst.buffer in targets)
    if any(other.position >= entry.position for x in sharers for other in tasks.readers[x]):
        return
    # An axis of size one has no stride that matters. The others are known by size and stride.
    ours = list(zip(task.dst.shape, dense_strides(task.dst.shape), strict=True))
    theirs = list(zip(copy.dst.shape, copy.strides, strict=True))
    if sorted(x for x in ours if x[0] > 1) != sorted(x for x in theirs if x[0] > 1):
        return
    targets = dict(zip(theirs, dense_strides(copy.dst.shape), strict=True))
    strides = task.strides._replace(dst=tuple(targets.get(axis, 0) for axis in ours[:3]))
    tasks.remove(reader)
    tasks.change(entry, replace(task, dst=copy.dst, strides=strides))

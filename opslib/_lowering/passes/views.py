"""Removes copies, by letting other tasks read from their source or write to their target."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from opslib._core.sizes import largest
from ..ir.strides import LoopAxis, collapse, dense_strides, restrided
from ..ir.tasks.movement import Copy
from ..ir.tensors import Buffer, Tensor
from .task_list import Entry, TaskList, tensors_in, with_tensors


def _copies(tasks: TaskList) -> list[Entry]:
    return [entry for entry in tasks.entries.values() if isinstance(entry.task, Copy)]


def relocate(tasks: TaskList, buffer: Buffer, home: Tensor) -> None:
    """Moves a buffer's bytes, in the same order, to where ``home`` starts."""

    def moved(x: Tensor) -> Tensor:
        is_its = x.buffer is buffer
        return replace(x, buffer=home.buffer, offset=home.offset + x.offset) if is_its else x

    for entry in tasks.readers[buffer] | tasks.writers[buffer]:
        tasks.change(entry, with_tensors(entry.task, moved))


class _RefusedError(Exception):
    """A task cannot work on a view."""


def scatter(
    tasks: TaskList, users: Iterable[Entry], buffer: Buffer, home: Tensor, axes: Sequence[LoopAxis]
) -> bool:
    """Moves a buffer's elements to other strides for these tasks, if all of them can follow.

    ``axes`` have a stride in the buffer, where they are dense, and one from the start of ``home``.
    """
    itemsize = home.dtype.itemsize

    def moved(x: Tensor, shape: Sequence[int], steps: Sequence[int]) -> tuple[Tensor, Any]:
        found = restrided(axes, shape, steps, x.offset // itemsize)
        if found is None or x.dtype.itemsize != itemsize:
            raise _RefusedError
        return Tensor(home.buffer, x.info, home.offset).shifted(found[1]), found[0]

    def changed(task: Any, field: str) -> dict[str, Any]:
        value = getattr(task, field)
        if isinstance(task, Copy) and field == "src" and value.buffer is buffer:
            return dict(
                zip(("src", "strides"), moved(value, task.dst.shape, task.strides), strict=True)
            )

        def view(x: Tensor) -> Tensor:
            if x.buffer is not buffer:
                return x
            start, strides = moved(x, x.shape, x.steps)
            # Some tasks reach beyond the shape of their tensors, so those must stay as they are.
            if not hasattr(task, "takes"):
                raise _RefusedError
            if (x := start.strided(strides)).strides and not task.takes(field, x):
                raise _RefusedError
            return x

        is_its = any(x.buffer is buffer for x in tensors_in([value]))
        return {field: with_tensors(value, view)} if is_its else {}

    changes = {}
    try:
        for entry in users:
            task = entry.task
            fields = {name: x for field in vars(task) for name, x in changed(task, field).items()}
            changes[entry] = replace(task, **fields)
    except _RefusedError:
        return False
    for entry, task in changes.items():
        tasks.change(entry, task)
    return True


def read_through_plain_copies(tasks: TaskList) -> None:
    """The readers of a plain copy, such as a slice of whole rows, read the original."""
    for entry in _copies(tasks):
        if entry.task.is_dense and _can_skip(tasks, entry):
            tasks.remove(entry)
            relocate(tasks, entry.task.dst.buffer, entry.task.src)


def _can_skip(tasks: TaskList, entry: Entry) -> bool:
    return tasks.is_private(entry.task.dst) and not tasks.overwriters[entry.task.src.buffer]


def read_through_copies(tasks: TaskList) -> None:
    """The readers of a strided copy, such as one that splits heads, read the original."""
    for entry in _copies(tasks):
        src, dst = entry.task.src, entry.task.dst
        readers = [*tasks.readers[dst.buffer]]
        # A transposition is too dear to repeat, and a copy of weights is made only once anyway.
        is_cheap = len(readers) == 1 or entry.task.strides[-1:] == (1,)
        if _can_skip(tasks, entry) and is_cheap and not entry.is_packing:
            axes = collapse(dst.shape, dense_strides(dst.shape), entry.task.strides)
            if scatter(tasks, readers, dst.buffer, src.start(dst.dtype), axes):
                tasks.remove(entry)


def write_through_copies(tasks: TaskList) -> None:
    """A task whose result is only copied, as into a concatenation, writes it straight there."""
    for entry in reversed(_copies(tasks)):
        copy, source = entry.task, entry.task.src.buffer
        dst, writers = copy.dst, [*tasks.writers[source]]
        if (
            not tasks.is_private(copy.src.viewed(dst.shape, dst.dtype))
            or tasks.readers[source] != {entry}
            or _overwrites_too_soon(tasks, writers, dst.buffer)
        ):
            continue
        if copy.is_dense and dst.strides is None:
            tasks.remove(entry)
            relocate(tasks, source, dst)
            continue
        by_source = sorted(zip(dst.shape, copy.strides, dst.steps, strict=True), key=_nearness)
        axes = collapse(*zip(*by_source, strict=True)) if by_source else []
        takes_each_once = [x.strides[0] for x in axes] == [*dense_strides([x.size for x in axes])]
        if takes_each_once and scatter(tasks, writers, source, dst, axes):
            tasks.remove(entry)


def _nearness(axis: tuple[int, ...]) -> int:
    return -largest(axis[1])


def _overwrites_too_soon(tasks: TaskList, writers: Sequence[Entry], target: Buffer) -> bool:
    """Whether an input that may share the target's memory is still needed once they start."""
    if target not in tasks.overwriting:
        return False
    first = min((writer.position for writer in writers), default=0)
    sharers = (x for x, targets in tasks.overwriters.items() if target in targets)
    return any(reader.position >= first for x in sharers for reader in tasks.readers[x])

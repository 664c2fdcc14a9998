"""Removes copies, by letting other tasks read from their source or write to their target."""

from dataclasses import replace

from ..ir.tasks.elementwise import Map
from ..ir.tasks.movement import Copy
from ..ir.tasks.pooling import Pool
from ..ir.tasks.products import Product
from ..ir.tensors import Buffer, Tensor
from .task_list import Entry, TaskList, with_tensors


def _plain_copies(tasks: TaskList) -> list[Entry]:
    return [x for x in tasks.entries.values() if isinstance(x.task, Copy) and x.task.is_dense]


def relocate(tasks: TaskList, buffer: Buffer, home: Tensor) -> None:
    def moved(x: Tensor) -> Tensor:
        return Tensor(home.buffer, x.info, home.offset + x.offset) if x.buffer is buffer else x

    for entry in tasks.readers[buffer] | tasks.writers[buffer]:
        tasks.change(entry, with_tensors(entry.task, moved))


def read_through_copies(tasks: TaskList) -> None:
    """The readers of a plain copy, such as a slice of whole rows, read the original."""
    for entry in _plain_copies(tasks):
        src, dst = entry.task.src, entry.task.dst
        if tasks.is_private(dst) and not tasks.overwriters[src.buffer]:
            tasks.remove(entry)
            relocate(tasks, dst.buffer, src)


def write_into_concatenations(tasks: TaskList) -> None:
    """The task that computes a part of a concatenation writes it straight into its final place."""
    for entry in reversed(_plain_copies(tasks)):
        copy = entry.task
        source, writers = copy.src.buffer, tasks.writers[copy.src.buffer]
        if (
            not tasks.is_private(copy.src.viewed(copy.dst.shape, copy.dst.dtype))
            or tasks.readers[source] != {entry}
            or copy.dst.buffer in tasks.overwriting
        ):
            continue
        if copy.pitch is None:
            tasks.remove(entry)
            relocate(tasks, source, copy.dst)
        elif len(writers) == 1 and _can_write_rows(writer := next(iter(writers)), copy.dst):
            tasks.remove(entry)
            part = replace(copy.dst, info=writer.task.dst.info)
            tasks.change(writer, replace(writer.task, dst=part, pitch=copy.pitch))


def _can_write_rows(writer: Entry, part: Tensor) -> bool:
    task = writer.task
    return (
        isinstance(task, Copy | Map | Pool | Product)
        and task.dst.shape[-1:] == part.shape[-1:]
        and task.dst.info.nbytes == part.info.nbytes
    )

"""Tasks that repeat an earlier one, as when several layers quantize or check the same input."""

from dataclasses import fields, is_dataclass

import numpy as np

from ..ir.plan import BoundsCheck
from ..ir.tasks.elementwise import Map
from ..ir.tasks.reductions import Reduction
from ..ir.tensors import Tensor
from .task_list import Entry, TaskList
from .views import relocate


def drop_repeats(tasks: TaskList) -> None:
    known: dict[object, Entry] = {}
    for entry in list(tasks.entries.values()):
        task = entry.task
        if isinstance(task, BoundsCheck):
            # If the second would fail, the first has ended the run already.
            key: object = task.src, task.limits
        elif isinstance(task, Map | Reduction) and _is_only_writer(tasks, entry):
            given = [_key(x) for name, x in vars(task).items() if name != "dst"]
            key = type(task), entry.is_packing, task.dst.info, *given
        else:
            continue
        if (first := known.setdefault(key, entry)) is not entry:
            tasks.remove(entry)
            for tensor in entry.writes:
                relocate(tasks, tensor.buffer, first.task.dst)


def _is_only_writer(tasks: TaskList, entry: Entry) -> bool:
    return tasks.is_private(entry.task.dst) and len(tasks.writers[entry.task.dst.buffer]) == 1


def _key(value: object) -> object:
    """Equal only for the same bytes, so 0.0 differs from -0.0."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, tuple):
        return tuple(map(_key, value))
    if is_dataclass(value) and not isinstance(value, Tensor):
        return tuple(_key(getattr(value, field.name)) for field in fields(value))
    return value.hex() if isinstance(value, float) else value

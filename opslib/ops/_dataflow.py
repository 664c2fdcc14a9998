"""A graph once its infos are known: a flat list of operators on named memory."""

from collections.abc import Iterator
from typing import NamedTuple

from .._operator import Infos, Operator
from .activation import Activation
from .reshape import Flatten, Reshape

# Unique across nested graphs, whatever their own names are.
Name = tuple[int | str, ...]


class Application(NamedTuple):
    op: Operator
    wires: dict[str, Name]
    infos: Infos
    # The name that its own graph has for its first output.
    label: str

    def names(self, *, written: bool) -> list[Name]:
        outputs = self.op._slots.outputs
        return [name for slot, name in self.wires.items() if (slot in outputs) == written]

    @property
    def is_view(self) -> bool:
        copies = self.op == Activation() and self.infos["src"] == self.infos["dst"]
        return copies or isinstance(self.op, Reshape | Flatten)

    def in_place(self) -> Iterator[tuple[Name, Name]]:
        """The (read, written) memory that may be the same, under every slot that it is wired to."""
        pairs = self.op._in_place(self.infos)
        for source, target in pairs:
            memory = self.wires[source]
            if all((slot, target) in pairs for slot, name in self.wires.items() if name == memory):
                yield memory, self.wires[target]


class Dataflow(NamedTuple):
    """Views are gone: a tensor that is another one's bytes has that one's name."""

    applications: list[Application]
    inputs: dict[str, Name]
    # Output slots that an application writes directly.
    direct: dict[str, Name]
    # Those whose memory is an input or another output. They are copied last.
    copied: dict[str, Name]

    @staticmethod
    def of(
        steps: list[Application], inputs: dict[str, Name], outputs: dict[str, Name]
    ) -> "Dataflow":
        memory: dict[Name, Name] = {}
        computing = []
        for step in steps:
            wires = {slot: memory.get(name, name) for slot, name in step.wires.items()}
            if step.is_view:
                memory[wires["dst"]] = wires["src"]
            else:
                computing.append(step._replace(wires=wires))

        direct: dict[str, Name] = {}
        copied: dict[str, Name] = {}
        needed = set(inputs.values())
        for slot, name in outputs.items():
            root = memory.get(name, name)
            (copied if root in needed else direct)[slot] = root
            needed.add(root)

        live = []
        for step in reversed(computing):
            if needed.intersection(step.names(written=True)):
                needed.update(step.names(written=False))
                live.append(step)
        return Dataflow(live[::-1], inputs, direct, copied)

    def in_place(self, infos: Infos) -> tuple[tuple[str, str], ...]:
        """The inputs that are done with by the time that an output of their size is written."""
        end = len(self.applications)
        last_read: dict[Name, int] = {}
        written_at: dict[Name, int] = {}
        for time, step in enumerate(self.applications):
            last_read |= dict.fromkeys(step.names(written=False), time)
            written_at |= dict.fromkeys(step.names(written=True), time)
        last_read |= {name: end + n for n, name in enumerate(self.copied.values())}
        times = {slot: written_at[name] for slot, name in self.direct.items()}
        times |= {slot: end + n for n, slot in enumerate(self.copied)}

        def is_safe(memory: Name, output: str) -> bool:
            time = times[output]
            if last_read.get(memory, -1) != time:
                return last_read.get(memory, -1) < time
            return (
                time >= end or (memory, self.direct[output]) in self.applications[time].in_place()
            )

        def extent(slot: str) -> tuple[int, int]:
            return infos[slot].size, infos[slot].dtype.itemsize

        alike: dict[tuple[int, int], list[str]] = {}
        for source in self.inputs:
            alike.setdefault(extent(source), []).append(source)
        return tuple(
            (source, target)
            for target in times
            for source in alike.get(extent(target), ())
            if is_safe(self.inputs[source], target)
        )

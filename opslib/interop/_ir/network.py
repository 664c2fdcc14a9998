"""Turns an imported model's values into an `ops.Graph`, with a unique name for each tensor."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.operator import RESERVED, Infos, name_of
from opslib.ops.graph import next_of
from .values import Value, in_order, request_for


class Constants(Mapping[str, Array]):
    """A graph's constants, recomputed from the model's weights on each read to save memory."""

    def __init__(self, sources: dict[str, Value]) -> None:
        self.sources = sources

    def __getitem__(self, slot: str) -> Array:
        array = np.require(self.sources[slot].data, requirements=["C", "A"]).view()
        array.flags.writeable = False
        return array

    def __iter__(self) -> Iterator[str]:
        return iter(self.sources)

    def __len__(self) -> int:
        return len(self.sources)


class Network(NamedTuple):
    graph: ops.Graph
    constants: Constants
    # The infos of the graph's input slots, constants included.
    infos: Infos
    # The slot of each of the model's inputs. One that no output needs is not in the graph.
    inputs: tuple[str, ...]
    # The model's own name for each input or output slot that could not keep it.
    names: Mapping[str, str]
    # The first value of each state, by its input slot. Its next one is in the slot `next_of` that.
    states: Mapping[str, Array] = {}


def network_of(
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    names: Sequence[str],
    *,
    kept: Sequence[Value] = (),
    states: Mapping[str, Array] = {},
) -> Network:
    """The last of the inputs and outputs are the ``states``, and those outputs have no ``names``.

    The inputs in ``kept`` are slots of the graph even if nothing needs them.
    """
    taken = {*RESERVED, *map(next_of, states)}
    outputs, nexts = outputs[: len(names)], outputs[len(names) :]
    own = len(inputs) - len(states)
    serial = count(1)

    def unique(wanted: str) -> str:
        name = wanted if wanted and wanted not in taken else unique(f"{wanted}#{next(serial)}")
        taken.add(name)
        return name

    wires = {value: unique(value.node.name) for value in inputs}
    slots = [unique(name) for name in names]
    # A view of a state would be copied out last of all, when the state has been overwritten.
    old = set(inputs[own:])
    early = {value for value in outputs if _may_be_a_view(value, old)}
    for slot, value in zip(slots, outputs, strict=True):
        if not value.is_constant and value not in early:
            wires.setdefault(value, slot)

    constants, nodes = {}, []

    def wire(value: Value, fallback: str) -> str:
        if value not in wires:
            wires[value] = unique(value.node.name or fallback)
            if value.is_constant:
                constants[wires[value]] = value
        return wires[value]

    for node in in_order([*outputs, *nexts], into=lambda node: not node.is_constant):
        if node.op is not None and not node.is_constant:
            written = {
                x.slot: (wire(x, name_of(node.op)), request_for(x.info)) for x in node.outputs
            }
            layer = wires[node.outputs[0]]
            read = {slot: wire(x, f"{layer}.{slot}") for slot, x in node.inputs.items()}
            nodes.append(ops.Node(node.op, **read, **written))
    for slot, value in zip(slots, outputs, strict=True):
        if wire(value, "constant") != slot:
            copy = ops.Slice(()) if value in early else ops.Reshape(value.shape)
            nodes.append(ops.Node(copy, src=wires[value], dst=slot))

    inputs, kept = inputs[:own], [*kept, *inputs[own:]]
    nodes += (ops.Node(ops.Reshape(x.shape), src=wires[x], dst=unique("unused")) for x in kept)
    # All states are read before any is written, so each may be updated in place. Passes drop the
    # copies that this does not need.
    copies = {unique("state"): wire(value, "constant") for value in nexts}
    for src, dst in (*zip(copies.values(), copies), *zip(copies, map(next_of, states))):  # noqa: B905
        nodes.append(ops.Node(ops.Slice(()), src=src, dst=dst))

    graph = ops.Graph(nodes, outputs=[*slots, *map(next_of, states)])
    by_name = {name: value.info for value, name in wires.items()}
    infos = {slot: by_name[slot] for slot in graph._slots.inputs}
    ends = [*((wires[x], x.node.name) for x in inputs), *zip(slots, names, strict=True)]
    renamed = {slot: name for slot, name in ends if slot != name}
    return Network(
        graph, Constants(constants), infos, tuple(wires[x] for x in inputs), renamed, states
    )


def _may_be_a_view(value: Value, of: set[Value]) -> bool:
    while of and value not in of and value.node.inputs.keys() == {"src"}:
        value = value.node.inputs["src"]
    return value in of

"""Graphs: operators wired by name into one operator."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from opslib._core.operator import RESERVED, Operator, Request, Resolved, Slots, name_of, resolve
from opslib._core.tensor_info import OutputInfo, TensorInfo, is_per_channel, set_fields
from opslib._errors import ConfigError, listing, unknown_slot
from opslib._pickling import Pickled
from .movement import Flatten, Reshape

__all__ = ["Graph", "GraphBuilder", "Node"]

MAX_NODES = 100_000
MAX_NESTING = 64

Wire = str | tuple[str, TensorInfo | OutputInfo] | None


def next_of(state: str) -> str:
    """The output slot in which a model's graph gives a state's next value."""
    return f"{state}.next"


@dataclass(frozen=True, init=False, repr=False)
class Node(Pickled):
    """An operator with a tensor name on each slot. An output may also be ``(name, info)``."""

    op: Operator
    names: tuple[tuple[str, str], ...]
    infos: tuple[tuple[str, TensorInfo | OutputInfo], ...]

    def __init__(self, op: Operator, /, **wires: Wire) -> None:
        slots = _slots_of(op)
        known = dict.fromkeys(slots.inputs + slots.outputs)
        if unknown := [slot for slot in wires if slot not in known]:
            raise ConfigError(unknown_slot(name_of(op), unknown[0], known))
        names, infos = [], []
        for slot in known:
            match wires.get(slot):
                case None if slot in slots.optional:
                    pass
                case str(name):
                    names.append((slot, name))
                case (str(name), TensorInfo() | OutputInfo() as info) if slot in slots.outputs:
                    if getattr(info, "strides", None) is not None:
                        expected = "free of strides; give those when the graph is configured"
                        raise op._error(slot, expected=expected, got=info)
                    names.append((slot, name))
                    infos.append((slot, info))
                case other:
                    got = other if other is None else type(other)
                    raise op._error(slot, expected="wired to a tensor's name", got=got)
        set_fields(self, op=op, names=tuple(names), infos=tuple(infos))

    def _names(self, *, written: bool) -> list[str]:
        return [name for slot, name in self.names if (slot in self.op._slots.outputs) == written]

    def _constructor_arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        infos = dict(self.infos)
        return (self.op,), {s: (name, infos[s]) if s in infos else name for s, name in self.names}

    def __repr__(self) -> str:
        wires = (f"{slot}={wire!r}" for slot, wire in self._constructor_arguments()[1].items())
        return f"Node({self.op}, {', '.join(wires)})"


def _slots_of(op: object) -> Slots:
    if not isinstance(op, Operator) or type(op) is Operator:
        raise ConfigError(f"Graph: a node needs an operator, got {op!r}")
    return op._slots


@dataclass(frozen=True, init=False, repr=False)
class Graph(Operator):
    """Nodes that run in order. Names that no node writes are the input slots, weights included.

    ``outputs`` lists the names that become output slots, or maps slots to names. By default they
    are the names that no node reads.
    """

    nodes: tuple[Node, ...]
    outputs: tuple[tuple[str, str], ...]

    def __init__(
        self,
        nodes: Iterable[Node],
        *,
        outputs: str | Sequence[str] | Mapping[str, str] | None = None,
    ) -> None:
        listed = tuple(nodes) if isinstance(nodes, Iterable) else ()
        if not listed or not all(isinstance(node, Node) for node in listed):
            raise self._error("nodes", expected="one or more Node objects", got=nodes)
        set_fields(self, nodes=listed)
        size, depth = self._extent
        if size > MAX_NODES or depth > MAX_NESTING:
            expected = f"at most {MAX_NODES} in all, nested at most {MAX_NESTING} deep"
            raise self._error("nodes", expected=expected, got=(size, depth))
        set_fields(self, outputs=self._checked_outputs(outputs))
        if taken := [slot for slot in self._slots.inputs + self._slots.outputs if slot in RESERVED]:
            raise ConfigError(f"Graph: the slot name {taken[0]!r} is reserved; choose another")

    @cached_property
    def _extent(self) -> tuple[int, int]:
        """The number of operators in this graph and its nested graphs, and the depth of nesting."""
        inner = [node.op._extent if isinstance(node.op, Graph) else (1, 0) for node in self.nodes]
        return sum(size for size, _ in inner), 1 + max(depth for _, depth in inner)

    @cached_property
    def _inputs_and_written(self) -> tuple[dict[str, None], dict[str, None]]:
        inputs: dict[str, None] = {}
        written: dict[str, None] = {}
        for node in self.nodes:
            inputs |= {name: None for name in node._names(written=False) if name not in written}
            for name in node._names(written=True):
                if name in inputs or name in written:
                    use = "read" if name in inputs else "written"
                    raise ConfigError(
                        f"Graph: {node} writes {name!r}, which is already {use}; "
                        "write each name once, before it is read"
                    )
                written[name] = None
        return inputs, written

    def _checked_outputs(self, outputs: Any) -> tuple[tuple[str, str], ...]:
        inputs, written = self._inputs_and_written
        if outputs is None:
            read = {name for node in self.nodes for name in node._names(written=False)}
            outputs = [name for name in written if name not in read]
        if isinstance(outputs, Mapping):
            pairs = tuple(outputs.items())
        else:
            names = outputs if isinstance(outputs, list | tuple) else [outputs]
            pairs = tuple((name, name) for name in names)
        if not pairs or not all(isinstance(text, str) for pair in pairs for text in pair):
            raise self._error("outputs", expected="one or more names", got=outputs)
        if unknown := [name for _, name in pairs if name not in written and name not in inputs]:
            raise self._error("outputs", expected=f"among {listing(written)}", got=unknown[0])
        if len(dict(pairs)) < len(pairs) or not inputs.keys().isdisjoint(dict(pairs)):
            expected = "slots that differ from each other and from the inputs"
            raise self._error("outputs", expected=expected, got=outputs)
        return pairs

    @cached_property
    def _slots(self) -> Slots:
        return Slots(tuple(self._inputs_and_written[0]), tuple(slot for slot, _ in self.outputs))

    def _resolved(self, given: Mapping[str, Request]) -> Iterator[tuple[Node, Resolved]]:
        """Each node with its infos. An output slot's request goes to the node that writes it."""
        known = {slot: given[slot] for slot in self._slots.inputs}
        asked = {name: given[slot] for slot, name in self.outputs if given[slot] != OutputInfo()}
        for node in reversed(self.nodes):
            # A reshape cannot change a type, so it passes the request on to its own source.
            wires = dict(node.names)
            request = asked.get(wires["dst"]) if isinstance(node.op, Reshape | Flatten) else None
            if request is not None and not is_per_channel(request):
                asked.setdefault(wires["src"], OutputInfo(request.dtype, request.quantization))
        for number, node in enumerate(self.nodes):
            own = dict(node.infos)
            requests = {s: known.get(name, own.get(s, asked.get(name))) for s, name in node.names}
            try:
                infos = resolve(node.op, requests)
            except ConfigError as error:
                writes = listing(node._names(written=True))
                error.args = (f"Graph: node {number}, which writes {writes}: {error}",)
                raise
            known |= {name: infos[slot] for slot, name in node.names}
            yield node, infos

    def _infer(self, /, **given: TensorInfo | OutputInfo) -> Resolved:
        nodes = list(self._resolved(given))
        known = {name: infos[slot] for node, infos in nodes for slot, name in node.names}
        outputs = Resolved({slot: known[name] for slot, name in self.outputs})
        outputs.nodes = [infos for _, infos in nodes]
        return outputs

    def _constructor_arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (self.nodes,), {"outputs": dict(self.outputs)}

    def __repr__(self) -> str:
        inputs, outputs = (listing(slots, most=4) for slots in self._slots[:2])
        return f"Graph({len(self.nodes)} nodes, {inputs} -> {outputs})"


class GraphBuilder:
    """Writes a `Graph` as a function would be written: each step returns its result's name."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []

    def add(self, op: Operator, /, **wires: Wire | TensorInfo | OutputInfo) -> Any:
        """Appends a `Node`, and returns its output's name, or a tuple of them.

        An output that is left out, or given only an info, is named here.
        """
        outputs = _slots_of(op).outputs
        named: dict[str, Any] = dict(wires)
        for slot in outputs:
            name, wire = f"{name_of(op)}#{len(self._nodes)}.{slot}", wires.get(slot)
            if wire is None or isinstance(wire, TensorInfo | OutputInfo):
                named[slot] = name if wire is None else (name, wire)
        self._nodes.append(Node(op, **named))
        names = self._nodes[-1]._names(written=True)
        return names[0] if len(names) == 1 else tuple(names)

    def build(self, /, **outputs: str) -> Graph:
        """The graph so far, with ``slot=name`` for each output."""
        return Graph(self._nodes, outputs=outputs or None)

"""Operators that run a graph on a condition, or repeatedly."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any

from opslib._core.arguments import ExpectedError, non_negative, optional
from opslib._core.operator import Infos, Operator, Slots, parameter, resolve
from opslib._core.sizes import or_size
from opslib._core.tensor_info import BOOL, INT64, OutputInfo, TensorInfo
from opslib._errors import listing
from ._checks import require_movable
from .graph import Graph

__all__ = ["If", "Loop"]


def _graph(value: Any) -> Graph:
    if not isinstance(value, Graph):
        raise ExpectedError("a Graph")
    return value


def _names(value: Any) -> tuple[str, ...]:
    names = (value,) if isinstance(value, str) else value
    if not isinstance(names, tuple | list) or not all(isinstance(x, str) for x in names):
        raise ExpectedError("a name, or a sequence of names")
    return tuple(names)


def _name(value: Any) -> str:
    if not isinstance(value, str):
        raise ExpectedError("a name")
    return value


def _pairs(value: Any) -> tuple[tuple[str, ...], ...]:
    items = value.items() if hasattr(value, "items") else value
    if not hasattr(items, "__iter__") or any(len(_names(pair)) != 2 for pair in items):
        raise ExpectedError("a mapping from input slots to output slots")
    return tuple(map(_names, items))


def _require_flag(op: Operator, slot: str, info: TensorInfo) -> None:
    if info.dtype != BOOL or info.size != 1:
        raise op._error(slot, expected="a single bool", got=info)


def _outputs(graph: Graph, given: dict[str, Any]) -> Infos:
    infos = resolve(graph, {slot: given[slot] for slot in graph._slots.inputs})
    return {slot: infos[slot] for slot in graph._slots.outputs}


@dataclass(frozen=True, repr=False)
class If(Operator):
    """Runs ``then`` if the input ``condition`` is true, and else ``otherwise``.

    Its other slots are those of the two graphs, whose outputs must agree in names and infos.
    """

    then: Graph = parameter(_graph)
    otherwise: Graph = parameter(_graph)

    def __post_init__(self) -> None:
        super().__post_init__()
        if set(self.otherwise._slots.outputs) != set(outputs := self._slots.outputs):
            expected = f"a graph with the outputs {listing(outputs)}"
            raise self._error("otherwise", expected=expected, got=self.otherwise)
        if "condition" in outputs:
            raise self._error("then", expected="free of an output 'condition'", got=self.then)

    @cached_property
    def _slots(self) -> Slots:
        inputs = "condition", *self.then._slots.inputs, *self.otherwise._slots.inputs
        return Slots(tuple(dict.fromkeys(inputs)), self.then._slots.outputs)

    def _infer(self, /, **given: Any) -> Infos:
        _require_flag(self, "condition", given["condition"])
        outputs, others = (_outputs(graph, given) for graph in (self.then, self.otherwise))
        for slot, info in outputs.items():
            if others[slot] != info:
                raise self._error(slot, expected=f"{info} in both graphs", got=others[slot])
        return outputs


@dataclass(frozen=True, repr=False)
class Loop(Operator):
    """Runs ``body`` for ``turns`` turns. It has the slots of that graph.

    ``carried`` maps an input to the output that replaces it for the next turn. Each turn takes one
    slice along the first axis of the inputs in ``scanned``, and adds one to every other output.

    With ``condition``, a carried bool input, it stops as soon as that is false. One more output,
    ``count``, then has the turns taken. Reaching ``turns`` with a true condition fails the run.
    """

    body: Graph = parameter(_graph)
    turns: int = parameter(or_size(non_negative))
    _: KW_ONLY
    carried: Any = parameter(_pairs, ())
    scanned: Any = parameter(_names, ())
    condition: str | None = parameter(optional(_name), None)

    def __post_init__(self) -> None:
        super().__post_init__()
        inputs, outputs, *_ = self.body._slots
        firsts, lasts = ([pair[n] for pair in self.carried] for n in range(2))
        for name, names, slots in (
            ("carried", lasts, outputs),
            ("carried and scanned", [*firsts, *self.scanned], inputs),
            ("condition", [self.condition] * (self.condition is not None), firsts),
        ):
            if len(set(names).intersection(slots)) != len(names):
                raise self._error(name, expected=f"among {listing(slots)}, once", got=names)
        if self.condition is not None and "count" in inputs + outputs:
            raise self._error("body", expected="free of a slot 'count'", got=self.body)

    @cached_property
    def _slots(self) -> Slots:
        inputs, outputs, *_ = self.body._slots
        return Slots(inputs, outputs + ("count",) * (self.condition is not None), (), self.carried)

    def _turn_infos(self, given: dict[str, Any]) -> Infos:
        """The infos of the body's slots."""
        inputs = {slot: given[slot] for slot in self.body._slots.inputs}
        for slot in self.scanned:
            require_movable(self, slot, inputs[slot])
            if inputs[slot].shape[:1] != (self.turns,):
                raise self._error(slot, expected=f"{self.turns} long at first", got=inputs[slot])
            inputs[slot] = replace(inputs[slot], shape=inputs[slot].shape[1:])
        return inputs | _outputs(self.body, inputs)

    def _infer(self, /, **given: TensorInfo | OutputInfo) -> Infos:
        infos, outputs = self._turn_infos(given), {}
        for first, last in self.carried:
            if infos[last] != infos[first]:
                raise self._error(last, expected=f"{infos[first]}, as {first} is", got=infos[last])
            outputs[last] = infos[last]
        for slot in self.body._slots.outputs:
            if slot not in outputs:
                require_movable(self, slot, infos[slot])
                outputs[slot] = replace(infos[slot], shape=(self.turns, *infos[slot].shape))
        if self.condition is not None:
            _require_flag(self, self.condition, infos[self.condition])
            outputs["count"] = TensorInfo((), INT64)
        return outputs

"""The base of all operators: what is computed, apart from any tensor or backend."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from opslib._errors import ConfigError, listing, unknown_slot
from opslib._pickling import Pickled
from .arguments import Parser, parse, refusal, short
from .tensor_info import OutputInfo, TensorInfo, set_fields

Infos = dict[str, TensorInfo]
Request = TensorInfo | OutputInfo | None


class Resolved(dict[str, TensorInfo]):
    """The info of each slot. A graph's result keeps those of its nodes, to infer nothing twice."""

    nodes: Sequence["Resolved"] = ()


class Slots(NamedTuple):
    inputs: tuple[str, ...] = ("src",)
    outputs: tuple[str, ...] = ("dst",)
    optional: tuple[str, ...] = ()
    # Pairs that may share their bytes wherever they have equally many elements, equally wide.
    in_place: tuple[tuple[str, str], ...] = ()


ELEMENTWISE = Slots(in_place=(("src", "dst"),))


def parameter(parser: Parser[Any], default: Any = MISSING) -> Any:
    """A dataclass field whose value goes through ``parser``."""
    return dataclasses.field(default=default, metadata={"parser": parser})


@dataclass(frozen=True, repr=False)
class Operator(Pickled):
    """An operator's parameters, its slots and its rules."""

    if TYPE_CHECKING:

        @property
        def _slots(self) -> Slots: ...

        @property
        def _infer(self) -> Callable[..., Infos]:
            """Takes each input's TensorInfo and each output's OutputInfo; gives the outputs."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            canonical = parse(name_of(self), field.name, field.metadata["parser"], value)
            set_fields(self, **{field.name: canonical})

    def _error(self, name: str, *, expected: str, got: object) -> ConfigError:
        return refusal(name_of(self), name, expected, got)

    def _in_place(self, infos: Infos) -> tuple[tuple[str, str], ...]:
        return tuple(
            (source, target)
            for source, target in self._slots.in_place
            if infos[source].size == infos[target].size
            and infos[source].dtype.itemsize == infos[target].dtype.itemsize
        )

    def __repr__(self) -> str:
        shown = []
        for field in sorted(dataclasses.fields(self), key=lambda field: bool(field.kw_only)):
            value = getattr(self, field.name)
            if field.default is MISSING and not field.kw_only:
                shown.append(short(value))
            elif field.default is MISSING or _differs(value, field):
                shown.append(f"{field.name}={short(value)}")
        return f"{name_of(self)}({', '.join(shown)})"


def _differs(value: object, field: "dataclasses.Field[Any]") -> bool:
    default = field.metadata["parser"](field.default)
    return value is not None and (default is None or bool(value != default))


def name_of(op: Operator) -> str:
    return type(op).__name__


def resolve(op: Operator, given: Mapping[str, Request]) -> Resolved:
    """Checks the infos against the operator and infers the outputs. Inputs come first."""
    if not isinstance(op, Operator) or type(op) is Operator:
        raise refusal("configure", "op", "an operator, such as ops.Activation('relu')", op)
    slots = op._slots
    known = dict.fromkeys(slots.inputs + slots.outputs)
    for slot in given:
        if slot not in known:
            raise ConfigError(unknown_slot(name_of(op), slot, known))

    inputs: Infos = {}
    for slot in slots.inputs:
        if isinstance(info := given.get(slot), TensorInfo):
            inputs[slot] = info
        elif info is not None:
            expected = "a TensorInfo (TensorInfo.of describes an array)"
            raise op._error(slot, expected=expected, got=type(info))
    if missing := [s for s in slots.inputs if s not in inputs and s not in slots.optional]:
        raise ConfigError(f"{name_of(op)}: missing {listing(missing)}; give each a TensorInfo")

    requests = {slot: _as_request(op, slot, given.get(slot)) for slot in slots.outputs}
    outputs = op._infer(**inputs, **requests)
    for slot in slots.outputs:
        if (request := given.get(slot)) is not None and not _honours(outputs[slot], request):
            raise op._error(slot, expected=repr(outputs[slot]), got=request)
    resolved = Resolved(inputs | {slot: outputs[slot] for slot in slots.outputs})
    if isinstance(outputs, Resolved):
        resolved.nodes = outputs.nodes
    return resolved


def _as_request(op: Operator, slot: str, given: object) -> OutputInfo:
    if given is None:
        return OutputInfo()
    if isinstance(given, TensorInfo | OutputInfo):
        return OutputInfo(given.dtype, given.quantization)
    raise op._error(slot, expected="a TensorInfo or an OutputInfo", got=type(given))


def _honours(inferred: TensorInfo, request: TensorInfo | OutputInfo) -> bool:
    if isinstance(request, TensorInfo):
        return inferred == request
    if request.dtype is not None and request.dtype != inferred.dtype:
        return False
    if request.quantization is None:
        return True
    return inferred == TensorInfo(inferred.shape, inferred.dtype, request.quantization)

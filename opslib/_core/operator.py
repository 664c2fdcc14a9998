"""The base of all operators: what is computed, apart from any tensor or backend."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from opslib._errors import ConfigError, VaryingSizeError, listing, unknown_slot
from opslib._pickling import Pickled
from .arguments import Parser, parse, refusal, short
from .sizes import dims_in
from .tensor_info import OutputInfo, TensorInfo, layout_of, packed, set_fields

# A call takes these as keywords, beside the slots.
RESERVED = ("workspace", "queue", "wait_for")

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
        if type(self) is not Operator and not hasattr(type(self), "_slots"):
            raise ConfigError(f"{name_of(self)}: an operator of your own subclasses CustomOperator")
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
            if source in infos
            and infos[source].size == infos[target].size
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
    with naming_the_axis(op, inputs):
        outputs = op._infer(**{slot: packed(info) for slot, info in inputs.items()}, **requests)
    resolved = Resolved(inputs | {slot: outputs[slot] for slot in slots.outputs})
    for slot in slots.outputs:
        if (request := given.get(slot)) is not None and not _honours(outputs[slot], request):
            raise op._error(slot, expected=repr(outputs[slot]), got=request)
        if isinstance(request, TensorInfo) and request.strides is not None:
            if layout_of(request).may_repeat:
                raise op._error(
                    slot, expected="at strides that keep its elements apart", got=request
                )
            resolved[slot] = request
    if isinstance(outputs, Resolved):
        resolved.nodes = outputs.nodes
    return resolved


@contextmanager
def naming_the_axis(op: Operator, infos: Mapping[str, TensorInfo]) -> Iterator[None]:
    """Words a `VaryingSizeError` in terms of the operator's slots."""
    try:
        yield
    except VaryingSizeError as error:
        asked, dims = error.size, set(dims_in(error.size))
        axes = [(s, n, size) for s, info in infos.items() for n, size in enumerate(info.shape)]
        suspects = [axis for axis in axes if dims.intersection(dims_in(axis[2]))]
        if suspects and not error.names_axis:
            # The batch axis can always vary, so any other that fits is likelier to be meant.
            slot, axis, size = max(suspects, key=lambda x: (x[2] == asked, x[1] > 0))
            fault = f"cannot vary, got {size}; give it a fixed size"
            if error.sign_of is not None:
                fault = f"cannot vary so widely, got {size}; narrow its range until "
                fault += f"{error.sign_of} >= 0 holds throughout, or nowhere"
            error.args, error.names_axis = (f"{name_of(op)}: axis {axis} of {slot} {fault}",), True
        raise


def _as_request(op: Operator, slot: str, given: object) -> OutputInfo:
    if given is None:
        return OutputInfo()
    if isinstance(given, TensorInfo | OutputInfo):
        return OutputInfo(given.dtype, given.quantization)
    raise op._error(slot, expected="a TensorInfo or an OutputInfo", got=type(given))


def _honours(inferred: TensorInfo, request: TensorInfo | OutputInfo) -> bool:
    if isinstance(request, TensorInfo):
        return inferred == packed(request)
    if request.dtype is not None and request.dtype != inferred.dtype:
        return False
    if request.quantization is None:
        return True
    return inferred == TensorInfo(inferred.shape, inferred.dtype, request.quantization)

"""The base of the operators that users write."""

import dataclasses
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from opslib._core.arrays import Array
from opslib._core.operator import RESERVED, Infos, Operator, Slots, name_of, resolve
from opslib._core.tensor_info import OutputInfo, TensorInfo, packed, set_fields
from opslib._errors import ConfigError, OpslibError, listing
from .graph import Graph, Node

__all__ = ["CustomOperator"]


@dataclass(frozen=True, repr=False)
class CustomOperator(Operator):
    """An operator of your own. A subclass is a frozen dataclass, whose fields are its parameters.

    It names its slots, defines `infer`, and defines any of `expand`, `on_cpu` and `on_cl`. Those
    three get a `TensorInfo` for every slot by name, and None for an optional one that is left out.
    """

    inputs: ClassVar[tuple[str, ...]] = ("src",)
    outputs: ClassVar[tuple[str, ...]] = ("dst",)
    optional: ClassVar[tuple[str, ...]] = ()
    # The (input, output) pairs that may share their bytes, where they are equally many.
    in_place: ClassVar[tuple[tuple[str, str], ...]] = ()

    if TYPE_CHECKING:
        # A subclass names its own slots as the parameters, which no one signature could allow.
        infer: ClassVar[Any]
        expand: ClassVar[Any]
        on_cpu: ClassVar[Any]
        on_cl: ClassVar[Any]
        reference: ClassVar[Any]
    else:

        def infer(self, /, **inputs):
            """The outputs' infos by slot, or the one output's. Raises if the inputs do not suit.

            A parameter that is named as an output gets the caller's `OutputInfo` for it.
            """
            raise ConfigError(f"{name_of(self)}: it must define infer")

        def expand(self, /, **infos):
            """A `Graph` or another operator that computes the same, on slots of the same names."""

        def on_cpu(self, /, **infos):
            """A `cpu.NumbaKernel` or a `cpu.CKernel`. With None, the expansion runs."""

        def on_cl(self, /, **infos):
            """A `cl.SourceKernel`. With None, the expansion runs."""

        def reference(self, /, **inputs):
            """The outputs by slot, or the one output, from NumPy arrays."""

    def tolerance(self, slot: str, expected: Array) -> float | Array | None:
        """How far an output may be from the reference's. With None, as far as a graph's may."""
        return None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            set_fields(self, **{field.name: _frozen(getattr(self, field.name, None))})

    @cached_property
    def _slots(self) -> Slots:
        _require_value_semantics(self)
        inputs, outputs, optional = (_names(self, x) for x in ("inputs", "outputs", "optional"))
        if not outputs or len({*inputs, *outputs, *RESERVED}) < len(inputs + outputs + RESERVED):
            expected = f"at least one, and unlike each other, the inputs and {listing(RESERVED)}"
            raise self._error("outputs", expected=expected, got=inputs + outputs)
        if not set(optional).issubset(inputs):
            raise self._error("optional", expected="among the inputs", got=optional)
        pairs = _frozen(self.in_place)
        if not isinstance(pairs, tuple) or any(
            pair not in [(a, b) for a in inputs for b in outputs] for pair in pairs
        ):
            expected = "pairs of an input and an output, such as [('src', 'dst')]"
            raise self._error("in_place", expected=expected, got=self.in_place)
        return Slots(inputs, outputs, optional, pairs)

    def _infer(self, /, **given: TensorInfo | OutputInfo) -> Infos:
        slots, asked = self._slots, inspect.signature(self.infer).parameters
        names = (*slots.inputs, *(slot for slot in slots.outputs if slot in asked))
        infos = self._by_output("infer", self._ask("infer", {x: given.get(x) for x in names}))
        for slot, info in infos.items():
            if not isinstance(info, TensorInfo):
                raise self._error(f"what infer gives for {slot}", expected="a TensorInfo", got=info)
        return {slot: packed(info) for slot, info in infos.items()}

    def _by_output(self, method: str, results: Any) -> dict[str, Any]:
        outputs = self._slots.outputs
        if not isinstance(results, Mapping):
            listed = results if isinstance(results, tuple) else (results,)
            results = dict(zip(outputs, listed, strict=True)) if len(listed) == len(outputs) else {}
        if results.keys() != set(outputs):
            raise ConfigError(
                f"{name_of(self)}: {method} must give a result for {listing(outputs)}"
            )
        return dict(results)

    def _ask(self, method: str, arguments: Mapping[str, object]) -> Any:
        """Calls one of the user's methods. Whatever it raises is a refusal of these infos."""
        try:
            return getattr(self, method)(**arguments)
        except OpslibError:
            raise
        except Exception as error:
            cause = error if type(error) is ValueError else f"{method} raised {error!r}"
            raise ConfigError(f"{name_of(self)}: {cause}") from error

    def _implementation(self, method: str, infos: Infos) -> Any:
        slots = self._slots
        return self._ask(method, {slot: infos.get(slot) for slot in slots.inputs + slots.outputs})

    def _defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(CustomOperator, method)

    def _expansion(self, infos: Infos) -> Graph | None:
        """The result of `expand` as a graph, which is checked to give these very outputs."""
        if (op := self._implementation("expand", infos)) is None:
            return None
        if not isinstance(op, Operator) or op == self:
            raise self._error("what expand gives", expected="a Graph or another operator", got=op)
        inputs, outputs = op._slots.inputs, op._slots.outputs
        if set(outputs) != set(self._slots.outputs):
            expected = f"an operator with the outputs {listing(self._slots.outputs)}"
            raise self._error("what expand gives", expected=expected, got=op)
        used = {slot: infos[slot] for slot in inputs + outputs if slot in infos}
        try:
            resolve(op, used)
        except ConfigError as error:
            error.args = (f"{name_of(self)}: in its expansion, {error}",)
            raise
        return op if isinstance(op, Graph) else Graph([Node(op, **{x: x for x in used})])

    def _constructor_arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (), {x.name: getattr(self, x.name) for x in dataclasses.fields(self) if x.init}

    def __repr__(self) -> str:
        shown = (f"{name}={x!r}" for name, x in self._constructor_arguments()[1].items())
        return f"{name_of(self)}({', '.join(shown)})"


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if type(value) in (list, tuple) else value


def _names(op: CustomOperator, attribute: str) -> tuple[str, ...]:
    given = _frozen(getattr(op, attribute))
    # A lone name in brackets, without its comma, is a string.
    names = (given,) if isinstance(given, str) else given
    if not isinstance(names, tuple) or not all(isinstance(name, str) for name in names):
        raise op._error(attribute, expected="a tuple of slot names", got=given)
    return names


def _require_value_semantics(op: CustomOperator) -> None:
    """Equal operators are merged in a model, and a pickle holds nothing but the fields."""
    maker = next(kind for kind in type(op).__mro__ if "__init__" in vars(kind))
    options = vars(maker).get("__dataclass_params__")
    fields = [x for x in dataclasses.fields(op) if x.init]
    # A subclass without the decorator cannot change a default, and Python does not say so.
    undecorated = type(op).__mro__[: type(op).__mro__.index(maker)]
    is_ignored = any(x.name in vars(kind) for kind in undecorated for x in fields)
    if is_ignored or not (options and options.eq and all(x.compare for x in fields)):
        raise ConfigError(
            f"{name_of(op)}: it must be a @dataclass(frozen=True), with its parameters as fields "
            "that are compared"
        )
    try:
        hash(op)
    except TypeError as error:
        raise ConfigError(
            f"{name_of(op)}: its parameters must be hashable, but {error}; pass tensors in slots"
        ) from None

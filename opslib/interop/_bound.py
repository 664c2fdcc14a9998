"""A model that is compiled for a backend, and how it is run."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.kernel import Kernel
from opslib._core.operator import name_of
from opslib._core.pack import TensorPack
from opslib._core.tensor_info import TensorInfo
from opslib._errors import PackError, listing
from opslib._pickling import reduced
from ._ir.network import Constants, Network
from ._ir.values import constant
from ._weights import SharedBuffers, prepared_for

Tensors = Mapping[str, Any]


class HasGraph:
    _network: Network

    @property
    def graph(self) -> ops.Graph:
        """The model as one operator, whose input slots are the model's inputs and `constants`."""
        return self._network.graph

    @property
    def constants(self) -> Mapping[str, Array]:
        return self._network.constants

    @property
    def infos(self) -> Mapping[str, TensorInfo]:
        """The infos of the graph's input slots, which `configure` takes."""
        return MappingProxyType(self._network.infos)


class BoundModel(HasGraph):
    """A compiled model: called with the inputs in order, it returns a tuple. It is thread-safe."""

    kernel: Kernel
    prepared: TensorPack

    def __init__(self, network: Network, kernel: Kernel, prepared: TensorPack) -> None:
        self._network = network
        self.kernel = kernel
        self.prepared = prepared
        # A slot has the model's own name, unless that is reserved or taken.
        names = (network.names.get(slot, slot) for slot in self.inputs)
        self._input_slots = dict(zip(names, self.inputs, strict=True))
        self._output_slots = {network.names.get(s, s): s for s in reversed(self.outputs)}
        # An input that no output needs is not in the graph.
        self._used = [(n, slot) for n, slot in enumerate(self.inputs) if slot in kernel.infos]

    @property
    def inputs(self) -> tuple[str, ...]:
        return self._network.inputs

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.kernel.outputs

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        # A small model runs in about the time that this method takes, so it avoids function calls.
        if len(inputs) != len(self._network.inputs):
            raise miscount(self.inputs, len(inputs))
        tensors = {}
        for position, slot in self._used:
            tensors[slot] = inputs[position]
        try:
            return self.kernel._results((self.prepared,), tensors)
        except PackError as error:
            raise self._in_model_terms(error) from None

    def run(self, inputs: Tensors, *, out: Tensors | None = None) -> dict[str, Any]:
        """Takes and gives tensors by name. Outputs that ``out`` names are written there."""
        require_names(inputs, self._input_slots)
        tensors = {
            s: inputs[name] for name, s in self._input_slots.items() if s in self.kernel.infos
        }
        if out is not None:
            _require_known("out", "output", out, self._output_slots)
            tensors |= {self._output_slots[name]: out[name] for name in out}
        try:
            results = self.kernel._results((self.prepared,), tensors)
        except PackError as error:
            raise self._in_model_terms(error) from None
        names, by_name = self._network.names, dict[str, Any]()
        for slot, result in zip(self.outputs, results, strict=True):
            by_name.setdefault(names.get(slot, slot), tensors.get(slot, result))
        return by_name

    def _in_model_terms(self, error: PackError) -> PackError:
        for kind, slots in ("input", self._input_slots), ("output", self._output_slots):
            for name, slot in slots.items():
                if str(error).startswith(start := f"{name_of(self.graph)}: slot {slot!r} "):
                    fault = str(error).removeprefix(start)
                    fault = fault.replace("configure a kernel", "bind the model")
                    return PackError(f"the model's {kind} {name!r} {fault}")
        return error

    def __reduce__(self) -> tuple[Any, ...]:
        names = self._network.names
        return reduced("bound model", self.kernel, dict(self.constants), self.inputs, names)

    def __repr__(self) -> str:
        ends = f"{listing(self.inputs)} -> {listing(self.outputs)}"
        return f"<BoundModel {ends} on {self.kernel.target}>"


def bound(
    network: Network, kernel: Kernel, place: str, shared: SharedBuffers | None = None
) -> BoundModel:
    shared = SharedBuffers() if shared is None else shared
    return BoundModel(network, kernel, prepared_for(kernel, network, shared, place))


def rebound(
    kernel: Kernel,
    constants: dict[str, Array],
    inputs: tuple[str, ...],
    names: Mapping[str, str] = {},
) -> BoundModel:
    assert isinstance(kernel.op, ops.Graph)
    infos = {slot: kernel.infos[slot] for slot in kernel.inputs}
    values = Constants({slot: constant(array) for slot, array in constants.items()})
    return bound(Network(kernel.op, values, infos, inputs, names), kernel, "pickle")


def miscount(names: tuple[str, ...], count: int) -> PackError:
    return PackError(f"the model takes {len(names)} inputs, {listing(names)}, got {count}")


def require_names(inputs: Tensors, names: Mapping[str, object]) -> None:
    if type(inputs) is dict and inputs.keys() == names.keys():
        return
    _require_known("inputs", "input", inputs, names)
    if missing := [name for name in names if name not in inputs]:
        raise PackError(f"the model's input {listing(missing)} is missing")


def _require_known(argument: str, kind: str, given: object, names: Mapping[str, object]) -> None:
    if not isinstance(given, Mapping):
        raise PackError(f"run: {argument} must map names to tensors, got {type(given).__name__}")
    if unknown := [name for name in given if name not in names]:
        raise PackError(f"the model has no {kind} {unknown[0]!r}; it has {listing(list(names))}")

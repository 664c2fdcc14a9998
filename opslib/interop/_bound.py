"""A model that is compiled for a backend, and how it is run."""

from collections.abc import Iterator, Mapping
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
from opslib.ops.graph import next_of
from ._ir.network import Constants, Network
from ._ir.values import constant
from ._weights import SharedBuffers, prepared_for

Tensors = Mapping[str, Any]


class State(Mapping[str, Array]):
    """A model's variables by name. Runs write into the arrays, and so may their owner."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = {name: array.copy() for name, array in arrays.items()}
        # Kernels remember a pack, and so check these tensors only once.
        self._pack = TensorPack(_in_place(self._arrays))

    def __getitem__(self, name: str) -> Array:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced("state", self._arrays)

    def __repr__(self) -> str:
        return f"<State {listing(list(self))}>"


def _in_place(state: Tensors) -> dict[str, Any]:
    return {slot: x for name, x in state.items() for slot in (name, next_of(name))}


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
        self._states = dict(network.states)
        makers = {} if kernel.dims else getattr(kernel, "_allocators", {})
        ends = ((network.names.get(slot, slot), slot) for slot in self.outputs)
        self._allocators = [
            (name, slot, makers[slot]) for name, slot in ends if makers and self._states
        ]
        self._used_by_name = [x for x in self._input_slots.items() if x[1] in kernel.infos]
        named = (
            (name, slot, self.outputs.index(slot)) for name, slot in self._output_slots.items()
        )
        self._named_outputs, self._count = sorted(named, key=lambda x: x[2]), len(self.outputs)

    @property
    def inputs(self) -> tuple[str, ...]:
        return self._network.inputs

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.kernel.outputs[: len(self.kernel.outputs) - len(self._network.states)]

    def new_state(self) -> State:
        """What the model keeps from one run to the next, as it is at first. `run` updates it."""
        return State(self._states)

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        # A small model runs in about the time that this method takes, so it avoids function calls,
        # as does `run`.
        if len(inputs) != len(self._network.inputs):
            raise miscount(self.inputs, len(inputs))
        tensors = self._states.copy()
        for position, slot in self._used:
            tensors[slot] = inputs[position]
        try:
            return self.kernel._results((self.prepared,), tensors)[: self._count]
        except PackError as error:
            raise self._in_model_terms(error) from None

    def run(
        self, inputs: Tensors, *, out: Tensors | None = None, state: Tensors | None = None
    ) -> dict[str, Any]:
        """Takes and gives tensors by name. Outputs that ``out`` names are written there.

        ``state``, from `new_state`, is updated in place. Without it the run starts from the first.
        """
        if type(inputs) is not dict or inputs.keys() != self._input_slots.keys():
            require_names(inputs, self._input_slots)
        tensors = {}
        for name, slot in self._used_by_name:
            tensors[slot] = inputs[name]
        if out is not None:
            _require_known("out", "output", out, self._output_slots)
            tensors |= {self._output_slots[name]: out[name] for name in out}
        elif type(state) is State and self._allocators:
            # This spares a frame of a small streaming model half of its time.
            by_name = {}
            for name, slot, allocate in self._allocators:
                by_name[name] = tensors[slot] = allocate({})
            try:
                self.kernel.run_op(self.prepared, state._pack, tensors)
            except PackError:
                # Nothing was written. The general way copies strided inputs, or raises again.
                pass
            else:
                return by_name
        if state is not None:
            require_names(state, self._states, "state")
        tensors |= self._states if state is None else _in_place(state)
        try:
            results = self.kernel._results((self.prepared,), tensors)
        except PackError as error:
            raise self._in_model_terms(error) from None
        by_name = {}
        for name, slot, position in self._named_outputs:
            by_name[name] = tensors.get(slot, results[position])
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
        ends = self.inputs, self._network.names, self._states
        return reduced("bound model", self.kernel, dict(self.constants), *ends)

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
    states: Mapping[str, Array] = {},
) -> BoundModel:
    assert isinstance(kernel.op, ops.Graph)
    infos = {slot: kernel.infos[slot] for slot in kernel.inputs}
    values = Constants({slot: constant(array) for slot, array in constants.items()})
    return bound(Network(kernel.op, values, infos, inputs, names, states), kernel, "pickle")


def miscount(names: tuple[str, ...], count: int) -> PackError:
    return PackError(f"the model takes {len(names)} inputs, {listing(names)}, got {count}")


def require_names(inputs: Tensors, names: Mapping[str, object], kind: str = "input") -> None:
    _require_known("inputs" if kind == "input" else kind, kind, inputs, names)
    if missing := [name for name in names if name not in inputs]:
        raise PackError(f"the model's {kind} {listing(missing)} is missing")


def _require_known(argument: str, kind: str, given: object, names: Mapping[str, object]) -> None:
    if not isinstance(given, Mapping):
        raise PackError(f"run: {argument} must map names to tensors, got {type(given).__name__}")
    if unknown := [name for name in given if name not in names]:
        raise PackError(f"the model has no {kind} {unknown[0]!r}; it has {listing(list(names))}")

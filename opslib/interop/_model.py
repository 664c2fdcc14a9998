"""A model as it was read, and one that is compiled for a backend."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, groupby
from types import MappingProxyType
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.arguments import refusal
from opslib._core.arrays import Array, aligned_empty
from opslib._core.kernel import Kernel
from opslib._core.pack import TensorPack
from opslib._core.tensor_info import DType, TensorInfo
from opslib._errors import PackError, listing
from opslib._pickling import reduced
from ._ir.network import Constants, Network, network_of
from ._ir.values import Value, constant, placeholder
from ._passes import optimize
from ._shapes import Shapes, input_infos
from ._source import Source, reading

_BATCH_BYTES = 2**24


def require_backend(owner: str, backend: object) -> None:
    if not hasattr(backend, "configure") or isinstance(backend, type):
        raise refusal(owner, "backend", "opslib.cpu, opslib.cl or a Backend", backend)


class _HasGraph:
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


class Model(_HasGraph):
    """What `load` returns. Its `graph`, `constants` and `infos` are for the declared shapes."""

    def __init__(self, source: Source, place: str) -> None:
        self._source, self._place = source, place

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(port.name for port in self._source.inputs)

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(self._source.outputs)

    def bind(self, backend: Any, shapes: Shapes = None) -> "BoundModel":
        """Compiles the model and prepares its weights. ``shapes`` maps input names to shapes."""
        require_backend("bind", backend)
        return self._bound(backend, self._placeholders(shapes))

    def _placeholders(self, shapes: Shapes) -> list[Value]:
        with reading(self._place):
            return list(map(placeholder, self.inputs, input_infos(self._source.inputs, shapes)))

    def _converted(self, inputs: Sequence[Value]) -> Network:
        with reading(self._place):
            outputs = optimize(self._source.convert(inputs))
            return network_of([x for x in inputs if not x.is_constant], outputs, self.outputs)

    def _bound(self, backend: Any, inputs: Sequence[Value]) -> "BoundModel":
        network = self._converted(inputs)
        return bound(network, backend.configure(network.graph, **network.infos), self._place)

    @cached_property
    def _network(self) -> Network:  # type: ignore[override]
        return self._network_for(None)

    def _network_for(self, shapes: Shapes) -> Network:
        return self._converted(self._placeholders(shapes))

    def __repr__(self) -> str:
        return f"<Model {self._place}: {listing(self.inputs)} -> {listing(self.outputs)}>"


def bound(network: Network, kernel: Kernel, place: str) -> "BoundModel":
    prepared: dict[str, Any] = {}
    for slots in _batches(network):
        with reading(place):
            constants = {slot: network.constants[slot] for slot in slots}
        pack = kernel.prepare(**constants)
        # The model can give its constants again, so the snapshot need not keep a copy of them.
        snapshot = replace(pack[slots[0]].snapshot, originals=network.constants)
        prepared |= {slot: replace(pack[slot], snapshot=snapshot) for slot in slots}
    return BoundModel(network, kernel, TensorPack(prepared))


def rebound(kernel: Kernel, constants: dict[str, Array], inputs: tuple[str, ...]) -> "BoundModel":
    assert isinstance(kernel.op, ops.Graph)
    infos = {slot: kernel.infos[slot] for slot in kernel.inputs}
    values = Constants({slot: constant(array) for slot, array in constants.items()})
    return bound(Network(kernel.op, values, infos, inputs), kernel, "pickle")


def _batches(network: Network) -> Iterator[list[str]]:
    """Groups the constants' slots, so that preparing them copies only a few weights at a time."""
    slots = list(network.constants)
    ends = accumulate(network.infos[slot].nbytes for slot in slots)
    numbers = {slot: end // _BATCH_BYTES for slot, end in zip(slots, ends, strict=True)}
    return (list(batch) for _, batch in groupby(slots, key=numbers.get))


# An input's position, the buffer that it is copied to, and that buffer's shape and dtype.
_Staged = tuple[int, Array, tuple[int, ...], DType]


class BoundModel(_HasGraph):
    """A compiled model: called with the inputs in order, it returns a tuple. It is thread-safe.

    To run on buffers of your own, use ``kernel.run_op(prepared, ...)``.
    """

    kernel: Kernel
    prepared: TensorPack

    def __init__(self, network: Network, kernel: Kernel, prepared: TensorPack) -> None:
        self._network = network
        self.kernel = kernel
        self.prepared = prepared
        # A call takes a set of buffers out while it uses them, so that no other thread and no
        # signal handler can get the same ones.
        self._idle_buffers: list[tuple[TensorPack, list[_Staged], list[Array]]] = []

    @property
    def inputs(self) -> tuple[str, ...]:
        return self._network.inputs

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.kernel.outputs

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        # A small model runs in about the time that this method takes, so it avoids function calls.
        if len(inputs) != len(self._network.inputs):
            wanted = f"{len(self.inputs)} inputs, {listing(self.inputs)}"
            raise PackError(f"the model takes {wanted}, got {len(inputs)}")
        try:
            buffers = self._idle_buffers.pop()
        except IndexError:
            buffers = self._new_buffers()
        pack, staged, results = buffers
        try:
            # Copying through buffers that have passed the checks is quicker than checking new ones.
            for position, buffer, shape, dtype in staged:
                x = inputs[position]
                if type(x) is not np.ndarray or x.shape != shape or x.dtype != dtype:
                    return self._call_checked(inputs)
                buffer[...] = x
            self.kernel.run_op(self.prepared, pack)
            return (results[0].copy(),) if len(results) == 1 else tuple([y.copy() for y in results])
        finally:
            self._idle_buffers.append(buffers)

    def _new_buffers(self) -> tuple[TensorPack, list[_Staged], list[Array]]:
        infos = self.kernel.infos
        slots = [slot for slot in (*self.inputs, *self.outputs) if slot in infos]
        arrays = {slot: aligned_empty(infos[slot].shape, infos[slot].dtype) for slot in slots}
        used = [(n, arrays[slot]) for n, slot in enumerate(self.inputs) if slot in arrays]
        staged = [(n, array, array.shape, array.dtype) for n, array in used]
        return TensorPack(arrays), staged, [arrays[slot] for slot in self.outputs]

    def _call_checked(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        pairs = zip(self.inputs, inputs, strict=True)
        results = self.kernel(self.prepared, {s: x for s, x in pairs if s in self.kernel.infos})
        return results if isinstance(results, tuple) else (results,)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced("bound model", self.kernel, dict(self.constants), self.inputs)

    def __repr__(self) -> str:
        ends = f"{listing(self.inputs)} -> {listing(self.outputs)}"
        return f"<BoundModel {ends} on {self.kernel.target}>"

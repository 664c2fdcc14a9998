"""A model as it was read."""

from collections.abc import Mapping
from copy import deepcopy
from functools import cached_property, partial
from types import MappingProxyType, ModuleType
from typing import Any

import numpy as np

from opslib._core.arguments import refusal
from opslib._core.arrays import Array
from opslib._core.dims import axes_of_dims, dims_of, sizes_in
from opslib._core.sizes import dims_in
from opslib._errors import ConfigError, ModelError, VaryingSizeError, listing
from ._bound import BoundModel, HasGraph, bound
from ._ir.control import optimizer
from ._ir.network import Network, network_of
from ._ir.symbolic import varying_size_error
from ._ir.values import PerValueError, Value, asking, placeholder
from ._open import OpenModel
from ._passes import optimize
from ._questions import Inquiry
from ._shapes import Shapes, completed, fixed_inputs, placeholder_for
from ._source import Declared, Source, reading
from ._stages import StagedModel
from ._weights import SharedBuffers


def require_backend(owner: str, backend: object) -> None:
    if not hasattr(backend, "configure") or isinstance(backend, type):
        raise refusal(owner, "backend", "opslib.cpu, opslib.cl or a Backend", backend)


def _is_per_value(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, PerValueError) or _is_per_value(error.__cause__)
    )


class Model(HasGraph):
    """What `load` returns. Its `graph`, `constants` and `infos` are for the declared shapes."""

    def __init__(self, source: Source, place: str) -> None:
        self._source, self._place = source, place
        self._shared = SharedBuffers()

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(port.name for port in self._source.inputs)

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(self._source.outputs)

    @property
    def signature(self) -> Mapping[str, Declared]:
        """What the file declares of each input, and then of each output, by name."""
        declared = {x.name: Declared(x.dtype, x.quantization, x.shape) for x in self._source.inputs}
        with reading(self._place):
            for name, output in zip(self.outputs, self._source.declared_outputs(), strict=True):
                declared.setdefault(name, output)
        return MappingProxyType(declared)

    def bind(
        self, backend: Any, shapes: Shapes = None, values: Mapping[str, Any] | None = None
    ) -> BoundModel:
        """Compiles the model and prepares its weights, or with open sizes leaves that to its runs.

        ``shapes`` maps inputs to shapes, and open sizes to ints or Dims. ``values`` fixes inputs.
        """
        require_backend("bind", backend)
        with reading(self._place):
            fixed = fixed_inputs(self._source.inputs, values)
            ports = completed(self._source.inputs, shapes, fixed)
            free = [port for port in ports if port.name not in fixed]
            inputs = fixed | {port.name: placeholder_for(port) for port in free if not port.is_open}
        cause = ""
        if len(inputs) == len(ports):
            try:
                return self._bound(backend, {}, inputs)  # type: ignore[no-any-return]
            except (ConfigError, ModelError) as error:
                if varying_size_error(error) is None and not _is_per_value(error):
                    raise
                cause = str(error)
        # A module stands for its default backend, but cannot be pickled.
        backend = backend.Backend() if isinstance(backend, ModuleType) else backend
        origin = self, backend, deepcopy(shapes), {name: x.data for name, x in fixed.items()}
        bind = partial(self._bound, backend, fixed)
        return OpenModel(free, self.outputs, bind, self._states, origin, cause)

    @cached_property
    def _states(self) -> dict[str, Array]:
        with reading(self._place):
            return {name: np.array(x.data) for name, x in self._source.states.items()}

    def _converted(
        self, inputs: Mapping[str, Value], inquiry: Inquiry | None = None
    ) -> tuple[list[Value], list[Value]]:
        """The placeholders, and the outputs followed by the states and the inquiry's values."""
        states = (placeholder(name, x.info) for name, x in self._source.states.items())
        ordered = [*(inputs[name] for name in self.inputs), *states]
        optimizer.set(optimize)
        with asking(inquiry):
            outputs = self._source.convert(ordered)
        asked = [x.value for x in inquiry.questions] if inquiry else []
        return [x for x in ordered if not x.is_constant], optimize([*outputs, *asked])

    def _bound(
        self,
        backend: Any,
        fixed: Mapping[str, Value],
        inputs: Mapping[str, Value],
        inquiry: Inquiry | None = None,
    ) -> Any:
        with reading(self._place):
            sources, results = self._converted({**fixed, **inputs}, inquiry)
        if inquiry is None or not inquiry.questions:
            with reading(self._place):
                network = network_of(sources, results, self.outputs, states=self._states)
            return self._compiled(backend, network)
        count = len(results) - len(inquiry.questions)
        questions = [
            x._replace(value=y) for x, y in zip(inquiry.questions, results[count:], strict=True)
        ]
        bind = partial(self._compiled, backend)
        return StagedModel(sources, results[:count], self.outputs, questions, self._states, bind)

    def _compiled(self, backend: Any, network: Network) -> BoundModel:
        # A model may use no more of an input than its shape, and then the kernel would not see it.
        told = {dim for _, _, dim in axes_of_dims(network.infos)}
        for dim in dims_in(sizes_in(network.graph), dims_of(network.infos)):
            if dim not in told:
                raise VaryingSizeError(dim)
        kernel = backend.configure(network.graph, **network.infos)
        return bound(network, kernel, self._place, self._shared)

    @cached_property
    def _network(self) -> Network:  # type: ignore[override]
        return self._network_for(None)

    def _network_for(self, shapes: Shapes) -> Network:
        with reading(self._place):
            ports = completed(self._source.inputs, shapes, {})
            inputs = {port.name: placeholder_for(port) for port in ports}
            return network_of(*self._converted(inputs), self.outputs, states=self._states)

    def __repr__(self) -> str:
        return f"<Model {self._place}: {listing(self.inputs)} -> {listing(self.outputs)}>"


def reopened(model: Model, *arguments: Any) -> BoundModel:
    return model.bind(*arguments)

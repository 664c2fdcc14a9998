"""A model with open sizes, which is bound again for each shape that it meets."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from opslib._core.pack import TensorView, read_entry
from opslib._core.tensor_info import TensorInfo
from opslib._errors import ModelError, PackError, listing
from ._bound import BoundModel, Tensors, miscount, require_names
from ._ir.values import NotConstantError, Value, constant, placeholder
from ._shapes import open_shape
from ._source import Port

_MAX_BINDINGS = 16


class OpenModel(BoundModel):
    """Keeps its latest bindings. An input that decides a shape is a constant in each of them."""

    def __init__(
        self,
        ports: Sequence[Port],
        outputs: tuple[str, ...],
        bind: Callable[[dict[str, Value]], BoundModel],
    ) -> None:
        self._ports = {port.name: port for port in ports}
        self._outputs = outputs
        self._settings: frozenset[str] = frozenset()
        self._binding = lru_cache(maxsize=_MAX_BINDINGS)(partial(_new_binding, ports, bind))

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(self._ports)

    @property
    def outputs(self) -> tuple[str, ...]:
        return self._outputs

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        if len(inputs) != len(self._ports):
            raise miscount(self.inputs, len(inputs))
        binding, rest = self._binding_for(dict(zip(self._ports, inputs, strict=True)))
        return binding(*rest.values())

    def run(self, inputs: Tensors, *, out: Tensors | None = None) -> dict[str, Any]:
        require_names(inputs, self._ports)
        binding, rest = self._binding_for({name: inputs[name] for name in self._ports})
        return binding.run(rest, out=out)

    def _binding_for(self, inputs: dict[str, Any]) -> tuple[BoundModel, dict[str, Any]]:
        """Also gives the inputs that this binding still takes."""
        views = self._checked(inputs)
        while True:
            settings = self._settings
            key = [(x.shape, _bytes_of(x) if n in settings else None) for n, x in views.items()]
            try:
                binding = self._binding(*key)
            except NotConstantError as error:
                if not (more := (inputs.keys() & error.inputs) - settings):
                    raise
                self._settings = settings | more
            else:
                return binding, {name: x for name, x in inputs.items() if name not in settings}

    def _checked(self, inputs: dict[str, Any]) -> dict[str, TensorView]:
        """Refuses bad inputs before anything is compiled for them."""
        views, sizes = {}, dict[str, tuple[int, str]]()
        for name, port in self._ports.items():
            view, subject = read_entry("the model", name, inputs[name]), f"input {name!r}"
            if not isinstance(view, TensorView) or view.dtype != port.dtype:
                got = getattr(view, "dtype", view)
                raise PackError(f"the model's {subject} must have dtype {port.dtype}, got {got}")
            views[name] = view
            if not port.allows(view.shape):
                fault = f"must have shape {port.shape}, got {view.shape}"
                raise PackError(f"the model's {subject} {fault}")
            for label, size in zip(port.shape or (), view.shape, strict=False):
                if isinstance(label, str) and label != "?":
                    first, where = sizes.setdefault(label, (size, subject))
                    if first != size:
                        raise PackError(
                            f"the model's size {label!r} is {first} in {where}, "
                            f"but {size} in {subject}"
                        )
        return views

    def __getattr__(self, name: str) -> Any:
        if name in ("kernel", "prepared", "_network"):
            raise self._needs_shapes()
        raise AttributeError(name)

    def __reduce__(self) -> tuple[Any, ...]:
        raise self._needs_shapes()

    def _needs_shapes(self) -> ModelError:
        port = next(port for port in self._ports.values() if port.is_open)
        return ModelError(f"this needs a model of fixed shapes, but {open_shape(port)}")

    def __repr__(self) -> str:
        return f"<BoundModel {listing(self.inputs)} -> {listing(self.outputs)}, with open sizes>"


def _new_binding(
    ports: Sequence[Port],
    bind: Callable[[dict[str, Value]], BoundModel],
    *key: tuple[tuple[int, ...], bytes | None],
) -> BoundModel:
    values = {}
    for port, (shape, data) in zip(ports, key, strict=True):
        if data is None:
            values[port.name] = placeholder(
                port.name, TensorInfo(shape, port.dtype, port.quantization)
            )
        else:
            array = np.frombuffer(data, port.dtype).reshape(shape)
            values[port.name] = constant(array, quantization=port.quantization)
    return bind(values)


def _bytes_of(view: TensorView) -> bytes:
    return bytes((view.array if view.context is None else view.array.get()).tobytes())

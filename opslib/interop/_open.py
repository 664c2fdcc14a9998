"""A model with open sizes. It is bound at its first run, for as wide a range as it allows."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from opslib._core.arrays import Array
from opslib._core.dims import Sizes, shape_at
from opslib._core.pack import TensorView, read_entry
from opslib._core.pack_checks import Signature
from opslib._core.sizes import Dim, dims_in, evaluated, largest
from opslib._core.tensor_info import TensorInfo
from opslib._errors import ConfigError, ModelError, PackError, listing
from opslib._pickling import reduced
from ._bound import BoundModel, Tensors, miscount, require_names
from ._ir.symbolic import varying_size_error
from ._ir.values import NotConstantError, Value, constant, placeholder
from ._questions import Inquiry, Key, Sample
from ._ranges import Choice, widest
from ._shapes import open_shape
from ._source import Port
from ._stages import StagedModel, Surprise

_MAX_BINDINGS = 16
_MAX_SURPRISES = 8
# An open size is first given room for this many times its value, and for no less than these.
_HEADROOM, _LEAST_BATCH, _LEAST_LENGTH = 64, 256, 4096
# Sizes to bind around if no run has given any: a sentence's, and a clip's.
_LIKELY_SIZES = 64, 2**14

Shapes = Mapping[str, tuple[int, ...]]


class _Binding(NamedTuple):
    model: BoundModel | StagedModel
    # The inputs that it is for, and the bytes of those that are constants in it.
    infos: dict[str, TensorInfo]
    settings: dict[str, bytes]

    def takes(self, views: Mapping[str, TensorView]) -> bool:
        with suppress(PackError):
            sizes = Signature("", self.infos, (), (), 0).sizes(views)
            fits = all(shape_at(x, sizes) == views[name].shape for name, x in self.infos.items())
            return fits and all(_bytes_of(views[name]) == x for name, x in self.settings.items())
        return False

    def without_settings(self, inputs: Tensors) -> Tensors:
        """A quick check, for NumPy's arrays only, that the inputs have this binding's settings."""
        if not self.settings:
            return inputs
        rest = dict(inputs) if isinstance(inputs, dict) else {}
        for name, data in self.settings.items():
            x, info = rest.pop(name, None), self.infos[name]
            if type(x) is not np.ndarray or (x.shape, x.dtype, x.tobytes()) != (
                info.shape,
                info.dtype,
                data,
            ):
                raise PackError(name)
        return rest


class OpenModel(BoundModel):
    """Keeps its latest bindings. An input that decides a shape is a constant in each of them."""

    def __init__(
        self,
        ports: Sequence[Port],
        outputs: tuple[str, ...],
        bind: Callable[[dict[str, Value], Inquiry | None], BoundModel | StagedModel],
        states: Mapping[str, Array],
        origin: tuple[object, ...] = (),
        refusal: str = "",
    ) -> None:
        """``origin`` is the model and the arguments of its ``bind``, which a pickle holds.

        ``refusal`` says why the shapes that the caller gave could not be bound at once.
        """
        self._refusal, self._states = refusal, dict(states)
        self._history: dict[str, tuple[int, ...]] = {}
        self._ports = {port.name: port for port in ports}
        self._outputs, self._bind, self._origin = outputs, bind, origin
        self._settings: frozenset[str] = frozenset()
        self._fixed_sizes: set[str] = set()
        # The latest one comes first. The tuple is replaced whole, so readers need no lock.
        self._bindings: tuple[_Binding, ...] = ()
        self._lock = threading.RLock()

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(self._ports)

    @property
    def outputs(self) -> tuple[str, ...]:
        return self._outputs

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        if (latest := self._latest()) is not None and not latest.settings:
            with suppress(PackError):
                return latest.model(*inputs)  # type: ignore[operator]
        if len(inputs) != len(self._ports):
            raise miscount(self.inputs, len(inputs))
        results = self.run(dict(zip(self._ports, inputs, strict=True)))
        return tuple(results[name] for name in self._outputs)

    def run(
        self, inputs: Tensors, *, out: Tensors | None = None, state: Tensors | None = None
    ) -> dict[str, Any]:
        if (latest := self._latest()) is not None:
            try:
                return latest.model.run(latest.without_settings(inputs), out=out, state=state)
            except PackError:
                pass
        require_names(inputs, self._ports)
        if state is not None:
            require_names(state, self._states, "state")
        views = {name: self._view_of(name, inputs[name]) for name in self._ports}
        tensors, answers = {**inputs, **(state or self._states)}, dict[Key, Array]()
        for binding, is_new in self._candidates(views, tensors, answers):
            try:
                rest = {name: inputs[name] for name in views if name not in binding.settings}
                results = binding.model.run(rest, out=out, state=state)
            except Surprise as surprise:
                if is_new:
                    # The kernels and the reference have rounded differently. The kernels decide.
                    for key in [key for key in answers if key[0] > surprise.key[0]]:
                        del answers[key]
                    answers[surprise.key] = surprise.answer
            else:
                with self._lock:
                    self._keep(binding)
                return results
        raise ModelError("the sizes that the model works out from its data do not settle")

    def _latest(self) -> _Binding | None:
        """The binding to try first, if it looks at every input and so refuses what it cannot do."""
        for binding in self._bindings[:1]:
            model = binding.model
            if isinstance(model, BoundModel) and len(model._used) == len(model.inputs):
                return binding
        return None

    def _candidates(
        self, views: Mapping[str, TensorView], tensors: Tensors, answers: dict[Key, Array]
    ) -> Iterator[tuple[_Binding, bool]]:
        """The bindings that may suit a run, each with whether it was made for it."""
        tried: list[_Binding] = []
        for _ in range(_MAX_BINDINGS + _MAX_SURPRISES):
            with self._lock:
                untried = (x for x in self._bindings if all(x is not y for y in tried))
                found = next((x for x in untried if x.takes(views)), None)
                is_new = found is None
                while found is None:
                    settings = {name: views[name] for name in self._settings}
                    try:
                        shapes = {name: view.shape for name, view in views.items()}
                        self._keep(found := self._new_binding(shapes, settings, tensors, answers))
                    except NotConstantError as error:
                        if not (more := (views.keys() & error.inputs) - self._settings):
                            raise
                        self._settings |= more
                        answers.clear()
            tried.append(found)
            yield found, is_new

    def _keep(self, binding: _Binding) -> None:
        self._bindings = (binding, *(x for x in self._bindings if x is not binding))[:_MAX_BINDINGS]

    def _view_of(self, name: str, tensor: object) -> TensorView:
        port, view = self._ports[name], read_entry("the model", name, tensor)
        if not isinstance(view, TensorView) or view.dtype != port.dtype:
            got = getattr(view, "dtype", view)
            raise PackError(f"the model's input {name!r} must have dtype {port.dtype}, got {got}")
        if not port.allows(view.shape):
            raise PackError(
                f"the model's input {name!r} must have shape {port.shape}, got {view.shape}"
            )
        return view

    def _declared(self, shapes: Shapes) -> tuple[Shapes, Sizes]:
        """The ports' shapes with a Dim for each open size, and the values that ``shapes`` give."""
        named: dict[str, tuple[Dim, int, str]] = {}
        declared = {}
        for name, shape in shapes.items():
            sizes: list[Any] = [*(self._ports[name].shape or ["?"] * len(shape))]
            for axis, (label, size) in enumerate(zip(sizes, shape, strict=True)):
                if isinstance(label, str):
                    least = _LEAST_LENGTH if axis or len(shape) == 1 else _LEAST_BATCH
                    label = f"axis {axis} of {name}" if label == "?" else label
                    label = Dim(label, min=min(size, 1), max=max(_HEADROOM * size, least))
                elif not isinstance(label, Dim):
                    sizes[axis] = label if dims_in(label) else size
                    continue
                sizes[axis], first, where = named.setdefault(label.name, (label, size, name))
                if first != size or not label.min <= size <= label.max:
                    others = (
                        f"is {first} in input {where!r}"
                        if first != size
                        else f"must be from {label.min} to {label.max}"
                    )
                    raise PackError(
                        f"the model's size {label.name!r} {others}, but {size} in input {name!r}"
                    )
            declared[name] = tuple(sizes)
        values: Sizes = {dim: size for dim, size, _ in named.values()}
        for name, shape in declared.items():
            if not values.keys() >= set(dims_in(shape)):
                declared[name] = shapes[name]
            elif tuple(evaluated(size, dict(values)) for size in shape) != shapes[name]:
                raise PackError(
                    f"the model's input {name!r} must have shape {shape}, got {shapes[name]}"
                )
        return declared, values

    def _new_binding(
        self,
        shapes: Shapes,
        settings: Mapping[str, TensorView],
        tensors: Tensors | None,
        answers: dict[Key, Array],
    ) -> _Binding:
        declared, values = self._declared(shapes)
        data = {name: _bytes_of(view) for name, view in settings.items()}

        def attempt(choice: Choice) -> _Binding:
            infos, inputs = {}, {}
            for name, port in self._ports.items():
                shape = [evaluated(size, dict(choice)) for size in declared[name]]
                infos[name] = TensorInfo(
                    shapes[name] if name in data else shape, port.dtype, port.quantization
                )
                inputs[name] = placeholder(name, infos[name])
                if name in data:
                    array = np.frombuffer(data[name], port.dtype).reshape(shapes[name])
                    inputs[name] = constant(array, quantization=port.quantization)
            inquiry = None if tensors is None else Inquiry(sample, choice, self._ports)
            try:
                return _Binding(self._bind(inputs, inquiry), infos, data)
            except (ConfigError, ModelError) as error:
                may_merge = inquiry is not None and len(inquiry.questions) > 1 and not sample.merges
                if (
                    not may_merge
                    or varying_size_error(error)
                    or isinstance(error, NotConstantError)
                ):
                    raise
            sample.merges = True
            return attempt(choice)

        self._fixed_sizes.update(dim.name for name in data for dim in dims_in(declared[name]))
        batch = dims_in(*(shape[0] for shape in declared.values() if len(shape) > 1))
        sizes = {dim: values[dim] for dim in values if isinstance(dim, Dim)}
        sample = Sample(tensors or {}, sizes, self._fixed_sizes, self._history, answers)
        return widest(attempt, sizes, batch, self._fixed_sizes)

    def __getattr__(self, name: str) -> Any:
        if name not in ("kernel", "prepared", "_network"):
            raise AttributeError(name)
        with self._lock:
            return getattr(self._general(), name)

    def _general(self) -> BoundModel:
        """A binding in which every open size varies."""

        def is_general(binding: _Binding) -> bool:
            pairs = ((x.shape, self._ports[name].shape) for name, x in binding.infos.items())
            sizes = (
                pair for ours, theirs in pairs if theirs for pair in zip(ours, theirs, strict=True)
            )
            is_whole = isinstance(binding.model, BoundModel) and not binding.settings
            return is_whole and all(dims_in(a) or isinstance(b, int) for a, b in sizes)

        ranked = all(port.shape is not None for port in self._ports.values())
        for likely in _LIKELY_SIZES if ranked else ():
            if not any(map(is_general, self._bindings)):
                shapes = {
                    name: tuple(
                        x if isinstance(x, int) else likely if isinstance(x, str) else largest(x)
                        for x in port.shape or ()
                    )
                    for name, port in self._ports.items()
                }
                with suppress(ConfigError, ModelError, PackError):
                    self._keep(self._new_binding(shapes, {}, None, {}))
            for binding in filter(is_general, self._bindings):
                return binding.model  # type: ignore[return-value]
        ports = (x for x in self._ports.values() if x.is_open or dims_in(x.shape))
        cause = self._refusal or open_shape(next(ports))
        raise ModelError(f"no one kernel serves all of this model's sizes: {cause}")

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced("open model", *self._origin)

    def __repr__(self) -> str:
        return f"<BoundModel {listing(self.inputs)} -> {listing(self.outputs)}, with open sizes>"


def _bytes_of(view: TensorView) -> bytes:
    return bytes((view.array if view.context is None else view.array.get()).tobytes())

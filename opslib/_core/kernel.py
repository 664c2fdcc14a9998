"""The contract of a configured kernel, and the parts of it that no backend needs to rewrite."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from opslib._errors import PackError
from .arrays import Array, aligned_empty, aligned_zeros
from .operator import Infos, Operator, name_of
from .pack import Entry, Immutable, Prepared, Snapshot, TensorPack, TensorView, serial_numbers
from .pack_checks import Signature, dense_copy
from .sizes import Dim
from .tensor_info import TensorInfo, info_at, is_strided, layout_of, set_fields
from .window import Window

Pack = Mapping[str, Any]

_MAX_CALLS_PER_PACK = 256


class LayerRun(NamedTuple):
    """A part of a graph's run, which is done when ``run`` returns."""

    name: str
    algorithm: str
    flops: int
    nbytes: int
    run: Callable[[], object]


def remember(calls: dict[Hashable, Any], key: Hashable, call: object) -> None:
    """TensorPacks never change, so the last one of a run can record that it passed the checks."""
    if len(calls) >= _MAX_CALLS_PER_PACK:
        calls.clear()
    calls[key] = call


def host_tensor(info: TensorInfo) -> Array:
    if not is_strided(info):
        return aligned_empty(info.shape, info.dtype)
    before, nbytes = layout_of(info).span
    memory = aligned_zeros((nbytes,), "uint8")
    return np.ndarray(info.shape, info.dtype, memory, before, info.strides)


class Kernel(Immutable, ABC):
    """An operator compiled for given tensor infos. It holds no tensor, weight or scratch."""

    __slots__ = (
        "__weakref__",
        "_serial",
        "_signature",
        "algorithm",
        "dims",
        "in_place",
        "infos",
        "inputs",
        "op",
        "outputs",
        "target",
        "window",
        "workspace_size",
    )

    op: Operator
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    infos: Mapping[str, TensorInfo]
    dims: tuple[Dim, ...]
    in_place: tuple[tuple[str, str], ...]
    window: Window
    workspace_size: int
    algorithm: str
    target: str
    _serial: int
    _signature: Signature

    def __init__(
        self,
        op: Operator,
        infos: Infos,
        *,
        in_place: tuple[tuple[str, str], ...],
        window: Window,
        workspace_size: int,
        algorithm: str,
        target: str,
        context: int | None = None,
    ) -> None:
        outputs = op._slots.outputs
        set_fields(
            self,
            op=op,
            inputs=tuple(slot for slot in infos if slot not in outputs),
            outputs=outputs,
            infos=MappingProxyType(infos),
            in_place=in_place,
            window=window,
            workspace_size=workspace_size,
            algorithm=algorithm,
            target=target,
            _serial=next(serial_numbers),
            _signature=Signature(name_of(op), infos, outputs, in_place, workspace_size, context),
        )
        set_fields(self, dims=self._signature.dims)

    @abstractmethod
    def run_op(self, *packs: Pack, window: Window | None = None) -> Any:
        """Checks the packs, then writes the outputs; only those of ``window`` if it is given."""

    @abstractmethod
    def __call__(self, /, *packs: Pack, **inputs: Any) -> Any:
        """Allocates the outputs, runs, and returns the one output or a tuple of them.

        Unlike `run_op`, this copies inputs that should be dense and are not.
        """

    def _results(self, packs: tuple[Pack, ...], tensors: dict[str, Any]) -> tuple[Any, ...]:
        """As a call, but always gives a tuple, and takes slots of any name."""
        return self._call(self._signature.merge((*packs, tensors)), None)

    def _call(
        self,
        entries: dict[str, Entry],
        allocate: Callable[[TensorInfo], Any] | None,
        **options: Any,
    ) -> tuple[Any, ...]:
        tensors: dict[str, Any] = dict(entries)
        for slot in self.inputs:
            if isinstance(view := entries.get(slot), TensorView) and self._signature.needs_copy(
                slot, view
            ):
                tensors[slot] = self._made_dense(view)
        results, sizes = [], self._signature.sizes(entries)
        for slot in self.outputs:
            if slot not in tensors:
                tensors[slot] = (allocate or host_tensor)(info_at(self.infos[slot], sizes))
            given = tensors[slot]
            results.append(given.array if isinstance(given, TensorView) else given)
        self.run_op(tensors, **options)
        return tuple(results)

    def _made_dense(self, view: TensorView) -> Any:
        return dense_copy(view)

    def prepare(self, /, **constants: Any) -> TensorPack:
        """Snapshots of constant inputs in this kernel's layout, as a pack that the caller owns."""
        tensors = self._signature.constants(constants, self._made_dense)
        snapshot = self._snapshot(tensors)
        snapshot = replace(snapshot, originals=self._originals(tensors, snapshot))
        return TensorPack({slot: Prepared(slot, self.infos[slot], snapshot) for slot in tensors})

    def _originals(
        self, constants: dict[str, TensorView], snapshot: Snapshot
    ) -> Mapping[str, Array] | None:
        """What a prepared pack keeps, so that it can be pickled or laid out anew."""
        return None

    def _converted(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        """Repacks constants that were prepared for another kernel. The pack caches the result."""
        prepared = {slot: entry for slot, entry in entries.items() if isinstance(entry, Prepared)}
        foreign = set(filter(self._converts, {entry.snapshot for entry in prepared.values()}))
        converted: dict[Snapshot, Snapshot] = {}
        result = dict(entries)
        for slot, entry in prepared.items():
            if (snapshot := entry.snapshot) in foreign:
                self._signature.check_prepared(slot, entry)
                if snapshot not in converted:
                    converted[snapshot] = self._conversion_of(snapshot)
                result[slot] = replace(entry, snapshot=converted[snapshot])
        return result

    def _converts(self, snapshot: Snapshot) -> bool:
        return not snapshot.layout

    def _conversion_of(self, snapshot: Snapshot) -> Snapshot:
        layout = self._layout_of(snapshot.slots)
        if layout not in snapshot.conversions:
            made = self._snapshot(self._signature.constants(self._laid_out(snapshot)))
            snapshot.conversions.setdefault(layout, replace(made, originals=snapshot.originals))
        return snapshot.conversions[layout]

    def _laid_out(self, snapshot: Snapshot) -> dict[str, Array]:
        """A snapshot's originals, which are dense, at the strides of their slots."""
        originals = snapshot.own_originals()
        for slot in self._signature.strided.intersection(originals):
            original, originals[slot] = originals[slot], host_tensor(self.infos[slot])
            originals[slot][...] = original
        return originals

    @abstractmethod
    def _layout_of(self, slots: frozenset[str]) -> str: ...

    @abstractmethod
    def _origins(self, slot_tags: Mapping[str, str]) -> list[str]:
        """A tag for each buffer in a snapshot of these slots. Equal tags mean equal bytes."""

    @abstractmethod
    def _snapshot(self, constants: dict[str, TensorView]) -> Snapshot: ...

    def _layers(self, prepared: TensorPack, arrays: Pack) -> list[LayerRun]:
        """A run of a graph on host arrays, in parts that can be timed one by one."""
        raise NotImplementedError

    def _checked_window(self, window: object) -> Window:
        if isinstance(window, Window) and window.stop <= self.window.stop:
            return window
        raise PackError(
            f"{name_of(self.op)}: window must be a part of {self.window}, got {window!r}; "
            "take it from kernel.window.split"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a device's kernel cannot be pickled; pickle its op and infos instead")

    def __copy__(self) -> "Kernel":
        return self

    def __deepcopy__(self, memo: object) -> "Kernel":
        return self

    def __repr__(self) -> str:
        def shown(slots: tuple[str, ...]) -> str:
            first = [f"{s}={self.infos[s].dtype}{list(self.infos[s].shape)}" for s in slots[:4]]
            return ", ".join(first) + (", ..." if len(slots) > 4 else "")

        return (
            f"<Kernel {self.op}: {shown(self.inputs)} -> {shown(self.outputs)}; "
            f"{self.algorithm} on {self.target}>"
        )

"""Tensor packs, and the prepared constants that may stand in them."""

import itertools
import sys
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple, NoReturn

import numpy as np

from opslib._errors import PackError
from opslib._pickling import Pickled, reduced
from .arguments import ExpectedError
from .arrays import Array, address_of, as_array, is_device_array, is_device_buffer
from .layouts import Layout
from .tensor_info import UINT8, DType, TensorInfo, layout_of, set_fields
from .torch_memory import is_torch_tensor, owner_of, require_storage

# Unlike an id, a serial number is never used twice, so it can key a cache without a reference.
serial_numbers = itertools.count()


class Immutable:
    __slots__ = ()

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"a {type(self).__name__} is immutable")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a {type(self).__name__} is immutable")


class TensorView(NamedTuple):
    """What a pack reads from a tensor, once."""

    # A NumPy array, or a pyopencl Array.
    array: Any
    # Two tensors overlap only if they are in one allocation: 0 for all of the host's memory.
    allocation: int
    address: int
    nbytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    contiguous: bool
    aligned: bool
    writable: bool
    # On a device only: the handle of the context, the buffer, and the offset into it.
    context: int | None = None
    memory: Any = None
    offset: int = 0
    # The PyTorch tensor whose memory this is.
    torch_tensor: Any = None
    # Whether it is a bare OpenCL buffer, seen as bytes until its slot gives it a shape and a type.
    is_raw: bool = False

    @property
    def is_dense(self) -> bool:
        return self.contiguous and self.aligned

    @property
    def layout(self) -> Layout:
        return Layout(self.shape, self.strides, self.dtype.itemsize)

    @property
    def span(self) -> tuple[int, int]:
        """See `Layout.span`."""
        return (0, self.nbytes) if self.contiguous else self.layout.span

    @staticmethod
    def on_host(array: Array) -> "TensorView":
        flags = array.flags
        return TensorView(
            *(array, 0, address_of(array), array.nbytes, array.shape, array.strides, array.dtype),
            *(flags.c_contiguous, flags.aligned, flags.writeable),
        )

    @staticmethod
    def on_device(array: Any) -> "TensorView":
        opencl = sys.modules["pyopencl"]
        memory = root = array.base_data
        address, writable = array.offset, True
        if isinstance(memory, opencl.MemoryObjectHolder):
            parent = memory.get_info(opencl.mem_info.ASSOCIATED_MEMOBJECT)
            root = memory if parent is None else parent
            address += memory.get_info(opencl.mem_info.OFFSET)
            writable = not memory.get_info(opencl.mem_info.FLAGS) & opencl.mem_flags.READ_ONLY
        elif memory is not None:
            raise ExpectedError("a pyopencl Array in a buffer, not in shared virtual memory")
        size = memory.get_info(opencl.mem_info.SIZE) if memory is not None else 0
        contiguous = array.flags.c_contiguous or array.size == 0
        strides = tuple(map(int, array.strides))
        before, nbytes = Layout(array.shape, strides, array.dtype.itemsize).span
        if array.size and not 0 <= array.offset - before <= size - nbytes:
            raise ExpectedError("a pyopencl Array that lies within its buffer")
        return TensorView(
            *(array, -1 if root is None else root.int_ptr, address, int(array.nbytes)),
            *(array.shape, strides, array.dtype, contiguous),
            array.offset % array.dtype.alignment == 0,
            *(writable, array.context.int_ptr, memory, array.offset),
        )


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The result of one `Kernel.prepare`: buffers in a kernel's layout, and a tag naming it."""

    slots: frozenset[str]
    layout: str
    buffers: tuple[TensorView, ...]
    # What a pickle holds. A layout serves one kind of CPU and one release; these serve any.
    originals: Mapping[str, Array] | None = None
    # Kernels of one family differ only in shapes and threads, so each takes the others' constants.
    family: object = None
    # Copies repacked for other kernels, by layout. An unpickled snapshot has only these.
    conversions: dict[str, "Snapshot"] = field(default_factory=dict)

    def own_originals(self) -> dict[str, Array]:
        """Picks out this snapshot's slots, since those of a model share one mapping."""
        if self.originals is None:
            raise TypeError("constants on a device cannot be pickled; prepare them in each process")
        return {slot: self.originals[slot] for slot in sorted(self.slots)}

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced("snapshot", self.own_originals())

    def __deepcopy__(self, memo: object) -> "Snapshot":
        return self


def unprepared(originals: Mapping[str, Array]) -> Snapshot:
    return Snapshot(frozenset(originals), "", (), originals)


@dataclass(frozen=True, eq=False, repr=False)
class Prepared:
    """One slot's share of a snapshot. Opaque to users."""

    slot: str
    info: TensorInfo
    snapshot: Snapshot

    def __repr__(self) -> str:
        return f"<prepared {self.info.dtype}{list(self.info.shape)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced("prepared slot", self.slot, self.info, self.snapshot)


Entry = TensorView | Prepared


def view_in_buffer(buffer: Any, info: TensorInfo) -> TensorView:
    """A tensor whose lowest byte is the first of an OpenCL buffer."""
    place = {"data": buffer, "offset": layout_of(info).span[0], "strides": info.strides}
    array = import_module("pyopencl.array").Array(buffer.context, info.shape, info.dtype, **place)
    return TensorView.on_device(array)


def read_entry(owner: str, slot: object, tensor: Any) -> Entry:
    if not isinstance(slot, str):
        raise PackError(f"{owner}: slot names must be strings, got {slot!r}")
    if isinstance(tensor, Prepared | TensorView):
        return tensor
    try:
        if is_device_array(tensor):
            return TensorView.on_device(tensor)
        if is_device_buffer(tensor):
            return view_in_buffer(tensor, TensorInfo((tensor.size,), UINT8))._replace(is_raw=True)
        view = TensorView.on_host(as_array(tensor))
        if not is_torch_tensor(source := owner_of(tensor)):
            return view
        require_storage(view.array, source)
        return view._replace(torch_tensor=source)
    except ExpectedError as error:
        got = type(tensor).__name__
        raise PackError(f"{owner}: slot {slot!r} must hold {error}, got {got}") from None


class TensorPack(Immutable, Pickled, Mapping[str, Any]):
    """An immutable mapping from slot name to tensor, which keeps its tensors alive.

    Addresses and metadata are read here, once, unless the memory is PyTorch's. The tensors'
    contents are free to change.
    """

    __slots__ = ("__weakref__", "_calls", "_entries", "_movable", "_pins", "_serial", "_tensors")

    _tensors: dict[str, Any]
    _entries: dict[str, Entry]
    # By slot, the PyTorch tensors, whose entries may have become stale.
    _movable: dict[str, Any]
    # NumPy refuses to resize an array that is weakly referenced, even with `refcheck=False`.
    _pins: list[object]
    _serial: int
    # Runs that have passed their checks. They live here, since a kernel holds no address.
    _calls: dict[Hashable, Any]

    def __init__(
        self, mapping: Mapping[str, Any] | Iterable[tuple[str, Any]] = (), /, **tensors: Any
    ) -> None:
        try:
            merged = None if isinstance(mapping, np.ndarray) else dict(mapping)
        except (TypeError, ValueError):
            merged = None
        if merged is None:
            got = type(mapping).__name__
            raise PackError(f"TensorPack: expected a mapping or slot=tensor arguments, got {got}")
        if repeated := merged.keys() & tensors.keys():
            raise PackError(f"TensorPack: slot {min(repeated)!r} is given twice; give it once")
        merged |= tensors
        entries = {slot: read_entry("TensorPack", slot, value) for slot, value in merged.items()}
        owners = {slot: owner_of(tensor) for slot, tensor in merged.items()}
        set_fields(
            self,
            _tensors=merged,
            _entries=entries,
            _movable={slot: x for slot, x in owners.items() if is_torch_tensor(x)},
            _pins=[weakref.ref(x) for x in owners.values() if isinstance(x, np.ndarray)],
            _serial=next(serial_numbers),
            _calls={},
        )

    def _current_entries(self, owner: str) -> dict[str, Entry]:
        return self._entries | {slot: read_entry(owner, slot, self[slot]) for slot in self._movable}

    def __getitem__(self, slot: str) -> Any:
        return self._tensors[slot]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __eq__(self, other: object) -> bool:
        """Packs are equal when they hold the very same tensors, whatever their contents."""
        if not isinstance(other, Mapping):
            return NotImplemented
        return self.keys() == other.keys() and all(self[slot] is other[slot] for slot in self)

    def __hash__(self) -> int:
        return hash(frozenset((slot, id(tensor)) for slot, tensor in self.items()))

    def _constructor_arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        # A copy has other addresses, so it must read them afresh.
        return (self._tensors,), {}

    def __repr__(self) -> str:
        def shown(entry: Entry) -> str:
            if isinstance(entry, Prepared):
                return repr(entry)
            return f"{entry.dtype}{list(entry.shape)}"

        slots = ", ".join(f"{slot}={shown(entry)}" for slot, entry in self._entries.items())
        return f"TensorPack({slots})"

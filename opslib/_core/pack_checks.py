"""The checks that stand between a caller's packs and code that trusts raw pointers."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from opslib._errors import PackError, listing, unknown_slot
from .arrays import aligned_copy
from .dims import Sizes, axes_of_dims, dims_of, shape_at
from .layouts import share_bytes
from .operator import Infos
from .pack import Entry, Prepared, Snapshot, TensorPack, TensorView, read_entry, view_in_buffer
from .sizes import Dim, dims_in, evaluated
from .tensor_info import UINT8, byte_strides, info_at, is_strided, layout_of
from .torch_memory import announce_write

WORKSPACE = "workspace"


def dense_copy(view: TensorView) -> Any:
    return view.array if view.context is not None else aligned_copy(view.array)


@dataclass(frozen=True)
class Signature:
    """What a kernel demands of its packs."""

    owner: str
    infos: Infos
    outputs: tuple[str, ...]
    in_place: tuple[tuple[str, str], ...]
    workspace_size: int
    # The handle of the OpenCL context whose arrays are accepted, besides the host's.
    context: int | None = None
    # Whether inputs may start at any byte.
    reads_unaligned: bool = False

    @cached_property
    def dims(self) -> tuple[Dim, ...]:
        return tuple(dims_of(self.infos))

    @cached_property
    def dim_axes(self) -> list[tuple[str, int, Dim]]:
        return axes_of_dims(self.infos)

    @cached_property
    def strided(self) -> frozenset[str]:
        return frozenset(slot for slot, info in self.infos.items() if is_strided(info))

    def sizes(self, entries: Mapping[str, Any]) -> Sizes:
        """Reads each Dim from the shapes of some tensors."""
        sizes: Sizes = {}
        sources: dict[Dim, str] = {}
        for slot, axis, dim in self.dim_axes:
            if (shape := getattr(entries.get(slot), "shape", None)) is None:
                continue
            if len(shape) != self.infos[slot].ndim:
                fault = f"must have shape {self.infos[slot].shape}, got {shape}"
                raise self._error(slot, fault, "reshape it, or configure a kernel for that shape")
            if not dim.min <= (size := shape[axis]) <= dim.max:
                fault = f"has {dim.name!r} = {size}, which must be from {dim.min} to {dim.max}"
                raise self._error(slot, fault, "configure a kernel for a wider range")
            if sizes.setdefault(dim, size) != size:
                fault = f"has {dim.name!r} = {size}, but {sources[dim]!r} has {sizes[dim]}"
                raise self._error(slot, fault, "one name is one size")
            sources.setdefault(dim, slot)
        if len(sizes) < len(self.dims):
            slot, _, dim = next(axis for axis in self.dim_axes if axis[2] not in sizes)
            raise self._error(slot, f"is needed to tell {dim.name!r}", "add it to a pack")
        return sizes

    @cached_property
    def _telling_axes(self) -> list[tuple[str, int, Dim]]:
        return [*{axis[2]: axis for axis in reversed(self.dim_axes)}.values()]

    def likely_sizes(self, tensors: Mapping[str, Any]) -> Sizes:
        """As `sizes`, but reads only one axis for each Dim, since a run checks them all."""
        sizes: Sizes = {}
        for slot, axis, dim in self._telling_axes:
            shape = getattr(tensors.get(slot), "shape", ())
            if len(shape) <= axis or not dim.min <= shape[axis] <= dim.max:
                return self.sizes(tensors)
            sizes[dim] = shape[axis]
        return sizes

    def needs_copy(self, slot: str, view: TensorView) -> bool:
        """Whether a call or `prepare` can put an input right by making it dense."""
        return not view.is_dense and slot not in self.strided

    def merge(self, packs: Iterable[object]) -> dict[str, Entry]:
        merged: dict[str, Entry] = {}
        for pack in packs:
            if isinstance(pack, TensorPack):
                entries = pack._current_entries(self.owner)
            elif isinstance(pack, Mapping):
                entries = {slot: read_entry(self.owner, slot, pack[slot]) for slot in pack}
            else:
                raise PackError(
                    f"{self.owner}: a pack must be a mapping from slot name to tensor, "
                    f"such as TensorPack(src=x), got {type(pack).__name__}"
                )
            for slot, entry in entries.items():
                if slot not in self.infos and slot != WORKSPACE:
                    raise PackError(unknown_slot(self.owner, slot, self.infos))
                if slot in merged:
                    raise self._error(slot, "is given twice", "keep it in one pack only")
                merged[slot] = entry
        views = ((s, x) for s, x in merged.items() if isinstance(x, TensorView))
        raw = {slot: view for slot, view in views if view.is_raw and slot != WORKSPACE}
        typed = {slot: entry for slot, entry in merged.items() if slot not in raw} if raw else {}
        return merged | {slot: self._typed(slot, view, typed) for slot, view in raw.items()}

    def _typed(self, slot: str, raw: TensorView, others: Mapping[str, Entry]) -> TensorView:
        """A bare buffer as its slot describes it. Other slots must tell any Dims."""
        info = self.infos[slot]
        if dims := dims_of({slot: info}):
            if untold := set(dims) - {dim for s, _, dim in self.dim_axes if s in others}:
                fault = f"is a bare buffer, which cannot tell {min(x.name for x in untold)!r}"
                raise self._error(slot, fault, "pass a pyopencl Array for one slot with that Dim")
            shaped = {name: x for name, x in self.infos.items() if name in others}
            info = info_at(info, replace(self, infos=shaped).sizes(others))
        if raw.nbytes < (needed := layout_of(info).span[1]):
            fault = f"must have at least {needed} bytes, got a buffer of {raw.nbytes}"
            raise self._error(slot, fault, "allocate more")
        return view_in_buffer(raw.memory, info)

    def check(self, entries: dict[str, Entry]) -> list[Snapshot]:
        """Checks the entries of a run that is about to start, and gives their snapshots."""
        if missing := [slot for slot in self.infos if slot not in entries]:
            raise PackError(f"{self.owner}: missing slot {listing(missing)}; add it to a pack")
        snapshots = self.check_present(entries, self.sizes(entries))
        for slot in (*self.outputs, WORKSPACE):
            if (tensor := getattr(entries.get(slot), "torch_tensor", None)) is not None:
                announce_write(tensor)
        return snapshots

    def check_present(self, entries: dict[str, Entry], sizes: Sizes) -> list[Snapshot]:
        tensors: dict[str, TensorView] = {}
        snapshots: list[Snapshot] = []
        for slot, entry in entries.items():
            if isinstance(entry, TensorView):
                self.check_tensor(slot, entry, sizes)
                tensors[slot] = entry
                continue
            self.check_prepared(slot, entry)
            if entry.snapshot not in snapshots:
                self._check_whole(entry.snapshot, entries)
                snapshots.append(entry.snapshot)
        self._check_overlaps(tensors)
        return snapshots

    def constants(
        self, pack: object, made_dense: Callable[[TensorView], Any] = dense_copy
    ) -> dict[str, TensorView]:
        """Raw inputs that are to be prepared, checked. Those that are not dense are copied."""
        views = {}
        for slot, entry in self.merge((pack,)).items():
            if slot in self.outputs or slot == WORKSPACE or isinstance(entry, Prepared):
                raise PackError(
                    f"{self.owner}: cannot prepare slot {slot!r}; that takes raw inputs"
                )
            if dims := dims_of({slot: self.infos[slot]}):
                fault = f"cannot be prepared, since {dims[0].name!r} varies"
                raise self._error(slot, fault, "pass it with each run")
            view: Entry = entry
            if self.needs_copy(slot, entry):
                view = read_entry(self.owner, slot, made_dense(entry))
            assert isinstance(view, TensorView)
            self.check_tensor(slot, view, {})
            views[slot] = view
        return views

    def check_tensor(self, slot: str, tensor: TensorView, sizes: Sizes) -> None:
        dtype = UINT8 if slot == WORKSPACE else self.infos[slot].dtype
        written = slot in self.outputs or slot == WORKSPACE
        if tensor.context not in (None, self.context):
            if self.context is None:
                raise self._error(slot, "is on an OpenCL device", "use opslib.cl, or its get()")
            remedy = "configure with cl.Backend(queue=...) on the array's own context"
            raise self._error(slot, "is in another OpenCL context", remedy)
        if tensor.dtype != dtype:
            if tensor.dtype.newbyteorder("=") == dtype:
                fault = f"must be in native byte order, got {tensor.dtype.str!r}"
            else:
                fault = f"must have dtype {dtype}, got {tensor.dtype}"
            raise self._error(slot, fault, f"convert it with astype({dtype.name!r})")
        if slot == WORKSPACE:
            if tensor.nbytes < self.workspace_size:
                fault = f"must have at least {self.workspace_size} bytes, got {tensor.nbytes}"
                raise self._error(slot, fault, "allocate kernel.workspace_size, or leave it out")
        elif tensor.shape != (shape := shape_at(self.infos[slot], sizes)):
            stated = self.infos[slot].shape
            values = ", ".join(f"{dim.name!r} = {sizes[dim]}" for dim in dims_in(stated))
            wanted = f"{stated}, which is {shape} for {values}" if values else shape
            fault = f"must have shape {wanted}, got {tensor.shape}"
            raise self._error(slot, fault, "reshape it, or configure a kernel for that shape")
        if slot in self.strided:
            strides = tuple(evaluated(x, sizes) for x in byte_strides(self.infos[slot]))
            axes = zip(tensor.shape, tensor.strides, strides, strict=True)
            if tensor.nbytes and any(size > 1 and got != step for size, got, step in axes):
                fault = f"must have strides {strides}, got {tensor.strides}"
                raise self._error(slot, fault, "pass a view like the one it was configured for")
        elif not tensor.contiguous:
            fault = f"must be C-contiguous, got strides {tensor.strides}"
            remedy = "pass a dense array" if written else "copy it with numpy.ascontiguousarray"
            raise self._error(slot, fault, remedy)
        if not tensor.aligned and (written or not self.reads_unaligned):
            fault = f"must be aligned to {dtype.alignment} bytes, got address {tensor.address:#x}"
            raise self._error(slot, fault, "pass a copy, or move it in its buffer")
        if written and not tensor.writable:
            remedy = "pass a writable array" + ", such as y[i, ...]" * (not tensor.shape)
            raise self._error(slot, "is written, but is read-only", remedy)

    def check_prepared(self, slot: str, entry: Prepared) -> None:
        if slot != entry.slot or slot in self.outputs or entry.info != self.infos[slot]:
            fault = f"holds a constant prepared as {entry.slot!r}, {entry.info}"
            raise self._error(slot, fault, "call prepare on this kernel")

    def _check_whole(self, snapshot: Snapshot, entries: dict[str, Entry]) -> None:
        for slot in snapshot.slots:
            entry = entries.get(slot)
            if not isinstance(entry, Prepared) or entry.snapshot is not snapshot:
                fault = f"was prepared together with {listing(sorted(snapshot.slots - {slot}))}"
                raise self._error(slot, fault, "pass all of them, or prepare them again")

    def _check_overlaps(self, tensors: dict[str, TensorView]) -> None:
        """Sweeps the tensors by address. Two may overlap only if both are read, or in place."""
        ranks = {slot: rank for rank, slot in enumerate((*self.outputs, WORKSPACE))}
        extents = ((slot, x, *x.span) for slot, x in tensors.items() if x.nbytes)
        spans = sorted((x.allocation, x.address - before, n, s) for s, x, before, n in extents)
        written: list[tuple[tuple[int, int], str]] = []
        read: list[tuple[tuple[int, int], str]] = []
        for allocation, address, nbytes, slot in spans:
            for earlier in (written, read) if slot in ranks else (written,):
                earlier[:] = [span for span in earlier if span[0] > (allocation, address)]
                for _, other in earlier:
                    target, source = sorted((slot, other), key=lambda s: ranks.get(s, len(ranks)))
                    self._check_meeting(source, target, tensors)
            (written if slot in ranks else read).append(((allocation, address + nbytes), slot))

    def _check_meeting(self, source: str, target: str, tensors: dict[str, TensorView]) -> None:
        first, second = tensors[source], tensors[target]
        distance, are_dense = second.address - first.address, first.contiguous and second.contiguous
        if not are_dense and not share_bytes(first.layout, second.layout, distance):
            return
        if (source, target) not in self.in_place:
            raise self._error(target, f"overlaps {source!r}", "give it memory of its own")
        if distance or first.nbytes != second.nbytes:
            remedy = "in place needs exactly the same bytes; otherwise keep them apart"
            raise self._error(target, f"partly overlaps {source!r}", remedy)

    def _error(self, slot: str, fault: str, remedy: str) -> PackError:
        return PackError(f"{self.owner}: slot {slot!r} {fault}; {remedy}")

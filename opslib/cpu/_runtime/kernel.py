"""A configured CPU kernel: from packs to one native call."""

import math
import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from opslib._core.arguments import refusal
from opslib._core.arrays import Array, address_of, aligned_empty
from opslib._core.dims import Sizes, shape_at
from opslib._core.kernel import Kernel, LayerRun, Pack, host_tensor, remember
from opslib._core.operator import Infos, Operator, name_of
from opslib._core.pack import Snapshot, TensorPack, TensorView
from opslib._core.pack_checks import WORKSPACE
from opslib._core.sizes import evaluated, varies
from opslib._core.tensor_info import UINT8, TensorInfo, info_at, is_strided, set_fields
from opslib._core.torch_memory import announce_write, state_of
from opslib._core.window import Window
from opslib._errors import PackError
from opslib._lowering.planning.schedules import Kept, Schedule, Schedules
from opslib._pickling import reduced
from .._plan import CpuPlan
from .fresh_packs import REFUSED, Template, suits_a_template
from .loader import Run, runtime
from .originals import Originals
from .program import Executable, Program, Words, address_in, prepared_buffers
from .scheduler import ALL, SHARED

# The size of some memory, its address, and the array that owns it.
_Block = tuple[int, int, object]


class _ThreadScratch(threading.local):
    """The workspace of runs that bring none: one for each calling thread, for all kernels."""

    # One value, which an interrupt cannot leave half set.
    block: _Block = 0, 0, None

    def reserve(self, nbytes: int) -> _Block:
        """A run must hold the result until it is done.

        A signal handler's run may replace the block, and Python's exit drops a daemon thread's.
        """
        if nbytes > (block := self.block)[0]:
            memory = aligned_empty((nbytes,), UINT8)
            self.block = block = nbytes, address_of(memory), memory
        return block


_thread_scratch = _ThreadScratch()


class _Watch(NamedTuple):
    """A PyTorch tensor in the packs of a remembered call, as it was when the call was checked."""

    position: int
    slot: str
    state: tuple[object, ...]
    is_written: bool


def _still_hold(watches: list[_Watch], packs: tuple[TensorPack, ...]) -> bool:
    for position, slot, state, is_written in watches:
        tensor = packs[position]._movable[slot]
        if state_of(tensor) != state:
            return False
        if is_written:
            announce_write(tensor)
    return True


# The native function, the address of its record or template, the caller's workspace or else the
# bytes of scratch to find, the tensors to watch, the program, and the owner of that address.
# Python unpacks a plain tuple faster than a named one.
_Call = tuple[Run, int, int, int, list[_Watch], Program, object]

# An output this small gains less from starting on a cache line than that costs to arrange.
_SMALL_OUTPUT_BYTES = 2**14
_LEAST_SCRATCH = 2**20


class CpuKernel(Kernel):
    __slots__ = (
        "_allocators",
        "_backend",
        "_calls",
        "_executable",
        "_family",
        "_programs",
        "_schedules",
    )

    _backend: object
    _executable: Executable
    _family: object
    _schedules: Schedules
    _programs: dict[Schedule, Program]
    _allocators: dict[str, Callable[[Sizes], Array]]
    # As a TensorPack's, for runs on dicts alone. Their templates keep no tensor alive.
    _calls: dict[Hashable, _Call]

    def __init__(
        self, op: Operator, infos: Infos, plan: CpuPlan, backend: object, pool: int = 0
    ) -> None:
        schedules = Schedules(plan, name_of(op), plan.target.name)
        super().__init__(
            op,
            infos,
            in_place=plan.in_place,
            window=Window(0, plan.units),
            workspace_size=schedules.whole.workspace_size,
            algorithm=plan.algorithm,
            target=plan.target.name,
        )
        executable = Executable(plan, range(len(plan.steps)), plan.target, pool)
        set_fields(self, _executable=executable, _schedules=schedules, _programs={})
        types = {slot: (info.dtype, info.quantization) for slot, info in infos.items()}
        set_fields(self, _backend=backend, _calls={}, _family=(self.target, types, op))
        set_fields(self, _allocators={slot: _allocator(infos[slot]) for slot in self.outputs})
        # The scheduler is compiled here, so that no run has to.
        runtime()

    def run_op(self, *packs: Any, window: Window | None = None) -> None:
        # The path of remembered packs is written out, since one more call would show in its cost.
        key: Hashable = self._serial
        keeper = self
        try:
            for pack in packs:
                if type(pack) is dict:
                    key = key, None
                else:
                    key, keeper = (key, pack._serial), pack
            call = keeper._calls[key]
        except (AttributeError, KeyError):
            call = None
        while True:
            if call is None or (call[4] and not _still_hold(call[4], packs)):
                # A mapping may make its tensors on demand; these must outlive the native call.
                _tensors, call = self._bind(packs, key)
            run, address, workspace, scratch_bytes, _, program, _owner = call
            if scratch_bytes:
                _, workspace, _memory = _thread_scratch.reserve(scratch_bytes)
            if window is None:
                result = run(address, workspace, 0, SHARED, packs)
            else:
                part = self._checked_window(window)
                result = run(address, workspace, part.start, part.stop, packs)
            if not result:
                return
            if result != REFUSED:
                raise program.error(result)
            call = None

    def __call__(self, /, *packs: Pack, **inputs: Any) -> Any:
        outputs = self._results(packs, inputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def _results(self, packs: tuple[Pack, ...], tensors: dict[str, Any]) -> tuple[Any, ...]:
        given, outputs, sizes = tensors.copy(), [], {}
        if self.dims:
            try:
                sizes = self._signature.likely_sizes(tensors)
            except PackError:
                return super()._results(packs, tensors)
        for slot, allocate in self._allocators.items():
            if slot not in tensors:
                given[slot] = allocate(sizes)
            elif type(tensors[slot]) is not np.ndarray:
                break
            outputs.append(given[slot])
        else:
            try:
                self.run_op(*packs, given)
                return tuple(outputs)
            except PackError:
                # Nothing was written. The general way copies strided inputs, or raises again.
                pass
        return super()._results(packs, tensors)

    def _bind(self, packs: tuple[Any, ...], key: Hashable) -> tuple[object, _Call]:
        watches = [
            _Watch(n, slot, state_of(tensor), slot not in self.inputs)
            for n, pack in enumerate(packs)
            if isinstance(pack, TensorPack)
            for slot, tensor in pack._movable.items()
        ]
        # Another thread may change a dict, and the template must describe what was checked.
        packs = tuple(pack.copy() if type(pack) is dict else pack for pack in packs)
        entries: dict[str, Any] = self._converted(self._signature.merge(packs))
        schedule, prepared = self._schedules.for_run(self._signature.check(entries))
        program, record = self._record(schedule, entries, prepared)
        workspace = entries[WORKSPACE].address if WORKSPACE in entries else 0
        needed = 0 if WORKSPACE in entries else schedule.used_workspace
        scratch_bytes = evaluated(needed, self._signature.sizes(entries))
        call = runtime().run, address_in(record), workspace, scratch_bytes, watches, program, record

        fixed = [pack for pack in packs if type(pack) is not dict]
        if not all(isinstance(pack, TensorPack) for pack in fixed):
            return entries, call
        fresh = {slot: x for pack in packs if type(pack) is dict for slot, x in pack.items()}
        if len(fixed) == len(packs):
            remember((self, *fixed)[-1]._calls, key, call)
        elif not watches and suits_a_template(self._signature, entries, fresh):
            views = {slot: x for slot, x in entries.items() if isinstance(x, TensorView)}
            places = program.places({kept.buffer for kept in prepared})
            if varies(needed):
                # Memory that no run touches costs nothing, and spares larger runs this slow way.
                scratch_bytes = min(max(2 * scratch_bytes, _LEAST_SCRATCH), schedule.workspace_size)
            unfilled, scratch = program.unfilled(record), (needed, scratch_bytes)
            template = Template(self._signature, views, fresh, unfilled, places, scratch)
            run = runtime().run_fresh
            later: _Call = run, template.address, 0, scratch_bytes, [], program, template
            remember((self, *fixed)[-1]._calls, key, later)
        return entries, call

    def _read_unaligned(self) -> None:
        """No load assumes any alignment, so a caller within opslib may waive that rule."""
        set_fields(self, _signature=replace(self._signature, reads_unaligned=True))

    def _run_alone(self, packs: tuple[Pack, ...], workspace_size: int) -> None:
        """Runs on the calling thread. Prepared constants may allow a smaller workspace."""
        signature = replace(self._signature, workspace_size=workspace_size)
        entries: dict[str, Any] = self._converted(signature.merge(packs))
        schedule, prepared = self._schedules.for_run(signature.check(entries))
        program, record = self._record(schedule, entries, prepared)
        workspace = entries[WORKSPACE].address if WORKSPACE in entries else 0
        program.run(record, workspace, ALL)

    def _record(
        self, schedule: Schedule, entries: dict[str, Any], prepared: list[Kept]
    ) -> tuple[Program, Words]:
        program = self._program(schedule)
        return program, program.call(
            {slot: view.address for slot, view in entries.items() if isinstance(view, TensorView)},
            {kept: entries[slot].snapshot.buffers[n].address for kept, slot, n in prepared},
            self._signature.sizes(entries),
        )

    def _layers(self, prepared: TensorPack, arrays: Pack) -> list[LayerRun]:
        entries = self._converted(self._signature.merge((prepared, arrays)))
        schedule, kept = self._schedules.for_run(self._signature.check(entries))
        workspace = aligned_empty(
            (evaluated(schedule.used_workspace, self._signature.sizes(entries)),), UINT8
        )

        def bind(part: Schedule) -> Callable[[], object]:
            (program, record), address = self._record(part, entries, kept), address_of(workspace)
            return lambda alive=(self, workspace, entries): program.run(record, address)  # type: ignore[misc]

        return self._schedules.by_layer(schedule, bind)

    def _program(self, schedule: Schedule) -> Program:
        if schedule not in self._programs:
            self._programs.setdefault(schedule, Program(self._executable, schedule, self.dims))
        return self._programs[schedule]

    def _converts(self, snapshot: Snapshot) -> bool:
        # A cost model picks the layout, so a user cannot know which shapes share one.
        if snapshot.family == self._family:
            return snapshot.layout != self._layout_of(snapshot.slots)
        return super()._converts(snapshot)

    def _layout_of(self, slots: frozenset[str]) -> str:
        return self._schedules.preparation(slots).layout

    def _origins(self, slot_tags: Mapping[str, str]) -> list[str]:
        return self._schedules.origins(slot_tags)

    def _snapshot(self, constants: dict[str, TensorView]) -> Snapshot:
        preparation = self._schedules.preparation(frozenset(constants))
        buffers = tuple(prepared_buffers(self._executable, preparation, constants).values())
        return Snapshot(frozenset(constants), preparation.layout, buffers, family=self._family)

    def _originals(self, constants: dict[str, TensorView], snapshot: Snapshot) -> Originals:
        kept = self._schedules.preparation(snapshot.slots).folding.kept
        buffers = dict(zip(kept, snapshot.buffers, strict=True))
        return Originals(self._executable.plan, buffers, constants)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced("cpu kernel", self._backend, self.op, dict(self.infos))


def _allocator(info: TensorInfo) -> Callable[[Sizes], Array]:
    shape, dtype, is_fixed = info.shape, info.dtype, not varies(info.shape)

    def allocate(sizes: Sizes) -> Array:
        own = shape if is_fixed else shape_at(info, sizes)
        is_small = math.prod(own) * dtype.itemsize <= _SMALL_OUTPUT_BYTES
        return (np.empty if is_small else aligned_empty)(own, dtype)

    if is_strided(info):
        return lambda sizes: host_tensor(info_at(info, sizes))
    if is_fixed and info.nbytes <= _SMALL_OUTPUT_BYTES:
        return lambda sizes: np.empty(shape, dtype)
    return allocate


def reconfigured(backend: Any, op: Operator, infos: Infos) -> Kernel:
    kernel: Kernel = backend.configure(op, **infos)
    return kernel


def on_cpu(owner: str, kernel: object) -> CpuKernel:
    if not isinstance(kernel, CpuKernel):
        raise refusal(
            owner, "kernel", "a kernel of opslib.cpu, such as a bound model's .kernel", kernel
        )
    return kernel

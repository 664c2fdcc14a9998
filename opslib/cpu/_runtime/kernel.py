"""A configured CPU kernel: from packs to one native call."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

from opslib._core.arguments import refusal
from opslib._core.arrays import address_of, aligned_copy, aligned_empty
from opslib._core.kernel import Kernel, LayerRun, Pack
from opslib._core.operator import Infos, Operator, name_of
from opslib._core.pack import Snapshot, TensorPack, TensorView
from opslib._core.pack_checks import WORKSPACE
from opslib._core.tensor_info import UINT8, set_fields
from opslib._core.torch_memory import announce_write, state_of
from opslib._core.window import Window
from opslib._lowering.planning.schedules import Kept, Schedule, Schedules
from opslib._pickling import reduced
from .._plan import CpuPlan
from .loader import runtime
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


# The program, its call record and the address of that, the caller's workspace or else the bytes of
# scratch to find, and the tensors to watch. Python unpacks a plain tuple faster than a named one.
_Call = tuple[Program, Words, int, int, int, list[_Watch]]


class CpuKernel(Kernel):
    __slots__ = ("_backend", "_executable", "_family", "_programs", "_run", "_schedules")

    _backend: object
    _executable: Executable
    _family: object
    _schedules: Schedules
    _programs: dict[Schedule, Program]
    _run: Callable[[int, int, int, int], int]

    def __init__(self, op: Operator, infos: Infos, plan: CpuPlan, backend: object) -> None:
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
        executable = Executable(plan, range(len(plan.steps)), plan.target)
        set_fields(self, _executable=executable, _schedules=schedules, _programs={})
        types = {slot: (info.dtype, info.quantization) for slot, info in infos.items()}
        set_fields(self, _backend=backend, _run=runtime().run, _family=(self.target, types, op))

    def run_op(self, *packs: Any, window: Window | None = None) -> None:
        # The path of remembered packs is written out, since one more call would show in its cost.
        key: Hashable = self._serial
        try:
            for pack in packs:
                key = key, pack._serial
            call = pack._calls[key]
        except (AttributeError, KeyError, UnboundLocalError):
            call = None
        if call is None or (call[5] and not _still_hold(call[5], packs)):
            # A mapping may make its tensors on demand; these must outlive the native call.
            _tensors, call = self._bind(packs, key)
        program, _record, address, workspace, scratch_bytes, _ = call
        if scratch_bytes:
            _, workspace, _memory = _thread_scratch.reserve(scratch_bytes)
        if window is None:
            failed_step = self._run(address, workspace, 0, SHARED)
        elif part := self._checked_window(window):
            failed_step = self._run(address, workspace, part.start, part.stop)
        else:
            return
        if failed_step:
            raise program.error(failed_step)

    def _bind(self, packs: tuple[Any, ...], key: Hashable) -> tuple[object, _Call]:
        watches = [
            _Watch(n, slot, state_of(tensor), slot not in self.inputs)
            for n, pack in enumerate(packs)
            if isinstance(pack, TensorPack)
            for slot, tensor in pack._movable.items()
        ]
        entries: dict[str, Any] = self._converted(self._signature.merge(packs))
        schedule, prepared = self._schedules.for_run(self._signature.check(entries))
        program, record = self._record(schedule, entries, prepared)
        if WORKSPACE in entries:
            call = program, record, address_in(record), entries[WORKSPACE].address, 0, watches
        else:
            call = program, record, address_in(record), 0, schedule.workspace_size, watches
        self._remember(packs, key, call)
        return entries, call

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
        )

    def _layers(self, prepared: TensorPack, arrays: Pack) -> list[LayerRun]:
        entries = self._converted(self._signature.merge((prepared, arrays)))
        schedule, kept = self._schedules.for_run(self._signature.check(entries))
        workspace = aligned_empty((schedule.workspace_size,), UINT8)

        def bind(part: Schedule) -> Callable[[], object]:
            (program, record), address = self._record(part, entries, kept), address_of(workspace)
            return lambda alive=(self, workspace, entries): program.run(record, address)  # type: ignore[misc]

        return self._schedules.by_layer(schedule, bind)

    def _program(self, schedule: Schedule) -> Program:
        if schedule not in self._programs:
            self._programs.setdefault(schedule, Program(self._executable, schedule))
        return self._programs[schedule]

    def _converts(self, snapshot: Snapshot) -> bool:
        # A cost model picks the layout, so a user cannot know which shapes share one.
        if snapshot.family == self._family:
            return snapshot.layout != self._layout_of(snapshot.slots)
        return super()._converts(snapshot)

    def _layout_of(self, slots: frozenset[str]) -> str:
        return self._schedules.preparation(slots).layout

    def _snapshot(self, constants: dict[str, TensorView]) -> Snapshot:
        preparation = self._schedules.preparation(frozenset(constants))
        buffers = tuple(prepared_buffers(self._executable, preparation, constants).values())
        originals = {slot: aligned_copy(view.array) for slot, view in constants.items()}
        return Snapshot(frozenset(constants), preparation.layout, buffers, originals, self._family)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced("cpu kernel", self._backend, self.op, dict(self.infos))


def reconfigured(backend: Any, op: Operator, infos: Infos) -> Kernel:
    kernel: Kernel = backend.configure(op, **infos)
    return kernel


def on_cpu(owner: str, kernel: object) -> CpuKernel:
    if not isinstance(kernel, CpuKernel):
        raise refusal(
            owner, "kernel", "a kernel of opslib.cpu, such as a bound model's .kernel", kernel
        )
    return kernel

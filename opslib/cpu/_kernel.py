"""A configured CPU kernel: from packs to one native call."""

import ctypes
import threading
from collections.abc import Callable, Hashable
from typing import Any

from .._arrays import address_of, aligned_empty
from .._kernel import Kernel, LayerRun, Pack
from .._lowering.prepared import Kept, Schedule, Schedules
from .._operator import Infos, Operator, name_of
from .._pack import Snapshot, TensorPack, TensorView
from .._pack_checks import WORKSPACE
from .._tensor_info import UINT8, set_fields
from .._window import Window
from ._program import Executable, Program, Words, address_in
from ._runtime import runtime
from ._step import CpuPlan

# As the end of a window: all units, on the calling thread or shared among the threads.
_ALL, _SHARED = 2**62, -1


class _ThreadScratch(threading.local):
    """The workspace of runs that bring none: one for each calling thread, for all kernels."""

    nbytes = 0
    address = 0

    def reserve(self, nbytes: int) -> int:
        if nbytes > self.nbytes:
            self.memory = aligned_empty((nbytes,), UINT8)
            self.address, self.nbytes = address_of(self.memory), nbytes
        return self.address


_thread_scratch = _ThreadScratch()


# The call record, its address, and the caller's workspace or else the bytes of scratch to find.
# A plain tuple, which Python unpacks faster than a named one.
_Call = tuple[Words, int, int, int]


class CpuKernel(Kernel):
    __slots__ = ("_executable", "_programs", "_run", "_schedules")

    _executable: Executable
    _schedules: Schedules
    _programs: dict[Schedule, Program]
    _run: Callable[[int, int, int, int], None]

    def __init__(self, op: Operator, infos: Infos, plan: CpuPlan) -> None:
        schedules, working = Schedules(plan, name_of(op), plan.target.name), plan.working_steps
        # Each part of a window packs raw weights for itself; any other barrier leaves one unit.
        units = working[0].units if len(working) == 1 else min(len(working), 1)
        super().__init__(
            op,
            infos,
            window=Window(0, units),
            workspace_size=schedules.whole.workspace_size,
            algorithm=plan.algorithm,
            target=plan.target.name,
        )
        set_fields(self, _executable=Executable(plan), _schedules=schedules, _programs={})
        set_fields(self, _run=runtime().run)

    def run_op(self, *packs: Any, window: Window | None = None) -> None:
        # The path of remembered packs is written out, since one more call would show in its cost.
        key: Hashable = self._serial
        try:
            for pack in packs:
                key = key, pack._serial
            call = pack._calls[key]
        except (AttributeError, KeyError, UnboundLocalError):
            call = None
        if call is None:
            # A mapping may make its tensors on demand; these must outlive the native call.
            _tensors, call = self._bind(packs, key)
        _record, address, workspace, scratch_bytes = call
        if scratch_bytes:
            workspace = _thread_scratch.reserve(scratch_bytes)
        if window is None:
            self._run(address, workspace, 0, _SHARED)
        elif part := self._checked_window(window):
            self._run(address, workspace, part.start, _ALL if part == self.window else part.stop)

    def _bind(self, packs: tuple[Pack, ...], key: Hashable) -> tuple[object, _Call]:
        entries: dict[str, Any] = self._signature.merge(packs)
        schedule, prepared = self._schedules.for_run(self._signature.check(entries))
        record = self._record(schedule, entries, prepared)
        if WORKSPACE in entries:
            call = record, address_in(record), entries[WORKSPACE].address, 0
        else:
            call = record, address_in(record), 0, schedule.workspace_size
        self._remember(packs, key, call)
        return entries, call

    def _record(self, schedule: Schedule, entries: dict[str, Any], prepared: list[Kept]) -> Words:
        return self._program(schedule).call(
            {slot: view.address for slot, view in entries.items() if isinstance(view, TensorView)},
            {kept: entries[slot].snapshot.buffers[n].address for kept, slot, n in prepared},
        )

    def _layers(self, prepared: TensorPack, arrays: Pack) -> list[LayerRun]:
        entries = self._signature.merge((prepared, arrays))
        schedule, kept = self._schedules.for_run(self._signature.check(entries))
        workspace = aligned_empty((schedule.workspace_size,), UINT8)

        def bind(part: Schedule) -> Callable[[], object]:
            record = self._record(part, entries, kept)
            arguments = address_in(record), address_of(workspace), 0, _SHARED
            return lambda alive=(record, workspace, entries): self._run(*arguments)  # type: ignore[misc]

        return self._schedules.by_layer(schedule, bind)

    def _program(self, schedule: Schedule) -> Program:
        if schedule not in self._programs:
            self._programs.setdefault(schedule, Program(self._executable, schedule))
        return self._programs[schedule]

    def _snapshot(self, constants: dict[str, TensorView]) -> Snapshot:
        kept, schedule, layout = self._schedules.preparation(frozenset(constants))
        copies = {b: TensorView.on_host(aligned_empty((b.nbytes,), UINT8)) for b in kept}
        for buffer, copy in copies.items():
            if buffer.slot is not None:
                ctypes.memmove(copy.address, constants[buffer.slot].address, buffer.nbytes)
        record = self._program(schedule).call(
            {slot: tensor.address for slot, tensor in constants.items()},
            {buffer: copy.address for buffer, copy in copies.items()},
        )
        workspace = aligned_empty((schedule.workspace_size,), UINT8)
        self._run(address_in(record), address_of(workspace), 0, _SHARED)
        return Snapshot(frozenset(constants), layout, tuple(copies.values()))

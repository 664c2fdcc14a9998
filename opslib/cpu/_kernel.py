"""A configured CPU kernel: from packs to one native call."""

import ctypes
import hashlib
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from .._arrays import address_of, aligned_empty
from .._errors import PackError, listing
from .._kernel import Kernel, Pack
from .._lowering.plan import Buffer
from .._lowering.schedule import Folding, fold_constants
from .._operator import Infos, Operator, name_of
from .._pack import HostTensor, Snapshot, TensorPack, serial_numbers
from .._pack_checks import WORKSPACE
from .._tensor_info import UINT8, set_fields
from .._window import Window
from ._program import Executable, Program, Words, address_in
from ._runtime import runtime
from ._step import CpuPlan

_MAX_CALLS_PER_PACK = 256
# As the end of a window: all units, shared among the threads.
_SHARED = -1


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


class _Preparation(NamedTuple):
    folding: Folding
    program: Program
    layout: str


class CpuKernel(Kernel):
    __slots__ = ("_executable", "_preparations", "_programs", "_run", "_serial")

    _executable: Executable
    _serial: int
    _run: Callable[[int, int, int, int], None]
    # Worked out from the plan when first needed, for each set of prepared slots. No code is
    # compiled for them, and they hold nothing of any pack.
    _preparations: dict[frozenset[str], _Preparation]
    _programs: dict[frozenset[frozenset[str]], Program]

    def __init__(self, op: Operator, infos: Infos, plan: CpuPlan) -> None:
        executable = Executable(plan)
        whole = Program(executable, range(len(plan.steps)))
        working = [step for n, step in enumerate(plan.steps) if n not in plan.packing_steps]
        # Each part of a window packs raw weights for itself; any other barrier leaves one unit.
        units = working[0].units if len(working) == 1 else min(len(working), 1)
        super().__init__(
            op,
            infos,
            window=Window(0, units),
            workspace_size=whole.workspace_size,
            algorithm=", ".join(dict.fromkeys(step.label for step in working)) or "nothing to do",
            target=plan.target.name,
        )
        set_fields(
            self,
            _executable=executable,
            _serial=next(serial_numbers),
            _run=runtime().run,
            _preparations={},
            _programs={frozenset(): whole},
        )

    def run_op(self, *packs: Any, window: Window | None = None) -> None:
        # TensorPacks never change, so the last one remembers that these passed the checks.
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
            whole = part == self.window
            stop = self._executable.plan.steps[-1].units if whole else part.stop
            self._run(address, workspace, part.start, stop)

    def _bind(self, packs: tuple[Pack, ...], key: Hashable) -> tuple[object, _Call]:
        tensors, snapshots = self._signature.check(packs)
        prepared: dict[Buffer, int] = {}
        for snapshot in snapshots:
            preparation = self._preparation(snapshot.slots)
            if snapshot.layout != preparation.layout:
                raise PackError(
                    f"{name_of(self.op)}: slot {listing(sorted(snapshot.slots))} was prepared in "
                    "another kernel's layout; call prepare on this kernel"
                )
            addresses = (buffer.address for buffer in snapshot.buffers)
            prepared.update(zip(preparation.folding.kept, addresses, strict=True))

        program = self._program(frozenset(snapshot.slots for snapshot in snapshots))
        record = program.call({slot: tensor.address for slot, tensor in tensors.items()}, prepared)
        if WORKSPACE in tensors:
            call = record, address_in(record), tensors[WORKSPACE].address, 0
        else:
            call = record, address_in(record), 0, program.workspace_size

        last = packs[-1]
        if isinstance(last, TensorPack) and all(isinstance(pack, TensorPack) for pack in packs):
            if len(last._calls) >= _MAX_CALLS_PER_PACK:
                last._calls.clear()
            last._calls[key] = call
        return (tensors, snapshots), call

    def _program(self, prepared: frozenset[frozenset[str]]) -> Program:
        if prepared not in self._programs:
            foldings = [self._preparation(slots).folding for slots in prepared]
            done = {position for folding in foldings for position in folding.steps}
            remaining = [n for n in range(len(self._executable.plan.steps)) if n not in done]
            kept = [buffer for folding in foldings for buffer in folding.kept]
            program = Program(self._executable, remaining, kept, within=self._programs[frozenset()])
            self._programs.setdefault(prepared, program)
        return self._programs[prepared]

    def _preparation(self, slots: frozenset[str]) -> _Preparation:
        if slots not in self._preparations:
            plan = self._executable.plan
            folding = fold_constants(plan, slots)
            computed = [buffer for buffer in folding.kept if buffer.slot is None]
            program = Program(self._executable, folding.steps, computed)
            self._preparations.setdefault(
                slots, _Preparation(folding, program, _layout(plan, folding))
            )
        return self._preparations[slots]

    def _snapshot(self, constants: dict[str, HostTensor]) -> Snapshot:
        folding, program, layout = self._preparation(frozenset(constants))
        buffers = {b: HostTensor.of(aligned_empty((b.nbytes,), UINT8)) for b in folding.kept}
        for buffer, copy in buffers.items():
            if buffer.slot is not None:
                ctypes.memmove(copy.address, constants[buffer.slot].address, buffer.nbytes)
        record = program.call(
            {slot: tensor.address for slot, tensor in constants.items()},
            {buffer: copy.address for buffer, copy in buffers.items()},
        )
        workspace = aligned_empty((program.workspace_size,), UINT8)
        self._run(address_in(record), address_of(workspace), 0, _SHARED)
        return Snapshot(frozenset(constants), layout, tuple(buffers.values()))


def _layout(plan: CpuPlan, folding: Folding) -> str:
    """A tag that two kernels share exactly when they would prepare the same bytes."""
    numbers: dict[Buffer, int] = {}

    def names(buffers: tuple[Buffer, ...]) -> list[object]:
        return [(b.slot, b.nbytes, numbers.setdefault(b, len(numbers))) for b in buffers]

    steps = [plan.steps[position] for position in folding.steps]
    recipe = [(s.routine.description, s.params, s.units, names(s.tensors)) for s in steps]
    return hashlib.sha256(
        repr((plan.target.name, recipe, names(folding.kept))).encode()
    ).hexdigest()

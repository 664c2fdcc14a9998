"""Putting a schedule's steps on a queue."""

import copy
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyopencl

from opslib._core.arrays import CACHE_LINE
from opslib._core.dims import Sizes
from opslib._core.exit import delaying_exit
from opslib._core.pack import serial_numbers
from opslib._core.sizes import evaluated
from opslib._errors import OutOfRangeError
from opslib._lowering.ir.plan import BoundsCheck, Plan
from opslib._lowering.ir.tensors import Buffer
from opslib._lowering.planning.schedules import Schedule
from .._plan import Step
from .chaining import Chain, chained, overlap_in
from .lanes import COUNTER_BYTES, COUNTERS, SCRATCH, Lane, Lent
from .programs import Built, Call, Params, uploaded
from .replay import Replay
from .steering import Moves, Steering, steered

# A buffer, or None for an empty tensor, and an offset in bytes.
Place = tuple[Any, int]
# A bounds check, its values, and the event of their transfer.
_Reading = tuple[BoundsCheck, Any, Any]
_Enqueued = tuple[Any, list[_Reading]]

# Held while a run is enqueued, since runs share kernel arguments and a queue's scratch. It is
# reentrant because a signal handler or a finalizer can start a run in the middle of another.
enqueuing = threading.RLock()
_runs_in_progress: list["Run"] = []

_enqueue_kernel = pyopencl.enqueue_nd_range_kernel
_MAX_IMPLIED_EVENTS = 64
# Fewer launches are enqueued as quickly from Python.
LEAST_REPLAYED = 4


class Launch(NamedTuple):
    """A step that is ready to be enqueued. Its device buffers hold none of the caller's data."""

    program: Built
    work: tuple[int]
    group: tuple[int]
    params: Params
    buffers: tuple[tuple[Buffer, int], ...]
    constants: tuple[Any, ...]
    only_moves: bool
    check: BoundsCheck | None
    # The step, if what it gets depends on the sizes of a run.
    varying: Step | None
    moves: Moves

    @staticmethod
    def of(
        step: Step,
        built: Built,
        context: pyopencl.Context,
        check: BoundsCheck | None = None,
    ) -> "Launch":
        return Launch(
            built,
            (step.groups * step.group,),
            (step.group,),
            Params(context, step.params),
            step.tensors,
            tuple(n for x in step.constants for n in (uploaded(context, x), 0)),
            step.only_moves,
            check,
            step if step.varies else None,
            step.moves,
        )

    def at(self, sizes: Sizes) -> "Launch":
        check = self.check and replace(
            self.check, limits=tuple(evaluated(n, sizes) for n in self.check.limits)
        )
        if (step := self.varying) is None:
            return self._replace(check=check) if check else self
        return self._replace(
            work=(evaluated(self.work[0], sizes),),
            params=Params(self.params.context, step.params_at(sizes)),
            buffers=tuple((buffer, evaluated(n, sizes)) for buffer, n in self.buffers),
            check=check,
            moves=[(n, x._replace(pace=evaluated(x.pace, sizes))) for n, x in self.moves],
        )


class Run:
    """A schedule bound to its arguments, except for the buffers that a queue's `Lane` lends."""

    def __init__(
        self,
        plan: Plan[Step],
        launches: Sequence[Launch],
        chains: Mapping[int, Chain],
        schedule: Schedule,
        places: Mapping[Buffer, Place],
        workspace: Place | None,
        arrays: Sequence[Any],
        sizes: Sizes,
    ) -> None:
        self._histories = tuple(array.events for array in arrays)
        queues = {array.queue for array in arrays}
        self._home = queues.pop() if len(queues) == 1 else None
        self._scratch_bytes = 0 if workspace else evaluated(schedule.used_workspace, sizes)
        memory, start = workspace or (SCRATCH if self._scratch_bytes else None, 0)
        start += -start % CACHE_LINE
        temporaries = {
            buffer: (memory, start + evaluated(at, sizes))
            for buffer, at in schedule.offsets.items()
        }
        # Checked values lie apart, so that later steps need not wait until they have been read.
        homes, self._exclusive = {**places, **temporaries}, dict[Lent, int]()
        for values in (check.src.buffer for check in plan.checks.values()):
            if temporaries.pop(values, None):
                homes[values] = (kind := Lent("checked", len(self._exclusive))), 0
                self._exclusive[kind] = values.nbytes
        self._launches: list[Call] = []
        self._runs, self._lent = 0, dict[Lent, pyopencl.Buffer]()
        # The launches, with each stretch that needs no event as one `Replay`.
        self._replayed: list[Any] | None = None
        self._control: dict[int, Steering | Moves] = {}
        landings, earlier, launched = plan.landings(schedule.positions), [], []
        for position in schedule.positions:
            launch = launches[position]
            tensors = [(homes[buffer][0], homes[buffer][1] + n) for buffer, n in launch.buffers]
            is_idle = launch.only_moves and tensors[0] == tensors[1] and not launch.moves
            earlier.append(len(self._launches))
            if position in landings:
                jump = plan.jumps[position][0]
                steering = Steering(
                    jump, landings[position], evaluated(jump.count, sizes), *tensors
                )
                self._control[earlier[-1]] = steering
            elif is_idle or not launch.work[0]:
                continue
            elif launch.moves:
                self._control[earlier[-1]] = launch.moves
            arguments = launch.params, *(x for place in tensors for x in place), *launch.constants
            checked = (launch.check, *homes[launch.check.src.buffer]) if launch.check else None
            self._launches.append(Call(*launch[:3], arguments, checked, next(serial_numbers)))
            launched.append(position)
        if chains:
            overlap = overlap_in({b: at for b, (_, at) in temporaries.items()}, plan.in_place)
            by_position = dict(zip(launched, self._launches, strict=True))
            self._launches = [*chained(by_position, chains, overlap)]
        self._launches = [*map(_with_uploaded_params, self._launches)]
        if any(launch.arguments[0] is COUNTERS for launch in self._launches):
            self._exclusive[COUNTERS] = COUNTER_BYTES
        # Idle steps have dropped out, which has brought the jumps' targets forward.
        earlier.append(len(self._launches))
        for n, x in self._control.items():
            self._control[n] = (
                x._replace(target=earlier[x.target]) if isinstance(x, Steering) else x
            )

    def _count_run(self) -> None:
        """On its second run a graph gets its own kernel objects, so that a replay only enqueues."""
        if self._runs == 1 and len(self._launches) > 1:
            self._launches = self._with_own_kernels()
        # This comes last, or an interrupt could leave a replay with objects that others also set.
        self._runs += 1

    def _with_own_kernels(self) -> list[Call]:
        return [x._replace(program=x.program.copy()) for x in self._launches]

    def _borrow(self, lane: Lane, waits: list[pyopencl.Event]) -> None:
        lent = {SCRATCH: lane.reserve(SCRATCH, self._scratch_bytes)} if self._scratch_bytes else {}
        for kind, size in self._exclusive.items():
            lent[kind] = lane.exclusive(kind, size)
        if self._exclusive and _is_pending_transfer(lane.reading):
            waits.append(lane.reading)
        if lent != self._lent:
            self._launches = [x._replace(serial=next(serial_numbers)) for x in self._launches]
            self._lent, self._replayed = lent, None

    def _memory(self, argument: Any) -> Any:
        return self._lent[argument] if type(argument) is Lent else argument

    def _with_replays(self) -> list[Any]:
        """The first launch takes the events to wait for, and the last one gives the run's."""
        if len(self._launches) < LEAST_REPLAYED:
            # Python unpacks plain tuples more quickly.
            return [*map(tuple, self._launches)]
        first, *others, last = self._launches
        items: list[Any] = [first]
        for is_checked, stretch in groupby(others, key=lambda launch: bool(launch.check)):
            own = list(stretch)
            items += (
                own if is_checked else [Replay([(x.program.kernel, x.work, x.group) for x in own])]
            )
        return [*items, last]

    def enqueue(self, queue: pyopencl.CommandQueue, lane: Lane, waits: list[pyopencl.Event]) -> Any:
        """Enqueues after ``waits`` and the arrays' events, and records its event on the arrays."""
        with enqueuing:
            if _runs_in_progress:
                event, readings = self._run_reentrantly(queue, waits)
            else:
                try:
                    _runs_in_progress.append(self)
                    event, readings = self._enqueue(queue, lane, waits)
                finally:
                    _runs_in_progress.clear()
        # The arrays' own queue may wait for the event only once this one has been flushed.
        if queue is not self._home:
            queue.flush()
        for check, values, transfer in readings:
            with delaying_exit():
                transfer.wait()
            if (values >= check.limits).any():
                raise OutOfRangeError(check.message)
        return event

    def _run_reentrantly(
        self, queue: pyopencl.CommandQueue, waits: list[pyopencl.Event]
    ) -> _Enqueued:
        """Runs inside another run on this thread, sharing no kernel object or scratch with it."""
        twin = copy.copy(self)
        twin._launches = self._with_own_kernels()
        twin._replayed = None
        event, readings = twin._enqueue(queue, Lane(queue), waits)
        # The interrupted run may drop this event from the arrays that both of them use.
        event.wait()
        return event, readings

    def _read(
        self, queue: pyopencl.CommandQueue, due: tuple[BoundsCheck, Any, int], after: Any
    ) -> _Reading:
        check, memory, offset = due
        values, source = np.empty(len(check.limits), np.int64), self._memory(memory)
        options = {"src_offset": offset, "wait_for": [after], "is_blocking": False}
        return check, values, pyopencl.enqueue_copy(queue, values, source, **options)

    def _is_true(
        self, queue: pyopencl.CommandQueue, waits: Any, readings: list[_Reading], *place: Any
    ) -> bool:
        source, value = self._memory(place[0]), np.empty(1, np.uint8)
        with delaying_exit():
            pyopencl.enqueue_copy(queue, value, source, src_offset=place[1], wait_for=waits)
        # A fault ends every loop, or the outer ones would each run to their own bound.
        readings[:] = [x for x in readings if (x[1] >= x[0].limits).any()][:1]
        return bool(value[0]) and not readings

    def _enqueue(
        self, queue: pyopencl.CommandQueue, lane: Lane, waits: list[pyopencl.Event]
    ) -> _Enqueued:
        histories, event, implied, is_ordered = self._histories, None, lane.implied, lane.is_ordered
        transfers: tuple[Any, ...] = ()
        readings: list[_Reading] = []
        if self._runs < 2:
            self._count_run()
        if self._scratch_bytes or self._exclusive:
            self._borrow(lane, waits)
            if self._scratch_bytes:
                histories += (lane.scratch_events,)
        for history in histories:
            for earlier in history:
                if id(earlier) not in implied:
                    waits.append(earlier)
                    # Dropping such an event blocks, so its array must keep it.
                    if _is_pending_transfer(earlier):
                        transfers += ((history, earlier),)
        if waits:
            _flush_others(queue, waits)

        launches: Iterable[Any] = (is_ordered and self._replayed) or self._launches
        if self._control:
            # It sees the latest of the `waits`, since each launch changes that list in place.
            is_true = partial(self._is_true, queue, waits, readings)
            launches = steered(self._launches, self._control, is_true)
        for launch in launches:
            if type(launch) is Replay:
                with delaying_exit():
                    launch.enqueue(queue)
                continue
            program, work, group, arguments, reading, serial = launch
            kernel = program.kernel
            if program.arguments != serial:
                program.arguments = -1
                kernel.set_args(*map(self._memory, arguments))
                program.arguments = serial
            event = _enqueue_kernel(queue, kernel, work, group, None, waits or None)
            if reading:
                if is_ordered and not self._control:
                    # The other queue may wait for the event only once this one has been flushed.
                    queue.flush()
                    readings.append(self._read(lane.reader, reading, event))
                    lane.reading = readings[-1][2]
                else:
                    # Later launches wait, since the next turn of a loop overwrites the values.
                    readings.append(self._read(queue, reading, event))
                    event = readings[-1][2]
            if not is_ordered:
                waits[:] = [event]
            elif waits:
                waits.clear()
        if self._replayed is None and self._runs == 2 and is_ordered and not self._control:
            self._replayed = self._with_replays()
        if event is None:
            event = pyopencl.enqueue_marker(queue, wait_for=waits)
        if is_ordered:
            if len(implied) >= _MAX_IMPLIED_EVENTS:
                implied.clear()
            implied[id(event)] = event
        # The new event follows all of the arrays' earlier ones, so it replaces them.
        # Array.add_event would block instead, once an array has a dozen events.
        latest = [event]
        for history in histories:
            history[:] = latest
        for history, transfer in transfers:
            history.insert(0, transfer)
        return event, readings


def _with_uploaded_params(launch: Call) -> Call:
    first, *others = launch.arguments
    return launch._replace(arguments=(first.buffer, *others)) if type(first) is Params else launch


def _is_pending_transfer(event: pyopencl.Event | None) -> bool:
    complete = pyopencl.command_execution_status.COMPLETE
    return isinstance(event, pyopencl.NannyEvent) and event.command_execution_status > complete


def _flush_others(queue: pyopencl.CommandQueue, events: Sequence[pyopencl.Event]) -> None:
    """OpenCL lets a queue wait only for commands that their own queue has flushed."""
    for event in events:
        if (other := event.command_queue) is not None and other != queue:
            other.flush()

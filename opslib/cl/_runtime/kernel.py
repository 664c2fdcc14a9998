"""A configured OpenCL kernel: from packs to launches."""

import ctypes
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np
import pyopencl
import pyopencl.array

from opslib._core.arrays import bytes_of
from opslib._core.dims import Sizes
from opslib._core.exit import delaying_exit
from opslib._core.kernel import Kernel, LayerRun, Pack, remember
from opslib._core.operator import Infos, Operator, name_of
from opslib._core.pack import Snapshot, TensorPack, TensorView
from opslib._core.pack_checks import WORKSPACE
from opslib._core.sizes import Dim
from opslib._core.tensor_info import UINT8, TensorInfo, is_strided, layout_of, set_fields
from opslib._core.window import Window
from opslib._errors import DeviceError, PackError
from opslib._lowering.ir.tensors import Buffer
from opslib._lowering.planning.schedules import Schedule, Schedules
from .._devices import Process, check_process, driver
from .._plan import ClPlan
from .chaining import Chain, build_chains
from .lanes import Lane
from .launches import LEAST_REPLAYED, Launch, Place, Run
from .programs import Built, Programs
from .replay import native_loop

Queue: TypeAlias = pyopencl.CommandQueue
Events: TypeAlias = Iterable[pyopencl.Event] | None

# The params of this many recent sizes stay on the device.
_MAX_SIZES = 32


def _launches_at(launches: list[Launch], dims: Sequence[Dim], *values: int) -> list[Launch]:
    sizes = dict(zip(dims, values, strict=True))
    return [launch.at(sizes) for launch in launches] if sizes else launches


class ClKernel(Kernel):
    __slots__ = ("_chains", "_lane", "_launches", "_plan", "_queue", "_schedules", "_slot_buffers")

    _queue: Queue
    _chains: dict[int, Chain]
    _lane: Lane
    # The launches for some values of the Dims.
    _launches: Callable[..., list[Launch]]
    _plan: ClPlan
    _schedules: Schedules
    _slot_buffers: dict[str, Buffer]

    def __init__(
        self, op: Operator, infos: Infos, plan: ClPlan, built: Sequence[Built], queue: Queue
    ) -> None:
        context, steps = queue.context, zip(plan.steps, built, strict=True)
        schedules = Schedules(plan, name_of(op), f"cl context {context.int_ptr}")
        super().__init__(
            op,
            infos,
            in_place=plan.in_place,
            window=Window(0, min(len(plan.steps), 1)),
            workspace_size=schedules.whole.workspace_size,
            algorithm=plan.algorithm,
            target=plan.device.name,
            context=context.int_ptr,
        )
        buffers = (buffer for step in plan.steps for buffer in step.reads + step.writes)
        launches = [Launch.of(*step, context, plan.checks.get(n)) for n, step in enumerate(steps)]
        if len(launches) >= LEAST_REPLAYED:
            native_loop()
        set_fields(
            self,
            _plan=plan,
            _chains=build_chains(plan, Programs.of(queue)),
            _queue=queue,
            _lane=Lane.of(queue),
            _launches=lru_cache(_MAX_SIZES)(partial(_launches_at, launches, self.dims)),
            _schedules=schedules,
            _slot_buffers={buffer.slot: buffer for buffer in buffers if buffer.slot is not None},
        )

    def run_op(
        self,
        *packs: Any,
        window: Window | None = None,
        queue: Queue | None = None,
        wait_for: Events = None,
    ) -> pyopencl.Event:
        """Enqueues the run and returns its event. With host arrays, it also waits for it."""
        if Process.is_forked:
            check_process()
        key: Hashable = self._serial
        try:
            for pack in packs:
                key = key, pack._serial
            run, _ = pack._calls[key]
        except (AttributeError, KeyError, UnboundLocalError):
            run = None
        lane = self._lane if queue is None else self._lane_of(queue)
        queue = self._queue if queue is None else queue
        waits = [] if wait_for is None else self._checked_events(wait_for)
        try:
            if run is not None and window is None:
                return run.enqueue(queue, lane, waits)

            entries: dict[str, Any] = self._converted(self._signature.merge(packs))
            schedule, prepared = self._schedules.for_run(self._signature.check(entries))
            if window is not None and not self._checked_window(window):
                return pyopencl.enqueue_marker(queue, wait_for=waits)
            views = {slot: view for slot, view in entries.items() if isinstance(view, TensorView)}
            places = {b: (entries[slot].snapshot.buffers[n].memory, 0) for b, slot, n in prepared}
            sizes = self._signature.sizes(views)
            if any(view.context is None for slot, view in views.items() if slot != WORKSPACE):
                return self._run_and_wait(queue, schedule, views, places, waits, sizes)
            run = self._bound(schedule, views, places, sizes)
            if all(isinstance(pack, TensorPack) for pack in packs):
                remember(packs[-1]._calls, key, (run, _eviction_hooks(packs, key)))
            return run.enqueue(queue, lane, waits)
        except pyopencl.Error as error:
            raise DeviceError(f"{name_of(self.op)}: {error}") from error

    def _bound(
        self,
        schedule: Schedule,
        views: Mapping[str, TensorView],
        places: dict[Buffer, Place],
        sizes: Sizes,
    ) -> Run:
        """Binds a schedule to the device's ``views``. ``places`` locates every other buffer."""
        on_device = {slot: view for slot, view in views.items() if view.context is not None}
        given = {
            slot: (view.memory, view.offset - view.span[0]) for slot, view in on_device.items()
        }
        places |= {b: given[slot] for slot, b in self._slot_buffers.items() if slot in given}
        arrays = [view.array for view in on_device.values()]
        # The steps that prepare constants run without sizes, since none of them varies.
        launches = self._launches(*(sizes.get(dim, dim.min) for dim in self.dims))
        return Run(
            self._plan,
            launches,
            self._chains,
            schedule,
            places,
            given.get(WORKSPACE),
            arrays,
            sizes,
        )

    def _run_and_wait(
        self,
        queue: Queue,
        schedule: Schedule,
        views: Mapping[str, TensorView],
        places: dict[Buffer, Place],
        waits: list[pyopencl.Event],
        sizes: Sizes,
    ) -> pyopencl.Event:
        on_host = {s: v for s, v in views.items() if v.context is None and s in self._slot_buffers}
        with delaying_exit(), ExitStack() as cleanup:
            copies = self._copied_in(queue, on_host, waits, cleanup)
            places |= {self._slot_buffers[slot]: (copy, 0) for slot, copy in copies.items()}
            event = self._bound(schedule, views, places, sizes).enqueue(queue, Lane.of(queue), [])
            event.wait()
            for slot in self.outputs:
                if copies.get(slot) is not None:
                    _copy_to_host(queue, on_host[slot], copies[slot])
            return event

    def _copied_in(
        self, queue: Queue, views: Mapping[str, TensorView], waits: Any, cleanup: ExitStack
    ) -> dict[str, pyopencl.Buffer | None]:
        if waits:
            pyopencl.wait_for_events(waits)
        flags, copies = pyopencl.mem_flags, dict.fromkeys(views)
        for slot, view in views.items():
            if not view.nbytes:
                continue
            if slot in self.outputs:
                copy = pyopencl.Buffer(queue.context, flags.READ_WRITE, view.span[1])
            else:
                readable = flags.READ_ONLY | flags.COPY_HOST_PTR
                copy = pyopencl.Buffer(queue.context, readable, hostbuf=_spanned(view))
            # A traceback would otherwise keep the memory for as long as the exception lives.
            cleanup.callback(copy.release)
            copies[slot] = copy
        return copies

    def _layers(self, prepared: TensorPack, arrays: Pack) -> list[LayerRun]:
        queue = self._queue
        on_device = {slot: pyopencl.array.to_device(queue, x) for slot, x in arrays.items()}
        entries: dict[str, Any] = self._signature.merge((prepared, on_device))
        schedule, kept = self._schedules.for_run(self._signature.check(entries))
        views = {slot: entries[slot] for slot in arrays}
        places = {b: (entries[slot].snapshot.buffers[n].memory, 0) for b, slot, n in kept}

        def bind(part: Schedule) -> Callable[[], object]:
            run = self._bound(part, views, places, self._signature.sizes(views))
            return lambda: run.enqueue(queue, self._lane, []).wait()

        return self._schedules.by_layer(schedule, bind)

    def _lane_of(self, queue: object) -> Lane:
        if (
            isinstance(queue, pyopencl.CommandQueue)
            and (lane := Lane.of(queue)).identity == self._lane.identity
        ):
            return lane
        raise PackError(
            f"{name_of(self.op)}: queue must be a CommandQueue on the kernel's context and device, "
            f"got {queue!r}; configure with cl.Backend(queue=queue)"
        )

    def _checked_events(self, wait_for: Any) -> list[pyopencl.Event]:
        if wait_for is None:
            return []
        events = list(wait_for) if isinstance(wait_for, Iterable) else [wait_for]
        if all(isinstance(event, pyopencl.Event) for event in events):
            return events
        raise PackError(f"{name_of(self.op)}: wait_for must list pyopencl events, got {wait_for!r}")

    def __call__(
        self, /, *packs: Pack, queue: Queue | None = None, wait_for: Events = None, **inputs: Any
    ) -> Any:
        """As `Kernel.__call__`. The outputs are pyopencl Arrays if a raw input is one."""
        outputs = self._results(packs, inputs, queue, wait_for)
        return outputs[0] if len(outputs) == 1 else outputs

    def _results(
        self,
        packs: tuple[Pack, ...],
        tensors: dict[str, Any],
        queue: Queue | None = None,
        wait_for: Events = None,
    ) -> tuple[Any, ...]:
        with driver(name_of(self.op)):
            chosen = self._queue if queue is None else queue
            self._lane_of(chosen)
            entries = self._signature.merge((*packs, tensors))

            def on_device(info: TensorInfo) -> Any:
                if not is_strided(info):
                    return pyopencl.array.empty(chosen, info.shape, info.dtype)
                lead, nbytes = layout_of(info).span
                memory = pyopencl.Buffer(chosen.context, pyopencl.mem_flags.READ_WRITE, nbytes)
                where = {"data": memory, "offset": lead, "strides": info.strides}
                return pyopencl.array.Array(chosen, info.shape, info.dtype, **where)

            views = {slot: x for slot, x in entries.items() if isinstance(x, TensorView)}
            waits = self._checked_events(wait_for)
            if any(self._signature.needs_copy(*pair) for pair in views.items()):
                # Such an input is read right away, so whatever produces it must be done.
                pyopencl.enqueue_marker(chosen, wait_for=waits).wait()
            allocate = (
                on_device if any(view.context is not None for view in views.values()) else None
            )
            return self._call(entries, allocate, queue=chosen, wait_for=waits)

    def _made_dense(self, view: TensorView) -> Any:
        if view.context is None:
            return super()._made_dense(view)
        if view.context != self._lane.identity[0]:
            return view.array  # To be refused by the checks.
        # Gathering on the device would mean compiling for these strides, and runs never compile.
        lead, nbytes = view.span
        span, start, waits = np.empty(nbytes, UINT8), view.offset - lead, view.array.events
        pyopencl.enqueue_copy(self._queue, span, view.memory, src_offset=start, wait_for=waits)
        strided = np.ndarray(view.shape, view.dtype, span, lead, view.strides)
        return pyopencl.array.to_device(self._queue, strided.copy(order="C"))

    def _layout_of(self, slots: frozenset[str]) -> str:
        return self._schedules.preparation(slots).layout

    def _origins(self, slot_tags: Mapping[str, str]) -> list[str]:
        return self._schedules.origins(slot_tags)

    def _snapshot(self, constants: dict[str, TensorView]) -> Snapshot:
        schedule, layout, folding = self._schedules.preparation(frozenset(constants))
        with driver(name_of(self.op)):
            queue = self._queue
            copies = {
                buffer: pyopencl.array.empty(queue, (buffer.nbytes,), UINT8)
                for buffer in folding.kept
            }
            for buffer, copy in copies.items():
                if buffer.slot is not None and buffer.nbytes:
                    _copy_to_device(queue, copy.base_data, constants[buffer.slot])
            places = {b: (copy.base_data, 0) for b, copy in copies.items() if b.slot is None}
            self._run_and_wait(queue, schedule, constants, places, [], {})
            views = tuple(TensorView.on_device(copy.with_queue(None)) for copy in copies.values())
        return Snapshot(frozenset(constants), layout, views)


def _eviction_hooks(packs: tuple[Any, ...], key: Hashable) -> list[object]:
    """Weak references that evict a cached run, which holds buffers, once any of its packs dies."""
    keeper = weakref.ref(packs[-1])

    def forget(_: object) -> None:
        if (pack := keeper()) is not None:
            pack._calls.pop(key, None)

    return [weakref.ref(pack, forget) for pack in packs[:-1]]


def _spanned(view: TensorView) -> Any:
    """A host tensor's bytes from the lowest to the highest, with all that lie between."""
    if view.contiguous:
        return bytes_of(view.array)
    lead, nbytes = view.span
    return (ctypes.c_char * nbytes).from_address(view.address - lead)


def _copy_to_host(queue: Queue, view: TensorView, source: Any) -> None:
    if view.contiguous:
        pyopencl.enqueue_copy(queue, bytes_of(view.array), source)
        return
    # The bytes between the elements are the caller's, and must not be written.
    lead, nbytes = view.span
    pyopencl.enqueue_copy(queue, span := np.empty(nbytes, UINT8), source)
    view.array[...] = np.ndarray(view.shape, view.dtype, span, lead, view.strides)


def _copy_to_device(queue: Queue, target: Any, view: TensorView) -> None:
    if view.context is None:
        pyopencl.enqueue_copy(queue, target, _spanned(view))
        return
    lead, nbytes = view.span
    extent = {"src_offset": view.offset - lead, "byte_count": nbytes}
    pyopencl.enqueue_copy(queue, target, view.memory, **extent, wait_for=view.array.events).wait()

"""The native scheduler: runs a program's steps in order, each on the caller and on workers.

One pool serves the process, and one each backend that has a host's executor.
A caller that finds its pool busy does its step alone, so no caller ever waits for another.

A step is cut into chunks, and each thread's seat is dealt a run of them: the
same part of the tensors step after step, which keeps that part in its cache. A thread that runs
out takes chunks from the far end of the other seats. Either takes half of what is left, so turns
are few and the last ones short. The caller waits only for chunks that have been taken, never for a
worker to arrive, so a sleeping or descheduled worker delays nobody.

Cache lines are slow to pass between cores, so few of them do. The caller writes one *ticket* that
all workers watch, and whoever comes to a seat first deals its chunks. While the threads keep pace,
each seat stays in its own thread's cache.
"""

import time
from collections.abc import Callable
from enum import IntEnum

from opslib._core.arrays import Array, aligned_zeros
from opslib._core.tensor_info import INT64
from .._codegen import Index, Ptr, Scalar, Span, Var, loop, loop_while, minimum, when, where
from .._codegen.system import (
    address_of_function,
    atomic_add,
    atomic_load,
    atomic_store,
    call,
    call_c,
    compare_and_swap,
    float_mode,
    function,
    relax,
    set_float_mode,
)
from .runner import StepRecord, run_program, run_shared

# A ticket counts the workers in a byte.
MAX_THREADS = 256

# As the end of a window: all units, on the calling thread or shared among the threads.
ALL, SHARED = 2**62, -1

_SPINS_BEFORE_STEALING = 32
_SPINS_BEFORE_YIELDING = 256
_IDLE_NANOSECONDS_BEFORE_SLEEP = 300_000
# Nobody wakes a guest, so it takes naps. It gives its thread back if a run seems to have stalled.
_NAP_MICROSECONDS, _IDLE_NANOSECONDS_BEFORE_LEAVING = 50, 10**9

# Every record below is an array of 64-bit words.

Call = IntEnum("Call", "PROGRAM POOL TENSORS", start=0)
"""One run's arguments. The tensors' addresses follow one another from ``TENSORS`` on."""


class _Pool:
    """Fields that different threads write are 16 words apart, on separate pairs of lines."""

    BUSY, WORKERS = 0, 1
    # The ticket is a step's serial number, above its workers and a seat's chunks in 8 bits each.
    TICKET, STEP, SCRATCH, FLOAT_MODE, TENSORS = 16, 17, 18, 19, 20
    # The first result of the current step that was not zero.
    FAILURE = 40
    SEATS = 48


class _Seat:
    # The claim is a step's serial number, above the seat's next chunk and its end in 8 bits each.
    # Since a chunk is won by swapping all of it, a late worker never wins one of another step.
    CLAIM = 0
    # All that its thread has ever finished, from any seat.
    CHUNKS_DONE = 16
    ASLEEP, NUMBER, THREAD, MUTEX, CONDITION = 32, 33, 34, 40, 48
    WORDS = 64


POOL_BYTES = 8 * (_Pool.SEATS + MAX_THREADS * _Seat.WORDS)


def _seat(pool: Ptr, number: Index) -> Ptr:
    return pool + (_Pool.SEATS + number * _Seat.WORDS)


def _fields(word: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """A ticket's serial number, workers and chunks a seat, or a claim's serial, first and end.

    The serial number stays in place, so that its differences wrap.
    """
    return word & ~0xFFFF, word >> 8 & 0xFF, word & 0xFF


def _emit_empty_seat() -> None:
    """Thread ``me`` runs the chunks of a ticket that one seat still has."""
    with function("empty_seat", 4) as (pool_address, me, ticket, number):
        pool, (serial, workers, each) = Ptr.at(pool_address, INT64), _fields(ticket)
        word = _seat(pool, number) + _Seat.CLAIM
        found, finished = Var(0), Var(0)

        def claim() -> Scalar:
            return where(_fields(found.value)[0] - serial < 0, serial | each, found.value)

        def is_open() -> Scalar:
            found.value = atomic_load(word)
            dealt_for, first, end = _fields(claim())
            return dealt_for.eq(serial) & (first < end)

        with loop_while(is_open):
            _, first, end = _fields(claim())
            own, count = number.eq(me), end - first + 1 >> 1
            with when(
                compare_and_swap(word, found.value, claim() + where(own, count << 8, -count))
            ):
                # The step cannot end before these chunks do, so its record is safe to read.
                step = Ptr.at(pool[_Pool.STEP], INT64)
                chunk = number * each + where(own, first, end - count)
                units, chunks = step[StepRecord.UNITS], (workers + 1) * each
                scratch = pool[_Pool.SCRATCH] + me * step[StepRecord.SCRATCH_STRIDE]
                begin, stop = units * chunk // chunks, units * (chunk + count) // chunks
                set_float_mode(pool[_Pool.FLOAT_MODE])
                run_shared(step, pool + _Pool.TENSORS, scratch, (begin, stop), pool + _Pool.FAILURE)
                finished.value += count
        with when(finished.value > 0):
            atomic_add(_seat(pool, me) + _Seat.CHUNKS_DONE, finished.value)


def _take_chunks(pool: Ptr, me: Index, ticket: Scalar, goes_on: Callable[[], Scalar]) -> None:
    """From the thread's own seat, and from the others' unless the step is about to end anyway."""
    call("empty_seat", pool, me, ticket, me)
    _spin_while(goes_on, _SPINS_BEFORE_STEALING)
    threads = _fields(ticket)[1] + 1
    with when(goes_on()):
        with loop(1, threads) as distance:
            call("empty_seat", pool, me, ticket, (me + distance) % threads)


def _nanoseconds() -> Scalar:
    clock = Ptr.on_stack(INT64, 2)
    call_c("clock_gettime", time.CLOCK_MONOTONIC, clock)
    return clock[0] * 10**9 + clock[1]


def _spin_while(waiting: Callable[[], Scalar], most: int = _SPINS_BEFORE_YIELDING) -> None:
    spins = Var(0)
    with loop_while(lambda: waiting() & (spins.value < most)):
        relax()
        spins.value += 1


def _emit_worker() -> None:
    with function("worker", 1) as (seat_address,):
        seat = Ptr.at(seat_address, INT64)
        me = seat[_Seat.NUMBER]
        pool = seat + -(_Pool.SEATS + me * _Seat.WORDS)
        served, ticket = Var(0), Var(0)

        def is_idle() -> Scalar:
            ticket.value = atomic_load(pool + _Pool.TICKET)
            return ticket.value.eq(served.value) | (me > _fields(ticket.value)[1])

        with loop_while(lambda: me.eq(me)):
            _spin_while(is_idle)
            with when(is_idle()):
                _doze(seat, is_idle)
            with when(~is_idle()):
                served.value = own = ticket.value
                _take_chunks(pool, me, own, lambda: atomic_load(pool + _Pool.TICKET).eq(own))


def _emit_guest() -> None:
    """A host's thread, which is a worker for as long as the word at ``wanted`` is not zero."""
    with function("guest", 3) as (pool_address, me, wanted):
        pool, own_mode = Ptr.at(pool_address, INT64), float_mode()
        seat, served, ticket, last_work = _seat(pool, me), Var(0), Var(0), Var(_nanoseconds())

        def stays() -> Scalar:
            is_patient = _nanoseconds() - last_work.value < _IDLE_NANOSECONDS_BEFORE_LEAVING
            return atomic_load(Ptr.at(wanted, INT64)).ne(0) & is_patient

        def pause() -> None:
            is_recent = _nanoseconds() - last_work.value < _IDLE_NANOSECONDS_BEFORE_SLEEP
            with when(is_recent):
                call_c("sched_yield")
            with when(~is_recent):
                call_c("usleep", _NAP_MICROSECONDS)

        def is_idle() -> Scalar:
            ticket.value = atomic_load(pool + _Pool.TICKET)
            return ticket.value.eq(served.value) | (me > _fields(ticket.value)[1])

        # The guest of an earlier or a concurrent run may still have the seat.
        is_seated = Var(me.ne(me))
        with loop_while(stays):
            with when(~is_seated.value):
                is_seated.value = compare_and_swap(seat + _Seat.THREAD, 0, 1)
            _spin_while(is_idle)
            has_work = is_seated.value & ~is_idle()
            with when(has_work):
                served.value = own = ticket.value
                _take_chunks(pool, me, own, lambda: atomic_load(pool + _Pool.TICKET).eq(own))
                last_work.value = _nanoseconds()
            with when(~has_work):
                pause()
        with when(is_seated.value):
            atomic_store(seat + _Seat.THREAD, 0)
        set_float_mode(own_mode)


def _doze(seat: Ptr, is_idle: Callable[[], Scalar]) -> None:
    """Waits for a ticket: for a while by offering the core to others, and then asleep."""
    deadline = _nanoseconds() + _IDLE_NANOSECONDS_BEFORE_SLEEP
    with loop_while(lambda: is_idle() & (_nanoseconds() < deadline)):
        call_c("sched_yield")
    with when(is_idle()):
        call_c("pthread_mutex_lock", seat + _Seat.MUTEX)
        # The caller writes a ticket and then reads this flag, so one sees the other's write.
        atomic_store(seat + _Seat.ASLEEP, 1)
        with when(is_idle()):
            call_c("pthread_cond_wait", seat + _Seat.CONDITION, seat + _Seat.MUTEX)
        atomic_store(seat + _Seat.ASLEEP, 0)
        call_c("pthread_mutex_unlock", seat + _Seat.MUTEX)


def _share(pool: Ptr, step: Ptr, tensors: Ptr, scratch: Scalar) -> None:
    """Runs a step on its threads, and returns when it is done."""
    _start_workers(pool, step[StepRecord.THREADS] - 1)
    workers = minimum(step[StepRecord.THREADS] - 1, pool[_Pool.WORKERS])
    each = step[StepRecord.CHUNKS] // step[StepRecord.THREADS]

    def chunks_done() -> Scalar:
        total = Var(0)
        with loop(workers + 1) as number:
            total.value += atomic_load(_seat(pool, number) + _Seat.CHUNKS_DONE)
        return total.value

    goal = chunks_done() + (workers + 1) * each
    ticket = _fields(pool[_Pool.TICKET])[0] + 0x10000 | workers << 8 | each
    with loop(step[StepRecord.TENSOR_COUNT]) as index:
        pool[index + _Pool.TENSORS] = tensors[index]
    pool[_Pool.STEP], pool[_Pool.SCRATCH] = step.address, scratch
    pool[_Pool.FLOAT_MODE] = float_mode()
    atomic_store(pool + _Pool.TICKET, ticket)
    with loop(workers) as number:
        _wake(_seat(pool, number + 1))

    def unfinished() -> Scalar:
        return chunks_done().ne(goal)

    _take_chunks(pool, 0, ticket, unfinished)
    _spin_while(unfinished)
    with loop_while(unfinished):
        call_c("sched_yield")


def _start_workers(pool: Ptr, wanted: Scalar) -> None:
    """If the system refuses a thread, the step runs on those that exist."""
    attempts = Var(pool[_Pool.WORKERS])
    with loop_while(lambda: attempts.value < wanted):
        number = pool[_Pool.WORKERS] + 1
        seat = _seat(pool, number)
        seat[_Seat.NUMBER] = number
        call_c("pthread_mutex_init", seat + _Seat.MUTEX, 0)
        call_c("pthread_cond_init", seat + _Seat.CONDITION, 0)
        error = call_c(
            "pthread_create", seat + _Seat.THREAD, 0, address_of_function("worker"), seat
        )
        pool[_Pool.WORKERS] = where(error.eq(0), number, number - 1)
        attempts.value = where(error.eq(0), number, wanted)


def _wake(seat: Ptr) -> None:
    with when(atomic_load(seat + _Seat.ASLEEP).ne(0)):
        # Once the mutex is free, the worker is inside its wait and will get the signal.
        call_c("pthread_mutex_lock", seat + _Seat.MUTEX)
        atomic_store(seat + _Seat.ASLEEP, 0)
        call_c("pthread_mutex_unlock", seat + _Seat.MUTEX)
        call_c("pthread_cond_signal", seat + _Seat.CONDITION)


def run_call(record: Ptr, workspace: Scalar, begin: Scalar, end: Scalar) -> Scalar:
    """Runs a `Call` as `run_program` does. A negative ``end`` means all units, on all threads."""
    program, pool = (Ptr.at(record[field], INT64) for field in (Call.PROGRAM, Call.POOL))

    def share(step: Ptr, tensors: Ptr, scratch: Scalar, units: Span, result: Var) -> Scalar:
        shared = Var((end < 0) & (step[StepRecord.THREADS] > 1))
        with when(shared.value):
            shared.value = compare_and_swap(pool + _Pool.BUSY, 0, 1)
        with when(shared.value):
            _share(pool, step, tensors, scratch)
            result.value = atomic_load(pool + _Pool.FAILURE)
            with when(result.value.ne(0), rarely=True):
                atomic_store(pool + _Pool.FAILURE, 0)
            atomic_store(pool + _Pool.BUSY, 0)
        return shared.value

    table, window = record + Call.TENSORS, Span(begin, where(end < 0, ALL, end))
    return run_program(
        program, table=table, constants=0, workspace=workspace, window=window, share=share
    )


def emit_workers() -> None:
    _emit_empty_seat()
    _emit_worker()
    _emit_guest()


def pool_for_guests() -> Array:
    """A pool that starts no thread, since it counts all its seats as taken."""
    pool = aligned_zeros((POOL_BYTES // 8,), INT64)
    pool[_Pool.WORKERS] = MAX_THREADS - 1
    return pool

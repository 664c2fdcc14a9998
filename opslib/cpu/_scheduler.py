"""The native scheduler: runs a program's steps in order, each on the caller and on workers.

One pool serves the process. A caller that finds it busy does its step alone, so no caller ever
waits for another. A step is cut into chunks, and each thread's seat is dealt a run of them: the
same part of the tensors step after step, which keeps that part in its cache. A thread that runs
out takes chunks from the far end of the other seats. Either takes half of what is left, so turns
are few and the last ones short. The caller waits only for chunks that have been taken, never for a
worker to arrive, so a sleeping or descheduled worker delays nobody.
"""

import time
from collections.abc import Callable
from enum import IntEnum

from .._arrays import CACHE_LINE
from .._tensor_info import INT64
from ._step import MAX_TENSORS
from .codegen import Index, Ptr, Scalar, Var, loop, loop_while, minimum, when, where
from .codegen.system import (
    address_of_function,
    atomic_add,
    atomic_load,
    atomic_store,
    call,
    call_address,
    call_c,
    compare_and_swap,
    function,
    relax,
)

MAX_THREADS = 256

_SPINS_BEFORE_YIELDING = 256
_IDLE_NANOSECONDS_BEFORE_SLEEP = 300_000

# Every record below is an array of 64-bit words.

Call = IntEnum("Call", "PROGRAM POOL TENSORS", start=0)
"""One run's arguments. The tensors' addresses follow one another from ``TENSORS`` on."""

StepRecord = IntEnum(
    "StepRecord",
    "FUNCTION PARAMS UNITS THREADS CHUNKS SCRATCH SCRATCH_STRIDE TENSOR_COUNT TENSORS",
    start=0,
)
"""A program is a step count, then one of these for each step, each as long as its tensors make it.

A tensor is a position in the call's table or, as ``~offset``, an offset into the workspace.
"""


class _Pool:
    """Fields that different threads write are 16 words apart, on separate pairs of lines."""

    BUSY, WORKERS = 0, 1
    CHUNKS_DONE = 16
    STEP, SCRATCH, TENSORS = 32, 33, 34
    SEATS = 64


class _Seat:
    # CLAIM is (threads in this step, next chunk, end chunk), 16 bits each. Since a chunk is won
    # by swapping all of it, a late worker can never join a step that has no scratch for it.
    CLAIM, ASLEEP, NUMBER, THREAD = 0, 1, 2, 3
    MUTEX, CONDITION = 16, 32
    WORDS = 48


POOL_BYTES = 8 * (_Pool.SEATS + MAX_THREADS * _Seat.WORDS)


def _seat(pool: Ptr, number: Index) -> Ptr:
    return pool + (_Pool.SEATS + number * _Seat.WORDS)


def _chunk_range(claim: Scalar) -> tuple[Scalar, Scalar]:
    return claim >> 16 & 0xFFFF, claim & 0xFFFF


def _has_chunks(seat: Ptr) -> Scalar:
    first, end = _chunk_range(atomic_load(seat + _Seat.CLAIM))
    return first < end


def run_units(step: Ptr, tensors: Ptr, scratch: Scalar, begin: Index, end: Index) -> None:
    call_address(step[StepRecord.FUNCTION], step[StepRecord.PARAMS], tensors, scratch, begin, end)


def _emit_take_chunks() -> None:
    """Thread ``me`` runs chunks from its own seat, then from the others', until none is left."""
    with function("take_chunks", 2) as (pool_address, me):
        pool = Ptr.at(pool_address, INT64)
        threads = atomic_load(_seat(pool, me) + _Seat.CLAIM) >> 32
        with loop(threads) as distance:
            word = _seat(pool, (me + distance) % threads) + _Seat.CLAIM
            claim, finished = Var(atomic_load(word)), Var(0)

            def is_open() -> Scalar:
                first, end = _chunk_range(claim.value)
                return (first < end) & (me < claim.value >> 32)

            with loop_while(is_open):
                first, end = _chunk_range(claim.value)
                own, count = distance.eq(0), end - first + 1 >> 1
                rest = claim.value + where(own, count << 16, -count)
                with when(compare_and_swap(word, claim.value, rest)):
                    # The step cannot end before these chunks do, so its record is safe to read.
                    step, chunk = Ptr.at(pool[_Pool.STEP], INT64), where(own, first, end - count)
                    units, chunks = step[StepRecord.UNITS], step[StepRecord.CHUNKS]
                    scratch = pool[_Pool.SCRATCH] + me * step[StepRecord.SCRATCH_STRIDE]
                    begin, stop = units * chunk // chunks, units * (chunk + count) // chunks
                    run_units(step, pool + _Pool.TENSORS, scratch, begin, stop)
                    finished.value += count
                claim.value = atomic_load(word)
            with when(finished.value > 0):
                atomic_add(pool + _Pool.CHUNKS_DONE, finished.value)


def _nanoseconds() -> Scalar:
    clock = Ptr.on_stack(INT64, 2)
    call_c("clock_gettime", time.CLOCK_MONOTONIC, clock)
    return clock[0] * 10**9 + clock[1]


def _spin_while(waiting: Callable[[], Scalar]) -> None:
    spins = Var(0)
    with loop_while(lambda: waiting() & (spins.value < _SPINS_BEFORE_YIELDING)):
        relax()
        spins.value += 1


def _emit_worker() -> None:
    with function("worker", 1) as (seat_address,):
        seat = Ptr.at(seat_address, INT64)
        me = seat[_Seat.NUMBER]
        pool = seat + -(_Pool.SEATS + me * _Seat.WORDS)
        with loop_while(lambda: me.eq(me)):
            _spin_while(lambda: ~_has_chunks(seat))
            with when(~_has_chunks(seat)):
                _doze(seat)
            call("take_chunks", pool, me)


def _doze(seat: Ptr) -> None:
    """Waits for chunks: for a while by offering the core to others, and then asleep."""
    deadline = _nanoseconds() + _IDLE_NANOSECONDS_BEFORE_SLEEP
    with loop_while(lambda: ~_has_chunks(seat) & (_nanoseconds() < deadline)):
        call_c("sched_yield")
    with when(~_has_chunks(seat)):
        call_c("pthread_mutex_lock", seat + _Seat.MUTEX)
        # The caller deals and then reads this flag, so one of the two sees the other's write.
        atomic_store(seat + _Seat.ASLEEP, 1)
        with when(~_has_chunks(seat)):
            call_c("pthread_cond_wait", seat + _Seat.CONDITION, seat + _Seat.MUTEX)
        atomic_store(seat + _Seat.ASLEEP, 0)
        call_c("pthread_mutex_unlock", seat + _Seat.MUTEX)


def _emit_share() -> None:
    """Runs the step that the pool describes on its threads, and returns when it is done."""
    with function("share", 1) as (pool_address,):
        pool = Ptr.at(pool_address, INT64)
        step = Ptr.at(pool[_Pool.STEP], INT64)
        _start_workers(pool, step[StepRecord.THREADS] - 1)
        threads = minimum(step[StepRecord.THREADS], pool[_Pool.WORKERS] + 1)
        chunks = step[StepRecord.CHUNKS]
        pool[_Pool.CHUNKS_DONE] = 0
        with loop(threads) as number:
            first, end = chunks * number // threads, chunks * (number + 1) // threads
            atomic_store(_seat(pool, number) + _Seat.CLAIM, threads << 32 | first << 16 | end)
        with loop(1, threads) as number:
            _wake(_seat(pool, number))
        call("take_chunks", pool, 0)

        def unfinished() -> Scalar:
            return atomic_load(pool + _Pool.CHUNKS_DONE) < chunks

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


def _emit_run() -> None:
    """Unless ``end`` is negative, keeps to the calling thread and to a part of the last step."""
    with function("run", 4) as (record, unaligned, begin, end):
        arguments = Ptr.at(record, INT64)
        program, pool = (Ptr.at(arguments[field], INT64) for field in (Call.PROGRAM, Call.POOL))
        workspace = unaligned + (CACHE_LINE - 1) & -CACHE_LINE
        tensors = Ptr.on_stack(INT64, MAX_TENSORS)
        position = Var(1)
        with loop(program[0]) as number:
            step = program + position.value
            count = step[StepRecord.TENSOR_COUNT]
            position.value += count + StepRecord.TENSORS
            with loop(count) as index:
                place = step[index + StepRecord.TENSORS]
                given = arguments[where(place < 0, 0, place + Call.TENSORS)]
                tensors[index] = where(place < 0, workspace + ~place, given)
            scratch = workspace + step[StepRecord.SCRATCH]

            shared = Var((end < 0) & (step[StepRecord.THREADS] > 1))
            with when(shared.value):
                shared.value = compare_and_swap(pool + _Pool.BUSY, 0, 1)
            with when(shared.value):
                pool[_Pool.STEP], pool[_Pool.SCRATCH] = step.address, scratch
                with loop(count) as index:
                    pool[index + _Pool.TENSORS] = tensors[index]
                call("share", pool)
                atomic_store(pool + _Pool.BUSY, 0)
            with when(~shared.value):
                partial = (end >= 0) & number.eq(program[0] - 1)
                stop = minimum(where(partial, end, 2**62), step[StepRecord.UNITS])
                run_units(step, tensors, scratch, where(partial, begin, 0), stop)


def emit() -> None:
    _emit_take_chunks()
    _emit_worker()
    _emit_share()
    _emit_run()

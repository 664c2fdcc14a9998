"""The scheduler's code and its pool of workers, loaded once and callable from Python."""

import ctypes
import mmap
import os
from collections.abc import Callable
from typing import NamedTuple

from opslib._core.exit import delaying_exit
from opslib._core.tensor_info import INT64
from .._codegen import Ptr, compiler
from .._codegen.system import call_c, function, return_word
from .._codegen.target import baseline_target
from . import scheduler

_METH_FASTCALL = 0x80


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class Runtime(NamedTuple):
    # The scheduler's `run_call`, without the GIL.
    run: Callable[[int, int, int, int], int]
    pool_address: int


def _emit() -> None:
    scheduler.emit_workers()
    # A builtin function, since a call through ctypes alone costs more than a small kernel does.
    with function("run_from_python", 3, result=INT64) as (_, objects, _):
        record, *numbers = (
            call_c("PyLong_AsLongLong", Ptr.at(objects, INT64)[n], result=INT64) for n in range(4)
        )
        thread = call_c("PyEval_SaveThread", result=INT64)
        failed_step = scheduler.run_call(Ptr.at(record, INT64), *numbers)
        call_c("PyEval_RestoreThread", thread)
        return_word(call_c("PyLong_FromLongLong", failed_step, result=INT64))


def _start() -> Runtime:
    # Optimising this code would delay the first configure, and save only nanoseconds.
    code = compiler.load("runtime", _emit, baseline_target(), optimization=0)
    memory = mmap.mmap(-1, scheduler.POOL_BYTES, mmap.MAP_PRIVATE)
    pool = (ctypes.c_char * len(memory)).from_buffer(memory)
    definition = _MethodDefinition(b"run", code.address("run_from_python"), _METH_FASTCALL, None)
    # Workers outlive the interpreter, so their code and their pool are never released.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((code, pool, definition)))
    # A child has no workers and no run in progress, whatever the parent was doing.
    os.register_at_fork(after_in_child=lambda: ctypes.memset(pool, 0, len(pool)))
    prototype = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    new_builtin = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    return Runtime(new_builtin(ctypes.addressof(definition), None, None), ctypes.addressof(pool))


_started: list[Runtime] = []


def runtime() -> Runtime:
    """Workers start later, with the first step that is worth sharing."""
    if not _started:
        with delaying_exit(), compiler.lock:
            if not _started:
                _started.append(_start())
    return _started[0]

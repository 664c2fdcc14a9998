"""The scheduler's code and its pool of workers, loaded once and callable from Python."""

import ctypes
import mmap
import os
from collections.abc import Callable
from typing import NamedTuple

from opslib._core.exit import delaying_exit
from opslib._core.tensor_info import INT64
from .._codegen import Ptr, Scalar, Var, compiler, when, where
from .._codegen.system import call_c, function, return_word
from .._codegen.target import baseline_target
from . import fresh_packs, scheduler, tables

_METH_FASTCALL = 0x80
_BUILTINS = b"run", b"run_fresh"


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


# Takes an address, a workspace, the start and the end of a window, and the packs.
Run = Callable[[int, int, int, int, tuple[object, ...]], int]


class Runtime(NamedTuple):
    # The scheduler's `run_call`, without the GIL. It ignores the packs.
    run: Run
    # The same for a template's address, once the packs have passed its checks.
    run_fresh: Run
    # `tables.fill`, on the addresses of its arguments.
    fill: Callable[[int, int, int], None]
    # The scheduler's `guest`, without the GIL.
    serve: Callable[[int, int, int], None]
    pool_address: int


def _run_released(record: Ptr, workspace: Scalar, begin: Scalar, end: Scalar) -> Scalar:
    result = Var(0)
    with when(begin.ne(end)):
        thread = call_c("PyEval_SaveThread", result=INT64)
        result.value = scheduler.run_call(record, workspace, begin, end)
        call_c("PyEval_RestoreThread", thread)
    return result.value


def _run_fresh(template: Ptr, scratch: Scalar, begin: Scalar, end: Scalar, packs: Scalar) -> Scalar:
    def run(record: Ptr, workspace: Scalar) -> Scalar:
        return _run_released(record, where(scratch.eq(0), workspace, scratch), begin, end)

    return fresh_packs.run_checked(template, packs, run)


def _emit() -> None:
    scheduler.emit_workers()
    with function("fill", 3) as addresses:
        tables.fill(*(Ptr.at(address, INT64) for address in addresses))
    # These become builtin functions, since a call through ctypes costs more than a small kernel.
    for name in _BUILTINS:
        with function(name.decode(), 3, result=INT64) as (_, objects, _):
            *integers, packs = (Ptr.at(objects, INT64)[n] for n in range(5))
            address, workspace, begin, end = (
                call_c("PyLong_AsLongLong", x, result=INT64) for x in integers
            )
            given = Ptr.at(address, INT64), workspace, begin, end
            result = _run_released(*given) if name == b"run" else _run_fresh(*given, packs)
            return_word(call_c("PyLong_FromLongLong", result, result=INT64))


def _start() -> Runtime:
    code = compiler.load(f"runtime {fresh_packs.OBJECT_WORDS}", _emit, baseline_target())
    memory = mmap.mmap(-1, scheduler.POOL_BYTES, mmap.MAP_PRIVATE)
    pool = (ctypes.c_char * len(memory)).from_buffer(memory)
    definitions = [
        _MethodDefinition(x, code.address(x.decode()), _METH_FASTCALL, None) for x in _BUILTINS
    ]
    # Workers outlive the interpreter, so their code and their pool are never released.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((code, pool, definitions)))
    # A child has no workers and no run in progress, whatever the parent was doing.
    os.register_at_fork(after_in_child=lambda: ctypes.memset(pool, 0, len(pool)))
    prototype = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    new_builtin = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    run, run_fresh = (new_builtin(ctypes.addressof(x), None, None) for x in definitions)
    fill = ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 3)(code.address("fill"))
    serve = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(code.address("guest"))
    return Runtime(run, run_fresh, fill, serve, ctypes.addressof(pool))


_started: list[Runtime] = []


def runtime() -> Runtime:
    """Workers start later, with the first step that is worth sharing."""
    if not _started:
        with delaying_exit(), compiler.lock:
            if not _started:
                _started.append(_start())
    return _started[0]

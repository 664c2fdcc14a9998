"""Keeping daemon threads out of C++ libraries while the process ends.

Python stops such a thread by unwinding its stack, which aborts the process inside pyopencl. The
C++ runtime then destroys LLVM's global objects, under any thread that is still compiling.
"""

import atexit
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

# A thread may be waiting for an event that nobody will ever complete.
_PATIENCE_SECONDS = 30

_visitors: list[int] = []
_closers: list[int] = []
os.register_at_fork(after_in_child=_visitors.clear)


@contextmanager
def delaying_exit() -> Iterator[None]:
    """The process ends only after this block. A thread that comes too late never enters it."""
    me = threading.get_ident()
    is_outermost = me not in _visitors
    _visitors.append(me)
    if _closers and is_outermost and me not in _closers:
        _visitors.remove(me)
        threading.Event().wait()
    try:
        yield
    finally:
        if me in _visitors:
            _visitors.remove(me)


class _Closer:
    def __del__(self) -> None:
        _closers.append(threading.get_ident())
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while _visitors and time.monotonic() < deadline:
            time.sleep(0.001)


# Python drops the arguments of exit handlers after it has run them all. So the program's own
# handlers can still wait for its threads, whenever they were registered.
atexit.register(id, _Closer())

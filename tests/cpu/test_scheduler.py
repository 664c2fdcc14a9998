"""The worker threads: when they start, that they rest, and that they never hold the process."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opslib import TensorPack, cpu, ops
from ..support.helpers import floats, noise, python

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads the thread list in /proc")

SET_UP = """
    import os, time
    import numpy as np
    from opslib import TensorInfo, cpu, ops

    def threads():
        return set(os.listdir("/proc/self/task"))

    def squares(size, threads):
        x = np.arange(size, dtype=np.float32)
        backend = cpu.Backend(threads=threads)
        kernel = backend.configure(ops.Activation("square"), src=TensorInfo.of(x))
        return lambda: np.array_equal(kernel(src=x), x * x)
"""


@on_linux
def test_workers_start_only_for_large_work_then_persist_and_sleep():
    code = """
    def state(thread):
        return open(f"/proc/self/task/{thread}/stat").read().rpartition(")")[2].split()[0]

    before = threads()
    assert squares(64, threads=4)() and threads() == before
    large = squares(2**20, threads=4)
    assert large()
    workers = threads() - before
    while any(state(worker) != "S" for worker in workers):
        time.sleep(0.01)
    assert large() and threads() - before == workers
    print(len(workers))
    """
    assert python(SET_UP + code) == "3\n"


@on_linux
def test_the_default_thread_count_follows_the_affinity():
    code = """
    print(cpu.Backend().threads)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    print(cpu.Backend().threads)
    """
    assert python(SET_UP + code).split() == [str(len(os.sched_getaffinity(0))), "1"]


@on_linux
def test_a_forked_child_gets_workers_of_its_own():
    code = """
    import threading
    large = squares(2**20, threads=3)
    threading.Thread(target=lambda: all(iter(large, False)), daemon=True).start()
    for _ in range(10):
        if (child := os.fork()) == 0:
            os._exit(0 if large() and len(threads()) == 3 else 1)
        print(os.waitpid(child, 0)[1], end="")
    """
    assert python(SET_UP + code) == "0" * 10


def test_serial_numbers_of_steps_may_wrap():
    code = """
    import ctypes
    from opslib.cpu._runtime.loader import runtime
    from opslib.cpu._runtime.scheduler import POOL_BYTES, _Pool, _Seat

    pool = (ctypes.c_int64 * (POOL_BYTES // 8)).from_address(runtime().pool_address)
    for word in (_Pool.TICKET, *(_Pool.SEATS + n * _Seat.WORDS + _Seat.CLAIM for n in range(3))):
        pool[word] = 2**63 - 3 * 2**16
    large = squares(2**20, threads=3)
    print(all(large() for _ in range(6)), pool[_Pool.TICKET] < 0)
    """
    assert python(SET_UP + code) == "True True\n"


@pytest.mark.usefixtures("eager_threads")
def test_steps_of_many_widths_from_many_callers_all_finish():
    x = noise(64, 257)
    expected = cpu.Backend(threads=1).configure(ops.Softmax(), src=floats(64, 257))(src=x)
    kernels = [
        cpu.Backend(threads=n).configure(ops.Softmax(), src=floats(64, 257)) for n in (2, 9, 3)
    ]

    def hammer(_):
        pack = TensorPack(src=x, dst=np.empty_like(x))
        for kernel in kernels * 300:
            pack["dst"].fill(0)
            kernel.run_op(pack)
            np.testing.assert_array_equal(pack["dst"], expected)

    with ThreadPoolExecutor(3) as callers:
        list(callers.map(hammer, range(3)))


def test_a_window_writes_only_its_own_outputs():
    relu = cpu.configure(ops.Activation("relu"), src=floats(1000))
    x, writers = np.ones(1000, np.float32), np.zeros(1000)
    parts = relu.window.split(4)
    for part in parts:
        y = np.zeros_like(x)
        relu.run_op({"src": x, "dst": y}, window=part)
        assert 0 < y.sum() < 1000
        writers += y
    assert len(parts) == 4
    assert (writers == 1).all()

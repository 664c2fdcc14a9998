"""Runs that meet the end of the process, a signal handler or another floating-point mode."""

import ctypes
import sys
import threading

import numpy as np
import onnx
import pytest

from opslib import cpu, interop, ops
from ..support.helpers import floats, python

DAEMON = """
    import itertools, sys, threading, time
    import numpy as np
    from opslib import TensorInfo, cl, cpu, ops

    def product(backend, size):
        x = np.ones((size, size), np.float32)
        kernel = backend.configure(ops.MatMul(), lhs=TensorInfo.of(x), rhs=TensorInfo.of(x))
        return lambda: kernel(lhs=x, rhs=x)

    def serve():
        work = sys.argv[1]
        runs = {"cpu": lambda: product(cpu, 1024), "cl": lambda: product(cl, 256)}
        run = runs[work]() if work in runs else lambda: product(cpu, next(sizes))
        while True:
            run()
            ready.set()

    ready, sizes = threading.Event(), itertools.count(17)
    threading.Thread(target=serve, daemon=True).start()
    ready.wait()
    time.sleep(float(sys.argv[2]))
    print("done")
"""


@pytest.mark.parametrize("work", ["cpu", "cl", "compiling"])
def test_the_process_ends_cleanly_while_a_daemon_thread_works(work, request, tmp_path):
    if work == "cl":
        request.getfixturevalue("cl_backend")
    for delay in (0.02, 0.05):
        cache = {"OPSLIB_CACHE_DIR": tmp_path / str(delay)} if work == "compiling" else {}
        assert python(DAEMON, work, delay, **cache) == "done\n"


def test_an_exit_handler_can_still_wait_for_a_thread_that_compiles():
    code = """
        import atexit, threading

        def last_words():
            go.set()
            worker.join()

        atexit.register(last_words)
        from opslib import TensorInfo, cpu, ops

        def work():
            go.wait()
            print(cpu.configure(ops.Softmax(), src=TensorInfo((5,), "float32")).outputs)

        go, worker = threading.Event(), threading.Thread(target=work, daemon=True)
        worker.start()
    """
    assert python(code) == "('dst',)\n"


def at_every_line(interruption, run):
    """Calls ``interruption`` between any two of the library's lines, as a signal could."""

    def trace(frame, event, _):
        if frame.f_globals.get("__name__", "").startswith("opslib"):
            interruption()
            return trace
        return None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        return run()
    finally:
        sys.settrace(previous)


def test_a_model_that_is_called_in_the_middle_of_a_call(backend, tmp_path):
    text = "g (float[4,4] x) => (float[4,4] y) { a = MatMul(x, x) y = MatMul(a, x) }"
    onnx.save(onnx.parser.parse_model('<opset_import: ["": 18]> ' + text), tmp_path / "m.onnx")
    model, ones = interop.load(tmp_path / "m.onnx").bind(backend), np.ones((4, 4), np.float32)
    inner = []
    (outer,) = at_every_line(lambda: inner.append(model(2 * ones)[0]), lambda: model(ones))
    assert (outer == 16).all()
    assert len(inner) > 10
    assert (np.array(inner) == 128).all()


def test_an_interruption_that_needs_more_scratch_leaves_the_first_block_alone():
    code = """
        import numpy as np
        from opslib import TensorInfo, cpu, ops
        from opslib.cpu._runtime.kernel import _thread_scratch as scratch
        from tests.core.test_interruptions import at_every_line

        x = np.ones((300, 300), np.float32)
        kernel = cpu.configure(ops.MatMul(), lhs=TensorInfo.of(x), rhs=TensorInfo.of(x))
        # The allocator hands blocks of this size straight back to the system.
        grow = lambda: scratch.reserve(max(scratch.block[0] + 1, 2**26))
        print(at_every_line(grow, lambda: kernel(lhs=x, rhs=x)).min())
    """
    assert python(code) == "300.0\n"


@pytest.fixture
def flush_to_zero():
    torch = pytest.importorskip("torch")
    yield torch.set_flush_denormal
    torch.set_flush_denormal(False)


def scaling():
    x = np.full(1 << 21, 1e-40, np.float32)
    infos = {"lhs": floats(x.size), "rhs": floats(1)}
    return cpu.Backend(threads=3).configure(ops.Binary("mul"), **infos), x, np.float32([1])


def test_workers_use_the_mode_of_their_caller(flush_to_zero):
    kernel, x, one = scaling()
    for flushes in (True, False, True, False):
        flush_to_zero(flushes)
        for _ in range(5):
            assert np.count_nonzero(kernel(lhs=x, rhs=one).view(np.int32)) == x.size * (not flushes)


def test_a_lent_thread_uses_the_callers_mode_and_gets_its_own_back(flush_to_zero):
    (kernel, x, one), word = scaling(), ctypes.c_int64
    entry, y, afterwards = cpu.EntryPoint(kernel), np.empty_like(x), []

    @ctypes.CFUNCTYPE(None, word, ctypes.CFUNCTYPE(None, word, word), word, word)
    def parallel_for(state, task, argument, count):
        def work():
            flush_to_zero(True)
            for index in range(count):
                task(argument, index)
            afterwards.append((x[:1] * one).view(np.int32)[0])

        (thread := threading.Thread(target=work)).start()
        thread.join()

    pool = (word * 2)(ctypes.cast(parallel_for, ctypes.c_void_p).value, 0)
    tensors = (word * 3)(*(array.ctypes.data for array in (x, one, y)))
    run = ctypes.CFUNCTYPE(ctypes.c_int, *[word] * 6)(entry.address)
    table, lender = ctypes.addressof(tensors), ctypes.addressof(pool)
    assert run(entry.context, table, 0, 0, len(kernel.window), lender) == 0
    assert (y.tobytes(), afterwards) == (x.tobytes(), [0])

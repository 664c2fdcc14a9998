"""Configuring from many threads, forking in the middle of it, and Ctrl-C."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opslib import TensorPack, cpu, ops
from opslib.cpu._runtime import kernel as _kernel
from ..support.cpu_samples import SAMPLES
from ..support.helpers import floats, noise, python


def test_eight_threads_configure_prepare_and_run_at_once(backend):
    cases = [SAMPLES[name] for name in ("conv", "pool", "int8 conv", "softmax")] * 2
    start = threading.Barrier(len(cases))

    def result(case):
        kernel = backend.configure(case.op, **case.infos)
        (first, x), *constants = case.inputs.items()
        return kernel(kernel.prepare(**dict(constants)), {first: x}).tobytes()

    def together(case):
        start.wait()
        return {result(case) for _ in range(10)}

    with ThreadPoolExecutor(len(cases)) as threads:
        assert list(threads.map(together, cases)) == [{result(case)} for case in cases]


def test_a_child_works_whatever_other_threads_were_doing_at_the_fork(tmp_path):
    code = """
        import itertools, os, signal, threading
        import numpy as np
        from opslib import TensorInfo, cpu, ops

        x = np.random.default_rng(0).standard_normal((200, 999), np.float32)
        backend = cpu.Backend(threads=3)
        shared = backend.configure(ops.Softmax(), src=TensorInfo.of(x))
        expected = shared(src=x)

        def compile_forever():
            for width in itertools.count(2):
                backend.configure(ops.Softmax(), src=TensorInfo((1, width), "float32"))

        def run_forever():
            while True:
                shared(src=x)

        for work in (compile_forever, run_forever, run_forever):
            threading.Thread(target=work, daemon=True).start()
        for n in range(15):
            if (child := os.fork()) == 0:
                signal.alarm(120)
                own = backend.configure(ops.Reduce("max", axes=1), src=TensorInfo.of(x[:, : n + 2]))
                is_right = np.array_equal(own(src=x[:, : n + 2]), x[:, : n + 2].max(1))
                os._exit(not (is_right and shared(src=x).tobytes() == expected.tobytes()))
            print(os.waitpid(child, 0)[1], end="", flush=True)
        os._exit(0)
    """
    assert python(code, OPSLIB_CACHE_DIR=tmp_path) == "0" * 15


@pytest.mark.parametrize("name", ["cpu", "cl"])
def test_ctrl_c_in_a_long_loop(name, request):
    if name == "cl":
        request.getfixturevalue("cl_backend")
    code = """
        import os, signal, sys, threading
        import numpy as np
        import opslib
        from opslib import TensorInfo, ops

        signal.signal(signal.SIGINT, signal.default_int_handler)
        x, w = np.ones((1, 30, 30, 8), np.float32), np.ones((8, 3, 3, 8), np.float32)
        backend = getattr(opslib, sys.argv[1])
        conv = backend.configure(ops.Conv2d(), src=TensorInfo.of(x), weights=TensorInfo.of(w))
        for n in range(40):
            assert (conv(src=x, weights=w) == 72).all()
            try:
                threading.Timer(0.02 + n / 2000, os.kill, (os.getpid(), signal.SIGINT)).start()
                while True:
                    conv(src=x, weights=w)
            except KeyboardInterrupt:
                print(end="!")
    """
    assert python(code, name) == "!" * 40


def interrupted(work, line):
    """Whether ``work`` got as far as that many lines of opslib, where it was interrupted."""
    lines = iter(range(line, -1, -1))

    def trace(frame, event, argument):
        if event == "line" and next(lines) == 0:
            raise KeyboardInterrupt
        return trace if frame.f_globals["__name__"].startswith("opslib") else None

    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def test_an_interrupt_at_any_line_of_a_first_run(monkeypatch):
    x, w = noise(4, 40), noise(24, 40)
    layer = cpu.configure(ops.FullyConnected(), src=floats(4, 40), weights=floats(24, 40))
    expected, line = layer(src=x, weights=w), 0
    while True:
        monkeypatch.setattr(_kernel, "_thread_scratch", _kernel._ThreadScratch())
        _kernel._thread_scratch.reserve(1)
        pack = TensorPack(src=x, weights=w, dst=np.zeros_like(expected))
        if not interrupted(lambda pack=pack: layer.run_op(pack), line):
            break
        nbytes, address, memory = _kernel._thread_scratch.block
        assert (nbytes, address) == (memory.nbytes, memory.ctypes.data)
        layer.run_op(pack)
        np.testing.assert_array_equal(pack["dst"], expected)
        line += 1
    assert line > 50

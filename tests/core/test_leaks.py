"""Memory levels off. Each test measures a process of its own."""

import pytest

from ..support.helpers import python

pytestmark = pytest.mark.slow

SET_UP = """
    import ctypes, gc, resource, sys
    import numpy as np
    import opslib
    from opslib import TensorInfo, TensorPack, ops

    backend = getattr(opslib, sys.argv[1]).Backend()

    def resident():
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

    def report_growth(work, warm_up, count):
        for n in range(warm_up):
            work(n)
        before = resident()
        for n in range(warm_up, warm_up + count):
            work(n)
        print(resident() - before)
"""
MIB = 2**20


@pytest.fixture(params=["cpu", "cl"])
def name(request):
    if request.param == "cl":
        request.getfixturevalue("cl_backend")
    return request.param


def test_a_million_runs(name):
    code = """
    x = np.ones(8, np.float32)
    if sys.argv[1] == "cl":
        import pyopencl.array
        x = pyopencl.array.to_device(backend.queue, x)
    relu = backend.configure(ops.Activation("relu"), src=TensorInfo.of(x))
    pack = TensorPack(src=x, dst=x)

    def run(n):
        event = relu.run_op(pack if n % 50 else TensorPack(pack))
        if event and n % 200 == 199:
            event.wait()

    report_growth(run, 20_000, 1_000_000)
    """
    assert int(python(SET_UP + code, name)) < 2 * MIB


def test_thousands_of_kernels_configured_and_dropped(name):
    code = """
    def cycle(n):
        x, w = np.ones((1 + n % 5, 32), np.float32), np.ones((64, 32), np.float32)
        op = ops.FullyConnected(activation=ops.Activation("clamp", max=n + 1))
        kernel = backend.configure(op, src=TensorInfo.of(x), weights=TensorInfo.of(w))
        kernel(kernel.prepare(weights=w), src=x)

    report_growth(cycle, 500, 3000)
    """
    assert int(python(SET_UP + code, name)) < 2 * MIB


def test_code_is_unloaded_and_compiling_keeps_little(tmp_path):
    code = """
    def cycle(n):
        backend.configure(ops.Activation(lambda x: x * n), src=TensorInfo((4,), "float32"))

    report_growth(cycle, 400, 1000)
    """
    # llvmlite never frees the callbacks of a pass builder, and one cannot be used twice.
    assert int(python(SET_UP + code, "cpu", OPSLIB_CACHE_DIR=tmp_path)) < 1000 * 4096

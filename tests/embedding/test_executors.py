"""A host's executor, lent from Python."""

import pickle
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opslib import ConfigError, cpu, ops
from ..support.helpers import floats, noise, python

X, W = noise(200, 64), noise(64, 64, seed=1)


def layers(**options):
    net, name = ops.GraphBuilder(), "x"
    for _ in range(4):
        name = net.add(ops.Softmax(), src=net.add(ops.FullyConnected(), src=name, weights="w"))
    backend = cpu.Backend(threads=3, **options)
    return backend.configure(net.build(y=name), x=floats(200, 64), w=floats(64, 64))


class Immediate:
    def submit(self, function, *arguments):
        (future := Future()).set_result(function(*arguments))
        return future


def test_the_same_bytes_from_many_callers_even_on_the_executor_itself():
    expected = layers()(x=X, w=W)
    with ThreadPoolExecutor(2) as executor:
        kernel = layers(executor=executor)
        prepared = kernel.prepare(w=W)
        assert_array_equal(kernel(prepared, x=X), expected)
        for result in executor.map(lambda _: kernel(prepared, x=X), range(50)):
            assert_array_equal(result, expected)
        assert_array_equal(pickle.loads(pickle.dumps(kernel))(x=X, w=W), expected)


def test_a_busy_or_an_immediate_executor_blocks_nothing():
    expected, release = layers()(x=X, w=W), Event()
    with ThreadPoolExecutor(1) as executor:
        executor.submit(release.wait)
        result = layers(executor=executor)(x=X, w=W)
        release.set()
    assert_array_equal(result, expected)
    assert_array_equal(layers(executor=Immediate())(x=X, w=W), expected)


@pytest.mark.slow
def test_the_hosts_threads_do_the_work_and_no_other_starts():
    code = """
        import ctypes, os, threading
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np
        from opslib import TensorInfo, cpu, ops

        names, both = set(), threading.Event()

        @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 2)
        def note(src, dst, begin, end):
            names.add(threading.current_thread().name)
            both.set() if len(names) == 2 else both.wait(60)
            return 0

        class Noting(ops.CustomOperator):
            def infer(self, src):
                return src

            def on_cpu(self, src, dst):
                return cpu.CKernel(note, units=8, cycles=1e7)

        before, net = len(os.listdir("/proc/self/task")), ops.GraphBuilder()
        graph = net.build(y=net.add(Noting(), src=net.add(ops.Softmax(), src="x")))
        backend = cpu.Backend(threads=2, executor=ThreadPoolExecutor(1, "host"))
        backend.configure(graph, x=TensorInfo((99, 999), "float32"))(x=np.ones((99, 999), "f"))
        print(sorted(names), len(os.listdir("/proc/self/task")) - before)
    """
    assert python(code) == "['MainThread', 'host_0'] 1\n"


def test_an_executor_that_is_shut_down_raises_before_anything_is_written():
    with ThreadPoolExecutor(1) as executor:
        kernel = layers(executor=executor)
    y = np.zeros_like(X)
    with pytest.raises(RuntimeError, match="after shutdown"):
        kernel.run_op({"x": X, "w": W, "y": y})
    assert not y.any()


def test_only_threads_can_be_lent():
    with ProcessPoolExecutor(1) as processes:
        for executor in processes, ThreadPoolExecutor, 4:
            with pytest.raises(ConfigError, match="executor must be one of threads"):
                cpu.Backend(executor=executor)

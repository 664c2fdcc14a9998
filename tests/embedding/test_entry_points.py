"""Kernels called as C functions, and from numba."""

import ctypes
import gc
import weakref
from ctypes import c_int, c_int64, c_void_p

import numba
import numpy as np
import pytest
from hypothesis import given
from numba.core.errors import TypingError
from numpy.testing import assert_array_equal

from opslib import Dim, PackError, TensorInfo, cpu, ops, testing
from ..support.helpers import floats, noise, python

ENTRY = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_void_p)
TASK = ctypes.CFUNCTYPE(None, c_void_p, c_int64)
PARALLEL_FOR = ctypes.CFUNCTYPE(None, c_void_p, TASK, c_void_p, c_int64)


class Pool:
    def __init__(self):
        self.counts = []
        self._function = PARALLEL_FOR(self._backward)
        self.struct = (c_void_p * 2)(ctypes.cast(self._function, c_void_p), 77)

    def _backward(self, state, task, argument, count):
        self.counts.append((state, count))
        for index in reversed(range(count)):
            task(argument, index)


def call(entry, tensors, begin, end, pool=None):
    pointers = (c_void_p * len(entry.slots))(*(tensors[slot].ctypes.data for slot in entry.slots))
    workspace = np.empty(entry.workspace_size + 1, np.uint8)[1:]
    return ENTRY(entry.address)(entry.context, pointers, workspace.ctypes.data, begin, end, pool)


@pytest.mark.usefixtures("eager_threads")
@given(testing.cases())
def test_any_kernel_gives_the_bytes_that_run_op_does(case):
    kernel = cpu.Backend(threads=3).configure(case.op, **case.infos)
    expected = {slot: np.zeros_like(x) for slot, x in case.expected.items()}
    kernel.run_op(case.inputs, expected)
    constants = dict(list(case.inputs.items())[1:])
    for entry in (cpu.EntryPoint(kernel), cpu.EntryPoint(kernel, kernel.prepare(**constants))):
        for pool in (None, Pool()):
            outputs = {slot: np.ones_like(x) for slot, x in expected.items()}
            for part in kernel.window.split(2):
                lent = pool and pool.struct
                assert call(entry, case.inputs | outputs, part.start, part.stop, lent) == 0
            assert [x.tobytes() for x in outputs.values()] == [
                x.tobytes() for x in expected.values()
            ]


def test_a_graph_shares_each_step_through_a_lent_pool():
    nodes = ops.Node(ops.Softmax(), src="x", dst="y"), ops.Node(ops.Softmax(0), src="y", dst="z")
    kernel = cpu.Backend(threads=3).configure(ops.Graph(nodes), x=floats(300, 300))
    tensors, pool = {"x": noise(300, 300), "z": noise(300, 300)}, Pool()
    assert call(cpu.EntryPoint(kernel), tensors, 0, 1, pool.struct) == 0
    assert pool.counts == [(77, 3), (77, 3)]
    assert_array_equal(tensors["z"], kernel(x=tensors["x"]))


def relu(*shape, dtype="float32"):
    return cpu.EntryPoint(cpu.configure(ops.Activation("relu"), src=TensorInfo(shape, dtype)))


def test_a_bad_window_writes_nothing():
    entry, tensors = relu(999), {"src": noise(999), "dst": np.full(999, 7, np.float32)}
    units = len(entry.kernel.window)
    windows = (-1, 1), (0, units + 1), (2, 1), (1, 1)
    assert [call(entry, tensors, *window) for window in windows] == [1, 1, 1, 0]
    assert (tensors["dst"] == 7).all()


def dense_layer():
    return cpu.configure(ops.FullyConnected(), src=floats(2, 8), weights=floats(3, 8))


def test_an_entry_point_keeps_its_constants_and_takes_no_raw_ones():
    kernel, tensors = dense_layer(), {"src": noise(2, 8), "dst": noise(2, 3)}
    entry = cpu.EntryPoint(kernel, kernel.prepare(weights=noise(3, 8)))
    gc.collect()
    assert entry.slots == ("src", "dst")
    call(entry, tensors, 0, len(kernel.window))
    assert_array_equal(tensors["dst"], kernel(src=noise(2, 8), weights=noise(3, 8)))
    with pytest.raises(PackError, match="raw tensor"):
        cpu.EntryPoint(kernel, {"weights": noise(3, 8)})


@numba.njit
def compiled(entry, *tensors):
    entry.run(*tensors)


both_ways = pytest.mark.parametrize("run", [compiled, compiled.py_func], ids=["numba", "python"])


@both_ways
def test_numba_runs_in_place_and_with_a_workspace(run):
    x = noise(5, 7)
    run(relu(5, 7), x, x)
    assert_array_equal(x, np.maximum(noise(5, 7), 0))

    entry, src, dst = cpu.EntryPoint(dense_layer()), noise(2, 8), noise(2, 3)
    src.flags.writeable = False
    run(entry, src, noise(3, 8), dst, np.empty(entry.workspace_size, np.uint8))
    assert_array_equal(dst, entry.kernel(src=src, weights=noise(3, 8)))


@both_ways
def test_numba_checks_its_tensors(run):
    entry, x = relu(8), noise(16)
    frozen = np.frombuffer(bytes(32), np.float32)
    for tensors, message in [
        ((x[:8], x[:7]), "'dst' must have shape"),
        ((x[:8], x[4:12]), "overlaps 'src'"),
        ((x[4:12], x[:8]), "overlaps 'src'"),
        ((x[:8], x[::2]), "'dst' must be"),
        ((np.zeros(8), x[:8]), "'src' must"),
        ((x[:8], frozen), "'dst'"),
        ((x[:8],), "takes tensors for 'src', 'dst'"),
    ]:
        with pytest.raises((PackError, TypingError), match=message):
            run(entry, *tensors)
    assert_array_equal(x, noise(16))
    with pytest.raises(PackError, match="'workspace' must have at least"):
        run(cpu.EntryPoint(dense_layer()), noise(2, 8), noise(3, 8), noise(2, 3), np.zeros(1, "B"))


@both_ways
def test_prepared_weights_need_only_the_entry_points_workspace(run):
    x, weights = noise(1, 9, 9, 8), noise(37, 3, 3, 8)
    infos = {"src": TensorInfo.of(x), "weights": TensorInfo.of(weights)}
    kernel = cpu.Backend(threads=3).configure(ops.Conv2d(padding=1), **infos)
    entry, y = cpu.EntryPoint(kernel, kernel.prepare(weights=weights)), noise(1, 9, 9, 37)
    assert entry.workspace_size < kernel.workspace_size
    run(entry, x, y, np.empty(entry.workspace_size, np.uint8))
    assert_array_equal(y, kernel(src=x, weights=weights))


def test_a_typed_list_keeps_its_entry_points_alive():
    @numba.njit
    def run_all(layers, x, results):
        for n, layer in enumerate(layers):
            layer.run(x, results[n], np.empty(layer.workspace_size, np.uint8))

    kernel, results = dense_layer(), np.zeros((3, 2, 3), np.float32)
    packs = (kernel.prepare(weights=np.full((3, 8), n, np.float32)) for n in range(3))
    layers = numba.typed.List(cpu.EntryPoint(kernel, pack) for pack in packs)
    watcher = weakref.ref(entry := cpu.EntryPoint(kernel, kernel.prepare(weights=noise(3, 8))))
    other = numba.typed.List([entry])
    del entry
    gc.collect()
    assert watcher() is not None
    run_all(layers, np.ones((2, 8), np.float32), results)
    assert results[:, 0, 0].tolist() == [0, 8, 16]
    del other
    assert watcher() is None


def test_numba_takes_float16_as_its_bits():
    x = np.float16([-1, 2])
    compiled(relu(2, dtype="float16"), x.view(np.uint16), x.view(np.uint16))
    assert x.tolist() == [0, 2]


def test_numba_takes_a_global_that_is_then_dropped():
    code = """
        import gc, numba, numpy as np
        from opslib import TensorInfo, cpu, ops

        x = np.float32([1, 2])
        add = cpu.configure(ops.Binary("add"), lhs=TensorInfo.of(x), rhs=TensorInfo.of(x))
        entry = cpu.EntryPoint(add, add.prepare(rhs=x))

        @numba.njit
        def increase(x):
            entry.run(x, x)

        increase(x)
        del entry, add
        gc.collect()
        litter = [np.full(size, 9, np.uint8) for size in range(999)]
        increase(x)
        print(x)
    """
    assert python(code) == "[3. 6.]\n"


def test_the_sizes_of_a_call_follow_its_tensors():
    kernel = cpu.configure(ops.Pad([(1, 1), (0, 0)]), src=floats(Dim("n", max=9), 4))
    entry, pool = cpu.EntryPoint(kernel), Pool()
    workspace = np.empty(entry.workspace_size + 1, np.uint8)[1:]
    for n, status in (9, 0), (2, 0), (10, 6), (0, 6), (-(2**63), 6):
        x, y, sizes = noise(9, 4), np.ones((11, 4), np.float32), np.int64([n])
        pointers = (c_void_p * 3)(*(array.ctypes.data for array in (x, y, sizes)))
        arguments = pointers, workspace.ctypes.data, 0, len(kernel.window), pool.struct
        assert ENTRY(entry.address)(entry.context, *arguments) == status
        written = np.pad(x[:n], [(1, 1), (0, 0)]) if status == 0 else x[:0]
        assert_array_equal(y[: len(written)], written)
        assert (y[len(written) :] == 1).all()


@both_ways
def test_numba_reads_sizes_and_checks_strides(run):
    wide = noise(9, 8)
    src = TensorInfo((Dim("n", max=7), 3), "float32", strides=wide.strides)
    entry = cpu.EntryPoint(cpu.configure(ops.Slice([slice(None, None, 2)]), src=src))
    workspace = np.empty(entry.workspace_size, np.uint8)
    run(entry, wide[:5, 2:5], y := noise(3, 3), workspace)
    assert_array_equal(y, wide[:5:2, 2:5])
    for x, message in (
        (wide[:8, :3], "'n'.* from 1 to 7"),
        (wide[:4, :3], "shape"),
        (wide[:5, ::3], "strides"),
    ):
        with pytest.raises(PackError, match=message):
            run(entry, x, y, workspace)

"""The OpenCL backend's side of the contract: arrays, queues, events and device memory."""

import gc
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pyopencl
import pyopencl.array
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opslib import ConfigError, DeviceError, PackError, TensorInfo, TensorPack, cl, cpu, ops
from opslib.cl import _devices
from opslib.cl._runtime import kernel as _kernel
from opslib.cl._runtime.lanes import SCRATCH
from ..support.helpers import floats, noise, python

UNORDERED = pyopencl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
COMPLETE = pyopencl.command_execution_status.COMPLETE

NET = ops.Graph(
    [
        ops.Node(ops.Conv2d(padding=1, activation="tanh"), src="x", weights="w", dst="a"),
        ops.Node(ops.Permute((0, 2, 1, 3)), src="a", dst="b"),
        ops.Node(ops.Binary("add"), lhs="a", rhs="b", dst="y"),
    ]
)
INFOS = {"x": floats(1, 9, 9, 8), "w": floats(8, 3, 3, 8)}
X, W = noise(1, 9, 9, 8), noise(8, 3, 3, 8) / 16


def expected(x):
    return cpu.configure(NET, **INFOS)(x=x, w=W)


@pytest.fixture(params=[0, UNORDERED], ids=["in order", "out of order"])
def queue(request, cl_backend):
    if request.param & ~cl_backend.queue.device.queue_properties:
        pytest.skip("this device has no out-of-order queues")
    return pyopencl.CommandQueue(cl_backend.queue.context, properties=request.param)


@pytest.fixture
def net(cl_backend):
    return cl_backend.configure(NET, **INFOS)


def put(queue, values, skip=0):
    """On the device, ``skip`` elements into a buffer that has as many to spare at its end."""
    whole = np.pad(values.ravel(), skip, constant_values=99)
    return pyopencl.array.to_device(queue, whole)[skip : skip + values.size].reshape(values.shape)


@pytest.mark.parametrize("skip", [0, 1, 3, 64])
def test_arrays_work_at_any_offset(net, queue, skip):
    x, w, y = (put(queue, values, skip) for values in (X, W, np.zeros_like(X)))
    workspace = put(queue, np.zeros(net.workspace_size, np.uint8), skip)
    event = net.run_op({"x": x, "w": w, "y": y, "workspace": workspace}, queue=queue)
    assert isinstance(event, pyopencl.Event)
    assert_allclose(y.get(), expected(X), atol=1e-5)
    for array in (y, workspace):
        whole = np.empty(array.size + 2 * skip, array.dtype)
        pyopencl.enqueue_copy(queue, whole, array.base_data)
        assert (np.delete(whole, np.s_[skip : skip + array.size]) == 99).all()


def test_runs_never_block_and_are_chained_by_events(net, queue):
    constants, gate = net.prepare(w=put(queue, W)), pyopencl.UserEvent(queue.context)
    ping, pong = put(queue, X), put(queue, np.zeros_like(X))
    packs = TensorPack(x=ping, y=pong), TensorPack(x=pong, y=ping)
    try:
        net.run_op(constants, packs[0], queue=queue, wait_for=[gate])
        *_, last = (net.run_op(constants, packs[n % 2], queue=queue) for n in range(1, 30))
        assert last.command_execution_status != COMPLETE
        assert ping.events == [last]
    finally:
        gate.set_status(COMPLETE)
    result, serial = ping.get(), X
    for _ in range(30):
        serial = net(constants, x=serial)
    assert_array_equal(result, serial)


def test_the_events_of_an_array_are_honoured_across_queues(net, queue, cl_backend):
    gate, source = pyopencl.UserEvent(queue.context), put(queue, X)
    x, w, y = (put(cl_backend.queue, values) for values in (0 * X, W, 0 * X))
    x.add_event(pyopencl.enqueue_copy(queue, x.data, source.data, wait_for=[gate]))
    queue.flush()
    try:
        net.run_op({"x": x, "w": w, "y": y})
    finally:
        gate.set_status(COMPLETE)
    assert_allclose(y.get(), expected(X), atol=1e-5)


def test_one_kernel_serves_many_threads_and_queues(net, queue):
    constants, start = net.prepare(w=W), threading.Barrier(8)

    def work(number):
        own = queue if number % 2 else pyopencl.CommandQueue(queue.context)
        x = put(own, X * number)
        start.wait()
        return [y.get() for y in [net(constants, x=x, queue=own) for _ in range(10)]]

    with ThreadPoolExecutor(8) as threads:
        for number, results in enumerate(threads.map(work, range(8))):
            assert_array_equal(results, [net(constants, x=X * number)] * 10)


def test_outputs_are_where_the_inputs_are(net, queue):
    assert isinstance(net(x=X, w=W), np.ndarray)
    on_device = net(x=put(queue, X), w=W)
    assert isinstance(on_device, pyopencl.array.Array)
    assert TensorInfo.of(on_device) == net.infos["y"]
    assert_array_equal(on_device.get(), net(x=X, w=W))


def test_calling_takes_a_strided_array_and_run_op_does_not(cl_backend, queue):
    copy = cl_backend.configure(ops.Reshape((3, 2)), src=floats(3, 2))
    values = noise(4, 5)
    strided = put(queue, values, 1)[3:1:-1, ::2].T
    assert_array_equal(copy(src=strided).get(), values[3:1:-1, ::2].T)
    with pytest.raises(PackError, match="C-contiguous"):
        copy.run_op({"src": strided, "dst": put(queue, noise(3, 2))})


def test_in_place_and_overlaps_on_the_device(cl_backend, queue):
    square = cl_backend.configure(ops.Activation("square"), src=floats(512))
    reshape = cl_backend.configure(ops.Reshape((2, -1)), src=floats(512))
    whole = put(queue, np.full(2048, 3, np.float32))
    part = whole.data.get_sub_region(2048, 2048)
    alias = pyopencl.array.Array(queue, (512,), np.float32, data=part)
    for src, dst in ((whole[:512], whole[1:513]), (whole[500:1012], alias)):
        with pytest.raises(PackError, match="partly overlaps"):
            square.run_op({"src": src, "dst": dst})
    square.run_op({"src": whole[1:513], "dst": whole[1:513]}).wait()
    event = reshape.run_op({"src": whole[:512], "dst": whole[:512].reshape(2, 256)})
    assert event.command_type == pyopencl.command_type.MARKER
    assert whole.get().tolist() == [3] + [9] * 512 + [3] * 1535


def test_foreign_things_are_refused(net, cl_backend):
    home = cl_backend.queue
    abroad = pyopencl.CommandQueue(pyopencl.Context([home.device]))
    locked = pyopencl.Buffer(home.context, pyopencl.mem_flags.READ_ONLY, X.nbytes)
    for arguments, message in [
        ({"x": put(abroad, X)}, r"another OpenCL context; configure with cl.Backend\(queue="),
        ({"queue": abroad}, "queue must be a CommandQueue on the kernel's context"),
        ({"wait_for": [3]}, "wait_for must list pyopencl events"),
        ({"y": pyopencl.array.Array(home, X.shape, X.dtype, data=locked)}, "read-only"),
        (cpu.configure(NET, **INFOS).prepare(w=W), "another kernel's layout"),
        (cl.Backend(queue=abroad).configure(NET, **INFOS).prepare(w=W), "another kernel's layout"),
    ]:
        with pytest.raises(PackError, match=message):
            net(**{"x": X, "w": W, **arguments})
    with pytest.raises(PackError, match=r"is on an OpenCL device; use opslib\.cl"):
        cpu.configure(NET, **INFOS)(x=put(home, X), w=W)
    with pytest.raises(ConfigError, match=r"a pyopencl\.CommandQueue"):
        cl.Backend(queue=home.context)


def test_a_tensor_beyond_the_devices_allocation_limit_is_refused(cl_backend):
    too_large = floats(cl_backend.queue.device.max_mem_alloc_size // 4 + 1)
    assert "can allocate at once" in cl_backend.validate(ops.Activation(), src=too_large).reason


def test_device_memory_goes_with_its_owner(cl_backend):
    queue = pyopencl.CommandQueue(cl_backend.queue.context)
    kernel = cl.Backend(queue=queue).configure(NET, **INFOS)
    constants, pack = (
        kernel.prepare(w=W),
        TensorPack(x=put(cl_backend.queue, X), y=put(cl_backend.queue, X)),
    )
    kernel.run_op(constants, pack)
    queue.finish()
    buffers = (
        constants["w"].snapshot.buffers[0].memory,
        kernel._lane.reserve(SCRATCH, 0),
        kernel._launches()[0].params.buffer,
    )
    watched = [pyopencl.Buffer.from_int_ptr(buffer.int_ptr) for buffer in buffers]
    gc.disable()
    try:
        del buffers, constants, kernel, queue
        # A driver may let go of a finished command's buffers a moment after it reports the end.
        for _ in range(500):
            if (counts := [buffer.reference_count for buffer in watched]) == [1, 1, 1]:
                break
            time.sleep(0.01)
        assert counts == [1, 1, 1]
    finally:
        gc.enable()


def test_copies_of_host_arrays_are_released_after_an_error(net, monkeypatch):
    watched = []

    def failing(plan, launches, chains, schedule, places, *_):
        watched.extend(
            pyopencl.Buffer.from_int_ptr(buffer.int_ptr) for buffer, _ in places.values()
        )
        pyopencl.Buffer(net._queue.context, pyopencl.mem_flags.READ_WRITE, 0)

    monkeypatch.setattr(_kernel, "Run", failing)
    with pytest.raises(DeviceError, match=r"Graph: .*INVALID_BUFFER_SIZE") as kept_alive:
        net(x=X, w=W)
    assert kept_alive.value.__traceback__ is not None
    assert [buffer.reference_count for buffer in watched] == [1, 1, 1]


def test_building_is_silent(cl_backend, capfd):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fresh = cl.Backend(queue=pyopencl.CommandQueue(cl_backend.queue.context))
        fresh.configure(NET, **INFOS)(x=X, w=W)
    assert capfd.readouterr() == ("", "")


TRY_BOTH = """
    import numpy as np
    from opslib import DeviceError, TensorInfo, cl, cpu, ops

    def attempt(action):
        try:
            print(action(), flush=True)
        except DeviceError as error:
            print(error, flush=True)

    x = np.float32([-2])
    absolute = lambda backend: backend.configure(ops.Activation("abs"), src=TensorInfo.of(x))
"""


def test_without_a_driver_the_cpu_works_and_cl_says_what_to_install():
    code = """
    import pyopencl, sys
    from opslib.__main__ import main

    pyopencl.get_platforms = list
    attempt(lambda: absolute(cpu)(src=x))
    attempt(lambda: absolute(cl))
    sys.argv[1:] = ["info"]
    main()
    """
    works, refusal, *info = python(TRY_BOTH + code).splitlines()
    assert works == "[2.]"
    assert "pip install 'pyopencl[pocl]'" in refusal
    assert refusal in info[-1]


@pytest.mark.parametrize(
    ("host", "usable"),
    [
        ("pthread-x86_64-unknown-linux-gnu-generic", False),
        ("pthread-x86_64-pc-linux-gnu-skylake-avx512", True),
        ("pthread-aarch64-unknown-linux-gnu-generic", True),
    ],
)
def test_a_pocl_that_does_not_know_the_cpu_is_passed_over(host, usable):
    version = f"OpenCL 3.0 PoCL HSTR: {host}"
    device = SimpleNamespace(version=version, available=1, compiler_available=1)
    assert _devices._can_compile(device) == usable


def test_pyopencl_ctx_chooses_the_device(cl_backend):
    code, device = TRY_BOTH + "    attempt(cl.Backend)", cl_backend.queue.device
    platform = pyopencl.get_platforms().index(device.platform)
    assert device.name.strip() in python(code, PYOPENCL_CTX=f"{platform}:0")
    assert "PYOPENCL_CTX='no such thing' fits none of" in python(code, PYOPENCL_CTX="no such thing")


@pytest.mark.usefixtures("cl_backend")
def test_use_after_a_fork_raises():
    code = """
    import os
    kernel = absolute(cl)
    if os.fork() == 0:
        attempt(lambda: kernel.run_op({"src": x, "dst": x}))
        attempt(lambda: kernel.prepare(src=x))
        attempt(cl.Backend)
        os._exit(0)
    os.wait()
    attempt(lambda: kernel(src=x))
    """
    *refusals, parent = python(TRY_BOTH + code).splitlines()
    assert ["after a fork" in line for line in refusals] == [True] * 3
    assert parent == "[2.]"


def test_info_lists_what_this_machine_has(cl_backend):
    code = "import runpy; runpy.run_module('opslib', run_name='__main__')"
    lines = python(code, "info", OPSLIB_CACHE_DIR="/some/where").splitlines()
    assert cpu.targets()[-1] in lines[0]
    assert lines[1].split() == ["Threads:", str(cpu.Backend().threads)]
    assert lines[2].endswith("/some/where")
    (default,) = (line for line in lines if line.endswith("[default]"))
    assert cl_backend.queue.device.name.strip() in default


@pytest.mark.usefixtures("cl_backend")
def test_a_run_does_not_wait_for_an_upload():
    # In a process of its own, which an alarm can end if the run does wait.
    code = """
    import pyopencl.array, signal
    queue, kernel = cl.Backend().queue, absolute(cl)
    y, gate = pyopencl.array.empty(queue, 1, np.float32), pyopencl.UserEvent(queue.context)
    y.add_event(pyopencl.enqueue_copy(queue, y.data, x, wait_for=[gate], is_blocking=False))
    signal.alarm(60)
    for _ in range(3):
        kernel.run_op({"src": y, "dst": y})
    gate.set_status(pyopencl.command_execution_status.COMPLETE)
    print(y.get())
    """
    assert python(TRY_BOTH + code) == "[2.]\n"


def test_a_strided_input_is_read_only_after_its_producer(cl_backend, queue):
    absolute = cl_backend.configure(ops.Activation("abs"), src=floats(4))
    x, ones = (put(cl_backend.queue, np.full(8, value, np.float32)) for value in (0, -1))
    gate = pyopencl.UserEvent(queue.context)
    filled = pyopencl.enqueue_copy(queue, x.data, ones.data, wait_for=[gate])
    queue.flush()
    threading.Timer(0.1, gate.set_status, [COMPLETE]).start()
    assert absolute(src=x[::2], wait_for=iter([filled])).get().tolist() == [1] * 4

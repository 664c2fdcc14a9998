"""Small steps that share a launch, and runs that are enqueued from native code."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pyopencl.array
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opslib import Dim, OutOfRangeError, TensorInfo, TensorPack, cl, cpu, ops
from opslib._core.operator import resolve
from opslib.cl._chains import source_of
from opslib.cl._runtime import chaining
from opslib.cl._runtime import kernel as _kernel
from opslib.cl._runtime.programs import Built, Programs
from opslib.cl._runtime.replay import Replay
from ..support.cl_samples import SAMPLES, posing_as
from ..support.helpers import floats, noise
from .test_runtime import UNORDERED

# The first two steps do not depend on each other, so a chain plays them side by side. PoCL's time
# to compile doubles with each loop of barriers, so it could not build a much longer chain.
BRANCHES = ops.Graph(
    [
        ops.Node(ops.Softmax(), src="x", dst="a"),
        ops.Node(ops.LayerNorm(), src="x", dst="b"),
        ops.Node(ops.Binary("sub"), lhs="a", rhs="b", dst="y"),
    ]
)
FOUR_STEPS = ops.Graph([ops.Node(ops.LayerNorm(), src=a, dst=b) for a, b in pairwise("xabcy")])


@pytest.fixture(params=[0, UNORDERED], ids=["in order", "out of order"])
def gpu(request, cl_backend):
    if request.param & ~cl_backend.queue.device.queue_properties:
        pytest.skip("this device has no out-of-order queues")
    queue = pyopencl.CommandQueue(cl_backend.queue.context, properties=request.param)
    return posing_as(cl.Backend(queue=queue), is_gpu=True)


def pack_for(backend, kernel, **inputs):
    arrays = {slot: pyopencl.array.to_device(backend.queue, x) for slot, x in inputs.items()}
    like = inputs[kernel.inputs[0]]
    return TensorPack(arrays, y=pyopencl.array.zeros(backend.queue, like.shape, like.dtype))


def run_of(pack):
    ((run, *_),) = pack._calls.values()
    return run


def check_again_and_again(backend, kernel, x):
    """Later runs of a pack take other ways than its first."""
    reference, pack = cpu.configure(kernel.op, x=TensorInfo.of(x)), pack_for(backend, kernel, x=x)
    for shift in range(4):
        pack["x"].set(moved := np.roll(x, shift))
        kernel.run_op(pack)
        assert_allclose(pack["y"].get(), reference(x=moved), rtol=2e-5, atol=1e-6)
    return run_of(pack)


@pytest.mark.slow
def test_steps_share_a_launch_at_the_sizes_where_they_are_small(gpu):
    kernel = gpu.configure(BRANCHES, x=floats(Dim("rows", max=9000), 48))
    assert len(check_again_and_again(gpu, kernel, noise(3, 48))._launches) == 1
    check_again_and_again(gpu, kernel, noise(700, 48))
    assert len(check_again_and_again(gpu, kernel, noise(9000, 48))._launches) > 1


@pytest.mark.slow
@pytest.mark.parametrize(("layers", "has_weights"), [(150, False), (70, True)])
def test_equal_layers_share_a_link_and_fill_several_launches(gpu, layers, has_weights):
    """A launch ends when its script is full, or when it can take no more buffers."""
    x, names = noise(3, 48), ["x", *(f"t{n}" for n in range(layers - 1)), "y"]
    biases = {f"b{n}": np.roll(x[0], n) for n in range(layers if has_weights else 0)}
    graph = ops.Graph(
        ops.Node(ops.LayerNorm(), src=a, dst=b, **{"bias": f"b{n}"} if biases else {})
        for n, (a, b) in enumerate(pairwise(names))
    )
    infos = {slot: TensorInfo.of(array) for slot, array in (biases | {"x": x}).items()}
    kernel = gpu.configure(graph, **infos)
    pack, expected = (
        pack_for(gpu, kernel, x=x, **biases),
        cpu.configure(graph, **infos)(biases, x=x),
    )
    for _ in range(3):
        pack["y"].fill(0)
        kernel.run_op(pack)
        assert_allclose(pack["y"].get(), expected, rtol=1e-4, atol=1e-5)
    assert len(run_of(pack)._launches) == 2


@pytest.mark.slow
def test_a_long_run_is_replayed_on_an_ordered_queue(cl_backend, monkeypatch):
    monkeypatch.setattr(_kernel, "build_chains", lambda *_: {})
    kernel = cl_backend.configure(FOUR_STEPS, x=floats(3, 48))
    run = check_again_and_again(cl_backend, kernel, noise(3, 48))
    assert [type(x) is Replay for x in run._replayed] == [False, True, False]


@pytest.mark.slow
def test_an_interrupted_second_run_spoils_no_later_one(cl_backend, monkeypatch):
    monkeypatch.setattr(_kernel, "build_chains", lambda *_: {})
    kernel, x = cl_backend.configure(FOUR_STEPS, x=floats(3, 48)), noise(3, 48)
    pack = pack_for(cl_backend, kernel, x=x)
    kernel.run_op(pack)
    expected = pack["y"].get()
    with (
        patch.object(Built, "copy", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        kernel.run_op(pack)
    for _ in range(3):
        kernel(x=-x)
        pack["y"].fill(0)
        kernel.run_op(pack)
        assert_array_equal(pack["y"].get(), expected)


@pytest.mark.slow
def test_steps_run_apart_if_their_chain_does_not_build(gpu, monkeypatch):
    monkeypatch.setattr(chaining, "source_of", lambda *_: "#error too large")
    kernel = gpu.configure(BRANCHES, x=floats(3, 48))
    assert len(check_again_and_again(gpu, kernel, noise(3, 48))._launches) == 3


@pytest.mark.slow
def test_threads_share_a_chain(gpu):
    rows = 300 if gpu._device.has_tensor_cores else 3
    kernel = gpu.configure(BRANCHES, x=floats(rows, 48))
    with ThreadPoolExecutor(4) as pool:
        inputs = (noise(rows, 48) * n for n in range(1, 9))
        runs = pool.map(lambda x: check_again_and_again(gpu, kernel, x), inputs)
        assert {len(run._launches) for run in runs} == {1}


@pytest.mark.slow
def test_a_bad_index_is_still_reported(gpu):
    nodes = [
        ops.Node(ops.Activation("tanh"), src="x", dst="a"),
        ops.Node(ops.Gather(out_of_range="error"), src="a", indices="at", dst="b"),
        ops.Node(ops.Activation("relu"), src="b", dst="y"),
    ]
    inputs = {"x": noise(3, 48), "at": np.int32([2, 0, 1])}
    kernel = gpu.configure(ops.Graph(nodes), **{s: TensorInfo.of(x) for s, x in inputs.items()})
    pack = pack_for(gpu, kernel, **inputs)
    for _ in range(3):
        kernel.run_op(pack)
    pack["at"].set(np.int32([2, 3, 1]))
    with pytest.raises(OutOfRangeError, match="3"):
        kernel.run_op(pack)


def test_each_thread_hears_only_of_its_own_bad_index(gpu):
    """All runs on a queue read their checks back from one buffer."""
    x, op = noise(3, 48), ops.Gather(out_of_range="error")
    kernel = gpu.configure(op, src=TensorInfo.of(x), indices=TensorInfo((3,), "int32"))

    def failures(index):
        arrays = {"src": x, "indices": np.int32([0, index, 1]), "dst": x}
        pack = TensorPack({s: pyopencl.array.to_device(gpu.queue, y) for s, y in arrays.items()})
        count = 0
        for _ in range(100):
            try:
                kernel.run_op(pack)
            except OutOfRangeError:
                count += 1
        return count

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(failures, (2, 3, 0, -4))) == [0, 100, 0, 100]


def test_a_checked_run_waits_for_no_unrelated_one_on_an_unordered_queue(gpu):
    if gpu.queue.properties != UNORDERED or gpu._device.has_tensor_cores:
        pytest.skip("needs a queue that runs out of order")
    arrays = {"src": noise(3, 48), "indices": np.int32([0, 2, 1]), "dst": noise(3, 48)}
    op = ops.Gather(out_of_range="error")
    kernel = gpu.configure(op, **{slot: TensorInfo.of(x) for slot, x in arrays.items()})
    arrays["workspace"] = np.zeros(kernel.workspace_size, np.uint8)
    first, second = (
        {slot: pyopencl.array.to_device(gpu.queue, x) for slot, x in arrays.items()} for _ in "12"
    )
    gate = pyopencl.UserEvent(gpu.queue.context)
    with ThreadPoolExecutor(2) as pool:
        try:
            held = pool.submit(kernel.run_op, first, wait_for=[gate])
            while not (first["dst"].events and first["dst"].events[-1].command_execution_status):
                assert not held.done()
            pool.submit(kernel.run_op, second).result(timeout=60)
            assert not held.done()
        finally:
            gate.set_status(pyopencl.command_execution_status.COMPLETE)


@pytest.mark.usefixtures("tensor_cores")
@pytest.mark.parametrize("tokens", [1, 3, 40])
def test_a_decoder_in_a_chain_gives_the_same_bytes_as_apart(gpu, monkeypatch, tokens):
    net, x = ops.GraphBuilder(), "x"
    for _ in range(12):
        x = net.add(ops.BlockFullyConnected(), src=x, weights="codes", scales="scales")
        heads = net.add(ops.Reshape((1, 4, -1, 128)), src=x)
        y = net.add(ops.Attention(), query=heads, key="keys", value="keys")
        y = net.add(ops.Binary("add"), lhs=x, rhs=net.add(ops.Reshape((-1, 512)), src=y))
        x = net.add(ops.LayerNorm(), src=y)
    shapes = {"x": (tokens, 512), "scales": (512, 16), "keys": (1, 2, 700, 128)}
    inputs = {slot: (noise(*shape) / 9).astype(np.float16) for slot, shape in shapes.items()}
    inputs["codes"] = np.random.default_rng(0).integers(256, size=(512, 256), dtype=np.uint8)
    infos = {slot: TensorInfo.of(x) for slot, x in inputs.items()}
    infos["keys"] = TensorInfo((1, 2, Dim("keys", max=1024), 128), "float16")
    kernel = gpu.configure(graph := net.build(y=x), **infos)
    monkeypatch.setattr(_kernel, "build_chains", lambda *_: {})
    expected = gpu.configure(graph, **infos)(inputs)
    pack = pack_for(gpu, kernel, **inputs)
    for _ in range(20):
        kernel.run_op(pack)
        assert_array_equal(pack["y"].get(), expected)
    assert np.isfinite(expected).all()
    assert len(run_of(pack)._launches) < (5 if tokens < 5 else 40)


@pytest.mark.usefixtures("tensor_cores")
@pytest.mark.parametrize("rows", [5, 200, 1500])
def test_products_in_a_chain_give_the_same_bytes_as_apart(gpu, monkeypatch, rows):
    nodes = [
        ops.Node(ops.FullyConnected("relu"), src="x", weights="up", dst="a"),
        ops.Node(ops.FullyConnected(), src="a", weights="down", dst="b"),
        ops.Node(ops.Binary("add"), lhs="x", rhs="b", dst="c"),
        ops.Node(ops.LayerNorm(), src="c", dst="y"),
    ]
    shapes = {"x": (rows, 128), "up": (320, 128), "down": (128, 320)}
    inputs = {slot: noise(*shape).astype(np.float16) for slot, shape in shapes.items()}
    infos = {slot: TensorInfo.of(x) for slot, x in inputs.items()}
    kernel = gpu.configure(ops.Graph(nodes), **infos)
    assert kernel._chains
    monkeypatch.setattr(_kernel, "build_chains", lambda *_: {})
    expected = gpu.configure(ops.Graph(nodes), **infos)(inputs)
    pack = pack_for(gpu, kernel, **inputs)
    for _ in range(50):
        kernel.run_op(pack)
        assert_array_equal(pack["y"].get(), expected)


@pytest.mark.usefixtures("tensor_cores")
def test_a_chain_ends_if_most_of_its_groups_are_not_resident(gpu):
    # A compute unit holds at most 2,048 work-items at a time.
    resident = 2048 * gpu._device.compute_units
    x = noise(resident // 16, 1024)
    inflated = posing_as(gpu, is_gpu=True, compute_units=64 * gpu._device.compute_units)
    kernel = inflated.configure(FOUR_STEPS, x=TensorInfo.of(x))
    pack = pack_for(gpu, kernel, x=x)
    for _ in range(5):
        kernel.run_op(pack)
    (launch,) = run_of(pack)._launches
    assert launch.work[0] >= 4 * resident
    assert_allclose(pack["y"].get(), cpu.configure(FOUR_STEPS, x=TensorInfo.of(x))(x=x), atol=1e-5)


@pytest.mark.slow
def test_every_kind_of_link_may_come_twice_in_a_chain(cl_backend):
    """Each name that a kernel's files declare must be one that a chain can make unique."""
    gpu = posing_as(cl_backend, is_gpu=True, compute_units=4)
    plans = (gpu._plan(case.op, resolve(case.op, case.infos)) for case in SAMPLES.values())
    # The end of a source is its kernel's own file.
    links = {step.source[-300:]: step for plan in plans for step in plan.steps if step.may_be_link}
    assert len(links) > 10
    for step in links.values():
        source = source_of([step, replace(step, source=step.source + "\n")], gpu._device)
        built = Programs.of(gpu.queue).build(source, gpu._device.options, name="chain")
        assert built.kernel.num_args > 2

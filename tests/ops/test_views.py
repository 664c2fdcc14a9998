"""Strided views as inputs and outputs."""

import pickle
from dataclasses import replace

import numpy as np
import pyopencl.array
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opslib import ConfigError, Dim, PackError, TensorInfo, cpu, ops, testing
from opslib._core.layouts import dense_strides
from ..support.cpu_samples import SAMPLES
from ..support.helpers import floats, noise


def view(array):
    return TensorInfo.of(array, strided=True)


def in_wider_tensors(sample, slots, axes):
    """The sample with those slots as parts of tensors that are longer on those axes."""
    infos = dict(sample.infos)
    for slot in infos.keys() & set(slots):
        shape = [
            size + 3 * (axis - infos[slot].ndim in axes)
            for axis, size in enumerate(infos[slot].shape)
        ]
        infos[slot] = replace(infos[slot], strides=dense_strides(shape, infos[slot].dtype.itemsize))
    return testing.VaryingCase(sample.op, infos, sample)


HOT = [
    f"{name} in {dtype}"
    for name in ("conv", "depthwise", "two rows")
    for dtype in ("uint8", "float16")
]
HOT += "large winograd", "winograd in int8", "skipped padding", "dots", "pool by axis", "max pool"
HOT += "attention by tiles", "attention by rows", "whole rows"


@pytest.mark.parametrize("axes", [(-1,), (-1, -2, -3)], ids=["channels", "crop"])
@pytest.mark.parametrize("name", HOT)
def test_hot_kernels_work_on_views_where_they_lie(backend, name, axes):
    sample = SAMPLES[name]
    slots = ["src", "query", "key", "value", "mask"] + ["dst"] * (len(axes) == 1)
    case = in_wider_tensors(sample, slots, axes)
    kernel = backend.configure(case.op, **case.infos)
    testing.check_varying_kernel(kernel, case)
    if isinstance(backend, cpu.Backend):
        assert kernel.algorithm.count("copy") == (name == "whole rows")


@pytest.mark.parametrize("op", [ops.Softmax(), ops.LayerNorm(), ops.Activation("tanh")], ids=str)
def test_padded_rows_are_worked_on_in_place(backend, op):
    memory = noise(9, 40)
    rows, expected = memory[:, 3:24], memory.copy()
    kernel = backend.configure(op, src=view(rows), dst=view(rows))
    assert "copy" not in kernel.algorithm
    kernel.run_op({"src": rows, "dst": rows})
    expected[:, 3:24] = testing.Case(op, {"src": expected[:, 3:24]}).expected["dst"]
    assert_allclose(memory, expected, atol=1e-6)


def test_views_that_share_no_element_do_not_overlap(backend):
    wide = noise(6, 48)
    first, expected = wide[:, :16], wide.copy()
    kernel = backend.configure(ops.Activation("neg"), src=view(first), dst=view(first))
    for _ in range(2):
        kernel.run_op({"src": first, "dst": wide[:, 16:32]})
    expected[:, 16:32] = -first
    with pytest.raises(PackError, match="'dst' partly overlaps 'src'"):
        kernel.run_op({"src": first, "dst": wide[:, 15:31]})
    assert_array_equal(wide, expected)


def test_in_place_needs_the_same_strides(backend):
    square = noise(8, 8)
    kernel = backend.configure(ops.Activation("neg"), src=view(square), dst=view(square.T))
    assert kernel.in_place == ()
    with pytest.raises(PackError, match="'dst' overlaps 'src'"):
        kernel.run_op({"src": square, "dst": square.T})


def test_a_pack_must_have_the_strides():
    kernel = cpu.configure(ops.Activation("neg"), src=view(noise(4, 8)[:, :5]))
    for _ in range(2):
        assert_array_equal(kernel(src=noise(4, 8)[:, 2:7]), -noise(4, 8)[:, 2:7])
    for other in noise(4, 5), noise(4, 9)[:, :5]:
        with pytest.raises(PackError, match=r"'src' must have strides \(32, 4\)"):
            kernel(src=other)


def test_a_cache_is_read_up_to_its_live_length(backend):
    cache, query = noise(1, 2, 64, 16), noise(1, 2, 1, 16, seed=1)
    live = TensorInfo((1, 2, Dim("keys", max=64), 16), "float32", strides=cache.strides)
    kernel = backend.configure(ops.Attention(), query=TensorInfo.of(query), key=live, value=live)
    assert "copy" not in kernel.algorithm
    for n in 1, 64, 23:
        inputs = {"query": query, "key": cache[:, :, :n], "value": cache[:, :, :n]}
        testing.check_outputs(testing.Case(ops.Attention(), inputs), kernel(**inputs))


def test_strided_constants_are_prepared_and_pickled():
    weights, x = noise(20, 30)[::-2, 3:19], noise(5, 16)
    kernel = cpu.configure(ops.FullyConnected(), src=TensorInfo.of(x), weights=view(weights))
    prepared = kernel.prepare(weights=weights)
    for each, constants in (kernel, prepared), pickle.loads(pickle.dumps((kernel, prepared))):
        assert_allclose(each(constants, src=x), x @ weights.T, atol=1e-5)


def test_views_on_a_device(cl_backend):
    wide = pyopencl.array.to_device(cl_backend.queue, expected := noise(6, 48))
    src, dst = wide[::-1, 32:], wide[:, 8:24]
    kernel = cl_backend.configure(ops.Activation("neg"), src=view(src), dst=view(dst))
    kernel.run_op({"src": src, "dst": dst})
    expected[:, 8:24] = -expected[::-1, 32:]
    assert_array_equal(wide.get(), expected)
    assert kernel(src=src).strides == dst.strides


def test_copies_around_slices_are_gone(backend):
    net = ops.GraphBuilder()
    gate, up = net.add(ops.Split(2, axis=-1), src=net.add(ops.MatMul(), lhs="x", rhs="w"))
    gated = net.add(ops.Binary("mul"), lhs=net.add(ops.Activation("swish"), src=gate), rhs=up)
    crop = net.add(ops.Slice(np.s_[:, 4:20]), src=gated)
    graph = net.build(y=net.add(ops.FullyConnected(), src=crop, weights="v"))
    case = testing.Case(graph, {"x": noise(9, 8), "w": noise(8, 64), "v": noise(20, 16)})
    kernel = backend.configure(graph, **case.infos)
    assert "copy" not in kernel.algorithm
    testing.check_kernel(kernel, case)


@pytest.mark.parametrize(
    ("strides", "message"),
    [((12,), "2 multiples of the 4 bytes"), ((12, 2), "multiples"), ((2**46, 4), r"2\*\*46")],
)
def test_bad_strides(strides, message):
    with pytest.raises(ConfigError, match=message):
        TensorInfo((3, 3), "float32", strides=strides)


@pytest.mark.parametrize("strides", [(0, 4), (8, 4), (4, 4)])
def test_only_inputs_may_repeat_elements(strides):
    info = TensorInfo((3, 3), "float32", strides=strides)
    x = np.lib.stride_tricks.as_strided(noise(9), (3, 3), strides)
    assert_array_equal(cpu.configure(ops.Activation("neg"), src=info)(src=x), -x)
    with pytest.raises(ConfigError, match="dst must be at strides that keep its elements apart"):
        cpu.configure(ops.Activation("neg"), src=floats(3, 3), dst=info)

"""One kernel for every size in a range."""

import pickle
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from opslib import ConfigError, Dim, PackError, TensorInfo, TensorPack, cpu, ops, reference, testing
from opslib.cpu._codegen import compiler
from opslib.testing._case import STRATEGIES
from opslib.testing._layouts import with_dim
from ..support.helpers import floats, noise
from ..support.varying_samples import SAMPLES

N = Dim("n", max=40)


@pytest.mark.slow
@pytest.mark.usefixtures("eager_threads")
@pytest.mark.parametrize("target", cpu.targets())
@pytest.mark.parametrize("name", SAMPLES)
def test_each_way_on_cpu(name, target):
    case, backends = SAMPLES[name], (cpu.Backend(threads=n, target=target) for n in (1, 3))
    kernel, twin = (backend.configure(case.op, **case.infos) for backend in backends)
    testing.check_varying_kernel(kernel, case, twins=[twin])


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SAMPLES if not name.endswith(" in uint8")])
def test_each_way_on_cl(name, cl_backend):
    case = SAMPLES[name]
    testing.check_varying_kernel(cl_backend.configure(case.op, **case.infos), case)


@pytest.mark.parametrize("target", cpu.targets())
@pytest.mark.parametrize("name", ["dense in float32", "dense in int8", "1-D conv in uint8"])
def test_every_tile_height(name, target):
    case = SAMPLES[name]
    kernel = cpu.Backend(target=target).configure(case.op, **case.infos)
    for n in range(1, 70):
        sized = case.at(n=n, b=2)
        testing.check_outputs(sized, kernel(**sized.inputs))


# Their first axis counts no batch, or their parameters may hold on to it.
_UNBATCHED = {
    ops.Range,
    ops.Graph,
    ops.Reshape,
    ops.BroadcastTo,
    ops.Split,
    ops.TopK,
    ops.Pad,
    ops.BlockGather,
    ops.Fill,
    ops.PriorBoxes,
    ops.BatchToSpace,
}


@pytest.mark.slow
@pytest.mark.parametrize("operator", [x for x in STRATEGIES if x not in _UNBATCHED])
@settings(max_examples=3 * settings().max_examples)
@given(st.data())
def test_the_batch_axis_can_vary(operator, data):
    sample = data.draw(testing.cases(operator))
    slot, info = next(iter(sample.infos.items()))
    least_rank = (
        3
        if operator
        in (ops.MatMul, ops.LayerNorm, ops.BlockFullyConnected, ops.DynamicFullyConnected)
        else 1
    )
    has_channels = any(
        getattr(x.quantization, "axis", None) is not None for x in sample.infos.values()
    )
    if (
        info.ndim < least_rank
        or not info.size
        or has_channels
        or getattr(sample.op, "axis", 1) % info.ndim == 0
    ):
        return
    broadcasts = operator in (ops.Binary, ops.Compare, ops.Select, ops.Formula, ops.MatMul)
    if broadcasts and info.shape[0] == 1:
        return
    case = testing.VaryingCase(sample.op, dict(sample.infos), sample)
    dim = Dim(
        "batch", min=info.shape[0], max=info.shape[0] + 3 * (operator is not ops.GatherElements)
    )
    assert next(with_dim(case, slot, 0, dim), None)


def test_batch_to_space_takes_any_number_of_whole_blocks():
    op = ops.BatchToSpace(2)
    kernel = cpu.configure(
        op,
        src=floats(4 * N, 2, 3, 5),
    )
    for n in 1, 3:
        inputs = {"src": noise(4 * n, 2, 3, 5)}
        kernel.run_op(inputs, outputs := {"dst": np.empty((n, 4, 6, 5), np.float32)})
        testing.check_outputs(testing.Case(op, inputs), outputs)


def block():
    net = ops.GraphBuilder()
    wide = net.add(ops.MatMul(), lhs="x", rhs="w")
    heads = net.add(ops.Permute((0, 2, 1, 3)), src=net.add(ops.Reshape((1, N, 3, 8)), src=wide))
    mixed = net.add(ops.Attention(), query=heads, key=heads, value=heads)
    rows = net.add(ops.Reshape((-1, 24)), src=net.add(ops.Permute((0, 2, 1, 3)), src=mixed))
    places = net.add(ops.Gather(), src="table", indices=net.add(ops.Range(N - 1, -1, -1)))
    total = net.add(ops.Binary("add"), lhs=rows, rhs=places)
    return net.build(y=total, mean=net.add(ops.Reduce("mean", axes=0), src=total))


def test_a_graph_runs_at_every_size_without_compiling(backend, monkeypatch):
    constants = {"w": noise(16, 24) / 4, "table": noise(40, 24)}
    infos = {"x": floats(N, 16), **{slot: TensorInfo.of(x) for slot, x in constants.items()}}
    kernel = backend.configure(block(), **infos)
    assert kernel.dims == (N,)
    assert kernel.infos["y"] == floats(N, 24)
    assert "copy" not in kernel.algorithm
    prepared = kernel.prepare(**constants)
    monkeypatch.setattr(compiler, "load", None)
    for n in 40, 1, 2, 17, 5, 39:
        expected = reference.run(block(), {"x": noise(n, 16), **constants}, **infos)
        for ours, theirs in zip(kernel(prepared, x=noise(n, 16)), expected.values(), strict=True):
            assert_allclose(ours, theirs, atol=1e-5)


def test_a_kernel_pickles_with_its_dims():
    constants = {"w": noise(16, 24), "table": noise(40, 24)}
    kernel = cpu.configure(block(), x=floats(N, 16), w=floats(16, 24), table=floats(40, 24))
    copy, prepared = pickle.loads(pickle.dumps((kernel, kernel.prepare(**constants))))
    assert (copy.op, copy.infos) == (kernel.op, kernel.infos)
    assert_array_equal(copy(prepared, x=noise(7, 16))[0], kernel(x=noise(7, 16), **constants)[0])


@pytest.mark.parametrize("pack", [dict, TensorPack])
@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((41, 3, 44), "'src0' has 'n' = 41, which must be from 1 to 40"),
        ((0, 3, 3), "'src0' has 'n' = 0"),
        ((5, 4, 9), "'src1' has 'm' = 4, which must be from 1 to 3"),
        ((5, 3, 9), r"'dst' must have shape \(n \+ m, 2\), which is \(8, 2\) for 'n' = 5, 'm' = 3"),
    ],
)
def test_bad_sizes_are_named_and_nothing_is_written(backend, pack, sizes, message):
    kernel = backend.configure(ops.Concat(), src0=floats(N, 2), src1=floats(Dim("m", max=3), 2))
    for _ in range(2):
        kernel.run_op(pack(src0=noise(2, 2), src1=noise(1, 2), dst=noise(3, 2)))
    first, second, joined = (np.full((n, 2), n, np.float32) for n in sizes)
    with pytest.raises(PackError, match=message):
        kernel.run_op(pack(src0=first, src1=second, dst=joined))
    assert (joined == sizes[2]).all()


def test_one_name_is_one_size(backend):
    kernel = backend.configure(ops.Binary("add"), lhs=floats(N), rhs=floats(N))
    held = TensorPack(lhs=noise(3))
    for n in 3, 3, 1, 4:
        if n == 3:
            assert_array_equal(kernel(held, rhs=noise(3)), 2 * noise(3))
            continue
        with pytest.raises(PackError, match=f"'rhs' has 'n' = {n}, but 'lhs' has 3"):
            kernel.run_op(held, {"rhs": noise(n), "dst": noise(n)})
    with pytest.raises(PackError, match="'lhs' cannot be prepared, since 'n' varies"):
        kernel.prepare(lhs=noise(3))


def test_sizes_may_grow_from_run_to_run():
    net = ops.GraphBuilder()
    turned = net.add(ops.Permute((1, 0)), src=net.add(ops.Softmax(), src="x"))
    kernel = cpu.configure(net.build(y=turned), x=floats(Dim("n", max=2**30), 8))
    for n in 1, 2, 2**15, 2**15 + 1, 2**18, 3:
        assert (kernel(x=np.zeros((n, 8), np.float32)) == np.full((8, n), 0.125)).all()


def test_windows_share_out_the_units_of_each_run():
    kernel = cpu.configure(ops.Softmax(), src=floats(Dim("n", max=9000), 64))
    for n, parts in product((1, 7, 8999), (2, 5)):
        x, counts = noise(n, 64), np.zeros(n, int)
        for window in kernel.window.split(parts):
            kernel.run_op({"src": x, "dst": (y := np.zeros_like(x))}, window=window)
            assert y.any(axis=1).sum() <= n // parts + 3
            counts += y.any(axis=1)
        assert (counts == 1).all()


def test_an_output_info_configures_the_next_kernel(backend):
    first = backend.configure(ops.Pad([(2, 1)]), src=floats(N))
    second = backend.configure(ops.Activation("relu"), src=first.infos["dst"])
    assert_array_equal(second(src=first(src=noise(9))), np.pad(noise(9), (2, 1)).clip(0))


def test_an_index_is_checked_against_the_size_of_the_run(backend):
    op = ops.Gather(out_of_range="error")
    kernel = backend.configure(op, src=floats(N), indices=TensorInfo((1,), "int32"))
    assert kernel(src=noise(6), indices=np.int32([5])) == noise(6)[5]
    with pytest.raises(IndexError, match="Gather: an index is out of range"):
        kernel(src=noise(5), indices=np.int32([5]))


@pytest.mark.parametrize(
    ("op", "infos", "message"),
    [
        (
            ops.Conv2d(padding=1),
            {"src": floats(1, 8, N, 4), "weights": floats(4, 3, 3, 4)},
            "Conv2d: axis 2 of src cannot vary, got n",
        ),
        (
            ops.Conv2d(),
            {"src": floats(1, 1, N, 4), "weights": floats(4, 1, 3, 4)},
            "Conv2d: axis 2 of src cannot vary so widely.*n - 3 >= 0",
        ),
        (
            ops.FullyConnected(),
            {"src": floats(2, N), "weights": floats(3, N)},
            "FullyConnected: axis 1 of src",
        ),
        (ops.LayerNorm(), {"src": floats(2, N)}, "LayerNorm: axis 1 of src"),
        (ops.Resize(4), {"src": floats(1, N, 3, 2)}, "Resize: axis 1 of src"),
        (
            ops.Graph([ops.Node(ops.TopK(1), src="x", values="v", indices="i")]),
            {"x": floats(2, N)},
            "TopK: axis 1 of src",
        ),
        (
            ops.Concat(),
            {"src0": floats(N), "src1": floats(Dim("n", max=9))},
            "two Dims are named 'n'",
        ),
        (ops.Range(N, N + 1), {}, "the Dim 'n' must be the size of some slot's axis"),
    ],
)
def test_an_axis_that_cannot_vary_is_named(backend, op, infos, message):
    assert not testing.check_validation(backend, op, infos)
    with pytest.raises(ConfigError, match=message):
        backend.configure(op, **infos)

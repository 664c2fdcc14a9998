"""What a kernel accepts at run time, and how it refuses the rest."""

import array
import copy
import gc
import weakref
from collections.abc import Mapping
from unittest import mock

import numpy as np
import pytest

from opslib import PackError, TensorInfo, TensorPack, Window, cpu, ops
from ..support.helpers import floats, noise

UNTOUCHED = 7


@pytest.fixture
def dense(backend):
    return backend.configure(
        ops.FullyConnected(), src=floats(4, 4), weights=floats(4, 4), bias=floats(4)
    )


def good_tensors():
    dst = np.full((4, 4), UNTOUCHED, np.float32)
    return {"src": noise(4, 4), "weights": noise(4, 4, seed=1), "bias": noise(4), "dst": dst}


def read_only(x):
    view = x.view()
    view.flags.writeable = False
    return view


def misaligned(x):
    return np.ndarray(x.shape, x.dtype, np.zeros(x.nbytes + 1, np.uint8), 1)


@pytest.mark.parametrize("pack", [dict, TensorPack])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {"src": noise(4, 5)}, r"'src' must have shape \(4, 4\), got \(4, 5\); reshape"),
        (lambda t: {"src": t["src"].ravel()}, r"'src' must have shape \(4, 4\), got \(16,\)"),
        (
            lambda t: {"src": np.zeros((4, 4))},
            "'src' must have dtype float32, got float64; convert",
        ),
        (lambda t: {"src": t["src"].astype(">f4")}, "'src' must be in native byte order.*astype"),
        (lambda t: {"src": t["src"].T}, "'src' must be C-contiguous.*ascontiguousarray"),
        (lambda t: {"dst": t["dst"][::-1]}, "'dst' must be C-contiguous.*pass a dense array"),
        (lambda t: {"src": misaligned(t["src"])}, "'src' must be aligned to 4 bytes"),
        (lambda t: {"dst": read_only(t["dst"])}, "'dst' is written, but is read-only; pass a"),
        (lambda t: {"src": t["dst"]}, "'dst' overlaps 'src'; give it memory of its own"),
        (lambda t: {"bias": t["dst"][3]}, "'dst' overlaps 'bias'"),
        (lambda t: {"bias": None}, "missing slot 'bias'; add it"),
        (lambda t: {"weights": None, "weight": t["weights"]}, "did you mean 'weights'"),
        (lambda t: {"workspace": np.zeros(1, np.uint8)}, "'workspace' must have at least"),
        (lambda t: {"workspace": np.zeros(99_999, np.int8)}, "'workspace' must have dtype uint8"),
        (lambda t: {"workspace": bytes(99_999)}, "'workspace' is written, but is read-only"),
    ],
)
def test_a_bad_tensor_is_refused_with_nothing_written(pack, change, message):
    kernel = cpu.configure(
        ops.FullyConnected(), src=floats(4, 4), weights=floats(4, 4), bias=floats(4)
    )
    tensors = good_tensors()
    bad = pack({s: x for s, x in (tensors | change(tensors)).items() if x is not None})
    for _ in range(2):
        with pytest.raises(PackError, match=f"FullyConnected: .*{message}"):
            kernel.run_op(bad)
    assert (tensors["dst"] == UNTOUCHED).all()


def test_malformed_calls_are_refused(dense):
    tensors = good_tensors()
    pack = TensorPack(tensors)
    for packs, message in [
        ((), "missing slot 'src'"),
        ((pack, TensorPack(src=tensors["src"])), "'src' is given twice"),
        ((pack, pack), "is given twice"),
        ((tensors["src"], tensors["dst"]), "a pack must be a mapping"),
        ((tensors | {"src": [[1.0] * 4] * 4},), "'src' must hold a NumPy array.*got list"),
        ((tensors | {0: tensors["src"]},), "slot names must be strings"),
    ]:
        with pytest.raises(PackError, match=message):
            dense.run_op(*packs)
    for window in (Window(0, dense.window.stop + 1), (0, 1)):
        with pytest.raises(PackError, match="window must be a part of"):
            dense.run_op(pack, window=window)
    dense.run_op(pack, window=Window(0, 0))
    assert (tensors["dst"] == UNTOUCHED).all()


def test_in_place_needs_exactly_the_same_bytes(backend):
    relu = backend.configure(ops.Activation("relu"), src=floats(8))
    x = -np.ones(9, np.float32)
    with pytest.raises(PackError, match="'dst' partly overlaps 'src'"):
        relu.run_op({"src": x[:8], "dst": x[1:]})
    relu.run_op({"src": x[:8], "dst": x[:8]})
    assert x.tolist() == [0] * 8 + [-1]


def test_only_an_operand_of_the_outputs_size_may_be_overwritten(backend):
    add = backend.configure(ops.Binary("add"), lhs=floats(3), rhs=floats(2, 3))
    assert add.in_place == (("rhs", "dst"),)


def test_the_workspace_may_not_overlap_an_input():
    kernel = cpu.configure(ops.MatMul(), lhs=floats(4, 4), rhs=floats(4, 4))
    workspace = np.zeros(kernel.workspace_size, np.uint8)
    lhs = workspace[:64].view(np.float32).reshape(4, 4)
    with pytest.raises(PackError, match="'workspace' overlaps 'lhs'"):
        kernel(lhs=lhs, rhs=noise(4, 4), workspace=workspace)


class Exported:
    """Offers nothing but DLPack."""

    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


def test_tensors_arrive_by_dlpack_and_by_buffer(backend):
    absolute = backend.configure(ops.Activation("abs"), src=floats(2))
    y, buffer = np.zeros(2, np.float32), array.array("f", [-1, 2])
    absolute.run_op({"src": buffer, "dst": Exported(y)})
    assert y.tolist() == [1, 2]
    absolute.run_op({"src": Exported(read_only(-2 * y)), "dst": buffer})
    assert buffer.tolist() == [2, 4]


def test_a_mapping_may_make_its_tensors_on_demand(backend):
    class Lazy(Mapping):
        __iter__ = lambda self: iter(["src"])  # noqa: E731
        __len__ = lambda self: 1  # noqa: E731

        def __getitem__(self, slot):
            return np.full(2**22, -3, np.float32)

    y = np.zeros(2**22, np.float32)
    backend.configure(ops.Activation("abs"), src=floats(2**22)).run_op(Lazy(), {"dst": y})
    assert (y == 3).all()


def test_calling_copies_what_is_not_dense_and_allocates_outputs(dense):
    tensors = good_tensors()
    src, weights, bias = tensors["src"].T, tensors["weights"], misaligned(tensors["bias"])
    result = dense(TensorPack(weights=weights), src=src, bias=bias)
    np.testing.assert_allclose(result, src @ weights.T, atol=1e-5)


def test_a_pack_is_an_immutable_mapping_that_keeps_its_tensors():
    x = noise(3)
    alive, pack = weakref.ref(x), TensorPack({"src": x}, dst=x)
    del x
    assert dict(pack).keys() == {"src", "dst"}
    assert pack["src"] is alive()
    assert pack == TensorPack(pack)
    assert repr(pack) == "TensorPack(src=float32[3], dst=float32[3])"
    with pytest.raises(TypeError):
        pack["src"] = None
    with pytest.raises(PackError, match="given twice"):
        TensorPack(pack, src=noise(3))


def test_a_copied_pack_has_its_own_addresses(backend):
    square = backend.configure(ops.Activation("square"), src=floats(1))
    x = np.float32([2])
    pack = TensorPack(src=x, dst=x)
    square.run_op(pack)
    twin = copy.deepcopy(pack)
    square.run_op(twin)
    assert (x[0], twin["dst"][0]) == (4, 16)


def test_a_kernel_is_immutable_and_keeps_no_tensor(dense):
    with pytest.raises(AttributeError, match="immutable"):
        dense.workspace_size = 0
    with pytest.raises(TypeError):
        dense.infos["src"] = floats(1)
    tensors = good_tensors()
    references = [weakref.ref(x) for x in tensors.values()]
    constants = dense.prepare(weights=tensors.pop("weights"))
    lasting = TensorPack(bias=tensors.pop("bias").copy())
    dense.run_op(constants, TensorPack(tensors), lasting)
    del tensors
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_remembered_checks_tell_packs_and_kernels_apart(backend):
    kernels = [backend.configure(ops.Activation(name), src=floats(1)) for name in ("abs", "square")]
    outputs = TensorPack(dst=np.zeros(1, np.float32))
    for n in range(300):
        inputs = TensorPack(src=np.float32([-n]))
        for kernel, expected in zip(kernels, (n, n * n), strict=True):
            kernel.run_op(inputs, outputs)
            assert outputs["dst"][0] == expected


def test_prepared_constants_serve_only_whole_and_where_they_fit(backend, dense):
    tensors = good_tensors()
    weights, bias = tensors.pop("weights"), tensors.pop("bias")
    prepared, again = (dense.prepare(weights=weights, bias=bias) for _ in range(2))
    wider = backend.configure(ops.FullyConnected(), src=floats(4, 4), weights=floats(5, 4))
    for constants, message in [
        ({"weights": prepared["weights"], "bias": bias}, "'bias' was prepared together with"),
        ({"weights": prepared["weights"], "bias": again["bias"]}, "was prepared together with"),
        ({**wider.prepare(weights=noise(5, 4)), "bias": bias}, "call prepare on this kernel"),
    ]:
        with pytest.raises(PackError, match=message):
            dense.run_op(constants, tensors)
    with pytest.raises(PackError, match="cannot prepare slot 'dst'"):
        dense.prepare(dst=tensors["dst"])
    with pytest.raises(PackError, match="'weights' must have shape"):
        dense.prepare(weights=noise(5, 4))
    assert (tensors["dst"] == UNTOUCHED).all()

    twin = backend.configure(dense.op, **dense.infos)
    twin.run_op(prepared, tensors)
    np.testing.assert_array_equal(
        tensors["dst"], dense(src=tensors["src"], weights=weights, bias=bias)
    )


@pytest.mark.parametrize("target", cpu.targets())
def test_prepared_constants_serve_other_batch_sizes(target):
    weights, bias, backend = noise(256, 512), noise(256), cpu.Backend(target=target)
    infos = {"weights": TensorInfo.of(weights), "bias": TensorInfo.of(bias)}
    kernels = [
        backend.configure(ops.FullyConnected(), src=floats(rows, 512), **infos)
        for rows in (8, 1, 49, 256)
    ]
    prepared = kernels[0].prepare(weights=weights, bias=bias)
    for kernel in kernels * 2:
        src = noise(*kernel.infos["src"].shape)
        expected = kernel(src=src, weights=weights, bias=bias)
        np.testing.assert_array_equal(kernel(prepared, src=src), expected)
    assert not prepared["weights"].snapshot.conversions


@pytest.mark.parametrize("target", cpu.targets())
def test_prepared_constants_serve_other_thread_counts(target):
    op = ops.Conv2d(padding="same", layout="nchw")
    src, weights = noise(1, 16, 4, 1), noise(33, 16, 3, 3)
    infos = {"src": TensorInfo.of(src), "weights": TensorInfo.of(weights)}
    few, many = (cpu.Backend(threads=n, target=target).configure(op, **infos) for n in (2, 64))
    prepared = few.prepare(weights=weights)
    np.testing.assert_array_equal(many(prepared, src=src), few(prepared, src=src))


def test_graphs_are_compared_once_however_many_slots_were_prepared():
    constants = {f"c{n}": noise(4, seed=n) for n in range(6)}
    infos = dict.fromkeys(("x0", *constants), floats(4))
    nodes = [
        ops.Node(ops.Binary("add"), lhs=f"x{n}", rhs=slot, dst=f"x{n + 1}")
        for n, slot in enumerate(constants)
    ]
    first, second = (cpu.configure(ops.Graph(nodes), **infos) for _ in range(2))
    prepared = first.prepare(**constants)
    with mock.patch.object(ops.Graph, "__eq__", return_value=True) as comparison:
        second(prepared, x0=noise(4))
    assert comparison.call_count == 1


def test_the_same_infos_in_another_layout_do_not_fit():
    square = noise(32, 32)
    infos = {"lhs": TensorInfo.of(square), "rhs": TensorInfo.of(square)}
    plain, transposing = (
        cpu.configure(ops.MatMul(transpose_rhs=t), **infos) for t in (False, True)
    )
    with pytest.raises(PackError, match="another kernel's layout"):
        plain(transposing.prepare(rhs=square), lhs=square)


def test_a_numpy_scalar_is_an_input_but_no_output(backend):
    negate = backend.configure(ops.Activation("linear", alpha=-1), src=floats())
    y = np.float32([1, 2])
    with pytest.raises(
        PackError, match=r"read-only; pass a writable array, such as y\[i, \.\.\.\]"
    ):
        negate.run_op({"src": y[0], "dst": y[1]})
    negate.run_op({"src": y[0], "dst": y[1, ...]})
    assert y.tolist() == [1, -1]


def test_a_negation_that_dlpack_would_drop_is_refused():
    tensor = Exported(noise(2))
    tensor.is_neg = lambda: True
    with pytest.raises(PackError, match="resolve_neg"):
        TensorPack(src=tensor)

"""Gathers that are told to refuse an index out of range, by every way of running them."""

import numba
import numpy as np
import pyopencl.array
import pytest

from opslib import ConfigError, Dim, OutOfRangeError, TensorInfo, TensorPack, cpu, ops, reference
from ..support.exports import run_exported
from ..support.helpers import described, floats, noise

TABLE = noise(3, 5)
STRICT = {"out_of_range": "error"}
# Each has the last good indices from both ends. The first one indexes an axis of three.
FORMS = {
    "slices": (ops.Gather, [[2, -3], [0, 1]]),
    "elements": (ops.GatherElements, [[2, -3, 0, 1, 1]]),
    "points": (ops.GatherNd, [[2, 4], [-3, -5]]),
}


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("form", FORMS)
def test_the_first_index_beyond_either_end_is_refused(backend, form, dtype):
    kind, good = FORMS[form]
    arrays, infos = described(src=TABLE, indices=np.array(good, dtype))
    kernel, expected = backend.configure(kind(**STRICT), **infos), reference.run(kind(), arrays)
    for bad in (3, -4, np.iinfo(dtype).max, np.iinfo(dtype).min):
        indices = arrays["indices"].copy()
        indices.flat[0] = bad
        with pytest.raises(OutOfRangeError, match="from -3 to 2"):
            kernel(src=TABLE, indices=indices)
        with pytest.raises(OutOfRangeError, match=str(bad)):
            reference.run(kernel.op, {"src": TABLE, "indices": indices})
        np.testing.assert_array_equal(kernel(arrays), expected["dst"])


def test_negative_indices_can_be_refused(backend):
    op = ops.Gather(**STRICT, allow_negative=False)
    kernel = backend.configure(op, src=floats(3), indices=TensorInfo((70_000,), "int32"))
    indices, src = np.zeros(70_000, np.int32), np.float32([7, 8, 9])
    assert (kernel(src=src, indices=indices) == 7).all()
    indices[-1] = -1
    with pytest.raises(OutOfRangeError, match="from 0 to 2"):
        kernel(src=src, indices=indices)
    with pytest.raises(ConfigError, match="allow_negative"):
        ops.Gather(allow_negative=False)


def test_an_empty_axis_has_no_valid_index(backend):
    arrays, infos = described(src=noise(0, 2), indices=np.int32([0]))
    with pytest.raises(OutOfRangeError):
        backend.configure(ops.Gather(**STRICT), **infos)(arrays)


def lookup(backend):
    """The indices are computed, so that the check lies in the middle of the run."""
    nodes = [
        ops.Node(ops.Activation("abs"), src="ids", dst="positions"),
        ops.Node(ops.Gather(**STRICT), src="table", indices="positions", dst="rows"),
        ops.Node(ops.Softmax(), src="rows", dst="dst"),
    ]
    return backend.configure(ops.Graph(nodes), ids=TensorInfo((2,), "int64"), table=floats(3, 5))


def test_a_graph_names_the_node_on_every_run_and_in_prepare(backend):
    kernel, ids = lookup(backend), np.int64([0, -2])
    pack = TensorPack(ids=ids, table=TABLE, dst=np.empty((2, 5), np.float32))
    kernel.run_op(pack)
    ids[1] = -3
    for run in (lambda: kernel.run_op(pack), lambda: kernel.prepare(ids=ids)):
        with pytest.raises(OutOfRangeError, match="Gather that gives 'rows'"):
            run()


def test_arrays_on_a_device(cl_backend):
    kernel, queue = lookup(cl_backend), cl_backend.queue
    ids, dst = (pyopencl.array.to_device(queue, x) for x in (np.int64([0, 2]), noise(2, 5)))
    packs = kernel.prepare(table=TABLE), TensorPack(ids=ids, dst=dst)
    for _ in range(3):
        kernel.run_op(*packs)
    ids.set(np.int64([3, 0]))
    with pytest.raises(OutOfRangeError):
        kernel.run_op(*packs)


def test_entry_points_and_exports(tmp_path):
    kernel, ids = lookup(cpu), np.int64([1, 3])
    entry = cpu.EntryPoint(kernel, kernel.prepare(table=TABLE))
    arrays = ids, noise(2, 5), np.empty(entry.workspace_size, np.uint8)

    def call(entry, ids, dst, workspace):
        entry.run(ids, dst, workspace)

    for run in (call, numba.njit(call)):
        with pytest.raises(OutOfRangeError):
            run(entry, *arrays)
    cpu.export(kernel, tmp_path, {"table": TABLE})
    with pytest.raises(AssertionError, match="an index is out of range"):
        run_exported(tmp_path, kernel.target, [ids], [floats(2, 5)])


def test_prepared_indices_are_checked_against_each_runs_size(backend):
    indices, table = np.array([4]), TensorInfo((Dim("rows", max=9),), "float32")
    op = ops.Gather(out_of_range="error")
    kernel = backend.configure(op, src=table, indices=TensorInfo.of(indices))
    prepared = kernel.prepare(indices=indices)
    assert kernel(prepared, src=np.arange(5, dtype="f")) == 4
    with pytest.raises(OutOfRangeError):
        kernel(prepared, src=np.arange(4, dtype="f"))


@pytest.mark.parametrize("is_prepared", [False, True])
@pytest.mark.parametrize("sizes", [(5, 3), (3, 5)])
def test_two_tables_with_the_same_indices_are_each_checked(backend, sizes, is_prepared):
    net, gather = ops.GraphBuilder(), ops.Gather(out_of_range="error")
    a, b = (net.add(gather, src=name, indices="ids") for name in "ab")
    graph = net.build(y=net.add(ops.Binary("add"), lhs=a, rhs=b))
    tables = {name: np.arange(n, dtype=np.float32) for name, n in zip("ab", sizes, strict=True)}
    infos = {name: TensorInfo.of(x) for name, x in tables.items()}
    kernel = backend.configure(graph, ids=TensorInfo((2,), "int32"), **infos)

    def run(*ids):
        given = {"ids": np.int32(ids)}
        return kernel(kernel.prepare(**given) if is_prepared else given, tables)

    assert run(2, 1).tolist() == [4, 2]
    with pytest.raises(OutOfRangeError, match="-3 to 2"):
        run(0, 4)

"""Prepared weights are held once: in one layout for all sizes, and with no raw copy beside it."""

import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opslib import Dim, TensorInfo, cpu, ops, testing
from opslib._lowering.planning.schedules import Schedules
from opslib.cpu._codegen.target import TARGETS
from ..support.cases import random_case
from ..support.cpu_samples import CODES, SAMPLES, plan_of
from ..support.helpers import floats, noise

LAYERS = {
    "dense": (ops.FullyConnected(), (384,), {"weights": (200, 384)}),
    "matmul": (ops.MatMul(), (384,), {"rhs": (384, 200)}),
    "1x1": (ops.Conv2d(), (1, 1, 384), {"weights": (200, 1, 1, 384)}),
    "3x3": (ops.Conv2d(padding=1), (7, 7, 64), {"weights": (96, 3, 3, 64)}),
}


def layer(name, dtype, rows):
    op, row, weights = LAYERS[name]
    source = op._slots.inputs[0]
    case = random_case(
        op, dtype, CODES if dtype == "int8" else None, **{source: (1, *row)}, **weights
    )
    infos = {slot: case.infos[slot] for slot in weights}
    infos[source] = TensorInfo((rows, *row), dtype, case.infos[source].quantization)
    return case, infos | {"dst": CODES if dtype == "int8" else None}, frozenset(weights)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("name", LAYERS)
def test_the_layout_does_not_depend_on_the_rows(name, dtype, target):
    layouts = set()
    for rows in (1, 2, 3, 7, 17, 300, Dim("rows", max=512)):
        case, infos, slots = layer(name, dtype, rows)
        schedules = Schedules(plan_of(case.op, infos, target, threads=2), name, target)
        layouts.add(schedules.preparation(slots).layout)
    assert len(layouts) == 1


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
@pytest.mark.parametrize(
    ("op", "src", "weights"),
    [
        (ops.FullyConnected(), (9, 1024), (768, 1024)),
        (ops.Conv2d(layout="nchw"), (1, 256, 5, 5), (768, 256, 2, 2)),
    ],
)
def test_a_prepared_pack_holds_no_raw_copy(op, src, weights, dtype):
    case = random_case(op, dtype, CODES if dtype == "int8" else None, src=src, weights=weights)
    kernel = cpu.configure(op, **case.infos)
    kernel.prepare(weights=case.inputs["weights"])
    tracemalloc.start()
    prepared = kernel.prepare(weights=case.inputs["weights"])
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 1.05 * sum(x.nbytes for x in prepared["weights"].snapshot.buffers)


def assert_unpacks(case, target):
    kernel = cpu.Backend(target=target).configure(case.op, **case.infos)
    for slots in (list(case.inputs)[1:], list(case.inputs)):
        prepared = pickle.loads(pickle.dumps(kernel.prepare(**{s: case.inputs[s] for s in slots})))
        for slot in slots:
            restored = prepared[slot].snapshot.originals[slot]
            assert TensorInfo.of(restored) == TensorInfo.of(case.inputs[slot])
            assert restored.tobytes() == case.inputs[slot].tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("target", cpu.targets())
@pytest.mark.parametrize("name", [name for name, x in SAMPLES.items() if len(x.inputs) > 1])
def test_each_kernel_gives_its_constants_back(name, target):
    assert_unpacks(SAMPLES[name], target)


@pytest.mark.parametrize(
    "kind",
    [ops.Conv2d, ops.ConvTranspose2d, ops.FullyConnected, ops.MatMul, ops.BlockFullyConnected],
)
@given(data=st.data())
def test_any_weights_are_given_back(kind, data):
    assert_unpacks(data.draw(testing.cases(kind)), data.draw(st.sampled_from(cpu.targets()[::-1])))


@pytest.mark.parametrize("target", cpu.targets())
@pytest.mark.parametrize(("depth", "filters"), [(64, 9), (77, 100), (300, 5), (131, 16)])
@pytest.mark.usefixtures("eager_threads")
def test_one_row_gives_the_same_bytes_from_raw_and_from_prepared_weights(depth, filters, target):
    inputs = {"src": noise(1, depth), "weights": noise(filters, depth), "bias": noise(filters)}
    case = testing.Case(ops.FullyConnected("relu"), inputs)
    kernel = cpu.Backend(threads=3, target=target).configure(case.op, **case.infos)
    testing.check_kernel(kernel, case)
    assert kernel.workspace_size == 0


@pytest.mark.parametrize("transposed", [False, True])
def test_few_varying_rows_take_raw_or_prepared_weights(transposed):
    x, w = noise(20, 96), noise(96, 96, seed=1)
    op = ops.MatMul(transpose_rhs=transposed)
    kernel = cpu.configure(op, lhs=floats(Dim("rows", min=0, max=20), 96), rhs=floats(96, 96))
    prepared = kernel.prepare(rhs=w)
    for rows in range(12):
        result = kernel(lhs=x[:rows], rhs=w)
        np.testing.assert_allclose(result, x[:rows] @ (w.T if transposed else w), atol=1e-4)
        np.testing.assert_array_equal(kernel(prepared, lhs=x[:rows]), result)

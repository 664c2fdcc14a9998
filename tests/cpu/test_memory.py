"""No access strays: every tensor lies against a page that ends the process when it is touched."""

import ctypes
import mmap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opslib import OutOfRangeError, TensorInfo, cpu, ops, reference, testing
from opslib.testing._case import STRATEGIES
from ..support.cases import random_case
from ..support.cpu_samples import SAMPLES
from ..support.hostile import hostile_inputs

each_target = pytest.mark.parametrize("target", cpu.targets())
PLACES = "first", "last", "one element in"


def guarded(values, place):
    page, shift = mmap.PAGESIZE, values.dtype.alignment * (place == "one element in")
    pages = -(-(values.nbytes + shift) // page)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * page), np.uint8)
    for number in (0, pages + 1):
        address = ctypes.c_void_p(memory.ctypes.data + number * page)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = (pages + 1) * page - values.nbytes if place == "last" else page + shift
    result = np.ndarray(values.shape, values.dtype, memory, start)
    result[...] = values
    return result


def run_between_guards(kernel, inputs):
    """Gives the outputs, which must not depend on the place."""
    outputs = {
        slot: np.ones(kernel.infos[slot].shape, kernel.infos[slot].dtype) for slot in kernel.outputs
    }
    tensors = inputs | outputs | {"workspace": np.full(kernel.workspace_size, 0x7F, np.uint8)}
    results = set()
    for place in PLACES:
        placed = {slot: guarded(x, place) for slot, x in tensors.items()}
        kernel.run_op(placed)
        results.add(tuple(placed[slot].tobytes() for slot in outputs))
        assert all(placed[slot].tobytes() == x.tobytes() for slot, x in inputs.items())
    assert len(results) == 1
    return {slot: placed[slot] for slot in outputs}


def check(case, target):
    kernel = cpu.Backend(threads=2, target=target).configure(case.op, **case.infos)
    testing.check_outputs(case, run_between_guards(kernel, dict(case.inputs)))
    for inputs in hostile_inputs(case):
        try:
            outputs = run_between_guards(kernel, inputs)
        except OutOfRangeError:
            with pytest.raises(OutOfRangeError):
                reference.run(case.op, inputs, **case.infos)
            continue
        if "count" in outputs:
            capacity = max(x.size for x in outputs.values())
            assert ((outputs["count"] >= 0) & (outputs["count"] <= capacity)).all()


@pytest.mark.usefixtures("eager_threads")
@each_target
@pytest.mark.parametrize("name", SAMPLES)
def test_every_kernel_family(name, target):
    check(SAMPLES[name], target)


@pytest.mark.slow
@pytest.mark.parametrize("operator", STRATEGIES)
@settings(max_examples=settings().max_examples // 2)
@given(st.data(), st.sampled_from(cpu.targets()[::-1]))
def test_every_operator(operator, data, target):
    check(data.draw(testing.cases(operator)), target)


@each_target
@settings(max_examples=settings().max_examples // 2)
@given(rows=st.integers(1, 2), depth=st.integers(1, 40), filters=st.integers(32, 700))
def test_unpacked_weights_give_the_same_sums_however_they_are_aligned(target, rows, depth, filters):
    case = random_case(ops.MatMul(), "float32", lhs=(2, rows, depth), rhs=(2, depth, filters))
    product = ops.Node(case.op, lhs="lhs", rhs="rhs", dst="x")
    graph = ops.Graph([product, ops.Node(ops.Binary("add"), lhs="x", rhs="y", dst="dst")])
    inputs = {**case.inputs, "y": case.expected["dst"][::-1].copy()}
    infos = {slot: TensorInfo.of(x) for slot, x in inputs.items()}
    backend = cpu.Backend(threads=2, target=target)
    kernel, fused = backend.configure(case.op, **case.infos), backend.configure(graph, **infos)
    assert "unpacked weights" in kernel.algorithm
    plain = run_between_guards(kernel, dict(case.inputs))
    testing.check_outputs(case, plain)
    np.testing.assert_array_equal(
        run_between_guards(fused, inputs)["dst"], plain["dst"] + inputs["y"]
    )

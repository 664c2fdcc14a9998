"""Winograd's algorithm on the CPU, forced on with each size of patch."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opslib import OutputInfo, QuantizationInfo, TensorInfo, cpu, ops, testing
from opslib.testing._families.products import product_case
from ..support.cases import random_case
from ..support.machines import backend_on, winograd_only

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("side", [2, 4]),
    pytest.mark.parametrize("target", cpu.targets()),
]


def skip_bytes_on_amx(target, dtype):
    if target == "amx" and np.dtype(dtype).kind != "f":
        pytest.skip("AMX multiplies bytes directly, and never by Winograd's algorithm")


def check(case, target, side):
    skip_bytes_on_amx(target, case.infos["src"].dtype)
    backends = (backend_on(winograd_only(side), threads=n, target=target) for n in (1, 3))
    kernel, twin = (backend.configure(case.op, **case.infos) for backend in backends)
    assert f"Winograd {side}x{side}" in kernel.algorithm
    testing.check_kernel(kernel, case, twins=[twin])


@pytest.mark.parametrize(
    ("dtypes", "most_channels"), [(["float32", "float16"], 70), (["int8", "uint8"], 250)], ids=str
)
@settings(max_examples=settings().max_examples // 4)
@given(data=st.data())
def test_any_convolution(target, side, dtypes, most_channels, data):
    channels, filters = (data.draw(st.integers(16, most)) for most in (most_channels, 70))
    plane = data.draw(st.tuples(st.integers(1, 2), st.integers(3, 19), st.integers(3, 30)))
    dtype = np.dtype(data.draw(st.sampled_from(dtypes)))
    op = ops.Conv2d(padding=data.draw(st.sampled_from([1, 0, ((4, 0), (1, 2))])))
    shapes = (*plane, channels), (filters, 3, 3, channels)
    check(product_case(data.draw, op, dtype, *shapes, 0), target, side)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_in_a_graph_many_threads_share_each_stage(target, side, dtype):
    skip_bytes_on_amx(target, dtype)
    dst = OutputInfo(dtype, QuantizationInfo(3, 20)) if dtype == "int8" else None
    case = random_case(
        ops.Conv2d(padding=1), dtype, dst, src=(1, 9, 11, 261), weights=(83, 3, 3, 261)
    )
    pool = ops.Node(ops.Pool2d("max", size=2, stride=1), src="src", dst="x")
    conv = ops.Node(case.op, src="x", weights="weights", dst="dst")
    graph = testing.Case(ops.Graph([pool, conv]), case.inputs, **{**case.infos, "dst": dst})
    backends = [backend_on(winograd_only(side), threads=n, target=target) for n in (1, 9)]
    fused, staged = (backend.configure(graph.op, **graph.infos) for backend in backends)
    alone = backends[1].configure(case.op, **case.infos)
    assert [len(x._executable.plan.working_steps) for x in (fused, staged, alone)] == [2, 4, 1]
    constants = fused.prepare(weights=case.inputs["weights"])
    np.testing.assert_array_equal(staged(constants, src=case.inputs["src"]), fused(case.inputs))


@pytest.mark.parametrize("channels", [56, 57, 58, 111, 113, 3669])
@pytest.mark.parametrize("zero_points", [(0, 255), (255, 255)])
def test_the_largest_integer_sums_are_exact(target, side, channels, zero_points):
    """3669 channels are the most that int32 has room for; a k-block of 4x4 patches takes 56."""
    rng = np.random.default_rng(0)
    inputs, infos = {}, {}
    for (slot, shape), zero in zip(
        {"src": (2, 6, 7), "weights": (17, 3, 3)}.items(), zero_points, strict=True
    ):
        # The first image and filter give the largest sums, and the others the largest transforms.
        is_far = rng.random((*shape, 1)) < 0.5
        is_far[0] = True
        inputs[slot] = np.where(is_far, 255 - zero, zero).repeat(channels, -1).astype(np.uint8)
        infos[slot] = TensorInfo.of(inputs[slot], QuantizationInfo(1, zero))
    case = testing.Case(ops.Conv2d(padding=1), inputs, **infos, dst=OutputInfo("int32"))
    assert abs(case.expected["dst"]).max() == 9 * channels * 255**2
    check(case, target, side)

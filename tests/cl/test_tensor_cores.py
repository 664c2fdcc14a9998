"""Every tile of the tensor-core kernel, on shapes that fill none of them evenly."""

import numpy as np
import pyopencl.array
import pytest

from opslib import OutputInfo, QuantizationInfo, cl, ops, testing
from opslib.cl._kernels.products.nvidia.tensor_cores import TILES, Cut
from opslib.cl._plan import ClPlan
from ..support.cases import random_case


def convolution(dtype, channels):
    dst = OutputInfo(dtype, QuantizationInfo(1.1, 20)) if dtype == "int8" else None
    shapes = {"src": (3, 13, 11, channels), "weights": (150, 3, 3, channels)}
    return random_case(ops.Conv2d(padding=1, activation="relu"), dtype, dst, **shapes)


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_every_tile_whole_and_in_parts(tensor_cores, monkeypatch, tile, dtype):
    for channels, parts in ((80, 1), (3, 1), (164, 3)):
        monkeypatch.setattr(ClPlan, "choose", lambda *_, parts=parts: Cut(tile, parts))
        case = convolution(dtype, channels)
        kernel = tensor_cores.configure(case.op, **case.infos)
        assert f"tensor cores, {tile.pixels}x{tile.filters}" in kernel.algorithm
        testing.check_outputs(case, kernel(case.inputs))


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize(("channels", "filters"), [(4, 6), (8, 3), (48, 37), (164, 16)])
def test_groups(tensor_cores, channels, filters, dtype):
    dst = OutputInfo(dtype, QuantizationInfo(1.1, 20)) if dtype == "int8" else None
    shapes = {"src": (2, 13, 11, 5 * channels), "weights": (5 * filters, 3, 3, channels)}
    case = random_case(ops.Conv2d(padding=1, groups=5), dtype, dst, **shapes)
    kernel = tensor_cores.configure(case.op, **case.infos)
    assert "tensor cores" in kernel.algorithm
    testing.check_kernel(kernel, case)


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_arrays_at_odd_offsets(tensor_cores, dtype):
    case = convolution(dtype, 32)
    shifted = {
        slot: pyopencl.array.to_device(tensor_cores.queue, np.append(x.flat[:1], x))[1:].reshape(
            x.shape
        )
        for slot, x in case.inputs.items()
    }
    testing.check_outputs(case, tensor_cores.configure(case.op, **case.infos)(shifted).get())


def test_tf32_is_used_only_if_it_is_allowed(tensor_cores):
    case = convolution("float32", 40)
    exact = tensor_cores.configure(case.op, **case.infos)
    assert "tensor cores" not in exact.algorithm
    quick = cl.Backend(queue=tensor_cores.queue, allow_tf32=True).configure(case.op, **case.infos)
    assert "tensor cores" in quick.algorithm
    sizes = exact({slot: abs(x) for slot, x in case.inputs.items()})
    assert (abs(quick(case.inputs) - case.expected["dst"]) <= 2**-10 * sizes).all()

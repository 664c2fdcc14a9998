"""Every tile of the tensor-core kernels, on shapes that fill none of them evenly."""

from types import SimpleNamespace

import numpy as np
import pyopencl.array
import pytest

from opslib import OutputInfo, QuantizationInfo, TensorInfo, cl, ops, testing
from opslib._core.operator import resolve
from opslib.cl._kernels.products.nvidia import warpgroups
from opslib.cl._kernels.products.nvidia.tensor_cores import TILES, Cut
from opslib.cl._plan import ClPlan
from opslib.cl._runtime import programs
from ..support.cases import random_case
from ..support.cl_samples import posing_as
from ..support.helpers import noise


@pytest.fixture
def hopper(tensor_cores):
    if not tensor_cores._device.has_wgmma:
        pytest.skip("needs an NVIDIA GPU of compute capability 9.0")
    return tensor_cores


@pytest.fixture(params=["wgmma", "tensor cores"])
def kernel_name(request):
    return request.param


@pytest.fixture
def each_generation(request, tensor_cores, kernel_name):
    if kernel_name == "wgmma":
        return request.getfixturevalue("hopper")
    return posing_as(tensor_cores, has_wgmma=False)


def at_odd_offsets(backend, case):
    def shifted(x):
        return pyopencl.array.to_device(backend.queue, np.append(x.flat[:1], x))[1:]

    return {slot: shifted(x).reshape(x.shape) for slot, x in case.inputs.items()}


def convolution(dtype, channels):
    dst = OutputInfo(dtype, QuantizationInfo(1.1, 20)) if "int" in dtype else None
    shapes = {"src": (3, 13, 11, channels), "weights": (150, 3, 3, channels)}
    case = random_case(ops.Conv2d(padding=1, activation="relu"), dtype, dst, **shapes)
    if dtype != "uint8":
        return case
    # Tensor cores take only symmetric weights.
    weights = TensorInfo(shapes["weights"], dtype, QuantizationInfo(0.02, 128))
    return testing.Case(case.op, case.inputs, **case.infos | {"weights": weights})


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_every_tile_whole_and_in_parts(tensor_cores, monkeypatch, tile, dtype):
    for channels, parts in ((80, 1), (3, 1), (164, 3)):
        monkeypatch.setattr(ClPlan, "choose", lambda *_, parts=parts: Cut(tile, parts))
        case = convolution(dtype, channels)
        kernel = tensor_cores.configure(case.op, **case.infos)
        assert f"tensor cores, {tile.pixels}x{tile.filters}" in kernel.algorithm
        testing.check_outputs(case, kernel(case.inputs))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "uint8"])
@pytest.mark.parametrize("tile", warpgroups.TILES, ids=str)
def test_every_tile_of_warpgroups(hopper, monkeypatch, tile, dtype):
    # With few compute units each work-group has many tiles, and laps its ring of stages.
    for channels, parts, units in ((80, 1, 132), (16, 1, 1), (176, 3, 2)):
        monkeypatch.setattr(ClPlan, "choose", lambda *_, parts=parts: Cut(tile, parts))
        case = convolution(dtype, channels)
        backend = posing_as(hopper, compute_units=units, specialises_from=2**30 * (units == 1))
        kernel = backend.configure(case.op, **case.infos)
        assert f"wgmma, {tile.pixels}x{tile.filters}" in kernel.algorithm
        testing.check_outputs(case, kernel(case.inputs))


@pytest.mark.parametrize("refused", ["binary", "memory"])
def test_warps_serve_if_the_driver_refuses_warpgroups(hopper, monkeypatch, refused):
    backend = cl.Backend(queue=pyopencl.CommandQueue(hopper.queue.context))
    if refused == "binary":
        garbled = SimpleNamespace(sub=lambda *_: b".version 0.0", findall=lambda *_: [])
        monkeypatch.setattr(programs, "re", garbled)
    else:
        programs.Programs.of(backend.queue).grants = lambda nbytes: nbytes < 200_000
    case = convolution("float16", 64)
    kernel = backend.configure(case.op, **case.infos)
    assert "tensor cores" in kernel.algorithm
    testing.check_outputs(case, kernel(case.inputs))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("op", "batch", "queries", "keys", "size", "value_size", "is_masked"),
    [
        (ops.Attention(), 1, 197, 197, 64, 64, False),
        (ops.Attention(causal=True), 40, 130, 150, 128, 128, False),
        (ops.Attention(window=(40, 9), softcap=3), 40, 70, 200, 40, 72, True),
        (ops.Attention(causal=True, scale=-0.2), 2, 1, 700, 80, 8, True),
    ],
)
def test_attention(
    each_generation, kernel_name, op, batch, queries, keys, size, value_size, is_masked, dtype
):
    given = {"mask": noise(queries, keys) > -1, "lengths": np.int32(keys - 3 * np.arange(batch))}
    shapes = {
        "query": (batch, 4, queries, size),
        "key": (batch, 2, keys, size),
        "value": (batch, 2, keys, value_size),
    }
    case = random_case(op, dtype, given=given if is_masked else {}, **shapes)
    kernel = each_generation.configure(op, **case.infos)
    assert f"attention on {kernel_name}" in kernel.algorithm
    testing.check_outputs(case, kernel(case.inputs))
    testing.check_outputs(case, kernel(at_odd_offsets(each_generation, case)).get())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("rows", "depth", "filters", "block", "has_zero_points"),
    [
        (1, 32, 3, 32, False),
        (1, 2048, 8200, 32, False),
        (1, 8192, 100, 128, False),
        (3, 576, 3001, 64, True),
        (4, 2912, 37, 32, True),
        (2, 896, 20000, None, False),
    ],
)
def test_a_few_rows_times_4_bit_weights(
    tensor_cores, rows, depth, filters, block, has_zero_points, dtype
):
    op, rng = ops.BlockFullyConnected("relu", block=block), np.random.default_rng(0)
    blocks = filters, depth // (block or depth)
    given = {"weights": rng.integers(256, size=(filters, depth // 2), dtype=np.uint8)}
    if has_zero_points and dtype == "float16":
        given["zero_points"] = rng.integers(16, size=blocks, dtype=np.uint8)
    case = random_case(op, dtype, given=given, src=(rows, depth), scales=blocks, bias=(filters,))
    kernel = tensor_cores.configure(op, **case.infos)
    assert "tensor cores" in kernel.algorithm
    testing.check_outputs(case, kernel(case.inputs))
    testing.check_outputs(case, kernel(at_odd_offsets(tensor_cores, case)).get())


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize(("channels", "filters"), [(4, 6), (8, 3), (48, 37), (164, 16)])
def test_groups(tensor_cores, channels, filters, dtype):
    dst = OutputInfo(dtype, QuantizationInfo(1.1, 20)) if dtype == "int8" else None
    shapes = {"src": (2, 13, 11, 5 * channels), "weights": (5 * filters, 3, 3, channels)}
    case = random_case(ops.Conv2d(padding=1, groups=5), dtype, dst, **shapes)
    kernel = tensor_cores.configure(case.op, **case.infos)
    assert "tensor cores" in kernel.algorithm or "wgmma" in kernel.algorithm
    testing.check_kernel(kernel, case)


@pytest.mark.parametrize(
    ("op", "channels", "taps"),
    [
        (ops.Conv2d(2, padding=3), 3, (7, 7)),
        (ops.Conv2d(padding=1), 1, (3, 3)),
        (ops.Conv2d((1, 3), padding=((0, 0), (5, 2))), 4, (1, 2)),
    ],
)
def test_an_infinite_cell_of_an_image_reaches_only_its_windows(hopper, op, channels, taps):
    case = random_case(op, "float16", src=(2, 19, 23, channels), weights=(40, *taps, channels))
    case.inputs["src"][1, 9, 10] = [np.inf, 0, 0, 0][:channels]
    kernel = hopper.configure(op, **case.infos)
    assert "unfolding" in kernel.algorithm
    testing.check_kernel(kernel, case)


def test_large_windows_with_few_filters_are_not_unfolded(cl_backend):
    limits = {"group": 256, "local_bytes": 96 * 1024, "allocation_bytes": 2**34}
    hopper = posing_as(cl_backend, is_gpu=True, has_tensor_cores=True, has_wgmma=True, **limits)
    op, src = ops.Conv2d(padding=5), TensorInfo((192, 1024, 1024, 3), "float16")
    infos = {"src": src, "weights": TensorInfo((8, 11, 11, 3), "float16")}
    assert "unfolding" not in hopper._plan(op, resolve(op, infos)).algorithm


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_arrays_at_odd_offsets(each_generation, dtype):
    case = convolution(dtype, 32)
    kernel = each_generation.configure(case.op, **case.infos)
    testing.check_outputs(case, kernel(at_odd_offsets(each_generation, case)).get())


def test_tf32_is_used_only_if_it_is_allowed(tensor_cores):
    case = convolution("float32", 40)
    exact = tensor_cores.configure(case.op, **case.infos)
    assert "tensor cores" not in exact.algorithm
    quick = cl.Backend(queue=tensor_cores.queue, allow_tf32=True).configure(case.op, **case.infos)
    assert "tensor cores" in quick.algorithm
    sizes = exact({slot: abs(x) for slot, x in case.inputs.items()})
    assert (abs(quick(case.inputs) - case.expected["dst"]) <= 2**-10 * sizes).all()

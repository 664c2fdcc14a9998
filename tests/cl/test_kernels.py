"""The OpenCL kernels on devices unlike this one, under Oclgrind, and beside the CPU's."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyopencl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opslib import OutputInfo, QuantizationInfo, cl, cpu, ops, testing
from opslib._core.operator import resolve
from opslib.cl import _plan
from opslib.cl._kernels.products import portable as product
from opslib.cl._runtime import programs
from ..support.cases import random_case
from ..support.cl_samples import SAMPLES, check, posing_as, posing_as_a_gpu
from ..support.helpers import floats, noise, program, python


def test_the_samples_use_every_file_of_kernels(cl_backend):
    gpu = posing_as_a_gpu(cl_backend, compute_units=4)
    plans = (gpu._plan(case.op, resolve(case.op, case.infos)) for case in SAMPLES.values())
    sources = [step.source for plan in plans for step in plan.steps]
    texts = _plan._texts()
    assert len(texts) > 10
    unused = {name for name, text in texts.items() if not any(text in x for x in sources)}
    nvidias = {path.stem for path in Path(cl.__file__).parent.glob("**/nvidia/*.cl")}
    assert unused == {"chain", *nvidias}


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_on_a_small_gpu_without_float64(cl_backend, name):
    limits = {"is_gpu": True, "group": 32, "local_bytes": 16384, "has_float64": False}
    check(posing_as_a_gpu(cl_backend, **limits, compute_units=1), SAMPLES[name])


def test_float64_tensors_move_on_a_device_that_lacks_them(cl_backend):
    lacking = posing_as(cl_backend, has_float64=False)
    check(lacking, testing.Case(ops.Permute((1, 0)), {"src": noise(3, 4).astype(np.float64) / 3}))


@pytest.mark.slow
@pytest.mark.parametrize(
    "tile", product.TILES, ids=lambda tile: "x".join(map(str, tile.shape(256)))
)
def test_every_tile(cl_backend, monkeypatch, tile):
    monkeypatch.setattr(product, "TILES", {tile: 1})
    inputs = {"src": noise(2, 12, 13, 8), "weights": noise(134, 3, 3, 8), "bias": noise(134)}
    check(posing_as_a_gpu(cl_backend), testing.Case(ops.Conv2d(padding=1), inputs))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("side", [2, 4])
def test_winograd_with_each_patch(cl_backend, side, dtype):
    shapes = {"src": (2, 9, 11, 18), "weights": (21, 3, 3, 18), "bias": (21,)}
    case = random_case(ops.Conv2d(padding=((2, 0), (1, 1)), activation="tanh"), dtype, **shapes)
    portable = posing_as_a_gpu(cl_backend, winograd_sides=(side,))
    kernel = portable.configure(case.op, **case.infos)
    assert f"Winograd {side}x{side}" in kernel.algorithm
    testing.check_kernel(kernel, case)


@pytest.mark.parametrize(("dtype", "channels"), [("float16", 4), ("int8", 4), ("float32", 2)])
def test_narrow_groups(cl_backend, dtype, channels):
    dst = OutputInfo(dtype, QuantizationInfo(0.3, 20)) if dtype == "int8" else None
    shapes = {"src": (2, 9, 7, 12), "weights": (12, 3, 2, channels)}
    case = random_case(ops.Conv2d((1, 2), padding=1, groups=12 // channels), dtype, dst, **shapes)
    kernel = posing_as_a_gpu(cl_backend).configure(case.op, **case.infos)
    assert kernel.algorithm == "narrow groups"
    testing.check_outputs(case, kernel(case.inputs))


@pytest.mark.parametrize("allowed", [True, False])
def test_winograd_can_be_switched_off(cl_backend, allowed):
    backend = cl.Backend(queue=cl_backend.queue, winograd=allowed)
    backend._device = replace(backend._device, is_gpu=True, allocation_bytes=2**32)
    op, infos = ops.Conv2d(), {"src": floats(32, 30, 30, 256), "weights": floats(256, 3, 3, 256)}
    assert ("Winograd" in backend._plan(op, resolve(op, infos)).algorithm) == allowed


@pytest.mark.parametrize(
    "op", [ops.Pool2d("max", size=3, stride=1), ops.Conv2d(padding=1, groups=24)]
)
def test_runs_of_windows_on_a_gpu(cl_backend, op):
    inputs = dict(zip(op._slots.inputs, [noise(1, 63, 50, 24), noise(24, 3, 3, 1)], strict=False))
    check(posing_as_a_gpu(cl_backend, compute_units=1), testing.Case(op, inputs))


def test_a_kernel_may_allow_smaller_groups_than_its_device(cl_backend, monkeypatch):
    build = programs.Built
    monkeypatch.setattr(programs, "Built", lambda kernel, largest_group: build(kernel, 64))
    cl_backend = cl.Backend(queue=pyopencl.CommandQueue(cl_backend.queue.context))
    case = SAMPLES["conv"]
    kernel = cl_backend.configure(case.op, **case.infos)
    assert {launch.group for launch in kernel._launches()} == {(64,)}
    testing.check_outputs(case, kernel(case.inputs))


@pytest.mark.slow
@pytest.mark.parametrize(
    "operator", [ops.Conv2d, ops.MatMul, ops.Pool2d, ops.Activation, ops.Permute, ops.Pad]
)
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_integers_are_the_same_bytes_as_on_the_cpu(cl_backend, operator, data):
    case = data.draw(testing.cases(operator, dtypes=["uint8", "int8"]))
    on_cpu, on_cl = (b.configure(case.op, **case.infos)(case.inputs) for b in (cpu, cl_backend))
    np.testing.assert_array_equal(on_cl, on_cpu)


@pytest.mark.slow
def test_oclgrind_finds_no_stray_access_and_no_race(tmp_path):
    (library,) = Path(program("oclgrind")).resolve().parents[1].glob("lib/**/liboclgrind-rt-icd.so")
    log = tmp_path / "findings"
    output = python(
        "import runpy; runpy.run_module('tests.support.cl_samples', run_name='__main__')",
        OCL_ICD_VENDORS=library,
        PYOPENCL_CTX="oclgrind",
        PYOPENCL_NO_CACHE=1,
        OCLGRIND_DATA_RACES=1,
        OCLGRIND_LOG=log,
    )
    assert "Oclgrind" in output
    assert log.read_text() == ""


@pytest.mark.slow
@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("length", [20_001, 140_000])
def test_softmax_of_rows_too_long_for_registers(cl_backend, length, log):
    rows = np.tile(noise(length), (8, 1))
    rows[0] = np.linspace(-30, 30, length)
    rows[1, : length // 2] = -np.inf
    rows[2] = 5
    rows[3, -1] = 40
    rows[4, -2], rows[5, -2], rows[6] = np.nan, np.inf, -np.inf
    rows[7] = np.finfo(np.float32).min
    check(posing_as_a_gpu(cl_backend), testing.Case(ops.Softmax(log=log), {"src": rows}))

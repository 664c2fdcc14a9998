"""Drivers that would end the process, and devices with little local memory."""

import re

import pyopencl
import pytest

from opslib import cl, ops
from opslib._core.operator import resolve
from opslib.cl import _backend, _devices, _pocl, _tuning
from opslib.cl._kernels.products.nvidia.tensor_cores import TILES, Cut
from opslib.cl._runtime.programs import Programs
from ..support.cases import random_case
from ..support.cl_samples import SAMPLES, check, posing_as
from ..support.helpers import python
from .test_runtime import TRY_BOTH

PRODUCT = random_case(ops.FullyConnected(), "float16", src=(2048, 512), weights=(2048, 512))


@pytest.fixture
def pocl(cl_backend):
    if "PoCL" not in cl_backend.queue.device.platform.version:
        pytest.skip("needs PoCL as the default device")


@pytest.mark.slow
@pytest.mark.usefixtures("pocl")
@pytest.mark.parametrize("linker", [None, "#!/bin/sh\nexit 1\n"], ids=["missing", "broken"])
def test_pocl_without_a_working_linker_is_an_error(tmp_path, linker):
    if linker:
        (tmp_path / "ld").write_text(linker)
        (tmp_path / "ld").chmod(0o700)
    code = """
    import pyopencl
    from opslib.cl._devices import all_devices
    attempt(lambda: absolute(cl)(src=x))
    own = pyopencl.CommandQueue(pyopencl.Context(all_devices()[:1]))
    attempt(lambda: absolute(cl.Backend(queue=own))(src=x))
    """
    lines = python(TRY_BOTH + code, PATH=tmp_path, POCL_CACHE_DIR=tmp_path).splitlines()
    assert ["needs the system linker" in line for line in lines] == [True, True]


@pytest.mark.usefixtures("pocl")
def test_an_empty_cache_setting_counts_as_none():
    code = TRY_BOTH + "    attempt(lambda: absolute(cl)(src=x))"
    assert python(code, POCL_CACHE_DIR="") == "[2.]\n"


@pytest.mark.usefixtures("pocl")
def test_a_failed_rehearsal_does_not_refuse_a_pocl_that_works(cl_backend):
    version = cl_backend.queue.device.platform.version
    assert _pocl._failure(version, "/nowhere", _pocl._cache_folder()) is None


def test_the_default_passes_over_a_device_that_cannot_launch(monkeypatch):
    monkeypatch.delenv("PYOPENCL_CTX", raising=False)
    monkeypatch.setattr(_devices, "all_devices", lambda: ["broken", "working"])
    monkeypatch.setattr(_pocl, "launch_failure", {"broken": "no linker"}.get)
    assert _devices.default_device() == "working"


def with_tensor_cores(backend, local_bytes):
    limits = {"is_gpu": True, "group": 256, "compute_units": 80, "has_tensor_cores": True}
    return posing_as(backend, **limits, has_wgmma=False, local_bytes=local_bytes)


def staged_bytes(plan):
    """The size of the tensor-core kernel's local array, or None for another kernel."""
    for step in plan.steps:
        if step.label.startswith("tensor cores"):
            sizes = {k: int(n) for k, n in re.findall(r"#define (\w+) (\d+)\n", step.source)}
            rows = sizes["TILE_PIXELS"] + sizes["TILE_FILTERS"]
            return sizes["BUFFERS"] * rows * sizes["CHUNK_BYTES"]
    return None


@pytest.mark.parametrize("kibibytes", [16, 32, 48, 96])
def test_tensor_core_tiles_fit_whatever_the_tuning_file_names(cl_backend, kibibytes):
    backend, infos = (
        with_tensor_cores(cl_backend, kibibytes * 1024),
        resolve(PRODUCT.op, PRODUCT.infos),
    )
    (choice,) = backend._plan(PRODUCT.op, infos).choices
    for tile in TILES:
        backend._tuned = {choice.signature: _tuning.as_stored(Cut(tile, 1))}
        assert staged_bytes(backend._plan(PRODUCT.op, infos)) <= kibibytes * 1024


def test_without_room_for_any_tile_the_portable_kernel_serves(cl_backend):
    plan = with_tensor_cores(cl_backend, 8000)._plan(PRODUCT.op, resolve(PRODUCT.op, PRODUCT.infos))
    assert "implicit GEMM" in plan.algorithm


def test_tiles_shrink_if_the_driver_grants_only_what_it_reports(tensor_cores, monkeypatch):
    backend = cl.Backend(queue=pyopencl.CommandQueue(tensor_cores.queue.context))
    backend = posing_as(backend, has_wgmma=False)
    programs, reported = Programs.of(backend.queue), backend.queue.device.local_mem_size
    assert programs.grants(backend._device.local_bytes)
    assert not programs.grants(2**20)
    programs.grants, plans, kernel = lambda _: False, [], _backend.ClKernel
    monkeypatch.setattr(_backend, "ClKernel", lambda *args: plans.append(args[2]) or kernel(*args))
    check(backend, PRODUCT)
    assert staged_bytes(plans[0]) <= reported


@pytest.mark.parametrize("name", ["conv", "transpose", "layer norm"])
def test_other_kernels_shrink_to_the_local_memory(cl_backend, name):
    backend, case = (
        posing_as(cl_backend, local_bytes=5000 if name == "conv" else 1024),
        SAMPLES[name],
    )
    used = pyopencl.kernel_work_group_info.LOCAL_MEM_SIZE
    for launch in backend.configure(case.op, **case.infos)._launches():
        size = launch.program.kernel.get_work_group_info(used, backend.queue.device)
        assert size <= backend._device.local_bytes
    check(backend, case)

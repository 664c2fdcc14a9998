"""Finding devices, and what is assumed of them. Every device quirk is decided here."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pyopencl

from opslib._core.exit import delaying_exit
from opslib._errors import DeviceError
from . import _pocl

_INSTALL = (
    "install your GPU's OpenCL driver, or a CPU one: your system's PoCL (pocl-opencl-icd on "
    "Debian), or pip install 'pyopencl[pocl]', which is too old for CPUs such as AMD's Zen 5. "
    "If one is installed, OCL_ICD_VENDORS can name the folder of its .icd file"
)
_EXACT_DIVISION = "-cl-fp32-correctly-rounded-divide-sqrt"
# Every NVIDIA GPU with tensor cores has this much local memory, though its driver reports half.
# `Programs.grants` checks that with a trial launch before any kernel relies on it.
_LOCAL_BYTES_WITH_TENSOR_CORES = 96 * 1024
HOPPER_LOCAL_BYTES = 224 * 1024
# NVIDIA's driver says that every kernel takes 256 work-items, but builds it for the size it names.
_WIDEST_NVIDIA_GROUP = 1024


@dataclass(frozen=True)
class Device:
    """The properties of a device that decide how kernels are planned."""

    name: str
    is_gpu: bool
    compute_units: int
    # The size of a work-group, which is a power of two.
    group: int
    local_bytes: int
    allocation_bytes: int
    has_float64: bool
    options: str
    has_tensor_cores: bool = False
    # Whether it has Hopper's warpgroup products, which may use `HOPPER_LOCAL_BYTES`.
    has_wgmma: bool = False
    # On a GPU, sizes are compiled into the programs for tensors of this many elements or more.
    specialises_from: int = 2**16
    # The Winograd patch sizes that a convolution chooses from. None stands for the plain GEMM.
    winograd_sides: tuple[int | None, ...] = (None, 2, 4)

    @property
    def has_exact_division(self) -> bool:
        return _EXACT_DIVISION in self.options

    @property
    def widest_group(self) -> int:
        """The most work-items that a step may ask for."""
        return _WIDEST_NVIDIA_GROUP if self.has_tensor_cores and self.group == 256 else self.group

    @staticmethod
    def of(device: pyopencl.Device) -> "Device":
        if failure := _pocl.launch_failure(device):
            raise DeviceError(f"cl: {failure}")
        largest = min(256, device.max_work_group_size, device.max_work_item_sizes[0])
        exact = device.single_fp_config & pyopencl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        options = ["-cl-std=CL1.2", "-w"]
        if exact:
            options.append(_EXACT_DIVISION)
        if device.platform.name == "Oclgrind":
            # Its optimiser emits intrinsics that its simulator lacks.
            options.append("-cl-opt-disable")
        extensions = device.extensions.split()
        is_nvidia = "cl_nv_device_attribute_query" in extensions
        has_tensor_cores = is_nvidia and device.compute_capability_major_nv >= 8
        granted = _LOCAL_BYTES_WITH_TENSOR_CORES if has_tensor_cores else 0
        return Device(
            name=device.name.strip(),
            is_gpu=_is_gpu(device),
            compute_units=device.max_compute_units,
            group=1 << largest.bit_length() - 1,
            local_bytes=max(device.local_mem_size, granted),
            allocation_bytes=device.max_mem_alloc_size,
            has_float64="cl_khr_fp64" in extensions,
            options=" ".join(options),
            has_tensor_cores=has_tensor_cores,
            has_wgmma=is_nvidia and device.compute_capability_major_nv == 9,
        )


def _is_gpu(device: pyopencl.Device) -> bool:
    # A simulator may claim to be every type of device at once.
    kinds = pyopencl.device_type
    return bool(device.type & kinds.GPU and not device.type & kinds.CPU)


def _can_compile(device: pyopencl.Device) -> bool:
    # PoCL 3.0 calls an x86 CPU that is newer than its LLVM "generic", which its compiler rejects.
    is_unknown_cpu = re.search(r"PoCL HSTR: pthread-x86_64-.*-generic$", device.version)
    return bool(device.available and device.compiler_available and not is_unknown_cpu)


class Process:
    """A driver's threads do not survive a fork, so a child that used them would hang."""

    has_started = False
    is_forked = False


def _after_fork() -> None:
    Process.is_forked = Process.has_started


os.register_at_fork(after_in_child=_after_fork)


def check_process() -> None:
    if Process.is_forked:
        raise DeviceError(
            "cl: OpenCL cannot be used after a fork from a process that has used it; "
            "start workers with the 'spawn' method, or fork first"
        )
    Process.has_started = True


@contextmanager
def driver(owner: str) -> Iterator[None]:
    """Wraps calls into the driver: refuses after a fork, delays exit, and raises `DeviceError`."""
    check_process()
    try:
        with delaying_exit():
            yield
    except pyopencl.Error as error:
        raise DeviceError(f"{owner}: {error}") from error


def all_devices() -> list[pyopencl.Device]:
    """The best first: GPUs with memory of their own, other GPUs, and then the rest."""
    check_process()
    _pocl.drop_empty_cache_setting()
    try:
        platforms = pyopencl.get_platforms()
    except pyopencl.Error:
        platforms = []

    def merit(device: pyopencl.Device) -> tuple[bool, bool, int]:
        speed = device.max_compute_units * device.max_clock_frequency
        return _is_gpu(device), not device.host_unified_memory, speed

    with driver("cl"):
        devices = [device for platform in platforms for device in platform.get_devices()]
        return sorted(filter(_can_compile, devices), key=merit, reverse=True)


def default_device() -> pyopencl.Device:
    if not (devices := all_devices()):
        raise DeviceError(f"cl: no OpenCL device was found that can compile; {_INSTALL}")
    if not (wish := os.environ.get("PYOPENCL_CTX", "").strip()):
        if working := next((x for x in devices if not _pocl.launch_failure(x)), None):
            return working
        raise DeviceError(f"cl: {_pocl.launch_failure(devices[0])}")
    try:
        chosen = pyopencl.choose_devices(interactive=False, answers=wish.split(":"))[0]
    except (RuntimeError, pyopencl.Error) as error:
        names = ", ".join(f"{device.platform.name}:{device.name}" for device in devices)
        raise DeviceError(f"cl: PYOPENCL_CTX={wish!r} fits none of {names} ({error})") from None
    if not _can_compile(chosen):
        raise DeviceError(
            f"cl: PYOPENCL_CTX={wish!r} names a device that cannot compile; {_INSTALL}"
        )
    return chosen


_default_queue: list[pyopencl.CommandQueue] = []
_choosing = threading.RLock()


def default_queue() -> pyopencl.CommandQueue:
    with driver("cl"), _choosing:
        if not _default_queue:
            _default_queue.append(pyopencl.CommandQueue(pyopencl.Context([default_device()])))
    return _default_queue[0]

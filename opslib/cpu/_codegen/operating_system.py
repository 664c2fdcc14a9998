"""What Linux and macOS tell about the CPU. LLVM knows neither Arm's newer features nor caches."""

import ctypes
import math
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# The system call arch_prctl, its request for a permission, and the number of tile data.
REQUEST_FOR_TILES = 158, 0x1023, 18
_AT_HWCAP, _AT_HWCAP2 = 16, 26


class ArmFeature(NamedTuple):
    """Where Linux's auxiliary vector has the feature, and its name for macOS's sysctl."""

    entry: int
    bit: int
    sysctl: str


# NEON itself is part of AArch64.
ARM_FEATURES = {
    "dotprod": ArmFeature(_AT_HWCAP, 20, "hw.optional.arm.FEAT_DotProd"),
    "i8mm": ArmFeature(_AT_HWCAP2, 13, "hw.optional.arm.FEAT_I8MM"),
    "bf16": ArmFeature(_AT_HWCAP2, 14, "hw.optional.arm.FEAT_BF16"),
}


def arm_features() -> dict[str, bool]:
    if sys.platform == "darwin":
        return {name: bool(_sysctl(x.sysctl)) for name, x in ARM_FEATURES.items()}
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
    return {name: bool(getauxval(x.entry) >> x.bit & 1) for name, x in ARM_FEATURES.items()}


def cache_sizes() -> dict[int, int]:
    """The bytes of the first core's data caches by level, as far as the system tells them."""
    if sys.platform == "darwin":
        return {1: _sysctl("hw.l1dcachesize"), 2: _sysctl("hw.l2cachesize")}
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with suppress(OSError, ValueError):
            kind, level, size = (
                (folder / x).read_text().strip() for x in ("type", "level", "size")
            )
            if kind != "Instruction":
                sizes[int(level)] = int(size.removesuffix("K")) * 1024
    return sizes


def usable_cpus(root: Path = Path("/")) -> int:
    """Those of the process's affinity, within the quotas of its control group and those above."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    counts, lines = [len(os.sched_getaffinity(0))], []
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    for _, controllers, path in (line.split(":", 2) for line in lines):
        # Version 2 lists no controllers, and has both numbers in one file.
        files = (
            ("cpu/{}/cpu.cfs_quota_us", "cpu/{}/cpu.cfs_period_us")
            if controllers
            else ("{}/cpu.max",)
        )
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents) if {"", "cpu"} & {*controllers.split(",")} else ():
            with suppress(OSError, ValueError):
                texts = ((root / "sys/fs/cgroup" / x.format(group)).read_text() for x in files)
                quota, period = map(int, " ".join(texts).split())
                counts += [math.ceil(quota / period)] if quota > 0 else []
    return min(counts)


def may_use_tiles() -> bool:
    """Linux wants to be asked before a process uses AMX, and may say no."""
    request = map(ctypes.c_long, REQUEST_FOR_TILES)
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*request)


def _sysctl(name: str) -> int:
    """A name that macOS does not know gives 0. A value of 32 bits fills the low half."""
    value, size = ctypes.c_int64(), ctypes.c_size_t(8)
    places = ctypes.pointer(value), ctypes.pointer(size)
    ctypes.CDLL(None).sysctlbyname(name.encode(), *places, None, ctypes.c_size_t(0))
    return value.value

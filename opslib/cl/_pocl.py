"""Checks that PoCL can launch kernels here, because a failed launch aborts the process.

At a kernel's first launch, PoCL's CPU devices link it with the system's ``ld`` into a library in
their cache folder, and load that. A quick rehearsal of those steps passes on most systems. If it
fails, PoCL may still have its own way, so a real launch in a child process decides.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import pyopencl

_TIMEOUT_SECONDS = 120
_LEAST_FREE_BYTES = 2**24
# PoCL asserts that the names of its files, which add some 200 bytes to this, stay below 1024.
_LONGEST_FOLDER = 700

# The process id and the time make a kernel that PoCL cannot have cached.
_LAUNCH = """
import os, sys, time
sys.path[:] = sys.argv[2:]
import pyopencl as cl
platform = next(p for p in cl.get_platforms() if p.version == sys.argv[1])
context = cl.Context(platform.get_devices(cl.device_type.CPU)[:1])
name = f"trial_{os.getpid()}_{time.time_ns()}"
kernel = cl.Kernel(cl.Program(context, f"kernel void {name}() {{}}").build(), name)
kernel(cl.CommandQueue(context), (1,), (1,)).wait()
"""


def drop_empty_cache_setting() -> None:
    """An empty variable usually means an unset one, but PoCL aborts on it as it lists devices."""
    if os.environ.get("POCL_CACHE_DIR") == "":
        del os.environ["POCL_CACHE_DIR"]


def launch_failure(device: pyopencl.Device) -> str | None:
    """Why a launch on the device would end the process, or None if it would not."""
    is_pocl = device.platform.name == "Portable Computing Language"
    if not is_pocl or not device.type & pyopencl.device_type.CPU or os.name != "posix":
        return None
    return _failure(device.platform.version, os.environ.get("PATH"), _cache_folder())


def _cache_folder() -> str:
    home = os.environ.get("HOME")
    caches = os.environ.get("XDG_CACHE_HOME") or (f"{home}/.cache" if home else "/tmp")
    return os.environ.get("POCL_CACHE_DIR") or f"{caches}/pocl"


@cache
def _failure(version: str, path: str | None, folder: str) -> str | None:
    if _can_link(shutil.which("ld", path=path), folder):
        return None
    # In a frozen application, the executable is the application and not an interpreter.
    python = "" if getattr(sys, "frozen", False) else sys.executable or ""
    if (error := _error_of(python, "-c", _LAUNCH, version, *map(str, sys.path))) is None:
        return None
    return (
        "PoCL cannot launch kernels here. It needs the system linker ld and the C libraries "
        "(binutils, libc6-dev and gcc on Debian), and a cache folder with free space from which "
        f"programs may run (POCL_CACHE_DIR, now {folder}). A trial ended with: {error}"
    )


def _can_link(linker: str | None, folder: str) -> bool:
    if linker is None or len(os.fsencode(folder)) > _LONGEST_FOLDER:
        return False
    try:
        disk = os.statvfs(folder)
        forbids_programs = disk.f_flag & getattr(os, "ST_NOEXEC", 0)
        if forbids_programs or disk.f_bavail * disk.f_frsize < _LEAST_FREE_BYTES:
            return False
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            library = Path(scratch, "empty.so")
            search = [f"-L{gcc}" for gcc in Path("/usr").glob("lib*/gcc/*/*")]
            needs = "-lm", "-lc", "-lgcc", "-lgcc_s"
            error = _error_of(linker, "-shared", "-o", str(library), *search, *needs)
            return error is None and library.exists()
    except OSError:
        return False


def _error_of(*command: str) -> str | None:
    """The last lines of the command's error output, or None if it succeeded."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    complaint = " ".join(done.stderr.decode(errors="replace").splitlines()[-3:])
    return (complaint or f"status {done.returncode}") if done.returncode else None

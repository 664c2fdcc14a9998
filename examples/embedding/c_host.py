"""Hands a convolution to host.c, which runs it on its own pthreads. It needs a C compiler."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from opslib import TensorInfo, cpu, ops

rng = np.random.default_rng(0)
x, weights = (rng.standard_normal(shape, np.float32) for shape in ((1, 56, 56, 8), (32, 3, 3, 8)))
conv = cpu.Backend(threads=4).configure(
    ops.Conv2d(padding="same"), src=TensorInfo.of(x), weights=TensorInfo.of(weights)
)
constants = conv.prepare(weights=weights)
entry = cpu.EntryPoint(conv, constants)

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "kernel.h").write_text(entry.header)
    source = Path(__file__).with_name("host.c").resolve()
    flags = [
        "-O2",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-shared",
        "-fPIC",
        "-pthread",
        "-I.",
        "-o",
        "host.so",
    ]
    subprocess.run(["cc", source, *flags], cwd=folder, check=True)
    host = ctypes.CDLL(str(Path(folder, "host.so")))

for way in (host.run_in_parts, host.run_on_lent_threads):
    tensors = {"src": x, "dst": np.zeros(conv.infos["dst"].shape, np.float32)}
    pointers = (ctypes.c_void_p * 2)(*(tensors[slot].ctypes.data for slot in entry.slots))
    assert way(ctypes.c_void_p(entry.address), ctypes.c_void_p(entry.context), pointers) == 0
    np.testing.assert_array_equal(tensors["dst"], conv(constants, src=x))
    print(f"{way.__name__}: the same bytes as from Python")

"""Exports as libraries, through CMake, and for several targets at once."""

import ctypes
import re
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose

from opslib import ConfigError, Dim, cpu, ops
from opslib.cpu._codegen.target import TARGETS
from ..support.exports import STRICT
from ..support.helpers import ROOT, floats, noise, program

pytestmark = pytest.mark.slow

X, W = noise(37, 48), noise(48, 48, seed=1)
OWN = [name for name, x in TARGETS.items() if x.is_x86 == TARGETS[cpu.targets()[0]].is_x86]
CMAKE = """
cmake_minimum_required(VERSION 3.21)
project(host C)
find_package(kernel CONFIG REQUIRED PATHS "${CMAKE_SOURCE_DIR}/an export")
add_executable(run "%s")
target_link_libraries(run PRIVATE kernel::kernel)
"""


def layer():
    return cpu.configure(ops.FullyConnected(), src=floats(*X.shape), weights=floats(*W.shape))


@pytest.mark.parametrize(
    ("library", "links"), [(None, False), ("static", True), ("shared", False), ("shared", True)]
)
def test_cmake_builds_a_program(library, links, tmp_path):
    folder = tmp_path / "an export"
    cpu.export(layer(), folder, {"weights": W}, target=OWN, library=library, link_constants=links)
    assert (folder / "kernel.constants").exists() != links
    (tmp_path / "CMakeLists.txt").write_text(CMAKE % (ROOT / "examples/embedding/run_exported.c"))
    X.tofile(tmp_path / "x")
    constants = [] if links else [folder / "kernel.constants"]
    cmake = program("cmake")
    for command in [cmake, "."], [cmake, "--build", "."], ["./run", *constants, "x", "y"]:
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert_allclose(np.fromfile(tmp_path / "y", "f").reshape(X.shape), X @ W.T, atol=1e-4)


def test_init_chooses_the_best_target_and_windows_serve_any(tmp_path):
    cpu.export(layer(), tmp_path, {"weights": W}, target=OWN, library="shared", link_constants=True)
    (path,) = tmp_path.glob("libkernel.*")
    library, header = ctypes.CDLL(path), (tmp_path / "kernel.h").read_text()
    units, room = (
        int(re.search(f"KERNEL_{x} (\\d+)", header)[1]) for x in ("UNITS", "WORKSPACE_SIZE")
    )
    library.kernel_target.restype = ctypes.c_char_p
    library.kernel_run.argtypes = [ctypes.c_void_p] * 6
    for expected in OWN[0], cpu.targets()[-1]:
        assert library.kernel_target().decode() == expected
        y, workspace = np.zeros_like(X), np.empty(room, np.uint8)
        tensors = (ctypes.c_void_p * 2)(X.ctypes.data, y.ctypes.data)
        for unit in range(units):
            assert not library.kernel_run(
                None, tensors, workspace.ctypes.data, unit, unit + 1, None
            )
        assert_allclose(y, X @ W.T, atol=1e-4)
        assert library.kernel_init(None, ctypes.c_size_t(0)) == 0


def test_targets_share_the_constants_that_they_lay_out_alike(tmp_path):
    for target in "avx2", "avx2, avx2_vnni":
        cpu.export(layer(), tmp_path / target, {"weights": W}, target=target)
    assert len({path.stat().st_size for path in tmp_path.glob("*/kernel.constants")}) == 1


def test_the_header_names_slots_sizes_and_pairs(tmp_path):
    net = ops.GraphBuilder()
    total = net.add(ops.Binary("add"), lhs="in/put:0", rhs="in_put_0")
    graph = net.build(count=net.add(ops.Binary("mul"), lhs=total, rhs="*/ é"))
    infos = dict.fromkeys(["in/put:0", "in_put_0"], floats(Dim("n rows", max=9), 2))
    cpu.export(cpu.configure(graph, **infos, **{"*/ é": floats()}), tmp_path, name="net")
    (tmp_path / "main.c").write_text("""
        #include "net.h"
        _Static_assert(NET_INPUT_IN_PUT_0 == 0 && NET_INPUT_IN_PUT_0_1 == 1, "alike");
        _Static_assert(NET_INPUT_2 == 2 && NET_OUTPUT_COUNT == 3 && NET_SIZE_N_ROWS == 0, "others");
        _Static_assert(NET_IN_PLACE_COUNT == 2, "pairs");
        int main(void) { return net_in_place[1].input != 1 || net_in_place[1].output != 3; }
    """)
    for command in [program("cc"), *STRICT, "main.c"], ["./a.out"]:
        subprocess.run(command, cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": ["avx2", "neon"]}, "all for x86 or all for Arm"),
        ({"target": []}, "one or more"),
        ({"library": "dll"}, "one of 'static', 'shared'"),
        ({"library": "shared"}, "needs no-such-compiler"),
    ],
)
def test_refusals(options, message, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(ConfigError, match=message):
        cpu.export(layer(), tmp_path, **options)
    assert not any(tmp_path.iterdir())


def test_no_file_of_an_earlier_export_stays_stale(tmp_path):
    again, fresh = tmp_path / "again", tmp_path / "fresh"
    cpu.export(layer(), again, {"weights": W}, library="shared", link_constants=True)
    cpu.export(layer(), again, {"weights": 2 * W}, library="static", link_constants=True)
    cpu.export(layer(), fresh, {"weights": 2 * W}, library="shared", link_constants=True)
    for file in fresh.glob("libkernel.*"):
        assert (again / file.name).read_bytes() == file.read_bytes()
    assert len([*again.glob("libkernel.*")]) == 2

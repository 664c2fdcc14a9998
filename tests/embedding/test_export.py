"""Object files, headers and constants for this machine's own targets."""

import struct
import subprocess
import sys
import zlib
from dataclasses import replace

import numpy as np
import onnx
import pytest

from opslib import (
    ConfigError,
    OutputInfo,
    PackError,
    QuantizationInfo,
    TensorInfo,
    cpu,
    interop,
    ops,
)
from opslib._cli import main
from opslib.cpu._codegen.target import TARGETS, baseline_target
from opslib.cpu._embedding import variants
from ..support import varying_samples
from ..support.cpu_samples import SAMPLES
from ..support.exports import STRICT, check_exported, check_varying_export, linked, run_exported
from ..support.helpers import floats, noise, program
from ..support.machines import EAGER, TINY, backend_on
from ..support.onnx_models import small_cnn

PRODUCTS = "conv in int8", "conv in uint8", "depthwise in int8", "matmul in int8"
PRODUCTS += "large winograd", "winograd in int8"


@pytest.mark.parametrize("target", cpu.targets())
@pytest.mark.parametrize("name", ["conv in int8", "large winograd", "proposals"])
def test_it_links_with_libc_and_libm_alone(name, target, tmp_path):
    check_exported(SAMPLES[name], tmp_path, target)


@pytest.mark.parametrize("target", cpu.targets()[1:])
@pytest.mark.parametrize("name", [*PRODUCTS, "table", "nearest", "quantize"])
def test_constants_can_be_prepared_on_a_cpu_without_the_target(name, target, tmp_path, monkeypatch):
    width = TARGETS[target].vector_bytes
    stand_in = replace(baseline_target(), vector_bytes=width, is_stand_in=True)
    monkeypatch.setattr(variants, "runnable_like", lambda _: stand_in)
    case = SAMPLES[name]
    if name not in PRODUCTS:
        # A graph's first node is folded if all that it reads is constant.
        steps = ops.Node(case.op, src="src", dst=("y", case.infos["dst"]))
        copy = ops.Node(ops.Concat(0), src0="y", src1="y", dst="dst")
        case = type(case)(ops.Graph([steps, copy]), case.inputs, src=case.infos["src"])
    check_exported(case, tmp_path, target, ("weights", "rhs") if name in PRODUCTS else ("src",))


@pytest.mark.slow
@pytest.mark.parametrize("target", [name for name in TARGETS if name not in cpu.targets()])
@pytest.mark.parametrize("name", PRODUCTS)
def test_any_target_can_be_exported(name, target, tmp_path):
    case = SAMPLES[name]
    constants = {slot: x for slot, x in case.inputs.items() if slot in ("weights", "rhs")}
    cpu.export(cpu.configure(case.op, **case.infos), tmp_path, constants, target=target)
    (machine,) = struct.unpack_from("<H", (tmp_path / "kernel.o").read_bytes(), 18)
    assert machine == {"x86_64": 62, "aarch64": 183}[TARGETS[target].architecture]


def exported_by_command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["opslib", "export", *map(str, arguments)])
    main()


def test_the_command(tmp_path, monkeypatch):
    onnx.save(small_cnn(), path := tmp_path / "3d net (v2).onnx")
    exported_by_command(monkeypatch, path, "-o", tmp_path / "new/folder")
    names = sorted(file.name for file in (tmp_path / "new/folder").iterdir())
    assert names == [f"model_3d_net_v2{end}" for end in (".constants", ".h", ".o", "Config.cmake")]

    target = cpu.targets()[-1]
    exported_by_command(
        monkeypatch, path, "--target", target.upper(), "--name=kernel", "-o", tmp_path
    )
    bound, image = interop.load(path).bind(cpu), noise(1, 3, 16, 16)
    outputs = run_exported(tmp_path, target, [image], [bound.kernel.infos["scores"]])
    np.testing.assert_array_equal(outputs, bound(image))

    with pytest.raises(SystemExit, match="neon_dot"):
        exported_by_command(monkeypatch, path, "--target", "arm", "-o", tmp_path / "other")
    assert not (tmp_path / "other").exists()


def test_names_stay_text(tmp_path):
    name = '"}; int x; /* */ ??/\n#error \\ é%n\t1'
    graph = ops.Graph([ops.Node(ops.Activation("relu"), src=f"*/{name}", dst=name)])
    cpu.export(cpu.configure(graph, **{f"*/{name}": floats()}), tmp_path)
    (tmp_path / "x").write_bytes(np.float32(-1).tobytes())
    command = [*linked(tmp_path, cpu.targets()[-1]), "kernel.constants", "x", "y"]
    assert (
        subprocess.check_output(command, cwd=tmp_path) == f"{name}: 4 bytes of float32\n".encode()
    )


def dense_layer(outputs):
    return cpu.configure(ops.FullyConnected(), src=floats(1, 32), weights=floats(outputs, 32))


def test_constants_have_a_version_and_serve_only_their_own_code(tmp_path):
    cpu.export(dense_layer(32), tmp_path, {"weights": noise(32, 32)})
    own = (tmp_path / "kernel.constants").read_bytes()
    assert struct.unpack_from("<8sqq", own) == (b"opslib\0C", 1, len(own))
    assert struct.unpack_from("<q", own, 56) == (zlib.crc32(own[64:]),)
    for position in (0, 8, 16, 30, 56, 63, 64, 2001, len(own) - 1):
        damaged = own[:position] + bytes([own[position] ^ 1]) + own[position + 1 :]
        (tmp_path / "kernel.constants").write_bytes(damaged)
        with pytest.raises(AssertionError, match="belongs to another export"):
            run_exported(tmp_path, cpu.targets()[-1], [noise(1, 32)], [floats(1, 32)])


def test_other_float_weights_serve_the_same_object(tmp_path):
    weights, x = noise(8, 32, seed=1), noise(1, 32)
    cpu.export(dense_layer(8), tmp_path, {"weights": noise(8, 32)})
    cpu.export(dense_layer(8), tmp_path, {"weights": weights}, name="retrained")
    (tmp_path / "retrained.constants").replace(tmp_path / "kernel.constants")
    (y,) = run_exported(tmp_path, cpu.targets()[-1], [x], [floats(1, 8)])
    np.testing.assert_array_equal(y, dense_layer(8)(src=x, weights=weights))


def export_int8_layer(folder, name, activation=None, rounding="float", constant=True, **changes):
    weights, one = np.ones((2, 4), np.int8), QuantizationInfo(1)
    kernel = cpu.configure(
        ops.FullyConnected(activation, rounding=rounding),
        src=TensorInfo((1, 4), "int8", changes.get("src", one)),
        weights=TensorInfo.of(weights, changes.get("weights", one)),
        dst=OutputInfo("int8", changes.get("dst", one)),
    )
    cpu.export(kernel, folder, {"weights": weights} if constant else {}, name=name)


@pytest.mark.parametrize(
    "change",
    [
        {"weights": QuantizationInfo(2)},
        {"weights": QuantizationInfo([1, 2], axis=0)},
        {"src": QuantizationInfo(1, 3)},
        {"dst": QuantizationInfo(1, 3)},
        {"src": QuantizationInfo(2), "dst": QuantizationInfo(2)},
        {"activation": "relu"},
        {"rounding": "double"},
        {"activation": "relu", "constant": False},
    ],
    ids=str,
)
def test_constants_for_another_computation_are_refused(change, tmp_path):
    export_int8_layer(tmp_path, "kernel", constant=change.get("constant", True))
    export_int8_layer(tmp_path, "other", **change)
    (tmp_path / "other.constants").replace(tmp_path / "kernel.constants")
    command = [*linked(tmp_path, cpu.targets()[-1]), "kernel.constants", "x", "y"]
    command += ["weights"] * ("constant" in change)
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "belongs to another export" in done.stderr


@pytest.mark.parametrize(
    ("target", "core"),
    [
        ("sse4", "core2duo"),
        ("avx2", "SandyBridge"),
        ("avx2", "Haswell,-xsave"),
        ("avx2_vnni", "Haswell"),
        ("avx512", "Haswell"),
        ("amx", "Nehalem"),
        ("neon_dot", "cortex-a53"),
        ("neon_i8mm", "cortex-a76"),
    ],
)
def test_init_refuses_a_cpu_without_the_instructions(target, core, tmp_path):
    if TARGETS[target].is_x86 and not baseline_target().is_x86:
        pytest.skip("needs a linker for x86")
    cpu.export(dense_layer(8), tmp_path, {"weights": noise(8, 32)}, target=target)
    assert f'#define KERNEL_TARGET "{target}"' in (tmp_path / "kernel.h").read_text()
    emulator = [program(f"qemu-{TARGETS[target].architecture}"), "-cpu", core]
    command = [*emulator, *linked(tmp_path, target)[-3:], "kernel.constants", "x", "y"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, f"{target}: this CPU lacks" in done.stderr) == (1, True)


def test_an_export_does_not_depend_on_the_machine_that_builds_it(tmp_path):
    for name, machine in (("a", TINY), ("b", replace(EAGER, has_fast_l3=True))):
        kernel = backend_on(machine).configure(ops.Activation("relu"), src=floats(2**20))
        cpu.export(kernel, tmp_path / name)
    for file in (tmp_path / "a").iterdir():
        assert file.read_bytes() == (tmp_path / "b" / file.name).read_bytes()


def test_two_exports_share_a_library_and_a_cpp_file(tmp_path):
    for name in ("first", "second"):
        cpu.export(dense_layer(8), tmp_path, name=name)
    (tmp_path / "both.cpp").write_text(
        '#include "first.h"\n#include "second.h"\n#include "first.h"\n'
        "opslib_entry entries[] = {first_run, second_run};\n"
    )
    flags = [*STRICT[1:], "-shared", "-fPIC", "-Wl,-z,text,-z,defs,--fatal-warnings"]
    command = [program("c++"), *flags, "both.cpp", "first.o", "second.o"]
    assert subprocess.run(command, cwd=tmp_path).returncode == 0


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"name": "a-b"}, ConfigError, "C identifier"),
        ({"name": "../a"}, ConfigError, "C identifier"),
        ({"target": "riscv"}, ConfigError, "neon_dot"),
        ({"threads": 0}, ConfigError, "threads"),
        ({"constants": {"weight": noise(8, 32)}}, PackError, "did you mean 'weights'"),
        ({"constants": {"weights": noise(8, 31)}}, PackError, "shape"),
        ({"constants": {"dst": noise(1, 8)}}, PackError, "cannot prepare"),
    ],
)
def test_a_refusal_writes_nothing(options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        cpu.export(dense_layer(8), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_only_cpu_kernels_export(cl_backend, tmp_path):
    with pytest.raises(ConfigError, match=r"opslib\.cpu"):
        cpu.export(cl_backend.configure(ops.Activation(), src=TensorInfo((1,), "f")), tmp_path)


@pytest.mark.parametrize("name", ["1-D conv in int8", "attention", "mean along 0"])
def test_an_export_takes_its_sizes_from_each_call(name, tmp_path):
    check_varying_export(varying_samples.SAMPLES[name], tmp_path, cpu.targets()[-1])


def test_the_example_program_makes_room_for_the_gaps_of_a_view(tmp_path):
    rows, target = noise(7, 1000), cpu.targets()[-1]
    src = TensorInfo((7, 72), "float32", strides=rows.strides)
    kernel = cpu.configure(ops.Activation("relu"), src=src)
    cpu.export(kernel, tmp_path)
    (result,) = run_exported(tmp_path, target, [rows.ravel()[:6072]], [floats(7, 72)])
    np.testing.assert_array_equal(result, np.maximum(rows[:, :72], 0))

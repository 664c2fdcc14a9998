"""Linking what was exported with the example program, and running it here or under QEMU."""

import subprocess

import numpy as np

from opslib import cpu, testing
from opslib.cpu._codegen.target import TARGETS
from .helpers import ROOT, program

STRICT = ["-std=c11", "-pedantic", "-Wall", "-Wextra", "-Werror", "-trigraphs"]
# The oldest of each kind, so that an instruction beyond the target is a fault.
# QEMU 7 has i8mm only in its core with everything, of which the slow parts are turned off.
ARM_CORES = {"neon": "cortex-a53", "neon_dot": "cortex-a76", "neon_bf16": "max,sve=off,pauth=off"}


def linked(folder, target, sources=(ROOT / "examples/embedding/run_exported.c", "kernel.o")):
    """The command that runs it."""
    is_arm = TARGETS[target].architecture == "aarch64" and target not in cpu.targets()
    compiler = program("aarch64-linux-gnu-gcc" if is_arm else "cc")
    libraries = ["-nodefaultlibs", "-lc", "-lm"]
    subprocess.run([compiler, *STRICT, "-I.", *sources, *libraries], cwd=folder, check=True)
    if not is_arm:
        return ["./a.out"]
    core = ARM_CORES.get(target, ARM_CORES["neon_bf16"])
    emulator = program("qemu-aarch64"), "-cpu", core, "-L", "/usr/aarch64-linux-gnu"
    return [*emulator, "./a.out"]


def run_exported(folder, target, inputs, output_infos, sizes=()):
    files = [f"{n}.raw" for n in range(len(inputs) + len(output_infos))]
    for file, array in zip(files, inputs, strict=False):
        (folder / file).write_bytes(array.tobytes())
    command = [*linked(folder, target), "kernel.constants", *files, *map(str, sizes)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr
    pairs = zip(files[len(inputs) :], output_infos, strict=True)
    return [np.fromfile(folder / file, info.dtype).reshape(info.shape) for file, info in pairs]


def check_exported(case, folder, target, constant=("weights", "bias", "scale", "rhs")):
    constants = {slot: x for slot, x in case.inputs.items() if slot in constant}
    kernel = cpu.configure(case.op, **case.infos)
    cpu.export(kernel, folder, constants, target=target)
    inputs = [case.inputs[slot] for slot in kernel.inputs if slot not in constants]
    outputs = run_exported(folder, target, inputs, [case.infos[slot] for slot in kernel.outputs])
    testing.check_outputs(case, dict(zip(kernel.outputs, outputs, strict=True)))


def check_varying_export(case, folder, target):
    constants = {slot: x for slot, x in case.sample.inputs.items() if slot == "weights"}
    kernel = cpu.configure(case.op, **case.infos)
    cpu.export(kernel, folder, constants, target=target)
    for share in 0, 0.3:
        sizes = {dim.name: dim.min + int((dim.max - dim.min) * share) for dim in kernel.dims}
        sized = case.at(**sizes)
        inputs = [sized.inputs[slot] for slot in kernel.inputs if slot not in constants]
        infos = [sized.infos[slot] for slot in kernel.outputs]
        testing.check_outputs(
            sized, tuple(run_exported(folder, target, inputs, infos, sizes.values()))
        )

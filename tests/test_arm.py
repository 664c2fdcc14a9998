"""The NEON targets, exported and run under QEMU."""

import re
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.architectures import save_quantized
from opslib import TensorInfo, cpu, interop, ops, reference, testing
from opslib._lowering.lower import lower_kernel
from opslib._operator import resolve
from opslib.cpu._step import CpuPlan
from opslib.cpu.codegen import compiler
from opslib.cpu.codegen.target import TARGETS
from opslib.cpu.kernels import KERNELS

from .cpu_samples import SAMPLES
from .exports import ARM_CORES, check_exported, run_exported
from .helpers import noise
from .onnx_models import small_cnn

each_core = pytest.mark.parametrize("target", ARM_CORES)


def plan_of(op, infos, target):
    plan = CpuPlan(KERNELS, target=TARGETS[target], threads=1)
    lower_kernel(plan, op, resolve(op, infos))
    return plan


def test_the_samples_use_every_file_of_kernels():
    plans = (plan_of(case.op, case.infos, "neon") for case in SAMPLES.values())
    used = {step.routine.function.__module__ for plan in plans for step in plan.steps}
    folder = Path(cpu.__file__).parent
    with_steps = {
        f"opslib.cpu.{'.'.join(path.relative_to(folder).with_suffix('').parts)}"
        for path in folder.glob("kernels/**/[a-z]*.py")
        if "plan.step(" in path.read_text()
    }
    assert len(with_steps) > 15
    assert with_steps - used == set()


@pytest.mark.parametrize("name", SAMPLES)
def test_every_kernel_family(name, tmp_path):
    case = SAMPLES[name]
    check_exported(case, tmp_path, "neon")
    if case.infos.get("weights", case.infos.get("rhs", TensorInfo((), "f"))).dtype.kind != "f":
        check_exported(case, tmp_path, "neon_dot")
        check_exported(case, tmp_path, "neon_dot", constant=())


@settings(max_examples=2 * settings().max_examples)
@given(testing.cases(), st.sampled_from(list(ARM_CORES)))
def test_any_case(case, target):
    with tempfile.TemporaryDirectory() as folder:
        check_exported(case, Path(folder), target)


@each_core
@pytest.mark.parametrize("quantized", [False, True], ids=["float32", "int8"])
def test_a_whole_model(target, quantized, tmp_path):
    model = small_cnn()
    model.opset_import[0].version = 13
    onnx.save(model, path := tmp_path / "model.onnx")
    if quantized:
        save_quantized(path, path)
    bound, image = interop.load(path).bind(cpu), noise(1, 3, 16, 16)
    assert any(x.dtype == np.int8 for x in bound.constants.values()) == quantized
    cpu.export(bound.kernel, tmp_path, bound.constants, target=target)
    (scores,) = run_exported(tmp_path, target, [image], [bound.kernel.infos["scores"]])
    expected = reference.run(bound.graph, {"image": image, **bound.constants}, **bound.infos)
    np.testing.assert_allclose(scores, expected["scores"], rtol=1e-5, atol=1e-5)


def innermost_loops(assembly):
    """The blocks that end with a branch to their own start."""
    blocks = re.split(r"^(?=\.LBB\w+:)", assembly, flags=re.MULTILINE)
    ends = (re.search(rf"\s{re.escape(block.partition(':')[0])}$", block, re.M) for block in blocks)
    return [block[: end.end()] for block, end in zip(blocks, ends, strict=True) if end]


@pytest.mark.parametrize(
    ("target", "dtype", "instruction"),
    [("neon", "float32", "fmla"), ("neon_dot", "int8", "sdot"), ("neon", "int8", "smlal")],
)
@pytest.mark.parametrize(
    ("op", "src", "weights"),
    [
        (ops.Conv2d(), (1, 28, 28, 128), (512, 1, 1, 128)),
        (ops.Conv2d(padding=1), (1, 28, 28, 128), (128, 3, 3, 128)),
        (ops.Conv2d(2, padding=1), (1, 28, 28, 256), (256, 3, 3, 256)),
        (ops.Conv2d(), (1, 56, 56, 144), (24, 1, 1, 144)),
        (ops.FullyConnected(), (1, 2048), (1000, 2048)),
        (ops.FullyConnected(), (128, 384), (1536, 384)),
    ],
)
def test_inner_loops_multiply_in_registers(op, src, weights, target, dtype, instruction):
    infos = {"src": TensorInfo(src, dtype), "weights": TensorInfo(weights, dtype)}
    plan = plan_of(op, infos, target)
    loops = innermost_loops(compiler.assembly(plan.steps[-1].routine.emit, plan.target))
    products = [x for x in loops if re.search(instruction, x) and not re.search(r"\sfadd", x)]
    assert products
    for loop in products:
        assert not re.search(r"\s[qd]\d+, .*\[sp", loop)

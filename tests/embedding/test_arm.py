"""The NEON targets, exported and run under QEMU."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.architectures import save_quantized
from opslib import TensorInfo, cpu, interop, reference, testing
from opslib.testing._case import STRATEGIES
from ..support import varying_samples
from ..support.cpu_samples import SAMPLES, plan_of
from ..support.exports import ARM_CORES, check_exported, check_varying_export, run_exported
from ..support.helpers import noise
from ..support.onnx_models import small_cnn

pytestmark = pytest.mark.slow

each_core = pytest.mark.parametrize("target", ARM_CORES)


def test_the_samples_use_every_file_of_kernels():
    plans = (plan_of(case.op, case.infos, "neon") for case in SAMPLES.values())
    used = {step.routine.function.__module__ for plan in plans for step in plan.steps}
    folder = Path(cpu.__file__).parent
    with_steps = {
        f"opslib.cpu.{'.'.join(path.relative_to(folder).with_suffix('').parts)}"
        for path in folder.glob("_kernels/**/[a-z]*.py")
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
        check_exported(case, tmp_path, "neon_i8mm")
        check_exported(case, tmp_path, "neon_bf16", constant=())


@pytest.mark.parametrize("operator", STRATEGIES)
@settings(max_examples=max(settings().max_examples // 6, 1))
@given(st.data(), st.sampled_from(list(ARM_CORES)))
def test_every_operator(operator, data, target):
    with tempfile.TemporaryDirectory() as folder:
        check_exported(data.draw(testing.cases(operator)), Path(folder), target)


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


@pytest.mark.parametrize("name", [x for x in varying_samples.SAMPLES if " in uint8" not in x])
def test_sizes_that_vary(name, tmp_path):
    check_varying_export(varying_samples.SAMPLES[name], tmp_path, "neon_dot")

"""The whole library in an arm64 Python, on three cores."""

import os
import pickle
import subprocess

import numpy as np
import pytest
from embed import Embedder

from opslib import cpu
from opslib.cpu._codegen.target import baseline_target
from ..support.cpu_samples import SAMPLES
from ..support.exports import ARM_CORES
from ..support.helpers import ROOT, program

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not baseline_target().is_x86, reason="Arm runs the other tests itself"),
]

INTEGER_SAMPLES = "conv in int8", "matmul in uint8", "depthwise in int8", "table", "requantize"
# These do not depend on the target, so the cores share them out.
OTHER_TESTS = {
    "neon": [
        "tests/cpu/test_scheduler.py::test_workers_start_only_for_large_work_then_persist_and_sleep",
        "tests/cpu/test_cache.py::test_it_can_be_moved_and_cleared",
    ],
    "neon_dot": [
        "tests/cpu/test_scheduler.py::test_steps_of_many_widths_from_many_callers_all_finish",
    ],
    "neon_bf16": [],
}


@pytest.mark.parametrize("target", ARM_CORES)
def test_an_arm_host(target, tmp_path):
    program("apt-get"), program("qemu-aarch64")
    for name in INTEGER_SAMPLES:
        case = SAMPLES[name]
        kernel = cpu.configure(case.op, **case.infos)
        stored = kernel, case.inputs, kernel(**case.inputs)
        (tmp_path / f"{name}.kernel").write_bytes(pickle.dumps(stored))
    if not OTHER_TESTS[target]:
        ids = np.array([[101, 7592, 2088, 102]])
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        model = Embedder(cpu).model
        (tmp_path / "MiniLM.model").write_bytes(pickle.dumps((model, inputs, model.run(inputs))))

    own = {"QEMU_CPU": ARM_CORES[target], "EXPECTED_TARGET": target, "PICKLES": str(tmp_path)}
    inherited = {name: x for name, x in os.environ.items() if not name.startswith("PYTEST_")}
    command = [ROOT / ".ci/arm-python", "-m", "pytest", "--all", "-p", "no:cacheprovider"]
    done = subprocess.run(
        [*command, "tests/emulated/on_arm.py", *OTHER_TESTS[target]],
        capture_output=True,
        text=True,
        timeout=1200,
        cwd=ROOT,
        env=inherited | own,
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 0

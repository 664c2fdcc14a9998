"""What an emulated Arm host runs. `test_arm_host` starts it once for each core."""

import os
import pickle
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from opslib import TensorInfo, cpu, ops, testing
from opslib.testing._case import STRATEGIES
from ..support.helpers import ROOT

PICKLES = Path(os.environ["PICKLES"])
FAMILIES = defaultdict(list)
for operator in STRATEGIES:
    FAMILIES[operator.__module__.rpartition(".")[2]].append(operator)


def test_the_default_target_is_the_strongest_that_the_core_has():
    assert cpu.Backend().target == os.environ["EXPECTED_TARGET"]


@pytest.mark.usefixtures("eager_threads")
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(family):
    first, *twins = (cpu.Backend(threads=threads) for threads in (1, 3))
    drawn = []

    @settings(max_examples=8, phases=[Phase.generate])
    @given(st.one_of(*map(testing.cases, FAMILIES[family])))
    def draw(case):
        drawn.append(case)

    # The first draws are the smallest. Compiling is slow here, so each target takes two others.
    draw()
    for case in drawn[-len(cpu.targets()) :: -3][:2]:
        kernel, *others = (each.configure(case.op, **case.infos) for each in (first, *twins))
        testing.check_kernel(kernel, case, twins=others)


@pytest.mark.usefixtures("eager_threads")
def test_a_forked_child_gets_workers_of_its_own():
    x = np.arange(2**12, dtype=np.float32)
    square = cpu.Backend(threads=3).configure(ops.Activation("square"), src=TensorInfo.of(x))

    def fork():
        if (child := os.fork()) == 0:
            is_right = np.array_equal(square(src=x), x * x)
            os._exit(0 if is_right and len(os.listdir("/proc/self/task")) >= 3 else 1)
        return os.waitpid(child, 0)[1]

    square(src=x)
    # QEMU 7 lets a child start threads only if the parent's youngest thread has forked it.
    with ThreadPoolExecutor(1) as youngest:
        assert youngest.submit(fork).result() == 0


def stored(suffix):
    return pytest.mark.parametrize(
        "path", sorted(PICKLES.glob(f"*.{suffix}")), ids=lambda x: x.stem
    )


@stored("kernel")
def test_integer_kernels_from_x86_give_the_same_bytes(path):
    kernel, inputs, expected = pickle.loads(path.read_bytes())
    np.testing.assert_array_equal(kernel(**inputs), expected, strict=True)


@stored("model")
def test_a_trained_model_from_x86_agrees_with_it(path):
    model, inputs, expected = pickle.loads(path.read_bytes())
    for name, result in model.run(inputs).items():
        np.testing.assert_allclose(result, expected[name], rtol=1e-4, atol=1e-4)


def test_a_model_that_x86_stored_in_format_1_opens():
    stored = pickle.loads((ROOT / "tests/core/format_1.pickle").read_bytes())
    assert stored["model"](np.float32([[1, -2]]))[0].tolist() == [[3, -6]]

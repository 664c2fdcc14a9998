"""Cases of given shapes, and checks of one against its twins."""

from unittest.mock import patch

import numpy as np

from opslib import QuantizationInfo, TensorInfo, testing
from opslib._core.operator import resolve
from opslib._lowering.passes import inlining


def random_case(op, dtype, dst=None, given=(), **shapes):
    rng = np.random.default_rng(0)
    inputs, infos = dict(given), {}
    for slot, shape in shapes.items():
        if "float" in np.dtype(dtype).name:
            inputs[slot] = rng.standard_normal(shape).astype(dtype)
            continue
        inputs[slot] = rng.integers(0, 256, shape).astype(dtype)
        zero_point = 121 if dtype == "uint8" else 0 if infos else -3
        infos[slot] = TensorInfo(shape, dtype, QuantizationInfo(0.02, zero_point))
    return testing.Case(op, inputs, **infos, **({"dst": dst} if dst else {}))


def check(backends, case):
    kernel, *twins = (backend.configure(case.op, **case.infos) for backend in backends)
    testing.check_kernel(kernel, case, twins=twins)


def checked_tasks(backend, case):
    """Checks a graph against its reference and its form without passes, and counts its tasks."""
    with patch.object(inlining, "PASSES", ()):
        plain = backend.configure(case.op, **case.infos)
    testing.check_kernel(backend.configure(case.op, **case.infos), case, twins=[plain])
    return len(backend._plan(case.op, resolve(case.op, case.infos)).layers)

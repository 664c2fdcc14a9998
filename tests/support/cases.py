"""Cases of given shapes, and a check on several backends."""

import numpy as np

from opslib import QuantizationInfo, TensorInfo, testing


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

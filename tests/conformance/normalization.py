"""Runs the published NNAPI cases of the normalizations on a backend."""

import numpy as np

from opslib import TensorInfo, ops
from .operands import array_of, info_of


def _l2_normalization(backend, case):
    src, *axis = case["inputs"]
    op = ops.L2Normalize(*(operand["values"][0] for operand in axis))
    kernel = backend.configure(op, src=info_of(src), dst=info_of(case["outputs"][0]))
    return [kernel(src=array_of(src))]


def _instance_normalization(backend, case):
    src = array_of(case["inputs"][0])
    gamma, beta, epsilon, nchw = (operand["values"][0] for operand in case["inputs"][1:])
    scale, bias = (np.full(src.shape[1 if nchw else -1], x, src.dtype) for x in (gamma, beta))
    inputs = {"src": src, "scale": scale, "bias": bias}
    op = ops.GroupNorm(epsilon=epsilon, layout="nchw" if nchw else "nhwc")
    return [backend.configure(op, **{s: TensorInfo.of(x) for s, x in inputs.items()})(inputs)]


NNAPI = {
    "INSTANCE_NORMALIZATION": _instance_normalization,
    "L2_NORMALIZATION": _l2_normalization,
}

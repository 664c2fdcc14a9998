"""Operators as a user writes them, one for each way to give a kernel."""

import ctypes
from dataclasses import dataclass

import numba
import numpy as np
from hypothesis import strategies as st

from opslib import TensorInfo, cl, cpu, ops, testing

OPENCL = """
__kernel void run(__global const float *src, __global const float *bias, __global float *dst,
                  long width, float gain) {
    const long row = get_global_id(0);
    float GROUP = 0;
    for (long n = 0; n < width; ++n) {
        GROUP += src[row * width + n];
        dst[row * width + n] = GROUP * gain + (bias ? bias[n] : 0);
    }
}
"""


@numba.njit
def running_sums(src, bias, dst, spare, gain, begin, end):
    for row in range(begin, end):
        spare[:] = np.cumsum(src[row]) * gain
        if bias is not None:
            spare += bias
        dst[row] = spare


@numba.cfunc("int32(CPointer(f4), voidptr, CPointer(f4), int64, float64, int64, int64)")
def running_sums_in_c(src, bias, dst, width, gain, begin, end):
    for row in range(begin, end):
        total = 0.0
        for n in range(width):
            total += src[row * width + n]
            dst[row * width + n] = total * gain
    return -7 if gain == 13 and end > 30 else 0


@dataclass(frozen=True)
class Sums(ops.CustomOperator):
    """Running sums along rows, times ``gain``, plus ``bias``. It says how, but has no kernel."""

    gain: float = 1.0

    inputs = "src", "bias"
    optional = ("bias",)
    in_place = (("src", "dst"),)

    def infer(self, src, bias):
        if src.ndim != 2 or src.dtype != np.float32:
            raise ValueError(f"src must be a float32 matrix, got {src}")
        if bias not in (None, TensorInfo(src.shape[1:], "float32")):
            raise ValueError(f"bias must be like a row, got {bias}")
        return src

    def reference(self, src, bias):
        return src.astype(np.float64).cumsum(1) * self.gain + (0 if bias is None else bias)


class Native(Sums):
    def on_cpu(self, src, bias, dst):
        row = TensorInfo(src.shape[1:], "float32")
        return cpu.NumbaKernel(running_sums, units=src.shape[0], arguments=[self.gain], scratch=row)

    def on_cl(self, src, bias, dst):
        rows, width = src.shape
        return cl.SourceKernel(OPENCL, "run", items=rows, arguments=[width, self.gain])


class Expanded(Sums):
    def expand(self, src, bias, dst):
        net, gain = ops.GraphBuilder(), self.gain
        sums = net.add(ops.CumSum(1), src="src")
        if bias is None:
            return net.build(dst=net.add(ops.Activation("linear", alpha=gain), src=sums))
        return net.build(dst=net.add(ops.Formula(lambda x, b: x * gain + b), x=sums, b="bias"))


class InC(Expanded):
    def on_cpu(self, src, bias, dst):
        arguments = src.shape[1], self.gain
        kernel = cpu.CKernel(running_sums_in_c, units=src.shape[0], arguments=arguments)
        return kernel if bias is None else None


class ByAddress(Sums):
    def on_cpu(self, src, bias, dst):
        address = ctypes.cast(running_sums_in_c.ctypes, ctypes.c_void_p).value
        arguments = src.shape[1], np.float64(self.gain)
        return cpu.CKernel(address, units=src.shape[0], arguments=arguments)


@st.composite
def sums_cases(draw, kind):
    rows, width = draw(st.integers(0, 20)), draw(st.integers(1, 40))
    shapes = {"src": (rows, width)} | ({"bias": (width,)} if draw(st.booleans()) else {})
    infos = {slot: TensorInfo(shape, "float32") for slot, shape in shapes.items()}
    inputs = {slot: draw(testing.tensors(x, extremes=False)) for slot, x in infos.items()}
    return testing.Case(kind(draw(st.sampled_from([1.0, -0.5]))), inputs)

"""Adds an operator with a numba kernel, property-tests it, and runs it inside an ONNX model."""

from dataclasses import dataclass

import numba
import numpy as np
import onnx
from hypothesis import strategies as st

from opslib import TensorInfo, cpu, interop, ops, testing


@numba.njit
def clip_rows(src, dst, limit, begin, end):
    for row in range(begin, end):
        norm = np.float32(0)
        for value in src[row]:
            norm += value * value
        scale = limit / max(np.sqrt(norm), limit)
        for column in range(src.shape[1]):
            dst[row, column] = src[row, column] * scale


@dataclass(frozen=True)
class ClipNorm(ops.CustomOperator):
    """Shrinks each row that is longer than ``limit`` to that length."""

    limit: float = 1.0

    in_place = (("src", "dst"),)

    def infer(self, src):
        if src.ndim != 2 or src.dtype != np.float32:
            raise ValueError(f"src must be a float32 matrix, got {src}")
        return src

    def on_cpu(self, src, dst):
        # A unit is a row. Its count may be a Dim, and opslib's threads share the units.
        return cpu.NumbaKernel(clip_rows, units=src.shape[0], arguments=[float(self.limit)])

    def reference(self, src):
        norms = np.linalg.norm(src.astype(np.float64), axis=1, keepdims=True)
        return src * (self.limit / np.maximum(norms, self.limit))


@st.composite
def clip_cases(draw):
    info = TensorInfo(draw(st.tuples(st.integers(0, 40), st.integers(1, 70))), "float32")
    src = draw(testing.tensors(info, extremes=False))
    return testing.Case(ClipNorm(draw(st.floats(0.5, 8))), {"src": src})


MODEL = """
<ir_version: 10, opset_import: ["": 21, "com.example": 1]>
clipped (float[rows, 2] x) => (float[rows, 2] y) {
    positive = Relu(x)
    y = com.example.ClipNorm <limit = 5.0> (positive)
}
"""

if __name__ == "__main__":
    twins = [cpu.Backend(threads=4)]
    testing.check_backend(cpu.Backend(threads=1), clip_cases(), twins=twins, examples=20)
    print("ClipNorm has every property of a kernel.")

    file = onnx.parser.parse_model(MODEL).SerializeToString()
    model = interop.load(file, operators={"com.example.ClipNorm": ClipNorm}).bind(cpu)
    (y,) = model(np.float32([[30, 40], [-7, 2], [0, 9]]))
    print(f"{model.kernel.algorithm}: {y.tolist()}")

"""An activation that opslib lacks: alone, fused into a convolution, and on int8."""

import numpy as np

from opslib import QuantizationInfo, TensorInfo, cpu, ops


def mish(x):
    return x * np.tanh(np.log1p(np.exp(x)))


x = np.linspace(-4, 4, 64, dtype=np.float32).reshape(1, 4, 4, 4)
alone = cpu.configure(ops.Activation(mish), src=TensorInfo.of(x))  # or cl.configure
np.testing.assert_allclose(alone(src=x), mish(x), rtol=1e-5)

weights = 2 * np.eye(4, dtype=np.float32).reshape(4, 1, 1, 4)
fused = cpu.configure(
    ops.Conv2d(activation=mish), src=TensorInfo.of(x), weights=TensorInfo.of(weights)
)
np.testing.assert_allclose(fused(src=x, weights=weights), mish(2 * x), rtol=1e-5)

codes = np.arange(-128, 128, dtype=np.int8)
table = cpu.configure(ops.Activation(mish), src=TensorInfo.of(codes, QuantizationInfo(1 / 16)))
np.testing.assert_array_equal(table(src=codes), np.round(mish(codes / 16) * 16))
print(f"{fused.op} is one step: {fused.algorithm}")

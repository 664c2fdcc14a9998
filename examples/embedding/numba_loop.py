"""A recurrence whose every step calls a configured kernel from numba's compiled code."""

import numba
import numpy as np

from opslib import TensorInfo, cpu, ops

weights = np.random.default_rng(0).standard_normal((32, 32), np.float32) / 8
layer = cpu.configure(
    ops.FullyConnected(activation="tanh"),
    src=TensorInfo((1, 32), "float32"),
    weights=TensorInfo.of(weights),
)
entry = cpu.EntryPoint(layer, layer.prepare(weights=weights))


@numba.njit(nogil=True)
def recur(entry, states, workspace):
    for t in range(len(states) - 1):
        entry.run(states[t], states[t + 1], workspace)


states = np.ones((1000, 1, 32), np.float32)
recur(entry, states, np.empty(entry.workspace_size, np.uint8))
np.testing.assert_allclose(states[1:], np.tanh(states[:-1] @ weights.T), atol=1e-5)
print(f"{len(states) - 1} calls from one compiled loop")

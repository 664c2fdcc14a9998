"""Values that no sane producer writes: boxes of NaN, indices far out of range, counts that lie."""

import ml_dtypes
import numpy as np


def _extremes(dtype):
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        ends = np.array([limits.min, limits.max, limits.max // 2 + 1], dtype)
        return np.append(ends, np.array([-1, 1000]).astype(dtype))
    if dtype.kind == "b":
        return np.array([True, False])
    most = float(ml_dtypes.finfo(dtype).max)
    return np.array([np.nan, np.inf, -np.inf, most, -most, min(2.0**31, float(most)), -1], dtype)


def hostile_inputs(case, rounds=3):
    """Each input in turn, and then all of them."""
    rng = np.random.default_rng(0)

    def spoilt(x, share):
        wild = rng.choice(_extremes(x.dtype), x.shape)
        return np.asarray(np.where(rng.random(x.shape) < share, wild, x), x.dtype)

    for share in np.linspace(1, 0.2, rounds):
        for slot, x in case.inputs.items():
            yield {**case.inputs, slot: spoilt(x, share)}
        yield {slot: spoilt(x, share) for slot, x in case.inputs.items()}

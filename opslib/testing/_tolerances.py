"""Holds outputs to the reference, within each operator's tolerance."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opslib._core.arrays import as_array
from ._case import Case, tolerance_for


def require(condition: object, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)


def check_outputs(case: Case, outputs: Mapping[str, Any] | Any) -> None:
    """Asserts that outputs are within tolerance: a mapping by slot, a tuple, or the one tensor."""
    if not isinstance(outputs, Mapping):
        results = outputs if isinstance(outputs, tuple) else (outputs,)
        outputs = dict(zip(case.expected, results, strict=False))
    if outputs.keys() != case.expected.keys():
        raise AssertionError(f"expected the outputs {list(case.expected)}, got {list(outputs)}")
    for slot, expected in case.expected.items():
        actual = as_array(outputs[slot])
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            got = f"{actual.dtype}{list(actual.shape)}"
            raise AssertionError(f"{slot}: expected {case.infos[slot]}, got {got}")
        with np.errstate(all="ignore"):
            interval = tolerance_for.of(case.op)(case, slot)
            right = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
            if interval is not None:
                is_inside = (interval.low <= actual) & (actual <= interval.high)
                right = right | interval.undecided | is_inside
        if not right.all():
            at = tuple(map(int, np.argwhere(~right)[0]))
            raise AssertionError(
                f"{slot}: {np.count_nonzero(~right)} of {actual.size} elements are wrong; "
                f"at {at} expected {expected[at]!s}, got {actual[at]!s}"
            )

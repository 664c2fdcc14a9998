"""Holds a home-made kernel to opslib's reference. Hypothesis finds its bug, and shrinks it."""

import numpy as np
from hypothesis import given, settings

from opslib import ops, testing


def my_softmax(op: ops.Softmax, x: np.ndarray) -> np.ndarray:
    # The planted bug: the peak is not subtracted, so large inputs overflow.
    exponents = op.beta * x
    with np.errstate(all="ignore"):
        total = np.exp(exponents).sum(op.axis, keepdims=True)
        return exponents - np.log(total) if op.log else np.exp(exponents) / total


@settings(derandomize=True, deadline=None, max_examples=500)
@given(testing.cases(ops.Softmax, dtypes=["float32"]))
def test_my_softmax(case: testing.Case) -> None:
    testing.check_outputs(case, my_softmax(case.op, case.inputs["src"]))


if __name__ == "__main__":
    try:
        test_my_softmax()
    except AssertionError as error:
        print(f"Found it. {error}", *error.__notes__, sep="\n")
    else:
        raise SystemExit("The bug got away.")

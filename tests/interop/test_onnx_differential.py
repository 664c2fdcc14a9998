"""Random programs of several nodes give ONNX Runtime's results."""

import numpy as np
import onnx
import pytest
from hypothesis import given, note
from hypothesis import strategies as st

from opslib.interop import onnx as onnx_backend
from ..support.onnx_programs import Program

pytestmark = pytest.mark.slow


def check(program):
    results = onnx_backend.run_model(program.model, [x.data for x in program.inputs])
    for actual, (name, expected, error) in zip(results, program.outputs, strict=True):
        if error:
            np.testing.assert_allclose(actual, expected, 0, error, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, name, strict=True)


@pytest.mark.parametrize("batch", range(4))
@given(seed=st.integers(0, 2**32))
def test_random_programs_agree_with_onnx_runtime(batch, seed):
    program = Program(4 * seed + batch)
    note(onnx.printer.to_text(program.model))
    check(program)

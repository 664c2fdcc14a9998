"""ONNX's own node tests, through the onnx.backend interface."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from opslib import ModelError, cpu
from opslib.interop import onnx as opslib_onnx
from opslib.interop.onnx._reader import CONVERTERS
from ..support.helpers import ROOT

pytestmark = pytest.mark.slow

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = load_model_tests(kind="node")

# Its nodes and its expected values round a softmax to float16, differently. See its test below.
NOISY = [case for case in CASES if case.name == "test_attention_4d_causal_fp16_expanded"]
# These expect NumPy's own rounding noise where the exact result is 0.
INVERSES = [case for case in CASES if case.name.startswith("test_dft_inverse")]
# These expect the draws of NumPy's generator.
RANDOM = [case for case in CASES if case.name.startswith("test_bernoulli")]


def as_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x


def passes(case, backend=cpu):
    """False if it is refused. A wrong answer raises."""
    try:
        prepared = opslib_onnx.prepare(case.model, backend=backend)
        results = [prepared.run([*map(as_array, inputs)]) for inputs, _ in case.data_sets]
    except ModelError as error:
        refusal = str(error)
    else:
        for outputs, (_, expected) in zip(results, case.data_sets, strict=True):
            expected = [np.asarray(as_array(x)) for x in expected]
            Runner.assert_similar_outputs(expected, outputs, case.rtol, case.atol, case.name)
        return True
    assert "damaged" not in refusal
    return False


def test_node_tests_pass_or_are_refused(subtests):
    passed = []
    for case in (
        case for case in CASES if not any(case is other for other in NOISY + INVERSES + RANDOM)
    ):
        with subtests.test(case.name):
            passed += [case] * passes(case)
    assert len(passed) >= 700
    tested = {node.op_type for case in passed for node in case.model.graph.node}
    untested = {name for name in CONVERTERS.keys() - tested if onnx.defs.has(name)}
    untested = {name for name in untested if not name.startswith(("Random", "Bernoulli"))}
    assert untested == {"MaxRoiPool"}, "ONNX has no test of that one"
    claim = re.search(
        r"Of the (\d+) node tests of onnx ([\d.]+), (\d+) pass",
        (ROOT / "docs/onnx.md").read_text(),
    )
    if onnx.__version__ == claim[2]:
        assert (len(CASES), len(passed)) == (int(claim[1]), int(claim[3]))


@pytest.mark.parametrize("case", NOISY, ids=lambda case: case.name)
def test_float16_attention_is_nearer_the_truth_than_onnx_expects(case):
    ((inputs, (expected,)),) = case.data_sets
    queries, keys, values = (x.astype(np.float64) for x in inputs)
    weights = np.tril(np.exp(queries @ keys.swapaxes(-1, -2) / np.sqrt(keys.shape[-1])))
    exact = weights / weights.sum(-1, keepdims=True) @ values
    (ours,) = opslib_onnx.run_model(case.model, inputs)
    assert abs(ours / exact - 1).max() < abs(expected / exact - 1).max() < case.rtol


@pytest.mark.parametrize("case", INVERSES, ids=lambda case: case.name)
def test_an_inverse_transform_agrees_with_the_exact_one(case):
    ((inputs, _),) = case.data_sets
    exact = np.fft.ifft(inputs[0].astype(np.float64) @ [1, 1j], axis=1)
    (ours,) = opslib_onnx.run_model(case.model, inputs)
    np.testing.assert_allclose(ours @ [1, 1j], exact, rtol=case.rtol, atol=1e-5)


def test_some_on_opencl(cl_backend):
    names = "layer_normalization_4d_axis1", "gemm_all_attributes", "convtranspose_pads", "top_k"
    chosen = [case for case in CASES if case.name.removeprefix("test_") in names]
    assert [passes(case, cl_backend) for case in chosen] == [True] * len(names)


def test_run_node_binds_again_for_other_shapes_and_settings():
    node, x = (
        onnx.helper.make_node("Reshape", ["x", "shape"], ["y"]),
        np.arange(6, dtype=np.float32),
    )
    assert opslib_onnx.run_node(node, [x, np.int64([2, 3])])[0].shape == (2, 3)
    graph = "g (float[N] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }"
    prepared = opslib_onnx.prepare(onnx.parser.parse_model(f'<opset_import: ["": 14]> {graph}'))
    for data, shape in ((x, (2, 3)), (x, (3, 2)), (x[:4], (2, 2))):
        np.testing.assert_array_equal(prepared.run([data, np.int64(shape)]).y, data.reshape(shape))

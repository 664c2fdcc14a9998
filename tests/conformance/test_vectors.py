"""Vectors published by NNAPI, Arm Compute Library and Caffe2, at those projects' tolerances.

They are read from the folder that OPSLIB_CONFORMANCE_DIR names, or from ../shared/conformance.
"""

import gzip
import json
import os
from pathlib import Path

import numpy as np
import pytest

from ..support.helpers import SHARED
from . import (
    detection,
    elementwise,
    nnapi,
    normalization,
    recurrent,
    regrouping,
    resampling,
    selection,
)
from .operands import array_of

pytestmark = pytest.mark.slow

FOLDER = Path(os.environ.get("OPSLIB_CONFORMANCE_DIR") or SHARED / "conformance").expanduser()
STRATEGIES = (
    detection,
    elementwise,
    nnapi,
    normalization,
    recurrent,
    regrouping,
    resampling,
    selection,
)
OPERATIONS = {name: run for family in STRATEGIES for name, run in family.NNAPI.items()}


def read(path):
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    if path.suffix == ".json":
        return json.loads(data)["cases"]
    return [json.loads(line) for line in data.splitlines() if line.strip()]


def cases_of(name):
    cases = [
        pytest.param(case, id=f"{name}-{case['op']}-{case['name']}")
        for path in sorted((FOLDER / name).glob("[!.]*.json*"))
        for case in read(path)
    ]
    reason = f"no {name} vectors in {FOLDER}; OPSLIB_CONFORMANCE_DIR names their folder"
    return cases or [pytest.param(None, id=name, marks=pytest.mark.skip(reason=reason))]


def nnapi_tolerance(case, output):
    if "QUANT" in output["type"]:
        return {"atol": 1, "rtol": 0}
    if "FLOAT" not in output["type"]:
        return {"atol": 0, "rtol": 0}
    if any(x["type"] == "TENSOR_FLOAT16" for x in case["inputs"] + case["outputs"]):
        return {"atol": 5 * 2**-10, "rtol": 5 * 2**-10}
    return {"atol": 1e-5, "rtol": 5 * 2**-23}


@pytest.mark.parametrize("case", cases_of("nnapi") + cases_of("nnapi-more"))
def test_nnapi(backend, case):
    results = OPERATIONS[case["op"]](backend, case)
    for actual, output in zip(results, case["outputs"], strict=True):
        if output.get("ignored"):
            continue
        expected = array_of(output)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(
            actual.astype(np.float64), expected.astype(np.float64), **nnapi_tolerance(case, output)
        )


@pytest.mark.parametrize("case", cases_of("acl"))
def test_acl(backend, case):
    detection.check_acl(backend, case)


@pytest.mark.parametrize("case", cases_of("caffe2"))
def test_caffe2(backend, case):
    detection.check_caffe2(backend, case)

"""``opslib tune``, and the files that it stores."""

import json
import sys

import numpy as np
import onnx
import pytest

from opslib import cl, interop, ops, testing
from opslib._cli import main
from opslib.cl import _plan, _trials, _tuning
from ..support.helpers import noise
from ..support.onnx_models import parsed, run_in_onnxruntime

CASE = testing.Case(ops.FullyConnected(), {"src": noise(20, 24), "weights": noise(40, 24)})
FORMAT_1 = """{"version": 1, "device": "any", "choices": {
    "portable 1x1x20x40x24 1x1/1x1 float32 to float32 with 0 operands": [[8, 4, 8], 1]
}}"""


@pytest.fixture(autouse=True)
def every_product_has_a_choice(cl_backend, tmp_path, monkeypatch):
    monkeypatch.setenv("OPSLIB_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(_plan.ClPlan, "specialises", lambda *_: True)


def algorithm_with(backend, stored):
    file = _tuning.file_for(backend._device.name)
    file.parent.mkdir(exist_ok=True)
    file.write_text(stored)
    kernel = cl.Backend(queue=backend.queue).configure(CASE.op, **CASE.infos)
    testing.check_outputs(CASE, kernel(CASE.inputs))
    return kernel.algorithm


def test_a_file_of_format_1_is_followed(cl_backend):
    high = cl_backend._device.group // 8 * 8
    assert f"{high}x32 tiles" not in cl_backend.configure(CASE.op, **CASE.infos).algorithm
    assert f"{high}x32 tiles" in algorithm_with(cl_backend, FORMAT_1)


@pytest.mark.parametrize(
    "stored",
    ["", "[]", FORMAT_1[:50], FORMAT_1.replace(": 1,", ": 2,"), FORMAT_1.replace("8]", "999]")],
)
def test_a_file_that_cannot_be_followed_leaves_the_defaults(cl_backend, stored):
    default = cl_backend.configure(CASE.op, **CASE.infos).algorithm
    assert algorithm_with(cl_backend, stored) == default


def test_tune_stores_the_quickest_and_nothing_else_tunes(cl_backend, tmp_path, monkeypatch, capsys):
    text = "g (float[N, 24] x) => (y) { y = MatMul(x, w) }"
    model, x, path = parsed(text, w=noise(24, 40)), noise(20, 24), tmp_path / "model.onnx"
    onnx.save(model, path)
    default = interop.load(path).bind(cl.Backend(), {"x": x.shape}).kernel.algorithm
    assert not (tmp_path / "tuning").exists()

    measured, timed = [], _trials.seconds

    def favouring_the_last(backend, steps):
        measured.append(timed(backend, steps))
        return 1 / len(measured)

    monkeypatch.setattr(_trials, "seconds", favouring_the_last)
    monkeypatch.setattr(sys.modules["opslib._cli.tune"], "_CUTS_TRIED", 2)
    monkeypatch.setattr(sys, "argv", ["opslib", "tune", str(path), "--shape", "20x24"])
    main()
    (file,) = (tmp_path / "tuning").iterdir()
    assert f"stored in {file}" in capsys.readouterr().out
    assert json.loads(file.read_text())["version"] == 1
    assert np.isfinite(measured).tolist() == [True, True]

    bound = interop.load(path).bind(cl.Backend(), {"x": x.shape})
    assert bound.kernel.algorithm != default
    np.testing.assert_allclose(bound(x), run_in_onnxruntime(model, [x]), atol=1e-5)

"""The opslib command."""

import sys

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

from opslib import cpu
from opslib._cli import main

from .helpers import noise
from .onnx_models import parsed, run_in_onnxruntime
from .tflite_models import Operand, one_operator

MODEL = parsed(
    """g (float[N, 3, 8, 8] image) => (file, scores) {
        features = Conv(image, w) file = Relu(features)
        pooled = GlobalAveragePool(file) scores = Flatten(pooled)
    }""",
    w=noise(7, 3, 3, 3),
)
IMAGE = noise(1, 3, 8, 8)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "model.onnx")
    np.save("x.npy", IMAGE)

    def command(text):
        monkeypatch.setattr(sys, "argv", ["opslib", *text.split()])
        main()
        return capsys.readouterr().out

    return command


def option_for(backend):
    return "--threads 2" if isinstance(backend, cpu.Backend) else "--backend cl"


def test_run(command, backend):
    printed = command(f"run model.onnx {option_for(backend)} x.npy -o out.npz")
    features, scores = run_in_onnxruntime(MODEL, [IMAGE])
    assert "scores: float32[1, 7], from" in printed
    assert f"largest at {scores.argmax()} (" in printed
    assert_allclose(np.load("out.npz")["file"], features, atol=1e-5)


@pytest.mark.parametrize(
    "saved", [IMAGE.astype(np.float64), IMAGE.astype(">f4"), np.asfortranarray(IMAGE), IMAGE[0]]
)
def test_inputs_as_people_save_them(command, saved):
    np.save("other.npy", saved)
    assert command("run model.onnx other.npy") == command("run model.onnx x.npy")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.onnx", "a file for each of its inputs, 'image'"),
        ("model.onnx model.onnx", "not an array as numpy.save writes it"),
        ("model.onnx absent.npy", "No such file"),
        ("x.npy x.npy", "not a TFLite or ONNX model"),
        ("model.onnx x.npy --threads 0", "threads must be"),
        ("model.onnx x.npy -o out.npy", "2 outputs; save them as .npz"),
        ("codes.tflite x.npy", "takes int8 codes of QuantizationInfo"),
    ],
)
def test_refusals_write_nothing(command, tmp_path, arguments, message):
    codes = Operand(IMAGE.astype(np.int8), is_input=True, scale=0.5)
    (tmp_path / "codes.tflite").write_bytes(one_operator("DEQUANTIZE", [codes], [Operand(IMAGE)]))
    with pytest.raises(SystemExit, match=message):
        command(f"run -o out.npz {arguments}")
    assert not list(tmp_path.glob("out*"))


def test_profile(command, backend):
    rows = command(f"profile model.onnx --shape image=2x3x8x8 {option_for(backend)}").splitlines()
    (convolution,) = [row for row in rows if "GFLOP/s" in row]
    assert convolution.startswith("features")
    assert "implicit GEMM" in convolution
    assert sum("GB/s" in row for row in rows) >= 2

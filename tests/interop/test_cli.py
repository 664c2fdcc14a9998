"""The opslib command."""

import sys
from importlib import import_module

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

from opslib import PackError, QuantizationInfo, TensorInfo, __version__, cpu, ops
from opslib._cli import main
from opslib._cli.binding import _fitted
from opslib.interop._source import Port
from ..support.helpers import noise
from ..support.onnx_models import parsed, run_in_onnxruntime
from ..support.tflite_models import Operand, one_operator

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
    totals = rows[rows.index("totals by algorithm") + 1 : -2]
    assert sum(int(row.split()[0]) for row in totals) == sum(row.endswith("/s") for row in rows)
    assert sum(float(row.split()[-1].strip("%")) for row in totals) == pytest.approx(100, abs=0.5)


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (np.float64([1e39]), "float32"),
        (np.float32([-7e4]), "float16"),
        (np.int32([70000]), "float16"),
        (np.float64([1e-60]), "float32"),
        (np.int32([2**24 + 1]), "float32"),
        (np.int64([2**53 + 1]), "float64"),
        (np.int64([2**63 - 1]), "float32"),
        (np.float64([2**63]), "int64"),
        (np.float32([np.nan]), "int32"),
        (np.float32([0.5]), "int32"),
        (np.int64([-1]), "uint64"),
        (np.uint8([2]), "bool"),
        (np.complex128([1 + 1e39j]), "complex64"),
    ],
)
def test_a_conversion_that_changes_a_value_is_refused(array, dtype):
    with pytest.raises(PackError, match="would become"):
        _fitted(array, Port("x", (1,), np.dtype(dtype)), "x.npy")


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (np.float64([0.1, -np.inf, np.nan, 0]), "float16"),
        (np.int64([2**40, -3]), "float32"),
        (np.float32([2**40, -0.0]), "int64"),
        (np.int64(1), "bool"),
        (np.complex128([0.1j]), "complex64"),
    ],
)
def test_a_conversion_that_keeps_the_values_is_made(array, dtype):
    fitted = _fitted(np.asarray(array), Port("x", array.shape, np.dtype(dtype)), "x.npy")
    np.testing.assert_array_equal(fitted, array.astype(dtype), strict=True)


def test_codes_of_the_other_sign_are_refused():
    port = Port("x", (1,), np.dtype("int8"), QuantizationInfo(1 / 255, -128))
    assert _fitted(np.int64([5]), port, "x.npy").dtype == np.int8
    with pytest.raises(PackError, match="takes int8 codes"):
        _fitted(np.uint8([5]), port, "x.npy")


def test_an_index_out_of_range(command, tmp_path):
    # The table has one row, so the ones that profile makes up are out of range too.
    inputs = [Operand(noise(1, 4)), Operand(np.int32([0]), is_input=True)]
    (tmp_path / "rows").write_bytes(one_operator("GATHER", inputs, [Operand(noise(1, 4))]))
    np.save("index.npy", np.int32([7]))
    for name in ("run", "profile"):
        with pytest.raises(SystemExit, match=r"opslib: .*out of range"):
            command(f"{name} rows index.npy")
    assert "GB/s" in command("profile rows")


def test_lack_of_memory_is_named(command, monkeypatch):
    def load(path):
        raise MemoryError

    monkeypatch.setattr(import_module("opslib._cli.run"), "load", load)
    with pytest.raises(SystemExit, match="out of memory"):
        command("run model.onnx x.npy")


@pytest.mark.parametrize(
    ("op", "others", "cells_read"),
    [
        (ops.Gather(1), {"indices": TensorInfo((3,), "int32")}, 3 * 64),
        (ops.Slice(np.s_[:, ::8, :2]), {}, 8 * 2),
        (ops.Pool2d("max", size=2, stride=16), {}, 8 * 8),
        (ops.Resize(4, mode="nearest"), {}, 4 * 4),
        (ops.RoiPool(2), {"rois": TensorInfo((1, 5), "float32")}, 2 * 2),
        (ops.RoiAlign(2), {"rois": TensorInfo((1, 5), "float32")}, 2 * 2),
        (ops.Permute((0, 2, 1, 3)), {}, 64 * 64),
    ],
    ids=repr,
)
def test_a_rate_counts_only_what_is_read(op, others, cells_read):
    graph = ops.Graph([ops.Node(op, src="x", dst="y", **{slot: slot for slot in others})])
    kernel = cpu.configure(graph, x=TensorInfo((1, 64, 64, 4), "float32"), **others)
    (layer,) = kernel._executable.plan.layers
    other_bytes = sum(info.nbytes for slot, info in kernel.infos.items() if slot != "x")
    assert layer.nbytes - other_bytes == cells_read * 16


def test_the_version_is_that_of_the_package(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        command("--version")
    assert capsys.readouterr().out == f"opslib {__version__}\n"

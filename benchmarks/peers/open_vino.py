"""OpenVINO in float32, tuned for latency, sharing its inputs and outputs."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..case import Array, Case, Entry, ModelCase
from .onnx_integers import onnx_forms
from .onnx_model import OnnxModel

# Importing openvino reports usage unless this package is missing; then it takes a silent stub.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402

_core = openvino.Core()


def _request(network: Any, feeds: dict[str, Array], threads: int) -> Any:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        # Pinning would also bind the calling thread, which the other contenders run on.
        "ENABLE_CPU_PINNING": False,
    }
    request = _core.compile_model(network, "CPU", settings).create_infer_request()
    for name, array in feeds.items():
        request.set_tensor(name, openvino.Tensor(array, shared_memory=True))
    return request


def file_entry(path: Path, inputs: dict[str, Array], threads: int) -> Entry:
    network = _core.read_model(path)
    network.reshape({name: list(array.shape) for name, array in inputs.items()})
    request = _request(network, inputs, threads)
    return Entry(
        lambda: request.infer(share_outputs=True), lambda: request.get_output_tensor(0).data
    )


def model_entries(case: ModelCase, threads: int) -> Iterator[Entry]:
    yield file_entry(case.path, case.inputs, threads)


def _entry(model: OnnxModel, threads: int) -> Entry:
    request = _request(_core.read_model(model.proto().SerializeToString()), model.feeds, threads)
    return Entry(
        lambda: request.infer(share_outputs=True),
        lambda: model.in_case_layout(request.get_output_tensor().data),
    )


def entries(case: Case, threads: int) -> Iterator[Entry]:
    return (_entry(model, threads) for model in onnx_forms(case))

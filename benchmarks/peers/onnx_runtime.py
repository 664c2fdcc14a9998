"""ONNX Runtime, with its inputs and outputs bound beforehand."""

from collections.abc import Iterator
from pathlib import Path

import onnxruntime

from ..case import Case, Entry, ModelCase
from .onnx_integers import onnx_forms
from .onnx_model import OnnxModel


def session_for(
    model: OnnxModel | Path, threads: int, *, optimized: bool = True
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = str(model) if isinstance(model, Path) else model.proto().SerializeToString()
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def _entry(model: OnnxModel, threads: int) -> Entry:
    session = session_for(model, threads)
    (answer,) = session.run(None, model.feeds)
    binding = session.io_binding()
    for name, array in model.feeds.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output(model.output, "cpu", 0, answer.dtype, answer.shape, answer.ctypes.data)
    return Entry(lambda: session.run_with_iobinding(binding), lambda: model.in_case_layout(answer))


def entries(case: Case, threads: int) -> Iterator[Entry]:
    return (_entry(model, threads) for model in onnx_forms(case))


def model_entries(case: ModelCase, threads: int) -> Iterator[Entry]:
    session = session_for(case.path, threads)
    yield Entry(lambda: session.run(None, case.inputs), lambda: session.run(None, case.inputs)[0])

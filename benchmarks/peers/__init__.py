"""The other libraries. Each gives its ways of running a case: none if it lacks the operator."""

from collections.abc import Callable, Iterable
from importlib import import_module

from ..case import Case, Entry
from ..proposals import numpy_entries

Peer = Callable[[Case, int], Iterable[Entry]]


def _loaded_on_use(module: str) -> Peer:
    return lambda case, threads: import_module(f"{__name__}.{module}").entries(case, threads)


PEERS = {
    "torch": _loaded_on_use("pytorch"),
    "onnxruntime": _loaded_on_use("onnx_runtime"),
    "openvino": _loaded_on_use("open_vino"),
    "litert": _loaded_on_use("litert"),
    "numpy": numpy_entries,
}

"""The other libraries. Each gives its ways of running a case: none if it lacks the operator."""

from collections.abc import Callable, Iterable
from importlib import import_module

from ..case import Case, Entry, ModelCase
from ..proposals import numpy_entries

Peer = Callable[[Case | ModelCase, int], Iterable[Entry]]


def _loaded_on_use(name: str, formats: tuple[str, ...] = ()) -> Peer:
    def entries(case: Case | ModelCase, threads: int) -> Iterable[Entry]:
        if isinstance(case, ModelCase) and case.path.suffix not in formats:
            return ()
        module = import_module(f"{__name__}.{name}")
        ways = module.model_entries if isinstance(case, ModelCase) else module.entries
        return ways(case, threads)

    return entries


PEERS = {
    "torch": _loaded_on_use("pytorch"),
    "onnxruntime": _loaded_on_use("onnx_runtime", (".onnx",)),
    "openvino": _loaded_on_use("open_vino", (".onnx", ".tflite")),
    "litert": _loaded_on_use("litert", (".tflite",)),
    "numpy": numpy_entries,
}

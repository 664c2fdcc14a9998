"""Stateless neural-network operators: configure a kernel once, run it on many tensor packs."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from ._core.backend import Status
from ._core.kernel import Kernel
from ._core.pack import TensorPack
from ._core.sizes import Dim
from ._core.tensor_info import OutputInfo, QuantizationInfo, TensorInfo
from ._core.window import Window
from ._errors import (
    ConfigError,
    DeviceError,
    KernelError,
    ModelError,
    OpslibError,
    OutOfRangeError,
    PackError,
)

if TYPE_CHECKING:
    from . import cl, cpu, interop, ops, reference

__version__ = "0.2.0"

__all__ = [
    "ConfigError",
    "DeviceError",
    "Dim",
    "Kernel",
    "KernelError",
    "ModelError",
    "OpslibError",
    "OutOfRangeError",
    "OutputInfo",
    "PackError",
    "QuantizationInfo",
    "Status",
    "TensorInfo",
    "TensorPack",
    "Window",
    "cl",
    "cpu",
    "interop",
    "ops",
    "reference",
]


def __getattr__(name: str) -> ModuleType:
    # Subpackages load on first use, so that a program pays only for the backend it runs.
    if name in __all__:
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

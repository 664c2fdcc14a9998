"""Stateless neural-network operators: configure a kernel once, run it on many tensor packs."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from ._backend import Status
from ._errors import ConfigError, DeviceError, ModelError, OpslibError, OutOfRangeError, PackError
from ._kernel import Kernel
from ._pack import TensorPack
from ._tensor_info import OutputInfo, QuantizationInfo, TensorInfo
from ._window import Window

if TYPE_CHECKING:
    from . import cl, cpu, interop, ops, reference

__all__ = [
    "ConfigError",
    "DeviceError",
    "Kernel",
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

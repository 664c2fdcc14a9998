"""opslib as an ``onnx.backend``: this module has the interface that ONNX's test runner takes."""

from ._backend import Backend

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device

"""ATen graphs as opslib kernels. The package's entry point leads PyTorch here."""

from .compiler import compile_graph, compiled_graph
from .report import Report

__all__ = ["Report", "compile_graph", "compiled_graph"]

"""ATen graphs as opslib kernels. The package's entry point leads PyTorch here."""

from .compiler import compile_graph

__all__ = ["compile_graph"]

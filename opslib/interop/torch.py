"""Importing this module registers the ``torch.compile`` backend called "opslib"."""

import torch._dynamo

from ._torch import compile_graph

__all__: list[str] = []

# An installed opslib is listed already, through its entry point.
if "opslib" not in torch.compiler.list_backends():
    torch._dynamo.register_backend(compile_graph, name="opslib")

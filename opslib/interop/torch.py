"""Importing this module registers the ``torch.compile`` backend called "opslib"."""

from collections.abc import Callable
from typing import Any

import torch._dynamo

from ._torch import Report, compile_graph, compiled_graph

__all__ = ["Report", "explain"]

# An installed opslib is listed already, through its entry point.
if "opslib" not in torch.compiler.list_backends():
    torch._dynamo.register_backend(compile_graph, name="opslib")


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compiles a function or a module afresh and calls it once. Says what PyTorch ran, and why.

    Like ``torch._dynamo.explain``, it first clears all that ``torch.compile`` has cached.
    """
    report = Report()

    def backend(module: Any, example_inputs: Any) -> Any:
        return compiled_graph(module, example_inputs, None, report)

    torch.compiler.reset()
    torch.compile(getattr(function, "_orig_mod", function), backend=backend)(*args, **kwargs)
    return report

"""The CPU backend: machine code generated for each configuration."""

from opslib._core.backend import Status
from opslib._core.kernel import Kernel
from opslib._core.operator import Operator, Request
from . import _kernels  # noqa: F401
from ._backend import Backend
from ._codegen.target import host_targets as targets
from ._embedding.entry_point import EntryPoint
from ._embedding.export import export
from ._kernels.custom.functions import CKernel, NumbaKernel

__all__ = [
    "Backend",
    "CKernel",
    "EntryPoint",
    "NumbaKernel",
    "configure",
    "export",
    "targets",
    "validate",
]


def configure(op: Operator, /, **infos: Request) -> Kernel:
    """`Backend.configure` with the best target, and a thread for each CPU this process may use."""
    return Backend().configure(op, **infos)


def validate(op: Operator, /, **infos: Request) -> Status:
    """Whether `configure` would accept these arguments. Compiles nothing."""
    return Backend().validate(op, **infos)

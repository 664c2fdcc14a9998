"""The CPU backend: machine code generated for each configuration."""

from .._backend import Status
from .._kernel import Kernel
from .._operator import Operator, Request
from ._backend import Backend
from ._embedding.entry_point import EntryPoint
from ._embedding.export import export
from .codegen.target import host_targets as targets

__all__ = ["Backend", "EntryPoint", "configure", "export", "targets", "validate"]


def configure(op: Operator, /, **infos: Request) -> Kernel:
    """`Backend.configure` with the best target, and a thread for each CPU this process may use."""
    return Backend().configure(op, **infos)


def validate(op: Operator, /, **infos: Request) -> Status:
    """Whether `configure` would accept these arguments. Compiles nothing."""
    return Backend().validate(op, **infos)

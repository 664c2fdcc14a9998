"""The OpenCL backend: the same operators and calls as `opslib.cpu`, on any OpenCL 1.2 device."""

from .._backend import Status
from .._kernel import Kernel
from .._operator import Operator, Request
from ._backend import Backend

__all__ = ["Backend", "configure", "validate"]


def configure(op: Operator, /, **infos: Request) -> Kernel:
    """`Backend.configure` on the default device."""
    return Backend().configure(op, **infos)


def validate(op: Operator, /, **infos: Request) -> Status:
    """Whether `configure` would accept these arguments. Compiles nothing."""
    return Backend().validate(op, **infos)

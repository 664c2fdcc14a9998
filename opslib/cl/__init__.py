"""The OpenCL backend: the same operators and calls as `opslib.cpu`, on any OpenCL 1.2 device."""

from opslib._core.backend import Status
from opslib._core.kernel import Kernel
from opslib._core.operator import Operator, Request
from . import _kernels  # noqa: F401
from ._backend import Backend
from ._kernels.custom import SourceKernel

__all__ = ["Backend", "SourceKernel", "configure", "validate"]


def configure(op: Operator, /, **infos: Request) -> Kernel:
    """`Backend.configure` on the default device."""
    return Backend().configure(op, **infos)


def validate(op: Operator, /, **infos: Request) -> Status:
    """Whether `configure` would accept these arguments. Compiles nothing."""
    return Backend().validate(op, **infos)

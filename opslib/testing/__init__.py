"""Hypothesis strategies, and checks that hold any implementation to the reference."""

from . import _families  # noqa: F401
from ._case import Case
from ._cases import cases, invalid_cases
from ._checks import check_backend, check_kernel, check_validation
from ._strategies import quantizations, tensor_infos, tensors
from ._tolerances import check_outputs

__all__ = [
    "Case",
    "cases",
    "check_backend",
    "check_kernel",
    "check_outputs",
    "check_validation",
    "invalid_cases",
    "quantizations",
    "tensor_infos",
    "tensors",
]

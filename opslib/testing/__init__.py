"""Hypothesis strategies, and checks that hold any implementation to the reference."""

from . import _families  # noqa: F401
from ._case import Case
from ._cases import cases, invalid_cases
from ._checks import check_backend, check_kernel, check_validation
from ._layouts import VaryingCase, varying_cases
from ._strategies import quantizations, tensor_infos, tensors
from ._tolerances import check_outputs
from ._varying import check_varying_kernel

__all__ = [
    "Case",
    "VaryingCase",
    "cases",
    "check_backend",
    "check_kernel",
    "check_outputs",
    "check_validation",
    "check_varying_kernel",
    "invalid_cases",
    "quantizations",
    "tensor_infos",
    "tensors",
    "varying_cases",
]

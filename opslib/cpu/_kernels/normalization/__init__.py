"""The kernels of softmax and the normalizations."""

from . import response, softmax, standardize  # noqa: F401

"""The kernels of reductions and running sums."""

from . import reduce, scan  # noqa: F401

"""CPU kernels for hosts other than Python: C, numba, and object files."""

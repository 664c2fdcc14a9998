"""The OpenCL backend against PyTorch, on one NVIDIA GPU."""

"""Attention for NVIDIA's GPUs alone, written partly in inline PTX."""

"""Products with 4-bit weights for NVIDIA's GPUs alone, written partly in inline PTX."""
